"""What a scan's counters mean: each readout's series, encoding, frame and place in k-space."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.limits import MAX_ENCODINGS, MAX_FRAMES, MAX_SERIES
from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.sorting.gating import bin_by_time
from flowinfer.runtime.steps.base import Context


@dataclass(frozen=True)
class Series:
    """Readouts that make one set of images. The arrays run over ``rows``."""

    counters: dict[str, int]
    rows: np.ndarray
    """Their numbers among all image readouts."""
    shape: tuple[int, int, int, int]
    """``(V, T, Z, Y)``."""
    coordinates: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
    time_ms: np.ndarray


def split_into_series(head: np.ndarray, peaks: np.ndarray, context: Context) -> Iterator[Series]:
    """``head (n,)`` and the readouts' ``peaks (n,)`` are those of all image data."""
    counters = head["idx"]
    varying = [name for name in ("slice", "set", "contrast", "repetition", "phase") if np.ptp(counters[name])]
    encoding_counter = _encoding_counter(varying, context)
    frame, time_ms, repetitions_apart = _frames(head, varying, context)
    (kz, inside_z), (ky, inside_y) = (_grid_index(counters, peaks, axis, context) for axis in (2, 1))
    inside = inside_z & inside_y
    if inside.mean() < 0.75:
        raise FlowError("many readouts lie outside the header's encoded matrix; check its matrixSize and centre")
    if outside := int(np.count_nonzero(~inside)):
        context.skipped["outside the matrix"] += outside
        context.notes.append(f"{outside} readouts outside the encoded matrix were left out")

    apart = [
        name
        for name in varying
        if name not in (encoding_counter, "phase") and (name != "repetition" or repetitions_apart)
    ]
    code = np.zeros(len(head), np.int64)
    for name in apart:
        code = code * 2**16 + counters[name]
    used = np.flatnonzero(inside & (frame >= 0))
    if len(codes := np.unique(code[used])) > MAX_SERIES:
        raise FlowError(f"the scan has {len(codes)} series of {' and '.join(apart)}; the limit is {MAX_SERIES}")
    encoding, matrix = counters[encoding_counter].astype(np.int64), context.header.spaces()[0].matrix
    encodings = max(int(encoding[used].max()), context.header.limit(encoding_counter, "maximum") or 0) + 1
    for rows in (used[code[used] == each] for each in codes):
        frames = _count_frames(encoding[rows], frame[rows], encodings, encoding_counter, repetitions_apart)
        yield Series(
            {name: int(counters[name][rows[0]]) for name in apart},
            rows,
            (encodings, frames, matrix[2], matrix[1]),
            (encoding[rows], frame[rows], kz[rows], ky[rows]),
            time_ms[rows],
        )


def _encoding_counter(varying: list[str], context: Context) -> str:
    name = context.settings.encoding_counter
    if name == "auto":
        if "set" in varying and "contrast" in varying:
            raise FlowError(
                "both idx.set and idx.contrast vary; say which counts the velocity encodings with --encoding-counter"
            )
        name = "contrast" if "contrast" in varying else "set"
    context.attributes["encoding_counter"] = name
    return name


def _frames(head: np.ndarray, varying: list[str], context: Context) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each readout's frame (-1 to leave it out) and time, and whether each repetition is a series of its own."""
    counters, since_trigger, mode = head["idx"], head["physiology_time_stamp"][:, 0], context.settings.repetition_mode
    count = context.settings.retro_frames
    stated = (context.header.limit("phase", "maximum") or 0) + 1
    if count is None and np.ptp(since_trigger):
        # Frames that the header states and the counter does not tell apart were left to the reconstruction to sort.
        count = int(context.header.user_number("RetroGatedImages")) or stated * (stated > 1 and "phase" not in varying)
    count = count or 0
    if mode == "frames" or (mode == "auto" and count <= 0 and "repetition" in varying and "phase" not in varying):
        if "phase" in varying:
            raise FlowError(
                "the scan has cardiac phases, so its repetitions cannot be frames; change --repetition-mode"
            )
        context.notes.append("the repetitions were taken as real-time frames")
        clock = head["acquisition_time_stamp"].astype(np.float64)
        return (
            (counters["repetition"] - counters["repetition"].min()).astype(np.int64),
            TICK_MS * (clock - clock.min()),
            False,
        )
    apart = mode != "average" and "repetition" in varying
    if count <= 0:
        if (found := int(counters["phase"].max()) + 1) < stated:
            context.warnings.append(f"the header states {stated} frames, but only the first {found} have data")
        return counters["phase"].astype(np.int64), TICK_MS * since_trigger, apart
    binning = bin_by_time(head["acquisition_time_stamp"], since_trigger, min(count, MAX_FRAMES + 1))
    beats = context.attributes["heartbeats"] = binning.heartbeats
    context.skipped["irregular heartbeat"] += int((binning.frame < 0).sum())
    context.notes.append(
        f"binned by time into {count} frames; {beats['rejected']} of {beats['count']} beats were rejected"
    )
    return binning.frame, binning.time_ms, apart


def _grid_index(counters: np.ndarray, peaks: np.ndarray, axis: int, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """Each readout's index along ky (``axis`` 1) or kz (2), and whether it lies in the matrix."""
    size, step = context.header.spaces()[0].matrix[axis], counters[f"kspace_encode_step_{axis}"].astype(np.int64)
    centre = context.header.limit(f"kspace_encoding_step_{axis}", "center")
    centre = size // 2 if centre is None else centre
    # The Siemens converter's header can be wrong; the scanner's own centre is then nearer to the strongest readout.
    own, strongest = int(counters["user"][-1, 4 + axis]), int(step[peaks.argmax()])
    if context.header.is_siemens and own and abs(own - strongest) < abs(centre - strongest):
        centre = own
    offset = step - centre
    inside = (offset >= -(size // 2)) & (offset < size - size // 2)
    return (size // 2 + (-offset if context.is_mirrored else offset)) % size, inside


def _count_frames(encoding: np.ndarray, frame: np.ndarray, encodings: int, counter: str, is_repetition: bool) -> int:
    """Each pair of encoding and frame must have data, or its velocity would be made up."""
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
