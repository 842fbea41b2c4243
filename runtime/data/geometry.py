"""Where the imaged volume lies in the patient. Positions are LPS mm."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Geometry:
    voxel_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    """The size of a voxel along x (read), y (phase) and z (slice)."""
    axes: np.ndarray = field(default_factory=lambda: np.eye(3))
    """``(3, 3)``: rows are the unit vectors of read, phase and slice. They may be left-handed."""
    centre_mm: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """The position of voxel ``(X // 2, Y // 2, Z // 2)``, where the Fourier transform puts the centre."""

    @property
    def height_mm(self) -> float:
        """The position along the slice direction."""
        return float(self.centre_mm @ self.axes[2])

    def affine(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the map ``(4, 4)`` from voxel index (x, y, z) to position, for images of ``shape (Z, Y, X)``."""
        affine = np.eye(4)
        affine[:3, :3] = np.transpose(self.axes) * self.voxel_mm
        affine[:3, 3] = self.centre_mm - affine[:3, :3] @ (np.array(shape[::-1]) // 2)
        return affine


def voxel_positions_mm(affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the position ``(3, Z, Y, X)`` of every voxel of an image of ``shape (Z, Y, X)``."""
    z, y, x = np.indices(shape)
    return np.tensordot(affine[:3], [x, y, z, np.ones(shape)], 1)


def stated_axes(head: np.void) -> np.ndarray | None:
    """Return the read, phase and slice directions of a readout as rows, or None unless they are orthonormal."""
    axes = np.stack([head["read_dir"], head["phase_dir"], head["slice_dir"]]).astype(np.float64)
    return axes if np.isfinite(axes).all() and np.allclose(axes @ axes.T, np.eye(3), atol=1e-2) else None
