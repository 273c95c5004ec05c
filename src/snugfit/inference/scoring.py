"""What `evaluate` can add to plain scores: labels that the model lacks, and scores for each value of a column."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.config import Generation, values
from snugfit.config.settings import parsed
from snugfit.data.checks.findings import BadRow
from snugfit.data.schema import Schema
from snugfit.data.table import Table, Unlabelled, as_text
from snugfit.errors import DataError
from snugfit.inference.predictor import Predictor
from snugfit.inference.running import assess
from snugfit.metrics.assessment import Assessment
from snugfit.metrics.extra import ExtraMetric
from snugfit.metrics.slices import slice_key
from snugfit.utils.messages import handled_by

_MOST_SLICES = 100


def with_unknown_labels(table: Table, schema: Schema, choice: str | None) -> Schema:
    is_wanted = parsed("unknown_labels", values.one_of("error", "wrong"), choice) == "wrong"
    return schema.spec.with_unknown_labels(table, schema) if is_wanted else schema


@contextmanager
def offering_unknown_labels() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        if error.kind != "unknown-label":
            raise
        raise BadRow(f"{error} To score such rows as errors, give --unknown-labels wrong.", error.kind) from None


def slices_of(table: Table, column: str | int | None) -> dict[str, list[int]]:
    """The rows that have each value, under the name COLUMN=VALUE. The largest slice is first."""
    if column is None:
        return {}
    name, slices = table.require(parsed("slice_by", values.column, column), "--slice-by"), defaultdict(list)
    for place, (_, cells) in enumerate(table.scan()):
        if any(isinstance(cell, Unlabelled) for cell in cells.values()):  # It is not scored.
            continue
        slices[f"{name}={as_text(cells[name]).strip()}"].append(place)
        if len(slices) > _MOST_SLICES:
            raise DataError(
                f"Column {name!r} of {table.name} has more than {_MOST_SLICES} different values. Give --slice-by a "
                "column with fewer."
            )
    return dict(sorted(slices.items(), key=lambda item: -len(item[1])))


def assess_in_slices(
    predictor: Predictor, table: Table, schema: Schema, how: Generation | None, extra: ExtraMetric | None,
    slices: dict[str, list[int]],
) -> Assessment:  # fmt: skip
    """Each slice is then scored as a table of its own would be. What that warns of has been said of the whole."""
    with offering_unknown_labels():
        found = assess(predictor, table, schema, how, extra)
    for name, rows in slices.items():
        with handled_by(logging.NullHandler(), "snugfit"):
            scores = found.scores_of(rows) or assess(predictor, table.only(rows), schema, how, extra).scores
        overall = {"rows": len(rows)} | {key: value for key, value in scores.items() if "/" not in key}
        found.scores |= {slice_key(name, key): value for key, value in overall.items()}
    return found
