"""The forward model with the coil maps folded into the transform over Z, for training."""

from functools import cached_property

import torch
from torch import Tensor

from flowinfer.train.unrolling.operators import SampledSense


class FusedSense(SampledSense):
    """The same operator, about three times as fast under autograd, as it has no product voxel by voxel.

    It keeps a matrix for each line of each plane. Their size grows as the square of Z, so exported graphs do without.
    """

    @cached_property
    def _by_line(self) -> Tensor:
        """``(Y B X, Z 2 C, 2 Z)``, from the voxels of a line to each coil's k-space along Z."""
        by_part = torch.stack([self._by_real, self._by_imag]).reshape(
            2, self.partitions, 2, self.coils, self._positions, self.lines
        )
        real, imag = by_part.permute(2, 5, 4, 3, 0, 1).flatten(1, 2)[:, :, None, None]
        of_real, of_imag = self._along_z.reshape(self.partitions, 2, 1, 1, self.partitions, 2).unbind(5)
        return torch.addcmul(real * of_real, imag, of_imag).flatten(1, 3).flatten(2)

    @cached_property
    def _times_i(self) -> Tensor:
        """``(2 C, 2 C)``, which multiplies the coils' real and imaginary parts by i."""
        turn = self._along_z.new_tensor([[0, 1], [-1, 0]])
        return torch.kron(turn, torch.eye(self.coils, dtype=turn.dtype, device=turn.device))

    def _to_samples(self, images: Tensor) -> Tensor:
        voxels = images.reshape(self.tiles, -1, 2, self.readout, self.partitions, self.lines).permute(5, 0, 3, 1, 2, 4)
        hybrid = voxels.reshape(len(self._by_line), -1, 2 * self.partitions) @ self._by_line.transpose(1, 2)
        hybrid = hybrid.reshape(len(hybrid), -1, 2 * self.coils).transpose(0, 1)
        rows = self.encodings * self.partitions
        along_y = self._along_y.reshape(self.frames, rows, -1, self.lines)
        products = along_y @ hybrid.reshape(-1, rows, self.lines, self._positions * 2 * self.coils)
        by_cos, by_sin = products.reshape(-1, 2, self._positions, 2 * self.coils).unbind(1)
        return by_cos + by_sin @ self._times_i

    def _to_voxels(self, samples: Tensor) -> Tensor:
        products = torch.stack([samples, samples @ self._times_i.t()], 1).reshape(*self._along_y.shape[:2], -1)
        hybrid = (self._along_y.transpose(1, 2) @ products).reshape(-1, len(self._by_line), 2 * self.coils)
        voxels = hybrid.transpose(0, 1).reshape(len(self._by_line), -1, self._by_line.shape[1]) @ self._by_line
        return voxels.reshape(self.lines, self.tiles, self.readout, -1, 2, self.partitions).permute(1, 3, 4, 2, 5, 0)
