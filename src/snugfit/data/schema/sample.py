"""The cells from which a table's task and columns are inferred."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from snugfit.data.schema.values import Cells
from snugfit.data.table import Cell, Row, Table, in_chunks
from snugfit.utils.messages import Counting

_SAMPLE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Sample:
    """A table's cells by column: all of them, or an even spread of a large one's. `rows` counts the whole."""

    cells: Cells
    rows: int
    media: Mapping[str, str] = field(default_factory=dict)
    """The columns of images or audio that are not among the `cells`, each with which it holds."""

    @classmethod
    def of(cls, table: Table) -> "Sample":
        kept: list[dict[str, Cell]] = []
        every, size, counting = 1, 0, Counting("Read")
        for chunk in in_chunks(table.scan(), _bytes):
            taken = chunk[-counting.rows % every :: every]
            kept, size = kept + [cells for _, cells in taken], size + sum(map(_bytes, taken))
            if size > _SAMPLE_BYTES and len(kept) > 1:
                kept, every, size = kept[::2], 2 * every, size // 2
            counting.add(len(chunk))
        return cls({name: [cells[name] for cells in kept] for name in table.columns + table.fields}, counting.rows)


def _bytes(row: Row) -> int:
    size = 200
    for cell in row[1].values():
        size += 60 + (60 * len(cell) if type(cell) is list else len(cell))
    return size
