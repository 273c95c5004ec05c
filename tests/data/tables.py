"""A small clean table for each task, and how it must be read."""

import json
import shlex
from dataclasses import dataclass

from snugfit.cli import main

THINGS = ["tent", "stove", "rope", "boot", "map", "torch"]
TOWNS = ["Bergen", "Quito", "Accra", "Perth"]
PAIRS = [(thing, town) for thing in THINGS for town in TOWNS]


@dataclass(frozen=True)
class Clean:
    rows: list
    task: str
    texts: list
    labels: list


def sentence(thing, town):
    return f"The {thing} was sent to {town} last week"


def span(thing, town):
    start = sentence(thing, town).index(town)
    return start, start + len(town)


def each(row):
    return [row(number, thing, town) for number, (thing, town) in enumerate(PAIRS)]


def turns(thing, town):
    return [{"role": "user", "content": f"Where is the {thing}?"}, {"role": "assistant", "content": f"In {town}."}]


CLEAN = {
    "named classes": Clean(
        each(lambda n, *pair: {"text": sentence(*pair), "label": pair[1]}), "classification", ["text"], ["label"]
    ),
    "unnamed classes": Clean(
        each(lambda n, *pair: {"note": sentence(*pair), "town": pair[1]}), "classification", ["note"], ["town"]
    ),
    "sentence pairs": Clean(
        each(lambda n, a, b: {"premise": sentence(a, b), "hypothesis": f"{b} has a {a} now", "label": n % 2}),
        "classification",
        ["premise", "hypothesis"],
        ["label"],
    ),
    "lists of labels": Clean(
        each(lambda n, *pair: {"note": sentence(*pair), "tags": list(pair[: 1 + n % 2])}),
        "multi-label",
        ["note"],
        ["tags"],
    ),
    "numbers": Clean(
        each(lambda n, *pair: {"note": sentence(*pair), "weight": n * 0.37}), "regression", ["note"], ["weight"]
    ),
    "tags": Clean(
        each(lambda n, *pair: {"tokens": sentence(*pair).split(), "ner_tags": [*"OOOOO", "B-TOWN", *"OO"]}),
        "tagging",
        ["tokens"],
        ["ner_tags"],
    ),
    "spans": Clean(
        each(lambda n, *pair: {"text": sentence(*pair), "entities": [{"span": span(*pair), "type": "TOWN"}]}),
        "tagging",
        ["text"],
        ["entities"],
    ),
    "questions": Clean(
        each(
            lambda n, a, b: {
                "question": f"Where did {a} number {n} go?",
                "context": sentence(a, b),
                "answers": {"text": [b], "answer_start": [span(a, b)[0]]},
            }
        ),
        "extractive-qa",
        ["question", "context"],
        ["answers"],
    ),
    "conversations": Clean(each(lambda n, *pair: {"messages": turns(*pair)}), "chat", ["messages"], []),
    "answers in JSON": Clean(
        each(lambda n, a, b: {"prompt": sentence(a, b), "completion": json.dumps({"thing": a, "town": b})}),
        "chat",
        ["prompt"],
        ["completion"],
    ),
    "summaries": Clean(
        each(lambda n, a, b: {"article": f"{sentence(a, b)}. " * 5, "summary": f"A {a} goes to {b}."}),
        "seq2seq",
        ["article"],
        ["summary"],
    ),
    "queries and passages": Clean(
        each(lambda n, a, b: {"query": f"{a} in {b}", "passage": sentence(a, b)}), "embedding", ["query"], ["passage"]
    ),
    "triplets": Clean(
        each(lambda n, a, b: {"anchor": f"{a} {b}", "positive": sentence(a, b), "negative": sentence(b, a)}),
        "embedding",
        ["anchor"],
        ["positive", "negative"],
    ),
    "preference pairs": Clean(
        each(lambda n, a, b: {"prompt": f"Where is {a} {n}?", "chosen": sentence(a, b), "rejected": f"No {a} {n}"}),
        "preference",
        ["prompt"],
        ["chosen", "rejected"],
    ),
    "translations": Clean(
        each(lambda n, a, b: {"translation": {"en": sentence(a, b), "nl": f"De {a} ging vorige week naar {b}"}}),
        "seq2seq",
        ["en"],
        ["nl"],
    ),
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def checked(capsys, path, flags=""):
    """What the command finds with flags as a message gives them."""
    capsys.readouterr()
    assert main(["check", str(path), "--json", *shlex.split(flags)]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)
