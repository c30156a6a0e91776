"""Timing several models in turns, so that a machine's drift falls on all alike."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lissom.data.batch import AnyBatch, Batch, as_array, as_tensors, batch_size, lengths_of, rows_of
from lissom.data.pool import Pool
from lissom.results import Timing
from lissom.runtime.backends import Runner
from lissom.runtime.cascade import Cascade
from lissom.runtime.workload import Workload

MOST_TIMED = 512
_TURN_SECONDS, _RUNNER_SECONDS = 0.08, 2.5
_MAX_CALLS_A_TURN = 8


def _call(runner: Runner, batch: AnyBatch) -> float:
    start = time.perf_counter()
    if getattr(output := runner(batch), "is_cuda", False):
        import torch

        torch.cuda.synchronize(output.device)
    return time.perf_counter() - start


def quick_time(runner: Runner, batch: AnyBatch) -> float:
    """Milliseconds an input, at the best of a few calls or of one long one, for a runner that is warm."""
    seconds = [_call(runner, batch)]
    while sum(seconds) < 3 * _TURN_SECONDS and len(seconds) < 2 * _MAX_CALLS_A_TURN:
        seconds.append(_call(runner, batch))
    return 1000 * min(seconds) / batch_size(batch)


def affordable_turns(most: int, batch_ms: float) -> int:
    """A long call varies little, so it needs fewer."""
    return int(np.clip(1000 * _RUNNER_SECONDS / batch_ms, 2, most))


def time_in_turns[Key: Hashable](
    runners: Mapping[Key, Runner],
    batches: Mapping[Key, Sequence[AnyBatch]] | Sequence[AnyBatch],
    turns: int,
    sweeps: Mapping[Key, Sequence[AnyBatch]] | None = None,
    on_turn: Callable[[int], None] = lambda turn: None,
) -> dict[Key, np.ndarray]:
    """Milliseconds an input, (turns,), for each runner, on the same batches or each on its own.

    An adaptive runner's time depends on its inputs. One that is in `sweeps` gets a time for each of its
    batches there, which are spread over the turns.
    """
    own = batches if isinstance(batches, Mapping) else dict.fromkeys(runners, batches)
    for key, runner in runners.items():
        runner(own[key][0])
    times: dict[Key, list[float]] = {key: [] for key in runners}
    for turn in range(turns):
        on_turn(turn)
        for key, runner in runners.items():
            batch = own[key][turn % len(own[key])]
            # A short call is repeated: the first meets cold caches and the last runner's spinning threads.
            seconds = [_call(runner, batch)]
            if sweeps and key in sweeps:
                times[key] += [
                    1000 * _call(runner, one) / batch_size(one) for one in sweeps[key][turn::turns]
                ]
                continue
            while sum(seconds) < _TURN_SECONDS and len(seconds) < _MAX_CALLS_A_TURN:
                seconds.append(_call(runner, batch))
            times[key].append(1000 * float(np.median(seconds[1:] or seconds)) / batch_size(batch))
    return {key: np.array(values) for key, values in times.items()}


def seconds_by_stage(cascade: Cascade, batches: Iterable[Batch]) -> list[float]:
    seconds = dict.fromkeys(cascade.runners, 0.0)

    def timed(batch: Batch, runner: Runner, rows: np.ndarray) -> np.ndarray:
        start, outputs = time.perf_counter(), as_array(runner(rows_of(batch, rows)))
        seconds[runner] += time.perf_counter() - start
        return outputs

    for batch in batches:
        cascade.route(lengths_of(batch), partial(timed, batch))
    return list(seconds.values())


def on_device(batches: Iterable[AnyBatch], workload: Workload) -> list[Any]:
    return [batch if workload.device == "cpu" else as_tensors(batch, workload.device) for batch in batches]


def timing_batches(pool: Pool, workload: Workload, turns: int = MOST_TIMED) -> list[Batch]:
    """Full batches, a different one for each turn as far as the inputs and a little memory go."""
    count = int(np.clip(min(len(pool), MOST_TIMED) // workload.batch_size, 1, turns))
    return on_device(map(pool.batch, np.resize(np.arange(len(pool)), (count, workload.batch_size))), workload)


def summarise(runtime: str, times: np.ndarray, adaptive: bool = False) -> Timing:
    low, median, high = np.percentile(times, [25, 50, 75]).tolist()
    return Timing(runtime, float(times.mean()) if adaptive else median, low, high)
