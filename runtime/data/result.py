"""The result of a reconstruction, and ``flow.h5``, which stores it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from flowinfer.runtime.errors import FlowError, explained

if TYPE_CHECKING:
    from flowinfer.runtime.data.header import Header
    from flowinfer.runtime.steps.base import Acquired

FORMAT_VERSION = 1
ARRAYS = ("images", "magnitude", "mask", "affine", "times_ms")
VELOCITY_ARRAYS = ("velocity", "directions", "velocity_range_cm_s", "velocity_noise_cm_s", "pcmra")
JSON_ATTRIBUTES = ("settings", "corrections", "checks", "series", "heartbeats", "notes", "warnings")


@dataclass(frozen=True)
class Result:
    images: np.ndarray
    """complex64 ``(V, T, Z, Y, X)``, before any phase correction."""
    magnitude: np.ndarray
    """float32 ``(T, Z, Y, X)``."""
    mask: np.ndarray
    """Boolean ``(Z, Y, X)``: where the velocity is more than noise. It is not applied to ``velocity``."""
    velocity: np.ndarray
    """float32 ``(D, T, Z, Y, X)`` in cm/s; L, P and S where D is 3. D is 0 for a scan without velocity encoding."""
    directions: np.ndarray
    """``(D, 3)``, the LPS unit vector of each component."""
    velocity_range_cm_s: np.ndarray
    """``(D,)``, the largest value that the encoding can give each component without unwrapping."""
    velocity_noise_cm_s: np.ndarray
    """``(D,)``, the standard deviation of a voxel's velocity; NaN if the scan has too few frames to tell."""
    pcmra: np.ndarray
    """float32 ``(Z, Y, X)``, the angiogram."""
    affine: np.ndarray
    """``(4, 4)``, from voxel index (x, y, z) to LPS mm."""
    times_ms: np.ndarray
    """``(T,)``, after the trigger."""
    attributes: dict[str, Any]
    """How it was made: model, engine, settings, corrections, checks, notes and warnings."""
    wraps: np.ndarray | None = None
    """int8 ``(V - 1, T, Z, Y, X)``: the turns that unwrapping added to each phase difference, if it added any."""
    timings_s: dict[str, float] = field(default_factory=dict)
    """Where the time went. This and the rest are not stored."""
    acquired: "Acquired | None" = None
    header: "Header | None" = field(default=None, repr=False)

    @property
    def voxel_mm(self) -> np.ndarray:
        """Along x, y and z."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def frame_ms(self) -> float:
        """0 if the scan has one frame, or no time stamps."""
        return float(np.ptp(self.times_ms)) / max(1, len(self.times_ms) - 1)

    @property
    def series_name(self) -> str:
        """Such as ``slice-1_repetition-0``; empty for a scan that gives one result."""
        return "_".join(f"{name}-{value}" for name, value in self.attributes["series"].items())

    def component_names(self) -> list[str]:
        """The patient axis that each component runs along, such as ``FH``, or ``oblique AP`` for the nearest."""
        names = []
        for vector in self.directions:
            axis = np.abs(vector).argmax()
            name = ("RL", "AP", "FH")[axis][:: 1 if vector[axis] > 0 else -1]
            names.append(name if abs(vector[axis]) > 0.999 else f"oblique {name}")
        return names

    def strongest_flow(self) -> tuple[int, int]:
        """Frame and partition; the first frame's centre if there is no velocity."""
        if not len(self.velocity):
            return 0, len(self.mask) // 2
        strength = np.array(
            [(np.square(frame).sum(0) * self.mask).sum((1, 2)) for frame in self.velocity.swapaxes(0, 1)]
        )
        frame = int(strength.sum(1).argmax())
        return frame, int(strength[frame].argmax())

    def white_level(self) -> float:
        """The magnitude to show as white."""
        return float(np.percentile(self.magnitude[:: max(1, len(self.magnitude) // 2)], 99.5)) or 1.0


def write_result(result: Result, folder: Path) -> None:
    # Through a Python file, so that a full disk is a plain OSError.
    with (folder / "flow.h5").open("w+b") as stream, h5py.File(stream, "w") as file:
        for name in ARRAYS + (VELOCITY_ARRAYS if len(result.velocity) else ()):
            file[name] = getattr(result, name)
        if result.wraps is not None:
            file.create_dataset("wraps", data=result.wraps, compression="gzip", compression_opts=1)
        file.attrs["format_version"] = FORMAT_VERSION
        for name, value in result.attributes.items():
            file.attrs[name] = json.dumps(value) if name in JSON_ATTRIBUTES else value


def read_result(path: str | Path) -> Result:
    """Open a ``flow.h5``."""
    with explained(f"{path} is not a readable flow.h5", OSError, KeyError), h5py.File(path, "r") as file:
        attributes = {
            name: json.loads(value) if name in JSON_ATTRIBUTES else value for name, value in file.attrs.items()
        }
        if attributes.pop("format_version") > FORMAT_VERSION:
            raise FlowError(f"{path} was written by a newer flowinfer; upgrade to read it")
        arrays = {
            name: file[name][()] for name in (*ARRAYS, *VELOCITY_ARRAYS, "wraps") if name in ARRAYS or name in file
        }
    shape = arrays["magnitude"].shape
    for name, empty in zip(VELOCITY_ARRAYS, ((0, *shape), (0, 3), (0,), (0,), shape[1:]), strict=True):
        arrays.setdefault(name, np.zeros(empty, np.float32))
    return Result(**arrays, attributes=attributes)
