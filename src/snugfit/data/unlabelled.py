"""The texts of --unlabelled, for a teacher to label."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from snugfit.config import Recipe
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import match_texts, open_table
from snugfit.data.store import Array
from snugfit.data.table import Row, Table, as_text
from snugfit.errors import DataError
from snugfit.tasks.registry import all_specs

_PLACEHOLDER = "\0target"


def unlabelled_table(recipe: Recipe, schema: Schema) -> tuple[Table, Schema]:
    """Every scan has targets, so each row that has a text gets a number in place of one."""
    table = open_table(recipe.unlabelled, schema, recipe.header, recipe.encoding)
    texts = match_texts(table, schema, None)

    def rows() -> Iterator[Row]:
        for number, cells in table.scan():
            if any(as_text(cells[column]).strip() for column in texts):
                yield number, {**cells, _PLACEHOLDER: "0"}

    if not any(True for _ in rows()):
        raise DataError(f"{table.name} has no texts. Give --unlabelled another file, or leave it out.")
    task = next(spec.name for spec in all_specs() if spec.label_form == "numbers")
    filled = replace(table, columns=(*table.columns, _PLACEHOLDER), scan=rows)
    return filled, Schema(task, texts, (_PLACEHOLDER,), (_PLACEHOLDER,))


def unseen_rows(unlabelled: Scan, labelled: Sequence[Scan]) -> Array:
    """Those whose text is in none of the others. So no validation text is trained on."""
    return np.flatnonzero(~np.isin(unlabelled.arrays["texts"], np.concatenate([s.arrays["texts"] for s in labelled])))
