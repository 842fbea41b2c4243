"""Every method learns: a tiny model of it is trained from random weights, without weight decay, on one small scan."""

import numpy as np
import pytest
import torch
from support import simulate

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.data.batches import Batches
from flowinfer.train.data.training_data import TrainingData
from flowinfer.train.evaluation.scores import score_velocity
from flowinfer.train.fitting.beginning import first_checkpoint
from flowinfer.train.fitting.loop import train
from flowinfer.train.recipe import Recipe
from flowinfer.train.simulation.protocol import Pattern

pytestmark = pytest.mark.usefixtures("one_core")

PHANTOM = {"matrix": (2, 24, 10), "frames": 4, "coils": 4, "thin": True}
SMALL_VN = {"stages": 2, "filters": 2, "reach": 1, "rate_knots": 2}
METHODS = {
    "volumetric": {
        "architecture": {"coarse_stages": 1, "fine_stages": 1, "width": 8},
        "scaling": "static-noise",
        "learning_rate": 1e-2,
        "matrix_learning_rate": 2e-2,
    },
    "planewise": {"architecture": {"stages": 2, "width": 8}, "learning_rate": 3e-3, "matrix_learning_rate": 2e-2},
    "clear": {
        "architecture": {"iterations": 3, "training_iterations": 3, "max_beta": 25},
        "learning_rate": 0.1,
        "matrix_learning_rate": 5e-2,
        "loss": {"vessel_weight": 24},
    },
    "flowmodl": {
        "architecture": {"cascades": 2, "width": 8, "blocks": 1, "cg_steps": 1},
        "learning_rate": 1e-2,
        "loss": {"velocity": 0.01, "relative": 1},
    },
    "modl": {
        "method": "flowmodl",
        "architecture": {"cascades": 1, "width": 8, "cg_steps": 1, "modl": True},
        "scaling": "rms",
        "learning_rate": 3e-2,
    },
    "jssl": {"architecture": SMALL_VN | {"smooth_start": True}, "learning_rate": 1e-2, "matrix_learning_rate": 5e-2},
    "flowvn": {"method": "jssl", "architecture": SMALL_VN | {"flowvn": True}, "scaling": "rms", "learning_rate": 5e-2},
    "cmag": {
        "architecture": {"unrolls": 2, "steps": 2, "widths": [4, 4, 4]},
        "learning_rate": 3e-2,
        "loss": {"flow": 2},
    },
}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """The phantom for training, and with other coils, texture and noise for scoring; both full and undersampled."""
    folder = tmp_path_factory.mktemp("phantoms")
    for seed in (0, 1):
        write_hdf5(simulate(**PHANTOM, pattern=Pattern.FULL, rate=1, seed=seed)[0], folder / f"full-{seed}.h5")
        write_hdf5(simulate(**PHANTOM, rate=3, seed=seed)[0], folder / f"undersampled-{seed}.h5")
    return folder


def before_and_after(name, folder, steps, **keys):
    """The model with its first weights and with its trained ones, and a few examples of the validation scan."""
    phase = {"steps": steps, "readout": 2, "rates": [4], "pattern": "interleaved", "final_rate": 0.3}
    common = {"method": name, "phases": [phase], "weight_decay": 0, "warm_up_steps": 2, "validation_examples": 0}
    recipe, path = Recipe(**common | METHODS[name] | keys), folder / "run.pt"
    first = first_checkpoint(recipe, path).model.eval()
    train(recipe, path)
    batches = Batches(recipe, *TrainingData(recipe, folder / "cache", print).validation, stream=1)
    return first, load_checkpoint(path).model, [example for step in range(4) for example in batches[step]]


def relative_error(model, example):
    inside = example.roi.bool().numpy()
    found, true = (flow_phase(images.numpy())[:, :, inside] for images in (model.estimate(example), example.target))
    return score_velocity(found, true).relative_error


def supervised(name, scans, folder):
    """The loss and the speed's relative error after training, each as a share of what it was before."""
    data = {"data": [str(scans / "full-0.h5")], "validation_data": [str(scans / "full-1.h5")]}
    first, trained, (example, *_) = before_and_after(name, folder, 30, **data)
    options = METHODS[name].get("loss", {})
    with torch.no_grad():
        loss_share = trained.loss(example, 0, **options) / first.loss(example, 0, **options)
        return loss_share.item(), relative_error(trained, example) / relative_error(first, example)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "modl"])
def test_training_lowers_the_loss_and_the_error_of_the_speed(name, scans, tmp_path):
    loss_share, error_share = supervised(name, scans, tmp_path)
    assert loss_share < 0.9
    assert error_share < 0.9


def test_training_lowers_the_image_error_of_modl_whose_loss_ignores_velocity(scans, tmp_path):
    assert supervised("modl", scans, tmp_path)[0] < 0.7


@pytest.mark.parametrize("name", ["volumetric", "planewise", "clear", "flowmodl", "jssl", "cmag"])
def test_self_supervision_alone_learns_to_predict_withheld_samples(name, scans, tmp_path):
    ours, held_out = ([str(scans / f"undersampled-{seed}.h5")] for seed in (0, 1))
    # The volumetric model starts from the time-averaged images, which leave it far less to learn.
    steps, scaling = (60, "static-noise") if name == "volumetric" else (15, "rms")
    *models, examples = before_and_after(
        name, tmp_path, steps, scaling=scaling, data=[], self_supervised_data=ours, validation_data=held_out
    )
    with torch.no_grad():
        before, after = (np.mean([model.self_supervised_loss(each) for each in examples]) for model in models)
    assert after < 0.95 * before
