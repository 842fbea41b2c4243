"""Native TensorRT: versions 10 and 11, and TensorRT-RTX."""

import queue
import weakref
from collections import defaultdict
from types import ModuleType
from typing import Any

import numpy as np

from flowinfer.runtime.engines.base import Engine, Sizes, sizes_of
from flowinfer.runtime.engines.contract import OUTPUT_NAME, Inputs
from flowinfer.runtime.engines.cuda import LANES, Buffer, Cuda, tiles_that_fit
from flowinfer.runtime.engines.plans import PlanRecord, collecting_logger
from flowinfer.runtime.engines.profiles import profile_for
from flowinfer.runtime.errors import FlowError


class TensorRtEngine(Engine):
    name = "tensorrt"

    def __init__(self, trt: ModuleType, plan: bytes, record: PlanRecord, cuda: Cuda) -> None:
        self.device, self.is_exact, self._profiles = cuda.name, not record.tf32, record.profiles
        # The logger and the runtime must outlive the engine.
        self._logger, complaints = collecting_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise FlowError(f"TensorRT cannot load the engine: {complaints[-1] if complaints else 'no reason given'}")
        self._free_bytes = cuda.free_bytes()
        self._lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for _ in range(LANES):
            lane = _Lane(trt, engine, cuda, complaints)
            weakref.finalize(self, lane.close).atexit = False
            self._lanes.put(lane)

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        most = self._profiles[profile_for(self._profiles, sizes)].most["B"]
        return min(most, tiles_that_fit(self._free_bytes, tile_bytes))

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        profile = profile_for(self._profiles, sizes_of(inputs))
        lane = self._lanes.get()
        try:
            return lane.run(inputs, profile)
        finally:
            self._lanes.put(lane)


class _Lane:
    """A stream with its own context and buffers. One thread uses it at a time."""

    def __init__(self, trt: ModuleType, engine: Any, cuda: Cuda, complaints: list[str]) -> None:
        self._cuda, self._complaints, self._stream = cuda, complaints, cuda.new_stream()
        self._tensors = [engine.get_tensor_name(number) for number in range(engine.num_io_tensors)]
        # By default a context takes the memory of its profiles' largest sizes, which no scan has all at once.
        self._context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require(self._context is not None, "create a context")
        self._host: dict[str, Buffer] = defaultdict(lambda: Buffer(cuda, on_host=True))
        self._device: dict[str, Buffer] = defaultdict(lambda: Buffer(cuda))

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise FlowError(f"TensorRT cannot {action}: {''.join(self._complaints[-1:]) or 'no reason given'}")

    def run(self, inputs: Inputs, profile: int) -> np.ndarray:
        context, cuda, stream = self._context, self._cuda, self._stream
        try:
            if context.active_optimization_profile != profile:
                self._require(context.set_optimization_profile_async(profile, stream), "switch its profile")
            for name in inputs.keys() & self._tensors:
                values = inputs[name]
                self._require(context.set_input_shape(name, values.shape), f"take {name} of shape {values.shape}")
                self._host[name].as_array(values.shape, values.dtype)[...] = values
                cuda.copy(self._bind(name, values.nbytes), self._host[name].address, values.nbytes, stream)
            output = self._host[OUTPUT_NAME].as_array(
                tuple(context.get_tensor_shape(OUTPUT_NAME)), np.dtype(np.float32)
            )
            on_device = self._bind(OUTPUT_NAME, output.nbytes)
            scratch = self._device["scratch"]
            context.set_device_memory(
                scratch.reserve(context.update_device_memory_size_for_shapes()), scratch.size_bytes
            )
            self._require(context.execute_async_v3(stream), "run the model")
            cuda.copy(self._host[OUTPUT_NAME].address, on_device, output.nbytes, stream)
        finally:
            cuda.wait_for(stream)  # Also after an error: the next run writes to the same buffers.
        return output.copy()

    def _bind(self, name: str, size_bytes: int) -> int:
        address = self._device[name].reserve(size_bytes)
        self._require(self._context.set_tensor_address(name, address), f"bind {name}")
        return address

    def close(self) -> None:
        self._context = None
        for buffer in (*self._host.values(), *self._device.values()):
            buffer.release()
        self._cuda.destroy_stream(self._stream)
