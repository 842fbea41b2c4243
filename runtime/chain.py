"""The chain of steps that every scan goes through, from a file, a socket or arrays."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import RawScan, Readouts
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.sources import Source, open_scan
from flowinfer.runtime.settings import Settings, misspelt_settings, setting_name
from flowinfer.runtime.settings_file import read_settings_file
from flowinfer.runtime.steps.accumulate import Accumulate
from flowinfer.runtime.steps.base import Context, Progress, Scan, Step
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
    step: type[Step]
    properties: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...] = tuple(map(Link, STANDARD_STEPS))
    settings: Settings = field(default_factory=Settings)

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

    def warm(self) -> None:
        for link in self.links:
            link.step.warm(self.settings)

    def with_settings(self, values: Mapping[str, Any]) -> "Chain":
        return replace(self, settings=self.settings.updated(values))

    def context(self, scan: RawScan, overrides: Mapping[str, Any], progress: Progress | None = None) -> Context:
        """Settings come from the chain, then the header, then the scan's parameters, then ``overrides``."""
        header = Header(scan.header_xml)
        overrides = {name: value for name, value in overrides.items() if value is not None}
        settings = self.settings
        for parameters in (header.user_parameters, scan.parameters):
            settings = settings.updated_by_scanner(
                {name: parameters[name] for name in parameters if setting_name(name) not in overrides}
            )
        warnings = misspelt_settings(scan.parameters)
        return Context(header, settings.updated(overrides), progress, scan.case, warnings=warnings)

    def scans(self, scan: RawScan, context: Context) -> Iterable[Scan]:
        """Each series as the solver would get it."""
        items: Iterable[Any] = scan.blocks
        for link in takewhile(lambda link: link.step.gives in (Readouts, Scan), self.links):
            items = _through(link.step(context, **link.properties), items)
        return items

    def run(
        self, scan: RawScan, overrides: Mapping[str, Any] | None = None, progress: Progress | None = None
    ) -> list[Result]:
        """One result, unless the scan has repetitions or slices that form no stack."""
        context, clock = self.context(scan, overrides or {}, progress), _Clock()
        items = clock.timed(scan.blocks, "read")
        for link in self.links:
            items = clock.timed(_through(link.step(context, **link.properties), items), link.step.activity)
        if not (results := list(items)):
            raise FlowError("the chain gave no result; check its gadgets")
        for lines in (context.notes, context.warnings):  # Each series may have said the same.
            lines[:] = dict.fromkeys(lines)
        timings_s = {link.step.activity: clock.seconds[link.step.activity] for link in self.links}
        return [replace(result, timings_s=timings_s) for result in results]


def _through(step: Step, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from step.process(item)
    yield from step.finish()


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
        The path of an ISMRMRD file (HDF5 or stream) or of a challenge case, a binary stream, a ``KSpace``, or a
        complex array ``(V, T, C, Z, Y, X)``.
    settings
        A settings file.
    options
        Those of ``flow-infer``, such as ``venc=150, directions="read,phase,slice"``.

    Raises
    ------
    FlowError
        If the input cannot be used, or the reconstruction does not explain it.
    """
    chain = (chain or Chain()).with_settings(read_settings_file(settings)[0] if settings else {})
    with open_scan(source, measurement) as scan:
        return chain.run(scan, options, progress)


def reconstruct(source: Source, **keywords: Any) -> Result:
    """Like ``reconstruct_all``, for the usual scan that gives one result."""
    first, *others = reconstruct_all(source, **keywords)
    if others:
        raise FlowError(f"the scan gives {1 + len(others)} results ({first.series_name}, ...); call reconstruct_all")
    return first


def read_scans(source: Source, **options: Any) -> Iterator[Scan]:
    """A scan's series, read but not solved, for training and scoring. The velocity encoding need not be stated."""
    with open_scan(source) as raw:
        chain = Chain()
        context = chain.context(raw, options)
        if not (context.settings.directions or "VelocityDirections" in context.header.user_parameters):
            context.settings = context.settings.updated({"directions": "none"})
        yield from chain.scans(raw, context)
