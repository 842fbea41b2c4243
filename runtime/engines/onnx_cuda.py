"""ONNX Runtime's CUDA provider."""

import contextlib
import io

import numpy as np

from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.engines.cuda import LANES, Cuda, install_step, require_driver
from flowinfer.runtime.engines.gpu_engine import GpuEngine
from flowinfer.runtime.errors import FlowError

CUDA_PROVIDER = "CUDAExecutionProvider"
PROVIDER_OPTIONS = {"use_tf32": 0, "arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}


class CudaEngine(GpuEngine):
    """The provider's arena reuses device memory, and runs that overlap get a stream each."""

    name = "cuda"

    def __init__(self, graph: bytes, cuda: Cuda) -> None:
        import onnxruntime

        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise FlowError("this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
        require_driver(f"ONNX Runtime {onnxruntime.__version__}", onnxruntime.cuda_version, "cuda")
        with contextlib.redirect_stdout(io.StringIO()):  # It prints what it misses; the next step says what matters.
            onnxruntime.preload_dlls()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(
            graph, options, providers=[(CUDA_PROVIDER, PROVIDER_OPTIONS)], enable_fallback=0
        )
        # Where the provider cannot load, the session runs on the CPU without an error.
        if self._session.get_providers()[0] != CUDA_PROVIDER:
            raise FlowError(f"ONNX Runtime cannot load CUDA and cuDNN; {install_step('cuda')}")
        super().__init__(cuda, LANES)

    def _run(self, inputs: Inputs) -> np.ndarray:
        return self._session.run([OUTPUT_NAME], inputs)[0]
