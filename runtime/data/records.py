"""Typed records of how a result was made.

A field that is added to a record is stored in ``flow.h5``, read back and shown in ``Result.attributes`` with no other
change. Give it a default, so that older files still open; a field that is None is not stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict

COVERED_SHARES = (0.85, 1.15)
"""Frames count as one whole heartbeat if they span between these shares of its length."""


@dataclass(frozen=True)
class OverSlices:
    """Annotates a field with how a stack's value follows from its slices' values. By default it is the first's."""

    join: Callable[[list[Any]], Any]


class Record(BaseModel):
    # A stored file may hold entries that a site's gadget added, and must open whole.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, protected_namespaces=())

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def as_plain(self) -> dict[str, Any]:
        """Return the fields as the dictionaries, lists, numbers and text that JSON has."""
        return self.model_dump(mode="json", exclude_none=True)

    @classmethod
    def over_slices(cls, records: Sequence[Self]) -> Self:
        joined = {
            name: rule.join([getattr(record, name) for record in records])
            for name, field in cls.model_fields.items()
            for rule in field.metadata
            if isinstance(rule, OverSlices)
        }
        return records[0].changed(**joined)


class Heartbeats(Record):
    median_ms: float
    deviation_ms: float
    count: int
    rejected: int


class Breathing(Record):
    """The breathing that was found in the raw data, and what was done about it."""

    source: str = ""
    """What it was looked for in: ``centre of k-space`` or ``navigator``. It is empty if the scan has neither."""
    compensated: bool = False
    reason: str = ""
    """This says why nothing was compensated, as a phrase."""
    times_s: tuple[float, ...] = ()
    """The trace's times from the start of the scan. They are empty if no breathing was found."""
    depth: tuple[float, ...] = ()
    """The trace, which is 0 at the end of expiration and 1 at the usual end of inspiration."""
    period_s: float | None = None
    """The length of the usual breath."""
    efficiency: float | None = None
    """The readouts' mean weight, which is 1 if all count in full."""


def _all_frames(frames_of_slices: list[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*frames_of_slices)))


class Reading(Record):
    """How the raw data of a series was understood."""

    series: dict[str, int] = {}
    """The counters that tell this series from the scan's others, such as ``{"slice": 2}``."""
    has_orientation: Annotated[bool, OverSlices(all)] = True
    """Whether the readouts state how they lie in the patient. If not, read, phase and slice stand for L, P and S."""
    fourier: str = "standard"
    encoding_counter: str = "set"
    noise_whitened: bool = False
    slice_thickness_mm: float
    heartbeats: Heartbeats | None = None
    """These are known if the scan was binned by time."""
    tick_ms: float = 2.5
    """The unit in which the time stamps were read."""
    cycle_ms: float | None = None
    """The length of the median heartbeat, if the stamps show the triggers. The frames may span less or more."""
    real_time: bool = False
    """Whether the frames follow the clock, and so need not be those of one heartbeat."""
    inferred_frames: Annotated[tuple[int, ...], OverSlices(_all_frames)] = ()
    """The frames, counted from 0, that are empty or far thinner than the usual one, and so rest on their neighbours."""
    bad_readouts: Annotated[int, OverSlices(sum)] = 0
    """The number of readouts with a spike or another fault, which were not used as they came."""
    breathing: Breathing | None = None
    """It is None in a result of release 0.1.0."""

    def as_plain(self) -> dict[str, Any]:
        """Leave out what an older result never recorded, so that storing it again claims nothing new."""
        plain = super().as_plain()
        return {name: value for name, value in plain.items() if name in self.model_fields_set}


class Solution(Record):
    """How the images were solved."""

    model: str
    """The method that really ran, which may not be the one that was asked for."""
    model_sha256: str = ""
    model_trained_on: str = ""
    model_outside_range: str = ""
    engine: str
    rate: Annotated[float, OverSlices(max)]
    data_residual: Annotated[float, OverSlices(max)]


class Topic(StrEnum):
    """What a warning is about, so that no program has to read its words."""

    ALIASING = "aliasing"
    BACKGROUND = "background"
    DIRECTIONS = "directions"
    FIT = "fit"
    FRAMES = "frames"
    METHOD = "method"
    ORIENTATION = "orientation"
    READOUTS = "readouts"
    TIMING = "timing"


class Remarks(Record):
    """What the user should know. A warning means that the numbers may be wrong, and a note does not."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    warning_topics: dict[str, str] = {}
    """The ``Topic`` of each warning that has one. It is text, so that a later release's topics can be read too."""

    @classmethod
    def warning(cls, *lines: str, topic: Topic | None = None) -> "Remarks":
        return cls(warnings=lines, warning_topics=dict.fromkeys(lines, topic) if topic else {})

    def as_plain(self) -> dict[str, Any]:
        plain = super().as_plain()
        return {name: value for name, value in plain.items() if value or name != "warning_topics"}

    def __add__(self, later: "Remarks") -> "Remarks":
        """Join two sets of remarks, keeping each line once."""
        return Remarks(
            notes=tuple(dict.fromkeys(self.notes + later.notes)),
            warnings=tuple(dict.fromkeys(self.warnings + later.warnings)),
            warning_topics=self.warning_topics | later.warning_topics,
        )


class Remarkable:
    """What steps hand on from ``Scan`` onwards. It carries the remarks on its own series."""

    def remarked(self, remarks: Remarks) -> Self:
        """Return a copy with ``remarks`` added."""
        raise NotImplementedError

    def noted(self, *lines: str) -> Self:
        return self.remarked(Remarks(notes=lines))

    def warned(self, *lines: str, topic: Topic | None = None) -> Self:
        return self.remarked(Remarks.warning(*lines, topic=topic))
