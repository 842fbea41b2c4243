"""Retrospective gating: each readout's place in its own heartbeat, from its time stamps."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.runtime.data.records import Heartbeats
from flowinfer.runtime.errors import FlowError

ARRHYTHMIA = 0.2
"""A beat whose length differs from the median by more than this share is rejected."""
SAME_TRIGGER_TICKS = 20
"""The two clocks round apart, so the triggers of one beat's readouts differ a little. No beat is this short."""
SINGLE_BEAT_GAP = 1.5
"""A gap between triggers is one beat if it is under this many times as long as the stamps usually reach."""
PAUSE_GAP = 1.6
"""A gap of more than this many usual beats, whose readouts end within one, hides beats that hold no readouts."""


@dataclass(frozen=True)
class Binning:
    frame: np.ndarray
    """``(n,)``, each readout's frame, which is -1 in a rejected beat."""
    time_ms: np.ndarray
    """``(n,)``, each readout's time after the trigger, in a beat of the median length."""
    heartbeats: Heartbeats


def bin_by_time(acquired_ticks: np.ndarray, since_trigger_ticks: np.ndarray, frames: int) -> Binning:
    """Put each readout into one of ``frames`` equal parts of its own heartbeat, from its two time stamps ``(n,)``."""
    since = since_trigger_ticks.astype(np.int64)
    if not np.ptp(since):
        raise FlowError("the readouts have no times after the trigger to bin by; use idx.phase with --retro-frames 0")
    beat, lengths = _beats(acquired_ticks.astype(np.int64), since)
    median = float(np.median(lengths))
    is_regular = np.abs(lengths - median) <= ARRHYTHMIA * median
    is_kept = is_regular[beat] & (since <= (1 + ARRHYTHMIA) * median)
    if is_kept.mean() < 0.5:
        raise FlowError("over half of the scan lies in irregular heartbeats; use idx.phase with --retro-frames 0")
    # Stamps are rounded down, so a readout at the very start of a frame would fall into the one before.
    frame = np.minimum((since + 1) * frames // lengths[beat], frames - 1).astype(np.int64)
    heartbeats = Heartbeats(
        median_ms=TICK_MS * median,
        deviation_ms=TICK_MS * float(lengths[is_regular].std()),
        count=len(lengths),
        rejected=int((~is_regular).sum()),
    )
    return Binning(np.where(is_kept, frame, -1), TICK_MS * median * since / lengths[beat], heartbeats)


def _beats(clock: np.ndarray, since: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each readout's beat, and each beat's length in ticks."""
    triggers = clock - since
    ticks, place = np.unique(triggers, return_inverse=True)
    is_first = np.r_[True, np.diff(ticks) > SAME_TRIGGER_TICKS]
    beat = (np.cumsum(is_first) - 1)[place]
    gaps = np.diff(np.bincount(beat, triggers) / np.bincount(beat))
    reached = np.zeros(len(gaps) + 1)
    np.maximum.at(reached, beat, since)
    outlasts_its_beat = reached[:-1] > gaps + SAME_TRIGGER_TICKS
    if not np.ptp(clock) or not len(gaps) or outlasts_its_beat.mean() > 0.5:
        # There is no running clock, so all beats are taken to be as long as the stamps reach, plus one of their steps.
        stamps = np.unique(since)
        longest = np.percentile(since, 99, method="higher") + np.median(np.diff(stamps))
        return np.zeros_like(beat), np.array([longest])
    # A gap spans several beats where some hold no readouts, as under a navigator.
    single = gaps[gaps < SINGLE_BEAT_GAP * np.percentile(reached, 75)]
    usual = np.median(single if len(single) else gaps)
    is_pause = (gaps > PAUSE_GAP * usual) & (reached[:-1] <= (1 + ARRHYTHMIA) * usual)
    return beat, np.r_[np.where(is_pause, usual, gaps), max(usual, reached[-1])]
