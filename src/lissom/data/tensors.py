"""Inputs that a user's own model takes as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from lissom.data.batch import Arrays, Collating, as_array, is_array, is_floating
from lissom.errors import DataError, OptionError


@dataclass(frozen=True)
class TensorPreprocessing(Collating):
    """None. The one tensor goes by the name that photos have."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "int64"] = "float32"

    chunk: ClassVar = 64

    def __bool__(self) -> bool:
        return bool(self.shape)

    @classmethod
    def like(cls, inputs: Any) -> Self:
        return cls(tuple(inputs.shape[1:]), "float32" if is_floating(inputs) else "int64")

    def overridden(self, **options: object) -> Self:
        if given := [name for name, value in options.items() if value is not None]:
            raise OptionError(f"--{given[0]} does not apply to a model that takes ready tensors; drop it")
        return self

    def __str__(self) -> str:
        return f"none; takes {self.dtype} tensors of shape {self.shape}"

    def prepare(self, item: object) -> np.ndarray:
        if not is_array(item):
            raise DataError(f"an input is a {type(item).__name__}; give tensors of shape {self.shape}")
        return self.arguments(item[None])["pixel_values"][0]

    def truncates(self, prepared: np.ndarray) -> bool:
        return False

    def arrays(self, prepared: Sequence[np.ndarray]) -> Arrays:
        return {"pixel_values": np.stack(prepared)}

    def arguments(self, pixel_values: object) -> Arrays:
        inputs = as_array(pixel_values)
        if self.like(inputs) != self:
            raise DataError(
                f"the inputs are {inputs.dtype} of shape {tuple(inputs.shape[1:])}; "
                f"give {self.dtype} of shape {self.shape}"
            )
        return {"pixel_values": inputs.astype(self.dtype, copy=False)}


# That of a module which says nothing about its inputs. It alone is false.
UNSTATED = TensorPreprocessing(())
