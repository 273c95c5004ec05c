"""Which documents share a row, and so a step. snugfit itself needs no packing to avoid padding."""

from bisect import bisect_left, insort
from itertools import chain, count
from typing import Any


def pack(rows: dict[str, list[Any]], length: int, strategy: str) -> dict[str, list[Any]]:
    """Under `wrapped` a row is one document. Otherwise `seq_lengths` has the lengths of each row's."""
    columns = {name: rows[name] for name in ("input_ids", "labels")}
    if strategy == "wrapped":
        return {name: _pieces([*chain(*column)], length) for name, column in columns.items()}
    columns = {name: [part for row in column for part in _pieces(row, length)] for name, column in columns.items()}
    lengths = [len(ids) for ids in columns["input_ids"]]
    bins = best_fit(lengths, length)
    packed = {name: [[*chain(*(column[at] for at in one))] for one in bins] for name, column in columns.items()}
    return packed | {"seq_lengths": [[lengths[at] for at in one] for one in bins]}


def _pieces(tokens: list[int], length: int) -> list[list[int]]:
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]


def best_fit(lengths: list[int], room: int) -> list[list[int]]:
    """Longest first, each goes to the fullest bin that holds it; of equals, to the one that has waited longest."""
    bins: list[list[int]] = []
    waiting: list[tuple[int, int, list[int]]] = []
    for clock, at in zip(count(), sorted(range(len(lengths)), key=lambda at: -lengths[at])):
        place = bisect_left(waiting, (lengths[at],))
        left, _, chosen = waiting.pop(place) if place < len(waiting) else (room, 0, [])
        if not chosen:
            bins.append(chosen)
        chosen.append(at)
        insort(waiting, (left - lengths[at], clock, chosen))
    return bins
