"""A (3+1)D denoiser for FlowMoDL that learns in minutes on a CPU.

It keeps the paper's order: a head, blocks of a spatial and a temporal convolution that are modulated by R, and a tail.
Beside a correction, its tail gives each voxel the amounts of a few fixed filters, which plain convolutions would need
many more steps to learn.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pixel_shuffle

from flowinfer.train.layers.blur import Blur
from flowinfer.train.layers.padding import edge_padded

ENCODINGS = 4
CHANNELS = 2 * ENCODINGS
FILTERS = 6
STEP_SCALE = 3.0
"""A data step recovers only a part of the error, so the network sees it, and may repeat it, this many times over."""


class SteeredDenoiser(nn.Module):
    """Its features ``(B T, width, X, Z / 2, Y / 2)`` have half the resolution in the plane."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.width = width
        self.head = nn.Conv2d(3 * CHANNELS, width, 3, stride=2, padding=1)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(blocks))
        self.tail = nn.Conv2d(width, 4 * (CHANNELS + FILTERS), 1)
        for values in self.tail.parameters():
            nn.init.zeros_(values)

    def features(self, looked_at: Sequence[Tensor], earlier: Tensor | None, film: Tensor) -> Tensor:
        """Look at the images less the time-averaged ones, at the last data step, and at the time-averaged ones.

        All three are ``(B, T, ENCODINGS, 2, X, Z, Y)``. ``earlier`` are the features of the last cascade, and ``film``
        holds a gain and an offset ``(2, width, 1, 1, 1)``.
        """
        motion, step, still = looked_at
        seen = torch.cat([_against_reference(each) for each in (motion, STEP_SCALE * step, still)], 2).flatten(2, 3)
        planes = seen.transpose(2, 3).flatten(0, 2)
        # This layout is several times faster in PyTorch. ONNX Runtime picks its own.
        planes = planes.contiguous(memory_format=torch.channels_last) if self.training else planes
        hidden = self.head(planes)
        hidden = hidden.reshape(-1, motion.shape[4], self.width, hidden.shape[2], hidden.shape[3]).transpose(1, 2)
        gain, offset = film.to(hidden.dtype).unbind(0)
        hidden = hidden * gain + offset
        hidden = hidden if earlier is None else hidden + earlier
        for block in self.blocks:
            hidden = hidden + block(hidden, motion.shape[1])
        return hidden

    def outputs(self, features: Tensor) -> Tensor:
        """Return ``(B T X, CHANNELS + FILTERS, Z, Y)``, where odd sizes are rounded up."""
        return pixel_shuffle(self.tail(features.transpose(1, 2).flatten(0, 1)).contiguous(), 2)

    def change(self, outputs: Tensor, motion: Tensor, step: Tensor) -> Tensor:
        """Return what is to be added to the images, which may here have fewer than ``ENCODINGS``."""
        tiles, frames, encodings, _, readout, partitions, lines = motion.shape
        outputs = outputs[:, :, :partitions, :lines].reshape(tiles, frames, readout, -1, partitions, lines)
        correction, amounts = outputs.transpose(2, 3).contiguous().split([CHANNELS, FILTERS], 2)
        own, common, smooth, to_mean, in_time, in_plane = (2 * amounts - 2).sigmoid()[:, :, :, None].split(1, 2)

        blur = Blur(motion)
        repeated = own * step + common * step.mean(2, keepdim=True) + smooth * blur(step)
        moved = motion + STEP_SCALE * repeated
        neighbours = torch.cat([moved[:, -1:], moved, moved[:, :1]], 1)
        moved = moved + in_time * ((neighbours[:, :-2] + neighbours[:, 2:]) / 3 - moved * (2 / 3))
        moved = moved + in_plane * (blur(moved) - moved)
        moved = moved + to_mean * (moved.mean(1, keepdim=True) - moved)
        correction = correction.reshape(tiles, frames, ENCODINGS, 2, readout, partitions, lines)[:, :, :encodings]
        return moved - motion + (correction + correction[:, :, :1]) / 8


def _against_reference(volumes: Tensor) -> Tensor:
    """Return the reference and twice each other encoding's difference to it, which is what holds the velocity."""
    reference, others = volumes.split([1, ENCODINGS - 1], 2)
    return torch.cat([reference, 2 * (others - reference)], 2)


class _Block(nn.Module):
    """A convolution in space, and one round the cardiac cycle that also sees the mean of all frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.spatial = nn.Conv3d(width, width, 3, padding=(0, 1, 1))
        self.temporal = nn.Conv1d(width, width, 3)
        self.mean = nn.Conv1d(width, width, 1, bias=False)

    def forward(self, hidden: Tensor, frames: int) -> Tensor:
        spatial = self.spatial(edge_padded(hidden.relu(), 2)).relu().flatten(2)
        cycle = spatial.reshape(-1, frames, self.width, spatial.shape[2]).transpose(1, 2)
        wrapped = torch.cat([cycle[:, :, -1:], cycle, cycle[:, :, :1]], 2)
        mixed = conv2d(wrapped, self.temporal.weight[..., None], self.temporal.bias)
        mixed = mixed + conv2d(cycle.mean(2, keepdim=True), self.mean.weight[..., None])
        return mixed.transpose(1, 2).reshape(hidden.shape)
