"""How long each frame lasts, which turns a flow curve into volumes."""

import numpy as np

SHORTEST_CYCLE_MS = 200
"""300 beats a minute, which is beyond a newborn's tachycardia."""
LONGEST_CYCLE_MS = 2000
"""30 beats a minute."""


def timing_problem(times_ms: np.ndarray) -> str | None:
    """Say why the frame times ``(T,)`` are not those of one heartbeat, or return None if they are."""
    if len(times_ms) < 2 or not np.isfinite(times_ms).all() or not np.ptp(times_ms):
        return "the scan has no frame times"
    if (np.diff(times_ms) <= 0).any():
        return "the frame times do not rise from each frame to the next"
    cycle_ms = np.gradient(times_ms).sum()
    if not SHORTEST_CYCLE_MS <= cycle_ms <= LONGEST_CYCLE_MS:
        return f"the frames span {cycle_ms:.0f} ms, and a heartbeat lasts {SHORTEST_CYCLE_MS} to {LONGEST_CYCLE_MS} ms"
    return None


def frame_durations_ms(times_ms: np.ndarray) -> np.ndarray:
    """Return ``(T,)`` durations, all NaN if the times are not those of a heartbeat.

    A frame reaches halfway to each neighbour. The first and the last reach as far outwards as inwards.
    """
    if timing_problem(times_ms):
        return np.full(len(times_ms), np.nan)
    return np.gradient(np.asarray(times_ms, float))


def time_axis(times_ms: np.ndarray) -> tuple[np.ndarray, str]:
    """Return what to plot a curve against, and its label: the times if they rise, and otherwise the frames."""
    if len(times_ms) > 1 and (np.diff(times_ms) > 0).all():
        return times_ms, "time (ms)"
    return np.arange(len(times_ms)), "frame"
