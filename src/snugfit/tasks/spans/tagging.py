"""Named entities. Every piece of a word is trained, so that stock pipelines work; its first piece decides its tag."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit import metrics
from snugfit.data import tags
from snugfit.data.examples import Examples
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.words import Span, words_in
from snugfit.metrics import Array, Scorer, sparse
from snugfit.metrics.assessment import Case
from snugfit.tasks.spans.entity_reader import Tagged
from snugfit.tasks.spans.problem import Prediction, SpanProblem, Whole, Window, Windows, on_device, tokens_in
from snugfit.tasks.spans.spec import TaggingSpec
from snugfit.utils.deferred import functional

if TYPE_CHECKING:
    from torch import Tensor


class Tagging(SpanProblem):
    metric_names = tuple(TaggingSpec.metrics)
    first_fitted: ClassVar[dict[str, Any]] = {"iob2": True}

    @cached_property
    def types(self) -> dict[str, int]:
        return {kind: place for place, kind in enumerate(tags.types_of(self.labels))}

    def encode(self, examples: Examples) -> Windows:
        wholes = self.wholes(examples.texts)
        return Windows([self._windows(whole, tagged) for whole, tagged in zip(wholes, examples.targets, strict=True)])

    def _windows(self, whole: Whole, tagged: Tagged) -> list[Window]:
        """A token that two windows share has its target in the one where it is further from the edge."""
        body = np.flatnonzero(whole.segments == 0)
        if not len(body):
            return [Window(whole.ids, whole.types, np.full(len(whole.ids), NO_TARGET), whole.offsets[body])]
        offsets, wanted = whole.offsets[body], np.zeros(len(body), int)
        for start, end, kind in tagged[0] if self.fitted.get("iob2") else ():
            first, last = tokens_in(offsets, start, end)
            wanted[first:last] = 1 + 2 * self.types[kind] + (np.arange(first, last) > first)
        before, after = np.arange(body[0]), np.arange(body[-1] + 1, len(whole.ids))
        spans = self.slide(len(body), self.max_length - len(before) - len(after))
        borders = [0, *((start + end) // 2 for (_, end), (start, _) in pairwise(spans)), len(body)]
        windows = []
        for (start, end), first, last in zip(spans, borders, borders[1:], strict=False):
            kept = np.concatenate([before, body[start:end], after])
            targets = np.full(len(kept), NO_TARGET)
            targets[len(before) + first - start :][: last - first] = wanted[first:last]
            windows.append(Window(whole.ids[kept], whole.types[kept], targets, offsets[first:last]))
        return windows

    def weights(self, sequences: Sequences) -> Array:
        return sequences.counts

    def losses(self, logits: Tensor, batch: Sequences, smoothing: float) -> Tensor:
        targets, counts = on_device(batch.targets.ids[batch.places], logits), batch.counts
        losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        owners = on_device(np.arange(len(counts)).repeat(counts), logits)
        return losses.new_zeros(len(counts)).index_add(0, owners, losses)

    def grid_losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        from snugfit.speedups.fixed import summed_cross_entropy

        return summed_cross_entropy(logits, targets, smoothing)

    def read(self, texts: Sequence[str], target: Tagged, windows: list[Window], logits: list[Array]) -> Prediction:
        (text,), given = texts, target[1]
        offsets = np.concatenate([window.offsets for window in windows])
        words, firsts = _first_pieces(words_in(text) if given is None else given, offsets)
        chances = metrics.log_softmax(np.concatenate(logits)[firsts])
        # Another model's labels may be IOB1 or BIOES, where other sequences are valid.
        path = best_valid_path(chances) if self.fitted.get("iob2") else chances.argmax(1)
        sure, entities = np.exp(chances[np.arange(len(path)), path]), []
        for first, last, kind in tags.entities_in(self.labels[place] for place in path):
            start, end, score = words[first][0], words[last - 1][1], float(sure[first:last].mean())
            entities.append({"start": start, "end": end, "label": kind, "text": text[start:end], "score": score})
        return {"entities": entities} | ({} if given is None else {"tags": _word_tags(given, entities)})

    def judge(self, predictions: Sequence[Prediction], examples: Examples) -> Array:
        found = [[(one["start"], one["end"], one["label"]) for one in row["entities"]] for row in predictions]
        return metrics.count_entities([true for true, _ in examples.targets], found, list(self.types))

    def faults(self, judged: Array) -> Array:
        rows, cells = sparse.unpack(judged)
        return np.bincount(rows, np.where(cells < len(self.types), -2, 1), len(judged))

    def case(self, prediction: Prediction) -> Case:
        return {"found_spans": [[one["start"], one["end"], one["label"]] for one in prediction["entities"]]}

    def pair(self, target: Tagged, prediction: Prediction) -> tuple[Any, Any]:
        return [*map(tuple, target[0])], [*map(tuple, self.case(prediction)["found_spans"])]

    def scorer(self, judged: Array, *, trivial: bool = False) -> Scorer:
        return metrics.entities(judged, [*self.types], finds=not trivial)


def _first_pieces(words: Sequence[Span], offsets: Array) -> tuple[list[Span], list[int]]:
    """Words that start in the same token become one. A word that the tokenizer drops is passed over."""
    spans: list[Span] = []
    firsts: list[int] = []
    pieces = offsets[:, 1].searchsorted([start for start, _ in words], "right").tolist()
    for (start, end), first in zip(words, pieces, strict=True):
        if first == len(offsets) or offsets[first, 0] >= end:
            continue
        if firsts and firsts[-1] == first:
            spans[-1] = (spans[-1][0], end)
        else:
            spans.append((start, end))
            firsts.append(first)
    return spans, firsts


def _word_tags(words: Sequence[Span], entities: Sequence[Prediction]) -> list[str]:
    found, starts = [tags.OUTSIDE] * len(words), np.array([start for start, _ in words])
    for entity in entities:
        first, last = starts.searchsorted([entity["start"], entity["end"]]).tolist()
        found[first:last] = [f"{'I' if place else 'B'}-{entity['label']}" for place in range(last - first)]
    return found


def best_valid_path(chances: Array) -> Array:
    """Viterbi over the labels of `tags.labels_for`: an I follows only the B or the I of its own type."""
    path = chances.argmax(1)
    before = np.append(0, path)[:-1]
    if np.all((path == 0) | (path % 2 == 1) | (before == path) | (before == path - 1)):
        return path
    inside = np.arange(2, chances.shape[1], 2)
    totals, came_from = np.where(np.arange(chances.shape[1]) == 0, 0, -np.inf), np.empty(chances.shape, int)
    for origins, row in zip(came_from, chances, strict=True):
        origins[:] = totals.argmax()
        origins[inside] = inside - (totals[inside - 1] > totals[inside])
        totals = totals[origins] + row
    path[-1] = totals.argmax()
    for place in range(len(path) - 1, 0, -1):
        path[place - 1] = came_from[place, path[place]]
    return path
