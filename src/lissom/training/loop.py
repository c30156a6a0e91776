"""The one training loop: a student learns a teacher's outputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.training.processes import ONE_PROCESS, ProcessGroup

LossTerm = Callable[[Any, Any], Tensor]  # (student's outputs, targets) -> their mean over the inputs
# (parameter groups, lr=rate) -> one, or several that share the parameters among them
Optimiser = Callable[..., torch.optim.Optimizer | list[torch.optim.Optimizer]]

_WARM_UP = 0.08


class TrainingBatch(NamedTuple):
    """This process's part of one step."""

    inputs: Batch
    targets: Any  # the teacher's outputs, and whatever else the loss terms read
    share: float = 1.0  # of the step's inputs, among all the processes


def adamw(groups: Any, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=0, fused=True)


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of one run. The rate rises quickly, and falls to zero at `steps`."""

    steps: int
    learning_rate: float
    bf16: bool = False
    optimiser: Optimiser = adamw
    relative: bool = False  # whether each tensor's rate is multiplied by the size of its weights
    boosts: Mapping[str, float] = field(default_factory=dict)  # or by one of these, by its name


@dataclass
class History:
    """The value of each loss term, at each step that was taken."""

    losses: list[dict[str, float]] = field(default_factory=list)
    diverged: bool = False
    stopped: bool = False

    @property
    def steps(self) -> int:
        return len(self.losses)


class Trainer:
    """Trains `student` in place. Weights in half precision are stepped as copies in fp32."""

    def __init__(
        self,
        student: nn.Module,
        terms: Mapping[str, LossTerm],
        training: TrainingConfig,
        processes: ProcessGroup = ONE_PROCESS,
    ) -> None:
        self.step, self._terms, self._training, self._processes = 0, terms, training, processes
        self._student, self._parallel = student, processes.parallel(student)
        named = {name: one for name, one in student.named_parameters() if one.requires_grad}
        own = list(named.values())
        self._weights = [one if one.element_size() > 2 else one.detach().float() for one in own]
        self._halves = [pair for pair in zip(own, self._weights, strict=True) if pair[0] is not pair[1]]
        boosted: dict[float, list[Tensor]] = {}
        for name, weight in zip(named, self._weights, strict=True):
            boosted.setdefault(training.boosts.get(name, 1.0), []).append(weight)
        groups = [{"params": weights, "scale": scale} for scale, weights in boosted.items()]
        if training.relative:
            groups = [
                {"params": [one], "scale": float(one.detach().square().mean().sqrt())}
                for one in self._weights
            ]
        made = training.optimiser(groups, lr=training.learning_rate)
        self._optimisers = made if isinstance(made, list) else [made]

    def run(
        self, batches: Iterable[TrainingBatch], stop: Callable[[int], bool] = lambda step: False
    ) -> History:
        """Trains until the last step, the main process's `stop(step)`, or a gradient that is not finite."""
        history, training = History(), self._training
        self._student.train()
        norms = (part for part in self._student.modules() if getattr(part, "track_running_stats", False))
        batches, statistics = iter(batches), [buffer for norm in norms for buffer in norm.buffers()]
        while self.step < training.steps:
            # Asked before a train_batch is taken, so that a later run can go on with it.
            history.stopped = self._processes.broadcast(self._processes.is_main and stop(self.step))
            if history.stopped or (train_batch := next(batches, None)) is None:
                break
            before = [buffer.clone() for buffer in statistics]
            losses = self._backward(train_batch)
            if not nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True).isfinite():
                history.diverged = True
                for buffer, good in zip(statistics, before, strict=True):
                    buffer.copy_(good)
                break
            rate = min((self.step + 1) / math.ceil(_WARM_UP * training.steps), 1 - self.step / training.steps)
            for optimiser in self._optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = training.learning_rate * rate * group["scale"]
                optimiser.step()
            self._round_to_halves()
            self.step += 1
            history.losses.append(losses)
        self._forget_gradients()
        self._student.eval()
        return history

    def _forget_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    @torch.enable_grad()
    def _backward(self, train_batch: TrainingBatch) -> dict[str, float]:
        self._forget_gradients()
        with torch.autocast(self._weights[0].device.type, torch.bfloat16, enabled=self._training.bf16):
            outputs = self._parallel(**train_batch.inputs)
        losses = {name: term(outputs, train_batch.targets) for name, term in self._terms.items()}
        # The processes' gradients are averaged, and their parts of a step need not be equal.
        (torch.stack([*losses.values()]).sum() * (train_batch.share * self._processes.size)).backward()
        for half, weight in self._halves:
            weight.grad, half.grad = None if half.grad is None else half.grad.float(), None
        return {name: loss.item() * train_batch.share for name, loss in losses.items()}

    @torch.no_grad()
    def _round_to_halves(self) -> None:
        for half, weight in self._halves:
            half.copy_(weight)

    def tensors(self) -> dict[str, Tensor]:
        """All that it takes, with the student's own state, to go on from here."""
        return {
            "step": torch.tensor(self.step),
            **{f"exact.{place}": weight for place, (_, weight) in enumerate(self._halves)},
            **{
                f"optimiser.{number}.{place}.{name}": torch.as_tensor(value)
                for number, optimiser in enumerate(self._optimisers)
                for place, own in optimiser.state_dict()["state"].items()
                for name, value in own.items()
                if value is not None
            },
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.step = int(tensors["step"])
        for number, optimiser in enumerate(self._optimisers):
            moments: dict[int, dict[str, Tensor]] = {}
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            for key, tensor in tensors.items():
                if key.startswith(f"optimiser.{number}."):
                    *_, place, name = key.split(".", 3)
                    # A fused step pairs values by their place in memory, so the layouts must agree.
                    if tensor.shape == (weight := weights[int(place)]).shape:
                        tensor = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)
                    moments.setdefault(int(place), {})[name] = tensor
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        for index, (_, weight) in enumerate(self._halves):
            weight.copy_(tensors[f"exact.{index}"])
