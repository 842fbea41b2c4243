"""Readouts, however they were stored, on one grid and in image space."""

import math
from collections.abc import Callable, Iterator

import ismrmrd
import numpy as np
import scipy.fft

from flowinfer.runtime.data.header import Space
from flowinfer.runtime.data.readouts import Readouts
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.machine import core_count

GridSize = Callable[[int, int], int]
"""It maps a readout's length as a symmetric echo, and its real length, to the points across its field of view."""
LONGER_THAN_STATED = 1.1
"""A readout may be this many times the header's matrix from rounding and spare samples alone."""
TWICE_STATED, HALF_STATED = 1.5, 0.6
"""Beyond these multiples of the header's matrix, a symmetric readout is taken to have twice or half its length."""
OVERSAMPLED_FOV = 1.9
"""An encoded field of view of this many times the final one is twofold oversampling, allowing for rounding."""
MAX_ZERO_FILLING = 16


def in_image_space(readouts: Readouts, grid_size: GridSize, width: int, is_mirrored: bool) -> Iterator[Readouts]:
    """Yield blocks of ``(n, C, width)``, one for each layout of samples."""
    head = readouts.head
    is_reversed = readouts.flagged(ismrmrd.ACQ_IS_REVERSE) != is_mirrored
    layouts = np.stack([head["center_sample"], head["discard_pre"], head["discard_post"], is_reversed], 1)
    # Four numbers of 16 bits make one of 64, which is much quicker to compare than rows are.
    codes = layouts.view(np.uint64)[:, 0]
    for first in np.unique(codes, return_index=True)[1]:
        alike = readouts.where(codes == codes[first])
        yield Readouts(alike.head, _transform(alike.data, grid_size, width, *layouts[first].tolist()))


@np.errstate(over="ignore", invalid="ignore")  # A readout that overflows is left out later.
def _transform(
    data: np.ndarray,
    grid_size: GridSize,
    width: int,
    centre: int,
    discard_pre: int,
    discard_post: int,
    is_reversed: int,
) -> np.ndarray:
    samples = data.shape[2]
    if not 0 < centre < samples:  # The producer has not stated it.
        centre = samples // 2
    first, stop = discard_pre, samples - discard_post
    if first >= stop:
        raise FlowError("discard_pre and discard_post leave no sample of a readout")
    size = grid_size(2 * max(centre - first, stop - centre), stop - first)
    # At most one period is kept: on an even grid +size/2 is the same frequency as -size/2.
    first = max(first, centre - size // 2)
    stop = min(stop, first + size, centre + size // 2 + 1)
    # The transform starts at the first sample and is not shifted; a phase ramp and the cut make up for both.
    sign = -1 if is_reversed else 1
    transform = scipy.fft.fft if is_reversed else scipy.fft.ifft
    image = transform(data[..., first:stop], size, norm="ortho", workers=core_count())
    below, above = min(width // 2, size // 2), min(width - width // 2, size - size // 2)
    ramp = np.exp(2j * np.pi * sign * (first - centre) * np.arange(-below, above) / size).astype(np.complex64)
    centred = np.zeros((*data.shape[:2], width), np.complex64)
    np.multiply(image[..., size - below :], ramp[:below], out=centred[..., width // 2 - below : width // 2])
    np.multiply(image[..., :above], ramp[below:], out=centred[..., width // 2 : width // 2 + above])
    return centred


def image_grid_size(encoded: Space, recon: Space, symmetric_length: int, length: int) -> int:
    """Return the number of points across the field of view that the samples cover, at the reconSpace voxel size.

    OpenRecon's headers omit the oversampling, and Gadgetron removes it without changing the header.
    """
    stated, fov_mm = encoded.matrix[0], encoded.fov_mm[0]
    if length > LONGER_THAN_STATED * stated and symmetric_length > TWICE_STATED * stated:
        fov_mm *= 2
    elif symmetric_length < HALF_STATED * stated and fov_mm > OVERSAMPLED_FOV * recon.fov_mm[0]:
        fov_mm /= 2
    size = max(1, math.floor(fov_mm / recon.voxel_mm[0] + 0.5))
    if size > MAX_ZERO_FILLING * length:
        raise FlowError(f"a readout of {length} samples does not fit the header's matrix of {size}; check its sizes")
    return size
