"""Running an ONNX graph on OpenVINO."""

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import Empty, LifoQueue
from typing import Any

import numpy as np
import onnx

from lissom.data.batch import Arrays, at_length
from lissom.runtime import forks
from lissom.runtime.onnx_graph import OnnxGraph, is_external
from lissom.runtime.workload import usable_cores

# With every bit set, a float is a NaN that no arithmetic makes.
_UNWRITTEN = -1
# A piece of a gated model is compiled for each multiple of this many tokens that it meets.
_TOKEN_STEP = 8


class _SharedCore:
    """One `openvino.Core` for all sessions. Its threads end when it and all that it compiled are gone."""

    def __init__(self) -> None:
        self._core: Any = None
        self._lock = threading.Lock()

    def __call__(self) -> Any:
        with self._lock:
            if self._core is None:
                import openvino

                forks.release_first(self)
                self._core = openvino.Core()
            return self._core

    def release(self) -> None:
        if self._core is not None:
            self._core.set_property({"FORCE_TBB_TERMINATE": True})
            self._core = None


core = _SharedCore()


def native_precisions() -> list[str]:
    """Such as "BF16": those that this CPU speeds up."""
    with forks.postponed():
        return core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _bits(output: np.ndarray) -> np.ndarray:
    return output.view(f"i{output.itemsize}")


def _mark_unwritten(request: Any, rows: int) -> None:
    for tensor in request.output_tensors:
        if (shape := list(tensor.shape))[0] != rows:
            tensor.shape = [rows, *shape[1:]]
        _bits(tensor.data).fill(_UNWRITTEN)


def _written(request: Any, rows: int) -> list[np.ndarray]:
    """Views of its outputs. Short of memory, OpenVINO can leave them as they were, and raise nothing."""
    outputs = [tensor.data for tensor in request.output_tensors]
    for output in outputs:
        if len(output) != rows or not output.size or _UNWRITTEN in _bits(output).reshape(rows, -1)[:, -1]:
            raise MemoryError("OpenVINO gave no answer, as when it runs out of memory; try a smaller batch")
    return outputs


