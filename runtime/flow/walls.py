"""Where the wall of a vessel lies on rays from a point inside it. Distances are in steps along the rays.

A ray meets the wall where the angiogram fades, where it dips before a touching vessel, or where the image turns dark.
Rays that slip through into a neighbour or a branch are overruled by the smooth outline of the others.
"""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.field import ANGIOGRAM, BRIGHTNESS, FLUX

RAYS = 32
ANGLES_RAD = np.linspace(-np.pi, np.pi, RAYS, endpoint=False)
RAY_DIRECTIONS = np.stack([np.cos(ANGLES_RAD), np.sin(ANGLES_RAD)], 1)
OVAL_TERMS = np.stack([np.ones(RAYS), *(wave(n * ANGLES_RAD) for n in (1, 2) for wave in (np.cos, np.sin))], 1)
"""The harmonics that describe an oval round a point off its centre."""
STEPS_PER_VOXEL = 3

FADED = 0.2
"""The angiogram has faded at this share of its highest value so far on the ray."""
LONGEST_FLANK = 0.15
"""No profile takes more than this share of the radius to fade by as much again; a parabola takes 0.13."""
DIP = 0.75
"""A dip lies below this share of the angiogram on both of its sides."""
DARK = 0.4
"""Lung, air and bone lie below this share of the blood's magnitude."""
CONTRAST = 0.8
"""The magnitude shows the wall if it falls to this share there."""
BLUR_VOXELS = 0.25
"""Voxels and their interpolation spread the foot of a velocity profile about this far beyond the wall."""
RIM_VOXELS = 1.5
"""Partial volume carries some of the flow up to this far beyond the wall."""
STRAY = 0.15
"""A ray strays if it misses the oval by this share of the radius, and by over half a voxel."""
WEAKEST_EDDY = 0.08
"""Backward flow beside a jet counts from this share of the jet's."""
ALIKE = 0.8
"""An eddy has at least this share of the jet's pulsatility, and the way to it this share of the blood's magnitude."""


@dataclass(frozen=True)
class Walls:
    """Each array is ``(RAYS,)``."""

    steps: np.ndarray
    reach_steps: np.ndarray
    """The distance up to which the flow is this vessel's."""
    is_stray: np.ndarray
    """The rays that found no wall, or none that fits the others."""
    is_cut: np.ndarray
    """The rays that left the images while still in the blood."""


def find_walls(values: np.ndarray, normal: np.ndarray, is_outside: np.ndarray) -> Walls:
    """Find the walls in the field's ``values (RAYS, steps, 5)``, on a plane with this normal."""
    angiogram, brightness, through = values[..., ANGIOGRAM], values[..., BRIGHTNESS], values[..., FLUX] @ normal
    found = _wall_steps(angiogram, brightness)
    if (eddy := _eddy_steps(values, through, found)).any():
        # The still line between a jet and its eddy is no wall, so those rays start again in the eddy.
        from_eddy = np.take_along_axis(angiogram, np.maximum(np.arange(angiogram.shape[1]), eddy[:, None]), 1)
        found = _wall_steps(from_eddy, brightness)
    edge = _first(is_outside)
    is_cut = is_outside.any(1) & (edge < found - STEPS_PER_VOXEL / 2)
    is_open = (found >= angiogram.shape[1] - 1) & ~is_cut
    wall, is_stray = _regular(np.clip(np.minimum(found, edge), 1, None))
    return Walls(wall, _reach_steps(wall, angiogram, through), is_stray | is_open, is_cut)


def _eddy_steps(values: np.ndarray, through: np.ndarray, wall: np.ndarray) -> np.ndarray:
    """Return the step at which each ray meets blood of the same lumen that runs the other way, or 0 if it does not.

    That is common in a dilated aorta. Unlike a vein alongside, such blood pulses as the jet does; unlike a crossing
    artery, it runs along the vessel; and no darker wall lies between them.
    """
    angiogram, brightness = values[..., ANGIOGRAM], values[..., BRIGHTNESS]
    past_wall = np.arange(through.shape[1]) - np.maximum(wall, 0)[:, None]
    inside = np.abs(through) * (past_wall <= 0)
    jet = np.unravel_index(inside.argmax(), inside.shape)
    backward = -through * np.sign(np.take_along_axis(through, inside.argmax(1)[:, None], 1))
    is_eddy = (
        (past_wall > 0)
        & (past_wall < 3 * STEPS_PER_VOXEL)
        & (backward > WEAKEST_EDDY * inside[jet])
        # Systole's flux over the whole beat's angiogram is high for pulsing flow along the normal.
        & (backward * angiogram[jet] > ALIKE * inside[jet] * angiogram)
        & (np.minimum.accumulate(brightness, 1) > ALIKE * np.median(brightness[past_wall <= 0]))
    )
    return (backward * is_eddy).argmax(1)


