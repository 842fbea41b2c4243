"""FlowMoDL and plain MoDL: a denoiser of all encodings together, in turn with conjugate gradients on

    |A x - y|^2 + lambda |x - D(x)|^2

T. Gottwald et al., "FlowMoDL: Model-Based Deep Learning with Conjugate-Gradient Data Consistency for Highly
Accelerated 4D Flow MRI Reconstruction", 2026. MoDL is taken as that paper's baseline has it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import conv2d, softplus
from torch.utils.checkpoint import checkpoint

from flowinfer.runtime.errors import FlowError
from flowinfer.train.layers.padding import edge_padded
from flowinfer.train.layers.precision import mixed_precision
from flowinfer.train.layers.steered_denoiser import CHANNELS, ENCODINGS, SteeredDenoiser
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import cosine_distance, flow_loss, flow_phase, length, weighted_mean
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem, conjugate_gradients, padded_encodings

PER_TILE = (1, 2, 3, 4, 5)
"""The inner products of CG run over all encodings, frames and voxels."""
# These are the authors' values.
FIRST_LAMBDA = 0.05
OUTSIDE_ROI_WEIGHT = 0.1
LOG_RATE_CENTRE, LOG_RATE_SPREAD = math.log(30), math.log(5) / 2
"""The denoiser is told ln R, less this centre and over this spread, which suits R from 10 to 50."""
FLOW_DETAIL = 0.25
"""This is the ``detail`` of the default model's loss, where that is added."""
NEGLIGIBLE_WEIGHT = 1e-2
"""A cascade's loss is left out once its weight has decayed below this."""


