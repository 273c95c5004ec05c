"""Parsers for the values of settings. Each takes text or a Python value, and raises ValueError with what it expects."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from snugfit.errors import SettingsError

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?)\s*([smhd])(?:ec|in|r)?\s*"


def number(low: float, high: float = math.inf, *, above: bool = False) -> Callable[[Any], float]:
    """A number from `low` (or above it) to under `high`."""
    expected = f"a number {'above' if above else 'from'} {low:g}" + (f" to under {high:g}" if high < math.inf else "")

    def parse(value: Any) -> float:
        result = _float(value)
        if not low <= result < high or (above and result == low):
            raise ValueError(expected)
        return result

    return parse


def share(value: Any) -> float:
    if not 0 < _float(value) <= 1:
        raise ValueError("a number above 0, up to 1")
    return float(value)


def whole(low: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        result = _float(value)
        if not (result.is_integer() and low <= result < 2**53):
            raise ValueError(f"a whole number from {low}")
        return int(result)

    return parse


def _float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return str(value)

    return parse


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a name or a path")
    return str(os.fspath(value))


def model(value: Any) -> str:
    """A loaded model gets an error of its own, since its repr runs to pages."""
    kind = f"--model takes a hub name or a folder, not a loaded {type(value).__name__}"
    if hasattr(value, "save_pretrained"):
        raise SettingsError(f"{kind}: save it and its tokenizer with save_pretrained(folder), and give that folder.")
    if hasattr(value, "state_dict"):
        raise SettingsError(f"{kind}: train a torch module with snugfit.fit(module, rows, loss=...).")
    return name(value)


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a text")
    return value


def names(value: Any) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value
    if not (
        isinstance(given, list | tuple) and given and all(isinstance(item, str) and item.strip() for item in given)
    ):
        raise ValueError("names, with commas between them")
    return tuple(item.strip() for item in given)


def rewards(value: Any) -> tuple[str, ...]:
    """Not split at commas, which a pattern may have."""
    try:
        return tuple(map(name, (value or [None]) if isinstance(value, list | tuple) else [value]))
    except ValueError:
        raise ValueError("FILE.py:FUNCTION, exact, regex=PATTERN, json, or a reward model's run") from None


def numbers(value: Any) -> tuple[float, ...]:
    try:
        found = tuple(map(float, value if isinstance(value, list | tuple) else str(value).split(",")))
    except (TypeError, ValueError):
        found = ()
    if not (found and all(map(math.isfinite, found))):
        raise ValueError("numbers separated by commas, such as 1,0.5")
    return found


def sizes(value: Any) -> tuple[int, ...]:
    """From the largest down."""
    try:
        listed = value if isinstance(value, list | tuple) else str(value).split(",")
        found = sorted(set(map(whole(1), listed)), reverse=True)
    except ValueError:
        found = []
    if not found:
        raise ValueError("whole numbers separated by commas, such as 256,128,64")
    return tuple(found)


def prefix(value: Any) -> str:
    """It may be empty, and its spaces count."""
    if not isinstance(value, str):
        raise ValueError("a text, such as 'query: '")
    return value


def some_of(*choices: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        if not set(names(value)) <= set(choices):
            raise ValueError(f"one or more of {', '.join(choices)}")
        return tuple(dict.fromkeys(names(value)))

    return parse


def shard(value: Any) -> str:
    if value in ("context", "sagemaker", "pipeline"):
        raise ValueError(f"fsdp, with --recompute for long rows: snugfit has no {value} parallelism")
    return one_of("fsdp", "zero1", "zero2", "zero3", "tensor", "none")(value)


def fold(value: Any) -> str:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", str(value))
    if not (match and 1 <= int(match[1]) <= int(match[2]) > 1):
        raise ValueError("a fold's number and the number of folds, such as 2/5")
    return f"{int(match[1])}/{int(match[2])}"


def device(value: Any) -> str:
    if not re.fullmatch(r"cpu|mps|xla|(cuda|xpu|npu|mlu|musa|hpu)(:\d+)?", str(value)):
        raise ValueError("cpu, cuda, cuda:N, mps, xla, xpu, npu, mlu, musa or hpu")
    return str(value)


def columns(value: Any) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    if not given or not all(isinstance(column, str | int) for column in given):
        raise ValueError("column names, or column numbers from 1")
    return tuple(map(str, given))


def column(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("a column's name, or its number from 1")
    return str(value)


def encoding(value: Any) -> str:
    try:
        b"a".decode(value, "ignore")
    except (LookupError, TypeError, ValueError):
        raise ValueError("the name of an encoding, such as cp1252, cp1251, shift_jis or gb18030") from None
    return str(value)


def label_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str | os.PathLike):
        import chardet

        try:
            raw = Path(value).expanduser().read_bytes()
            # A few names are too little to guess a legacy encoding from.
            found = chardet.detect(raw, include_encodings=("utf-8", "utf-8-sig", "utf-16"), no_match_encoding="utf-8")
            value = raw.decode(found["encoding"] or "utf-8").rstrip().splitlines()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"a UTF-8 file with one name per line ({error})") from None
    names = tuple(str(item).strip() for item in value) if isinstance(value, list | tuple) else ()
    if not names or not all(names) or len(set(names)) < len(names):
        raise ValueError("label names, none of them empty or repeated")
    return names


def class_weights(value: Any) -> str | dict[str, float]:
    if value == "balanced":
        return "balanced"
    if isinstance(value, str):
        value = {label.strip(): weight for label, _, weight in (pair.rpartition("=") for pair in value.split(","))}
    weights = {str(label): _float(weight) for label, weight in value.items()} if isinstance(value, Mapping) else {}
    if not weights or not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError("'balanced', or positive weights such as 'spam=5,ham=1'")
    return weights


def size(value: Any) -> int:
    match = re.fullmatch(r"(\d*\.?\d+)\s*([kmgt]i?)?b?", str(value).strip().lower())
    result = int(float(match[1]) * _BYTES[match[2] or ""]) if match else 0
    if result < 2**20:
        raise ValueError("a size with its unit, such as 2GiB or 1500MB")
    return result


def duration(value: Any) -> float:
    """Seconds, from a number of them or from text such as 1h30m."""
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_SPAN})+", text):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_SPAN, text))
    else:
        seconds = _float(value)
    if not 0 < seconds < math.inf:
        raise ValueError("a time such as 90s, 10m or 11h")
    return seconds


def steps_or_duration(value: Any) -> int | str:
    try:
        if math.isnan(_float(value)):
            duration(value)
            return str(value)
        return whole(1)(value)
    except ValueError:
        raise ValueError("a number of steps, or a time such as 10m") from None


def show_size(count: float) -> str:
    """Rounded up, so that a budget that is shown can be typed back in."""
    return f"{math.ceil(count * 100 / 2**30) / 100:.2f}GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)}MiB"


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
