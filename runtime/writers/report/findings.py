"""What the report looks for in a result: the vessels, peak systole, and the speed that the colours reach."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.grid import Grid
from flowinfer.runtime.flow.naming import ASCENDING, DESCENDING
from flowinfer.runtime.flow.vessels import Vessel, find_vessels
from flowinfer.runtime.writers.faults import explanation


@dataclass(frozen=True)
class Findings:
    vessels: list[Vessel]
    problem: str
    """This says why vessels could not be looked for, if they could not."""
    frame: int
    """Peak systole: the frame of the first vessel's peak flow, or else that with the most flow."""
    focus_mm: np.ndarray
    """The centre of the first vessel's plane, or else of the slice with the most flow."""
    limit_cm_s: float
    """The end of the colour scales."""

    @classmethod
    def of(cls, result: Result) -> "Findings":
        try:
            vessels, problem = find_vessels(result), ""
        except Exception as error:  # A fault in the search must cost neither the report nor the result.
            vessels, problem = [], explanation(error)
        if vessels:
            frame, focus_mm = vessels[0].flow.peak_frame, vessels[0].flow.centre_mm
            fastest_cm_s = max(vessel.flow.peak_velocities_cm_s.max() for vessel in vessels)
        else:
            frame, partition = result.strongest_flow()
            middle = np.array([partition, *(size // 2 for size in result.mask.shape[1:])])
            focus_mm = Grid(result.affine, result.mask.shape).positions_mm(middle)
            fastest_cm_s = result.checks.peak_cm_s or max(result.velocity_range_cm_s, default=1)
        step_cm_s = 10 if fastest_cm_s > 10 else 1
        return cls(vessels, problem, frame, focus_mm, float(step_cm_s * np.ceil(fastest_cm_s / step_cm_s)))

    @property
    def leading(self) -> list[Vessel]:
        """The aortas, or else the largest vessel. Only they count in the verdict, so that no small branch spoils it."""
        return [vessel for vessel in self.vessels if vessel.name in (ASCENDING, DESCENDING)] or self.vessels[:1]


def vencs_cm_s(result: Result) -> list[float]:
    """Return the VENCs that were used. In an oblique slab, the components' ranges are wider than these."""
    return list(result.provenance.settings.get("venc") or result.velocity_range_cm_s) if len(result.velocity) else []


def frame_name(result: Result, frame: int) -> str:
    time = f" ({result.times_ms[frame]:.0f} ms)" if result.frame_ms else ""
    mark = ", mostly inferred" if frame in result.reading.inferred_frames else ""
    return f"frame {frame}{time}{mark}"
