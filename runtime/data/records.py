"""Typed records of how a result was made.

A field that is added to a record is stored in ``flow.h5``, read back and shown in ``Result.attributes`` with no other
change. Give it a default, so that older files still open; a field that is None is not stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict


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


class Reading(Record):
    """How the raw data of a series was understood."""

    series: dict[str, int] = {}
    """The counters that tell this series from the scan's others, such as ``{"slice": 2}``."""
    fourier: str = "standard"
    encoding_counter: str = "set"
    noise_whitened: bool = False
    slice_thickness_mm: float
    heartbeats: Heartbeats | None = None
    """These are known if the scan was binned by time."""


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


class Remarks(Record):
    """What the user should know. A warning means that the numbers may be wrong, and a note does not."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __add__(self, later: "Remarks") -> "Remarks":
        """Join two sets of remarks, keeping each line once."""
        return Remarks(
            notes=tuple(dict.fromkeys(self.notes + later.notes)),
            warnings=tuple(dict.fromkeys(self.warnings + later.warnings)),
        )


class Remarkable:
    """What steps hand on from ``Scan`` onwards. It carries the remarks on its own series."""

    def remarked(self, remarks: Remarks) -> Self:
        """Return a copy with ``remarks`` added."""
        raise NotImplementedError

    def noted(self, *lines: str) -> Self:
        return self.remarked(Remarks(notes=lines))

    def warned(self, *lines: str) -> Self:
        return self.remarked(Remarks(warnings=lines))
