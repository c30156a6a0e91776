"""The steps by which a model is compressed, and what they all work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress.students.catalogue import Student
from lissom.data import splits
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.data.texts import TextPreprocessing
from lissom.metrics.metric import Metric, Truth
from lissom.metrics.vectors import Embedder
from lissom.models.importance import FisherSample
from lissom.nn import Encoder
from lissom.runtime.backends import Runner, Runtime, run_pool
from lissom.runtime.graph import body_and_head
from lissom.runtime.program import Program
from lissom.runtime.workload import Workload, has_fast_bf16, return_free_memory
from lissom.training.processes import ONE_PROCESS, ProcessGroup

Stop = Callable[[int], bool]  # given the training steps so far, whether to end here
# Sample sizes are for photos of this many tokens, in a model of this width.
_USUAL_TOKENS, _USUAL_WIDTH = 200, 384


@dataclass(frozen=True)
class Split:
    pool: Pool
    outputs: Tensor  # (N, ...) the original's
    strata: np.ndarray  # (N,) each input's label or, if it has none, a number apart from the labels
    groups: np.ndarray  # (N,) one number for all near-duplicates

    @property
    def truth(self) -> Truth:
        return Truth(self.outputs, self.pool.labels, self.groups, self.pool.queries)

    def subset(self, rows: np.ndarray) -> Split:
        pool, outputs = self.pool.subset(rows), self.outputs[rows]
        if outputs.ndim == 3 and (lengths := pool.lengths) is not None:
            outputs = outputs[:, : lengths.max(initial=1)]
        return Split(pool, outputs, self.strata[rows], self.groups[rows])

    def sample(self, inputs: int | None, seed: int) -> Split:
        """A stratified one, so ordered that every prefix is stratified too."""
        return self.subset(splits.draw(self.strata, inputs, seed))


@dataclass(frozen=True)
class Teacher:
    """The original as far as its features, on its fastest runtime."""

    program: Program
    runtime: Runtime
    run: Runner


@dataclass(frozen=True)
class Step(ABC):
    """One change to a model. A plan stores its class's name and its fields, and replays it from those."""

    kinds: ClassVar[dict[str, type[Step]]] = {}
    cuts: ClassVar[bool] = True  # whether it does more than round, or leave out what changes no output
    calibrates: ClassVar[bool] = True  # whether it reads training inputs
    replaces: ClassVar[bool] = False  # whether it puts a student in the original's place
    inherits: ClassVar[bool] = True  # whether what it makes has any of the weights that it was given

    def __init_subclass__(cls) -> None:
        Step.kinds[cls.__name__] = cls

    def fits(self, module: nn.Module) -> bool:
        """Whether a stored step can be applied to this module. Most need an encoder."""
        return isinstance(module, Encoder)

    @abstractmethod
    def apply(self, compressor: Compressor, module: Any) -> nn.Module: ...

    def describe(self) -> str:
        """What it did, for a model that has no spec to compare with the original's."""
        return ""


@dataclass(frozen=True)
class TrainingStep(Step):
    """A step whose length the clock may decide."""

    steps: int  # the length of the learning-rate schedule
    taken: int = 0  # fewer than `steps` if time ran out

    def fits(self, module: nn.Module) -> bool:
        return super().fits(module) and 0 <= self.taken <= self.steps

    @abstractmethod
    def train(self, compressor: Compressor, module: Any, views: int, stop: Stop) -> tuple[nn.Module, int]:
        """A trained copy, and the steps taken. Each number of `views` seeds other random views."""

    def apply(self, compressor: Compressor, module: Any) -> nn.Module:
        raise TypeError("a training step is applied by Compressor.train")


@dataclass(frozen=True, eq=False)
class Compressed:
    """A model, and the steps that made it from the original."""

    module: nn.Module
    steps: tuple[Step, ...] = ()

    @property
    def is_cut(self) -> bool:
        return any(step.cuts for step in self.steps)

    @property
    def is_student(self) -> bool:
        return any(step.replaces for step in self.steps)

    @property
    def is_original(self) -> bool:
        """Whether it owes nothing to the user's data, and changes no output."""
        return not any(step.cuts or step.calibrates for step in self.steps)

    @property
    def encoder(self) -> Encoder:
        assert isinstance(self.module, Encoder)
        return self.module


