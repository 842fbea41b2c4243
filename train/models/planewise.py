"""The default model of release 0.1.0, which solves each plane on its own by steering classical operations.

Each stage looks at the images and the data gradient, and then

1. blends each voxel with its neighbours in time and space, and its magnitude with that of the other encodings;
2. adds a clipped correction;
3. steps along the data gradient, scaled by a variance that it predicts for each voxel.

The network never sets the length of that step. It comes from an exact line search, so whatever the weights are, the
step cannot raise the data residual. With blends between 0 and 1 and a clipped correction, nothing can diverge.

Images are ``(B, T, V, 2, H, Y)``, where H is X times Z: a plane of a 3D scan and a 2D scan are both one image.
"""

import torch
from torch import Tensor, nn

from flowinfer.train.layers.blur import Blur
from flowinfer.train.layers.precision import mixed_precision
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import flow_loss, net_flow_loss
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem, SampledSense, padded_encodings

ENCODINGS = 4
CHANNELS = 2 * ENCODINGS
BLENDS = 7
VARIANCES = ENCODINGS + 2
MAX_CORRECTION = 4.0
MAX_LOG_VARIANCE = 8.0


class Model(Method):
    max_encodings = ENCODINGS
    bytes_per_voxel_frame = 4000
    falls_back = True

    def __init__(self, *, stages: int = 7, width: int = 32, mixed_precision: bool = False) -> None:
        """``mixed_precision`` acts in training only."""
        super().__init__()
        self.mixed_precision = mixed_precision
        self.stages = nn.ModuleList(_Stage(width, 2 if number % 3 == 1 else 1, number == 0) for number in range(stages))
        self.relaxations = nn.Parameter(torch.zeros(stages - 1))

    def loss(
        self,
        example: Example,
        step: int,
        *,
        detail: float = 0,
        detail_from_step: int = 0,
        net_flow: float = 0,
        net_flow_from_step: int = 0,
    ) -> Tensor:
        compared = self.estimate(example), example.target, example.vessels
        loss = flow_loss(*compared, detail * (step >= detail_from_step))
        return loss + net_flow * net_flow_loss(*compared) if step >= net_flow_from_step else loss

    def solve(self, problem: Problem) -> Tensor:
        sense, data, images, weights, maps = problem.sense, problem.data, problem.start, problem.weights, problem.maps
        blur = Blur(images)
        # The mean diagonal of A^H W A: the share of an error that one gradient reveals.
        density = weights.mean((1, 2, 3)).sum(1) * maps.square().mean((1, 3, 4)).sum((1, 2)) / sense.lines
        density = density.clamp_min(1e-4)[:, None, None, None, None]

        gradient = sense.adjoint(data - sense.forward(images))
        hidden = None
        for number, stage in enumerate(self.stages):
            features = torch.cat([_to_channels(images), _to_channels(gradient) * (2 / density.sqrt())], 2)
            with mixed_precision(images, self.mixed_precision and self.training):
                output, hidden = stage(features, density.log() / 2 + 1, hidden)
            correction, blends, log_variances = output.float().split([CHANNELS, BLENDS, VARIANCES], 2)
            images = _blend(images, torch.sigmoid(2 * blends - 2), blur) + _from_channels(correction, sense.encodings)
            if stage is self.stages[-1]:
                break
            gradient = sense.adjoint(data - sense.forward(images))
            variances = (2 * log_variances).clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE).exp()
            relaxation = 2 * torch.sigmoid(3 * self.relaxations[number] + 0.4)
            images = images + data_step(sense, gradient, _apply_covariance(gradient, variances, blur), relaxation)
        return images


def data_step(sense: SampledSense, gradient: Tensor, direction: Tensor, relaxation: Tensor) -> Tensor:
    """The multiple of ``direction = P gradient`` that minimises each frame's ``|r - A d|^2 + d^H P^-1 d``.

    For positive semi-definite P and a ``relaxation`` between 0 and 2, no frame's residual grows.
    """
    descent = (direction * gradient).sum((2, 3, 4, 5))
    curvature = sense.energy(sense.forward(direction))
    length = relaxation * descent / (curvature + descent).clamp_min(1e-12)
    return length[:, :, None, None, None, None] * direction


