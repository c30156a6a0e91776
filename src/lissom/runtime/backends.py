"""One model, started on ONNX Runtime, OpenVINO or PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lissom.data.batch import AnyBatch, as_arrays, concatenated, is_tensor
from lissom.data.pool import Pool
from lissom.runtime import limits, onnx_runtime, openvino
from lissom.runtime.guarded import Guarded, Runner
from lissom.runtime.onnx_graph import OnnxGraph
from lissom.runtime.workload import Backend, Workload, has_fast_bf16
from lissom.spec import EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

Precision = Literal["fp32", "bf16", "fp16"]

_TITLES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "pytorch": "PyTorch"}


@dataclass(frozen=True)
class Runtime:
    """A back end, and the precision of all that is not int8."""

    backend: Backend
    precision: Precision
    split: bool = False  # whether the cores each take their own share of a batch
    launch: Literal["eager", "CUDA graph", "compiled CUDA graph"] = "eager"

    def title(self, int8: bool = False) -> str:
        mixed = "int8+" if int8 and self.backend != "pytorch" else ""
        manner = " (batch split)" if self.split else "" if self.launch == "eager" else f" ({self.launch})"
        return f"{_TITLES[self.backend]} {mixed}{self.precision}{manner}"

    @property
    def compiles(self) -> bool:
        return self.launch == "compiled CUDA graph"


PYTORCH = Runtime("pytorch", "fp32")
ONNX_RUNTIME = Runtime("onnxruntime", "fp32")


def available(workload: Workload, compiling: bool = False) -> list[Runtime]:
    """The runtimes that this machine has and the workload allows, at the precisions that are fast here.

    `compiling` takes ten seconds or more, so it is for a finished model, and one of fixed shapes.
    """
    runtimes, device = [], workload.device

    def has(backend: Backend, package: str) -> bool:
        return workload.runtime in (None, backend) and bool(find_spec(package))

    if device == "cpu" and has("openvino", "openvino"):
        native = openvino.native_precisions()
        precisions: list[Precision] = ["bf16", "fp16", "fp32"]
        runtimes += [Runtime("openvino", name) for name in precisions if name.upper() in native]
        if workload.streams > 1:
            runtimes.insert(0, replace(runtimes[0], split=True))
    if device == "cpu" and has("onnxruntime", "onnxruntime"):
        runtimes.append(ONNX_RUNTIME)
    if not has("pytorch", "torch"):
        return runtimes
    halves = [Runtime("pytorch", "fp16")] * (device != "cpu")
    halves += [Runtime("pytorch", "bf16")] * (not runtimes and has_fast_bf16(device))
    if device != "cpu":
        runtimes += [replace(halves[0], launch="compiled CUDA graph")] * compiling
        runtimes += [replace(half, launch="CUDA graph") for half in halves]
    return [*runtimes, *halves, PYTORCH]


class Startable:
    """A graph that the back ends can start; and for PyTorch, its module.

    If `hidden`, its runners give the input of its last linear layer after its outputs.
    """

    example: AnyBatch
    spec: EncoderSpec | None  # if it is an encoder
    hidden = False

    @property
    def onnx(self) -> OnnxGraph:
        raise NotImplementedError

    @property
    def pieces(self) -> Sequence[OnnxGraph]:
        """Those that OpenVINO runs in the graph's place, if it has token gates."""
        raise NotImplementedError

    @property
    def module(self) -> nn.Module:
        raise NotImplementedError

    @property
    def runs_in_pytorch(self) -> bool:
        return self.spec is not None

    def able_to_run(self, runtimes: Iterable[Runtime]) -> list[Runtime]:
        """Those that run it once it is saved. A CUDA graph cannot have gates."""
        if not self.runs_in_pytorch:
            return [runtime for runtime in runtimes if runtime.backend != "pytorch"]
        return [one for one in runtimes if one.launch == "eager" or not (self.spec and self.spec.gates)]

    def start(self, runtime: Runtime, workload: Workload) -> Runner:
        return Guarded(partial(self._runner, runtime, workload), runtime.title(), workload)

    def _last(self, graph: OnnxGraph) -> OnnxGraph:
        return graph.with_hidden() if self.hidden else graph

    def _runner(self, runtime: Runtime, workload: Workload) -> Runner:
        if runtime.backend == "openvino":
            if "input_ids" not in self.example:
                workload = replace(workload, batch_size=limits.call_size(self.example, workload))
            streams = workload.streams if runtime.split else 1
            # Another's graph may have no positions to spare for padding.
            step = 8 if self.spec else 1
            *earlier, last = self.pieces or [self.onnx]
            settings = runtime.precision, workload.batch_size, workload.threads, streams, step
            sessions = [
                openvino.Session(partial(openvino.Replica, graph, *settings), workload.threads)
                for graph in (*earlier, self._last(last))
            ]
            return lambda batch: openvino.through_pieces(sessions, as_arrays(batch))
        if runtime.backend == "onnxruntime" or (self.hidden and not self.spec):
            session = onnx_runtime.Session(self._last(self.onnx), workload.threads)
            return lambda batch: session(as_arrays(batch))[0]
        from lissom.runtime import in_pytorch

        return in_pytorch.started(self.module, runtime, workload, self.hidden)


def run_all(runner: Runner, batches: Iterable[AnyBatch]) -> Any:
    """The outputs (N, outputs) for every batch, on the CPU."""
    return concatenated([own.cpu() if is_tensor(own) else own for own in map(runner, batches)])


def run_pool(runner: Runner, pool: Pool, size: int) -> Tensor:
    """The same for a pool, in its order. Texts of like length run together, which is quicker."""
    order = np.arange(len(pool)) if pool.lengths is None else pool.lengths.argsort(kind="stable")
    return run_all(runner, pool.subset(order).batches(size))[order.argsort()]
