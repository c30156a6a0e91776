import numpy as np
import pytest
import torch
from scipy import stats

from lissom import quality


def test_proportion_has_wilsons_interval():
    estimate = quality.proportion(np.arange(80) < 71)
    expected = stats.binomtest(71, 80).proportion_ci(method="wilson")
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((88.75, 100 * expected.low, 100 * expected.high))


def test_the_paired_interval_covers_the_true_loss():
    draws = np.random.default_rng(0).choice(4, (2000, 300), p=[0.93, 0.025, 0.01, 0.035])
    estimates = [quality.paired_loss(row < 2, row % 2 == 0) for row in draws]
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(1.5, abs=0.1)
    assert 0.93 < np.mean([estimate.low <= 1.5 <= estimate.high for estimate in estimates]) < 0.98


def test_the_average_does_not_hide_a_rare_class():
    labels = np.repeat([0, 1], [495, 5])
    result = quality.assess(np.zeros(500, int), labels, labels, ["common", "rare"])
    assert result.loss.value == 1 and quality.collapsed(result, allowed=1) == ["rare"]


def test_a_protected_class_gets_no_allowance_for_luck():
    labels = np.repeat([0, 1], [470, 30])
    result = quality.assess(np.repeat([0, 1], [471, 29]), labels, labels, ["common", "rare"])
    assert quality.collapsed(result, allowed=1) == []
    assert quality.collapsed(result, allowed=1, protected=["rare"]) == ["rare"]


def test_unlabelled_inputs_count_only_towards_agreement():
    result = quality.assess(np.array([0, 1, 1, 1]), np.array([0, 0, 0, 1]), np.array([0, 0, -1, -1]), "ab")
    assert (result.inputs, result.original, result.score, result.agreement.value) == (2, 100, 50, 50)


def test_near_perfect_accuracy_is_judged_by_agreement_too():
    labels, original, answers = np.zeros((3, 200), int)
    original[0], answers[1] = 1, 1
    result = quality.assess(answers, original, labels, "ab")
    assert (result.loss.value, quality.counted_loss(result)) == (0, 1)


def test_the_forecast_is_quieter_than_a_count_and_as_right():
    torch.manual_seed(0)
    original = 3 * torch.randn(200, 300, 10)
    noisy = original + 0.15 * torch.randn_like(original)
    counts = 100 * (noisy.argmax(2) != original.argmax(2)).float().mean(1).numpy()
    signals = quality.Signals(original[0])
    forecasts = [signals.forecast(ours, theirs, None)[0] for ours, theirs in zip(noisy, original, strict=True)]
    assert np.mean(forecasts) == pytest.approx(counts.mean(), rel=0.15)
    assert np.std(forecasts) < 0.75 * counts.std()
