"""Intervals at a perfect score and on few rows, and their coverage."""

import math

import numpy as np
import pytest
from scipy import stats

from snugfit import metrics
from snugfit.metrics import intervals, sparse, text
from snugfit.tasks.registry import all_specs


def summary(scorer, rows):
    return metrics.summary(scorer, None, rows)


def bounds(scores, name):
    return scores[f"{name}_low"], scores[f"{name}_high"]


def means(values):
    """The mean of each of 1,000 resamples."""
    return np.random.default_rng(0).choice(values, (1000, len(values))).mean(1)


def scorers(rows, right):
    """One of each kind, for a model that is right on every row or on none."""
    truth = np.arange(rows) % 2
    found = truth if right else 1 - truth
    flags, found_flags = np.eye(2, dtype=bool)[truth], np.eye(2, dtype=bool)[found]
    spans = metrics.count_entities([[(0, 1, "a")]] * rows, [[(0, 1 if right else 2, "a")]] * rows, ["a"])
    numbers = np.arange(rows, dtype=float)[:, None]
    return [
        metrics.classification(truth, found, ["a", "b"]),
        metrics.multi_label(sparse.marked(flags), sparse.marked(found_flags), ["a", "b"]),
        metrics.auc(flags, found_flags.astype(float)),
        metrics.kappa(truth, found),
        metrics.entities(spans, ["a"]),
        metrics.regression(numbers, numbers if right else -numbers, ["y"]),
        text.tokens(np.full(rows, 0.0 if right else 9.0), np.full(rows, 3.0 * right), np.full(rows, 3.0)),
        text.written("free", ["one two six ten" if right else "zzz"] * rows, [["one two six ten"]] * rows),
    ]


@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_no_interval_collapses(monkeypatch, rows, right):
    monkeypatch.setattr(metrics, "RESAMPLES", 100)
    for scorer in scorers(rows, right):
        scores = summary(scorer, rows)
        for name in metrics.names_in(scores):
            if name not in ("rmse", "loss", "perplexity") or f"{name}_low" in scores:
                low, high = bounds(scores, name)
                assert low <= scores[name] <= high, name
                assert high - low > 0.1, name


def test_the_range_of_every_tasks_metric_is_known():
    names = {name for spec in all_specs() if spec.name != "counts" for name in (*spec.metrics, *spec.extra_metrics)}
    unbounded = {name for name in names if intervals.of_score(name, 1.0, np.ones(9), 20) is None}
    assert unbounded - {"loss"} == {"rmse", "perplexity", "margin", "chosen_logp", "mean_reward", "wer", "cer"}


@pytest.mark.parametrize(("right", "rows"), [(20, 20), (0, 20), (1, 1), (500, 500)])
def test_a_perfect_accuracy_has_wilsons_interval(right, rows):
    scorer = metrics.classification(np.zeros(rows, int), (np.arange(rows) >= right).astype(int), ["a", "b"])
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert bounds(summary(scorer, rows), "accuracy") == pytest.approx(expected, abs=1e-9)


def test_a_few_entities_or_rare_labels_among_many_rows_give_a_wide_interval():
    spans = [[(0, 1, "a")]] * 8 + [[]] * 492
    assert summary(metrics.entities(metrics.count_entities(spans, spans, ["a"]), ["a"]), 500)["entity_f1_low"] < 0.7
    truth = (np.arange(500) < 8).astype(int)
    scores = summary(metrics.classification(truth, truth, ["a", "b"]), 500)
    assert max(scores["macro_f1_low"], scores["mcc_low"]) < 0.9 < 0.99 < scores["accuracy_low"]


def test_a_correlation_that_is_undefined_could_be_anything():
    truth = np.zeros(20, int)
    assert bounds(summary(metrics.classification(truth, truth, ["a", "b"]), 20), "mcc") == (-1, 1)


def test_an_unbounded_score_needs_five_rows_and_keeps_its_baseline():
    values = np.array([1.0, 4, 2, 8, 5])

    def of(rows):
        return metrics.summary(lambda w: {"own": np.average(values[:rows], weights=w)}, lambda w: {"own": 9}, rows)

    assert of(4) == {"own": 3.75, "own_baseline": 9}
    assert bounds(of(5), "own") == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=0.2)


def test_the_interval_of_a_perplexity_is_that_of_its_loss():
    scores = summary(text.tokens(np.arange(10.0, 18), np.ones(8), np.full(8, 5.0)), 8)
    assert bounds(scores, "perplexity") == pytest.approx(np.exp(bounds(scores, "loss")), rel=1e-3)
    scores = summary(text.tokens(np.array([1, 1, 1, 1, 1e5]), np.ones(5), np.ones(5)), 5)
    assert all(map(math.isfinite, scores.values()))


def test_many_rows_keep_the_bootstraps_interval():
    generator = np.random.default_rng(0)
    truth, numbers = generator.integers(4, size=2000), generator.normal(size=(2000, 1))
    for scorer in (
        metrics.classification(truth, np.where(generator.random(2000) < 0.8, truth, 0), [*"abcd"]),
        metrics.regression(numbers, numbers + generator.normal(size=(2000, 1)), ["y"]),
    ):
        samples = metrics.resampled(scorer, 2000)
        scores = metrics.summary(scorer, None, 2000, samples)
        for name, values in samples.items():
            assert bounds(scores, name) == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.003)


@pytest.mark.parametrize("rows", [1, 5, 20, 100])
def test_the_coverage_of_an_accuracy_holds_at_every_true_value(rows):
    found = [
        intervals.of_score("accuracy", right / rows, means(np.arange(rows) < right), rows) for right in range(rows + 1)
    ]
    low, high = np.array(found).T
    truths = np.linspace(0.01, 0.99, 99)[:, None]
    coverage = (stats.binom.pmf(np.arange(rows + 1), rows, truths) * ((low <= truths) & (truths <= high))).sum(1)
    assert coverage.mean() >= 0.95
    assert coverage.min() >= (0.92 if rows > 1 else 0.79)


@pytest.mark.parametrize("rows", [5, 20])
def test_the_coverage_of_a_skewed_loss(rows):
    covered = []
    for losses in np.random.default_rng(0).gamma(4, 0.5, (400, rows)):
        low, high = intervals.of_score("loss", losses.mean(), means(losses), rows)
        covered.append(low <= 2 <= high)
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize("wins", [0, 3, 5, 6, 10])
def test_a_paired_difference_agrees_with_mcnemars_exact_test(wins):
    low, high, p = intervals.of_difference("accuracy", wins / 20, means(np.arange(20) < wins), 20)
    assert high - low > 0.3
    assert (low > 0) == (p < 0.05) == (2 * 0.5**wins < 0.05)


@pytest.mark.parametrize("name", ["accuracy", "mcc", "pearson"])
def test_one_row_cannot_tell_two_models_apart(name):
    low, high, p = intervals.of_difference(name, 1.0, np.ones(1000), 1)
    assert (low < 0 < high, p > 0.05) == (True, True)


def test_a_paired_difference_of_an_unbounded_score_is_a_t_test():
    gaps = np.array([0.3, -0.1, 0.4, 0.2, -0.05, 0.25])
    expected = stats.ttest_1samp(gaps, 0)
    found = intervals.of_difference("loss", gaps.mean(), means(gaps), 6)
    assert found == pytest.approx([*expected.confidence_interval(), expected.pvalue], abs=0.015)
    assert intervals.of_difference("loss", 0.3, np.full(1000, 0.3), 1) is None
