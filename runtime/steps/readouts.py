"""Steps that work on readouts while they arrive."""

import math
from collections.abc import Iterator

import ismrmrd
import numpy as np

from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.fourier import resize_centred, to_image
from flowinfer.runtime.limits import MAX_COILS, checked_spaces
from flowinfer.runtime.readouts import Readouts
from flowinfer.runtime.steps.base import Context, Step

NOT_IMAGE_DATA = (
    ismrmrd.ACQ_IS_NOISE_MEASUREMENT,
    ismrmrd.ACQ_IS_NAVIGATION_DATA,
    ismrmrd.ACQ_IS_PHASECORR_DATA,
    ismrmrd.ACQ_IS_HPFEEDBACK_DATA,
    ismrmrd.ACQ_IS_DUMMYSCAN_DATA,
    ismrmrd.ACQ_IS_RTFEEDBACK_DATA,
    ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA,
    ismrmrd.ACQ_IS_PHASE_STABILIZATION_REFERENCE,
    ismrmrd.ACQ_IS_PHASE_STABILIZATION,
)


class ReadoutStep(Step):
    takes = gives = Readouts
    activity = "read"


def _require_usable(readouts: Readouts) -> None:
    _, coils, samples = readouts.data.shape
    if not 1 <= coils <= MAX_COILS or not samples:
        raise FlowError(
            f"a readout has {coils} coils and {samples} samples; it needs samples and 1 to {MAX_COILS} coils"
        )
    if not np.isfinite(readouts.data.view(np.float32)).all():
        raise FlowError("the raw data holds non-finite samples (NaN or infinity); convert or export it again")


class CollectNoise(ReadoutStep):
    """Measure the coils' noise covariance from noise readouts, wherever in the scan they come."""

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        if len(noise := readouts.where(readouts.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT))):
            _require_usable(noise)
            coils = noise.data.shape[1]
            values = noise.data.swapaxes(0, 1).reshape(coils, -1).astype(np.complex128)
            self.context.noise[coils] = self.context.noise.get(coils, 0) + values @ values.conj().T
        yield readouts


class SelectImageReadouts(ReadoutStep):
    """Drop readouts that are not image data, and refuse those that cannot be reconstructed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        trajectory = context.header.text("encoding/trajectory")
        if trajectory.lower() not in ("cartesian", ""):
            raise FlowError(f"the trajectory is {quoted(trajectory)}; only Cartesian scans can be reconstructed")
        self._has_separate_reference = context.header.text("encoding/parallelImaging/calibrationMode") in (
            "separate",
            "external",
        )

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        skip = readouts.flagged(*NOT_IMAGE_DATA)
        other_space = readouts.head["encoding_space_ref"] != 0
        reference_only = readouts.flagged(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
        reference_only &= ~readouts.flagged(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)
        skip |= reference_only & (other_space | self._has_separate_reference)
        if (other_space & ~skip).any():
            raise FlowError("the image data lies in more than one encoding space, which is not supported")
        if not len(readouts := readouts.where(~skip)):
            return
        if readouts.head["trajectory_dimensions"].any():
            raise FlowError("the readouts carry a trajectory; only Cartesian scans can be reconstructed")
        _require_usable(readouts)
        yield readouts


class TransformReadouts(ReadoutStep):
    """Take each readout to image space on the reconSpace grid, which removes oversampling."""

    settings = ("fourier",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._encoded, self._recon = checked_spaces(context.header)
        self._sign = -1 if context.is_mirrored else 1
        context.attributes["fourier"] = "mirrored" if context.is_mirrored else "standard"

    def process(self, readouts: Readouts) -> Iterator[Readouts]:
        head = readouts.head
        layouts = np.stack(
            [
                head["center_sample"],
                head["discard_pre"],
                head["discard_post"],
                readouts.flagged(ismrmrd.ACQ_IS_REVERSE),
            ],
            1,
        )
        for layout in np.unique(layouts, axis=0):
            alike = readouts.where((layouts == layout).all(1))
            yield Readouts(alike.head, self._transform(alike.data, *layout.tolist()))

    def _transform(
        self, data: np.ndarray, centre: int, discard_pre: int, discard_post: int, is_reversed: int
    ) -> np.ndarray:
        """``(n, C, samples)`` to ``(n, C, X)``."""
        samples = data.shape[2]
        if not 0 < centre < samples:  # The producer has not stated it.
            centre = samples // 2
        kept = np.arange(discard_pre, samples - discard_post)
        if not len(kept):
            raise FlowError("discard_pre and discard_post leave no sample of a readout")
        size = self._grid_size(2 * max(centre - discard_pre, samples - discard_post - centre), len(kept))
        if size > 16 * len(kept):
            raise FlowError(f"a readout of {len(kept)} samples does not fit the header's matrix of {size}")
        offsets = (kept - centre) * (-self._sign if is_reversed else self._sign)
        # On an even grid, +size/2 is the same frequency as -size/2; it is used where that one is absent.
        inside = (2 * np.abs(offsets) <= size) & ~((2 * offsets == size) & (2 * offsets.min() <= -size))
        grid = np.zeros((*data.shape[:2], size), np.complex64)
        grid[..., (offsets[inside] + size // 2) % size] = data[..., kept[inside]]
        return np.ascontiguousarray(resize_centred(to_image(grid, (-1,)), self._recon.matrix[:1], (-1,)))

    def _grid_size(self, symmetric_length: int, length: int) -> int:
        """Points across the field of view that the samples really cover, at the reconSpace voxel size.

        OpenRecon's headers omit the oversampling, and Gadgetron removes it without changing the header.
        """
        stated, fov_mm = self._encoded.matrix[0], self._encoded.fov_mm[0]
        if length > 1.25 * stated and symmetric_length > 1.5 * stated:
            fov_mm *= 2
        elif symmetric_length < 0.6 * stated and fov_mm > 1.9 * self._recon.fov_mm[0]:
            fov_mm /= 2
        return max(1, math.floor(fov_mm / self._recon.voxel_mm[0] + 0.5))
