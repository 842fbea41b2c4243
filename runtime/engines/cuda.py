"""The GPU and its driver: whether there is one, and why it cannot be used."""

import os
from functools import cache
from typing import Any

from flowinfer.runtime.errors import FlowError, explained

LANES = 2
"""Runs that may be on the device at once, so that the copies of one overlap the kernels of the other."""
MAX_RUN_BYTES = 8 * 2**30
"""No tensor of a smaller run can have 2^31 elements, past which kernels' indices overflow."""
FIRST_DRIVERS = {12: 525, 13: 580}
"""The oldest driver for each major version of CUDA."""
FIRST_CUDA_13_CARD = (7, 5)


@cache
def driver_version() -> str | None:
    """Return the version of NVIDIA's driver, "" if it does not answer, or None if no GPU is meant to be used.

    This asks the driver's own management library, which works without CUDA.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion() if pynvml.nvmlDeviceGetCount() else None
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else ""


def _is_driver_too_old(cuda_major: int) -> bool:
    version = driver_version()
    return bool(version and int(version.partition(".")[0]) < FIRST_DRIVERS.get(cuda_major, 0))


def install_step(extra: str) -> str:
    """Say how to install ``extra``, in the form that suits this machine's driver."""
    return f"in the checkout, run pip install '.[{extra}{'-cu12' if _is_driver_too_old(13) else ''}]'"


def require_driver(library: str, cuda_version: str, extra: str) -> None:
    """Refuse a ``library`` that was built for a newer CUDA than the driver runs."""
    major = int(cuda_version.partition(".")[0])
    if _is_driver_too_old(major):
        other_way = "" if _is_driver_too_old(12) else f", or for CUDA 12, {install_step(extra)}"
        raise FlowError(
            f"{library} is built for CUDA {major}, which needs NVIDIA's driver {FIRST_DRIVERS[major]}, and this "
            f"machine has {driver_version()}; update the driver{other_way}"
        )


class Cuda:
    """The first visible GPU; ``CUDA_VISIBLE_DEVICES`` picks another. Messages advise installing ``extra``."""

    def __init__(self, extra: str = "cuda") -> None:
        try:
            from cuda import bindings
            from cuda.bindings import runtime
        except ImportError:
            raise FlowError(f"cuda-bindings is not installed; {install_step(extra)}") from None
        require_driver("cuda-bindings", bindings.__version__, extra)
        self._api = runtime
        # The bindings raise RuntimeError where the driver is absent.
        with explained("no usable NVIDIA GPU and driver were found", FlowError, RuntimeError):
            properties = self._call("cudaGetDeviceProperties", 0)
        self.capability = properties.major, properties.minor
        self.name = f"{properties.name.partition(bytes(1))[0].decode()} (SM {properties.major}.{properties.minor})"
        if self.capability < FIRST_CUDA_13_CARD and not bindings.__version__.startswith("12."):
            raise FlowError(f"CUDA 13 has dropped the {self.name}; in the checkout, run pip install '.[cuda-cu12]'")

    def _call(self, function: str, *arguments: Any) -> Any:
        """The bindings return a status, then the results."""
        status, result, *_ = getattr(self._api, function)(*arguments)
        if status != self._api.cudaError_t.cudaSuccess:
            raise FlowError(f"{function} failed with {status.name}")
        return result

    def free_bytes(self) -> int:
        return self._call("cudaMemGetInfo")


def tiles_that_fit(free_bytes: int, tile_bytes: int) -> int:
    """In one run, with room for every lane."""
    room_bytes = min(int(0.8 * free_bytes) // LANES, MAX_RUN_BYTES)
    if tile_bytes > room_bytes:
        raise FlowError(
            f"one tile needs about {tile_bytes / 1e9:.1f} GB on the GPU, and {room_bytes / 1e9:.1f} GB can be used; "
            "use --engine cpu"
        )
    return room_bytes // tile_bytes
