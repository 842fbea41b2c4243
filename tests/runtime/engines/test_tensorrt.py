"""The TensorRT engine, through Polygraphy's real runner. Its device memory is the host's, and its context a fake."""

import ctypes
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same_flow

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.engines import gpu_engine, plans
from flowinfer.runtime.engines import model as models
from flowinfer.runtime.engines.contract import input_axes
from flowinfer.runtime.engines.model import OnnxModel, load_model
from flowinfer.runtime.engines.tensorrt import load_runner
from flowinfer.runtime.system.machine import core_count

trt = pytest.importorskip("tensorrt_rtx")
RELEASED = Path(__file__).parents[2] / "released" / "models"
PLANEWISE = str(RELEASED / "default.onnx")
"""A model whose planes can go in batches."""


class HostMemory:
    """Stands in for Polygraphy's calls to CUDA."""

    def __init__(self):
        self.blocks = {}

    def malloc(self, nbytes):
        block = ctypes.create_string_buffer(nbytes)
        self.blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, ptr):
        self.blocks.pop(ptr, None)

    def memcpy(self, dst, src, nbytes, kind, stream_ptr=None):
        ctypes.memmove(dst, src, nbytes)

    create_stream = stream_synchronize = destroy_stream = lambda *_: 1


class FakeContext:
    """Computes on the CPU from what is in the bound buffers."""

    active_optimization_profile = 0

    def __init__(self, engine, state, cache):
        self.engine, self._state, self._cache, self._shapes, self._addresses = engine, state, cache, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile, self._shapes = profile, {}
        return True

    def get_tensor_shape(self, name):
        return self._shapes.get(name)

    def set_input_shape(self, name, shape):
        return not self._shapes.update({name: shape})

    def get_tensor_address(self, name):
        return self._addresses.get(name)

    def set_tensor_address(self, name, address):
        return not self._addresses.update({name: address})

    def set_output_allocator(self, name, allocator):
        self._allocator = allocator
        return True

    def update_device_memory_size_for_shapes(self):
        return 64

    def set_device_memory(self, address, size_bytes):
        assert len(self._state.memory.blocks[address]) >= size_bytes >= 64

    def execute_async_v3(self, stream):
        def view(name, address, shape):
            kind = np.int64 if name == "ky" else np.float32
            return np.frombuffer(self._state.memory.blocks[address], kind, np.prod(shape)).reshape(shape)

        state = self._state
        inputs = {name: view(name, self._addresses[name], shape) for name, shape in self._shapes.items()}
        state.runs.append((self.active_optimization_profile, len(inputs["samples"])))
        if not self._cache.kernels:
            state.compilations += 1
            self._cache.kernels = b"kernels"
        images = state.gain * state.source.engine("cpu").run(inputs)
        address = self._allocator.reallocate_output("images", None, images.nbytes, 256)
        self._allocator.notify_shape("images", images.shape)
        view("images", address, images.shape)[...] = images
        return state.works


class FakeCache:
    kernels = b""

    def serialize(self):
        return self.kernels

    def deserialize(self, blob):
        self.kernels = blob if blob == b"kernels" else b""


class FakeConfig:
    create_runtime_cache = FakeCache

    def set_runtime_cache(self, cache):
        self._cache = cache

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED


class FakeEngine:
    create_runtime_config = FakeConfig

    def __init__(self, state):
        self._state, self._names = state, [*input_axes(state.source.info.scaling), "images"]
        self.num_io_tensors, self.get_tensor_name = len(self._names), self._names.__getitem__

    def create_execution_context(self, config):
        return FakeContext(self, self._state, config._cache)

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.OUTPUT if name == "images" else trt.TensorIOMode.INPUT

    def get_tensor_format(self, name, profile):
        return trt.TensorFormat.LINEAR

    def get_tensor_dtype(self, name):
        return trt.float32

    def is_shape_inference_io(self, name):
        return False


@pytest.mark.parametrize(
    ("stand_in", "real"),
    [
        (FakeContext, "IExecutionContext"),
        (FakeEngine, "ICudaEngine"),
        (FakeConfig, "IRuntimeConfig"),
        (FakeCache, "IRuntimeCache"),
    ],
)
def test_the_fakes_offer_only_what_tensorrt_does(stand_in, real):
    assert {name for name in vars(stand_in) if not name.startswith("_")} - {"kernels"} <= set(dir(getattr(trt, real)))