def _read(graph: OnnxGraph) -> Any:
    """An `openvino.Model` that shares the graph's weights. They are read as inputs, then made constant."""
    import openvino

    proto = graph.model()
    kept, apart = list[Any](), list[Any]()
    for tensor in proto.graph.initializer:
        (apart if is_external(tensor) else kept).append(tensor)
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in apart
    )
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(kept)
    model = core().read_model(proto.SerializeToString())
    for parameter in model.get_parameters():
        if (weight := graph.weights.get(parameter.friendly_name)) is not None:
            parameter.output(0).replace(openvino.op.Constant(weight, shared_memory=True).output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _forget_locals(error: BaseException | None, callers: BaseException | None) -> None:
    """Whoever keeps the error would keep the requests too, with their memory and threads.

    `callers` is an error that was already being handled, which is left alone.
    """
    while error and error is not callers:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Session:
    """A compiled graph runs one call at a time, so calls that overlap each get a replica of their own."""

    def __init__(self, replicate: Callable[[], Replica], threads: int) -> None:
        self._replicate, self._lock, self._idle = replicate, threading.Lock(), LifoQueue[Replica]()
        # More than the cores can serve would only take memory. A second lets a short call pass a long one.
        self._spare = max(2, usable_cores() // threads)

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        """Each of the graph's outputs."""
        callers, replica = sys.exception(), self._taken()
        try:
            return replica(arrays)
        except BaseException as error:
            # A compiled graph that failed keeps some shapes of that call, and spoils later ones.
            replica.release()
            _forget_locals(error, callers)
            raise
        finally:
            self._idle.put(replica)

    def _taken(self) -> Replica:
        with self._lock:
            try:
                return self._idle.get_nowait()
            except Empty:
                if self._spare:
                    self._spare -= 1
                    return self._replicate()
        return self._idle.get()


def through_pieces(sessions: Sequence[Session], arrays: Arrays) -> np.ndarray:
    """Through a session for each piece of a gated model or, for any other, its only one."""
    x, *more = sessions[0](arrays)
    for session in sessions[1:]:
        (sizes,) = more
        # Tokens that have left have size 0, so they serve as padding.
        most = np.count_nonzero(sizes, axis=1).max()
        columns = np.argsort(sizes == 0, kind="stable")[:, : most + -most % _TOKEN_STEP]
        rows = np.arange(len(x))[:, None]
        x, *more = session({"x": x[rows, columns], "sizes": sizes[rows, columns]})
    return x


class Replica:
    """A compiled graph. With several `streams`, each runs its share of a batch on its own cores.

    A slim model's operations are too small to share well among threads, and streams need not wait.
    """

    def __init__(
        self, graph: OnnxGraph, precision: str, batch_size: int, threads: int, streams: int, length_step: int
    ) -> None:
        self._length_step = length_step
        self._graph, self._batch_size, self._streams = graph, batch_size, streams
        hint = precision.replace("fp", "f")
        self._settings = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": threads,
            # Each of a server's workers would pin itself to the same first cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._requests: dict[tuple[int, tuple[int, ...] | None], list[Any]] = {}
        forks.release_first(self)

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        return self._texts(arrays) if "input_ids" in arrays else self._photos(arrays)

    def release(self) -> None:
        """Drops what was compiled, which the next call compiles again."""
        self._requests.clear()

    def _photos(self, arrays: Arrays) -> list[np.ndarray]:
        """Fixed shapes run a tenth faster, so photos go through in full batches and then one by one."""
        count, size = len(next(iter(arrays.values()))), self._batch_size // self._streams
        full = count // self._batch_size * self._batch_size

        def rows(start: int, size: int) -> Arrays:
            return {name: x[start : start + size] for name, x in arrays.items()}

        calls = [
            [rows(start + size * stream, size) for stream in range(self._streams)]
            for start in range(0, full, self._batch_size)
        ]
        calls += [[rows(start, 1)] for start in range(full, count)]
        outputs = [self._run(shares) for shares in calls]
        return outputs[0] if len(outputs) == 1 else [*map(np.concatenate, zip(*outputs, strict=True))]

    def _texts(self, arrays: Arrays) -> list[np.ndarray]:
        """Each stream gets texts of like length, and about as many tokens as the others."""
        mask = arrays["attention_mask"] > 0
        if self._streams == 1 or len(mask) < self._streams:
            return self._run([self._padded(arrays)], length=mask.shape[1])
        lengths = mask.sum(1)
        order = lengths.argsort()
        middles = lengths[order].cumsum() - lengths[order] / 2
        groups = np.split(
            order, np.searchsorted(middles, lengths.sum() * np.arange(1, self._streams) / self._streams)
        )
        shares = [
            self._padded(
                {name: x[rows, : np.flatnonzero(mask[rows].any(0))[-1] + 1] for name, x in arrays.items()}
            )
            for rows in groups
            if len(rows)
        ]
        return [output[order.argsort()] for output in self._run(shares, mask.shape[1])]

    def _padded(self, texts: Arrays) -> Arrays:
        """OpenVINO builds kernels for each length that it meets, which costs more than a little padding."""
        count, length = texts["attention_mask"].shape
        spare = np.zeros((count, -length % self._length_step), np.int64)
        return {name: np.concatenate([x, spare], 1) for name, x in texts.items()}

    def _compile(self, streams: int, shapes: dict[str, tuple[int, ...]]) -> None:
        """With no `shapes`, for inputs of any."""
        model, shape = _read(self._graph), next(iter(shapes.values()), None)
        if shapes:
            model.reshape({name: list(own) for name, own in shapes.items()})

        def compile_for(count: int) -> None:
            compiled = core().compile_model(model, "CPU", self._settings | {"NUM_STREAMS": count})
            self._requests[count, shape] = [compiled.create_infer_request() for _ in range(count)]

        # Compiling takes one core. If each stream gets one photo, an odd one out has the same shape.
        counts = {streams, 1} if shape and shape[0] == 1 else {streams}
        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_for, [count for count in counts if (count, shape) not in self._requests]))

    def _run(self, shares: list[Arrays], length: int = 0) -> list[np.ndarray]:
        """Texts state their batch's `length`, which is that of any output for each token."""
        streams = self._streams if len(shares) > 1 else 1
        shapes = {name: array.shape for name, array in shares[0].items()} if not length else {}
        if (key := (streams, next(iter(shapes.values()), None))) not in self._requests:
            self._compile(streams, shapes)
        requests = self._requests[key][: len(shares)]
        counts = [len(next(iter(share.values()))) for share in shares]
        for request, count in zip(requests, counts, strict=True):
            _mark_unwritten(request, count)
        if streams == 1:
            requests[0].infer(shares[0], share_inputs=True, share_outputs=True)
        else:
            # Even if one fails, or on Ctrl-C: a running request reads arrays that are about to be freed.
            with ExitStack() as running:
                for request, share in zip(requests, shares, strict=True):
                    running.callback(request.wait)
                    request.start_async(share, share_inputs=True)
        outputs = zip(*map(_written, requests, counts, strict=True), strict=True)
        # Joining copies them, even from one request.
        return [
            np.concatenate([at_length(part, length) if length and part.ndim == 3 else part for part in parts])
            for parts in outputs
        ]
