"""The convolutional networks that steer a stage and judge the result. Their features are ``(N T, width, H/2, Y/2)``."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from flowinfer.runtime.data.series import UNKNOWN_PHASE_RAD
from flowinfer.train.models.volumetric.levels import CONDITIONS
from flowinfer.train.models.volumetric.planes import Planes

ENCODINGS = 4
CHANNELS = 2 * ENCODINGS
ERROR_WIDTH = 32


class StageNetwork(nn.Module):
    """Convolutions of each frame, of its neighbours in the cycle and along the readout, and of the time mean.

    That of the time mean is the deepest, as it is cheap. A stage hands its features on to the next.
    """

    def __init__(self, width: int, outputs: int, *, is_fine: bool, is_first: bool, frame_step: int) -> None:
        super().__init__()
        self.scale, self.frame_step = 2 if is_fine else 1, frame_step
        self.head = nn.Conv2d(2 * CHANNELS, width, 3)
        self.carry = None if is_first else nn.Conv2d(width, width, 1, bias=False)
        self.condition = nn.Sequential(nn.Linear(CONDITIONS, width), nn.ReLU(), nn.Linear(width, 2 * width))
        self.still_head = nn.Conv2d(3 * width, width, 1)
        self.still_near = nn.Conv2d(width, width, 3, padding=1)
        self.still_far = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        self.still_tail = nn.Conv2d(width, 2 * width, 1)
        self.told = nn.Conv2d(width, width // 2, 1)
        self.heard = nn.Conv2d(2 * width, width, 1, bias=False)
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.gate = nn.Conv2d(width, width, 1)
        self.tail = nn.Conv2d(width, outputs * self.scale**2, 1)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, features: Tensor, conditions: Tensor, hidden: Tensor | None, planes: Planes
    ) -> tuple[Tensor, Tensor]:
        """Map images and gradient ``(N, T, 2 CHANNELS, H, Y)`` to outputs of that size, and to new features."""
        batch = features.shape[:2]

        def by_plane(frames: Tensor) -> Tensor:
            """In training the channels go last, which is faster in PyTorch. ONNX Runtime picks its own layout."""
            return (frames.permute(0, 2, 3, 1) if self.training else frames).unflatten(0, batch)

        def by_frame(values: Tensor) -> Tensor:
            return values.flatten(0, 1).permute(0, 3, 1, 2) if self.training else values.flatten(0, 1)

        channel_axis = 4 if self.training else 2
        frames = features.flatten(0, 1)
        frames = frames.contiguous(memory_format=torch.channels_last) if self.training else frames
        frames = conv2d(frames, self._head_weight(), self.head.bias, self.scale, 1)
        frames = (frames if self.carry is None else frames + self.carry(hidden)).relu()
        to_still, to_frames = self.condition(conditions).chunk(2, 2)

        mean = by_plane(frames).mean(1, keepdim=True)
        around = torch.cat(
            [mean, mean.index_select(0, planes.lower), mean.index_select(0, planes.higher)], channel_axis
        )
        still = (self.still_head(by_frame(around)) + to_still.mean(1)[..., None, None]).relu()
        still = still + self.still_near(still).relu()
        still = self.still_tail(still + self.still_far(still).relu())
        offset, gate_offset = (still.permute(0, 2, 3, 1) if self.training else still)[:, None].chunk(2, channel_axis)

        told = by_plane(self.told(frames))
        neighbours = [told.index_select(1, planes.shifted_frames(step)) for step in (-self.frame_step, self.frame_step)]
        neighbours += [told.index_select(0, planes.lower), told.index_select(0, planes.higher)]
        frames = frames + self.heard(by_frame(torch.cat(neighbours, channel_axis)))
        frames = (by_frame(by_plane(frames) + offset) + to_frames.flatten(0, 1)[..., None, None]).relu()
        update = self.spatial(frames) * by_frame(by_plane(self.gate(frames)) + gate_offset).sigmoid()
        hidden = update if hidden is None else hidden + update
        return _at_size_of(conv2d(hidden, *self._tail_weights()), features, self.scale), hidden

    def _head_weight(self) -> Tensor:
        """Return the head's kernel, applied to the reference and to twice the differences to it."""
        weight = self.head.weight
        reference, differences, gradient = weight[:, :2], weight[:, 2:CHANNELS], weight[:, CHANNELS:]
        of_reference = reference - 2 * differences.unflatten(1, (ENCODINGS - 1, 2)).sum(1)
        return torch.cat([of_reference, 2 * differences, 0.7 * gradient], 1)

    def _tail_weights(self) -> tuple[Tensor, Tensor]:
        """Return the tail's kernel and bias, so that corrections start small, and amounts at about an eighth.

        The first correction moves all encodings together.
        """
        assert self.tail.bias is not None

        def scaled(values: Tensor, start: float) -> Tensor:
            first, last = 2 * self.scale**2, CHANNELS * self.scale**2
            common, own, amounts = values[:first], values[first:last], values[last:]
            own = own + torch.cat([common] * (ENCODINGS - 1))
            return torch.cat([common / 4, own / 4, 2 * amounts + start])

        return scaled(self.tail.weight, 0), scaled(self.tail.bias, -2)


class ErrorNetwork(nn.Module):
    """Judges the standard error of each voxel's phase against the reference."""

    def __init__(self, width: int, conditions: int) -> None:
        super().__init__()
        self.head = nn.Conv2d(width, ERROR_WIDTH, 1)
        self.condition = nn.Linear(conditions, ERROR_WIDTH)
        self.tail = nn.Conv2d(ERROR_WIDTH, 4 * ENCODINGS, 1)
        self.darkness = nn.Parameter(torch.tensor(0.15))

    def forward(self, hidden: Tensor, conditions: Tensor, images: Tensor) -> Tensor:
        """Return radians ``(N, T, V, 1, H, Y)``. Those of the reference itself mean nothing."""
        features = (self.head(hidden) + self.condition(conditions).flatten(0, 1)[..., None, None]).relu()
        logits = _at_size_of(self.tail(features), images, 2)[:, :, : images.shape[2], None]
        power = images.square().flatten(2, 3).mean(2, keepdim=True)[:, :, None]
        return UNKNOWN_PHASE_RAD * (2 * logits - (2 * self.darkness * (power + 1e-4).log() + 3)).sigmoid()


def _at_size_of(outputs: Tensor, images: Tensor, scale: int) -> Tensor:
    """Spread ``outputs (N T, channels scale^2, ...)`` over the voxels of ``images``, as ``(N, T, channels, H, Y)``."""
    outputs = outputs.contiguous()
    if scale > 1:
        # This is pixel_shuffle, which ONNX Runtime runs three times slower than these two plain transpositions.
        count, _, height, width = outputs.shape
        by_voxel = outputs.reshape(-1, scale**2, height * width).transpose(1, 2)
        by_row = by_voxel.reshape(-1, width, scale, scale).transpose(1, 2)
        outputs = by_row.reshape(count, -1, scale * height, scale * width)[..., : images.shape[-2], : images.shape[-1]]
    return outputs.unflatten(0, images.shape[:2])
