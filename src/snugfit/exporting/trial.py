"""A model on held-out rows: what it predicts, how fast, and how well."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugfit import metrics
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.inference.predictor import Predictor
from snugfit.tasks.language.predictor import LanguagePredictor

# Writing is slow, so fewer rows are scored, and fewer still compared.
_SCORED_WRITINGS, _COMPARED_WRITINGS = 200, 32
# Two values agree within this share of the values' spread.
_NEAR = 0.05


@dataclass(frozen=True)
class HeldOutResult:
    predictions: list[dict[str, Any]]
    rows_a_second: float
    scores: dict[str, float]

    @classmethod
    def of(cls, predictor: Predictor, schema: Schema, examples: Examples, *, labelled: bool) -> "HeldOutResult":
        asked = examples
        if isinstance(predictor, LanguagePredictor):
            examples, asked = examples.first(_SCORED_WRITINGS), examples.first(_COMPARED_WRITINGS)
            asked = _masked(asked, predictor.source.tokenizer.mask_token) if schema.task == "masked-lm" else asked
        list(predictor.predict_examples(schema, [asked.first(1)]))  # The first call reads the weights.
        started = time.perf_counter()
        predictions = list(predictor.predict_examples(schema, [asked]))
        speed = len(predictions) / (time.perf_counter() - started)
        scores = predictor.assess(schema, [examples], "the held-out rows", None)[0].scores if labelled else {}
        return cls(predictions, speed, {name: scores[name] for name in metrics.names_in(scores)})

    def agreement(self, other: "HeldOutResult") -> float:
        """The share of rows with the same answer, however sure of it each is."""
        own, others = ([*map(_answer, trial.predictions)] for trial in (self, other))
        if self.predictions[0].keys() & {"value", "values"}:
            return float(np.isclose(others, own, 1e-4, _NEAR * np.std(own, axis=0)).all(1).mean())
        return float(np.mean([first == second for first, second in zip(own, others, strict=True)]))


def _answer(prediction: dict[str, Any]) -> Any:
    if "entities" in prediction:
        return [(one["start"], one["end"], one["label"]) for one in prediction["entities"]]
    if "values" in prediction:
        return list(prediction["values"].values())
    return [prediction[key] for key in ("label", "labels", "value", "text") if key in prediction]


def _masked(examples: Examples, mask: str) -> Examples:
    """With a mask in place of the last of each text's first few words."""
    parts = (text.split(" ", 4) for (text,) in examples.texts)
    return replace(examples, texts=[(" ".join([*words[:4][:-1], mask, *words[4:]]),) for words in parts])
