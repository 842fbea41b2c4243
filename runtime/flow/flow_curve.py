"""Flow where the user says: at a point, through a mask in one plane, or in each label of a segmentation."""

from collections.abc import Sequence

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.cautions import FLOWS, Caution
from flowinfer.runtime.flow.centre_line import centre_lines, follow, is_vessel, seeds_mm
from flowinfer.runtime.flow.field import FLUX, FlowField, component_weights, require_velocity
from flowinfer.runtime.flow.grid import Grid, unit
from flowinfer.runtime.flow.lumen import Section, settle
from flowinfer.runtime.flow.quantities import Flow, along_net_flow, flow_through_region, runs_against_normal
from flowinfer.runtime.flow.regions import (
    BEYOND_THE_IMAGES,
    Region,
    disc_region,
    flat_axis,
    lumen_region,
    mask_region,
)
from flowinfer.runtime.flow.vessels import Vessel, best_place, is_noise

MAX_RADIUS_MM = 150
DEFAULT_RADIUS_MM = 15.0
NEIGHBOURS_IN_RADII = 0.75
"""Planes up to this far from the user's are measured with it. It is short, as a branch may lie just beyond."""
MOST_STARTS = 8
MOST_MOVES = 3
GRAZING = 0.1
"""A normal with less than this share across a plane points to neither side of it."""
MAX_LABELS = 64


def flow_through_plane(
    result: Result,
    point_mm: Sequence[float],
    radius_mm: float = DEFAULT_RADIUS_MM,
    normal: Sequence[float] | None = None,
    mask: np.ndarray | None = None,
    *,
    snap: bool = True,
    field: FlowField | None = None,
) -> Flow:
    """Measure the vessel that holds the LPS ``point_mm``, or else the nearest one within ``radius_mm``.

    The plane stands square to the flow, or in a 2D scan lies in the slice, unless ``normal`` is given. With
    ``snap=False`` or a ``mask (Z, Y, X)``, the disc of that radius is summed where it has signal or lies in the mask.
    Many points in one result may share its ``field``.
    """
    field = field or FlowField.of(result)
    point = _vector(point_mm, "the point")
    if not 0 < radius_mm <= MAX_RADIUS_MM:
        raise FlowError(f"the radius must be above 0 and at most {MAX_RADIUS_MM} mm")
    if not field.grid.contains(point):
        raise FlowError(f"the point {point.tolist()} lies outside the images; give it in LPS mm")
    facing = field.fixed_normal if normal is None else _direction(normal)
    if facing is not None and component_weights(result, facing) is None:
        raise FlowError("the scan did not measure the velocity along the plane's normal")
    if snap and mask is None:
        region = _snapped_region(result, field, point, radius_mm, facing)
    else:
        inside = result.mask if mask is None else _label_at(field.grid, _labels(mask, result.mask.shape), point)
        region = disc_region(field.grid, point, _flow_at(field, point) if facing is None else facing, radius_mm, inside)
    return along_net_flow(result, region) if normal is None else _along_normal(result, region)


def flow_through_mask(result: Result, mask: np.ndarray, normal: Sequence[float] | None = None) -> Flow:
    """Measure the voxels of ``mask``, ``(Z, Y, X)`` or ``(T, Z, Y, X)``, which lie in one plane of the grid.

    Flow counts as positive towards the side that ``normal`` points to; by default, the side that the net flow goes to.
    """
    require_velocity(result)
    labels = _labels_by_frame(result, mask)
    if len(np.unique(labels[labels > 0])) > 1:
        raise FlowError("the mask holds several labels; measure each with vessels_in_mask")
    return _towards(result, mask_region(Grid(result.affine, result.mask.shape), labels > 0), normal)


def vessels_in_mask(result: Result, mask: np.ndarray, normal: Sequence[float] | None = None) -> list[Vessel]:
    """Measure each label of ``mask``: a patch in one plane as it is, and a 3D segmentation at its best place."""
    require_velocity(result)
    labels = _labels_by_frame(result, mask)
    grid = Grid(result.affine, result.mask.shape)
    vessels, field = [], None
    for value in np.unique(labels[labels > 0]):
        name, by_frame = f"label {float(value):g}", labels == value
        if flat_axis(lumen := by_frame.any(0)) is not None:
            vessels.append(Vessel.at(name, _towards(result, mask_region(grid, by_frame), normal)))
            continue
        field = field or FlowField.of(result)
        if not (lines := centre_lines(field.within(lumen))):
            raise FlowError(f"no flow runs along {name} of the mask; give a point and a radius, or leave the label out")
        line = max(lines, key=len)
        region = lumen_region(field.grid, *best_place(line), segmentation=lumen)
        vessels.append(Vessel.along(name, _towards(result, region, normal), line))
    return vessels


def _snapped_region(
    result: Result, field: FlowField, point_mm: np.ndarray, radius_mm: float, normal: np.ndarray | None
) -> Region:
    section = _nearest_section(result, field, point_mm, radius_mm, normal)
    if section.is_cut:
        raise FlowError(f"the lumen {BEYOND_THE_IMAGES}; move or turn the plane")
    length_mm = max(NEIGHBOURS_IN_RADII * section.radius_mm, 1.1 * field.grid.spacing_mm(section.normal[None]))
    line = follow(field, section, length_mm, may_turn=normal is None)
    # As many planes on one side as on the other, so that a steady change along the vessel cancels.
    place = next(place for place, each in enumerate(line) if each is section)
    pairs = zip(line[:place][::-1], line[place + 1 :], strict=False)
    neighbours = [each for pair in pairs if not any(each.is_grazed for each in pair) for each in pair]
    return lumen_region(field.grid, section, neighbours)


