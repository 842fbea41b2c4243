"""Run an exported model with ONNX Runtime on the CPU."""

import hashlib
import threading
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnxruntime

from flowinfer.runtime.contract import INPUT_AXES, OUTPUT_NAME, ModelInfo
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.machine import core_count
from flowinfer.runtime.settings import SHIPPED_MODELS, Settings


class OnnxModel:
    """A loaded model. Any number of threads may run it at once."""

    def __init__(self, graph: bytes, name: str) -> None:
        self.name = name
        self.sha256 = hashlib.sha256(graph).hexdigest()
        self._graph = graph
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}
        self._lock = threading.Lock()
        session = self._session(1)
        metadata = session.get_modelmeta().custom_metadata_map
        follows_contract = {entry.name for entry in session.get_inputs()} == INPUT_AXES.keys()
        self.info = ModelInfo.from_metadata(metadata if follows_contract else {}, name)

    def _session(self, threads: int) -> onnxruntime.InferenceSession:
        with self._lock:
            if threads not in self._sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = threads
                options.log_severity_level = 4
                # A memory plan is stored for each input shape, so a server's memory would grow with every new scan.
                options.enable_mem_pattern = False
                # ONNX Runtime's errors share no base class but Exception.
                with explained(f"{self.name} is damaged or not an ONNX model", Exception):
                    session = onnxruntime.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])
                self._sessions[threads] = session
            return self._sessions[threads]

    def warm(self) -> None:
        """Do now what the first scan would otherwise wait for."""
        self._session(core_count())

    def run(self, inputs: dict[str, np.ndarray], threads: int = 1) -> np.ndarray:
        """The contract's output as complex ``(B, V, T, X, Z, Y)``."""
        session = self._session(threads)
        with explained(f"the model {self.name} failed", Exception):
            (pairs,) = session.run([OUTPUT_NAME], inputs)
        return pairs.view(np.complex64)[..., 0]


def check_engine(engine: str) -> str:
    """The engine that a setting selects."""
    if engine not in ("auto", "cpu"):
        raise FlowError(f"the engine '{engine}' is not available: this version runs on the CPU only; use --engine cpu")
    return "cpu"


def load_model(settings: Settings) -> OnnxModel:
    """An installed model by name, or an ``.onnx`` file. It stays loaded until the file changes."""
    model, is_file = settings.model, settings.names_model_file
    path = Path(model) if is_file else SHIPPED_MODELS / f"{model}.onnx"
    with explained(f"cannot read the model {path.name}", OSError):
        return _loaded(path.read_bytes(), path.name if is_file else model)


@lru_cache(maxsize=4)
def _loaded(graph: bytes, name: str) -> OnnxModel:
    return OnnxModel(graph, name)
