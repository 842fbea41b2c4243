"""What a step is, and what passes between steps: ``Readouts``, then ``Scan``, ``Images`` and ``Result``."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from flowinfer.runtime.geometry import Geometry
from flowinfer.runtime.header import Header
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.velocity import VelocityEncoding

Progress = Callable[[int, int], None]
"""Called with the slabs that are done and their total."""


@dataclass
class Context:
    """What the steps of one scan share."""

    header: Header
    settings: Settings
    progress: Progress | None = None
    noise: dict[int, np.ndarray] = field(default_factory=dict)
    """By coil count, the sum of outer products ``(C, C)`` of the noise samples."""
    attributes: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_mirrored(self) -> bool:
        """Whether k-space runs against the direction vectors, so that a plain inverse FFT gives a mirror image."""
        if self.settings.fourier == "auto":
            return "siemens" in self.header.text("acquisitionSystemInformation/systemVendor").lower()
        return self.settings.fourier == "mirrored"


@dataclass(frozen=True)
class Acquired:
    """What is known of a scan besides its samples."""

    geometry: Geometry
    has_orientation: bool
    encoding: VelocityEncoding
    times_ms: np.ndarray
    """``(T,)``."""
    frame_heads: np.ndarray
    """``(T,)``, the acquisition header of each frame's most central readout."""


@dataclass(frozen=True)
class Scan:
    samples: np.ndarray
    """complex64 ``(X, N, C)``: the readout is in image space, and N follows ``sampling``."""
    sampling: Sampling
    maps: np.ndarray | None
    """complex64 ``(X, C, Z, Y)``, if the user has supplied them."""
    scale: float
    """Images of ``samples`` and ``maps``, times this, are in the units of the raw data."""
    acquired: Acquired

    def slabs(self) -> list[slice]:
        """The ranges of X that are solved on their own: each plane of a 3D scan, or the whole of a 2D scan."""
        readout = len(self.samples)
        return [slice(0, readout)] if self.sampling.shape[2] == 1 else [slice(x, x + 1) for x in range(readout)]


@dataclass(frozen=True)
class Images:
    values: np.ndarray
    """complex64 ``(V, T, Z, Y, X)``."""
    scale: float
    acquired: Acquired


class Step:
    """One instance serves one scan. Keyword-only arguments of a subclass's ``__init__`` are its own properties."""

    takes: ClassVar[type]
    gives: ClassVar[type]
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields of ``Settings`` that a chain file sets on this step."""
    activity: ClassVar[str] = "other"
    """Its heading in the line that says where the time went."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @classmethod
    def warm(cls, settings: Settings) -> None:
        """Load, before the first scan, whatever can be loaded; raise ``FlowError`` if the step cannot run."""

    def process(self, item: Any) -> Iterable[Any]:
        """Take one item and yield any number."""
        raise NotImplementedError

    def finish(self) -> Iterable[Any]:
        """Yield what was held back until the end of the scan."""
        return ()
