"""What a scan's counters mean: each readout's series, encoding, frame and place in k-space."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.limits import MAX_ENCODINGS, MAX_FRAMES, MAX_SERIES
from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.runtime.data.records import Heartbeats
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.sorting.gating import bin_by_time

MIN_SHARE_INSIDE = 0.75
"""With fewer of the readouts inside the encoded matrix than this, the header does not describe the scan."""
COUNTER_VALUES = 2**16
"""ISMRMRD's counters have 16 bits."""
SIEMENS_CENTRE_SLOTS = {1: 5, 2: 6}
"""By encoding step, the entry of ``idx.user`` in which siemens_to_ismrmrd puts the centre of k-space."""


@dataclass(frozen=True)
class SortedSeries:
    """Readouts that make one set of images. The arrays run over ``rows``."""

    counters: dict[str, int]
    rows: np.ndarray
    """The numbers of its readouts among all image readouts."""
    shape: tuple[int, int, int, int]
    """``(V, T, Z, Y)``."""
    coordinates: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
    time_ms: np.ndarray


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
        self.heartbeats: Heartbeats | None = None
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def split_into_series(self, head: np.ndarray, peaks: np.ndarray) -> list[SortedSeries]:
        """Sort the readouts with the acquisition headers ``head (n,)`` and the largest values ``peaks (n,)``."""
        counters = head["idx"]
        varying = [name for name in ("slice", "set", "contrast", "repetition", "phase") if np.ptp(counters[name])]
        self.encoding_counter = self._choose_encoding_counter(varying)
        frames = self._frames(head, varying)
        kz, ky, inside = self._places(counters, peaks)

        apart = [name for name in varying if name not in (self.encoding_counter, "phase")]
        if "repetition" in apart and not frames.repetitions_apart:
            apart.remove("repetition")
        series_code = np.zeros(len(head), np.int64)
        for name in apart:
            series_code = series_code * COUNTER_VALUES + counters[name]
        used = np.flatnonzero(inside & (frames.frame >= 0))
        codes = np.unique(series_code[used])
        if len(codes) > MAX_SERIES:
            raise FlowError(f"the scan has {len(codes)} series of {' and '.join(apart)}; the limit is {MAX_SERIES}")

        encoding = counters[self.encoding_counter].astype(np.int64)
        encodings = max(int(encoding[used].max()), self._header.limit(self.encoding_counter, "maximum") or 0) + 1
        _, lines, partitions = self._header.spaces()[0].matrix
        series = []
        for code in codes:
            rows = used[series_code[used] == code]
            frame = frames.frame[rows]
            count = _count_frames(encoding[rows], frame, encodings, self.encoding_counter, frames.repetitions_apart)
            series.append(
                SortedSeries(
                    counters={name: int(counters[name][rows[0]]) for name in apart},
                    rows=rows,
                    shape=(encodings, count, partitions, lines),
                    coordinates=(encoding[rows], frame, kz[rows], ky[rows]),
                    time_ms=frames.time_ms[rows],
                )
            )
        return series

    def _choose_encoding_counter(self, varying: list[str]) -> str:
        if self._settings.encoding_counter != "auto":
            return self._settings.encoding_counter
        if "set" in varying and "contrast" in varying:
            raise FlowError(
                "both idx.set and idx.contrast vary; say which counts the velocity encodings with --encoding-counter"
            )
        return "contrast" if "contrast" in varying else "set"

    def _frames(self, head: np.ndarray, varying: list[str]) -> Frames:
        """Take the frames from the repetitions, from ``idx.phase`` or from the time stamps."""
        mode, since_trigger = self._settings.repetition_mode, head["physiology_time_stamp"][:, 0]
        stated = (self._header.limit("phase", "maximum") or 0) + 1
        bins = self._time_bins(stated, has_times=bool(np.ptp(since_trigger)), has_phases="phase" in varying)
        has_only_repetitions = bins <= 0 and "repetition" in varying and "phase" not in varying
        if mode == "frames" or (mode == "auto" and has_only_repetitions):
            return self._real_time_frames(head, varying)

        apart = mode != "average" and "repetition" in varying
        if bins <= 0:
            phase = head["idx"]["phase"].astype(np.int64)
            if (found := int(phase.max()) + 1) < stated:
                self.warnings.append(f"the header states {stated} frames, but only the first {found} have data")
            return Frames(phase, TICK_MS * since_trigger, apart)

        # One frame over the limit is enough to be refused later.
        binning = bin_by_time(head["acquisition_time_stamp"], since_trigger, min(bins, MAX_FRAMES + 1))
        beats = self.heartbeats = binning.heartbeats
        self.skipped["irregular heartbeat"] += int((binning.frame < 0).sum())
        self.notes.append(f"binned by time into {bins} frames; {beats.rejected} of {beats.count} beats were rejected")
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
        self.notes.append("the repetitions were taken as real-time frames")
        repetition = head["idx"]["repetition"].astype(np.int64)
        clock = head["acquisition_time_stamp"].astype(np.float64)
        return Frames(repetition - repetition.min(), TICK_MS * (clock - clock.min()), repetitions_apart=False)

    def _places(self, counters: np.ndarray, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each readout's kz and ky, and whether it lies in the encoded matrix."""
        kz, inside_z = self._grid_index(counters, peaks, 2)
        ky, inside_y = self._grid_index(counters, peaks, 1)
        inside = inside_z & inside_y
        if inside.mean() < MIN_SHARE_INSIDE:
            raise FlowError("many readouts lie outside the header's encoded matrix; check its matrixSize and centre")
        if outside := int(np.count_nonzero(~inside)):
            self.skipped["outside the matrix"] += outside
            self.notes.append(f"{outside} readouts outside the encoded matrix were left out")
        return kz, ky, inside

    def _grid_index(self, counters: np.ndarray, peaks: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each readout's index along ky (``axis`` 1) or kz (2), and whether it lies in the matrix."""
        size = self._header.spaces()[0].matrix[axis]
        step = counters[f"kspace_encode_step_{axis}"].astype(np.int64)
        centre = self._header.limit(f"kspace_encoding_step_{axis}", "center")
        if centre is None:
            centre = size // 2
        # The Siemens converter's header can be wrong; the scanner's own centre is then nearer to the strongest readout.
        own, strongest = int(counters["user"][-1, SIEMENS_CENTRE_SLOTS[axis]]), int(step[peaks.argmax()])
        if self._header.is_siemens and own and abs(own - strongest) < abs(centre - strongest):
            centre = own
        offset = step - centre
        inside = (offset >= -(size // 2)) & (offset < size - size // 2)
        return (size // 2 + (-offset if self._is_mirrored else offset)) % size, inside


def _count_frames(encoding: np.ndarray, frame: np.ndarray, encodings: int, counter: str, is_repetition: bool) -> int:
    """Return the number of frames. Each pair of encoding and frame needs data, or its velocity would be made up."""
    frames = int(frame.max()) + 1
    if encodings > MAX_ENCODINGS or frames > MAX_FRAMES:
        raise FlowError(
            f"the scan has more than the limit of {MAX_ENCODINGS} encodings or {MAX_FRAMES} frames; check its counters"
        )
    present = np.zeros((encodings, frames), bool)
    present[encoding, frame] = True
    if present.all():
        return frames
    remedy = "add --repetition-mode average" if is_repetition else "check the conversion"
    if not present.any(1).all():
        raise FlowError(f"encoding ({counter}) {present.any(1).argmin()} of {encodings} has no data; {remedy}")
    empty_encoding, empty_frame = np.argwhere(~present)[0]
    raise FlowError(
        f"frame {empty_frame} has no data for encoding {empty_encoding}; {remedy}, or bin anew with --retro-frames"
    )
