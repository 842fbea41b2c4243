"""What a step is, and what passes between steps: ``Readouts``, then ``Scan``, ``Images``, ``Phases`` and ``Result``.

From ``Scan`` on there is one item for each series: each slice of a 2D scan, and each repetition. This is the module
that a site's gadgets import from.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from flowinfer.runtime.data.corrections import Correction
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.ownership import owned
from flowinfer.runtime.data.readouts import Case, Readouts
from flowinfer.runtime.data.records import Remarks
from flowinfer.runtime.data.series import Acquired, Images, Phases, Scan
from flowinfer.runtime.settings import Settings

__all__ = ["Acquired", "Context", "Correction", "Images", "Phases", "Progress", "Readouts", "Scan", "Step", "owned"]

Progress = Callable[[int, int], None]
"""It is called with the number of parts that are solved, and their total."""


@dataclass
class Context:
    """What the steps of one scan share. What concerns only one series travels on its item."""

    header: Header
    settings: Settings
    progress: Progress | None = None
    case: Case | None = None
    needs_encoding: bool = True
    """Reading a scan to inspect, train or score needs no velocity encoding, so a problem with it is only recorded."""
    noise: dict[int, np.ndarray] = field(default_factory=dict)
    """By coil count, the sum of outer products ``(C, C)`` of the noise samples."""
    reference: list[Readouts] = field(default_factory=list)
    """Reference lines that were acquired apart from the image data."""
    navigators: list[Readouts] = field(default_factory=list)
    """Readouts that may show the breathing, as they came."""
    non_finite: list[np.ndarray] = field(default_factory=list)
    """The acquisition headers of image readouts that were dropped for holding NaN or infinity."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of readouts that were not used as image data, by kind."""
    notes: list[str] = field(default_factory=list)
    """These and the warnings are about the whole scan, and go into each of its results."""
    warnings: list[str] = field(default_factory=list)

    @property
    def remarks(self) -> Remarks:
        return Remarks(notes=tuple(self.notes), warnings=tuple(self.warnings))

    @property
    def is_mirrored(self) -> bool:
        """Whether k-space runs against the direction vectors, so that a plain inverse FFT gives a mirror image."""
        if self.settings.fourier == "auto":
            return self.header.is_siemens
        return self.settings.fourier == "mirrored"


class Step:
    """One instance serves one scan. Keyword-only arguments of a subclass's ``__init__`` are its own properties.

    No later step changes an array that a site's gadget was handed or has yielded. To change one in place, take
    ``owned(array)`` and yield that.
    """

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
