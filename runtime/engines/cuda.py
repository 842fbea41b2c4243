"""The few calls to the CUDA runtime that the GPU engines need."""

import ctypes
from typing import Any

import numpy as np

from flowinfer.runtime.errors import FlowError

LANES = 2
"""Runs that are on the device at once, so that the copies of one overlap the kernels of the other."""
MAX_RUN_BYTES = 8 * 2**30
"""No tensor of a smaller run can have 2^31 elements, past which kernels' indices overflow."""


class Cuda:
    """The first visible GPU; ``CUDA_VISIBLE_DEVICES`` picks another."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import runtime
        except ImportError:
            raise FlowError("cuda-bindings is not installed; in the checkout, run pip install '.[cuda]'") from None
        self._api = runtime
        try:
            properties = self._call("cudaGetDeviceProperties", 0)
        except (FlowError, RuntimeError) as error:  # The bindings raise the latter where the driver is absent.
            raise FlowError(f"no usable NVIDIA GPU and driver were found ({error})") from None
        self.name = f"{properties.name.partition(bytes(1))[0].decode()} (SM {properties.major}.{properties.minor})"

    def _call(self, function: str, *arguments: Any) -> Any:
        """The bindings return a status, then any result."""
        status, *results = getattr(self._api, function)(*arguments)
        if status != self._api.cudaError_t.cudaSuccess:
            raise FlowError(f"{function} failed with {status.name}")
        return results[0] if results else None

    def free_bytes(self) -> int:
        return self._call("cudaMemGetInfo")

    def new_stream(self) -> int:
        return int(self._call("cudaStreamCreateWithFlags", self._api.cudaStreamNonBlocking))

    def destroy_stream(self, stream: int) -> None:
        self._call("cudaStreamDestroy", stream)

    def wait_for(self, stream: int) -> None:
        self._call("cudaStreamSynchronize", stream)

    def allocate(self, size_bytes: int, *, on_host: bool) -> int:
        """Host memory is pinned, without which copies would block."""
        return int(self._call("cudaMallocHost" if on_host else "cudaMalloc", size_bytes))

    def free(self, address: int, *, on_host: bool) -> None:
        self._call("cudaFreeHost" if on_host else "cudaFree", address)

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call("cudaMemcpyAsync", target, source, size_bytes, self._api.cudaMemcpyKind.cudaMemcpyDefault, stream)


def tiles_that_fit(free_bytes: int, tile_bytes: int) -> int:
    """In one run, with room for every lane."""
    room_bytes = min(int(0.8 * free_bytes) // LANES, MAX_RUN_BYTES)
    if tile_bytes > room_bytes:
        raise FlowError(
            f"one tile needs about {tile_bytes / 1e9:.1f} GB on the GPU, and {room_bytes / 1e9:.1f} GB can be used; "
            "use --engine cpu"
        )
    return room_bytes // tile_bytes


class Buffer:
    """Memory that is kept between runs, and replaced only to grow."""

    def __init__(self, cuda: Cuda, *, on_host: bool = False) -> None:
        self._cuda, self._on_host = cuda, on_host
        self.address = self.size_bytes = 0

    def reserve(self, size_bytes: int) -> int:
        if size_bytes > self.size_bytes:
            self.release()
            self.address, self.size_bytes = self._cuda.allocate(size_bytes, on_host=self._on_host), size_bytes
        return self.address

    def as_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A view of host memory."""
        size_bytes = int(np.prod(shape)) * dtype.itemsize
        memory = (ctypes.c_byte * size_bytes).from_address(self.reserve(size_bytes))
        return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)

    def release(self) -> None:
        if self.size_bytes:
            address, self.address, self.size_bytes = self.address, 0, 0
            self._cuda.free(address, on_host=self._on_host)
