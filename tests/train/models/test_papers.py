"""The papers' methods against their equations, and their shipped weights against the phantom."""

from dataclasses import replace

import numpy as np
import paper_equations
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_tiles import dense, small_tile
from support import simulate

from flowinfer.runtime import reconstruct
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve import tiles
from flowinfer.runtime.solve.low_rank import shrink_blocks
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.data.batches import make_example, withheld_points
from flowinfer.train.evaluation.scores import score_velocity
from flowinfer.train.models import build_model
from flowinfer.train.models.clear import Objective
from flowinfer.train.models.cmag import magnitude_pull
from flowinfer.train.recipe import SelfSupervision
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.unrolling.nmapg import nmapg
from flowinfer.train.unrolling.operators import Problem

SLAB = {"matrix": (3, 48, 16), "frames": 12, "coils": 10, "rate": 10, "thin": True}


@pytest.mark.parametrize(
    ("method", "wrapper", "tile"),
    [
        ("jssl", "state_dict", small_tile()),
        ("flowmodl", None, small_tile()),
        ("cmag", "model_state_dict", small_tile(2, 8, 1, 6, Pattern.INTERLEAVED)),
    ],
)
def test_an_imported_checkpoint_follows_the_authors_equations(method, wrapper, tile, tmp_path):
    torch.manual_seed(0)
    weights, (kspace, mask, maps, rate) = paper_equations.Weights(), dense(tile)
    expected = getattr(paper_equations, method)(weights, kspace, mask, maps, rate).numpy()
    torch.save({wrapper: dict(weights)} if wrapper else dict(weights), tmp_path / "theirs.pt")
    checkpoint = load_checkpoint(tmp_path / "theirs.pt")
    example = make_example(replace(tile, images=expected), checkpoint.recipe.scaling, range(len(kspace)))
    with torch.no_grad():
        assert (checkpoint.model.estimate(example) - example.target).norm() < 1e-4 * example.target.norm()


@pytest.mark.parametrize("imported", [True, False])
def test_clears_objective_and_its_analytic_gradient(imported, tmp_path):
    torch.manual_seed(0)
    tile, weights = small_tile(1), paper_equations.Weights()
    problem = Problem(**make_example(tile, "rms-per-encoding", [0]).inputs)
    images = (problem.first_images() + 0.05 * torch.randn(problem.start.shape)).requires_grad_()
    model = build_model("clear", {})
    if imported:
        kspace, *rest = dense(tile)
        kspace = kspace / np.sqrt(np.square(np.abs(tile.samples)).mean())
        expected = paper_equations.clear_objective(weights, problem.as_complex(images).movedim(2, 4), kspace, *rest)
        torch.save({"regularizer_state": dict(weights)}, tmp_path / "theirs.pt")
        model = load_checkpoint(tmp_path / "theirs.pt").model
    objective = Objective(model, problem)
    value = objective.value(images)
    by_autograd = torch.autograd.grad(expected if imported else value, images)[0]
    prior_part = by_autograd - problem.gradient(images)
    assert (objective.gradient(images) - by_autograd).norm() < 1e-3 * prior_part.norm()
    if imported:
        assert value.item() == pytest.approx(expected.item(), rel=1e-5)


def test_clears_two_solvers_reach_the_same_minimum():
    problem = Problem(**make_example(small_tile(1, 2, rate=3), "static-image", [0]).inputs)
    model = load_checkpoint("clear").model
    with torch.no_grad():
        objective = Objective(model, problem)
        values = [objective.value(objective.descend(count)).item() for count in (1, 2, 5, model.iterations)]
        assert values == sorted(values, reverse=True)
        assert values[-1] == pytest.approx(objective.value(model.solve_as_published(problem)).item(), rel=0.01)


def test_nmapg_solves_an_ill_conditioned_quadratic():
    curvature, solution = torch.logspace(-2, 1, 30), torch.linspace(1, 2, 30)
    found, _ = nmapg(
        lambda x: float((curvature * (x - solution) ** 2).sum() / 2),
        lambda x: curvature * (x - solution),
        torch.zeros(30),
        1e-7,
    )
    torch.testing.assert_close(found, solution, atol=0.01, rtol=0)


def test_the_papers_sizes():
    def count(method, part=lambda name: True, **architecture):
        return sum(
            values.numel() for name, values in build_model(method, architecture).named_parameters() if part(name)
        )

    # The papers count a complex weight once.
    assert count("clear") - count("clear", lambda name: "kernels" in name) // 2 == 8_317
    assert (count("flowmodl"), count("flowmodl", blocks=1), count("flowmodl", modl=True)) == (
        4_438_032,
        1_289_232,
        360_217,
    )
    assert count("jssl") - 305 == 319_985
    assert count("cmag", lambda name: name.startswith("network")) == 2_025_666


