"""Wraps a back end's runner so that it is safe in a server."""

import re
import threading
from collections.abc import Callable
from typing import Any

from lissom.data.batch import AnyBatch, concatenated, first_of, is_tensor, like
from lissom.errors import LissomError, ModelError, first_line
from lissom.runtime import forks, limits
from lissom.runtime.workload import Workload

# -> (B, outputs) in fp32, which no later call changes. It takes tensors or arrays, and gives the same.
type Runner = Callable[[Any], Any]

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

    def __call__(self, batch: AnyBatch) -> Any:
        given, parts = first_of(batch), limits.split(batch, limits.most_rows_of(batch, self._workload))
        try:
            with forks.postponed():
                if len(parts) == 1:
                    outputs = self._runner(batch)
                else:
                    # A tensor may be a view that keeps all of its part's activations.
                    each = map(self._runner, parts)
                    outputs = concatenated([own.clone() if is_tensor(own) else own for own in each])
                # Tensors stay on their device, since moving them would wait for it.
                return outputs if is_tensor(outputs) and is_tensor(given) else like(outputs, given)
        except LissomError, MemoryError:
            raise
        except Exception as error:  # each back end has errors of its own
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(f"{self._title} ran out of memory; try a smaller batch") from error
            raise ModelError(f"{self._title} failed ({first_line(error)}); try another --runtime") from error


class Lazy:
    """The runner that `start` makes, once it is first called."""

    def __init__(self, start: Callable[[], Runner]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._runner: Runner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._start,)

    def started(self) -> Runner:
        with forks.postponed(), self._lock:
            self._runner = self._runner or self._start()
            return self._runner

    def __call__(self, batch: AnyBatch) -> Any:
        return self.started()(batch)
