"""A chest with an aorta, defined in patient coordinates (LPS mm), so that any slab can be cut from it.

Training never sees it. A place on the aorta is given by ``along_mm``, the length of the centre line from the root.
"""

import copy

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.geometry import Geometry
from flowinfer.train.simulation.waveform import HEARTBEAT_MS, forward_wave, swirl_wave

ARCH_RADIUS_MM = 34.0
ARCH_HEIGHT_MM = 45.0
ROOT_HEIGHT_MM = -35.0
ARCH_TURN_RAD = 0.12
"""The descending aorta lies to the left of the ascending one."""
PULSE_WAVE_MM_PER_MS = 6
PROFILE_POWER = 4
"""The velocity falls with this power of the distance from the centre line, so it is blunter than a parabola."""
SWIRL_SHARE = 0.25
"""At its strongest, the rotation at the wall's distance is this share of the velocity profile."""
TEXTURE_SHARE, TEXTURE_VOXELS = 0.08, 1.2
PHASE_SLOPE_RAD_PER_MM = 0.008
WITHIN_LUMEN = 0.9
"""A voxel belongs to the region of interest if more than this share of it is blood."""
BREATH_HEIGHTS_MM, BREATH_SHARES = (-45, 80), (1, 0.3)
"""Breathing moves the diaphragm fully, and the top of the arch less."""

# Centre, radii and brightness, drawn in order: fat, body, lungs, liver, heart, spine.
ORGANS = (
    ((0, 0, 0), (128, 92, 1e4), 1.3),
    ((0, 0, 0), (118, 82, 1e4), 0.45),
    ((-62, 8, 35), (44, 58, 85), 0.05),
    ((70, 12, 35), (38, 55, 85), 0.05),
    ((-35, -12, -105), (75, 55, 42), 0.65),
    ((12, -36, -48), (48, 34, 30), 0.8),
    ((-4, 66, 0), (16, 14, 1e4), 0.28),
)


class Aorta:
    """The phantom on the grid of ``shape (Z, Y, X)``, at the end of expiration."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        geometry: Geometry,
        peak_cm_s: float,
        rng: np.random.Generator,
        regurgitant_fraction: float = 0,
    ) -> None:
        affine = geometry.affine(shape).astype(np.float32)
        self._position_mm = (
            np.tensordot(affine[:3, :3], np.indices(shape, np.float32)[::-1], 1) + affine[:3, 3, None, None, None]
        )
        self._edge_mm = float(np.median(geometry.voxel_mm))
        self._peak_cm_s, self._regurgitant_fraction = peak_cm_s, regurgitant_fraction
        texture = scipy.ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), TEXTURE_VOXELS)
        self._texture = 1 + TEXTURE_SHARE * texture / max(float(texture.std()), 1e-6)
        slope = rng.normal(0, PHASE_SLOPE_RAD_PER_MM, 3).astype(np.float32)
        self._background = np.exp(1j * (np.tensordot(slope, self._position_mm, 1) + 1))
        self._draw(self._position_mm)

    @property
    def roi(self) -> np.ndarray:
        """Boolean ``(Z, Y, X)``, the voxels that lie within the aorta."""
        return self._lumen > WITHIN_LUMEN

    def inhaled(self, depth_mm: float) -> "Aorta":
        """Return the phantom with its diaphragm this far towards the feet. The chest wall and the spine stay."""
        at_rest_mm = self._position_mm.copy()
        at_rest_mm[2] += depth_mm * np.interp(at_rest_mm[2], BREATH_HEIGHTS_MM, BREATH_SHARES)
        moved = copy.copy(self)
        moved._draw(at_rest_mm)
        return moved

    def velocity_cm_s(self, time_ms: float) -> np.ndarray:
        """Return the velocity ``(3, Z, Y, X)`` along L, P and S."""
        cycle = place_in_cycle(time_ms, self._along_mm)
        forward = forward_wave(cycle, self._regurgitant_fraction)
        return self._profile * (forward * self._tangent + swirl_wave(cycle) * self._swirl)

    def image(self, flow_phase_rad: np.ndarray) -> np.ndarray:
        """Return the complex image ``(Z, Y, X)``, with ``flow_phase_rad`` added to the blood's phase."""
        blood = self._lumen * np.exp(1j * flow_phase_rad.astype(np.float32))
        return ((1 - self._lumen) * self._tissue + blood) * self._background

    def _draw(self, position_mm: np.ndarray) -> None:
        """Fill each voxel with what the phantom holds at ``position_mm (3, Z, Y, X)``. Edges are a voxel wide."""
        tissue = np.zeros(position_mm.shape[1:], np.float32)
        for centre, radii, brightness in ORGANS:
            distance = np.linalg.norm((position_mm.T - centre) / radii, axis=-1).T
            tissue += np.clip(0.5 + (1 - distance) * min(radii) / self._edge_mm, 0, 1) * (brightness - tissue)
        self._tissue = tissue * self._texture

        across, self._tangent, self._along_mm = centre_line(position_mm)
        radius_mm = lumen_radius_mm(self._along_mm).astype(np.float32)
        relative = np.linalg.norm(across, axis=0) / radius_mm
        self._lumen = np.clip(0.5 + (1 - relative) * radius_mm / self._edge_mm, 0, 1)
        self._profile = self._peak_cm_s * np.clip(1 - relative**PROFILE_POWER, 0, 1) * root_share(self._along_mm)
        self._swirl = SWIRL_SHARE * np.cross(self._tangent, across, axis=0) / radius_mm


def lumen_radius_mm(along_mm: np.ndarray) -> np.ndarray:
    """Return the radius, which tapers as far as the end of the arch. The flow falls with it, as if into branches."""
    return np.interp(along_mm, (0, 200), (15, 11.5))


def root_share(along_mm: np.ndarray) -> np.ndarray:
    """Return the share of its full speed that the blood has reached. It gathers speed over the first 20 mm."""
    return np.clip(0.6 + along_mm / 50, 0, 1)


def place_in_cycle(time_ms: float | np.ndarray, along_mm: np.ndarray) -> np.ndarray:
    """Return where in its cycle the blood is, as the pulse arrives later further along."""
    return (time_ms - along_mm / PULSE_WAVE_MM_PER_MS) / HEARTBEAT_MS


def centre_line(position_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each position ``(3, ...)``, its offset from the centre line, the direction of flow, and along_mm."""
    back = np.array([np.sin(ARCH_TURN_RAD), np.cos(ARCH_TURN_RAD), 0], np.float32)
    up = np.array([0, 0, 1], np.float32)
    depth, height = np.tensordot(back, position_mm, 1), position_mm[2] - ARCH_HEIGHT_MM
    # The angle is 0 in the ascending limb and pi in the descending one.
    angle = np.arctan2(np.maximum(height, 0), -depth)
    ascending_mm = ARCH_HEIGHT_MM - ROOT_HEIGHT_MM
    below = np.where(depth < 0, np.clip(height, -ascending_mm, 0), np.minimum(height, 0))
    nearest = np.multiply.outer(back, -ARCH_RADIUS_MM * np.cos(angle))
    nearest += np.multiply.outer(up, ARCH_HEIGHT_MM + ARCH_RADIUS_MM * np.sin(angle) + below)
    tangent = np.multiply.outer(back, np.sin(angle)) + np.multiply.outer(up, np.cos(angle))
    return position_mm - nearest, tangent, ascending_mm + ARCH_RADIUS_MM * angle + np.where(depth < 0, below, -below)
