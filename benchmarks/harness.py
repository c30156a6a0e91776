"""What the benchmarks share: their command line, and running lissom's own."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import lissom  # noqa: F401 - before the runtimes, to turn their telemetry off


def run(words: Sequence[object]) -> tuple[float, float]:
    """The minutes and the peak gigabytes of one lissom command."""
    command = [sys.executable, "-c", "from lissom.cli import main; main()", *map(str, words)]
    start = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit(f"lissom {words[0]} failed")
    return (time.monotonic() - start) / 60, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def make(words: Sequence[object], folder: Path, reuse: bool) -> str:
    """Writes `folder` with a lissom command, and says what that took."""
    record = folder.with_name(f"{folder.name}-made.txt")
    if not (reuse and record.exists()):
        record.write_text("made in {:.1f} minutes and {:.1f} GB".format(*run([*words, "-o", folder])))
    return record.read_text()


def parser(description: str, cases: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="measure the models of an earlier run")
    return parser


def main(parser: argparse.ArgumentParser, cases: Collection[str], measure: Callable[..., None]) -> None:
    options = vars(parser.parse_args())
    chosen = options.pop("cases")
    if unknown := set(chosen) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    options["out"].mkdir(parents=True, exist_ok=True)
    for name in chosen or cases:
        measure(name, **options)
