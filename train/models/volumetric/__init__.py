"""The default model: an unrolled network that steers classical operations, voxel by voxel, in Z, Y, X and time.

Each stage looks at the images and at the data gradient, and then

1. steps along that gradient, as far as it chooses for each voxel;
2. blends each voxel with its neighbours in time and space, and its magnitude with that of the other encodings;
3. adds a clipped correction.

The first stages work at half the resolution in the plane, on the centre of k-space, where most samples lie. They cost
a quarter as much. The networks of all stages work at that resolution.

Here images are ``(N, T, V, 2, H, Y)``. The N planes of a 3D scan have ``H = Z``; a 2D scan is one plane with ``H = X``.
"""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from flowinfer.train.layers.precision import mixed_precision
from flowinfer.train.models.volumetric.blending import BLENDS, blended
from flowinfer.train.models.volumetric.levels import CONDITIONS, Level, coarse_level, doubled, fine_level
from flowinfer.train.models.volumetric.networks import ENCODINGS, ErrorNetwork, StageNetwork
from flowinfer.train.models.volumetric.planes import Planes
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.fused_sense import FusedSense
from flowinfer.train.unrolling.losses import error_bar_loss, flow_loss, net_flow_loss
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem, SampledSense, padded_encodings

GAINS = ENCODINGS + 2
"""A voxel has a step length for each encoding alone, one for their mean, and one for the smoothed gradient."""
MAX_CORRECTION = 4.0
GRADIENT_FLOOR = 0.02
"""A network sees the gradient over its own size, but a smaller one is not magnified further."""
ERROR_BAR_WEIGHT = 0.03
Width = Annotated[int, Field(gt=0, multiple_of=2)]


class Model(Method):
    max_encodings = ENCODINGS
    readout_halo = 1
    bytes_per_voxel_frame = 1500
    tile_planes = 11
    takes_small_tiles = True
    states_error = True
    falls_back = True
    scalings = ("static-noise",)

    def __init__(
        self,
        *,
        coarse_stages: PositiveInt = 3,
        fine_stages: PositiveInt = 3,
        width: Width = 48,
        mixed_precision: bool = False,
    ) -> None:
        """``mixed_precision`` acts in training only."""
        super().__init__()
        self.mixed_precision = mixed_precision
        outputs = 2 * ENCODINGS + GAINS + BLENDS
        self.stages = nn.ModuleList(
            StageNetwork(
                width, outputs, is_fine=number >= coarse_stages, is_first=not number, frame_step=1 + (number % 3 == 1)
            )
            for number in range(coarse_stages + fine_stages)
        )
        self.coarse_stages = coarse_stages
        self.relaxations = nn.Parameter(torch.zeros(coarse_stages))
        self.error = ErrorNetwork(width, CONDITIONS)

    def loss(
        self, example: Example, step: int, *, detail: float = 0.5, net_flow: float = 0.5, ramp_steps: int = 1
    ) -> Tensor:
        """``detail`` and ``net_flow`` rise from nothing over ``ramp_steps``, as early on they only add noise."""
        ramp = min(1, (step + 1) / ramp_steps)
        problem = Problem(**example.inputs)
        images, error_rad = self._images_and_error(problem)
        compared = problem.as_complex(images), example.target, example.vessels
        return (
            flow_loss(*compared, ramp * detail)
            + ramp * net_flow * net_flow_loss(*compared)
            + ERROR_BAR_WEIGHT * error_bar_loss(problem.as_output(error_rad)[0, 1:, ..., 0], *compared)
        )

    def solve(self, problem: Problem) -> Tensor:
        return self._images_and_error(problem)[0]

    def output(self, problem: Problem) -> Tensor:
        return problem.as_output(torch.cat(self._images_and_error(problem), 3))

    def _images_and_error(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return the images ``(B, T, V, 2, X Z, Y)`` and their phases' standard error, with 1 in place of 2."""
        planes = Planes(problem, FusedSense if self.training else SampledSense)
        level, residual_of_still = coarse_level(planes)
        images, hidden = level.still.expand(-1, planes.frames, -1, -1, -1, -1), None
        for number, network in enumerate(self.stages):
            if number == self.coarse_stages:
                images = planes.still + doubled(images - level.still, planes.still)
                level, residual = fine_level(planes, images)
            else:
                residual = level.residual(images) if number else residual_of_still
            gradient = level.gradient(residual)
            size = (gradient.detach().square().flatten(2).mean(2) + 1e-8).sqrt()
            conditions = level.conditions(size)
            seen = [images, gradient * (1 / (size + GRADIENT_FLOOR))[..., None, None, None, None]]
            with mixed_precision(images, self.mixed_precision and self.training):
                features = torch.cat([padded_encodings(each, ENCODINGS) for each in seen], 2).flatten(2, 3)
                outputs, hidden = network(features, conditions, hidden, planes)
            images = self._updated(images, gradient, outputs.float(), level, number)
        assert hidden is not None
        error_rad = self.error(hidden.float(), conditions, images.detach())
        return planes.as_tiles(images), planes.as_tiles(error_rad)

    def _updated(self, images: Tensor, gradient: Tensor, outputs: Tensor, level: Level, number: int) -> Tensor:
        """Do what a stage's ``outputs (N, T, channels, H, Y)`` ask for."""
        encodings = images.shape[2]
        correction, amounts = outputs.split([2 * ENCODINGS, GAINS + BLENDS], 2)
        own, common, smooth, *blends = amounts.sigmoid()[:, :, :, None].split([ENCODINGS] + [1] * (BLENDS + 2), 2)
        step = (
            own[:, :, :encodings] * gradient + common * gradient.mean(2, keepdim=True) + smooth * level.blur(gradient)
        )
        if number < self.coarse_stages:
            length = 4 * (3 * self.relaxations[number]).exp() * level.line_search(step, gradient)
            step = length[..., None, None, None, None] * step
        correction = correction.unflatten(2, (ENCODINGS, 2))[:, :, :encodings].clamp(-MAX_CORRECTION, MAX_CORRECTION)
        return blended(images + step, blends, correction, level)
