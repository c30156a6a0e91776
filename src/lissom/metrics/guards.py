"""Guards against losing one class, and against labels that say nothing."""

import math
from collections.abc import Collection

from lissom.results import ClassScore, Quality

# A class with fewer inputs than this in the final check is named as unchecked.
MIN_CLASS_INPUTS = 3
# Above this accuracy the original has probably seen the inputs, so every changed answer counts as lost.
SATURATED = 99.0


def counted_loss(quality: Quality) -> float:
    """The points that count against a budget."""
    if quality.measure == "accuracy" and quality.original >= SATURATED:
        return max(quality.loss.value, 100 - quality.agreement.value)
    return quality.loss.value


def collapsed(quality: Quality, allowed: float, protected: Collection[str] = ()) -> list[str]:
    """The classes that lost far more than `allowed` points explain; if protected, any more at all."""

    def tolerance(row: ClassScore) -> float:
        share = allowed / 100 * row.inputs
        if row.name in protected:
            return share + 1e-9
        if row.original < MIN_CLASS_INPUTS:
            return math.inf
        return min(2 * share + 0.6 * math.sqrt(row.inputs), 0.75 * row.original)

    return [row.name for row in quality.classes if row.original - row.slimmed > tolerance(row)]


def near_chance(accuracy: float, classes: int) -> bool:
    chance = 100 / classes
    return accuracy < chance + 0.1 * (100 - chance)
