"""The noise-free truth that is stored beside a simulated scan."""

from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from flowinfer.runtime.errors import FlowError, explained

TRUTH_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Truth:
    """It is laid out like a ``Result``, and shows the end of expiration without what folds over."""

    velocity: np.ndarray
    """``(D, T, Z, Y, X)`` in cm/s, not wrapped."""
    directions: np.ndarray
    """``(D, 3)``, the LPS unit vector of each component."""
    images: np.ndarray
    """Complex ``(V, T, Z, Y, X)``."""
    affine: np.ndarray
    roi: np.ndarray
    """Boolean ``(Z, Y, X)``, the aorta."""
    maps: np.ndarray
    """``(C, Z, Y, X)``."""
    is_folded: bool = False
    """If the body folds over, ``maps`` do not explain all of the samples."""

    @property
    def magnitude(self) -> np.ndarray:
        return np.sqrt(np.square(np.abs(self.images)).mean(0))

    @classmethod
    def load(cls, path: Path) -> "Truth":
        unreadable = (OSError, ValueError, KeyError, EOFError, BadZipFile)
        with explained(f"cannot read {path.name}", *unreadable), np.load(path) as file:
            if file["format_version"] > TRUTH_FORMAT_VERSION:
                raise FlowError(f"{path.name} was written by a newer flowinfer; upgrade to read it")
            arrays = {entry.name: file[entry.name] for entry in fields(cls) if entry.name != "is_folded"}
            return cls(**arrays, is_folded=bool(file.get("is_folded", False)))

    def save(self, path: Path) -> None:
        np.savez(path, format_version=TRUTH_FORMAT_VERSION, **vars(self))