def _nearest_section(
    result: Result, field: FlowField, point_mm: np.ndarray, radius_mm: float, normal: np.ndarray | None
) -> Section:
    """Return the section of the vessel whose wall is nearest to the point, in a plane through that point."""
    starts_mm = seeds_mm(field, within=field.grid.ball(point_mm, radius_mm))
    starts_mm = starts_mm[np.argsort(np.linalg.norm(starts_mm - point_mm, axis=1))][:MOST_STARTS]
    # In a stack of slices, the plane is the nearest slice and not a blend of two.
    grid = field.grid
    level_mm = point_mm if field.fixed_normal is None else grid.centres_mm(grid.nearest_voxels(point_mm))
    found = []
    for start_mm in (point_mm, *starts_mm):
        section = settle(field, start_mm, normal)
        # From a start beside the vessel, the plane may still turn after it has first been moved to the point.
        for _ in range(MOST_MOVES):
            along_mm = (level_mm - section.centre_mm) @ section.normal
            section = settle(field, section.centre_mm + along_mm * section.normal, normal)
            if abs((level_mm - section.centre_mm) @ section.normal) < section.voxel_mm / 8:
                break
        halfway_mm = (section.contour_mm + section.centre_mm) / 2
        has_signal = field.signal.flat[grid.nearest_voxels(halfway_mm)].mean() > 0.5
        if has_signal and is_vessel(field, section) and not is_noise(result, lumen_region(grid, section, ())):
            found.append(section)

    def gap_mm(section: Section) -> float:
        offset_mm = point_mm - section.centre_mm
        return float(np.linalg.norm(np.cross(offset_mm, section.normal)) - section.radius_mm)

    found = [section for section in found if gap_mm(section) <= radius_mm]
    if not found:
        raise FlowError(
            f"no vessel lies within {radius_mm:g} mm of the point {point_mm.tolist()}, which is in LPS mm; "
            "--no-snap measures the plain disc"
        )
    # Starts in one vessel agree; of those, the one with the clearest wall is taken.
    return min(found, key=lambda section: gap_mm(section) + section.stray_share * section.radius_mm)


def _flow_at(field: FlowField, point_mm: np.ndarray) -> np.ndarray:
    """Return the direction of the flow in the voxels round a point."""
    near = field.grid.indices(point_mm) + np.mgrid[-1:2, -1:2, -1:2].reshape(3, -1).T
    flux = field.grid.sample(field.maps, field.grid.positions_mm(near))[:, FLUX].sum(0, dtype=float)
    if not flux.any():
        raise FlowError("there is no flow at the point to take the normal from")
    return unit(flux)


def _towards(result: Result, region: Region, normal: Sequence[float] | None) -> Flow:
    """Measure a region whose plane is settled, so that ``normal`` only chooses its side."""
    if normal is None:
        return along_net_flow(result, region)
    cosine = region.normal @ _direction(normal)
    if abs(cosine) <= GRAZING:
        raise FlowError("the normal lies in the mask's plane; it must point to one side of it")
    return _along_normal(result, region if cosine > 0 else region.reversed())


def _along_normal(result: Result, region: Region) -> Flow:
    flow = flow_through_region(result, region)
    if runs_against_normal(flow.times_ms, flow.flow_ml_s):
        text = (
            "the normal points against the flow, which is therefore negative; the regurgitant fraction is not affected"
        )
        return flow.with_caution(Caution(text, tuple(name for name in FLOWS if name != "regurgitant_fraction")))
    return flow


def _vector(values: Sequence[float], what: str) -> np.ndarray:
    vector = np.asarray(values, float)
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise FlowError(f"{what} needs three numbers: L, P and S")
    return vector


def _direction(normal: Sequence[float]) -> np.ndarray:
    vector = _vector(normal, "the normal")
    if not np.linalg.norm(vector):
        raise FlowError("the normal has no length")
    return unit(vector)


def _labels(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(mask)
    if mask.shape != shape or mask.dtype.kind not in "biuf":
        raise FlowError(f"the mask must hold numbers in the shape {shape}, with X last; got {mask.dtype} {mask.shape}")
    values = np.unique(mask[mask > 0])
    if not len(values):
        raise FlowError("the mask is empty")
    if len(values) > MAX_LABELS or (len(values) > 1 and (values % 1).any()):
        raise FlowError(f"the mask must hold one label or several labels that are whole numbers, at most {MAX_LABELS}")
    return mask


def _labels_by_frame(result: Result, mask: np.ndarray) -> np.ndarray:
    """Return the checked mask as ``(1 or T, Z, Y, X)``. That of a single slice may come without its Z axis."""
    mask, shape = np.asarray(mask), result.mask.shape
    if shape[0] == 1 and mask.shape in (shape[1:], (len(result.magnitude), *shape[1:])):
        mask = mask[..., None, :, :]
    return _labels(mask, result.magnitude.shape if mask.ndim == 4 else shape).reshape(-1, *shape)


def _label_at(grid: Grid, labels: np.ndarray, point_mm: np.ndarray) -> np.ndarray:
    """Return the voxels of the label that is nearest to a point."""
    voxels = np.flatnonzero(labels > 0)
    return labels == labels.flat[voxels[np.linalg.norm(grid.centres_mm(voxels) - point_mm, axis=1).argmin()]]
