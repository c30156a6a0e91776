"""What a task must define for its outputs to be measured against the original's."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lissom.metrics import intervals
from lissom.results import ClassScore, Estimate, Measure, Quality

MOST_CHANGED = 12


class Forecast(NamedTuple):
    loss: float  # the points that are likely lost on other inputs
    variance: float  # of one input's part in that


class Difference(NamedTuple):
    row: int
    original: str
    slimmed: str


class Divergence(ABC):
    """How far `outputs` are from the `original` ones, both (N, ...)."""

    @abstractmethod
    def divergence(self, outputs: Tensor, original: Tensor) -> Tensor:
        """A smooth distance from the original, to steer and train by."""

    @abstractmethod
    def fisher_sample(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """A random scalar whose squared change, as one row moves, is on average that row's divergence."""


class Metric(Divergence):
    """One task's measure of quality. `labels` are (N,), negative where unknown, or None."""

    measure: Measure  # without labels
    labelled_measure: ClassVar[Measure | None] = None
    # The loss grows as about this power of the divergence.
    power: ClassVar = 1.0

    @abstractmethod
    def assess(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Quality: ...

    @abstractmethod
    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]: ...

    def forecast(self, outputs: Tensor, original: Tensor, labels: np.ndarray | None) -> Forecast:
        loss = self.assess(outputs, original, None).loss
        return Forecast(loss.value, len(outputs) * ((loss.high - loss.low) / (2 * intervals.Z)) ** 2)

    def groups(self, original: Tensor) -> np.ndarray:
        """Numbers (N,) from 0 by which unlabelled inputs are stratified."""
        return np.zeros(len(original), np.int64)

    def fades(self, outputs: Tensor, original: Tensor) -> bool:
        """Whether answers that were clear are on their way to tipping."""
        return False

    def ease(self, original: Tensor) -> np.ndarray:
        """How far (N,) each of the original's decisions is from tipping."""
        return np.zeros(len(original))

    def _unlabelled(self, score: Estimate, inputs: int, classes: list[ClassScore] | None = None) -> Quality:
        loss = intervals.shortfall(score)
        return Quality(self.measure, inputs, 100.0, score.value, loss, score, self.measure, classes or [])


def noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(x.shape, generator=generator).to(x.device)
