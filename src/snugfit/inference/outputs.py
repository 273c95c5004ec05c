"""Predictions written out beside the rows that they are for."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from snugfit.data.table import as_number, to_text
from snugfit.errors import SettingsError
from snugfit.utils import files

Predictions = Iterable[dict[str, Any]]
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_lines(predictions: Predictions, stream: TextIO) -> None:
    for prediction in predictions:
        stream.write(json.dumps(prediction, ensure_ascii=False) + "\n")


def write_file(predictions: Predictions, path: Path) -> None:
    """The file appears only when it is whole."""
    suffix, aside = path.suffix.lower(), files.aside_of(path)
    if suffix not in (*_SEPARATORS, ".jsonl"):
        raise SettingsError(f"Cannot write predictions to {path}. End --out in .csv, .tsv or .jsonl.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with aside.open("w", encoding="utf-8", newline="") as file:
            if suffix == ".jsonl":
                write_lines(predictions, file)
            else:
                _write_table(predictions, file, _SEPARATORS[suffix])
        files.publish(aside, path)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error}. Choose another --out.") from None
    finally:
        if aside.exists():
            aside.unlink()


def _write_table(predictions: Predictions, file: TextIO, separator: str) -> None:
    writer = csv.writer(file, delimiter=separator)
    for number, prediction in enumerate(predictions):
        answers = prediction.get("values") or prediction
        places = {name: prediction[name] for name in ("row", "fold") if name in prediction}
        plain = {name: value for name, value in answers.items() if not isinstance(value, dict)}
        plain = plain if "values" in prediction else {name: plain[name] for name in plain if name not in places}
        columns = [*places.items(), *prediction["input"].items(), *((f"predicted_{n}", v) for n, v in plain.items())]
        if not number:
            writer.writerow(safe_cell(name) for name, _ in columns)
        writer.writerow(safe_cell(value) for _, value in columns)


def safe_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else to_text(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and as_number(text) is None else text
