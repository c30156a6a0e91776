"""Runs a teacher or a student, and reads its outputs and its hidden modules' outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, batch_size
from lissom.data.documents import real
from lissom.errors import OptionError, some
from lissom.models.model import Model
from lissom.runtime.graph import parameter_count
from lissom.runtime.limits import split
from lissom.runtime.workload import has_fast_bf16

# Below this many parameters, casting costs more than bf16 gains.
_MIXED_FROM = 1_000_000
# More inputs at once than this fall out of a CPU's cache, and can take several times as long each.
_CPU_PIECE = 64


def gains_from_bf16(model: Model, device: str) -> bool:
    return has_fast_bf16(device) and parameter_count(model.module) >= _MIXED_FROM


def autocast(model: Model, device: str) -> torch.autocast:
    return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=gains_from_bf16(model, device))


def placed(batch: Batch, device: str) -> Batch:
    return {name: x.to(device) for name, x in batch.items()}


def finished(model: Model, batch: Batch, outputs: Tensor) -> Tensor:
    """The module's `outputs` or, for a language model, the logits (T, V) of the real tokens."""
    if model.decoder is None:
        return outputs
    return model.decoder.logits(real(batch, outputs).to(model.decoder.model.dtype))


@torch.no_grad()
def outputs_and_hidden(model: Model, hidden: Sequence[str], device: str, batch: Batch) -> list[Tensor]:
    """The module's outputs, and then those of its `hidden` modules, each with a row for every input."""
    pieces = []
    for piece in split(placed(batch, device), _CPU_PIECE if device == "cpu" else batch_size(batch)):
        with autocast(model, device), tapped(model, hidden) as states:
            outputs = model.module(**piece)
        pieces.append([x.float() for x in (outputs, *states)])
    return [*map(torch.cat, zip(*pieces, strict=True))]


class ProjectedStudent(nn.Module):
    """Gives the student's outputs, and then its `hidden` modules', projected to the teacher's widths."""

    def __init__(self, student: Model, hidden: Sequence[str], widths: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self._model, self.student, self.hidden = student, student.module, hidden
        self.projections = nn.ModuleList(nn.Linear(*pair) for pair in widths)

    def forward(self, **batch: Tensor) -> list[Tensor]:
        with tapped(self._model, self.hidden) as states:
            outputs = finished(self._model, batch, self.student(**batch))
        projected = [project(state.float()) for project, state in zip(self.projections, states, strict=True)]
        return [x.float() for x in (outputs, *projected)]


@contextmanager
def tapped(model: Model, names: Sequence[str]) -> Iterator[list[Tensor]]:
    """The outputs of these modules as (B, N, D), in this order, once the model has run."""
    modules, seen = dict(model.root.named_modules() if names else ()), list[Any]([None] * len(names))
    if unknown := [name for name in names if name not in modules]:
        raise OptionError(
            f"{model.name} has no module {some(unknown)}; name one such as "
            f"{some([name for name in modules if name][:3])}"
        )

    def keep(place: int, _: nn.Module, __: object, output: Any) -> None:
        while not isinstance(output, Tensor):
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        # Maps of convolutions have their channels first.
        seen[place] = (
            output.flatten(2).transpose(1, 2)
            if output.ndim > 3
            else output.reshape(len(output), -1, output.shape[-1])
        )

    with ExitStack() as hooks:
        for place, name in enumerate(names):
            hooks.enter_context(modules[name].register_forward_hook(partial(keep, place)))
        yield seen
    if silent := [name for name, output in zip(names, seen, strict=True) if output is None]:
        raise OptionError(f"{model.name} never ran {some(silent)}; name a module that it calls")


def prefer_channels_last(model: Model) -> None:
    """Deep convolutional networks run far faster so. A user's own class may view its maps, and break."""
    convolutions = sum(isinstance(part, nn.Conv2d) for part in model.module.modules())
    if model.is_pretrained and convolutions > 8:
        model.module.to(memory_format=torch.channels_last)
