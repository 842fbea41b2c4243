"""ONNX Runtime's CUDA provider."""

import contextlib
import io
import threading

import numpy as np

from flowinfer.runtime.engines.base import Engine, Sizes
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.engines.cuda import LANES, Cuda, tiles_that_fit
from flowinfer.runtime.errors import FlowError, explained

CUDA_PROVIDER = "CUDAExecutionProvider"


class CudaEngine(Engine):
    """The provider's arena reuses device memory, and runs that overlap get a stream each."""

    name = "cuda"

    def __init__(self, graph: bytes, cuda: Cuda) -> None:
        import onnxruntime

        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise FlowError("this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
        with contextlib.redirect_stdout(io.StringIO()):  # It prints what it misses; the next step says what matters.
            onnxruntime.preload_dlls()
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level, settings.enable_mem_pattern = 1, 4, False
        options = {"use_tf32": 0, "arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}
        with explained("ONNX Runtime cannot start its CUDA provider", Exception):
            self._session = onnxruntime.InferenceSession(
                graph, settings, providers=[(CUDA_PROVIDER, options)], enable_fallback=0
            )
        # Where the provider cannot load, the session runs on the CPU without an error.
        if self._session.get_providers()[0] != CUDA_PROVIDER:
            raise FlowError("ONNX Runtime cannot load CUDA and cuDNN; in the checkout, run pip install '.[cuda]'")
        self.device, self._free_bytes = cuda.name, cuda.free_bytes()
        self._lanes = threading.Semaphore(LANES)

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        return tiles_that_fit(self._free_bytes, tile_bytes)

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        with self._lanes, explained("the model failed", Exception):
            return self._session.run([OUTPUT_NAME], inputs)[0]
