"""The user's options for training, and the defaults for those that they leave out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lissom.errors import OptionError
from lissom.models.model import Model
from lissom.results import Task
from lissom.training.loop import Optimiser

_ADAMW = partial(torch.optim.AdamW, betas=(0.9, 0.99), weight_decay=0.02, fused=True)
_MUON = partial(torch.optim.Muon, weight_decay=0.02, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")


def _muon(groups: list[dict[str, Any]], lr: float) -> list[torch.optim.Optimizer]:
    """For the wide matrices, with AdamW for the rest. From random weights it needs half the epochs."""
    (group,) = groups
    wide = {tensor: tensor.ndim == 2 and min(tensor.shape) >= 32 for tensor in group["params"]}
    shares = ((_MUON, [x for x in wide if wide[x]]), (_ADAMW, [x for x in wide if not wide[x]]))
    return [make([group | {"params": own}], lr=lr) for make, own in shares if own]


OPTIMISERS: dict[str, Optimiser] = {
    "adamw": _ADAMW,
    "muon": _muon,
    "adam": partial(torch.optim.Adam, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}
# Each one's best rate, as a multiple of Adam's.
_RATE_FACTORS = {"muon": 3, "sgd": 30}
MATCHES: dict[str, Task] = {"logits": "classes", "embedding": "embedding", "values": "regression"}


@dataclass(frozen=True)
class DistillConfig:
    epochs: int | None = None
    learning_rate: float | None = None
    optimizer: str | Callable[..., torch.optim.Optimizer] | None = None
    temperature: float | None = None
    label_weight: float = 0.0
    match: str | None = None
    hidden: Mapping[str, str] | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate", "temperature"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise OptionError(f"--{name.replace('_', '-')} must be above zero")
        if not 0 <= self.label_weight <= 1:
            raise OptionError("--label-weight must be from 0 to 1")
        if isinstance(self.optimizer, str) and self.optimizer.lower() not in OPTIMISERS:
            raise OptionError(f"--optimizer must be one of {', '.join(OPTIMISERS)}")
        if self.match not in (None, *MATCHES):
            raise OptionError(f"--match must be one of {', '.join(MATCHES)}")
        if not isinstance(self.hidden, Mapping) and any(pair.count("=") != 1 for pair in self.hidden):
            raise OptionError(
                "--hidden takes a module of the student and one of the teacher, such as layer3=blocks.8"
            )

    @property
    def pairs(self) -> list[Any]:
        """Of a student's module and a teacher's."""
        return (
            [*self.hidden.items()]
            if isinstance(self.hidden, Mapping)
            else [pair.split("=") for pair in self.hidden]
        )

    def optimiser_for(self, student: Model) -> tuple[str, Optimiser]:
        """And its name."""
        if callable(self.optimizer):
            return getattr(self.optimizer, "__name__", "custom"), self.optimizer
        name = (self.optimizer or ("adamw" if student.is_pretrained else "muon")).lower()
        return name, OPTIMISERS[name]

    def epochs_for(self, student: Model, inputs: int) -> int:
        return self.epochs or (3 if student.decoder else int(np.clip(350_000 / inputs, 3, 12)))

    def temperature_for(self, student: Model) -> float:
        return self.temperature or (1.0 if student.decoder else 3.0)

    def rate_for(self, student: Model) -> float:
        """Wider models want smaller steps, and a pretrained transformer has the most to forget."""
        trained = sum(tensor.numel() for tensor in student.module.parameters() if tensor.requires_grad)
        rate = float(np.clip(3 / math.sqrt(trained), 3e-4, 1e-2))
        batch_norms = any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) for part in student.module.modules()
        )
        rate *= 0.2 if student.is_pretrained and not batch_norms else 1
        return self.learning_rate or rate * _RATE_FACTORS.get(self.optimiser_for(student)[0], 1)
