"""Teaches a student the original's answers: first its head alone, on frozen features, and then all of it."""

import copy
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from lissom.compress.compressor import Compressor, Step, Stop, TrainingStep
from lissom.compress.distillation import Distiller
from lissom.metrics.classification import Classifier, MultiLabel
from lissom.metrics.metric import Metric
from lissom.nn import Encoder
from lissom.runtime.backends import run_pool
from lissom.runtime.graph import body_and_head
from lissom.runtime.program import Program
from lissom.runtime.workload import has_fast_bf16
from lissom.training.loop import Trainer, TrainingBatch, TrainingConfig
from lissom.training.ridge import fitted_linear

# Weight decays, for features of unit variance and a sum over the inputs. Five kinds of flower did best at
# 100, with a quarter fewer changed answers than at 10; and 77 intents at 1 or less.
_DECAYS, _MOST_INPUTS = (400, 100, 25, 6, 1.5, 0.4, 0.1), 4000


@torch.enable_grad()
def _fitted(features: Tensor, wanted: Tensor, metric: Metric, decay: float) -> tuple[Tensor, Tensor]:
    """The weight (F, C) and bias (C,) with the least divergence from the `wanted` outputs (N, C)."""
    scale, weight = wanted.std(0).mean(), torch.zeros(features.shape[1], wanted.shape[1], requires_grad=True)
    bias = (wanted.mean(0) / scale).requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=60, history_size=8, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = metric.divergence(scale * (features @ weight + bias), wanted)
        (total := total + decay / len(features) * weight.square().sum()).backward()
        return total.detach()

    optimiser.step(loss)
    return scale * weight.detach(), scale * bias.detach()


def fitted_head(features: Tensor, wanted: Tensor, metric: Metric) -> dict[str, Tensor]:
    """The weights of a linear layer from `features` (N, F) to the original's outputs (N, C)."""
    if not isinstance(metric, Classifier | MultiLabel):
        return fitted_linear(features, wanted).state_dict()
    mean, spread = features.mean(0), features.var(0).mean().sqrt() + 1e-9
    features, held = (features - mean) / spread, torch.arange(len(features)) % 5 == 0
    best, least = float(_DECAYS[0]), math.inf
    for decay in _DECAYS:
        weight, bias = _fitted(features[~held], wanted[~held], metric, decay)
        outputs = features[held] @ weight + bias
        # Decay also makes a head less sure of everything, which changes no answer.
        divergence = min(
            float(metric.divergence(scale * outputs, wanted[held])) for scale in (1, 1.2, 1.5, 2)
        )
        if divergence >= least:
            break
        best, least = decay, divergence
    weight, bias = _fitted(features, wanted, metric, best)
    return {"weight": (weight / spread).T.contiguous(), "bias": bias - mean @ weight / spread}


def _copy(module: nn.Module) -> nn.Module:
    return module.clone() if isinstance(module, Encoder) else copy.deepcopy(module)


@dataclass(frozen=True)
class FitHead(Step):
    """Fits a student's last linear layer, in seconds: a linear probe on the original's outputs."""

    def fits(self, module: nn.Module) -> bool:
        return True

    def apply(self, compressor: Compressor, module: nn.Module) -> nn.Module:
        teacher, workload = compressor.teacher, compressor.workload
        train = compressor.train_split.sample(_MOST_INPUTS, compressor.seed)
        runner = Program(module, teacher.program.example, hidden=True).start(teacher.runtime, workload)
        features = run_pool(runner, train.pool, workload.batch_size)[:, train.outputs.shape[1] :]
        module = _copy(module)
        *_, head = (one for one in module.modules() if isinstance(one, nn.Linear))
        head.load_state_dict(fitted_head(features, train.outputs, compressor.metric))
        return module


class _Evaluating(nn.Module):
    """Keeps a model out of training mode: a few small batches would spoil its batch norms."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs)


def teach(
    compressor: Compressor, student: nn.Module, training: TrainingConfig, passes: int, stop: Stop
) -> int:
    """Trains it in place, in several `passes` over the same random views, and gives the steps taken."""
    distiller, views = Distiller.of(compressor), math.ceil(training.steps / passes)
    head = body_and_head(compressor.original.module)[1]

    @torch.no_grad()
    def batch(step: int) -> TrainingBatch:
        inputs, features = distiller.answered(step % views)
        return TrainingBatch(inputs, head(features))

    terms = {"outputs": lambda ours, theirs: compressor.metric.student_loss(ours.float(), theirs)}
    return Trainer(_Evaluating(student), terms, training).run(map(batch, range(training.steps)), stop).steps


@dataclass(frozen=True)
class TrainStudent(TrainingStep):
    """Distils the original's outputs into all of a student's weights (Hinton et al.)."""

    passes: int = 2

    def fits(self, module: nn.Module) -> bool:
        return 0 <= self.taken <= self.steps and self.passes > 0

    def train(
        self, compressor: Compressor, module: nn.Module, views: int, stop: Stop
    ) -> tuple[nn.Module, int]:
        student, bf16 = _copy(module), has_fast_bf16("cpu")
        # A batch norm leaves a convolution's size arbitrary, so its rate is relative to that.
        training = (
            TrainingConfig(self.steps, 1e-4, bf16)
            if compressor.is_text
            else TrainingConfig(self.steps, 6e-4, bf16, relative=True)
        )
        if not compressor.is_text:
            student.requires_grad_(True).to(memory_format=torch.channels_last)
        taken = self.steps and teach(compressor, student, training, self.passes, stop)
        return student.to(memory_format=torch.contiguous_format), taken

    def describe(self) -> str:
        return "distilled" * bool(self.taken)
