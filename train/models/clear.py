"""CLEAR: least squares with a learned, weakly convex fields-of-experts regulariser.

    f(x) = |A x - y|^2 / 2 + lambda / 4 sum_b sum psi(|W_b x|)
    psi(r) = (H(beta alpha r) / beta - H(alpha r)) / alpha^2

H is Huber's function. The paper minimises f by nmAPG, whose line search and stopping test cannot be exported. The
exported form takes a fixed number of nonlinear conjugate-gradient steps on the same f. Each step's length minimises a
quadratic that lies above f, so f never rises.

G. S. Wache and S. Neumayer, "CLEAR: Complex Learned Explicit Analytical Regularization for Ultra-Accelerated 4D Flow
CMR Reconstruction", MICCAI 2026 workshops, arXiv:2609.22950.
"""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from flowinfer.train.layers.branches import BRANCHES, fold, unfold
from flowinfer.train.layers.experts import Branch, Spline
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import weighted_mean
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.nmapg import nmapg
from flowinfer.train.unrolling.operators import Problem
from flowinfer.train.unrolling.repeat import repeat

PER_IMAGE = (1, 3, 4, 5)
"""The axes of one tile's encoding, which is a problem of its own."""
MAX_CONJUGACY = 2.0
"""At most this multiple of the last direction is kept, so that one odd gradient cannot steer many steps."""
ONE_LAYER_FIRST_STRENGTH = 3.0


class Model(Method):
    readout_halo = 4
    bytes_per_voxel_frame = 3000

    def __init__(
        self,
        *,
        iterations: PositiveInt = 40,
        training_iterations: PositiveInt | None = None,
        tolerance: PositiveFloat = 1e-2,
        max_beta: Annotated[float, Field(gt=1)] = 1e4,
        spline: Spline = "linear",
        as_released: bool = False,
        one_layer: bool = False,
        unrolled: bool = False,
    ) -> None:
        """Training solves by nmAPG to ``tolerance``, or more cheaply by ``training_iterations`` of the exported form.

        A low ``max_beta`` keeps f well conditioned, so that few ``iterations`` reach its minimum. The paper's
        ``spline`` in 1 / R is linear. ``as_released`` follows the authors' code, not their paper, in that spline, the
        norm of W and the range of beta.

        With ``one_layer``, W is four filters of 3 x 3 x 3 taps, at a twentieth of the cost. If ``unrolled``, training
        differentiates through all ``iterations``. The paper's one step cannot see that sharp potentials slow the
        solver, and so drives beta to its cap.
        """
        super().__init__()
        self.iterations, self.training_iterations, self.tolerance = iterations, training_iterations, tolerance
        self.unrolled = unrolled
        if one_layer:
            self.readout_halo, self.bytes_per_voxel_frame = 2, 1200
        self.strength = nn.Parameter(torch.tensor(ONE_LAYER_FIRST_STRENGTH if one_layer else 0.0))
        self.branches = nn.ModuleDict(
            {name: Branch(max_beta, spline, as_released, name, one_layer) for name in BRANCHES}
        )

    def solve(self, problem: Problem) -> Tensor:
        return Objective(self, problem).descend(self.iterations)

    def solve_as_published(self, problem: Problem) -> Tensor:
        return self.solve_by_nmapg(problem)[0]

    def solve_by_nmapg(
        self, problem: Problem, note_value: Callable[[float], None] = lambda value: None
    ) -> tuple[Tensor, float]:
        """The images and the solver's last Lipschitz constant. All tiles and encodings share its steps.

        ``note_value`` is given f after each iteration.
        """
        with torch.no_grad():
            objective = Objective(self, problem)
            return nmapg(
                lambda images: float(objective.value(images)),
                objective.gradient,
                problem.first_images(),
                self.tolerance,
                note_value,
            )

    def solve_for_training(self, problem: Problem, example: Example) -> Tensor:
        """Jacobian-free backpropagation: only one step from the solution carries gradients."""
        if self.unrolled:
            return self.solve(problem)
        with torch.no_grad():
            if self.training_iterations is None:
                images, lipschitz = self.solve_by_nmapg(problem)
            else:
                images, lipschitz = Objective(self, problem).descend(self.training_iterations), 1.0
        return images - Objective(self, problem).gradient(images) / lipschitz

    def loss(self, example: Example, step: int, *, vessel_weight: NonNegativeFloat = 0) -> Tensor:
        """The loss is the squared error, summed over voxels. Those in vessels count ``1 + vessel_weight`` times."""
        error = (self.estimate(example) - example.target).abs().square()
        return weighted_mean(error, 1 + vessel_weight * example.vessels) * error[0].numel()


