"""Positions in the patient, planes through them, and the voxels around them. Positions are LPS mm, ``(..., 3)``."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

EDGE_VOXELS = 0.501
"""The images end half a voxel beyond the outermost centres; the rest allows for rounding."""
UPRIGHT_VIEWS = (
    ((0, 1, 0), (0, 0, 1)),
    ((1, 0, 0), (0, 0, 1)),
    ((1, 0, 0), (0, -1, 0)),
)
"""The directions of right and up in sagittal, coronal and axial pictures, as radiologists hang them."""


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def plane_axes(normal: np.ndarray) -> np.ndarray:
    """Return the unit vectors ``(2, 3)`` that point right and up in an upright picture of a plane."""
    right, up = np.array(UPRIGHT_VIEWS[np.abs(normal).argmax()], float)
    up = unit(up - (up @ normal) * normal)
    right = unit(right - (right @ normal) * normal - (right @ up) * up)
    return np.array([right, up])


@dataclass(frozen=True)
class Grid:
    """Where the voxels of a result lie. A voxel's number is its place in the flattened ``(Z, Y, X)`` array."""

    affine: np.ndarray
    """``(4, 4)``, from voxel index (x, y, z) to position."""
    shape: tuple[int, ...]
    """``(Z, Y, X)``."""

    @cached_property
    def _voxels_per_mm(self) -> np.ndarray:
        """``(3, 3)``, which turns a row vector in mm into steps along (z, y, x)."""
        return np.linalg.inv(self.affine[:3, :3])[::-1].T

    def indices(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return the fractional indices (z, y, x) of positions."""
        return (positions_mm - self.affine[:3, 3]) @ self._voxels_per_mm

    def positions_mm(self, indices: np.ndarray) -> np.ndarray:
        """Return the positions of indices (z, y, x)."""
        return indices[..., ::-1] @ self.affine[:3, :3].T + self.affine[:3, 3]

    def centres_mm(self, voxels: np.ndarray) -> np.ndarray:
        """Return the positions of the voxels with these numbers."""
        return self.positions_mm(np.stack(np.unravel_index(voxels, self.shape), -1))

    def nearest_voxels(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return the number of the voxel nearest to each position."""
        indices = np.rint(self.indices(positions_mm)).astype(int)
        return np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), self.shape, mode="clip")

    def contains(self, positions_mm: np.ndarray) -> np.ndarray:
        middle = (np.array(self.shape) - 1) / 2
        return (np.abs(self.indices(positions_mm) - middle) <= middle + EDGE_VOXELS).all(-1)

    def ball(self, centre_mm: np.ndarray, radius_mm: float) -> np.ndarray:
        """Return the voxels ``(Z, Y, X)`` within ``radius_mm`` of a position, and always the nearest one."""
        offsets = zip(np.indices(self.shape, sparse=True), self.indices(centre_mm), strict=True)
        voxel_mm = np.linalg.norm(self.affine[:3, 2::-1], axis=0)
        squares = sum(np.square((index - at) * mm) for (index, at), mm in zip(offsets, voxel_mm, strict=True))
        return np.asarray(squares <= max(radius_mm**2, np.min(squares)))

    def spacing_mm(self, directions: np.ndarray) -> float:
        """Return the mean length of a voxel along the unit vectors ``directions (n, 3)``."""
        return float(np.mean(1 / np.linalg.norm(directions @ self._voxels_per_mm, axis=-1)))

    def interpolation(self, positions_mm: np.ndarray) -> scipy.sparse.csr_array:
        """Return the matrix ``(n, voxels)`` that interpolates linearly at ``positions_mm (n, 3)``.

        One product with it reads every frame and component at once. Beyond the images it reads the nearest voxel.
        """
        last = np.array(self.shape)[:, None] - 1
        indices = np.clip(self.indices(positions_mm).T, 0, last)
        below = indices.astype(np.int64)
        z, y, x = np.stack([below, np.minimum(below + 1, last)], 1)
        share_z, share_y, share_x = np.stack([1 - (indices - below), indices - below], 1).astype(np.float32)
        voxels = (z[:, None, None] * self.shape[1] + y[:, None]) * self.shape[2] + x
        weights = share_z[:, None, None] * share_y[:, None] * share_x
        corners = 8
        starts = corners * np.arange(len(positions_mm) + 1)
        entries = (weights.reshape(corners, -1).T.ravel(), voxels.reshape(corners, -1).T.ravel(), starts)
        return scipy.sparse.csr_array(entries, shape=(len(positions_mm), np.prod(self.shape)))

    def sample(self, volume: np.ndarray, positions_mm: np.ndarray) -> np.ndarray:
        """Interpolate ``volume (Z, Y, X, ...)`` at ``positions_mm``."""
        values = self.interpolation(positions_mm.reshape(-1, 3)) @ volume.reshape(-1, *volume.shape[3:])
        return values.reshape(*positions_mm.shape[:-1], *volume.shape[3:])
