"""A language model at work on many rows: generating text, filling masks, and being scored."""

from __future__ import annotations

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows, cut
from snugfit.config import Generation
from snugfit.data.examples import Examples
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError
from snugfit.generation import search
from snugfit.inference.loading import Running
from snugfit.metrics import Array
from snugfit.planning.memory import ModelMemory
from snugfit.tasks.language.filling import fill_masks
from snugfit.tasks.language.masked_lm import MaskedLm
from snugfit.tasks.language.objective import LanguageObjective
from snugfit.tasks.language.problem import LanguageProblem, report_cuts
from snugfit.tasks.language.results import GenerationResults
from snugfit.tasks.language.seq2seq import Seq2Seq
from snugfit.utils.deferred import torch
from snugfit.utils.messages import Counting

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.generation.continuous import Scheduler
    from snugfit.generation.steps import Steps
    from snugfit.speedups.vocabulary import Vocabulary


log = logging.getLogger(__name__)
Prediction = dict[str, Any]
# An encoder reads a batch in parts, since its activations are larger than what generation keeps of them.
_ENCODER_PARTS = 8


class Partial(NamedTuple):
    """A row's text so far, with the tokens that were read and generated for it."""

    text: str
    read: int
    written: int
    logprobs: Sequence[dict[str, Any]] = ()
    """Of the tokens that are new since the last time, in OpenAI's form."""


@dataclass(frozen=True)
class Extras:
    """What a request to the server may ask for beside `Generation`. `tools` is JSON."""

    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    top_logprobs: int | None = None
    tools: str = "[]"

    @property
    def changes_scores(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty)


Watch = Callable[[int, Partial], bool]
"""Takes a row's number and its progress, and returns whether to stop generating for it."""


def is_continuous(memory: ModelMemory, how: Generation) -> bool:
    """Whether rows can join a batch that is under way. That needs a decoder on the padding-free path."""
    return bool(memory.family and how.beams == 1 and not (memory.shape.has_source or memory.shapes))


