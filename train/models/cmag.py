"""C+Mag: unrolled ADMM on each frame, told the k-space magnitudes of neighbouring frames on the lines that it lacks.

    |y - E_Omega x|^2 + lambda |r - |E_Delta x||^2 + R(x)

It is a 2D method. A 3D scan goes through it as (Z, Y) planes.

M. Saberi et al., "Harnessing Magnitude-Only and Complex Measurements for Improved Dynamic MRI Reconstruction with
Learned Priors", IEEE Transactions on Biomedical Engineering, 2026, arXiv:2608.18036.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

from flowinfer.runtime.errors import FlowError
from flowinfer.train.layers.borrowed_grid import Grid, squared_modulus
from flowinfer.train.layers.time_unet import TimeUnet
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import flow_loss, l1_l2
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem, conjugate_gradients
from flowinfer.train.unrolling.repeat import repeat

SHARPNESS = 20.0
"""The paper's softplus, which keeps parameters positive, and its log-exp smoothing both have this sharpness."""
ADAM_DECAYS = (0.9, 0.999)
ADAM_FLOOR = 1e-5
"""With a lower floor on the squared gradient, rounding would set the direction of steps where the gradient vanishes."""
Smoothing = Literal["quad-s", "smooth-l1", "pseudo-huber", "log-exp"]


def _positive(raw: Tensor) -> Tensor:
    return softplus(SHARPNESS * raw) / SHARPNESS


def _raw_of_positive(value: Tensor) -> Tensor:
    return value + (-torch.expm1(-SHARPNESS * value)).log() / SHARPNESS


