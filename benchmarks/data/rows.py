"""The rows of the public files, read without snugfit, so that a peer does not depend on it."""

import csv
import json
import random
import re
from pathlib import Path

from benchmarks import data


def read_csv(path: str | Path) -> list[dict[str, str]]:
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path: Path, rows: list[dict[str, str]]) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_jsonl(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_conll(path: Path) -> list[dict]:
    """In WNUT17, a line between sentences may hold a tab."""
    rows = []
    for sentence in re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip()):
        words = [line.split("\t") for line in sentence.split("\n")]
        rows.append({"tokens": [word for word, _ in words], "tags": [tag for _, tag in words]})
    return rows


def _read_jsonl(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _read_mrpc(path: Path) -> list[dict]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def _read_squad(path: Path) -> list[dict]:
    """A row for each question, with the columns of Hugging Face's copy."""
    rows = []
    for article in json.loads(path.read_text(encoding="utf-8"))["data"]:
        for paragraph in article["paragraphs"]:
            for asked in paragraph["qas"]:
                answers = {key: [answer[key] for answer in asked["answers"]] for key in ("text", "answer_start")}
                row = {"id": asked["id"], "title": article["title"], "context": paragraph["context"]}
                rows.append(row | {"question": asked["question"], "answers": answers})
    return rows


_READERS = {
    "tweeteval-emotion": read_csv,
    "mrpc": _read_mrpc,
    "wnut17": read_conll,
    "squad": _read_squad,
    "dialogsum": _read_jsonl,
    "chat": _read_jsonl,
    "pandalm": _read_jsonl,
}


def records(name: str) -> list[dict]:
    return _READERS[name.split("/")[0]](data.path(name))


def sample(name: str, count: int) -> list[dict]:
    return random.Random(0).sample(records(name), count)


def sample_file(folder: Path, name: str, count: int) -> Path:
    return write_jsonl(folder / f"{Path(name).stem}-{count}.jsonl", sample(name, count))
