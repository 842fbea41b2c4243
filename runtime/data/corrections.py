"""The records of what was corrected in the phase, and of what was checked in the velocity."""

from typing import Annotated, Literal

from pydantic import Field, SerializeAsAny

from flowinfer.runtime.data.records import Record

STILL_ALIASED = "may still be aliased, so flow through them may be wrong in size and direction; scan with a higher VENC"
"""This follows a number of voxels in a warning."""


class Correction(Record):
    """A correction of the phase. Subclasses add the figures of one that was applied."""

    name: str
    applied: bool = True
    reason: str | None = None
    """This says why it was not applied."""
    z: int | None = None
    """The slice that was corrected, in a stack of slices."""


class MaxwellCorrection(Correction):
    name: Literal["maxwell"] = "maxwell"
    coefficients: list[float]


class BackgroundCorrection(Correction):
    name: Literal["background"] = "background"
    order: int
    static_voxels: int
    before_cm_s: list[float]
    """The median of each velocity component in static tissue."""
    after_cm_s: list[float]


class Unwrapping(Correction):
    name: Literal["unwrap"] = "unwrap"
    share: float
    """This share of the voxels with signal, over all frames, was unwrapped."""
    unresolved_voxels: int | None = None
    """This many voxels may still be aliased."""


StoredCorrection = Annotated[
    MaxwellCorrection | BackgroundCorrection | Unwrapping | SerializeAsAny[Correction],
    Field(union_mode="left_to_right"),
]


class DivergenceCheck(Record):
    stated_per_s: float
    """The root mean square divergence in moving blood, with the directions as they were stated."""
    best_other_per_s: float
    best_other: str
    """The best of the other 46 orders and signs, written as for ``--directions``."""
    is_suspect: bool


class Checks(Record):
    """What was tested on the finished velocity. A test that did not run leaves None."""

    peak_cm_s: float | None = None
    peak_over_venc: float | None = None
    divergence: DivergenceCheck | None = None
