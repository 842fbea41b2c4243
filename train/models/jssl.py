"""JSSL-VN, a variational network with momentum, and FlowVN, from which it descends.

Each stage moves the images along a learned regulariser's gradient and a learned function of the k-space residual:

    m <- lambda_R(R) sum_b K_b^T rho_b(K_b x) / F + lambda_D(R) A^H delta(A x - y) + alpha m,    x <- x - m

M. Xue and B. Mei, "Joint Supervised and Self-Supervised Training with Acquisition-Robust Techniques for Accelerated
4D Flow MRI Reconstruction", STACOM 2026. FlowVN is taken as the CMRx4DFlow 2026 challenge released it.
"""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import conv2d, softplus

from flowinfer.train.layers.branches import BRANCHES, Convolution, complex_kernel, fold, unfold
from flowinfer.train.layers.padding import reflection_padded
from flowinfer.train.layers.splines import piecewise_linear
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import cosine_distance, flow_phase, length, multiscale_ssim_loss, weighted_mean
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem, SampledSense

# These are the authors' values.
KNOTS = 71
RESPONSE_RANGE = 3.5
"""The knots of rho reach this far to each side of 0."""
RESIDUAL_RANGE = 7.0
"""The knots of delta reach this far to each side of 0."""
RATE_RANGE = (9.0, 51.0)
"""The knots of the two lambdas are spread evenly over this range of R."""


class Model(Method):
    readout_halo = 4

    def __init__(
        self,
        *,
        stages: PositiveInt = 8,
        filters: PositiveInt = 24,
        reach: PositiveInt = 3,
        flowvn: bool = False,
        window: NonNegativeInt = 0,
        rate_knots: Annotated[int, Field(ge=2)] = KNOTS,
        smooth_start: bool = False,
        conditioned: bool = True,
        momentum: bool = True,
        refine_maps: bool = True,
    ) -> None:
        """Kernels have ``2 reach + 1`` taps. ``flowvn`` leaves the momentum unbounded, the coil maps as they are and
        the last interval of each spline in use. ``smooth_start`` begins from plain descent, not from random splines.

        The last three are the paper's ablations. Each turns one part off, and a seed gives the same other weights.
        Unless they are ``conditioned`` on R, the two lambdas of a stage are plain numbers.
        """
        super().__init__()
        self.flowvn, self.readout_window, self.has_momentum = flowvn, window, momentum
        self.bytes_per_voxel_frame = 500 + 64 * filters
        self._stages = [_Stage(filters, 2 * reach + 1, flowvn, rate_knots, conditioned) for _ in range(stages)]
        self.stages = nn.ModuleList(self._stages)
        self.refinement = _MapRefinement() if refine_maps and not flowvn else None
        if smooth_start:
            for stage in self._stages:
                stage.start_smoothly()

    def solve(self, problem: Problem) -> Tensor:
        images, sense, maps = problem.first_images(), problem.sense, problem.maps
        if self.refinement is not None:
            maps = self.refinement(maps)
            sense = SampledSense(problem.ky, problem.weights, maps)
        uniform = _uniform_kspace_image(maps)
        step = None
        for stage in self._stages:
            update = stage(images, problem, sense, uniform)
            momentum = stage.momentum if self.flowvn else stage.momentum.sigmoid()
            step = update + momentum * step if self.has_momentum and step is not None else update
            images = images - step
        return images

    def loss(
        self,
        example: Example,
        step: int,
        *,
        ssim: NonNegativeFloat = 0.16,
        angle: NonNegativeFloat = 1,
        angle_ramp_steps: PositiveInt = 1,
        velocity: NonNegativeFloat = 1,
        kspace: NonNegativeFloat = 0.3,
    ) -> Tensor:
        """The loss is the l1 error of the images, plus the paper's other terms with these weights."""
        problem, target, roi = Problem(**example.inputs), example.target, example.roi
        solved = self.solve(problem)
        images = problem.as_complex(solved)
        loss = (images - target).abs().mean()
        loss = loss + kspace * self.kspace_distance(problem.sense.forward(solved), problem.data)
        if ssim and roi.any():
            loss = loss + ssim * multiscale_ssim_loss(images, target, roi)
        if len(images) == 1:
            return loss
        phase, true_phase = flow_phase(images), flow_phase(target)
        wrapped = (phase - true_phase + math.pi) % (2 * math.pi) - math.pi
        turned = weighted_mean(cosine_distance(phase, true_phase, 1e-6), roi * length(true_phase, 0))
        loss = loss + angle * min(1, (step + 1) / angle_ramp_steps) * turned
        return loss + velocity * weighted_mean(wrapped.abs(), roi * true_phase.abs())


