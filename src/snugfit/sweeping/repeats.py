"""One recipe over several seeds and folds: the spread of its scores, and its out-of-fold predictions."""

import heapq
import json
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snugfit import metrics
from snugfit.data.formats.named_splits import training_split
from snugfit.data.formats.sources import label_file
from snugfit.data.load import kept_indices
from snugfit.data.schema.matching import open_table
from snugfit.data.splits import DatasetSplits
from snugfit.inference import outputs
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.runs.ledger import BEST
from snugfit.runs.record import unpack_rows
from snugfit.sweeping.runner import SweepRunner
from snugfit.utils.messages import showing_messages

OUT_OF_FOLD = "out-of-fold"


def repeat(sweep_runner: SweepRunner, splits: DatasetSplits) -> bool:
    """Return whether all are done."""
    ledger, folds, found = sweep_runner.ledger, sweep_runner.ledger.limits["folds"], list[dict[str, dict[str, float]]]()
    winner = ledger.best.settings if ledger.best else {}
    first = winner.get("seed", sweep_runner.recipe.seed)
    for seed in range(first, first + (ledger.limits["seeds"] or 1)) if sweep_runner.repeats else ():
        suffix, names = f"-seed-{seed}" * (seed != first), []
        for fold in range(1, 1 + (folds or 1)):
            name = f"fold-{fold}{suffix}" if folds else BEST if ledger.best and not suffix else f"seed-{seed}"
            settings = winner | {"seed": seed} | ({"fold": f"{fold}/{folds}", "eval_size": None} if folds else {})
            if not (run := _run(sweep_runner, name, settings)):
                return False
            if folds and splits.schema.has_answers:
                names.append(_predict_held_out(sweep_runner, splits, run, fold))
            found.append(run.metrics)
            ledger.summary = _summary(found)
            ledger.write(sweep_runner.path)
        for ending in ("csv", "jsonl") if names else ():
            _merge(names, sweep_runner.path / f"{OUT_OF_FOLD}{suffix}.{ending}")
    return True


def _run(sweep_runner: SweepRunner, name: str, settings: dict[str, Any]) -> Run | None:
    """None if the time is up."""
    run = Run(sweep_runner.path / name, sweep_runner.shared.get("device"), sweep_runner.shared.get("memory"))
    if run.finished and run.metrics.keys() >= {"eval", "eval" if sweep_runner.sources["test"] is None else "test"}:
        return run
    if sweep_runner.seconds_left <= 0:
        return None
    sweep_runner.say(f"\n{name}")
    sweep_runner.ledger.repeats = list(dict.fromkeys([*sweep_runner.ledger.repeats, name]))
    sweep_runner.ledger.write(sweep_runner.path)
    run = sweep_runner.run(name, settings, tested=True)
    return run if run.finished else None


def _summary(runs: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, dict[str, float]]]:
    def spread(scores: list[float]) -> dict[str, float]:
        deviation = statistics.stdev(scores) if len(scores) > 1 else 0.0
        return {"mean": statistics.mean(scores), "std": deviation, "runs": len(scores)}

    return {
        split: {name: spread([run[split][name] for run in runs if split in run]) for name in metrics.names_in(scores)}
        for split, scores in runs[0].items()
    }


def _predict_held_out(sweep_runner: SweepRunner, splits: DatasetSplits, run: Run, fold: int) -> Path:
    path, record, data = run.path / f"{OUT_OF_FOLD}.jsonl", RunFolder(run.path).record(), sweep_runner.sources["data"]
    if record and not path.exists():
        recipe, places = sweep_runner.recipe, splits.in_file(unpack_rows(record.held_out)).tolist()
        with showing_messages(quiet=True):
            labels = label_file(data, recipe.label)
            data = training_split(data) or data
            table = open_table(data, splits.schema, recipe.header, recipe.encoding, scored=True, labels=labels)
            kept = kept_indices(table, splits.schema, recipe)
            places = [kept[place] for place in places]
            rows = zip(places, run._beside_rows(*run._predictor.for_own_rows(table.only(places)), None), strict=True)
            outputs.write_file(({"row": place + 1, "fold": fold, **row} for place, row in rows), path)
    return path


def _merge(parts: list[Path], path: Path) -> None:
    """In the order of the data."""
    with ExitStack() as stack:
        streams = [map(json.loads, stack.enter_context(part.open(encoding="utf-8"))) for part in parts]
        outputs.write_file(heapq.merge(*streams, key=lambda prediction: prediction["row"]), path)
