"""The forward model in PyTorch, as real matrix products that export to ONNX at any size.

A transform over Z, with the coil maps folded into its matrix, is followed by one over Y onto the acquired lines
only. ONNX's own DFT operator is far slower and has no GPU kernel.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flowinfer.train.unrolling.repeat import repeat


def _centred_dft(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Real and imaginary part, each ``(size, size)``."""
    period = torch.full((), size, dtype=torch.int64, device=like.device)
    index = torch.arange(size, device=like.device) - size // 2
    length = period.to(like.dtype)
    # Reducing in integers keeps the angles exact at large sizes.
    angle = torch.remainder(index[:, None] * index, period).to(like.dtype) * (-2 * math.pi / length)
    return angle.cos() / length.sqrt(), angle.sin() / length.sqrt()


def _times_minus_i(values: Tensor) -> Tensor:
    """For ``(..., 2, C)``."""
    real, imag = values.chunk(2, -2)
    return torch.cat([imag, -real], -2)


class SampledSense:
    """``W^(1/2) A`` for a batch of slabs, built from the inputs of the model contract.

    Images are ``(B, T, V, 2, X Z, Y)`` and k-space is ``(T, V, Z, M, B, X, 2, C)``; the axis of 2 is real, imaginary.
    """

    def __init__(self, ky: Tensor, weights: Tensor, maps: Tensor) -> None:
        self.slabs, self.readout, self.coils, self.partitions, self.lines, _ = maps.shape
        self.encodings, self.frames, _, self.slots = ky.shape
        self.root_weights = weights.sqrt().permute(2, 1, 3, 4, 0)[..., None, None, None]

        dft_real, dft_imag = (part[:, :, None] for part in _centred_dft(self.partitions, maps))
        map_real, map_imag = maps.permute(5, 4, 0, 1, 3, 2)[..., None, :]
        real, imag = map_real * dft_real - map_imag * dft_imag, map_real * dft_imag + map_imag * dft_real
        blocks = torch.cat([torch.cat([real, imag], -1), torch.cat([-imag, real], -1)], 3)
        self.z_matrix = blocks.reshape(-1, 2 * self.partitions, self.partitions * 2 * self.coils)

        table = torch.stack(_centred_dft(self.lines, maps), 1)
        self.y_matrix = table[ky.transpose(0, 1).reshape(-1)].reshape(-1, 2 * self.slots, self.lines)

    def weigh(self, samples: Tensor) -> Tensor:
        """The contract's ``samples`` as weighted k-space."""
        return samples.permute(2, 1, 3, 4, 0, 5, 7, 6) * self.root_weights

    def forward(self, images: Tensor) -> Tensor:
        planes = self.slabs * self.readout
        # Reordering goes in steps that each move one axis, for which ONNX Runtime has fast kernels.
        rows = images.reshape(self.slabs, -1, self.readout, self.partitions * self.lines).transpose(1, 2)
        columns = rows.reshape(-1, self.lines).t().reshape(self.lines * planes, -1, 2 * self.partitions)
        hybrid = (columns @ self.z_matrix).reshape(self.lines * planes, -1, 2 * self.coils)
        hybrid = hybrid.transpose(0, 1).reshape(-1, self.lines, planes * 2 * self.coils)
        by_real, by_imag = (self.y_matrix @ hybrid).reshape(-1, 2, planes, 2, self.coils).unbind(1)
        kspace = by_real - _times_minus_i(by_imag)
        return kspace.reshape(*self.root_weights.shape[:4], self.slabs, self.readout, 2, self.coils) * self.root_weights

    def adjoint(self, kspace: Tensor) -> Tensor:
        planes = self.slabs * self.readout
        kspace = (kspace * self.root_weights).reshape(-1, planes, 2, self.coils)
        parts = torch.stack([kspace, _times_minus_i(kspace)], 1).reshape(-1, 2 * self.slots, planes * 2 * self.coils)
        hybrid = (self.y_matrix.transpose(1, 2) @ parts).reshape(-1, self.lines * planes, 2 * self.coils)
        hybrid = hybrid.transpose(0, 1).reshape(self.lines * planes, -1, self.partitions * 2 * self.coils)
        rows = (hybrid @ self.z_matrix.transpose(1, 2)).reshape(self.lines, -1).t()
        images = rows.reshape(self.slabs, self.readout, -1, self.partitions * self.lines).transpose(1, 2)
        return images.reshape(self.slabs, self.frames, self.encodings, 2, -1, self.lines)

    def normal(self, images: Tensor) -> Tensor:
        return self.adjoint(self.forward(images))

    def energy(self, kspace: Tensor) -> Tensor:
        """``(B, T)``: the sum of squares of each frame."""
        return kspace.square().flatten(5).sum(5).flatten(1, 3).sum(1).transpose(0, 1)


class Problem:
    """The inputs of the model contract, as an operator, its data and the layouts that models work in.

    The papers' methods apply their priors to the images less ``start``. With the papers' own scalings that is 0.
    """

    def __init__(self, samples: Tensor, ky: Tensor, weights: Tensor, maps: Tensor, start: Tensor, rate: Tensor) -> None:
        self.samples, self.ky, self.weights, self.maps, self.rate = samples, ky, weights, maps, rate
        self.sense = SampledSense(ky, weights, maps)
        self.data = self.sense.weigh(samples)
        still = start.permute(0, 1, 5, 2, 3, 4).flatten(3, 4)[:, None]
        self.start = still.expand(-1, self.sense.frames, -1, -1, -1, -1)

    def gradient(self, images: Tensor) -> Tensor:
        """Of ``|A x - y|^2 / 2``."""
        return self.sense.adjoint(self.sense.forward(images) - self.data)

    def first_images(self) -> Tensor:
        """One step from the start. From 0 this is ``A^H y``."""
        return self.start - self.gradient(self.start)

    def as_volumes(self, images: Tensor) -> Tensor:
        """``(B, T, V, 2, X, Z, Y)``; ``flatten(4, 5)`` undoes it."""
        sense = self.sense
        return images.reshape(sense.slabs, sense.frames, -1, 2, sense.readout, sense.partitions, sense.lines)

    def as_output(self, images: Tensor) -> Tensor:
        """The contract's ``(B, V, T, X, Z, Y, 2)``."""
        return self.as_volumes(images).permute(0, 2, 1, 4, 5, 6, 3)

    def as_complex(self, images: Tensor) -> Tensor:
        """The first slab as complex ``(V, T, X, Z, Y)``, for losses."""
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