def _blend(images: Tensor, amounts: Tensor, blur: Blur) -> Tensor:
    """Move each voxel part of the way to several averages. ``amounts (B, T, BLENDS, H, Y)`` lie between 0 and 1."""
    in_time, to_still, reference, flow, flow_widely, equalise, steady = amounts[:, :, :, None, None].unbind(2)
    images = images + in_time * (0.35 * (images.roll(1, 1) + images.roll(-1, 1)) - 0.7 * images)
    images = images + to_still * (images.mean(1, keepdim=True) - images)

    first = images[:, :, :1]
    differences = images - first
    differences = differences + flow * (blur(differences) - differences)
    differences = differences + flow_widely.square() * (blur(differences, wide=True) - differences)
    images = first + reference * (blur(first) - first) + differences

    # Velocity turns the phase and leaves the magnitude, so the encodings share one.
    magnitude = (images.square().sum(3, keepdim=True) + 0.01).sqrt()
    shared = magnitude.mean(2, keepdim=True)
    shared = shared + steady * (shared.mean(1, keepdim=True) - shared)
    return images * (1 + equalise * (shared / magnitude - 1))


def _apply_covariance(gradient: Tensor, variances: Tensor, blur: Blur) -> Tensor:
    """Errors of each encoding alone, of all together, and smooth ones; ``variances`` is ``(B, T, VARIANCES, H, Y)``."""
    own, common, smooth = variances[:, :, :, None].split([ENCODINGS, 1, 1], 2)
    deviation = (2 * smooth).sqrt()
    own = own[:, :, : gradient.shape[2]]
    return 0.2 * own * gradient + 0.2 * common * gradient.mean(2, keepdim=True) + deviation * blur(deviation * gradient)


def _to_channels(images: Tensor) -> Tensor:
    """``(B, T, CHANNELS, H, Y)``: the reference, then the differences to it, which are 0 for absent encodings."""
    first, others = padded_encodings(images, ENCODINGS).split([1, ENCODINGS - 1], 2)
    return torch.cat([first, 2 * (others - first)], 2).flatten(2, 3)


def _from_channels(correction: Tensor, encodings: int) -> Tensor:
    correction = (correction / 4).clamp(-MAX_CORRECTION, MAX_CORRECTION).unflatten(2, (ENCODINGS, 2))
    first, differences = correction.split([1, ENCODINGS - 1], 2)
    return torch.cat([first, first + differences], 2)[:, :, :encodings]


class _Stage(nn.Module):
    """Convolutions of each frame, of its neighbours in the cycle, and, deeper as it is cheap, of the time mean."""

    def __init__(self, width: int, frame_step: int, is_first: bool) -> None:
        super().__init__()
        self.frame_step = frame_step
        self.head = nn.Conv2d(2 * CHANNELS, width, 3, padding=1)
        self.carry = None if is_first else nn.Conv2d(width, width, 1, bias=False)
        self.still_head = nn.Conv2d(width + 2 * CHANNELS + 1, width, 3, padding=1)
        self.still_body = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        self.still_tail = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.earlier = nn.Conv2d(width, width, 1)
        self.later = nn.Conv2d(width, width, 1, bias=False)
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.gate = nn.Conv2d(width, width, 1)
        self.tail = nn.Conv2d(width, CHANNELS + BLENDS + VARIANCES, 1)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, condition: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """``features (B, T, 2 CHANNELS, H, Y)`` to the stage's outputs and its hidden state ``(B T, width, H, Y)``."""
        batch = features.shape[:2]

        def by_tile(frames: Tensor) -> Tensor:
            return frames.unflatten(0, batch)

        def by_frame(tiles: Tensor) -> Tensor:
            frames = tiles.flatten(0, 1)
            # Faster in PyTorch; ONNX Runtime picks its own layout.
            return frames.contiguous(memory_format=torch.channels_last) if self.training else frames

        frames = self.head(by_frame(features))
        if self.carry is not None:
            frames = frames + self.carry(hidden)
        frames = frames.relu()

        mean_image, mean_gradient = features.mean(1).chunk(2, 1)
        condition = condition[:, 0].expand(-1, 1, *features.shape[3:])
        still = self.still_head(
            torch.cat([by_tile(frames).mean(1), mean_image, 3 * mean_gradient, condition], 1)
        ).relu()
        still = self.still_tail(still + self.still_body(still).relu())
        if self.training:
            still = still.contiguous(memory_format=torch.channels_last)
        offset, gate_offset = still[:, None].chunk(2, 2)

        earlier, later = (by_tile(tap(frames)) for tap in (self.earlier, self.later))
        mixed = by_tile(frames) + earlier.roll(self.frame_step, 1) + later.roll(-self.frame_step, 1) + offset
        frames = by_frame(mixed).relu()
        update = self.spatial(frames) * by_frame(by_tile(self.gate(frames)) + gate_offset).sigmoid()
        hidden = update if hidden is None else hidden + update
        return by_tile(self.tail(hidden).contiguous()), hidden
