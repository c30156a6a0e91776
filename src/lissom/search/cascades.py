"""Composes cascades: which candidates go in a row, and the margins at which each is trusted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy import optimize, special
from torch import Tensor

from lissom.compress.compressor import Split
from lissom.metrics.margins import margin
from lissom.metrics.metric import Truth
from lissom.metrics.ranking import Reranker
from lissom.runtime.cascade import composed
from lissom.runtime.graph import has_gates
from lissom.search import constants
from lissom.search.candidate import Candidate, Finalist
from lissom.search.state import SearchState

# The shares of all inputs whose margins are tried as a stage's threshold.
_UNSURE = np.array([0, 0.5, 1, 2, 3, 4.5, 6, 8, 10, 12.5, 15, 18, 21, 25, 30, 35, 40, 50, 60, 75]) / 100
# The changed answers of a sequence's finalists, as multiples of what should be certified.
_RISKS = np.geomspace(0.04, 4, 41)


def flip_chances(margins: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """The chance (N,) that an answer with each margin is not the original's, by a logistic curve.

    A threshold that was set by counting would sit just above the last flip in the sample, and be too low.
    """
    x = margins / max(float(np.median(margins)), 1e-9)

    def loss(fit: np.ndarray) -> float:
        logits = fit[0] - np.exp(fit[1]) * x
        # A near-tie is about a coin's toss; and with few flips to go by, the curve must not fall too steeply.
        return float((np.logaddexp(0, logits) - flipped * logits).sum() + fit[0] ** 2 + 0.05 * fit[1] ** 2)

    level, slope = optimize.minimize(loss, [0, 1.5], bounds=[(-5, 5), (-3, 10)]).x
    return special.expit(level - np.exp(slope) * x)


def _changes(state: SearchState, outputs: Tensor, wanted: Tensor) -> np.ndarray:
    """(N,) 1 for an answer that is not the original's; and for a text, the share of its entities."""
    return state.job.metric.losses(outputs, Truth(wanted))


@dataclass(frozen=True, eq=False)
class Profile:
    """How a model would do as a stage, on the search split."""

    ms: float
    thresholds: np.ndarray  # (T,)
    unsure: np.ndarray  # (T, N) under each
    flips: np.ndarray  # (N,) the chance that each answer is not the original's, or what it costs a ranking
    candidate: Candidate | None = None

    @classmethod
    def of(
        cls, state: SearchState, outputs: Tensor, split: Split, ms: float, candidate: Candidate | None = None
    ) -> Profile:
        job = state.job
        margins = margin(job.original.task, outputs.numpy()).clip(max=1e30)
        thresholds = np.quantile(margins, _UNSURE) * (_UNSURE > 0)
        if isinstance(job.metric, Reranker):
            flips = job.metric.losses_alone(outputs, split.truth)
        else:
            changes = _changes(state, outputs, split.outputs)
            expected = flip_chances(margins, changes > 0) * (changes.sum() + 1) / ((changes > 0).sum() + 1)
            # Flips with a wide margin are beyond the curve, so those that were seen count too.
            flips = (expected + changes) / 2 * (outputs is not split.outputs)
        unsure = (margins < thresholds[:, None]).astype(np.float32)
        return cls(ms, thresholds, unsure, flips.astype(np.float32), candidate)


class Chain:
    """Stages in a row, with the time and the percent of changed answers at every choice of thresholds.

    An input that is passed on alone takes `lone_cost` times its share of a full batch.
    """

    def __init__(self, stages: Sequence[Profile], lone_cost: float) -> None:
        self.stages, count = stages, len(stages[0].flips)
        self.ms, self.changes, reached = np.zeros(1), np.zeros(1), np.ones((1, count), np.float32)

        def cost(share: np.ndarray, stage: Profile) -> np.ndarray:
            return stage.ms * share * (1 + (lone_cost - 1) * (1 - share))

        self.ms += stages[0].ms
        for stage, following in pairwise(stages):
            changes = reached @ ((1 - stage.unsure) * stage.flips).T
            self.ms = (self.ms[:, None] + cost(reached @ stage.unsure.T / count, following)).ravel()
            if following is stages[-1]:
                changes += reached @ (stage.unsure * following.flips).T
            else:
                reached = (reached[:, None] * stage.unsure).reshape(-1, count)
            self.changes = (self.changes[:, None] + 100 * changes / count).ravel()
        if len(stages) == 1:
            self.changes += 100 * stages[0].flips.mean()
        # (choices, stages - 1) places in `_UNSURE`
        self._choices = (
            np.indices([len(_UNSURE)] * (len(stages) - 1)).reshape(len(stages) - 1, len(self.ms)).T
        )

    def ms_at(self, changes: float, otherwise: float) -> float:
        return float(self.ms.min(initial=otherwise, where=self.changes <= changes))

    def path(self, target: float) -> Iterator[Finalist]:
        """The fastest choice at each risk. From the `target` outwards, so thresholds move one way."""
        risks = _RISKS * target
        for direction, own in ((1, risks[risks <= target][::-1]), (-1, risks[risks > target])):
            allowed = np.ones(len(self.ms), bool)
            for risk in (target, *own):
                if (fitting := allowed & (self.changes <= risk)).any():
                    place = int(np.where(fitting, self.ms, np.inf).argmin())
                    allowed = (direction * (self._choices - self._choices[place]) >= 0).all(1)
                    yield self.finalist(place)

    def finalist(self, place: int) -> Finalist:
        thresholds = [
            float(one.thresholds[at]) for one, at in zip(self.stages, self._choices[place], strict=False)
        ]
        # Nothing reaches the stages after one that passes nothing on.
        used = [*thresholds, 0].index(0)
        stages = tuple(one.candidate for one in self.stages[: used + 1] if one.candidate)
        return Finalist(stages, tuple(thresholds[:used]), float(self.ms[place]), float(self.changes[place]))


