import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import dcg_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from lissom.metrics import guards, intervals, neighbours
from lissom.metrics.classification import Classifier, MultiLabel, assess_answers
from lissom.metrics.metric import Truth
from lissom.metrics.vectors import Directions, Embedder, Regressor


def test_proportion_has_wilsons_interval():
    estimate = intervals.proportion(np.arange(80) < 71)
    expected = stats.binomtest(71, 80).proportion_ci(method="wilson")
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(
        (88.75, 100 * expected.low, 100 * expected.high)
    )


def test_the_paired_interval_covers_the_true_loss():
    draws = np.random.default_rng(0).choice(4, (2000, 300), p=[0.93, 0.025, 0.01, 0.035])
    estimates = [intervals.paired_loss(row < 2, row % 2 == 0) for row in draws]
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(1.5, abs=0.1)
    assert 0.93 < np.mean([estimate.low <= 1.5 <= estimate.high for estimate in estimates]) < 0.98


def test_the_average_does_not_hide_a_rare_class():
    labels = np.repeat([0, 1], [495, 5])
    result = assess_answers(np.zeros(500, int), labels, labels, ["common", "rare"])
    assert result.loss.value == 1 and guards.collapsed(result, allowed=1) == ["rare"]


def test_a_protected_class_gets_no_allowance_for_luck():
    labels = np.repeat([0, 1], [470, 30])
    result = assess_answers(np.repeat([0, 1], [471, 29]), labels, labels, ["common", "rare"])
    assert guards.collapsed(result, allowed=1) == []
    assert guards.collapsed(result, allowed=1, protected=["rare"]) == ["rare"]


def test_unlabelled_inputs_count_only_towards_agreement():
    result = assess_answers(np.array([0, 1, 1, 1]), np.array([0, 0, 0, 1]), np.array([0, 0, -1, -1]), "ab")
    assert (result.inputs, result.original, result.score, result.agreement.value) == (2, 100, 50, 50)


@pytest.mark.parametrize(
    ("right", "refused"),
    [((480, 0), True), ((470, 1), True), ((450, 18), False), ((478, 19), False), ((200, 10), True)],
)
def test_chance_is_always_answering_the_largest_class(right, refused):
    labels = np.repeat([0, 1], [480, 20])
    answers = np.repeat([0, 1, 1, 0], [right[0], 480 - right[0], right[1], 20 - right[1]])
    assert guards.near_chance(assess_answers(answers, answers, labels, "ab"), 2) == refused


def test_the_forecast_is_quieter_than_a_count_and_as_right():
    torch.manual_seed(0)
    original = 3 * torch.randn(200, 300, 10)
    noisy = original + 0.15 * torch.randn_like(original)
    counts = 100 * (noisy.argmax(2) != original.argmax(2)).float().mean(1).numpy()
    metric = Classifier(original[0], "0123456789")
    forecasts = [
        metric.forecast(ours, Truth(theirs))[0] for ours, theirs in zip(noisy, original, strict=True)
    ]
    assert np.mean(forecasts) == pytest.approx(counts.mean(), rel=0.15)
    assert np.std(forecasts) < 0.85 * counts.std()


def test_correlation_equals_scipys():
    random = np.random.default_rng(0)
    theirs = random.normal(size=(50, 1))
    ours = 3 * theirs + random.normal(size=(50, 1))
    estimate, expected = intervals.correlation(ours, theirs), stats.pearsonr(ours[:, 0], theirs[:, 0])
    wanted = 100 * np.array([expected.statistic, *expected.confidence_interval()])
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(wanted)


def test_neighbour_accuracy_and_recall_equal_scikit_learns():
    torch.manual_seed(0)
    labels = np.arange(600) % 3
    original = torch.randn(600, 8) + torch.eye(8)[labels]
    outputs = original + 0.4 * torch.randn_like(original)
    result = Embedder("abc").assess(outputs, Truth(original, labels))
    voter = KNeighborsClassifier(10, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07))
    assert result.score == pytest.approx(100 * np.mean(voter.fit(outputs, labels).predict(None) == labels))
    index = NearestNeighbors(n_neighbors=10, metric="cosine").fit(original)
    found = [
        [row for row in rows if row != own][:10] for own, rows in enumerate(index.kneighbors(outputs, 11)[1])
    ]
    recall = np.mean([len({*new} & {*old}) for new, old in zip(found, index.kneighbors()[1], strict=True)])
    assert result.recall.value == pytest.approx(10 * recall, abs=0.02)
    assert Embedder("", "recall").assess(outputs, Truth(original)).score == result.recall.value


