"""How far reconstructed velocities are from the truth."""

from dataclasses import dataclass

import numpy as np

PEAK_PERCENTILE = 99
"""A frame's peak speed is this percentile, so that single voxels do not set it."""
HALF_NYQUIST = 0.25
"""Half of the Nyquist frequency is a quarter of a cycle per frame."""
TINY = 1e-12
ANGLE_GUARD = 1e-8
"""The challenge's scorer adds this to the product of the speeds."""


@dataclass(frozen=True)
class VelocityScores:
    relative_error: float
    """RelErr: the l2 error of the speed over the l2 norm of the true speed."""
    slope: float
    """The slope of reconstructed against true speed, fitted through the origin."""
    angle_deg: float
    """AngErr: the unweighted mean angle between the two vectors."""


def score_velocity(velocity: np.ndarray, truth: np.ndarray) -> VelocityScores:
    """Compare two velocities ``(D, ...)`` that are already cut to the region of interest."""
    velocity, truth = velocity.astype(np.float64), truth.astype(np.float64)
    speed, true_speed = np.linalg.norm(velocity, axis=0), np.linalg.norm(truth, axis=0)
    cosine = (velocity * truth).sum(0) / (speed * true_speed + ANGLE_GUARD)
    return VelocityScores(
        relative_error=float(np.linalg.norm(speed - true_speed) / np.linalg.norm(true_speed)),
        slope=float((speed * true_speed).sum() / np.square(true_speed).sum()),
        angle_deg=float(np.degrees(np.arccos(cosine.clip(-1, 1))).mean()),
    )


def flow_scores(velocity: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Score what a flow measurement would get wrong. Both are ``(D, T, n)``, the voxels of a vessel."""
    speed, true_speed = np.linalg.norm(velocity, axis=0), np.linalg.norm(truth, axis=0)
    # Along each voxel's own mean direction, so that the two limbs of an arch do not cancel.
    course = truth.mean(1, keepdims=True) / np.linalg.norm(truth.mean(1), axis=0).clip(TINY)
    peak, true_peak = (np.percentile(each, PEAK_PERCENTILE, axis=1).max() for each in (speed, true_speed))
    curve, true_curve = speed.mean(1), true_speed.mean(1)
    swing, true_swing = speed - speed.mean(0), true_speed - true_speed.mean(0)
    spread = np.linalg.norm(swing, axis=0) * np.linalg.norm(true_swing, axis=0)
    return {
        "Slope": score_velocity(velocity, truth).slope,
        "PeakErr": float(peak / true_peak - 1),
        "NetFlowErr": float((velocity * course).sum() / (truth * course).sum() - 1),
        "CurveErr": float(np.linalg.norm(curve - true_curve) / np.linalg.norm(true_curve)),
        "TimeCorr": float(((swing * true_swing).sum(0) / spread.clip(TINY)).mean()) if len(speed) > 1 else np.nan,
    }


def temporal_scores(velocity: np.ndarray) -> dict[str, float]:
    """Return FlowMoDL's two measures of how smoothly a velocity ``(D, T, n)`` runs over the cycle.

    Lag1 is the autocorrelation from one frame to the next, and HighFreq the share of the temporal power above half the
    Nyquist frequency. Both leave out each voxel's mean, and pool the voxels and components.
    """
    swing = velocity - velocity.mean(1, keepdims=True, dtype=np.float64)
    if not (energy := np.square(swing).sum()):
        return {}
    power = np.square(np.abs(np.fft.fft(swing, axis=1))).sum((0, 2))
    is_high = np.abs(np.fft.fftfreq(len(power))) > HALF_NYQUIST
    return {
        "Lag1": float((swing[:, 1:] * swing[:, :-1]).sum() / energy),
        "HighFreq": float(power[is_high].sum() / power.sum()),
    }
