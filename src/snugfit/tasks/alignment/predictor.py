"""Chat models that were tuned on preferences or on a reward. They differ from others only in how they are scored."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config import Generation
from snugfit.config.given import reward_name
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.errors import BudgetError, ModelError, SettingsError
from snugfit.inference.running import open_predictor
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.runs import manifest
from snugfit.tasks.alignment.comparisons import Comparisons
from snugfit.tasks.alignment.methods import Method
from snugfit.tasks.alignment.rewards import Rewards, Samples, is_function
from snugfit.tasks.alignment.schema import UNPAIRED
from snugfit.tasks.alignment.scores import Preferences, Rewarded
from snugfit.tasks.language.predictor import LanguagePredictor
from snugfit.tasks.language.problem import report_cuts

log = logging.getLogger(__name__)
REFERENCE_FILE = "reference.npz"
"""The reference's log probabilities of the run's validation and test answers, by their hashes."""


@dataclass(frozen=True)
class PreferencePredictor(LanguagePredictor):
    @cached_property
    def _stored(self) -> dict[str, Any]:
        return manifest.read(self.source.folder) or {}

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        if how:
            raise SettingsError("Preferences are scored with no generated text. Leave out the generation options.")
        method, problem = Method(self._stored["method"], self._stored["beta"]), self._problem(schema)
        if schema.kind == UNPAIRED and method.name != "kto":
            raise SettingsError(f"A {method.name} run is scored on pairs, and each row of {what} has one answer.")
        encoded, cuts = zip(*(Comparisons.encoded(problem, part) for part in parts), strict=True)
        report_cuts(self.limits, sum(len(part.lengths) for part in encoded), sum(cuts))
        logps = [_logps(self, part) for part in encoded]
        references = self._references(encoded) if method.has_reference else logps
        scored = [
            Preferences.of_logps(method, own, reference, part.counts, part.is_good, part.sizes)
            for part, own, reference in zip(encoded, logps, references, strict=True)
        ]
        found = Preferences.joined(scored)
        return found.assess(), found.answers() if keeps else None

    def _references(self, parts: Sequence[Comparisons]) -> list[Array]:
        known = {}
        if (path := self.source.folder / REFERENCE_FILE).is_file():
            with np.load(path) as stored:
                known = dict(zip(stored["keys"].tolist(), stored["logps"].tolist(), strict=True))
        found = [np.vectorize(known.get, [float])(part.keys(), np.nan) for part in parts]
        if not any(np.isnan(own).any() for own in found):
            return found

        def read() -> list[Array]:
            name = self._stored["reference"]
            try:
                reference = open_predictor(name, self.room.execution)
            except BudgetError as error:
                cause = f"Scoring new rows also loads the reference model, {name}. {error}"
                raise BudgetError(cause, error.least_bytes) from None
            except ModelError as error:
                raise ModelError(f"Scoring new rows needs the model that the run started from. {error}") from None
            assert isinstance(reference, LanguagePredictor)
            return [_logps(reference, part) for part in parts]

        return self.room.process_group.lead(read)

    def files_beside(self) -> Callable[[Path], None]:
        path = self.source.folder / REFERENCE_FILE

        def write(folder: Path) -> None:
            if path.is_file():
                shutil.copyfile(path, folder / path.name)

        return write


def _logps(predictor: LanguagePredictor, comparisons: Comparisons) -> Array:
    sequences, logps = comparisons.sequences, np.zeros(comparisons.is_good.size)
    logps[sequences.counts > 0] = -predictor.measure(sequences)[:, 0]
    return logps.reshape(comparisons.is_good.shape)


@dataclass(frozen=True)
class PolicyPredictor(LanguagePredictor):
    """A run stores no function, so without `rewards` it has only those that are built in, or runs."""

    rewards: Rewards | None = None

    def with_rewards(self, given: Sequence[object]) -> PolicyPredictor:
        stored, names = manifest.read(self.source.folder) or {}, [str(reward_name(one)) for one in given]
        weights = stored["reward_weights"] if names == stored["rewards"] else None
        return replace(self, rewards=Rewards.of(names, given, weights, self.room.execution))

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        writer, samples = self._writer(schema), Samples()
        for part in parts:
            found, _ = writer.write([text for (text,) in part.texts], part.places, how or Generation(), len(samples))
            texts = [prediction["text"] for prediction in found]
            ends = [[writer.problem.end] * (prediction["finish_reason"] == "stop") for prediction in found]
            ids = [own + end for own, end in zip(writer.problem.plain_ids(texts), ends, strict=True)]
            samples.add(part, texts, ids)

        def score() -> Rewarded:
            rewards = self.rewards or self._stored_rewards()
            return rewards.rewarded(samples) if rewards else samples.unrewarded()

        rewarded = self.room.process_group.lead(score)
        return rewarded.assess(), rewarded.answers() if keeps else None

    def _stored_rewards(self) -> Rewards | None:
        names = (manifest.read(self.source.folder) or {})["rewards"]
        if not any(map(is_function, names)):
            return self.with_rewards(names).rewards
        log.warning("A run does not store its reward functions, so only the length is scored. Give them with --reward.")
        return None
