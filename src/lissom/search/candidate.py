"""Finished models, and how each did on the search split."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from lissom.compress.compressor import Compressed, Split
from lissom.compress.shape import describe
from lissom.nn import Encoder
from lissom.results import Quality, Task
from lissom.runtime.backends import Runtime
from lissom.runtime.cascade import composed
from lissom.runtime.graph import has_gates, parameter_count


def describe_model(model: Compressed, original: nn.Module) -> str:
    if isinstance(model.module, Encoder) and isinstance(original, Encoder) and not model.is_student:
        return describe(model.module.spec, original.spec)
    parts = ["uncut" * (not model.is_cut), *(step.describe() for step in model.steps)]
    return ", ".join(filter(None, dict.fromkeys(parts)))


@dataclass(frozen=True, eq=False)
class Proposal:
    """One model, or a cascade: each but the last answers if its margin reaches its threshold."""

    models: tuple[Compressed, ...]
    thresholds: tuple[float, ...] = ()
    exact: bool = False  # whether it may only run in full precision

    @property
    def is_cut(self) -> bool:
        return len(self.models) > 1 or self.models[0].is_cut

    @property
    def adaptive_levers(self) -> int:
        """How many of the two it uses: gates, and a cascade."""
        return any(has_gates(one.module) for one in self.models) + (len(self.models) > 1)

    @property
    def parameters(self) -> int:
        return sum(parameter_count(one.module) for one in self.models)

    def describe(self, original: nn.Module) -> str:
        return "; if unsure, ".join(describe_model(one, original) for one in self.models)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One model, which may answer alone or be a stage."""

    model: Compressed
    runtime: Runtime
    ms: float
    speedup: float
    size: float
    quality: Quality
    divergence: float
    budget_used: float  # the share of the quality budget that it is expected to use, with a margin
    keeps_classes: bool
    outputs: Tensor
    split: Split  # of those outputs: the search split, or its altered copies
    rare_outputs: tuple[Tensor, ...] = ()  # for the random views of each rare class


@dataclass(frozen=True, eq=False)
class Finalist:
    """Candidates in a row, with the time and the `risk` that the search split predicts for them."""

    stages: tuple[Candidate, ...]
    thresholds: tuple[float, ...]
    ms: float
    risk: float  # by which finalists are ordered: the percent of answers changed, or the budget used

    @cached_property
    def proposal(self) -> Proposal:
        return Proposal(tuple(one.model for one in self.stages), self.thresholds)

    def steered(self, task: Task) -> tuple[Tensor, Split]:
        """Its outputs in the search, and a split with the original's for the inputs that each stage had."""
        outputs, originals = zip(*((one.outputs, one.split.outputs) for one in self.stages), strict=True)
        original = composed(task, outputs, self.thresholds, originals)
        return composed(task, outputs, self.thresholds), replace(self.stages[0].split, outputs=original)
