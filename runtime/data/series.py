"""One series on its way from samples to velocity: ``Scan``, then ``Images``, then ``Phases``.

A series is one slice of a 2D scan, or one repetition. The axes are V encodings, T frames, C coils, N acquired
readouts, and Z, Y and X for slice, phase and read.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from flowinfer.runtime.data.corrections import Correction
from flowinfer.runtime.data.encoding import VelocityEncoding
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import Case
from flowinfer.runtime.data.records import Reading, Remarkable, Remarks, Solution
from flowinfer.runtime.data.sampling import Sampling

UNKNOWN_PHASE_RAD = np.pi / 3**0.5
"""The standard error of a phase about which nothing is known."""


@dataclass(frozen=True)
class Acquired:
    """What is known of a series besides its samples."""

    geometry: Geometry
    has_orientation: bool
    encoding: VelocityEncoding
    times_ms: np.ndarray
    """``(T,)``, each frame's mean time after the trigger."""
    frame_heads: np.ndarray
    """``(T,)``, the acquisition header of each frame's most central readout."""
    sampling: Sampling
    reading: Reading
    case: Case | None

    @property
    def series(self) -> dict[str, int]:
        return self.reading.series


@dataclass(frozen=True)
class Scan(Remarkable):
    samples: np.ndarray
    """complex64 ``(N, C, X)``. The readout is in image space, and N follows ``sampling``."""
    maps: np.ndarray | None
    """complex64 ``(C, Z, Y, X)``, if the coil maps are known already."""
    scale: float
    """Images of ``samples`` and ``maps``, times this, are in the units of the raw data."""
    acquired: Acquired
    remarks: Remarks = field(default_factory=Remarks)
    calibration: tuple[np.ndarray, Sampling] | None = None
    """The samples ``(N, C, X)`` and sampling of reference lines that were acquired apart. Maps come from these."""

    @property
    def sampling(self) -> Sampling:
        return self.acquired.sampling

    @property
    def image_shape(self) -> tuple[int, ...]:
        """``(V, T, Z, Y, X)`` of the images that solving gives."""
        return (*self.sampling.shape, self.samples.shape[2])

    def remarked(self, remarks: Remarks) -> Self:
        return replace(self, remarks=self.remarks + remarks)

    def recorded(self, **values: Any) -> Self:
        """Return a copy with these fields of its ``Reading`` set."""
        return replace(self, acquired=replace(self.acquired, reading=self.acquired.reading.changed(**values)))


@dataclass(frozen=True)
class Images(Remarkable):
    values: np.ndarray
    """complex64 ``(V, T, Z, Y, X)``, in the units of the raw data."""
    acquired: Acquired
    solution: Solution
    remarks: Remarks = field(default_factory=Remarks)
    phase_error_rad: np.ndarray | None = None
    """float32 ``(V - 1, T, Z, Y, X)``, the standard error of each encoding's phase against the first, if the solver
    states it. It is at most ``UNKNOWN_PHASE_RAD``."""

    def remarked(self, remarks: Remarks) -> Self:
        return replace(self, remarks=self.remarks + remarks)


@dataclass(frozen=True)
class Phases(Remarkable):
    images: Images
    magnitude: np.ndarray
    """float32 ``(T, Z, Y, X)``, on the scale of ``images.values``."""
    signal: np.ndarray
    """Boolean ``(Z, Y, X)``, true where the phase is more than noise."""
    values_rad: np.ndarray
    """float32 ``(V - 1, T, Z, Y, X)``, each encoding against the first. A scan without velocity encoding has none."""
    corrections: tuple[Correction, ...] = ()
    wraps: np.ndarray | None = None
    """int8, shaped like ``values_rad``: how many times 2 pi was added to each."""
    unresolved_wraps: np.ndarray | None = None
    """Boolean ``(Z, Y, X)``, true where the phase may still be aliased."""

    @property
    def acquired(self) -> Acquired:
        return self.images.acquired

    @property
    def remarks(self) -> Remarks:
        return self.images.remarks

    def remarked(self, remarks: Remarks) -> Self:
        return replace(self, images=self.images.remarked(remarks))

    def corrected(self, correction: Correction, **arrays: Any) -> Self:
        """Return a copy that records ``correction``, with the ``arrays`` that it changed."""
        return replace(self, corrections=(*self.corrections, correction), **arrays)

    def uncorrected(self, name: str, reason: str, **figures: Any) -> Self:
        """Return a copy that records why the correction ``name`` was not applied."""
        return self.corrected(Correction(name=name, applied=False, reason=reason, **figures))
