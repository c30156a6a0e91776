"""Picks from a search space, with its predictions corrected by one model that was really measured."""

from dataclasses import dataclass

import numpy as np

from lissom.search import constants
from lissom.search.budget import Budget
from lissom.search.job import Job
from lissom.search.shapes.space import Config, LeverWeights, SearchSpace


@dataclass(frozen=True)
class Observation:
    """A configuration as the search space predicts it, and its time and budget used as they turned out."""

    config: Config
    ms: float
    budget_used: float
    finished: bool = True  # whether the model was distilled and rounded, or only cut


@dataclass(frozen=True)
class Chooser:
    job: Job
    budget: Budget

    def budget_used(self, weights: LeverWeights, observed: Observation, divergence: np.ndarray) -> np.ndarray:
        """The share that models of this predicted divergence are expected to use."""
        anchor = float(weights.divergence(observed.config.by_lever))
        # Rounding and training leave a little divergence even where nothing is cut.
        floor = 0.05 * anchor * observed.finished + 1e-12
        return observed.budget_used * ((divergence + floor) / (anchor + floor)) ** self.job.metric.power

    def choose(
        self, space: SearchSpace, observed: Observation, limit: float, among: np.ndarray | bool = True
    ) -> tuple[Config, float]:
        """The best configuration whose expected constraint ratio is within `limit`, and its cost.

        If there is none: the nearest, at an infinite cost.
        """
        used = self.budget_used(space.weights, observed, space.divergence)
        speedup = self.job.baseline.upstream_ms / (space.ms * observed.ms / observed.config.ms)
        ratios = self.budget.constraint_ratio(speedup, space.parameters / self.job.parameters, used)
        near = space.ms * constants.LONGEST_STEP >= observed.config.ms if self.budget.allowed else True
        ratios = np.where(among & near, ratios, np.inf)
        costs = np.where(ratios <= limit, self.budget.cost(speedup, space.divergence), np.inf)
        index = int(costs.argmin() if np.isfinite(costs).any() else ratios.argmin())
        return space.config(index), float(costs[index])

    def rival(self, space: SearchSpace, first: Config) -> Config:
        """The configuration of another space that can fairly be compared with `first`."""
        if self.budget.allowed is None:
            return self.choose(space, Observation(first, first.ms, 0), 1)[0]
        return at_most(space, first.ms)

    def refuse_out_of_reach(self, space: SearchSpace) -> None:
        fastest = self.job.baseline.upstream_ms / space.ms.min()
        self.budget.refuse_out_of_reach(fastest, space.parameters.min() / self.job.parameters)


def at_most(space: SearchSpace, ms: float) -> Config:
    """The least divergent configuration that takes no longer than this, or else the fastest."""
    return space.config(int(np.where(space.ms <= max(ms, space.ms.min()), space.divergence, np.inf).argmin()))


def reweighted(
    weights: LeverWeights, before: Observation, now: Observation, power: float
) -> LeverWeights | None:
    """If a turn to another lever broke the budget: weights under which that would have been predicted."""
    by_lever = np.stack([before.config.by_lever, now.config.by_lever])
    old, new = (by_lever * weights).argmax(1)
    if old == new or not before.budget_used <= 1 < now.budget_used:
        return None
    for factor in np.geomspace(1, 100, 40):
        raised = LeverWeights(*(weight * factor ** (lever == new) for lever, weight in enumerate(weights)))
        anchor, divergence = raised.divergence(by_lever)
        if before.budget_used * (divergence / (anchor + 1e-12)) ** power >= now.budget_used:
            break
    return raised
