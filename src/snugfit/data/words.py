"""Words in any script."""

import re
from collections.abc import Sequence

SPACELESS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
Span = tuple[int, int]
# Korean has spaces, but its particles join the name before them.
_ALONE = f"{SPACELESS}\uac00-\ud7af"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"(?:[^\W_{_ALONE}]|[{_MARKS}])+|\S")
KEYWORD = re.compile(f"[{SPACELESS}]|[^\\W{SPACELESS}]+")
"""What two texts are compared by: a word, or a character of a script without spaces."""
_SPACELESS = re.compile(f"[{SPACELESS}]")


def words_in(text: str) -> list[Span]:
    """Runs of letters and digits. A sign, or a character of a script without spaces, stands alone."""
    return [match.span() for match in _WORD.finditer(text)]


def is_inside_word(text: str, place: int) -> bool:
    return 0 < place < len(text) and bool(_WORD.fullmatch(text, place - 1, place + 1))


def is_spaceless(text: str) -> bool:
    return not text.isascii() and len(_SPACELESS.findall(text)) > 0.2 * len(text)


def joined(words: Sequence[str]) -> tuple[str, list[Span]]:
    """The text that these words make, and where each is in it."""
    pieces: list[str] = []
    spans, end = [], 0
    for word in words:
        gap = bool(pieces) and (word.isascii() or not (is_spaceless(word[0]) and is_spaceless(pieces[-1][-1:])))
        pieces.append(" " * gap + word)
        spans.append((end + gap, end := end + gap + len(word)))
    return "".join(pieces), spans


def trimmed(text: str, start: int, end: int) -> Span:
    """Without the spaces at either end."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def nearest(text: str, wanted: str, place: int) -> int | None:
    """Where `wanted` stands in the text, closest to `place`. A whole word wins over part of one."""
    starts = [match.start() for match in re.finditer(re.escape(wanted), text)]
    whole = [at for at in starts if not (is_inside_word(text, at) or is_inside_word(text, at + len(wanted)))]
    return min(whole or starts, key=lambda at: abs(at - place), default=None)