class Composer:
    """The cascades that the candidates so far can make."""

    def __init__(self, state: SearchState) -> None:
        self._state, self.target = state, max(state.budget.bearable_changes(), 1e-3)
        profiles = [Profile.of(state, one.outputs, one.split, one.ms, one) for one in state.candidates]
        self._original, *self._others = profiles

    def _chain(self, *stages: Profile) -> Chain:
        return Chain(stages, self._state.job.baseline.lone_cost)

    def _chains(self, required: Profile | None = None) -> Iterator[Chain]:
        # One that is both slower and less faithful than another is no use as a stage.
        useful = [
            one
            for one in self._others
            if not any(
                other.ms < one.ms and other.flips.sum() < 0.8 * one.flips.sum() for other in self._others
            )
            or (self._state.named and one.candidate and has_gates(one.candidate.model.module))
        ]
        useful = sorted([*useful, required] if required else useful, key=lambda one: one.ms)
        end = [self._original] * self._state.budget.backed
        for count in range(1, constants.MOST_STAGES):
            for stages in combinations(useful, count):
                spaced = all(constants.STAGE_RATIO * one.ms < later.ms for one, later in pairwise(stages))
                if spaced and (not required or required in stages):
                    yield self._chain(*stages, *end)

    def _expected_ms(self, chain: Chain, target: float) -> float:
        """The final check may stop before the target, or go beyond it."""
        times = [chain.ms_at(share * target, 2 * self._original.ms) for share in (0.5, 1, 1, 1.5)]
        return float(np.exp(np.log(times).mean())) * (1 + constants.STAGE_GAIN * len(chain.stages))

    def best_ms(
        self, stage: tuple[Tensor, Split, float] | None = None, changes: float | None = None
    ) -> float:
        """The time to expect of the best cascade, or of the best with a `stage` (outputs, split, ms)."""
        required = Profile.of(self._state, *stage) if stage else None
        each = (self._expected_ms(chain, changes or self.target) for chain in self._chains(required))
        return min(each, default=self._original.ms)

    def finalists(self) -> list[Finalist]:
        """Each candidate alone; the best chain at each risk; and plain int8 before the original."""
        state, chains = self._state, list(self._chains())
        found = [self._chain(one).finalist(0) for one in (self._original, *self._others)]
        found = [one for one in found if one.stages[0].keeps_classes]

        def cost(chain: Chain) -> tuple[int, float]:
            return -state.named * chain.finalist(-1).proposal.adaptive_levers, self._expected_ms(
                chain, self.target
            )

        plain = [
            one
            for one in chains
            if not any(own.candidate and own.candidate.model.is_cut for own in one.stages)
        ]
        for chain in {min(own, key=cost) for own in (chains, plain) if own}:
            found += [one for one in chain.path(self.target) if one.thresholds and self._keeps_classes(one)]
        return found

    def _keeps_classes(self, finalist: Finalist) -> bool:
        state, task = self._state, self._state.job.original.task
        for place, wanted in enumerate(state.evaluator.rare_answers):
            views = composed(task, [one.rare_outputs[place] for one in finalist.stages], finalist.thresholds)
            if _changes(state, views, wanted).mean() > constants.RARE_CHANGES:
                return False
        return not state.budget.lost_classes(state.budget.assess(*finalist.steered(task)))
