"""What the user asked for, and whether a model meets it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lissom.data.labels import UNLABELLED
from lissom.errors import DataError, OptionError, some
from lissom.metrics import guards
from lissom.metrics.metric import Metric
from lissom.results import Quality
from lissom.search.baseline import MIN_INPUTS
from lissom.search.job import Job, Split

Numbers = np.ndarray | float

# The search aims this many standard errors of the final check inside the budget. Where quality is not
# a count of answers the error is small, and a margin that makes the check all but certain costs little.
_CAUTION = 0.5
# Most changed answers are near-ties, and as often gains as losses. A confident one is nearly always a loss,
# so a budget on agreement counts it this many times.
_SLIP_WEIGHT = 2
# Timings drift, so the search aims this far past a speed-up.
_SPEED_MARGIN = 1.06
# Gates are set on some inputs and checked on others.
_COMPUTE_SLACK = 0.03


@dataclass(frozen=True)
class Request:
    """The budget options, as given."""

    max_drop: float | None = None
    min_agreement: float | None = None
    speedup: float | None = None
    size: float | None = None
    protect: Sequence[str | int] = ()
    keep_index: bool = False
    compute: float | None = None

    def __post_init__(self) -> None:
        for option, value, low, high in (
            ("max-drop", self.max_drop, 0, 100),
            ("min-agreement", self.min_agreement, 2, 100),
            ("speedup", self.speedup, 1, math.inf),
            ("size", self.size, 0.001, 1),
            ("compute", self.compute, 0.05, 1),
        ):
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise OptionError(f"--{option} must be {bounds}, not {value:g}")
        budgets = self.max_drop, self.min_agreement, self.compute, self.speedup or self.size
        if sum(budget is not None for budget in budgets) > 1:
            raise OptionError(
                "give just one of --max-drop, --min-agreement, --compute, and --speedup or --size"
            )

    @property
    def by_quality(self) -> bool:
        return not (self.speedup or self.size or self.compute)


@dataclass(frozen=True)
class Goal:
    """The fastest model that loses at most `allowed` points; or the best with this speed, size or compute."""

    metric: Metric
    by_labels: bool
    allowed: float | None
    speedup: float | None
    size: float | None
    compute: float | None
    protected: tuple[str, ...]
    checked_on: int

    @classmethod
    def of(cls, request: Request, job: Job) -> "Goal":
        check = job.check.pool
        labelled = int((check.labels != UNLABELLED).sum())
        enough = labelled >= max(2, min(MIN_INPUTS / 4, len(check)))
        by_labels = enough and request.min_agreement is None and not request.keep_index
        if request.max_drop is not None and not by_labels:
            raise OptionError(
                "--max-drop needs labels and a classifier or embedder to match; use --min-agreement"
            )
        allowed: float | None = 1 if request.max_drop is None else request.max_drop
        if not by_labels:
            allowed = 100 - (95 if request.min_agreement is None else request.min_agreement)
        goal = cls(
            metric=job.metric,
            by_labels=by_labels,
            allowed=allowed if request.by_quality else None,
            speedup=request.speedup,
            size=request.size,
            compute=request.compute,
            protected=tuple(job.classes.names[job.classes.find(name)] for name in request.protect),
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
                self.compute and f"{self.compute:.0%} of the multiply-adds",
            ]
            return " and ".join(wish for wish in wishes if wish)
        if self.by_labels:
            points = "1 point" if self.allowed == 1 else f"{self.allowed:g} points"
            return f"at most {points} of {self.metric.labelled_measure} lost"
        return f"{self.metric.measure} of at least {100 - self.allowed:g}"

    def assess(self, outputs: Tensor, split: Split) -> Quality:
        usable = self.by_labels and (split.pool.labels != UNLABELLED).sum() > 1
        return self.metric.assess(outputs, split.outputs, split.pool.labels if usable else None)

    def unchecked(self, job: Job) -> list[str]:
        """The classes in the data whose collapse the final check is too small to show."""
        *others, final = (
            self.assess(part.outputs, part).classes
            for part in (job.train, job.search, job.check)
            if len(part.pool)
        )
        checked = {row.name for row in final if row.original >= guards.MIN_CLASS_INPUTS}
        seen = {row.name for rows in (*others, final) for row in rows} | {*self.protected}
        return [name for name in dict.fromkeys(job.classes.names) if name in seen - checked]

    def budget_used(self, outputs: Tensor, split: Split, flips: float = 0) -> float:
        """The share of the budget that a model should use, with a margin that grows as the data shrinks.

        `flips` are points of other answers that change although the model is sure of them.
        """
        if self.allowed is None:
            return 0.0
        loss, variance = self.metric.forecast(
            outputs, split.outputs, split.pool.labels if self.by_labels else None
        )
        loss, variance = loss + flips * (1 if self.by_labels else _SLIP_WEIGHT), variance + 100 * flips
        counted = self.by_labels or self.metric.measure in ("agreement", "equal label sets")
        return (loss + (_CAUTION if counted else 4 * _CAUTION) * math.sqrt(variance / self.checked_on)) / max(
            self.allowed, 1e-9
        )

    def pressure(self, speedup: Numbers, size: Numbers, budget_used: Numbers) -> Numbers:
        """At most 1 for a model that is expected to meet the goal."""
        if self.allowed is not None:
            return budget_used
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
        return guards.collapsed(result, allowed, self.protected)

    def quality_objection(self, result: Quality) -> str | None:
        loss = guards.counted_loss(result)
        if self.allowed is not None and loss > self.allowed + 1e-9:
            return f"lost {loss:.1f} points"
        if classes := self.lost_classes(result):
            return f"lost too much of {some(classes)}"
        return None

    def compute_objection(self, compute: float | None) -> str | None:
        taken = 1 if compute is None else compute
        return (
            f"took {taken:.0%} of the multiply-adds"
            if self.compute and taken > self.compute + _COMPUTE_SLACK
            else None
        )

    def speed_objection(self, speedup: float, size: float) -> str | None:
        if speedup < (self.speedup or 1):
            return f"was {speedup:.2f}x as fast as the original"
        if size > (self.size or math.inf):
            return f"had {size:.0%} of the parameters"
        return None
