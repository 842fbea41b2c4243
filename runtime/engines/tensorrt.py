"""TensorRT 10 and 11, and TensorRT-RTX. NVIDIA's Polygraphy owns the buffers and the stream.

ONNX Runtime's TensorRT provider is not used: it takes only TensorRT 10, and has no switch for TF32.
"""

import contextlib
import hashlib
import os
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.base import Sizes, sizes_of
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.engines.cuda import Cuda, install_step
from flowinfer.runtime.engines.gpu_engine import GpuEngine
from flowinfer.runtime.engines.profiles import profile_for
from flowinfer.runtime.errors import FlowError


class TensorRtEngine(GpuEngine):
    name = "tensorrt"

    def __init__(self, trt: ModuleType, plan: bytes, record: plans.PlanRecord, cuda: Cuda) -> None:
        plans.require_target(trt, cuda)
        runner_class = load_runner(trt)
        self.is_exact, self._profiles = not record.tf32, record.profiles
        # The logger, the runtime and the configuration must outlive the context.
        self._logger, self._complaints = plans.collecting_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._created(self._runtime.deserialize_cuda_engine(plan), "load the engine")
        self._config = self._engine.create_runtime_config()
        # By default a context takes the memory of its profiles' largest sizes, which no scan has all at once.
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernels = _Kernels(self._config, plan, cuda) if plans.is_portable(trt) else None
        context = self._created(self._engine.create_execution_context(self._config), "create a context")
        self._runner = runner_class(context, allocation_strategy="runtime")
        self._runner.activate()
        weakref.finalize(self, _close, self._runner, self._kernels, self._config, self._runtime, self._logger)
        self._seen_sizes: set[tuple[int, ...]] = set()
        super().__init__(cuda, lanes=1)

    def _created(self, made: Any, action: str) -> Any:
        """TensorRT returns None where it fails, and logs why."""
        if made is None:
            raise FlowError(f"TensorRT cannot {action}: {''.join(self._complaints[-1:]) or 'no reason given'}")
        return made

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        most = self._profiles[profile_for(self._profiles, sizes)].most["B"]
        return min(most, super().batch_size(sizes, tile_bytes))

    def _run(self, inputs: Inputs) -> np.ndarray:
        sizes = sizes_of(inputs)
        if (profile := profile_for(self._profiles, sizes)) != self._runner.context.active_optimization_profile:
            self._runner.set_profile(profile)
        self._complaints.clear()
        try:
            # The runner's own check refuses inputs that the graph does not use, and the next run reuses its output.
            output = self._runner.infer(inputs, check_inputs=False)[OUTPUT_NAME].copy()
        except Exception as error:
            raise FlowError(" ".join([str(error), *self._complaints[-1:]])) from error
        if self._kernels and tuple(sizes.values()) not in self._seen_sizes:
            self._seen_sizes.add(tuple(sizes.values()))
            self._kernels.save()
        return output


class _Kernels:
    """TensorRT-RTX's runtime cache, without which each process would compile the kernels anew."""

    def __init__(self, config: Any, plan: bytes, cuda: Cuda) -> None:
        self._path = plans.cache_path(hashlib.sha256(plan).hexdigest() + cuda.name, ".kernels")
        self._cache, self._stored = config.create_runtime_cache(), b""
        with contextlib.suppress(OSError):
            self._stored = self._path.read_bytes()
            self._cache.deserialize(self._stored)  # It rejects a damaged cache, and one from another driver.
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        if (serialised := self._cache.serialize()) is not None and (kernels := bytes(serialised)) != self._stored:
            self._stored = kernels
            plans.keep(self._path, kernels)


def _close(runner: Any, kernels: _Kernels | None, *kept_alive: object) -> None:
    """Kernels for a new size are compiled in the background, so some are ready only now."""
    if kernels:
        kernels.save()
    with contextlib.suppress(Exception):  # After some failures, CUDA refuses even to free memory.
        runner.deactivate()


def load_runner(trt: ModuleType) -> Any:
    """Return Polygraphy's runner, set up for this library."""
    try:
        import polygraphy.config
        from cuda.pathfinder import load_nvidia_dynamic_lib
    except ImportError as error:
        raise FlowError(f"{error.name} is not installed; {install_step(plans.extra_of(trt))}") from None
    polygraphy.config.USE_TENSORRT_RTX = plans.is_portable(trt)  # Its other modules read this as they are imported.
    import polygraphy.cuda
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.logger import G_LOGGER

    # It logs to the standard output, which may be an MRD stream. Its errors are raised as well.
    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    # It does not look where CUDA 13's wheel keeps the runtime library, but it does search this variable.
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    earlier = {name: value for name, value in os.environ.items() if name == variable}
    os.environ[variable] = str(Path(str(load_nvidia_dynamic_lib("cudart").abs_path)).parent)
    try:
        polygraphy.cuda.wrapper()
    finally:
        del os.environ[variable]
        os.environ.update(earlier)
    return TrtRunner