def _wall_steps(angiogram: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """From profiles ``(RAYS, steps)``, return each ray's distance to the wall, or its length if it meets none."""
    last, highest = angiogram.shape[1] - 1, np.maximum.accumulate(angiogram, 1)
    faded = _crossing(angiogram - FADED * highest)
    # The flank is carried on in a straight line to zero, where the blood sticks to the wall.
    flank = np.minimum(faded - _crossing(angiogram - 2 * FADED * highest), LONGEST_FLANK * faded + STEPS_PER_VOXEL / 2)
    foot = np.where(faded < last, faded + flank - BLUR_VOXELS * STEPS_PER_VOXEL, last)

    ahead = 3 * STEPS_PER_VOXEL
    beyond = scipy.ndimage.maximum_filter1d(angiogram, ahead, origin=-(ahead // 2), mode="nearest")
    is_rising = np.diff(angiogram, append=0) > 0
    dip = _first(is_rising & (angiogram < DIP * np.minimum(highest, beyond)))
    blood = np.median(brightness[:, : STEPS_PER_VOXEL + 1])
    dark = _crossing(brightness - DARK * blood)
    wall = np.minimum(np.minimum(foot, dip), dark)
    return np.where(wall < last, _at_magnitude_edge(np.maximum(wall, 0), brightness), last)


def _at_magnitude_edge(wall: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """Move each wall to the half height of a fall in magnitude nearby. That does not depend on the velocity profile."""
    near = round(RIM_VOXELS * STEPS_PER_VOXEL)
    window = np.clip(np.rint(wall).astype(int)[:, None] + np.arange(-near, near + 1), 0, brightness.shape[1] - 1)
    profile = np.take_along_axis(brightness, window, 1)
    inner, outer = profile[:, :1], profile.min(1, keepdims=True)
    edge = np.rint(wall) - near + _crossing(profile - (inner + outer) / 2)
    return np.where(outer[:, 0] < CONTRAST * inner[:, 0], edge, wall)


def _regular(wall: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the walls with stray rays put on an oval that is fitted to the others, and which rays those are."""
    size = np.log(wall)
    oval = scipy.ndimage.median_filter(size, RAYS // 2 - 1, mode="wrap")
    tolerance = max(STRAY, STEPS_PER_VOXEL / 2 / np.median(wall))
    for _ in range(3):
        weighted = OVAL_TERMS.T / (1 + ((size - oval) / tolerance) ** 4)
        oval = OVAL_TERMS @ np.linalg.solve(weighted @ OVAL_TERMS + 1e-6 * np.eye(len(weighted)), weighted @ size)
        oval = np.clip(oval, size.min(), size.max())
    is_stray = np.abs(size - oval) > tolerance
    kept = np.exp(np.where(is_stray, oval, size))
    return scipy.ndimage.convolve1d(kept, [0.25, 0.5, 0.25], mode="wrap"), is_stray


def _reach_steps(wall: np.ndarray, angiogram: np.ndarray, through: np.ndarray) -> np.ndarray:
    """Return how far beyond each wall the vessel's flow goes on fading. A rise or a reversal there is a neighbour's."""
    inside = np.maximum(wall.astype(int) - STEPS_PER_VOXEL // 2, 0)[:, None]
    is_beyond = np.arange(through.shape[1]) >= wall[:, None] - 0.5
    trough = _first(is_beyond & (np.diff(angiogram, append=np.inf) >= 0))
    reversal = _crossing(np.where(is_beyond, through * np.sign(np.take_along_axis(through, inside, 1)), 0))
    return np.clip(np.minimum(trough, reversal), wall, wall + RIM_VOXELS * STEPS_PER_VOXEL)


def _first(is_met: np.ndarray) -> np.ndarray:
    """Return the first step of each ray at which ``is_met (RAYS, steps)`` holds, or else its last step."""
    return np.where(is_met.any(1), is_met.argmax(1), is_met.shape[1] - 1)


def _crossing(excess: np.ndarray) -> np.ndarray:
    """Return the fractional step at which ``excess (RAYS, steps)`` first falls below zero, or else the last step."""
    after, rays = _first(excess < 0), np.arange(len(excess))
    above, below = excess[rays, np.maximum(after - 1, 0)], excess[rays, after]
    return after + np.divide(below, above - below, out=np.zeros(len(excess)), where=(below < 0) & (above >= 0))
