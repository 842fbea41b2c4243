import pickle

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner

from flowinfer.export import export_model
from flowinfer.export.cli import main as export_main
from flowinfer.export.parity import parity_errors, parity_inputs
from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.engine import load_model
from flowinfer.runtime.settings import SHIPPED_MODELS, Settings
from flowinfer.train import loop
from flowinfer.train.checkpoint import load_checkpoint
from flowinfer.train.models import build_model
from flowinfer.train.recipe import load_recipe
from flowinfer.train.train_cli import main as train_main

RECIPE = """
method = "default"
architecture = { stages = 2, width = 8 }
learning_rate = 2e-3
matrix_learning_rate = 1e-2
warm_up_steps = 2
phases = [{ steps = 8, voxel_frames = 2000 }]
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "tiny.toml").write_text(RECIPE)
    run = CliRunner().invoke(
        train_main, [str(folder / "tiny.toml"), "-o", str(folder / "tiny.pt")], catch_exceptions=False
    )
    assert run.exit_code == 0
    return folder / "tiny.pt"


def test_shipped_onnx_matches_the_shipped_checkpoint_and_recipe():
    checkpoint = load_checkpoint("default")
    assert checkpoint.recipe == load_recipe("default")
    assert checkpoint.step == checkpoint.recipe.steps
    assert np.max(list(parity_errors(checkpoint.model, load_model(Settings())).values())) < 1e-4


def test_shipped_onnx_holds_no_paths_and_no_dft_operator():
    graph = (SHIPPED_MODELS / "default.onnx").read_bytes()
    assert b".py" not in graph
    assert "DFT" not in {node.op_type for node in onnx.load_from_string(graph).graph.node}


def test_a_trained_model_exports_and_runs(trained, scan, tmp_path):
    run = CliRunner().invoke(export_main, [str(trained), "-o", str(tmp_path / "tiny.onnx")], catch_exceptions=False)
    assert run.exit_code == 0
    result = reconstruct(scan, model=tmp_path / "tiny.onnx")
    assert result.attributes["model"] == "tiny.onnx"
    assert result.attributes["data_residual"] < 0.2


def test_a_graph_that_differs_is_not_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export_model, "export_graph", lambda *_: (SHIPPED_MODELS / "default.onnx").read_bytes())
    with pytest.raises(FlowError, match="differs from PyTorch"):
        export_model.export_model(load_checkpoint(trained), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_an_interrupted_run_resumes_to_the_same_weights(trained, tmp_path, monkeypatch):
    def interrupt(line):
        raise KeyboardInterrupt

    expected = load_checkpoint(trained)
    monkeypatch.setattr(loop, "SAVE_EVERY", 3)
    with pytest.raises(KeyboardInterrupt):
        loop.train(expected.recipe, tmp_path / "run.pt", interrupt)
    assert load_checkpoint(tmp_path / "run.pt").step == 3
    loop.train(expected.recipe, tmp_path / "run.pt")
    torch.testing.assert_close(load_checkpoint(tmp_path / "run.pt").model.state_dict(), expected.model.state_dict())
    with pytest.raises(FlowError, match="another recipe"):
        loop.train(load_recipe("default"), tmp_path / "run.pt")


def test_fine_tuning_starts_from_the_shipped_weights(trained, tmp_path):
    recipe = load_recipe("fine-tune").model_copy(update={"phases": load_checkpoint(trained).recipe.phases})
    loop.train(recipe, tmp_path / "tuned.pt")
    tuned, shipped = (load_checkpoint(name).model.stages[0].head.weight for name in (tmp_path / "tuned.pt", "default"))
    assert 0 < (tuned - shipped).norm() < 0.01 * shipped.norm()


def test_wild_weights_cannot_make_the_model_diverge():
    torch.manual_seed(0)
    model = build_model("default", {}).eval()
    inputs = {name: torch.from_numpy(values) for name, values in next(parity_inputs())[1].items()}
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