@pytest.fixture
def fake(monkeypatch, tmp_path):
    load_runner(trt)
    state = SimpleNamespace(memory=HostMemory(), gain=1, works=True, runs=[], builds=0, compilations=0, loaded=[])
    state.cuda = SimpleNamespace(name="fake", capability=(8, 9), free_bytes=lambda: 10**10)
    state.loadable = {b"plan", b"released"}

    def model(name="default", plan_path=None):
        """As a new process would load it."""
        state.source = load_model(name)
        return OnnxModel(state.source.graph, "default", plan_path)

    def build(*_):
        state.builds += 1
        return b"plan"

    def load(plan):
        state.loaded.append(plan)
        return FakeEngine(state) if plan in state.loadable else None

    def no_provider(*_):
        raise FlowError("no provider")

    state.model = model
    monkeypatch.setattr("polygraphy.cuda.cuda.G_CUDA", state.memory)
    monkeypatch.setattr(trt, "IExecutionContext", FakeContext)
    monkeypatch.setattr(trt, "Runtime", lambda _: SimpleNamespace(deserialize_cuda_engine=load))
    monkeypatch.setattr(models, "Cuda", lambda *_: state.cuda)
    monkeypatch.setattr(models, "CudaEngine", no_provider)
    monkeypatch.setattr(models, "has_gpu", lambda: True)
    monkeypatch.setattr(plans, "load_library", lambda: trt)
    monkeypatch.setattr(plans, "build_plan", build)
    monkeypatch.setattr(plans.platformdirs, "user_cache_path", lambda _: tmp_path)
    yield state
    gc.collect()  # The engines must free their buffers while these are still the host's.


def test_polygraphy_finds_the_cuda_runtime_of_the_wheel(monkeypatch):
    load_runner(trt)
    import polygraphy.cuda

    monkeypatch.setattr("polygraphy.cuda.cuda.G_CUDA", None)
    before = dict(os.environ)
    load_runner(trt)
    version = ctypes.c_int()
    assert polygraphy.cuda.wrapper().handle.cudaRuntimeGetVersion(ctypes.byref(version)) == 0
    assert version.value >= 12000
    assert dict(os.environ) == before


def test_the_errors_come_back_with_the_images_and_nothing_is_printed(fake, scan, result, capfd):
    on_device = reconstruct(scan, model=fake.model())
    assert on_device.solution.engine == "tensorrt"
    assert_same_flow(on_device, result, 0.05)
    np.testing.assert_allclose(on_device.velocity_error_cm_s, result.velocity_error_cm_s, rtol=1e-3)
    gc.collect()
    assert capfd.readouterr().out == ""


def test_tiles_go_in_batches_and_threads_keep_their_own_outputs(fake, scan):
    model = fake.model(PLANEWISE)
    batched = reconstruct(scan, model=model, engine="tensorrt")
    assert_same_flow(batched, reconstruct(scan, model=PLANEWISE, engine="cpu"), 0.05)
    assert max(batch for _, batch in fake.runs) == max(1, 4 // core_count())  # The cores share the four planes.
    inputs = model.self_check.inputs
    different = [inputs | {"samples": np.float32(gain) * inputs["samples"]} for gain in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model.engine("tensorrt").run, different))
    np.testing.assert_array_equal(outputs, [model.engine("cpu").run(each) for each in different])


def test_a_2d_scan_switches_the_profile(fake):
    model = fake.model(PLANEWISE)
    assert reconstruct(RELEASED / "slice.h5", model=model).attributes["engine"] == "tensorrt"
    assert fake.runs[-1][0] == 1


def test_an_engine_that_fails_the_self_check_is_never_used(fake, scan):
    fake.gain = 1.01
    passed_over = reconstruct(scan, model=(model := fake.model()))
    assert passed_over.attributes["engine"] == "cpu"
    assert "fails the model's self-check" in passed_over.attributes["notes"][0]
    with pytest.raises(FlowError, match="self-check"):
        reconstruct(scan, model=model, engine="tensorrt")
    assert len(fake.runs) == 1


def test_a_device_that_is_too_small_is_an_error_only_by_name(fake, scan):
    fake.cuda.free_bytes = lambda: 10**6
    assert reconstruct(scan, model=fake.model()).attributes["engine"] == "cpu"
    with pytest.raises(FlowError, match="use --engine cpu"):
        reconstruct(scan, model=fake.model(), engine="tensorrt")


