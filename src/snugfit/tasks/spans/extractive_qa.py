"""The span of a passage that answers a question, or none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from snugfit import metrics
from snugfit.data.examples import Examples
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.words import is_spaceless, trimmed
from snugfit.metrics import Array, Scorer
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Case
from snugfit.tasks.spans.answer_reader import Answer
from snugfit.tasks.spans.problem import Prediction, SpanProblem, Whole, Window, Windows, on_device, tokens_in
from snugfit.tasks.spans.spec import ExtractiveQaSpec
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor


# Every token has a target, which is a sum of these.
START, END = 1, 2
_USUAL_ANSWER_TOKENS = 30


class ExtractiveQa(SpanProblem):
    """`fitted` has the `longest` answer in tokens, and a `threshold` if the model may give none."""

    usual_length = 384
    metric_names = tuple(ExtractiveQaSpec.metrics)

    def encode(self, examples: Examples) -> Windows:
        rows, cut = [], 0
        wholes = self.wholes([(question.strip(), passage) for question, passage in examples.texts])
        for whole, answers in zip(wholes, examples.targets, strict=True):
            # A question gives way only to a passage that needs the room.
            is_long = len(whole.ids) > self.max_length
            spare = np.flatnonzero(is_long & (whole.segments == 0))[self.max_length // 2 :]
            cut += bool(len(spare))
            rows.append(self._windows(whole, np.delete(np.arange(len(whole.ids)), spare), answers))
        return Windows(rows, cut)

    def _windows(self, whole: Whole, kept: Array, answers: Sequence[Answer]) -> list[Window]:
        """A window that lacks the answer, or part of it, points at the token that means none."""
        body = np.flatnonzero(whole.segments == 1)
        frame = kept[whole.segments[kept] != 1]
        place = int(frame.searchsorted(body[0])) if len(body) else len(frame)
        offsets, first, stop = whole.offsets[body], 0, 0
        if len(answers):
            first, stop = tokens_in(offsets, answers[0][0], answers[0][0] + len(answers[0][1]))
        windows = []
        for start, end in self.slide(len(body), max(self.max_length - len(frame), int(not len(body)))):
            taken = np.concatenate([frame[:place], body[start:end], frame[place:]])
            ids, targets, marked = whole.ids[taken], np.zeros(len(taken), int), np.full((len(taken), 2), -1)
            has_answer = start <= first < stop <= end
            targets[place + first - start if has_answer else self._none(ids)] += START
            targets[place + stop - 1 - start if has_answer else self._none(ids)] += END
            marked[place : place + end - start] = offsets[start:end]
            windows.append(Window(ids, whole.types[taken], targets, marked))
        return windows

    def _none(self, ids: Array) -> int:
        return int(np.argmax(ids == self.tokenizer.cls_token_id))

    def weights(self, sequences: Sequences) -> Array:
        return np.broadcast_to(1.0, len(sequences.inputs.lengths))

    def losses(self, logits: Tensor, batch: Sequences, smoothing: float) -> Tensor:
        """The softmax is over a window's own tokens. The stock loss counts padding too, so it varies with the batch."""
        real = batch.inputs.padded(0)[1]
        cells, lengths = on_device(np.flatnonzero(real), logits), batch.inputs.lengths
        grid = logits.new_full((real.size, 2), -torch.inf).index_copy(0, cells, logits).view(*real.shape, 2)
        wanted = on_device((batch.targets.ids[:, None] & [START, END]) > 0, logits)
        wanted = (1 - smoothing) * wanted + smoothing / on_device(lengths.repeat(lengths), logits)[:, None]
        aimed = logits.new_zeros(real.size, 2).index_copy(0, cells, logits * wanted).view_as(grid)
        return (grid.logsumexp(1) - aimed.sum(1)).mean(1)

    def grid_losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        real = (targets != NO_TARGET)[..., None]
        wanted = torch.stack([targets & START, targets & END], 2) > 0
        wanted = real * ((1 - smoothing) * wanted + smoothing / real.sum(1, keepdim=True))
        return (logits.masked_fill(~real, -1e30).logsumexp(1) - (logits * wanted).sum(1)).mean(1)

    def prepare(self, parts: Iterator[Examples]) -> None:
        """An answer may be as long as all but a hundredth of those in training."""
        lengths = Counter[int]()
        for examples in parts:
            texts = [(answers[0][1],) for answers in examples.targets if len(answers)]
            lengths.update(int((whole.segments == 0).sum()) for whole in (self.wholes(texts) if texts else ()))
            if len(texts) < len(examples.texts):
                self.fitted["threshold"] = 0.0
        long = np.quantile(np.repeat(list(lengths), list(lengths.values())), 0.99, method="higher") if lengths else 0
        self.fitted["longest"] = max(_USUAL_ANSWER_TOKENS, int(long) + 2)

    def read(self, texts: Sequence[str], target: object, windows: list[Window], logits: list[Array]) -> Prediction:
        """`margin` is how far the best span's logits are above those of no answer. `others` are the next best."""
        spans, none = dict[tuple[int, int], tuple[float, float]](), np.inf
        for window, found in zip(windows, logits, strict=True):
            none = min(none, found[self._none(window.ids)].sum())
            for span, total, score in self._best_spans(texts[1], window, found):
                if total > spans.get(span, (-np.inf,))[0]:
                    spans[span] = total, score
        ranked = sorted(spans.items(), key=lambda item: -item[1][0])[: self.candidates] or [((0, 0), (-np.inf, 0.0))]
        best, *others = (
            {"answer": texts[1][start:end], "start": start, "end": end, "score": score}
            for (start, end), (_, score) in ranked
        )
        margin = float(max(ranked[0][1][0] - none, -1e4))
        return best | {"margin": margin} | ({"others": others} if self.candidates > 1 else {})

    def _best_spans(
        self, passage: str, window: Window, logits: Array
    ) -> Iterator[tuple[tuple[int, int], float, float]]:
        """Each with the sum of its logits, and its probability."""
        starts, ends = np.where(window.offsets[:, :1] >= 0, logits, -np.inf).T
        longest = min(self.fitted.get("longest", _USUAL_ANSWER_TOKENS), len(ends))
        totals = starts[:, None] + sliding_window_view(np.append(ends, [-np.inf] * (longest - 1)), longest)
        # Twice as many, since tokens that differ only in white space give the same span.
        places = (
            np.argsort(-totals, None, "stable")[: 2 * self.candidates] if self.candidates > 1 else [totals.argmax()]
        )
        chances = metrics.log_softmax(logits.T)
        for first, further in zip(*np.unravel_index(places, totals.shape), strict=True):
            if totals[first, further] > -np.inf:
                span = trimmed(passage, int(window.offsets[first, 0]), int(window.offsets[first + further, 1]))
                yield span, totals[first, further], float(np.exp(chances[0, first] + chances[1, first + further]))

    def decide(self, prediction: Prediction) -> Prediction:
        """`text` repeats the answer, so that a program reads this model like a generative one."""
        if not prediction["answer"] or prediction["margin"] < self.fitted.get("threshold", -np.inf):
            score = float(np.exp(-np.logaddexp(0, prediction["margin"])))
            if "others" in prediction:
                prediction = prediction | {"others": [prediction, *prediction["others"]]}
            prediction = prediction | {"answer": "", "start": None, "end": None, "score": score}
        return prediction | {"text": prediction["answer"]}

    def judge(self, predictions: Sequence[Prediction], examples: Examples) -> Array:
        """The F1 and the exact match of the best span, whether the row has an answer, and the margin."""
        references = [[text for _, text in answers] for answers in examples.targets]
        spaceless = [is_spaceless(passage) for _, passage in examples.texts]
        scores = text_metrics.answer_scores([row["answer"] for row in predictions], references, spaceless)
        margins = [row["margin"] for row in predictions]
        return np.column_stack([scores["f1"], scores["exact_match"], [*map(bool, references)], margins])

    def tune(self, judged: Array) -> None:
        """The threshold with the highest F1, half-way between two rows so that rounding moves neither across it."""
        if judged[:, 2].all() or not judged[:, 2].any():
            return
        f1, _, answerable, margins = judged[np.argsort(-judged[:, 3], kind="stable")].T
        gains = np.append(0, (f1 - (1 - answerable)).cumsum())
        above, below = np.append(margins[0] + 2, margins), np.append(margins, margins[-1] - 2)
        best = np.where(above > below, gains, -np.inf).argmax()
        self.fitted["threshold"] = float(above[best] + below[best]) / 2

    def faults(self, judged: Array) -> Array:
        """Of two rows with one F1, the worse is that of which the model was surer."""
        threshold = self.fitted.get("threshold", -np.inf)
        f1 = np.where(judged[:, 3] >= threshold, judged[:, 0], judged[:, 2] == 0)
        return (1 - f1) * (1 + 1e-3 * np.abs(judged[:, 3] - self.fitted.get("threshold", 0)).clip(max=100))

    def case(self, prediction: Prediction) -> Case:
        spans = [[prediction["start"], prediction["end"], ""]] if prediction["answer"] else []
        return {"found": prediction["answer"], "found_spans": spans}

    def pair(self, target: Sequence[Answer], prediction: Prediction) -> tuple[list[str], str]:
        return [text for _, text in target], prediction["answer"]

    def scorer(self, judged: Array, *, trivial: bool = False) -> Scorer:
        answerable = judged[:, 2] > 0
        threshold = np.inf if trivial else self.fitted.get("threshold", -np.inf)
        rows = np.where(judged[:, 3:] >= threshold, judged[:, :2], ~answerable[:, None])
        kinds = {"/answerable": answerable, "/unanswerable": ~answerable} if answerable.std() else {}

        def score(weights: Array) -> dict[str, float]:
            shares = {"": weights, **{suffix: weights * part for suffix, part in kinds.items()}}
            return {
                name + suffix: float(share @ column / max(share.sum(), 1))
                for suffix, share in shares.items()
                for name, column in zip(self.metric_names, rows.T, strict=True)
            }

        return score
