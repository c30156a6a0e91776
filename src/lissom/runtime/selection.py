"""Finding the fastest runtime that gives the right answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lissom.data.batch import Batch
from lissom.errors import ModelError, first_line
from lissom.nn import Encoder
from lissom.runtime import limits
from lissom.runtime.backends import Program, Runner, Runtime, run_all
from lissom.runtime.timing import on_device, quick_time, time_in_turns
from lissom.runtime.workload import Workload, return_free_memory

EXACT_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.05
# A runtime that first takes this many times the best time is not timed again.
_CONTENDING = 1.8


def relative_error(outputs: Tensor, expected: Tensor) -> float:
    """For rows (N, ...). A median, since rounding can tip a near-tie between two tokens."""
    outputs, expected = outputs.flatten(1), expected.flatten(1)
    errors = (outputs - expected).norm(dim=1)
    scale = expected.norm(dim=1).square().mean().sqrt().clamp_min(1e-12)
    return float(errors.median() / scale) if errors.isfinite().all() else float("inf")


@dataclass(frozen=True)
class Probe:
    """Inputs whose right outputs are known."""

    inputs: Batch
    outputs: Tensor
    tolerance: float

    @classmethod
    def of(cls, encoder: Encoder, inputs: Batch, exact: bool = False) -> "Probe":
        """`exact` rules out half precision."""
        with torch.no_grad():
            placed = {name: x.to(encoder.device) for name, x in inputs.items()}
            outputs = encoder(**placed).cpu()
            # Two correct int8 runs differ about as much as either does from float.
            floating = encoder.dequantised()
            rounding = relative_error(floating(**placed).cpu(), outputs) if encoder.spec.int8 else 0
            if encoder.spec.gates or any(layer.tokens for layer in encoder.spec.layers):
                # Half precision tips the choice among tokens, in any runtime.
                with torch.autocast(encoder.device.type, torch.bfloat16):
                    rounding = max(rounding, relative_error(floating(**placed).float().cpu(), outputs))
        return cls(inputs, outputs, EXACT_TOLERANCE if exact else max(HALF_TOLERANCE, 2.5 * rounding))

    def batches(self, size: int) -> list[Batch]:
        """The inputs in full batches, repeated as needed."""
        count = len(self.outputs)
        rows = torch.arange(-(-count // size) * size) % count
        return [{name: x[part] for name, x in self.inputs.items()} for part in rows.split(size)]

    def error(self, runner: Runner, batch_size: int) -> float:
        return relative_error(run_all(runner, self.batches(batch_size))[: len(self.outputs)], self.outputs)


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
    program: Program, runtimes: Sequence[Runtime], workload: Workload, probe: Probe
) -> BackendSelection:
    """Starts each runtime, checks it against the probe, and times those that pass if there is a choice."""
    size = limits.call_size(probe.inputs, workload)
    result, batches = BackendSelection(), on_device(probe.batches(size), workload)
    for runtime in runtimes:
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
        times = time_in_turns(result.runners, batches, turns=5)
        result.ms |= {runtime: float(np.percentile(own, 25)) for runtime, own in times.items()}
        result.runners = dict(sorted(result.runners.items(), key=lambda item: result.ms[item[0]]))
    return result
