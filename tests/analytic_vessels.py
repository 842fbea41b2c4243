"""Results with vessels whose flow is known by formula, with partial volume, dark lung and noise."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial import KDTree
from support import from_images

from flowinfer.runtime import Geometry, reconstruct

CYCLE_MS, VENC_CM_S = 900, 300
TIMES_MS = (np.arange(12) + 0.5) * CYCLE_MS / 12
LUNG, TISSUE = 0.03, 0.5
SAGITTAL = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])


def artery(regurgitation=0.0):
    """Return a waveform with a mean of 1 at ``TIMES_MS``, and this regurgitant fraction."""
    forward = np.array([0.25, 1, 0.8, 0.3, 0, 0, 0, 0, 0, 0, 0, 0])
    backward = np.array([0, 0, 0, 0, 0.6, 1, 0.9, 0.7, 0.6, 0.5, 0.4, 0.3])
    wave = forward / forward.mean() - regurgitation * backward / backward.mean()
    return wave / wave.mean()


VEIN = np.array([0.3, 1.2, 1.8, 1.5, 0.8, 0.9, 1.4, 1.3, 1.0, 0.8, 0.7, 0.3])


@dataclass(frozen=True)
class Tube:
    points_mm: list
    """The centre line is a spline through these."""
    radii_mm: list
    """At each of the points."""
    volume_ml: float
    wave: np.ndarray = field(default_factory=artery)
    bluntness: float = 4
    """The exponent of the velocity profile; 2 is Poiseuille's."""
    skew: float = 0.0
    """Above 1, blood runs backwards on one side. It does not change the flow."""
    skewed_mm: float = 100
    """The skew ends after this length."""

    def velocity_cm_s(self, positions_mm):
        """Return the mean velocity ``(n, 3)`` over the cycle, and whether each position is inside."""
        knots = np.r_[0, np.linalg.norm(np.diff(self.points_mm, axis=0), axis=1).cumsum()]
        spline, along = CubicSpline(knots, self.points_mm, bc_type="natural"), np.linspace(0, knots[-1], 400)
        distance, nearest = KDTree(spline(along)).query(positions_mm, distance_upper_bound=max(self.radii_mm))
        at = along[np.minimum(nearest, len(along) - 1)]
        radius = np.interp(at, knots, self.radii_mm)
        inside = distance < radius
        at, radius, relative = at[inside], radius[inside], distance[inside] / radius[inside]
        tangent = spline(at, 1) / np.linalg.norm(spline(at, 1), axis=1, keepdims=True)
        mean = self.volume_ml / (CYCLE_MS / 1000) / (np.pi * (radius / 10) ** 2)
        profile = (1 + 2 / self.bluntness) * (1 - relative**self.bluntness)
        profile *= 1 + self.skew * (at < self.skewed_mm) * (positions_mm[inside] - spline(at))[:, 0] / radius
        velocity = np.zeros(positions_mm.shape)
        velocity[inside] = (mean * profile)[:, None] * tangent
        return velocity, inside

    def scaled(self, size):
        points, radii = size * np.array(self.points_mm), size * np.array(self.radii_mm)
        return replace(self, points_mm=points, radii_mm=radii, volume_ml=self.volume_ml * size**2)


def straight(through_mm, direction, radius_mm, volume_ml, **choices):
    ends = np.add(through_mm, np.outer([-150, 150], direction))
    return Tube(ends, [radius_mm] * 2, volume_ml, **choices)


def great_vessels(regurgitation=0.0, ascending_radius_mm=14, skew=0.0, isthmus_radius_mm=11):
    """The aorta carries 70 mL. The pulmonary trunk, its branches and a caval vein touch it."""
    wide = ascending_radius_mm
    path = [(0, -30, -35), (-6, -34, 0), (-5, -30, 30), (3, -10, 55), (14, 20, 52), (20, 36, 22), (20, 38, -15)]
    radii = [13, wide, wide, 13, 12, isthmus_radius_mm, 11, 11]
    aorta = Tube([*path, (18, 36, -90)], radii, 70, artery(regurgitation), skew=skew)
    trunk = Tube([(wide + 2, -52, -35), (wide + 6, -40, -5), (wide + 10, -16, 16)], [13] * 3, 75)
    left = Tube([(wide + 10, -16, 16), (wide + 20, 4, 20), (wide + 28, 18, 4), (wide + 32, 22, -20)], [9] * 4, 35)
    right = Tube([(wide + 10, -16, 16), (0, wide - 22, 14), (-60, wide - 20, 10)], [9] * 3, 40)
    vein = straight((-wide - 14, -28, 0), (0, 0, -1), 9, 25, wave=VEIN)
    return [aorta, trunk, left, right, vein]


