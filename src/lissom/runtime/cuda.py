"""Running an encoder as CUDA graphs, which launch all of its kernels at once."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch, batch_size
from lissom.runtime import limits
from lissom.runtime.workload import Workload

# Texts are padded to a multiple of this, so that a few graphs serve every length.
_LENGTH_STEP = 16


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    output: Tensor


class Session:
    """Replays a CUDA graph. Its shapes are fixed, so the last batch of a call is filled up."""

    def __init__(self, module: nn.Module, workload: Workload, compiled: bool) -> None:
        weight = next(module.parameters())
        self._device, self._dtype, self._workload = weight.device, weight.dtype, workload
        self._forward: Callable[..., Tensor] = (
            torch.compile(module, dynamic=False, fullgraph=True) if compiled else module
        )
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._memory, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()
        self._stream: torch.cuda.Stream | None = None  # of the last call

    def __call__(self, batch: Batch) -> Tensor:
        """-> (B, ...) in fp32, on the device."""
        shape, is_text = list(next(iter(batch.values())).shape[1:]), "input_ids" in batch
        if is_text:
            shape[0] += -shape[0] % _LENGTH_STEP
        rows = min(self._workload.batch_size, limits.most_rows(shape, is_text, self._workload))
        # Tensors made in inference mode could not be filled outside it.
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            # A call returns before the GPU has copied its output, and the next may be on another stream.
            stream = torch.cuda.current_stream()
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            outputs = [self._replay(part, (rows, *shape)) for part in limits.split(batch, rows)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _replay(self, batch: Batch, key: tuple[int, ...]) -> Tensor:
        count = batch_size(batch)
        if key not in self._recordings:
            self._recordings[key] = self._record(batch, key)
        graph, inputs, output = self._recordings[key]
        for name, x in batch.items():
            if name == "attention_mask":
                inputs[name].zero_()
            inputs[name][:count, : x.shape[1]].copy_(x)
        graph.replay()
        return output[:count].to(torch.float32, copy=True)

    def _record(self, like: Batch, shape: tuple[int, ...]) -> _Recording:
        inputs = {
            name: torch.ones(
                shape, dtype=self._dtype if x.is_floating_point() else x.dtype, device=self._device
            )
            for name, x in like.items()
        }
        if "attention_mask" in like:
            # The padding may reach past the model's last position, which no real text does.
            inputs["attention_mask"][:, int((like["attention_mask"] > 0).sum(1).max()) :] = 0
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Compiling, and a library's first call, cannot be recorded.
        with torch.cuda.stream(stream):
            self._forward(**inputs)
            self._forward(**inputs)
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            output = self._forward(**inputs)
        return _Recording(graph, inputs, output)
