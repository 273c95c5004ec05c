"""LoRA, frozen layers, and the optimizers that save memory."""

import re
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import snugfit
from snugfit.models.source import Head
from snugfit.optim.galore import SCALE, GaLore, state_size
from snugfit.tasks.language.objective import LanguageObjective
from tests import tiny, tiny_language
from tests.tiny_language import head_of, rows_for, save_model

WAYS = {
    "lora": {"lora": True},
    "half base": {"lora": True, "base_precision": "bf16"},
    "dora": {"lora": True, "lora_variant": "dora"},
    "frozen": {"freeze": 1},
    "galore": {"optimizer": "galore", "galore_every": 3},
    "8-bit": {"optimizer": "adamw-8bit"},
}


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    if request.param == "8-bit":
        pytest.importorskip("bitsandbytes")
    # Its matrices are large enough for 8-bit state.
    return {"model": save_model(tmp_path / "base", "llama", intermediate_size=128), **WAYS[request.param]}


def assert_adapter_gives_the_merged_model(run, base, head, **options):
    inputs = {"input_ids": torch.tensor([[0, 20, 30, 40, 2]])}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if head is Head.SEQ2SEQ else {}
    merged, base = head.loader.from_pretrained(run.path / "model"), head.loader.from_pretrained(base, **options)
    untrained = base(**inputs).logits
    adapted = PeftModel.from_pretrained(base, run.path / "adapter")
    assert (
        tiny.distance(adapted(**inputs).logits, merged(**inputs).logits)
        < 1e-5
        < 1e-2
        < tiny.distance(untrained, merged(**inputs).logits)
    )


@pytest.mark.parametrize("family", ["flan-t5", "bart", "gpt2", "llama", "bert"])
def test_lora_saves_an_adapter_and_the_merged_model_also_after_a_further_stage(train, tmp_path, capsys, family):
    rows, settings = rows_for(family)
    settings |= {"model": save_model(tmp_path / family, family), "lora": True, "lora_rank": 4, "keep_best": False}
    settings |= {"base_precision": "fp32"}
    first = tiny.log_of(train(rows, epochs=1, **settings).path)[-1]["eval"]["loss"]
    trained, total = (
        int(count.replace(",", "")) for count in re.findall(r"Trains:  (\S+) of (\S+)", capsys.readouterr().err)[0]
    )
    assert (
        sum(map(torch.numel, load_file(tmp_path / "run/adapter/adapter_model.safetensors").values()))
        == trained
        < total / 3
    )
    run = train(rows, epochs=2, resume=True, **settings)
    assert tiny.log_of(run.path)[-1]["eval"]["loss"] < first
    assert_adapter_gives_the_merged_model(run, settings["model"], head_of(family))


