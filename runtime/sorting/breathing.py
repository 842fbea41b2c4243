"""Bring a series that was acquired while the patient breathed to the end of expiration."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.fourier import to_image
from flowinfer.runtime.data.readouts import Readouts, joined_heads
from flowinfer.runtime.data.records import Breathing, Remarks
from flowinfer.runtime.sorting.breathing_motion import undo_breathing
from flowinfer.runtime.sorting.breathing_trace import (
    EXPIRATION_PERCENTILE,
    Projections,
    can_follow_breathing,
    find_trace,
)
from flowinfer.runtime.sorting.held import HeldReadouts
from flowinfer.runtime.sorting.sorted_series import SortedSeries

CENTRE, NAVIGATOR = "centre of k-space", "navigator"
NOTHING_TO_GO_BY = "the scan neither repeats the centre of k-space often enough nor has navigator readouts"
MIN_CENTRE_REPEATS = 2
"""With fewer centre lines than this in the usual image, breathing cannot be told from what differs between images."""
INSPIRATION_LPS = np.array([0.0, -0.45, -0.89])
"""As the patient breathes in, the diaphragm and the heart move towards the feet, and the chest wall forwards."""
MIN_COSINE = 0.3
"""A readout that lies further across that direction does not show which way the tissue moves."""


@dataclass(frozen=True)
class Stamps:
    """When the readouts of a series were acquired."""

    clock_ticks: np.ndarray
    """``(n,)``."""
    tick_ms: float
    cycle_ms: float

    def seconds(self, ticks: np.ndarray) -> np.ndarray:
        """Return the time from the series' first readout."""
        return (ticks.astype(np.int64) - self.clock_ticks.min()) * (self.tick_ms / 1000)


def compensate_breathing(
    held: HeldReadouts, series: SortedSeries, stamps: Stamps, read_axis: np.ndarray, navigators: Sequence[Readouts]
) -> tuple[np.ndarray, Breathing]:
    """Move the ``held`` readouts of a series to the end of expiration, and return their weights ``(n,)``.

    ``read_axis`` is the LPS direction of the readout, or zero. Where no breathing is found, nothing changes.
    """
    times_s = stamps.seconds(stamps.clock_ticks)
    record = Breathing(reason=NOTHING_TO_GO_BY)
    for source, projections in (*_centre_lines(held, series, stamps, read_axis), *_navigators(navigators, stamps)):
        if (trace := find_trace(projections)) is None:
            record = Breathing(source=source, reason=f"the {source} shows no breathing")
            continue
        depth = trace.at(times_s)
        # Under a navigator's gate the readouts keep to a narrow band, and no fit to them holds outside it.
        weights = undo_breathing(held, series, depth - np.percentile(depth, EXPIRATION_PERCENTILE).astype(np.float32))
        return weights, Breathing(
            source=source,
            compensated=True,
            times_s=tuple(trace.times_s.round(3).tolist()),
            depth=tuple(trace.depth.astype(float).round(3).tolist()),
            period_s=round(trace.period_s, 2),
            efficiency=round(float(weights.mean()), 3),
        )
    return np.ones(len(series.rows), np.float32), record


def breathing_remarks(record: Breathing) -> Remarks:
    if not record.compensated:
        return Remarks()
    line = f"the {record.source} shows a breath every {record.period_s:.1f} s; the images are of the end of expiration"
    return Remarks(notes=(line,))


def _centre_lines(
    held: HeldReadouts, series: SortedSeries, stamps: Stamps, read_axis: np.ndarray
) -> Iterator[tuple[str, Projections]]:
    """Yield the projections of the most often acquired line at the centre, if they can follow the breathing."""
    if not len(near := np.flatnonzero(series.lines_from_centre <= 1)):
        return
    places = np.flatnonzero(series.line == np.bincount(series.line[near]).argmax())
    times_s = stamps.seconds(stamps.clock_ticks)
    order = np.argsort(times_s[places], kind="stable")
    encodings, frames = series.shape[:2]
    if len(places) < MIN_CENTRE_REPEATS * encodings * frames:
        return
    if not can_follow_breathing(times_s[places[order]], times_s):
        return
    rows, cosine = series.rows[places], float(read_axis @ INSPIRATION_LPS)
    values = np.concatenate([np.abs(data) for data in held.pieces(rows)])[order]
    places = places[order]
    projections = Projections(
        values=values / values.max(),
        times_s=times_s[places],
        kind=series.coordinates[0][places],
        cardiac_phase=series.time_ms[places] / stamps.cycle_ms,
        inspiration_along_x=cosine if abs(cosine) > MIN_COSINE else 0,
    )
    yield CENTRE, projections


def _navigators(blocks: Sequence[Readouts], stamps: Stamps) -> Iterator[tuple[str, Projections]]:
    """Yield the projections of the commonest kind of navigator, if they can follow the breathing."""
    counts: Counter[tuple[int, ...]] = Counter()
    for block in blocks:
        counts[block.data.shape[1:]] += len(block)
    if not counts:
        return
    shape = counts.most_common(1)[0][0]
    blocks = [block for block in blocks if block.data.shape[1:] == shape]
    head = joined_heads(block.head for block in blocks)
    times_s, own_times_s = stamps.seconds(head["acquisition_time_stamp"]), stamps.seconds(stamps.clock_ticks)
    # The slices of a 2D scan follow one another, and each needs only the navigators of its own time.
    order = np.argsort(times_s, kind="stable")
    order = order[(times_s[order] > -1) & (times_s[order] < own_times_s.max() + 1)]
    if not can_follow_breathing(times_s[order], own_times_s):
        return
    values = np.abs(to_image(np.concatenate([block.data for block in blocks])[order], (2,)))
    if not 0 < values.max() < np.inf:
        return
    projections = Projections(
        values=values / values.max(),
        times_s=times_s[order],
        kind=head["idx"]["set"][order],
        cardiac_phase=stamps.tick_ms * head["physiology_time_stamp"][order, 0] / stamps.cycle_ms,
        inspiration_along_x=0,
    )
    yield NAVIGATOR, projections