@cache
def _template():
    return reconstruct(
        from_images(np.ones((4, 3, 4, 8, 8))), venc=VENC_CM_S, directions="RL,AP,FH", model="zero-filled"
    )


def scan_of(tubes, shape, geometry, *, snr=30, lung_from_mm=np.inf, directions=None, seed=0):
    """Return a result in which lung lies left of ``lung_from_mm``. Where tubes overlap, the first one counts."""
    affine, directions = geometry.affine(shape), np.eye(3) if directions is None else np.array(directions, float)
    # Each voxel is the complex mean of eight points.
    fine = (np.indices(2 * np.array(shape)).reshape(3, -1).T[:, ::-1] - 0.5) / 2
    positions_mm = fine @ affine[:3, :3].T + affine[:3, 3]
    signal = np.where(positions_mm[:, 0] > lung_from_mm, LUNG, TISSUE)
    voxel = np.ravel_multi_index(np.rint(fine[:, ::-1]).astype(int).T, shape)
    images = np.zeros((1 + len(directions), len(TIMES_MS), np.prod(shape)), np.complex64)
    for tube in tubes:
        velocity, inside = tube.velocity_cm_s(positions_mm)
        inside &= signal > 0
        phase = np.pi / VENC_CM_S * np.vstack([np.zeros(3), directions]) @ velocity[inside].T
        blood = np.exp(1j * phase[:, None] * tube.wave[:, None]).astype(np.complex64) / 8
        np.add.at(images, (..., voxel[inside]), blood)
        signal[inside] = 0
    images += np.bincount(voxel, signal) / 8
    noise = np.random.default_rng(seed).standard_normal((*images.shape, 2), np.float32).view(np.complex64)[..., 0]
    images = (images + noise / snr).reshape(*images.shape[:2], *shape)
    magnitude = np.sqrt(np.square(np.abs(images)).mean(0))
    velocity = np.angle(images[1:] * images[0].conj()) * np.float32(VENC_CM_S / np.pi)
    return replace(
        _template(),
        images=images,
        magnitude=magnitude,
        mask=magnitude.mean(0) > 0.12,
        velocity=velocity,
        directions=directions,
        velocity_range_cm_s=np.full(len(directions), VENC_CM_S),
        velocity_noise_cm_s=np.full(len(directions), np.sqrt(2) * VENC_CM_S / np.pi / snr),
        pcmra=np.sqrt(np.square(velocity * magnitude).sum(0).mean(0)),
        affine=affine,
        times_ms=TIMES_MS,
    )


def chest(tubes, rotation=None, size=1.0, voxel_mm=3.0, **choices):
    """Return a sagittal slab round ``great_vessels``, turned by the matrix ``rotation`` and scaled by ``size``."""
    axes = SAGITTAL if rotation is None else SAGITTAL @ np.transpose(rotation)
    extent_mm = np.array([110, 140, 150] if rotation is None else [150] * 3)
    shape = tuple(np.rint(size * extent_mm / voxel_mm).astype(int))
    geometry = Geometry((voxel_mm,) * 3, axes, size * np.array([5.0, -5, 5]))
    return scan_of([tube.scaled(size) for tube in tubes], shape, geometry, lung_from_mm=24 * size, **choices)


def axial(tubes, slices=1, spacing_mm=6.0, **choices):
    """Return slices round S = 0 with only the velocity through them."""
    return scan_of(tubes, (slices, 72, 64), Geometry((2.0, 2.0, spacing_mm)), directions=[(0, 0, 1)], **choices)
