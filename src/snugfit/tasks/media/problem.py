"""What differs between the models that give a text for images or audio, and how their rows are scored."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.config import Generation
from snugfit.data.examples import Examples
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics import Array
from snugfit.models.hub import quietly
from snugfit.models.source import Model
from snugfit.speedups.logits import LogitRule
from snugfit.speedups.media import MediaNetwork
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.language.generator import Partial, Watch
from snugfit.tasks.language.results import GenerationResults
from snugfit.tasks.media.inputs import DecodedRows, Entry, Inputs, RowDecoder, entries_of
from snugfit.utils import rng as keys

Prediction = dict[str, Any]
Running = Callable[[Objective, Array], AbstractContextManager[StepRunner]]
"""Takes an objective and its rows' sizes."""
# A chunk's logits, their log probabilities and both gradients are held at once.
_LOGIT_COPIES = 4


class MediaProblem(RowDecoder):
    """It is the `RowDecoder` of its own rows, whose inputs then include their targets."""

    usage: dict[str, Any]
    """What a saved model's manifest needs."""

    @abstractmethod
    def measure(self, entry: Entry) -> tuple[int, int]:
        """A row's tokens, and how many of them have a loss: none if the model cannot read the row in one pass."""

    @abstractmethod
    def losses(
        self, network: MediaNetwork, rows: list[Inputs], rng_key: keys.RngKey | None, options: ForwardOptions
    ) -> Tensor:
        """For each row, its summed loss and the number of its targets that are the most likely token."""

    @abstractmethod
    def write(
        self, network: MediaNetwork, entries: Sequence[Entry], how: Generation, watch: Watch | None
    ) -> list[Prediction]:
        """`watch` gets the rows' places among these."""

    @abstractmethod
    def show(self, entry: Entry) -> str:
        """For `snugfit check`."""

    def results(self) -> GenerationResults:
        return GenerationResults()

    def writing_tokens(self, lengths: Rows, how: Generation) -> Rows:
        """What generation costs for rows of these lengths."""
        return lengths

    def ready(self, model: Model) -> None:
        """Set what stock `generate` needs to answer as the model is trained to."""


class TextObjective(Objective):
    uses_every_weight = reads_ahead = True

    def __init__(
        self, problem: MediaProblem, network: MediaNetwork, cost: Cost, rows: DecodedRows, measures: Rows
    ) -> None:
        self.problem, self.network, self.module, self.cost, self.rows = problem, network, network.model, cost, rows
        self.lengths, self.weights = measures[:, :1], measures[:, 1]

    def read_ahead(self, rows: Rows, rng_key: keys.RngKey) -> None:
        self.rows.read_ahead(rows, rng_key)

    def forward(
        self, rows: Rows, rng_key: keys.RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        found = self.problem.losses(self.network, self.rows.take(rows, rng_key), rng_key, options)
        return found[:, 0], found[:, 1].detach()


@dataclass(frozen=True)
class Writer:
    """Predicts and scores, in training as afterwards."""

    problem: MediaProblem
    network: MediaNetwork
    cost: Cost
    running: Running

    def predict(
        self, examples: Examples, how: Generation, watch: Watch | None = None, first: int = 0
    ) -> list[Prediction]:
        """`first` is the number of the first row, which keys a sample."""
        objective, entries, sizes = self._objective(examples)

        def work(places: Rows, microbatch: MicrobatchConfig) -> Iterable[Prediction]:
            for part in np.split(places, len(places)) if how.temperature else [places]:
                if how.temperature:
                    step_runner.device.seed(int(keys.mix(how.seed, keys.SAMPLING, first + part[0])[0]))
                own = partial(_renumbered, watch, part) if watch else None
                with quietly():
                    found = self.problem.write(self.network, [entries[row] for row in part], how, own)
                yield from found

        objective.lengths = self.problem.writing_tokens(objective.lengths, how)
        with self.running(objective, sizes) as step_runner:
            return step_runner.each(objective.lengths, self.cost, work)

    def examine(self, parts: Iterable[Examples], how: Generation | None) -> GenerationResults:
        """With `how`, it also generates."""
        results = self.problem.results()
        for examples in parts:
            objective, entries, sizes = self._objective(examples)
            tokens = np.zeros((len(entries), 3))
            if len(rows := np.flatnonzero(objective.weights)):
                with self.running(objective, sizes) as step_runner:
                    tokens[rows] = np.column_stack([*step_runner.outputs(rows), objective.weights[rows]])
            results.tokens.append(tokens)
            results.losses.append(tokens[:, 0] / tokens[:, 2].clip(1))
            if how:
                results.outputs += [one["text"] for one in self.predict(examples, how, None, len(results.outputs))]
                results.references += [target for _, target in entries]
        return results

    def _objective(self, examples: Examples) -> tuple[TextObjective, list[Entry], Array]:
        entries = entries_of(examples)
        measures, sizes = np.array([*map(self.problem.measure, entries)]), np.array([row[2:] for row in examples.texts])
        objective = TextObjective(
            self.problem, self.network, self.cost, DecodedRows.of(self.problem, entries), measures
        )
        return objective, entries, sizes.astype(np.int64)


def _renumbered(watch: Watch, rows: Rows, place: int, heard: Partial) -> bool:
    return watch(int(rows[place]), heard)


def token_losses(
    network: MediaNetwork, states: list[Tensor], targets: list[Tensor], smoothing: float, options: ForwardOptions
) -> Tensor:
    """Each row's summed loss and hits, from what the output layer reads at its targets."""
    model = network.model
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    if network.in_place:
        way, wanted = Vocabulary(model, network.stock, chunked=True, rule=LogitRule(cap=cap)), torch.cat(targets)
        has_factor = options.factor and torch.is_grad_enabled()
        factors = torch.full_like(wanted, options.factor, dtype=torch.float32) if has_factor else None
        losses, hits = way.of_states(torch.cat(states), wanted, factors, smoothing, options.chunk)
        return torch.stack([own.sum(0) for own in torch.stack([losses, hits], 1).split([*map(len, targets)])])

    def of_chunk(own: Tensor, wanted: Tensor) -> Tensor:
        logits = model.get_output_embeddings()(own)
        logits = ((logits / cap).tanh() * cap if cap else logits).float()
        loss = functional.cross_entropy(logits, wanted, reduction="sum", label_smoothing=smoothing)
        return torch.stack([loss, (logits.argmax(1) == wanted).sum()])

    def of_row(*row: Tensor) -> Tensor:
        """Each chunk's logits are computed again in the backward pass."""
        chunks = zip(*(tensor.split(max(1, options.chunk // _LOGIT_COPIES)) for tensor in row), strict=True)
        found = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        return torch.stack(found).sum(0)

    return torch.stack([*map(of_row, states, targets)])


def generate_options(how: Generation) -> dict[str, Any]:
    """For stock `generate`."""
    drawn = {"temperature": how.temperature, "top_p": how.top_p, "top_k": how.top_k or 0} if how.temperature else {}
    return {"num_beams": how.beams, "do_sample": bool(how.temperature), **drawn}
