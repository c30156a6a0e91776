"""How much of a batch a back end gets in one call, so that no batch size exhausts the memory."""

import math
from collections.abc import Sequence
from typing import Any

from lissom.data.batch import AnyBatch, batch_size, first_of
from lissom.runtime.workload import Workload

# On a CPU, padding included. Larger calls are no faster.
MAX_TOKENS = 16 * 512
MAX_VALUES = 64 * 3 * 224 * 224
_GPU_FACTOR = 16


def most_rows(shape: Sequence[int], is_text: bool, workload: Workload) -> int:
    """For inputs that each have this `shape`: some whole batches, or an even part of one."""
    limit = (MAX_TOKENS if is_text else MAX_VALUES) * (1 if workload.device == "cpu" else _GPU_FACTOR)
    most, size = max(1, limit // max(1, math.prod(shape))), workload.batch_size
    if most >= size:
        return most // size * size
    even, streams = math.ceil(size / math.ceil(size / most)), workload.streams
    return even if even < streams else math.ceil(even / streams) * streams


def most_rows_of(batch: AnyBatch, workload: Workload) -> int:
    return most_rows(first_of(batch).shape[1:], "input_ids" in batch, workload)


def call_size(batch: AnyBatch, workload: Workload) -> int:
    """The rows in one call, when a full batch of inputs like these is run."""
    return min(workload.batch_size, most_rows_of(batch, workload))


def split(batch: AnyBatch, rows: int) -> list[Any]:
    """In order, each part with at most `rows`."""
    if (count := batch_size(batch)) <= rows:
        return [batch]
    return [{name: x[start : start + rows] for name, x in batch.items()} for start in range(0, count, rows)]
