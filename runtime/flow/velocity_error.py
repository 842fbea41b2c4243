"""The standard error of the velocity, from that which the solver states for each phase."""

import numpy as np

from flowinfer.runtime.data.ownership import owned

SHARED_REFERENCE_CORRELATION = 0.5
"""In the balanced and five-point schemes all encodings are alike, so the first one's error is half the variance of
every difference. It cancels in the velocity, whose error would otherwise be overstated by 22% or 41%."""
BRIGHTEST_PERCENTILE = 99.9
BLOOD_SHARE = 0.3
"""A voxel counts as flowing blood above this share of the angiogram's brightest values."""


def decoded_error(phase_error_rad: np.ndarray, cm_s_per_rad: np.ndarray, correlation: float) -> np.ndarray:
    """Return the error ``(D, T, Z, Y, X)``, in the memory of ``phase_error_rad (V - 1, T, Z, Y, X)`` if that is ours.

    ``correlation`` is that between the errors of any two phase differences.
    """
    error_cm_s = owned(phase_error_rad[: len(cm_s_per_rad)])
    for frame in range(phase_error_rad.shape[1]):
        error_rad = phase_error_rad[:, frame]
        variance = np.tensordot(np.square(cm_s_per_rad), np.square(error_rad), 1)
        if correlation:
            variance += correlation * (np.square(np.tensordot(cm_s_per_rad, error_rad, 1)) - variance)
        error_cm_s[:, frame] = np.sqrt(variance)
    return error_cm_s


def typical_error_in_blood(error_cm_s: np.ndarray, pcmra: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the median ``(D,)`` over flowing blood of the root mean square over the frames of ``error_cm_s``."""
    if not signal.any():
        return np.full(len(error_cm_s), np.nan)
    is_blood = signal & (pcmra >= BLOOD_SHARE * np.percentile(pcmra[signal], BRIGHTEST_PERCENTILE))
    variance = np.einsum("dt...,dt...->d...", error_cm_s, error_cm_s) / error_cm_s.shape[1]
    return np.sqrt(np.median(variance[:, is_blood], 1))
