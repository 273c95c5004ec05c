"""The scores of preferences and of rewarded answers."""

from dataclasses import dataclass

import numpy as np

from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment, worst_rows
from snugfit.tasks.alignment.methods import Method
from snugfit.utils.deferred import torch

# Rewards this close are a tie, which counts as half right. So rounding does not decide between equal answers.
_TIE = 1e-4


@dataclass(frozen=True)
class Preferences:
    """All but `losses` are [rows, answers]. `logps` are sums over `counts` tokens, and a reward model has none."""

    rewards: Array
    losses: Array
    is_good: Array
    sizes: Array
    logps: Array | None = None
    counts: Array | None = None

    @classmethod
    def of_rewards(cls, rewards: Array, sizes: Array) -> "Preferences":
        is_good = np.tile([True, False], (len(rewards), 1))
        return cls(rewards, np.logaddexp(0, rewards[:, 1] - rewards[:, 0]), is_good, sizes)

    @classmethod
    def of_logps(
        cls, method: Method, logps: Array, reference: Array, counts: Array, is_good: Array, sizes: Array
    ) -> "Preferences":
        """KTO's loss has no KL term here, and ORPO's language modeling loss is of the answer alone."""
        given = torch.tensor(np.stack([logps, reference, counts, is_good]).astype(float))
        losses = method.losses(given[0], given[1], given[2], given[3]).numpy() / (
            logps.shape[1] if method.name == "kto" else 1
        )
        losses -= logps[:, 0] / counts[:, 0].clip(1) if method.name == "orpo" else 0
        return cls(method.rewards(logps, reference, counts), losses, is_good, sizes, logps, counts)

    @classmethod
    def joined(cls, parts: list["Preferences"]) -> "Preferences":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(own) for own in columns if own[0] is not None))

    @property
    def margins(self) -> Array:
        """Above 0 for a row that is right. A single answer is held against a reward of 0."""
        return np.where(self.is_good, self.rewards, -self.rewards).sum(1).astype(float)

    def score(self, weights: Array) -> dict[str, float]:
        columns = {"preference_accuracy": _right(self.margins), "margin": self.margins, "loss": self.losses}
        found = {name: float(np.average(column, weights=weights)) for name, column in columns.items()}
        if self.logps is None or self.counts is None:
            return found
        logps, counts = (weights @ (array * self.is_good).sum(1) for array in (self.logps, self.counts))
        return found | {"chosen_logp": float(logps / max(1.0, counts))}

    def scores(self) -> dict[str, float]:
        return self.score(np.ones(len(self.losses)))

    def assess(self) -> Assessment:
        """For the baseline, a single answer is good if it is longer than the median."""
        found, sizes = Assessment.of(self.score, None, len(self.losses)), self.sizes - np.median(self.sizes)
        found.scores["preference_accuracy_baseline"] = float(
            _right(np.where(self.is_good, sizes, -sizes).sum(1)).mean()
        )
        faults = np.where(_right(self.margins) < 1, 1 - self.margins, 0)
        found.wrong, found.cases = int((faults > 0).sum()), [{"row": row} for row in worst_rows(faults)]
        return found

    def answers(self) -> Answers:
        return Answers(self.is_good.tolist(), self.rewards.tolist())


def _right(margins: Array) -> Array:
    return np.where(abs(margins) < _TIE, 0.5, margins > 0)


@dataclass(frozen=True)
class Rewarded:
    """One answer for each prompt. `parts` has each reward by its name, with NaN where it does not apply."""

    texts: list[str]
    lengths: Array
    columns: list[dict[str, object]]
    totals: Array | None
    parts: dict[str, Array]

    def score(self, weights: Array) -> dict[str, float]:
        """The loss is the reward, negated."""
        found = {"length": float(np.average(self.lengths, weights=weights))}
        if self.totals is None:
            return found
        mean = _mean(self.totals, weights)
        parts = {f"reward_{name}": _mean(own, weights) for name, own in self.parts.items() if len(self.parts) > 1}
        return {"mean_reward": mean, **parts, **found, "loss": 0 - mean}

    def scores(self) -> dict[str, float]:
        return self.score(np.ones(len(self.texts)))

    def assess(self) -> Assessment:
        """An answer counts as wrong if any other has a higher reward, or none has one above 0."""
        found = Assessment.of(self.score, None, len(self.texts))
        if self.totals is not None:
            faults = np.nan_to_num(np.nanmax([*self.totals, 1e-9]) - self.totals)
            found.wrong = int((faults > 0).sum())
            found.cases = [{"row": row, "found": self.texts[row]} for row in worst_rows(faults)]
        return found

    def answers(self) -> Answers:
        return Answers(self.columns, self.texts)


def _mean(values: Array, weights: Array) -> float:
    return float(weights @ np.nan_to_num(values) / max(1e-9, weights @ ~np.isnan(values)))
