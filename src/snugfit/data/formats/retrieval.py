"""Queries, a corpus and relevance judgments: BEIR's folder, or one JSON object as LlamaIndex saves it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from os.path import isdir
from pathlib import Path
from typing import Any

from snugfit.data.formats.sources import File
from snugfit.data.table import Cell, Origin, Row, Table, as_number, as_text, to_text
from snugfit.errors import DataError, listing

log = logging.getLogger(__name__)
QUERY, POSITIVES, NEGATIVES, GRADES = COLUMNS = ("query", "positives", "negatives", "grades")
Judgment = tuple[int, str, str, float]
"""Its line, the ids of its query and of its document, and its grade."""
Documents = Callable[[], Iterator[tuple[str, str]]]
"""Gives each document's id and text."""
ReadTable = Callable[[File, tuple[str, ...]], Table]
"""Takes a file, and names that show its first row to be a header."""
_JUDGMENT_NAMES = ("query.?id|qid", "(corpus|doc|document).?id|pid", "score|rel|relevance|grade")


def titled(title: str, text: str) -> str:
    """As BEIR joins them."""
    return f"{title} {text}".strip()


def judgment_files(file: File) -> dict[str, Path]:
    """By split. Empty unless this is a BEIR folder."""
    if not (isdir(file.path / "qrels") and any(file.path.glob("corpus.*"))):  # noqa: PTH112  Path's form can raise.
        return {}
    return {path.name.partition(".")[0].lower(): path for path in sorted(file.path.glob("qrels/[!.]*"))}


def read_beir(file: File, read: ReadTable) -> Table | None:
    """None unless the file is such a folder, or one of the judgment files in it."""
    folder = file.path.parent.parent if file.path.parent.name == "qrels" else file.path
    if not (splits := judgment_files(File(folder, ""))):
        return None
    wanted = file.part or "train"
    if folder is file.path and wanted not in splits:
        raise DataError(
            f"{folder} has judgments for {listing(splits)}, and none for {wanted!r}. Name one after a #, as in "
            f"{folder}#{next(iter(splits))}."
        )
    path = splits[wanted] if folder is file.path else file.path
    judged = read(File(path, str(path)), ("query-id", "query_id", "qid"))
    corpus, queries = (_with_ids(folder, name, read) for name in ("corpus", "queries"))
    return _table(Origin(judged.name, unit=judged.unit), [*_judgments(judged)], dict(queries()), corpus)


def _with_ids(folder: Path, name: str, read: ReadTable) -> Documents:
    path = min(folder.glob(f"{name}.*"), default=folder / f"{name}.jsonl")
    table = read(File(path, str(path)), ("_id",))
    key, text, title = table.column("_id") or table.column("id"), table.column("text"), table.column("title")
    if not (key and text):
        raise DataError(f"{path} has the columns {listing(table.columns)}. In a BEIR folder it needs '_id' and 'text'.")

    def scan() -> Iterator[tuple[str, str]]:
        for _, cells in table.scan():
            yield as_text(cells[key]).strip(), titled(as_text(cells[title]) if title else "", as_text(cells[text]))

    return scan


def _judgments(table: Table) -> Iterator[Judgment]:
    """Columns go by their names, or else by their order. TREC's are parted by spaces, with one more after the query."""
    named = [next((name for name in table.columns if re.fullmatch(one, name.lower())), None) for one in _JUDGMENT_NAMES]
    columns = [*filter(None, named)] if all(named) else table.columns
    for number, cells in table.scan():
        values = [as_text(cells[column]).strip() for column in columns]
        if len(values := values if len(values) > 1 else values[0].split()) not in (3, 4):
            raise DataError(f"{table.where(number)} is no judgment. Give three columns: query-id, corpus-id and score.")
        if (grade := as_number(values[-1])) is None:
            raise DataError(f"{table.where(number)}: the score {values[-1]!r} is not a number. Correct it.")
        yield number, values[0], values[-2], grade


def read_judged_json(document: Any, name: str) -> Table | None:
    """None unless it has the three keys."""
    keys = ("queries", "corpus", "relevant_docs")
    if not (isinstance(document, Mapping) and all(isinstance(document.get(key), Mapping) for key in keys)):
        return None
    queries, corpus, relevant = (document[key] for key in keys)
    judgments = []
    for number, (query, listed) in enumerate(relevant.items(), 1):
        ids = listed if isinstance(listed, list) else [listed]
        for key, score in (listed if isinstance(listed, Mapping) else dict.fromkeys(map(to_text, ids), 1)).items():
            if (grade := as_number(to_text(score))) is None:
                raise DataError(f"{name}, query {number}: the score {to_text(score)!r} is not a number. Correct it.")
            judgments.append((number, query, key, grade))
    texts = {key: document_text(value) for key, value in queries.items()}
    documents = [(key, document_text(value)) for key, value in corpus.items()]
    return _table(Origin(name, unit="query"), judgments, texts, lambda: iter(documents))


def document_text(value: Any) -> str:
    """A document is a text, or an object with a text and perhaps a title."""
    if isinstance(value, Mapping) and "text" in value:
        return titled(to_text(value.get("title")), to_text(value["text"]))
    return str(to_text(value))


def _table(origin: Origin, judgments: list[Judgment], queries: Mapping[str, str], corpus: Documents) -> Table:
    """A row for each query. Only the judged documents are held in memory."""
    wanted = {document for _, _, document, _ in judgments}
    documents = {key: text for key, text in corpus() if key in wanted}
    unknown = [number for number, query, document, _ in judgments if query not in queries or document not in documents]
    if judgments and len(unknown) == len(judgments):
        _, query, document, _ = judgments[0]
        raise DataError(
            f"No judgment in {origin.name} has the ids of a query and a document. The first has {query!r} and "
            f"{document!r}. Write them as the queries and the corpus do."
        )
    _leave_out(origin, "judgments of an id that the queries or the corpus lack", unknown)
    grouped: dict[str, tuple[int, dict[str, float]]] = {}
    for number, query, document, grade in judgments:
        if query in queries and document in documents:
            grouped.setdefault(query, (number, {}))[1][document] = grade
    _leave_out(
        origin, "queries with no relevant document", [n for n, own in grouped.values() if max(own.values()) <= 0]
    )

    def scan() -> Iterator[Row]:
        for query, (number, grades) in grouped.items():
            if relevant := [key for key, grade in grades.items() if grade > 0]:
                cells: dict[str, Cell] = {QUERY: queries[query], POSITIVES: [documents[key] for key in relevant]}
                cells[NEGATIVES] = [documents[key] for key, grade in grades.items() if grade <= 0]
                yield number, cells | {GRADES: [f"{grades[key]:g}" for key in relevant]}

    return Table(origin.name, COLUMNS, scan, corpus=lambda: (text for _, text in corpus()), unit=origin.unit)


def _leave_out(origin: Origin, what: str, numbers: Iterable[int]) -> None:
    if listed := [*numbers]:
        log.warning(
            f"{origin.name}: {what}, which are left out: {len(listed):,} ({origin.listing(listed, len(listed))})."
        )
