"""A task defined outside snugfit: Poisson regression, for targets that are counts.

    python examples/custom_task.py COUNTS.csv MODEL

A task that gives each row a few logits needs a `LabelSpec` and a `LabelProblem`. These classes and the registry are
not yet part of the public interface, and may change between releases.
"""

import sys

import numpy as np

import snugfit
from snugfit.metrics.assessment import Answers
from snugfit.tasks import registry
from snugfit.tasks.labels.problem import LabelProblem
from snugfit.tasks.labels.spec import LabelSpec


class CountsSpec(LabelSpec):
    name = "counts"
    label_form = "numbers"
    metrics = dict.fromkeys(["deviance"], registry.MINIMISE)
    settings = frozenset(["keep"])

    def problem_class(self):
        return Poisson


class Poisson(LabelProblem):
    """A logit is the logarithm of the expected count."""

    problem_type = "regression"
    metric_names = tuple(CountsSpec.metrics)

    def prepare(self, parts, recipe):
        if any((targets < 0).any() for targets in parts):
            raise snugfit.DataError("A count is negative. Correct it, or give --task regression.")

    def losses(self, logits, targets):
        return (logits.exp() - targets * logits).mean(1)

    def answers(self, logits):
        return np.exp(logits)

    def spelt(self, logits, targets):
        return Answers(targets, self.answers(logits))

    def trivial_answer(self, targets):
        return targets.mean(0)

    def scorer(self, targets, answers):
        """The weights say how often a bootstrap sample holds each row."""
        deviances = deviance(targets, answers)
        return lambda weights: {"deviance": float(np.average(deviances, weights=weights))}

    def decode(self, logits):
        return [{"counts": dict(zip(self.labels, row, strict=True))} for row in self.answers(logits).tolist()]

    def faults(self, logits, targets):
        return deviance(targets, self.answers(logits))

    def case(self, prediction):
        return {"found": ", ".join(f"{count:.1f}" for count in prediction["counts"].values())}

    def charts(self, logits, targets):
        return {}


def deviance(counts, expected):
    return 2 * (counts * np.log(np.maximum(counts, 1e-9) / expected) - counts + expected).mean(1)


registry.register(CountsSpec())

if __name__ == "__main__":
    print(snugfit.train(sys.argv[1], task="counts", model=sys.argv[2], out="runs/counts", resume=True).metrics)