@pytest.mark.parametrize(
    ("smoothing", "smooth"),
    [
        ("quad-s", lambda size: (size**2 + 1e-4).sqrt()),
        ("smooth-l1", lambda size: torch.where(size < 1, size**2 / 2, size - 0.5)),
        ("pseudo-huber", lambda size: (1 + size**2).sqrt() - 1),
        ("log-exp", lambda size: torch.logaddexp(20 * size, -20 * size) / 20),
    ],
)
def test_each_smoothing_gives_the_gradient_of_its_magnitude_term(smoothing, smooth):
    size = torch.linspace(0.01, 3, 50, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(((smooth(size) - 0.7) ** 2).sum() / 2, size)
    torch.testing.assert_close(size * magnitude_pull(size**2, torch.tensor(0.7), smoothing, 1e-4), expected)


def test_every_variant_of_cmag_trains_and_differs():
    tile = small_tile(2, 7, 1, 4, Pattern.REAL_TIME)
    withheld = withheld_points(
        tile.sampling, SelfSupervision(withheld_share=0.4, kept_radius=2), np.random.default_rng(0)
    )
    labelled, unlabelled = make_example(tile, "peak", [0, 1]), make_example(tile, "peak", [0, 1], withheld)
    variants = [{}, *({"momentum": name} for name in ("polyak", "none", "adam")), {"smoothing": "log-exp"}]
    variants += [{"splitting": "vsqp"}, {"splitting": "pgd"}, {"magnitudes": "oracle"}, {"magnitudes": "none"}]
    losses = set()
    for variant in variants:
        torch.manual_seed(0)
        model = build_model("cmag", {"unrolls": 2, "steps": 2, "widths": [4, 4, 4]} | variant)
        (loss := model.loss(labelled, 0) + model.self_supervised_loss(unlabelled)).backward()
        assert 0 < model.network.head.weight.grad.norm() < np.inf
        losses.add(loss.item())
    assert len(losses) == len(variants)


def test_checkpointing_leaves_flowmodls_gradients_alone():
    example, gradients = make_example(small_tile(), "rms", range(4)), []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = build_model("flowmodl", {"cascades": 2, "width": 4, "cg_steps": 2, "checkpointing": checkpointing})
        gradients.append(torch.autograd.grad(model.loss(example, 9), model.cascades[0].denoiser.tail.weight)[0])
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_withheld_samples_spare_the_centre_and_all_encodings_alike():
    sampling = Sampling.from_mask(np.ones((2, 3, 20, 30), bool))
    withheld = withheld_points(sampling, SelfSupervision(), np.random.default_rng(0)).reshape(sampling.shape)
    assert withheld.mean() == pytest.approx(0.2, abs=0.03)
    assert not withheld[..., 8:13, 13:18].any()
    np.testing.assert_array_equal(*withheld)


def test_low_rank_shrinks_the_singular_values_of_a_block():
    images = to_kspace(np.random.default_rng(0).standard_normal((5, 8, 3, 8)))
    left, values, right = np.linalg.svd(images.reshape(5, -1), full_matrices=False)
    expected = (left * np.maximum(values - values[3], 0)) @ right
    np.testing.assert_allclose(
        shrink_blocks(images, values[3], np.array([3, 1, 5])).reshape(5, -1), expected, atol=1e-6
    )


def relative_error(scan, truth, model):
    velocity = reconstruct(scan, model=model, background="off", unwrap="off").velocity
    return score_velocity(velocity[:, :, truth.roi], truth.velocity[:, :, truth.roi]).relative_error


@pytest.mark.parametrize(
    ("model", "choices"),
    [
        *((name, SLAB) for name in ("clear", "flowmodl", "jssl", "llr")),
        ("clear", SLAB | {"encodings": 2}),
        *(
            (
                "cmag",
                {
                    "matrix": (32, 96, 1),
                    "frames": 24,
                    "encodings": 2,
                    "coils": 10,
                    "pattern": Pattern.INTERLEAVED,
                    "rate": rate,
                },
            )
            for rate in (6, 8)
        ),
    ],
    ids=str,
)
def test_shipped_methods_beat_zero_filling(model, choices):
    scan, truth = simulate(**choices)
    assert relative_error(scan, truth, model) < 0.6 * relative_error(scan, truth, "zero-filled")


@pytest.mark.slow
def test_clears_export_is_within_five_percent_of_nmapg():
    scan, truth = simulate(**SLAB)
    published = relative_error(scan, truth, TorchModel("clear", as_published=True))
    assert relative_error(scan, truth, "clear") == pytest.approx(published, rel=0.05)


def test_cmag_runs_on_3d_scans_and_says_that_it_is_not_trained_for_them(scan):
    about = reconstruct(scan, model="cmag").attributes
    assert about["data_residual"] < 0.2
    assert "demonstration weights" in about["warnings"][1]
    assert "not trained for 3D" in about["model_outside_range"]


@given(st.integers(1, 200), st.integers(1, 5), st.integers(10**6, 10**10))
def test_tiles_cover_the_readout_once_and_keep_their_halo(readout, halo, plane_bytes):
    cut = tiles.tiles_with_halo(readout, halo, plane_bytes, 48)
    assert [x for tile in cut for x in range(readout)[tile.kept]] == list(range(readout))
    assert len({tile.width for tile in cut}) == 1
    for tile in cut:
        assert 0 <= tile.read.start <= max(0, tile.kept.start - halo)
        assert readout >= tile.read.stop >= min(readout, tile.kept.stop + halo)


def test_tiles_and_windows_give_nearly_the_whole_tiles_images(monkeypatch):
    scan, truth = simulate(matrix=(15, 24, 8), frames=6, rate=5, encodings=2)
    whole = reconstruct(scan, model="jssl", coil_maps=truth.maps).images
    monkeypatch.setattr(tiles, "TILE_BYTES", 1)
    windowed = TorchModel("jssl")
    windowed.info.readout_window = 12
    for model in ("jssl", windowed):
        difference = np.linalg.norm(reconstruct(scan, model=model, coil_maps=truth.maps).images - whole)
        assert 0 < difference < 0.03 * np.linalg.norm(whole)