class Model(Method):
    max_encodings = ENCODINGS
    readout_halo = 3

    def __init__(
        self,
        *,
        cascades: PositiveInt = 8,
        width: PositiveInt = 64,
        blocks: PositiveInt = 4,
        cg_steps: PositiveInt = 10,
        conditioned: bool = True,
        modl: bool = False,
        steered: bool = False,
        mixed_precision: bool = False,
        checkpointing: bool = False,
    ) -> None:
        """``modl`` shares one spatial denoiser among the cascades. A ``steered`` denoiser is ours, and learns far
        sooner than the paper's. The last two act in training only.

        A seed gives the same other weights whether or not the model is ``conditioned`` on R.
        """
        super().__init__()
        if modl and steered:
            raise FlowError("MoDL has a denoiser of its own, so it cannot be steered")
        self.count, self.cg_steps, self.modl = cascades, cg_steps, modl
        self.mixed_precision, self.checkpointing = mixed_precision, checkpointing
        self.bytes_per_voxel_frame = 2500 + (6 if steered else 24) * width
        denoiser = _Steered if steered else _Denoiser
        self.cascades = nn.ModuleList(
            [_Cascade(_SpatialDenoiser(width), conditioned=False)]
            if modl
            else (_Cascade(denoiser(width, blocks, conditioned), conditioned) for _ in range(cascades))
        )

    def solve(self, problem: Problem) -> Tensor:
        return list(self._iterates(problem))[-1]

    def _iterates(self, problem: Problem) -> Iterator[Tensor]:
        images, denoised, features = problem.first_images(), problem.start, None
        for number in range(self.count):
            arguments = (self.cascades[0 if self.modl else number], images, denoised, features, problem)
            if self.checkpointing and self.training:
                images, denoised, features = checkpoint(self._advance, *arguments, use_reentrant=False)
            else:
                images, denoised, features = self._advance(*arguments)
            yield images

    def _advance(
        self, cascade: Any, images: Tensor, denoised: Tensor, features: Tensor | None, problem: Problem
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the new images, what the denoiser made of the old ones, and its features if it hands them on."""
        denoiser, motion = cascade.denoiser, problem.as_volumes(images - problem.start)
        precision = mixed_precision(images, self.mixed_precision and self.training)
        if isinstance(denoiser, _Steered):
            step, film = problem.as_volumes(images - denoised), denoiser.film(problem.rate)
            seen = [padded_encodings(each, ENCODINGS) for each in (motion, step, problem.as_volumes(problem.start))]
            with precision:
                features = denoiser.features(seen, features, film)
                outputs = denoiser.outputs(features)
            change = denoiser.change(outputs.float(), motion, step)
        else:
            volumes = padded_encodings(motion, ENCODINGS).transpose(2, 3)
            with precision:
                change = denoiser(volumes.flatten(2, 3), problem.rate)
            change = change.float().reshape(volumes.shape).transpose(2, 3)[:, :, : images.shape[2]]
        denoised = images + change.flatten(4, 5)
        return self._consistent(denoised, cascade.weight(problem.rate), problem), denoised, features

    def _consistent(self, denoised: Tensor, weight: Tensor, problem: Problem) -> Tensor:
        """Take the CG steps from the ``denoised`` images."""
        sense, descent = problem.sense, -problem.gradient(denoised)
        if self.cg_steps > 1:
            return conjugate_gradients(
                lambda direction: sense.normal(direction) + weight * direction,
                denoised,
                descent,
                self.cg_steps,
                PER_TILE,
            )
        # A single step needs no adjoint. Its curvature hardly depends on the weights, so no gradient is spent on it.
        direction = descent.detach()
        energy = direction.square().sum(PER_TILE).clamp_min(1e-12)
        curvature = sense.energy(sense.forward(direction)).sum(1) / energy
        return denoised + descent / (curvature + weight).reshape(-1, 1, 1, 1, 1, 1)

    def loss(
        self,
        example: Example,
        step: int,
        *,
        velocity: NonNegativeFloat = 0.1,
        relative: NonNegativeFloat = 0.1,
        angle: NonNegativeFloat = 0.1,
        velocity_from_step: NonNegativeInt = 0,
        angle_from_step: NonNegativeInt = 0,
        ramp_steps: PositiveInt = 1,
        depth_decay: NonNegativeFloat = 1e-4,
        flow: NonNegativeFloat = 0,
    ) -> Tensor:
        """Every cascade is supervised, the earlier ones less as training goes on. MoDL has the mean squared error.

        ``flow`` weighs the default model's loss on the last cascade, which the paper does not have.
        """
        problem, target, roi = self.problem_of(example), example.target, example.roi
        weights = [math.exp(-depth_decay * step * back) for back in reversed(range(self.count))]
        iterates = [
            (weight, problem.as_complex(images))
            for weight, images in zip(weights, self._iterates(problem), strict=True)
            if weight >= NEGLIGIBLE_WEIGHT
        ]
        last = iterates[-1][1]
        if self.modl:
            return (last - target).abs().square().mean()

        def ramp(start: int) -> float:
            return min(max((step + 1 - start) / ramp_steps, 0), 1)

        velocity, relative = velocity * ramp(velocity_from_step), relative * ramp(velocity_from_step)
        angle = angle * ramp(angle_from_step)
        to_cm_s = example.venc_cm_s[:, None, None, None, None] / math.pi
        true = to_cm_s * flow_phase(target)

        def term(images: Tensor) -> Tensor:
            loss = weighted_mean((images - target).abs(), roi.clamp_min(OUTSIDE_ROI_WEIGHT))
            if len(images) == 1 or not roi.any():
                return loss
            found = to_cm_s * flow_phase(images)
            speed_error = (roi * (length(true) - length(found)).square()).sum() / (roi * true.square()).sum().add(1e-8)
            loss = loss + velocity * weighted_mean((found - true).abs(), roi) + relative * (speed_error + 1e-8).sqrt()
            return loss + angle * weighted_mean(cosine_distance(found, true, 1e-8), roi)

        loss = torch.stack([weight * term(images) for weight, images in iterates]).sum()
        return loss + flow * flow_loss(last, target, example.vessels, FLOW_DETAIL) if flow else loss


def _conditioning(hidden: int, outputs: int, is_wanted: bool) -> nn.Sequential | None:
    """A small network of R that starts at 0. It is drawn in either case, so that later layers get the same weights."""
    network = nn.Sequential(nn.Linear(1, hidden), nn.ReLU(), _zeroed(nn.Linear(hidden, outputs)))
    return network if is_wanted else None


def _zeroed(layer: nn.Module) -> nn.Module:
    for values in layer.parameters():
        nn.init.zeros_(values)
    return layer


class _Spatial(nn.Conv3d):
    """A convolution of 3 x 3 x 3 taps that repeats the volume's edges."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, volumes: Tensor) -> Tensor:
        return super().forward(edge_padded(edge_padded(edge_padded(volumes, 4), 3), 2))


class _Cascade(nn.Module):
    """A denoiser and its weight lambda. The attributes have the names that the authors' checkpoints use."""

    def __init__(self, denoiser: nn.Module, conditioned: bool) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.lam_raw = nn.Parameter(torch.tensor(math.log(math.expm1(FIRST_LAMBDA))))
        self.lam_mlp = _conditioning(8, 1, conditioned)

    def weight(self, rate: Tensor) -> Tensor:
        return softplus(self.lam_raw if self.lam_mlp is None else self.lam_raw + self.lam_mlp(rate.log()))


class _Denoiser(nn.Module):
    """Convolutions in space and time, modulated by R, give the change to ``(B, T, CHANNELS, X, Z, Y)``."""

    def __init__(self, width: int, blocks: int, conditioned: bool) -> None:
        super().__init__()
        self.width = width
        self.head = _Spatial(CHANNELS, width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"spatial": _Spatial(width, width), "temporal": nn.Conv1d(width, width, 5)})
            for _ in range(blocks)
        )
        self.tail = _zeroed(_Spatial(width, CHANNELS))
        self.cond_mlp = _conditioning(16, 2 * width, conditioned)

    def forward(self, volumes: Tensor, rate: Tensor) -> Tensor:
        gain, offset = _gain_and_offset(self.cond_mlp, self.width, rate)
        hidden = self.head(volumes.flatten(0, 1)) * gain + offset
        for block in self.blocks:
            spatial, temporal = cast(Iterable[nn.Conv1d], block.children())
            frames = spatial(hidden).relu().reshape(volumes.shape[0], volumes.shape[1], self.width, -1).transpose(1, 2)
            mixed = conv2d(frames, temporal.weight[..., None], temporal.bias, padding=(2, 0))
            hidden = (hidden + mixed.transpose(1, 2).reshape(hidden.shape)).relu() * gain + offset
        return self.tail(hidden)


