"""Scores, each with a 95% interval and the score of a constant answer.

Every scorer takes a weight for each row, so a resample is one cheap call. The tests hold them to scikit-learn's
and SciPy's results; calling those a thousand times would take minutes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.metrics import intervals, sparse

Array = NDArray[Any]
Scorer = Callable[[Array], dict[str, float]]
RESAMPLES = 1000


@dataclass(frozen=True)
class _Sized:
    """A scorer with the effective sample size of some scores: 1,000 rows with 5 entities say little about recall."""

    score: Scorer
    sizes: dict[str, float]

    def __call__(self, weights: Array) -> dict[str, float]:
        return self.score(weights)


def classification(truth: Array, predicted: Array, labels: Sequence[str]) -> Scorer:
    right = truth == predicted

    def score(weights: Array) -> dict[str, float]:
        actual = np.bincount(truth, weights, len(labels))
        answered = np.bincount(predicted, weights, len(labels))
        hits = np.bincount(truth, weights * right, len(labels))
        total = actual.sum()
        spread = np.sqrt((total**2 - answered @ answered) * (total**2 - actual @ actual))
        macro, each = _f1(hits, actual + answered, labels)
        mcc = _ratio(hits.sum() * total - actual @ answered, spread)
        return {"macro_f1": macro, "accuracy": _ratio(hits.sum(), total), "mcc": mcc, **each}

    marked = np.bincount(np.concatenate([truth, predicted[~right]]))
    return _Sized(score, {"macro_f1": _macro_size(marked, len(truth)), "mcc": _contrast_size(truth)})


def multi_label(truth: Array, predicted: Array, labels: Sequence[str]) -> Scorer:
    """Both are in the form of `sparse.marked`."""
    kinds = label_counts(truth, predicted, len(labels))

    def score(weights: Array) -> dict[str, float]:
        hits, true, found = (np.bincount(cells, weights[rows], len(labels)) for rows, cells in kinds)
        macro, each = _f1(hits, true + found, labels)
        return {"micro_f1": _ratio(2 * hits.sum(), (true + found).sum()), "macro_f1": macro, **each}

    right, true, found = (np.bincount(cells, minlength=len(labels)) for _, cells in kinds)
    marked, rows = true + found - right, len(truth)
    return _Sized(score, {"micro_f1": min(rows, int(marked.sum())), "macro_f1": _macro_size(marked, rows)})


def label_counts(truth: Array, predicted: Array, size: int) -> list[tuple[Array, Array]]:
    """The rows and the labels of those that are right, true and predicted."""
    true, found = sparse.unpack(truth), sparse.unpack(predicted)
    right = np.intersect1d(true[0] * size + true[1], found[0] * size + found[1])
    return [np.divmod(right, size), true, found]


def regression(truth: Array, predicted: Array, labels: Sequence[str]) -> Scorer:
    """With several targets, each score is the mean over them."""
    columns = list(zip(truth.T, predicted.T, strict=True))
    ties = [[np.unique(values, return_inverse=True)[1] for values in pair] for pair in columns]

    def score(weights: Array) -> dict[str, float]:
        scores = {
            "pearson": [_correlation(a, b, weights) for a, b in columns],
            "spearman": [_correlation(_ranks(a, weights), _ranks(b, weights), weights) for a, b in ties],
            "rmse": [float(np.sqrt(np.average((a - b) ** 2, weights=weights))) for a, b in columns],
        }
        each = {f"{name}/{label}": scores[name][i] for name in scores for i, label in enumerate(labels)}
        return {name: sum(values) / len(values) for name, values in scores.items()} | (each if len(labels) > 1 else {})

    return _Sized(score, dict.fromkeys(("pearson", "spearman"), 3 + (len(truth) - 3) * len(columns)))


def auc(truth: Array, chances: Array) -> Scorer:
    """The mean over the labels that some rows have and some lack, each against the rest."""
    ties = [np.unique(column, return_inverse=True)[1] for column in chances.T]

    def score(weights: Array) -> dict[str, float]:
        areas, total = [], weights.sum()
        for has_label, tie_groups in zip(truth.T, ties, strict=True):
            if 0 < (some := weights @ has_label) < total:
                below = (weights * has_label) @ _ranks(tie_groups, weights) - some**2 / 2
                areas.append(below / (some * (total - some)))
        return {"auc": float(np.mean(areas)) if areas else 0.5}

    having = truth.sum(0)
    return _Sized(score, {"auc": _macro_size(2 * np.minimum(having, len(truth) - having), len(truth))})


def kappa(truth: Array, predicted: Array) -> Scorer:
    """Cohen's, with quadratic weights."""

    def score(weights: Array) -> dict[str, float]:
        centre = np.average(truth, weights=weights)
        a, b = truth - centre, predicted - centre
        return {"kappa": _ratio(2 * weights @ (a * b), weights @ (a * a + b * b))}

    return _Sized(score, {"kappa": _contrast_size(truth)})


