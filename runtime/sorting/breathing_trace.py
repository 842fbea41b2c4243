"""Find the breathing in projections that a scan repeats: the centre of k-space, or a navigator.

The trace is a principal component of the projections (Pang et al., MRM 2014), once all that follows the encoding, the
heartbeat or a slow drift has been taken out of them.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

MIN_PROJECTIONS = 16
MIN_DURATION_S = 8.0
"""This is two usual breaths."""
MAX_GAP_S = 1.6
"""A projection in every beat of a slow heart still follows the breathing; one that is rarer does not."""
MIN_COVERAGE = 0.8
"""The projections must follow the breathing over this share of the readouts."""
SAME_MOMENT_S = 0.1
"""Projections in one interval of this length, such as a line's encodings, are averaged."""
DRIFT_PERIOD_S = 40.0
"""Changes that are slower than this are drift."""
MAX_DRIFT_TERMS = 60
CARDIAC_HARMONICS = 5
PROJECTIONS_PER_TERM = 4
COMPONENTS, CANDIDATES, POWER_STEPS = 12, 3, 3
ABOVE_NOISE = 2.5
"""Breathing has this many times the amplitude of the weakest of the components that are computed."""
MIN_CHANGE = 2e-3
"""Breathing changes the projections by at least this share of their size."""
SMOOTH_IN_TIME = 0.6
"""Below this ``_roughness`` a signal follows the order that it is in."""
DENSE_GAP_S = 0.5
"""Projections that are this close together see breathing as a smooth curve."""
BREATH_PERIODS_S = (1.2, 15.0)
BREATH_PROMINENCE = 0.4
"""A breath rises by this share of the usual depth."""
CLEAR_SKEW = 0.25
EXPIRATION_PERCENTILE, INSPIRATION_PERCENTILE = 15, 95
DEPTH_RANGE = (-0.5, 2.0)
"""A sigh or a cough goes deeper, but no fit holds there."""


@dataclass(frozen=True)
class Projections:
    values: np.ndarray
    """float32 ``(n, C, X)``, magnitudes in the order of time."""
    times_s: np.ndarray
    kind: np.ndarray
    """``(n,)``: projections of one kind, such as one encoding, are alike while nothing moves."""
    cardiac_phase: np.ndarray
    """``(n,)``, from 0 to 1."""
    inspiration_along_x: float
    """How far tissue moves along the readout as the patient breathes in, from -1 to 1. It is 0 if unknown."""


@dataclass(frozen=True)
class Trace:
    times_s: np.ndarray
    depth: np.ndarray
    """0 at the end of expiration, and 1 at the usual end of inspiration."""
    period_s: float

    def at(self, times_s: np.ndarray) -> np.ndarray:
        """Return the depth at these times. Far from any projection, the mean is the best guess."""
        curve = scipy.interpolate.Akima1DInterpolator(self.times_s, self.depth, method="makima")
        depth = curve(np.clip(times_s, self.times_s[0], self.times_s[-1]))
        return np.where(_is_followed(times_s, self.times_s), depth, self.depth.mean()).astype(np.float32)


def can_follow_breathing(times_s: np.ndarray, readout_times_s: np.ndarray) -> bool:
    """Return whether projections at the ascending ``times_s`` are many and regular enough for these readouts."""
    if len(times_s) < MIN_PROJECTIONS or np.ptp(times_s) < MIN_DURATION_S:
        return False
    return bool(_is_followed(readout_times_s, times_s).mean() >= MIN_COVERAGE)


def _is_followed(times_s: np.ndarray, known_s: np.ndarray) -> np.ndarray:
    """Return which ``times_s`` lie in a short gap between the ascending ``known_s``, or just outside them."""
    padded = np.r_[known_s[0] - MAX_GAP_S, known_s, known_s[-1] + MAX_GAP_S]
    after = np.searchsorted(padded, times_s).clip(1, len(padded) - 1)
    is_within = (times_s >= padded[0]) & (times_s <= padded[-1])
    return is_within & (padded[after] - padded[after - 1] <= MAX_GAP_S * 1.001)


def find_trace(projections: Projections) -> Trace | None:
    """Return the breathing, or None if the projections show none."""
    values = projections.values.reshape(len(projections.values), -1)
    kinds = projections.kind[:, None] == np.unique(projections.kind)
    courses, amplitudes, patterns = _principal_components(_without(values, kinds))
    floor = max(ABOVE_NOISE * amplitudes[-1], MIN_CHANGE * float(np.linalg.norm(values)))
    other_causes = np.c_[_drift(projections.times_s), _harmonics(projections.cardiac_phase, kinds)]
    candidates, strengths, _ = np.linalg.svd(_without(courses * amplitudes, other_causes), full_matrices=False)
    for candidate in candidates.T[:CANDIDATES][strengths[:CANDIDATES] > floor]:
        if _follows_heartbeat(candidate, projections):
            continue
        # The other causes took some of the breathing with them, as the heartbeat's harmonics alias to its rate. The
        # components give that back, since each cause changes the projections in its own way.
        mixture = courses.T @ candidate
        course, pattern = courses @ mixture, (mixture * amplitudes) @ patterns
        sign = 1 if _rises_with_inspiration(course, pattern, projections) else -1
        if trace := _as_trace(sign * course, projections.times_s):
            return trace
    return None


