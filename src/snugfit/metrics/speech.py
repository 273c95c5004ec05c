"""Word and character error rates, on transcripts that are normalised for their language."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from snugfit.data.words import SPACELESS
from snugfit.metrics import Array, Scorer
from snugfit.utils import extras


def plain(text: str) -> str:
    """In lower case, without punctuation or symbols. Accents and vowel signs stay, and so do apostrophes in words."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    bare = "".join(" " if unicodedata.category(sign)[0] in "PS" and sign != "'" else sign for sign in text)
    return " ".join(word for word in (word.strip("'") for word in bare.split()) if word)


def edits(outputs: Sequence[str], references: Sequence[str], normalise: Callable[[str], str]) -> Array:
    """For each row: the word errors, the words, the character errors and the characters.

    In a script with no spaces, each character is a word.
    """
    distance = extras.require("rapidfuzz.distance", "audio", "Scoring transcripts").Levenshtein.distance
    rows = []
    for pair in zip(outputs, references, strict=True):
        found, wanted = (re.findall(rf"[{SPACELESS}]|[^\s{SPACELESS}]+", normalise(text)) for text in pair)
        letters = [re.sub(rf" ?([{SPACELESS}]) ?", r"\1", " ".join(words)) for words in (found, wanted)]
        rows.append((distance(found, wanted), len(wanted), distance(*letters), len(letters[1])))
    return np.array(rows, float)


def error_rates(counts: Array) -> Scorer:
    """`counts` are those of `edits`."""

    def score(weights: Array) -> dict[str, float]:
        word_errors, words, character_errors, characters = (weights @ counts).tolist()
        return {"wer": word_errors / max(1, words), "cer": character_errors / max(1, characters)}

    return score
