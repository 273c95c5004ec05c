"""A model on held-out rows: what it predicts, how fast, and how well."""

import time
from dataclasses import dataclass
from typing import Any

from snugfit import metrics
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.inference.predictor import Predictor


@dataclass(frozen=True)
class HeldOutResult:
    predictions: list[dict[str, Any]]
    rows_a_second: float
    scores: dict[str, float]

    @classmethod
    def of(cls, predictor: Predictor, schema: Schema, examples: Examples, *, labelled: bool) -> "HeldOutResult":
        examples, asked = schema.spec.export_sample(examples, predictor.source.tokenizer)
        list(predictor.predict_examples(schema, [asked.first(1)]))  # The first call reads the weights.
        started = time.perf_counter()
        predictions = list(predictor.predict_examples(schema, [asked]))
        speed = len(predictions) / (time.perf_counter() - started)
        scores = predictor.assess(schema, [examples], "the held-out rows", None)[0].scores if labelled else {}
        return cls(predictions, speed, {name: scores[name] for name in metrics.names_in(scores)})
