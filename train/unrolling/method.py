"""What training and export need of a model."""

from torch import Tensor, nn

from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.losses import l1_l2
from flowinfer.train.unrolling.operators import Problem


class Method(nn.Module):
    """The attributes go into the exported model's ``ModelInfo``, which explains them."""

    max_encodings = 1
    readout_halo = 0
    readout_window = 0
    bytes_per_voxel_frame: int

    def solve(self, problem: Problem) -> Tensor:
        """Images ``(B, T, V, 2, X Z, Y)``, in a fixed number of operations that ONNX has."""
        raise NotImplementedError

    def solve_as_published(self, problem: Problem) -> Tensor:
        """Like ``solve``, by the paper's own solver where that cannot be exported."""
        return self.solve(problem)

    def loss(self, example: Example, step: int) -> Tensor:
        """The supervised loss. A subclass's keyword-only arguments are the recipe's ``loss`` table."""
        raise NotImplementedError

    def forward(
        self, samples: Tensor, ky: Tensor, weights: Tensor, maps: Tensor, start: Tensor, rate: Tensor
    ) -> Tensor:
        """Inputs and output as in ``flowinfer.runtime.engines.contract``."""
        problem = Problem(samples, ky, weights, maps, start, rate)
        return problem.as_output(self.solve(problem))

    def solve_for_training(self, problem: Problem, example: Example) -> Tensor:
        """The images that gradients pass through."""
        return self.solve(problem)

    def estimate(self, example: Example) -> Tensor:
        """Complex ``(V, T, X, Z, Y)``, to compare with the target."""
        problem = Problem(**example.inputs)
        return problem.as_complex(self.solve_for_training(problem, example))

    def self_supervised_loss(self, example: Example) -> Tensor:
        """How badly the images from some of the samples predict the others."""
        images, withheld = self.solve_for_training(Problem(**example.inputs), example), Problem(**example.withheld)
        return self.kspace_distance(withheld.sense.forward(images), withheld.data)

    def kspace_distance(self, kspace: Tensor, target: Tensor) -> Tensor:
        """Both are ``(..., 2, C)``."""
        return l1_l2(kspace, target) / 2
