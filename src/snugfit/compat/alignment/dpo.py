"""`DPOTrainer`: what a TRL script calls."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import PLAIN, ForwardOptions, Rows
from snugfit.compat.alignment.config import DPOConfig
from snugfit.compat.alignment.trainer import AlignmentTrainer, CarriedStep, padded_batch, stock_vocabulary
from snugfit.compat.batches import Batch, length_of
from snugfit.compat.paths import inner_of
from snugfit.compat.sft import model as models
from snugfit.compat.sft.preparing import as_dataset
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, SettingsError
from snugfit.metrics import Array
from snugfit.speedups.prefixes import common_length
from snugfit.tasks.alignment.comparisons import Comparisons
from snugfit.tasks.alignment.methods import Method
from snugfit.tasks.alignment.objective import PreferenceObjective, read_logps
from snugfit.tasks.alignment.rollouts import adapters_off
from snugfit.tasks.alignment.scores import Preferences
from snugfit.utils.rng import RngKey

_ROWS_AT_ONCE = 256


def _encoded(tokenizer: Any, row: dict[str, Any]) -> dict[str, list[int]]:
    """As in TRL, an answer starts where the prompt's tokens first differ from either whole text's."""
    if not row.keys() >= {"chosen", "rejected"}:
        raise DataError("DPOTrainer needs rows with 'chosen' and 'rejected', and any 'prompt'. Rename the columns.")
    prompt, answers = row.get("prompt"), [row["chosen"], row["rejected"]]
    if prompt is None or isinstance(prompt, str) != isinstance(answers[0], str):
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(*answers, strict=False))])
        shared = min(shared, min(map(len, answers)) - 1) - (answers[0][shared - 1 : shared] == " ")
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    if isinstance(prompt, str):
        texts = [prompt, *(prompt + one.removesuffix(tokenizer.eos_token) + tokenizer.eos_token for one in answers)]
        asked, *wholes = tokenizer(texts)["input_ids"]
    else:
        write = partial(tokenizer.apply_chat_template, tools=row.get("tools") or None, return_dict=False)
        asked, wholes = write(prompt, add_generation_prompt=True), [write(prompt + answer) for answer in answers]
    start = min(common_length(np.array(asked), np.array(whole)) for whole in wholes)
    return {"prompt_ids": asked[:start], "chosen_ids": wholes[0][start:], "rejected_ids": wholes[1][start:]}


def _comparisons(step: CarriedStep) -> Comparisons:
    is_good = np.tile([True, False], (len(step.lengths) // 2, 1))
    return Comparisons(step.sequences, is_good, step.sequences.counts.reshape(-1, 2))


class _Noted(PreferenceObjective):
    """It keeps the log probabilities of its passes, for the log."""

    seen: dict[int, Tensor]

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        losses, logps = super().forward(rows, rng_key, options)
        self.seen.update(zip(rows.tolist(), logps, strict=True))
        return losses, logps


class DPOTrainer(AlignmentTrainer):
    """Takes the arguments of trl.DPOTrainer, and its older `tokenizer`. The reference scores each answer once."""

    def __init__(
        self, model: Any, ref_model: Any = None, args: Any = None, data_collator: Any = None, train_dataset: Any = None,
        eval_dataset: Any = None, processing_class: Any = None, compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[Any] | None = None, optimizers: tuple[Any, Any] | None = (None, None),
        quantization_config: Any = None, peft_config: Any = None, *, tokenizer: Any = None, **others: Any,
    ) -> None:  # fmt: skip
        others |= {"data_collator": data_collator, "compute_metrics": compute_metrics}
        model = self._open(DPOConfig, model, args, processing_class or tokenizer, quantization_config, others)
        if ref_model is model:
            raise SettingsError("ref_model is the model that is trained. Leave it out: its start is the reference.")
        self.ref_model = ref_model and inner_of(models.load_model(ref_model, self.args, None))
        self._method = Method("ipo" if self.args.loss_type == "ipo" else "dpo", self.args.beta)
        # A new adapter changes nothing yet, so without it the model is its own reference.
        self._has_reference = bool(self.ref_model or peft_config)
        self._known: dict[int, float] = {}
        self._latest: _Noted | None = None
        self._has_trained = False
        model = model if peft_config is None else models.adapted(model, peft_config, [])
        datasets = self._prepared(train_dataset), self._prepared(eval_dataset)
        super().__init__(
            model,
            self.args,
            self._collate,
            *datasets,
            self.processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
        )

    def _prepared(self, rows: Any) -> Any:
        if isinstance(rows, dict):
            return {name: self._prepared(some) for name, some in rows.items()}
        if rows is None or isinstance(rows, str) or "chosen_ids" in next(iter(rows := as_dataset(rows))):
            return rows
        most = self.args.max_length if self.args.truncation_mode == "keep_start" else None
        rows = rows.map(partial(_encoded, self.processing_class))
        first = self.args.max_prompt_length
        return rows.filter(lambda row: len(row["prompt_ids"][-(first or 0) :]) < most) if most else rows

    def _collate(self, rows: list[dict[str, Any]]) -> Batch:
        """A pair's answers follow each other."""
        args, sequences, starts = self.args, [], []
        for row in rows:
            prompt = row["prompt_ids"][-(args.max_prompt_length or 0) :]
            for whole in (prompt + row["chosen_ids"], prompt + row["rejected_ids"]):
                skipped = (
                    max(0, len(whole) - args.max_length)
                    if args.max_length and args.truncation_mode == "keep_end"
                    else 0
                )
                sequences.append(whole[skipped:][: args.max_length])
                starts.append(len(prompt) - skipped)
        return padded_batch(sequences, starts, self.processing_class.pad_token_id)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """With no other reference, the model scores all the rows before it changes."""
        held = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for rows in () if self._has_reference or self._has_trained else filter(None, [self.train_dataset, *held]):
            if length_of(rows) is None:
                raise SettingsError("A stream cannot be scored before training. Give ref_model, or peft_config.")
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                batch = self._collate([rows[place] for place in range(start, min(len(rows), start + _ROWS_AT_ONCE))])
                with self._working():
                    self._reference(*self._reading([batch]))
        self._has_trained = True
        return super().train(*arguments, **keywords)

    def _reference(self, step_runner: StepRunner, step: CarriedStep) -> Array:
        comparisons = _comparisons(step)
        keys = comparisons.keys()
        new = np.flatnonzero([not all(key in self._known for key in pair) for pair in keys.tolist()])
        if len(new) and self._has_trained and not self._has_reference:
            raise SettingsError("The reference did not score these rows. Give them as eval_dataset, or give ref_model.")
        way = (
            stock_vocabulary(self.ref_model.to(step_runner.device.torch).eval()) if self.ref_model else step.vocabulary
        )
        with adapters_off(way.model) if self._has_reference and not self.ref_model else nullcontext():
            found = read_logps(step_runner, way, comparisons, new)
        self._known.update(zip(keys[new].ravel().tolist(), found.ravel().tolist(), strict=True))
        return np.vectorize(self._known.get, [np.float32])(keys)

    def _roll_out(self, step_runner: StepRunner, step: CarriedStep, rng_key: RngKey) -> tuple[Objective, Rows]:
        self._note_latest()
        self._latest = objective = _Noted(step.vocabulary, step.cost, _comparisons(step), self._method)
        objective.reference, objective.seen = self._reference(step_runner, step), {}
        return objective, 2 * np.arange(len(objective.lengths))

    def _note_latest(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            own = (
                dict(zip(latest.seen, torch.stack([*latest.seen.values()]).tolist(), strict=True))
                if latest.seen
                else {}
            )
            every = {row: logps for found in self.machine.process_group.gather(own) for row, logps in found.items()}
            stats = self._of_logps(
                latest.comparisons, np.array([every[row] for row in sorted(every)]), latest.reference
            )
            self._note({name: value for name, value in stats.items() if name != "loss"})

    def _of_logps(self, pairs: Comparisons, logps: Array, reference: Array) -> dict[str, float]:
        found = Preferences.of_logps(self._method, logps, reference, pairs.counts, pairs.is_good, pairs.sizes)
        columns = {"loss": found.losses, "rewards/accuracies": found.margins > 0, "rewards/margins": found.margins}
        for side, name in enumerate(("chosen", "rejected")):
            columns |= {f"rewards/{name}": found.rewards[:, side], f"logps/{name}": logps[:, side]}
        return {name: float(column.mean()) for name, column in columns.items()}

    def _scores(self, step_runner: StepRunner, step: CarriedStep, dataset: Any) -> dict[str, float]:
        pairs, reference = _comparisons(step), self._reference(step_runner, step)
        return self._of_logps(
            pairs, read_logps(step_runner, step.vocabulary, pairs, np.arange(len(reference))), reference
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return super().get_eval_dataloader(self._prepared(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._prepared(test_dataset))

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        self._note_latest()
        super().log(logs, start_time)
