"""The forward model in PyTorch, as real matrix products that export to ONNX at any size.

A transform over Z, with the coil maps folded into its matrix, is followed by one over Y onto the acquired lines
only. ONNX's own DFT operator is far slower and has no GPU kernel.
"""

import math

import torch
from torch import Tensor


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
        columns = rows.reshape(-1, self.lines).T.reshape(self.lines * planes, -1, 2 * self.partitions)
        hybrid = (columns @ self.z_matrix).reshape(self.lines * planes, -1, 2 * self.coils)
        hybrid = hybrid.transpose(0, 1).reshape(-1, self.lines, planes * 2 * self.coils)
        by_real, by_imag = (self.y_matrix @ hybrid).reshape(-1, 2, planes, 2, self.coils).unbind(1)
        kspace = by_real - _times_minus_i(by_imag)
        return kspace.reshape(*self.root_weights.shape[:5], self.readout, 2, self.coils) * self.root_weights

    def adjoint(self, kspace: Tensor) -> Tensor:
        planes = self.slabs * self.readout
        kspace = (kspace * self.root_weights).reshape(-1, planes, 2, self.coils)
        parts = torch.stack([kspace, _times_minus_i(kspace)], 1).reshape(-1, 2 * self.slots, planes * 2 * self.coils)
        hybrid = (self.y_matrix.mT @ parts).reshape(-1, self.lines * planes, 2 * self.coils)
        hybrid = hybrid.transpose(0, 1).reshape(self.lines * planes, -1, self.partitions * 2 * self.coils)
        rows = (hybrid @ self.z_matrix.mT).reshape(self.lines, -1).T
        images = rows.reshape(self.slabs, self.readout, -1, self.partitions * self.lines).transpose(1, 2)
        return images.reshape(self.slabs, self.frames, self.encodings, 2, -1, self.lines)

    def energy(self, kspace: Tensor) -> Tensor:
        """``(B, T)``: the sum of squares of each frame."""
        return kspace.square().flatten(5).sum(5).flatten(1, 3).sum(1).transpose(0, 1)