@pytest.mark.parametrize(
    ("fault", "reason"), [({"works": False}, "execute_async_v3"), ({"gain": np.nan}, "not finite")]
)
def test_a_size_that_failed_is_passed_over_for_a_while(fault, reason, fake, scan, monkeypatch):
    model = fake.model()
    reconstruct(scan, model=model)
    vars(fake).update(fault)
    with pytest.raises(gpu_engine.GpuError, match=reason):
        reconstruct(scan, model=model, engine="tensorrt")
    fake.works, fake.gain = True, 1
    attributes = reconstruct(scan, model=model).attributes
    assert attributes["engine"] == "cpu"
    assert reason in attributes["notes"][0]
    monkeypatch.setattr(gpu_engine, "RETRY_AFTER_S", 0)
    assert reconstruct(scan, model=model).attributes["engine"] == "tensorrt"


def test_auto_hands_a_scan_on_when_its_engine_fails_midway(fake, scan, result):
    model = fake.model()
    reconstruct(scan, model=model)
    fake.works = False
    handed_on = reconstruct(scan, model=model)
    assert handed_on.attributes["engine"] == "cpu"
    assert "failed on a scan of this size" in handed_on.attributes["notes"][0]
    assert_same_flow(handed_on, result, 0.05)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (10, 0)])
def test_a_card_without_a_target_is_refused_before_a_build(capability, fake):
    fake.cuda.capability = capability
    with pytest.raises(FlowError, match=r"no target for the fake.*\[tensorrt"):
        fake.model("cmag").engine("tensorrt")
    assert fake.builds == 0


def test_a_second_process_neither_builds_nor_compiles(fake, tmp_path):
    for _ in range(2):
        fake.model("cmag").engine("tensorrt")
    assert (fake.builds, fake.compilations) == (1, 1)
    for path in (*tmp_path.glob("engines/*.engine"), *tmp_path.glob("engines/*.kernels")):
        path.write_bytes(b"cut")
    fake.model("cmag").engine("tensorrt")
    assert (fake.builds, fake.compilations) == (2, 2)


def test_a_cache_that_cannot_be_written_costs_only_time(fake, tmp_path):
    (tmp_path / "engines").touch()
    assert fake.model("cmag").engine("tensorrt").name == "tensorrt"


def test_plans_are_cached_by_model_gpu_and_library(fake, tmp_path):
    library = SimpleNamespace(__name__="tensorrt", __version__="1")

    def builds_after(graph=b"model", gpu="A"):
        plans.cached_plan(library, graph, load_model("cmag").info, gpu)
        return fake.builds

    assert [builds_after(), builds_after()] == [1, 1]
    (cached,) = tmp_path.glob("engines/*.engine")
    choices = [(b"model", "A"), (b"model", "B"), (b"other", "A")]
    assert [bool(plans.plan_beside(library, *choice, cached)) for choice in choices] == [True, False, False]
    assert [builds_after(gpu="B"), builds_after(b"other")] == [2, 3]
    library.__version__ = "2"
    assert (builds_after(), plans.plan_beside(library, b"model", "A", cached)) == (4, None)


def test_a_failed_build_is_not_repeated_until_it_is_forgotten(fake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plans, "build_plan", lambda *_: 1 / 0)
        with pytest.raises(FlowError, match="division by zero"):
            fake.model("cmag").engine("tensorrt")
    with pytest.raises(FlowError, match=r"division by zero.*flow-engines tries again"):
        fake.model("cmag").engine("tensorrt")
    plans.forget_failed_builds()
    fake.model("cmag").engine("tensorrt")
    assert fake.builds == 1


@pytest.mark.parametrize("loads", [True, False])
def test_a_released_plan_is_used_if_it_works_and_replaced_if_not(loads, fake, scan, tmp_path, monkeypatch):
    """The record is that of release 0.1.0, for a plan that is only the word "released"."""
    monkeypatch.setattr(trt, "__version__", "1.7.1.116")
    shutil.copy(RELEASED / "default.engine.json", tmp_path)
    (tmp_path / "default.engine").write_bytes(b"released")
    if not loads:
        fake.loadable.remove(b"released")
    result = reconstruct(scan, model=fake.model(PLANEWISE, tmp_path / "default.engine"), engine="tensorrt")
    assert_same_flow(result, reconstruct(scan, model=PLANEWISE, engine="cpu"), 0.05)
    assert fake.loaded == ([b"released"] if loads else [b"released", b"plan"])
