"""Solve a scan slab by slab, on all cores."""

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import scipy.fft
from threadpoolctl import threadpool_limits

from flowinfer.runtime.data.records import Remarks, Solution
from flowinfer.runtime.data.series import Images, Scan
from flowinfer.runtime.engines.model import Model, choose_engine, load_model
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import CG_SENSE, ZERO_FILLED, Settings
from flowinfer.runtime.solve.coil_maps import estimate_maps, has_calibration
from flowinfer.runtime.solve.residual import POOR_FIT, Fit, relative_residual, require_sound
from flowinfer.runtime.solve.solvers import BASELINES, Learned, Solver, check_baseline_engine
from flowinfer.runtime.solve.tiles import Tile
from flowinfer.runtime.steps.base import Step
from flowinfer.runtime.system.machine import core_count, free_bytes, require_memory

HEADROOM = 1e5
"""The angiogram multiplies the magnitude by a speed in cm/s, and must still fit single precision."""
_SOLVING = threading.Lock()
"""One scan already fills the cores, and the limit on BLAS threads is the whole process's, so scans take turns."""


class Reconstruct(Step):
    """Estimate coil maps where none are given, solve, and check the data residual of each slab."""

    takes, gives = Scan, Images
    settings = ("model", "engine")
    activity = "solve"

    @classmethod
    def warm(cls, settings: Settings) -> None:
        if model := _model(settings):
            choose_engine(model, settings.engine, lambda engine: engine.warm(), lambda reason: None)

    def process(self, scan: Scan) -> Iterator[Images]:
        if scan.maps is None and not has_calibration(scan.sampling):
            raise FlowError(
                "the same regular lines are skipped in every frame and there are no usable reference lines, "
                "so coil maps cannot be estimated; supply them with --coil-maps"
            )
        notes: list[str] = []
        warnings: list[str] = []
        solver = self._choose_solver(scan, notes, warnings)
        with _SOLVING, threadpool_limits(1, user_api="blas"):
            if scan.maps is None and scan.sampling.shape[2] == 1:  # For the whole slice, however it is cut up.
                scan = replace(scan, maps=np.moveaxis(estimate_maps(scan.samples.T, scan.sampling), 0, -1))
            images, fits = self._solve(scan, solver)
        residual = relative_residual(fits)
        if residual > POOR_FIT and solver.name != ZERO_FILLED:
            warnings.append(
                f"the images leave a data residual of {residual:.2f}: the scan is very noisy, or its samples or coil "
                "maps do not belong together"
            )
        solution = Solution(
            model=solver.name,
            model_sha256=solver.sha256,
            model_trained_on=solver.trained_on,
            model_outside_range=solver.outside_range,
            engine=solver.engine,
            rate=scan.sampling.rate,
            data_residual=residual,
        )
        peak = max(float(np.abs(images[frame]).max()) for frame in np.ndindex(images.shape[:2]))
        if not peak * scan.scale * HEADROOM < np.finfo(np.float32).max.item():
            raise FlowError("the images are too large for single precision; scale the raw data down")
        images *= scan.scale
        remarks = scan.remarks + Remarks(notes=tuple(notes), warnings=tuple(warnings))
        yield Images(images, scan.acquired, solution, remarks)

    def _choose_solver(self, scan: Scan, notes: list[str], warnings: list[str]) -> Solver:
        context, sampling, name = self.context, scan.sampling, self.context.settings.model
        _, coils, readout = scan.samples.shape
        if model := _model(context.settings):
            reason = model.info.unsuited_because(sampling.shape[1], sampling.rate)
            if not reason or name != "default":
                solver = Learned(sampling, readout, coils, model, context.settings.engine, notes.append)
                if solver.outside_range:
                    warnings.append(f"the velocities are not reliable: {solver.outside_range}")
                if model.info.caution:
                    warnings.append(model.info.caution)
                return solver
            if context.settings.engine != "auto":  # A named engine that is missing is an error even here.
                model.engine(context.settings.engine)
            notes.append(f"CG-SENSE was used, not the learned model: {reason}")
            name = CG_SENSE
        if sampling.rate > max(1.05, {CG_SENSE: coils, ZERO_FILLED: 1}.get(name, math.inf)):
            warnings.append(f"{name} cannot undo R = {sampling.rate:.1f} with {coils} coil(s); the images are aliased")
        return BASELINES[name](sampling, readout, coils)

    def _solve(self, scan: Scan, solver: Solver) -> tuple[np.ndarray, list[Fit]]:
        tiles, shape = solver.tiles, scan.image_shape
        # The images are later joined by magnitude and velocity, which are as large again.
        result_bytes, slab_bytes = 16 * math.prod(shape), tiles[0].width * solver.plane_bytes()
        require_memory(result_bytes + slab_bytes, "reconstructing this scan")
        room = max(1, (free_bytes() - result_bytes) // slab_bytes)
        workers = min(core_count(), len(tiles), room)
        threads = core_count() // workers
        batch = max(1, min(solver.batch, len(tiles) // workers, room // workers))
        batches = [tiles[start : start + batch] for start in range(0, len(tiles), batch)]
        images, overlaps = np.zeros(shape, np.complex64), np.zeros(shape[-1], np.float32)
        for tile in tiles:
            overlaps[tile.kept] += 1

        def solve(batch: Sequence[Tile]) -> list[tuple[np.ndarray, Fit]]:
            parts = [
                (
                    np.ascontiguousarray(scan.samples[..., x].T),
                    None if scan.maps is None else np.ascontiguousarray(np.moveaxis(scan.maps[..., x], -1, 0)),
                )
                for x in (tile.read for tile in batch)
            ]
            with scipy.fft.set_workers(threads):
                return solver.solve(parts, threads)

        fits: list[Fit] = []
        report = self.context.progress or (lambda done, total: None)
        report(0, len(tiles))
        pool = ThreadPoolExecutor(workers)
        try:
            for tile, (values, fit) in zip(
                tiles, (each for done in pool.map(solve, batches) for each in done), strict=True
            ):
                require_sound(fit, f"at readout position {tile.kept.start}" if len(tiles) > 1 else "of this scan")
                images[..., tile.kept] += np.moveaxis(values[:, :, tile.inner], 2, -1) / overlaps[tile.kept]
                fits.append(fit)
                report(len(fits), len(tiles))
        finally:
            pool.shutdown(cancel_futures=True)
        return images, fits


def _model(settings: Settings) -> Model | None:
    """None for a method that needs no training."""
    if not isinstance(settings.model, str):
        return settings.model
    if settings.model not in BASELINES:
        return load_model(settings.model)
    check_baseline_engine(settings.model, settings.engine)
    return None
