"""Centred, orthonormal Fourier transforms: index ``n // 2`` is the origin in both domains."""

from collections.abc import Sequence

import numpy as np
import scipy.fft

TINY = 1e-30
"""Floor for denominators that are zero in empty planes."""


def to_kspace(image: np.ndarray, axes: Sequence[int] = (-2, -1)) -> np.ndarray:
    shifted = scipy.fft.ifftshift(image, axes)
    return scipy.fft.fftshift(scipy.fft.fftn(shifted, axes=axes, norm="ortho", overwrite_x=True), axes)


def to_image(kspace: np.ndarray, axes: Sequence[int] = (-2, -1)) -> np.ndarray:
    shifted = scipy.fft.ifftshift(kspace, axes)
    return scipy.fft.fftshift(scipy.fft.ifftn(shifted, axes=axes, norm="ortho", overwrite_x=True), axes)


def resize_centred(array: np.ndarray, sizes: Sequence[int], axes: Sequence[int] = (-2, -1)) -> np.ndarray:
    """Crop or zero-pad ``axes`` to ``sizes``, keeping the origin on the origin. A pure crop is a view."""
    crop, pad = [slice(None)] * array.ndim, [(0, 0)] * array.ndim
    for size, axis in zip(sizes, axes, strict=True):
        offset = array.shape[axis] // 2 - size // 2
        if size <= array.shape[axis]:
            crop[axis] = slice(offset, offset + size)
        else:
            pad[axis] = (-offset, size - array.shape[axis] + offset)
    cropped = array[tuple(crop)]
    return np.pad(cropped, pad) if np.any(pad) else cropped


def unit_phase(values: np.ndarray) -> np.ndarray:
    """``exp(i arg(values))``, which is 1 where ``values`` is 0."""
    return np.exp(1j * np.angle(values))
