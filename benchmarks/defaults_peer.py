"""transformers.Trainer with no argument but a folder and a seed: python -m benchmarks.defaults_peer MODEL SET SEED

It trains on every training row, and prints the set's test score as JSON.
"""

import csv
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import transformers
from scipy.stats import pearsonr
from sklearn.metrics import f1_score

from benchmarks import data
from benchmarks.data.rows import read_conll
from benchmarks.defaults import SETS


def read(name: str, path: Path) -> list[tuple[list, object]]:
    """Each row's texts and its label."""
    if name == "wnut17":
        return [([row["tokens"]], row["tags"]) for row in read_conll(path)]
    with path.open(newline="", encoding="utf-8-sig") as file:
        quoting = csv.QUOTE_NONE if name == "mrpc" else csv.QUOTE_MINIMAL
        rows = list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",", quoting=quoting))
    if name == "mrpc":
        return [(row[3:], row[0]) for row in rows[1:]]
    if name == "stsb":
        return [(row[:2], float(row[2])) for row in rows]
    if name == "goemotions":
        return [(row[:1], [float(str(label) in row[1].split(",")) for label in range(28)]) for row in rows]
    return [(row[:1], row[1]) for row in rows[1:]]


def predict(model, collator, seed: int, train: list[dict], test: list[dict]):
    with tempfile.TemporaryDirectory() as out:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(out, seed=seed), collator, train)
        trainer.train()
        trainer.save_model()
        return trainer.predict(test)


def label(base: str, metric: str, seed: int, train: list, test: list) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    first = train[0][1]
    classes = sorted({label for _, label in train}) if isinstance(first, str) else None
    splits = [
        [
            {**tokenizer(*texts, truncation=True), "labels": classes.index(label) if classes else label}
            for texts, label in rows
        ]
        for rows in (train, test)
    ]
    outputs = len(classes) if classes else np.size(first)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=outputs, use_kernels=False)
    logits, truth, _ = predict(model, transformers.DataCollatorWithPadding(tokenizer), seed, *splits)
    if metric == "pearson":
        return pearsonr(logits.flatten(), truth).statistic
    if metric == "accuracy":
        return np.mean(logits.argmax(1) == truth)
    return f1_score(truth, logits.argmax(1) if classes else logits > 0, average=metric.removesuffix("_f1"))


def entities_in(tags: Iterable[str]) -> list[tuple[int, int, str]]:
    """The start, end and type of each. As in conlleval, an I tag that continues nothing starts an entity."""
    entities, open_type = [], ""
    for place, name in enumerate(tags):
        prefix, _, kind = name.partition("-")
        if prefix == "I" and kind == open_type:
            entities[-1] = (entities[-1][0], place + 1, kind)
        elif prefix != "O":
            entities.append((place, place + 1, kind))
        open_type = kind
    return entities


def tag(base: str, seed: int, train: list, test: list) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tags = sorted({tag for _, row in train for tag in row})

    def encode(texts, row):
        encoded = tokenizer(*texts, is_split_into_words=True, truncation=True)
        words = encoded.word_ids()
        starts = [None if word == before else word for word, before in zip(words, [None, *words], strict=False)]
        return {**encoded, "labels": [-100 if word is None else tags.index(row[word]) for word in starts]}

    model = transformers.AutoModelForTokenClassification.from_pretrained(base, num_labels=len(tags), use_kernels=False)
    splits = [[encode(*row) for row in rows] for rows in (train, test)]
    logits, labels, _ = predict(model, transformers.DataCollatorForTokenClassification(tokenizer), seed, *splits)
    truth, found = (
        {(n, entity) for n, row in enumerate(grid) for entity in entities_in(tags[i] for i in row[labels[n] != -100])}
        for grid in (labels, logits.argmax(2))
    )
    return 2 * len(truth & found) / (len(truth) + len(found))


def main() -> None:
    base, name, seed = sys.argv[1], sys.argv[2], int(sys.argv[3])
    transformers.set_seed(seed)
    dataset = SETS[name]
    train, test = (read(name, data.path(f"{name}/{file}")) for file in (dataset.train, dataset.files["test"]))
    score = tag(base, seed, train, test) if name == "wnut17" else label(base, dataset.metric, seed, train, test)
    print(json.dumps({"rows": [len(train), len(test)], "test": {dataset.metric: float(score)}}))


if __name__ == "__main__":
    main()
