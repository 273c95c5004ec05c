"""A language model at work on many rows: writing, filling masks, and being scored."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit import metrics, text_metrics
from snugfit.batching import Cost, Rows, cut
from snugfit.config import Generation
from snugfit.data.examples import Examples
from snugfit.data.pairs import UNANSWERABLE
from snugfit.data.sequences import NO_TARGET, Sequences
from snugfit.data.tokens import Tokens, tokenize
from snugfit.engine.job import Job
from snugfit.engine.ladder import Rung
from snugfit.engine.passes import Passes
from snugfit.errors import DataError
from snugfit.inference import search
from snugfit.inference.steps import DecoderSteps, Seq2SeqSteps, Steps
from snugfit.metrics import Array, Scorer
from snugfit.planning.memory import ModelMemory
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks import LanguageTask
from snugfit.tasks.language import report_cuts
from snugfit.tasks.language_job import LanguageJob
from snugfit.tasks.masked_lm import MaskedLm
from snugfit.tasks.seq2seq import Seq2Seq

Running = Callable[[Job, float, bool], AbstractContextManager[Passes]]
"""Takes a job, the cost of its largest row, and whether the work is writing. Inside, the budget holds."""
Prediction = dict[str, Any]
_SUGGESTIONS = 5
# An encoder reads a batch in parts, since its activations are larger than what writing keeps of them.
_ENCODER_PARTS = 8


@dataclass
class Findings:
    """What scores are made from. `tokens` has each sequence's loss, hits and targets."""

    tokens: list[Array] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    references: list[Sequence[str]] = field(default_factory=list)

    def scores(self, kind: str | None, *, intervals: bool = True) -> dict[str, float]:
        scorers: list[tuple[Scorer, int]] = []
        if self.outputs:
            has_no_answer = not all(self.references)
            outputs = ["" if has_no_answer and text.lower() == UNANSWERABLE else text for text in self.outputs]
            scorers.append((text_metrics.written(str(kind), outputs, self.references), len(outputs)))
        if self.tokens:
            rows = np.concatenate(self.tokens)
            scorers.append((text_metrics.tokens(*rows.T), len(rows)))
        found = [metrics.summary(score, None, rows) if intervals else score(np.ones(rows)) for score, rows in scorers]
        return {name: value for scores in found for name, value in scores.items()}


