"""Gather readouts into scans."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from flowinfer.runtime.data.readouts import BLOCK_BYTES, Readouts, joined_heads
from flowinfer.runtime.data.records import Breathing, Reading, Remarks, Topic
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Acquired, Scan
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.sorting.breathing import Stamps, breathing_remarks, compensate_breathing
from flowinfer.runtime.sorting.clock import clock_ticks
from flowinfer.runtime.sorting.counters import Sorter
from flowinfer.runtime.sorting.frames import coverage_remarks, frame_times_ms, inferred_frames
from flowinfer.runtime.sorting.held import HeldReadouts, gather, peaks_of
from flowinfer.runtime.sorting.placement import NO_ORIENTATION, central_rows, placement
from flowinfer.runtime.sorting.sorted_series import SortedSeries
from flowinfer.runtime.sorting.spikes import Faults, without_faults
from flowinfer.runtime.sorting.stated_encoding import stated_encoding
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.runtime.system.machine import require_memory

MAX_NON_FINITE_SHARE = 0.1
"""More readouts than this with NaN or infinity are no mishap, but a damaged file."""


class Accumulate(Step):
    """Sort the readouts into series, rid them of faults and of breathing, and average the repeats.

    This also settles each series' sizes, times, geometry and velocity encoding.
    """

    takes, gives = Readouts, Scan
    settings = (
        "venc",
        "directions",
        "scheme",
        "scheme_scale",
        "coil_maps",
        "encoding_counter",
        "repetition_mode",
        "retro_frames",
        "tick_ms",
        "breathing",
    )
    activity = "read"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._blocks: list[Readouts] = []
        self._peaks: list[np.ndarray] = []
        self._held_bytes = self._checked_bytes = self._blank_count = 0
        self._sorter = Sorter(context.header, context.settings, is_mirrored=context.is_mirrored)

    def process(self, readouts: Readouts) -> Iterable[Scan]:
        peaks = peaks_of(readouts.data)
        # No receiver records exact zeros; they are the filling of a file that stores the whole grid.
        self._blank_count += int(np.count_nonzero(peaks == 0))
        if not (is_finite := np.isfinite(peaks)).all():  # A huge sample overflows in the transform.
            self.context.non_finite.append(readouts.head[~is_finite])
        if not len(readouts := readouts.where(is_usable := is_finite & (peaks != 0))):
            return ()
        if self._blocks and readouts.data.shape[1:] != self._blocks[0].data.shape[1:]:
            raise FlowError("the number of coils changes during the scan; convert each measurement on its own")
        self._blocks.append(readouts)
        self._peaks.append(peaks[is_usable])
        self._held_bytes += readouts.data.nbytes + readouts.head.nbytes
        if self._held_bytes > self._checked_bytes + BLOCK_BYTES:
            require_memory(self._held_bytes, "sorting the samples")
            self._checked_bytes = self._held_bytes
        return ()

    def finish(self) -> Iterator[Scan]:
        held = HeldReadouts(self._blocks, np.concatenate([np.zeros(0, np.float32), *self._peaks]))
        self._require_image_data(held.peaks)
        head, context = joined_heads(block.head for block in self._blocks), self.context
        try:
            all_series = self._sorter.split_into_series(head, held.peaks)
        finally:  # ``--inspect`` shows these for a scan that cannot be sorted, too.
            context.skipped.update(self._sorter.skipped)
            context.notes += self._sorter.remarks.notes
            context.warnings += self._sorter.remarks.warnings

        # All series share one array, in which each has a span along N.
        positions, weights, bounds = np.full(len(head), -1), np.ones(len(head), np.float32), [0]
        described: list[tuple[Acquired, Remarks]] = []
        clock = clock_ticks(head)
        for whole in all_series:
            series, faults = self._without_faults(held, whole)
            weights[series.rows], breathing = self._without_breathing(held, series, head[series.rows[0]], clock)
            index, places = np.unique(series.index, return_inverse=True)
            positions[series.rows] = bounds[-1] + places
            bounds.append(bounds[-1] + len(index))
            repeats = np.bincount(places, weights[series.rows]).astype(np.float32)
            sampling = Sampling(series.shape, index, None if (repeats == 1).all() else repeats)
            described.append(self._describe(head, whole, sampling, faults, breathing))
        maps, maps_peak = self._given_maps([acquired for acquired, _ in described])
        peak = float(held.peaks[positions >= 0].max())
        samples = gather(self._blocks, positions, peak, weights)
        context.navigators = []
        for number, (acquired, remarks) in enumerate(described):
            yield Scan(samples[bounds[number] : bounds[number + 1]], maps[number], peak / maps_peak, acquired, remarks)

    def _require_image_data(self, peaks: np.ndarray) -> None:
        non_finite = sum(map(len, self.context.non_finite))
        self.context.skipped["non-finite"] += non_finite
        if non_finite > max(1, MAX_NON_FINITE_SHARE * (non_finite + len(peaks))) or (non_finite and not len(peaks)):
            raise FlowError(
                f"{non_finite} readouts hold non-finite samples (NaN or infinity); convert or export the scan again"
            )
        if not self._blocks and not self._blank_count:
            raise FlowError(
                "the scan holds no image data, only noise or adjustment readouts if any; convert the flow measurement "
                "(with siemens_to_ismrmrd, add -Z)"
            )
        if peaks.max(initial=0) <= np.finfo(np.float32).tiny:
            raise FlowError("the samples are all zero")
        if self._blank_count:
            self.context.skipped["all zero"] += self._blank_count
            self.context.notes.append(f"{self._blank_count} readouts of zeros were taken as not acquired")

    def _without_faults(self, held: HeldReadouts, series: SortedSeries) -> tuple[SortedSeries, Faults]:
        """Return the series without its faulty readouts. Those that never arrived, being non-finite, count too."""
        series, faults = without_faults(held, series)
        self.context.skipped["faulty"] += faults.left_out
        dropped = self.context.non_finite
        non_finite = int(series.owns(joined_heads(dropped)).sum()) if dropped else 0
        return series, Faults(faults.repaired, faults.left_out + non_finite)

    def _without_breathing(
        self, held: HeldReadouts, series: SortedSeries, head: np.void, clock: np.ndarray
    ) -> tuple[np.ndarray | float, Breathing]:
        """Return the weights of the series' readouts, of which ``head`` is one. ``clock`` is for all readouts."""
        if not self.context.settings.breathing:
            return 1.0, Breathing(reason="it is switched off")
        if self._sorter.is_real_time:
            return 1.0, Breathing(reason="real-time frames show the breathing as it was")
        tick_ms = self._sorter.tick_ms
        stamps = Stamps(clock[series.rows], tick_ms, self._sorter.cycle_ms or series.time_ms.max() + tick_ms)
        return compensate_breathing(held, series, stamps, head["read_dir"], self.context.navigators)

    def _describe(
        self, head: np.ndarray, series: SortedSeries, sampling: Sampling, faults: Faults, breathing: Breathing
    ) -> tuple[Acquired, Remarks]:
        """Return what is known of a series, and the remarks on it."""
        context, sorter = self.context, self._sorter
        warnings: list[str] = []
        frame_heads = head[central_rows(series)]
        voxel_mm = context.header.spaces()[1].voxel_mm
        geometry, has_orientation = placement(frame_heads[0], head[series.rows], voxel_mm, warnings.append)
        encoding = stated_encoding(context.header, context.settings, series.shape[0], geometry.axes, warnings.append)
        if encoding.problem and context.needs_encoding:
            raise FlowError(encoding.problem)
        times_ms, on_times = frame_times_ms(series.coordinates[1], series.time_ms, series.shape[1])
        inferred, on_frames = inferred_frames(sampling)
        reading = Reading(
            series=series.counters,
            fourier="mirrored" if context.is_mirrored else "standard",
            encoding_counter=sorter.encoding_counter,
            noise_whitened=False,
            slice_thickness_mm=geometry.voxel_mm[2],
            heartbeats=sorter.heartbeats,
            tick_ms=sorter.tick_ms,
            cycle_ms=sorter.cycle_ms,
            real_time=sorter.is_real_time,
            inferred_frames=inferred,
            bad_readouts=faults.repaired + faults.left_out,
            breathing=breathing,
        )
        remarks = Remarks() if has_orientation else Remarks.warning(NO_ORIENTATION, topic=Topic.ORIENTATION)
        remarks += Remarks(warnings=tuple(warnings)) + on_times + on_frames + faults.remarks(len(series.rows))
        remarks += breathing_remarks(breathing)
        if encoding.directions:
            remarks += coverage_remarks(times_ms, sorter.cycle_ms, is_real_time=sorter.is_real_time)
        acquired = Acquired(geometry, has_orientation, encoding, times_ms, frame_heads, sampling, reading, context.case)
        return acquired, remarks

    def _given_maps(self, described: Sequence[Acquired]) -> tuple[list[np.ndarray | None], float]:
        """Return each series' maps ``(C, Z, Y, X)`` from the settings or the case, over their peak, and that peak."""
        maps, case = self.context.settings.coil_maps, self.context.case
        if maps is None and case:
            maps = case.maps
        if maps is None:
            return [None] * len(described), 1.0
        if isinstance(maps, Path):
            with explained(f"cannot read the coil maps {maps.name} as .npy", OSError, ValueError):
                maps = np.lib.format.open_memmap(maps, mode="r")
        _, coils, readout = self._blocks[0].data.shape
        partitions, lines = described[0].sampling.shape[2:]
        # Slices follow one another along Z as they do in the result.
        heights = {each.series.get("slice"): each.geometry.height_mm for each in described}
        slices = sorted(heights, key=heights.__getitem__)
        shape = (coils, partitions * len(slices), lines, readout)
        if maps.shape != shape or maps.dtype.kind not in "cf":
            raise FlowError(
                f"the coil maps must be complex (C, Z, Y, X) = {shape}; got {maps.dtype} {maps.shape}. Correct them, "
                "or leave --coil-maps out"
            )
        if not 0 < (peak := float(np.abs(maps).max())) < math.inf:
            raise FlowError("the coil maps are all zero or hold non-finite values")
        parts = np.split(maps, len(slices), axis=1)
        return [
            np.ascontiguousarray(parts[slices.index(each.series.get("slice"))] / peak, np.complex64)
            for each in described
        ], peak
