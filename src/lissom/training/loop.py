"""The one training loop: a student learns a teacher's outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch

# The teacher is told which batch it is shown, so that it can remember its answers.
Teacher = Callable[[int, Batch], Tensor]
LossTerm = Callable[[Tensor, Tensor], Tensor]  # (student's outputs, teacher's outputs) -> scalar

_WARM_UP = 0.08


@dataclass
class History:
    """The value of each loss term, at each step that was taken."""

    losses: list[dict[str, float]] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self.losses)


@contextmanager
def _accelerator() -> Iterator[Any]:
    from accelerate import Accelerator, state

    # Accelerate's state is one per process, and ours would fix the precision of the user's next run.
    theirs = state.is_initialized()
    try:
        yield Accelerator(device_placement=False)
    finally:
        if not theirs:
            state.AcceleratorState._reset_state(reset_partial_state=True)


def train(
    teacher: Teacher,
    student: nn.Module,
    batches: Iterable[tuple[int, Batch]],
    terms: Mapping[str, LossTerm],
    steps: int,
    learning_rate: float,
    bf16: bool = False,
    stop: Callable[[int], bool] = lambda step: False,
) -> History:
    """Trains `student` in place, at a rate that rises quickly and falls to zero at `steps`.

    It ends early, with the last good weights, if `stop(step)` is true or a gradient is not finite.
    """
    history = History()
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    with _accelerator() as accelerator, torch.enable_grad():
        model, optimiser = accelerator.prepare(student.train(), optimiser)
        for step, (key, batch) in enumerate(islice(batches, steps)):
            if stop(step):
                break
            for group in optimiser.param_groups:
                group["lr"] = learning_rate * min((step + 1) / math.ceil(_WARM_UP * steps), 1 - step / steps)
            targets = teacher(key, batch)
            with torch.autocast(parameters[0].device.type, torch.bfloat16, enabled=bf16):
                outputs = model(**batch)
            losses = {name: term(outputs.float(), targets.to(outputs.device)) for name, term in terms.items()}
            accelerator.backward(sum(losses.values()))
            if not accelerator.clip_grad_norm_(parameters, 1.0).isfinite():
                break
            optimiser.step()
            optimiser.zero_grad()
            history.losses.append({name: loss.item() for name, loss in losses.items()})
    student.eval().zero_grad()
    return history
