"""The step from samples to images."""

import math
import threading
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from flowinfer.runtime.data.records import Remarks, Solution, Topic
from flowinfer.runtime.data.series import Images, Scan
from flowinfer.runtime.engines.gpu_engine import GpuError
from flowinfer.runtime.engines.model import Model, choose_engine, load_model, preload_model
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import CG_SENSE, ENGINES, ZERO_FILLED, Settings
from flowinfer.runtime.solve.learned import Learned
from flowinfer.runtime.solve.residual import POOR_FIT, relative_residual
from flowinfer.runtime.solve.solvers import BASELINES, Solver, check_baseline_engine
from flowinfer.runtime.solve.whole_scan import solve_scan
from flowinfer.runtime.steps.base import Context, Step

NEARLY_FULL_RATE = 1.05
HEADROOM = 1e5
"""The angiogram multiplies the magnitude by a speed in cm/s, and must still fit single precision."""
_SOLVING = threading.Lock()
"""One scan already fills the cores, and the limit on BLAS threads is the whole process's, so scans take turns."""


class Reconstruct(Step):
    """Estimate coil maps where none are given, solve, and check the data residual of each tile."""

    takes, gives = Scan, Images
    settings = ("model", "engine")
    activity = "solve"

    @classmethod
    def warm(cls, settings: Settings) -> None:
        if model := _model(settings):
            choose_engine(model, settings.engine, lambda engine: engine.warm(), lambda reason: None)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        preload_model(context.settings.model)  # While the readouts arrive.

    def process(self, scan: Scan) -> Iterator[Images]:
        settings = self.context.settings
        for attempt in range(1, len(ENGINES) + 1):
            solver, remarks = _choose_solver(scan, settings)
            try:
                with _SOLVING, threadpool_limits(1, user_api="blas"):
                    estimate, fits = solve_scan(scan, solver, self.context.progress or (lambda done, total: None))
                break
            except GpuError:  # That engine now refuses the scan, so the next choice falls on another.
                if settings.engine != "auto" or attempt == len(ENGINES):
                    raise
        residual = relative_residual(fits)
        if residual > POOR_FIT and solver.name != ZERO_FILLED:
            warning = (
                f"the images leave a data residual of {residual:.2f}: the scan is very noisy, or its samples or coil "
                "maps do not belong together"
            )
            remarks += Remarks.warning(warning, topic=Topic.FIT)
        solution = Solution(
            model=solver.name,
            model_sha256=solver.sha256,
            model_trained_on=solver.trained_on,
            model_outside_range=solver.outside_range,
            engine=solver.engine,
            rate=scan.sampling.rate,
            data_residual=residual,
        )
        images = estimate.images
        peak = max(float(np.abs(images[frame]).max()) for frame in np.ndindex(images.shape[:2]))
        if not peak * scan.scale * HEADROOM < np.finfo(np.float32).max.item():
            raise FlowError("the images are too large for single precision; scale the raw data down")
        images *= scan.scale
        yield Images(images, scan.acquired, solution, scan.remarks + remarks, estimate.error_rad)


def _choose_solver(scan: Scan, settings: Settings) -> tuple[Solver, Remarks]:
    """Return the solver that the settings name, or CG-SENSE where the model says that it does not suit the scan."""
    sampling, name = scan.sampling, settings.model
    notes: list[str] = []
    _, coils, readout = scan.samples.shape
    if model := _model(settings):
        reason = model.info.unsuited_because(sampling)
        if not (reason and model.info.falls_back):
            solver = Learned(sampling, readout, coils, model, settings.engine, notes.append)
            remarks = Remarks(notes=tuple(notes))
            if solver.outside_range:
                unreliable = f"the velocities are not reliable: {solver.outside_range}"
                remarks += Remarks.warning(unreliable, topic=Topic.METHOD)
            return solver, remarks + Remarks.warning(model.info.caution) if model.info.caution else remarks
        if settings.engine != "auto":  # A named engine that is missing is an error even here.
            model.engine(settings.engine)
        notes.append(f"CG-SENSE was used, not the learned model: {reason}")
        name = CG_SENSE
    # Least squares and zero filling solve each frame on its own, so the thinnest one counts.
    rate, most = float(sampling.frame_rates.max()), {CG_SENSE: coils, ZERO_FILLED: 1}.get(name, math.inf)
    warnings = []
    if math.isinf(rate) and rate > most:
        warnings.append(f"{name} cannot fill a frame without samples; its velocities are 0, and mean nothing")
    elif rate > max(NEARLY_FULL_RATE, most):
        warnings.append(f"{name} cannot undo R = {rate:.1f} with {coils} coil(s); the images are aliased")
    remarks = Remarks(notes=tuple(notes)) + Remarks.warning(*warnings, topic=Topic.METHOD)
    return BASELINES[name](sampling, readout, coils), remarks


def _model(settings: Settings) -> Model | None:
    """Return the model, or None for a method that needs no training."""
    if not isinstance(settings.model, str):
        return settings.model
    if settings.model not in BASELINES:
        return load_model(settings.model)
    check_baseline_engine(settings.model, settings.engine)
    return None
