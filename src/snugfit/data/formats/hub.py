"""Hugging Face datasets, by name or as objects."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from snugfit.data.table import Unlabelled
from snugfit.data.version import is_first_version
from snugfit.errors import DataError, did_you_mean, listing

log = logging.getLogger(__name__)
_NAME = re.compile(r"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?::(?P<config>[\w.-]+))?(?:#(?P<split>[\w.-]+))?")
_FILE_ENDING = re.compile(r"\.[a-z]\w{0,8}(#|$)", re.I)


def is_dataset(source: Any) -> bool:
    return hasattr(source, "features") and hasattr(source, "with_format")


def may_be_dataset_name(name: str) -> bool:
    """Not if it looks like a mistyped path, which should not be sent anywhere."""
    if not _NAME.fullmatch(name) or _FILE_ENDING.search(name):
        return False
    with suppress(OSError):
        if "/" in name:
            return not Path(name).parent.exists()
        return not did_you_mean(name, (path.name for path in Path().iterdir()))
    return False


def load_dataset(name: str) -> Any:
    """`owner/name`, then any `:configuration` and `#split`. The library keeps it on disk, mapped."""
    parts, missing = _NAME.fullmatch(name), f"There is no file {name} in {Path.cwd()}"
    assert parts
    try:
        import datasets
    except ImportError:
        raise DataError(f"{missing}. To read a Hugging Face dataset of that name: pip install datasets") from None
    try:
        splits = datasets.load_dataset(parts["name"], parts["config"])
    except Exception as error:  # The network, the Hub and each format fail in ways of their own.
        raise DataError(
            f"{missing}, and the Hugging Face Hub gives no such dataset ({error}). "
            "Check the spelling, and give any configuration as in nyu-mll/glue:mrpc."
        ) from None
    split = parts["split"] or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise DataError(
            f"{name} has the splits {listing(splits)}, and no {split!r}. Name one after a #, as in NAME#SPLIT."
        )
    if not parts["split"] and len(splits) > 1:
        log.info(
            f"{name}: the split 'train' is read. To read another of {listing(splits)}, name it after a #, as in "
            "NAME#SPLIT."
        )
    return splits[split]


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    features = {column: getattr(feature, "feature", feature) for column, feature in (dataset.features or {}).items()}
    names = {column: kind.names for column, kind in features.items() if hasattr(kind, "int2str")}
    for column, kind in features.items():
        if getattr(kind, "decode", None) is True:  # Its decoders of images and audio need further libraries.
            (stored := copy(kind)).decode = False
            whole = dataset.features[column]
            dataset = dataset.cast_column(column, type(whole)(stored) if hasattr(whole, "feature") else stored)
    return with_names(map(without_nulls, dataset.with_format(None)), names)


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the keys of all the others in its column, with nulls."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return (
            [*map(pruned, value)] if isinstance(value, list) and value and isinstance(value[0], dict | list) else value
        )

    return row if is_first_version() else {column: pruned(value) for column, value in row.items()}


def with_names(rows: Iterable[dict[str, Any]], names: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Any]]:
    """Numbered classes take the names that their column has for them; -1 marks a row with no label."""
    numbered = {column: dict(enumerate(known)) for column, known in names.items()}
    for row in rows:
        for column, known in numbered.items():
            value = row[column]
            if value == -1 and not is_first_version():
                row[column] = Unlabelled()
                continue
            row[column] = [known.get(item) for item in value] if isinstance(value, list) else known.get(value)
        yield row
