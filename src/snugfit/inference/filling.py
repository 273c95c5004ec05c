"""A masked language model's suggestions for the mask tokens in texts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.sequences import NO_TARGET, Sequences
from snugfit.data.tokens import tokenize
from snugfit.engine.ladder import Rung
from snugfit.inference.loading import Running
from snugfit.tasks.language_job import LanguageJob
from snugfit.tasks.masked_lm import MaskedLm

_SUGGESTIONS = 5


def fill_masks(
    task: MaskedLm, job_for: Callable[[Sequences], LanguageJob], running: Running, texts: Sequence[str]
) -> tuple[list[dict[str, Any]], int]:
    """A prediction for each text, and how many were truncated."""
    tokens, truncated = tokenize(task.tokenizer, [(text,) for text in texts], task.limits.max_length)
    job = job_for(Sequences(tokens, tokens).with_ids(tokens.ids, np.where(tokens.ids == task.mask, 0, NO_TARGET)))

    def work(rows: Rows, rung: Rung) -> list[list[Any]]:
        batch = job.sequences.take(rows)
        chances, ids = job.vocabulary.logits(batch).float().softmax(1).topk(_SUGGESTIONS)
        found = [
            [{"token": task.decode([token]), "score": score} for score, token in zip(*mask, strict=True)]
            for mask in zip(chances.tolist(), ids.tolist(), strict=True)
        ]
        return [found[end - count : end] for count, end in zip(batch.counts, batch.counts.cumsum(), strict=True)]

    with running(job, job.cost.of_longest(job.lengths), False) as passes:
        suggestions = passes.each(job.lengths, job.cost, work)
    predictions = []
    for text, masks in zip(texts, suggestions, strict=True):
        for best, *_ in masks:
            text = text.replace(task.tokenizer.mask_token, best["token"], 1)
        predictions.append({"text": text, "masks": masks})
    return predictions, truncated
