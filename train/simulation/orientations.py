"""The slabs and the slice that are cut from the aorta phantom. Each has a fixed field of view."""

import numpy as np
from scipy.spatial.transform import Rotation

from flowinfer.runtime.data.geometry import Geometry
from flowinfer.train.simulation.protocol import Orientation

SLICE_HEIGHT_MM = 15.0
SLICE_VIEW_MM = (280, 200, 8)
THIN_PLANE_MM = 3.0
SAGITTAL_AXES = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
OBLIQUE_TILT = Rotation.from_euler("xyz", [25, 10, -15], degrees=True).as_matrix()
# The field of view along x, y and z in mm, the axes, and the height of the centre in mm.
SLABS = {
    Orientation.SAGITTAL: ((220, 200, 64), SAGITTAL_AXES, 5.0),
    Orientation.AXIAL: ((112, 200, 132), np.eye(3), 35.0),
    Orientation.OBLIQUE: ((180, 200, 78), SAGITTAL_AXES @ OBLIQUE_TILT.T, 15.0),
}


def standard_geometry(
    matrix: tuple[int, int, int], thin: bool = False, orientation: Orientation | None = None
) -> Geometry:
    """Return the geometry of a ``matrix`` (x, y, z): an axial slice if z is 1, and by default else a sagittal slab.

    A ``thin`` slab has its few readout positions 3 mm apart, where the usual one spans the chest with them.
    """
    if matrix[2] == 1:
        view_mm, axes, height_mm = SLICE_VIEW_MM, np.eye(3), SLICE_HEIGHT_MM
    else:
        view_mm, axes, height_mm = SLABS[orientation or Orientation.SAGITTAL]
    voxel_mm = [length / size for length, size in zip(view_mm, matrix, strict=True)]
    if thin and matrix[2] > 1:
        voxel_mm[0] = THIN_PLANE_MM
    return Geometry(tuple(voxel_mm), axes.copy(), np.array([0.0, 0.0, height_mm]))
