"""Picking from a menu, with its guesses corrected by one model that was really measured."""

from dataclasses import dataclass

import numpy as np

from lissom.errors import BudgetError
from lissom.slimming.goal import Goal
from lissom.slimming.job import Job
from lissom.slimming.menu import Menu, Option


@dataclass(frozen=True)
class Calibration:
    """An option as the menu has it, and its time and strain as they turned out."""

    option: Option
    ms: float
    strain: float


@dataclass(frozen=True)
class Chooser:
    job: Job
    goal: Goal

    def choose(
        self, menu: Menu, known: Calibration, limit: float, among: np.ndarray | bool = True
    ) -> tuple[Option, float]:
        """The best option whose expected pressure is within `limit`, and its cost.

        If there is none: the nearest, at an infinite cost.
        """
        # Rounding and training leave a little divergence even where nothing is cut.
        anchor = float(menu.mix.divergence(known.option.harms))
        floor = 0.05 * anchor + 1e-12
        strain = known.strain * ((menu.divergence + floor) / (anchor + floor)) ** self.job.judge.power
        speedup = self.job.baseline.upstream_ms / (menu.ms * known.ms / known.option.ms)
        size = menu.parameters / self.job.encoder.parameter_count
        pressure = np.where(among, self.goal.pressure(speedup, size, strain), np.inf)
        costs = np.where(pressure <= limit, self.goal.cost(speedup, menu.divergence), np.inf)
        index = int(costs.argmin() if np.isfinite(costs).any() else pressure.argmin())
        return menu.option(index), float(costs[index])

    def rival(self, menu: Menu, first: Option) -> Option:
        """The option of another menu that can fairly be compared with `first`."""
        if self.goal.allowed is None:
            return self.choose(menu, Calibration(first, first.ms, 0), 1)[0]
        return at_most(menu, first.ms)

    def refuse_out_of_reach(self, menu: Menu) -> None:
        speedup, size = self.goal.speedup, self.goal.size
        fastest = self.job.baseline.upstream_ms / menu.ms.min()
        smallest = menu.parameters.min() / self.job.encoder.parameter_count
        if speedup and speedup > fastest:
            raise BudgetError(
                f"--speedup {speedup:g} is out of reach: the most is about {fastest:.0f}x; ask for less"
            )
        if size and size < smallest:
            raise BudgetError(
                f"--size {size:g} is out of reach: the deepest cut leaves {smallest:.3f}; ask for more"
            )


def at_most(menu: Menu, ms: float) -> Option:
    """The least harmful option that takes no longer than this, or else the fastest."""
    return menu.option(int(np.where(menu.ms <= max(ms, menu.ms.min()), menu.divergence, np.inf).argmin()))
