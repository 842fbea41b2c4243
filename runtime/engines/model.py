"""An exported model, and the choice of the engine that runs it."""

import contextlib
import hashlib
import threading
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.base import SELF_CHECK_KEY, Engine, SelfCheck
from flowinfer.runtime.engines.contract import ModelInfo, input_axes
from flowinfer.runtime.engines.cuda import Cuda, driver_version
from flowinfer.runtime.engines.onnx_cuda import CudaEngine
from flowinfer.runtime.engines.onnx_runtime import CpuEngine
from flowinfer.runtime.engines.tensorrt import TensorRtEngine, load_runner
from flowinfer.runtime.errors import FlowError, explained, first_line
from flowinfer.runtime.settings import ENGINES, SHIPPED_MODELS


class Model(Protocol):
    name: str
    sha256: str
    info: ModelInfo

    @property
    def self_check(self) -> SelfCheck | None: ...

    def engine(self, name: str) -> Engine:
        """Ready to use; ``FlowError`` says why it is not."""


class OnnxModel:
    def __init__(self, graph: bytes, name: str, plan_path: Path | None = None) -> None:
        self.graph, self.name, self._plan_path = graph, name, plan_path
        self.sha256 = hashlib.sha256(graph).hexdigest()
        self._cpu = CpuEngine(graph)
        with explained(f"{name} is damaged or not an ONNX model; export it again with flow-export", Exception):
            session = self._cpu.session()
        metadata = session.get_modelmeta().custom_metadata_map
        self.info = ModelInfo.from_metadata(metadata, name)
        if {entry.name for entry in session.get_inputs()} != input_axes(self.info.scaling).keys():
            raise FlowError(f"{name} is not a flowinfer model; make one with flow-export")
        with explained(f"the self-check of {name} is damaged", KeyError, ValueError, EOFError, zipfile.BadZipFile):
            self.self_check = SelfCheck.from_text(metadata[SELF_CHECK_KEY])
        self._engines: dict[str, Engine | str] = {}
        """Each engine that was asked for, or the reason why it cannot be used."""
        self._lock = threading.Lock()

    def engine(self, name: str) -> Engine:
        with self._lock:
            if name not in self._engines:
                try:
                    self._engines[name] = self._start(name)
                except Exception as error:  # Drivers and their libraries fail in ways of their own.
                    self._engines[name] = first_line(error)
        if isinstance(found := self._engines[name], str):
            remedy = "export it again with flow-export" if name == "cpu" else "or use --engine cpu"
            raise FlowError(f"the engine '{name}' is not available for {self.name}: {found}; {remedy}")
        return found

    def _start(self, name: str) -> Engine:
        if name == "cpu":
            return self._checked(self._cpu)
        if name == "cuda":
            return self._checked(CudaEngine(self.graph, Cuda()))
        trt = plans.load_library()
        cuda = Cuda(plans.extra_of(trt))
        # What is certain to fail must not wait for a build.
        plans.require_target(trt, cuda)
        load_runner(trt)
        if self._plan_path and (beside := plans.plan_beside(trt, self.graph, cuda.name, self._plan_path)):
            with contextlib.suppress(Exception):  # It may come from another machine or release; ours takes its place.
                return self._checked(TensorRtEngine(trt, *beside, cuda))
        return self._checked(TensorRtEngine(trt, *plans.cached_plan(trt, self.graph, self.info, cuda.name), cuda))

    def _checked(self, engine: Engine) -> Engine:
        self.self_check.require_passed(engine, self.info.half_precision)
        return engine


def choose_engine(
    model: Model, choice: str, check: Callable[[Engine], object], passed_over: Callable[[str], None]
) -> Engine:
    """The engine ``choice``, or for ``auto`` the fastest that passes the self-check and ``check``.

    On a machine with a GPU, even one that cannot be used, ``passed_over`` hears why each faster engine was not taken.
    """
    names = [choice]
    if choice == "auto":
        names = list(ENGINES) if driver_version() is not None or has_gpu() else ["cpu"]
    for name in names[:-1]:
        try:
            check(engine := model.engine(name))
        except FlowError as error:
            passed_over(str(error))
        except Exception as error:
            passed_over(f"the engine '{name}' failed: {first_line(error)}")
        else:
            return engine
    check(engine := model.engine(names[-1]))
    return engine


@lru_cache
def has_gpu() -> bool:
    """Whether CUDA works here."""
    try:
        Cuda()
    except Exception:
        return False
    return True


def load_model(name: str) -> OnnxModel:
    """An installed model by name, or an ``.onnx`` file. It stays loaded until the file changes."""
    is_file = name.lower().endswith(".onnx")
    path = Path(name) if is_file else SHIPPED_MODELS / f"{name}.onnx"
    with explained(f"cannot read the model {path.name}", OSError):
        graph = path.read_bytes()
    with _LOADING:
        return _loaded(graph, path.name if is_file else name, path.absolute().with_suffix(".engine"))


def preload_model(name: object) -> None:
    """Begin to load the model of a setting on another core. Whoever needs it later hears of any error."""

    def load(name: str) -> None:
        with contextlib.suppress(FlowError):
            load_model(name)

    if isinstance(name, str):
        threading.Thread(target=load, args=(name,)).start()


_loaded = lru_cache(maxsize=8)(OnnxModel)
_LOADING = threading.Lock()
