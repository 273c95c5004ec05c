"""A text in pieces, each span with what is right or wrong about it."""

from collections.abc import Iterable, Sequence
from typing import Any

from snugfit.metrics.assessment import Case

Span = Sequence[Any]
"""Its start, its end and its type."""
Piece = dict[str, str]
OUTCOMES = {
    "right": "predicted exactly",
    "missed": "expected, and nothing was predicted there",
    "spurious": "predicted, and nothing was expected there",
    "wrong-type": "the right words, with another type",
    "wrong-bounds": "overlaps the right words, but starts or ends elsewhere",
}


def expected(case: Case) -> list[Piece]:
    """With no prediction beside them, the spans are only `given`."""
    if "found_spans" not in case:
        return _pieces(case, [(*span, "given") for span in case.get("spans", ())])
    return _pieces(case, _judged(case["spans"], case["found_spans"], "missed"))


def predicted(case: Case) -> list[Piece]:
    return _pieces(case, _judged(case["found_spans"], case["spans"], "spurious"))


def together(case: Case) -> list[Piece]:
    """For a text that is too long to show twice: what was predicted, and what was missed."""
    if "found_spans" not in case:
        return expected(case)
    missed = [span for span in _judged(case["spans"], case["found_spans"], "missed") if span[-1] == "missed"]
    return _pieces(case, [*missed, *_judged(case["found_spans"], case["spans"], "spurious")])


def wrong_types(case: Case) -> set[str]:
    """Those of the spans that count as errors."""
    return {kind for *_, kind in {*map(tuple, case["spans"])} ^ {*map(tuple, case["found_spans"])}}


def _judged(spans: Sequence[Span], others: Sequence[Span], alone: str) -> list[Span]:
    def outcome(start: int, end: int, kind: str) -> str:
        if kinds := [other[2] for other in others if (other[0], other[1]) == (start, end)]:
            return "right" if kind in kinds else "wrong-type"
        return "wrong-bounds" if any(other[0] < end and start < other[1] for other in others) else alone

    return [(*span, outcome(*span)) for span in spans]


def _pieces(case: Case, spans: Iterable[Span]) -> list[Piece]:
    """Of the row's last text."""
    text, pieces, at = case["texts"][-1], [], 0
    for start, end, kind, outcome in sorted(span for span in map(tuple, spans) if span[0] < len(text)):
        pieces += [{"text": text[at:start]}, {"text": text[max(at, start) : end], "kind": kind, "outcome": outcome}]
        at = max(at, end)
    return [*pieces, {"text": text[at:]}]
