"""What annotation tools export: Label Studio's tasks, Prodigy's answers, doccano's rows and spaCy's pairs."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from snugfit.data.checks.findings import Notes, report
from snugfit.data.table import Cell, Row, Table, as_list, as_text
from snugfit.data.version import is_first_version
from snugfit.errors import DataError

log = logging.getLogger(__name__)
_ANNOTATION = "label_studio_annotation_id"
_ANSWERS = ("choices", "rating", "number", "taxonomy")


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
        paths = {key: value[0] for key, value in record.items() if isinstance(value, list) and value}
        classes = {
            key: _paths(one["taxonomy"]) for key, one in paths.items() if isinstance(one, dict) and "taxonomy" in one
        }
        return record | classes | {key: value["choices"] for key, value in chosen.items()}
    return record


def _from_label_studio(task: dict[str, Any]) -> dict[str, Any]:
    done = [one for one in task["annotations"] if isinstance(one, dict) and not one.get("was_cancelled")]
    if len(done) > 1:
        log.warning(
            "Some Label Studio tasks have several annotations. The one marked as ground truth is used, or else the "
            "first."
        )
    used = next((one for one in done if one.get("ground_truth")), done[0] if done else {})
    row = {"id": task.get("id"), **task["data"], _ANNOTATION: used.get("id", 1) if done else None}
    spans = []
    for result in used["result"] if isinstance(used.get("result"), list) else ():
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "start" in value:
            # A choice, a rating or a remark on a region repeats the region's offsets.
            spans += [value] if value.keys() & {"labels", "label"} or result.get("type") in (None, "labels") else []
        elif isinstance(value, dict) and (kind := next((key for key in _ANSWERS if key in value), "")):
            name = str(result.get("from_name") or "label")
            row[f"{name} (annotated)" if name in task["data"] else name] = (_paths if kind == "taxonomy" else _chosen)(
                value[kind]
            )
    return row | ({"spans": spans} if spans else {})


def _paths(paths: Any) -> Any:
    listed = paths if isinstance(paths, list) else [paths]
    return _chosen([" > ".join(map(str, path)) if isinstance(path, list) else path for path in listed])


def _chosen(choices: Any) -> Any:
    return choices[0] if isinstance(choices, list) and len(choices) == 1 else choices


def is_from_doccano(table: Table) -> bool:
    return "Comments" in table.columns and "id" in table.columns and not is_first_version()


def annotated(table: Table, takes_several: bool = False) -> Table:
    """Without the rows that an annotator rejected, skipped or has not reached, whose labels mean nothing.

    If the task `takes_several` labels a row, a row with none may be meant.
    """
    if "answer" in table.columns and {"spans", "_task_hash"} & {*table.columns}:
        return _kept(table, _prodigy_rule(table))
    if _ANNOTATION in table.columns:
        return _kept(table, lambda cells: cells if cells[_ANNOTATION] else None)
    if is_from_doccano(table) and "label" in table.columns and not takes_several and _has_single_labels(table):
        return _kept(table, lambda cells: cells | {"label": _only_label(cells)} if _labels(cells) else None)
    return table


def _prodigy_rule(table: Table) -> Callable[[dict[str, Cell]], dict[str, Cell] | None]:
    """Where every row asks whether one label applies, `reject` is the other class."""
    is_binary = "label" in table.columns and not {"spans", "accept"} & {*table.columns}
    is_binary = is_binary and len({as_text(cells["label"]) for _, cells in table.scan()}) == 1

    def rule(cells: dict[str, Cell]) -> dict[str, Cell] | None:
        if is_binary and cells["answer"] == "reject":
            return cells | {"label": f"not {as_text(cells['label'])}"}
        return None if cells["answer"] in ("reject", "ignore") else cells

    return rule


def _labels(cells: dict[str, Cell]) -> list[str]:
    listed = as_list(cells["label"])
    return [*filter(None, as_text(cells["label"]).split("#"))] if listed is None else listed


def _only_label(cells: dict[str, Cell]) -> str:
    return "".join(as_list(cells["label"]) or as_text(cells["label"]))


def _has_single_labels(table: Table) -> bool:
    """doccano writes a list, or labels joined by #, even in a project that allows only one."""
    rows = (_labels(cells) for _, cells in table.scan())
    return all(len(labels) < 2 and not "".join(labels).startswith(("[", "{")) for labels in rows)


def _kept(table: Table, rule: Callable[[dict[str, Cell]], dict[str, Cell] | None]) -> Table:
    def scan() -> Iterator[Row]:
        notes, kept = Notes(table), 0
        for number, given in table.scan():
            if (cells := rule(given)) is None:
                notes.add(number, "not-accepted")
            else:
                kept += 1
                yield number, cells
        if not kept:
            raise DataError(f"No row of {table.name} has an accepted annotation. Annotate some, and export it again.")
        report(notes.findings())

    return replace(table, scan=scan)
