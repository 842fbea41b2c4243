"""The turns that give a phase the least curvature over the heartbeat, by dynamic programming (Viterbi, 1967)."""

import numpy as np

from flowinfer.runtime.flow.corrections.unwrapping import TURN, wrapped

MIN_FRAMES = 4
"""Fewer frames show no course."""
TURN_COST = 0.5
"""Each turn costs this many rad^2, so that a core stays as it is where nothing is gained."""
STEEPEST_RAD = 1.5 * np.pi
"""No turn may lead to a change of more than this between two frames."""
CLEARLY_SMOOTHER = 0.75
"""Turns are taken if they lower the cost to this share. If they lower it by less, the core is in doubt."""
TRIGGER_WEIGHT = 0.3
"""Blood is slow at the R wave, so the first frame counts this much beside the mean of all."""
CHOICES = np.array([0, 1, -1, 2, -2], np.int8)


def _cost(courses: np.ndarray) -> np.ndarray:
    curvature = np.roll(courses, 1, 0) - 2 * courses + np.roll(courses, -1, 0)
    return np.square(curvature).sum(0) + TURN_COST * (np.abs(courses) > np.pi).sum(0)


def smoothest_turns(courses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the turns ``(T, n)`` that make ``courses`` clearly smoother, and where ``(n,)`` some nearly do."""
    if len(courses) < MIN_FRAMES:
        return np.zeros(courses.shape, np.int8), np.zeros(courses.shape[1], bool)
    best = _anchored(_smoothest_cycle(wrapped(courses).astype(np.float32)))
    turns = np.rint((best - courses) / TURN).astype(np.int8)
    # A sharp pulse is not smooth. So a peak that continuity in space has found stays, unless the cycle fails to close.
    peak = np.abs(courses).argmax(0), np.arange(courses.shape[1])
    is_open = np.abs(courses[-1] - courses[0]) > np.pi
    turns *= is_open | (turns[peak] == 0) | (np.abs(best).max(0) > np.abs(courses[peak]))
    before, after = _cost(courses), _cost(courses + TURN * turns)
    is_clear = after < CLEARLY_SMOOTHER * before
    return turns * is_clear, turns.any(0) & ~is_clear & (after < before)


def _anchored(courses: np.ndarray) -> np.ndarray:
    """Shift whole ``courses (T, n)`` by the turn that leaves them slowest, above all at the trigger."""
    shifted = courses + TURN * CHOICES[:, None, None]
    speed = np.abs(shifted).mean(1) + TRIGGER_WEIGHT * np.abs(shifted[:, 0])
    return courses + TURN * CHOICES[speed.argmin(0)]


def _smoothest_cycle(courses: np.ndarray) -> np.ndarray:
    """Return wrapped ``courses (T, n)`` with the turns of least cost, going round from each one's quietest frame."""
    frames, each = len(courses), np.arange(courses.shape[1])
    speed = np.abs(courses)
    start = (speed + np.roll(speed, 1, 0) + np.roll(speed, -1, 0)).argmin(0)
    order = (start + np.arange(-1, frames + 2)[:, None]) % frames
    smoothest = courses.copy()
    smoothest[order[1:-2], each] += TURN * _cheapest_path(courses[order, each])[1:-2]
    return smoothest


def _cheapest_path(courses: np.ndarray) -> np.ndarray:
    """Return the turns ``(T, n)`` of least cost, with none in the second frame and the last but one.

    A state of the search is the choices in two successive frames.
    """
    values = courses[:, None] + TURN * CHOICES[:, None]
    own = np.tile(np.float32(TURN_COST) * np.abs(CHOICES[:, None]), (len(courses), 1, 1))
    own[[1, -2], 1:] = np.inf
    total, choices_before = own[0][:, None] + own[1], []
    for frame in range(2, len(courses)):
        first, second, third = values[frame - 2 : frame + 1]
        paths = total[:, :, None] + np.square(first[:, None, None] - 2 * second[:, None] + third)
        is_too_steep = (np.abs(third - second[:, None]) > STEEPEST_RAD) & (CHOICES[:, None] != CHOICES)[..., None]
        total = np.where(is_too_steep, np.inf, paths.min(0) + own[frame])
        choices_before.append(paths.argmin(0).astype(np.int8))
    each = np.arange(courses.shape[1])
    path = list(np.divmod(total.reshape(len(CHOICES) ** 2, -1).argmin(0), len(CHOICES)))
    for choice_before in reversed(choices_before):
        path.insert(0, choice_before[path[0], path[1], each])
    return CHOICES[np.array(path)]
