"""Pathlines: the ways that particles of blood take through the changing velocity field. Positions are LPS mm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.field import is_volume
from flowinfer.runtime.flow.grid import Grid
from flowinfer.runtime.flow.timing import timing_problem
from flowinfer.runtime.flow.vessels import Vessel

MM_PER_MS_AT_1_CM_S = 0.01
FEWEST_STEPS, MOST_STEPS = 8, 200
"""Between these limits, the fastest blood moves one voxel in a step."""
SEEDED_SHARE_OF_RADIUS = 0.85
"""Particles start this far from a centre line at most, as the wall's voxels are only partly blood."""


@dataclass(frozen=True)
class Pathlines:
    times_ms: np.ndarray
    """``(S,)``, after the trigger."""
    positions_mm: np.ndarray
    """``(S, n, 3)``. They are NaN once a particle has left the images or the voxels with signal."""

    @property
    def speeds_cm_s(self) -> np.ndarray:
        """``(S - 1, n)``, the speed in each step."""
        lengths_mm = np.linalg.norm(np.diff(self.positions_mm, axis=0), axis=-1)
        return lengths_mm / np.diff(self.times_ms)[:, None] / MM_PER_MS_AT_1_CM_S


def trace_pathlines(result: Result, seeds_mm: np.ndarray, start_ms: float, end_ms: float) -> Pathlines:
    """Follow particles from ``seeds_mm (n, 3)`` with the classical Runge-Kutta method of fourth order.

    The velocity is linear between voxels and between frames. Before the first frame and after the last it is theirs.
    """
    if len(result.velocity) != 3 or not is_volume(result):
        raise FlowError("pathlines need three velocity directions in a volume of thin slices")
    if problem := timing_problem(result.times_ms):
        raise FlowError(f"pathlines cannot be traced: {problem}")
    grid, frames = Grid(result.affine, result.mask.shape), np.arange(len(result.times_ms))
    to_patient = MM_PER_MS_AT_1_CM_S * np.linalg.inv(result.directions)

    def velocity_mm_ms(positions_mm: np.ndarray, time_ms: float) -> np.ndarray:
        frame = np.interp(time_ms, result.times_ms, frames)
        earlier = min(int(frame), len(frames) - 2)
        interpolation = grid.interpolation(positions_mm)
        before, after = (
            np.array([interpolation @ component.ravel() for component in result.velocity[:, each]])
            for each in (earlier, earlier + 1)
        )
        return (to_patient @ (before + (frame - earlier) * (after - before))).T

    fastest_cm_s = max(result.checks.peak_cm_s or 0, result.velocity_range_cm_s.max())
    voxels = fastest_cm_s * MM_PER_MS_AT_1_CM_S * abs(end_ms - start_ms) / result.voxel_mm.min()
    times_ms, step_ms = np.linspace(start_ms, end_ms, 1 + int(np.clip(voxels, FEWEST_STEPS, MOST_STEPS)), retstep=True)
    path_mm = [np.asarray(seeds_mm, float)]
    for time_ms in times_ms[:-1]:
        here_mm = path_mm[-1]
        first = velocity_mm_ms(here_mm, time_ms)
        second = velocity_mm_ms(here_mm + step_ms / 2 * first, time_ms + step_ms / 2)
        third = velocity_mm_ms(here_mm + step_ms / 2 * second, time_ms + step_ms / 2)
        fourth = velocity_mm_ms(here_mm + step_ms * third, time_ms + step_ms)
        path_mm.append(here_mm + step_ms / 6 * (first + 2 * second + 2 * third + fourth))
    positions_mm = np.array(path_mm)
    has_signal = grid.contains(positions_mm) & result.mask.ravel()[grid.nearest_voxels(positions_mm)]
    positions_mm[~np.logical_and.accumulate(has_signal)] = np.nan
    return Pathlines(times_ms, positions_mm)


def seeds_in(vessels: Sequence[Vessel], count: int) -> np.ndarray:
    """Return ``(count, 3)`` positions scattered through the vessels. They are the same on every call."""
    centres_mm = np.concatenate([vessel.centre_line_mm for vessel in vessels])
    radii_mm = np.concatenate([vessel.radii_mm for vessel in vessels])
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(radii_mm), count, p=radii_mm / radii_mm.sum())
    directions = rng.standard_normal((count, 3))
    distances_mm = SEEDED_SHARE_OF_RADIUS * radii_mm[chosen] * np.cbrt(rng.random(count))
    return centres_mm[chosen] + directions * (distances_mm / np.linalg.norm(directions, axis=1))[:, None]
