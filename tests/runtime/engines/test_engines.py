"""The choice of an engine, and what it says of a GPU that it cannot use. ``test_gpu.py`` runs real ones."""

import sys
from types import SimpleNamespace

import pynvml
import pytest
from support import run

from flowinfer.export.engines_cli import main as engines_main
from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.engines import cuda
from flowinfer.runtime.engines import model as models
from flowinfer.runtime.engines.model import OnnxModel, choose_engine, has_gpu, load_model
from flowinfer.runtime.engines.onnx_cuda import CudaEngine

without_gpu = pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")


@pytest.fixture
def driver(monkeypatch):
    """Sets the version that the driver's management library reports, with one GPU."""

    def install(version):
        for name, value in {
            "Init": None,
            "Shutdown": None,
            "DeviceGetCount": 1,
            "SystemGetDriverVersion": version,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", lambda value=value: value)
        cuda.driver_version.cache_clear()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield install
    cuda.driver_version.cache_clear()


def reasons_for_the_cpu(check=lambda engine: None):
    reasons = []
    assert choose_engine(OnnxModel(load_model("cmag").graph, "cmag"), "auto", check, reasons.append).name == "cpu"
    return reasons


@without_gpu
@pytest.mark.parametrize(("version", "extra"), [("580.95.05", "'.[cuda]'"), ("550.54", "'.[cuda-cu12]'")])
def test_a_gpu_without_the_bindings_is_noted_in_the_result(version, extra, driver, monkeypatch, scan):
    driver(version)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    attributes = reconstruct(scan, model=OnnxModel(load_model("default").graph, "default")).attributes
    assert attributes["engine"] == "cpu"
    assert f"cuda-bindings is not installed; in the checkout, run pip install {extra}" in attributes["notes"][1]


@without_gpu
def test_an_old_driver_is_named_with_both_remedies(driver):
    pytest.importorskip("cuda.bindings", minversion="13")
    driver("570.124.06")
    reason = reasons_for_the_cpu()[1]
    assert "CUDA 13, which needs NVIDIA's driver 580, and this machine has 570.124.06; update the driver, or" in reason
    assert "'.[cuda-cu12]'" in reason
    driver("470.82")
    assert "cu12" not in reasons_for_the_cpu()[1]


def test_onnx_runtime_is_held_against_the_driver_too(driver, monkeypatch):
    driver("570.124.06")
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.cuda_version", "13.0", raising=False)
    with pytest.raises(FlowError, match=r"ONNX Runtime .* is built for CUDA 13"):
        CudaEngine(b"", None)


@without_gpu
def test_no_gpu_and_a_hidden_one_get_no_note(driver, monkeypatch):
    assert reasons_for_the_cpu() == []
    driver("580.95.05")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert reasons_for_the_cpu() == []


def test_errors_of_any_kind_let_auto_go_on(driver, monkeypatch):
    def crash(*_):
        raise TypeError("factory function returned nullptr")

    def check(engine):
        if engine.name == "cuda":
            raise MemoryError

    driver("580.95.05")
    monkeypatch.setattr(models.plans, "load_library", crash)
    monkeypatch.setattr(models, "Cuda", lambda: None)
    working = SimpleNamespace(name="cuda", is_exact=True, run=load_model("cmag").engine("cpu").run)
    monkeypatch.setattr(models, "CudaEngine", lambda *_: working)
    first, second = reasons_for_the_cpu(check)
    assert "returned nullptr" in first
    assert second == "the engine 'cuda' failed: MemoryError"


@without_gpu
@pytest.mark.parametrize("engine", ["cuda", "tensorrt"])
def test_a_named_engine_that_is_missing_is_an_error(engine, scan, full):
    for each in (scan, full):
        with pytest.raises(FlowError, match=f"'{engine}' is not available.*--engine cpu"):
            reconstruct(each, engine=engine)


def test_flow_engines_reports_on_each():
    finished = run(engines_main, "--scan", "tiny")
    assert finished.exit_code == 0
    assert [line.split()[0].rstrip(":") for line in finished.stdout.splitlines()[2:]] == ["cpu", "cuda", "tensorrt"]
    assert "cpu on CPU: ok" in finished.stdout


def test_flow_engines_times_checkpoints_without_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    finished = run(engines_main, "--scan", "tiny", "--pytorch-only", "--checkpoint", "default")
    assert finished.exit_code == 0
    assert ": ok; default ready in" in finished.stdout.splitlines()[2]
