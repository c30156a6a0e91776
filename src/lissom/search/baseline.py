"""The evaluator's first measurements: the original's fastest runtime, and its time there and in PyTorch."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from lissom.compress.compressor import Teacher
from lissom.data.batch import Batch, as_array, as_arrays, rows_of
from lissom.data.labels import UNLABELLED
from lissom.data.pool import Pool, Preprocessing, Reader, nothing_readable
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import ModelError, first_line
from lissom.models.parity import check_parity, full_precision
from lissom.nn import Encoder
from lissom.runtime import backends
from lissom.runtime.backends import Runner, Runtime
from lissom.runtime.graph import Graph, body_and_head
from lissom.runtime.in_pytorch import pytorch
from lissom.runtime.probe import HALF_TOLERANCE, Probe
from lissom.runtime.program import Program
from lissom.runtime.selection import select_backend
from lissom.runtime.timing import affordable_turns, time_in_turns, timing_batches
from lissom.runtime.workload import Workload
from lissom.search import constants
from lissom.search.evaluator import Clock

MAX_BYTES_HELD = 1_200_000_000
MAX_INPUTS_HELD = 40_000


@dataclass(frozen=True)
class Baseline:
    upstream: Runner  # the original in PyTorch
    upstream_ms: float
    teacher: Teacher
    teacher_ms: float
    lone_cost: float  # the teacher's time for an input alone, over that in a batch
    exact: Runtime  # the fastest in fp32
    seconds: float  # to export the original and select its runtime; later steps take time in proportion
    inputs: int  # how many the time and the memory allow


def measure_baseline(
    original: nn.Module,
    module: nn.Module,
    preprocessing: Preprocessing,
    examples: list[Example],
    workload: Workload,
    clock: Clock,
    preferred: Runtime | None,
) -> Baseline:
    """Checks the `module` to be compressed against the `original` on the user's inputs, and times both."""
    started, upstream = clock.elapsed, pytorch(original, workload)
    first = _first_inputs(Reader(preprocessing, workload.threads), examples)
    reading_ms = 1000 * (clock.elapsed - started) / len(first)
    sample, (body, head) = first.batch(np.arange(8) % len(first), workload.device), body_and_head(module)
    with torch.no_grad(), full_precision():
        features = body(**sample)
        outputs = head(features)
    check_parity(lambda: outputs, lambda: upstream(sample))

    started, program = clock.elapsed, Program(body, sample)
    runtimes = program.able_to_run(backends.available(workload))
    probe = Probe(as_arrays(sample), as_array(features), HALF_TOLERANCE)
    if not isinstance(module, Encoder):
        _check_export(program, upstream, [sample, first.batch([len(first) - 1])])
    selection = select_backend(program, [preferred] if preferred in runtimes else runtimes, workload, probe)
    teacher = Teacher(program, selection.winner, selection.runners[selection.winner])
    turns = affordable_turns(
        12 if "input_ids" in sample else 3, workload.batch_size * min(selection.ms.values(), default=1)
    )
    full = timing_batches(first, workload, turns)
    lone = [rows_of(batch, np.arange(1)) for batch in full]
    runners = {0: upstream, 1: teacher.run, 2: teacher.run}
    times = time_in_turns(runners, {0: full, 1: full, 2: lone}, turns)
    upstream_ms, teacher_ms, lone_ms = (float(np.median(ms)) for ms in times.values())
    in_fp32 = (one for one in selection.ms if one.precision == "fp32")
    exact = min(in_fp32, key=selection.ms.__getitem__, default=runtimes[-1])
    exact = teacher.runtime if teacher.runtime.precision == "fp32" else exact

    # Each input is scored once. About half are scored again in full precision, and by int8 and the result.
    each = reading_ms + 2 * teacher_ms + (exact != teacher.runtime) * upstream_ms / 4
    affordable = 1000 * constants.DATA_SHARE * clock.seconds / each
    by_token = isinstance(preprocessing, TextPreprocessing) and outputs.ndim == 3
    held = outputs[0, 0].nbytes * getattr(preprocessing, "max_length", 1) if by_token else outputs[0].nbytes
    fitting = MAX_BYTES_HELD // (first.inputs[0].nbytes + 4 * held)
    inputs = int(min(max(affordable, 2 * constants.MIN_INPUTS), MAX_INPUTS_HELD, fitting))
    lone_cost, seconds = max(lone_ms / teacher_ms, 1), clock.elapsed - started
    return Baseline(upstream, upstream_ms, teacher, teacher_ms, lone_cost, exact, seconds, inputs)


def _check_export(program: Program, upstream: Runner, batches: list[Batch]) -> None:
    """A trace keeps only the branches and sizes that its example took, so it is tried on others."""
    try:
        graph = Graph(program.onnx)
        for batch in batches:
            check_parity(partial(graph, **batch), partial(upstream, batch), "its graph")
    except MemoryError:
        raise
    except Exception as error:  # an exporter or a runtime can raise anything
        raise ModelError(
            f"the model cannot be exported to ONNX ({first_line(error).partition(', so ')[0]}); "
            "it must not branch on its data, or fix the size of a batch"
        ) from error


def _first_inputs(reader: Reader, examples: list[Example]) -> Pool:
    size = 16 + 2 * reader.preprocessing.chunk
    for start in range(0, len(examples), size):
        if len(pool := reader.read(examples[start : start + size], np.full(size, UNLABELLED))):
            return pool
    raise nothing_readable(reader.unreadable)
