"""The final evaluation: a model is saved, loaded again, and measured on inputs that steered nothing."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lissom.errors import BudgetError
from lissom.search.budget import Budget, Measured
from lissom.search.evaluator import Evaluator


class Outcome[Finalist, Check: Measured](NamedTuple):
    finalist: Finalist
    check: Check
    failures: list[tuple[Finalist, str]]  # those before it, each with a note for the summary


def first_passing[Finalist, Check: Measured](
    finalists: Iterable[Finalist],
    check: Callable[[Finalist], Check],
    describe: Callable[[Finalist], str],
    budget: Budget,
    evaluator: Evaluator,
) -> Outcome[Finalist, Check]:
    """`check` saves a finalist over the one before it, and loads it again."""
    evaluator.release_reserve()
    failures, objections = list[tuple[Finalist, str]](), list[str]()
    for finalist in finalists:
        with evaluator.traced("Saving, reloading and checking", describe(finalist)) as measured:
            objection = budget.objection(checked := check(finalist))
            measured |= {"loss": checked.quality.loss.value, "passed": float(not objection)}
        if not objection:
            return Outcome(finalist, checked, failures)
        del checked  # before the next one is loaded
        objections.append(objection)
        failures.append((finalist, f"A model ({describe(finalist)}) {objection} in the final check."))
    way_out = "ask for less" if budget.allowed is None else "loosen the budget"
    reason = f"the best one {objections[0]}" if objections else "none came close, or kept every class"
    raise BudgetError(
        f"no model was found with {budget}: {reason}; {way_out}, or give more data or --minutes"
    )
