"""Flow through a plane or a mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError

MAX_RADIUS_MM = 150


@dataclass(frozen=True)
class Flow:
    times_ms: np.ndarray
    flow_ml_s: np.ndarray
    """``(T,)``, positive along ``normal``."""
    peak_velocities_cm_s: np.ndarray
    """``(T,)``, each frame's highest speed."""
    normal: np.ndarray
    """An LPS unit vector."""
    area_cm2: float
    frame_ms: float

    def summary(self) -> dict[str, float]:
        """Volumes are over the frames that were acquired; prospective gating misses late diastole."""
        forward_ml, backward_ml = (
            float(np.maximum(sign * self.flow_ml_s, 0).sum()) * self.frame_ms / 1000 for sign in (1, -1)
        )
        return {
            "net_volume_ml": forward_ml - backward_ml,
            "forward_volume_ml": forward_ml,
            "backward_volume_ml": backward_ml,
            "regurgitant_fraction": backward_ml / forward_ml if forward_ml else np.nan,
            "peak_flow_ml_s": float(self.flow_ml_s.max()),
            "peak_velocity_cm_s": float(self.peak_velocities_cm_s.max()),
            "area_cm2": self.area_cm2,
        }


def flow_through_plane(
    result: Result,
    point_mm: Sequence[float],
    radius_mm: float,
    normal: Sequence[float] | None = None,
    mask: np.ndarray | None = None,
) -> Flow:
    """Through the disc of ``radius_mm`` round the LPS ``point_mm``, where it has signal or lies in ``mask (Z, Y, X)``.

    By default the disc is square to the flow at that point and faces along it; in a 2D scan it lies in the slice.
    """
    _require_velocity(result)
    centre, to_index = _vector(point_mm, "the point"), np.linalg.inv(result.affine)
    if not 0 < radius_mm <= MAX_RADIUS_MM:
        raise FlowError(f"the radius must be above 0 and at most {MAX_RADIUS_MM} mm")
    inside = result.mask if mask is None else _checked_mask(mask, result.mask.shape)
    index = (to_index @ (*centre, 1))[2::-1, None]
    if not _is_within(index, inside.shape).all():
        raise FlowError(f"the point {centre.tolist()} lies outside the images; give it in LPS mm")
    if normal is not None:
        facing = _vector(normal, "the normal")
    elif len(inside) == 1 or len(result.velocity) < 3:
        facing = result.affine[:3, 2]
    else:
        near = index + np.reshape(np.mgrid[-1:2, -1:2, -1:2], (3, -1))
        velocity = _sample(result.velocity, near).mean(2)
        facing = velocity @ np.square(velocity).sum(0)
    if not (length := np.linalg.norm(facing)):
        raise FlowError("the normal has no length, or there is no flow at the point to take it from")
    facing = facing / length

    step_mm = min(float(result.voxel_mm.min()) / 2, radius_mm / 16)
    ticks = np.arange(-np.ceil(radius_mm / step_mm), np.ceil(radius_mm / step_mm)) + 0.5
    offsets = step_mm * np.reshape(np.meshgrid(ticks, ticks), (2, -1))
    positions = centre[:, None] + np.linalg.svd(facing[None])[2][1:].T @ offsets[:, np.hypot(*offsets) <= radius_mm]
    points = (to_index[:3, :3] @ positions + to_index[:3, 3:])[::-1]
    is_used = _sample(inside.astype(np.float32), points) >= 0.5
    if not _is_within(points[:, is_used], inside.shape).all():
        raise FlowError(
            "the disc reaches beyond the images, so flow would be missed; make it smaller, or move or turn it"
        )
    velocity = _sample(result.velocity, points[:, is_used])
    return _flow(result, velocity, np.full(is_used.sum(), step_mm**2 / 100), facing, is_free=normal is None)


