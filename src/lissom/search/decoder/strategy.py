"""Chooses a language model's outlines for the budget, each by what the one before it showed."""

import math

import numpy as np

from lissom.metrics.intervals import Z
from lissom.search import constants
from lissom.search.budget import Budget
from lissom.search.decoder.evaluator import DecoderCandidate, DecoderEvaluator
from lissom.search.decoder.space import SearchSpace


def search(evaluator: DecoderEvaluator, budget: Budget) -> None:
    """Adds to the evaluator's candidates."""
    _refuse_out_of_reach(evaluator.outlines(), budget)
    _refuse_out_of_reach(space := evaluator.search_space(), budget)
    lasting, elasticity = constants.DECODER_LASTING, constants.DECODER_ELASTICITY
    for share in constants.DECODER_ATTEMPT_SHARES if budget.size is None or budget.speedup else (1.0,):
        place = _choose(space, budget, lasting, elasticity)
        tried = any(one.plan.outline == space.outlines[place] for one in evaluator.candidates)
        if (
            not place
            or tried
            or (evaluator.candidates and evaluator.seconds_left < 1.5 * evaluator.pruning_seconds)
        ):
            break
        with evaluator.limited_to(share):
            last = evaluator.evaluate(
                space.outlines[place], bool(budget.speedup), divergence=space.divergences[place]
            )
        lasting = max(_cautious_rise(last), 1e-4) / max(space.divergences[place], 1e-9)
        if last.speedup:
            elasticity = float(
                np.clip(math.log(last.speedup) / -math.log(min(space.work[place], 0.99)), 0.2, 1.5)
            )


def finalists(candidates: list[DecoderCandidate], budget: Budget) -> list[DecoderCandidate]:
    """The best that is expected to meet the budget, and one safer."""
    if budget.allowed is None:
        fitting = [one for one in candidates if (one.speedup or 1) >= 0.97 * (budget.speedup or 1)]
        return sorted(fitting, key=lambda one: one.quality.divergence)[:2]
    fitting = [one for one in candidates if _cautious_rise(one) <= math.log1p(budget.allowed / 100)]
    return sorted(fitting, key=lambda one: one.size)[:2]


def _cautious_rise(candidate: DecoderCandidate) -> float:
    """In nats a token, with room for the final check's bound and for the error of this estimate."""
    loss = candidate.quality.loss
    return math.log1p((loss.value + constants.DECODER_CAUTION * (loss.high - loss.value) / Z) / 100)


def _refuse_out_of_reach(space: SearchSpace, budget: Budget) -> None:
    budget.refuse_out_of_reach(1 / space.work.min(), space.sizes.min())


def _choose(space: SearchSpace, budget: Budget, lasting: float, elasticity: float) -> int:
    """`lasting` is the share of a divergence that distillation leaves; time falls as work ** `elasticity`."""
    if budget.allowed is not None:
        fitting = lasting * space.divergences <= 0.95 * math.log1p(budget.allowed / 100)
        return int(np.where(fitting, space.sizes + space.work, np.inf).argmin())
    speedups = space.work**-elasticity
    wanted = min(constants.SPEED_MARGIN * budget.speedup, speedups.max()) if budget.speedup else 0
    fitting = (space.sizes <= (budget.size or 1)) & (speedups >= wanted)
    return int(np.where(fitting, space.divergences, np.inf).argmin())
