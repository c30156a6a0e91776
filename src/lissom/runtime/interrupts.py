"""Ctrl-C and SIGTERM, during a run whose work must not be lost."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)


class Interrupts:
    """Defers a stop signal until the `with` block ends. A second Ctrl-C still stops at once.

    The caller's own handlers are left alone. A signal that would have ended the process does so afterwards.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._allowed, self._replaced = False, dict[int, Any]()

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        if self.received and self.ends_process:
            signal.raise_signal(self.received)

    @property
    def ends_process(self) -> bool:
        return self.received is not None and self._replaced[self.received] == signal.SIG_DFL

    def _handle(self, number: int, _: object) -> None:
        again, self.received = self.received is not None, number
        if self._allowed or (again and number == signal.SIGINT):
            self._allowed = False
            raise KeyboardInterrupt
        # Not print(), which a signal may have interrupted.
        with suppress(OSError):
            os.write(2, b"\nlissom: saving the work so far; Ctrl-C again stops at once\n")

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Within this, a stop signal raises KeyboardInterrupt."""
        if self.received:
            raise KeyboardInterrupt
        self._allowed = True
        try:
            yield
        finally:
            self._allowed = False