def flow_through_mask(result: Result, mask: np.ndarray, normal: Sequence[float] | None = None) -> Flow:
    """Through the voxels of ``mask``, ``(Z, Y, X)`` or ``(T, Z, Y, X)``, which lie in one plane of the grid.

    Flow counts as positive towards the side that ``normal`` points to; by default, the side that the net flow goes to.
    """
    _require_velocity(result)
    mask = np.asarray(mask)
    if len(result.mask) == 1 and mask.shape in (result.mask.shape[1:], result.magnitude[:, 0].shape):
        mask = mask[..., None, :, :]
    by_frame = _checked_mask(mask, result.magnitude.shape if mask.ndim == 4 else result.mask.shape).reshape(
        -1, *result.mask.shape
    )
    points = np.nonzero(by_frame.any(0))
    thin = [axis for axis in range(3) if len(set(points[axis])) == 1]
    if len(thin) != 1 and not (thin and len(result.mask) == 1):
        raise FlowError(
            "the mask must be a patch in one slice, row or column; for a 3D mask also give a point and a radius"
        )
    facing = result.affine[:3, 2 - thin[0]] / result.voxel_mm[2 - thin[0]]
    if normal is not None:
        if abs(cosine := facing @ _vector(normal, "the normal")) <= 0.1 * np.linalg.norm(normal):
            raise FlowError("the normal lies in the mask's plane; it must point to one side of it")
        facing = facing * np.sign(cosine)
    area_cm2 = by_frame[:, by_frame.any(0)] * result.voxel_mm.prod() / result.voxel_mm[2 - thin[0]] / 100
    return _flow(result, result.velocity[:, :, by_frame.any(0)], area_cm2, facing, is_free=normal is None)


def _flow(result: Result, velocity: np.ndarray, area_cm2: np.ndarray, normal: np.ndarray, *, is_free: bool) -> Flow:
    """``velocity`` is ``(D, T, n)`` and ``area_cm2`` ``(n,)`` or ``(T, n)``. A free normal turns to the net flow."""
    if not velocity.size:
        raise FlowError("the region holds no voxel with signal; check the point, which is in LPS mm")
    weights = np.linalg.lstsq(result.directions.T, normal)[0]
    if np.linalg.norm(result.directions.T @ weights - normal) > 0.05:
        raise FlowError("the scan did not measure the velocity along the plane's normal")
    flow_ml_s = (np.tensordot(weights, velocity, 1) * area_cm2).sum(1)
    sign = -1 if is_free and flow_ml_s.sum() < 0 else 1
    peaks = (np.linalg.norm(velocity, axis=0) * (area_cm2 > 0)).max(1)
    mean_area_cm2 = float(np.mean(area_cm2.sum(-1)))
    return Flow(result.times_ms, sign * flow_ml_s, peaks, sign * normal + 0.0, mean_area_cm2, result.frame_ms or np.nan)


def _require_velocity(result: Result) -> None:
    if not len(result.velocity):
        raise FlowError("the result holds no velocity")


def _vector(values: Sequence[float], what: str) -> np.ndarray:
    vector = np.asarray(values, float)
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise FlowError(f"{what} needs three numbers: L, P and S")
    return vector


def _checked_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if mask.shape != shape or mask.dtype.kind not in "biuf":
        raise FlowError(f"the mask must hold numbers in the shape {shape}, with X last; got {mask.dtype} {mask.shape}")
    if len(np.unique(mask[mask > 0])) != 1:
        raise FlowError("the mask must mark one region with one value; it is empty, or holds several labels")
    return mask > 0


def _is_within(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (points.T >= -0.501) & (np.array(shape) - 0.499 >= points.T)


def _sample(volumes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """``(..., Z, Y, X)`` at the indices ``points (3, n)``, interpolated linearly, as ``(..., n)``."""
    values = [
        scipy.ndimage.map_coordinates(volumes[at], points, order=1, mode="nearest")
        for at in np.ndindex(volumes.shape[:-3])
    ]
    return np.reshape(values, (*volumes.shape[:-3], points.shape[1]))
