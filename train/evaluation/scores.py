"""How far reconstructed velocities are from the truth."""

from dataclasses import dataclass

import numpy as np

PEAK_PERCENTILE = 99
"""A frame's peak speed is this percentile, so that single voxels do not set it."""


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
    cosine = (velocity * truth).sum(0) / (speed * true_speed + 1e-8)
    return VelocityScores(
        relative_error=float(np.linalg.norm(speed - true_speed) / np.linalg.norm(true_speed)),
        slope=float((speed * true_speed).sum() / np.square(true_speed).sum()),
        angle_deg=float(np.degrees(np.arccos(cosine.clip(-1, 1))).mean()),
    )


def flow_scores(velocity: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Score what a flow measurement would get wrong. Both are ``(D, T, n)``, the voxels of a vessel."""
    speed, true_speed = np.linalg.norm(velocity, axis=0), np.linalg.norm(truth, axis=0)
    # Along each voxel's own mean direction, so that the two limbs of an arch do not cancel.
    course = truth.mean(1, keepdims=True) / np.linalg.norm(truth.mean(1), axis=0).clip(1e-12)
    peak, true_peak = (np.percentile(each, PEAK_PERCENTILE, axis=1).max() for each in (speed, true_speed))
    curve, true_curve = speed.mean(1), true_speed.mean(1)
    swing, true_swing = speed - speed.mean(0), true_speed - true_speed.mean(0)
    spread = np.linalg.norm(swing, axis=0) * np.linalg.norm(true_swing, axis=0)
    return {
        "Slope": score_velocity(velocity, truth).slope,
        "PeakErr": float(peak / true_peak - 1),
        "NetFlowErr": float((velocity * course).sum() / (truth * course).sum() - 1),
        "CurveErr": float(np.linalg.norm(curve - true_curve) / np.linalg.norm(true_curve)),
        "TimeCorr": float(((swing * true_swing).sum(0) / spread.clip(1e-12)).mean()),
    }
