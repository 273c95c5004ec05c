"""What a tokenizer loses of a file: its texts are encoded and decoded, and compared with what the user wrote."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.data.checks.findings import Finding
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.data.store import release
from snugfit.data.store.literals import Literals, encode, unescape
from snugfit.data.store.tokens import portions
from snugfit.errors import listing
from snugfit.models.source import ModelSource
from snugfit.utils import rng as keys

# Of a larger file a sample is compared, and of a longer text its start.
_MOST_CHARACTERS, _CHARACTERS_A_ROW, _LONGEST_TEXT, _FEWEST_ROWS = 500_000, 50, 10_000, 50
# A model reads past a few unknown characters, such as emoji.
_HARMLESS_SHARE = 0.05
_SPACING = re.compile(r"\t| (?= )")
Sides = Callable[[Examples], tuple[Sequence[str], Sequence[str]]]
"""Each row's text that the model reads, and any that it generates, as the tokenizer gets them."""


@dataclass
class _Losses:
    """Of one side. `rows` has the numbers of the rows with each kind of finding."""

    rows: dict[str, list[int]] = field(default_factory=dict)
    lost: Counter[str] = field(default_factory=Counter)
    characters: int = 0

    def add(self, number: int, text: str, decoded: str, *, is_written: bool) -> None:
        spell = _visible if is_written else _folded
        own = spell(text)
        self.characters += len(own)
        lost = Counter(own) - Counter(back) if own != (back := spell(decoded)) else Counter()
        self.lost += lost
        for kind, is_lost in (
            ("lost-characters", lost),
            ("lost-line-breaks", decoded.count("\n") < text.count("\n")),
            ("lost-spaces", is_written and len(_SPACING.findall(decoded)) < len(_SPACING.findall(text))),
        ):
            if is_lost:
                self.rows.setdefault(kind, []).append(number)


@dataclass(frozen=True)
class RoundTrip:
    """`is_asked_for` says that the user chose to keep special tokens as text."""

    source: ModelSource
    literals: Literals
    sides: Sides
    is_asked_for: bool

    def findings(self, scan: Scan) -> Iterator[Finding]:
        cost = np.minimum(scan.arrays["sizes"][:, 0], _LONGEST_TEXT).mean() + _CHARACTERS_A_ROW
        release(scan.arrays["sizes"])
        rows = keys.sample(scan.size, max(_FEWEST_ROWS, int(_MOST_CHARACTERS / cost)), 0, keys.SAMPLE)
        losses, special = (_Losses(), _Losses()), dict[int, str]()
        for examples in scan.examples(rows):
            for is_written, side in enumerate(self.sides(examples)):
                starts = [text[:_LONGEST_TEXT].strip() for text in side]
                for number, text, start, decoded in zip(
                    examples.numbers, side, starts, self._decoded(starts, bool(is_written)), strict=False
                ):
                    losses[is_written].add(number, unescape(start), decoded, is_written=bool(is_written))
                    if token := text != unescape(text) and self.literals.first_in(unescape(text)):
                        special.setdefault(number, token)
        for is_written, found in enumerate(losses):
            for kind, numbers in found.rows.items():
                yield rows_finding(scan, kind, *self._words(kind, found, bool(is_written)), numbers, len(rows))
        if special:
            text = f"rows with special tokens such as {next(iter(special.values()))}, which are treated as plain text"
            advice = (
                "If they are meant as tokens, give --special-tokens; if not, --no-special-tokens silences this warning."
            )
            level, advice = ("note", "") if self.is_asked_for else ("warning", advice)
            yield rows_finding(scan, "special-tokens", level, text, advice, sorted(special), len(rows))

    def _decoded(self, texts: Sequence[str], is_written: bool) -> Iterator[str]:
        tokenizer = self.source.tokenizer
        unknown, as_target = unknown_id(tokenizer), is_written and self.source.config.is_encoder_decoder
        for start, end in portions([(text,) for text in texts]) if texts else ():
            found = encode(tokenizer, texts[start:end], as_target=as_target, add_special_tokens=False, verbose=False)
            for ids in found["input_ids"]:
                yield tokenizer.decode([one for one in ids if one != unknown], clean_up_tokenization_spaces=False)

    def _words(self, kind: str, found: _Losses, is_written: bool) -> tuple[str, str, str]:
        """The finding's level, what it counts, and what follows the count."""
        what, level = ("targets", "warning") if is_written else ("texts", "note")
        subject = f"{what} in which the tokenizer of {self.source.name} loses"
        advice = (
            "The model cannot learn to generate what its tokenizer loses. If they matter, choose another --model."
            * is_written
        )
        if kind == "lost-line-breaks":
            return level, f"{subject} line breaks", advice
        if kind == "lost-spaces":
            return "note", f"{subject} tabs or repeated spaces", advice
        share = found.lost.total() / found.characters
        if share > _HARMLESS_SHARE:
            level, advice = "warning", "Choose a --model whose tokenizer has them, such as a multilingual one."
        most_common = listing([character for character, _ in found.lost.most_common(5)])
        shown = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
        return level, f"{subject} characters", f"It loses {shown} of all characters, such as {most_common}. {advice}"


def rows_finding(
    scan: Scan, kind: str, level: str, text: str, advice: str, numbers: Any, examined: int | None = None
) -> Finding:
    """`numbers` are in the scan's origin. If only some rows were `examined`, the count is an estimate."""
    count, places = len(numbers), scan.origin.listing(numbers, len(numbers))
    counted = f"{count:,} of {scan.size:,} ({places})"
    if examined and examined < scan.size:
        count = round(count * scan.size / examined)
        counted = f"about {count:,} of {scan.size:,} (in a sample of {examined:,}: {places})"
    message = f"{scan.origin.name}: {text}: {counted}. {advice}".strip()
    return Finding.at(kind, level, message, scan.origin, numbers, count)


def unknown_id(tokenizer: Any) -> int | None:
    """None where it only stands in for another token, as in a byte-level tokenizer."""
    unknown = tokenizer.unk_token_id
    return None if unknown in (tokenizer.eos_token_id, tokenizer.pad_token_id) else unknown


def _visible(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())


def _folded(text: str) -> str:
    """An uncased model reads past case, accents and control characters by design."""
    text = "".join(unicodedata.normalize("NFKD", text).casefold().split())
    if text.isascii() and text.isprintable():
        return text
    return "".join(one for one in text if unicodedata.category(one) not in ("Mn", "Cc", "Cf"))
