"""The result of a reconstruction, and ``flow.h5``, which stores it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowinfer.runtime.errors import FlowError, explained

FORMAT_VERSION = 1
ARRAYS = ("images", "magnitude", "affine", "times_ms")
VELOCITY_ARRAYS = ("velocity", "directions", "velocity_range_cm_s")
JSON_ATTRIBUTES = ("settings", "corrections", "notes", "warnings")


@dataclass(frozen=True)
class Result:
    images: np.ndarray
    """complex64 ``(V, T, Z, Y, X)``, before any phase correction."""
    magnitude: np.ndarray
    """float32 ``(T, Z, Y, X)``."""
    velocity: np.ndarray
    """float32 ``(D, T, Z, Y, X)`` in cm/s; L, P and S where D is 3. D is 0 for a scan without velocity encoding."""
    directions: np.ndarray
    """``(D, 3)``, the LPS unit vector of each component."""
    velocity_range_cm_s: np.ndarray
    """``(D,)``, the largest value that the encoding can give each component."""
    affine: np.ndarray
    """``(4, 4)``, from voxel index (x, y, z) to LPS mm."""
    times_ms: np.ndarray
    """``(T,)``, after the trigger."""
    attributes: dict[str, Any]
    """How it was made: model, engine, settings, data residual, notes and warnings."""
    timings_s: dict[str, float] = field(default_factory=dict)
    """Where the time went; not stored."""
    frame_heads: np.ndarray | None = None
    """``(T,)``, the acquisition header of each frame's most central readout; not stored."""

    def component_names(self) -> list[str]:
        """The patient axis that each component runs along, such as ``FH``, or ``oblique AP`` for the nearest."""
        names = []
        for vector in self.directions:
            axis = np.abs(vector).argmax()
            name = ("RL", "AP", "FH")[axis][:: 1 if vector[axis] > 0 else -1]
            names.append(name if abs(vector[axis]) > 0.999 else f"oblique {name}")
        return names


def write_result(result: Result, path: Path) -> None:
    # Through a Python file, so that a full disk is a plain OSError.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name in ARRAYS + (VELOCITY_ARRAYS if len(result.velocity) else ()):
            file[name] = getattr(result, name)
        file.attrs["format_version"] = FORMAT_VERSION
        for name, value in result.attributes.items():
            file.attrs[name] = json.dumps(value) if name in JSON_ATTRIBUTES else value


def read_result(path: str | Path) -> Result:
    """Open a ``flow.h5``."""
    with explained(f"{path} is not a readable flow.h5", OSError, KeyError), h5py.File(path, "r") as file:
        attributes = dict(file.attrs)
        if attributes.pop("format_version") > FORMAT_VERSION:
            raise FlowError(f"{path} was written by a newer flowinfer; upgrade to read it")
        arrays = {name: file[name][()] for name in ARRAYS + VELOCITY_ARRAYS if name in ARRAYS or name in file}
    for name in JSON_ATTRIBUTES:
        attributes[name] = json.loads(attributes[name])
    for name, shape in zip(VELOCITY_ARRAYS, (arrays["magnitude"].shape, (3,), ()), strict=True):
        arrays.setdefault(name, np.zeros((0, *shape), np.float32))
    return Result(**arrays, attributes=attributes)
