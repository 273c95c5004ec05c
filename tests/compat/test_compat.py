"""snugfit.compat as scripts use it: arguments, data, callbacks, memory and checkpoints."""

import copy
import dataclasses
import json
import signal
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

import snugfit
from snugfit import compat
from snugfit.compat.objective import StepObjective, is_checkpointing
from snugfit.config.given import with_config
from snugfit.config.trainer_arguments import FATES
from tests import tiny, tiny_language
from tests.compat.test_compat_examples import NO_DROPOUT, assert_same_history

WORDS = tiny.tokenizer()
ROWS = [{**WORDS(row["text"]), "label": tiny.COLOURS.index(row["label"])} for row in tiny.rows(30)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(library=compat, model=None, rows=ROWS, parts=None, kind="", **arguments):
    usual = {"output_dir": library.__name__, "learning_rate": 1e-3, "num_train_epochs": 2, "logging_steps": 1}
    args = getattr(library, f"{kind}TrainingArguments")(**usual | {"disable_tqdm": True, "use_cpu": True} | arguments)
    parts = {"train_dataset": rows, "eval_dataset": rows, "processing_class": WORDS} | (parts or {})
    return getattr(library, f"{kind}Trainer")(
        tiny.classifier("bert", **NO_DROPOUT) if model is None else model, args, **parts
    )


def trained(*arguments, resume=None, **keywords):
    one = trainer(*arguments, **keywords)
    one.train(resume)
    return one


def losses(one):
    return [line["loss"] for line in one.state.log_history if "loss" in line]


def weights(one):
    return torch.nn.utils.parameters_to_vector(one.model.parameters())


def test_the_table_has_every_argument_of_the_installed_transformers():
    from transformers.trainer_pt_utils import AcceleratorConfig

    for kind in (transformers.Seq2SeqTrainingArguments, AcceleratorConfig):
        assert {field.name for field in dataclasses.fields(kind)} - FATES.keys() == set()


def test_older_arguments_through_the_parser(capsys):
    flags = "--output_dir o --evaluation_strategy steps --per_gpu_train_batch_size 2 --no_cuda --tpu_num_cores 8 --fp16"
    flags += " --warmup_ratio 0.1 --sortish_sampler --gradient_accumulation_steps 2 --optim adamw_hf --fsdp full_shard"
    (args,) = transformers.HfArgumentParser(compat.Seq2SeqTrainingArguments).parse_args_into_dataclasses(flags.split())
    assert (args.eval_strategy, args.per_device_train_batch_size, args.batches_a_step) == ("steps", 2, 16)
    assert (args.device.type, args.n_gpu, args.local_rank, args.get_warmup_steps(45)) == ("cpu", 0, -1, 5)
    assert dataclasses.replace(args, accelerator_config={"split_batches": True}).batches_a_step == 2
    assert json.loads(args.to_json_string())["fsdp"] == "full_shard"
    compat.Trainer(tiny.classifier("bert"), args, eval_dataset=ROWS)
    assert "Not needed: sortish_sampler" in capsys.readouterr().err
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": 0.5, "optimizer": {"params": {"lr": "auto"}}}
    args = compat.TrainingArguments("o", deepspeed=config | {"scheduler": {"type": "WarmupLR"}})
    assert (args.max_grad_norm, args.learning_rate, args.lr_scheduler_type) == (0.5, 5e-5, "constant_with_warmup")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"neftune_noise_alpha": 5}, "adds no noise"),
        ({"accelerator_config": {"split_batch": True}}, "Did you mean 'split_batches'"),
        ({"optim": "lomo"}, "loop of its own"),
        ({"memory": "1MiB"}, "cannot fit"),
        ({"rows": [{"words": "red"}]}, "Tokenize the rows"),
        ({"rows": [{**ROWS[0], "label": 3}]}, "label 3 is out of range: the model takes 0 to 2"),
        ({"rows": [{**ROWS[0], "label": 0.5}]}, "whole numbers"),
        ({"rows": iter(ROWS)}, "Give max_steps"),
        ({"rows": iter(ROWS), "max_steps": 9}, "read only once"),
        (
            {"eval_strategy": "epoch", "metric_for_best_model": "f1", "parts": {"compute_metrics": lambda found: {}}},
            "eval_f1",
        ),
        ({"resume": True}, "has no checkpoint"),
    ],
)
def test_mistakes_are_named(given, said):
    with pytest.raises(snugfit.SnugfitError, match=said):
        trained(**given)


