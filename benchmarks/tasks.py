"""What a case is. Its models, inputs and scores come from the upstream libraries, and not from lissom."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    model: torch.nn.Module
    encode: Callable[[list], Arrays]
    calibration: list
    inputs: list
    # A value (rows, ...) for each scored row, from the outputs (inputs, width); and the score of some rows.
    outcomes: Callable[[np.ndarray], np.ndarray]
    score: Callable[[np.ndarray], float] = lambda hits: 100 * float(hits.mean())
    small: Callable[[], torch.nn.Module] | None = None  # makes a small classifier for the same tensors


@dataclass(frozen=True)
class Case:
    model: str
    train: str
    options: tuple[str, ...]
    task: Callable[[Case, Path], Task]
    # Makes a model and its data in a folder, and gives the case that names them.
    prepared: Callable[[Case, Path, Path], Case] = lambda case, data, place: case


class Pixels(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, read: Callable) -> None:
        super().__init__()
        self.model, self.read = model, read
        # The wrapper too: the ONNX exporter leaves all of its parts in the wrapper's mode.
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.read(self.model(pixel_values))


class Words(Pixels):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.read(self.model(input_ids=input_ids, attention_mask=attention_mask), attention_mask)


class Pairs(Pixels):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.read(self.model(input_ids, attention_mask, token_type_ids))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
