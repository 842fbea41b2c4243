"""The parts of the default model, against what they stand for."""

import numpy as np
import pytest
import torch
from small_tiles import small_tile
from torch.autograd import gradcheck

from flowinfer.train.data.batches import make_example
from flowinfer.train.models import build_model
from flowinfer.train.models.volumetric.levels import coarse_level, doubled, fine_level
from flowinfer.train.models.volumetric.planes import Planes
from flowinfer.train.unrolling.losses import INTERVAL_90, error_bar_loss
from flowinfer.train.unrolling.operators import Problem, SampledSense, central_rows


def problem_of(tile):
    inputs = make_example(tile, "static-noise", range(tile.sampling.shape[0])).inputs
    return Problem(**{name: each.double() if each.is_floating_point() else each for name, each in inputs.items()})


def bump(size, positions):
    return torch.exp(-(((positions - 0.45 * size) / (0.14 * size)) ** 2)).double()


@pytest.mark.parametrize(("partitions", "lines"), [(24, 32), (23, 29)])
def test_a_smooth_image_has_the_same_central_samples_on_the_coarse_grid(partitions, lines):
    def samples(step, coarse_of):
        z, y = (bump(size, torch.arange(0, size, step) + (step - 1) / 2) for size in (partitions, lines))
        maps = torch.tensor([0.6, 0.8]).double().expand(1, 1, 1, len(z), len(y), 2)
        ky = (torch.arange(5) + lines // 2 - 2).expand(1, 1, len(z), -1)
        image = torch.stack([torch.outer(z, y), -2 * torch.outer(z, y)])[None, None, None]
        return SampledSense(ky, None, maps, coarse_of).forward(image)

    coarse, fine = samples(2, (partitions, lines)), samples(1, None)
    torch.testing.assert_close(coarse, fine[:, :, central_rows(partitions, coarse.shape[2])], atol=0.01, rtol=0)


def test_doubling_gives_back_a_smooth_image():
    fine, coarse = (
        torch.outer(*(bump(size, torch.arange(0, size, step) + (step - 1) / 2) for size in (23, 30))) for step in (1, 2)
    )
    torch.testing.assert_close(doubled(coarse, fine), fine, atol=0.02, rtol=0)


@pytest.mark.parametrize(("readout", "partitions"), [(3, 5), (7, 1)], ids=["3D", "2D"])
def test_both_levels_have_true_gradients_that_lower_their_residual(readout, partitions):
    planes = Planes(problem_of(small_tile(2, readout, partitions, rate=3)), SampledSense)
    coarse, _ = coarse_level(planes)
    for level in (coarse, fine_level(planes, planes.still)[0]):
        images = level.still.expand(-1, planes.frames, -1, -1, -1, -1).clone().requires_grad_()
        assert gradcheck(lambda images, level=level: level.gradient(level.residual(images)), images, fast_mode=True)
        gradient = level.gradient(level.residual(images))
        stepped = images + level.line_search(gradient, gradient)[..., None, None, None, None] * gradient
        assert level.gradient(level.residual(stepped)).norm() < gradient.norm()


def test_training_and_export_compute_the_same_although_their_layouts_differ():
    torch.manual_seed(0)
    model = build_model("volumetric", {"coarse_stages": 1, "fine_stages": 2, "width": 8})
    for values in model.parameters():
        values.data += 0.05 * torch.randn_like(values)
    problem = Problem(**make_example(small_tile(), "static-noise", range(4)).inputs)
    torch.testing.assert_close(model.train().output(problem), model.eval().output(problem), atol=1e-4, rtol=1e-4)


def test_the_loss_on_error_bars_is_least_where_nine_in_ten_errors_lie_within_them():
    torch.manual_seed(0)
    target = torch.ones(2, 50, 4, 10, 10, dtype=torch.complex64)
    error_rad = 0.2 * torch.randn(target[1].shape)
    images = torch.stack([target[0], torch.polar(torch.ones_like(error_rad), error_rad)])
    bars = np.linspace(0.1, 0.4, 31)
    losses = [error_bar_loss(torch.full(target[1:].shape, bar), images, target, torch.ones(4, 10, 10)) for bar in bars]
    assert (error_rad.abs() <= INTERVAL_90 * bars[np.argmin(losses)]).float().mean() == pytest.approx(0.9, abs=0.02)
