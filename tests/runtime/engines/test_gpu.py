"""Real GPU runs:  pytest -m gpu. An engine whose library is not installed is skipped; one that is must work."""

from importlib.metadata import packages_distributions
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import assert_same_flow, run, simulate

from flowinfer.export.cli import main as export_main
from flowinfer.runtime import reconstruct
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.data.batches import Batches, Simulator
from flowinfer.train.fitting.loop import train
from flowinfer.train.fitting.reuse import varied
from flowinfer.train.recipe import load_recipe

pytestmark = pytest.mark.gpu
MODELS = ["default", "clear", "flowmodl", "jssl", "cmag"]
TOLERANCE_CM_S = 0.005 * 150
needs_provider = pytest.mark.skipif(
    "onnxruntime-gpu" not in packages_distributions().get("onnxruntime", []), reason="needs onnxruntime-gpu"
)
needs_tensorrt = pytest.mark.skipif(not (find_spec("tensorrt") or find_spec("tensorrt_rtx")), reason="needs TensorRT")


@pytest.fixture(scope="module")
def scans():
    """Large, then small, then 2D, so that buffers are reused and the profile changes."""
    sizes = ((37, 45, 15), (3, 24, 8), (30, 41, 1))
    return [simulate(matrix=matrix, frames=9, rate=5)[0] for matrix in sizes]


@pytest.mark.parametrize(
    "engine",
    [pytest.param("cuda", marks=needs_provider), pytest.param("tensorrt", marks=needs_tensorrt), "pytorch-cuda"],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_cpus_velocities(name, engine, scans):
    model = TorchModel(name) if engine == "pytorch-cuda" else name
    on_cpu = TorchModel(name) if engine == "pytorch-cuda" else name
    for scan in scans:
        result = reconstruct(scan, model=model, engine=engine.removeprefix("pytorch-"), unwrap="off")
        assert result.attributes["engine"] == engine
        assert_same_flow(result, reconstruct(scan, model=on_cpu, engine="cpu", unwrap="off"), TOLERANCE_CM_S)


@needs_tensorrt
def test_a_half_precision_engine(scans, tmp_path):
    assert (
        "passes the self-check" in run(export_main, "default", "-o", tmp_path / "a.onnx", "--half", "--tensorrt").stdout
    )
    result = reconstruct(scans[0], model=tmp_path / "a.onnx")
    assert result.attributes["engine"] == "tensorrt"
    assert_same_flow(result, reconstruct(scans[0], engine="cpu"), TOLERANCE_CM_S)


@pytest.mark.parametrize("name", MODELS)
def test_training(name, tmp_path):
    train(load_recipe(name, validation_examples=1).shortened(3), tmp_path / "a.pt")
    assert load_checkpoint(tmp_path / "a.pt").step == 3


def test_a_gpu_gives_the_cpus_gradient_for_a_varied_example():
    checkpoint = load_checkpoint("default")
    recipe, model = checkpoint.recipe, checkpoint.model.train()
    model.mixed_precision = False
    (example, *_), gradients = Batches(recipe, [Simulator(recipe.preparation)], [])[0], []
    for device in map(torch.device, ("cpu", "cuda")):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loss = model.to(device).loss(varied(example.to(device), np.random.default_rng(0)), recipe.steps)
            parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]).cpu())
    assert (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()
