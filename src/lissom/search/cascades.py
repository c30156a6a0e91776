"""Composes cascades: a first stage that is too cheap to trust alone, and the margin at which to trust it."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from lissom.metrics.margins import margin
from lissom.search import constants
from lissom.search.candidate import Candidate, Proposal
from lissom.search.state import SearchState

# The shares of the inputs that a first stage may pass on.
_PASSED_ON = np.linspace(0.02, 0.6, 59)


def flip_chances(margins: Tensor, flipped: Tensor) -> np.ndarray:
    """The chance (N,) that an answer with each margin is not the original's, by a logistic curve.

    A threshold that was set by counting would sit just above the last flip in the sample, and be too low.
    """
    x, y = (margins / margins.median().clamp_min(1e-9)).numpy().astype(float), flipped.numpy()

    def loss(fit: np.ndarray) -> float:
        logits = fit[0] - fit[1] * x
        # A near-tie is about a coin's toss; and with few flips to go by, the curve must not fall too steeply.
        return float((np.logaddexp(0, logits) - y * logits).sum() + fit[0] ** 2 + 0.01 * fit[1] ** 2)

    level, slope = optimize.minimize(loss, [0, 4]).x
    return special.expit(level - slope * x)


@dataclass(frozen=True)
class Pairing:
    """A first stage before a stronger candidate, as they are expected to do together."""

    strong: Candidate
    threshold: float
    budget_used: float
    ms: float


def best_pairing(
    state: SearchState, outputs: Tensor, ms: float, limit: float = constants.AIM, lowest: float = 0
) -> Pairing | None:
    """The fastest pairing of a first stage that has these `outputs` on the search split.

    It uses at most `limit` of the budget, and no threshold is under the `lowest`.
    """
    task, split = state.job.original.task, state.job.search
    stronger = [
        one for one in state.candidates if one.ms > ms and one.budget_used < limit and not one.is_cascade
    ]
    if not stronger:
        return None
    margins, wanted = margin(task, outputs), split.outputs
    flipped = (
        outputs.argmax(1) != wanted.argmax(1) if task == "classes" else ((outputs > 0) != (wanted > 0)).any(1)
    )
    chances, thresholds = flip_chances(margins, flipped), np.quantile(margins.numpy(), _PASSED_ON).tolist()

    def paired(strong: Candidate) -> Pairing | None:
        for share, threshold in zip(_PASSED_ON, thresholds, strict=True):
            if threshold < lowest:
                continue
            unsure = margins < threshold
            # Flips with a wide margin are beyond the curve, so those that were seen count too.
            expected, seen = chances[~unsure.numpy()].sum(), int(flipped[~unsure].sum())
            flips = 100 * (2 * expected + max(expected, seen)) / 3 / len(margins)
            used = state.budget.used_by(torch.where(unsure[:, None], strong.outputs, wanted), split, flips)
            if used <= limit:
                return Pairing(strong, threshold, used, ms + share * constants.SMALL_BATCH_COST * strong.ms)
        return None

    return min(filter(None, map(paired, stronger)), key=lambda pairing: pairing.ms, default=None)


def compose(state: SearchState) -> None:
    """Adds the best two candidates in a row, if they may pay; and a more cautious pair, to fall back on."""
    pairs = [
        (pairing, one) for one in state.candidates if (pairing := best_pairing(state, one.outputs, one.ms))
    ]
    if not pairs:
        return
    best, first = min(pairs, key=lambda pair: pair[0].ms)
    if not state.named and best.ms > 1.05 * state.ms_to_beat:
        return
    lowest = constants.SAFER_THRESHOLD * best.threshold
    safer = best_pairing(state, first.outputs, first.ms, state.budget.fallback_ratio, lowest)
    for pairing in filter(None, (best, safer)):
        later = pairing.strong.proposal
        proposal = Proposal((*first.proposal.models, *later.models), (pairing.threshold, *later.thresholds))
        state.candidates.append(state.evaluator.evaluate_cascade(proposal, pairing.ms, pairing.budget_used))
