"""The search: each strategy proposes in its share of the time, and the best stages are composed."""

import warnings
from collections.abc import Sequence

from lissom.errors import first_line
from lissom.search import cascades, constants
from lissom.search.candidate import Candidate, Proposal
from lissom.search.levers import CASCADE
from lissom.search.state import SearchState, Strategy

# After these, a search's finished models are still good. Runtimes and process groups raise the last.
SEARCH_STOPS = (KeyboardInterrupt, MemoryError, RuntimeError)


def stopped_early(stop: BaseException) -> str:
    """A note for the summary."""
    if not (interrupted := isinstance(stop, KeyboardInterrupt)):
        warnings.warn(f"the search failed with {type(stop).__name__}: {first_line(stop)}", stacklevel=2)
    how = "was interrupted" if interrupted else "failed"
    return f"The search {how}, so this is the best model that it had by then."


def search(state: SearchState, strategies: Sequence[Strategy]) -> None:
    """Adds candidates to the state."""
    evaluator, budget = state.evaluator, state.budget
    state.candidates.append(evaluator.evaluate(state.uncut, outputs=state.job.search.outputs))
    for strategy in strategies:
        if not strategy.time_share:
            strategy.propose()
    met = budget.allowed is None and any(state.constraint_ratio(one) <= 1 for one in state.candidates)
    if (met and not budget.compute) or evaluator.units_left < constants.LEAST_CUTTING_UNITS:
        return
    # Where a first stage would get only a few steps of training, one model makes better use of the time.
    thorough = state.named or evaluator.units_left > constants.SEVERAL_FIRST_STAGES_UNITS
    affordable = thorough or evaluator.units_left > constants.ONE_FIRST_STAGE_UNITS
    trainers = [
        one for one in strategies if one.trains_first_stage and CASCADE in state.levers and affordable
    ]
    remaining = sum(one.time_share for one in strategies) + constants.FIRST_STAGE_TIME * len(trainers)
    for strategy in strategies:
        if strategy.time_share:
            with evaluator.limited_to(strategy.time_share / remaining):
                strategy.propose()
            remaining -= strategy.time_share
    for place, strategy in enumerate(trainers):
        with evaluator.limited_to(1 / (len(trainers) - place)):
            strategy.propose_first_stage(thorough)
    if CASCADE in state.levers and evaluator.seconds_left > 0:
        cascades.compose(state)


def finalists(state: SearchState) -> list[Proposal]:
    """Those for the final check, in order: the best that should pass, a safer one, and the uncut ones."""
    budget = state.budget
    if budget.compute:
        return [one.proposal for one in state.candidates if one.proposal.is_cut]
    ranked = sorted(
        (one for one in state.candidates if one.speedup >= 1),
        key=lambda one: (
            -state.named * one.proposal.adaptive_levers,
            float(budget.cost(one.speedup, one.divergence)),
        ),
    )
    sound = [one for one in ranked if one.keeps_classes]
    fitting = [one for one in sound if state.constraint_ratio(one) <= 1]
    chosen = [*fitting[:1], *[one for one in fitting[1:] if _is_safer(state, one, fitting[0])][:1]]
    if budget.allowed is None:
        # One that only lacks the margin may still pass.
        near = sorted((one for one in sound if state.constraint_ratio(one) < 1.1), key=state.constraint_ratio)
        return [one.proposal for one in chosen or near[:1]]
    # A forecast can be wrong, so plain int8 is put to the check whatever was expected of it.
    uncut = [one for one in ranked if not one.proposal.is_cut]
    proposals = [one.proposal for one in ranked if one in (*chosen, *uncut[:1], *uncut[-2:])]
    if not any(one.models == (state.uncut,) for one in proposals):
        proposals.append(Proposal((state.uncut,)))
    return [*proposals, Proposal((state.uncut,), exact=True)]


def _is_safer(state: SearchState, other: Candidate, best: Candidate) -> bool:
    if best.is_cascade:
        return other.budget_used <= 0.75 * best.budget_used
    if state.budget.allowed is None:
        return state.constraint_ratio(other) < state.constraint_ratio(best)
    # Divergence is the quieter sign of which of two models keeps more quality.
    return other.divergence <= state.budget.fallback_ratio * best.divergence
