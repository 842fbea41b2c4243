"""What the engines on a GPU share: batches that fit its memory, and what happens when a run fails."""

import threading
import time

import numpy as np

from flowinfer.runtime.engines.base import Engine, Sizes, sizes_of
from flowinfer.runtime.engines.contract import Inputs
from flowinfer.runtime.engines.cuda import Cuda, tiles_that_fit
from flowinfer.runtime.errors import FlowError, first_line

RETRY_AFTER_S = 600
"""Another program may have held the memory, so a server tries again at a size that failed."""


class GpuError(FlowError):
    """A run failed. The engine now refuses scans of that size for a while, so choosing again gives the next one."""


class GpuEngine(Engine):
    """At most ``lanes`` threads are in ``_run`` at once."""

    def __init__(self, cuda: Cuda, lanes: int) -> None:
        self.device, self._free_bytes = cuda.name, cuda.free_bytes()
        self._lanes = threading.Semaphore(lanes)
        self._failures: dict[tuple[int, ...], tuple[float, str]] = {}
        """When and why a run failed, by the size of its scan."""

    def _run(self, inputs: Inputs) -> np.ndarray:
        raise NotImplementedError

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        failed_at_s, reason = self._failures.get(_scan_size(sizes), (-np.inf, ""))
        if time.monotonic() < failed_at_s + RETRY_AFTER_S:
            raise FlowError(reason)
        return tiles_that_fit(self._free_bytes, tile_bytes)

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        try:
            with self._lanes:
                output = self._run(inputs)
            if not np.isfinite(output).all():
                raise FlowError("its images are not finite")
        except Exception as error:  # The libraries' errors share no other base class.
            reason = f"the engine '{self.name}' failed on a scan of this size: {first_line(error)}"
            self._failures[_scan_size(sizes_of(inputs))] = time.monotonic(), reason
            raise GpuError(reason) from error
        return output


def _scan_size(sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[axis] for axis in "TZY")
