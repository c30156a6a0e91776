"""The search: each strategy proposes in its share of the time."""

import warnings
from collections.abc import Sequence

from lissom.errors import first_line
from lissom.search import constants
from lissom.search.cascades import Composer
from lissom.search.state import CASCADE, SearchState, Strategy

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
        strategy.propose_quickly()
        met = budget.allowed is None and any(state.constraint_ratio(one) <= 1 for one in state.candidates)
        if met and not budget.compute:
            return
    evaluator.expect(_expected_ms(state))
    if evaluator.units_left < constants.LEAST_CUTTING_UNITS:
        return
    # Where a first stage would get only a few steps of training, one model makes better use of the time.
    thorough = state.named or evaluator.units_left > constants.SEVERAL_FIRST_STAGES_UNITS
    affordable = thorough or evaluator.units_left > constants.ONE_FIRST_STAGE_UNITS

    def trainers() -> list[Strategy]:
        return [
            one for one in strategies if CASCADE in state.levers and affordable and one.trains_first_stage
        ]

    remaining = sum(one.time_share for one in strategies)
    for strategy in (one for one in strategies if one.time_share):
        later = constants.FIRST_STAGE_TIME * len(trainers())
        with evaluator.limited_to(strategy.time_share / (remaining + later)):
            strategy.propose()
        remaining -= strategy.time_share
        evaluator.expect(_expected_ms(state))
        if strategy.replaces and not _cuts_may_pay(state):
            evaluator.note("Left the original uncut, since little of the time is spent in it")
            return
    for place, strategy in enumerate(last := trainers()):
        with evaluator.limited_to(1 / (len(last) - place)):
            strategy.propose_first_stage(thorough)


def _expected_ms(state: SearchState) -> float:
    return min(Composer(state).best_ms(), state.ms_to_beat) if CASCADE in state.levers else state.ms_to_beat


def _cuts_may_pay(state: SearchState) -> bool:
    """Whether even a faithful cut of the original would make the best cascade much faster."""
    if CASCADE not in state.levers or state.named:
        return True
    composer, uncut = Composer(state), state.finished_uncut
    with_cut = composer.best_ms((uncut.outputs, uncut.split, constants.USUAL_CUT * uncut.ms))
    return constants.CUT_GAIN * with_cut < composer.best_ms()
