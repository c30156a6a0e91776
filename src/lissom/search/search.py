"""The search: each strategy proposes in its share of the time."""

import warnings
from collections.abc import Sequence

from lissom.errors import first_line
from lissom.search import constants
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