class Compressor:
    """Applies steps to one model. The same steps always give the same weights."""

    def __init__(
        self,
        original: nn.Module,
        teacher: Teacher,
        train: Split,
        metric: Metric,
        workload: Workload,
        seed: int,
        processes: ProcessGroup = ONE_PROCESS,
    ) -> None:
        self.original, self.teacher, self.train_split = Compressed(original), teacher, train
        self.metric, self.workload, self.seed, self.processes = metric, workload, seed, processes
        self.students: dict[str, Student] = {}  # those that have been loaded, by name
        # Every class comes early in this order, so a rare one has its say in what is cut.
        self._sample = train.sample(None, seed) if len(train.pool) else train
        self._cache: WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()
        self.is_text = isinstance(train.pool.preprocessing, TextPreprocessing)
        self.training_batch = 32 if self.is_text else 16
        # How many inputs do the work of one photo, so that a sample of short texts has as many tokens.
        lengths = [len(ids) for ids in train.pool.inputs] if self.is_text else []
        self.inputs_per_photo = int(np.clip(_USUAL_TOKENS / np.mean(lengths or [_USUAL_TOKENS]), 1, 16))
        # A wider model costs more for each photo, so its samples are smaller.
        layers = original.spec.layers if isinstance(original, Encoder) and not self.is_text else ()
        self.sample_scale = min(1, _USUAL_WIDTH / float(np.mean([one.width for one in layers] or [1])))

    @property
    def gives_unit_vectors(self) -> bool:
        lengths = self.train_split.outputs.norm(dim=-1)
        return isinstance(self.metric, Embedder) and bool(((lengths - 1).abs() < 0.02).all())

    def apply(self, parent: Compressed, *steps: Step) -> Compressed:
        for step in steps:
            parent = Compressed(step.apply(self, parent.module), (*parent.steps, step))
        return parent

    def train(self, parent: Compressed, step: TrainingStep, stop: Stop) -> Compressed:
        return_free_memory()
        views = sum(isinstance(earlier, TrainingStep) for earlier in parent.steps)
        module, taken = step.train(self, parent.module, views, stop)
        return Compressed(module, (*parent.steps, replace(step, taken=taken)))

    def cached[Value](self, module: nn.Module, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gives, kept for as long as the module lasts."""
        if key not in (own := self._cache.setdefault(module, {})):
            own[key] = make()
        return own[key]

    def forget(self) -> None:
        """Lets all that is cached go."""
        self._cache.clear()

    def autocast(self) -> torch.autocast:
        """bf16 where it is fast, for lissom's own encoder only: another model may not bear it."""
        fast = isinstance(self.original.module, Encoder) and has_fast_bf16(self.workload.device)
        return torch.autocast(torch.device(self.workload.device).type, torch.bfloat16, enabled=fast)

    def forward(self, module: nn.Module, batch: Batch) -> Tensor:
        body, head = body_and_head(module)
        with self.autocast():
            features = body(**batch)
        return head(features.float())

    def fisher_sample(self, module: nn.Module) -> FisherSample:
        generator = torch.Generator().manual_seed(self.seed)
        return lambda batch: self.metric.fisher_sample(self.forward(module, batch), generator)

    def sample_size(self, divisor: int, most: int) -> int:
        """A share of the training split, up to the work of `most` photos."""
        most = max(8, int(most * self.inputs_per_photo * self.sample_scale))
        return int(np.clip(len(self._sample.pool) // divisor, 8, most))

    def batches(self, start: int, count: int) -> Iterator[Batch]:
        """Of training inputs, for calibration."""
        pool = self._sample.pool
        return pool.subset(np.arange(start, start + count) % len(pool)).batches(
            8 * self.inputs_per_photo, self.workload.device
        )

    @torch.no_grad()
    def outputs(self, module: nn.Module, pool: Pool) -> Tensor:
        """(N, ...), straight from PyTorch, with no export to wait for."""
        device = self.workload.device
        return run_pool(
            lambda batch: self.forward(module, {name: x.to(device) for name, x in batch.items()}),
            pool,
            16 * self.inputs_per_photo,
        )

    def divergence(self, module: nn.Module, inputs: int) -> float:
        """From the original, on a few of the training inputs."""
        sample = self._sample.subset(np.arange(min(inputs, len(self._sample.pool))))
        return float(self.metric.divergence(self.outputs(module, sample.pool), sample.outputs))
