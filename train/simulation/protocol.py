"""The choices of a simulated scan. Light on imports, so that ``flow-simulate --help`` is quick."""

from dataclasses import dataclass
from enum import StrEnum


class Pattern(StrEnum):
    KT_GAUSSIAN = "kt-gaussian"
    KT_GAUSSIAN_PER_ENCODING = "kt-gaussian-per-encoding"
    INTERLEAVED = "interleaved"
    REGULAR = "regular"
    REAL_TIME = "real-time"
    FULL = "full"


@dataclass(frozen=True)
class Protocol:
    matrix: tuple[int, int, int] = (64, 64, 20)
    """x, y, z. With z = 1 it is an axial slice, otherwise a sagittal slab."""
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
    """Of blood, were the frame fully sampled."""
    seed: int = 0
