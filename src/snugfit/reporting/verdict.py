"""Whether to trust a run, and whether one run is better than another."""

import re
from dataclasses import dataclass

import numpy as np

from snugfit.metrics import intervals
from snugfit.reporting.stored import StoredRun
from snugfit.tasks.registry import MINIMISE, direction_of

# The validation loss may rise this far above its lowest before that counts as overfitting.
_OVERFIT = 1.15
# A report is for passing on, so it leaves out the folders of an absolute path.
_FOLDERS = re.compile(r"(?<![^\s(])(?:[A-Z]:)?(?:[/\\][^/\\\s]+)+[/\\]")


def warnings_of(run: StoredRun) -> list[str]:
    """What the curves and the scores show, then what the run itself warned of."""
    found, scores, metric = [], run.metrics.get(run.split or "", {}), run.metric
    other = next((kind for kind in ("baseline", "before") if f"{metric}_{kind}" in scores), None)
    if other and not _is_surely_better(scores, metric, scores[f"{metric}_{other}"]):
        name = "the baseline" if other == "baseline" else "the model before training"
        found.append(
            f"The model is not clearly better than {name}: the 95% interval of its {metric} includes values no better "
            f"than {scores[f'{metric}_{other}']:.4f}."
        )
    steps, losses = run.evaluations("loss")
    if len(losses) > 1 and losses[-1] > _OVERFIT * losses.min() + 0.01:
        found.append(
            f"Overfitting: the validation loss rose from {losses.min():.3g} at step {steps[losses.argmin()]:,.0f} to "
            f"{losses[-1]:.3g} at step {steps[-1]:,.0f}. Fewer epochs or more rows may do as well or better."
        )
    return [*found, *map(without_folders, run.record.warnings)]


def without_folders(warning: str) -> str:
    return _FOLDERS.sub("", warning)


def _is_surely_better(scores: dict[str, float], metric: str, other: float) -> bool:
    if direction_of(metric) == MINIMISE:
        return scores.get(f"{metric}_high", scores[metric]) < other
    return scores.get(f"{metric}_low", scores[metric]) > other


@dataclass(frozen=True)
class Difference:
    """The second run's score less the first's, its 95% interval, and the two-sided p of a paired bootstrap."""

    value: float
    low: float
    high: float
    p: float
    verdict: str


def shared_split(runs: list[StoredRun]) -> str | None:
    """One on whose very rows all were scored, if there is one; or else one that all have."""
    splits = [name for name in ("test", "eval") if all(name in run.metrics for run in runs)]
    keys = {name: {run.details.get(name, {}).get("key") for run in runs} for name in splits}
    return next((name for name in splits if len(keys[name] - {None}) == len(keys[name]) == 1), next(iter(splits), None))


def difference(first: StoredRun, second: StoredRun, split: str, metric: str) -> Difference | None:
    """None unless both were scored on the same rows. Then their resamples are of the same rows too, one by one."""
    one, other = (run.details.get(split, {}) for run in (first, second))
    if not (one and other and one["key"] == other["key"] and metric in one["samples"].keys() & other["samples"].keys()):
        return None
    if metric in ("loss", "perplexity", "token_accuracy") and first.record.recipe.model != second.record.recipe.model:
        return None  # Each model has tokens of its own.
    gaps = np.array(other["samples"][metric]) - np.array(one["samples"][metric])
    value = second.metrics[split][metric] - first.metrics[split][metric]
    if not (found := intervals.of_difference(metric, value, gaps, one["rows"])):
        return None
    low, high, p = found
    verdict = "no clear difference" if low <= 0 <= high else "better" if low * direction_of(metric) > 0 else "worse"
    return Difference(value, low, high, p, verdict)
