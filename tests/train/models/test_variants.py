"""The papers' finer points and ablations, and the defaults that older checkpoints keep."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import paper_equations
import pytest
import torch
from matplotlib.figure import Figure
from small_tiles import dense, small_tile
from support import assert_refused, run

from flowinfer.export import clear_plot
from flowinfer.export.cli import main as export_main
from flowinfer.runtime import FlowError
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.data.batches import make_example
from flowinfer.train.models import build_model
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.unrolling.operators import Problem, conjugate_gradients

RELEASED = Path(__file__).parents[2] / "released" / "training"
SMALL_CMAG = {"unrolls": 1, "widths": [4, 4, 4]}
SMALL_JSSL = {"stages": 2, "filters": 3, "reach": 1}


def seeded(method, architecture):
    torch.manual_seed(0)
    return build_model(method, architecture)


@pytest.mark.parametrize("rate", [4, 9, 10, 13.7, 20, 30, 42, 51, 60])
def test_clears_spline_is_linear_in_the_inverse_rate(rate):
    branch = seeded("clear", {}).branches["xzy"]
    with torch.no_grad():
        knots = branch.scale_knots.normal_()
        found = branch.alpha(torch.tensor([float(rate)])).flatten()
    np.testing.assert_allclose(found, [paper_equations.clear_scale(row, rate) for row in knots.tolist()], rtol=1e-5)


def test_a_clear_checkpoint_of_release_0_1_0_keeps_that_releases_scales():
    branch = load_checkpoint(RELEASED / "clear-unfinished.pt").model.branches["xzy"]
    for rate, expected in json.loads((RELEASED / "clear-scales.json").read_text()).items():
        np.testing.assert_allclose(branch.alpha(torch.tensor([float(rate)])).detach().flatten(), expected, rtol=1e-5)


@pytest.mark.parametrize("switch", ["conditioned", "momentum", "refine_maps"])
def test_each_ablation_of_jssl_follows_the_authors_equations(switch, tmp_path):
    torch.manual_seed(0)
    tile, weights = small_tile(), paper_equations.Weights()
    expected = paper_equations.jssl(weights, *dense(tile), **{switch: False}).numpy()
    torch.save(dict(weights), tmp_path / "theirs.pt")
    imported = load_checkpoint(tmp_path / "theirs.pt")
    # Their checkpoints show by their tensors whether the other two are off.
    model = build_model("jssl", imported.recipe.architecture | {"momentum": switch != "momentum"})
    model.load_state_dict(imported.model.state_dict())
    example = make_example(replace(tile, images=expected), imported.recipe.scaling, range(4))
    with torch.no_grad():
        assert (model.estimate(example) - example.target).norm() < 1e-4 * example.target.norm()


@pytest.mark.parametrize(
    ("method", "architecture", "switch"),
    [
        *(("jssl", SMALL_JSSL, switch) for switch in ("conditioned", "momentum", "refine_maps")),
        ("flowmodl", {"cascades": 2, "width": 4}, "conditioned"),
        ("flowmodl", {"cascades": 2, "width": 4, "steered": True}, "conditioned"),
    ],
)
def test_an_ablation_starts_from_the_same_other_weights(method, architecture, switch):
    whole, ablated = (seeded(method, architecture | {switch: is_on}).state_dict() for is_on in (True, False))
    others = {name: values for name, values in ablated.items() if "weight_knots" not in name}
    torch.testing.assert_close(others, {name: whole[name] for name in others}, rtol=0, atol=0)


def test_flowmodls_single_step_is_the_first_of_conjugate_gradients():
    problem = Problem(**make_example(small_tile(), "rms", range(4)).inputs)
    # A new denoiser changes nothing, and lambda starts at 0.05.
    model, first = seeded("flowmodl", {"cascades": 1, "width": 4, "cg_steps": 1}), problem.first_images()
    expected = conjugate_gradients(
        lambda images: problem.sense.normal(images) + 0.05 * images, first, -problem.gradient(first), 1, (1, 2, 3, 4, 5)
    )
    torch.testing.assert_close(model.solve(problem), expected)


def test_the_shipped_clear_grows_no_stronger_below_its_last_knot():
    branch = load_checkpoint("clear").model.branches["tzy"]
    torch.testing.assert_close(branch.alpha(torch.tensor([2.0])), branch.alpha(torch.tensor([9.0])))


def test_conventional_pgd_is_one_gradient_step_from_the_denoised_images():
    problem = Problem(**make_example(small_tile(2, 8, 1, 6, Pattern.INTERLEAVED), "peak", [0]).inputs)
    model = seeded("cmag", SMALL_CMAG | {"splitting": "pgd", "magnitudes": "none"})
    with torch.no_grad():
        first = problem.first_images()
        denoised = model.network(first.flatten(0, 2), torch.tensor(1.0)).reshape(first.shape)
        torch.testing.assert_close(model.solve(problem), denoised - 0.15 * problem.gradient(denoised))


def test_a_pgd_checkpoint_of_release_0_1_0_keeps_its_ten_steps(tmp_path):
    contents = torch.load(RELEASED / "finished.pt", weights_only=True)
    architecture = SMALL_CMAG | {"splitting": "pgd"}
    contents["recipe"] |= {"method": "cmag", "architecture": architecture}
    contents["state_dict"] = build_model("cmag", architecture | {"steps": 10}).state_dict()
    torch.save(contents, tmp_path / "pgd.pt")
    assert load_checkpoint(tmp_path / "pgd.pt").model.steps == 10


def test_cmags_baseline_can_differ_in_the_magnitude_term_alone():
    example = make_example(small_tile(2, 8, 1, 6, Pattern.INTERLEAVED), "peak", [0])
    whole, baseline = (
        seeded("cmag", SMALL_CMAG | each) for each in ({}, {"magnitudes": "none", "baseline_by_cg": False})
    )
    with torch.no_grad():
        assert not torch.allclose(whole.estimate(example), baseline.estimate(example), atol=1e-3)
        whole.magnitude_weights.zero_()
        torch.testing.assert_close(whole.estimate(example), baseline.estimate(example))


def test_a_mistyped_option_is_refused():
    with pytest.raises(FlowError, match="unknown option"):
        build_model("clear", {"iteration": 3})


def test_the_plot_of_speeds_states_the_fitted_line():
    panel = Figure().subplots()
    # The residuals of y = 0.8 x + 2 are +3, -3, -3, +3, so R squared is 320 / (320 + 36).
    clear_plot.draw_speeds(panel, np.array([0.0, 10, 20, 30]), np.array([5.0, 7, 15, 29]))
    assert panel.get_legend_handles_labels()[1][-1] == "y = 0.80 x +2.0, R² = 0.90"


def test_clear_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(clear_plot, "MATRIX", (2, 24, 10))
    monkeypatch.setattr(clear_plot, "FRAMES", 4)
    monkeypatch.setattr(clear_plot, "RATES", (3, 5))
    assert run(export_main, "clear", "--plot", tmp_path / "clear.png").exit_code == 0
    assert (tmp_path / "clear.png").stat().st_size > 20_000
    assert_refused(run(export_main, "jssl", "--plot", tmp_path / "jssl.png"), "this checkpoint is jssl")
