"""A flow that is known at every place in the patient, and differs along every axis."""

import numpy as np
from support import from_images

from flowinfer.runtime import Geometry

SHAPE, VOXEL_MM, CENTRE_MM = (5, 12, 9), (2.0, 3.0, 4.5), np.array([25.0, -40, 60])
FRAME_MS, PULSE = 200, np.array([0.4, 1, 0.4])
GRADIENT = np.array([[1.0, 0.4, 0], [-0.5, 0, 0.9], [0.2, -1.1, -1]])
NAME, MODEL = "Müller^Zoë", '<img src=x onerror="document.title=1">&amp;\\$x'


def true_velocity(position_mm, time_ms):
    """LPS cm/s at LPS positions ``(n, 3)``; its S part passes the VENC."""
    return PULSE[round(time_ms / FRAME_MS)] * ((position_mm - CENTRE_MM) @ GRADIENT.T + (20, -35, 85))


def linear_flow(axes):
    positions = CENTRE_MM + ((np.indices(SHAPE).reshape(3, -1).T - np.array(SHAPE) // 2)[:, ::-1] * VOXEL_MM) @ axes
    velocity = np.array([true_velocity(positions, FRAME_MS * frame) for frame in range(3)])
    phases = np.pi / 100 * velocity.transpose(2, 0, 1).reshape(3, 3, *SHAPE)
    return from_images(
        np.exp(1j * np.concatenate([0 * phases[:1], phases])), Geometry(VOXEL_MM, axes, CENTRE_MM), FRAME_MS
    )
