"""ONNX Runtime on the CPU."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from flowinfer.runtime.engines.base import Engine
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.errors import explained
from flowinfer.runtime.system.machine import core_count

if TYPE_CHECKING:  # Imported on first use: checkpoints and the methods without a model run without it.
    from onnxruntime import InferenceSession


def _session(graph: bytes, threads: int, provider: Any) -> "InferenceSession":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # A memory plan would double a tile's memory, and a server would keep one for every size that it has met.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(graph, options, providers=[provider], enable_fallback=0)


def _run(session: "InferenceSession", inputs: Inputs) -> np.ndarray:
    with explained("the model failed", Exception):  # ONNX Runtime's errors share no other base class.
        return session.run([OUTPUT_NAME], inputs)[0]


class CpuEngine(Engine):
    """It keeps a session for each number of threads that a run has asked for."""

    name = "cpu"

    def __init__(self, graph: bytes) -> None:
        self._graph = graph
        self._sessions: dict[int, InferenceSession] = {}
        self._lock = threading.Lock()

    def session(self, threads: int = 1) -> "InferenceSession":
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = _session(self._graph, threads, "CPUExecutionProvider")
            return self._sessions[threads]

    def warm(self) -> None:
        self.session(core_count())

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        return _run(self.session(threads), inputs)
