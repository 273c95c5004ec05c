"""What annotation tools export: Label Studio's tasks, Prodigy's answers and spaCy's pairs."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from snugfit.data.checks.findings import Notes, report
from snugfit.data.table import Cell, Row, Table
from snugfit.errors import DataError

log = logging.getLogger(__name__)
_ANNOTATION = "label_studio_annotation_id"


def as_row(record: Any) -> Any:
    """A record of one of these tools as a flat row. Any other is left as it is."""
    if isinstance(record, list | tuple) and len(record) == 2 and isinstance(record[1], Mapping):
        return {"text": record[0], **record[1]}
    if not isinstance(record, dict):
        return record
    if isinstance(record.get("data"), Mapping) and isinstance(record.get("annotations"), list):
        return _from_label_studio(record)
    if "_task_hash" in record and isinstance(record.get("accept"), list) and "label" not in record:
        return record | {"label": _chosen(record["accept"])}
    if "annotation_id" in record:  # Label Studio's shorter export.
        chosen = {key: value for key, value in record.items() if isinstance(value, dict) and "choices" in value}
        return record | {key: value["choices"] for key, value in chosen.items()}
    return record


def _from_label_studio(task: dict[str, Any]) -> dict[str, Any]:
    done = [one for one in task["annotations"] if isinstance(one, dict) and not one.get("was_cancelled")]
    if len(done) > 1:
        log.warning("Some tasks have several annotations. The ground truth is used, or else the first.")
    used = next((one for one in done if one.get("ground_truth")), done[0] if done else {})
    row = {"id": task.get("id"), **task["data"], _ANNOTATION: used.get("id", 1) if done else None}
    spans = []
    for result in used["result"] if isinstance(used.get("result"), list) else ():
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "start" in value:
            spans.append(value)
        elif isinstance(value, dict) and (kind := next((k for k in ("choices", "rating", "number") if k in value), "")):
            name = str(result.get("from_name") or "label")
            row[f"{name} (annotated)" if name in task["data"] else name] = _chosen(value[kind])
    return row | ({"spans": spans} if spans else {})


def _chosen(choices: Any) -> Any:
    return choices[0] if isinstance(choices, list) and len(choices) == 1 else choices


def annotated(table: Table) -> Table:
    """Without the rows that an annotator rejected, skipped or has not reached, whose labels mean nothing."""
    is_prodigy = "answer" in table.columns and bool({"spans", "_task_hash"} & {*table.columns})
    if not (is_prodigy or _ANNOTATION in table.columns):
        return table

    def is_left_out(cells: dict[str, Cell]) -> bool:
        return cells["answer"] in ("reject", "ignore") if is_prodigy else not cells[_ANNOTATION]

    def scan() -> Iterator[Row]:
        notes, kept = Notes(table), 0
        for number, cells in table.scan():
            if is_left_out(cells):
                notes.add(number, "not-accepted")
            else:
                kept += 1
                yield number, cells
        if not kept:
            raise DataError(f"No row of {table.name} has an accepted annotation. Annotate some, and export it again.")
        report(notes.findings())

    return replace(table, scan=scan)
