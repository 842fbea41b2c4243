"""Gather readouts into one scan."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.geometry import Geometry, stated_axes
from flowinfer.runtime.limits import MAX_ENCODINGS, MAX_FRAMES, checked_spaces
from flowinfer.runtime.machine import require_memory
from flowinfer.runtime.readouts import TICK_MS, Readouts
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.steps.base import Acquired, Context, Scan, Step
from flowinfer.runtime.velocity import stated_encoding

SINGLE_COUNTERS = ("slice", "contrast", "repetition")


class Accumulate(Step):
    """Keep the acquired samples, averaging repeats, and settle the scan's sizes, geometry and velocity encoding."""

    takes, gives = Readouts, Scan
    settings = ("venc", "directions", "coil_maps")
    activity = "read"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._encoded, self._recon = checked_spaces(context.header)
        self._blocks: list[Readouts] = []
        self._peak = 0.0
        self._held_bytes = 0
        self._blank_count = 0

    def process(self, readouts: Readouts) -> Iterable[Scan]:
        # No receiver records exact zeros; they are the filling of a file that stores the whole grid.
        has_signal = np.asarray(readouts.data.any((1, 2)))
        self._blank_count += int(np.count_nonzero(~has_signal))
        if not len(readouts := readouts.where(has_signal)):
            return ()
        first = self._blocks[0] if self._blocks else readouts
        if readouts.data.shape[1:] != first.data.shape[1:]:
            raise FlowError("the number of coils changes during the scan")
        counters = readouts.head["idx"]
        for name in SINGLE_COUNTERS:
            if (counters[name] != first.head["idx"][name][0]).any():
                raise FlowError(
                    f"the scan has more than one {name}, which is not supported; split it into one scan each"
                )
        if counters["set"].max() >= MAX_ENCODINGS or counters["phase"].max() >= MAX_FRAMES:
            raise FlowError(f"the scan has more than the limit of {MAX_ENCODINGS} encodings or {MAX_FRAMES} frames")
        self._peak = max(self._peak, float(np.abs(readouts.data.view(np.float32)).max()))
        self._blocks.append(readouts)
        self._held_bytes += readouts.data.nbytes + readouts.head.nbytes
        require_memory(self._held_bytes, "sorting the samples")
        return ()

    def finish(self) -> Iterator[Scan]:
        if not self._blocks and not self._blank_count:
            raise FlowError("the scan holds no image data, only noise or adjustment readouts if any")
        if not np.finfo(np.float32).tiny < self._peak < math.inf:
            raise FlowError("the samples are all zero, or too large for single precision")
        if self._blank_count:
            self.context.notes.append(f"{self._blank_count} readouts of zeros were taken as not acquired")
        head = np.concatenate([block.head for block in self._blocks])
        (kz, inside_z), (ky, inside_y) = self._grid_index(head, 2), self._grid_index(head, 1)
        inside = inside_z & inside_y
        if inside.mean() < 0.75:
            raise FlowError("many readouts lie outside the header's encoded matrix; check its matrixSize and centre")
        if not inside.all():
            self.context.notes.append(f"{np.count_nonzero(~inside)} readouts outside the encoded matrix were left out")

        encoding, frame = head["idx"]["set"], head["idx"]["phase"]
        encodings, frames = self._count_images(encoding[inside], frame[inside])
        shape = (encodings, frames, self._encoded.matrix[2], self._encoded.matrix[1])
        flat = np.ravel_multi_index((encoding, frame, kz, ky), shape)
        sampling = Sampling(shape, np.unique(flat[inside]))
        distance = np.hypot(kz - shape[2] // 2, ky - shape[3] // 2) + ~inside * sum(shape)
        acquired = self._describe(head, distance, encodings)

        maps, maps_peak = self._user_maps(sampling)
        samples = self._gather(np.where(inside, np.searchsorted(sampling.index, flat), -1), len(sampling.index))
        yield Scan(samples, sampling, maps, self._peak / maps_peak, acquired)

    def _grid_index(self, head: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Each readout's index along ky (``axis`` 1) or kz (2), and whether it lies in the matrix."""
        size = self._encoded.matrix[axis]
        centre = self.context.header.limit(f"kspace_encoding_step_{axis}", "center")
        offset = head["idx"][f"kspace_encode_step_{axis}"].astype(np.int64) - (size // 2 if centre is None else centre)
        inside = (offset >= -(size // 2)) & (offset < size - size // 2)
        return (size // 2 + (-offset if self.context.is_mirrored else offset)) % size, inside

    def _count_images(self, encoding: np.ndarray, frame: np.ndarray) -> tuple[int, int]:
        """The numbers of encodings and frames. Each pair of them must have data, or its velocity would be made up."""
        header = self.context.header
        encodings = max(int(encoding.max()), header.limit("set", "maximum") or 0) + 1
        frames = int(frame.max()) + 1
        present = np.zeros((min(encodings, MAX_ENCODINGS + 1), frames), bool)
        present[encoding, frame] = True
        if not present.any(1).all():
            raise FlowError(
                f"encoding (set) {present.any(1).argmin()} of {encodings} has no data; the scan is incomplete"
            )
        if not present.all():
            empty_encoding, empty_frame = np.argwhere(~present)[0]
            raise FlowError(f"frame {empty_frame} has no data for encoding {empty_encoding}; the scan is incomplete")
        if frames < (stated := (header.limit("phase", "maximum") or 0) + 1):
            self.context.warnings.append(f"the header states {stated} frames, but only the first {frames} have data")
        return encodings, frames

    def _describe(self, head: np.ndarray, distance: np.ndarray, encodings: int) -> Acquired:
        """``distance`` is that of each readout from the centre of k-space."""
        context, frame = self.context, head["idx"]["phase"]
        order = np.lexsort((distance, frame))
        frame_heads = head[order[np.unique(frame[order], return_index=True)[1]]]
        axes, centre_mm = stated_axes(frame_heads[0]), frame_heads[0]["position"].astype(np.float64)
        if not np.isfinite(centre_mm).all():
            raise FlowError("the readouts' position is not finite; the file is damaged")
        if axes is None:
            context.warnings.append(
                "the readouts state no orientation, so the affine does not place the images in the patient"
            )
        geometry = Geometry(self._recon.voxel_mm, np.eye(3) if axes is None else axes, centre_mm)
        encoding = stated_encoding(context.header, context.settings, encodings, context.warnings.append)
        encoding.vectors(axes)  # Refuses unusable directions before the solver has spent its time.
        times_ms = TICK_MS * np.bincount(frame, head["physiology_time_stamp"][:, 0]) / np.bincount(frame)
        return Acquired(geometry, axes is not None, encoding, times_ms, frame_heads)

    def _gather(self, positions: np.ndarray, count: int) -> np.ndarray:
        """``(X, N, C)`` with a peak of 1. ``positions`` is each readout's place along N, or -1 to leave it out."""
        _, coils, readout = self._blocks[0].data.shape
        samples = np.zeros((readout, count, coils), np.complex64)
        repeats = np.bincount(positions[positions >= 0]).astype(np.float32)
        stop = len(positions)
        while self._blocks:  # Each block is freed as it is copied.
            block = self._blocks.pop()
            stop -= len(block)
            places = positions[stop : stop + len(block)]
            places, data = places[places >= 0], block.where(places >= 0).data
            data = data / np.float32(self._peak)
            if (repeats[places] == 1).all():
                samples[:, places] = data.transpose(2, 0, 1)
            else:
                for place, values in zip(places, data, strict=True):
                    samples[:, place] += values.T / repeats[place]
        return samples

    def _user_maps(self, sampling: Sampling) -> tuple[np.ndarray | None, float]:
        """The maps ``(X, C, Z, Y)`` of the settings, divided by their peak, and that peak."""
        maps = self.context.settings.coil_maps
        if maps is None:
            return None, 1.0
        if isinstance(maps, Path):
            with explained(f"cannot read the coil maps {maps.name} as .npy", OSError, ValueError):
                maps = np.lib.format.open_memmap(maps, mode="r")
        _, coils, readout = self._blocks[0].data.shape
        shape = (coils, *sampling.shape[2:], readout)
        if maps.shape != shape or maps.dtype.kind not in "cf":
            raise FlowError(f"the coil maps must be complex (C, Z, Y, X) = {shape}; got {maps.dtype} {maps.shape}")
        if not 0 < (peak := float(np.abs(maps).max())) < math.inf:
            raise FlowError("the coil maps are all zero or hold non-finite values")
        return np.ascontiguousarray(np.moveaxis(maps, 3, 0) / peak, np.complex64), peak
