"""Rows of one split that have nearly the words of a row in another: a Jaccard similarity of 0.8 or more."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding
from snugfit.data.hashes import normalised
from snugfit.data.scan import Scan
from snugfit.data.store import Array
from snugfit.data.words import KEYWORD
from snugfit.errors import plural

_SIMILAR = 0.8
# Of each side, at even steps. A text is read up to so many characters.
_MOST_KNOWN, _MOST_SCORED, _MOST_CHARACTERS, _CHARACTERS_A_TEXT = 50_000, 10_000, 10**7, 5000
# A word that so many rows have among their rarest is no help in finding them.
_MOST_CANDIDATES = 100
Side = tuple[Scan, Array]
"""A scan, and some of its rows, in order."""


def near_duplicates(known: Side, scored: Side, use: str, kind: str = "row") -> Iterator[Finding]:
    """`use` is what the `known` rows are for. A row that is the same as one of them is an `overlap` instead."""
    spec = scored[0].schema.spec
    has_words = not spec.medium and (spec.has_array_targets or spec.has_corpus(scored[0].schema))
    if not (has_words and len(known[1]) and len(scored[1])):
        return
    (others, _), (rows, _) = sides = _thinned(known, _MOST_KNOWN), _thinned(scored, _MOST_SCORED)
    rows = rows[~np.isin(scored[0].arrays["texts"][rows], known[0].arrays["texts"][others])]
    found = rows[_matched([*_words(scored[0], rows)], _words(known[0], others))]
    if len(found):
        share = f"at least {len(found):,}" if any(is_thinned for _, is_thinned in sides) else f"{len(found):,}"
        text = (
            f"{share} of {plural(len(scored[1]), kind)} {'has' if len(found) == 1 else 'have'} nearly the same words "
            f"as a row of the {use} data, which may make the scores too optimistic"
        )
        yield finding_at(scored[0], "near-duplicates", "note", text, found)


def _thinned(side: Side, most: int) -> tuple[Array, bool]:
    scan, rows = side
    characters = scan.arrays["sizes"][rows[:: 1 + len(rows) // 1000], 0].mean() * len(rows)
    step = max(1, math.ceil(len(rows) / most), math.ceil(characters / _MOST_CHARACTERS))
    return rows[::step], step > 1


def _words(scan: Scan, rows: Array) -> Iterator[set[str]]:
    for examples in scan.examples(rows):
        for texts in examples.texts:
            yield set(KEYWORD.findall(normalised(" ".join(text[:_CHARACTERS_A_TEXT] for text in texts))))


def _matched(sets: list[set[str]], others: Iterator[set[str]]) -> Array:
    """Prefix filtering: two similar sets share one of the few rarest words of each."""
    counts, having = Counter(word for words in sets for word in words), defaultdict[str, list[int]](list)

    def rarest(words: set[str]) -> list[str]:
        spared = math.ceil(_SIMILAR * len(words) - 1e-9) - 1
        return sorted(words, key=lambda word: (counts[word], word))[: len(words) - spared]

    for place, words in enumerate(sets):
        for word in rarest(words):
            having[word] += [place] * (len(having[word]) < _MOST_CANDIDATES)
    matched = np.zeros(len(sets), bool)
    for words in others:
        for place in {place for word in rarest(words) for place in having.get(word, ())}:
            shared = len(words & sets[place])
            if shared >= _SIMILAR * (len(words) + len(sets[place]) - shared) - 1e-9:
                matched[place] = True
    return matched
