"""Well-known JSON layouts that nest their rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from snugfit.errors import DataError


def is_squad(document: Any) -> bool:
    articles = document.get("data") if isinstance(document, Mapping) else None
    return isinstance(articles, list) and any(isinstance(one, Mapping) and "paragraphs" in one for one in articles[:1])


def squad_questions(document: Mapping[str, Any], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """A row for each question, with the columns of Hugging Face's copy. An unanswerable one has no answers."""
    number = 0
    try:
        for article in document["data"]:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    answers = [] if asked.get("is_impossible") else asked.get("answers", [])
                    row = {"id": asked.get("id"), "title": article.get("title"), "context": paragraph["context"]}
                    row["question"] = asked["question"]
                    found = {"text": [one["text"] for one in answers]}
                    found["answer_start"] = [one.get("answer_start") for one in answers]
                    number += 1
                    yield number, row | {"answers": found if answers or asked.get("is_impossible") else None}
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{name}, question {number + 1}, is not in SQuAD's layout ({type(error).__name__}: {error}). "
            "Each paragraph needs 'context' and 'qas', and each question 'question' and 'answers'."
        ) from None


def spread(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Self-Instruct lists an instruction's examples under `instances`, and WMT its languages under `translation`."""
    for number, record in records:
        listed = record.get("instances") if isinstance(record, Mapping) and "instruction" in record else None
        if isinstance(listed, list) and listed and all(isinstance(one, Mapping) and "output" in one for one in listed):
            yield from ((number, {**record, **instance}) for instance in listed)
        elif isinstance(record, Mapping) and isinstance(languages := record.get("translation"), Mapping):
            yield number, {**{key: record[key] for key in record if key != "translation"}, **languages}
        else:
            yield number, record
