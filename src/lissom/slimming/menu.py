"""Every combination of the levers, with its expected time, size and harm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lissom.nn import EncoderSpec, LayerSpec
from lissom.slimming import cost
from lissom.slimming.plan import Shape
from lissom.slimming.resolution import coarser_grids
from lissom.slimming.survey import TOKEN_STYLES, Survey
from lissom.slimming.tokens import Schedule, with_counts, without_unused

RESOLUTION, TOKENS, WIDTH = range(3)

_STRENGTHS = np.arange(0.2, 6.1, 0.2)
_PRICES = 64
# Kernels work in tiles, and a width that does not fill them can be slower than a wider one.
_TILE = 64
# Harms compound: together they are worse than their sum, if not as bad as errors that all point one way.
_COMPOUNDING = 0.75


def combined(harms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The divergence (...) of levers used together, from the harm of each (..., 3) and how much of it lasts."""
    return ((harms * weights) ** _COMPOUNDING).sum(-1) ** (1 / _COMPOUNDING)


@dataclass(frozen=True)
class Dish:
    """One combination."""

    shape: Shape
    ms: float
    harms: np.ndarray  # (3,) by lever


class Menu:
    """The shapes that a model of the `parent` shape can be cut to. Token counts are free to rise again."""

    def __init__(
        self, original: EncoderSpec, parent: Shape, survey: Survey, time: cost.TimeModel, by_size: bool
    ) -> None:
        self._original, self._parent = original, parent
        most = cost.units_of(parent.applied_to(original))
        self._settings: list[tuple[tuple[int, int], Schedule]] = list(self._grids_and_schedules())
        choices = [self._choices(harm, units) for harm, units in zip(survey.units, most, strict=True)]
        prices = self._prices(survey)
        rows = []
        for grid, schedule in self._settings:
            spec = self._shape(grid, schedule, most).applied_to(original)
            ms, size = time(spec), cost.parameters(spec)
            tariff = size if by_size else ms
            # At each price, every sublayer keeps the units whose worth covers their share of the cost.
            bills = prices[:, None] * tariff.per_unit / tariff(cost.units_of(original))
            units = np.stack(
                [
                    counts[(harm[counts] + bill[:, None] * counts).argmin(1)]
                    for harm, counts, bill in zip(survey.units, choices, bills.T, strict=True)
                ],
                axis=1,
            )
            harms = np.empty((len(prices), 3))
            harms[:, RESOLUTION] = survey.resolution(math.log(original.stem.patches / spec.stem.patches))
            harms[:, TOKENS] = survey.tokens[schedule.merge, schedule.stride](schedule.strength)
            harms[:, WIDTH] = sum(harm[counts] for harm, counts in zip(survey.units, units.T, strict=True))
            rows.append((units, ms(units), size(units), harms))
        self._units, self.ms, self.parameters, self.harms = (
            np.concatenate(column) for column in zip(*rows, strict=True)
        )
        # Whether only token counts differ from the parent's: those need no new training.
        same_grid = np.repeat([grid == parent.grid for grid, _ in self._settings], len(prices))
        self.same_weights = same_grid & (self._units == most).all(1)

    def _grids_and_schedules(self) -> Iterator[tuple[tuple[int, int], Schedule]]:
        schedules = [
            Schedule(),
            *(Schedule(s, *style) for style in TOKEN_STYLES for s in _STRENGTHS.tolist()),
        ]
        for grid in coarser_grids(self._original.stem):
            if grid <= self._parent.grid:
                yield from ((grid, schedule) for schedule in schedules)

    @staticmethod
    def _choices(harm: np.ndarray, most: int) -> np.ndarray:
        """Unit counts, the largest first so that a tie keeps more."""
        full = len(harm) - 1
        step = _TILE if full >= 8 * _TILE else 1 if full <= 32 else 8
        return np.array([most, *reversed(range(0, most, step))])

    @staticmethod
    def _prices(survey: Survey) -> np.ndarray:
        """From one at which nothing is cut to one at which nearly everything is."""
        typical = sum(harm[len(harm) // 2] for harm in survey.units if len(harm) > 1) + 1e-30
        return typical * np.concatenate([[0], np.geomspace(0.02, 100, _PRICES - 3), [1e3, 1e6]])

    def _shape(self, grid: tuple[int, int], schedule: Schedule, units: np.ndarray) -> Shape:
        original, patches = self._original, grid[0] * grid[1]
        layers = [LayerSpec(heads, neurons) for heads, neurons in units.reshape(-1, 2).tolist()]
        # An original that already reduces its tokens goes on doing at least that.
        own = [
            math.ceil((left - original.stem.prefix) * patches / original.stem.patches)
            for _, left in original.flow
        ]
        counts = np.minimum(schedule.counts(patches, len(layers)), own).tolist()
        return Shape(
            grid, without_unused(with_counts(layers, patches, counts, schedule.merge), original.readout)
        )

    def dish(self, index: int) -> Dish:
        grid, schedule = self._settings[index // _PRICES]
        return Dish(self._shape(grid, schedule, self._units[index]), float(self.ms[index]), self.harms[index])
