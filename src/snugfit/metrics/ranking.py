"""Scores of ranked documents, as trec_eval defines them: a gain is its grade, and any grade above 0 is relevant."""

from collections.abc import Mapping

import numpy as np

from snugfit.metrics import Array, Scorer

NAMES = ("ndcg@10", "mrr@10", "recall@1", "recall@10", "recall@100")
TOP, DEPTH = 10, 100
_DISCOUNTS = 1 / np.log2(np.arange(2, TOP + 2))


def by_query(grades: Array, ideal: Array, relevant: Array) -> dict[str, Array]:
    """`grades` are of each query's first `DEPTH` documents, and `ideal` its `TOP` highest. `relevant` counts all."""
    hits, first = (grades > 0).cumsum(1), first_ranks(grades)
    found = {"ndcg@10": grades[:, :TOP] @ _DISCOUNTS / np.maximum(ideal @ _DISCOUNTS, 1e-30)}
    found["mrr@10"] = (first <= TOP) / first
    return found | {f"recall@{depth}": hits[:, depth - 1] / np.maximum(relevant, 1) for depth in (1, TOP, DEPTH)}


def first_ranks(grades: Array) -> Array:
    """Of each query's first relevant document, from 1. It is `DEPTH` + 1 where none is found."""
    return 1 + ((grades > 0).cumsum(1) == 0).sum(1)


def means(values: Mapping[str, Array]) -> Scorer:
    return lambda weights: {name: float(weights @ own / max(weights.sum(), 1)) for name, own in values.items()}


def unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
