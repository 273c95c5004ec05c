"""Well-known JSON layouts that nest their rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from snugfit.data.formats.annotations import as_row
from snugfit.data.schema.names import CONVERSATION_NAMES, REQUEST_NAMES
from snugfit.errors import DataError, listing

# An object with one of these is a row itself, unless it has one of the keys that wrap a list of rows.
_ROW_NAMES = ("text", "tokens", "annotations", *CONVERSATION_NAMES, *REQUEST_NAMES)
_WRAPPERS = {"data", "rows", "records", "examples", "items", "train"}


def is_squad(document: Any) -> bool:
    articles = document.get("data") if isinstance(document, Mapping) else None
    return isinstance(articles, list) and any(isinstance(one, Mapping) and "paragraphs" in one for one in articles[:1])


def squad_questions(document: Mapping[str, Any], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """A row for each question, with the columns of Hugging Face's copy. An unanswerable one has no answers."""
    number = 0
    try:
        # A test file may keep all its answers back, and then an empty list says nothing.
        paragraphs = (paragraph for article in document["data"] for paragraph in article["paragraphs"])
        has_answers = any(asked.get("answers") for paragraph in paragraphs for asked in paragraph["qas"])
        for article in document["data"]:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    answers = [] if asked.get("is_impossible") else asked.get("answers", [])
                    row = {"id": asked.get("id"), "title": article.get("title"), "context": paragraph["context"]}
                    row["question"] = asked["question"]
                    found = {"text": [one["text"] for one in answers]}
                    found["answer_start"] = [one.get("answer_start") for one in answers]
                    number += 1
                    is_impossible = asked.get("is_impossible", has_answers and asked.get("answers") == [])
                    yield number, row | {"answers": found if answers or is_impossible else None}
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{name}, question {number + 1}, is not in SQuAD's layout ({type(error).__name__}: {error}). "
            "Each paragraph needs 'context' and 'qas', and each question 'question' and 'answers'."
        ) from None


def rows_in(document: Mapping[str, Any], name: str, key: str | None) -> Any:
    """A list of rows, a dict of columns, or SQuAD. `key` names one of several lists."""
    lists = [part for part, value in document.items() if _are_rows(value)]
    if key is None and is_squad(document):
        return document
    if key is None and (framed := _from_pandas(document)) is not None:
        return framed
    is_row = any(part.lower() in _ROW_NAMES for part in document) and not {*lists} & _WRAPPERS
    if key is None and (is_row or not lists):
        is_columns = not lists and "tokens" not in document and all(isinstance(v, list) for v in document.values())
        return document if is_columns else [document]
    if key in lists or (key is None and len(lists) == 1):
        return document[key or lists[0]]
    raise DataError(f"{name} has rows under {listing(lists)}. Name one after a #, as in data.json#train.")


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _from_pandas(document: Mapping[str, Any]) -> list[Any] | None:
    """`to_json` writes each column keyed by row, each row keyed by column, or the names apart from the rows."""
    names, rows, values = document.get("columns"), document.get("data"), list(document.values())
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if len(values) < 2 or not all(isinstance(value, Mapping) and value for value in values):
        return None
    # Where the columns have numbers too, there are more rows than columns.
    is_by_column = all(map(str.isdecimal, values[0])) and (
        len(values[0]) > len(values) or not all(map(str.isdecimal, document))
    )
    if is_by_column and all(value.keys() == values[0].keys() for value in values):
        return [{column: document[column][row] for column in document} for row in values[0]]
    return [{"id": key, **row} for key, row in document.items()] if values[0].keys() & values[1].keys() else None


def spread(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Self-Instruct lists an instruction's examples under `instances`, and WMT its languages under `translation`."""
    for number, given in records:
        record = as_row(given)
        listed = record.get("instances") if isinstance(record, Mapping) and "instruction" in record else None
        if isinstance(listed, list) and listed and all(isinstance(one, Mapping) and "output" in one for one in listed):
            yield from ((number, {**record, **instance}) for instance in listed)
        elif isinstance(record, Mapping) and isinstance(languages := record.get("translation"), Mapping):
            yield number, {**{key: record[key] for key in record if key != "translation"}, **languages}
        else:
            yield number, record
