"""The bound, and the sequence of tests that rests on it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from lissom.compress.compressor import Split
from lissom.data.pool import Pool
from lissom.metrics import bounds
from lissom.metrics.metric import Truth
from lissom.metrics.tasks import metric_of
from lissom.models.interface import Signature
from lissom.runtime.cascade import Cascade, composed
from lissom.search.candidate import Finalist
from lissom.search.certification import certify
from lissom.search.row_cache import RowCache, on_checks
from lissom.search.stage_budget import StageBudget


def bound(lost, gained, count, confidence=90):
    losses = np.repeat([1.0, -1, 0], [lost, gained, count - lost - gained])
    return bounds.upper_bound(losses, np.arange(count), confidence)


@pytest.mark.parametrize("confidence", [80, 90, 95, 99])
@pytest.mark.parametrize(("lost", "count"), [(0, 150), (1, 400), (7, 400), (60, 1500)])
def test_the_bound_on_a_count_is_just_over_clopper_and_pearsons(lost, count, confidence):
    exact = 100 * stats.beta.ppf(confidence / 100, lost + 1, count - lost)
    assert 0.995 * exact <= bound(lost, 0, count, confidence) < 1.4 * exact


@pytest.mark.parametrize(("lost", "gained", "count"), [(3, 2, 350), (0, 4, 500), (30, 25, 1000)])
def test_the_paired_bound_is_tangos_with_a_continuity_correction(lost, gained, count):
    def statistic(loss):
        linear = -lost - gained + (2 * count - lost + gained) * loss
        gains = (math.sqrt(linear**2 + 8 * count * gained * loss * (1 - loss)) - linear) / (4 * count)
        return (count * loss - lost + gained - 0.5) / math.sqrt(count * (2 * gains + loss * (1 - loss)))

    wanted = optimize.brentq(lambda loss: statistic(loss) - stats.norm.ppf(0.9), -0.007, 0.2)
    assert bound(lost, gained, count) == pytest.approx(100 * wanted, abs=1e-3)


def test_the_inputs_needed_are_those_at_which_the_bound_is_met():
    needed = math.ceil(bounds.inputs_needed(1, 90, lost=2))
    assert bound(2, 0, needed) <= 1 < bound(2, 0, needed - 10)
    assert bounds.expected_bound(200 / needed, 20000 / needed, needed, 90) == pytest.approx(1, abs=0.01)


def test_copies_of_an_input_do_not_tighten_the_bound():
    losses = np.random.default_rng(0).random(40) / 10
    alone = bounds.upper_bound(losses, np.arange(40), 90)
    assert bounds.upper_bound(losses.repeat(30), np.arange(40).repeat(30), 90) == pytest.approx(alone)


def test_a_large_group_that_is_lost_counts_for_all_its_rows():
    losses, groups = np.repeat([1.0, 0], [300, 700]), np.maximum(np.arange(1000), 299)
    assert bounds.upper_bound(losses, groups, 90) > 30


def split_of(original, labels):
    return Split(Pool(None, [*labels], [*labels], labels), original, labels, np.arange(len(labels)))


def budget_for(task, split, allowed):
    labelled = int((split.pool.labels >= 0).sum())
    metric = metric_of(task, split.outputs, split.pool.labels, "abcde", "cosine")
    return StageBudget(
        allowed,
        None,
        None,
        None,
        90,
        "",
        metric,
        bool(labelled),
        None,
        (),
        len(split.outputs),
        labelled,
        False,
    )


def population(kind):
    """The task, the original's and each stage's outputs, the labels, and a sequence across the budget."""
    generator, labels = torch.Generator().manual_seed(0), np.arange(40_000) % 5
    original, noise = torch.randn(2, len(labels), 5, generator=generator)
    original += 3 * torch.eye(5)[labels]
    if kind == "embedder":
        # A few inputs do far worse than the rest.
        noise *= torch.randn(len(labels), 1, generator=generator).exp()
        outputs = [original + share * noise for share in np.linspace(0.1, 0.5, 14)]
        return "embedding", original, outputs, 0 * labels - 1, [Finalist((at,), (), 0, 0) for at in range(14)]
    sequence = [Finalist((0, 1), (threshold,), 0, 0) for threshold in np.linspace(3, 0.1, 24)]
    return (
        "classes",
        original,
        [original + 0.9 * noise, original],
        labels - 9 * (kind == "unlabelled"),
        sequence,
    )


@pytest.mark.parametrize("inputs", [150, 400, 1500])
@pytest.mark.parametrize(("kind", "allowed"), [("labelled", 2), ("unlabelled", 5), ("embedder", 5)])
def test_the_true_loss_is_over_the_budget_at_most_one_time_in_ten(kind, allowed, inputs):
    task, original, outputs, labels, sequence = population(kind)
    metric, truth = budget_for(task, split_of(original, labels), allowed).metric, Truth(original)
    truth = truth._replace(labels=labels) if kind == "labelled" else truth
    answers = {one: composed(task, [outputs[at] for at in one.stages], one.thresholds) for one in sequence}
    true = {one: 100 * metric.losses(answers[one], truth).mean() for one in sequence}
    assert true[sequence[0]] < allowed < true[sequence[-1]]
    # The sequence cannot end over the budget unless the first that is over it passes.
    first = next(one for one in sequence if true[one] > allowed)
    safe = max((one for one in sequence if true[one] < allowed / 3), key=true.get)
    random, reached = np.random.default_rng(1), []
    for _ in range(200):
        rows = random.integers(len(labels), size=inputs)
        check = split_of(original[rows], labels[rows])
        budget = budget_for(task, check, allowed)
        failure = certify(
            [safe, first], lambda one, rows=rows, check=check: [(answers[one][rows], check)], budget
        ).failure
        reached.append(failure and failure[0])
    assert reached.count(None) <= 20 and reached.count(safe) < (160 if inputs < 1000 else 20)


def test_testing_stops_at_the_first_failure():
    original = torch.eye(5)[np.arange(500) % 5]
    check = split_of(original, np.full(500, -1))
    outputs, sequence = [original, -original, original], [Finalist((at,), (), 0, 0) for at in range(3)]
    certified = certify(
        sequence, lambda one: [(outputs[one.stages[0]], check)], budget_for("classes", check, 5)
    )
    assert certified.passed == sequence[:1] and certified.failure[0] is sequence[1]


def test_unlabelled_inputs_tighten_a_bound_on_accuracy():
    labels = np.arange(2000) % 5
    original = torch.eye(5)[labels]
    check = split_of(original, np.where(np.arange(2000) < 50, labels, -1))
    budget, outputs = budget_for("classes", check, 1), original.clone()
    outputs[-5:] = -outputs[-5:]
    assert budget.bounded([(outputs, check)]).bound == pytest.approx(bound(5, 0, 2000))
    assert bound(0, 0, 50) > 4 and not budget.unproven(budget.bounded([(outputs, check)]))


def test_answers_that_change_for_no_loss_still_meet_a_floor():
    labels = np.arange(1000) % 2
    original = torch.eye(5)[np.where(np.arange(1000) < 200, 2, labels)]
    outputs = torch.eye(5)[np.where(np.arange(1000) < 200, 3, labels)]
    check = split_of(original, labels)
    budget = replace(budget_for("classes", check, 1), floor=5)
    quality = budget.bounded([(outputs, check)])
    assert quality.bound < 1 and "of agreement, of 5 allowed" in budget.unproven(quality)


def test_altered_copies_replace_only_the_inputs_that_a_student_passes_on():
    labels = np.arange(6) % 2
    check, altered = (split_of(scale * torch.eye(2)[labels], labels) for scale in (9, -1))
    sure = torch.tensor([5.0, 5, 5, 5, 0.1, 0.1])[:, None]
    caches = [RowCache(split, None) for split in (check, altered)]
    for cache, student in zip(caches, (sure, 0 * sure), strict=True):
        cache.add("student", student * torch.eye(2)[labels])
        cache.add("cut", 2 * cache.split.outputs)
    cascade = Cascade(Signature("classes", (2,)), ["student", "cut"], [1])
    for independent, wanted in ((True, [9, 9, 9, 9, -1, -1]), (False, [-1] * 6)):
        _, (_, (outputs, split)) = on_checks(cascade, caches, [independent, False])
        assert split.outputs.sum(1).tolist() == wanted
        assert outputs.sum(1).tolist() == [5 if one == 9 else -2 for one in wanted]