class _Steered(SteeredDenoiser):
    def __init__(self, width: int, blocks: int, conditioned: bool) -> None:
        super().__init__(width, blocks)
        self.cond_mlp = _conditioning(16, 2 * width, conditioned)

    def film(self, rate: Tensor) -> Tensor:
        return torch.stack(_gain_and_offset(self.cond_mlp, self.width, rate))


def _gain_and_offset(conditioning: nn.Module | None, width: int, rate: Tensor) -> tuple[Tensor, Tensor]:
    """Return FiLM's two ``(width, 1, 1, 1)``, which are 1 and 0 without ``conditioning``."""
    told = (rate.log() - LOG_RATE_CENTRE) / LOG_RATE_SPREAD
    film = (told.new_zeros(2 * width) if conditioning is None else conditioning(told))[:, None, None, None]
    return 1 + film[:width], film[width:]


class _SpatialDenoiser(nn.Module):
    """MoDL's denoiser predicts the noise of each frame on its own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [CHANNELS, *[width] * 4, CHANNELS]
        self.convs = nn.ModuleList(map(_Spatial, widths, widths[1:]))
        self.norms = nn.ModuleList(map(nn.BatchNorm3d, widths[1:]))

    def forward(self, volumes: Tensor, rate: Tensor) -> Tensor:
        hidden = volumes.flatten(0, 1)
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            hidden = norm(conv(hidden.relu() if number else hidden))
        return -hidden
