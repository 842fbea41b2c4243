"""A result as a scanner's console stores flow: upright images, with the velocity along their own axes."""

from dataclasses import replace

import numpy as np

from flowinfer.runtime.data.result import Result

LEFT, POSTERIOR, HEAD = np.eye(3)
UPRIGHT = ((POSTERIOR, -HEAD, "in ap fh"), (LEFT, -HEAD, "in rl fh"), (LEFT, POSTERIOR, "in rl ap"))
"""For a sagittal, a coronal and a transverse image: where its rows and columns run, and the labels of its axes."""


def along_slab_axes(result: Result) -> tuple[Result, list[str]]:
    """Return the magnitude and velocity in upright slices, without interpolation. Other arrays are left as they were.

    Slices follow one another into the screen. The components run that way, to the right, and along the vertical axis:
    to the head, or in a transverse slab to the back. Their labels, which are returned too, hold for oblique slabs.
    Fewer than three components cannot be turned, so they keep their directions and get no labels.
    """
    axes = (result.affine[:3, :3] / result.voxel_mm).T
    right, down, labels = UPRIGHT[np.abs(axes[2]).argmax()]
    is_transposed = abs(axes[1] @ right) + abs(axes[0] @ down) > abs(axes[0] @ right) + abs(axes[1] @ down)
    order = [1, 0, 2] if is_transposed else [0, 1, 2]
    x_axis, y_axis, z_axis = axes[order]
    x_sign, y_sign = (1 if axis @ wanted > 0 else -1 for axis, wanted in ((x_axis, right), (y_axis, down)))
    x_axis, y_axis = x_sign * x_axis, y_sign * y_axis
    inwards = np.cross(x_axis, y_axis)
    signs = np.array([x_sign, y_sign, 1 if z_axis @ inwards > 0 else -1])

    def upright(values: np.ndarray) -> np.ndarray:
        turned = values.swapaxes(-1, -2) if is_transposed else values
        return turned[..., :: signs[2], :: signs[1], :: signs[0]]

    affine = result.affine[:, [*order, 3]]
    last_index = np.array(upright(result.mask).shape[::-1]) - 1
    affine[:, 3] = affine @ (*np.where(signs < 0, last_index, 0), 1)
    affine[:, :3] *= signs
    result = replace(result, magnitude=upright(result.magnitude), velocity=upright(result.velocity), affine=affine)
    if len(result.velocity) < 3:
        return result, []
    directions = np.array([inwards, x_axis, y_axis if down is POSTERIOR else -y_axis])
    mixing = (directions @ np.linalg.inv(result.directions)).astype(np.float32)
    velocity, range_cm_s = np.tensordot(mixing, result.velocity, 1), np.full(3, result.velocity_range_cm_s.max())
    return replace(result, velocity=velocity, directions=directions, velocity_range_cm_s=range_cm_s), labels.split()
