import json
from dataclasses import replace
from importlib.util import find_spec

import onnx
import pytest
import torch
from support import assert_refused, assert_same_flow, run

from flowinfer.export import export_model
from flowinfer.export.cli import main
from flowinfer.export.graph import GPU_OPERATORS, export_graph, operators_of, subgraphs
from flowinfer.export.parity import differences
from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.model import OnnxModel, load_model
from flowinfer.runtime.engines.profiles import default_profiles
from flowinfer.train.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchEngine
from flowinfer.train.models import build_model

SHIPPED = ["default", "clear", "flowmodl", "jssl", "cmag"]
TINY = {
    "planewise": {"stages": 2, "width": 8},
    "volumetric": {"coarse_stages": 1, "fine_stages": 1, "width": 8},
    "clear": {"iterations": 3},
    "flowmodl": {"cascades": 1, "width": 4, "blocks": 1, "cg_steps": 2},
    "jssl": {"stages": 1, "filters": 2, "reach": 1},
    "cmag": {"unrolls": 2, "steps": 2, "widths": [4, 4, 4]},
}
needs_tensorrt = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")


def tiny(method, **architecture):
    torch.manual_seed(0)
    shipped, architecture = load_checkpoint(method if method in SHIPPED else "default"), TINY[method] | architecture
    model = build_model(method, architecture)
    for values in model.parameters():  # Output layers start at zero, which would hide what is before them.
        values.data += 0.02 * torch.randn_like(values)
    scaling = {"planewise": "static-image", "volumetric": "static-noise"}.get(method, shipped.recipe.scaling)
    recipe = shipped.recipe.model_copy(update={"method": method, "architecture": architecture, "scaling": scaling})
    return replace(shipped, model=model.eval(), recipe=recipe)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_models_match_their_checkpoints(name):
    model, checkpoint = load_model(name), load_checkpoint(name)
    assert model.info == checkpoint.info().model_copy(update={"format_version": model.info.format_version})
    for difference in differences(model.engine("cpu"), TorchEngine(checkpoint.model), model.info).values():
        assert difference.relative < 1e-4


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_models_are_valid_hold_no_paths_and_stay_on_a_gpu(name):
    graph = load_model(name).graph
    onnx.checker.check_model(proto := onnx.load_from_string(graph))
    assert b".py" not in graph
    assert b"/train/" not in graph
    assert operators_of(proto.graph) <= GPU_OPERATORS


@pytest.mark.parametrize(
    ("method", "variant"),
    [
        *((method, {}) for method in TINY),
        ("flowmodl", {"modl": True, "cascades": 2}),
        ("cmag", {"magnitudes": "none"}),
        ("cmag", {"momentum": "polyak", "smoothing": "log-exp", "splitting": "pgd"}),
        ("cmag", {"momentum": "adam", "smoothing": "smooth-l1", "splitting": "vsqp"}),
    ],
    ids=str,
)
def test_every_method_exports(method, variant):
    _, found = export_model.export_model(tiny(method, **variant))
    assert max(difference.relative for difference in found.values()) < 1e-4


def test_loops_keep_a_graph_small():
    few, many = (export_graph(tiny("cmag", unrolls=count, steps=count).model, "peak").graph for count in (2, 10))
    assert sum(len(part.node) for part in subgraphs(many)) == sum(len(part.node) for part in subgraphs(few))


def test_half_precision_touches_only_convolutions_and_keeps_the_velocity(scan, result, tmp_path):
    assert run(main, "default", "-o", tmp_path / "half.onnx", "--half").exit_code == 0
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "half.onnx")).graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {node.op_type for node in graph.node if halves & set(node.input)} == {"Conv", "Cast"}
    assert_same_flow(reconstruct(scan, model=tmp_path / "half.onnx"), result, 0.005 * 150)
    assert "half_precision: True" in run(main, tmp_path / "half.onnx", "--inspect").stdout


def test_what_fails_verification_is_not_written(tmp_path, monkeypatch):
    save_checkpoint(tiny("planewise"), tmp_path / "tiny.pt")
    monkeypatch.setattr(
        export_model, "export_graph", lambda _, scaling: export_graph(tiny("planewise", stages=3).model, scaling)
    )
    assert_refused(run(main, tmp_path / "tiny.pt", "-o", tmp_path / "model.onnx"), "differs from PyTorch")
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.pt"]


def test_the_oracle_and_foreign_operators_are_not_exported(monkeypatch):
    with pytest.raises(FlowError, match="not deployed"):
        export_model.export_model(tiny("cmag", magnitudes="oracle"))
    model = tiny("planewise").model
    monkeypatch.setattr(model, "solve", lambda problem: problem.first_images().cumsum(1))
    with pytest.raises(FlowError, match="CumSum"):
        export_graph(model, "static-image")


@needs_tensorrt
def test_the_command_writes_an_engine_with_its_record(tmp_path):
    save_checkpoint(tiny("planewise"), tmp_path / "tiny.pt")
    assert (
        run(main, tmp_path / "tiny.pt", "-o", tmp_path / "a.onnx", "--tensorrt", "--max-size", "frames=99").exit_code
        == 0
    )
    record = json.loads((tmp_path / "a.engine.json").read_text())
    assert record["model_sha256"] == load_model(str(tmp_path / "a.onnx")).sha256
    assert ([profile["most"]["T"] for profile in record["profiles"][:2]], record["tf32"]) == ([99, 99], False)
    assert "library: tensorrt" in run(main, tmp_path / "a.engine", "--inspect").stdout


@needs_tensorrt
@pytest.mark.parametrize(
    "name", ["default", "clear", "flowmodl", "cmag", "one stage of jssl", pytest.param("jssl", marks=pytest.mark.slow)]
)
def test_tensorrt_builds_each_shipped_model(name):
    model = load_model(name) if name in SHIPPED else OnnxModel(export_model.export_model(tiny("jssl"))[0], name)
    plan = plans.build_plan(plans.load_library(), model.graph, default_profiles(model.info))
    assert len(plan) > 100_000
