"""The heartbeat summed up in a few maps, in which vessels are looked for."""

from dataclasses import dataclass, replace

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.grid import Grid, unit

FLUX, ANGIOGRAM, BRIGHTNESS = slice(0, 3), 3, 4
"""The channels of ``FlowField.maps``."""
SLOWEST_SHARE_OF_VENC = 0.04
"""Flow counts as such above this, and above the noise of one voxel."""
DIASTOLE_WEIGHT = 0.05
"""The quietest frame counts this much beside the busiest, so that steady flow has weights too."""
FRAMES_FOR_SMOOTH_FLOW = 8
"""With this many frames, the flow in one frame resembles that in the next."""
THINNEST_SLAB = 4
THICKEST_SLICE_IN_PIXELS = 3
"""Oblique planes need at least so many slices, which are at most so thick."""
UNMEASURED_SHARE = 0.05
"""A direction counts as measured if no more than this share of it lies outside the measured components."""


@dataclass(frozen=True)
class FlowField:
    grid: Grid
    maps: np.ndarray
    """float32 ``(Z, Y, X, 5)``. The flux is magnitude times LPS velocity, averaged with most weight on systole; it is
    linear in the velocity, so it is conserved along a vessel. The angiogram is the size of that product over the whole
    beat, in any direction. The brightness is the magnitude."""
    signal: np.ndarray
    """Boolean ``(Z, Y, X)``: where a vessel may have its centre."""
    slowest_cm_s: float
    fixed_normal: np.ndarray | None
    """The normal of the planes in slices, and in a scan that lacks one of the three directions."""

    @classmethod
    def of(cls, result: Result) -> "FlowField":
        require_velocity(result)
        normal = fixed_normal(result)
        to_patient = np.linalg.pinv(result.directions)
        if normal is not None and not is_volume(result):  # Flow within a slice is not what can be measured there.
            to_patient = np.outer(normal, normal) @ to_patient
        to_patient = to_patient.astype(np.float32)
        white = result.white_level()

        def flux_in(frame: int) -> np.ndarray:
            return np.tensordot(to_patient, result.velocity[:, frame], 1) * (result.magnitude[frame] / white)

        weights = _systolic_weights(result)
        frames = len(weights)
        flux, power = np.zeros((3, *result.mask.shape), np.float32), np.zeros(result.mask.shape, np.float32)
        earlier = flux_in(-1)
        for frame, weight in enumerate(weights):
            current = flux_in(frame)
            flux += weight * current
            # Noise is new in each frame, so it drops out of a product of two frames, but not out of a square.
            power += np.einsum("d...,d...->...", current, earlier if frames >= FRAMES_FOR_SMOOTH_FLOW else current)
            earlier = current
        # A vessel moves with the beat, and both of its places count.
        brightness = np.maximum(result.magnitude.mean(0), np.tensordot(weights, result.magnitude, 1)) / white
        maps = np.stack([*flux, np.sqrt(np.maximum(power, 0) / frames), brightness], -1, dtype=np.float32)
        slowest_cm_s = np.fmax(
            SLOWEST_SHARE_OF_VENC * result.velocity_range_cm_s.min(),
            result.velocity_noise_cm_s.max(),
        )
        return cls(Grid(result.affine, result.mask.shape), maps, result.mask, float(slowest_cm_s), normal)

    def within(self, lumen: np.ndarray) -> "FlowField":
        """Return the field whose only vessel has the walls of ``lumen (Z, Y, X)``, a user's segmentation."""
        maps = np.zeros_like(self.maps)
        inside = self.maps[lumen]
        maps[lumen] = 1
        maps[lumen, FLUX] = inside[:, FLUX] / max(float(inside[:, BRIGHTNESS].mean()), np.finfo(np.float32).tiny)
        return replace(self, maps=maps, signal=lumen, slowest_cm_s=0.0)


def require_velocity(result: Result) -> None:
    if not len(result.velocity):
        raise FlowError("the result holds no velocity")


def component_weights(result: Result, normal: np.ndarray) -> np.ndarray | None:
    """Return the weights ``(D,)`` that give the velocity along ``normal``, or None if the scan did not measure it."""
    weights = np.linalg.lstsq(result.directions.T, normal)[0]
    return weights if np.linalg.norm(result.directions.T @ weights - normal) <= UNMEASURED_SHARE else None


def is_volume(result: Result) -> bool:
    """Say whether the slices are enough, and thin enough, for a plane to cut across them."""
    voxel_mm = result.voxel_mm
    return bool(len(result.mask) >= THINNEST_SLAB and voxel_mm[2] <= THICKEST_SLICE_IN_PIXELS * voxel_mm[:2].max())


def fixed_normal(result: Result) -> np.ndarray | None:
    """Return None if planes may stand at any angle, and otherwise the one normal that they all get."""
    through_slice = unit(result.affine[:3, 2])
    if is_volume(result) and len(result.velocity) == 3:
        return None
    if not is_volume(result) or component_weights(result, through_slice) is not None:
        return through_slice
    energies = [np.square(component[:, result.mask]).sum() for component in result.velocity]
    return unit(result.directions[np.argmax(energies)].astype(float))


def _systolic_weights(result: Result) -> np.ndarray:
    """Return weights ``(T,)`` that sum to 1 and grow with the kinetic energy of each frame."""
    every_other = (..., slice(None, None, 2), slice(None, None, 2))
    weighted = result.magnitude[every_other] / result.white_level() * result.mask[every_other]
    velocity = result.velocity[every_other]
    energy = np.einsum("dtzyx,dtzyx,tzyx->t", velocity, velocity, np.square(weighted))
    weights = DIASTOLE_WEIGHT + (energy - energy.min()) / (np.ptp(energy) or 1)
    return (weights / weights.sum()).astype(np.float32)