class Model(Method):
    def __init__(
        self,
        *,
        unrolls: PositiveInt = 10,
        steps: PositiveInt | None = None,
        widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 64, 96),
        magnitudes: Literal["neighbours", "oracle", "none"] = "neighbours",
        smoothing: Smoothing = "quad-s",
        momentum: Literal["nesterov", "polyak", "none", "adam"] = "nesterov",
        splitting: Literal["admm", "vsqp", "pgd"] = "admm",
        epsilon: PositiveFloat = 1e-4,
        first_step_length: PositiveFloat | None = None,
        baseline_by_cg: bool = True,
    ) -> None:
        """Each unroll has 10 inner ``steps`` unless they are given, or the one step of conventional PGD.

        Without ``magnitudes``, the inner steps of ADMM and VSQP are conjugate gradients, as in the paper's baseline.
        With ``baseline_by_cg`` off they stay as they are, so that the magnitude term is the only difference.

        ``first_step_length`` is 0.15 unless given, or 0.01 for Adam, which moves every voxel by about that much.
        """
        super().__init__()
        steps = steps or (1 if splitting == "pgd" else 10)
        self.by_cg = baseline_by_cg and magnitudes == "none" and splitting != "pgd"
        self.unrolls, self.steps, self.magnitudes, self.epsilon = unrolls, steps, magnitudes, epsilon
        self.smoothing, self.momentum, self.splitting = smoothing, momentum, splitting
        self.bytes_per_voxel_frame = 2000 + 80 * widths[0]
        self.network = TimeUnet(widths)
        # The first values are the authors'.
        self.penalties = nn.Parameter(_raw_of_positive(torch.full((unrolls,), 0.2)))
        self.dual_steps = nn.Parameter(_raw_of_positive(torch.full((unrolls,), 0.2)))
        self.magnitude_weights = nn.Parameter(torch.full((unrolls,), 0.15))
        first_step_length = first_step_length or (0.01 if momentum == "adam" else 0.15)
        self.step_lengths = nn.Parameter(_raw_of_positive(torch.full((unrolls, steps), first_step_length)))
        self.momenta = nn.Parameter(torch.full((unrolls, steps), 0.9))

    def solve(self, problem: Problem) -> Tensor:
        if self.magnitudes == "oracle":
            raise FlowError("the oracle needs the true image, so it can be trained and validated but not deployed")
        return self._unroll(problem, Grid(problem))

    def solve_for_training(self, problem: Problem, example: Example) -> Tensor:
        return self._unroll(problem, self._training_grid(problem, example))

    def _training_grid(self, problem: Problem, example: Example) -> Grid:
        """A withheld point is left out of the magnitude term, and the oracle is given the true magnitudes."""
        grid = Grid(problem)
        if example.withheld:
            grid.missing = grid.missing * (1 - Grid(Problem(**example.withheld)).acquired)
        elif self.magnitudes == "oracle":
            grid.borrowed = squared_modulus(grid.sense.forward(_as_images(example.target))).sqrt()
            grid.missing = 1 - grid.acquired
        return grid

    def loss(self, example: Example, step: int, *, frame_step: PositiveInt = 1, flow: NonNegativeFloat = 0) -> Tensor:
        """The loss is the relative l1-l2 error of each ``frame_step``-th frame, plus ``flow`` times a velocity loss."""
        whole = self._training_grid(Problem(**example.inputs), example)
        frames = slice(step % min(frame_step, example.target.shape[1]), None, frame_step)
        cut = {name: values[:, :, frames] for name, values in example.inputs.items() if name in ("samples", "weights")}
        problem = Problem(**example.inputs | cut | {"ky": example.inputs["ky"][:, frames]})
        grid = Grid(problem)
        grid.borrowed, grid.missing = whole.borrowed[frames], whole.missing[frames]
        images, target = problem.as_complex(self._unroll(problem, grid)), example.target[:, frames]
        return l1_l2(images, target) + flow * flow_loss(images, target, example.vessels)

    def kspace_distance(self, kspace: Tensor, target: Tensor) -> Tensor:
        return l1_l2(torch.complex(*kspace.unbind(-2)), torch.complex(*target.unbind(-2)))

    def _unroll(self, problem: Problem, grid: Grid) -> Tensor:
        first = problem.first_images()

        def unroll(number: Tensor, images: Tensor, dual: Tensor) -> tuple[Tensor, ...]:
            change = (images + dual - problem.start).flatten(0, 2)
            denoised = problem.start + self.network(change, number.float() + 1).reshape(images.shape)
            anchor, penalty = denoised - dual, _positive(self.penalties[number])
            if self.by_cg:
                images = conjugate_gradients(
                    lambda direction: problem.sense.normal(direction) + penalty * direction,
                    problem.start,
                    first - problem.start + penalty * (anchor - problem.start),
                    self.steps,
                    (3, 4, 5),
                )
            elif self.splitting == "pgd":
                images = self._descend(grid, denoised, anchor, 0 * penalty, number)
            else:
                images = self._descend(grid, first, anchor, penalty, number)
            if self.splitting == "admm":
                return images, dual + _positive(self.dual_steps[number]) * (images - denoised)
            return images, dual

        dual = first - problem.start if self.by_cg and self.splitting == "admm" else torch.zeros_like(first)
        return repeat(self.unrolls, unroll, first, dual)[0]

    def _descend(self, grid: Grid, start: Tensor, anchor: Tensor, penalty: Tensor, number: Tensor) -> Tensor:
        """Take unroll ``number``'s inner steps on the two data terms plus ``penalty |x - anchor|^2``."""
        weight = grid.missing * self.magnitude_weights[number] * float(self.magnitudes != "none")
        lengths, momenta = _positive(self.step_lengths[number]), self.momenta[number]

        def gradient(images: Tensor) -> Tensor:
            kspace = grid.sense.forward(images)
            pull = magnitude_pull(squared_modulus(kspace), grid.borrowed, self.smoothing, self.epsilon)
            return grid.sense.adjoint((grid.weights + weight * pull) * kspace - grid.data) + penalty * (images - anchor)

        def step(index: Tensor, images: Tensor, mean: Tensor, energy: Tensor) -> tuple[Tensor, ...]:
            kept = momenta[index]
            match self.momentum:
                case "nesterov":
                    move = mean = kept * mean + gradient(images - kept * mean)
                case "polyak":
                    move = mean = kept * mean + (1 - kept) * gradient(images)
                case "none":
                    move = gradient(images)
                case "adam":
                    slope, count = gradient(images), index.float() + 1
                    mean_decay, energy_decay = ADAM_DECAYS
                    mean = mean_decay * mean + (1 - mean_decay) * slope
                    energy = energy_decay * energy + (1 - energy_decay) * squared_modulus(slope, 3)
                    size = (energy / (1 - energy_decay**count)).clamp_min(ADAM_FLOOR).sqrt()
                    move = mean / (1 - mean_decay**count) / size
            return images - lengths[index] * move, mean, energy

        nothing = torch.zeros_like(start)
        return repeat(self.steps, step, start, nothing, nothing[:, :, :, :1])[0]


def _as_images(target: Tensor) -> Tensor:
    """Turn a complex target ``(V, T, X, Z, Y)`` into the models' layout ``(1, T, V, 2, X Z, Y)``."""
    return torch.view_as_real(target).permute(1, 0, 5, 2, 3, 4).flatten(3, 4)[None]


def magnitude_pull(squares: Tensor, borrowed: Tensor, smoothing: Smoothing, epsilon: float) -> Tensor:
    """``(s(t) - r) s'(t) / t`` for the smoothed modulus s of ``t = |k|``. Times k it is the gradient of the term."""
    if smoothing == "quad-s":
        return 1 - borrowed / (squares + epsilon).sqrt()
    if smoothing == "pseudo-huber":
        root = (1 + squares).sqrt()
        return (root - 1 - borrowed) / root
    size = squares.clamp_min(1e-12).sqrt()
    if smoothing == "smooth-l1":
        return (torch.where(size < 1, squares / 2, size - 0.5) - borrowed) / size.clamp_min(1.0)
    smooth = size + softplus(-2 * SHARPNESS * size) / SHARPNESS
    return (smooth - borrowed) * torch.tanh(SHARPNESS * size) / size
