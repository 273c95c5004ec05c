"""Any supported source as a Table. A file's format is told from its content."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from os.path import exists, isdir
from pathlib import Path

from snugfit.data.formats import columnar, hub, workbook
from snugfit.data.formats.conll import in_sentences, read_conll
from snugfit.data.formats.delimited import read_delimited
from snugfit.data.formats.fasttext import read_fasttext
from snugfit.data.formats.folder_contents import files_under
from snugfit.data.formats.folders import read_folder
from snugfit.data.formats.json_file import is_json, read_json
from snugfit.data.formats.media_folders import read_ljspeech, read_media_file, read_media_folder
from snugfit.data.formats.records import from_records, read_object
from snugfit.data.formats.retrieval import read_beir
from snugfit.data.formats.sources import File, Source, files_of, settled
from snugfit.data.formats.text_file import READ_ERRORS, TextFile
from snugfit.data.table import PART, Row, Table
from snugfit.errors import DataError, did_you_mean, listing


def read_table(
    source: Source, *, header: bool | None = None, expected: Collection[str] = (), encoding: str | None = None,
    labels: Collection[str] | None = None,
) -> Table:  # fmt: skip
    """`expected` are column names which, in the first row, show that it is a header.

    Unless `labels` is None, each line may be a text with its class. It has those that are known.
    """
    source = settled(source)
    if isinstance(source, str) and not exists(source) and hub.may_be_dataset_name(source):
        table = read_object(hub.load_dataset(source), source)
    elif found := files_of(source):
        table = joined([_read_source(file, header, expected, encoding, labels) for file in found], source)
    else:
        table = in_sentences(read_object(source))
    if next(table.scan(), None) is None:
        raise DataError(f"{table.name} is empty: it has no rows of data. Check that it is the right file.")
    return table


def joined(tables: Sequence[Table], source: Source) -> Table:
    """The tables of several files, one after another."""
    if len(tables) == 1:
        return tables[0]
    filled = [table for table in tables if next(table.scan(), None)] or tables[:1]
    first, name = filled[0], source if isinstance(source, str) else f"{tables[0].name} and {len(tables) - 1} more"
    for table in filled:
        # In JSON, a key that no row of a file needs is simply absent.
        if {*table.columns} != {*first.columns} and (table.quoted or len({*table.columns} & {*first.columns}) < 2):
            raise DataError(
                f"{table.name} has the columns {listing(table.columns)}, and {first.name} has "
                f"{listing(first.columns)}. Give only files of one table, with the same header."
            )
    columns, fields = (tuple({n: 0 for t in filled for n in getattr(t, kind)}) for kind in ("columns", "fields"))
    blank = dict.fromkeys(columns + fields, "")

    def scan() -> Iterator[Row]:
        for place, table in enumerate(filled):
            yield from ((place * PART + number, {**blank, **cells}) for number, cells in table.scan())

    def corpus() -> Iterator[str]:
        return (text for table in filled if table.corpus for text in table.corpus())

    whole = replace(first, name=name, columns=columns, fields=fields, scan=scan, parts=[table.name for table in filled])
    return replace(whole, corpus=corpus) if any(table.corpus for table in filled) else whole


@contextmanager
def opening(file: File) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        hint = did_you_mean(file.path.name, (sibling.name for sibling in file.path.parent.glob("*")))
        raise DataError(
            f"There is no file {file.name}.{hint} Check the path; a relative path starts from {Path.cwd()}."
        ) from None
    except READ_ERRORS as error:
        raise DataError(
            f"Cannot read {file.name}: {error}. Check that the file is complete and that you may read it."
        ) from None


def _refuse_fence(file: TextFile) -> None:
    """As a chat assistant writes a table, perhaps after a sentence or two."""
    if match := re.match(r'(?:[^"`\n]*\n){0,5}?[ \t]*(?:```|~~~)\w*[ \t]*\n', file.head[:2000]):
        raise DataError(
            f"{file.name}, line {match[0].count(chr(10))}, opens a Markdown code fence. "
            "Keep only the lines between the two fence marks."
        )


def _refuse_part(file: File) -> None:
    if file.part is not None:
        raise DataError(f"{file.path} has no sheets or splits. Leave out #{file.part}.")


def _read_source(
    file: File, header: bool | None, expected: Collection[str], encoding: str | None, labels: Collection[str] | None
) -> Table:
    with opening(file):
        judged = read_beir(file, lambda part, names: _read_file(part, None, names, encoding, None))
    return judged or _read_file(file, header, expected, encoding, labels)


def _read_file(
    file: File, header: bool | None, expected: Collection[str], encoding: str | None, labels: Collection[str] | None
) -> Table:
    with opening(file):
        if isdir(file.path):
            _refuse_part(file)
            # As `datasets` saves one.
            shards = sorted(file.path.glob("data-*.arrow")) if (file.path / "state.json").exists() else []
            if shards:
                return replace(read_table(shards), name=file.name)
            walk = cache(files_under)
            media = read_media_folder(
                file.path, walk, lambda table: _read_file(table, header, expected, encoding, None)
            )
            return media or read_folder(file.path, walk(file.path), encoding)
        with file.path.open("rb") as raw:
            start = raw.read(8)
        if media := read_media_file(file):
            return media
        if start.startswith(columnar.MAGIC):
            return in_sentences(from_records(file.name, lambda: enumerate(columnar.columnar_rows(file), 1)))
        if start.startswith(workbook.MAGIC):
            return in_sentences(workbook.read_workbook(file, header, expected))
        text = TextFile.at(file, encoding)
        _refuse_fence(text)
        if is_json(text):
            return in_sentences(read_json(text, header, expected))
        _refuse_part(file)
        known = read_ljspeech(text, file.path.parent) or read_fasttext(text) or read_conll(text)
        return known or in_sentences(read_delimited(text, header, expected, labels))
