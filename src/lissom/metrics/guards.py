"""Guards against losing one class, and against labels that say nothing."""

import math
from collections.abc import Collection

from lissom.results import ClassScore, Quality

# A class with fewer inputs than this in the final check is named as unchecked.
MIN_CLASS_INPUTS = 3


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


def near_chance(quality: Quality, classes: int) -> bool:
    """Whether the original does little better than a guess, or than always answering the largest class.

    Where one class is most of the data, a useful model may score under that, but then finds the others.
    """

    def near(score: float, chance: float) -> bool:
        return score < chance + 0.1 * (100 - chance)

    if quality.measure == "entity F1":
        return bool(quality.classes) and near(quality.original, 0)
    rows = quality.classes
    majority = 100 * max(row.inputs for row in rows) / quality.inputs
    balanced = 100 * sum(row.original / row.inputs for row in rows) / len(rows)
    # A class or two of one input each would say nothing.
    others = quality.inputs - max(row.inputs for row in rows) >= MIN_CLASS_INPUTS
    one_answer = others and near(quality.original, majority) and near(balanced, 100 / len(rows))
    return one_answer or near(quality.original, 100 / classes)
