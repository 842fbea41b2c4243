"""The interface of an engine, and the check that it must pass before its first scan."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.engines.contract import INPUT_AXES, OUTPUT_NAME, Inputs, images_in
from flowinfer.runtime.errors import FlowError

SELF_CHECK_KEY = "flowinfer.self_check"
TILE_PREFIX = "tile_"
TOLERANCE = 1e-3
REDUCED_PRECISION_TOLERANCE = 1e-2

Sizes = Mapping[str, int]
"""By the names of the contract's axes."""


class Engine:
    """One model on one device. Any number of threads may run it at once."""

    name: str
    device = "CPU"
    is_exact = True
    """False if it rounds the inputs of products, as TF32 does."""

    def run(self, inputs: Inputs, threads: int = 1) -> np.ndarray:
        """Return the contract's output. ``threads`` counts only on the CPU."""
        raise NotImplementedError

    def batch_size(self, sizes: Sizes, tile_bytes: int) -> int:
        """Return how many such tiles go into one run. Raises ``FlowError`` if not even one does."""
        return 1

    def warm(self) -> None:
        """Do now what the first scan would otherwise wait for."""


def sizes_of(inputs: Inputs) -> dict[str, int]:
    return {
        axis: size
        for name, values in inputs.items()
        for axis, size in zip(INPUT_AXES[name], values.shape, strict=True)
        if isinstance(axis, str)
    }


def relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative l2 error, which is NaN if either is not finite."""
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(values - expected) / np.linalg.norm(expected).clip(TINY))


@dataclass(frozen=True)
class SelfCheck:
    """A tiny input and what PyTorch made of it. Every exported model carries one."""

    inputs: Inputs
    expected: np.ndarray
    """Complex ``(B, V, T, X, Z, Y)``."""
    tile: Mapping[str, np.ndarray]
    """The ``samples``, ``mask`` and ``maps`` that the inputs were prepared from, and the ``solved`` images in their
    units, with which the solver checks its preparation. Models of format 1 have none."""

    def as_text(self) -> str:
        packed = io.BytesIO()
        tile = {TILE_PREFIX + name: values for name, values in self.tile.items()}
        np.savez_compressed(packed, allow_pickle=False, **self.inputs, **tile, **{OUTPUT_NAME: self.expected})
        return base64.b64encode(packed.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> "SelfCheck":
        with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
            tile = {name.removeprefix(TILE_PREFIX): arrays[name] for name in arrays if name.startswith(TILE_PREFIX)}
            return cls({name: arrays[name] for name in INPUT_AXES if name in arrays}, arrays[OUTPUT_NAME], tile)

    def require_passed(self, engine: Engine, is_half: bool) -> float:
        """Return the engine's relative error."""
        return require_close(images_in(engine.run(self.inputs)), self.expected, engine, is_half)


def require_close(images: np.ndarray, expected: np.ndarray, engine: Engine, is_half: bool) -> float:
    """Return the relative error of a self-check's ``images``, or raise ``FlowError`` if it is too large."""
    error = relative_error(images, expected) if images.shape == expected.shape else np.inf
    limit = TOLERANCE if engine.is_exact and not is_half else REDUCED_PRECISION_TOLERANCE
    if not error <= limit:
        raise FlowError(f"it fails the model's self-check (error {error:.1e}, limit {limit:.0e})")
    return error
