"""Lines that are no table, but that each open or close with one of a few labels."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import Row, Table

log = logging.getLogger(__name__)
_MARKS = ("\t", "=>", "->", *"@|;,:#=~^/_-", " ")
_LABEL = re.compile(r"[+-]?\w(?:[\w:/.&' +-]{0,40}\w)?")
_FEWEST_LINES = 10
# Sentences open and close with these whatever their class.
_COMMON_WORDS = re.compile(r"(?i)the|an?|i|we|you|he|she|it|they|this|that|my|in|on|how|wh(at|o|y|en|ere)|is|to")


@dataclass(frozen=True)
class _Layout:
    mark: str
    is_first: bool

    def parts(self, line: str) -> tuple[str, str]:
        """The text and the label, which is empty if the line has none."""
        line = line.strip()
        # A minus or a hyphen belongs to the label, unless it stands apart.
        mark = " - " if self.mark == "-" else self.mark
        label, found, text = line.partition(mark) if self.is_first else line.rpartition(mark)[::-1]
        text = text.lstrip(mark) if self.is_first else text.rstrip(mark)
        return (text.strip(), label.strip()) if found and _LABEL.fullmatch(label.strip()) else (line, "")


def read_labelled_lines(file: TextFile, known: Collection[str], but: str = "") -> Table | None:
    """None if it is no such file. `known` has the labels, if a model has them already. `but` is a mark not to try."""
    lines = [line for line in file.first_lines if line.strip()]
    layouts = (_Layout(mark, is_first) for mark in _MARKS if mark != but for is_first in (False, True))
    fits = {layout: labels for layout in layouts if (labels := _labels(layout, lines, known))}
    if not fits:
        return None
    # Of `NUM:date When ...`, the label is `NUM:date` and not `NUM`.
    best = max(fits, key=lambda layout: sum(map(len, fits[layout])))
    place = "before the first" if best.is_first else "after the last"
    log.info(f"{file.name}: the label is taken from the text {place} {best.mark!r} of each line.")

    def scan() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield number, dict(zip(("text", "label"), best.parts(line), strict=True))

    return Table(file.name, ("text", "label"), scan, unit="line")


def _labels(layout: _Layout, lines: Sequence[str], known: Collection[str]) -> list[str]:
    """Empty unless nearly every line has one, and they are few."""
    labels = [label for text, label in map(layout.parts, lines) if text and label]
    counts = Counter(labels)
    if known:
        return labels if sum(counts[label] for label in known) > 0.9 * len(lines) else []
    repeated = sum(count for count in counts.values() if count > 1)
    if len(lines) < _FEWEST_LINES or repeated < 0.9 * len(lines) or not 2 <= len(counts) <= len(lines) / 3:
        return []
    return [] if layout.mark == " " and any(map(_COMMON_WORDS.fullmatch, counts)) else labels
