"""Unwrap blunt jets by their course over the heartbeat, and find the aliasing that is left.

At the wall of a blunt jet the true velocity jumps by more than the VENC, so continuity in space holds the jet where it
was measured. Neighbouring voxels with the same course are therefore joined into a core, and each core takes the turns
that give its mean the least curvature over time.
"""

import numpy as np
import scipy.ndimage
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from flowinfer.runtime.flow.corrections.courses import smoothest_turns
from flowinfer.runtime.flow.corrections.unwrapping import TURN, wrapped

FAST_RAD = 0.4 * np.pi
ABRUPT_RAD = 0.6 * np.pi
"""A voxel is looked at if its phase passes the first of these, and changes by the second between two frames."""
REVERSED_RAD = 0.3 * np.pi
"""A reversal counts if the phase passes this on both sides of it."""
ALIKE_RAD = 0.45 * np.pi
"""Neighbours have the same course if their phases never differ by more than this."""
MIN_CORE_VOXELS = 4
"""Noise does not give this many neighbours the same course."""
BLUNT_COHERENCE = 0.6
"""A core is blunt if the mean of its unit phasors keeps this length in every frame."""
ADRIFT_SHARE = 0.1
"""A core is in doubt if this share of its voxels is continuous in neither space nor time."""
RIM_VOXELS = 2


