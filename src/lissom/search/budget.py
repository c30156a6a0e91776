"""What the user asked for, and whether a model meets it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from torch import Tensor

from lissom.compress.compressor import Split
from lissom.data.labels import UNLABELLED
from lissom.errors import BudgetError, DataError, OptionError, some
from lissom.metrics import guards
from lissom.metrics.metric import Metric
from lissom.results import Perplexity, Quality
from lissom.search import constants
from lissom.search.job import Job

Numbers = np.ndarray | float
DEFAULT_DROP, DEFAULT_AGREEMENT, DEFAULT_PERPLEXITY_RISE = 1.0, 95.0, 10.0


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


class Measured(Protocol):
    """A saved model, against the original. Its figures may be slow to measure, and are read in this order."""

    @property
    def quality(self) -> Quality | Perplexity: ...
    @property
    def size(self) -> float: ...
    @property
    def speedup(self) -> float: ...
    @property
    def compute(self) -> float | None: ...


@dataclass(frozen=True)
class Budget:
    """The fastest model that loses at most `allowed`; or the best with this speed-up, size or compute."""

    allowed: float | None  # points, or percent of perplexity
    speedup: float | None
    size: float | None
    compute: float | None
    wording: str  # of what is allowed
    least_speedup: ClassVar[float] = 1

    def __str__(self) -> str:
        if self.allowed is not None:
            return self.wording
        parts = [
            self.speedup and f"{self.speedup:g}x as fast",
            self.size and f"{self.size:.0%} of the size",
            self.compute and f"{self.compute:.0%} of the multiply-adds",
        ]
        return " and ".join(part for part in parts if part)

    def constraint_ratio(self, speedup: Numbers, size: Numbers, budget_used: Numbers) -> Numbers:
        """At most 1 for a model that is expected to meet the budget."""
        if self.allowed is not None:
            return budget_used
        return np.maximum(
            constants.SPEED_MARGIN * (self.speedup or 0) / speedup, size / (self.size or math.inf)
        )

    def cost(self, speedup: Numbers, divergence: Numbers) -> Numbers:
        """Among the models that meet the budget, the lowest is the best."""
        return divergence if self.allowed is None else 1 / speedup

    @property
    def fallback_ratio(self) -> float:
        """The constraint ratio that makes a model safer. A size is exact, and needs no margin."""
        if self.allowed is not None:
            return constants.FALLBACK_RATIO
        return constants.FALLBACK_SPEED_RATIO if self.speedup else 1

    def refuse_out_of_reach(self, fastest: float, smallest: float) -> None:
        if self.size and self.size < smallest:
            raise BudgetError(
                f"--size {self.size:g} is out of reach: the deepest cut leaves {smallest:.3f}; ask for more"
            )
        if self.speedup and self.speedup > fastest:
            raise BudgetError(
                f"--speedup {self.speedup:g} is out of reach: the most is about {fastest:.1f}x; ask for less"
            )

    def lost_classes(self, quality: Quality) -> list[str]:
        return []

    def objection(self, model: Measured) -> str | None:
        """Why the model does not pass, if it does not."""
        quality = model.quality
        loss = guards.counted_loss(quality) if isinstance(quality, Quality) else quality.loss.value
        if self.allowed is not None and not loss <= self.allowed + 1e-6:
            return (
                f"lost {loss:.1f} points"
                if isinstance(quality, Quality)
                else f"raised perplexity by {loss:.1f}%"
            )
        if isinstance(quality, Quality) and (classes := self.lost_classes(quality)):
            return f"lost too much of {some(classes)}"
        if model.size > (self.size or math.inf):
            return f"had {model.size:.0%} of the parameters"
        if model.speedup < (self.speedup or self.least_speedup):
            return f"was {model.speedup:.2f}x as fast as the original"
        if self.compute and (taken := model.compute or 1) > self.compute + constants.COMPUTE_SLACK:
            return f"took {taken:.0%} of the multiply-adds"
        return None


class DecoderBudget(Budget):
    """For a language model, which is to be the smallest whose perplexity rises at most `allowed` percent."""

    least_speedup = constants.DECODER_LEAST_SPEEDUP

    @classmethod
    def of(cls, request: Request) -> "DecoderBudget":
        rise = DEFAULT_PERPLEXITY_RISE if request.max_drop is None else request.max_drop
        wording = f"perplexity at most {rise:g}% higher"
        return cls(rise if request.by_quality else None, request.speedup, request.size, None, wording)


@dataclass(frozen=True)
class StageBudget(Budget):
    """For a classifier or an embedder, by its metric."""

    metric: Metric
    by_labels: bool
    protected: tuple[str, ...]
    checked_on: int  # inputs

    @classmethod
    def of(cls, request: Request, job: Job) -> "StageBudget":
        check, metric = job.check.pool, job.metric
        labelled = int((check.labels != UNLABELLED).sum())
        enough = labelled >= max(2, min(constants.MIN_INPUTS / 4, len(check)))
        by_labels = enough and request.min_agreement is None and not request.keep_index
        if by_labels:
            allowed = DEFAULT_DROP if request.max_drop is None else request.max_drop
            wording = f"at most {allowed:g} point{'s' * (allowed != 1)} of {metric.labelled_measure} lost"
        elif request.max_drop is None:
            allowed = 100 - (request.min_agreement or DEFAULT_AGREEMENT)
            wording = f"{metric.measure} of at least {100 - allowed:g}"
        else:
            raise OptionError(
                "--max-drop needs labels and a classifier or embedder to match; use --min-agreement"
            )
        budget = cls(
            allowed=allowed if request.by_quality else None,
            speedup=request.speedup,
            size=request.size,
            compute=request.compute,
            wording=wording,
            metric=metric,
            by_labels=by_labels,
            protected=tuple(job.classes.names[job.classes.find(name)] for name in request.protect),
            checked_on=labelled if by_labels else len(check),
        )
        if rare := set(budget.protected) & set(budget.unchecked(job)):
            raise DataError(
                f"there are too few inputs of {some(sorted(rare))} to protect it; add more of them"
            )
        return budget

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

    def used_by(self, outputs: Tensor, split: Split, flips: float = 0) -> float:
        """The share of the budget that a model should use, with a margin that grows as the data shrinks.

        `flips` are points of other answers that change although the model is sure of them.
        """
        if self.allowed is None:
            return 0.0
        loss, variance = self.metric.forecast(
            outputs, split.outputs, split.pool.labels if self.by_labels else None
        )
        loss = loss + flips * (1 if self.by_labels else constants.FLIP_WEIGHT)
        variance = variance + 100 * flips
        counted = self.by_labels or self.metric.measure in ("agreement", "equal label sets")
        margin = constants.CAUTION * (1 if counted else 4) * math.sqrt(variance / self.checked_on)
        return (loss + margin) / max(self.allowed, 1e-9)

    def lost_classes(self, quality: Quality) -> list[str]:
        allowed = max(quality.loss.value, 0) if self.allowed is None else self.allowed
        return guards.collapsed(quality, allowed, self.protected)
