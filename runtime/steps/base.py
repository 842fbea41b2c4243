"""What a step is, and what passes between steps: ``Readouts``, then ``Scan``, ``Images``, ``Phases`` and ``Result``.

From ``Scan`` on there is one item for each series: each slice of a 2D scan, and each repetition.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from flowinfer.runtime.data.encoding import VelocityEncoding
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import Case, Readouts
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.settings import Settings

Progress = Callable[[int, int], None]
"""Called with the slabs that are done and their total."""


@dataclass
class Context:
    """What the steps of one scan share."""

    header: Header
    settings: Settings
    progress: Progress | None = None
    case: Case | None = None
    noise: dict[int, np.ndarray] = field(default_factory=dict)
    """By coil count, the sum of outer products ``(C, C)`` of the noise samples."""
    reference: list[Readouts] = field(default_factory=list)
    """Reference lines that were acquired apart from the image data."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The readouts that were not used as image data, by kind."""
    attributes: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_mirrored(self) -> bool:
        """Whether k-space runs against the direction vectors, so that a plain inverse FFT gives a mirror image."""
        if self.settings.fourier == "auto":
            return self.header.is_siemens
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
    sampling: Sampling
    series: dict[str, int]
    """The counters that tell this series from the scan's others, such as ``{"slice": 2}``."""
    case: Case | None


@dataclass(frozen=True)
class Scan:
    samples: np.ndarray
    """complex64 ``(X, N, C)``: the readout is in image space, and N follows ``sampling``."""
    maps: np.ndarray | None
    """complex64 ``(X, C, Z, Y)``, if the user has supplied them."""
    scale: float
    """Images of ``samples`` and ``maps``, times this, are in the units of the raw data."""
    acquired: Acquired

    @property
    def sampling(self) -> Sampling:
        return self.acquired.sampling


@dataclass(frozen=True)
class Images:
    values: np.ndarray
    """complex64 ``(V, T, Z, Y, X)``."""
    scale: float
    acquired: Acquired
    attributes: dict[str, Any]
    """How they were solved."""


@dataclass(frozen=True)
class Phases:
    images: Images
    magnitude: np.ndarray
    """float32 ``(T, Z, Y, X)``, on the scale of ``images.values``."""
    signal: np.ndarray
    """Boolean ``(Z, Y, X)``: where the phase is more than noise."""
    values_rad: np.ndarray
    """float32 ``(V - 1, T, Z, Y, X)``, each encoding against the first; corrections change it in place. A scan without
    velocity encoding has none."""
    corrections: tuple[dict[str, Any], ...] = ()
    wraps: np.ndarray | None = None
    """int8, like ``values_rad``: the whole turns that were added."""

    @property
    def acquired(self) -> Acquired:
        return self.images.acquired

    def recorded(self, name: str, **record: Any) -> "Phases":
        """With a correction noted. A ``reason`` says why it was not applied."""
        return replace(
            self, corrections=(*self.corrections, {"name": name, "applied": "reason" not in record, **record})
        )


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
