"""Our own bookkeeping round the engines. The device and the library here are fakes: ``test_gpu.py`` runs real ones."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same_flow, run

from flowinfer.export.engines_cli import main as engines_main
from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines import model as models
from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.base import sizes_of
from flowinfer.runtime.engines.contract import INPUT_AXES, OUTPUT_AXES
from flowinfer.runtime.engines.model import OnnxModel, has_gpu, load_model
from flowinfer.runtime.engines.profiles import default_profiles, profile_for
from flowinfer.runtime.engines.tensorrt import TensorRtEngine
from flowinfer.runtime.solve.learned import Learned
from flowinfer.runtime.system.machine import core_count

PLANEWISE = str(Path(__file__).parents[2] / "released" / "models" / "default.onnx")
"""A model whose planes can go in batches."""


class FakeCuda:
    """Host memory. A copy happens only when its stream gets to it."""

    name = "fake"

    def __init__(self, free_bytes=10**10):
        self.blocks, self.streams, self.allocations, self.free_bytes = {}, [], 0, lambda: free_bytes

    def allocate(self, size_bytes, *, on_host):
        self.allocations += 1
        block = ctypes.create_string_buffer(size_bytes)
        self.blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, address, *, on_host):
        del self.blocks[address]

    def new_stream(self):
        self.streams.append([])
        return len(self.streams) - 1

    def destroy_stream(self, stream):
        assert not self.streams[stream]

    def copy(self, target, source, size_bytes, stream):
        assert size_bytes <= min(len(self.blocks[target]), len(self.blocks[source]))
        self.streams[stream].append(lambda: ctypes.memmove(target, source, size_bytes))

    def wait_for(self, stream):
        while self.streams[stream]:
            self.streams[stream].pop(0)()


class FakeContext:
    """Computes on the CPU from what is in the bound buffers, times ``gain``."""

    active_optimization_profile = 0

    def __init__(self, cuda, gain, batches):
        self.cuda, self.gain, self.batches, self.shapes, self.addresses = cuda, gain, batches, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile = profile
        return True

    def set_input_shape(self, name, shape):
        return not self.shapes.update({name: shape})

    def set_tensor_address(self, name, address):
        return not self.addresses.update({name: address})

    def get_tensor_shape(self, name):
        sizes = sizes_of({name: SimpleNamespace(shape=shape) for name, shape in self.shapes.items()})
        return [sizes.get(axis, axis) for axis in (*OUTPUT_AXES, 3 if "noise" in self.shapes else 2)]

    def update_device_memory_size_for_shapes(self):
        return 64

    def set_device_memory(self, address, size_bytes):
        assert len(self.cuda.blocks[address]) >= size_bytes >= 64

    def execute_async_v3(self, stream):
        def view(name, shape):
            block = self.cuda.blocks[self.addresses[name]]
            return np.frombuffer(block, np.int64 if name == "ky" else np.float32, np.prod(shape)).reshape(shape)

        def compute():
            inputs = {name: view(name, shape) for name, shape in self.shapes.items()}
            self.batches.append(len(inputs["samples"]))
            images = self.gain * load_model("default" if "noise" in inputs else PLANEWISE).engine("cpu").run(inputs)
            view("images", self.get_tensor_shape("images"))[...] = images

        self.cuda.streams[stream].append(compute)
        return True


@pytest.fixture
def fake(monkeypatch, tmp_path):
    state = SimpleNamespace(cuda=FakeCuda(), gain=1, batches=[], builds=[])
    names = [*INPUT_AXES, "images"]
    engine = SimpleNamespace(
        num_io_tensors=len(names),
        get_tensor_name=names.__getitem__,
        create_execution_context=lambda _: FakeContext(state.cuda, state.gain, state.batches),
    )
    state.trt = SimpleNamespace(
        __name__="fake",
        __version__="1",
        ILogger=object,
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=lambda plan: engine),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
    )
    state.model = lambda name="default": OnnxModel(load_model(name).graph, "default")

    def no_provider(*_):
        raise FlowError("no provider")

    monkeypatch.setattr(models, "Cuda", lambda: state.cuda)
    monkeypatch.setattr(models, "CudaEngine", no_provider)
    monkeypatch.setattr(models, "has_gpu", lambda: True)
    monkeypatch.setattr(plans, "load_library", lambda: state.trt)
    monkeypatch.setattr(plans, "build_plan", lambda *_: state.builds.append(1) or b"plan")
    monkeypatch.setattr(plans.platformdirs, "user_cache_path", lambda _: tmp_path)
    return state


def test_the_errors_come_back_with_the_images(fake, scan, result):
    on_device = reconstruct(scan, model=fake.model())
    assert on_device.solution.engine == "tensorrt"
    assert_same_flow(on_device, result, 0.05)
    np.testing.assert_allclose(on_device.velocity_error_cm_s, result.velocity_error_cm_s, rtol=1e-3)


def test_tiles_go_in_batches_and_buffers_are_reused(fake, scan):
    model, result = fake.model(PLANEWISE), reconstruct(scan, model=PLANEWISE, engine="cpu")
    batched = reconstruct(scan, model=model)
    assert batched.attributes["engine"] == "tensorrt"
    assert_same_flow(batched, result, 0.05)
    assert max(fake.batches) == max(1, 4 // core_count())  # The cores share the four planes.
    engine, allocations = model.engine("tensorrt"), fake.cuda.allocations
    assert isinstance(engine, TensorRtEngine)
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(lambda _: model.self_check.require_passed(engine, False), range(8))) < 1e-5
    assert fake.cuda.allocations == allocations


def test_an_engine_that_fails_the_self_check_is_never_used(fake, scan, result):
    fake.gain = 1.01
    passed_over = reconstruct(scan, model=(model := fake.model()))
    assert passed_over.attributes["engine"] == "cpu"
    assert "fails the model's self-check" in passed_over.attributes["notes"][0]
    with pytest.raises(FlowError, match="self-check"):
        reconstruct(scan, model=model, engine="tensorrt")
    assert len(fake.batches) == 1


def test_a_device_that_is_too_small_is_an_error_only_by_name(fake, scan):
    fake.cuda = FakeCuda(free_bytes=10**6)
    assert reconstruct(scan, model=fake.model()).attributes["engine"] == "cpu"
    with pytest.raises(FlowError, match="use --engine cpu"):
        reconstruct(scan, model=fake.model(), engine="tensorrt")


def test_plans_are_cached_by_model_gpu_and_library(fake, tmp_path):
    def builds_after(graph=b"model", gpu="A", beside=None):
        plans.plan_for(fake.trt, graph, load_model("default").info, gpu, beside)
        return len(fake.builds)

    assert [builds_after(), builds_after()] == [1, 1]
    (cached,) = tmp_path.glob("engines/*.engine")
    assert [builds_after(gpu="B", beside=cached), builds_after(b"other", beside=cached)] == [2, 3]
    cached.write_bytes(b"cut")
    assert builds_after() == 4
    fake.trt.__version__ = "2"
    assert builds_after() == 5


@pytest.mark.parametrize("name", ["default", "clear", "flowmodl", "jssl", "cmag"])
@pytest.mark.parametrize(
    "sizes", [(16, 36, 112, 112), (25, 20, 96, 92), (27, 65, 160, 120), (16, 104, 200, 196), (30, 1, 256, 256)]
)
def test_the_default_profiles_hold_the_challenges_cases(name, sizes):
    model, (frames, partitions, lines, readout) = load_model(name), sizes
    sampling = Sampling.from_mask(np.broadcast_to(np.arange(lines) % 10 == 0, (4, frames, partitions, lines)))
    asked = []
    engine = SimpleNamespace(name="cpu", batch_size=lambda sizes, _: asked.append(sizes) or 1)
    Learned(
        sampling,
        readout,
        10,
        SimpleNamespace(name=name, sha256="", info=model.info, self_check=None, engine=lambda _: engine),
    )
    assert profile_for(default_profiles(model.info), asked[0]) == (partitions == 1)


def test_a_size_outside_the_profiles_names_the_remedy():
    info, sizes = load_model("default").info, {"T": 99, "Z": 30, "Y": 256, "X": 1, "C": 8}
    with pytest.raises(FlowError, match="--max-size frames=99,lines=256"):
        profile_for(default_profiles(info), sizes)
    assert profile_for(default_profiles(info, {"T": 99, "Y": 256}), sizes) == 0


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("engine", ["cuda", "tensorrt"])
def test_a_named_engine_that_is_missing_is_an_error(engine, scan, full):
    for each in (scan, full):
        with pytest.raises(FlowError, match=f"'{engine}' is not available.*--engine cpu"):
            reconstruct(each, engine=engine)


def test_flow_engines_reports_on_each():
    finished = run(engines_main)
    assert finished.exit_code == 0
    assert [line.split()[0].rstrip(":") for line in finished.stdout.splitlines()[2:]] == ["cpu", "cuda", "tensorrt"]
    assert "cpu on CPU: ok" in finished.stdout
