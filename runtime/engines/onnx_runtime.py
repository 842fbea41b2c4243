"""ONNX Runtime on the CPU."""

import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from flowinfer.runtime.engines.base import Engine, sizes_of
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.errors import explained
from flowinfer.runtime.system.machine import core_count

if TYPE_CHECKING:  # Imported on first use: checkpoints and the methods without a model run without it.
    from onnxruntime import InferenceSession

MAX_PLANNED_VOXEL_FRAMES = 100_000
MAX_PLANS = 100


def _session(graph: bytes, threads: int, provider: Any, *, planned: bool = False) -> "InferenceSession":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_mem_pattern = planned
    return onnxruntime.InferenceSession(graph, options, providers=[provider], enable_fallback=0)


def _run(session: "InferenceSession", inputs: Inputs) -> np.ndarray:
    with explained("the model failed", Exception):  # ONNX Runtime's errors share no other base class.
        return session.run([OUTPUT_NAME], inputs)[0]


class CpuEngine(Engine):
    """Small tiles run with a memory plan, which gives each run one block of its own.

    Without it, runs on different cores trade buffers, and lose them from their caches. A large tile does not fit a
    cache anyway, and the block would double its memory.
    """

    name = "cpu"

    def __init__(self, graph: bytes) -> None:
        self._graph = graph
        self._sessions: dict[tuple[int, bool], InferenceSession] = {}
        self._planned_sizes: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()

    def session(self, threads: int = 1, *, planned: bool = True) -> "InferenceSession":
        with self._lock:
            if len(self._planned_sizes) > MAX_PLANS:  # A session keeps every plan, so a server's memory would grow.
                self._sessions.clear()
                self._planned_sizes.clear()
            if (threads, planned) not in self._sessions:
                self._sessions[threads, planned] = _session(
                    self._graph, threads, "CPUExecutionProvider", planned=planned
                )
            return self._sessions[threads, planned]

    def warm(self) -> None:
        self.session(core_count(), planned=False)

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        sizes = sizes_of(inputs)
        planned = threads == 1 and math.prod(sizes[axis] for axis in "BTXZY") <= MAX_PLANNED_VOXEL_FRAMES
        if planned:
            self._planned_sizes.add(tuple(sizes.values()))
        return _run(self.session(threads, planned=planned), inputs)
