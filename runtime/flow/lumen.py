"""The lumen of a vessel in one plane."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.flow.field import BRIGHTNESS, FLUX, FlowField
from flowinfer.runtime.flow.grid import plane_axes, unit
from flowinfer.runtime.flow.walls import RAY_DIRECTIONS, RAYS, STEPS_PER_VOXEL, find_walls

WIDEST_RADIUS_MM = 75
GRAZED_SHARE = 2 / RAYS
CUT_SHARE = 0.25
"""A chord over a quarter of the wall takes 9% off a circle's area, and 4% off a parabola's flow."""


@dataclass(frozen=True)
class Section:
    """A vessel's cut with one plane. Distances run from ``origin_mm`` at ``walls.ANGLES_RAD`` to the plane's axes."""

    origin_mm: np.ndarray
    normal: np.ndarray
    wall_mm: np.ndarray
    """``(RAYS,)``, the distance to the wall."""
    reach_mm: np.ndarray
    """``(RAYS,)``, the distance up to which the flow is this vessel's."""
    voxel_mm: float
    """The size of a voxel within the plane."""
    centre_mm: np.ndarray
    """The centroid of the lumen."""
    velocity_cm_s: np.ndarray
    """The LPS velocity, averaged over the lumen and with most weight on systole."""
    stray_share: float
    """The share of the rays that found no wall, or none that fits the others."""
    cut_share: float
    """The share of the rays that left the images while still in the blood."""

    @property
    def area_cm2(self) -> float:
        return float(np.pi * np.square(self.wall_mm).mean() / 100)

    @property
    def radius_mm(self) -> float:
        """The radius of a circle with the same area."""
        return float(np.sqrt(np.square(self.wall_mm).mean()))

    @property
    def speed_cm_s(self) -> float:
        """The mean velocity along the normal."""
        return float(self.velocity_cm_s @ self.normal)

    @property
    def flow_ml_s(self) -> float:
        """A rough systolic flow, for comparing one section with the next."""
        return self.speed_cm_s * self.area_cm2

    @property
    def is_grazed(self) -> bool:
        """Whether the lumen reaches the edge of the images."""
        return self.cut_share > GRAZED_SHARE

    @property
    def is_cut(self) -> bool:
        """Whether so much of it lies beyond that edge that its flow cannot be measured."""
        return self.cut_share > CUT_SHARE

    @property
    def contour_mm(self) -> np.ndarray:
        """The wall as a closed line, ``(RAYS + 1, 3)``."""
        points = self.origin_mm + (self.wall_mm[:, None] * RAY_DIRECTIONS) @ plane_axes(self.normal)
        return np.vstack([points, points[0]])


def outline(field: FlowField, origin_mm: np.ndarray, normal: np.ndarray, expected_radius_mm: float) -> Section:
    """Find the lumen round ``origin_mm`` in one plane. The rays are twice as long as the expected radius, and more."""
    axes = plane_axes(normal)
    rays = RAY_DIRECTIONS @ axes
    voxel_mm = field.grid.spacing_mm(rays)
    step_mm = voxel_mm / STEPS_PER_VOXEL
    steps = np.arange(int(2 * min(expected_radius_mm, WIDEST_RADIUS_MM) / step_mm) + 4 * STEPS_PER_VOXEL)
    positions_mm = origin_mm + step_mm * steps[:, None] * rays[:, None]
    values = field.grid.sample(field.maps, positions_mm)
    walls = find_walls(values, normal, is_outside=~field.grid.contains(positions_mm))
    wall = walls.steps

    # Each sample stands for an area that grows with its distance from the origin.
    areas = np.clip(wall[:, None] - steps + 0.5, 0, 1) * steps
    mean = np.tensordot(areas, values, 2) / areas.sum()
    centroid_mm = 2 / 3 * step_mm * (wall**3 @ rays) / np.square(wall).sum()
    return Section(
        origin_mm=origin_mm,
        normal=normal,
        wall_mm=step_mm * wall,
        reach_mm=step_mm * walls.reach_steps,
        voxel_mm=voxel_mm,
        centre_mm=origin_mm + centroid_mm,
        velocity_cm_s=mean[FLUX] / (mean[BRIGHTNESS] or 1),
        stray_share=float(walls.is_stray.mean()),
        cut_share=float(walls.is_cut.mean()),
    )


def settle(field: FlowField, start_mm: np.ndarray, normal: np.ndarray | None = None) -> Section:
    """Find the lumen round ``start_mm``, move to its centre, and unless ``normal`` is given turn square to the flow."""
    most_rounds, first_radius_voxels = 5, 6
    facing = normal if normal is not None else _along(field.grid.sample(field.maps, start_mm)[FLUX])
    radius_mm = first_radius_voxels * field.grid.spacing_mm(plane_axes(facing))
    origin_mm = start_mm
    for _ in range(most_rounds):
        section = outline(field, origin_mm, facing, radius_mm)
        facing = normal if normal is not None else _along(section.velocity_cm_s)
        is_centred = np.linalg.norm(section.centre_mm - origin_mm) < section.voxel_mm / 4
        is_square = facing @ section.normal > np.cos(np.radians(3))
        if is_centred and is_square and section.radius_mm < 1.5 * radius_mm:
            break
        origin_mm, radius_mm = section.centre_mm, section.radius_mm
    return section


def _along(flux: np.ndarray) -> np.ndarray:
    """Return the direction of ``flux``; where nothing flows, any direction will do."""
    return unit(flux.astype(float)) if flux.any() else np.array([0.0, 0, 1])
