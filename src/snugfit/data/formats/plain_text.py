"""Text files that hold no table: a text a line, alone or beside a file with a label a line."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from snugfit.config import Recipe
from snugfit.data.checks import limits
from snugfit.data.formats.grid import names_a_column
from snugfit.data.formats.readers import joined, opening, read_table
from snugfit.data.formats.sources import File, Source, file_of, files_of, label_file, labels_beside
from snugfit.data.formats.text_file import TextFile
from snugfit.data.schema.outline import Outline
from snugfit.data.table import Row, Table
from snugfit.errors import DataError, plural
from snugfit.tasks.registry import spec_of

log = logging.getLogger(__name__)


def read_lines(source: Source, encoding: str | None) -> Table:
    """Blank lines are rows too, so that outputs line up with inputs."""
    return joined([_lines(file, encoding) for file in files_of(source) or ()], source)


def _lines(file: File, encoding: str | None) -> Table:
    with opening(file):
        text = TextFile.at(file, encoding)

    def scan() -> Iterator[Row]:
        for number, line in enumerate(text.lines(), 1):
            if len(line) > limits.CELL:
                raise limits.too_long(f"{file.name}, line {number}")
            yield number, {"text": line.rstrip("\n")}

    return Table(file.name, ("text",), scan, named=False, unit="line")


def read_plain_text(source: Source, encoding: str | None) -> Table:
    """The lines that are not blank."""
    lines = read_lines(source, encoding)
    table = replace(lines, scan=lambda: (row for row in lines.scan() if str(row[1]["text"]).strip()))
    if next(table.scan(), None) is None:
        raise DataError(f"{table.name} is empty: it has no text. Check that it is the right file.")
    return table


def is_text(source: Source, suffixes: tuple[str, ...] = (".txt", ".md")) -> bool:
    """By their names. Standard input has none."""
    found = files_of(source)
    return bool(found) and all(
        file.suffixes & {*suffixes} or (file.holder and not file.suffixes) for file in found or ()
    )


def is_table(source: Source, header: bool | None, encoding: str | None) -> bool:
    try:
        table = read_table(source, header=header, encoding=encoding)
        return len(table.columns) > 1 and all(islice(table.scan(), 100_000))
    except DataError:
        return any("\t" in cells["text"] for _, cells in read_plain_text(source, encoding).scan())


def read_table_or_text(data: Source, recipe: Recipe, outline: Callable[[], Outline]) -> Table:
    """A .txt file may be a table, plain text for a language model, or texts whose labels are in another file."""
    if is_text(data) and not recipe.label and _is_plain(data, recipe, outline):
        return read_plain_text(data, recipe.encoding)
    paired = with_label_file(data, label_file(data, recipe.label), recipe.encoding)
    expected = (*(recipe.text or ()), *(recipe.label or ()), *filter(None, [recipe.split_by]))
    labels = None if recipe.task and spec_of(recipe.task).label_form != "class" else ()
    return paired or read_table(data, header=recipe.header, expected=expected, encoding=recipe.encoding, labels=labels)


def _is_plain(data: Source, recipe: Recipe, outline: Callable[[], Outline]) -> bool:
    if recipe.task and spec_of(recipe.task).reads_plain_text:
        is_piped = any(file.holder for file in files_of(data) or ())
        return not (is_piped and is_table(data, recipe.header, recipe.encoding))
    is_open = not (recipe.task or recipe.text)
    return is_open and outline().form == "decoder" and not is_table(data, recipe.header, recipe.encoding)


def with_label_file(source: Source, given: File | None, encoding: str | None) -> Table | None:
    """None if no label file is given, and none lies beside the texts."""
    file = file_of(source)
    beside = given or (file and labels_beside(file))
    if not (file and beside):
        return None
    texts, labels = _lines(file, encoding), _lines(beside, encoding)
    counts = [
        max((number for number, cells in t.scan() if str(cells["text"]).strip()), default=0) for t in (texts, labels)
    ]
    if counts[0] != counts[1] or not counts[0]:
        if not given and is_table(source, None, encoding):
            return None
        raise DataError(
            f"{file.name} has {plural(counts[0], 'line')} and {beside.name} has {counts[1]:,}, so they cannot be "
            "paired. Give one label per line for each text, and no text that runs over two lines."
        )
    log.info(f"{file.name}: the labels are the lines of {beside.name}.")
    named = all(names_a_column([str(next(table.scan())[1]["text"])], ()) for table in (texts, labels))

    def scan() -> Iterator[Row]:
        for (number, text), (_, label) in islice(zip(texts.scan(), labels.scan(), strict=False), named, counts[0]):
            if f"{text['text']}{label['text']}".strip():
                yield number, {"text": text["text"], "label": label["text"]}

    return Table(file.name, ("text", "label"), scan, unit="line")
