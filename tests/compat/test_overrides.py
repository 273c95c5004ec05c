"""Subclasses that override parts of the loop, each under both Trainers."""

import inspect
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

import snugfit
from snugfit import compat
from snugfit.compat import overrides
from tests import tiny, tiny_language
from tests.compat.test_compat import ROWS, WORDS, losses, trained, trainer, weights
from tests.compat.test_compat_examples import NO_DROPOUT, assert_same_history
from tests.distributed.test_processes import ROOT, finished, free_port


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_mixin(mixin, library=compat):
    own = type("Own", (mixin, library.Trainer), {})
    return SimpleNamespace(__name__=library.__name__, Trainer=own, TrainingArguments=library.TrainingArguments)


def both(mixin, model=lambda: None, **given):
    ours, peer = (trained(with_mixin(mixin, one), model(), **given) for one in (compat, transformers))
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert tiny.distance(weights(ours), weights(peer)) < 1e-3
    return ours, peer


def llama():
    return tiny_language.model("llama", attention_dropout=0.0, vocab_size=len(tiny.VOCABULARY))


TEXTS = {"rows": [{"input_ids": row["input_ids"]} for row in ROWS]}
TEXTS["parts"] = {"data_collator": transformers.DataCollatorForLanguageModeling(WORDS, mlm=False)}


class Adversarial:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        table = self.accelerator.unwrap_model(model).get_input_embeddings().weight
        push = 0.1 * table.grad.sign()
        table.data += push
        super().training_step(model, inputs, num_items_in_batch)
        table.data -= push
        return loss


class OwnBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        inputs = self._prepare_inputs(inputs)
        with self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs) * inputs.attention_mask.float().mean()
        self.accelerator.backward(loss / self.args.gradient_accumulation_steps)
        return loss.detach() / self.current_gradient_accumulation_steps


class PreparesInputs:
    def _prepare_inputs(self, inputs):
        inputs = super()._prepare_inputs(inputs)
        return {**inputs, "labels": (inputs["labels"] + 1) % 3}


class Context:
    @contextmanager
    def compute_loss_context_manager(self):
        with self.model.classifier.register_forward_hook(lambda module, inputs, logits: 2 * logits):
            yield


class Wraps:
    def _wrap_model(self, model, training=True, dataloader=None):
        class Doubles(torch.nn.Module):
            def forward(self, **inputs):
                return {"loss": 2 * self.module(**inputs).loss}

        (wrapper := Doubles()).module = model
        return wrapper


@pytest.mark.parametrize("mixin", [Adversarial, OwnBackward, PreparesInputs, Context, Wraps])
def test_overrides_that_see_each_batch(mixin, capsys, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "loss_is_scaled_for_ga", False, raising=False)
    both(mixin, gradient_accumulation_steps=3, eval_strategy="epoch", per_device_eval_batch_size=10)
    name = next(name for name in vars(mixin) if not name.startswith("__"))
    assert capsys.readouterr().err.count(f"has its own '{name}'") == 1


class CountsTwice:
    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        return batches, 2 * self._get_num_items_in_batch(batches, device)


@pytest.mark.parametrize("mixin", [Adversarial, CountsTwice])
def test_a_loss_that_is_divided_by_the_steps_tokens(mixin):
    both(mixin, llama, gradient_accumulation_steps=3, **TEXTS)


class PassesOn:
    def training_step(self, *arguments, **keywords):
        return super().training_step(*arguments, **keywords)


