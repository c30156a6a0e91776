"""Back-end selection: finds the fastest runtime that gives the right answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lissom.errors import ModelError, first_line
from lissom.runtime import limits
from lissom.runtime.backends import Runner, Runtime, Startable
from lissom.runtime.probe import Probe
from lissom.runtime.timing import affordable_turns, on_device, quick_time, time_in_turns
from lissom.runtime.workload import Workload, return_free_memory

# A runtime that first takes this many times the best time is not timed again.
_CONTENDING = 1.8


@dataclass
class BackendSelection:
    """The runtimes that were about as fast as any, in order of speed; and what became of the others."""

    runners: dict[Runtime, Runner] = field(default_factory=dict)
    ms: dict[Runtime, float] = field(default_factory=dict)
    refused: dict[Runtime, str] = field(default_factory=dict)

    @property
    def winner(self) -> Runtime:
        if not self.runners:
            reasons = "; ".join(f"{runtime.title()} {reason}" for runtime, reason in self.refused.items())
            raise ModelError(f"no runtime runs this model correctly here ({reasons}); try another --device")
        return next(iter(self.runners))


def select_backend(
    program: Startable, runtimes: Sequence[Runtime], workload: Workload, probe: Probe
) -> BackendSelection:
    """Starts each runtime, checks it against the probe, and times those that pass if there is a choice."""
    size = limits.call_size(probe.inputs, workload)
    result, batches = BackendSelection(), on_device(probe.batches(size), workload)
    for runtime in runtimes:
        # On a CPU, PyTorch is slow to import, and hardly ever wins.
        if runtime.backend == "pytorch" and any(one.backend != "pytorch" for one in result.runners):
            continue
        return_free_memory()
        try:
            result.runners[runtime] = program.start(runtime, workload)
            if not (error := probe.error(result.runners[runtime], size)) <= probe.tolerance:
                result.refused[runtime] = f"is off by {error:.1%}"
            elif len(runtimes) > 1:
                result.ms[runtime] = quick_time(result.runners[runtime], batches[0])
        except Exception as failure:  # each back end has errors of its own, and another one may serve
            result.refused[runtime] = f"failed: {first_line(failure)}"
        # Each holds the weights once or twice, so those with no chance go at once.
        hopeless = {key for key, ms in result.ms.items() if ms > _CONTENDING * min(result.ms.values())}
        for key in (hopeless | result.refused.keys()) & result.runners.keys():
            del result.runners[key]
    if len(result.runners) > 1:
        # Other work on the machine only ever adds time, so each gets its lower quartile.
        times = time_in_turns(result.runners, batches, affordable_turns(5, size * min(result.ms.values())))
        result.ms |= {runtime: float(np.percentile(own, 25)) for runtime, own in times.items()}
        result.runners = dict(sorted(result.runners.items(), key=lambda item: result.ms[item[0]]))
    return result
