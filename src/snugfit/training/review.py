"""What a finished run keeps for its report: its worst rows with their texts, and the likely label errors."""

import csv
import io
import json
import logging
from dataclasses import asdict
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.scan import Scan
from snugfit.data.store import Array
from snugfit.data.table import to_text
from snugfit.engine.objective import Objective
from snugfit.exporting import held_out
from snugfit.inference.outputs import safe_cell
from snugfit.metrics.assessment import MOST_CASES, SUSPECT_LOSS, Assessment, Case, worst_rows
from snugfit.runs.folder import DETAILS, LABEL_ERRORS, RunFolder
from snugfit.runs.steps import StepFile
from snugfit.training.run_spec import RunSpec

log = logging.getLogger(__name__)
_SHOWN_CHARACTERS = 1500
# The rows that are kept beyond the worst share so many characters.
_FURTHER_CHARACTERS, _FEWEST_CHARACTERS = 600_000, 150
# The worst rows of a list that keep a small copy of their images or audio.
_WITH_MEDIA = 60
# Once the rows are learnt by heart, what is left of their losses is noise.
_LEAST_USUAL_LOSS = 0.05
_LISTED_SHARE, _MOST_LISTED = 0.1, 10_000


def write(
    staged: Path, run_spec: RunSpec, assessment: Assessment | None, objective: Objective, folder: RunFolder
) -> None:
    data, rows = run_spec.splits.data, run_spec.splits.eval_rows
    details: dict[str, Any] = {}
    if assessment and run_spec.cross_validated:
        details = {"eval": split_details(assessment, data.training, None)}
    elif assessment:
        scan, held = (data.evaluation, None) if data.evaluation else (data.training, rows)
        details = {"eval": split_details(assessment, scan, held), "held_out": held_out.to_json(scan, held)}
    _remove_own_list(folder)
    if run_spec.teacher:
        details["distillation"] = {"teacher": run_spec.teacher}
    if run_spec.steps and not run_spec.task.head.has_vocabulary:
        cases = _likely_label_errors(run_spec, objective, StepFile(folder.path))
        details["label_errors"] = cases[:MOST_CASES]
        names = chain([LABEL_ERRORS], (f"label-errors-{number}.csv" for number in count(2)))
        if (name := next(name for name in names if not (folder.path / name).exists())) != LABEL_ERRORS:
            log.info(
                f"{LABEL_ERRORS} was edited or is this run's data, so it is not overwritten. The new list is {name}."
            )
        (staged / name).write_bytes(content := _as_csv(cases).encode("utf-8-sig"))
        details["label_errors_file"] = {"name": name, "sha256": sha256(content).hexdigest()}
    (staged / DETAILS).write_text(json.dumps(details))


def _remove_own_list(folder: RunFolder) -> None:
    """That of the run which this one replaces, unless the user has changed it or this run reads it."""
    details = folder.details()
    known = details.get("label_errors_file", {"name": LABEL_ERRORS})
    path = folder.path / Path(known["name"]).name
    if "label_errors" not in details or not path.is_file() or path.resolve() in folder.inputs:
        return
    if "sha256" in known:
        is_untouched = sha256(path.read_bytes()).hexdigest() == known["sha256"]
    else:  # Before format 6, only a list that is in the details whole can be compared.
        is_untouched = path.read_bytes() == _as_csv(details["label_errors"]).encode("utf-8-sig")
    if is_untouched:
        path.unlink()


def split_details(assessment: Assessment, scan: Scan, rows: Rows | None) -> dict[str, Any]:
    """`rows` are those of the scan that were scored, if not all. The `key` is the same only for the same rows."""
    key = sha256(scan.fingerprint["sha256"].encode() + (b"" if rows is None else rows.tobytes())).hexdigest()
    places = np.array([case["row"] for case in assessment.cases], np.int64)
    worst, further = np.split(places if rows is None else rows[places], [MOST_CASES])
    each = _FURTHER_CHARACTERS // max(1, len(further) * len(scan.schema.text_columns))
    given = _shown(scan, worst) + _shown(scan, further, min(_SHOWN_CHARACTERS, max(_FEWEST_CHARACTERS, each)), 0)
    cases = [{**row, **case} for row, case in zip(given, assessment.cases, strict=True)]
    details = {name: value for name, value in asdict(assessment).items() if name != "scores"}
    return details | {"cases": cases, "key": key, "rows": scan.size if rows is None else len(rows)}


def _likely_label_errors(run_spec: RunSpec, objective: Objective, steps: StepFile) -> list[Case]:
    """The training rows that the model fitted worse than usual. A model learns what most rows agree on before the
    exceptions, so a wrong label keeps a high loss for long. Each loss is taken against the usual one at its step."""
    sums, shares = np.zeros((2, len(objective.lengths)), np.float32)
    usual = None
    for step, record in enumerate(steps.read()):
        if record[0]:
            rows = run_spec.sampler.at(step)
            own = record[1 : 1 + len(rows)] / objective.weights[rows]
            usual = own.mean() if usual is None else 0.9 * usual + 0.1 * own.mean()
            sums[rows] += own / max(usual, _LEAST_USUAL_LOSS)
            shares[rows] += 1
    losses, scan = np.divide(sums, shares, out=sums, where=shares > 0), run_spec.splits.data.training
    if (owners := run_spec.task.owners) is not None:
        losses = _highest_by_row(losses, owners, owners[-1] + 1)
    losses = losses[: scan.size]
    listed = min(_MOST_LISTED, max(MOST_CASES, int(_LISTED_SHARE * scan.size)))
    rows = np.array(worst_rows(losses * (losses >= SUSPECT_LOSS), listed), np.int64)
    return [
        case | {"relative_loss": round(float(loss), 4)}
        for case, loss in zip(_shown(scan, rows), losses[rows], strict=True)
    ]


def _as_csv(cases: list[Case]) -> str:
    rows = [
        (n, c["file"], c["line"], c["relative_loss"], c["expected"], " | ".join(c["texts"]))
        for n, c in enumerate(cases, 1)
    ]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [("rank", "file", "line", "relative_loss", "label", "text"), *(map(safe_cell, row) for row in rows)]
    )
    return text.getvalue()


def _highest_by_row(losses: Array, owners: Rows, size: int) -> Array:
    highest = np.zeros(size, losses.dtype)
    np.maximum.at(highest, owners, losses)
    return highest


def _shown(scan: Scan, rows: Rows, characters: int = _SHOWN_CHARACTERS, with_media: int = _WITH_MEDIA) -> list[Case]:
    """A run folder holds no absolute path, so a file goes by the last part of its name."""
    cases: list[Case] = []
    for part in scan.examples(rows):
        for texts, target, number in zip(part.texts, part.targets.tolist(), part.numbers, strict=True):
            name, line = scan.origin.place(number)
            parts = to_text(name).replace("\\", "/").split("/")
            case: Case = {
                "file": "/".join(parts[-1 - bool(scan.origin.parts) :]),
                "line": line,
                "unit": scan.origin.unit,
            }
            case |= scan.schema.spec.show_row(scan.schema, texts, target)
            if len(cases) < with_media and (media := scan.schema.spec.shown_media(texts)):
                case["media"] = media
            case["texts"] = [_clipped(text, characters) for text in case["texts"]]
            cases.append(case | {"expected": _clipped(case["expected"], _SHOWN_CHARACTERS)})
    return cases


def _clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[:characters] + "…"
