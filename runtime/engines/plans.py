"""Build TensorRT engines, and keep them. A plan is a plain serialised engine, with a JSON record beside it."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import platformdirs
from pydantic import BaseModel, ValidationError

from flowinfer.runtime.engines.base import Sizes
from flowinfer.runtime.engines.contract import INPUT_AXES, ModelInfo
from flowinfer.runtime.engines.cuda import Cuda, driver_version, install_step
from flowinfer.runtime.engines.profiles import Profile, default_profiles, fitted
from flowinfer.runtime.errors import FlowError, explained, first_line
from flowinfer.runtime.system.atomic import atomic_path

LIBRARIES = ("tensorrt", "tensorrt_rtx")
ANY_GPU = "RTX cards from Ampere on"
"""TensorRT-RTX builds without a GPU, and compiles its kernels where the plan is loaded."""
FIRST_RTX_CARD = (8, 0)
BUILD_RULES = 2
"""This is part of a cached plan's name, so raising it has plans built anew when the way of building them changes."""
FAILED = ".failed"


class PlanRecord(BaseModel):
    format_version: int = 1
    model_sha256: str
    library: str
    gpu: str
    tf32: bool
    profiles: list[Profile]
    plan_sha256: str = ""


def load_library() -> ModuleType:
    for name in LIBRARIES:
        if find_spec(name):
            with explained(f"{name} is installed but cannot be loaded", ImportError, OSError):
                return import_module(name)
    raise FlowError(f"TensorRT is not installed; {install_step('tensorrt')}")


def library_name(trt: ModuleType) -> str:
    return f"{trt.__name__} {trt.__version__}"


def is_portable(trt: ModuleType) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def extra_of(trt: ModuleType) -> str:
    return trt.__name__.replace("_", "-")


def require_target(trt: ModuleType, cuda: Cuda) -> None:
    """Refuse a card that TensorRT-RTX makes no kernels for, such as an H100 or a B200."""
    major, minor = cuda.capability
    if is_portable(trt) and (
        cuda.capability < FIRST_RTX_CARD or not hasattr(trt.ComputeCapability, f"SM{major}{minor}")
    ):
        raise FlowError(f"TensorRT-RTX has no target for the {cuda.name}; {install_step('tensorrt')}")


def collecting_logger(trt: ModuleType) -> tuple[object, list[str]]:
    """A logger, and the list that its warnings and errors go to."""
    lines: list[str] = []

    def log(_: object, severity: int, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            lines.append(message)

    return type("Logger", (trt.ILogger,), {"log": log})(), lines


def largest_tensor(trt: ModuleType, graph: bytes) -> Callable[[Sizes], int]:
    """Return a function that gives the elements of the graph's largest tensor at some sizes, as TensorRT infers it."""
    parsed = _Parsed(trt, graph)

    def elements(sizes: Sizes) -> int:
        for tensor in parsed.inputs:
            tensor.shape = _shape(tensor.name, sizes)
        layers = map(parsed.network.get_layer, range(parsed.network.num_layers))
        return max(math.prod(layer.get_output(n).shape) for layer in layers for n in range(layer.num_outputs))

    return elements


def build_plan(trt: ModuleType, graph: bytes, profiles: list[Profile], *, tf32: bool = False) -> bytes:
    """Build a plan. ``profiles`` are fitted to the graph in place, so that a record of them says what was built."""
    profiles[:] = fitted(profiles, largest_tensor(trt, graph))
    parsed = _Parsed(trt, graph)
    config = parsed.builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    for profile in profiles:
        shapes = parsed.builder.create_optimization_profile()
        for tensor in parsed.inputs:
            limits = (profile.least, profile.usual, profile.most)
            shapes.set_shape(tensor.name, *(_shape(tensor.name, sizes) for sizes in limits))
        config.add_optimization_profile(shapes)
    plan, complaints = parsed.builder.build_serialized_network(parsed.network, config), parsed.complaints
    # A profile whose ends contradict the graph gets only a warning.
    contradictions = [line for line in complaints if "not self-consistent" in line]
    if plan is None or contradictions:
        raise FlowError(f"TensorRT cannot build the model: {(contradictions or complaints or ['no reason'])[-1]}")
    return bytes(plan)


class _Parsed:
    """A graph as TensorRT's network, with all that must live as long as it does."""

    def __init__(self, trt: ModuleType, graph: bytes) -> None:
        self._logger, self.complaints = collecting_logger(trt)
        self.builder = trt.Builder(self._logger)
        # TensorRT 10 needs the flag to take its precisions from the graph; later versions always do.
        self.network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = trt.OnnxParser(self.network, self._logger)
        if not self._parser.parse(graph):
            raise FlowError(f"TensorRT cannot parse the model: {self._parser.get_error(0).desc()}")
        self.inputs = [self.network.get_input(number) for number in range(self.network.num_inputs)]


def _shape(name: str, sizes: Sizes) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in INPUT_AXES[name]]


