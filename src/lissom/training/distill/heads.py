"""The teacher and the student, behind one signature."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch
from lissom.data.documents import real
from lissom.data.labels import Classes
from lissom.data.pool import Preprocessing
from lissom.errors import LissomError, ModelError, OptionError, first_line, some
from lissom.models.families.decoder import Decoder
from lissom.models.foreign import Adapted
from lissom.nn import DenseSpec, Encoder
from lissom.results import Task

_HEAD_RIDGE = 0.1


@dataclass(frozen=True)
class Party:
    """Whatever is None, the model does not state."""

    name: str
    revision: str | None
    module: nn.Module  # takes a batch's tensors by name, and gives one tensor
    root: nn.Module  # as the user knows it, with the names that they know its parts by
    preprocessing: Preprocessing | None
    task: Task | None
    classes: Classes | None
    pretrained: bool
    # Of a student that may be given a new head: its features, and the model with a linear layer after them.
    refit: Callable[[], tuple[nn.Module, Callable[[nn.Linear, Task], nn.Module]]] | None = None
    decoder: Decoder | None = None
    tokenizer: Any = None

    def trial(self, role: str, batch: Batch) -> Tensor:
        try:
            with torch.no_grad():
                return self.module.eval()(**batch)
        except LissomError:
            raise
        except Exception as error:  # a user's own model can raise anything
            shapes = ", ".join(str(tuple(x.shape)) for x in batch.values())
            raise ModelError(
                f"the {role} fails on inputs of shape {shapes} ({first_line(error)}); give it what it takes"
            ) from error


class Hidden(nn.Module):
    """A language model as far as its head: (B, L, D), which is far smaller to keep than its logits."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder, self.model = decoder, decoder.model

    def forward(self, **batch: Tensor) -> Tensor:
        return self.decoder.hidden(batch)


def finished(party: Party, batch: Batch, outputs: Tensor) -> Tensor:
    """For a language model, the logits (T, V) of the real tokens."""
    if party.decoder is None:
        return outputs
    return party.decoder.logits(real(batch, outputs).to(party.decoder.model.dtype))


def encoder_refit(encoder: Encoder) -> tuple[nn.Module, Callable[[nn.Linear, Task], nn.Module]]:
    """A classifier's last layer is replaced, and an embedder gets one more."""
    head = encoder.spec.head
    dense = head.dense[:-1] if encoder.spec.named_outputs else head.dense
    body = encoder.changed(head=replace(head, task="embedding", dense=dense, normalise=False))

    def headed(linear: nn.Linear, task: Task) -> nn.Module:
        weights = {f"head.{len(dense)}.{name}": x for name, x in linear.state_dict().items()}
        new = replace(
            head,
            task=task,
            dense=(*dense, DenseSpec(linear.out_features)),
            normalise=head.normalise and task == "embedding",
        )
        return encoder.changed(weights, head=new)

    return body, headed


def foreign_refit(body: nn.Module) -> tuple[nn.Module, Callable[[nn.Linear, Task], nn.Module]]:
    return Adapted(body), lambda linear, task: Adapted(body, linear)


def fitted_head(features: Tensor, targets: Tensor) -> nn.Linear:
    """The ridge regression of `targets` (N, outputs) on `features` (N, F)."""
    features, targets = features.double(), targets.double()
    centred = features - features.mean(0)
    gram = centred.T @ centred
    ridge = _HEAD_RIDGE * max(1, len(gram) / len(features)) * gram.diagonal().mean() + 1e-12
    weight = torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), centred.T @ targets)
    linear = nn.Linear(len(weight), weight.shape[1], device=weight.device)
    linear.load_state_dict({"weight": weight.T, "bias": targets.mean(0) - features.mean(0) @ weight})
    return linear


@contextmanager
def tapped(party: Party, names: Sequence[str]) -> Iterator[list[Tensor]]:
    """The outputs of these modules as (B, N, D), in this order, once the model has run."""
    modules, seen = dict(party.root.named_modules()), list[Any]([None] * len(names))
    if unknown := [name for name in names if name not in modules]:
        raise OptionError(
            f"{party.name} has no module {some(unknown)}; name one such as "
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
        raise OptionError(f"{party.name} never ran {some(silent)}; name a module that it calls")


def size_of(module: nn.Module) -> tuple[int, int]:
    """Its parameters, and the bytes of all its tensors."""
    return sum(x.numel() for x in module.parameters()), int(
        np.sum([x.nbytes for x in (*module.parameters(), *module.buffers())])
    )


def prefer_channels_last(party: Party) -> None:
    """Deep convolutional networks run far faster so. A user's own class may view its maps, and break."""
    convolutions = sum(isinstance(part, nn.Conv2d) for part in party.module.modules())
    if party.pretrained and convolutions > 8:
        party.module.to(memory_format=torch.channels_last)
