"""What the user asked for, and whether a model meets it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lissom import quality
from lissom.data.labels import UNLABELLED
from lissom.errors import DataError, OptionError, some
from lissom.results import Measure, Quality
from lissom.slimming.job import MIN_INPUTS, Job, Split

Numbers = np.ndarray | float

# The search aims this many standard errors of the final check inside the budget.
_CAUTION = 0.5
# Timings drift, so the search aims this far past a speed-up.
_SPEED_MARGIN = 1.06


@dataclass(frozen=True)
class Request:
    """The budget options, as given."""

    max_drop: float | None = None
    min_agreement: float | None = None
    speedup: float | None = None
    size: float | None = None
    protect: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        for option, value, low, high in (
            ("max-drop", self.max_drop, 0, 100),
            ("min-agreement", self.min_agreement, 2, 100),
            ("speedup", self.speedup, 1, math.inf),
            ("size", self.size, 0.001, 1),
        ):
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise OptionError(f"--{option} must be {bounds}, not {value:g}")
        if (
            sum((self.max_drop is not None, self.min_agreement is not None, bool(self.speedup or self.size)))
            > 1
        ):
            raise OptionError("give just one of --max-drop, --min-agreement, and --speedup or --size")


@dataclass(frozen=True)
class Goal:
    """The fastest model that loses at most `allowed` points; or the best with this `speedup` and `size`."""

    measure: Measure
    allowed: float | None
    speedup: float | None
    size: float | None
    protected: tuple[str, ...]
    class_names: tuple[str, ...]
    checked_on: int

    @classmethod
    def of(cls, request: Request, job: Job) -> "Goal":
        check = job.check.pool
        labelled = int((check.labels != UNLABELLED).sum())
        by_labels = labelled >= min(MIN_INPUTS / 4, len(check)) and request.min_agreement is None
        if request.max_drop is not None and not by_labels:
            raise OptionError("--max-drop needs labels, and the data has too few; use --min-agreement")
        allowed: float | None = 1 if request.max_drop is None else request.max_drop
        if not by_labels:
            allowed = 100 - (95 if request.min_agreement is None else request.min_agreement)
        goal = cls(
            measure="accuracy" if by_labels else "agreement",
            allowed=None if request.speedup or request.size else allowed,
            speedup=request.speedup,
            size=request.size,
            protected=tuple(job.classes.names[job.classes.find(name)] for name in request.protect),
            class_names=job.classes.names,
            checked_on=labelled if by_labels else len(check),
        )
        if rare := set(goal.protected) & set(goal.unchecked(job)):
            raise DataError(
                f"there are too few inputs of {some(sorted(rare))} to protect it; add more of them"
            )
        return goal

    def __str__(self) -> str:
        if self.allowed is None:
            wishes = [
                self.speedup and f"{self.speedup:g}x as fast",
                self.size and f"{self.size:.0%} of the size",
            ]
            return " and ".join(wish for wish in wishes if wish)
        if self.measure == "accuracy":
            return f"at most {self.allowed:g} point{'' if self.allowed == 1 else 's'} of accuracy lost"
        return f"at least {100 - self.allowed:g}% of answers equal to the original's"

    def labels(self, split: Split) -> np.ndarray | None:
        return split.pool.labels if self.measure == "accuracy" else None

    def assess(self, answers: np.ndarray, split: Split) -> Quality:
        labels = self.labels(split)
        usable = labels is not None and (labels != UNLABELLED).any()
        return quality.assess(answers, split.answers, labels if usable else None, self.class_names)

    def unchecked(self, job: Job) -> list[str]:
        """The classes in the data whose collapse the final check is too small to show."""
        rows = self.assess(job.check.answers, job.check).classes
        checked = {row.name for row in rows if row.original >= quality.MIN_CLASS_INPUTS}
        parts = [part for part in (job.train, job.search, job.check) if len(part.pool)]
        seen = {row.name for part in parts for row in self.assess(part.answers, part).classes}
        return [
            name
            for name in dict.fromkeys(self.class_names)
            if name in seen | {*self.protected} and name not in checked
        ]

    def strain(self, loss: float, changed: float) -> float:
        """The share of the budget that a forecast uses, with a margin that grows as the data shrinks."""
        margin = _CAUTION * math.sqrt(100 * changed / self.checked_on)
        return 0.0 if self.allowed is None else (loss + margin) / max(self.allowed, 1e-9)

    def pressure(self, speedup: Numbers, size: Numbers, strain: Numbers) -> Numbers:
        """At most 1 for a model that is expected to meet the goal."""
        if self.allowed is not None:
            return strain
        return np.maximum(_SPEED_MARGIN * (self.speedup or 0) / speedup, size / (self.size or math.inf))

    def cost(self, speedup: Numbers, divergence: Numbers) -> Numbers:
        """Among the models that meet the goal, the lowest is the best."""
        return divergence if self.allowed is None else 1 / speedup

    @property
    def fallback_pressure(self) -> float:
        """What makes a model safer. A size is exact, and needs no margin."""
        return 0.65 if self.allowed is not None else 0.85 if self.speedup else 1

    def lost_classes(self, result: Quality) -> list[str]:
        allowed = max(result.loss.value, 0) if self.allowed is None else self.allowed
        return quality.collapsed(result, allowed, self.protected)

    def quality_objection(self, result: Quality) -> str | None:
        loss = quality.counted_loss(result)
        if self.allowed is not None and loss > self.allowed + 1e-9:
            return f"lost {loss:.1f} points"
        if classes := self.lost_classes(result):
            return f"lost too much of {some(classes)}"
        return None

    def speed_objection(self, speedup: float, size: float) -> str | None:
        if speedup < (self.speedup or 1):
            return f"was {speedup:.2f}x as fast as the original"
        if size > (self.size or math.inf):
            return f"had {size:.0%} of the parameters"
        return None
