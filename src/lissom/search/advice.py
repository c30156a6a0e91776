"""Says what held a result's speed back, and what more data or minutes would probably buy."""

from lissom.metrics import bounds
from lissom.search import constants
from lissom.search.cascades import Composer
from lissom.search.certification import Certified
from lissom.search.state import CASCADE, SearchState

_MORE = 4
# A gain or a shortfall under this is within the noise of a search.
_WORTH_SAYING = 1.1


def too_few_inputs(state: SearchState) -> str | None:
    """If not even a model that changes nothing could be certified."""
    budget, job = state.budget, state.job
    if min(len(job.search.pool), len(job.check.pool)) < constants.MIN_INPUTS / 4 and budget.allowed is None:
        return f"Nothing was cut: it takes {constants.MIN_INPUTS} inputs to check a cut; give hundreds."
    if budget.allowed is None or (budget.room() > 0 and len(job.search.pool) >= constants.MIN_INPUTS / 4):
        return None
    if not budget.allowed:
        return "Nothing was cut: no number of inputs shows that nothing at all is lost. Loosen the budget."
    needed = max(bounds.inputs_needed(budget.allowed, budget.confidence, 1), constants.MIN_INPUTS)
    more = "more --minutes to read more" if job.short_of_time else f"{1.5 * needed:,.0f} or more in all"
    return (
        f"Nothing was cut: this budget takes a check of about {needed:,.0f} independent inputs, and "
        f"this one has {budget.checked_on:,}. Give {more}, or loosen the budget."
    )


def limits(state: SearchState, certified: Certified) -> list[str]:
    budget, evaluator = state.budget, state.evaluator
    found = ["The models that the search made: the fastest of them was certified."]
    if certified.failure:
        found = [f"The bound: the next faster model {certified.failure[1]}."]
        if CASCADE in state.levers:
            composer = Composer(state)
            gain = composer.best_ms() / composer.best_ms(changes=budget.bearable_changes(_MORE))
        else:
            gain = (budget.room(_MORE) / budget.room()) ** (1 / state.job.metric.power / constants.ELASTICITY)
        more = f"make it about {gain:.1f}x as fast" if gain >= _WORTH_SAYING else "buy little"
        found.append(f"Four times the inputs in the check would probably {more}.")
    if evaluator.steps_wanted > _WORTH_SAYING * evaluator.steps_afforded:
        share = evaluator.steps_afforded / evaluator.steps_wanted
        return [
            *found,
            f"There was time for {share:.0%} of the training, so more --minutes would probably help.",
        ]
    return [*found, "More --minutes would probably buy little."] if evaluator.steps_wanted else found
