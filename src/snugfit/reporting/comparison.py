"""What a comparison says of its runs: their names, their data, and which is better."""

from dataclasses import replace
from pathlib import PurePosixPath

from snugfit import metrics
from snugfit.errors import plural
from snugfit.metrics.slices import by_slice
from snugfit.reporting import verdict
from snugfit.reporting.stored import SPLIT_NAMES, StoredRun, show_score
from snugfit.tasks.registry import direction_of


def named_apart(runs: list[StoredRun]) -> list[StoredRun]:
    """Each goes by the shortest end of its path that no other has. A folder that is given twice gets numbers."""
    paths, names = [run.path.parts[1:] for run in runs], []
    for place, own in enumerate(paths, 1):
        others = [path for path in paths if path != own]
        size = next((n for n in range(1, len(own)) if all(path[-n:] != own[-n:] for path in others)), len(own))
        names.append(f"{PurePosixPath(*own[-size:])}{f' ({place})' * (paths.count(own) > 1)}")
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def data_of(run: StoredRun) -> dict[str, str]:
    """Each file with its rows and the start of a hash of them, since two files may share a name."""
    record, found = run.record, {}
    test = run.details.get("test", {})
    facts = {**record.data, "test": {"rows": test.get("rows"), "sha256": test.get("key")} if test else None}
    # A run stored before format 7 names its files only in the rows that it kept.
    kept = {"training": run.details.get("label_errors"), "test": test.get("cases")}
    if validated := run.details.get("eval", {}).get("cases"):
        kept["evaluation" if facts.get("evaluation") else "training"] = validated
    for split, title in (("training", "Training"), ("evaluation", "Validation"), ("test", "Test")):
        own = facts.get(split) or {}
        names = {case["file"] for case in kept.get(split) or ()}
        name = record.files.get(split) or (names.pop() if len(names) == 1 else "")
        rows, digest = own.get("rows"), own.get("sha256")
        if parts := [*filter(None, [name, rows and plural(rows, "row"), digest and f"hash {digest[:8]}"])]:
            found[title] = ", ".join(parts)
        elif split == "evaluation" and record.held_out:
            found[title] = "split off the training data"
    return found


def shared_metrics(runs: list[StoredRun], split: str) -> list[str]:
    """The first run's own metric leads."""
    names = [n for n in metrics.names_in(runs[0].metrics[split]) if all(n in run.metrics[split] for run in runs)]
    return sorted(names, key=lambda name: name != runs[0].metric)


def sliced(runs: list[StoredRun], split: str | None, metric: str) -> dict[str, list[dict[str, float]]]:
    """For each slice, every run's scores. The first run's worst slice is first."""
    found = [by_slice(run.metrics.get(split or "", {})) for run in runs]
    shared = [name for name in found[0] if all(metric in own.get(name, ()) for own in found)]
    shared.sort(key=lambda name: direction_of(metric) * found[0][name][metric])
    return {name: [own[name] for own in found] for name in shared}


def statements(runs: list[StoredRun]) -> list[str]:
    """Of three runs or more, which is the best, if all can be compared. Then each run against the first."""
    split = verdict.shared_split(runs)
    best = _best(runs, split) if split and len(runs) > 2 else None
    return [*filter(None, [best]), *(_of_pair(runs[0], run, split) for run in runs[1:])]


def _best(runs: list[StoredRun], split: str) -> str | None:
    for name in shared_metrics(runs, split):
        ranked = [direction_of(name) * run.metrics[split][name] for run in runs]
        best = runs[ranked.index(max(ranked))]
        gaps = {run.name: verdict.difference(run, best, split, name) for run in runs if run is not best}
        if all(gaps.values()):
            close = " or ".join(other for other, gap in gaps.items() if gap and gap.verdict != "better")
            lead = f"{best.name} has the best {SPLIT_NAMES[split]} {name}"
            return f"{lead}, but is not clearly better than {close}." if close else f"{lead}, and is clearly the best."
    return None


def _of_pair(first: StoredRun, second: StoredRun, split: str | None) -> str:
    """On that split, unless only another has the same rows for these two."""
    pair = f"{first.name} and {second.name}"
    if not (split and _share_rows(first, second, split)):
        split = verdict.shared_split([first, second])
    names = shared_metrics([first, second], split) if split else []
    gaps = {name: gap for name in names if (gap := verdict.difference(first, second, str(split), name))}
    if not (split and gaps):
        if split and names and _share_rows(first, second, split) and first.metrics[split] == second.metrics[split]:
            return f"There is no difference between {pair}: they have the same scores on the same rows."
        return f"{pair} cannot be compared: {_obstacle(first, second, split)}."
    name, gap = next(iter(gaps.items()))
    ahead, behind = (second, first) if gap.verdict == "better" else (first, second)
    one, other = (show_score(run.metrics[split][name]) for run in (ahead, behind))
    rows = plural(first.details[split]["rows"], f"{SPLIT_NAMES[split]} row")
    is_clear = gap.verdict in ("better", "worse")
    text = f"{ahead.name} is better than {behind.name}" if is_clear else f"There is no clear difference between {pair}"
    text += f": {name} {one} against {other}, on the same {rows}."
    for kind, run in (("better", second), ("worse", first)):
        if kind != gap.verdict and (own := [other for other, found in gaps.items() if found.verdict == kind]):
            text += f" But {run.name} is better in {', '.join(own)}."
    return text


def _share_rows(first: StoredRun, second: StoredRun, split: str) -> bool:
    one, other = (run.details.get(split, {}).get("key") for run in (first, second))
    return one is not None and one == other


def _obstacle(first: StoredRun, second: StoredRun, split: str | None) -> str:
    for run in (first, second):
        if run.record.status != "finished":
            return f"{run.name} has not finished"
        if not run.metrics:
            return f"{run.name} has no score, since no rows were held out"
    if first.task != second.task:
        return f"their tasks differ ({first.task} and {second.task})"
    if split and (bare := next((run for run in (first, second) if split not in run.details), None)):
        return f"{bare.name} has no record of the rows that it was scored on"
    if not (split and _share_rows(first, second, split)):
        return "they were scored on different rows. Give both the same --test file"
    if first.record.recipe.model != second.record.recipe.model and first.metric in verdict.PER_TOKEN:
        return f"their base models differ, and {first.metric} depends on a model's own tokens"
    return "they share no metric that can be tested on so few rows"
