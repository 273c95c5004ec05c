"""Scripts in fixed shapes, on spawned cores and beside idle GPUs. scripts/test-xla runs these tests on XLA."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from snugfit import compat
from snugfit.compat import arguments, machine
from snugfit.distributed.process_group import Lost, ProcessGroup
from snugfit.distributed.threads import Meeting, ThreadGroup
from snugfit.runtime.program import Program
from tests import tiny, tiny_language

IS_XLA = os.environ.get("SNUGFIT_TEST_DEVICE") == "xla"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def fixed_unless_on_cpu(monkeypatch):
    """`use_cpu` gives the usual path."""
    start = machine.Machine.__init__

    def begin(self, args, model):
        monkeypatch.setattr(machine, "_compiles_shapes", lambda device: not args.use_cpu)
        start(self, args, model)

    monkeypatch.setattr(machine.Machine, "__init__", begin)
    for module in (arguments, machine):
        monkeypatch.setattr(module, "device_name", lambda args: "xla" if IS_XLA and not args.use_cpu else "cpu")


def rows_for(kind, count=20, width=24):
    generator, rows = torch.Generator().manual_seed(count), []
    for number in range(count):
        real = torch.arange(width) < 4 + number * 7 % (width - 4)
        ids = torch.randint(5, 20, (width,), generator=generator) * real
        labels = {
            "SequenceClassification": {"labels": ids[1] % 3},
            "TokenClassification": {"labels": torch.where(real, ids % 3, -100)},
            "QuestionAnswering": {"start_positions": ids[1] % 4, "end_positions": ids[2] % 4},
            "Seq2SeqLM": {"labels": torch.where(real, ids, -100)[:6].flip(0).sort(descending=True)[0]},
        }.get(kind, {"labels": torch.where(real, ids, -100)})
        rows.append({"input_ids": ids, "attention_mask": real.long(), **labels})
    return rows


def model_for(kind, family, **changes):
    if kind.endswith("LM"):
        return tiny_language.model(family, **changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(
        tiny.config(family, num_labels=2 if "Answer" in kind else 3, **changes)
    )


def trainer(kind, family, maker=compat.Trainer, changes=None, parts=None, **given):
    usual = {"learning_rate": 1e-3, "num_train_epochs": 2, "logging_steps": 1, "eval_strategy": "epoch"}
    usual |= {"per_device_train_batch_size": 4, "tpu_num_cores": 2, "weight_decay": 0.1, "disable_tqdm": True}
    args = compat.Seq2SeqTrainingArguments(f"out-{given.get('use_cpu')}", **usual | given)
    return maker(model_for(kind, family, **changes or {}), args, None, rows_for(kind), rows_for(kind, 9), **parts or {})


def numbers(history):
    return [line[name] for line in history for name in ("loss", "grad_norm", "eval_loss") if name in line]


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("SequenceClassification", "bert"),
        ("TokenClassification", "roberta"),
        ("QuestionAnswering", "bert"),
        ("CausalLM", "gpt2"),
        ("Seq2SeqLM", "t5"),
    ],
)
def test_fixed_shapes_give_the_usual_losses_and_predictions(kind, family, monkeypatch):
    shapes, run = set(), Program.run
    usual, fixed = trainer(kind, family, use_cpu=True), trainer(kind, family)
    usual.train()
    monkeypatch.setattr(Program, "run", lambda one, device: shapes.add(one.shape[1:]) or run(one, device))
    fixed.train()
    assert fixed.model.device.type == ("xla" if IS_XLA else "cpu")
    assert 1 <= len(shapes) <= 3
    assert numbers(fixed.state.log_history) == pytest.approx(numbers(usual.state.log_history), rel=1e-4)
    found, expected = (one.predict(rows_for(kind, 5)).predictions for one in (fixed, usual))
    found, expected = (one[0] if isinstance(one, tuple) else one for one in (found, expected))
    if kind == "QuestionAnswering":
        # A shift of all positions' logits changes no loss, so Adam moves the bias by its gradient's rounding errors.
        found, expected = (one - one.mean(1, keepdims=True) for one in (found, expected))
    assert found == pytest.approx(expected, abs=1e-3)


class OwnLoss(compat.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True)
        return (2 * loss, outputs) if return_outputs else 2 * loss


@pytest.mark.parametrize(("maker", "optim"), [(OwnLoss, "adamw_torch"), (compat.Trainer, "adafactor")])
def test_a_scripts_own_loss_or_optimizer(maker, optim):
    given = {"maker": maker, "changes": NO_DROPOUT, "optim": optim, "num_train_epochs": 1}
    usual, fixed = (trainer("SequenceClassification", "bert", use_cpu=cpu, **given) for cpu in (True, False))
    usual.train(), fixed.train()
    assert numbers(fixed.state.log_history) == pytest.approx(numbers(usual.state.log_history), rel=1e-4)


def test_generation_a_resume_and_the_best_model():
    given = {"maker": compat.Seq2SeqTrainer, "predict_with_generate": True, "generation_max_length": 5}
    given |= {"save_strategy": "epoch", "load_best_model_at_end": True}
    given["parts"] = {"compute_metrics": lambda found: {"sum": int(found.predictions.sum())}}
    usual, fixed = trainer("Seq2SeqLM", "t5", use_cpu=True, **given), trainer("Seq2SeqLM", "t5", **given)
    usual.train(), fixed.train("out-True/checkpoint-3")
    assert numbers(fixed.state.log_history) == pytest.approx(numbers(usual.state.log_history), rel=1e-4)
    assert fixed.evaluate()["eval_sum"] == usual.evaluate()["eval_sum"]
    assert_same_weights("out-None/checkpoint-6", "out-True/checkpoint-6")


def assert_same_weights(*folders):
    found, expected = (load_file(Path(folder, "model.safetensors")) for folder in folders)
    assert found.keys() == expected.keys()
    assert max(tiny.distance(found[name], expected[name]) for name in found) < 1e-4


def run_t5(out, *flags, **changes):
    given = {"model_name_or_path": "t5", "train_file_path": "train.pt", "valid_file_path": "valid.pt"}
    given |= {
        "tpu_num_cores": 8,
        "per_gpu_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
    }
    given |= {"evaluation_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 1, "learning_rate": 1e-3}
    Path("args.json").write_text(json.dumps(given | {"output_dir": out, "disable_tqdm": True} | changes))
    command = [sys.executable, Path(__file__).with_name("spawned_t5.py"), "args.json", *flags]
    environment = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return [json.loads(path.read_text()) for path in sorted(Path(out).glob("core-*.json"))], done.stderr


@pytest.mark.skipif(not IS_XLA, reason="this needs XLA: scripts/test-xla")
def test_a_script_that_spawns_eight_cores():
    tiny_language.model("t5", num_layers=1, num_decoder_layers=1).save_pretrained("t5")
    for name, count in (("train", 101), ("valid", 21)):
        rows = [row | {"target_ids": row.pop("labels").clamp(min=0)} for row in rows_for("Seq2SeqLM", count)]
        torch.save([{name: row[name] for name in row.keys() - {"labels"}} for row in rows], f"{name}.pt")
    (alone,), _ = run_t5("alone", "--alone")
    cores, said = run_t5("cores")
    assert said.count("effective batch size of 32") == 1
    assert [(core["place"], core["device"], core["is_master"]) for core in cores] == [
        ([rank, 8], f"xla:{rank}", rank == 0) for rank in range(8)
    ]
    for core in cores:
        assert numbers(core["history"]) == pytest.approx(numbers(alone["history"]), rel=1e-4)
    print("Compilations and reads at the end of each epoch:", cores[0]["compilations"])
    assert cores[0]["compilations"] == [[cores[0]["compilations"][0][0], 0]] * 3
    assert_same_weights("cores", "alone")
    resumed, _ = run_t5("resumed", resume_from_checkpoint="cores/checkpoint-8")
    assert numbers(resumed[0]["history"]) == pytest.approx(numbers(alone["history"]), rel=1e-4)
    assert_same_weights("resumed", "alone")


def test_threads_agree_sum_and_notice_one_that_has_left():
    left, meeting = [], Meeting(3, ProcessGroup(), lambda: 3 - len(left))

    def work(rank):
        group, own = ThreadGroup(rank, 3, rank, 3, meeting=meeting), torch.full((2,), rank + 1.0)
        group.sum([own])
        assert (own.tolist(), group.gather(rank), group.tell(rank), group.lead(lambda: "first")) == (
            [6, 6], [0, 1, 2], 0, "first",
        )  # fmt: skip
        with pytest.raises(ZeroDivisionError):
            group.agree(lambda: 1 / (rank - 1))
        if rank == 2:
            return left.append(rank)
        with pytest.raises(Lost, match="ended early"):
            group.gather(rank)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [None] * 3


@pytest.mark.parametrize(
    ("main", "command"),
    [
        ({"__file__": "train.py"}, "run: torchrun --nproc-per-node 4 train.py --name 'a b'"),
        ({"__file__": "x", "__spec__": SimpleNamespace(name="tool.__main__")}, "4 -m tool --name 'a b'"),
        ({}, "save this code as script.py and run: torchrun --nproc-per-node 4 script.py"),
    ],
)
def test_one_process_beside_several_gpus_says_how_to_use_them(main, command, monkeypatch, capsys):
    args = compat.TrainingArguments("out", use_cpu=True)
    monkeypatch.setattr(compat.TrainingArguments, "device", torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(sys, "argv", ["train.py", "--name", "a b"])
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(**main))
    machine.Machine(args, tiny.classifier("bert"))
    (said,) = [line for line in capsys.readouterr().err.splitlines() if "GPUs" in line]
    assert said.startswith("Warning: This uses only one of the 4 GPUs")
    assert said.endswith(command)
    assert args.batches_a_step == 4