def test_an_override_that_would_never_run_is_refused():
    with pytest.raises(snugfit.SettingsError, match="overrides '_inner_training_loop'"):
        type("Own", (compat.Trainer,), {"_inner_training_loop": None})(tiny.classifier("bert"))


def test_a_config_file_in_the_trainers_words(tmp_path, caplog):
    (path := tmp_path / "a.yaml").write_text(
        "per_device_train_batch_size: 4\nfsdp: full_shard\nwarmup_ratio: 0.2\nlr: 1"
    )
    found = with_config(path, {"processes": 2})
    assert [found[name] for name in ("batch_size", "shard", "warmup", "lr", "epochs")] == [8, "fsdp", 0.2, 1, 3]
    assert "shard" not in with_config(path, {})
    assert "Not needed: fsdp" in caplog.text
    path.write_text("adam_beta2: 0.95")
    with pytest.raises(snugfit.SettingsError, match="does not support adam_beta2"):
        with_config(path, {})


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in [name for name in dir(TrainerCallback) if name.startswith("on_")]:
            setattr(self, name, lambda args, state, *_, name=name, **__: self.seen.append((name, state.global_step)))


def test_events_early_stopping_and_the_best_model_are_the_peers():
    given = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    given |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2, "num_train_epochs": 9}
    events = Events(), Events()
    ours, peer = (
        trained(library, parts={"callbacks": [seen, EarlyStoppingCallback(2)]}, **given)
        for library, seen in zip((compat, transformers), events, strict=True)
    )
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert events[0].seen == events[1].seen
    assert ours.state.global_step < 36
    assert tiny.distance(weights(ours), weights(peer)) < 1e-4
    kept = [sorted(path.name for path in Path(one.args.output_dir).glob("check*")) for one in (ours, peer)]
    assert kept[0] == kept[1]


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor", "rmsprop"])
def test_a_checkpoint_of_the_peer_resumes(optim):
    given = {"save_steps": 3, "optim": optim, "weight_decay": 0.1, "dataloader_drop_last": optim == "adafactor"}
    peer = trained(transformers, **given | {"save_steps": 2})
    ours = trained(resume="transformers/checkpoint-2", **given)
    assert losses(ours) == pytest.approx(losses(peer), rel=1e-3 if optim == "adafactor" else 1e-4)


def test_a_checkpoint_that_would_run_code_is_not_read():
    trained(max_steps=1)
    torch.save({"state": Path("x")}, "snugfit.compat/checkpoint-1/optimizer.pt")
    with pytest.raises(snugfit.FolderError, match="more than tensors"):
        trained(resume=True)


def test_a_stopped_run_with_random_masks_and_dropout_ends_as_an_unbroken_one():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                signal.raise_signal(signal.SIGTERM)

    def masked(callbacks=(), **given):
        letters = tiny_language.tokenizer("<s> $A </s>")
        parts = {"data_collator": transformers.DataCollatorForLanguageModeling(letters), "callbacks": list(callbacks)}
        rows = [letters(row["text"]) for row in tiny.rows(30)]
        return trained(model=tiny_language.model("bert"), rows=rows, parts=parts, logging_steps=2, **given)

    whole = masked(output_dir="whole")
    with pytest.raises(snugfit.Stopped, match="checkpoint-5"):
        masked([Stop()])
    assert transformers.AutoModelForMaskedLM.from_pretrained("snugfit.compat/checkpoint-5")
    resumed = masked(resume=True)
    assert losses(resumed) == losses(whole)
    assert torch.equal(weights(resumed), weights(whole))


