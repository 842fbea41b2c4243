"""Solve a scan slab by slab, on all cores."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.fft
from threadpoolctl import threadpool_limits

from flowinfer.runtime.engine import OnnxModel, check_engine, load_model
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.machine import core_count, free_bytes, require_memory
from flowinfer.runtime.residual import POOR_FIT, Fit, relative_residual, require_sound
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.settings import CG_SENSE, Settings
from flowinfer.runtime.solvers import solve_slab
from flowinfer.runtime.steps.base import Images, Scan, Step

_SOLVING = threading.Lock()
"""One scan already fills the cores, and the limit on BLAS threads is the whole process's, so scans take turns."""


class Reconstruct(Step):
    """Estimate coil maps where none are given, solve, and check the data residual of each slab."""

    takes, gives = Scan, Images
    settings = ("model", "engine")
    activity = "solve"

    @classmethod
    def warm(cls, settings: Settings) -> None:
        check_engine(settings.engine)
        if settings.model != CG_SENSE:
            load_model(settings).warm()

    def process(self, scan: Scan) -> Iterator[Images]:
        context = self.context
        engine = check_engine(context.settings.engine)
        if scan.maps is None and _folds_exactly(scan.sampling):
            raise FlowError(
                "the same regular lines are skipped in every frame and there are no calibration lines among the image "
                "data, so coil maps cannot be estimated; supply them with --coil-maps"
            )
        model = self._choose_model(scan)
        with _SOLVING, threadpool_limits(1, user_api="blas"):
            images, fits = self._solve(scan, model)
        residual = relative_residual(fits)
        if residual > POOR_FIT:
            context.warnings.append(
                f"the images leave a data residual of {residual:.2f}: the scan is very noisy, or its samples or coil "
                "maps do not belong together"
            )
        context.attributes |= {
            "model": model.name if model else CG_SENSE,
            "model_sha256": model.sha256 if model else "",
            "engine": engine,
            "rate": scan.sampling.rate,
            "data_residual": residual,
        }
        yield Images(images, scan.scale, scan.acquired)

    def _choose_model(self, scan: Scan) -> OnnxModel | None:
        """None stands for CG-SENSE."""
        context, frames, rate = self.context, scan.sampling.shape[1], scan.sampling.rate
        model = None if context.settings.model == CG_SENSE else load_model(context.settings)
        if model and (reason := model.info.unsuited_because(frames, rate)):
            if context.settings.model == "default":
                context.notes.append(f"CG-SENSE was used, not the learned model: {reason}")
                model = None
            else:
                context.warnings.append(f"the model is used outside its range: {reason}")
        if model and (excess := model.info.exceeded_by(scan.sampling)):
            context.warnings.append(f"the velocities are not reliable: {excess}")
        if not model and rate > max(1.05, coils := scan.samples.shape[2]):
            context.warnings.append(f"CG-SENSE cannot undo R = {rate:.1f} with {coils} coil(s); the images are aliased")
        return model

    def _solve(self, scan: Scan, model: OnnxModel | None) -> tuple[np.ndarray, list[Fit]]:
        slabs, shape = scan.slabs(), (*scan.sampling.shape, len(scan.samples))
        # The images are later joined by magnitude and velocity, which are as large again.
        result_bytes, slab_bytes = 16 * math.prod(shape), _slab_bytes(scan, model)
        require_memory(result_bytes + slab_bytes, "reconstructing this scan")
        workers = max(1, min(core_count(), len(slabs), (free_bytes() - result_bytes) // slab_bytes))
        threads = core_count() if workers == 1 else 1
        images = np.empty(shape, np.complex64)

        def solve(slab: slice) -> Fit:
            samples = np.ascontiguousarray(scan.samples[slab].swapaxes(1, 2))
            with scipy.fft.set_workers(threads):
                values, fit = solve_slab(
                    samples, None if scan.maps is None else scan.maps[slab], scan.sampling, model, threads
                )
            require_sound(fit, f"at readout position {slab.start}" if len(slabs) > 1 else "of this scan")
            images[..., slab] = np.moveaxis(values, 2, -1)
            return fit

        fits: list[Fit] = []
        report = self.context.progress or (lambda done, total: None)
        report(0, len(slabs))
        pool = ThreadPoolExecutor(workers)
        try:
            for fit in pool.map(solve, slabs):
                fits.append(fit)
                report(len(fits), len(slabs))
        finally:
            pool.shutdown(cancel_futures=True)
        return images, fits


def _slab_bytes(scan: Scan, model: OnnxModel | None) -> int:
    """A generous estimate of the memory that solving one slab takes."""
    encodings, frames, partitions, lines = scan.sampling.shape
    voxels = partitions * lines * len(scan.samples) // len(scan.slabs())
    pooled = voxels * encodings * (48 * scan.samples.shape[2] + 32 * frames)
    if model is None:
        return pooled
    slots = int(scan.sampling.mask.sum(3).max())
    matrices = 512 * partitions * voxels + 16 * min(encodings, 4) * frames * partitions * slots * lines
    return pooled + matrices + 4000 * frames * voxels


def _folds_exactly(sampling: Sampling) -> bool:
    """Whether all samples lie on one coarser lattice, so that image and folded image cannot be told apart."""
    spread = np.abs(scipy.fft.fft2(sampling.mask.any((0, 1)).astype(np.float64))).ravel()
    return bool((spread[1:] > (1 - 1e-9) * spread[0]).any())
