"""The forward model in PyTorch, as real matrix products that export to ONNX at any size.

The coil images are transformed over Z, and then over Y onto the acquired lines only.
ONNX's own DFT operator is far slower and has no GPU kernel.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from flowinfer.train.unrolling.repeat import repeat


def _centred_dft(size: int, step: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary part ``(size, size / step)``, for voxels that each stand for ``step`` true ones."""
    period = torch.full((), 2 * size, dtype=torch.int64, device=like.device)
    frequency = torch.arange(size, device=like.device) - size // 2
    half_voxels = 2 * (torch.arange((size + step - 1) // step, device=like.device) * step - size // 2) + step - 1
    length = period.to(like.dtype) / 2
    # Reducing in integers keeps the angles exact at large sizes.
    angle = torch.remainder(frequency[:, None] * half_voxels, period).to(like.dtype) * (-math.pi / length)
    return angle.cos() * step / length.sqrt(), angle.sin() * step / length.sqrt()


def as_kspace(samples: Tensor) -> Tensor:
    """Reorder the contract's ``samples`` to k-space ``(T, V, Z, M, B, X, 2, C)``."""
    return samples.permute(2, 1, 3, 4, 0, 5, 7, 6)


def by_slot(values: Tensor) -> Tensor:
    """Reorder the contract's ``weights`` or ``noise`` so that they multiply k-space."""
    return values.permute(2, 1, 3, 4, 0)[..., None, None, None]


def central_rows(partitions: int, kept: int) -> slice:
    """Return the ``kept`` rows round the centre of k-space."""
    first = partitions // 2 - kept // 2
    return slice(first, first + kept)


class SampledSense:
    """``W^(1/2) A`` for a batch of tiles, built from the inputs of the model contract.

    Images are ``(B, T, V, 2, X Z, Y)`` and k-space is ``(T, V, Z, M, B, X, 2, C)``; the axis of 2 is real, imaginary.
    Without ``weights`` it is ``A`` alone. Where ``coarse_of`` gives the true ``(Z, Y)``, the maps and images have half
    of that, and ``ky`` has only the ``central_rows``.
    """

    def __init__(
        self, ky: Tensor, weights: Tensor | None, maps: Tensor, coarse_of: tuple[int, int] | None = None
    ) -> None:
        self.tiles, self.readout, self.coils, self.partitions, self.lines, _ = maps.shape
        self.encodings, self.frames, _, self.slots = ky.shape
        self.root_weights = None if weights is None else by_slot(weights.sqrt())
        partitions, lines = coarse_of or (self.partitions, self.lines)
        # A 2D scan has one partition, which cannot be halved.
        step_z, step_y = (2 - 1 // partitions, 2) if coarse_of else (1, 1)

        rows = central_rows(partitions, self.partitions)
        cos, sin = (part[rows] for part in _centred_dft(partitions, step_z, maps))
        along_z = torch.stack([torch.stack([cos, -sin], 2), torch.stack([sin, cos], 2)], 1)
        self._along_z = along_z.reshape(1, 2 * self.partitions, -1)
        """``(1, Z 2, Z 2)``, from voxels to k-space."""
        along_y = torch.stack(_centred_dft(lines, step_y, maps), 1)
        self._along_y = along_y[ky.transpose(0, 1).reshape(-1)].reshape(-1, 2 * self.slots, self.lines)
        """``(T V Z, M 2, Y)``: the cosine and sine of each acquired line."""
        real, imag = maps.permute(5, 3, 2, 0, 1, 4).flatten(3).unbind(0)
        self._by_real, self._by_imag = torch.cat([real, imag], 1), torch.cat([-imag, real], 1)
        """``(Z, 2 C, B X Y)``: what a voxel's real and imaginary part give in each coil."""
        self._positions = self.tiles * self.readout

    def weigh(self, kspace: Tensor) -> Tensor:
        return kspace if self.root_weights is None else kspace * self.root_weights

    def forward(self, images: Tensor) -> Tensor:
        """Return k-space. With ``T = 1`` the images stand for every frame."""
        slots = (self.frames, self.encodings, self.partitions, self.slots)
        return self.weigh(self._to_samples(images).reshape(*slots, self.tiles, self.readout, 2, self.coils))

    def adjoint(self, kspace: Tensor) -> Tensor:
        images = self._to_voxels(self.weigh(kspace).reshape(-1, self._positions, 2 * self.coils))
        return images.reshape(self.tiles, self.frames, self.encodings, 2, -1, self.lines)

    def _to_samples(self, images: Tensor) -> Tensor:
        """Return ``(T V Z M, B X, 2 C)``. The order of the axes is such that the coil images are never transposed."""
        voxels = images.reshape(self.tiles, -1, 2, self.readout, self.partitions, self.lines).permute(2, 1, 4, 0, 3, 5)
        real, imag = voxels.reshape(2, -1, self.partitions, 1, self._positions * self.lines).unbind(0)
        channels = self.coils * self._positions
        coil_images = real * self._by_real + imag * self._by_imag
        hybrid = self._along_z @ coil_images.reshape(-1, 2 * self.partitions, channels * self.lines)
        rows = self.encodings * self.partitions
        along_y = self._along_y.reshape(self.frames, rows, -1, self.lines)
        products = along_y @ hybrid.reshape(-1, rows, 2 * channels, self.lines).transpose(2, 3)
        cos_real, cos_imag, sin_real, sin_imag = products.reshape(-1, 4, self.coils, self._positions).unbind(1)
        return torch.cat([cos_real - sin_imag, cos_imag + sin_real], 1).transpose(1, 2)

    def _to_voxels(self, samples: Tensor) -> Tensor:
        """Return the adjoint of ``_to_samples``, with the entries in the order of images."""
        real, imag = samples.transpose(1, 2).reshape(-1, 2, self.coils * self._positions).unbind(1)
        products = torch.cat([real, imag, imag, -real], 1).reshape(-1, 2 * self.slots, 2 * real.shape[1])
        plane = self._positions * self.lines
        hybrid = (products.transpose(1, 2) @ self._along_y).reshape(-1, 2 * self.partitions, self.coils * plane)
        coil_images = (self._along_z.transpose(1, 2) @ hybrid).reshape(-1, self.partitions, 2 * self.coils, plane)
        parts = [(coil_images * by).reshape(-1, 2 * self.coils, plane).sum(1) for by in (self._by_real, self._by_imag)]
        voxels = torch.stack(parts).reshape(2, -1, self.partitions, self.tiles, self.readout, self.lines)
        return voxels.permute(3, 1, 0, 4, 2, 5)

    def normal(self, images: Tensor) -> Tensor:
        return self.adjoint(self.forward(images))

    def energy(self, kspace: Tensor) -> Tensor:
        """``(B, T)``: the sum of squares of each frame."""
        return kspace.square().flatten(5).sum(5).flatten(1, 3).sum(1).transpose(0, 1)


class Problem:
    """The inputs of the model contract, as an operator, its data and the layouts that models work in.

    The papers' methods apply their priors to the images less ``start``. With the papers' own scalings that is 0.
    """

    def __init__(
        self,
        samples: Tensor,
        ky: Tensor,
        weights: Tensor,
        maps: Tensor,
        start: Tensor,
        rate: Tensor,
        noise: Tensor | None = None,
    ) -> None:
        self.samples, self.ky, self.weights, self.maps, self.rate = samples, ky, weights, maps, rate
        self.static, self.noise = start, noise
        still = start.permute(0, 1, 5, 2, 3, 4).flatten(3, 4)[:, None]
        self.start = still.expand(-1, ky.shape[1], -1, -1, -1, -1)

    @cached_property
    def sense(self) -> SampledSense:
        return SampledSense(self.ky, self.weights, self.maps)

    @cached_property
    def data(self) -> Tensor:
        """The samples as weighted k-space."""
        return self.sense.weigh(as_kspace(self.samples))

    def gradient(self, images: Tensor) -> Tensor:
        """Of ``|A x - y|^2 / 2``."""
        return self.sense.adjoint(self.sense.forward(images) - self.data)

    def first_images(self) -> Tensor:
        """One step from the start. From 0 this is ``A^H y``."""
        return self.start - self.gradient(self.start)

    def as_volumes(self, images: Tensor) -> Tensor:
        """``(B, T, V, 2, X, Z, Y)``; ``flatten(4, 5)`` undoes it."""
        tiles, readout, _, partitions, lines, _ = self.maps.shape
        return images.reshape(tiles, self.ky.shape[1], -1, images.shape[3], readout, partitions, lines)

    def as_output(self, images: Tensor) -> Tensor:
        """The contract's ``(B, V, T, X, Z, Y, 2)``."""
        return self.as_volumes(images).permute(0, 2, 1, 4, 5, 6, 3)

    def as_complex(self, images: Tensor) -> Tensor:
        """The first tile as complex ``(V, T, X, Z, Y)``, for losses."""
        return torch.view_as_complex(self.as_output(images)[0].contiguous())


def conjugate_gradients(
    system: Callable[[Tensor], Tensor], start: Tensor, residual: Tensor, steps: int, axes: tuple[int, ...]
) -> Tensor:
    """A fixed number of steps on ``system(x) = system(start) + residual``; inner products run over ``axes``."""

    def step(_: object, images: Tensor, residual: Tensor, direction: Tensor, energy: Tensor) -> tuple[Tensor, ...]:
        curved = system(direction)
        length = energy / (direction * curved).sum(axes, keepdim=True).clamp_min(1e-12)
        residual = residual - length * curved
        left = residual.square().sum(axes, keepdim=True)
        return images + length * direction, residual, residual + left / energy.clamp_min(1e-12) * direction, left

    return repeat(steps, step, start, residual, residual, residual.square().sum(axes, keepdim=True))[0]


def padded_encodings(images: Tensor, count: int) -> Tensor:
    """Images with ``count`` encodings, for networks that take a fixed number. The reference fills in for the rest."""
    index = torch.arange(count, device=images.device)
    return images.index_select(2, index * (index < images.shape[2]).long())