@pytest.mark.parametrize("family", ["bert", "electra", "whole"])
def test_running_out_of_memory_changes_nothing_and_leaves_the_model_stock(family):
    forward, failures, seen = StepObjective.forward, [True] * (2 if family == "whole" else 4), []

    def failing(job, rows, *more):
        if failures and len(seen) == 2 and failures.pop():
            raise torch.OutOfMemoryError("out of memory")
        return forward(job, rows, *more)

    class Look(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen.append(is_checkpointing(model) or any(part._forward_hooks for part in model.modules()))

    def run(*callbacks, **given):
        own = (
            {"compute_loss_func": lambda found, labels, **_: found.logits.square().mean()} if family == "whole" else {}
        )
        model = tiny.classifier(family.replace("whole", "bert"))
        return trained(model=model, parts={"callbacks": list(callbacks), **own}, save_steps=4, **given)

    expected = run()
    with patch.object(StepObjective, "forward", failing):
        found = run(Look(), gradient_checkpointing=family == "electra")
    assert (failures, any(seen)) == ([], False)
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4)
    assert losses(run(resume="snugfit.compat/checkpoint-4")) == pytest.approx(losses(expected), rel=1e-4)


@pytest.mark.parametrize("told_by", ["set_epoch", "generator"])
def test_a_stream_learns_its_epoch_and_resumes(told_by):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            seeded = torch.Generator()
            self.order = lambda: torch.randperm(len(ROWS), generator=seeded).tolist()
            setattr(self, told_by, seeded.manual_seed if told_by == "set_epoch" else seeded)

        def __iter__(self):
            return (ROWS[row] for row in self.order())

    whole = trained(rows=Stream(), max_steps=10, save_steps=6)
    assert losses(trained(rows=Stream(), max_steps=10, resume="snugfit.compat/checkpoint-6")) == losses(whole)
    assert len(whole.predict(Stream()).predictions) == len(ROWS)


def test_the_scripts_own_optimizer_loss_and_logits():
    def run(library):
        model = tiny.classifier("bert", **NO_DROPOUT)
        groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters(), "lr": 0.2}]
        optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9)
        parts = {
            "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)),
            "compute_loss_func": lambda found, labels, num_items_in_batch: (
                torch.nn.functional.cross_entropy(found.logits, labels, reduction="sum") / num_items_in_batch
            ),
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(1),
            "compute_metrics": lambda found: {"right": (found.predictions == found.label_ids).mean()},
            "eval_dataset": {"few": ROWS[:5], "all": ROWS},
        }
        return trained(library, model, parts=parts, gradient_accumulation_steps=3, eval_strategy="epoch")

    ours, peer = run(compat), run(transformers)
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert ours.get_learning_rates() == peer.get_learning_rates()
    assert ours.get_num_trainable_parameters() == peer.get_num_trainable_parameters()
    assert len(ours.get_optimizer_group()) == 2


@pytest.mark.parametrize("labels", ["regression", "multi_label_classification"])
def test_other_kinds_of_label_take_the_tuned_path(labels):
    rows = [{**row, "label": np.eye(3)[row["label"]].tolist()} for row in ROWS]
    ours, peer = (
        trained(library, tiny.classifier("bert", **NO_DROPOUT, problem_type=labels), rows, eval_strategy="epoch")
        for library in (compat, transformers)
    )
    assert ours._chooser.paths[True].is_packed
    assert_same_history(ours.state.log_history, peer.state.log_history)


def test_rows_that_cannot_be_unpadded_run_as_the_peer_runs_them():
    left = copy.deepcopy(WORDS)
    left.padding_side = "left"
    ours, peer = (trained(library, parts={"processing_class": left}) for library in (compat, transformers))
    assert_same_history(ours.state.log_history, peer.state.log_history)


