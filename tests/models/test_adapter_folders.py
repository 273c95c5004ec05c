"""An adapter folder as the model."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import snugfit
from snugfit import ModelError
from tests import tiny, tiny_language


def test_a_run_s_adapter_predicts_as_its_merged_model_and_trains_on(train, tmp_path):
    texts = [row["text"] for row in tiny.rows(6)]
    expected = train(lora=True).predict(texts)
    adapter = str(shutil.copytree(tmp_path / "run" / "adapter", tmp_path / "adapter"))
    shutil.rmtree(tmp_path / "run")
    found = train(model=adapter, out="next", max_steps=1, lr=1e-9).predict(texts)
    assert [one["label"] for one in found] == [one["label"] for one in expected]


@pytest.mark.parametrize("lora", [False, True])
def test_peft_s_own_folder_starts_from_base_and_adapter_together(train, tmp_path, lora):
    base = tiny_language.save_model(tmp_path / "base", "llama")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    train(tiny_language.pairs(), model=str(tmp_path / "adapter"), max_steps=1, lr=1e-9, lora=lora, precision="fp32")
    saved, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model"), torch.arange(9)[None]
    torch.testing.assert_close(saved(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_whose_base_has_moved_says_where_to_name_it(train, tmp_path):
    train(lora=True, max_steps=1)
    adapter = shutil.copytree(tmp_path / "run" / "adapter", tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(tmp_path / "no")}))
    with pytest.raises(ModelError, match="Set base_model_name_or_path"):
        snugfit.plan(tiny.rows(), model=str(adapter))
