"""The budget, and whether a model meets it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
from scipy import special

from lissom.errors import BudgetError, some
from lissom.metrics.intervals import Z
from lissom.results import Perplexity, Quality
from lissom.search import constants
from lissom.search.request import DEFAULT_PERPLEXITY_RISE, Request

Numbers = np.ndarray | float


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
    """The fastest model whose loss is bounded by `allowed`; or the best of this speed, size or compute."""

    allowed: float | None  # points, or percent of perplexity
    speedup: float | None
    size: float | None
    compute: float | None
    confidence: float  # percent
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
    def safer_ratio(self) -> float:
        """The constraint ratio that makes a model safer. A size is exact, and needs no margin."""
        if self.allowed is not None:
            return constants.SAFER_RATIO
        return constants.SAFER_SPEED_RATIO if self.speedup else 1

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

    def unproven(self, quality: Quality | Perplexity) -> str | None:
        """Why its quality is not certified, if it is not."""
        assert quality.bound is not None
        if self.allowed is None or quality.bound <= self.allowed + 1e-6:
            return None
        if isinstance(quality, Quality):
            return f"lost {quality.loss.value:.1f} points, and may lose {quality.bound:.1f}"
        return f"raised perplexity by {quality.loss.value:.1f}%, and may raise it by {quality.bound:.1f}%"

    def verdict(self, quality: Quality | Perplexity) -> str:
        """For a model that passed."""
        assert quality.bound is not None
        bound = math.ceil(100 * max(quality.bound, 0) - 1e-4) / 100
        if isinstance(quality, Perplexity):
            loss, inputs = f"perplexity rises at most {bound:.2f}%", f"{quality.inputs:,} texts"
        else:
            loss, inputs = f"it loses at most {bound:.2f} points of {quality.measure}", f"{quality.inputs:,}"
            inputs += f" (in {quality.groups:,} groups)" * ((quality.groups or 0) < quality.inputs)
        allowed = "" if self.allowed is None else f" ({self.allowed:g} allowed)"
        return (
            f"Met. With {self.confidence:g}% confidence {loss}{allowed}, on inputs like the {inputs} checked."
        )

    def objection(self, model: Measured) -> str | None:
        """Why the model does not pass, if it does not."""
        if unproven := self.unproven(quality := model.quality):
            return unproven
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
    def of(cls, request: Request) -> DecoderBudget:
        rise = DEFAULT_PERPLEXITY_RISE if request.max_drop is None else request.max_drop
        wording = f"perplexity at most {rise:g}% higher"
        allowed = rise if request.by_quality else None
        return cls(allowed, request.speedup, request.size, None, request.confidence, wording)

    def bounded(self, quality: Perplexity, is_original: bool) -> Perplexity:
        """With the bound that the standard error of its rise gives, by Student's t."""
        rise, high = (math.log1p(value / 100) for value in (quality.loss.value, quality.loss.high))
        errors = float(special.stdtrit(max(quality.inputs - 1, 1), self.confidence / 100))
        bound = 0 if is_original else 100 * math.expm1(min(rise + errors * (high - rise) / Z, 80))
        return replace(quality, bound=bound, confidence=self.confidence)
