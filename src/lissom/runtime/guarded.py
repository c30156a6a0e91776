"""Wraps a back end's runner so that it is safe in a server."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lissom.data.batch import Batch
from lissom.errors import LissomError, ModelError, first_line
from lissom.runtime import forks, limits
from lissom.runtime.workload import Workload

Runner = Callable[[Batch], Tensor]  # -> (B, outputs) in fp32, which no later call changes

# How the back ends' allocators, oneDNN and Python's threads each say it.
_NO_MEMORY = re.compile(
    r"(?i)out of memory|(failed to|can't|cannot) alloc|bad_alloc|could not create a primitive$"
    r"|can't start new thread|resource temporarily unavailable",
    re.MULTILINE,
)


class Guarded:
    """The runner that `start` makes, with calls of bounded size that no fork interrupts.

    A back end's session cannot be pickled, so a copy starts its own.
    """

    def __init__(self, start: Callable[[], Runner], title: str, workload: Workload) -> None:
        self._start, self._title, self._workload = start, title, workload
        with forks.postponed():
            self._runner = start()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._start, self._title, self._workload)

    def __call__(self, batch: Batch) -> Tensor:
        parts = limits.split(batch, limits.most_rows_of(batch, self._workload))
        try:
            with forks.postponed():
                if len(parts) == 1:
                    return self._runner(batch)
                # An output may be a view that keeps all of its part's activations.
                return torch.cat([self._runner(part).clone() for part in parts])
        except LissomError, MemoryError:
            raise
        except Exception as error:  # each back end has errors of its own
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(f"{self._title} ran out of memory; try a smaller batch") from error
            raise ModelError(f"{self._title} failed ({first_line(error)}); try another --runtime") from error