@pytest.mark.parametrize("given", [{}, {"tpu_num_cores": 3}, {"tpu_num_cores": 2, "gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("kind", ["labels", "tokens"])
def test_a_training_step_that_only_calls_super_changes_nothing(kind, given):
    found, expected = (
        trained(library, **given, **({"model": llama(), **TEXTS} if kind == "tokens" else {}))
        for library in (with_mixin(PassesOn), compat)
    )
    assert_same_history(found.state.log_history, expected.state.log_history)


def test_evaluation_stays_padding_free_beside_a_training_step():
    assert trained(with_mixin(PassesOn), max_steps=1, eval_strategy="steps")._chooser.paths[False].is_packed


def test_a_training_step_under_autocast_sees_the_weights_that_it_changes():
    ours, peer = (trained(with_mixin(Adversarial, one), bf16=True, max_steps=2) for one in (compat, transformers))
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert "forward" not in vars(ours.model)


def test_a_training_step_is_redone_when_memory_runs_out():
    failures = [True]

    class Failing:
        def training_step(self, model, inputs):
            loss = super().training_step(model, inputs)
            if self.state.global_step == 1 and self.accelerator.sync_gradients and failures and failures.pop():
                raise torch.OutOfMemoryError("out of memory")
            return loss

    found, expected = (
        trained(with_mixin(Failing), tiny.classifier("bert"), gradient_accumulation_steps=2) for _ in "ab"
    )
    assert not failures
    assert_same_history(found.state.log_history, expected.state.log_history)


def test_batches_that_only_the_training_step_understands():
    class Pairs:
        def get_train_dataloader(self):
            rows = [(torch.tensor(row["input_ids"][:3]), row["label"]) for row in ROWS]
            return self.accelerator.prepare(DataLoader(rows, 8, shuffle=True))

        def training_step(self, model, inputs, num_items_in_batch):
            (loss := model(inputs[0], labels=inputs[1]).loss).backward()
            return loss.detach()

    both(Pairs)


@pytest.mark.parametrize("kind", ["weighted", "seeded", "random", "grouped"])
def test_samplers_give_the_peers_batches_and_resume(kind):
    class Samples:
        def _get_train_sampler(self, train_dataset=None):
            if kind in ("grouped", "random"):
                return super()._get_train_sampler(train_dataset) if kind == "grouped" else RandomSampler(ROWS, True, 20)
            generator = torch.Generator().manual_seed(1) if kind == "seeded" else None
            return WeightedRandomSampler([1 + row["label"] for row in ROWS], 30, generator=generator)

    given = (
        {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 3} if kind == "grouped" else {}
    )
    given |= {"save_steps": 13 if kind == "grouped" else 5}
    ours, _ = both(Samples, **given)
    assert ours._chooser.paths[True].is_packed
    resumed = trained(with_mixin(Samples), resume=f"snugfit.compat/checkpoint-{given['save_steps']}", **given)
    assert losses(resumed) == pytest.approx(losses(ours), rel=1e-6)  # The first step decides the micro-batch size.


def test_grouped_rows_are_predicted_in_order():
    seen = []
    parts = {"compute_metrics": lambda found: seen.append(found.label_ids.tolist()) or {}}
    grouped, plain = (trainer(parts=parts, group_by_length=groups).predict(ROWS) for groups in (True, False))
    assert grouped.predictions == pytest.approx(plain.predictions, abs=1e-5)
    assert seen == [[row["label"] for row in ROWS]] * 2
    assert next(iter(trainer(group_by_length=True).get_eval_dataloader()))["labels"].tolist() != seen[0][:8]


def test_an_evaluation_sampler_and_a_loop_of_the_scripts_own():
    class Evaluates:
        def _get_eval_sampler(self, eval_dataset):
            return list(range(len(eval_dataset) - 1, 7, -1))

        def evaluate(self, **_):
            hits = [
                self.accelerator.gather_for_metrics(self.model.eval()(**batch).logits.argmax(1) == batch["labels"])
                for batch in self.get_eval_dataloader()
            ]
            self.log(metrics := {"eval_hits": int(torch.cat(hits).sum()), "eval_rows": len(torch.cat(hits))})
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    ours, _ = both(Evaluates, eval_strategy="epoch")
    assert ours.evaluate()["eval_rows"] == 22


def test_saving_and_loading():
    class Saves:
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, self.model.state_dict())
            Path(output_dir, "name.txt").write_text(Path(output_dir).name)

        def _save_checkpoint(self, model, trial):
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir()
            (folder / "before.txt").touch()
            super()._save_checkpoint(model, trial)

        def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            self.loaded = Path(resume_from_checkpoint, "name.txt").read_text()

        def _load_best_model(self):
            super()._load_best_model()
            self.best = Path(self.state.best_model_checkpoint, "name.txt").read_text()

    given = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    ours, peer = both(Saves, **given, metric_for_best_model="loss", greater_is_better=True)
    assert ours.best == peer.best == "checkpoint-4"
    names = [{path.name for path in Path(one.args.output_dir, "checkpoint-4").iterdir()} for one in (ours, peer)]
    assert names[0] == names[1] | {"snugfit_state.json"}
    resumed = trained(with_mixin(Saves), resume="snugfit.compat/checkpoint-4", output_dir="again")
    assert (resumed.loaded, losses(resumed)) == ("checkpoint-4", losses(ours))


def test_a_subclass_that_logs_the_loss_itself():
    class Logs:
        def _maybe_log_save_evaluate(self, tr_loss, grad_norm, model, *more, **named):
            if self.control.should_log:
                steps = self.state.global_step - self._globalstep_last_logged
                self.log({"loss": tr_loss.item() / steps, "steps": steps, "norm": grad_norm.item()})
                self._total_loss_scalar += tr_loss.item()
                self._globalstep_last_logged = self.state.global_step
                tr_loss -= tr_loss
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, *more, **named)

    ours, _ = both(Logs, logging_steps=3, eval_strategy="epoch")
    assert [line["steps"] for line in ours.state.log_history if "steps" in line] == [3, 3]
    assert ours._chooser.paths[True].is_packed


def test_the_optimizers_class_the_columns_and_the_flops():
    class Chooses:
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return torch.optim.SGD, {"lr": 0.1}

        def _set_signature_columns_if_needed(self):
            self._signature_columns = ["input_ids", "label", "weight"]

        def compute_loss(self, model, inputs, **named):
            return inputs.pop("weight").mean() * super().compute_loss(model, inputs, **named)

        def floating_point_ops(self, inputs):
            return 7

    ours, _ = both(Chooses, rows=[{**row, "weight": 1.0 + row["label"], "text": "w1"} for row in ROWS])
    assert ours.state.total_flos == 7 * 8


def test_on_substep_end_sees_each_batchs_gradient():
    class Look(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            seen.append(state.global_step + float(model.lm_head.weight.grad.norm()))

    seen, found = [], []
    for library in (compat, transformers):
        trained(library, llama(), TEXTS["rows"], TEXTS["parts"] | {"callbacks": [Look]}, gradient_accumulation_steps=3)
        found.append([seen.pop(0) for _ in range(len(seen))])
    assert len(found[0]) == 4
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_older_signatures_get_the_arguments_that_they_name():
    def older(tr_loss, model, trial, epoch, ignore_keys_for_eval):
        return tr_loss, model, ignore_keys_for_eval

    given = {
        "tr_loss": 0,
        "grad_norm": 1,
        "model": 2,
        "trial": 3,
        "epoch": 4,
        "ignore_keys_for_eval": 5,
        "start_time": 6,
    }
    assert overrides.call(older, **given) == (0, 2, 5)
    assert overrides.call(lambda: 1, train_dataset=ROWS) == 1
    assert overrides.call(lambda net, batch, count=None: count, model=1, inputs=2, num_items_in_batch=3) == 3
    assert overrides.call(lambda model, inputs, count=None: count, model=1, inputs=2, num_items_in_batch=3) == 3


def test_every_method_of_the_peer_is_there_or_refused():
    names = {name for name, value in vars(transformers.Trainer).items() if inspect.isfunction(value)}
    assert {name for name in names if not hasattr(compat.Trainer, name)} <= set(overrides.NOT_CALLED)
    one = trainer()
    one._run_epoch = print
    with pytest.raises(snugfit.SettingsError, match="_run_epoch"):
        one.train()
    with pytest.raises(AttributeError, match="has no 'save_state'"):
        one.accelerator.save_state()


def searched(library, pruner=None, space=None, **given):
    def model_init(trial):
        layers = trial.suggest_int("layers", 1, 2) if trial else 1
        return tiny.classifier("bert", **NO_DROPOUT, num_hidden_layers=layers)

    def hp_space(trial):
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
            "per_device_train_batch_size": trial.suggest_categorical("size", [8, 16]),
        } | (space(trial) if space else {})

    given |= {"num_train_epochs": 2, "data_seed": 1, "disable_tqdm": True, "use_cpu": True}
    args = library.TrainingArguments(**{"output_dir": library.__name__} | given)
    one = library.Trainer(None, args, None, ROWS, ROWS, WORDS, model_init)
    options = {"sampler": optuna.samplers.RandomSampler(0), "pruner": pruner or optuna.pruners.NopPruner()}
    return one.hyperparameter_search(hp_space, lambda found: found["eval_loss"], 3, backend="optuna", **options)


class PrunesTheSecond(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 1


@pytest.mark.parametrize("given", [{}, {"eval_strategy": "epoch", "pruner": PrunesTheSecond()}])
def test_hyperparameter_search_finds_what_the_peer_finds(given):
    ours, peer = searched(compat, **given), searched(transformers, **given)
    assert (ours.run_id, ours.hyperparameters) == (peer.run_id, peer.hyperparameters)
    assert ours.objective == pytest.approx(peer.objective, rel=1e-4)
    saved = [
        sorted(Path(out).glob("run-*/checkpoint-*/trainer_state.json")) for out in ("snugfit.compat", "transformers")
    ]
    assert [path.parts[1:] for path in saved[0]] == [path.parts[1:] for path in saved[1]]
    assert len(saved[0]) == (2 if given else 3)
    assert json.loads(saved[0][0].read_text())["trial_params"] == json.loads(saved[1][0].read_text())["trial_params"]


def test_a_trial_that_diverges_fails_alone_and_other_backends_are_refused():
    assert searched(compat, space=lambda trial: {"learning_rate": 1e30} if trial.number < 2 else {}).run_id == "2"
    with pytest.raises(snugfit.SettingsError, match="no 'ray' backend"):
        trainer().hyperparameter_search(backend="ray")
    with pytest.raises(snugfit.SettingsError, match="model_init"):
        trainer().hyperparameter_search()


@pytest.mark.slow
def test_subclasses_in_two_processes(tmp_path):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", "tests.compat.two_processes", tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    finished(subprocess.Popen(command, cwd=ROOT, env=environment, text=True, stdout=-1, stderr=subprocess.STDOUT))
    assert len(list(tmp_path.glob("passed-*"))) == 2
