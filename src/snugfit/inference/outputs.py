"""Predictions written out beside the rows that they are for."""

import csv
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from snugfit.data.checks import limits
from snugfit.data.table import as_number, to_text
from snugfit.errors import SettingsError
from snugfit.inference import arrays
from snugfit.utils import files

Predictions = Iterable[dict[str, Any]]
# JSON allows these as they are, but they steer a terminal or end a line.
_UNSEEN = re.compile("[\x7f-\x9f\u2028\u2029]")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_lines(predictions: Predictions, stream: TextIO) -> None:
    for prediction in predictions:
        stream.write(_UNSEEN.sub(_escaped, json.dumps(prediction, ensure_ascii=False)) + "\n")


def refuse_to_replace(path: Path, inputs: Collection[Path]) -> None:
    """Only earlier predictions or an empty file may be replaced, and not those if they are to be read."""
    if path.resolve() in inputs:
        raise SettingsError(f"--out would replace the input, {path}. Give it another name.")
    if path.is_file() and path.stat().st_size and not _holds_predictions(path):
        raise SettingsError(
            f"{path} is not a file of snugfit predictions, so it is not replaced. Choose another --out."
        )


def _holds_predictions(path: Path) -> bool:
    with suppress(OSError, ValueError, csv.Error, LookupError, TypeError), path.open(encoding="utf-8-sig") as file:
        if is_own := {".npy": arrays.is_own_npy, ".parquet": arrays.is_own_parquet}.get(path.suffix.lower()):
            return is_own(path)
        if separator := _SEPARATORS.get(path.suffix.lower()):
            return next(csv.reader(file, delimiter=separator), [])[-1].startswith("predicted_")
        row = json.loads(file.readline(limits.ROW))
        return isinstance(row["input"], dict) and len(row) > 1 and [*row][-1] == "input"
    return False


def write_file(predictions: Predictions, path: Path) -> None:
    """The file appears only when it is whole."""
    suffix, aside = path.suffix.lower(), files.aside_of(path)
    if suffix not in (*_SEPARATORS, ".jsonl", ".parquet", ".npy"):
        raise SettingsError(
            f"Cannot write predictions to {path}. The name given to --out must end in .csv, .tsv, .jsonl, .parquet "
            "or, for embeddings, .npy."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(predictions, aside, suffix)
        files.publish(aside, path)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error}. Choose another --out.") from None
    finally:
        if aside.exists():
            aside.unlink()


def _write(predictions: Predictions, path: Path, suffix: str) -> None:
    if suffix == ".npy":
        return arrays.write_npy(predictions, path)
    if suffix == ".parquet":
        return arrays.write_parquet(map(_columns, predictions), path)
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            return write_lines(predictions, file)
        return _write_table(predictions, file, _SEPARATORS[suffix])


def _escaped(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def _write_table(predictions: Predictions, file: TextIO, separator: str) -> None:
    writer = csv.writer(file, delimiter=separator)
    for number, columns in enumerate(map(_columns, predictions)):
        if not number:
            writer.writerow(safe_cell(name) for name, _ in columns)
        writer.writerow(safe_cell(value) for _, value in columns)


def _columns(prediction: dict[str, Any]) -> list[tuple[str, Any]]:
    answers = prediction.get("values") or prediction
    places = {name: prediction[name] for name in ("row", "fold") if name in prediction}
    plain = {name: value for name, value in answers.items() if not isinstance(value, dict)}
    plain = plain if "values" in prediction else {name: plain[name] for name in plain if name not in places}
    return [*places.items(), *prediction["input"].items(), *((f"predicted_{n}", v) for n, v in plain.items())]


def safe_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else to_text(value)
    is_formula = re.match(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*[-=+@\uff1d\uff0b\uff0d\uff20]", text)
    return f"'{text}" if is_formula and as_number(text) is None else text
