"""What differs from one accelerator, or one setting of it, to the next."""

import re
from functools import cache
from importlib.resources import files

import pytest
import torch
import yaml
from transformers import AutoConfig

import snugfit
from snugfit.runs.record import Record
from tests import tiny, tiny_language
from tests.gpu.test_tasks import TASKS, job

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 4096}
SIZES = {
    "3B": {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
    | {"vocab_size": 128_256, "tie_word_embeddings": True},
    "7B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"vocab_size": 32_768},
}


@cache
def declared():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def runs_on_mps(name):
    """By torch's own table. An operator with no entry there is made of others."""
    entry = declared().get(name, {})
    if "structured_delegate" in entry and runs_on_mps(entry["structured_delegate"]):
        return True
    backends = re.split(r",\s*", ", ".join(entry.get("dispatch", [])))
    is_composite = not entry.keys() & {"dispatch", "structured_delegate"}
    return is_composite or any(backend == "MPS" or backend.startswith("Composite") for backend in backends)


@pytest.fixture
def mac(card):
    from tests.pretend_gpu.memory import shim

    shim.set_accelerator(False)
    yield card
    assert not card.doubles
    assert not [op for op in card.ops if not runs_on_mps(op.name().removeprefix("aten::"))]


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("speedups", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_a_mac_gets_no_float64_and_only_operators_that_it_has(train, mac, tmp_path, task, speedups, fallbacks):
    rows, settings = job(task, tmp_path)
    settings |= {"device": "mps", "optimizer": "adamw", "max_steps": 1, "epochs": None, "speedups": speedups}
    train(rows, **settings).predict(rows[:2])
    assert mac.ops
    assert not fallbacks


@pytest.mark.one_card(7, 5)
def test_a_mac_fits_a_module_on_float64_arrays(mac):
    def loss(module, batch):
        return (module(batch["x"])[:, 0] - batch["y"]) ** 2

    rows = [{"x": torch.rand(3).double().numpy(), "y": n / 3} for n in range(12)]
    snugfit.fit(torch.nn.Linear(3, 1), rows, loss=loss, device="mps", epochs=1, batch_size=4)
    assert mac.ops


def test_tf32_leaves_the_tuned_path_on(train, twins, fallbacks):
    torch.set_float32_matmul_precision("high")
    try:
        run = train(precision="fp32", max_steps=2)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "packing" in tiny.record_of(run.path)["speedups"]
    assert not fallbacks


@pytest.mark.one_card(9, 0)
def test_the_second_gpu_gets_the_kernels_and_the_graphs(train, replays, fallbacks):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    rows = tiny.rows(3)
    assert len(train(rows, device="cuda:1", max_steps=1, eval_size=0).predict(rows)) == 3
    assert (all(replays), fallbacks, torch.cuda.current_device()) == (True, [], 0)


def test_qwen3_attends_without_padding(train, card, tmp_path, half):
    if half == "fp16":
        pytest.skip("this card has no FlashAttention")
    model = tiny_language.save_model(tmp_path / "base", "qwen3", attention_dropout=0.0)
    train(tiny_language.pairs(2), model=model, max_steps=1, eval_size=0, fixed_shapes=False)
    assert any("varlen_attn_backward" in name for name in card.launches), card.launches


def test_lora_holds_its_base_in_half_precision_and_a_stored_run_keeps_its_own(train, twins, half):
    stored = tiny.record_of(train(lora=True, max_steps=1).path)
    assert stored["recipe"].pop("base_precision") == half
    assert Record.from_json(stored, "run.json").recipe.base_precision == "fp32"
    for out, changes in {"exact": {"precision": "fp32"}, "cpu": {"device": "cpu"}}.items():
        train(out=out, lora=True, stop_after=1e-3, **changes)
        assert tiny.record_of(train(out=out, resume=True).path)["recipe"]["base_precision"] == "fp32"


@pytest.mark.parametrize(("size", "storage"), [("3B", None), ("7B", "4bit")])
def test_large_models_with_lora_plan_to_fit_a_t4(card, tmp_path, twins, size, storage):
    card.total = 15 * 2**30
    AutoConfig.for_model(**LLAMA, **SIZES[size], dtype="bfloat16").save_pretrained(tmp_path)
    tiny_language.tokenizer().save_pretrained(tmp_path)
    rows = [{"prompt": "w1 " * 300, "completion": f"w{n % 20} " * 200} for n in range(32)]
    plan = snugfit.plan(rows, model=str(tmp_path), device="cuda", lora=True, base_precision=storage, estimate=True)
    print(plan)
    assert plan.fits
    assert not plan.offload
