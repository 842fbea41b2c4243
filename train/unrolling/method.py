"""What training and export need of a model."""

from typing import get_args

from torch import Tensor, nn

from flowinfer.runtime.engines.contract import Scaling
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.fused_sense import FusedSense
from flowinfer.train.unrolling.losses import l1_l2
from flowinfer.train.unrolling.operators import Problem


class Method(nn.Module):
    """The attributes go into the exported model's ``ModelInfo``, which explains them."""

    max_encodings = 1
    readout_halo = 0
    readout_window = 0
    bytes_per_voxel_frame: int
    tile_planes = 48
    takes_small_tiles = False
    states_error = False
    falls_back = False
    scalings: tuple[Scaling, ...] = get_args(Scaling)
    """Those that the model can work with."""

    def solve(self, problem: Problem) -> Tensor:
        """Return images ``(B, T, V, 2, X Z, Y)``, in a fixed number of operations that ONNX has."""
        raise NotImplementedError

    def solve_as_published(self, problem: Problem) -> Tensor:
        """Do as ``solve`` does, by the paper's own solver where that cannot be exported."""
        return self.solve(problem)

    def loss(self, example: Example, step: int) -> Tensor:
        """Return the supervised loss. A subclass's keyword-only arguments are the recipe's ``loss`` table."""
        raise NotImplementedError

    def output(self, problem: Problem) -> Tensor:
        """Return the output of the model contract. A model that ``states_error`` adds a third part to it."""
        return problem.as_output(self.solve(problem))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map the inputs of the model contract, in its order, to its output."""
        return self.output(Problem(*inputs))

    def problem_of(self, example: Example) -> Problem:
        """Return the example's problem. In training it has the forward model that is faster under autograd."""
        problem = Problem(**example.inputs)
        if self.training:
            problem.sense = FusedSense(problem.ky, problem.weights, problem.maps)
        return problem

    def solve_for_training(self, problem: Problem, example: Example) -> Tensor:
        """Return the images that gradients pass through."""
        return self.solve(problem)

    def estimate(self, example: Example) -> Tensor:
        """Return complex ``(V, T, X, Z, Y)``, to compare with the target."""
        problem = self.problem_of(example)
        return problem.as_complex(self.solve_for_training(problem, example))

    def self_supervised_loss(self, example: Example) -> Tensor:
        """Return how badly the images from some of the samples predict the others."""
        images, withheld = self.solve_for_training(self.problem_of(example), example), Problem(**example.withheld)
        return self.kspace_distance(withheld.sense.forward(images), withheld.data)

    def kspace_distance(self, kspace: Tensor, target: Tensor) -> Tensor:
        """Return the self-supervised loss between two k-spaces ``(..., 2, C)``."""
        return l1_l2(kspace, target) / 2