@dataclass(frozen=True)
class TextGenerator:
    """`most` is the number of tokens to generate where the settings name none. The last two are for masks."""

    problem: LanguageProblem
    vocabulary: Vocabulary
    memory: ModelMemory
    running: Running
    most: int
    watch: Watch | None = None
    top_k: int | None = None
    details: bool = False
    extras: Extras = Extras()
    records: bool = True
    """Whether it may record CUDA graphs."""

    def examine(self, parts: Iterable[Examples], how: Generation | None, *, warns: bool = True) -> GenerationResults:
        """With no `how`, nothing is generated."""
        findings, counts = GenerationResults(), np.zeros(4, int)
        for examples in parts:
            encoded, rows = self.problem.encode(examples), len(examples.texts)
            self._add_findings(findings, examples, encoded.sequences, how, counts[0])
            counts += (rows, encoded.cut, 0, (encoded.sequences.counts[:rows] == 0).sum())
        if warns:
            report_cuts(self.problem.limits, *counts.tolist())
        if not sum(map(len, findings.tokens)):
            raise DataError("No row has a target token left to score. Train with a higher --max-length.")
        return findings

    def _add_findings(
        self, findings: GenerationResults, examples: Examples, sequences: Sequences, how: Generation | None, first: int
    ) -> None:
        """`sequences` are the examples' own. A seq2seq model reads each source once, for both loss and generation."""
        is_shared = bool(how and sequences.source)
        if how:
            prompts = sequences.source or self.problem.prompts([text for (text,) in examples.texts], examples.places)[0]
            written, sums = zip(*self._write(prompts, how, first, sequences if is_shared else None), strict=True)
            findings.outputs += [prediction["text"] for prediction in written]
            findings.references += examples.targets.tolist()
        findings.tokens.append(np.array(sums) if is_shared else self.measure(sequences))
        losses, _, counts = findings.tokens[-1][: len(examples.texts)].T
        findings.losses.append(losses / np.maximum(counts, 1))

    def write(
        self, texts: Sequence[str], places: Sequence[str], how: Generation, first: int = 0
    ) -> tuple[list[Prediction], int]:
        """A prediction for each text, in order, and how many were truncated. `first` is the first one's number."""
        if isinstance(self.problem, MaskedLm):
            return fill_masks(self.problem, self._job, self.running, texts, self.top_k, self.details)
        prompts, truncated = self.problem.prompts(texts, places)
        return [prediction for prediction, _ in self._write(prompts, how, first, None)], truncated

    def _write(
        self, prompts: Tokens, how: Generation, first: int, measured: Sequences | None
    ) -> list[tuple[Prediction, Any]]:
        """With `measured`, each row also gets its loss, hits and targets."""
        if is_continuous(self.memory, how):
            return [(self.prediction(request), ()) for request in self.complete(prompts, how, first)]
        objective, (costs, cost) = self._job(Sequences(prompts, prompts)), self._costs(prompts, how)
        tally = Counting("Generated text for", rows=first)

        def work(rows: Rows, microbatch: MicrobatchConfig) -> Iterable[tuple[Prediction, Any]]:
            batch = prompts.take(rows)
            asked = self.requests(batch, how, first + rows)
            written, sums = self._continue(batch, asked, how, measured and measured.take(rows), microbatch)
            tally.add(len(rows))
            return zip(map(self.prediction, asked, written), sums, strict=True)

        with self.running(objective, self.least_cost(prompts, how), True) as step_runner:
            return step_runner.each(costs, cost, work)

    def least_cost(self, prompts: Tokens, how: Generation) -> float:
        """The memory that the longest of these needs by itself."""
        return self._costs(prompts, how)[0].max() + self.memory.cost.of_longest(prompts.lengths[:, None])

    def complete(self, prompts: Tokens, how: Generation, first: int = 0) -> list[search.Request]:
        """Finished requests, by continuous batching. Sorted, rows with a common prefix are under way together."""
        asked = self.requests(prompts, how, first + np.arange(len(prompts.lengths)))
        tally = Counting("Generated text for", rows=first)
        with self.running(self._job(Sequences(prompts, prompts)), self.least_cost(prompts, how), True) as step_runner:

            def work(rows: Rows, microbatch: MicrobatchConfig, results: dict[int, list[int]]) -> None:
                def done(request: search.Request) -> None:
                    results[request.number - first] = request.written
                    tally.add(1)

                waiting = sorted((asked[row] for row in rows), key=lambda request: request.context)
                self._run(self._scheduler(step_runner, waiting, done), step_runner, microbatch)

            for request, written in zip(asked, step_runner.fill_in(*self._costs(prompts, how), work), strict=True):
                request.written = written
        return asked

    def serve(self, more: Callable[[], Iterable[search.Request]], done: Callable[[search.Request], None]) -> None:
        """Until `more` has no request, and all are `done`."""
        if not (waiting := list(more())):
            return
        prompts = Tokens.of([request.context for request in waiting])
        with self.running(self._job(Sequences(prompts, prompts)), 1, True) as step_runner:
            self.vocabulary.model.eval()
            step_runner.attempt(partial(self._run, self._scheduler(step_runner, waiting, done, more), step_runner))

    def _scheduler(
        self, step_runner: StepRunner, waiting: list[search.Request], done: Callable[[search.Request], None],
        more: Callable[[], Iterable[search.Request]] | None = None,
    ) -> Scheduler:  # fmt: skip
        from snugfit.generation.continuous import Scheduler

        records = self.records and not step_runner.shard
        return Scheduler(self.vocabulary, self.memory, deque(waiting), done, more, records)

    def _run(self, scheduler: Scheduler, step_runner: StepRunner, microbatch: MicrobatchConfig) -> None:
        with step_runner.inferring():
            scheduler.run(microbatch.forward_tokens, step_runner.watched)

    def _costs(self, prompts: Tokens, how: Generation) -> tuple[Rows, Cost]:
        """Each row's memory, and how the rows of a batch add up."""
        return self.memory.writing(prompts.lengths, how.max_new_tokens or self.most, how.beams)[:, None], Cost(padded=1)

    def _continue(
        self,
        prompts: Tokens,
        asked: Sequence[search.Request],
        how: Generation,
        measured: Sequences | None,
        microbatch: MicrobatchConfig,
    ) -> tuple[list[list[int]], Array]:
        """One batch's tokens, and its sums if it is measured."""
        model, (steps, sums) = self.vocabulary.model, self._begin(prompts, how, measured, microbatch)
        if how.beams > 1:
            return search.beam_search(steps, asked, self.problem.stops(model), how.beams, model.generation_config), sums
        return search.one_by_one(steps, asked), sums

    def _begin(
        self, prompts: Tokens, how: Generation, measured: Sequences | None, microbatch: MicrobatchConfig
    ) -> tuple[Steps, Array]:
        from snugfit.generation.steps import DecoderSteps, Seq2SeqSteps
        from snugfit.speedups.networks import in_rows

        model, sums = self.vocabulary.model, np.empty((len(prompts.lengths), 0))
        if not isinstance(self.problem, Seq2Seq):
            return DecoderSteps(model, prompts, self.memory.device.torch), sums
        states = self._encode(prompts, microbatch)
        sums = self._measure_read(replace(measured, read=states), microbatch) if measured else sums
        return Seq2SeqSteps(model, in_rows(states, prompts)[0], prompts.padded(0)[1], self.problem.first), sums

    def _encode(self, prompts: Tokens, microbatch: MicrobatchConfig) -> Tensor:
        rows: dict[int, Tensor] = {}
        for part in cut(prompts.lengths[:, None], self.memory.cost, microbatch.forward_tokens / _ENCODER_PARTS):
            states = self.vocabulary.network.encode(prompts.take(part)).split(prompts.lengths[part].tolist())
            rows |= zip(part.tolist(), states, strict=True)
        return torch.cat([rows[row] for row in sorted(rows)])

    def _measure_read(self, batch: Sequences, microbatch: MicrobatchConfig) -> Array:
        assert batch.source
        objective = self._job(batch)
        sums, states = np.empty((len(batch.lengths), 3)), batch.read.split(batch.source.lengths.tolist())
        for part in cut(batch.lengths, objective.cost, microbatch.forward_tokens / 2):
            rows = replace(batch.take(part), read=torch.cat([states[row] for row in part]))
            found = objective.sums(rows, None, ForwardOptions(chunk=min(microbatch.chunk, PLAIN.chunk)))
            sums[part] = np.stack([*(column.cpu().numpy() for column in found), rows.counts], axis=1)
        return sums

    def _job(self, sequences: Sequences) -> LanguageObjective:
        return LanguageObjective(self.vocabulary, self.memory.cost, self.problem, sequences)

    def measure(self, sequences: Sequences) -> Array:
        objective = self._job(sequences)
        rows = np.flatnonzero(objective.weights)
        if not len(rows):
            return np.empty((0, 3))
        with self.running(objective, objective.cost.of_longest(objective.lengths), False) as step_runner:
            return self._measure_rows(step_runner, objective, rows)

    def _measure_rows(self, step_runner: StepRunner, objective: LanguageObjective, rows: Rows) -> Array:
        return np.stack([*step_runner.outputs(rows), objective.weights[rows]], axis=1)

    def requests(self, prompts: Tokens, how: Generation, numbers: Rows) -> list[search.Request]:
        stops, found = self.problem.stops(self.vocabulary.model), []
        for prompt, number in zip(prompts.rows(), numbers.tolist(), strict=True):
            context = [self.problem.first] if isinstance(self.problem, Seq2Seq) else prompt.tolist()
            most = min(how.max_new_tokens or self.most, (self.problem.source.positions or 2**31) - len(context))
            request = search.Request(context, most, number, stops, how, self._rules(len(context), most, stops))
            request.top_logprobs = self.extras.top_logprobs
            request.watch = self.watch and partial(self._tell, request, len(prompt))
            found.append(request)
        return found

    def _rules(self, context: int, most: int, stops: list[int]) -> list[Any]:
        device = torch.device("cpu") if self.memory.shapes else self.memory.device.torch
        config, extras = self.vocabulary.model.generation_config, self.extras
        if extras.repetition_penalty:
            config = copy.copy(config)
            config.repetition_penalty = extras.repetition_penalty
        penalties = search.Penalties(context, extras.frequency_penalty, extras.presence_penalty)
        return search.rules_of(config, context, most, stops, device) + [penalties] * any(astuple(penalties)[1:])

    def _tell(self, request: search.Request, read: int, ids: list[int]) -> bool:
        assert self.watch
        logprobs = [
            self._spelt(ids[-1], new.value) | {"top_logprobs": [self._spelt(*other) for other in new.top]}
            for new in request.logprobs[-1:]
            if ids[-1] not in request.stops
        ]
        return self.watch(request.number, Partial(self._text(request.stops, ids), read, len(ids), logprobs))

    def _spelt(self, token: int, logprob: float) -> dict[str, Any]:
        """A token that is only part of a character has no `bytes`."""
        text = self.problem.spell(token)
        return {
            "token": text,
            "logprob": max(logprob, -9999.0),
            "bytes": None if "\ufffd" in text else [*text.encode()],
        }

    def _text(self, stops: Sequence[int], ids: list[int]) -> str:
        return self.problem.decode(ids[:-1] if ids and ids[-1] in stops else ids)

    def prediction(self, request: search.Request, ids: list[int] | None = None) -> Prediction:
        """`ids` are its tokens, where it does not hold them."""
        ids = ids or request.written
        is_forced = len(ids) == request.most and self.vocabulary.model.generation_config.forced_eos_token_id is not None
        reason = "stop" if ids[-1] in request.stops and not is_forced else "length"
        return {"text": self._text(request.stops, ids), "finish_reason": reason}
