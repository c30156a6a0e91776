"""Inputs that a user's own model takes as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import torch

from lissom.data.batch import Batch
from lissom.errors import DataError, OptionError


@dataclass(frozen=True)
class TensorPreprocessing:
    """None. The one tensor goes by the name that photos have."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "int64"] = "float32"

    chunk: ClassVar = 64

    def __bool__(self) -> bool:
        return bool(self.shape)

    @classmethod
    def like(cls, inputs: torch.Tensor) -> Self:
        return cls(tuple(inputs.shape[1:]), "float32" if inputs.is_floating_point() else "int64")

    def overridden(self, **options: object) -> Self:
        if given := [name for name, value in options.items() if value is not None]:
            raise OptionError(f"--{given[0]} does not apply to a model that takes ready tensors; drop it")
        return self

    def __str__(self) -> str:
        return f"none; takes {self.dtype} tensors of shape {self.shape}"

    def prepare(self, item: object) -> np.ndarray:
        if not isinstance(item, torch.Tensor | np.ndarray):
            raise DataError(f"an input is a {type(item).__name__}; give tensors of shape {self.shape}")
        return self.arguments(item[None])["pixel_values"][0].numpy(force=True)

    def truncates(self, prepared: np.ndarray) -> bool:
        return False

    def collate(self, prepared: Sequence[np.ndarray]) -> Batch:
        return {"pixel_values": torch.from_numpy(np.stack(prepared))}

    def arguments(self, pixel_values: object) -> Batch:
        inputs = torch.as_tensor(pixel_values)
        if self.like(inputs) != self:
            raise DataError(
                f"the inputs are {inputs.dtype} of shape {tuple(inputs.shape[1:])}; "
                f"give {self.dtype} of shape {self.shape}"
            )
        return {"pixel_values": inputs.to(getattr(torch, self.dtype))}


# That of a module which says nothing about its inputs. It alone is false.
UNSTATED = TensorPreprocessing(())