def fast_voxels(phase_rad: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the voxels ``(Z, Y, X)`` that may belong to a jet in some frame of ``phase_rad (T, Z, Y, X)``."""
    return signal & (np.maximum(phase_rad.max(0), -phase_rad.min(0)) > FAST_RAD)


def turns_of_jets(phase_rad: np.ndarray, signal: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Look for wraps that continuity has left in ``phase_rad (T, Z, Y, X)``, within ``signal (Z, Y, X)``.

    Return the indices ``(3, n)`` of some voxels, the int8 turns ``(T, n)`` to add to them, and which ``(n,)`` may
    still be aliased after that.
    """
    points = np.array(np.nonzero(fast_voxels(phase_rad, signal)))
    measured = phase_rad[:, *points]
    is_abrupt = _steepest_rad(measured) > ABRUPT_RAD
    is_always_torn = _tears(measured, points, phase_rad, signal)[0].all(0)
    is_suspect = is_abrupt | is_always_torn | (np.abs(measured).max(0) > np.pi)
    points, measured = points[:, is_suspect], measured[:, is_suspect]
    if not measured.size:
        return points, np.zeros(measured.shape, np.int8), np.zeros(0, bool)

    cores = _cores(measured, points, signal.shape)
    sizes = np.bincount(cores)
    is_core = sizes >= MIN_CORE_VOXELS
    before = _mean_courses(measured, cores)
    core_turns, is_close_call = np.zeros(before.shape, np.int8), np.zeros(len(sizes), bool)
    core_turns[:, is_core], is_close_call[is_core] = smoothest_turns(before[:, is_core])
    courses = before + TURN * core_turns

    # A voxel follows its core wherever that brings it close, and inwards only where the core has moved.
    wanted = courses[:, cores]
    turns = np.rint((wanted - measured) / TURN).astype(np.int8)
    is_aliased = is_core & ((np.abs(courses).max(0) > np.pi) | core_turns.any(0))
    may_move = (np.abs(measured + TURN * turns) > np.abs(measured)) | (core_turns[:, cores] != 0)
    is_close = np.abs(wrapped(wanted - measured)) < ALIKE_RAD
    turns *= may_move & is_close & (is_aliased & _is_blunt(measured, cores))[cores]

    # The rim of a jet is slower than its core, so each of its voxels goes by its own course.
    is_rim = _is_near(points, is_aliased[cores], signal.shape)
    turns[:, is_rim] += smoothest_turns((measured + TURN * turns)[:, is_rim])[0]

    final = measured + TURN * turns
    is_torn, is_unexplained = _tears(final, points, phase_rad, signal)
    is_adrift = is_torn.all(0) | (is_torn.any(0) & (_steepest_rad(final) > np.pi))
    # Jumps are expected at the wall of a jet that was unwrapped, and nowhere else.
    is_adrift |= is_unexplained.any(0) & ~is_aliased[cores]
    is_doubtful = is_close_call | (is_core & ~is_aliased & _reverses_abruptly(courses))
    is_doubtful |= np.bincount(cores, is_adrift) >= np.maximum(MIN_CORE_VOXELS, ADRIFT_SHARE * sizes)
    return points, turns, is_doubtful[cores]


def _steepest_rad(courses: np.ndarray) -> np.ndarray:
    """Return the largest change ``(n,)`` between two frames of ``courses (T, n)``."""
    return np.abs(courses - np.roll(courses, 1, 0)).max(0)


def _reverses_abruptly(courses: np.ndarray) -> np.ndarray:
    """Find the ``courses (T, n)`` that swing at once into strong flow the other way, as a jet of few frames would."""
    following = np.roll(courses, -1, 0)
    further = np.roll(courses, -2, 0)
    sign = np.sign(courses)
    is_reversed = np.minimum(sign * following, sign * further) < -REVERSED_RAD
    return ((np.abs(courses) > REVERSED_RAD) & (sign * (courses - following) > ABRUPT_RAD) & is_reversed).any(0)


def _neighbours(points: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the points moved by one voxel in each direction. At the edge of the image, a point stays."""
    steps = np.eye(3, dtype=int)[np.array(shape) > 1, :, None]
    return [np.clip(points + step, 0, np.array(shape)[:, None] - 1) for step in (*steps, *-steps)]


def _numbered(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an image of each point's number, which is -1 elsewhere."""
    numbers = np.full(shape, -1, np.int32)
    numbers[*points] = np.arange(points.shape[1])
    return numbers


def _tears(
    courses: np.ndarray, points: np.ndarray, phase_rad: np.ndarray, signal: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where ``courses (T, n)`` differ from a neighbour by more than pi, and where neither was unwrapped.

    The courses stand in for ``phase_rad`` at the ``points``.
    """
    numbers = _numbered(points, signal.shape)
    is_torn, is_unexplained = np.zeros((2, *courses.shape), bool)
    for there in _neighbours(points, signal.shape):
        beside = np.where(numbers[*there] >= 0, courses[:, numbers[*there]], phase_rad[:, *there])
        is_jump = (np.abs(courses - beside) > np.pi) & signal[*there]
        is_torn |= is_jump
        is_unexplained |= is_jump & (np.maximum(np.abs(courses), np.abs(beside)) <= np.pi)
    return is_torn, is_unexplained


def _is_near(points: np.ndarray, is_chosen: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not is_chosen.any():
        return is_chosen
    chosen = np.zeros(shape, bool)
    chosen[*points[:, is_chosen]] = True
    return scipy.ndimage.binary_dilation(chosen, iterations=RIM_VOXELS)[*points]


def _cores(courses: np.ndarray, points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Number the groups of neighbouring ``points`` whose ``courses (T, n)`` are alike, wraps aside."""
    numbers, links = _numbered(points, shape), []
    for there in _neighbours(points, shape):
        here = np.flatnonzero(numbers[*there] > numbers[*points])
        other = numbers[*there[:, here]]
        is_alike = np.abs(wrapped(courses[:, here] - courses[:, other])).max(0) < ALIKE_RAD
        links.append(np.stack([here, other])[:, is_alike])
    ends = np.concatenate([np.zeros((2, 0), int), *links], 1)
    graph = scipy.sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(points.shape[1],) * 2)
    return connected_components(graph, directed=False)[1]


def _core_means(values: np.ndarray, cores: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(cores, frame) for frame in values]) / np.bincount(cores)


def _mean_courses(courses: np.ndarray, cores: np.ndarray) -> np.ndarray:
    """Return each core's mean phase ``(T, cores)``, with the turns that most of its voxels have."""
    circular = np.arctan2(_core_means(np.sin(courses), cores), _core_means(np.cos(courses), cores))
    return circular + TURN * np.rint((_core_means(courses, cores) - circular) / TURN)


def _is_blunt(courses: np.ndarray, cores: np.ndarray) -> np.ndarray:
    return np.hypot(_core_means(np.sin(courses), cores), _core_means(np.cos(courses), cores)).min(0) > BLUNT_COHERENCE
