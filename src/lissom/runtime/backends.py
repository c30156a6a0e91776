"""One model, started on PyTorch, ONNX Runtime or OpenVINO."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, concatenated
from lissom.data.pool import Pool
from lissom.nn.encoder import Encoder, Headless, WithHidden
from lissom.runtime import cuda, limits, onnx_runtime, openvino, pieces
from lissom.runtime.export import to_onnx
from lissom.runtime.graph import Graph, with_hidden
from lissom.runtime.guarded import Guarded, Runner
from lissom.runtime.workload import Workload, has_fast_bf16, torch_threads

Precision = Literal["fp32", "bf16", "fp16"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TITLES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "pytorch": "PyTorch"}


@dataclass(frozen=True)
class Runtime:
    """A back end, and the precision of all that is not int8."""

    backend: Literal["openvino", "onnxruntime", "pytorch"]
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


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, own in DTYPES.items() if own == dtype)


def available(workload: Workload, compiling: bool = False) -> list[Runtime]:
    """The runtimes that this machine has, at the precisions that its hardware speeds up.

    `compiling` takes ten seconds or more, so it is for a finished model, and one of fixed shapes.
    """
    runtimes, device = [], workload.device
    if device == "cpu" and find_spec("openvino"):
        native = openvino.native_precisions()
        precisions: list[Precision] = ["bf16", "fp16", "fp32"]
        runtimes += [Runtime("openvino", name) for name in precisions if name.upper() in native]
        if workload.streams > 1:
            runtimes.insert(0, replace(runtimes[0], split=True))
    if device == "cpu" and find_spec("onnxruntime"):
        runtimes.append(ONNX_RUNTIME)
    halves = [Runtime("pytorch", "fp16")] * (device != "cpu")
    halves += [Runtime("pytorch", "bf16")] * has_fast_bf16(device)
    if device != "cpu":
        runtimes += [replace(halves[0], launch="compiled CUDA graph")] * compiling
        runtimes += [replace(half, launch="CUDA graph") for half in halves]
    return [*runtimes, *halves, PYTORCH]


def able_to_run(module: nn.Module, runtimes: Iterable[Runtime]) -> list[Runtime]:
    """Those that run a saved module. PyTorch needs an encoder, and a CUDA graph one with no gates."""
    if not isinstance(module, Encoder):
        return [runtime for runtime in runtimes if runtime.backend != "pytorch"]
    return [runtime for runtime in runtimes if runtime.launch == "eager" or not module.spec.gates]


class Program:
    """A module and its ONNX graph, which is exported when first needed.

    If `hidden`, its runners give the input of its last linear layer after its outputs.
    """

    def __init__(
        self, module: nn.Module, example: Batch, onnx: bytes | None = None, hidden: bool = False
    ) -> None:
        self.module, self.example, self.hidden = module, example, hidden
        if onnx := onnx or (module.onnx if isinstance(module, Graph) else None):
            self.onnx = onnx

    @cached_property
    def onnx(self) -> bytes:
        return self.exported()

    def exported(self, folded: bool = True) -> bytes:
        """Unless its constants are `folded`, the graph's weights are the module's, under their names."""
        example = {name: x[:2].cpu() for name, x in self.example.items()}
        return to_onnx(_placed(self.module, "cpu", torch.float32), example, folded)

    def _last(self, graph: bytes) -> bytes:
        return with_hidden(graph) if self.hidden else graph

    @cached_property
    def _pieces(self) -> list[bytes]:
        return pieces.graphs_of(
            cast(Encoder, _placed(cast(Encoder, self.module), "cpu", torch.float32)), self.example
        )

    def start(self, runtime: Runtime, workload: Workload) -> Runner:
        return Guarded(partial(self._runner, runtime, workload), runtime.title(), workload)

    def _runner(self, runtime: Runtime, workload: Workload) -> Runner:
        if runtime.backend == "openvino":
            if "input_ids" not in self.example:
                workload = replace(workload, batch_size=limits.call_size(self.example, workload))
            streams = workload.streams if runtime.split else 1
            # Another's graph may have no positions to spare for padding.
            step = 8 if isinstance(self.module, Encoder | Headless) else 1
            *earlier, last = self._pieces if pieces.suits(self.module) else [self.onnx]
            sessions = [
                openvino.Session(
                    graph, runtime.precision, workload.batch_size, workload.threads, streams, step
                )
                for graph in (*earlier, self._last(last))
            ]
            return lambda batch: torch.from_numpy(pieces.run(sessions, _arrays(batch)))
        if runtime.backend == "onnxruntime":
            session = onnx_runtime.Session(self._last(self.onnx), workload.threads)
            return lambda batch: torch.from_numpy(session(_arrays(batch))[0])
        # PyTorch has no int8 kernels worth using here, so it runs the same weights in float.
        module = self.module.dequantised() if isinstance(self.module, Encoder) else self.module
        if self.hidden:
            if not isinstance(module, Encoder):
                return _eager(Graph(self._last(self.onnx)), workload, "fp32")
            module = WithHidden(module.spec, module.state_dict())
        if runtime.launch == "eager" or (isinstance(module, Encoder) and module.spec.gates):
            return _eager(module, workload, runtime.precision)
        module = _placed(module, workload.device, DTYPES[runtime.precision])
        return cuda.Session(module, workload, runtime.compiles)


def _placed(module: nn.Module, device: str, dtype: torch.dtype) -> nn.Module:
    weight = next(module.parameters(), None)
    if weight is None or (weight.device, weight.dtype) == (torch.empty(0, device=device).device, dtype):
        return module
    return copy.deepcopy(module).to(device, dtype)


def pytorch(module: nn.Module, workload: Workload, precision: Precision = "fp32") -> Runner:
    """Any module, as it is."""
    title = Runtime("pytorch", precision).title()
    return Guarded(partial(_eager, module, workload, precision), title, workload)


def _eager(module: nn.Module, workload: Workload, precision: Precision) -> Runner:
    dtype = DTYPES[precision]
    module = _placed(module, workload.device, dtype)

    def run(batch: Batch) -> Tensor:
        with torch.no_grad(), torch_threads(workload.threads):
            placed = {
                name: x.to(workload.device, dtype if x.is_floating_point() else None)
                for name, x in batch.items()
            }
            return module(**placed).float()

    return run


def _arrays(batch: Batch) -> dict[str, np.ndarray]:
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}
    return {name: np.ascontiguousarray(x.numpy(force=True)) for name, x in tensors.items()}


def run_all(runner: Runner, batches: Iterable[Batch]) -> Tensor:
    """The outputs (N, outputs) for every batch, on the CPU."""
    return concatenated([runner(batch).cpu() for batch in batches])


def run_pool(runner: Runner, pool: Pool, size: int) -> Tensor:
    """The same for a pool, in its order. Texts of like length run together, which is quicker."""
    order = np.arange(len(pool)) if pool.lengths is None else pool.lengths.argsort(kind="stable")
    return run_all(runner, pool.subset(order).batches(size))[order.argsort()]
