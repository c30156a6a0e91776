"""Lever: win back quality by distillation from the original. It needs no labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.data.texts import TextPreprocessing
from lissom.nn.encoder import Encoder
from lissom.nn.skipping import Masking
from lissom.quality.judge import Judge
from lissom.runtime.backends import Program, Runner, Runtime
from lissom.runtime.workload import Workload, has_fast_bf16
from lissom.slimming.gating import Allowance, learning_rates
from lissom.training.crew import SOLO, Crew
from lissom.training.loop import Lesson, Recipe, Trainer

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
        self, teacher: Runner, pool: Pool, weights: np.ndarray, judge: Judge, seed: int, crew: Crew = SOLO
    ) -> None:
        self._teacher, self._pool, self._weights = teacher, pool, weights
        self._judge, self._seed, self._crew = judge, seed, crew
        self.batch_size = 32 if isinstance(pool.preprocessing, TextPreprocessing) else 16
        self._answers: dict[int, Tensor] = {}

    def enlist(self, program: Program, runtime: Runtime, workload: Workload) -> None:
        """Gives each other process a tutor like this one, whose teacher is `program`."""
        if self._crew.size > 1:
            self._crew.together(
                _enlist, program, runtime, workload, self._pool, self._weights, self._judge, self._seed
            )

    def _view(self, key: int, device: torch.device) -> Batch:
        """The same key always gives the same batch, so a remembered answer is never another input's."""
        random = np.random.default_rng([self._seed, key])
        rows = random.choice(
            len(self._pool), self.batch_size, replace=len(self._pool) < self.batch_size, p=self._weights
        )
        return augment(self._pool.batch(rows, device), random)

    def _lesson(self, key: int, device: torch.device) -> Lesson:
        rows, share = self._crew.part(np.ones(self.batch_size))
        view = {name: x[rows] for name, x in self._view(key, device).items()}
        answer = self._answers[key] if key in self._answers else self._teacher(view)
        if len(self._answers) * answer.nbytes < _MAX_REMEMBERED_BYTES:
            self._answers[key] = answer
        return Lesson(view, answer.to(device), share)

    def recover(
        self,
        model: Encoder,
        steps: int,
        lesson: int = 0,
        stop: Callable[[int], bool] = lambda step: False,
        allowance: Allowance | None = None,
    ) -> tuple[Encoder, int]:
        """A trained copy of `model`, and the steps taken. Each `lesson` has views of its own.

        A model with gates learns to keep to an `allowance`.
        """
        if not steps:
            return model, 0
        student, first = model.clone(), lesson << 32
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
        taken = self._crew.together(_train, student, recipe, first, spread, allowance, tutor=self, stop=stop)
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
                4 * self._judge.divergence(student.head(ours.features.float()), student.head(theirs))
            ),
            "features": lambda ours, theirs: (
                0.3 * functional.mse_loss(ours.features.float(), theirs) / spread
            ),
        }
        if allowance:
            terms["budget"] = lambda ours, _: allowance.loss(ours.work)
        keys = (first + step % math.ceil(recipe.steps / _REUSE) for step in range(recipe.steps))
        lessons = (self._lesson(key, student.device) for key in keys)
        return (
            Trainer(_Pupil(student, allowance, self._seed + first), terms, recipe, self._crew)
            .run(lessons, stop)
            .steps
        )


def _enlist(crew: Crew, program: Program, runtime: Runtime, workload: Workload, *rest: Any) -> None:
    if not crew.leads:
        workload = replace(workload, device=crew.device(torch.device(workload.device).type))
        crew.kept["tutor"] = Tutor(program.start(runtime, workload), *rest, crew=crew)  # type: ignore[misc]


def _train(
    crew: Crew, *arguments: Any, tutor: Tutor | None = None, stop: Callable[[int], bool] = bool
) -> int:
    return (tutor or crew.kept["tutor"]).train(*arguments, stop=stop)  # type: ignore[misc]
