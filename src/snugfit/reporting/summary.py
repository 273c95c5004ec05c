"""The sentences that open a run's report."""

from snugfit import metrics
from snugfit.errors import plural
from snugfit.reporting import verdict
from snugfit.reporting.stored import SPLIT_NAMES, StoredRun, show_score
from snugfit.tasks.registry import spec_of

# What the baseline does, by a metric that is scored with it.
_BASELINES = {
    "accuracy": "always predicting the most common label",
    "micro_f1": "always predicting the most common label",
    "rmse": "always predicting the mean",
    "entity_f1": "finding no entities",
    "exact_match": "never answering",
}
# The validation loss is still falling if the last third of the evaluations took this share off it.
_STILL_FALLING = 0.05


def summary_of(run: StoredRun) -> str:
    """How good the model is and against what, whether it overfitted, and what to try next."""
    if run.record.status != "finished":
        return _of_unfinished(run)
    if not run.scores:
        how = "--eval or --test" if run.record.recipe.task else "eval="
        return (
            f"No rows were held out, so there is no score and no way to tell whether the model overfitted. "
            f"To get a score, train with {how}."
        )
    return f"{_quality(run)} {_overfitting(run)} {_next_step(run)}"


def _of_unfinished(run: StoredRun) -> str:
    text, (steps, scores) = "The run has not finished, so it has no final score yet.", run.evaluations(run.metric)
    if len(steps):
        text += f" Its latest validation {run.metric} is {show_score(scores[-1])}, at step {steps[-1]:,.0f}."
    if len(steps) > 1:
        step = verdict.overfitted_after(run)
        text += " It shows no overfitting so far." if step is None else f" It began to overfit after step {step:,}."
    how = "run the same command with --resume" if run.record.recipe.task else "call fit again with resume=True"
    return f"{text} {'To continue' if run.record.status == 'stopped' else 'If it is no longer running'}, {how}."


def _compared(run: StoredRun) -> tuple[str, verdict.Reference] | None:
    """The run's metric if it has something to be held against, or else another that has."""
    names = [run.metric, *metrics.names_in(run.scores)]
    return next(((name, found) for name in names if (found := verdict.reference_of(run, name))), None)


def _quality(run: StoredRun) -> str:
    scores, metric, noun = run.scores, run.metric, f"{SPLIT_NAMES[str(run.split)]} row"
    rows = plural(run.scored["rows"], noun) if run.scored else f"the {noun}s"
    text = f"On {rows}, the model's {metric} is {show_score(scores[metric])}"
    if "accuracy" in scores:
        share = "100" if scores["accuracy"] == 1 else f"{min(99.9, 100 * scores['accuracy']):.1f}"
        text = f"The model gets {share}% of {rows} right. Its {metric} is {show_score(scores[metric])}"
    if not (compared := _compared(run)):
        return f"{text}; there is no baseline to compare it with."
    name, other = compared
    text += "," if name == metric else f". Its {name} is {show_score(scores[name])},"
    how = next((words for key, words in _BASELINES.items() if f"{key}_baseline" in scores), "one answer for every row")
    how = (run.record.recipe.task and spec_of(run.record.recipe.task).baseline) or how
    against = f"the baseline of {how}" if other.kind == "baseline" else "before training"
    judged = "not clearly " if not other.is_surely_beaten else "clearly " * (f"{name}_low" in scores)
    text = f"{text} which is {judged}better than {against} ({show_score(other.score)})."
    before = scores.get(f"{name}_before") if other.kind == "baseline" else None
    return text if before is None else f"{text} Before training it was {show_score(before)}."


def _overfitting(run: StoredRun) -> str:
    if run.record.recipe.few_shot:
        did = "helped, so it was kept" if run.record.steps else "did not help, so only the output layer was fitted"
        return f"In cross-validation, fine-tuning {did}."
    if (step := verdict.overfitted_after(run)) is not None:
        return f"It began to overfit after step {step:,}."
    if len(run.evaluations("loss")[0]) > 1:
        return "The validation loss shows no overfitting."
    return "It was not validated often enough to show whether it overfitted."


def _next_step(run: StoredRun) -> str:
    compared, losses = _compared(run), run.evaluations("loss")[1]
    has_overfitted = verdict.overfitted_after(run) is not None
    if run.scored.get("wrong") == 0:
        return "No row is wrong, so try it next on more rows, or harder ones."
    if compared and not compared[1].is_surely_beaten:
        if has_overfitted:
            return "Next, check the data for mistakes, and add more rows."
        return "Next, try more epochs or another learning rate, and score it on more rows."
    if never := verdict.labels_never_right(run):
        which = "label" if len(never) == 1 else f"{len(never):,} labels"
        return f"Next, add training rows for the {which} that it never gets right."
    if has_overfitted:
        return "Next, try more rows or fewer epochs."
    if len(losses) > 1:
        earlier = losses[-1 - max(1, len(losses) // 3)]
        if losses[-1] == losses.min() and earlier - losses[-1] > _STILL_FALLING * abs(earlier):
            return "That loss was still falling at the end, so try more epochs next."
    if run.scored.get("cases"):
        return "Next, look for a pattern in the errors below, then try more rows or a larger model."
    return "Next, try more rows or another learning rate."
