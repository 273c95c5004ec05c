"""The page for one run, and the page that compares several."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from snugfit import metrics
from snugfit.config import flag
from snugfit.config.values import show_size
from snugfit.errors import FolderError
from snugfit.metrics import calibration
from snugfit.metrics.assessment import SUSPECT_LOSS
from snugfit.metrics.ranking import DEPTH
from snugfit.reporting import charts, comparison, spans, verdict
from snugfit.reporting.charts import Series, chart
from snugfit.reporting.distillation import against_teacher
from snugfit.reporting.mistakes import Mistakes
from snugfit.reporting.stored import SPLIT_NAMES, StoredRun, show_score
from snugfit.reporting.summary import summary_of
from snugfit.runs.record import Record
from snugfit.utils import files

NAME = "report.html"
_SCRIPTS = ("filters.js", "matrix.js")
_SIGNATURE = '<meta name="generator" content="snugfit">'


def write_page(runs: Sequence[StoredRun], path: Path) -> None:
    """Never over a file that snugfit did not write."""
    if path.is_file():
        with path.open("rb") as file:
            if _SIGNATURE.encode() not in file.read(400):
                raise FolderError(
                    f"{path} is not a snugfit report, so it is not replaced. Move it, or choose another --out."
                )
    name, content = ("run.html", _of_run(runs[0])) if len(runs) == 1 else ("comparison.html", _of_several(list(runs)))
    script = "".join((package_files(__package__) / "templates" / own).read_text(encoding="utf-8") for own in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _environment().get_template(name).render(content, script=script, script_hash=digest)
    files.write_text(path, page.encode(errors="replace").decode())  # A file's name need not be valid text.


@cache
def _environment() -> jinja2.Environment:
    """It keeps the templates compiled, for the many runs of a sweep."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"geometry": charts, "spans": spans, "split_names": SPLIT_NAMES}
    environment.filters["score"] = show_score
    return environment


def _of_run(run: StoredRun) -> dict[str, Any]:
    drawn = run.scored.get("charts", {})
    suspects, taught = run.details.get("label_errors", ()), run.details.get("distillation", {})
    return {
        "run": run,
        "scores": run.scores,
        "details": run.scored,
        "summary": summary_of(run),
        "warnings": verdict.warnings_of(run),
        "distillation": "student" in taught and against_teacher(taught, run.metrics, run.metric),
        "names": {split: metrics.names_in(found) for split, found in run.metrics.items()},
        "references": {split: metrics.references_in(found) for split, found in run.metrics.items()},
        "changes": drawn.get("changes"),
        "answers": drawn.get("answers"),
        "has_stats": any("stats" in line for line in run.log[:1]),
        "depth": DEPTH,
        "slices": comparison.sliced([run], run.split, run.metric),
        "curves": [*filter(None, _curves(run))],
        "plots": [*filter(None, _plots(drawn))],
        "errors": verdict.calibration_errors(run),
        "why_uncalibrated": (
            calibration.why_not(drawn.get("cross_validation")) if run.record.recipe.calibrate else "it was turned off"
        ),
        "mistakes": Mistakes.of(run),
        # A run stored before format 7 lists rows that fit well too.
        "suspects": [case for case in suspects if case["relative_loss"] >= SUSPECT_LOSS],
        "suspect_loss": SUSPECT_LOSS,
        "data": comparison.data_of(run),
        "settings": settings_of(run.record),
    }


def _curves(run: StoredRun) -> list[dict[str, Any] | None]:
    metric = str(run.record.recipe.metric)
    losses = [Series("training", *run.training_loss()), Series("validation", *run.evaluations("loss"), "line dots")]
    steps = np.flatnonzero(run.memory)
    stretches = np.array_split(steps, min(150, len(steps))) if len(steps) else []
    used = [run.memory[stretch].max() / 2**30 for stretch in stretches]
    memory = [Series("in use after a step", [stretch[-1] + 1 for stretch in stretches], used)]
    budget = run.record.execution.memory or (run.record.plan or {}).get("budget_bytes")
    # A budget that is far off would flatten the curve.
    if budget and used and budget / 2**30 < 4 * max(used):
        memory.append(Series("budget", [steps[0] + 1, steps[-1] + 1], [budget / 2**30] * 2, "guide"))
    scored = [Series("validation", *run.evaluations(metric), "line dots")] * (metric != "loss")
    stats = [name for line in run.log[:1] for name in line.get("stats", ()) if "/" not in name]
    return [
        *(
            chart(f"{name} of each step's samples", "step", [Series("training", *run.training_loss(name))])
            for name in stats
        ),
        None if stats else chart("Loss", "step", losses, zero=True),
        chart(f"{metric} during training", "step", scored),
        chart("Memory in GiB" + (f", of a budget of {show_size(budget)}" if budget else ""), "step", memory, zero=True),
    ]


def _plots(drawn: dict[str, Any]) -> list[dict[str, Any] | None]:
    names = {"calibration": "the saved model", "uncalibrated": "before calibration"}
    found = {name: np.array(drawn[key]).T for key, name in names.items() if key in drawn}
    bins = [Series(name, columns[0], columns[1], "line dots") for name, columns in found.items()]
    plots = [chart("Accuracy by confidence", "confidence", [*bins, Series("perfect", [0, 1], [0, 1], "guide")])]
    for label, (true, given) in drawn.get("residuals", {}).items():
        level = Series("exact", [min(true), max(true)], [0, 0], "guide")
        cloud = Series("a row", true, np.subtract(given, true), "cloud")
        plots.append(chart(f"Residual of {label} (predicted minus true)", "true value", [cloud, level]))
    return plots


def settings_of(record: Record) -> dict[str, str]:
    """A file or folder goes by its last name, since reports and cards are for passing on."""
    chosen = {name: value for name, value in asdict(record.recipe).items() if value is not None}
    for name in ("model", "teacher", "unlabelled"):
        if (path := Path(str(chosen.get(name, "")))).is_absolute():
            chosen[name] = path.name
    if record.recipe.reward:
        chosen["reward"] = tuple(Path(name).name if Path(name).is_absolute() else name for name in chosen["reward"])
    return {
        flag(name): ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        for name, value in chosen.items()
    }


def _of_several(runs: list[StoredRun]) -> dict[str, Any]:
    runs = comparison.named_apart(runs)
    split, metric = verdict.shared_split(runs), runs[0].metric
    names = comparison.shared_metrics(runs, split) if split else []
    settings = [settings_of(run.record) for run in runs]
    curves = [
        chart("Training loss", "step", [Series(run.name, *run.training_loss()) for run in runs], zero=True),
        chart(f"{metric} during training", "step", [Series(r.name, *r.evaluations(metric), "line dots") for r in runs]),
    ]
    return {
        "runs": runs,
        "split": split,
        "metric": metric,
        "slices": comparison.sliced(runs, split, metric),
        "statements": comparison.statements(runs),
        "about": [(run, comparison.data_of(run), verdict.warnings_of(run)) for run in runs],
        "differences": {
            name: [verdict.difference(runs[0], run, str(split), name) for run in runs[1:]] for name in names
        },
        "curves": [*filter(None, curves)],
        "settings": {
            name: values
            for name in {name: None for own in settings for name in own}
            if len({*(values := [own.get(name, "") for own in settings])}) > 1
        },
    }