def _without(signals: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return ``signals (n, m)`` less their least-squares fit by ``curves (n, terms)``."""
    basis = scipy.linalg.orth(curves.astype(np.float64), rcond=1e-6).astype(np.float32)
    return signals - basis @ (basis.T @ signals)


def _drift(times_s: np.ndarray) -> np.ndarray:
    """Return polynomials ``(n, terms)`` that span the slow changes."""
    degree = 1 + min(int(np.ptp(times_s) / DRIFT_PERIOD_S), MAX_DRIFT_TERMS)
    return np.polynomial.legendre.legvander(2 * (times_s - times_s[0]) / np.ptp(times_s) - 1, degree)


def _harmonics(cardiac_phase: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Return curves ``(n, terms)`` that span the heartbeat in each of the boolean ``kinds (n, K)``."""
    count = min(CARDIAC_HARMONICS, len(kinds) // (2 * PROJECTIONS_PER_TERM * kinds.shape[1]))
    angles = 2 * np.pi * cardiac_phase[:, None] * np.arange(1, 1 + count)
    curves = np.c_[np.ones(len(kinds)), np.cos(angles), np.sin(angles)]
    return (kinds[:, :, None] * curves[:, None]).reshape(len(kinds), -1)


def _principal_components(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the leading part of the SVD, in time that grows linearly (Halko et al., SIAM Review 2011)."""
    count = min(COMPONENTS, len(matrix) // PROJECTIONS_PER_TERM, matrix.shape[1])
    sketch = matrix @ np.random.default_rng(0).standard_normal((matrix.shape[1], count), np.float32)
    for _ in range(POWER_STEPS):
        sketch = matrix @ np.linalg.qr(matrix.T @ np.linalg.qr(sketch)[0])[0]
    basis = np.linalg.qr(sketch)[0]
    courses, amplitudes, patterns = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    return basis @ courses, amplitudes, patterns


def _roughness(signal: np.ndarray) -> float:
    """Return 1 for values in a random order, and nearly 0 for a smooth curve."""
    return float(np.square(np.diff(signal)).mean() / (2 * signal.var()))


def _follows_heartbeat(course: np.ndarray, projections: Projections) -> bool:
    """A sharp systole has more harmonics than were taken out. Equal phases are shuffled out of the order of time."""
    shuffled = np.random.default_rng(0).permutation(len(course))
    return _roughness(course[np.lexsort((shuffled, projections.cardiac_phase, projections.kind))]) < SMOOTH_IN_TIME


def _rises_with_inspiration(course: np.ndarray, pattern: np.ndarray, projections: Projections) -> bool:
    """Patients rest at the end of expiration. Where the trace shows no rest, the direction of the motion decides."""
    clipped = np.clip(course, *np.percentile(course, (2, 98)))
    skew = np.mean((clipped - clipped.mean()) ** 3) / clipped.std() ** 3
    if abs(skew) > CLEAR_SKEW or not projections.inspiration_along_x or projections.values.shape[2] < 2:
        return bool(skew > 0)
    # Tissue that moves towards higher x changes a projection by minus its slope.
    shift = -pattern @ np.gradient(projections.values.mean(0), axis=1).ravel()
    return bool(shift * projections.inspiration_along_x > 0)


def _moments(times_s: np.ndarray) -> np.ndarray:
    """Number the moments ``(n,)`` that the ascending times fall into. Each starts at a projection."""
    moments, number, start_s = np.zeros(len(times_s), np.int64), 0, times_s[0]
    for place, time_s in enumerate(times_s):
        if time_s >= start_s + SAME_MOMENT_S:
            number, start_s = number + 1, time_s
        moments[place] = number
    return moments


def _as_trace(course: np.ndarray, times_s: np.ndarray) -> Trace | None:
    """Return the course on the scale of depth, if it rises and falls as breathing does."""
    moment = _moments(times_s)
    times_s, course = (np.bincount(moment, each) / np.bincount(moment) for each in (times_s, course))
    if np.percentile(np.diff(times_s), 75) <= DENSE_GAP_S and _roughness(course) > SMOOTH_IN_TIME:
        return None
    expiration, inspiration = np.percentile(course, (EXPIRATION_PERCENTILE, INSPIRATION_PERCENTILE))
    depth = np.clip((course - expiration) / (inspiration - expiration), *DEPTH_RANGE)
    from scipy.signal import find_peaks  # Its import takes as long as all the others together.

    breaths = find_peaks(depth, prominence=BREATH_PROMINENCE)[0]
    if len(breaths) < 2:
        return None
    period_s = float(np.median(np.diff(times_s[breaths])))
    return Trace(times_s, depth, period_s) if BREATH_PERIODS_S[0] <= period_s <= BREATH_PERIODS_S[1] else None
