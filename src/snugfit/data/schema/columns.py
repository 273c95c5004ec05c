"""Which columns hold the text, and which the labels."""

from collections.abc import Sequence

from snugfit.data.schema import values
from snugfit.data.schema.label_cells import bit, looks_multiple
from snugfit.data.schema.names import LABEL_NAMES, TEXT_NAMES, USUAL_NAMES, is_bookkeeping, is_identifier, is_provenance
from snugfit.data.schema.reading import Evidence
from snugfit.data.schema.values import Cells
from snugfit.data.table import Cell, Table, as_text, as_texts
from snugfit.errors import DataError, listing

LabelOption = tuple[Evidence, tuple[str, ...]]


def informative(table: Table, cells: Cells, keep: Sequence[str | None] = ()) -> Cells:
    """Without ids, annotators, dates, constants and nearly empty columns, unless they have a usual name."""

    def says_nothing(name: str, column: Sequence[Cell]) -> bool:
        if is_identifier(name) or is_bookkeeping(name) or values.is_constant(column):
            return True
        return (values.is_nearly_empty(column) and not values.holds_objects(column)) or values.holds_dates(column)

    return {
        name: column
        for name, column in cells.items()
        if name in keep or _leaf(table, name) in USUAL_NAMES or not says_nothing(name, column)
    }


def given_columns(table: Table, text: Sequence[str] | None, label: Sequence[str] | None) -> tuple[list[str], list[str]]:
    texts = [table.require(column, "--text") for column in text or ()]
    labels = [table.require(column, "--label") for column in label or ()]
    if both := set(texts) & set(labels):
        raise DataError(f"{listing(both)} is given as both --text and --label. Name a different column for each.")
    return texts, labels


def choose_columns(
    table: Table, cells: Cells, text: Sequence[str] | None, label: Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Complete what the user named. Where two readings are as likely, ask instead of guessing."""
    texts, labels = given_columns(table, text, label)
    filled = {name: column for name, column in cells.items() if not values.is_empty(column)}
    labels = labels or _label_columns(table, {name: filled[name] for name in filled if name not in texts})
    texts = texts or text_columns(table, {name: filled[name] for name in filled if name not in labels})
    return tuple(texts), tuple(labels)


def text_columns(table: Table, cells: Cells) -> list[str]:
    if table.fields:
        cells = {name: cells[name] for name in cells if not any(one.startswith(f"{name}.") for one in table.fields)}
    if plain := [name for name in cells if name.lower() == "text"]:
        return plain[:1]
    if len(plain := [name for name in cells if _leaf(table, name) == "text"]) == 1:
        return plain
    worded = [name for name in cells if not values.is_numeric(cells[name]) and not is_identifier(name)]
    prose = [name for name in worded if _leaf(table, name) in TEXT_NAMES or values.is_prose(cells[name])]
    for is_doubtful in (values.holds_objects, values.is_constant):
        prose = [name for name in prose if not is_doubtful(cells[name])] or prose
    prose = [name for name in prose if not is_provenance(name)] or prose
    if all(name.lower() in TEXT_NAMES for name in prose):
        prose.sort(key=lambda name: TEXT_NAMES.index(name.lower()))
    if prose or len(worded) == 1:
        return prose or worded
    raise DataError(
        f"No column of {table.name} is filled with what looks like text. Its columns are "
        f"{listing(table.columns, 20)}. {_empty_columns(table) or 'Name the text column with --text.'}"
    )


def _empty_columns(table: Table) -> str:
    empty = list(table.columns)
    for _, cells in table.scan():
        if not (empty := [name for name in empty if not as_text(cells[name]).strip()]):
            return ""
    return f"Every cell is empty in column {listing(empty)}: if the text belongs there, export the file again."


def label_options(table: Table, cells: Cells) -> list[LabelOption]:
    """The columns that may hold the labels, the most likely first. Several 0/1 columns are one option."""
    evidence = {name: label_evidence(table, name, column) for name, column in cells.items()}
    flags = tuple(name for name in cells if evidence[name] > Evidence.WEAK and _holds_bits(cells[name]))
    for_flags = max((evidence[name] for name in flags), default=Evidence.NONE)
    # One label among many flags may have a usual name by chance.
    together = flags if len(flags) > (1 if for_flags == Evidence.VALUES else 2) else ()
    options = [(for_flags, together)] * bool(together)
    options += [(found, (name,)) for name, found in evidence.items() if found and name not in together]
    return sorted(options, key=lambda option: (-option[0], _rank(option[1][0])))


def label_evidence(table: Table, name: str, column: Sequence[Cell]) -> Evidence:
    if values.is_empty(column) or values.holds_objects(column):
        return Evidence.NONE
    if name.lower() in ("label", "labels"):
        return Evidence.WEAK if values.are_sentences(column) else Evidence.LABEL
    if _leaf(table, name) in LABEL_NAMES:
        is_doubtful = values.is_constant(column) or (values.is_free_text(column) and not looks_multiple(column))
        return Evidence.WEAK if is_doubtful else Evidence.LABEL_NAME
    if not _could_be_label(name, column):
        return Evidence.NONE
    return Evidence.WEAK if is_provenance(name) else Evidence.VALUES


def _rank(name: str) -> int:
    """Of two that are as likely, these need no asking."""
    first = ("label", "labels", "target")
    return first.index(name.lower()) if name.lower() in first else len(first)


def _label_columns(table: Table, cells: Cells) -> list[str]:
    options = label_options(table, cells)
    best = [names for found, names in options if (found, _rank(names[0])) == (options[0][0], _rank(options[0][1][0]))]
    if len(best) == 1 or (best and len(best[0]) > 1):
        return list(best[0])
    start = f"Cannot tell which column of {table.name} holds the label."
    if best:
        raise DataError(
            f"{start} It could be {listing(name for names in best for name in names)}. Name one with --label."
        )
    plain = "For text with no labels, give --task masked-lm or causal-lm."
    if sum(values.is_prose(column) and not values.holds_objects(column) for column in cells.values()) == 2:
        plain += " To generate the second text from the first, give --task seq2seq."
    if len(table.columns) == 1:
        raise DataError(
            f"{start} Only one column was found: if the file has more, remove any lines above the table. If the "
            f"labels are the lines of another file, give that file as --label. {plain}"
        )
    raise DataError(f"{start} Its columns are {listing(table.columns, 20)}. Name one with --label. {plain}")


def _leaf(table: Table, name: str) -> str:
    """The field `review.text` holds what a column `text` would. A dot in a column's own name means nothing."""
    return (name.rpartition(".")[2] if name in table.fields else name).lower()


def _holds_bits(column: Sequence[Cell]) -> bool:
    return all(bit(cell) is not None for cell in dict.fromkeys(as_texts(column)))


def _could_be_label(name: str, column: Sequence[Cell]) -> bool:
    distinct = set(as_texts(column))
    if is_identifier(name) or name.lower() in TEXT_NAMES or len(distinct) == 1 < len(column):
        return False
    if values.is_numeric(column):
        return len(distinct) < len(column) or not all(cell.strip().isdecimal() for cell in distinct)
    repeats = len(distinct) < 0.7 * len(column) and not values.is_prose(column)
    return repeats or (looks_multiple(column) and not values.is_long(column))
