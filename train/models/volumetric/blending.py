"""The averages that a stage moves each voxel towards. Each keeps a velocity's scale, so none can bias it much."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flowinfer.train.models.volumetric.levels import Level

BLENDS = 9
SQUARINGS = 5
"""The low-rank filter passes the time courses that have over about 2 to the minus this of the strongest's energy."""
MAGNITUDE_FLOOR = 0.1


def blended(images: Tensor, amounts: Sequence[Tensor], correction: Tensor, level: Level) -> Tensor:
    """Return new images ``(N, T, V, 2, H, Y)``. The ``amounts``, each ``(N, T, 1, 1, H, Y)``, lie between 0 and 1."""
    to_low_rank, in_time, to_still, across, in_plane, flow, flow_widely, equalise, steady = amounts
    planes = level.planes

    def along_time(matrix: Tensor, values: Tensor) -> Tensor:
        return (matrix @ values.flatten(2)).reshape(values.shape)

    still = images.mean(1, keepdim=True)
    moving = images - still
    moving = moving - to_low_rank * along_time(_weak_courses(moving.detach(), level), moving)
    moving = moving + in_time * along_time(planes.towards_frames, moving)
    moving = moving * (1 - to_still)

    # The reference's still image is known best, and keeps its detail.
    anatomy = still[:, :, :1]
    changes = moving + (still - anatomy)
    changes = changes + across * (planes.towards_planes @ changes.flatten(1)).reshape(changes.shape)
    towards_blur = level.blur(changes) - changes
    reference = changes[:, :, :1]
    differences = changes - reference + flow * (towards_blur - towards_blur[:, :, :1])
    differences = differences + flow_widely.square() * (level.blur(differences, wide=True) - differences)
    images = anatomy + reference + in_plane * towards_blur[:, :, :1] + differences + correction

    # Velocity turns the phase and leaves the magnitude, so the encodings share one.
    real, imag = images.split(1, 3)
    magnitude = (real * real + imag * imag + MAGNITUDE_FLOOR**2).sqrt()
    shared = magnitude.mean(2, keepdim=True)
    shared = shared + steady * (shared.mean(1, keepdim=True) - shared)
    return images * (1 - equalise + equalise * shared / magnitude)


def _weak_courses(moving: Tensor, level: Level) -> Tensor:
    """Return the filter ``(N, T, T)`` that keeps all but the strongest time courses of each plane and its neighbours.

    This is the temporal basis of k-t PCA (Pedersen et al., MRM 2009), found by squaring, as ONNX has no eigenvectors.
    """
    courses = moving.flatten(2)
    covariance = courses @ courses.transpose(1, 2)
    covariance = covariance + (level.planes.towards_planes @ covariance.flatten(1)).reshape(covariance.shape)
    frame = torch.arange(courses.shape[1], device=courses.device)
    size = (covariance.square().sum((1, 2), keepdim=True) + 1e-12).sqrt()
    weak = (frame[:, None] == frame).to(courses.dtype) - covariance / size
    for _ in range(SQUARINGS):
        weak = weak @ weak
    return weak
