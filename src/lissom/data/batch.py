"""What every kind of preprocessing makes. Serving works on NumPy's arrays, and the rest on tensors."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

type Batch = dict[str, Tensor]  # a model's keyword arguments
type Arrays = dict[str, np.ndarray]
type AnyBatch = Mapping[str, Any]  # either


def is_torch(value: object, *path: str) -> bool:
    """Whether it is of the class at this `path` in PyTorch. None is, until PyTorch has been imported."""
    found: Any = sys.modules.get("torch")
    for name in path:
        found = getattr(found, name, None)
    return found is not None and isinstance(value, found)


def is_tensor(value: object) -> TypeIs[Tensor]:
    return is_torch(value, "Tensor")


def is_array(value: object) -> TypeIs[np.ndarray | Tensor]:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_floating(x: np.ndarray | Tensor) -> bool:
    return x.is_floating_point() if is_tensor(x) else x.dtype.kind == "f"


def as_array(x: object) -> np.ndarray:
    """A tensor of floats becomes fp32, since NumPy has no bf16."""
    if is_tensor(x):
        return (x.float() if x.is_floating_point() else x).numpy(force=True)
    return np.asarray(x)


def as_arrays(batch: AnyBatch) -> Arrays:
    """As a graph takes them."""
    arrays = zip(batch, map(as_array, batch.values()), strict=True)
    return {name: np.ascontiguousarray(x, np.float32 if is_floating(x) else None) for name, x in arrays}


def as_tensors(batch: AnyBatch, device: Any = None) -> Batch:
    import torch

    return {name: torch.as_tensor(x, device=device) for name, x in batch.items()}


def _library(x: object) -> Any:
    return sys.modules["torch"] if is_tensor(x) else np


def like(x: Any, other: Any) -> Any:
    """`x` as an array or as a tensor, whichever the `other` is, and on its device."""
    return _library(other).as_tensor(x, device=other.device) if is_tensor(other) else as_array(x)


def zeros_like(other: Any, *shape: int) -> Any:
    return _library(other).zeros(shape, dtype=other.dtype, device=other.device)


def first_of(batch: AnyBatch) -> Any:
    return next(iter(batch.values()))


def batch_size(batch: AnyBatch) -> int:
    return len(first_of(batch))


def lengths_of(batch: AnyBatch) -> np.ndarray:
    """(B,) the tokens of each text, or zeros."""
    if "attention_mask" not in batch:
        return np.zeros(batch_size(batch), int)
    return (as_array(batch["attention_mask"]) > 0).sum(1)


def rows_of[Own: AnyBatch](batch: Own, rows: np.ndarray) -> Own:
    """These ascending rows, without padding that only the others needed."""
    if len(rows) == batch_size(batch):
        return batch
    part: Any = {name: x[rows] for name, x in batch.items()}
    if "attention_mask" in part:
        used = np.flatnonzero(as_array(part["attention_mask"]).any(0))[-1] + 1
        part = {name: x[:, :used] for name, x in part.items()}
    return part


def unpadded(ids: np.ndarray) -> Batch:
    """Texts (B, L) that are all of one length."""
    return as_tensors({"input_ids": ids.astype(np.int64), "attention_mask": np.ones(ids.shape, np.int64)})


def at_length[Own: (np.ndarray, Tensor)](outputs: Own, length: int) -> Own:
    """A token classifier's (B, L, C), cut or padded with zeros."""
    if (missing := length - outputs.shape[1]) <= 0:
        return outputs[:, :length]
    padding = zeros_like(outputs, len(outputs), missing, outputs.shape[2])
    return _library(outputs).concatenate([outputs, padding], 1)


def concatenated[Own: (np.ndarray, Tensor)](parts: Sequence[Own]) -> Own:
    """The outputs for several batches. Those that have a row for each token are padded to the longest."""
    longest = max(part.shape[1] for part in parts)
    return _library(parts[0]).concatenate([at_length(part, longest) for part in parts])


class Collating:
    """The base of each preprocessing."""

    def arrays(self, prepared: Sequence[np.ndarray]) -> Arrays:
        raise NotImplementedError

    def collate(self, prepared: Sequence[np.ndarray]) -> Batch:
        """As `arrays`, in PyTorch."""
        return as_tensors(self.arrays(prepared))
