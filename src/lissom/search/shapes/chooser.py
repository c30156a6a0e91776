"""Picking from a space, with its guesses corrected by one model that was really measured."""

from dataclasses import dataclass

import numpy as np

from lissom.errors import BudgetError
from lissom.search.budget import Goal
from lissom.search.job import Job
from lissom.search.shapes.space import Config, SearchSpace


@dataclass(frozen=True)
class Calibration:
    """An option as the space has it, and its time and budget_used as they turned out."""

    option: Config
    ms: float
    budget_used: float


@dataclass(frozen=True)
class Chooser:
    job: Job
    goal: Goal

    def choose(
        self, space: SearchSpace, known: Calibration, limit: float, among: np.ndarray | bool = True
    ) -> tuple[Config, float]:
        """The best option whose expected pressure is within `limit`, and its cost.

        If there is none: the nearest, at an infinite cost.
        """
        # Rounding and training leave a little divergence even where nothing is cut.
        anchor = float(space.mix.divergence(known.option.harms))
        floor = 0.05 * anchor + 1e-12
        budget_used = (
            known.budget_used * ((space.divergence + floor) / (anchor + floor)) ** self.job.metric.power
        )
        speedup = self.job.baseline.upstream_ms / (space.ms * known.ms / known.option.ms)
        size = space.parameters / self.job.encoder.parameter_count
        pressure = np.where(among, self.goal.pressure(speedup, size, budget_used), np.inf)
        costs = np.where(pressure <= limit, self.goal.cost(speedup, space.divergence), np.inf)
        index = int(costs.argmin() if np.isfinite(costs).any() else pressure.argmin())
        return space.option(index), float(costs[index])

    def rival(self, space: SearchSpace, first: Config) -> Config:
        """The option of another space that can fairly be compared with `first`."""
        if self.goal.allowed is None:
            return self.choose(space, Calibration(first, first.ms, 0), 1)[0]
        return at_most(space, first.ms)

    def refuse_out_of_reach(self, space: SearchSpace) -> None:
        speedup, size = self.goal.speedup, self.goal.size
        fastest = self.job.baseline.upstream_ms / space.ms.min()
        smallest = space.parameters.min() / self.job.encoder.parameter_count
        if speedup and speedup > fastest:
            raise BudgetError(
                f"--speedup {speedup:g} is out of reach: the most is about {fastest:.0f}x; ask for less"
            )
        if size and size < smallest:
            raise BudgetError(
                f"--size {size:g} is out of reach: the deepest cut leaves {smallest:.3f}; ask for more"
            )


def at_most(space: SearchSpace, ms: float) -> Config:
    """The least harmful option that takes no longer than this, or else the fastest."""
    return space.option(int(np.where(space.ms <= max(ms, space.ms.min()), space.divergence, np.inf).argmin()))
