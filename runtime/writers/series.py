"""A result as series of 12-bit slices, one for the magnitude and one for each velocity component."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError

LARGEST_PIXEL = 4095
ZERO_PIXEL = 2048
SERIES_PER_RESULT = 10
"""The series numbers of a scan's results lie this far apart."""
INFERRED = "INFERRED FRAME: few or none of its lines were acquired"


@dataclass(frozen=True)
class ImageSeries:
    description: str
    values: np.ndarray
    """``(T, Z, Y, X)``."""
    slope: float
    window: tuple[int, int]
    """Its centre and width are in pixel values for the magnitude, and in cm/s for velocity."""
    range_cm_s: int = 0
    direction: np.ndarray | None = None
    """The LPS unit vector of a velocity component."""
    axis_name: str = ""

    def pixels(self, partition: int) -> np.ndarray:
        """Return the stored values ``(T, Y, X)`` of one slice."""
        zero = 0 if self.direction is None else ZERO_PIXEL
        return np.rint(self.values[:, partition] / np.float64(self.slope) + zero).astype("<u2", order="C")


def stored_series(result: Result) -> Iterator[ImageSeries]:
    peak = float(result.magnitude.max()) or 1.0
    if not math.isfinite(peak + result.velocity.max(initial=0) - result.velocity.min(initial=0)):
        raise FlowError("the result holds NaN or infinity, which DICOM and MRD images cannot store; put 0 there")
    white = max(1, round(result.white_level() / peak * LARGEST_PIXEL))
    yield ImageSeries("flow magnitude", result.magnitude, peak / LARGEST_PIXEL, (white // 2, white))
    components = zip(
        result.velocity, result.component_names(), result.directions, result.velocity_range_cm_s, strict=True
    )
    for velocity, name, direction, encoded_cm_s in components:
        # The stored range widens to hold the fastest voxel, which on the positive side has one step less.
        fastest_cm_s = max(-float(velocity.min()), float(velocity.max()) * ZERO_PIXEL / (LARGEST_PIXEL - ZERO_PIXEL))
        range_cm_s = math.ceil(max(fastest_cm_s, round(encoded_cm_s, 3)))
        yield ImageSeries(
            f"flow velocity {name}", velocity, range_cm_s / ZERO_PIXEL, (0, 2 * range_cm_s), range_cm_s, direction, name
        )


def comments(result: Result, frame: int) -> list[str]:
    inferred = [INFERRED] if frame in result.reading.inferred_frames else []
    applied = dict.fromkeys(correction.name for correction in result.corrections if correction.applied)
    corrected = [f"Corrections applied: {', '.join(applied)}"] if applied else []
    return ["Research use only", *inferred, *result.remarks.warnings, *corrected, *result.remarks.notes]
