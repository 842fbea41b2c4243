"""The choices of a simulated scan. This module is light on imports, so that ``--help`` is quick."""

from dataclasses import dataclass
from enum import StrEnum


class Pattern(StrEnum):
    KT_GAUSSIAN = "kt-gaussian"
    KT_GAUSSIAN_PER_ENCODING = "kt-gaussian-per-encoding"
    INTERLEAVED = "interleaved"
    REGULAR = "regular"
    REAL_TIME = "real-time"
    FULL = "full"


class Orientation(StrEnum):
    SAGITTAL = "sagittal"
    AXIAL = "axial"
    OBLIQUE = "oblique"


@dataclass(frozen=True)
class Protocol:
    matrix: tuple[int, int, int] = (64, 64, 20)
    """The sizes along x, y and z. With z = 1 the scan is an axial slice, and otherwise a slab."""
    frames: int = 16
    encodings: int = 4
    coils: int = 10
    pattern: Pattern = Pattern.KT_GAUSSIAN
    rate: float = 20.0
    venc_cm_s: float = 150.0
    peak_cm_s: float = 120.0
    offset_cm_s: float = 0.0
    """The background velocity at the centre; it varies smoothly by about as much."""
    snr: float = 25.0
    """The signal-to-noise ratio that blood would have in a fully sampled frame."""
    seed: int = 0
    orientation: Orientation | None = None
    """A slab is sagittal unless this says otherwise."""
    regurgitant_fraction: float = 0.0
    """This share of the forward volume runs back. With 0 the valve is tight, and 3% runs back as it closes."""
    fold_y: float = 0.0
    """This share of the usual field of view along y is cut off, and wraps into the rest."""
    fold_z: float = 0.0
    free_running: bool = False
    """Spirals that ignore the heartbeat then take the place of ``pattern``, and only time stamps give the frames."""
    breathing_mm: float = 0.0
    """The diaphragm moves this far. A scan with breathing is free-running."""
    spikes: int = 0
    thin_frames: tuple[int, ...] = ()
    """These frames, counted from 0, lose most of their readouts."""
    empty_frames: tuple[int, ...] = ()

    @property
    def is_free_running(self) -> bool:
        return self.free_running or self.breathing_mm > 0

    @property
    def sampling_shape(self) -> tuple[int, int, int, int]:
        """``(V, T, Z, Y)``."""
        return self.encodings, self.frames, self.matrix[2], self.matrix[1]

    @property
    def body_matrix(self) -> tuple[int, int, int]:
        """The sizes along x, y and z of all that gives signal, which exceed ``matrix`` where the body folds over."""
        readout, lines, partitions = self.matrix
        return readout, round(lines / (1 - self.fold_y)), round(partitions / (1 - self.fold_z))
