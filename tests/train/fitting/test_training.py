import os
import pickle
import socket
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import BIN, assert_refused, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flowinfer.export.parity import parity_inputs
from flowinfer.runtime import FlowError
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.data.batches import Batches, Simulator
from flowinfer.train.data.coverage import Experience
from flowinfer.train.fitting import loop
from flowinfer.train.fitting.beginning import first_checkpoint
from flowinfer.train.fitting.gradients import batch_gradients
from flowinfer.train.fitting.optimisation import Optimisation
from flowinfer.train.models import build_model
from flowinfer.train.recipe import Phase, load_recipe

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
def test_fine_tuning_on_a_sites_undersampled_scans_stays_near_the_shipped_weights(name, scan_file, tmp_path):
    scans = {"data": [], "self_supervised_data": [str(scan_file)], "validation_data": []}
    loop.train(load_recipe("self-supervised", start_from=name, weight_decay=0, **scans), tmp_path / "tuned.pt", steps=1)
    tuned, shipped = (load_checkpoint(each) for each in (tmp_path / "tuned.pt", name))
    after, before = (torch.cat([values.flatten() for values in each.model.parameters()]) for each in (tuned, shipped))
    assert 0 < (after - before).norm() < 0.01 * before.norm()
    assert tuned.info().trained_on == f"{shipped.info().trained_on}; then 1 recorded scan(s), 1 steps"


def test_fine_tuning_inherits_the_loss_but_not_its_curriculum(tmp_path):
    def inherited_loss(name):
        return first_checkpoint(load_recipe("fine-tune", start_from=name), tmp_path / "none.pt").recipe.loss

    assert inherited_loss("cmag") == load_recipe("cmag").loss
    assert "frame_step" in inherited_loss("cmag")
    assert set(inherited_loss("flowmodl")) == {"velocity", "relative", "angle", "depth_decay", "flow"}
    assert inherited_loss("jssl") == {}


def test_a_checkpoint_states_the_rates_that_it_has_seen(one_core, tmp_path):
    (tmp_path / "tiny.toml").write_text(RECIPE)
    phase = {"steps": 2, "voxel_frames": 2400, "share_2d": 0, "pattern": "interleaved", "final_rate": 0.5}
    phases = [phase | {"rates": [rate]} for rate in (4, 6)]
    for count, highest in ((1, 4), (2, 6)):
        loop.train(load_recipe(str(tmp_path / "tiny.toml"), phases=phases[:count]), tmp_path / "run.pt")
        seen = load_checkpoint(tmp_path / "run.pt").coverage
        assert (seen.min_rate, seen.max_rate_3d, seen.max_rate_2d) == (4, highest, 0)
    assert run(train_main, tmp_path / "tiny.toml", "--rate", 5, "--steps", 1, "-o", tmp_path / "5.pt").exit_code == 0
    assert load_checkpoint(tmp_path / "5.pt").coverage.min_rate == 5


@pytest.mark.parametrize(
    ("frames", "drawn", "stated"), [(12, [9.3, 70], 42), (20, [9.3, 70], 52), (20, [9.3, 29.5], 30)]
)
def test_few_frames_and_short_runs_narrow_the_stated_rates(frames, drawn, stated):
    inputs = [{"ky": torch.zeros(4, frames, 8, 2), "rate": torch.tensor([rate])} for rate in drawn]
    experience = Experience([Simulator()], None, 0, 1)
    experience.note(Phase(steps=1), [SimpleNamespace(inputs=each) for each in inputs])
    assert (experience.coverage().min_rate, experience.coverage().max_rate_3d) == (9, stated)


def test_undersampled_scans_are_no_reference(scan_file, tmp_path):
    assert_refused(run(train_main, "fine-tune", "--data", scan_file, "-o", tmp_path / "a.pt"), "--self-supervised")


