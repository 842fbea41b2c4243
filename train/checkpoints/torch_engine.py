"""Run a checkpoint directly in PyTorch, on the CPU or on CUDA, under the runtime's own preparation and checks."""

import threading
from pathlib import Path

import numpy as np
import torch

from flowinfer.runtime.engines.base import Engine, Sizes
from flowinfer.runtime.engines.contract import Inputs
from flowinfer.runtime.engines.cuda import tiles_that_fit
from flowinfer.runtime.errors import FlowError
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.unrolling.method import Method
from flowinfer.train.unrolling.operators import Problem


class TorchEngine(Engine):
    def __init__(self, model: Method, device: str = "cpu", *, as_published: bool = False) -> None:
        self.name, self._device = f"pytorch-{device}", torch.device(device)
        self._model = model.to(self._device).eval()
        self._as_published = as_published
        self._is_batched = device == "cuda" and not as_published
        # PyTorch's threads already fill the CPU.
        self._turn = threading.Semaphore(2 if device == "cuda" else 1)
        if device == "cuda":
            self.device = torch.cuda.get_device_name()
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        return tiles_that_fit(torch.cuda.mem_get_info()[0], tile_bytes) if self._is_batched else 1

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        with self._turn, torch.no_grad():
            problem = Problem(**{name: torch.from_numpy(values).to(self._device) for name, values in inputs.items()})
            if self._as_published:
                return problem.as_output(self._model.solve_as_published(problem)).contiguous().cpu().numpy()
            return self._model.output(problem).contiguous().cpu().numpy()


class TorchModel:
    """Pass one as ``model`` to ``reconstruct``."""

    sha256 = ""
    self_check = None

    def __init__(self, checkpoint: str | Path, *, as_published: bool = False) -> None:
        loaded = load_checkpoint(checkpoint)
        self.name, self.info = Path(checkpoint).name, loaded.info()
        self._model, self._as_published = loaded.model, as_published
        if as_published:
            self.info = self.info.model_copy(update={"states_error": False})

    @staticmethod
    def device_for(choice: str) -> str:
        """The engine to ask for: PyTorch's own CUDA needs nothing that the runtime would look for."""
        return choice if choice != "auto" else "cuda" if torch.cuda.is_available() else "cpu"

    def engine(self, name: str) -> Engine:
        if name == "tensorrt" or (name == "cuda" and not torch.cuda.is_available()):
            raise FlowError(f"the engine '{name}' is not available for the checkpoint {self.name}")
        return TorchEngine(self._model, name, as_published=self._as_published)
