"""Trains gates once on the best model so far, then tries their thresholds on either side."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from lissom.compress.compressor import Compressed
from lissom.compress.distillation import Distill
from lissom.compress.gating import ShiftGates, TrainGates
from lissom.compress.shape import Prune, Shape
from lissom.compress.token_reduction import without_unused
from lissom.models.model import Model
from lissom.nn.work import Use, relative_work
from lissom.runtime.graph import has_gates, in_float
from lissom.search import constants
from lissom.search.candidate import Candidate
from lissom.search.state import Strategy

_TRIES = 3


class Gating(Strategy):
    """Gates take the place of that model's token schedule, and keep its other cuts."""

    levers = ("gates",)
    adaptive = True
    time_share = constants.GATES_TIME

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        if model.anatomy and model.anatomy.spec.can_be_gated:
            return {}
        return {"gates": "a plain ViT or BERT with one answer an input, whose tokens were not reduced before"}

    def propose(self) -> None:
        evaluator, parent, original = self.evaluator, self.state.best, self.state.original.encoder.spec
        spec, seconds = parent.encoder.spec, 0.4 * evaluator.seconds_left
        plain = replace(
            spec, layers=tuple(replace(one, tokens=None, merge=False, pooled=False) for one in spec.layers)
        )
        plain = replace(plain, layers=without_unused(plain))
        length = torch.tensor([float(original.flow[0][0])])
        fixed, most = (float(relative_work(one, Use.fixed(one, length), original)) for one in (spec, plain))
        share = self.budget.compute or (min(fixed, 0.85 * most) if parent.is_cut else constants.FIRST_COMPUTE)
        # Masking costs about half as much again as the uncut model's own pass.
        masked_ms, ms = (part * self.job.baseline.teacher_ms for part in (1.5 * most, share))
        steps = evaluator.affordable_steps(constants.GATE_EPOCHS, masked_ms, seconds)
        model = evaluator.apply(parent, Prune(Shape.of(plain)))
        model = evaluator.train(model, TrainGates(steps, compute=share), masked_ms)
        model = evaluator.train(
            model, Distill(evaluator.affordable_steps(constants.GATED_EPOCHS, ms, seconds)), ms
        )
        for _ in range(_TRIES):
            candidate = self.state.add(model, ShiftGates(share))
            wanted = float(np.clip(share * self._correction(candidate), 0.1 * most, most))
            if self.budget.compute or abs(wanted - share) < 0.015 or evaluator.candidates_left < 1:
                return
            share = wanted

    def _correction(self, candidate: Candidate) -> float:
        """The budget used falls about as the cube of the compute, and time rises about in step with it."""
        ratio = max(self.state.constraint_ratio(candidate), 0.3) / 0.93
        return 1 / ratio if self.budget.allowed is None else ratio ** (1 / 3)

    def ablation(self, final: Compressed) -> Iterator[tuple[str, Compressed]]:
        if has_gates(final.module):
            yield "Gates", Compressed(in_float(final.module), final.steps)
