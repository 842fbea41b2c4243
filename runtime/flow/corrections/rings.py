"""Unwrap jets that rise within a frame or two, by the ring of wraps round their middle.

Such a jet is smoother in time as it was measured, which outweighs its ring in the first unwrapping. So a frame in which
long lines of jumps are left is unwrapped on its own, and a change is kept only if most of those jumps vanish.
"""

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.corrections.unwrapping import TURN, best_move, find_jumps, neighbour_pairs

MIN_JUMPS, MIN_RING_VOXELS = 8, 12
"""A ring has at least this many pairs of neighbours that differ by more than pi, among this many voxels."""
REACH_VOXELS = 10
"""The middle of a jet is looked for up to this far from its ring."""
TURN_COST = 0.1
"""Each turn costs this many rad^2, so that a doubtful voxel stays as it was."""
JUMPS_LEFT_SHARE = 0.6
SMOOTH_RAD = 0.3 * np.pi
"""Most neighbours in a jet differ by less than this, and few in noise do."""


def turns_within_rings(phase_rad: np.ndarray, signal: np.ndarray, is_fast: np.ndarray) -> np.ndarray | None:
    """Return int8 turns for one frame's ``phase_rad (Z, Y, X)``, or None if it has no ring.

    Only voxels that are fast in some frame get turns, so that the tissue round a jet stays still.
    """
    if np.count_nonzero(np.abs(phase_rad[is_fast]) > np.pi / 2) < MIN_JUMPS / 2:
        return None
    lines = scipy.ndimage.label(find_jumps(phase_rad, signal), np.ones((3, 3, 3)))[0]
    rings = (lines > 0) & (np.bincount(lines.ravel()) >= MIN_RING_VOXELS)[lines]
    if not rings.any():
        return None
    near = is_fast & scipy.ndimage.maximum_filter(rings, 2 * REACH_VOXELS + 1)
    turns = np.zeros(phase_rad.shape, np.int8)
    for sign in (1, -1):
        phase = sign * (phase_rad + TURN * turns)
        is_raised = np.zeros(phase.shape, bool)
        is_raised.flat[best_move(phase, signal, near & (phase > -np.pi) & (phase < np.pi / 2), TURN_COST)] = True
        turns[_mending(phase, signal, is_raised)] += sign
    return turns


def _mending(phase: np.ndarray, signal: np.ndarray, is_raised: np.ndarray) -> np.ndarray:
    """Return those connected groups of ``is_raised`` that are smooth, and whose rise removes most jumps round them."""
    groups, count = scipy.ndimage.label(is_raised)
    before, after, roughness = np.zeros((3, count + 1))
    for first, second in map(neighbour_pairs, range(phase.ndim)):
        touches = (is_raised[first] | is_raised[second]) & signal[first] & signal[second]
        owners = np.maximum(groups[first], groups[second])[touches]
        step = (phase[first] - phase[second])[touches]
        rise = is_raised[first][touches].astype(np.int8) - is_raised[second][touches]
        before += np.bincount(owners, np.abs(step) > np.pi, count + 1)
        after += np.bincount(owners, np.abs(step + TURN * rise) > np.pi, count + 1)
        roughness += np.bincount(owners, np.sign(np.abs(step) - SMOOTH_RAD) * (rise == 0), count + 1)
    return ((before >= MIN_JUMPS) & (after <= JUMPS_LEFT_SHARE * before) & (roughness < 0))[groups]
