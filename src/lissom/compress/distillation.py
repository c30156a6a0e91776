"""Lever: win back quality by distillation from the original. It needs no labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.compress.gating import Allowance, learning_rates
from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.data.texts import TextPreprocessing
from lissom.metrics.metric import Metric
from lissom.nn.encoder import Encoder
from lissom.nn.gates.skipping import Masking
from lissom.runtime.backends import Program, Runner, Runtime
from lissom.runtime.workload import Workload, has_fast_bf16
from lissom.training.loop import Recipe, Trainer, TrainingBatch
from lissom.training.processes import ONE_PROCESS, ProcessGroup

_MAX_REMEMBERED_BYTES = 500_000_000
# The teacher costs as much as the student's step, so each of its answers is used this many times.
_REUSE = 2


class _Answer(NamedTuple):
    features: Tensor
    work: Tensor | None = None  # (B,) each input's share of the original's multiply-adds


class _Pupil(nn.Module):
    def __init__(self, encoder: Encoder, allowance: Allowance | None, seed: int) -> None:
        super().__init__()
        self.encoder, self._allowance, self._noise = encoder, allowance, torch.Generator().manual_seed(seed)

    def forward(self, **inputs: Tensor) -> _Answer:
        if not self._allowance:
            return _Answer(self.encoder.features(**inputs))
        features, visits = self.encoder.visit(inputs, Masking(), self._noise)
        return _Answer(features, self._allowance.work(self.encoder.spec, visits))


class Tutor:
    """Shows students varied views of the training inputs, with the original's features for each."""

    def __init__(
        self,
        teacher: Runner,
        pool: Pool,
        weights: np.ndarray,
        metric: Metric,
        seed: int,
        processes: ProcessGroup = ONE_PROCESS,
    ) -> None:
        self._teacher, self._pool, self._weights = teacher, pool, weights
        self._metric, self._seed, self._processes = metric, seed, processes
        self.batch_size = 32 if isinstance(pool.preprocessing, TextPreprocessing) else 16
        self._answers: dict[int, Tensor] = {}

    def enlist(self, program: Program, runtime: Runtime, workload: Workload) -> None:
        """Gives each other process a tutor like this one, whose teacher is `program`."""
        if self._processes.size > 1:
            self._processes.together(
                _enlist, program, runtime, workload, self._pool, self._weights, self._metric, self._seed
            )

    def _view(self, key: int, device: torch.device) -> Batch:
        """The same key always gives the same batch, so a remembered answer is never another input's."""
        random = np.random.default_rng([self._seed, key])
        rows = random.choice(
            len(self._pool), self.batch_size, replace=len(self._pool) < self.batch_size, p=self._weights
        )
        return augment(self._pool.batch(rows, device), random)

    def _train_batch(self, key: int, device: torch.device) -> TrainingBatch:
        rows, share = self._processes.part(np.ones(self.batch_size))
        view = {name: x[rows] for name, x in self._view(key, device).items()}
        answer = self._answers[key] if key in self._answers else self._teacher(view)
        if len(self._answers) * answer.nbytes < _MAX_REMEMBERED_BYTES:
            self._answers[key] = answer
        return TrainingBatch(view, answer.to(device), share)

    def recover(
        self,
        model: Encoder,
        steps: int,
        train_batch: int = 0,
        stop: Callable[[int], bool] = lambda step: False,
        allowance: Allowance | None = None,
    ) -> tuple[Encoder, int]:
        """A trained copy of `model`, and the steps taken. Each `train_batch` has views of its own.

        A model with gates learns to keep to an `allowance`.
        """
        if not steps:
            return model, 0
        student, first = model.clone(), train_batch << 32
        student.head.requires_grad_(False)
        student.policies.requires_grad_(allowance is not None)
        sample = self._view(first, model.device)
        wanted = self._teacher(sample).to(model.device)
        with torch.no_grad():
            damage = 1 - float(functional.cosine_similarity(model.features(**sample), wanted, dim=-1).mean())
        # A light cut needs a light touch: a high rate forgets more than a few hundred inputs can teach.
        # There are far more texts than photos to a minute, and they bear a higher one.
        rate = (
            np.clip(1e-3 * damage, 4e-5, 3e-4) if model.spec.is_text else np.clip(7e-5 * damage, 8e-6, 1e-4)
        )
        rate = float(rate * 384 / np.mean([layer.width for layer in model.spec.layers]))
        spread = float(wanted.flatten(0, -2).var(0).mean()) + 1e-12
        boosts = {f"encoder.{name}": own / rate for name, own in learning_rates(student).items()}
        recipe = Recipe(steps, rate, has_fast_bf16(model.device), boosts=boosts)
        taken = self._processes.together(
            _train, student, recipe, first, spread, allowance, tutor=self, stop=stop
        )
        return student.changed(), taken

    def train(
        self,
        student: Encoder,
        recipe: Recipe,
        first: int,
        spread: float,
        allowance: Allowance | None,
        stop: Callable[[int], bool],
    ) -> int:
        terms = {
            "outputs": lambda ours, theirs: (
                4 * self._metric.divergence(student.head(ours.features.float()), student.head(theirs))
            ),
            "features": lambda ours, theirs: (
                0.3 * functional.mse_loss(ours.features.float(), theirs) / spread
            ),
        }
        if allowance:
            terms["budget"] = lambda ours, _: allowance.loss(ours.work)
        keys = (first + step % math.ceil(recipe.steps / _REUSE) for step in range(recipe.steps))
        batches = (self._train_batch(key, student.device) for key in keys)
        return (
            Trainer(_Pupil(student, allowance, self._seed + first), terms, recipe, self._processes)
            .run(batches, stop)
            .steps
        )


def _enlist(
    processes: ProcessGroup, program: Program, runtime: Runtime, workload: Workload, *rest: Any
) -> None:
    if not processes.is_main:
        workload = replace(workload, device=processes.device(torch.device(workload.device).type))
        processes.kept["tutor"] = Tutor(program.start(runtime, workload), *rest, processes=processes)  # type: ignore[misc]


def _train(
    processes: ProcessGroup, *arguments: Any, tutor: Tutor | None = None, stop: Callable[[int], bool] = bool
) -> int:
    return (tutor or processes.kept["tutor"]).train(*arguments, stop=stop)  # type: ignore[misc]
