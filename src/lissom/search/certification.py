"""Certifies finalists by fixed-sequence testing, as in Learn then Test (Angelopoulos et al.).

They are ordered from the safest to the fastest before the check's inputs are seen, and tested until one
fails. Then the chance that any which passed is over the budget is no more than that of a single test.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from lissom.compress.compressor import Split
from lissom.runtime.graph import has_gates
from lissom.search import constants
from lissom.search.candidate import Finalist, Proposal
from lissom.search.cascades import Composer
from lissom.search.stage_budget import StageBudget
from lissom.search.state import CASCADE, SearchState

# Of the certified finalists, counted from the fastest, those that are saved in turn until one passes.
_RETREAT = (0, 1, 3)


class Certified(NamedTuple):
    passed: list[Finalist]  # in the order of testing, without those that gave up a class
    failure: tuple[Finalist, str] | None  # the one that ended the sequence, and why


class Choice(NamedTuple):
    """What to save and check, in order."""

    finalists: list[Finalist]
    proposals: list[Proposal]  # theirs, and with a budget on quality the original in full precision
    certified: Certified | None = None


def choose(state: SearchState) -> Choice:
    budget = state.budget
    if budget.allowed is None:
        finalists = _by_speed_or_size(state)
        return Choice(finalists, [one.proposal for one in finalists])
    original = Proposal((state.uncut,), exact=True)
    if not state.candidates:
        return Choice([], [original])
    certified = certify(sequence(state), state.evaluator.check_answers(state.candidates[0]), budget)
    finalists = _to_save(certified)
    return Choice(finalists, [*(one.proposal for one in finalists), original], certified)


def _front(finalists: Iterable[Finalist]) -> list[Finalist]:
    """From the safest, those that are faster than all before them; a cascade, by enough for a test."""
    front: list[Finalist] = []
    for one in sorted(finalists, key=lambda one: (one.risk, one.ms)):
        if not front or one.ms * (constants.THRESHOLD_GAIN if one.thresholds else 1) < front[-1].ms:
            front.append(one)
    return front


def sequence(state: SearchState) -> list[Finalist]:
    """It starts with the uncut model, and knows nothing of the check's inputs."""
    uncut, *others = state.candidates
    if CASCADE in state.levers:
        composer = Composer(state)
        found, target = composer.finalists(), composer.target
    else:
        sound = (one for one in others if one.keeps_classes)
        found, target = [Finalist((one,), (), one.ms, one.budget_used) for one in sound], 1
    # However a forecast ranks them, plain int8 is tested before any cut if it is well within the budget.
    plain = [
        one
        for one in found
        if one.risk <= constants.PLAINLY_SAFE * target and not any(own.model.is_cut for own in one.stages)
    ]
    first = _front([Finalist((uncut,), (), uncut.ms, -1), *plain])
    wanted = max(
        (one.proposal.adaptive_levers for one in found if state.named and one.risk <= target), default=0
    )
    later = _front(one for one in found if one not in first and one.proposal.adaptive_levers >= wanted)
    return [*first, *(one for one in later if wanted or one.ms < first[-1].ms)]


def certify(
    finalists: Iterable[Finalist],
    answers: Callable[[Finalist], Sequence[tuple[Tensor, Split]]],
    budget: StageBudget,
) -> Certified:
    """`answers` gives a finalist's outputs for each check, with its split."""
    passed: list[Finalist] = []
    for finalist in finalists:
        quality = budget.bounded(answers(finalist))
        if reason := budget.unproven(quality):
            return Certified(passed, (finalist, reason))
        passed += [] if budget.lost_classes(quality) else [finalist]
    return Certified(passed, None)


def _to_save(certified: Certified) -> list[Finalist]:
    """The last that passed; and a few safer ones, in case rounding tips it once it is saved."""
    passed = certified.passed[::-1]
    chosen = {*(passed[place] for place in _RETREAT if place < len(passed))}
    return [one for one in passed if one in chosen or not one.proposal.is_cut]


def _by_speed_or_size(state: SearchState) -> list[Finalist]:
    """With no budget on quality to certify: the best that should pass, and one with more to spare."""
    if state.budget.compute:
        chosen = [one for one in state.candidates if one.model.is_cut]
    else:
        sound = [one for one in state.candidates if one.speedup >= 1 and one.keeps_classes]
        sound.sort(key=lambda one: (-state.named * has_gates(one.model.module), one.divergence))
        ratio = state.constraint_ratio
        fitting = [one for one in sound if ratio(one) <= 1]
        safer = [one for one in fitting if ratio(one) < ratio(fitting[0])]
        # One that only lacks the margin may still pass.
        near = sorted((one for one in sound if ratio(one) < 1.1), key=ratio)
        chosen = [*fitting[:1], *safer[:1]] or near[:1]
    return [Finalist((one,), (), one.ms, one.divergence) for one in chosen]
