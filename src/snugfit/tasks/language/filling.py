"""A masked language model's suggestions for the mask tokens in texts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.inference.loading import Running
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import log_softmax
from snugfit.tasks.language.masked_lm import MaskedLm
from snugfit.tasks.language.objective import LanguageObjective

_SUGGESTIONS = 5


def fill_masks(
    problem: MaskedLm,
    objective_for: Callable[[Sequences], LanguageObjective],
    running: Running,
    texts: Sequence[str],
    top_k: int | None = None,
    details: bool = False,
) -> tuple[list[dict[str, Any]], int]:
    """A prediction for each text, and how many were truncated. `details` adds each token's id and whole text."""
    tokens, truncated = problem.prompts(texts, ())
    objective = objective_for(
        Sequences(tokens, tokens).with_ids(tokens.ids, np.where(tokens.ids == problem.mask, 0, NO_TARGET))
    )

    def work(rows: Rows, microbatch: MicrobatchConfig) -> list[list[Any]]:
        batch = objective.sequences.take(rows)
        chances, ids = _likeliest(objective, batch, min(top_k or _SUGGESTIONS, len(problem.tokenizer)))
        found = [
            [
                {"token": problem.decode([token]), "score": score, "id": token}
                for score, token in zip(*mask, strict=True)
            ]
            for mask in zip(chances.tolist(), ids.tolist(), strict=True)
        ]
        return [found[end - count : end] for count, end in zip(batch.counts, batch.counts.cumsum(), strict=True)]

    with running(objective, objective.cost.of_longest(objective.lengths), False) as step_runner:
        suggestions = step_runner.each(objective.lengths, objective.cost, work)
    predictions = []
    for text, ids, masks in zip(texts, tokens.rows(), suggestions, strict=True):
        for place, mask in zip(np.flatnonzero(ids == problem.mask), masks, strict=True):
            for one in mask:
                token = one.pop("id")
                one |= _details(problem, ids.tolist(), int(place), token) if details else {}
        for best, *_ in masks:
            text = text.replace(problem.tokenizer.mask_token, best["token"], 1)
        predictions.append({"text": text, "masks": masks})
    return predictions, truncated


def _likeliest(objective: LanguageObjective, batch: Sequences, count: int) -> tuple[Any, Any]:
    """For each mask, the chances and the ids of so many tokens."""
    model = objective.vocabulary.model
    if not isinstance(model, OnnxModel):
        return objective.vocabulary.logits(batch).float().softmax(1).topk(count)
    chances = np.exp(log_softmax(model.at_targets(batch)))
    ids = np.argsort(-chances, kind="stable")[:, :count]
    return np.take_along_axis(chances, ids, 1), ids


def _details(problem: MaskedLm, ids: list[int], place: int, token: int) -> dict[str, Any]:
    """As in transformers' pipeline, the special tokens show only where other masks are left."""
    ids[place] = token
    return {"id": token, "sequence": problem.tokenizer.decode(ids, skip_special_tokens=problem.mask not in ids)}
