"""The time that a run has, and what it is doing with it."""

import time
import warnings
from collections.abc import Callable

from lissom.errors import first_line

# After these, a search's finished models are still good. Runtimes and process groups raise the last.
SEARCH_STOPS = (KeyboardInterrupt, MemoryError, RuntimeError)


def stopped_early(stop: BaseException) -> str:
    """A note for the summary."""
    if not (interrupted := isinstance(stop, KeyboardInterrupt)):
        warnings.warn(f"the search failed with {type(stop).__name__}: {first_line(stop)}", stacklevel=2)
    how = "was interrupted" if interrupted else "failed"
    return f"The search {how}, so this is the best model that it had by then."


class Clock:
    def __init__(self, seconds: float, announce: Callable[[str], None] = lambda activity: None) -> None:
        self.seconds, self.announce = seconds, announce
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed
