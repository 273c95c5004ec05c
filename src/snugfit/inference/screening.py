"""Refuse a file or an option that a saved model cannot take, before torch is imported and the weights are read."""

import logging
import os
from collections import deque
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.config import Generation
from snugfit.data.examples import stream_examples
from snugfit.data.formats.sources import label_file
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import open_table
from snugfit.data.schema.outline import Outline
from snugfit.inference.loading import refuse_writing
from snugfit.inference.run import Run, _columns, _encoding
from snugfit.inference.scoring import offering_unknown_labels, slices_of, with_unknown_labels
from snugfit.models.saved_source import saved_outline
from snugfit.models.source import EXPORT
from snugfit.runs import manifest
from snugfit.utils.messages import handled_by


def screen(run: Run, data: Any, options: Mapping[str, Any], how: Generation | None, *, scored: bool) -> None:
    """`options` are those of `evaluate` or `predict_rows`. It reads the file as they will, but gives no warning."""
    with handled_by(logging.NullHandler(), "snugfit"):
        folder = Path(run._model)
        stored = manifest.read(folder) or {}
        if "schema" not in stored or (folder / EXPORT).is_file():  # An export loads at once anyway.
            return
        schema, prompt = Schema.from_json(stored["schema"]), options.get("prompt")
        if not schema.spec.takes_generation_options:
            refuse_writing(schema.task, prompt or how or options.get("generate"))
        # Only language tasks ask for the outline.
        outline = saved_outline(str(folder)) or (Outline() if schema.spec.has_new_head else None)
        if prompt is None and outline and _can_be_read_twice(data):
            (_read_labelled if scored else _read_inputs)(run, data, options, schema, outline)


def _read_inputs(run: Run, data: Any, options: Mapping[str, Any], schema: Schema, outline: Outline) -> None:
    table = open_table(data, schema, options.get("header"), _encoding(options.get("encoding")))
    schema.spec.check_inputs(table, schema, _columns(options.get("text")), outline)


def _read_labelled(run: Run, data: Any, options: Mapping[str, Any], schema: Schema, outline: Outline) -> None:
    text, label = _columns(options.get("text")), _columns(options.get("label"))
    labels, encoding = label_file(data, label), _encoding(options.get("encoding"))
    if labels and labels.holder:
        return
    table = open_table(data, schema, options.get("header"), encoding, scored=True, labels=labels)
    schema = schema.spec.match(table, schema, text, None if labels else label, outline)
    if ":" not in (metric := options.get("metric") or ":"):  # A user's function is imported only once.
        run._extra_metric(metric, schema)
    slices_of(table, options.get("slice_by"))
    with offering_unknown_labels():
        deque(stream_examples(table, with_unknown_labels(table, schema, options.get("unknown_labels"))), maxlen=0)


def _can_be_read_twice(data: Any) -> bool:
    """A plain file, or a file's name that is wrong."""
    if not isinstance(data, str | PathLike) or str(data).startswith("/dev/"):
        return False
    return os.path.isfile(data) or bool(Path(data).suffix and not os.path.exists(data))  # noqa: PTH110, PTH113
