"""Whether to trust a run, and whether one run is better than another."""

import re
from dataclasses import dataclass

import numpy as np

from snugfit.errors import listing, plural
from snugfit.metrics import calibration, intervals
from snugfit.reporting.stored import SPLIT_NAMES, StoredRun
from snugfit.tasks.registry import MINIMISE, direction_of

# The validation loss may rise by this share of its lowest before that counts as overfitting.
_OVERFIT = 0.15
_WORSE_CALIBRATION = 0.005
PER_TOKEN = ("loss", "perplexity", "token_accuracy")
# A report is for passing on, so it leaves out the folders of an absolute path.
_FOLDERS = re.compile(r"(?<![^\s(])(?:[A-Z]:)?(?:[/\\][^/\\\s]+)+[/\\]")


def warnings_of(run: StoredRun) -> list[str]:
    """What the curves and the scores show, then what the run itself warned of."""
    found, rows = [], f"{SPLIT_NAMES.get(run.split or '')} rows"
    if (other := reference_of(run, run.metric)) and not other.is_surely_beaten:
        name = "the baseline" if other.kind == "baseline" else "the model before training"
        found.append(
            f"The model is not clearly better than {name}: the 95% interval of its {run.metric} includes values no "
            f"better than {other.score:.4f}."
        )
    if never := labels_never_right(run):
        weights = ", or try --class-weights balanced" * ("accuracy" in run.scores or "micro_f1" in run.scores)
        found.append(
            f"{plural(len(never), 'label')} {'has' if len(never) == 1 else 'have'} an F1 of 0 on the {rows}: "
            f"{listing(never)}. The model is never right about {'it' if len(never) == 1 else 'them'}. Add training "
            f"rows or epochs{weights * (not run.record.recipe.class_weights)}."
        )
    steps, losses = run.evaluations("loss")
    if overfitted_after(run) is not None:
        found.append(
            f"Overfitting: the validation loss rose from {losses.min():.3g} at step {steps[losses.argmin()]:,.0f} to "
            f"{losses[-1]:.3g} at step {steps[-1]:,.0f}. Fewer epochs or more rows may do as well or better."
        )
    errors = calibration_errors(run)
    if run.split == "test" and errors.get("calibration", 0) > errors.get("uncalibrated", 1) + _WORSE_CALIBRATION:
        found.append(
            f"Calibration made the test rows worse: confidence is off by {100 * errors['calibration']:.1f} percentage "
            f"points, against {100 * errors['uncalibrated']:.1f} before it. No label changed. Use more validation "
            "rows that are like the test rows, or train with --no-calibrate."
        )
    return [*found, *map(without_folders, run.record.warnings)]


def without_folders(warning: str) -> str:
    return _FOLDERS.sub("", warning)


def labels_never_right(run: StoredRun) -> list[str]:
    return [name.partition("/")[2] for name, value in run.scores.items() if name.startswith("f1/") and value == 0]


def overfitted_after(run: StoredRun) -> int | None:
    """The step with the lowest validation loss, if the loss ends well above that. A user's loss may be negative."""
    steps, losses = run.evaluations("loss")
    has_risen = len(losses) > 1 and losses[-1] - losses.min() > _OVERFIT * abs(losses.min()) + 0.01
    return int(steps[losses.argmin()]) if has_risen else None


def calibration_errors(run: StoredRun) -> dict[str, float]:
    """That of the saved model as `calibration` and, if it has a temperature, that without it as `uncalibrated`."""
    drawn = run.scored.get("charts", {})
    return {name: calibration.expected_error(drawn[name]) for name in ("calibration", "uncalibrated") if name in drawn}


@dataclass(frozen=True)
class Reference:
    """What a score is held against. `kind` is baseline, or before."""

    kind: str
    score: float
    is_surely_beaten: bool


def reference_of(run: StoredRun, metric: str) -> Reference | None:
    scores = run.scores
    if not (kind := next((kind for kind in ("baseline", "before") if f"{metric}_{kind}" in scores), None)):
        return None
    other, sign = scores[f"{metric}_{kind}"], direction_of(metric)
    worst = scores.get(f"{metric}_{'high' if sign == MINIMISE else 'low'}", scores[metric])
    return Reference(kind, other, sign * worst > sign * other)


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
    if metric in PER_TOKEN and first.record.recipe.model != second.record.recipe.model:
        return None  # Each model has tokens of its own.
    gaps = np.array(other["samples"][metric]) - np.array(one["samples"][metric])
    value = second.metrics[split][metric] - first.metrics[split][metric]
    if not (found := intervals.of_difference(metric, value, gaps, one["rows"])):
        return None
    low, high, p = found
    verdict = "no clear difference" if low <= 0 <= high else "better" if low * direction_of(metric) > 0 else "worse"
    return Difference(value, low, high, p, verdict)
