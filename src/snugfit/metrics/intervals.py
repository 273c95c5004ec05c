"""95% intervals that hold on few rows and at a perfect score.

A bootstrap knows only the rows that it was given: if all 20 are right, so is every resample. So its percentile interval
is joined with a closed-form one that suits the score's range. The two converge as the rows grow.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
FEWEST_ROWS = 5
"""With fewer, a score with no upper limit gets no interval."""
_Z = NormalDist().inv_cdf(0.975)
_PROPORTIONS = (
    *("accuracy", "macro_f1", "micro_f1", "auc", "entity_f1", "entity_precision", "entity_recall"),
    *("f1", "exact_match", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "token_accuracy"),
    *("ndcg@10", "mrr@10", "recall@1", "recall@10", "recall@100", "preference_accuracy"),
)
_RANGES = dict.fromkeys(_PROPORTIONS, (0.0, 1.0)) | dict.fromkeys(("mcc", "kappa"), (-1.0, 1.0))
_CORRELATIONS, _POSITIVE = ("pearson", "spearman"), ("rmse", "loss", "wer", "cer")
_ROUNDING, _LARGEST_EXPONENT = 1e-9, 700


def of_score(name: str, value: float, samples: NDArray[Any], rows: int, size: float | None = None) -> Interval | None:
    """`samples` has the score on each resample. `size` is the effective sample size, if that is not `rows`.

    None if the score is unbounded, and the rows are too few or too alike to show how far it varies.
    """
    size = rows if size is None else size
    if name == "perplexity":
        loss = of_score("loss", math.log(value), np.log(samples), rows)
        return loss and (min(value, _exp(loss[0])), max(value, _exp(loss[1])))
    if name in _RANGES:
        return _joined(value, samples, _wilson(value, float(samples.std()), size, *_RANGES[name], _Z))
    if name in _CORRELATIONS:
        return _joined(value, samples, _fisher(value, size, of_ranks=name == "spearman"))
    if not _shows_spread(samples, rows):
        return None
    margin = _student(float(samples.std()), rows, _Z)
    if name in _POSITIVE and value > 0:  # Errors are skewed to the right, so this is on a log scale.
        return _joined(value, samples, (value / _exp(margin / value), value * _exp(margin / value)))
    return _joined(value, samples, (value - margin, value + margin))


def of_difference(name: str, value: float, gaps: NDArray[Any], rows: int) -> tuple[float, float, float] | None:
    """The interval and the two-sided p of a difference between two models, given its value on each shared resample."""
    error = float(gaps.std())
    if not (name in _RANGES or name in _CORRELATIONS or _shows_spread(gaps, rows)):
        return None

    def at(z: float) -> Interval:
        if name in _CORRELATIONS:  # As in Fisher's z, the first three rows say nothing.
            return (-2.0, 2.0) if rows <= 3 else _wilson(value, error, rows - 3, -2, 2, z)
        if name in _RANGES:
            least, most = _RANGES[name]
            return _wilson(value, error, rows, least - most, most - least, z)
        return value - _student(error, rows, z), value + _student(error, rows, z)

    resampled_p = 2 * (1 + min((gaps <= 0).sum(), (gaps >= 0).sum())) / (1 + len(gaps))
    return *_joined(value, gaps, at(_Z)), min(1.0, max(float(resampled_p), _p_of_zero(at)))


def _joined(value: float, samples: NDArray[Any], other: Interval) -> Interval:
    low, high = np.quantile(samples, [0.025, 0.975]).tolist()
    return min(low, other[0], value), max(high, other[1], value)


def _shows_spread(samples: NDArray[Any], rows: int) -> bool:
    return rows >= FEWEST_ROWS and bool(np.ptp(samples) > _ROUNDING * np.abs(samples).max())


def _wilson(value: float, error: float, size: float, least: float, most: float, z: float) -> Interval:
    """Wilson's score interval, with the bootstrap's standard `error` in place of the binomial one."""
    if not size:
        return least, most
    pull = z * z / size
    centre = (value + pull * (least + most) / 2) / (1 + pull)
    margin = math.hypot(z * error, pull * (most - least) / 2) / (1 + pull)
    return max(least, centre - margin), min(most, centre + margin)


def _fisher(value: float, size: float, *, of_ranks: bool) -> Interval:
    """Fisher's z, with Bonett and Wright's variance for ranks. A perfect correlation counts as 1 - 1/n."""
    if size <= 3:
        return -1.0, 1.0
    centre = math.atanh(math.copysign(min(abs(value), 1 - 1 / size), value))
    margin = _Z * math.sqrt((1 + of_ranks * value**2 / 2) / (size - 3))
    return math.tanh(centre - margin), math.tanh(centre + margin)


def _student(error: float, rows: int, z: float) -> float:
    """The margin of a t interval. The quantile is the Cornish-Fisher series, within 0.1% from 4 degrees of freedom."""
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return error * math.sqrt(rows / (rows - 1)) * sum(term / (rows - 1) ** power for power, term in enumerate(terms))


def _p_of_zero(interval_at: Callable[[float], Interval]) -> float:
    """The level at which the interval just reaches 0, so that p and the interval agree."""
    excludes, includes = 0.0, 8.0
    for _ in range(40):
        low, high = interval_at(z := (excludes + includes) / 2)
        excludes, includes = (excludes, z) if low <= 0 <= high else (z, includes)
    return 2 * NormalDist().cdf(-excludes)


def _exp(power: float) -> float:
    return math.exp(min(power, _LARGEST_EXPONENT))
