"""Running an encoder as CUDA graphs, which launch all of its kernels at once."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lissom.data.batch import Batch

# Texts are padded to a multiple of this, so that a few graphs serve every length.
_LENGTH_STEP = 16


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    output: Tensor


class Session:
    """A graph has fixed shapes, so inputs go through in full batches, the last one filled up."""

    def __init__(self, module: nn.Module, batch_size: int, compiled: bool) -> None:
        weight = next(module.parameters())
        self._device, self._dtype, self._batch_size = weight.device, weight.dtype, batch_size
        self._forward: Callable[..., Tensor] = (
            torch.compile(module, dynamic=False, fullgraph=True) if compiled else module
        )
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._memory, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()

    def __call__(self, batch: Batch) -> Tensor:
        """-> (B, ...) in fp32, on the device."""
        parts = zip(*(x.split(self._batch_size) for x in batch.values()), strict=True)
        # Tensors made in inference mode could not be filled outside it.
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            outputs = [self._replay(dict(zip(batch, part, strict=True))) for part in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _replay(self, batch: Batch) -> Tensor:
        count, *shape = next(iter(batch.values())).shape
        if "input_ids" in batch:
            shape[0] += -shape[0] % _LENGTH_STEP
        if (key := (self._batch_size, *shape)) not in self._recordings:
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
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Compiling, and a library's first call, cannot be recorded.
        with torch.cuda.stream(stream):
            self._forward(**inputs)
            self._forward(**inputs)
        with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
            output = self._forward(**inputs)
        return _Recording(graph, inputs, output)
