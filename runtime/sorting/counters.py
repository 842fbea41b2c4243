"""What a scan's counters mean: each readout's series, encoding, frame and place in k-space."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.limits import MAX_ENCODINGS, MAX_FRAMES, MAX_SERIES
from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.runtime.data.records import Heartbeats, Remarks
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.sorting.clock import choose_tick_ms, clock_ticks
from flowinfer.runtime.sorting.frames import count_frames
from flowinfer.runtime.sorting.gating import beats_by_clock, bin_by_time, stated_beats
from flowinfer.runtime.sorting.places import places_in_kspace
from flowinfer.runtime.sorting.sorted_series import SortedSeries

COUNTER_VALUES = 2**16
"""ISMRMRD's counters have 16 bits."""
IMAGE_COUNTERS = ("slice", "set", "contrast", "repetition", "phase")
"""Readouts that differ in one of these belong to different images."""
SHARED_BY_ENCODINGS = 0.25
"""Even encodings with patterns of their own have this share of their readouts on lines that all of them acquire."""


@dataclass(frozen=True)
class Frames:
    frame: np.ndarray
    """``(n,)``, each readout's frame, or -1 to leave it out."""
    time_ms: np.ndarray
    """``(n,)``, each readout's time."""
    repetitions_apart: bool
    """Whether each repetition is a series of its own."""


