"""What every kind of preprocessing makes, and how it says that an input is broken."""

from torch import Tensor

from lissom.errors import DataError

Batch = dict[str, Tensor]  # a model's keyword arguments


class UnreadableError(DataError):
    """One input is broken. The others may still be used."""


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))
