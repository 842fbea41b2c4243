import os
import pickle
import socket
import subprocess

import pytest
import torch
from support import BIN, assert_refused, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flowinfer.export.parity import parity_inputs
from flowinfer.runtime import FlowError
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.data.batches import Batches, Simulator
from flowinfer.train.fitting import loop
from flowinfer.train.fitting.beginning import first_checkpoint
from flowinfer.train.fitting.optimisation import Optimisation
from flowinfer.train.models import build_model
from flowinfer.train.recipe import load_recipe

RECIPE = """
method = "default"
architecture = { stages = 2, width = 8 }
learning_rate = 2e-3
matrix_learning_rate = 1e-2
warm_up_steps = 2
validate_every = 4
validation_examples = 2
phases = [{ steps = 8, voxel_frames = 2000 }]
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "tiny.toml").write_text(RECIPE)
    assert run(train_main, folder / "tiny.toml", "-o", folder / "tiny.pt").exit_code == 0
    return folder / "tiny.pt"


@pytest.mark.parametrize("name", ["default", "clear", "flowmodl", "jssl", "cmag"])
def test_shipped_weights_come_from_the_shipped_recipe(name):
    checkpoint = load_checkpoint(name)
    assert checkpoint.recipe == load_recipe(name)
    assert checkpoint.step == checkpoint.recipe.steps


def test_losses_are_logged_for_tensorboard(trained):
    log = EventAccumulator(str(trained.with_suffix(".logs"))).Reload()
    assert [event.step for event in log.Scalars("validation loss")] == [0, 4, 8]


@pytest.mark.parametrize("name", ["default", "flowmodl", "jssl", "cmag", "clear"])
def test_any_model_learns_from_a_sites_undersampled_scans_alone(name, scan_file, tmp_path):
    scans = {"data": [], "self_supervised_data": [str(scan_file)], "validation_data": []}
    recipe = load_recipe("self-supervised", start_from=name, **scans).shortened(2)
    loop.train(recipe, tmp_path / "tuned.pt")
    tuned, shipped = (load_checkpoint(each) for each in (tmp_path / "tuned.pt", name))
    after, before = (torch.cat([values.flatten() for values in each.model.parameters()]) for each in (tuned, shipped))
    assert 0 < (after - before).norm() < 0.01 * before.norm()
    assert tuned.info().trained_on == f"{shipped.info().trained_on}; then 1 recorded scan(s), 2 steps"


def test_undersampled_scans_are_no_reference(scan_file, tmp_path):
    assert_refused(run(train_main, "fine-tune", "--data", scan_file, "-o", tmp_path / "a.pt"), "--self-supervised")


def test_two_processes_average_their_gradients(trained, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [
        BIN / "torchrun",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
        "--no-python",
    ]
    command = [BIN / "flow-train", trained.with_suffix(".toml"), "--steps", "1", "-o", tmp_path / "two.pt"]
    subprocess.run([*launch, *command], check=True, capture_output=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    recipe = load_checkpoint(trained).recipe.shortened(1)
    model = first_checkpoint(recipe, tmp_path / "none.pt").model
    gradients = []
    for rank in (0, 1):
        (example,) = Batches(recipe, [Simulator()], [], rank)[0]
        parts = torch.autograd.grad(model.loss(example, 0), list(model.parameters()))
        gradients.append([part / torch.nn.utils.get_total_norm(parts).clamp_min(1) for part in parts])
    Optimisation(model, recipe).step(0, 1.0, [(a + b) / 2 for a, b in zip(*gradients, strict=True)])
    torch.testing.assert_close(load_checkpoint(tmp_path / "two.pt").model.state_dict(), model.state_dict())


def test_a_wild_step_is_undone_and_a_plateau_lowers_the_rate():
    recipe, model = load_recipe("jssl-paper"), torch.nn.Linear(1, 1, bias=False)
    optimisation, first = Optimisation(model, recipe), model.weight.item()
    optimisation.step(1, 1.0, [torch.ones(1, 1)])
    assert model.weight.item() == pytest.approx(first - recipe.learning_rate)
    optimisation.step(2, 9.0, [torch.ones(1, 1)])
    assert model.weight.item() == first
    factors = [optimisation.note_validation(loss) or optimisation.rate_factor(5) for loss in (2, 1, 1, 1, 1, 1)]
    assert factors == pytest.approx([1, 1, 1, 1, 0.7, 0.7])


def test_wild_weights_cannot_make_the_model_diverge():
    torch.manual_seed(0)
    model = build_model("default", {}).eval()
    _, arrays = next(parity_inputs(load_checkpoint("default").info()))
    inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
    with torch.no_grad():
        for values in model.parameters():
            values.normal_()
        assert model(**inputs).abs().max() < 1e3


@pytest.mark.parametrize("contents", [b"", b"no checkpoint", pickle.dumps(print, 2)])
def test_foreign_checkpoints_are_refused(contents, tmp_path):
    (tmp_path / "other.pt").write_bytes(contents)
    with pytest.raises(FlowError, match="not a checkpoint"):
        load_checkpoint(tmp_path / "other.pt")


def test_a_mistyped_recipe_names_the_key(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace("warm_up", "warmup"))
    with pytest.raises(FlowError, match="warmup_steps"):
        load_recipe(str(tmp_path / "recipe.toml"))
