"""Running an ONNX graph on ONNX Runtime."""

from typing import Any

import numpy as np

from lissom.runtime import forks
from lissom.runtime.onnx_graph import OnnxGraph


class Session:
    """An ONNX Runtime session. Each call gets new arrays, and raises if it cannot fill them."""

    def __init__(self, graph: OnnxGraph | str, threads: int) -> None:
        """`graph` is the graph itself, or its path."""
        self._graph, self._threads = graph, threads
        self._session: Any = self._opened()
        forks.release_first(self)

    def __call__(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Each of the graph's outputs."""
        self._session = session = self._session or self._opened()
        return session.run(None, arrays)

    def release(self) -> None:
        self._session = None

    def _opened(self) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 4  # a failure is raised, and need not be printed as well
        # Idle threads would otherwise spin, and take the cores from decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if isinstance(graph := self._graph, OnnxGraph):
            values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, graph.weights.values())]
            options.add_external_initializers([*graph.weights], values)
        source = graph if isinstance(graph, str) else graph.structure
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