def _uniform_kspace_image(maps: Tensor) -> Tensor:
    """The adjoint ``(B, 1, 1, 2, X Z, Y)`` of a whole grid of 1 + i, which is an impulse at each plane's centre."""
    real, imag = maps.sum(2).unbind(4)
    rows, columns = (torch.arange(size, device=maps.device) == size // 2 for size in real.shape[2:])
    impulse = rows.to(maps.dtype)[:, None] * columns.to(maps.dtype)
    impulse = impulse * torch.ones_like(impulse).sum().sqrt()
    return (torch.stack([real + imag, real - imag], 1) * impulse).flatten(2, 3)[:, None, None]


class _Stage(nn.Module):
    def __init__(self, filters: int, size: int, flowvn: bool, rate_knots: int, conditioned: bool) -> None:
        super().__init__()
        self.filters, self.size = filters, size
        # JSSL-VN clamps a spline's input one knot short of its upper end.
        self.top = 1.0 if flowvn else 1 - 2 / (KNOTS - 1)
        kernels = torch.randn(len(BRANCHES), filters, size**3)
        kernels = nn.functional.normalize(kernels - kernels.mean(2, keepdim=True), dim=2)
        self.kernels = nn.ParameterList(each.view(filters, 1, size, size, size).clone() for each in kernels)
        self.response_knots, self.residual_knots = (
            nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.05, a=-0.1, b=0.1))
            for shape in ((len(BRANCHES), filters, KNOTS), (1, KNOTS))
        )
        # They are drawn in either case, so that the later stages get the same random numbers.
        weight_knots = 1 + 0.1 * torch.randn(2, rate_knots)
        self.conditioned = conditioned
        self.weight_knots = nn.Parameter(weight_knots if conditioned else torch.ones(2, 1))
        self.momentum = nn.Parameter(torch.ones(()))

    @torch.no_grad()
    def start_smoothly(self) -> None:
        """Make the stage a gradient step of about length 1, on the data and on a weak, edge-preserving prior."""
        grid = torch.linspace(-1, 1, KNOTS)
        self.response_knots.copy_(0.02 * torch.tanh(RESPONSE_RANGE * grid / 0.2))
        self.residual_knots.copy_(RESIDUAL_RANGE * grid)
        if self.conditioned:
            self.weight_knots.fill_(0.5)  # Its softplus is near 1.

    def forward(self, images: Tensor, problem: Problem, sense: SampledSense, uniform: Tensor) -> Tensor:
        volumes = problem.as_volumes(images - problem.start)
        first, *others = (self._branch(volumes, number) for number in range(len(BRANCHES)))
        regulariser = sum(others, first).flatten(4, 5)

        residual = sense.forward(images) - problem.data
        shaped = self._spline(residual.reshape(residual.shape[0], 1, -1), self.residual_knots, RESIDUAL_RANGE)
        # The spline acts on the whole grid, so its value at 0 comes in at every point that was not acquired.
        leak = self.residual_knots[0, KNOTS // 2]
        data = sense.adjoint(shaped.reshape(residual.shape) - leak) + leak * uniform

        weights = self._weights(problem.rate)
        return weights[0] / self.filters * regulariser + weights[1] * data

    def _weights(self, rate: Tensor) -> Tensor:
        """The weights ``(2, 1)`` of the regulariser and of the data term."""
        if not self.conditioned:
            return self.weight_knots
        return softplus(piecewise_linear(rate.expand(1, 2, 1), self.weight_knots, *RATE_RANGE))[0]

    def _spline(self, values: Tensor, knots: Tensor, half_range: float) -> Tensor:
        return piecewise_linear(values, knots, -half_range, half_range, self.top * half_range)

    def _branch(self, volumes: Tensor, number: int) -> Tensor:
        """Real and imaginary parts pass apart through the same filters and splines."""
        kernel, knots = self.kernels[number], self.response_knots[number]
        convolution = Convolution(complex_kernel(kernel, 0 * kernel), self.size)
        folded = fold(volumes, BRANCHES[number])
        shaped = self._spline(convolution.stacked(folded), torch.cat([knots, knots]), RESPONSE_RANGE)
        return unfold(convolution.adjoint(shaped, folded), BRANCHES[number], volumes)


class _MapRefinement(nn.Module):
    """Two complex convolutions over each coil's (Z, Y) plane. Parameters hold the real part, then the imaginary."""

    WIDTH = 16

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(2, self.WIDTH, 1, 3, 3) / 18**0.5)
        self.last = nn.Parameter(torch.zeros(2, 1, self.WIDTH, 3, 3))
        self.first_bias = nn.Parameter(torch.zeros(2 * self.WIDTH))
        self.last_bias = nn.Parameter(torch.zeros(2))
        self.threshold = nn.Parameter(torch.full((self.WIDTH, 1, 1), -0.1))

    def forward(self, maps: Tensor) -> Tensor:
        """Refine ``maps (B, X, C, Z, Y, 2)``. Their root sum of squares stays, or becomes 1 where it was 0."""
        hidden = self._convolve(maps.flatten(0, 2).permute(0, 3, 1, 2), self.first, self.first_bias)
        real, imag = hidden.split(self.WIDTH, 1)
        magnitude = (real.square() + imag.square()).clamp_min(1e-12).sqrt()
        # This is modReLU, which shrinks the modulus and keeps the phase.
        gain = (magnitude + self.threshold).relu() / (magnitude + 1e-3)
        change = self._convolve(hidden * torch.cat([gain, gain], 1), self.last, self.last_bias)
        refined = maps + change.permute(0, 2, 3, 1).reshape(maps.shape)
        before, after = (each.square().sum((2, 5), keepdim=True) for each in (maps, refined))
        return refined * (torch.where(before > 0, before, torch.ones_like(before)) / after.clamp_min(1e-16)).sqrt()

    @staticmethod
    def _convolve(planes: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        padded = reflection_padded(reflection_padded(planes, 2), 3)
        return conv2d(padded, complex_kernel(kernel[0], kernel[1]), bias)
