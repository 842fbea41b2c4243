"""Gather readouts into scans."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from flowinfer.runtime.data.geometry import Geometry, stated_axes
from flowinfer.runtime.data.readouts import BLOCK_BYTES, Readouts, joined_heads
from flowinfer.runtime.data.records import Reading
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Acquired, Scan
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.sorting.counters import SortedSeries, Sorter
from flowinfer.runtime.sorting.stated_encoding import stated_encoding
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.runtime.system.machine import require_memory


class Accumulate(Step):
    """Keep the acquired samples, averaging repeats, and settle each series' sizes, geometry and velocity encoding."""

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
    )
    activity = "read"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._blocks: list[Readouts] = []
        self._peaks: list[np.ndarray] = []
        self._held_bytes = self._checked_bytes = self._blank_count = 0

    def process(self, readouts: Readouts) -> Iterable[Scan]:
        peaks = np.abs(readouts.data.view(np.float32)).max((1, 2), initial=0)
        # No receiver records exact zeros; they are the filling of a file that stores the whole grid.
        has_signal = peaks != 0
        self._blank_count += int(np.count_nonzero(~has_signal))
        if not len(readouts := readouts.where(has_signal)):
            return ()
        if self._blocks and readouts.data.shape[1:] != self._blocks[0].data.shape[1:]:
            raise FlowError("the number of coils changes during the scan; convert each measurement on its own")
        self._blocks.append(readouts)
        self._peaks.append(peaks[has_signal])
        self._held_bytes += readouts.data.nbytes + readouts.head.nbytes
        if self._held_bytes > self._checked_bytes + BLOCK_BYTES:
            require_memory(self._held_bytes, "sorting the samples")
            self._checked_bytes = self._held_bytes
        return ()

    def finish(self) -> Iterator[Scan]:
        if not self._blocks and not self._blank_count:
            raise FlowError(
                "the scan holds no image data, only noise or adjustment readouts if any; convert the flow measurement "
                "(with siemens_to_ismrmrd, add -Z)"
            )
        peaks = np.concatenate([np.zeros(0, np.float32), *self._peaks])
        if not np.finfo(np.float32).tiny < (peak := float(peaks.max(initial=0))) < math.inf:
            raise FlowError("the samples are all zero, or too large for single precision")
        if self._blank_count:
            self.context.skipped["all zero"] += self._blank_count
            self.context.notes.append(f"{self._blank_count} readouts of zeros were taken as not acquired")
        head = joined_heads(block.head for block in self._blocks)
        sorter = Sorter(self.context.header, self.context.settings, is_mirrored=self.context.is_mirrored)
        try:
            all_series = sorter.split_into_series(head, peaks)
        finally:  # ``--inspect`` shows these for a scan that cannot be sorted, too.
            self.context.skipped.update(sorter.skipped)
            self.context.notes += sorter.notes
            self.context.warnings += sorter.warnings

        # All series share one array, in which each has a span along N.
        positions, bounds = np.full(len(head), -1), [0]
        described: list[tuple[Acquired, list[str]]] = []
        for series in all_series:
            index, places = np.unique(np.ravel_multi_index(series.coordinates, series.shape), return_inverse=True)
            positions[series.rows] = bounds[-1] + places
            bounds.append(bounds[-1] + len(index))
            described.append(self._describe(head, series, Sampling(series.shape, index), sorter))
        maps, maps_peak = self._given_maps([acquired for acquired, _ in described])
        samples = gather(self._blocks, positions, peak)
        for number, (acquired, warnings) in enumerate(described):
            own_samples = samples[bounds[number] : bounds[number + 1]]
            yield Scan(own_samples, maps[number], peak / maps_peak, acquired).warned(*warnings)

    def _describe(
        self, head: np.ndarray, series: SortedSeries, sampling: Sampling, sorter: Sorter
    ) -> tuple[Acquired, list[str]]:
        """Return what is known of a series, and the warnings about it."""
        context, warnings = self.context, []
        frame_heads = head[_central_rows(series)]
        axes, centre_mm = stated_axes(frame_heads[0]), frame_heads[0]["position"].astype(np.float64)
        if not np.isfinite(centre_mm).all():
            raise FlowError("the readouts' position is not finite; the file is damaged")
        if axes is None:
            warnings.append("the readouts state no orientation, so the affine does not place the images in the patient")
        geometry = Geometry(context.header.spaces()[1].voxel_mm, np.eye(3) if axes is None else axes, centre_mm)
        encoding = stated_encoding(context.header, context.settings, series.shape[0], geometry.axes, warnings.append)
        if encoding.problem and context.needs_encoding:
            raise FlowError(encoding.problem)
        frame = series.coordinates[1]
        reading = Reading(
            series=series.counters,
            fourier="mirrored" if context.is_mirrored else "standard",
            encoding_counter=sorter.encoding_counter,
            noise_whitened=False,
            slice_thickness_mm=geometry.voxel_mm[2],
            heartbeats=sorter.heartbeats,
        )
        acquired = Acquired(
            geometry=geometry,
            has_orientation=axes is not None,
            encoding=encoding,
            times_ms=np.bincount(frame, series.time_ms) / np.bincount(frame),
            frame_heads=frame_heads,
            sampling=sampling,
            reading=reading,
            case=context.case,
        )
        return acquired, warnings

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


def _central_rows(series: SortedSeries) -> np.ndarray:
    """Return the row ``(T,)`` of each frame's readout that lies nearest to the centre of k-space."""
    _, frame, kz, ky = series.coordinates
    distance = np.hypot(kz - series.shape[2] // 2, ky - series.shape[3] // 2)
    by_frame_then_distance = np.lexsort((distance, frame))
    firsts = np.unique(frame[by_frame_then_distance], return_index=True)[1]
    return series.rows[by_frame_then_distance[firsts]]


def gather(blocks: list[Readouts], positions: np.ndarray, unit: float) -> np.ndarray:
    """Return the samples ``(N, C, X)`` divided by ``unit``, with repeated readouts averaged.

    ``positions`` is each readout's place along N, or -1 to leave it out. ``blocks`` is emptied, so that each is freed
    as it is copied.
    """
    _, coils, readout = blocks[0].data.shape
    repeats = np.bincount(positions[positions >= 0]).astype(np.float32)
    samples = np.zeros((len(repeats), coils, readout), np.complex64)
    stop = len(positions)
    while blocks:
        block = blocks.pop()
        stop -= len(block)
        places = positions[stop : stop + len(block)]
        places, data = places[places >= 0], block.where(places >= 0).data
        data = (data.view(np.float32) / np.float32(unit)).view(np.complex64)
        if (repeats[places] == 1).all():
            samples[places] = data
        else:
            for place, values in zip(places, data / repeats[places, None, None], strict=True):
                samples[place] += values
    return samples
