"""Structural similarity (Wang et al., 2004) in 3D, as the CMRx4DFlow challenge defines it."""

import torch
from torch import Tensor

SIGMA_VOXELS = 1.5
REACH = 5
"""The Gaussian window reaches this many voxels to each side."""
MEAN_FLOOR, VARIANCE_FLOOR = 1e-4, 9e-4
"""These are SSIM's constants C1 and C2, for images whose peak is 1."""


def _smooth(volumes: Tensor) -> Tensor:
    """Filter the last three axes with a Gaussian, taking zeros outside."""
    total = torch.exp(-(torch.arange(-REACH, REACH + 1) ** 2) / (2 * SIGMA_VOXELS**2)).sum()
    for _ in range(3):
        index = torch.arange(volumes.shape[-1], device=volumes.device, dtype=volumes.dtype)
        distance = (index[:, None] - index).abs()
        window = torch.exp(-(distance**2) / (2 * SIGMA_VOXELS**2)) * (distance <= REACH) / total
        volumes = (volumes @ window).movedim(-1, -3)
    return volumes


def ssim(magnitude: Tensor, reference: Tensor, roi: Tensor) -> Tensor:
    """The mean over ``roi`` (three axes, weights from 0 to 1) and over the leading axes of the two magnitudes."""
    peak = (reference * roi).max().clamp_min(1e-30)
    ours, theirs = magnitude * roi / peak, reference * roi / peak
    mean, true_mean = _smooth(ours), _smooth(theirs)
    energy, product = mean.square() + true_mean.square(), mean * true_mean
    variances, covariance = _smooth(ours.square() + theirs.square()) - energy, _smooth(ours * theirs) - product
    luminance = (2 * product + MEAN_FLOOR) / (energy + MEAN_FLOOR)
    similarity = luminance * (2 * covariance + VARIANCE_FLOOR) / (variances + VARIANCE_FLOOR)
    return (similarity * roi).mean() / roi.mean().clamp_min(1e-12)
