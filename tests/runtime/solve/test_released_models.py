"""The default model of release 0.1.0, against the images that that release made with it."""

from pathlib import Path

import numpy as np
import pytest
from support import run, simulate

from flowinfer.export.cli import main as export_main
from flowinfer.runtime import reconstruct
from flowinfer.train.checkpoints.torch_engine import TorchModel

RELEASED = Path(__file__).parents[2] / "released" / "models"


def assert_gives_the_released_images(model):
    with np.load(RELEASED / "images.npz") as stored:
        for name, expected in stored.items():
            images = reconstruct(RELEASED / f"{name}.h5", model=model).images
            assert np.linalg.norm(images - expected) < 1e-3 * np.linalg.norm(expected)


def test_an_exported_model_gives_its_results():
    assert_gives_the_released_images(RELEASED / "default.onnx")


def test_a_checkpoint_gives_its_results():
    assert_gives_the_released_images(TorchModel(RELEASED / "default.pt"))


def test_a_checkpoint_gives_its_results_when_it_is_exported_again(tmp_path):
    assert run(export_main, RELEASED / "default.pt", "-o", tmp_path / "again.onnx").exit_code == 0
    assert_gives_the_released_images(tmp_path / "again.onnx")


@pytest.mark.parametrize("model", [lambda: RELEASED / "default.onnx", lambda: TorchModel(RELEASED / "default.pt")])
def test_a_copy_under_any_name_leaves_a_scan_of_two_frames_to_cg_sense(model):
    scan, _ = simulate(matrix=(2, 16, 6), frames=2, rate=2)
    assert reconstruct(scan, model=model()).solution.model == "cg-sense"
