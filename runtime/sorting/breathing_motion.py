"""Take the breathing out of readouts, given the depth at which each was acquired. No images or coil maps are needed.

1. Each coil's signal is shifted back, by an amount that varies along the readout.
2. What still changes with depth in the static tissue is predicted from each line's mean, and taken out.
3. The rest is the pulsing blood. It is shifted further, as heart and vessels move more than the body does on average.
4. Deep readouts, for which all this is least exact, get less weight (soft gating: Cheng et al., JMRI 2015).
"""

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.sorting.held import HeldReadouts, in_units_of
from flowinfer.runtime.sorting.shifts import (
    Repeats,
    all_shifted_back,
    by_level,
    centred_in_groups,
    evening_weights,
    fit_shift,
    group_sums,
    shifted_back,
)
from flowinfer.runtime.sorting.sorted_series import SortedSeries
from flowinfer.runtime.sorting.static_trend import StaticTrend

FIT_READOUTS = 1200
"""Each shift is fitted to at most this many readouts, however long the scan is."""
REPEATS_PER_LINE = 16
MIN_FIT_SPREAD = 1.0
"""A fit needs this sum of squared differences in depth between repeats, as from two that are 1.4 apart."""
DEPTH_TERMS = 3
"""A line's static signal is a parabola in depth, where the pulsing signal is told from it."""
MIN_REPEATS_FOR_PULSE = 8
REPEATS_PER_FRAME = 6
PULSE_CAUTION = 0.5
"""The heart outweighs the vessels in the pulsing signal and moves most, so its shift is not applied in full."""
SLIGHT_VOXELS = 0.8
USUAL_DISTRUST = 4.0
"""At the usual end of inspiration, a readout counts as if it had this many times more noise variance added."""


def undo_breathing(held: HeldReadouts, series: SortedSeries, depth: np.ndarray) -> np.ndarray:
    """Replace the series' ``held`` readouts by those at depth 0, and return their weights ``(n,)``, up to 1."""
    unit = float(held.peaks[series.rows].max())
    frequencies = (2 * np.pi * series.offsets / np.array(series.shape[2:])[:, None]).astype(np.float32)

    def repeats(key: np.ndarray, fewest: int, most: int) -> tuple[Repeats, np.ndarray]:
        chosen = _central_repeats(key, np.hypot(*frequencies), fewest, most)
        data = in_units_of(held.take(series.rows[chosen]), unit) if len(chosen) else np.zeros((0, 0, 0), np.complex64)
        return Repeats(data, _numbered(key[chosen]), depth[chosen], frequencies[:, chosen]), chosen

    lines, _ = repeats(series.line, 2, REPEATS_PER_LINE)
    if _spread(lines.group, lines.depth) < MIN_FIT_SPREAD:
        return 1 / (1 + USUAL_DISTRUST * depth**2)
    shift = _without_slight(fit_shift(lines, per_coil=True))
    line_and_encoding = series.line * series.shape[0] + series.coordinates[0]
    pulses, chosen = repeats(line_and_encoding, MIN_REPEATS_FOR_PULSE, REPEATS_PER_FRAME * series.shape[1])
    further = _shift_of_pulse(pulses, series.index[chosen], shift)

    line = _numbered(series.line)
    trend = StaticTrend(line, depth, frequencies, lines.data.shape[1:])
    for level, members in by_level(depth):
        moved = shifted_back(held.take(series.rows[members]), level * shift, frequencies[:, members])
        held.put(series.rows[members], moved)
        trend.add(members, in_units_of(moved, unit))
    at_rest, trends = trend.fit()
    for level, members in by_level(depth):
        static = at_rest[line[members]]
        pulse = in_units_of(held.take(series.rows[members]), unit) - static
        pulse -= depth[members, None, None] * trends[line[members]]
        static += shifted_back(pulse, level * further, frequencies[:, members])
        held.put(series.rows[members], static * np.float32(unit))

    # Shallow breathing costs little, and motion over many voxels is not undone as well as the usual is.
    mean_square_voxels = float(np.square(shift + further).sum(0).mean())
    return 1 / (1 + np.float32(max(min(_harm(lines), USUAL_DISTRUST), mean_square_voxels)) * depth**2)


def _without_slight(shift: np.ndarray) -> np.ndarray:
    """Fade out slight shifts across the readout.

    They are mostly the chest wall's and the heart's, and would blur vessels that lie still in the same plane.
    """
    across = np.square(shift[:2].mean(1, keepdims=True)) ** 2
    return np.concatenate([shift[:2] * across / (across + SLIGHT_VOXELS**4), shift[2:]])


def _numbered(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _spread(group: np.ndarray, depth: np.ndarray) -> float:
    return float(np.square(centred_in_groups(group, depth)).sum()) if len(group) else 0.0


def _central_repeats(key: np.ndarray, radius: np.ndarray, fewest: int, most: int) -> np.ndarray:
    """Return ascending readouts for a fit: of each ``key`` that has ``fewest``, up to ``most``, from the centre out."""
    group = _numbered(key)
    order = np.lexsort((np.random.default_rng(0).random(len(key)), group, radius))
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    rank = np.arange(len(key)) - np.repeat(starts, np.diff(starts, append=len(key)))
    return np.sort(order[(rank < most) & (np.bincount(group)[group[order]] >= fewest)][:FIT_READOUTS])


def _harm(lines: Repeats) -> float:
    """Return the variance that a depth of 1 adds to a line, over that of its noise and its heartbeat."""
    counts, centred = np.bincount(lines.group), centred_in_groups(lines.group, lines.depth)
    spread = np.bincount(lines.group, centred**2)
    means = group_sums(lines.group, 1 / counts[lines.group], lines.data)
    weights = evening_weights(means)
    total = weights[lines.group] @ np.square(np.abs(lines.data - means[lines.group])).sum((1, 2))
    trends = np.square(np.abs(group_sums(lines.group, centred, lines.data))).sum((1, 2))
    explained = weights @ (trends / np.maximum(spread, TINY))
    rest = max((total - explained) / max(weights @ np.maximum(counts - 2, 0), TINY), TINY)
    # A straight line through noise alone explains one readout's worth of it.
    return max(0.0, float((explained / rest - weights.sum()) / (weights @ spread)))


def _shift_of_pulse(lines: Repeats, index: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return how much further than ``shift`` the pulsing signal moves, ``(3, 1, X)``.

    ``lines`` are grouped by line and encoding. Of these, readouts with the same ``index (n,)`` share a frame too.
    """
    if _spread(_numbered(index), lines.depth) < MIN_FIT_SPREAD:
        return np.zeros_like(shift[:, :1])
    pulses = all_shifted_back(lines, shift)
    for number in range(lines.group.max() + 1):
        members = np.flatnonzero(lines.group == number)
        basis = np.linalg.qr(np.vander(lines.depth[members], DEPTH_TERMS))[0].astype(np.float32)
        pulses[members] -= np.tensordot(basis, np.tensordot(basis.T, pulses[members], 1), 1)
    has_twin = np.bincount(_numbered(index))[_numbered(index)] > 1
    twins = Repeats(pulses[has_twin], _numbered(index[has_twin]), lines.depth[has_twin], lines.frequencies[:, has_twin])
    return _without_slight(fit_shift(twins, per_coil=False, caution=PULSE_CAUTION))