@pytest.mark.parametrize("variant", ["dora", "rslora"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_variant_trains_as_on_the_stock_path_and_merges(train, tmp_path, family, variant):
    settings = {"model": save_model(tmp_path / family, family), "lora": True, "base_precision": "fp32"}
    settings |= {"optimizer": "sgd", "lr": 0.3, "max_steps": 4, "eval_size": 0, "precision": "fp32"}
    run, stock, plain = (
        train(tiny_language.pairs(), name, **settings, **own)
        for name, own in (
            ("run", {"lora_variant": variant}),
            ("stock", {"lora_variant": variant, "speedups": False}),
            ("plain", {}),
        )
    )
    assert "packing" in tiny.record_of(run.path)["speedups"]
    for name in ("loss", "grad_norm"):
        found, expected, other = ([line[name] for line in tiny.log_of(one.path)] for one in (run, stock, plain))
        assert found == pytest.approx(expected, rel=1e-4) != other
    assert_adapter_gives_the_merged_model(run, settings["model"], Head.CAUSAL)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_lora_trains_a_classifiers_head_whole(train, tmp_path, family, outputs):
    rows = [{**row, "label": 100.5 * len(row["label"])} for row in tiny.rows()] if outputs == 1 else tiny.rows()
    base = tiny.save_model(tmp_path / family, family)
    run = train(rows, model=base, lora=True, lora_rank=outputs, eval=rows, test=rows, precision="fp32")
    assert run.metrics["test"] == pytest.approx(run.metrics["eval"], rel=1e-3, abs=1e-3)
    assert_adapter_gives_the_merged_model(run, base, Head.LABELS, num_labels=outputs)


def test_an_adapter_goes_with_its_run_and_the_users_own_stays(train, tmp_path):
    assert (train(lora=True).path / "adapter").is_dir()
    assert not (train(overwrite=True).path / "adapter").exists()
    (tmp_path / "run/adapter").mkdir()
    (notes := tmp_path / "run/adapter/notes.txt").write_text("mine")
    train(overwrite=True)
    with pytest.raises(snugfit.FolderError, match="did not write"):
        train(overwrite=True, lora=True)
    assert notes.read_text() == "mine"


def test_frozen_layers_stay_as_they_were(train, model):
    before, after = load_file(f"{model}/model.safetensors"), load_file(train(freeze=1).path / "model/model.safetensors")
    same = {name for name, weight in before.items() if torch.equal(weight, after[f"bert.{name}"])}
    assert same - {"encoder.layer.1.attention.self.key.bias"} == {
        name for name in before if re.match(r"embeddings|encoder.layer.0", name)
    }


def test_a_resume_ends_at_the_same_bits(train, way):
    rows, settings = tiny_language.pairs(), {**way, "device": "cpu", "test": tiny_language.pairs(4)}
    with pytest.raises(snugfit.Stopped):
        train(rows, callbacks=[lambda step: step.step == 4 and signal.raise_signal(signal.SIGTERM)], **settings)
    resumed, expected = train(rows, resume=True, **settings), train(rows, out="whole", **settings)
    assert tiny.weights_of(resumed.path) == tiny.weights_of(expected.path)
    assert resumed.metrics == expected.metrics
    assert expected.metrics["test"]["loss"] < expected.metrics["test"]["loss_before"]


def test_running_out_of_memory_and_offloading_change_only_rounding(train, way, monkeypatch):
    rows, forward = tiny_language.pairs(), LanguageObjective.forward
    expected = train(rows, out="roomy", precision="fp32", **way)

    def limited(job, rows, *rest):
        found = forward(job, rows, *rest)  # By now the output layer has a gradient, which the retry must drop.
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return found

    def squeeze(step):
        monkeypatch.setattr(LanguageObjective, "forward", limited)

    log = tiny.log_of(train(rows, offload=True, callbacks=[squeeze], precision="fp32", fixed_shapes=False, **way).path)
    assert log[1]["retries"]
    assert [line["loss"] for line in log] == pytest.approx(tiny.losses_of(expected.path), rel=1e-4)


def test_a_refusal_offers_lora_and_galore(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "head_dim": 256}
    tiny.config("llama", **sizes).save_pretrained(tmp_path)
    tiny_language.tokenizer().save_pretrained(tmp_path)
    settings = {"model": tmp_path, "device": "cpu", "estimate": True}
    with pytest.raises(snugfit.BudgetError, match=r"(?s)--lora: .*--lora --base-precision bf16: "):
        snugfit.plan(tiny_language.pairs(), memory="100MiB", **settings)
    full, galore, lora = (
        snugfit.plan(tiny_language.pairs(), **settings, **way) for way in ({}, WAYS["galore"], WAYS["lora"])
    )
    assert lora.optimizer_bytes < galore.optimizer_bytes < full.optimizer_bytes / 5
    assert lora.trainable_parameters == lora.parameters - full.parameters == 8 * 16 * (4 * 1024 + 3 * 1024 + 3 * 5120)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_galore_is_adamw_on_the_projected_gradient(shape):
    torch.manual_seed(0)
    gradients = torch.randn(4, *shape, dtype=torch.double)
    weight, bias = (torch.zeros(size, dtype=torch.double, requires_grad=True) for size in (shape, 5))
    optimizer = GaLore([{"params": [weight, bias], "lr": 0.1, "weight_decay": 0.0}], {weight}, rank=2, every=4)
    wide = gradients if shape[0] < shape[1] else gradients.mT
    directions = torch.linalg.svd(wide[0]).U[:, :2]
    small, plain = (torch.zeros(size, dtype=torch.double, requires_grad=True) for size in ((2, 10), 5))
    reference = torch.optim.AdamW([small, plain], lr=0.1, weight_decay=0)
    for gradient, turned in zip(gradients, wide, strict=True):
        weight.grad, small.grad = gradient, directions.T @ turned
        bias.grad = plain.grad = gradient[0, :5]
        optimizer.step()
        reference.step()
    torch.testing.assert_close(weight if shape[0] < shape[1] else weight.T, SCALE * directions @ small)
    torch.testing.assert_close(bias, plain)
    assert sum(value.numel() for value in optimizer.state[weight].values() if torch.is_tensor(value)) == state_size(
        *shape, 2
    )
    before, weight.grad = optimizer.state[weight]["projection"], gradients[1]
    optimizer.step()
    assert not torch.allclose(optimizer.state[weight]["projection"], before)


def test_a_merged_qlora_model_scores_as_it_did_in_training(train, tmp_path):
    pytest.importorskip("bitsandbytes")
    base, rows = tiny_language.save_model(tmp_path / "base", "llama", hidden_size=64), tiny_language.pairs()
    run = train(rows, eval=rows[:8], model=base, lora=True, base_precision="4bit", epochs=4, lr=1e-2)
    scores = run.metrics["eval"]
    assert scores["loss"] < 0.9 * scores["loss_before"]
    assert snugfit.load(run.path / "model").evaluate(rows[:8])["loss"] == pytest.approx(scores["loss"], rel=3e-3)


@pytest.mark.parametrize("storage", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merging_keeps_a_change_that_is_smaller_than_the_bases_precision(train, tmp_path, family, storage):
    base, dtype = save_model(tmp_path / "base", family), {"bf16": torch.bfloat16, "fp16": torch.float16}[storage]
    settings = {"lora": True, "base_precision": storage, "max_steps": 2, "warmup": 0, "eval_size": 0, "device": "cpu"}
    run = train(tiny_language.pairs(), model=base, lr=torch.finfo(dtype).eps / 400, **settings)

    def loaded(folder):
        return Head.CAUSAL.loader.from_pretrained(folder, dtype=dtype).float()

    start, saved, exact, nearest = (
        torch.cat([weight.detach().flatten() for name, weight in model.named_parameters() if ".mlp." in name])
        for model in (
            loaded(base),
            loaded(run.path / "model"),
            PeftModel.from_pretrained(loaded(base), run.path / "adapter").merge_and_unload(),
            PeftModel.from_pretrained(loaded(base), run.path / "adapter").merge_and_unload().to(dtype).float(),
        )
    )
    change = exact - start
    kept, kept_by_peft = ((merged - start) @ change / (change @ change) for merged in (saved, nearest))
    assert kept_by_peft < 0.6
    assert kept == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(saved, exact, rtol=torch.finfo(dtype).eps, atol=1e-7)
