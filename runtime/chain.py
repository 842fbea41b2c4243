"""The chain of steps that every scan goes through, from a file, a socket or arrays."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.ownership import released, shared
from flowinfer.runtime.data.readouts import RawScan, Readouts
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.sources import Source, open_scan
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.settings.file import read_settings_file
from flowinfer.runtime.settings.merging import Choices, merge_settings
from flowinfer.runtime.settings.scanner import misspelt_settings
from flowinfer.runtime.steps.accumulate import Accumulate
from flowinfer.runtime.steps.base import Context, Progress, Step
from flowinfer.runtime.steps.coils import CalibrateFromReference, CompressCoils, WhitenNoise
from flowinfer.runtime.steps.images import ResampleImages
from flowinfer.runtime.steps.phases import CorrectBackground, CorrectMaxwell, SubtractPhases, UnwrapPhase
from flowinfer.runtime.steps.readouts import CollectNoise, SelectImageReadouts, TransformReadouts
from flowinfer.runtime.steps.reconstruct import Reconstruct
from flowinfer.runtime.steps.stack import StackSlices
from flowinfer.runtime.steps.velocity import CheckVelocity, DecodeVelocity

STANDARD_STEPS: tuple[type[Step], ...] = (
    CollectNoise,
    SelectImageReadouts,
    TransformReadouts,
    Accumulate,
    CalibrateFromReference,
    WhitenNoise,
    CompressCoils,
    Reconstruct,
    ResampleImages,
    SubtractPhases,
    CorrectMaxwell,
    CorrectBackground,
    UnwrapPhase,
    DecodeVelocity,
    CheckVelocity,
    StackSlices,
)


@dataclass(frozen=True)
class Link:
    """A step at its place in a chain, with the values of its own properties."""

    step: type[Step]
    properties: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...] = tuple(map(Link, STANDARD_STEPS))
    settings: Settings = field(default_factory=Settings)
    """These are the settings that the chain's own file states."""

    def __post_init__(self) -> None:
        flowing: type = Readouts
        for link in self.links:
            if link.step.takes is not flowing:
                raise FlowError(
                    f"{link.step.__name__} takes {link.step.takes.__name__}, but at its place gets {flowing.__name__}"
                )
            flowing = link.step.gives
        if flowing is not Result:
            raise FlowError(
                f"the chain ends with {flowing.__name__}; it must end with a Result, as DecodeVelocity gives"
            )

    def warm(self, choices: Choices) -> None:
        settings = merge_settings(choices, self.settings)
        for link in self.links:
            link.step.warm(settings)

    def context(self, scan: RawScan, choices: Choices, progress: Progress | None = None) -> Context:
        header = Header(scan.header_xml)
        settings = merge_settings(choices, self.settings, header, scan.parameters)
        return Context(header, settings, progress, scan.case, warnings=misspelt_settings(scan.parameters))

    def scans(self, scan: RawScan, context: Context) -> Iterable[Scan]:
        """Yield each series as the solver would get it. Its velocity encoding need not be known."""
        context.needs_encoding = False
        items: Iterable[Any] = scan.blocks
        for link in takewhile(lambda link: link.step.gives in (Readouts, Scan), self.links):
            items = _through(link, context, items)
        return items

    def run(self, scan: RawScan, choices: Choices | None = None, progress: Progress | None = None) -> list[Result]:
        """Return one result, unless the scan has repetitions or slices that form no stack."""
        context, clock = self.context(scan, choices or Choices(), progress), _Clock()
        items = clock.timed(scan.blocks, "read")
        for link in self.links:
            items = clock.timed(_through(link, context, items), link.step.activity)
        if not (results := list(items)):
            raise FlowError("the chain gave no result; check its gadgets")
        timings_s = {link.step.activity: clock.seconds[link.step.activity] for link in self.links}
        return [replace(released(result).remarked(context.remarks), timings_s=timings_s) for result in results]


def _through(link: Link, context: Context, items: Iterable[Any]) -> Iterator[Any]:
    """Set the step up now, and run it as its output is taken."""
    step = link.step(context, **link.properties)

    def outputs() -> Iterator[Any]:
        for item in items:
            yield from step.process(item)
        yield from step.finish()

    # The standard steps keep nothing that they hand on. Any other step may, so nobody may change its arrays.
    return outputs() if link.step in STANDARD_STEPS else map(shared, outputs())


class _Clock:
    """Charges time to whichever of a row of nested iterators is running."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "read", time.perf_counter()

    def _switch(self, activity: str) -> str:
        previous, now = self._activity, time.perf_counter()
        self.seconds[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous

    def timed(self, items: Iterable[Any], activity: str) -> Iterator[Any]:
        iterator = iter(items)
        while True:
            consumer = self._switch(activity)
            item = next(iterator, None)
            self._switch(consumer)
            if item is None:
                return
            yield item


def reconstruct_all(
    source: Source,
    *,
    chain: Chain | None = None,
    settings: str | Path | None = None,
    measurement: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[Result]:
    """Reconstruct one scan: one result for each repetition, and for each slice that is not part of a stack.

    Parameters
    ----------
    source
        The path of an ISMRMRD file (HDF5 or stream), a Siemens twix file or a challenge case; a binary stream; a
        ``KSpace``; or a complex array ``(V, T, C, Z, Y, X)``.
    settings
        A settings file. What the chain, the scan's parameters or the options state wins over it.
    options
        Those of ``flow-infer``, such as ``venc=150, directions="read,phase,slice"``.

    Raises
    ------
    FlowError
        If the input cannot be used, or the reconstruction does not explain it.
    """
    choices = _choices(settings, options)
    with open_scan(source, measurement) as scan:
        return (chain or Chain()).run(scan, choices, progress)


def reconstruct(source: Source, **keywords: Any) -> Result:
    """Like ``reconstruct_all``, for the usual scan that gives one result."""
    first, *others = reconstruct_all(source, **keywords)
    if others:
        raise FlowError(f"the scan gives {1 + len(others)} results ({first.series_name}, ...); call reconstruct_all")
    return first


def read_scans(
    source: Source, *, settings: str | Path | None = None, measurement: int | None = None, **options: Any
) -> Iterator[Scan]:
    """Yield a scan's series, read but not solved, for training and scoring. The arguments are as for ``reconstruct``.

    The velocity encoding need not be stated: ``acquired.encoding`` holds as much of it as is settled.
    """
    chain, choices = Chain(), _choices(settings, options)
    with open_scan(source, measurement) as raw:
        context = chain.context(raw, choices)
        for scan in chain.scans(raw, context):
            yield scan.remarked(context.remarks)


def _choices(settings_file: str | Path | None, options: Mapping[str, Any]) -> Choices:
    return Choices(read_settings_file(settings_file).settings, options=Settings().updated(options))
