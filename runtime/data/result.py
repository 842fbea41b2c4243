"""The result of a reconstruction.

A field that is declared with ``_stored`` is written to ``flow.h5``, read back and joined over a stack of slices with no
other change. Give a new one the default None, so that older files still open.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from flowinfer.runtime.data.axes import PATIENT_AXES
from flowinfer.runtime.data.corrections import Checks, Correction
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.provenance import Provenance
from flowinfer.runtime.data.records import Reading, Remarkable, Remarks, Solution
from flowinfer.runtime.data.series import Acquired

ALONG_AXIS_COSINE = 0.999
"""A direction within about 2.5 degrees of a patient axis is named after it."""
WHITE_PERCENTILE = 99.5


def along_z(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, -3)


def first(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0]


def mean(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.mean(arrays, 0)


def _stored(
    over_slices: Callable[[Any], np.ndarray], *, needs_velocity: bool = False, none_is_zero: bool = True, **options: Any
) -> Any:
    """Declare a dataset of ``flow.h5``. ``over_slices`` makes a stack's array from those of its slices.

    A slice that lacks the array counts as zeros. Without ``none_is_zero``, the whole stack then lacks it.
    """
    metadata = {"over_slices": over_slices, "needs_velocity": needs_velocity, "none_is_zero": none_is_zero}
    return field(metadata=metadata, **options)


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Remarkable):
    images: np.ndarray = _stored(along_z)
    """complex64 ``(V, T, Z, Y, X)``, before any phase correction."""
    magnitude: np.ndarray = _stored(along_z)
    """float32 ``(T, Z, Y, X)``."""
    mask: np.ndarray = _stored(along_z)
    """Boolean ``(Z, Y, X)``, true where the velocity is more than noise. It is not applied to ``velocity``."""
    affine: np.ndarray = _stored(first)
    """``(4, 4)``, from voxel index (x, y, z) to LPS mm."""
    times_ms: np.ndarray = _stored(mean)
    """``(T,)``, each frame's time after the trigger."""
    velocity: np.ndarray = _stored(along_z, needs_velocity=True)
    """float32 ``(D, T, Z, Y, X)`` in cm/s; L, P and S where D is 3. D is 0 for a scan without velocity encoding."""
    directions: np.ndarray = _stored(first, needs_velocity=True)
    """``(D, 3)``, the LPS unit vector of each component."""
    velocity_range_cm_s: np.ndarray = _stored(first, needs_velocity=True)
    """``(D,)``, the largest value that the encoding can give each component without unwrapping."""
    velocity_noise_cm_s: np.ndarray = _stored(np.fmax.reduce, needs_velocity=True)
    """``(D,)``, the typical ``velocity_error_cm_s`` in flowing blood. Without that it is the scatter of a voxel's
    velocity, or NaN if the scan has too few frames to tell."""
    velocity_error_cm_s: np.ndarray | None = _stored(along_z, needs_velocity=True, none_is_zero=False, default=None)
    """float32 ``(D, T, Z, Y, X)``, the standard error of ``velocity``, if the solver states one."""
    pcmra: np.ndarray = _stored(along_z, needs_velocity=True)
    """float32 ``(Z, Y, X)``, the angiogram."""
    wraps: np.ndarray | None = _stored(along_z, default=None)
    """int8 ``(V - 1, T, Z, Y, X)``: how many times unwrapping added 2 pi to each phase difference, if it ever did."""
    unresolved_wraps: np.ndarray | None = _stored(along_z, default=None)
    """Boolean ``(Z, Y, X)``, true where the velocity may still be aliased in some frame, if there is such a voxel."""

    provenance: Provenance
    reading: Reading
    solution: Solution
    corrections: tuple[Correction, ...] = ()
    checks: Checks = field(default_factory=Checks)
    remarks: Remarks = field(default_factory=Remarks)

    timings_s: dict[str, float] = field(default_factory=dict)
    """Where the time went. This and the fields below are not stored."""
    acquired: Acquired | None = None
    header: Header | None = None

    def __repr__(self) -> str:
        frames, *size_zyx = self.magnitude.shape
        size = " x ".join(str(count) for count in reversed(size_zyx))
        voxel = " x ".join(f"{length:.3g}" for length in self.voxel_mm)
        velocity = f"velocity {', '.join(self.component_names())}" if len(self.velocity) else "no velocity"
        parts = [
            self.series_name,
            f"{size} voxels of {voxel} mm",
            f"{frames} frame(s)",
            velocity,
            f"{self.solution.model} at R = {self.solution.rate:.1f}",
            f"{len(self.remarks.warnings)} warning(s)",
        ]
        return f"<Result: {'; '.join(part for part in parts if part)}>"

    @property
    def attributes(self) -> dict[str, Any]:
        """The records as ``flow.h5`` stores them. This is a view: changing it does not change the result."""
        return {
            **self.provenance.as_plain(),
            **self.reading.as_plain(),
            **self.solution.as_plain(),
            "corrections": [correction.as_plain() for correction in self.corrections],
            "checks": self.checks.as_plain(),
            **self.remarks.as_plain(),
        }

    def remarked(self, remarks: Remarks) -> Self:
        return replace(self, remarks=self.remarks + remarks)

    @property
    def voxel_mm(self) -> np.ndarray:
        """The size of a voxel along x, y and z."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def frame_ms(self) -> float:
        """The mean time between frames, which is 0 if the scan has one frame or no time stamps."""
        return float(np.ptp(self.times_ms)) / max(1, len(self.times_ms) - 1)

    @property
    def is_placed(self) -> bool:
        """Whether the affine places the images in the patient, which needs the scan's orientation."""
        return self.reading.has_orientation

    @property
    def series_name(self) -> str:
        """A name such as ``slice-1_repetition-0``, which is empty for a scan that gives one result."""
        return "_".join(f"{name}-{value}" for name, value in self.reading.series.items())

    def component_names(self) -> list[str]:
        """Name the patient axis that each component runs along, such as ``FH``, or ``oblique AP`` for the nearest."""
        names = []
        for vector in self.directions:
            axis = np.abs(vector).argmax()
            name = PATIENT_AXES[axis] if vector[axis] > 0 else PATIENT_AXES[axis][::-1]
            names.append(name if abs(vector[axis]) > ALONG_AXIS_COSINE else f"oblique {name}")
        return names

    def strongest_flow(self) -> tuple[int, int]:
        """Return the frame and partition with the most flow, or the first frame's centre if there is no velocity."""
        if not len(self.velocity):
            return 0, len(self.mask) // 2
        frames = self.velocity.swapaxes(0, 1)
        strength = np.array([(np.square(frame).sum(0) * self.mask).sum((1, 2)) for frame in frames])
        frame = int(strength.sum(1).argmax())
        return frame, int(strength[frame].argmax())

    def white_level(self) -> float:
        """Return the magnitude to show as white. Two or three frames are enough to find it."""
        some_frames = self.magnitude[:: max(1, len(self.magnitude) // 2)]
        return float(np.percentile(some_frames, WHITE_PERCENTILE)) or 1.0


STORED_ARRAYS = {entry.name: entry for entry in fields(Result) if entry.metadata}


def remarks_on_scan(results: Sequence[Result]) -> Remarks:
    """Return the remarks on all results of one scan. A line that does not hold for all of them names its series."""

    def labelled(kind: str) -> dict[str, str | None]:
        """Return the lines, each with its topic."""
        lines = [getattr(result.remarks, kind) for result in results]
        common = set(lines[0]).intersection(*lines)
        return {
            line if line in common else f"{result.series_name}: {line}": result.remarks.warning_topics.get(line)
            for result, own in zip(results, lines, strict=True)
            for line in own
        }

    warnings = labelled("warnings")
    topics = {line: topic for line, topic in warnings.items() if topic}
    return Remarks(notes=tuple(labelled("notes")), warnings=tuple(warnings), warning_topics=topics)
