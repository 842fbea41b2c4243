"""The gradients of the PyTorch operators and layers, against finite differences in double precision."""

import pytest
import torch
from small_tiles import small_tile
from torch.autograd import gradcheck

from flowinfer.train.data.batches import make_example
from flowinfer.train.layers.borrowed_grid import Grid
from flowinfer.train.layers.branches import BRANCHES, Convolution, fold, unfold
from flowinfer.train.layers.padding import edge_padded, reflection_padded, zero_padded
from flowinfer.train.layers.splines import piecewise_linear
from flowinfer.train.unrolling.operators import Problem, SampledSense, conjugate_gradients
from flowinfer.train.unrolling.ssim import ssim


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check(function, *inputs):
    assert gradcheck(function, inputs, fast_mode=True)


def check_linear_pair(forward, adjoint, values):
    """Both have true gradients, and the hand-written ``adjoint`` is what autograd derives from ``forward``."""
    others = random(*forward(values).shape)
    check(forward, values)
    check(adjoint, others)
    torch.testing.assert_close(adjoint(others), torch.autograd.grad(forward(values), values, others)[0])


@pytest.fixture(params=[(2, 5), (2, 6), (7, 1)], ids=["odd", "even", "2D"])
def problem(request):
    inputs = make_example(small_tile(2, *request.param, rate=3), "static-image", [0, 1]).inputs
    return Problem(**{name: each.double() if each.is_floating_point() else each for name, each in inputs.items()})


def test_the_forward_model(problem):
    check_linear_pair(problem.sense.forward, problem.sense.adjoint, random(*problem.start.shape))


def test_the_forward_model_on_the_whole_grid(problem):
    sense = Grid(problem).sense
    check_linear_pair(sense.forward, sense.adjoint, random(*problem.start.shape))


def test_the_forward_model_by_its_coil_maps(problem):
    def normal(maps, images):
        return SampledSense(problem.ky, problem.weights, maps).normal(images)

    check(normal, random(*problem.maps.shape), random(*problem.start.shape))


def test_the_data_gradient_is_that_of_the_squared_residual(problem):
    images = random(*problem.start.shape)
    (expected,) = torch.autograd.grad((problem.sense.forward(images) - problem.data).square().sum() / 2, images)
    torch.testing.assert_close(problem.gradient(images), expected)


def test_conjugate_gradients(problem):
    def solve(start, weight):
        def system(images):
            return problem.sense.normal(images) + weight.exp() * images

        return conjugate_gradients(system, start, -problem.gradient(start), 3, (1, 2, 3, 4, 5))

    check(solve, random(*problem.start.shape), random())


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("size", [3, 5])
def test_the_branches_convolutions(branch, size):
    kernel, volumes = random(3, 2, size, size, size), random(1, 3, 2, 2, 4, 5, 6)
    convolution, folded = Convolution(kernel.detach(), size), fold(volumes, branch)
    check_linear_pair(
        lambda values: convolution.stacked(fold(values, branch)),
        lambda responses: unfold(convolution.adjoint(responses, folded), branch, volumes),
        volumes,
    )
    check(lambda kernel: Convolution(kernel, size).forward(folded.detach()), kernel)


def test_the_splines_inside_and_beyond_their_knots():
    check(lambda values, knots: piecewise_linear(values, knots, -1, 1, 0.8), random(2, 3, 20), random(3, 7))


@pytest.mark.parametrize("size", [1, 4])
def test_the_paddings(size):
    check(lambda values: zero_padded(edge_padded(reflection_padded(values, 1), 1), 1, 1, 2), random(2, size, 3))


def test_the_structural_similarity():
    reference, roi = random(2, 3, 4, 5).detach().abs(), torch.rand(3, 4, 5, dtype=torch.float64)
    check(lambda magnitude: ssim(magnitude, reference, roi), random(2, 3, 4, 5))
