"""How much a voxel's velocity scatters, estimated from the velocity itself."""

import numpy as np

MAX_VOXELS = 30_000
"""A median needs no more voxels than this."""
BLOOD_SWING_SHARE = 0.3
"""A voxel counts as blood if its velocity swings over the cycle by this share of the largest swing."""
MEDIAN_OF_ABSOLUTE = 0.6745
"""The median of the absolute value of a standard normal variable."""
SECOND_DIFFERENCE_GAIN = 6**0.5
"""The weights 1, -2, 1 multiply the deviation of independent noise by this."""


def velocity_noise_cm_s(velocity: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the standard deviation ``(D,)`` of ``velocity (D, T, Z, Y, X)`` within ``signal (Z, Y, X)``.

    It is the larger of two scatters: from frame to frame in all tissue, and along the readout in blood at its slowest.
    A learned model leaves almost none of the first kind, so that alone would flatter it.
    """
    if not len(velocity) or not signal.any():
        return np.full(len(velocity), np.nan)
    z, y, x = (axis[:: 1 + len(axis) // MAX_VOXELS] for axis in np.nonzero(signal))
    curves = velocity[:, :, z, y, x]
    curvature = np.diff(curves, 2, axis=1)
    in_time = _deviation(curvature.reshape(len(curves), -1))

    # Dim voxels swing too, but not smoothly: for noise, the second differences have 6 times the variance.
    is_smooth = np.square(curvature).sum((0, 1)) < 2 * curves.shape[1] * curves.var(1).sum(0)
    swing = np.ptp(curves, axis=1).max(0) * is_smooth
    is_blood = (swing > BLOOD_SWING_SHARE * swing.max()) & (x > 0) & (x < signal.shape[2] - 1)
    z, y, x = z[is_blood], y[is_blood], x[is_blood]
    slowest = velocity[:, np.square(curves[..., is_blood]).sum((0, 2)).argmin()]
    in_blood = _deviation(slowest[:, z, y, x - 1] - 2 * slowest[:, z, y, x] + slowest[:, z, y, x + 1])
    return np.fmax(in_time, in_blood)


def _deviation(curvature: np.ndarray) -> np.ndarray:
    """Return the deviation of values with the second differences ``(D, n)``. The median leaves real structure out."""
    if not curvature.size:
        return np.full(len(curvature), np.nan)
    return np.median(np.abs(curvature), 1) / (MEDIAN_OF_ABSOLUTE * SECOND_DIFFERENCE_GAIN)
