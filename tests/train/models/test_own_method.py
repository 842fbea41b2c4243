"""A method from another package, which is the one that the manual shows."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, run

from flowinfer.export.cli import main as export_main
from flowinfer.runtime import FlowError, reconstruct
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.models import build_model

MANUAL = Path(__file__).parents[3] / "docs" / "training.md"
RECIPE = """
method = "descent"
architecture = { steps = 3 }
learning_rate = 0.05
warm_up_steps = 1
validation_examples = 0
phases = [{ steps = 3, voxel_frames = 2000 }]
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (source,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "our_methods.py").write_text(source)
    (record := tmp_path / "our_methods-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: our_methods\nVersion: 1\n")
    entries = ["descent = our_methods:Descent", "lost = our_methods:Lost", "module = torch.nn:Identity"]
    entries.append("bare = our_methods:Method")
    (record / "entry_points.txt").write_text("\n".join(["[flowinfer.methods]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("our_methods", None)


def test_a_users_method_trains_exports_and_runs_without_its_package(installed, scan, tmp_path, monkeypatch):
    recipe, checkpoint, exported = (tmp_path / f"ours.{suffix}" for suffix in ("toml", "pt", "onnx"))
    recipe.write_text(RECIPE)
    assert run(train_main, recipe, "-o", checkpoint).exit_code == 0
    assert (load_checkpoint(checkpoint).model.lengths - 1).abs().min() > 0.01
    assert run(export_main, checkpoint, "-o", exported).exit_code == 0
    expected = reconstruct(scan, model=TorchModel(checkpoint)).images
    monkeypatch.undo()
    found = reconstruct(scan, model=str(exported)).images
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    assert_refused(run(export_main, checkpoint, "-o", tmp_path / "again.onnx"), "needs its package installed")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("decent", "did you mean 'descent'"),
        ("lost", "cannot be loaded"),
        ("module", "must be a subclass"),
        ("bare", "bytes_per_voxel_frame"),
    ],
)
def test_a_faulty_method_is_refused_with_the_cause(installed, name, cause):
    with pytest.raises(FlowError, match=cause):
        build_model(name, {})
