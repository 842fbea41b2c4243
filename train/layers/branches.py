"""3D convolutions over each three of the four axes T, X, Z and Y, as the variational methods use them.

Each runs as a 2D convolution of stacked slices, which is several times faster than a 3D one with so few channels.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from flowinfer.train.layers.padding import zero_padded

BRANCHES = ("xzy", "tzy", "xty", "xtz")
"""The axes of each branch, in the order of its kernel's."""
_VOLUME_AXES = "btvcxzy"


def _order(branch: str) -> list[int]:
    """The order of a volume's axes that puts the one which ``branch`` leaves out with the batch."""
    (folded,) = set("txzy") - set(branch)
    return [_VOLUME_AXES.index(axis) for axis in f"bv{folded}{branch[0]}c{branch[1:]}"]


def fold(volumes: Tensor, branch: str) -> Tensor:
    """Turn ``(B, T, V, 2, X, Z, Y)`` into ``(N, D, 2, H, W)``, where D, H and W are the axes of ``branch``."""
    return volumes.permute(_order(branch)).flatten(0, 2)


def unfold(folded: Tensor, branch: str, like: Tensor) -> Tensor:
    """Undo ``fold``, giving the shape of ``like``."""
    order = _order(branch)
    return folded.reshape([like.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(7)])


def complex_kernel(real: Tensor, imag: Tensor) -> Tensor:
    """The real kernel ``(2 F, 2 C, ...)`` that acts on channels holding all real parts, then all imaginary ones."""
    return torch.cat([torch.cat([real, -imag], 1), torch.cat([imag, real], 1)])


class Convolution:
    """Cross-correlation with ``kernel (F, C, size, size, size)`` and zero padding, on ``(N, D, channels, H, W)``."""

    def __init__(self, kernel: Tensor, size: int) -> None:
        self._reach = size // 2
        # Each tap along D reads the padded slices from its own offset on.
        self._shifts = [slice(tap, tap + 1 - size or None) for tap in range(size)]
        self._forward = kernel.transpose(1, 2).flatten(1, 2)
        self._adjoint = self._forward.transpose(0, 1).flip(2, 3)

    def _padded(self, values: Tensor) -> Tensor:
        return zero_padded(values, 1, self._reach, self._reach)

    def stacked(self, values: Tensor) -> Tensor:
        """Like ``forward``, but ``(N D, F, H, W)``, so that ONNX Runtime can fuse what follows into the convolution."""
        padded = self._padded(values)
        slices = torch.cat([padded[:, shift] for shift in self._shifts], 2)
        return conv2d(slices.flatten(0, 1), self._forward, padding=self._reach)

    def forward(self, values: Tensor) -> Tensor:
        return _by_depth(self.stacked(values), values)

    def adjoint(self, responses: Tensor, like: Tensor) -> Tensor:
        """``responses`` is ``(N D, F, H, W)``; the result has the N and D of ``like``."""
        slices = self._padded(_by_depth(conv2d(responses, self._adjoint, padding=self._reach), like))
        channels = int(self._adjoint.shape[0]) // len(self._shifts)
        first, *others = (
            slices[:, shift, tap * channels : (tap + 1) * channels] for tap, shift in enumerate(self._shifts[::-1])
        )
        return sum(others, first)


def _by_depth(stacked: Tensor, like: Tensor) -> Tensor:
    return stacked.reshape(like.shape[0], like.shape[1], -1, like.shape[3], like.shape[4])
