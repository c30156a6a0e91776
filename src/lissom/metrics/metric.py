"""What a task must define for its outputs to be measured against the original's."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lissom.metrics import intervals
from lissom.results import ClassScore, Estimate, Measure, Quality

MOST_CHANGED = 12


class Truth(NamedTuple):
    """What outputs are measured against."""

    original: Tensor  # (N, ...)
    labels: np.ndarray | None = None  # (N,) negative where unknown
    groups: np.ndarray | None = None  # (N,) one number for all near-duplicates
    queries: np.ndarray | None = None  # (N,) one number for all pairs with one first text

    @property
    def unlabelled(self) -> Truth:
        return self._replace(labels=None)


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
    """One task's measure of quality."""

    measure: Measure  # without labels
    labelled_measure: ClassVar[Measure | None] = None
    # The loss grows as about this power of the divergence.
    power: ClassVar = 1.0

    @abstractmethod
    def assess(self, outputs: Tensor, truth: Truth) -> Quality: ...

    @abstractmethod
    def losses(self, outputs: Tensor, truth: Truth) -> np.ndarray:
        """Each input's part (N,) in the loss, 1 if all is lost. By labels, it is NaN where there is none."""

    @abstractmethod
    def differences(self, outputs: Tensor, original: Tensor) -> list[Difference]: ...

    def scored(self, labels: np.ndarray) -> np.ndarray:
        """Which inputs (N,) count in the measure by labels."""
        return labels >= 0

    def forecast(self, outputs: Tensor, truth: Truth) -> Forecast:
        losses = 100 * self.losses(outputs, truth.unlabelled)
        return Forecast(float(losses.mean()), float(losses.var()))

    def student_loss(self, outputs: Tensor, original: Tensor) -> Tensor:
        """For a model that starts with none of the original's weights."""
        return self.divergence(outputs, original)

    def strata(self, original: Tensor) -> np.ndarray:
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


def softmax_fisher_sample(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """For the KL divergence of softmaxes over the last axis."""
    shares = (logits.detach() / temperature).softmax(-1)
    direction = shares.sqrt() * noise_like(shares, generator)
    direction = direction - shares * direction.sum(-1, keepdim=True)
    return (direction * logits).sum() / temperature / math.sqrt(2)
