"""Scores for the rows that share a value of a column, which lie among the others as `slice/COLUMN=VALUE/NAME`."""

_PREFIX = "slice/"


def slice_key(name: str, score: str) -> str:
    return f"{_PREFIX}{name}/{score}"


def is_slice(key: str) -> bool:
    return key.startswith(_PREFIX)


def by_slice(scores: dict[str, float]) -> dict[str, dict[str, float]]:
    """Each slice's scores, with its `rows`."""
    slices: dict[str, dict[str, float]] = {}
    for key in filter(is_slice, scores):
        name, _, score = key.removeprefix(_PREFIX).rpartition("/")
        slices.setdefault(name, {})[score] = scores[key]
    return slices
