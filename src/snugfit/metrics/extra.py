"""Scores that are worked out only where --metric names them: AUC, weighted kappa, and the user's own function."""

import importlib
import inspect
import math
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.data.schema import Schema
from snugfit.data.table import as_number
from snugfit.errors import SettingsError, listing
from snugfit.metrics import Array, Scorer
from snugfit.metrics.assessment import Answers, Assessment


@dataclass(frozen=True)
class ExtraMetric:
    """The user's `function` may be slow or cost money, so it is called once for a set of rows, and has no interval."""

    name: str
    function: Callable[..., Any] | None = None

    def score(self, answers: Answers) -> dict[str, float]:
        if self.function:
            return {self.name: self._call(self.function, answers)}
        return self._scorer(answers)(np.ones(len(answers.expected)))

    def add_to(self, assessment: Assessment, answers: Answers) -> None:
        if self.function:
            assessment.scores |= self.score(answers)
            return
        chance = {self.name: 0.5 if self.name == "auc" else 0.0}
        found = Assessment.of(self._scorer(answers), lambda weights: chance, len(answers.expected))
        assessment.scores |= found.scores
        assessment.samples |= found.samples

    def _scorer(self, answers: Answers) -> Scorer:
        expected, predicted = np.asarray(answers.expected), np.asarray(answers.predicted)
        if answers.probabilities is None:
            return metrics.kappa(expected.round(), predicted.round().clip(expected.min(), expected.max()))
        if self.name == "auc":
            return metrics.auc(_marked(expected, answers) if expected.ndim == 1 else expected, answers.probabilities)
        places = {label: place for place, label in enumerate(answers.labels)}
        return metrics.kappa(*(np.array([places[label] for label in labels]) for labels in (expected, predicted)))

    def _call(self, function: Callable[..., Any], answers: Answers) -> float:
        try:
            wants_more = "probabilities" in inspect.signature(function).parameters
            more = {"probabilities": answers.probabilities} if wants_more else {}
            score = float(function(answers.expected, answers.predicted, **more))
        except Exception as error:
            raise SettingsError(
                f"The metric {self.name} failed ({type(error).__name__}: {error}). It must take the expected and the "
                "predicted answers of all rows, and return one number."
            ) from error
        if not math.isfinite(score):
            raise SettingsError(f"The metric {self.name} returned {score}. Make it return a finite number.")
        return score


def _marked(labels: Array, answers: Answers) -> Array:
    return labels[:, None] == np.array(answers.labels, object)


def extra_metric(name: str | None, own: object, schema: Schema, recipe: Recipe | None = None) -> ExtraMetric | None:
    """`own` is a function, or says where one is. With a `recipe`, kappa needs labels whose order is known."""
    if name and own:
        if not schema.has_answers:
            raise SettingsError(
                f"{schema.task} on plain text has no reference answers for {name} to score. Remove --metric."
            )
        return ExtraMetric(name, own if callable(own) else imported(str(own), "metric"))
    if name is None or name not in schema.spec.extra_metrics:
        return None
    if name == "kappa" and schema.spec.label_form == "numbers" and len(schema.labels) > 1:
        raise SettingsError("kappa needs a single label column, but there are several. Choose another --metric.")
    is_unordered = len(schema.labels) > 2 and any(as_number(label) is None for label in schema.labels)
    if name == "kappa" and is_unordered and recipe and not recipe.label_names:
        raise SettingsError(
            f"kappa needs ordered labels, but {listing(schema.labels)} have no known order. "
            "List them from lowest to highest in a file, and give it as --label-names."
        )
    return ExtraMetric(name)


def imported(place: str, setting: str) -> Callable[..., Any]:
    """The user's function for a setting."""
    where, _, name = place.rpartition(":")
    try:
        names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    except Exception as error:
        raise SettingsError(
            f"Cannot load the {setting} {place} ({type(error).__name__}: {error}). Give FILE.py:NAME or MODULE:NAME."
        ) from None
    if not callable(names.get(name)):
        raise SettingsError(f"{where} has no function {name!r}. Check the name in --{setting}.")
    return names[name]
