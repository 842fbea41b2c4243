"""How far reconstructed velocities are from the truth."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VelocityScores:
    relative_error: float
    """RelErr: the l2 error of the speed over the l2 norm of the true speed."""
    slope: float
    """Of reconstructed against true speed, fitted through the origin."""
    angle_deg: float
    """AngErr: the unweighted mean angle between the two vectors."""


def score_velocity(velocity: np.ndarray, truth: np.ndarray) -> VelocityScores:
    """Both are ``(D, ...)``, already cut to the region of interest."""
    velocity, truth = velocity.astype(np.float64), truth.astype(np.float64)
    speed, true_speed = np.linalg.norm(velocity, axis=0), np.linalg.norm(truth, axis=0)
    cosine = (velocity * truth).sum(0) / (speed * true_speed + 1e-8)
    return VelocityScores(
        relative_error=float(np.linalg.norm(speed - true_speed) / np.linalg.norm(true_speed)),
        slope=float((speed * true_speed).sum() / np.square(true_speed).sum()),
        angle_deg=float(np.degrees(np.arccos(cosine.clip(-1, 1))).mean()),
    )
