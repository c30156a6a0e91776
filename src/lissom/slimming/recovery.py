"""Lever: win back quality by distillation from the original. It needs no labels."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.data.texts import TextPreprocessing
from lissom.nn.encoder import Encoder, Headless
from lissom.quality.judge import Judge
from lissom.runtime.backends import Runner
from lissom.runtime.workload import has_fast_bf16
from lissom.training.loop import Lesson, Recipe, Trainer

_MAX_REMEMBERED_BYTES = 500_000_000
# The teacher costs as much as the student's step, so each of its answers is used this many times.
_REUSE = 2


class Tutor:
    """Shows students varied views of the training inputs, with the original's features for each."""

    def __init__(self, teacher: Runner, pool: Pool, weights: np.ndarray, judge: Judge, seed: int) -> None:
        self._teacher, self._pool, self._weights = teacher, pool, weights
        self._judge, self._seed = judge, seed
        self.batch_size = 32 if isinstance(pool.preprocessing, TextPreprocessing) else 16
        self._answers: dict[int, Tensor] = {}

    def _view(self, key: int, device: torch.device) -> Batch:
        """The same key always gives the same batch, so a remembered answer is never another input's."""
        random = np.random.default_rng([self._seed, key])
        rows = random.choice(
            len(self._pool), self.batch_size, replace=len(self._pool) < self.batch_size, p=self._weights
        )
        return augment(self._pool.batch(rows, device), random)

    def _answer(self, key: int, batch: Batch) -> Tensor:
        answer = self._answers[key] if key in self._answers else self._teacher(batch)
        if len(self._answers) * answer.nbytes < _MAX_REMEMBERED_BYTES:
            self._answers[key] = answer
        return answer

    def recover(
        self, model: Encoder, steps: int, lesson: int = 0, stop: Callable[[int], bool] = lambda step: False
    ) -> tuple[Encoder, int]:
        """A trained copy of `model`, and the steps taken. Each `lesson` has views of its own."""
        if not steps:
            return model, 0
        student, first = model.clone(), lesson << 32
        student.head.requires_grad_(False)

        def lessons() -> Iterator[Lesson]:
            for step in range(steps):
                key = first + step % math.ceil(steps / _REUSE)
                view = self._view(key, model.device)
                yield Lesson(view, self._answer(key, view).to(model.device))

        sample = self._view(first, model.device)
        wanted = self._answer(first, sample).to(model.device)
        with torch.no_grad():
            damage = 1 - float(functional.cosine_similarity(model.features(**sample), wanted, dim=-1).mean())
        # A light cut needs a light touch: a high rate forgets more than a few hundred inputs can teach.
        # There are far more texts than photos to a minute, and they bear a higher one.
        rate = (
            np.clip(1e-3 * damage, 4e-5, 3e-4) if model.spec.is_text else np.clip(7e-5 * damage, 8e-6, 1e-4)
        )
        rate = float(rate * 384 / np.mean([layer.width for layer in model.spec.layers]))
        spread = float(wanted.flatten(0, -2).var(0).mean()) + 1e-12
        terms = {
            "outputs": lambda ours, theirs: (
                4 * self._judge.divergence(student.head(ours.float()), student.head(theirs))
            ),
            "features": lambda ours, theirs: 0.3 * functional.mse_loss(ours.float(), theirs) / spread,
        }
        recipe = Recipe(steps, rate, has_fast_bf16(model.device))
        history = Trainer(Headless(student), terms, recipe).run(lessons(), stop)
        return student.changed(), history.steps
