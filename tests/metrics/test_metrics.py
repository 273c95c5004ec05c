import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from snugfit import metrics
from tests.tiny import COLOURS


@pytest.fixture(params=range(3))
def draw(request):
    """A generator, and a resample both as a weight for each row and as the rows that it repeats."""
    generator = np.random.default_rng(request.param)
    rows = generator.integers(60, size=60)
    return generator, np.bincount(rows, minlength=60).astype(float), rows


def test_classification_scores_equal_scikit_learns(draw):
    generator, weights, rows = draw
    truth, predicted = generator.integers(3, size=(2, 60))
    scores = metrics.classification(truth, predicted, [*COLOURS, "absent"])(weights)
    truth, predicted = truth[rows], predicted[rows]
    each = reference.f1_score(truth, predicted, average=None)
    assert scores == pytest.approx(
        {
            "macro_f1": each.mean(),
            "accuracy": reference.accuracy_score(truth, predicted),
            "mcc": reference.matthews_corrcoef(truth, predicted),
            **{f"f1/{label}": f1 for label, f1 in zip(COLOURS, each, strict=True)},
        }
    )


def test_multi_label_scores_equal_scikit_learns(draw):
    generator, weights, rows = draw
    truth, predicted = generator.random((2, 60, 3)) < 0.3
    scores = metrics.multi_label(metrics.sparse.marked(truth), metrics.sparse.marked(predicted), COLOURS)(weights)
    for kind in ("micro", "macro"):
        assert scores[f"{kind}_f1"] == pytest.approx(reference.f1_score(truth[rows], predicted[rows], average=kind))


def test_regression_scores_equal_scipys_with_ties(draw):
    generator, weights, rows = draw
    truth, predicted = generator.integers(6, size=(2, 60, 1)).astype(float)
    a, b = truth[rows, 0], predicted[rows, 0]
    assert metrics.regression(truth, predicted, ["y"])(weights) == pytest.approx(
        {"pearson": stats.pearsonr(a, b)[0], "spearman": stats.spearmanr(a, b)[0], "rmse": np.mean((a - b) ** 2) ** 0.5}
    )


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    truth = np.arange(1000) % 2
    predicted = np.where(np.arange(1000) < 800, truth, 1 - truth)
    scorers = (metrics.classification(truth, answers, ["a", "b"]) for answers in (predicted, 0 * truth))
    scores = metrics.summary(*scorers, 1000)
    margin = 1.96 * (0.8 * 0.2 / 1000) ** 0.5
    assert [scores[f"accuracy{end}"] for end in ("", "_low", "_high", "_baseline")] == pytest.approx(
        [0.8, 0.8 - margin, 0.8 + margin, 0.5], abs=0.004
    )
