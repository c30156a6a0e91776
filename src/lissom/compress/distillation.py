"""Wins back a pruned encoder's quality by distillation from the original (Hinton et al.), with no labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.compress.compressor import Compressor, Stop, TrainingStep
from lissom.data import splits
from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.metrics.metric import Metric
from lissom.nn.encoder import Encoder
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.program import Program
from lissom.runtime.workload import Workload, has_fast_bf16
from lissom.training.loop import Trainer, TrainingBatch, TrainingConfig
from lissom.training.losses import StudentOutput, feature_terms
from lissom.training.processes import ONE_PROCESS, ProcessGroup
from lissom.training.teacher_cache import TeacherCache

# The teacher costs as much as the student's step, so each of its answers is used this many times.
_REUSE = 2


class Student(nn.Module):
    """A copy of an encoder to train. Its head stays as it is."""

    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.encoder = model.clone()
        self.encoder.head.requires_grad_(False)
        self.encoder.policies.requires_grad_(False)

    def own_rates(self) -> Mapping[str, float]:
        """The learning rates of any of the encoder's weights that need their own."""
        return {}

    def forward(self, **inputs: Tensor) -> StudentOutput:
        features = self.encoder.features(**inputs)
        return StudentOutput(features, torch.zeros((), device=features.device))


class Distiller:
    """Trains students on random views of the training inputs, against the original's features."""

    def __init__(
        self,
        teacher: Runner,
        pool: Pool,
        weights: np.ndarray,
        metric: Metric,
        batch_size: int,
        seed: int,
        processes: ProcessGroup = ONE_PROCESS,
    ) -> None:
        self._teacher, self._cache = teacher, TeacherCache(lambda batch: [teacher(batch)], 500_000_000)
        self._pool, self._weights, self._metric = pool, weights, metric
        self._batch_size, self._seed, self._processes = batch_size, seed, processes

    @classmethod
    def of(cls, compressor: Compressor) -> Distiller:
        """The compressor's only one. Each other process gets one like it."""

        def start() -> Distiller:
            teacher, train, processes = compressor.teacher, compressor.train_split, compressor.processes
            weights = splits.balanced_weights(train.strata)
            shared = train.pool, weights, compressor.metric, compressor.training_batch, compressor.seed
            processes.together(
                _start_elsewhere, teacher.program, teacher.runtime, compressor.workload, *shared
            )
            return cls(teacher.run, *shared, processes)

        return compressor.cached(compressor.original.module, "distiller", start)

    def _view(self, key: int, device: torch.device) -> Batch:
        """The same key always gives the same batch."""
        random, count = np.random.default_rng([self._seed, key]), len(self._pool)
        rows = random.choice(count, self._batch_size, replace=count < self._batch_size, p=self._weights)
        return augment(self._pool.batch(rows, device), self._pool.preprocessing, random)

    def answered(self, key: int) -> tuple[Batch, Tensor]:
        """A whole batch of views on the CPU, for this process alone, and the teacher's features."""
        view = self._view(key, torch.device("cpu"))
        return view, self._cache.outputs(view, [(key, row) for row in range(self._batch_size)])[0]

    def _batch(self, key: int, device: torch.device) -> TrainingBatch:
        rows, share = self._processes.part(np.ones(self._batch_size))
        view = {name: x[rows] for name, x in self._view(key, device).items()}
        return TrainingBatch(view, self._cache.outputs(view, [(key, row) for row in rows])[0], share)

    def distill(self, student: Student, steps: int, views: int, stop: Stop) -> tuple[Encoder, int]:
        """The student's encoder once it is trained, and the steps taken."""
        model, first = student.encoder, views << 32
        if not steps:
            return model.changed(), 0
        sample = self._view(first, model.device)
        wanted = self._teacher(sample).to(model.device)
        with torch.no_grad():
            cosines = functional.cosine_similarity(model.features(**sample), wanted, dim=-1)
        damage = 1 - float(cosines[wanted.any(-1)].mean())
        # A high rate forgets more than a few hundred inputs can teach, so a mild cut gets a low one.
        # There are far more texts than photos to a minute, and they bear a higher one.
        rate = (
            np.clip(1e-3 * damage, 4e-5, 3e-4) if model.spec.is_text else np.clip(7e-5 * damage, 8e-6, 1e-4)
        )
        rate = float(rate * 384 / np.mean([layer.width for layer in model.spec.layers]))
        spread = float(wanted.flatten(0, -2).var(0).mean()) + 1e-12
        boosts = {f"encoder.{name}": own / rate for name, own in student.own_rates().items()}
        training = TrainingConfig(steps, rate, has_fast_bf16(model.device), boosts=boosts)
        taken = self._processes.together(_train, student, training, first, spread, distiller=self, stop=stop)
        return model.changed(), taken

    def train(self, student: Student, training: TrainingConfig, first: int, spread: float, stop: Stop) -> int:
        """This process's part of `distill`."""
        model = student.encoder
        terms = feature_terms(self._metric, model.head, spread)
        keys = (first + step % math.ceil(training.steps / _REUSE) for step in range(training.steps))
        batches = (self._batch(key, model.device) for key in keys)
        return Trainer(student, terms, training, self._processes).run(batches, stop).steps


def _start_elsewhere(
    processes: ProcessGroup, program: Program, runtime: Runtime, workload: Workload, *shared: Any
) -> None:
    if not processes.is_main:
        workload = replace(workload, device=processes.device(torch.device(workload.device).type))
        processes.kept["distiller"] = Distiller(
            program.start(runtime, workload), *shared, processes=processes
        )  # type: ignore[misc]


def _train(
    processes: ProcessGroup, *arguments: Any, distiller: Distiller | None = None, stop: Stop = bool
) -> int:
    return (distiller or processes.kept["distiller"]).train(*arguments, stop=stop)  # type: ignore[misc]


@dataclass(frozen=True)
class Distill(TrainingStep):
    """Trains an encoder to give the original's features and outputs."""

    def train(self, compressor: Compressor, module: Encoder, views: int, stop: Stop) -> tuple[nn.Module, int]:
        if not self.steps:
            return module, 0
        return Distiller.of(compressor).distill(Student(module), self.steps, views, stop)
