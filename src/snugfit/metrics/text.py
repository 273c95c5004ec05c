"""Scores of written text against references, and of predicted tokens. Like `metrics`, each takes row weights."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import psutil

from snugfit.data.words import SPACELESS, is_spaceless
from snugfit.metrics import Array, Scorer

References = Sequence[Sequence[str]]
_ANSWERS, _ROUGE, _BLEU = ("f1", "exact_match"), ("rouge1", "rouge2", "rougeL", "rougeLsum"), ("bleu", "chrf")
NAMES = {
    "squad": _ANSWERS,
    "answers": (*_ANSWERS, *_ROUGE, *_BLEU),
    "summaries": (*_ROUGE, *_BLEU, *_ANSWERS),
    "translations": (*_BLEU, *_ROUGE, *_ANSWERS),
    "free": (*_ROUGE, *_BLEU, *_ANSWERS),
}
"""By kind of target. The first is the one that suits it best."""
TOKEN_NAMES = ("loss", "perplexity", "token_accuracy")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def load_libraries(kind: str) -> int:
    """Return the memory that they have taken. It is over 100 MiB, which a plan should see."""
    before = psutil.Process().memory_info().rss
    if kind != "squad":
        import rouge_score.rouge_scorer  # noqa: F401
        import sacrebleu  # noqa: F401
    return max(0, psutil.Process().memory_info().rss - before)


def tokens(losses: Array, hits: Array, counts: Array) -> Scorer:
    """Each array has a row's sum over its targets. `hits` are NaN where a runtime cannot tell."""

    def score(weights: Array) -> dict[str, float]:
        total = max(1.0, weights @ counts)
        loss = float(weights @ losses / total)
        accuracy = {} if np.isnan(hits[0]) else {"token_accuracy": float(weights @ hits / total)}
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), **accuracy}

    return score


def written(kind: str, outputs: Sequence[str], references: References) -> Scorer:
    """A row with no references is a question with no answer, for which the right output is empty."""
    spaceless = is_spaceless("".join(texts[0] for texts in references if texts))
    columns, corpus = answer_scores(outputs, references, [spaceless] * len(outputs)), {}
    if kind != "squad":
        references = [texts or [""] for texts in references]
        columns |= _rouge(outputs, references)
        corpus = {"bleu": _bleu(outputs, references), "chrf": _chrf(outputs, references)}

    def score(weights: Array) -> dict[str, float]:
        scores = {name: float(np.average(column, weights=weights)) for name, column in columns.items()}
        for name, corpus_score in corpus.items():
            scores[name] = min(1.0, corpus_score(weights))
        return {name: scores[name] for name in NAMES[kind]}

    return score


def answer_scores(outputs: Sequence[str], references: References, spaceless: Sequence[bool]) -> dict[str, Array]:
    """Each row's, as SQuAD's official scripts give them, which differ only over answers that have no words.

    In a row whose script is `spaceless`, each character is a word and no punctuation counts, as in MLQA's script.
    """
    second_version = not all(references)
    rows = []
    for output, texts, by_character in zip(outputs, references, spaceless, strict=True):
        found, wanted = _words(output, by_character), [_words(text, by_character) for text in texts]
        if second_version:
            wanted = [words for words in wanted if words] or [[]]
        f1 = max(_overlap(found, words) if found or words else float(second_version) for words in wanted)
        rows.append((f1, found in wanted))
    return dict(zip(_ANSWERS, np.array(rows, float).T, strict=True))


def _words(text: str, by_character: bool) -> list[str]:
    text = text.lower().translate(_NO_PUNCTUATION)
    if by_character:
        bare = "".join(sign for sign in text if not unicodedata.category(sign).startswith("P"))
        return re.findall(rf"[{SPACELESS}]|[^\s{SPACELESS}]+", bare)
    return re.sub(r"\b(?:an?|the)\b", " ", text).split()


def _overlap(found: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))


class _AnyScript:
    """rouge-score's own tokenizer drops every letter but a to z, which would score Russian or Chinese at nothing."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{SPACELESS}]|(?:(?![{SPACELESS}])[\w\u0300-\u036f\u0900-\u0dff])+", text.lower())


def _rouge(outputs: Sequence[str], references: References) -> dict[str, Array]:
    from rouge_score.rouge_scorer import RougeScorer

    is_english = _share(r"[^\W\d_a-zA-Z]", references) < 0.005
    scorer = RougeScorer(list(_ROUGE), use_stemmer=True, tokenizer=None if is_english else _AnyScript())
    rows = [
        scorer.score_multi([_in_lines(text) for text in texts], _in_lines(output))
        for output, texts in zip(outputs, references, strict=True)
    ]
    return {name: np.array([row[name].fmeasure for row in rows], float) for name in _ROUGE}


def _in_lines(text: str) -> str:
    """ROUGE-Lsum takes a sentence a line."""
    return re.sub(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])", "\n", text)


def _bleu(outputs: Sequence[str], references: References) -> Callable[[Array], float]:
    """A resample sums each row's n-gram counts, which is how sacrebleu's own bootstrap works."""
    from sacrebleu.metrics import BLEU

    bleu = BLEU(tokenize="char" if _share(f"[{SPACELESS}]", references) > 0.2 else "13a", effective_order=True)
    rows = map(bleu.sentence_score, outputs, references)
    counts = np.array([[row.sys_len, row.ref_len, *row.counts, *row.totals] for row in rows])

    def score(weights: Array) -> float:
        sums = (weights @ counts).tolist()
        return BLEU.compute_bleu(sums[2:6], sums[6:], int(sums[0]), int(sums[1]), smooth_method="exp").score / 100

    return score


def _chrf(outputs: Sequence[str], references: References) -> Callable[[Array], float]:
    """sacrebleu's chrF, whose counts it does not give out. Each row is counted against its best reference."""
    rows = []
    for output, texts in zip(outputs, references, strict=True):
        rows.append(max((_chrf_counts(output, text) for text in texts), key=_chrf_score))
    counts = np.array(rows)
    return lambda weights: _chrf_score(np.tensordot(weights, counts, 1).tolist())


def _chrf_counts(output: str, reference: str) -> list[list[int]]:
    """For character n-grams of each order up to 6: how many are in the output, in the reference, and in both."""
    from sacrebleu.metrics.helpers import extract_all_char_ngrams

    orders = zip(extract_all_char_ngrams(output, 6), extract_all_char_ngrams(reference, 6), strict=True)
    return [[found.total() if wanted else 0, wanted.total(), (found & wanted).total()] for found, wanted in orders]


def _chrf_score(counts: list[list[int]]) -> float:
    orders = [(both / found, both / wanted) for found, wanted, both in counts if found and wanted]
    precision, recall = (sum(order[side] for order in orders) / max(1, len(orders)) for side in (0, 1))
    return 5 * precision * recall / (4 * precision + recall) if recall else 0.0


def _share(pattern: str, references: References) -> float:
    text = "".join(texts[0] for texts in references)
    return len(re.findall(pattern, text)) / max(1, len(text))
