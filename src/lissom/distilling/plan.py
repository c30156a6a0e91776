"""The user's options for training, and the defaults for those that they leave out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lissom.distilling.parties import Party
from lissom.errors import OptionError
from lissom.results import Task
from lissom.training.loop import Optimiser

OPTIMISERS: dict[str, Optimiser] = {
    "adamw": partial(torch.optim.AdamW, betas=(0.9, 0.99), weight_decay=0.02, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}
MATCHES: dict[str, Task] = {"logits": "classes", "embedding": "embedding", "values": "regression"}


@dataclass(frozen=True)
class Wishes:
    epochs: int | None = None
    learning_rate: float | None = None
    optimizer: str | Callable[..., torch.optim.Optimizer] = "adamw"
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

    @property
    def optimiser(self) -> Optimiser:
        return OPTIMISERS[self.optimizer.lower()] if isinstance(self.optimizer, str) else self.optimizer

    @property
    def optimiser_name(self) -> str:
        return (
            self.optimizer
            if isinstance(self.optimizer, str)
            else getattr(self.optimizer, "__name__", "custom")
        )

    def epochs_for(self, student: Party) -> int:
        return self.epochs or (3 if student.decoder else 12)

    def temperature_for(self, student: Party) -> float:
        return self.temperature or (1.0 if student.decoder else 3.0)

    def rate_for(self, student: Party) -> float:
        """Wider models want smaller steps, and a pretrained transformer has the most to forget."""
        trained = sum(tensor.numel() for tensor in student.module.parameters() if tensor.requires_grad)
        rate = float(np.clip(3 / math.sqrt(trained), 3e-4, 1e-2))
        batch_norms = any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) for part in student.module.modules()
        )
        rate *= 0.2 if student.pretrained and not batch_norms else 1
        return self.learning_rate or rate * (30 if self.optimizer == "sgd" else 1)
