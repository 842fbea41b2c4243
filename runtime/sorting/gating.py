"""Retrospective gating: each readout's place in its own heartbeat, from its time stamps."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.records import Heartbeats
from flowinfer.runtime.errors import FlowError

ARRHYTHMIA = 0.2
"""A beat whose length differs from the median by more than this share is rejected."""
SAME_TRIGGER_MS = 50
"""The two clocks round apart, so the triggers of one beat's readouts differ a little. No beat is this short."""
SINGLE_BEAT_GAP = 1.5
"""A gap between triggers is one beat if it is under this many times as long as the stamps usually reach."""
PAUSE_GAP = 1.6
"""A gap of more than this many usual beats, whose readouts end within one, hides beats that hold no readouts."""
MIN_SHARE_WITHIN_BEAT = 0.9
"""Stated beat lengths are believed if this share of the readouts lies within its own."""


@dataclass(frozen=True)
class Beats:
    of_readout: np.ndarray
    """``(n,)``, each readout's beat."""
    lengths: np.ndarray
    """Each beat's length in ticks."""


@dataclass(frozen=True)
class Binning:
    frame: np.ndarray
    """``(n,)``, each readout's frame, which is -1 in a rejected beat."""
    time_ms: np.ndarray
    """``(n,)``, each readout's time after the trigger, in a beat of the median length."""
    heartbeats: Heartbeats


def bin_by_time(since_trigger_ticks: np.ndarray, beats: Beats | None, frames: int, tick_ms: float) -> Binning:
    """Put each readout into one of ``frames`` equal parts of its own heartbeat, from its time stamp ``(n,)``."""
    since = since_trigger_ticks.astype(np.int64)
    if not np.ptp(since):
        raise FlowError("the readouts have no times after the trigger to bin by; use idx.phase with --retro-frames 0")
    beats = beats or _equal_beats(since)
    beat, lengths = beats.of_readout, beats.lengths
    median = float(np.median(lengths))
    is_regular = np.abs(lengths - median) <= ARRHYTHMIA * median
    is_kept = is_regular[beat] & (since <= (1 + ARRHYTHMIA) * median)
    if is_kept.mean() < 0.5:
        raise FlowError("over half of the scan lies in irregular heartbeats; use idx.phase with --retro-frames 0")
    # Stamps are rounded down, so a readout at the very start of a frame would fall into the one before.
    frame = np.minimum((since + 1) * frames // lengths[beat], frames - 1).astype(np.int64)
    heartbeats = Heartbeats(
        median_ms=tick_ms * median,
        deviation_ms=tick_ms * float(lengths[is_regular].std()),
        count=len(lengths),
        rejected=int((~is_regular).sum()),
    )
    return Binning(np.where(is_kept, frame, -1), tick_ms * median * since / lengths[beat], heartbeats)


def _equal_beats(since: np.ndarray) -> Beats:
    """Take all beats to be as long as the stamps reach, plus one of their steps."""
    longest = np.percentile(since, 99, method="higher") + np.median(np.diff(np.unique(since)))
    return Beats(np.zeros_like(since), np.array([longest]))


def stated_beats(head: np.ndarray) -> Beats | None:
    """Return the beats whose lengths Philips' converter puts into the second physiology stamp, if it has."""
    since, length = head["physiology_time_stamp"][:, :2].astype(np.int64).T
    if ((length > 0) & (since <= length)).mean() < MIN_SHARE_WITHIN_BEAT:
        return None
    is_first = np.r_[True, (np.diff(since) < 0) | (np.diff(length) != 0)]
    return Beats(np.cumsum(is_first) - 1, np.maximum(length[is_first], 1))


def beats_by_clock(head: np.ndarray, tick_ms: float) -> Beats | None:
    """Return the beats that the two time stamps show, or None if there is no running clock that agrees with both."""
    clock = head["acquisition_time_stamp"].astype(np.int64)
    since = head["physiology_time_stamp"][:, 0].astype(np.int64)
    triggers, tolerance = clock - since, SAME_TRIGGER_MS / tick_ms
    ticks, place = np.unique(triggers, return_inverse=True)
    is_first = np.r_[True, np.diff(ticks) > tolerance]
    if not np.ptp(clock) or not np.ptp(since) or is_first.sum() < 2:
        return None
    beat = (np.cumsum(is_first) - 1)[place]
    starts = np.bincount(beat, triggers) / np.bincount(beat)
    gaps = np.diff(starts)
    reached = np.zeros(len(starts))
    np.maximum.at(reached, beat, since)
    outlasts_its_beat = reached[:-1] > gaps + tolerance
    if outlasts_its_beat.mean() > 0.5 or np.median(np.abs(triggers - starts[beat])) > tolerance / 2:
        return None
    # A gap spans several beats where some hold no readouts, as under a navigator.
    single = gaps[gaps < SINGLE_BEAT_GAP * np.percentile(reached, 75)]
    usual = np.median(single if len(single) else gaps)
    is_pause = (gaps > PAUSE_GAP * usual) & (reached[:-1] <= (1 + ARRHYTHMIA) * usual)
    return Beats(beat, np.r_[np.where(is_pause, usual, gaps), max(usual, reached[-1])])
