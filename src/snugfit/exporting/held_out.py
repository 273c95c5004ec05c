"""A sample of labelled rows that a model was not trained on, which a run keeps for checking its exports."""

from dataclasses import asdict
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.checks.findings import report
from snugfit.data.examples import Examples, objects
from snugfit.data.formats.sources import Source
from snugfit.data.load import scanned
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import open_table
from snugfit.inference.predictor import Predictor
from snugfit.runs.folder import RunFolder
from snugfit.utils import rng as keys

_MOST_ROWS = 2000


def to_json(scan: Scan, rows: Rows | None) -> dict[str, Any]:
    """`rows` are those of the scan that were held out, if not all."""
    examples = scan.schema.spec.portable(_sample(scan, rows))
    return {"schema": asdict(scan.schema), "texts": examples.texts, "targets": examples.targets.tolist()}


def stored(folder: RunFolder) -> tuple[Schema, Examples] | None:
    if not (kept := folder.details().get("held_out")) or not kept["texts"]:
        return None
    schema = Schema.from_json(kept["schema"])
    targets = np.array(kept["targets"]) if schema.spec.has_array_targets else objects(kept["targets"])
    return schema, Examples([*map(tuple, kept["texts"])], targets)


def read(data: Source, predictor: Predictor) -> tuple[Schema, Examples]:
    table = open_table(data, predictor.schema, None, None, scored=True)
    scan = scanned(table, predictor.match(table, None, None))
    report(scan.findings)
    return scan.schema, _sample(scan, None)


def _sample(scan: Scan, rows: Rows | None) -> Examples:
    """Shuffled, so that its first rows are a sample too. Long rows make it smaller."""
    places = keys.permutation(scan.size if rows is None else len(rows), 0, keys.SAMPLE)[:_MOST_ROWS]
    return next(scan.examples(places if rows is None else rows[places]))