def count_entities(truth: Sequence[Iterable[Any]], found: Sequence[Iterable[Any]], types: Sequence[str]) -> Array:
    """For each row, its right, true and predicted entities. An entity is a start, an end and a type.

    They are packed as the place of the type, plus 0, 1 or 2 times the number of types.
    """
    places = {kind: place for place, kind in enumerate(types)}

    def cells(*entities: Iterable[Any]) -> list[int]:
        true, predicted = ({*map(tuple, some)} for some in entities)
        parts = enumerate((true & predicted, true, predicted))
        return sorted(part * len(types) + places[kind] for part, some in parts for _, _, kind in some)

    return sparse.pack(cells(*pair) for pair in zip(truth, found, strict=True))


def entities(counts: Array, types: Sequence[str], *, finds: bool = True) -> Scorer:
    """Micro-averaged, as in CoNLL: an entity is right if its span and its type both are.

    Without `finds`, these are the scores of a model that finds none.
    """
    rows, cells = sparse.unpack(counts)
    values = finds | (cells // len(types) == 1)

    def three(hits: float, true: float, found: float) -> dict[str, float]:
        return {"f1": _ratio(2 * hits, true + found), "precision": _ratio(hits, found), "recall": _ratio(hits, true)}

    def score(weights: Array) -> dict[str, float]:
        totals = np.bincount(cells, weights[rows] * values, 3 * len(types)).reshape(3, -1)
        scores = {f"entity_{name}": value for name, value in three(*totals.sum(1)).items()}
        for place in np.flatnonzero(totals.any(0)).tolist():
            scores |= {f"{name}/{types[place]}": value for name, value in three(*totals[:, place]).items()}
        return scores

    right, true, found = np.bincount(cells[values] // max(1, len(types)), minlength=3).tolist()
    sizes = {"entity_f1": true + found - right, "entity_precision": found, "entity_recall": true}
    return _Sized(score, {name: min(len(counts), size) for name, size in sizes.items()})


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def resampled(scorer: Scorer, rows: int) -> dict[str, Array]:
    """Each score that covers all labels, on each resample. Those depend on `rows` alone, so two models' pair up."""
    generator = np.random.default_rng(0)
    samples: dict[str, Array] = {}
    for place in range(RESAMPLES):
        for name, value in scorer(
            np.bincount(generator.integers(rows, size=rows), minlength=rows).astype(float)
        ).items():
            if "/" not in name:
                samples.setdefault(name, np.empty(RESAMPLES))[place] = value
    return samples


def summary(
    scorer: Scorer, baseline: Scorer | None, rows: int, samples: dict[str, Array] | None = None
) -> dict[str, float]:
    """Every score; then, for each that covers all labels, its 95% interval if it has one, and its baseline."""
    scores, trivial = scorer(np.ones(rows)), baseline(np.ones(rows)) if baseline else {}
    sizes = scorer.sizes if isinstance(scorer, _Sized) else {}
    for name, values in (samples or resampled(scorer, rows)).items():
        if interval := intervals.of_score(name, scores[name], values, rows, sizes.get(name)):
            scores[f"{name}_low"], scores[f"{name}_high"] = interval
        if trivial:
            scores[f"{name}_baseline"] = trivial[name]
    return scores


def names_in(scores: dict[str, float]) -> list[str]:
    """Those of a summary's scores that cover all labels, without their intervals and baselines."""
    others = {f"{name}_{kind}" for name in scores for kind in ("low", "high", "baseline", "before")}
    return [name for name in scores if "/" not in name and name not in others]


def references_in(scores: dict[str, float]) -> list[str]:
    """Which of `baseline` and `before` a summary has beside its scores."""
    return [kind for kind in ("baseline", "before") if any(f"{name}_{kind}" in scores for name in names_in(scores))]


def _f1(hits: Array, marked: Array, labels: Sequence[str]) -> tuple[float, dict[str, float]]:
    """A label that is neither true nor predicted anywhere has no F1, and stays out of the mean."""
    each = {f"f1/{labels[i]}": float(2 * hits[i] / marked[i]) for i in np.flatnonzero(marked).tolist()}
    return _ratio(sum(each.values()), len(each)), each


def _macro_size(counts: Array, rows: int) -> float:
    """The effective sample size of a mean over labels, each with so many rows. The rarest labels decide it."""
    counts = counts[counts > 0]
    return min(rows, _ratio(len(counts) ** 2, (1 / counts).sum()))


def _contrast_size(truth: Array) -> float:
    """The same for a score that tells classes apart. With two, it tends to four times the rows of the rarer."""
    return min(len(truth), 4 * (len(truth) - int(np.unique(truth, return_counts=True)[1].max(initial=0))))


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else 0.0


def _ranks(tie_groups: Array, weights: Array) -> Array:
    sizes = np.bincount(tie_groups, weights)
    return (sizes.cumsum() - sizes / 2)[tie_groups]


def _correlation(a: Array, b: Array, weights: Array) -> float:
    if not (np.ptp(a[weights > 0]) and np.ptp(b[weights > 0])):
        return 0.0
    a, b = a - np.average(a, weights=weights), b - np.average(b, weights=weights)
    return _ratio((weights * a * b).sum(), np.sqrt((weights * a * a).sum() * (weights * b * b).sum()))
