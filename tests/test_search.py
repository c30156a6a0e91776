"""The search's decisions, under a simulated evaluator whose best answer is known."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from simulation import World, simulate

import lissom
from lissom.compress import pruning
from lissom.compress.resolution import coarser_grids, with_grid
from lissom.compress.token_reduction import without_unused
from lissom.search import certification
from lissom.search.shapes.chooser import Observation, reweighted
from lissom.search.shapes.space import Config, LeverWeights

ONE_STAGE = "resolution,tokens,heads,neurons,int8"


def fastest_within_budget(run, specs):
    """By trying every one of them, in int8."""
    evaluator, job = run.evaluator, run.evaluator.job
    specs = [replace(spec, layers=without_unused(spec), int8=("any",)) for spec in specs]
    fitting = [
        spec for spec in specs if evaluator.budget.used_by(evaluator.noisy(spec, job.search), job.search) <= 1
    ]
    assert 1 < len(fitting) < len(specs)
    best = min(fitting, key=lambda spec: evaluator.world.ms(spec, job.module.spec))
    return best, evaluator.world.ms(best, job.module.spec)


def test_where_only_resolution_is_cheap_it_finds_the_smallest_grid_that_fits():
    run = simulate(World(resolution=0.35), ONE_STAGE, max_drop=2)
    original = run.evaluator.job.module.spec
    best, ms = fastest_within_budget(
        run, [with_grid(original, grid) for grid in coarser_grids(original.stem)]
    )
    assert run.specs[0].stem.grid <= best.stem.grid and run.specs[0].int8 and run.check.ms <= ms


@pytest.mark.parametrize("family", ["timm-vit", "swin", "bert"])
def test_where_only_neurons_are_cheap_it_removes_as_many_as_fit(family):
    run = simulate(World(neurons=0.4), ONE_STAGE, family=family)
    original = run.evaluator.job.module.spec
    neurons = {name: count for name, count in pruning.widths(original.layers).items() if "mlp" in name}
    even = [
        pruning.with_units(original, {name: round(share * count) for name, count in neurons.items()})
        for share in np.linspace(0.05, 1, 20)
    ]
    assert run.check.ms <= 1.05 * fastest_within_budget(run, even)[1]
    assert run.specs[0].stem == original.stem and run.check.quality.bound <= 1


def test_a_cascade_is_chosen_where_it_beats_every_single_model():
    world = World(resolution=1.2, neurons=3)
    alone, cascade = simulate(world, ONE_STAGE), simulate(world)
    assert len(cascade.specs) >= 2 and cascade.check.ms < 0.9 * alone.check.ms
    assert cascade.check.quality.bound <= 1


def test_a_higher_confidence_buys_less_speed():
    usual, surer = (simulate(World(resolution=1.2, neurons=3), confidence=level) for level in (90, 99.5))
    assert usual.check.ms < surer.check.ms and surer.check.quality.loss.value < usual.check.quality.loss.value


def test_with_no_fallback_no_stage_is_the_original():
    run = simulate(World(resolution=1.2, neurons=3), no_fallback=True)
    assert run.final.is_cut and not any(model.is_original for model in run.final.models)


def test_the_order_of_testing_owes_nothing_to_the_check():
    def order(world):
        return [(one.thresholds, one.ms) for one in certification.sequence(simulate(world).state)]

    assert order(World(resolution=1.2, neurons=3)) == order(World(resolution=1.2, neurons=3, on_check=5))


def test_only_the_named_levers_are_used():
    run = simulate(World(1, 0.01, 0.01, 3), "resolution,neurons,escalation")
    assert len(run.specs) >= 2
    for spec in (one.model.module.spec for one in run.state.candidates):
        assert not spec.int8 and all(
            (one.heads, one.tokens or 0, one.pooled) == (4, 0, False) for one in spec.layers
        )


def test_a_speedup_is_reached_with_no_more_cut_than_it_takes():
    run = simulate(World(resolution=1, neurons=1), speedup=9)
    assert run.final.is_cut and 9 <= run.check.speedup < 11


def test_a_size_is_reached_without_int8():
    run = simulate(World(neurons=1), size=0.6)
    assert 0.5 < run.check.size <= 0.6 and not run.specs[0].int8


@pytest.mark.parametrize("budget", [{}, {"speedup": 9}])
def test_a_model_that_is_too_slow_once_it_is_saved_is_rejected(budget):
    with pytest.raises(lissom.BudgetError, match=r"was 0\.\d\dx as fast as the original"):
        simulate(World(resolution=1, final_time=50), **budget)


@pytest.mark.parametrize("minutes", [1.5, 3, 6, 12])
def test_the_minutes_are_kept(minutes):
    run = simulate(World(resolution=1.2, neurons=3), minutes=minutes)
    assert run.evaluator.now <= 60 * minutes and run.specs[0].int8
    assert run.final.is_cut or minutes < 3


def test_a_protected_class_is_held_to_the_budget_itself():
    def lost(run):
        row = run.check.quality.classes[0]
        return 100 * (row.original - row.slimmed) / row.inputs

    world = World(neurons=1, frail_class=8)
    free, protected = (simulate(world, ONE_STAGE, max_drop=3, protect=names) for names in ([], ["a"]))
    assert lost(protected) <= 3 < lost(free) and protected.final.is_cut


def test_when_every_cut_fails_the_final_check_the_result_is_plain_int8():
    run = simulate(World(resolution=0.35, on_check=100))
    assert run.choice.certified.failure[0].proposal.is_cut
    assert not run.final.is_cut and run.specs[0].int8


def test_int8_that_was_forecast_to_fail_still_gets_the_final_check():
    run = simulate(World(int8=0.12), "int8", max_drop=1.2)
    (int8,) = (one for one in run.state.candidates if one.model.module.spec.int8)
    assert int8.budget_used > 1 and run.final.models == (int8.model,)


@pytest.mark.parametrize("world", [World(int8=9), World(int8_time=1.2)], ids=["harmful", "slow"])
def test_int8_that_does_not_pay_is_left_out(world):
    assert not simulate(world, "int8").specs[0].int8


def test_the_trace_has_each_prediction_beside_its_measurement():
    run = simulate(World(neurons=0.4), ONE_STAGE)
    trace = run.evaluator.trace
    measured = [entry for entry in trace if entry.activity == "Measuring"]
    assert [entry.measured["ms"] for entry in measured] == [one.ms for one in run.state.candidates]
    forecast = [entry for entry in measured if "budget_used" in entry.predicted]
    assert forecast and all(
        one.predicted["ms"] == pytest.approx(one.measured["ms"], rel=0.1) for one in forecast
    )
    assert sum(entry.seconds for entry in trace) == pytest.approx(run.evaluator.now)


def test_a_lever_that_broke_the_budget_is_weighed_up_to_what_it_proved():
    def observed(by_lever, budget_used):
        return Observation(Config(None, 1.0, np.array(by_lever)), 1.0, budget_used)

    narrow, even = observed([0, 0, 0, 1.0], 0.5), LeverWeights()
    assert not reweighted(even, narrow, observed([0, 0, 0, 1.5], 1.5), 1)
    assert not reweighted(even, narrow, observed([1.5, 0, 0, 0], 0.9), 1)
    # Half as much harm again was expected to use 0.75 of the budget, and used twice that.
    assert reweighted(even, narrow, observed([1.5, 0, 0, 0], 1.5), 1) == pytest.approx((2, 1, 1, 1), rel=0.13)


def test_a_cut_that_loses_nothing_is_not_followed_by_the_deepest():
    run = simulate(World(0, 0, 0, 0), ONE_STAGE)
    times = [one.ms for one in run.state.candidates if one.model.is_cut]
    assert len(times) > 1 and all(later > 0.45 * one for one, later in pairwise(times))


def test_too_few_steps_to_warm_up_are_not_taken():
    run = simulate(World(resolution=1.2, neurons=3), minutes=4)
    steps = {entry.predicted["steps"] for entry in run.evaluator.trace if entry.activity == "Training"}
    assert 0 in steps and not any(0 < count < 13 for count in steps)


def test_where_every_cut_fails_the_search_does_not_go_on_to_deeper_ones():
    cuts = [one for one in simulate(World(*[3000] * 4), ONE_STAGE).state.candidates if one.model.is_cut]
    assert cuts and all(one.budget_used > 1 for one in cuts)
    assert all(later.ms > 0.95 * one.ms for one, later in pairwise(cuts))
