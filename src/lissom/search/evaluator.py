"""What every evaluator has: the clock, which no other part of the search reads, and the trace."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lissom.results import TraceEntry


class Clock:
    """The time that a run has. `announce` shows what it is doing."""

    def __init__(self, seconds: float, now: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._now, self._start = seconds, now, now()
        self.announce: Callable[[str], None] = lambda activity: None

    @property
    def elapsed(self) -> float:
        return self._now() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed


class Evaluator:
    """Makes and measures what strategies propose, and tells them how much time they have."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._reserve = 0.0  # seconds that are held back for later work
        self.trace: list[TraceEntry] = []

    @property
    def seconds_left(self) -> float:
        return self._clock.left - self._reserve

    @property
    def seconds_spent(self) -> float:
        return self._clock.elapsed

    def announce(self, activity: str) -> None:
        self._clock.announce(activity)

    @contextmanager
    def limited_to(self, share: float) -> Iterator[None]:
        """Within this, only a share of the time that is left shows."""
        held = max(self.seconds_left, 0) * (1 - share)
        self._reserve += held
        try:
            yield
        finally:
            self._reserve -= held

    def release_reserve(self) -> None:
        """For the final evaluation, which the time was held back for."""
        self._reserve = 0

    @contextmanager
    def traced(self, activity: str, model: str = "", **predicted: float | None) -> Iterator[dict[str, float]]:
        """Announces some work, and records it with its seconds and what is put in the yielded dict."""
        self.announce(f"{activity}: {model}" if model else activity)
        started, measured = self._clock.elapsed, dict[str, float]()
        yield measured
        known = {name: float(value) for name, value in predicted.items() if value is not None}
        self.trace.append(
            TraceEntry(activity, model, started, self._clock.elapsed - started, known, measured)
        )

    def note(self, decision: str) -> None:
        """Records a turn that a strategy took."""
        self.trace.append(TraceEntry(decision, "", self._clock.elapsed, 0, {}, {}))
