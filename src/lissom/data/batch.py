"""What every kind of preprocessing makes."""

from torch import Tensor

Batch = dict[str, Tensor]  # a model's keyword arguments


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))
