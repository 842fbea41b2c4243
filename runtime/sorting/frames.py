"""The frames of one series: how many there are, when each is, and which hold too little to stand alone."""

import numpy as np
import scipy

from flowinfer.runtime.data.limits import MAX_ENCODINGS, MAX_FRAMES
from flowinfer.runtime.data.records import COVERED_SHARES, Remarks, Topic
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.errors import FlowError

MAX_EMPTY_SHARE = 0.25
"""One frame may always be empty. With more than this share, the counters do not mean what we take them to."""
THIN_SHARE = 0.5
"""A frame with under this share of the median frame's samples, in any encoding, is mostly inferred."""
RESET_SHARE = 0.5
"""A stamp below this share of the previous frame's time counts from the next R wave. Beats vary by far less."""


def count_frames(encoding: np.ndarray, frame: np.ndarray, encodings: int, counter: str, is_repetition: bool) -> int:
    """Return the number of frames, given each readout's ``encoding (n,)`` and ``frame (n,)``."""
    frames = int(frame.max()) + 1
    if encodings > MAX_ENCODINGS or frames > MAX_FRAMES:
        raise FlowError(
            f"the scan has more than the limit of {MAX_ENCODINGS} encodings or {MAX_FRAMES} frames; check its counters"
        )
    present = np.zeros((encodings, frames), bool)
    present[encoding, frame] = True
    remedy = "add --repetition-mode average" if is_repetition else "check the conversion"
    if not present.any(1).all():
        raise FlowError(f"encoding ({counter}) {present.any(1).argmin()} of {encodings} has no data; {remedy}")
    if (empty := int((~present.all(0)).sum())) > max(1, MAX_EMPTY_SHARE * frames):
        raise FlowError(
            f"{empty} of the {frames} frames have no data for some encoding; {remedy}, or bin into fewer frames with "
            "--retro-frames"
        )
    return frames


def inferred_frames(sampling: Sampling) -> tuple[tuple[int, ...], Remarks]:
    """Return the frames that are empty or far thinner than the usual one, and a warning that names them."""
    counts = sampling.mask.sum((2, 3))
    is_thin = (counts < THIN_SHARE * np.median(counts, axis=1, keepdims=True)) | (counts == 0)
    frames = tuple(np.flatnonzero(is_thin.any(0)).tolist())
    line = (
        f"frame(s) {', '.join(map(str, frames))} (counted from 0) have under half of the usual frame's lines, and are "
        "mostly inferred from the others"
    )
    return frames, Remarks.warning(line, topic=Topic.FRAMES) if frames else Remarks()


def frame_times_ms(frame: np.ndarray, time_ms: np.ndarray, frames: int) -> tuple[np.ndarray, Remarks]:
    """Return each frame's mean time ``(T,)``, from each readout's ``frame (n,)`` and ``time_ms (n,)``.

    Stamps that count from another R wave than their frame does are passed over. A frame that has no others, or no
    readouts, gets its time from its neighbours.
    """
    stamps = np.split(time_ms[np.argsort(frame, kind="stable")], np.cumsum(np.bincount(frame, minlength=frames))[:-1])
    means = {number: float(own.mean()) for number, own in enumerate(stamps) if len(own)}
    times: dict[int, float] = {}
    previous, reset_count = -np.inf, 0
    for number in means:
        own = stamps[number]
        is_valid = own >= RESET_SHARE * previous
        if not times and len(means) > 2:  # The first frame may begin before its R wave.
            is_valid = own <= np.median(stamps[list(means)[1]]) + RESET_SHARE * np.ptp(time_ms)
        reset_count += int((~is_valid).sum())
        if is_valid.any() and own[is_valid].mean() > previous:
            previous = times[number] = float(own[is_valid].mean())
    if len(times) <= len(means) / 2:
        # The stamps do not follow the frames. They stay as they are, which gives no volumes.
        times, reset_count = means, 0
    times_ms = np.array(list(times.values()))
    if len(times) < frames:  # SciPy loads this part on first use, which is slow.
        times_ms = scipy.interpolate.make_interp_spline(list(times), times_ms, min(1, len(times) - 1))(range(frames))
    note = f"{reset_count} time stamps count from another R wave than their frame's, and were left out of its time"
    return np.maximum(times_ms, 0), Remarks(notes=(note,) if reset_count else ())


def coverage_remarks(times_ms: np.ndarray, cycle_ms: float | None, *, is_real_time: bool) -> Remarks:
    """Warn if the frames at ``times_ms (T,)`` could pass for one heartbeat, but are not known to be one."""
    if len(times_ms) < 2 or (np.diff(times_ms) <= 0).any():
        return Remarks()
    span_ms = float(np.gradient(times_ms).sum())
    span, not_a_beat = f"the frames span {span_ms:.0f} ms", "so a sum over them is not the volume of one beat"
    if cycle_ms is None:
        line = f"{span} of real time, whatever the heartbeat, {not_a_beat}" if is_real_time else ""
    elif span_ms < COVERED_SHARES[0] * cycle_ms:
        line = f"{span} of a heartbeat of {cycle_ms:.0f} ms, so volumes lack the flow in the rest of it"
    elif span_ms > COVERED_SHARES[1] * cycle_ms:
        line = f"{span} and the heartbeat lasts {cycle_ms:.0f} ms, {not_a_beat}"
    else:
        line = ""
    return Remarks.warning(line, topic=Topic.TIMING) if line else Remarks()