def test_nested_and_ragged_predictions_keep_their_order():
    class Echo(torch.nn.Linear):
        def forward(self, input_ids, labels=None):
            return self.weight.sum(), (input_ids, [input_ids * 0.5]), {"first": input_ids[:, 1]}

    rows = [{"input_ids": row["input_ids"], "labels": 1} for row in ROWS]
    found = trainer(model=Echo(1, 1), rows=rows, parts={"data_collator": lambda some: {
        name: value for name, value in WORDS.pad(some, return_tensors="pt").items() if name != "attention_mask"
    }}, per_device_eval_batch_size=1).predict(rows)  # fmt: skip
    (ids, (halves,)), named = found.predictions
    assert [row[row != -100].tolist() for row in ids] == [row["input_ids"] for row in rows]
    assert np.array_equal(halves, np.where(ids == -100, -100, ids / 2))
    assert np.array_equal(named["first"], ids[:, 1])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_seq2seq_trains_and_writes_as_the_peer(family):
    letters = tiny_language.tokenizer("$A </s>")
    rows = [letters(row["prompt"], text_target=row["completion"]) for row in tiny_language.pairs(12)]

    def run(library):
        model = (
            tiny_language.model(family, dropout_rate=0.0)
            if family == "t5"
            else tiny_language.model(family, dropout=0.0, attention_dropout=0.0)
        )
        parts = {"data_collator": transformers.DataCollatorForSeq2Seq(letters, model), "processing_class": letters}
        given = {"predict_with_generate": True, "generation_max_length": 6, "label_smoothing_factor": 0.1}
        one = trained(
            library, model, rows, parts, "Seq2Seq", per_device_eval_batch_size=4, eval_strategy="epoch", **given
        )
        return one, one.predict(rows, num_beams=2)

    (ours, found), (peer, expected) = run(compat), run(transformers)
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert np.array_equal(found.predictions, expected.predictions)
    assert np.array_equal(found.label_ids, expected.label_ids)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def test_galore_memory_metrics_a_tracker_and_a_push(capsys):
    given = {"optim": "galore_adamw_layerwise", "optim_target_modules": ["attention"], "optim_args": "rank=4, scale=2"}
    given |= {"skip_memory_metrics": False, "report_to": "tensorboard", "logging_dir": "logs", "hub_token": "hf_secret"}
    one = trainer(**given)
    assert "train_mem_cpu_peaked_delta" in one.train().metrics
    assert any("projection" in state for state in one.optimizer.state.values())
    assert "updates each layer during the backward pass" in capsys.readouterr().err
    assert list(Path("logs").glob("events.*"))
    with patch("snugfit.compat.hub.HfApi") as hub:
        one.push_to_hub(tags="colours")
    assert hub.return_value.upload_folder.call_args.kwargs["folder_path"] == "snugfit.compat"
    assert "- colours" in Path("snugfit.compat/README.md").read_text()
    assert not [path for path in Path().rglob("*.*") if path.is_file() and b"hf_secret" in path.read_bytes()]


def test_a_wrapped_model_trains_with_its_dropout_under_the_peers_own_arguments(capsys):
    modes = []

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny.classifier("bert").eval()

        def forward(self, input_ids, attention_mask, labels):
            modes.append(self.inner.training)
            return self.inner(input_ids, attention_mask, labels=labels)

    args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True)
    compat.Trainer(Wrapper(), args, train_dataset=ROWS, processing_class=WORDS).train()
    assert modes == [True, True]
    assert "Not needed" not in capsys.readouterr().err


def test_words_are_labels_if_the_model_has_their_numbers():
    model = tiny.classifier("bert", **NO_DROPOUT)
    model.config.label2id = {colour: number for number, colour in enumerate(tiny.COLOURS)}
    rows = [{**row, "label": tiny.COLOURS[row["label"]]} for row in ROWS]
    assert losses(trained(model=model, rows=rows)) == losses(trained())
    with pytest.raises(snugfit.DataError, match="label2id"):
        trained(rows=rows)


@pytest.mark.parametrize("folder", sorted(Path(__file__).parents[1].glob("fixtures/format-*/script")), ids=str)
def test_checkpoints_of_every_release_resume(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "checkpoint-5")
    history = json.loads((folder / "checkpoint-8" / "trainer_state.json").read_text())["log_history"]
    found = trained(model=model, resume=folder / "checkpoint-5")
    assert losses(found) == pytest.approx([line["loss"] for line in history], rel=1e-4)


def test_a_model_that_the_script_sets_later_is_the_one_that_runs():
    one, other = trained(), tiny.classifier("bert", **NO_DROPOUT)
    one.model = other
    assert one.evaluate()["eval_loss"] == pytest.approx(trainer().evaluate()["eval_loss"])
    one.train()
    assert losses(one) == losses(trained())