def test_neighbours_kept_is_scikit_learns_dcg_with_the_originals_cosines_as_gains():
    torch.manual_seed(0)
    original = torch.nn.functional.normalize(torch.randn(60, 8))
    outputs = torch.nn.functional.normalize(original + 0.2 * torch.randn(60, 8))
    true, new, mixed = (
        (a @ b.T)[0, 1:][None] for a, b in ((original,) * 2, (outputs,) * 2, (outputs, original))
    )
    best, *found = (dcg_score(true - true.mean(), scores, k=10) for scores in (true, new, mixed))
    assert neighbours.kept(outputs, original, None)[0] == pytest.approx(min(found) / best, abs=1e-5)


def test_a_constant_vector_keeps_no_neighbours_however_high_its_cosine():
    original = 3 + torch.randn(500, 32, generator=torch.manual_seed(0))
    quality = Embedder("").assess(original.mean(0).expand(500, -1), Truth(original))
    assert quality.agreement.value > 90 and -15 < quality.score < 3
    assert Embedder("").assess(original, Truth(original)).score == pytest.approx(100)


def test_near_duplicates_are_not_each_others_neighbours():
    generator, groups = torch.manual_seed(0), np.arange(600) // 15
    original, unrelated = (
        torch.randn(40, 16, generator=generator)[groups] + 0.01 * torch.randn(600, 16, generator=generator)
        for _ in range(2)
    )
    assert neighbours.nearest(unrelated, unrelated, None)[1][0].max() < 15
    assert neighbours.nearest(unrelated, unrelated, groups)[1][0].min() >= 15
    assert neighbours.kept(unrelated, original, groups).mean() < 0.1


def test_the_losses_of_a_regression_sum_to_its_lost_correlation():
    theirs = torch.randn(200, 3, generator=torch.manual_seed(0))
    ours, metric = 2 * theirs + torch.randn(200, 3), Regressor(theirs)
    lost = metric.assess(ours, Truth(theirs)).loss.value
    assert 100 * metric.losses(ours, Truth(theirs)).mean() == pytest.approx(lost)


def test_label_sets_must_be_equal_whole():
    original = torch.tensor([[1.0, -1], [1, 1], [-1, -1]])
    outputs = torch.tensor([[2.0, -3], [1, -1], [-1, -1]])
    result = MultiLabel(original, "ab").assess(outputs, Truth(original))
    assert result.score == pytest.approx(200 / 3)
    assert [(row.name, row.original, row.slimmed) for row in result.classes] == [("a", 2, 2), ("b", 1, 0)]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda x: Classifier(x, "abcd"), (4,)),
        (lambda x: MultiLabel(x, "abcd"), (4,)),
        (Regressor, (4,)),
        (lambda x: Embedder(""), (4,)),
        (lambda x: Directions(), (3, 4)),
    ],
)
def test_each_fisher_sample_measures_its_own_divergence(make, shape):
    generator = torch.manual_seed(0)
    original, step = torch.randn(2, 20000, *shape, dtype=torch.float64)
    metric, moving = make(original), original.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(metric.fisher_sample(moving, generator), moving)
    estimate = (gradient * 1e-3 * step).flatten(1).sum(1).square().mean()
    assert float(estimate) == pytest.approx(
        float(metric.divergence(original + 1e-3 * step, original)), rel=0.1
    )


def test_fading_answers_are_noticed_before_they_tip():
    original = 4 * torch.eye(3).repeat(10, 1)
    metric = Classifier(original, "abc")
    assert not metric.fades(original * 0.8, original)
    assert metric.fades(original * torch.tensor([1, 1, 0.4]), original)
