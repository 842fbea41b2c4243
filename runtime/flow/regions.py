"""Where flow is summed: patches of planes, made from a lumen that was found, a plain disc, or a user's mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import contourpy
import numpy as np
import scipy.sparse

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.grid import Grid, plane_axes, unit
from flowinfer.runtime.flow.lumen import Section
from flowinfer.runtime.flow.walls import ANGLES_RAD

MM2_PER_CM2 = 100
SAMPLES_PER_VOXEL = 2
FEWEST_SAMPLES_PER_DISC_RADIUS = 16
BEYOND_THE_IMAGES = "reaches beyond the images, so flow would be missed"


@dataclass(frozen=True)
class Patch:
    """The n samples of one plane, and the m voxels that they are read from."""

    normal: np.ndarray
    voxels: np.ndarray
    """``(m,)``, places in the flattened ``(Z, Y, X)`` array."""
    interpolation: scipy.sparse.csr_array
    """``(n, m)``."""
    areas_cm2: np.ndarray
    """``(n, 1)``, or ``(n, T)`` for a mask that moves: the area that each sample stands for."""
    border_cm2: np.ndarray
    """``(n, 1)``: the area that the sum gains if its border moves outwards by half a voxel."""
    is_lumen: np.ndarray
    """``(m,)``: the voxels inside the wall."""
    is_rim: np.ndarray
    """``(m,)``: the voxels that may be blood only in part."""


@dataclass(frozen=True)
class Region:
    """The place of one measurement. It serves any result on the same grid."""

    grid: Grid
    patches: tuple[Patch, ...]
    """The plane of the measurement, and then its neighbours along the vessel, in pairs from the nearest outwards."""
    centre_mm: np.ndarray
    contours_mm: tuple[np.ndarray, ...]
    """Closed lines ``(points, 3)`` round the lumen in the first plane."""
    area_cm2: float
    section: Section | None = None
    """The lumen in the first plane, unless the user has drawn it."""

    @property
    def normal(self) -> np.ndarray:
        return self.patches[0].normal

    def reversed(self) -> "Region":
        """Return the region in which the opposite direction counts as positive."""
        return replace(self, patches=tuple(replace(patch, normal=-patch.normal + 0.0) for patch in self.patches))


def lumen_velocities_cm_s(result: Result, patch: Patch) -> np.ndarray:
    """Return the velocity ``(T, n)`` along the normal in the voxels inside the wall."""
    z, y, x = np.unravel_index(patch.voxels[patch.is_lumen], result.mask.shape)
    return np.tensordot(result.directions @ patch.normal, result.velocity[:, :, z, y, x], 1)


def lumen_region(
    grid: Grid, section: Section, neighbours: Sequence[Section], segmentation: np.ndarray | None = None
) -> Region:
    """Return the region of ``section``. If a ``segmentation (Z, Y, X)`` is given, only its voxels are summed."""
    patches = tuple(_lumen_patch(grid, each, segmentation) for each in (section, *neighbours))
    return Region(grid, patches, section.centre_mm, (section.contour_mm,), section.area_cm2, section)


def _lumen_patch(grid: Grid, section: Section, segmentation: np.ndarray | None) -> Patch:
    axes, voxel_mm = plane_axes(section.normal), section.voxel_mm

    def beyond_mm(distances_mm: np.ndarray, offsets_mm: np.ndarray) -> np.ndarray:
        """Return how far the points ``offsets_mm (n, 2)`` lie outside a contour."""
        right, up = offsets_mm.T
        return np.hypot(right, up) - np.interp(np.arctan2(up, right), ANGLES_RAD, distances_mm, period=2 * np.pi)

    step_mm = voxel_mm / SAMPLES_PER_VOXEL
    offsets_mm = _square(section.reach_mm.max() + voxel_mm, step_mm).reshape(-1, 2)
    outside_mm = beyond_mm(section.reach_mm, offsets_mm)
    positions_mm = section.origin_mm + offsets_mm @ axes
    is_used = (outside_mm < voxel_mm / 2) & grid.contains(positions_mm)
    voxels, interpolation = _compact(grid.interpolation(positions_mm[is_used]))
    if segmentation is not None:
        interpolation = interpolation * segmentation.flat[voxels]
    sample_cm2, outside_mm = step_mm**2 / MM2_PER_CM2, outside_mm[is_used, None]
    past_wall_mm = beyond_mm(section.wall_mm, (grid.centres_mm(voxels) - section.origin_mm) @ axes.T)
    return Patch(
        normal=section.normal,
        voxels=voxels,
        interpolation=scipy.sparse.csr_array(interpolation),
        areas_cm2=sample_cm2 * np.clip(0.5 - outside_mm / step_mm, 0, 1),
        border_cm2=sample_cm2 / 2 * (outside_mm > -voxel_mm / 2),
        is_lumen=past_wall_mm <= max(0, past_wall_mm.min()),
        is_rim=(past_wall_mm > -voxel_mm) & (segmentation is None),
    )


def disc_region(grid: Grid, centre_mm: np.ndarray, normal: np.ndarray, radius_mm: float, inside: np.ndarray) -> Region:
    """Return the part of a disc that lies in the voxels ``inside (Z, Y, X)``."""
    axes = plane_axes(normal)
    step_mm = min(grid.spacing_mm(axes) / SAMPLES_PER_VOXEL, radius_mm / FEWEST_SAMPLES_PER_DISC_RADIUS)
    offsets_mm = _square(radius_mm + step_mm, step_mm)
    positions_mm = centre_mm + offsets_mm @ axes
    is_used = (np.linalg.norm(offsets_mm, axis=-1) <= radius_mm) & (grid.sample(inside, positions_mm) >= 0.5)
    if not is_used.any():
        raise FlowError("the region holds no voxel with signal; check the point, which is in LPS mm")
    if not grid.contains(positions_mm[is_used]).all():
        raise FlowError(f"the disc {BEYOND_THE_IMAGES}; make it smaller, or move or turn it")
    areas_cm2 = np.full((is_used.sum(), 1), step_mm**2 / MM2_PER_CM2)
    patch = _drawn_patch(grid, positions_mm[is_used], normal, areas_cm2)
    corner_mm = positions_mm[0, 0]
    contours_mm = tuple(corner_mm + step_mm * line @ axes for line in _outlines(is_used))
    return Region(grid, (patch,), positions_mm[is_used].mean(0), contours_mm, float(areas_cm2.sum()))


def flat_axis(mask: np.ndarray) -> int | None:
    """Return the axis of ``mask (Z, Y, X)`` along which its voxels lie in one plane, if there is just one."""
    if len(mask) == 1:
        return 0
    flat = [axis for axis, indices in enumerate(np.nonzero(mask)) if not np.ptp(indices)]
    return flat[0] if len(flat) == 1 else None


def mask_region(grid: Grid, by_frame: np.ndarray) -> Region:
    """Return the voxels of the boolean ``by_frame (1 or T, Z, Y, X)``, which lie in one plane of the grid."""
    ever = by_frame.max(0)
    if (axis := flat_axis(ever)) is None:
        raise FlowError(
            "the mask must be a patch in one slice, row or column; for a 3D mask also give a point and a radius"
        )
    edges_mm = grid.affine[:3, 2::-1].T
    voxel_cm2 = np.linalg.norm(np.cross(*np.delete(edges_mm, axis, 0))) / MM2_PER_CM2
    indices = np.argwhere(ever)
    areas_cm2 = voxel_cm2 * by_frame[:, ever].T
    positions_mm = grid.positions_mm(indices)
    patch = _drawn_patch(grid, positions_mm, unit(edges_mm[axis]), areas_cm2)
    lines = _outlines(ever.any(axis))
    contours_mm = tuple(grid.positions_mm(np.insert(line[:, ::-1], axis, indices[0, axis], 1)) for line in lines)
    return Region(grid, (patch,), positions_mm.mean(0), contours_mm, float(areas_cm2.sum(0).mean()))


def _drawn_patch(grid: Grid, positions_mm: np.ndarray, normal: np.ndarray, areas_cm2: np.ndarray) -> Patch:
    """Return a patch whose border is the user's word, so that every sample counts in full."""
    voxels, interpolation = _compact(grid.interpolation(positions_mm))
    is_lumen, is_rim = np.isin(voxels, grid.nearest_voxels(positions_mm)), np.zeros(len(voxels), bool)
    return Patch(normal, voxels, interpolation, areas_cm2, np.zeros((len(areas_cm2), 1)), is_lumen, is_rim)


def _square(half_width_mm: float, step_mm: float) -> np.ndarray:
    """Return the offsets (right, up) of a square lattice round zero, as ``(rows, columns, 2)``."""
    count = np.ceil(half_width_mm / step_mm)
    ticks_mm = step_mm * (np.arange(-count, count) + 0.5)
    return np.stack(np.meshgrid(ticks_mm, ticks_mm), -1)


def _compact(interpolation: scipy.sparse.csr_array) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Return the voxels that a matrix reads, and the matrix with their columns alone."""
    rounding = 1e-4
    interpolation.data[interpolation.data < rounding] = 0
    interpolation.eliminate_zeros()
    voxels, columns = np.unique(interpolation.indices, return_inverse=True)
    entries = (interpolation.data, columns, interpolation.indptr)
    return voxels, scipy.sparse.csr_array(entries, shape=(interpolation.shape[0], len(voxels)))


def _outlines(is_inside: np.ndarray) -> list[np.ndarray]:
    """Return the closed lines ``(points, 2)``, as column and row, round the true parts of a boolean image."""
    lines = contourpy.contour_generator(z=np.pad(is_inside, 1).astype(float), line_type="Separate").lines(0.5)
    return [np.asarray(line) - 1 for line in lines]
