"""What a long run is doing, and how long it has left, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from lissom.report.text import printable
from lissom.results import Epoch

_LOG_EVERY_SECONDS = 20


def log_epoch(epoch: Epoch, seconds_left: float) -> None:
    """A line that stays, above any live one."""
    minutes, seconds = divmod(round(seconds_left), 60)
    scores = f"mean loss {epoch.loss:.4g}, held-out {epoch.measure} {epoch.score:.2f}"
    print(f"Epoch {epoch.number}: {scores}, about {minutes}:{seconds:02} left", file=sys.stderr, flush=True)


@contextmanager
def showing_progress(
    enabled: bool, seconds_left: Callable[[], float] | None = None, chatty: bool = True
) -> Iterator[Callable[[str], None]]:
    """Gives a function that announces an activity: on one live line, or in a log if no one is watching."""
    console = Console(stderr=True, quiet=not enabled)

    def line(activity: str) -> Text:
        if seconds_left is None:
            return Text(printable(activity))
        minutes, seconds = divmod(max(0, round(seconds_left())), 60)
        return Text(f"[at most {minutes}:{seconds:02} left] {printable(activity)}")

    if enabled and (console.is_terminal or console.is_jupyter):
        with console.status("", refresh_per_second=2) as status:
            yield lambda activity: status.update(line(activity))
        return

    last_topic, last_time = "", time.monotonic()

    def record(activity: str) -> None:
        nonlocal last_topic, last_time
        topic = activity.partition(" (")[0]
        if (chatty and topic != last_topic) or time.monotonic() - last_time > _LOG_EVERY_SECONDS:
            last_topic, last_time = topic, time.monotonic()
            console.print(line(activity), soft_wrap=True)

    yield record
