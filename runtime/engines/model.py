"""An exported model, and the choice of the engine that runs it."""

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
from flowinfer.runtime.engines.cuda import Cuda
from flowinfer.runtime.engines.onnx_cuda import CudaEngine
from flowinfer.runtime.engines.onnx_runtime import CpuEngine
from flowinfer.runtime.engines.tensorrt import TensorRtEngine
from flowinfer.runtime.errors import FlowError, explained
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
                    self._engines[name] = engine = self._start(name)
                    self.self_check.require_passed(engine, self.info.half_precision)
                except (FlowError, OSError) as error:
                    self._engines[name] = str(error)
        if isinstance(found := self._engines[name], str):
            remedy = "export it again with flow-export" if name == "cpu" else "or use --engine cpu"
            raise FlowError(f"the engine '{name}' is not available for {self.name}: {found}; {remedy}")
        return found

    def _start(self, name: str) -> Engine:
        if name == "cpu":
            return self._cpu
        cuda = Cuda()
        if name == "cuda":
            return CudaEngine(self.graph, cuda)
        trt = plans.load_library()
        return TensorRtEngine(trt, *plans.plan_for(trt, self.graph, self.info, cuda.name, self._plan_path), cuda)


def choose_engine(
    model: Model, choice: str, check: Callable[[Engine], object], passed_over: Callable[[str], None]
) -> Engine:
    """The engine ``choice``, or for ``auto`` the fastest that passes the self-check and ``check``."""
    names = [choice] if choice != "auto" else list(ENGINES) if has_gpu() else ["cpu"]
    for name in names[:-1]:
        try:
            check(engine := model.engine(name))
        except FlowError as error:
            passed_over(str(error))
        else:
            return engine
    check(engine := model.engine(names[-1]))
    return engine


@lru_cache
def has_gpu() -> bool:
    try:
        Cuda()
    except FlowError:
        return False
    return True


def load_model(name: str) -> OnnxModel:
    """An installed model by name, or an ``.onnx`` file. It stays loaded until the file changes."""
    is_file = name.lower().endswith(".onnx")
    path = Path(name) if is_file else SHIPPED_MODELS / f"{name}.onnx"
    with explained(f"cannot read the model {path.name}", OSError):
        graph = path.read_bytes()
    return _loaded(graph, path.name if is_file else name, path.absolute().with_suffix(".engine"))


_loaded = lru_cache(maxsize=8)(OnnxModel)
