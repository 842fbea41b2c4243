"""Build TensorRT engines, and keep them. A plan is a plain serialised engine, with a JSON record beside it."""

import hashlib
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import platformdirs
from pydantic import BaseModel, ValidationError

from flowinfer.runtime.engines.contract import INPUT_AXES, ModelInfo
from flowinfer.runtime.engines.profiles import Profile, default_profiles
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.system.atomic import atomic_path

LIBRARIES = ("tensorrt", "tensorrt_rtx")
ANY_GPU = "any from Ampere on"
"""TensorRT-RTX builds without a GPU, and compiles its kernels where the plan is loaded."""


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
    raise FlowError("TensorRT is not installed; in the checkout, run pip install '.[tensorrt]' or '.[tensorrt-rtx]'")


def library_name(trt: ModuleType) -> str:
    return f"{trt.__name__} {trt.__version__}"


def is_portable(trt: ModuleType) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def collecting_logger(trt: ModuleType) -> tuple[object, list[str]]:
    """A logger, and the list that its warnings and errors go to."""
    lines: list[str] = []

    def log(_: object, severity: int, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            lines.append(message)

    return type("Logger", (trt.ILogger,), {"log": log})(), lines


def build_plan(trt: ModuleType, graph: bytes, profiles: Sequence[Profile], *, tf32: bool = False) -> bytes:
    logger, complaints = collecting_logger(trt)
    builder = trt.Builder(logger)
    # TensorRT 10 needs the flag to take its precisions from the graph; later versions always do.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise FlowError(f"TensorRT cannot parse the model: {parser.get_error(0).desc()}")
    config = builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    for profile in profiles:
        shapes = builder.create_optimization_profile()
        for name in (network.get_input(number).name for number in range(network.num_inputs)):
            axes = INPUT_AXES[name]
            limits = (profile.least, profile.usual, profile.most)
            shapes.set_shape(name, *([sizes[a] if isinstance(a, str) else a for a in axes] for sizes in limits))
        config.add_optimization_profile(shapes)
    plan = builder.build_serialized_network(network, config)
    # A profile whose ends contradict the graph gets only a warning.
    contradictions = [line for line in complaints if "not self-consistent" in line]
    if plan is None or contradictions:
        raise FlowError(f"TensorRT cannot build the model: {(contradictions or complaints or ['no reason'])[-1]}")
    return bytes(plan)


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


def plan_for(trt: ModuleType, graph: bytes, info: ModelInfo, gpu: str, beside: Path | None) -> tuple[bytes, PlanRecord]:
    """The plan ``beside`` the model if it suits this machine, or else the cached one, which is built on first use."""
    wanted = PlanRecord(
        model_sha256=hashlib.sha256(graph).hexdigest(),
        library=library_name(trt),
        gpu=gpu,
        tf32=False,
        profiles=default_profiles(info),
    )
    key = hashlib.sha256(wanted.model_dump_json().encode()).hexdigest()[:24]
    cached = platformdirs.user_cache_path("flowinfer") / "engines" / f"{key}.engine"
    for path in filter(None, (beside, cached)):
        if found := read_plan(path):
            record = found[1]
            if (record.model_sha256, record.library) == (wanted.model_sha256, wanted.library) and record.gpu in (
                gpu,
                ANY_GPU,
            ):
                return found
    plan = build_plan(trt, graph, wanted.profiles)
    cached.parent.mkdir(0o700, parents=True, exist_ok=True)  # Loading a plan runs its code.
    write_plan(plan, wanted, cached)
    return plan, wanted
