"""The time that a run has, and what it is doing with it."""

import time
from collections.abc import Callable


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
