"""The forward model ``A x = M F (S x)`` in NumPy, and least-squares solutions of it.

The readout is already in image space. Images are ``(..., X, Z, Y)``, coil maps ``(X, C, Z, Y)`` and samples
``(X, C, N)``.
"""

from collections.abc import Iterator

import numpy as np
import scipy.fft

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling

PLANE = (-2, -1)


def _uncentre(array: np.ndarray) -> np.ndarray:
    return scipy.fft.ifftshift(array, PLANE)


class Sense:
    """The operator for one set of maps. It shifts images and maps, so the larger coil images are never shifted."""

    def __init__(self, maps: np.ndarray) -> None:
        self._maps = np.ascontiguousarray(_uncentre(maps))
        self._conjugate_maps = self._maps.conj()

    def _expand(self, images: np.ndarray) -> np.ndarray:
        return scipy.fft.fft2(images[..., None, :, :] * self._maps, norm="ortho", overwrite_x=True)

    def _combine(self, kspace: np.ndarray) -> np.ndarray:
        coil_images = scipy.fft.ifft2(kspace, norm="ortho", overwrite_x=True)
        coil_images *= self._conjugate_maps
        return coil_images.sum(-3)

    @staticmethod
    def _frames(sampling: Sampling) -> Iterator[tuple[tuple[int, ...], slice, np.ndarray, np.ndarray]]:
        """Each (encoding, frame) with its range of samples and their uncentred kz and ky."""
        encodings, frames, partitions, lines = sampling.shape
        bounds = np.searchsorted(sampling.index, np.arange(encodings * frames + 1) * partitions * lines)
        kz, ky = sampling.coordinates[2] - partitions // 2, sampling.coordinates[3] - lines // 2
        for number, frame in enumerate(np.ndindex(encodings, frames)):
            span = slice(bounds[number], bounds[number + 1])
            yield frame, span, kz[span], ky[span]

    def forward(self, images: np.ndarray, sampling: Sampling) -> np.ndarray:
        """``(V, T, X, Z, Y)`` to ``(X, C, N)``. With ``T = 1`` the image stands for every frame."""
        images = _uncentre(images)
        samples = np.empty((*self._maps.shape[:2], len(sampling.index)), np.result_type(images, self._maps))
        for frame, span, kz, ky in self._frames(sampling):
            if frame[1] < images.shape[1]:
                kspace = self._expand(images[frame])
            samples[..., span] = kspace[..., kz, ky]
        return samples

    def adjoint(self, samples: np.ndarray, sampling: Sampling) -> np.ndarray:
        """``(X, C, N)`` to ``(V, T, X, Z, Y)``."""
        images = np.empty((*sampling.shape[:2], len(samples), *sampling.shape[2:]), samples.dtype)
        for frame, span, kz, ky in self._frames(sampling):
            kspace = np.zeros(self._maps.shape, samples.dtype)
            kspace[..., kz, ky] = samples[..., span]
            images[frame] = self._combine(kspace)
        return scipy.fft.fftshift(images, PLANE)

    def combine(self, kspace: np.ndarray) -> np.ndarray:
        """The adjoint for gridded k-space: ``(..., X, C, Z, Y)`` to ``(..., X, Z, Y)``."""
        return scipy.fft.fftshift(self._combine(_uncentre(kspace)), PLANE)

    def solve(
        self, back_projection: np.ndarray, weights: np.ndarray, *, start: np.ndarray, damping: float, steps: int
    ) -> np.ndarray:
        """Conjugate gradients on ``|A x - y|_W^2 + damping |x - start|^2``, each plane on its own.

        ``back_projection`` is ``A^H W y`` and, like ``start``, ``(..., X, Z, Y)``; ``weights`` is ``(..., Z, Y)``.
        """
        weights = _uncentre(weights)[..., None, None, :, :]

        def normal(images: np.ndarray) -> np.ndarray:
            kspace = self._expand(images)
            kspace *= weights
            return self._combine(kspace)

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return (left.conj() * right).real.sum(PLANE, keepdims=True)

        images = _uncentre(start)
        direction = residual = _uncentre(back_projection) - normal(images)
        energy = dot(residual, residual)
        converged = 1e-10 * energy
        for _ in range(steps):
            active = energy > converged
            if not active.any():
                break
            curved = normal(direction) + damping * direction
            step = active * energy / np.maximum(dot(direction, curved), TINY)
            images = images + step * direction
            residual = residual - step * curved
            energy, previous = dot(residual, residual), energy
            direction = residual + energy / np.maximum(previous, TINY) * direction
        return scipy.fft.fftshift(images, PLANE)


def normalise_maps(maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps ``(X, C, Z, Y)`` with a root sum of squares of 1, and the factor ``(X, Z, Y)`` used; 0 where all are 0."""
    root = np.linalg.norm(maps, axis=1)
    factor = np.divide(1, root, out=np.zeros_like(root), where=root > 1e-6 * root.max())
    return maps * factor[:, None], factor
