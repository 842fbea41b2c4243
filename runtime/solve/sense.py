"""The forward model ``A x = M F (S x)`` in NumPy, and its least squares (Pruessmann et al., MRM 1999 and 2001).

The readout is already in image space. Images are ``(..., Z, Y, X)``, coil maps ``(C, Z, Y, X)``, samples ``(N, C, X)``
and gridded k-space ``(..., Z, Y, C, X)``.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling

CONVERGED = 1e-10
"""Conjugate gradients leave a plane alone once its squared residual has fallen to this share, which is rounding."""


@lru_cache(maxsize=64)
def dft_matrix(points: int, voxels: int, period: int, dtype: np.dtype) -> np.ndarray:
    """Return the centred transform ``(points, voxels)``. Voxels that lie a ``period`` apart fold onto one another."""
    cycles = np.outer(np.arange(points) - points // 2, np.arange(voxels) - voxels // 2) % period / period
    return (np.exp(-2j * np.pi * cycles) / np.sqrt(period)).astype(dtype)


class Sense:
    """The operator for one set of maps.

    ``plane`` is the size ``(Z, Y)`` of k-space. Maps that are wider than that describe a body that folds over.

    Within this class Z is the first axis of a volume and Y the last, so that each transform is one matrix product.
    At these sizes that is faster than an FFT, and it folds and centres at no cost.
    """

    def __init__(self, maps: np.ndarray, plane: tuple[int, ...] | None = None) -> None:
        self._maps = np.ascontiguousarray(maps.transpose(1, 0, 3, 2), np.result_type(maps, np.complex64))
        self._conjugate_maps = self._maps.conj()
        self._along_z, self._along_y = (
            dft_matrix(points, voxels, points, self._maps.dtype)
            for points, voxels in zip(plane or maps.shape[1:3], maps.shape[1:3], strict=True)
        )

    def forward(self, images: np.ndarray, sampling: Sampling) -> np.ndarray:
        """Map ``(V, T, Z, Y, X)`` to ``(N, C, X)``. With ``T = 1`` the image stands for every frame."""
        _, coils, readout, _ = self._maps.shape
        samples = np.empty((len(sampling.index), coils, readout), np.result_type(images, self._maps))
        is_still = images.shape[1] == 1
        for image, span, kz, ky in _parts(sampling, is_still=is_still):
            if is_still:
                samples[span] = self._expand(_y_last(images[image]))[kz, :, :, ky]
            elif len(kz):
                samples[span] = self._sampled(_y_last(images[image]), kz, ky, sampling.slots[span])
        return samples

    def _sampled(self, image: np.ndarray, kz: np.ndarray, ky: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Map ``(Z, X, Y)`` to one frame's samples ``(n, C, X)``, and compute no other points of k-space."""
        rows, row = np.unique(kz, return_inverse=True)
        hybrid = _along_first(self._along_z[rows], image[:, None] * self._maps)
        lines = np.zeros((len(rows), slots.max() + 1), np.intp)
        lines[row, slots] = ky
        kspace = self._along_y[lines] @ hybrid.reshape(len(rows), -1, image.shape[2]).swapaxes(1, 2)
        return kspace[row, slots].reshape(len(kz), *hybrid.shape[1:3])

    def adjoint(self, samples: np.ndarray, sampling: Sampling) -> np.ndarray:
        """Map ``(N, C, X)`` to ``(V, T, Z, Y, X)``."""
        partitions, coils, readout, lines = self._maps.shape
        images = np.empty((*sampling.shape[:2], partitions, lines, readout), samples.dtype)
        for image, span, kz, ky in _parts(sampling, is_still=False):
            kspace = np.zeros((sampling.shape[2], coils, readout, sampling.shape[3]), samples.dtype)
            kspace[kz, :, :, ky] = samples[span]
            images[image] = self._combine(kspace).swapaxes(1, 2)
        return images

    def expand(self, image: np.ndarray) -> np.ndarray:
        """Map one image ``(Z, Y, X)`` to gridded k-space ``(Z, Y, C, X)``."""
        return self._expand(_y_last(image)).transpose(0, 3, 1, 2)

    def combine(self, kspace: np.ndarray) -> np.ndarray:
        """Map gridded k-space ``(Z, Y, C, X)`` to one image ``(Z, Y, X)``. This is the adjoint of ``expand``."""
        return self._combine(np.ascontiguousarray(kspace.transpose(0, 2, 3, 1))).swapaxes(1, 2)

    def coil_images(self, kspace: np.ndarray) -> np.ndarray:
        """Map gridded k-space ``(Z, Y, C, X)`` to the image of each coil, ``(C, Z, Y, X)``."""
        return self._to_coil_images(np.ascontiguousarray(kspace.transpose(0, 2, 3, 1))).transpose(1, 0, 3, 2)

    def filtered(self, coil_images: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Multiply the k-space of ``coil_images (C, Z, Y, X)`` by ``weights (Z, Y)``."""
        kspace = _transformed(np.ascontiguousarray(coil_images.transpose(1, 0, 3, 2)), self._along_z, self._along_y.T)
        kspace *= weights[:, None, None]
        return self._to_coil_images(kspace).transpose(1, 0, 3, 2)

    def solve(
        self, back_projection: np.ndarray, weights: np.ndarray, *, start: np.ndarray, damping: float, steps: int
    ) -> np.ndarray:
        """Run conjugate gradients on ``|A x - y|_W^2 + damping |x - start|^2``, for each readout position on its own.

        ``back_projection`` is ``A^H W y`` and, like ``start``, ``(Z, Y, X)``. ``weights`` is ``(Z, Y)``.
        """
        convolutions, back_along_z = self._convolutions(weights), self._along_z.conj().T

        def normal(image: np.ndarray) -> np.ndarray:
            hybrid = _along_first(self._along_z, image[:, None] * self._maps)
            hybrid = (hybrid.reshape(len(hybrid), -1, image.shape[2]) @ convolutions).reshape(hybrid.shape)
            return self._sum_over_coils(_along_first(back_along_z, hybrid))

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.vecdot(left, right).real.sum(0)[:, None]

        image, residual = _y_last(start), _y_last(back_projection)
        if image.any():
            residual = residual - normal(image)
        direction, energy = residual, dot(residual, residual)
        converged = CONVERGED * energy
        for _ in range(steps):
            active = energy > converged
            if not active.any():
                break
            curved = normal(direction) + damping * direction
            step = active * energy / np.maximum(dot(direction, curved), TINY)
            image = image + step * direction
            residual = residual - step * curved
            energy, previous = dot(residual, residual), energy
            direction = residual + energy / np.maximum(previous, TINY) * direction
        return image.swapaxes(1, 2)

    def _convolutions(self, weights: np.ndarray) -> np.ndarray:
        """Return ``(Z, Y, Y)``: for each kz, the transform over Y, the ``weights`` and the way back as one matrix."""
        points, voxels = self._along_y.shape
        kernels = weights.astype(self._maps.dtype) @ dft_matrix(points, points, points, self._maps.dtype) / points**0.5
        return kernels.take((np.subtract.outer(np.arange(voxels), np.arange(voxels)) + points // 2) % points, 1)

    def _expand(self, image: np.ndarray) -> np.ndarray:
        """Map ``(Z, X, Y)`` to ``(Z, C, X, Y)``."""
        return _transformed(image[:, None] * self._maps, self._along_z, self._along_y.T)

    def _to_coil_images(self, kspace: np.ndarray) -> np.ndarray:
        return _transformed(kspace, self._along_z.conj().T, self._along_y.conj())

    def _combine(self, kspace: np.ndarray) -> np.ndarray:
        """Map ``(Z, C, X, Y)`` to ``(Z, X, Y)``."""
        return self._sum_over_coils(self._to_coil_images(kspace))

    def _sum_over_coils(self, coil_images: np.ndarray) -> np.ndarray:
        """Combine ``coil_images (Z, C, X, Y)``, which are overwritten."""
        coil_images *= self._conjugate_maps
        return coil_images.sum(1)


def _y_last(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image.swapaxes(1, 2))


def _transformed(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply the first axis of ``values`` by ``left`` and the last by ``right``."""
    return _along_first(left, (values.reshape(-1, values.shape[-1]) @ right).reshape(*values.shape[:-1], -1))


def _along_first(transform: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Apply ``transform`` over the first axis. That over a single partition changes nothing."""
    if transform.size == 1:
        return values
    return (transform @ values.reshape(len(values), -1)).reshape(len(transform), *values.shape[1:])


def _parts(sampling: Sampling, *, is_still: bool) -> Iterator[tuple[tuple[int, ...], slice, np.ndarray, np.ndarray]]:
    """Yield each (encoding, frame) with its range of samples and their kz and ky. A still image has one frame."""
    encodings, frames, partitions, lines = sampling.shape
    images = (encodings, 1 if is_still else frames)
    points_per_image = partitions * lines * (frames if is_still else 1)
    bounds = np.searchsorted(sampling.index, np.arange(images[0] * images[1] + 1) * points_per_image)
    for number, image in enumerate(np.ndindex(images)):
        span = slice(bounds[number], bounds[number + 1])
        yield image, span, sampling.coordinates[2][span], sampling.coordinates[3][span]


def normalise_maps(maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return maps with a root sum of squares of 1, and the factor ``(Z, Y, X)`` used, which is 0 where all maps are."""
    root = np.sqrt(np.square(np.abs(maps)).sum(0))
    factor = np.divide(1, root, out=np.zeros_like(root), where=root > 1e-6 * root.max())
    return maps * factor, factor
