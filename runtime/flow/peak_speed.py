"""The highest speed in a lumen, without what the largest of many errors would add to it.

Each of the fastest voxels is drawn towards the mean of its neighbours, by the share of their variance that its standard
error explains (Lee, IEEE TPAMI 1980). So a plateau is averaged, while a jet, whose neighbours differ by far more than
their errors, keeps its fastest voxel. Nothing is interpolated, as that would blunt a narrow jet too.
"""

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.field import is_volume

CANDIDATES = 16
"""The peak is looked for among this many of a frame's fastest voxels."""


def peak_speeds_cm_s(result: Result, voxels: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Return each frame's peak ``(T,)`` among the numbered ``voxels (m,)`` for which ``is_counted (T, m)`` holds."""
    frames = np.arange(len(result.times_ms))[:, None]
    points = np.array(np.unravel_index(voxels, result.mask.shape))
    speeds = np.linalg.norm(result.velocity[:, :, *points], axis=0)
    fastest = np.argsort(np.where(is_counted, speeds, -1), axis=1)[:, -CANDIDATES:]
    points, speeds = points[:, fastest], speeds[frames, fastest]

    # Slices may lie far apart, so each is its own.
    steps = np.argwhere(np.ones((3, 3, 3))) - 1
    steps = steps if is_volume(result) else steps[steps[:, 0] == 0]
    last = np.array(result.mask.shape)[:, None, None, None] - 1
    z, y, x = np.clip(points[..., None] + steps.T[:, None, None], 0, last)
    around = np.linalg.norm(result.velocity[:, frames[..., None], z, y, x], axis=0)
    mean, variance = around.mean(-1), around.var(-1)
    noise = np.square(_error_cm_s(result, frames, points))
    kept = np.divide(variance - noise, variance, out=np.zeros_like(variance), where=variance > noise)
    return ((mean + kept * (speeds - mean)) * is_counted[frames, fastest]).max(1)


def _error_cm_s(result: Result, frames: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the standard error of the speed at ``points (3, T, n)``. One that is not known counts as 0."""
    z, y, x = points
    squares = np.square(result.velocity[:, frames, z, y, x])
    if result.velocity_error_cm_s is None:
        errors_cm_s = result.velocity_noise_cm_s[:, None, None]
    else:
        errors_cm_s = result.velocity_error_cm_s[:, frames, z, y, x]
    # Only the error along the velocity changes the speed.
    shares = squares / np.maximum(squares.sum(0), np.finfo(np.float32).tiny)
    return np.nan_to_num(np.sqrt((shares * np.square(errors_cm_s)).sum(0)))