@dataclass(frozen=True)
class Writer:
    """`most` is the number of tokens to write where a Generation names none."""

    task: LanguageTask
    vocabulary: Vocabulary
    memory: ModelMemory
    running: Running
    most: int

    def examine(self, parts: Iterable[Examples], how: Generation | None) -> Findings:
        """With no `how`, nothing is written. A seq2seq model is scored on its writing alone."""
        findings, counts = Findings(), np.zeros(4, int)
        for examples in parts:
            truncated = idle = 0
            if how:
                written, truncated = self.write([text for (text,) in examples.texts], examples.places, how, counts[0])
                findings.outputs += [prediction["text"] for prediction in written]
                findings.references += examples.targets.tolist()
            if not isinstance(self.task, Seq2Seq):
                encoded = self.task.encode(examples)
                truncated, idle = encoded.cut, int((encoded.sequences.counts[: len(examples.texts)] == 0).sum())
                findings.tokens.append(self._measure(encoded.sequences))
            counts += (len(examples.texts), truncated, 0, idle)
        report_cuts(self.task.limits, *counts.tolist())
        if findings.tokens and not sum(map(len, findings.tokens)):
            raise DataError("No row has a target token left to score. Train with a higher --max-length.")
        return findings

    def write(
        self, texts: Sequence[str], places: Sequence[str], how: Generation, first: int = 0
    ) -> tuple[list[Prediction], int]:
        """A prediction for each text, in order, and how many were truncated. `first` is the first one's number."""
        if isinstance(self.task, MaskedLm):
            return self._fill(self.task, texts)
        model, (prompts, truncated) = self.vocabulary.model, self.task.prompts(texts, places)
        stops, most = self.task.stops(model), how.max_new_tokens or self.most
        costs = self.memory.writing(prompts.lengths, most, how.beams)[:, None]

        def work(rows: Rows, rung: Rung) -> list[Prediction]:
            batch = prompts.take(rows)
            requests = [
                self._request(ids, most, first + row, stops) for ids, row in zip(batch.rows(), rows, strict=True)
            ]
            steps = self._start(batch, rung)
            if how.beams > 1:
                written = search.beam_search(steps, requests, stops, how.beams, model.generation_config)
            else:
                written = search.one_by_one(steps, requests, stops, how)
            return [self._prediction(ids, request, stops) for ids, request in zip(written, requests, strict=True)]

        job = self._job(Sequences(prompts, prompts))
        with self.running(job, costs.max() + job.cost.of(job.lengths.max(0, keepdims=True)), True) as passes:
            return passes.each(costs, Cost(padded=1), work), truncated

    def _job(self, sequences: Sequences) -> LanguageJob:
        return LanguageJob(self.vocabulary, self.memory.cost, self.task, sequences)

    def _measure(self, sequences: Sequences) -> Array:
        job = self._job(sequences)
        rows = np.flatnonzero(job.weights)
        if not len(rows):
            return np.empty((0, 3))
        with self.running(job, job.cost.of(job.lengths.max(0, keepdims=True)), False) as passes:
            return np.stack([*passes.outputs(rows), job.weights[rows]], axis=1)

    def _request(self, prompt: Array, most: int, number: int, stops: list[int]) -> search.Request:
        context = [self.task.first] if isinstance(self.task, Seq2Seq) else prompt.tolist()
        most = min(most, (self.task.source.positions or 2**31) - len(context))
        config, device = self.vocabulary.model.generation_config, self.memory.device.torch
        return search.Request(context, most, int(number), search.rules_of(config, len(context), most, stops, device))

    def _start(self, prompts: Tokens, rung: Rung) -> Steps:
        model, device = self.vocabulary.model, self.memory.device.torch
        if not isinstance(self.task, Seq2Seq):
            return DecoderSteps(model, prompts, device)
        rows: dict[int, Tensor] = {}
        for part in cut(prompts.lengths[:, None], self.memory.cost, rung.forward_tokens / _ENCODER_PARTS):
            states = self.vocabulary.network.encode(prompts.take(part)).split(prompts.lengths[part].tolist())
            rows |= zip(part.tolist(), states, strict=True)
        padded = torch.nn.utils.rnn.pad_sequence([rows[row] for row in sorted(rows)], batch_first=True)
        return Seq2SeqSteps(
            model, padded, torch.from_numpy(prompts.padded(0)[1]).to(device, torch.long), self.task.first
        )

    def _prediction(self, ids: list[int], request: search.Request, stops: list[int]) -> Prediction:
        is_forced = len(ids) == request.most and self.vocabulary.model.generation_config.forced_eos_token_id is not None
        text = self.task.decode(ids[:-1] if ids[-1] in stops else ids)
        return {"text": text, "finish_reason": "stop" if ids[-1] in stops and not is_forced else "length"}

    def _fill(self, task: MaskedLm, texts: Sequence[str]) -> tuple[list[Prediction], int]:
        tokens, truncated = tokenize(task.tokenizer, [(text,) for text in texts], task.limits.max_length)
        masked = Sequences(tokens, tokens).with_ids(tokens.ids, np.where(tokens.ids == task.mask, 0, NO_TARGET))

        def work(rows: Rows, rung: Rung) -> list[list[Any]]:
            batch = masked.take(rows)
            chances, ids = self.vocabulary.logits(batch).float().softmax(1).topk(_SUGGESTIONS)
            found = [
                [{"token": task.decode([token]), "score": score} for score, token in zip(*mask, strict=True)]
                for mask in zip(chances.tolist(), ids.tolist(), strict=True)
            ]
            return [found[end - count : end] for count, end in zip(batch.counts, batch.counts.cumsum(), strict=True)]

        job = self._job(masked)
        with self.running(job, job.cost.of(job.lengths.max(0, keepdims=True)), False) as passes:
            suggestions = passes.each(job.lengths, job.cost, work)
        predictions = []
        for text, masks in zip(texts, suggestions, strict=True):
            for best, *_ in masks:
                text = text.replace(task.tokenizer.mask_token, best["token"], 1)
            predictions.append({"text": text, "masks": masks})
        return predictions, truncated