def run_two_processes(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [BIN / "torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    finished = subprocess.run([*launch, *command], capture_output=True, text=True, env=environment, check=False)
    assert finished.returncode == 0, finished.stderr


SLOW_CACHING = """
import sys, time
from datetime import timedelta
from pathlib import Path
from torch import distributed
from flowinfer.train.data.training_data import TrainingData
from flowinfer.train.fitting.processes import process_group
from flowinfer.train.recipe import load_recipe

with process_group():
    distributed.barrier()
    distributed.group.WORLD.set_timeout(timedelta(seconds=0.2))
    recipe = load_recipe("self-supervised", self_supervised_data=[sys.argv[1]])
    assert len(TrainingData(recipe, Path(sys.argv[2]), lambda line: time.sleep(2)).self_supervised) == 1
"""


def test_the_other_processes_wait_for_the_scans_beyond_the_runs_timeout(scan_file, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_CACHING)
    run_two_processes(tmp_path / "slow.py", scan_file, tmp_path / "cache")
    assert len(list((tmp_path / "cache").glob("*/complete"))) == 1


def test_two_processes_average_their_gradients(trained, tmp_path):
    options = "--steps", "1", "-o", tmp_path / "two.pt"
    run_two_processes("--no-python", BIN / "flow-train", trained.with_suffix(".toml"), *options)

    recipe = load_checkpoint(trained).recipe.shortened(1)
    model = first_checkpoint(recipe, tmp_path / "none.pt").model
    gradients = []
    for rank in (0, 1):
        (example,) = Batches(recipe, [Simulator()], [], rank)[0]
        parts = torch.autograd.grad(model.loss(example, 0), list(model.parameters()))
        gradients.append([part / torch.nn.utils.get_total_norm(parts).clamp_min(1) for part in parts])
    Optimisation(model, recipe).step(0, 1.0, [(a + b) / 2 for a, b in zip(*gradients, strict=True)])
    torch.testing.assert_close(load_checkpoint(tmp_path / "two.pt").model.state_dict(), model.state_dict())


def test_a_wild_step_is_undone():
    recipe, model = load_recipe("jssl-paper"), torch.nn.Linear(1, 1, bias=False)
    optimisation, first = Optimisation(model, recipe), model.weight.item()
    optimisation.step(1, 1.0, [torch.ones(1, 1)])
    assert model.weight.item() == pytest.approx(first - recipe.learning_rate, abs=1e-6)
    optimisation.step(2, 9.0, [torch.ones(1, 1)])
    assert model.weight.item() == first


@pytest.mark.parametrize("watched", ["training", "validation"])
def test_a_plateau_of_the_watched_loss_lowers_the_rate_even_across_a_restart(watched):
    recipe, model = load_recipe("jssl-paper", plateau_on=watched), torch.nn.Linear(1, 1, bias=False)
    optimisation, factors = Optimisation(model, recipe), []
    for step, stalling in enumerate([2.0, 1.0, 1.0, 1.0, 1.0, 1.0]):
        losses = {"training": 6.0 - step, "validation": 6.0 - step} | {watched: stalling}
        optimisation.step(step, losses["training"], [torch.ones(1, 1)])
        optimisation = Optimisation(model, recipe, step + 1, optimisation.state())
        optimisation.end_period(losses["validation"])
        factors.append(optimisation.rate_factor(step))
    assert factors == pytest.approx([1, 1, 1, 1, 0.7, 0.7])


@pytest.mark.parametrize(
    ("clip", "expected"), [("sum", [0.6, 0.8]), (True, [1.0, 1.0]), (False, [3.0, 4.0])], ids=["sum", "each", "none"]
)
def test_the_two_gradients_of_a_joint_step_are_clipped_as_asked(clip, expected, one_core):
    recipe, model = load_recipe("jssl-paper", clip=clip), torch.nn.Linear(2, 1, bias=False)
    # A supervised and a self-supervised example, whose losses have these gradients.
    batches = [[torch.tensor([3.0, 0]), torch.tensor([0, 4.0])]]
    steps = batch_gradients(model, recipe.shortened(1), batches, lambda step, x: model(x).sum(), 0, torch.device("cpu"))
    ((step, _, _, gradient),) = steps
    Optimisation(model, recipe).step(step, 1.0, gradient)
    assert model.weight.grad[0].tolist() == pytest.approx(expected)


def test_jssls_paper_recipe_cuts_and_clips_as_its_authors_do():
    recipe = load_recipe("jssl-paper")
    assert (recipe.plateau_on, recipe.clip) == ("training", "sum")


def test_wild_weights_cannot_make_the_planewise_model_diverge():
    torch.manual_seed(0)
    model = build_model("planewise", {}).eval()
    _, arrays = next(parity_inputs(load_checkpoint("jssl").info()))
    inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
    with torch.no_grad():
        for values in model.parameters():
            values.normal_()
        assert model(*inputs.values()).abs().max() < 1e3


@pytest.mark.parametrize("contents", [b"", b"no checkpoint", pickle.dumps(print, 2)])
def test_foreign_checkpoints_are_refused(contents, tmp_path):
    (tmp_path / "other.pt").write_bytes(contents)
    with pytest.raises(FlowError, match="not a checkpoint"):
        load_checkpoint(tmp_path / "other.pt")


def test_a_mistyped_recipe_names_the_key(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace("warm_up", "warmup"))
    with pytest.raises(FlowError, match="warmup_steps"):
        load_recipe(str(tmp_path / "recipe.toml"))
