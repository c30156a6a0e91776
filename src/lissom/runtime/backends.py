"""One model, started on PyTorch, ONNX Runtime or OpenVINO."""

import copy
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, batch_size
from lissom.nn import Encoder
from lissom.runtime.export import to_onnx
from lissom.runtime.workload import Workload, has_fast_bf16, torch_threads

Runner = Callable[[Batch], Tensor]  # -> (B, outputs) in fp32
Precision = Literal["fp32", "bf16", "fp16"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TITLES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "pytorch": "PyTorch"}


@dataclass(frozen=True)
class Runtime:
    """A back end, and the precision of all that is not int8."""

    backend: Literal["openvino", "onnxruntime", "pytorch"]
    precision: Precision

    def title(self, int8: bool = False) -> str:
        mixed = "int8+" if int8 and self.backend != "pytorch" else ""
        return f"{_TITLES[self.backend]} {mixed}{self.precision}"


PYTORCH = Runtime("pytorch", "fp32")
ONNX_RUNTIME = Runtime("onnxruntime", "fp32")


@cache
def _openvino() -> Any:
    import openvino

    return openvino.Core()


def available(device: str) -> list[Runtime]:
    """The runtimes that this machine has for a device, at the precisions that its hardware speeds up."""
    runtimes = []
    if device == "cpu" and find_spec("openvino"):
        native = _openvino().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precisions: list[Precision] = ["bf16", "fp16", "fp32"]
        runtimes += [Runtime("openvino", name) for name in precisions if name.upper() in native]
    if device == "cpu" and find_spec("onnxruntime"):
        runtimes.append(ONNX_RUNTIME)
    if device != "cpu":
        runtimes.append(Runtime("pytorch", "fp16"))
    if has_fast_bf16(device):
        runtimes.append(Runtime("pytorch", "bf16"))
    return [*runtimes, PYTORCH]


class Program:
    """A module and its ONNX graph, which is exported when first needed."""

    def __init__(self, module: nn.Module, example: Batch, onnx: bytes | None = None) -> None:
        self.module, self.example = module, example
        if onnx is not None:
            self.onnx = onnx

    @cached_property
    def onnx(self) -> bytes:
        return to_onnx(
            _placed(self.module, "cpu", torch.float32),
            {name: x[:2].cpu() for name, x in self.example.items()},
        )

    def start(self, runtime: Runtime, workload: Workload) -> Runner:
        if runtime.backend == "openvino":
            return _OpenVino(self.onnx, runtime.precision, workload)
        if runtime.backend == "onnxruntime":
            return _onnx_runtime(self.onnx, workload)
        # PyTorch has no int8 kernels worth using here, so it runs the same weights in float.
        module = self.module.dequantised() if isinstance(self.module, Encoder) else self.module
        return pytorch(module, workload, runtime.precision)


def _placed(module: nn.Module, device: str, dtype: torch.dtype) -> nn.Module:
    weight = next(module.parameters())
    if (weight.device, weight.dtype) == (torch.empty(0, device=device).device, dtype):
        return module
    return copy.deepcopy(module).to(device, dtype)


def pytorch(module: nn.Module, workload: Workload, precision: Precision = "fp32") -> Runner:
    dtype = _DTYPES[precision]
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


def _onnx_runtime(graph: bytes, workload: Workload) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = workload.threads
    options.log_severity_level = 3
    # Idle threads would otherwise spin, and take the cores from decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, _arrays(batch))[0])


class _OpenVino:
    """Fixed shapes run a tenth faster, so photos go through in full batches and then one by one."""

    def __init__(self, graph: bytes, precision: Precision, workload: Workload) -> None:
        self._graph, self._batch_size = graph, workload.batch_size
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}[precision],
            "INFERENCE_NUM_THREADS": workload.threads,
        }
        self._requests: dict[int | None, Any] = {}
        self._lock = threading.Lock()

    def _infer(self, arrays: dict[str, np.ndarray], size: int | None) -> np.ndarray:
        with self._lock:
            if size not in self._requests:
                model = _openvino().read_model(self._graph)
                if size:
                    model.reshape({name: list(array.shape) for name, array in arrays.items()})
                self._requests[size] = (
                    _openvino().compile_model(model, "CPU", self._settings).create_infer_request()
                )
            return self._requests[size].infer(arrays, share_inputs=True)[0]

    def __call__(self, batch: Batch) -> Tensor:
        arrays = _arrays(batch)
        if "input_ids" in arrays:
            return torch.from_numpy(self._infer(arrays, None))
        full, rest = divmod(batch_size(batch), self._batch_size)
        outputs, start = [], 0
        for size in [self._batch_size] * full + [1] * rest:
            outputs.append(self._infer({name: x[start : start + size] for name, x in arrays.items()}, size))
            start += size
        return torch.from_numpy(np.concatenate(outputs))


def run_all(runner: Runner, batches: Iterable[Batch]) -> Tensor:
    """The outputs (N, outputs) for every batch, on the CPU."""
    return torch.cat([runner(batch).cpu() for batch in batches])
