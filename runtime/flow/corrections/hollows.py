"""Find jets that alias to a slow phase, by the shear layer round them.

At twice the VENC the core of a jet looks still, and in few frames its course gives nothing away. But across its edge
the velocity passes through every value. Voxels there are fast, or lose their signal to the spread of phases within
them. No true flow is slow in the middle of such a ring.
"""

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.corrections.unwrapping import find_jumps

DEPHASED_SHARE = 0.64
"""Phases that spread evenly over pi leave a voxel this share of its magnitude."""
FAST_RAD = 0.6 * np.pi
"""Two parts of a voxel must differ by this much to dephase it so far. So a slower core cannot explain its ring."""
SLOW_RAD = 0.55 * np.pi
"""A core is slower than this. One that is only just below its ring is a dip that noise has made in a plateau."""
MIN_RING_VOXELS, MIN_CORE_VOXELS = 12, 4
SHEARED_SHARE = 0.3
"""This share of a ring must be dephased or wrapped. Fast flow alone may lie round a wake, or round static tissue."""
ALIKE_COHERENCE = 0.6
"""The mean of a core's unit phasors keeps this length, which that of noise does not."""


def hollow_cores(phase_rad: np.ndarray, reference: np.ndarray, encoded: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the slow voxels that a shear layer encloses in one frame. All arrays are ``(Z, Y, X)``.

    ``phase_rad`` is unwrapped, and is that of the complex image ``encoded`` against ``reference``.
    """
    is_dephased = signal & (np.abs(encoded) < DEPHASED_SHARE * np.abs(reference))
    is_ring = is_dephased | (signal & (np.abs(phase_rad) > FAST_RAD))
    cores = np.zeros(signal.shape, bool)
    if np.count_nonzero(is_ring) < MIN_RING_VOXELS:
        return cores
    rings = scipy.ndimage.label(is_ring, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(rings[is_ring])
    boxes = scipy.ndimage.find_objects(rings)
    for number in np.flatnonzero(sizes >= MIN_RING_VOXELS):
        box = boxes[number - 1]
        ring = rings[box] == number
        is_sheared = is_dephased[box] | find_jumps(phase_rad[box], signal[box])
        if is_sheared[ring].sum() >= SHEARED_SHARE * MIN_RING_VOXELS:
            for axis in range(3):
                cores[box] |= _enclosed(ring, is_sheared, phase_rad[box], signal[box], axis)
    return cores


def _enclosed(
    ring: np.ndarray, is_sheared: np.ndarray, phase_rad: np.ndarray, signal: np.ndarray, axis: int
) -> np.ndarray:
    """Return the cores that ``ring`` encloses within the planes across ``axis``."""
    in_plane = scipy.ndimage.generate_binary_structure(3, 1)
    np.moveaxis(in_plane, axis, 0)[[0, 2]] = False
    holes, count = scipy.ndimage.label(scipy.ndimage.binary_fill_holes(ring, in_plane) & ~ring, in_plane)
    if not count:
        return np.zeros(ring.shape, bool)

    def totals(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(owners.ravel(), values.ravel(), count + 1)

    # The layer may be two voxels thick, with its fast part inside.
    edges = scipy.ndimage.maximum_filter(holes, [1 if each == axis else 5 for each in range(3)])
    sizes = totals(holes, signal)
    sine, cosine = (totals(holes, part(phase_rad) * signal) for part in (np.sin, np.cos))
    is_core = (
        (sizes >= MIN_CORE_VOXELS)
        & (totals(edges, ring & is_sheared) >= SHEARED_SHARE * totals(edges, ring))
        & (np.hypot(sine, cosine) > ALIKE_COHERENCE * sizes)
        & (np.abs(np.arctan2(sine, cosine)) < SLOW_RAD)
    )
    return is_core[holes] & (holes > 0)