class Objective:
    """The objective f of one problem. Responses ``W_b x`` are ``(N D, 2 filters, H, W)``."""

    def __init__(self, model: Model, problem: Problem) -> None:
        self._problem, self._weight = problem, model.strength.sigmoid() / len(BRANCHES)
        self._branches: list[Branch] = list(model.branches.values())  # type: ignore[arg-type]
        self._layers = [branch.layers(through_norm=model.unrolled) for branch in self._branches]
        self._thresholds = [1 / branch.alpha(problem.rate) for branch in self._branches]

    def _responses(self, images: Tensor) -> list[Tensor]:
        volumes, responses = self._problem.as_volumes(images), []
        for name, (*first_layers, last) in zip(BRANCHES, self._layers, strict=True):
            values = fold(volumes, name)
            for layer in first_layers:
                values = layer.forward(values)
            responses.append(last.stacked(values))
        return responses

    @staticmethod
    def _squares(response: Tensor) -> Tensor:
        real, imag = (response * response).chunk(2, 1)
        return real + imag

    def _curvatures(self, responses: list[Tensor]) -> list[Tensor]:
        """The curvature psi'(r) / r of the quadratic that touches psi at each response and lies above it."""
        curvatures = []
        for branch, threshold, response in zip(self._branches, self._thresholds, responses, strict=True):
            ratio = threshold / self._squares(response).clamp_min(1e-12).sqrt()
            curvatures.append(torch.minimum(ratio, branch.beta()) - ratio.clamp_max(1.0))
        return curvatures

    def _regulariser_gradient(self, responses: list[Tensor], curvatures: list[Tensor], like: Tensor) -> Tensor:
        volumes, parts = self._problem.as_volumes(like), []
        for name, layers, response, curvature in zip(BRANCHES, self._layers, responses, curvatures, strict=True):
            values, folded = response * torch.cat([curvature, curvature], 1), fold(volumes, name)
            for layer in layers[:0:-1]:
                values = layer.adjoint(values, folded).flatten(0, 1)
            parts.append(unfold(layers[0].adjoint(values, folded), name, volumes))
        return self._weight * sum(parts[1:], parts[0]).flatten(4, 5)

    def value(self, images: Tensor) -> Tensor:
        problem = self._problem
        potentials = [
            branch.potential((self._squares(response) + 1e-12).sqrt(), problem.rate).sum()
            for branch, response in zip(self._branches, self._responses(images - problem.start), strict=True)
        ]
        return (problem.sense.forward(images) - problem.data).square().sum() / 2 + self._weight * sum(potentials)

    def gradient(self, images: Tensor) -> Tensor:
        responses = self._responses(images - self._problem.start)
        return self._problem.gradient(images) + self._regulariser_gradient(
            responses, self._curvatures(responses), images
        )

    def descend(self, iterations: int) -> Tensor:
        """Everything that is linear in the images is carried along, so a step applies A, W and their adjoints once."""
        problem, sense = self._problem, self._problem.sense

        def total(values: Tensor) -> Tensor:
            return values.sum(PER_IMAGE, keepdim=True)

        def step(
            _: Tensor, images: Tensor, direction: Tensor, last: Tensor, data_gradient: Tensor, *responses: Tensor
        ) -> tuple[Tensor, ...]:
            curvatures = self._curvatures(list(responses))
            gradient = data_gradient + self._regulariser_gradient(list(responses), curvatures, images)
            # Polak and Ribiere's rule.
            kept = total(gradient * (gradient - last)) / total(last * last).clamp_min(1e-12)
            direction = kept.clamp(0.0, MAX_CONJUGACY) * direction - gradient
            curved, changes = sense.normal(direction), self._responses(direction)
            # The rows of a response run over the tiles and encodings first.
            count = sense.tiles * sense.encodings
            bending = [
                (self._squares(change) * curvature).flatten(1).sum(1).reshape(count, -1)
                for change, curvature in zip(changes, curvatures, strict=True)
            ]
            curvature = total(direction * curved)
            curvature = curvature + self._weight * torch.cat(bending, 1).sum(1).reshape(curvature.shape)
            length = -total(gradient * direction) / curvature.clamp_min(1e-12)
            moved = [
                response + change * length.reshape(-1, 1).expand(rows.shape).reshape(-1, 1, 1, 1)
                for response, change, rows in zip(responses, changes, bending, strict=True)
            ]
            return images + length * direction, direction, gradient, data_gradient + length * curved, *moved

        images = problem.first_images()
        nothing, responses = torch.zeros_like(images), self._responses(images - problem.start)
        return repeat(iterations, step, images, nothing, nothing, problem.gradient(images), *responses)[0]
