"""The original: its conversion checked, its fastest runtime found, and both timed."""

from dataclasses import dataclass

import numpy as np
import torch

from lissom.data.labels import UNLABELLED
from lissom.data.pool import Pool, Reader, nothing_readable
from lissom.data.sources import Example
from lissom.models.anatomy import Upstream
from lissom.models.model import Original
from lissom.models.parity import check_parity, full_precision
from lissom.nn.encoder import Encoder, Headless
from lissom.runtime import backends
from lissom.runtime.backends import Program, Runner, Runtime
from lissom.runtime.selection import HALF_TOLERANCE, Probe, select_backend
from lissom.runtime.timing import time_in_turns, timing_batches
from lissom.runtime.workload import Workload
from lissom.search.clock import Clock
from lissom.search.plan import Plan

# With fewer distinct inputs than this, no cut could be checked, so none is made.
MIN_INPUTS = 40
MAX_BYTES_HELD = 1_200_000_000
MAX_INPUTS_HELD = 40_000
# The share of the run that reading and scoring the inputs may take.
_DATA_SHARE = 0.25


@dataclass(frozen=True)
class Baseline:
    """The original in PyTorch, and its features on the fastest runtime: the teacher."""

    upstream: Runner
    upstream_ms: float
    program: Program
    teacher: Runner
    teacher_ms: float
    runtime: Runtime
    exact: Runtime  # the fastest in fp32
    seconds: float  # to export the original and race the runtimes; later steps take time in proportion
    inputs: int  # how many the time and the memory allow


def measure_baseline(
    original: Original,
    model: Upstream,
    encoder: Encoder,
    examples: list[Example],
    workload: Workload,
    clock: Clock,
    plan: Plan | None,
) -> Baseline:
    started, upstream = clock.elapsed, backends.pytorch(model, workload)
    first = _first_inputs(Reader(original.preprocessing, workload.threads), examples)
    reading_ms = 1000 * (clock.elapsed - started) / len(first)
    sample = first.batch(np.arange(8) % len(first), workload.device)
    with torch.no_grad(), full_precision():
        features = encoder.features(**sample)
    check_parity(lambda: encoder.head(features), lambda: upstream(sample))

    started, runtimes = clock.elapsed, backends.available(workload)
    runtimes = [plan.teacher] if plan and plan.teacher in runtimes else runtimes
    program = Program(Headless(encoder), sample)
    result = select_backend(program, runtimes, workload, Probe(sample, features.cpu(), HALF_TOLERANCE))
    teacher, turns = result.runners[result.winner], 12 if encoder.spec.is_text else 3
    times = time_in_turns({0: upstream, 1: teacher}, timing_batches(first, workload, turns), turns)
    upstream_ms, teacher_ms = (float(np.median(ms)) for ms in times.values())

    # A quarter of the inputs go through PyTorch, and another quarter through every candidate.
    affordable = 1000 * _DATA_SHARE * clock.seconds / (reading_ms + upstream_ms / 4 + 2.5 * teacher_ms)
    fitting = MAX_BYTES_HELD // (first.inputs[0].nbytes + 3 * features[0].nbytes + 4 * encoder.spec.outputs)
    inputs = int(min(max(affordable, 2 * MIN_INPUTS), MAX_INPUTS_HELD, fitting))
    exact = min(
        (one for one in result.ms if one.precision == "fp32"),
        key=result.ms.__getitem__,
        default=backends.PYTORCH,
    )
    return Baseline(
        upstream,
        upstream_ms,
        program,
        teacher,
        teacher_ms,
        result.winner,
        exact,
        clock.elapsed - started,
        inputs,
    )


def _first_inputs(reader: Reader, examples: list[Example]) -> Pool:
    size = 16 + 2 * reader.preprocessing.chunk
    for start in range(0, len(examples), size):
        if len(pool := reader.read(examples[start : start + size], np.full(size, UNLABELLED))):
            return pool
    raise nothing_readable(reader.unreadable)