def record_path(plan_path: Path) -> Path:
    return plan_path.with_name(f"{plan_path.name}.json")


def write_plan(plan: bytes, record: PlanRecord, path: Path) -> None:
    record = record.model_copy(update={"plan_sha256": hashlib.sha256(plan).hexdigest()})
    with atomic_path(record_path(path)) as partial_record, atomic_path(path) as partial_plan:
        partial_plan.write_bytes(plan)
        partial_record.write_text(record.model_dump_json(indent=2))


def read_plan(path: Path) -> tuple[bytes, PlanRecord] | None:
    """None unless both files are there, whole and of one build."""
    try:
        plan, record = path.read_bytes(), PlanRecord.model_validate_json(record_path(path).read_bytes())
    except (OSError, ValidationError):
        return None
    return (plan, record) if hashlib.sha256(plan).hexdigest() == record.plan_sha256 else None


def plan_beside(trt: ModuleType, graph: bytes, gpu: str, path: Path) -> tuple[bytes, PlanRecord] | None:
    """Return the plan at ``path`` if it was built from this graph, with this library and for this GPU."""
    if not (found := read_plan(path)):
        return None
    record = found[1]
    is_same = (record.model_sha256, record.library) == (hashlib.sha256(graph).hexdigest(), library_name(trt))
    return found if is_same and (is_portable(trt) or record.gpu == gpu) else None


def cached_plan(trt: ModuleType, graph: bytes, info: ModelInfo, gpu: str) -> tuple[bytes, PlanRecord]:
    """Return the plan from the cache, building it on first use. A build that failed is not tried again."""
    record = PlanRecord(
        model_sha256=hashlib.sha256(graph).hexdigest(),
        library=library_name(trt),
        gpu=ANY_GPU if is_portable(trt) else gpu,
        tf32=False,
        profiles=default_profiles(info),
    )
    path = cache_path(f"{BUILD_RULES} {driver_version()} {record.model_dump_json()}", ".engine")
    if found := read_plan(path):
        return found
    failure = path.with_suffix(FAILED)
    with suppress(OSError):
        raise FlowError(f"{failure.read_text('utf-8', 'replace')} (in an earlier build; flow-engines tries again)")
    try:
        plan = build_plan(trt, graph, record.profiles)
    except Exception as error:
        keep(failure, first_line(error).encode())
        raise
    with _caching():
        write_plan(plan, record, path)
    return plan, record


def forget_failed_builds() -> None:
    for path in _cache_folder().glob(f"*{FAILED}"):
        path.unlink(missing_ok=True)


def cache_path(key: str, suffix: str) -> Path:
    return _cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{suffix}"


def keep(path: Path, contents: bytes) -> None:
    """Write a file of the cache, if that can be done."""
    with _caching(), atomic_path(path) as partial:
        partial.write_bytes(contents)


def _cache_folder() -> Path:
    return platformdirs.user_cache_path("flowinfer") / "engines"


@contextmanager
def _caching() -> Iterator[None]:
    """A cache that cannot be written costs the next process time, and must not cost this one its engine."""
    with suppress(OSError):
        _cache_folder().mkdir(0o700, parents=True, exist_ok=True)  # Loading a plan runs its code.
    try:
        yield
    except FlowError as error:
        logging.getLogger(__name__).warning("%s, so the next process will have to compile again", error)
