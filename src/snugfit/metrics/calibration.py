"""Whether a classifier is right as often as it says, and how to make it so."""

from dataclasses import dataclass

import numpy as np

from snugfit.metrics import Array, log_softmax

FEWEST_ROWS = 100
"""With fewer, a temperature is mostly noise."""
_BINS, _CUTS, _FEWEST_ABOVE_A_CUT = 10, 200, 20
_COLDEST, _HOTTEST, _MOST_LOGITS = 0.2, 5.0, 2**19
_FOLDS, _HALVINGS_FOR_A_FOLD = 5, 12


@dataclass(frozen=True)
class CrossValidation:
    """The log loss and the expected calibration error of rows, before and after scaling by a temperature that was
    fitted on other rows. `noise` is the standard error of the change in the loss."""

    loss_before: float
    loss_after: float
    noise: float
    error_before: float
    error_after: float

    @property
    def shows_gain(self) -> bool:
        return self.loss_before - self.loss_after > self.noise and self.error_after < self.error_before


def stride(rows: int, labels: int) -> int:
    """One row in so many gives enough to fit on."""
    return 1 + min(rows * labels // _MOST_LOGITS, rows // (2 * FEWEST_ROWS))


def best_temperature(logits: Array, targets: Array, halvings: int = 30) -> float:
    """The loss is convex in its inverse, so this halves the range by the slope. One error is assumed beside those
    that were seen, or rows that are all right would ask for certainty."""
    logits = logits.astype(np.float64)
    wanted = logits[np.arange(len(targets)), targets].sum() + logits.mean()
    wanted -= logits[np.arange(len(targets)), targets].mean()
    low, high = 1 / _HOTTEST, 1 / _COLDEST
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if (np.exp(log_softmax(middle * logits)) * logits).sum() < wanted else (low, middle)
    return 1 / low


def cross_validate(logits: Array, targets: Array) -> CrossValidation:
    """The folds are stratified, and depend only on the order of the rows."""
    folds = np.argsort(targets, kind="stable").argsort() % _FOLDS
    losses, confidence = np.empty((2, 2, len(targets)))
    for held in (folds == fold for fold in range(_FOLDS)):
        temperature = best_temperature(logits[~held], targets[~held], _HALVINGS_FOR_A_FOLD)
        for place, divisor in enumerate((1, temperature)):
            logs = log_softmax(logits[held].astype(np.float64) / divisor)
            losses[place, held] = -logs[np.arange(len(logs)), targets[held]]
            confidence[place, held] = np.exp(logs.max(1))
    before, after = (expected_error(reliability(own, logits.argmax(1) == targets)) for own in confidence)
    noise = (losses[0] - losses[1]).std(ddof=1) / len(targets) ** 0.5
    return CrossValidation(float(losses[0].mean()), float(losses[1].mean()), float(noise), before, after)


def why_not(cross_validation: dict[str, float] | None) -> str:
    """For a model that was to be calibrated, and was not. It takes the fields of a `CrossValidation`, if one ran."""
    if not cross_validation:
        return f"that needs {FEWEST_ROWS} validation rows or more"
    found = CrossValidation(**cross_validation)
    return (
        f"cross-validation on the validation rows showed no clear gain (log loss {found.loss_before:.3f} to "
        f"{found.loss_after:.3f}, calibration error {100 * found.error_before:.1f} to {100 * found.error_after:.1f} "
        "points)"
    )


def confidences(logits: Array, factor: float = 1) -> Array:
    return np.concatenate(
        [np.exp(log_softmax(factor * part).max(1)) for part in np.array_split(logits, 1 + logits.size // 2**18)]
    )


def reliability(confidence: Array, right: Array) -> list[list[float]]:
    """For each tenth of confidence that has rows: their mean confidence, the share that is right, and their number."""
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    sums, hits, counts = (np.bincount(bins, weights, _BINS) for weights in (confidence, right, None))
    return [[float(sums[n] / counts[n]), float(hits[n] / counts[n]), int(counts[n])] for n in np.flatnonzero(counts)]


def expected_error(bins: list[list[float]]) -> float:
    return sum(abs(confidence - share) * count for confidence, share, count in bins) / sum(count for *_, count in bins)


def precision_curve(confidence: Array, right: Array) -> list[list[float]]:
    """From the lowest threshold up: the threshold, the precision of the rows that reach it, and their share."""
    order = np.argsort(-confidence, kind="stable")
    ranked, hits = np.append(confidence[order], 0), right[order].cumsum()
    counts = np.unique(np.linspace(min(_FEWEST_ABOVE_A_CUT, len(order)), len(order), _CUTS).astype(int))[::-1]
    return [
        [float(ranked[n - 1] + ranked[n]) / 2 * (n < len(order)), float(hits[n - 1] / n), n / len(order)]
        for n in counts.tolist()
        if ranked[n - 1] > ranked[n]
    ]
