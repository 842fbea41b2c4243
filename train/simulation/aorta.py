"""A chest with an aorta, defined in patient coordinates (LPS mm), so any slab can be cut from it.

Training never sees it.
"""

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.geometry import Geometry

HEARTBEAT_MS = 900.0
ARCH_RADIUS_MM = 34.0
ARCH_HEIGHT_MM = 45.0
ROOT_HEIGHT_MM = -35.0
ARCH_TURN_RAD = 0.12
"""The descending aorta lies to the left of the ascending one."""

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
    """The phantom on the grid of ``shape (Z, Y, X)``."""

    def __init__(
        self, shape: tuple[int, int, int], geometry: Geometry, peak_cm_s: float, rng: np.random.Generator
    ) -> None:
        affine = geometry.affine(shape).astype(np.float32)
        position = (
            np.tensordot(affine[:3, :3], np.indices(shape, np.float32)[::-1], 1) + affine[:3, 3, None, None, None]
        )
        edge_mm = float(np.median(geometry.voxel_mm))

        tissue = np.zeros(shape, np.float32)
        for centre, radii, brightness in ORGANS:
            distance = np.linalg.norm((position.T - centre) / radii, axis=-1).T
            tissue += np.clip(0.5 + (1 - distance) * min(radii) / edge_mm, 0, 1) * (brightness - tissue)
        texture = scipy.ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 1.2)
        tissue *= 1 + 0.08 * texture / max(float(texture.std()), 1e-6)

        across, self._tangent, self._along_mm = _centre_line(position)
        radius_mm = np.interp(self._along_mm, (0, 200), (15, 11.5)).astype(np.float32)
        relative = np.linalg.norm(across, axis=0) / radius_mm
        self._lumen = np.clip(0.5 + (1 - relative) * radius_mm / edge_mm, 0, 1)
        self._profile = peak_cm_s * np.clip(1 - relative**4, 0, 1) * np.clip(0.6 + self._along_mm / 50, 0, 1)
        self._swirl = 0.25 * np.cross(self._tangent, across, axis=0) / radius_mm
        self._tissue = tissue
        self._background = np.exp(1j * (np.tensordot(rng.normal(0, 0.008, 3).astype(np.float32), position, 1) + 1))
        self.roi = self._lumen > 0.9
        """``(Z, Y, X)``: voxels that lie within the aorta."""

    def velocity_cm_s(self, time_ms: float) -> np.ndarray:
        """``(3, Z, Y, X)`` along L, P and S. The pulse travels at 6 m/s."""
        cycle = (time_ms - self._along_mm / 6) / HEARTBEAT_MS

        def pulse(at: float, width: float) -> np.ndarray:
            return np.exp(-0.5 * (((cycle - at + 0.5) % 1 - 0.5) / width) ** 2)

        forward = 0.03 + 0.97 * pulse(0.17, 0.065) - 0.14 * pulse(0.38, 0.035) + 0.06 * pulse(0.52, 0.07)
        return self._profile * (forward * self._tangent + pulse(0.26, 0.09) * self._swirl)

    def image(self, flow_phase_rad: np.ndarray) -> np.ndarray:
        """Complex ``(Z, Y, X)``, with the blood's phase turned by ``flow_phase_rad``."""
        blood = self._lumen * np.exp(1j * flow_phase_rad.astype(np.float32))
        return ((1 - self._lumen) * self._tissue + blood) * self._background


def _centre_line(position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each ``position (3, ...)``: its offset from the centre line, the direction of flow, and the length so far."""
    back = np.array([np.sin(ARCH_TURN_RAD), np.cos(ARCH_TURN_RAD), 0], np.float32)
    up = np.array([0, 0, 1], np.float32)
    depth, height = np.tensordot(back, position, 1), position[2] - ARCH_HEIGHT_MM
    # 0 in the ascending limb and pi in the descending one.
    angle = np.arctan2(np.maximum(height, 0), -depth)
    ascending_mm = ARCH_HEIGHT_MM - ROOT_HEIGHT_MM
    below = np.where(depth < 0, np.clip(height, -ascending_mm, 0), np.minimum(height, 0))
    nearest = np.multiply.outer(back, -ARCH_RADIUS_MM * np.cos(angle))
    nearest += np.multiply.outer(up, ARCH_HEIGHT_MM + ARCH_RADIUS_MM * np.sin(angle) + below)
    tangent = np.multiply.outer(back, np.sin(angle)) + np.multiply.outer(up, np.cos(angle))
    return position - nearest, tangent, ascending_mm + ARCH_RADIUS_MM * angle + np.where(depth < 0, below, -below)
