"""C+Mag's TE-UNet: one U-Net for all unrolls, which is told the unroll's number."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, silu

from flowinfer.train.layers.padding import zero_padded

FREQUENCIES = 16
LONGEST_PERIOD = 10000
"""The unroll's number is coded as sines and cosines, with periods that grow geometrically up to about this."""
EMBEDDING = 128


def _norm(width: int) -> nn.GroupNorm:
    """The paper has 32 groups; a narrower network has up to 4."""
    return nn.GroupNorm(32 if width % 32 == 0 else math.gcd(width, 4), width)


def _conv(inputs: int, outputs: int, size: int = 3) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="selu")  # This gives the authors' gain of 3/4.
    return conv


class TimeUnet(nn.Module):
    def __init__(self, widths: tuple[int, int, int]) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.embedding = nn.Sequential(
            nn.Linear(2 * FREQUENCIES, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING)
        )
        self.head = _conv(2, fine)
        self.encoder = nn.ModuleList(
            [
                _Block(fine, fine),
                _Block(fine, fine, "down"),
                _Block(fine, middle),
                _Block(middle, middle, "down"),
                _Block(middle, coarse),
            ]
        )
        self.before_attention = _Block(coarse, coarse)
        self.attention = _Attention(coarse)
        self.after_attention = _Block(coarse, coarse)
        self.decoder = nn.ModuleList(
            [
                _Block(2 * coarse, coarse),
                _Block(coarse + middle, coarse),
                _Block(coarse, coarse, "up"),
                _Block(coarse + middle, middle),
                _Block(middle + fine, middle),
                _Block(middle, middle, "up"),
                _Block(middle + fine, fine),
                _Block(2 * fine, fine),
            ]
        )
        self.last_norm, self.tail = _norm(fine), _conv(fine, 2)

    def forward(self, images: Tensor, unroll: Tensor) -> Tensor:
        """Denoise ``images (N, 2, H, W)`` of any size. ``unroll`` counts from 1."""
        height, width = images.shape[2:]
        centred = images - (mean := images.mean((2, 3), keepdim=True))
        count = torch.ones_like(images[0, 0]).sum()
        variance = centred.square().sum((2, 3), keepdim=True) / (count - 1).clamp_min(1.0)
        deviation = variance.clamp_min(1e-12).sqrt()
        angles = unroll * LONGEST_PERIOD ** (-torch.arange(FREQUENCIES, device=images.device) / FREQUENCIES)
        embedded = silu(self.embedding(torch.cat([angles.cos(), angles.sin()])))

        # Two halvings need sizes that are multiples of 4.
        padded = zero_padded(zero_padded(centred / deviation, 2, 0, 3), 3, 0, 3)
        skips = [self.head(padded[:, :, : (height + 3) // 4 * 4, : (width + 3) // 4 * 4])]
        for block in self.encoder:
            skips.append(block(skips[-1], embedded))
        hidden = self.after_attention(self.attention(self.before_attention(skips[-1], embedded)), embedded)
        for block in self.decoder:
            hidden = block(hidden if block.resampling else torch.cat([hidden, skips.pop()], 1), embedded)
        # Without the floor, so that an empty image stays exactly empty: Adam's steps would magnify any trace.
        return self.tail(silu(self.last_norm(hidden)))[:, :, :height, :width] * (variance / deviation) + mean


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, resampling: Literal["up", "down", ""] = "") -> None:
        super().__init__()
        self.resampling, self.outputs = resampling, outputs
        self.first_norm, self.first = _norm(inputs), _conv(inputs, outputs)
        self.modulation = nn.Linear(EMBEDDING, 2 * outputs)
        self.second_norm, self.second = _norm(outputs), _conv(outputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else _conv(inputs, outputs, 1)

    def _resampled(self, values: Tensor) -> Tensor:
        if self.resampling == "up":
            return interpolate(values, scale_factor=2.0)
        return avg_pool2d(values, 2) if self.resampling else values

    def forward(self, values: Tensor, embedded: Tensor) -> Tensor:
        hidden = self.first(self._resampled(silu(self.first_norm(values))))
        scale, shift = self.modulation(embedded)[:, None, None].split(self.outputs)
        return self.skip(self._resampled(values)) + self.second(silu(self.second_norm(hidden) * (1 + scale) + shift))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.norm, self.qkv, self.projection = _norm(width), nn.Conv1d(width, 3 * width, 1), nn.Conv1d(width, width, 1)
        for values in self.projection.parameters():
            nn.init.zeros_(values)

    def forward(self, values: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(values).flatten(2)).split(self.width, 1)
        shares = ((key.transpose(1, 2) / math.sqrt(self.width)) @ query).softmax(1)
        return values + self.projection(value @ shares).reshape(values.shape)
