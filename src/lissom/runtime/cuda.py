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
# Likewise for a batch that is not full. On an H100, DeiT-S takes 7.5 ms for 256 photos, and 0.5 ms for 8.
_ROWS_STEP, _MOST_SIZES = 8, 32


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor


class Session:
    """Replays CUDA graphs. The shapes of each are fixed, so a batch is filled up to the next that has one."""

    def __init__(self, module: nn.Module, workload: Workload, compiled: bool) -> None:
        weight = next(module.parameters())
        self._device, self._dtype, self._workload = weight.device, weight.dtype, workload
        self._compiled = compiled
        self._forward: Callable[..., Tensor] = (
            torch.compile(module, dynamic=False, fullgraph=True) if compiled else module
        )
        # By the shape of a full batch. The graph of a smaller one reads its first rows.
        self._inputs: dict[tuple[int, ...], Batch] = {}
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._memory, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()
        # Memory is reused only among the graphs of one stream.
        self._recording_stream = torch.cuda.Stream(self._device)
        self._stream: torch.cuda.Stream | None = None  # of the last call

    def __call__(self, batch: Batch) -> Tensor:
        """-> (B, ...) in fp32, on the device."""
        shape, is_text = list(next(iter(batch.values())).shape[1:]), "input_ids" in batch
        if is_text:
            shape[0] += -shape[0] % _LENGTH_STEP
        most = min(self._workload.batch_size, limits.most_rows(shape, is_text, self._workload))
        # Tensors made in inference mode could not be filled outside it.
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            # A call returns before the GPU has copied its output, and the next may be on another stream.
            stream = torch.cuda.current_stream()
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            outputs = [self._replay(part, most, shape) for part in limits.split(batch, most)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _replay(self, batch: Batch, most: int, shape: list[int]) -> Tensor:
        if (full := (most, *shape)) not in self._inputs:
            self._inputs[full] = self._blank(batch, full)
        inputs, count, step = self._inputs[full], batch_size(batch), max(_ROWS_STEP, most // _MOST_SIZES)
        for name, x in batch.items():
            if name == "attention_mask":
                inputs[name].zero_()
            inputs[name][:count, : x.shape[1]].copy_(x)
        if (key := (min(most, count + -count % step), *shape)) not in self._recordings:
            # A compiled model is a finished one, whose callers should not wait for a recording later.
            for rows in (most, *reversed(range(step, most, step))) if self._compiled else key[:1]:
                self._recordings[rows, *shape] = self._record(inputs, rows, varies=most > step)
        graph, output = self._recordings[key]
        graph.replay()
        return output[:count].to(torch.float32, copy=True)

    def _blank(self, like: Batch, shape: tuple[int, ...]) -> Batch:
        return {
            name: torch.ones(
                shape, dtype=self._dtype if x.is_floating_point() else x.dtype, device=self._device
            )
            for name, x in like.items()
        }

    def _record(self, full: Batch, rows: int, varies: bool) -> _Recording:
        inputs = {name: x[:rows].detach() for name, x in full.items()}
        for x in inputs.values() if self._compiled and varies else ():
            # One compilation then serves every size, and runs a full batch no slower.
            torch._dynamo.mark_dynamic(x, 0)
        graph, stream = torch.cuda.CUDAGraph(), self._recording_stream
        stream.wait_stream(torch.cuda.current_stream())
        # Compiling, and a library's first call, cannot be recorded. All encoders count as one function.
        with torch.cuda.stream(stream), torch._dynamo.config.patch(recompile_limit=256):
            self._forward(**inputs)
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            output = self._forward(**inputs)
        return _Recording(graph, output)
