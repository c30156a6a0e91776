"""The original as a model's last stage: its weights lie once, in a file that is read when first needed."""

import hashlib
import json
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import safetensors.numpy
from onnx import external_data_helper, numpy_helper
from torch import Tensor

from lissom.data.batch import Batch
from lissom.errors import ModelError
from lissom.runtime import forks
from lissom.runtime.guarded import Runner

FILE = "original.safetensors"
# The exporter's name for the module.
PREFIX = "module."


def with_weights_apart(graph: bytes, weights: dict[str, Tensor]) -> tuple[bytes, bytes]:
    """The graph, pointing into a safetensors file; and that file, which also has any other `weights`."""
    model = onnx.load_from_string(graph)
    # Runtimes read small tensors, such as shapes, before they look for external data.
    large = [tensor for tensor in model.graph.initializer if len(tensor.raw_data) > 1024]
    arrays = {PREFIX + name: x.detach().cpu().contiguous().numpy() for name, x in weights.items()}
    file = safetensors.numpy.save(arrays | {tensor.name: numpy_helper.to_array(tensor) for tensor in large})
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:start])
    for tensor in large:
        first, end = header[tensor.name]["data_offsets"]
        external_data_helper.set_external_data(tensor, FILE, start + first, end - first)
        tensor.ClearField("raw_data")
    return model.SerializeToString(), file


def with_weights_inside(graph: bytes, file: bytes) -> bytes:
    """Undoes `with_weights_apart`."""
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            place = external_data_helper.ExternalDataInfo(tensor)
            start = place.offset or 0
            tensor.raw_data = file[start : start + (place.length or 0)]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model.SerializeToString()


class HeldFile:
    """Gives a file's bytes when called. It is kept open, so its folder may be replaced or removed."""

    def __init__(self, path: Path, digest: str) -> None:
        self._path, self._digest = path, digest
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise ValueError(f"{path.name} was cut short or changed")
            self._number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._number)

    def __call__(self) -> bytes:
        content = b""
        if os.fstat(self._number).st_size:
            # Unlike a read, this shares no position with a forked process.
            with mmap.mmap(self._number, 0, access=mmap.ACCESS_READ) as mapped:
                content = mapped[:]
        if hashlib.sha256(content).hexdigest() != self._digest:
            raise ModelError(f"{self._path} was overwritten after the model was loaded; load it again")
        return content

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bytes, self())


class Lazy:
    """The runner that `start` makes, once it is first called."""

    def __init__(self, start: Callable[[], Runner]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._runner: Runner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._start,)

    def started(self) -> Runner:
        with forks.postponed(), self._lock:
            self._runner = self._runner or self._start()
            return self._runner

    def __call__(self, batch: Batch) -> Tensor:
        return self.started()(batch)
