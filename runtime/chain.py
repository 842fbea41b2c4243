"""The chain of steps that every scan goes through, from a file, a socket or arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.ownership import released, shared
from flowinfer.runtime.data.provenance import ChainRecord, GadgetRecord, Trace
from flowinfer.runtime.data.readouts import RawScan, Readouts
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError, blaming
from flowinfer.runtime.readers.inputs import find_scans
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
from flowinfer.runtime.system.clock import Clock
from flowinfer.runtime.system.machine import limit_library_threads

DEFAULT_CHAIN = "flow"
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
    package: str | None = None
    """The distribution and version that a site's own gadget comes from."""

    def record(self) -> GadgetRecord:
        values = {name: value if isinstance(value, int | float) else "given" for name, value in self.properties.items()}
        return GadgetRecord(name=self.step.__name__, package=self.package, properties=values or None)


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...] = tuple(map(Link, STANDARD_STEPS))
    settings: Settings = field(default_factory=Settings)
    """These are the settings that the chain's own file states."""
    name: str = DEFAULT_CHAIN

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

    def run(
        self,
        scan: RawScan,
        choices: Choices | None = None,
        progress: Progress | None = None,
        trace: Trace | None = None,
    ) -> list[Result]:
        """Return one result, unless the scan has repetitions or slices that form no stack."""
        limit_library_threads()
        context, clock, trace = self.context(scan, choices or Choices(), progress), Clock("read"), trace or Trace()
        items = clock.timed(trace.watched(scan.blocks), "read")
        for link in self.links:
            items = _through(link, context, items)
            if link.step.gives is Result and link.step.takes is not Result:
                items = self._traced(items, trace)
            items = clock.timed(items, link.step.activity)
        if not (results := list(items)):
            raise FlowError("the chain gave no result; check its gadgets")
        timings_s = {link.step.activity: clock.seconds[link.step.activity] for link in self.links}
        return [replace(released(result).remarked(context.remarks), timings_s=timings_s) for result in results]

    def _traced(self, results: Iterable[Result], trace: Trace) -> Iterator[Result]:
        """Record where each new result comes from, before any later gadget can store it."""
        chain = ChainRecord(name=self.name, gadgets=tuple(link.record() for link in self.links))
        for number, result in enumerate(results):
            provenance = result.provenance.changed(
                scan_id=trace.scan_id,
                source=trace.source,
                chain=chain,
                acquisition_type=result.acquired and ("2D" if result.acquired.sampling.shape[2] == 1 else "3D"),
                series_number=number,
            )
            yield replace(result, provenance=provenance)


def _through(link: Link, context: Context, items: Iterable[Any]) -> Iterator[Any]:
    """Set the step up now, and run it as its output is taken."""
    name = link.step.__name__
    with blaming(name):
        step = link.step(context, **link.properties)

    def outputs() -> Iterator[Any]:
        for item in items:
            with blaming(name):
                yield from step.process(item)
        with blaming(name):
            yield from step.finish()

    # The standard steps keep nothing that they hand on. Any other step may, so nobody may change its arrays.
    return outputs() if link.step in STANDARD_STEPS else map(shared, outputs())


def trace_of(source: Source) -> Trace:
    """Return the start of a result's record of its source."""
    if isinstance(source, str | os.PathLike):
        return Trace.of_file(find_scans(Path(source))[0])
    return Trace("stream" if hasattr(source, "read") else "memory")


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
        return (chain or Chain()).run(scan, choices, progress, trace_of(source))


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
