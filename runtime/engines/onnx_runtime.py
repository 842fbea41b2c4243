"""ONNX Runtime, on the CPU and on CUDA."""

import contextlib
import io
import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from flowinfer.runtime.engines.base import Engine, Sizes, sizes_of
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.engines.cuda import LANES, Cuda, tiles_that_fit
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.system.machine import core_count

if TYPE_CHECKING:  # Imported on first use: checkpoints and the methods without a model run without it.
    from onnxruntime import InferenceSession

CUDA_PROVIDER = "CUDAExecutionProvider"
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


class CudaEngine(Engine):
    """The provider's arena reuses device memory, and runs that overlap get a stream each."""

    name = "cuda"

    def __init__(self, graph: bytes, cuda: Cuda) -> None:
        import onnxruntime

        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise FlowError("this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
        with contextlib.redirect_stdout(io.StringIO()):  # It prints what it misses; the next step says what matters.
            onnxruntime.preload_dlls()
        options = {"use_tf32": 0, "arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}
        with explained("ONNX Runtime cannot start its CUDA provider", Exception):
            self._session = _session(graph, 1, (CUDA_PROVIDER, options))
        # Where the provider cannot load, the session runs on the CPU without an error.
        if self._session.get_providers()[0] != CUDA_PROVIDER:
            raise FlowError("ONNX Runtime cannot load CUDA and cuDNN; in the checkout, run pip install '.[cuda]'")
        self.device, self._free_bytes = cuda.name, cuda.free_bytes()
        self._lanes = threading.Semaphore(LANES)

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        return tiles_that_fit(self._free_bytes, tile_bytes)

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        with self._lanes:
            return _run(self._session, inputs)
