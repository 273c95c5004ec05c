"""SetFit as its paper runs it: python -m benchmarks.few_shot_peer MODEL TRAIN.jsonl TEST.csv

That is one epoch at batch size 16, on 20 matching and 20 other pairs for each row. The library's own default is every
pair, which for these rows is 15 times as many.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def main() -> None:
    base, train, test = sys.argv[1:]
    rows = [*map(json.loads, Path(train).read_text(encoding="utf-8").splitlines())]
    model = SetFitModel.from_pretrained(base)
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(out, num_iterations=20, save_strategy="no", report_to="none")
        columns = {"text": "text", "category": "label"}
        Trainer(model, arguments, Dataset.from_list(rows), column_mapping=columns).train()
        model.save_pretrained(out)
    with Path(test).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    found = model.predict([row["text"] for row in rows], use_labels=False)
    right = [label == row["category"] for label, row in zip(found, rows, strict=True)]
    print(json.dumps({"test": {"accuracy": float(sum(right) / len(right))}}))


if __name__ == "__main__":
    main()