class Sorter:
    """Sorts the image readouts of one scan. Afterwards its public attributes say what was found on the way."""

    def __init__(self, header: Header, settings: Settings, *, is_mirrored: bool) -> None:
        self._header, self._settings, self._is_mirrored = header, settings, is_mirrored
        self.encoding_counter = ""
        self.tick_ms = TICK_MS
        self.cycle_ms: float | None = None
        self.is_real_time = False
        self.heartbeats: Heartbeats | None = None
        self.skipped: Counter[str] = Counter()
        self.remarks = Remarks()

    def split_into_series(self, head: np.ndarray, peaks: np.ndarray) -> list[SortedSeries]:
        """Sort the readouts with the acquisition headers ``head (n,)`` and the largest values ``peaks (n,)``."""
        counters = head["idx"]
        varying = [name for name in IMAGE_COUNTERS if np.ptp(counters[name])]
        self.encoding_counter = self._choose_encoding_counter(counters, varying)
        varying = [name for name in varying if name != self.encoding_counter]
        frames = self._frames(head, varying)
        places = places_in_kspace(self._header, counters, peaks, is_mirrored=self._is_mirrored)
        self.skipped["outside the matrix"] += int(np.count_nonzero(~places.is_inside))
        self.remarks += places.remarks

        apart = [name for name in varying if name != "phase"]
        if "repetition" in apart and not frames.repetitions_apart:
            apart.remove("repetition")
        series_code = np.zeros(len(head), np.int64)
        for name in apart:
            series_code = series_code * COUNTER_VALUES + counters[name]
        used = np.flatnonzero(places.is_inside & (frames.frame >= 0))
        codes = np.unique(series_code[used])
        if len(codes) > MAX_SERIES:
            raise FlowError(f"the scan has {len(codes)} series of {' and '.join(apart)}; the limit is {MAX_SERIES}")

        encoding, encodings = self._counted(counters, self.encoding_counter)
        if self.encoding_counter == "segment":  # Its limit is the sequence's own number of segments.
            encodings = 1
        encodings = max(encodings, int(encoding[used].max()) + 1)
        _, lines, partitions = self._header.spaces()[0].matrix
        series = []
        for code in codes:
            rows = used[series_code[used] == code]
            frame = frames.frame[rows]
            count = count_frames(encoding[rows], frame, encodings, self.encoding_counter, frames.repetitions_apart)
            series.append(
                SortedSeries(
                    counters={name: int(counters[name][rows[0]]) for name in apart},
                    rows=rows,
                    shape=(encodings, count, partitions, lines),
                    coordinates=(encoding[rows], frame, places.kz[rows], places.ky[rows]),
                    time_ms=frames.time_ms[rows],
                )
            )
        return series

    def _counted(self, counters: np.ndarray, name: str) -> tuple[np.ndarray, int]:
        """Return a counter's values ``(n,)`` from the header's minimum on, and how many values the header states."""
        values = counters[name].astype(np.int64)
        first = int(np.clip(self._header.limit(name, "minimum") or 0, 0, values.min()))
        return values - first, (self._header.limit(name, "maximum") or 0) + 1 - first

    def _choose_encoding_counter(self, counters: np.ndarray, varying: list[str]) -> str:
        if self._settings.encoding_counter != "auto":
            return self._settings.encoding_counter
        if "set" in varying and "contrast" in varying:
            raise FlowError(
                "both idx.set and idx.contrast vary; say which counts the velocity encodings with --encoding-counter"
            )
        if "contrast" in varying:
            return "contrast"
        if "set" not in varying and _segments_are_encodings(counters):
            self.remarks += Remarks(notes=("the segments repeat the same lines, so they were taken as encodings",))
            return "segment"
        return "set"

    def _frames(self, head: np.ndarray, varying: list[str]) -> Frames:
        """Take the frames from the repetitions, from ``idx.phase`` or from the time stamps."""
        mode, since_trigger = self._settings.repetition_mode, head["physiology_time_stamp"][:, 0]
        self.tick_ms, remarks = choose_tick_ms(self._header, self._settings, since_trigger)
        self.remarks += remarks
        beats = beats_by_clock(head, self.tick_ms) or (stated_beats(head) if self._header.is_philips else None)
        if beats:
            self.cycle_ms = self.tick_ms * float(np.median(beats.lengths))

        phase, stated = self._counted(head["idx"], "phase")
        bins = self._time_bins(stated, has_times=bool(np.ptp(since_trigger)), has_phases="phase" in varying)
        has_only_repetitions = bins <= 0 and "repetition" in varying and "phase" not in varying
        if mode == "frames" or (mode == "auto" and has_only_repetitions):
            return self._real_time_frames(head, varying)

        apart = mode != "average" and "repetition" in varying
        if bins <= 0:
            if (found := int(phase.max()) + 1) < stated:
                line = f"the header states {stated} frames, but only the first {found} have data"
                self.remarks += Remarks(warnings=(line,))
            return Frames(phase, self.tick_ms * since_trigger, apart)

        # One frame over the limit is enough to be refused later.
        binning = bin_by_time(since_trigger, beats, min(bins, MAX_FRAMES + 1), self.tick_ms)
        found_beats = self.heartbeats = binning.heartbeats
        self.skipped["irregular heartbeat"] += int((binning.frame < 0).sum())
        line = f"binned by time into {bins} frames; {found_beats.rejected} of {found_beats.count} beats were rejected"
        self.remarks += Remarks(notes=(line,))
        return Frames(binning.frame, binning.time_ms, apart)

    def _time_bins(self, stated_frames: int, *, has_times: bool, has_phases: bool) -> int:
        """Return the number of frames to bin into by time, or 0 to go by the counters."""
        if self._settings.retro_frames is not None:
            return self._settings.retro_frames
        if not has_times:
            return 0
        if gated_frames := int(self._header.user_number("RetroGatedImages")):
            return gated_frames
        # Frames that the header states and the counter does not tell apart were left to the reconstruction to sort.
        return stated_frames if stated_frames > 1 and not has_phases else 0

    def _real_time_frames(self, head: np.ndarray, varying: list[str]) -> Frames:
        if "phase" in varying:
            raise FlowError(
                "the scan has cardiac phases, so its repetitions cannot be frames; change --repetition-mode"
            )
        self.is_real_time = True
        self.remarks += Remarks(notes=("the repetitions were taken as real-time frames",))
        repetition, clock = head["idx"]["repetition"].astype(np.int64), clock_ticks(head)
        return Frames(repetition - repetition.min(), self.tick_ms * (clock - clock.min()), repetitions_apart=False)


def _segments_are_encodings(counters: np.ndarray) -> bool:
    """True segments share out the lines of k-space, whereas encodings acquire largely the same ones."""
    segments = np.unique(counters["segment"])
    if not 1 < len(segments) <= MAX_ENCODINGS or segments[-1] > MAX_ENCODINGS:
        return False
    lines = counters["kspace_encode_step_2"].astype(np.int64) * COUNTER_VALUES + counters["kspace_encode_step_1"]
    line = np.unique(lines, return_inverse=True)[1]
    is_acquired = np.zeros((line.max() + 1, MAX_ENCODINGS + 1), bool)
    is_acquired[line, counters["segment"]] = True
    return bool(np.mean(is_acquired.sum(1)[line] == len(segments)) > SHARED_BY_ENCODINGS)
