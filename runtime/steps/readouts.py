"""Steps that work on readouts while they arrive."""

from collections.abc import Iterator

import ismrmrd
import numpy as np

from flowinfer.runtime.data.limits import MAX_COILS
from flowinfer.runtime.data.readouts import BLOCK_BYTES, NOT_IMAGE_DATA, Readouts
from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.readers.measurements import noise_readouts
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.runtime.sorting.readout_grid import image_grid_size, in_image_space
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.runtime.system.machine import require_memory

ONLY_CARTESIAN = "only Cartesian scans can be reconstructed, so use a tool that grids"
NAVIGATORS = (ismrmrd.ACQ_IS_NAVIGATION_DATA, ismrmrd.ACQ_IS_RTFEEDBACK_DATA)
"""Siemens marks its respiratory navigators as feedback."""


class ReadoutStep(Step):
    takes = gives = Readouts
    activity = "read"


def _require_usable(readouts: Readouts) -> None:
    _, coils, samples = readouts.data.shape
    if not 1 <= coils <= MAX_COILS or not samples:
        raise FlowError(
            f"a readout has {coils} coils and {samples} samples; it needs samples and 1 to {MAX_COILS} coils"
        )


class CollectNoise(ReadoutStep):
    """Measure the coils' noise covariance from noise readouts, wherever in the scan they come."""

    settings = ("noise_scan",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if path := context.settings.noise_scan:
            try:
                with open_scan(path) as scan:
                    for noise in noise_readouts(scan):
                        self._add(noise)
            except FlowError as error:
                raise FlowError(f"in the noise scan: {error}") from error
            if not context.noise:
                raise FlowError("the file of --noise-scan holds no noise readouts; name the adjustment scan's file")

    def _add(self, noise: Readouts) -> None:
        _require_usable(noise)
        if not len(noise := noise.where(noise.are_finite())):
            return
        coils = noise.data.shape[1]
        values = noise.data.swapaxes(0, 1).reshape(coils, -1).astype(np.complex128)
        self.context.noise[coils] = self.context.noise.get(coils, 0) + values @ values.conj().T

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        if len(noise := readouts.where(readouts.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT))):
            self._add(noise)
        yield readouts


class SelectImageReadouts(ReadoutStep):
    """Drop readouts that are not image data or not finite, and set navigators and separate reference lines aside."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        trajectory = context.header.text("encoding/trajectory")
        if trajectory.lower() not in ("cartesian", ""):
            raise FlowError(f"the trajectory is {quoted(trajectory)}; {ONLY_CARTESIAN}")
        self._reference: list[Readouts] = []
        self._image_shapes: set[tuple[int, ...]] = set()
        self._unchecked_bytes = 0

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        if readouts.flagged(*NOT_IMAGE_DATA).any():
            self._keep_navigators(readouts)
            for flag, kind in NOT_IMAGE_DATA.items():
                is_kind = readouts.flagged(flag)
                self.context.skipped[kind] += int(is_kind.sum())
                readouts = readouts.where(~is_kind)
        if not len(readouts):
            return
        if readouts.head["trajectory_dimensions"].any():
            raise FlowError(f"the readouts carry a trajectory; {ONLY_CARTESIAN}")
        _require_usable(readouts)
        if not (is_finite := readouts.are_finite()).all():
            self.context.non_finite.append(readouts.head[~is_finite])
            readouts = readouts.where(is_finite)
        is_reference = readouts.flagged(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
        is_reference &= ~readouts.flagged(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)
        if is_reference.any():
            self._reference.append(readouts.where(is_reference))
        if len(readouts := readouts.where(~is_reference)):
            if readouts.head["encoding_space_ref"].any():
                raise FlowError("the image data lies in more than one encoding space; convert each into its own file")
            self._image_shapes.add(readouts.data.shape[1:])
            yield readouts

    def _keep_navigators(self, readouts: Readouts) -> None:
        is_navigator = readouts.flagged(*NAVIGATORS) & ~readouts.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
        if not self.context.settings.breathing or not is_navigator.any() or not readouts.data.size:
            return
        navigators = readouts.where(is_navigator & readouts.are_finite())
        self._unchecked_bytes += navigators.data.nbytes + navigators.head.nbytes
        if self._unchecked_bytes > BLOCK_BYTES:
            require_memory(self._unchecked_bytes, "keeping the navigator readouts")
            self._unchecked_bytes = 0
        self.context.navigators.append(navigators)

    def finish(self) -> Iterator[Readouts]:
        """Reference lines are image data too where they are like it, which only the whole scan shows."""
        mode = self.context.header.text("encoding/parallelImaging/calibrationMode").lower()
        for block in self._reference:
            is_alike = block.data.shape[1:] in self._image_shapes and not block.head["encoding_space_ref"].any()
            if is_alike and mode not in ("separate", "external"):
                yield block
            else:
                self.context.reference.append(block)
                self.context.skipped["separate reference"] += len(block)


class TransformReadouts(ReadoutStep):
    """Take each readout to image space on the reconSpace grid, which removes oversampling."""

    settings = ("fourier",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._encoded, self._recon = context.header.spaces()
        self._is_mirrored, self._size = context.is_mirrored, 0

    def _grid_size(self, symmetric_length: int, length: int) -> int:
        self._size = image_grid_size(self._encoded, self._recon, symmetric_length, length)
        return self._size

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        return in_image_space(readouts, self._grid_size, self._recon.matrix[0], self._is_mirrored)

    def finish(self) -> tuple[()]:
        """Separate reference lines are shorter, but have the image data's field of view."""
        blocks, width = self.context.reference, self._recon.matrix[0]
        self.context.reference = []
        if self._size:  # Otherwise no image data has come.
            for block in blocks:
                self.context.reference += in_image_space(block, lambda *_: self._size, width, self._is_mirrored)
        return ()
