"""The chain of steps that every scan goes through, from a file, a socket or arrays."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.header import Header
from flowinfer.runtime.readouts import RawScan, Readouts
from flowinfer.runtime.result import Result
from flowinfer.runtime.settings import Settings, misspelt_settings
from flowinfer.runtime.sources import Source, open_scan
from flowinfer.runtime.steps.accumulate import Accumulate
from flowinfer.runtime.steps.base import Context, Progress, Step
from flowinfer.runtime.steps.coils import CompressCoils, WhitenNoise
from flowinfer.runtime.steps.images import DecodeVelocity, ResampleImages
from flowinfer.runtime.steps.readouts import CollectNoise, SelectImageReadouts, TransformReadouts
from flowinfer.runtime.steps.reconstruct import Reconstruct

STANDARD_STEPS: tuple[type[Step], ...] = (
    CollectNoise,
    SelectImageReadouts,
    TransformReadouts,
    Accumulate,
    WhitenNoise,
    CompressCoils,
    Reconstruct,
    ResampleImages,
    DecodeVelocity,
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

    def run(
        self, scan: RawScan, overrides: Mapping[str, Any] | None = None, progress: Progress | None = None
    ) -> Result:
        """Settings come from the chain, then the header, then the scan's parameters, then ``overrides``."""
        header = Header(scan.header_xml)
        overrides = {name: value for name, value in (overrides or {}).items() if value is not None}
        settings = self.settings
        for parameters in (header.user_parameters, scan.parameters):
            settings = settings.updated_by_scanner(
                {name: parameters[name] for name in parameters if name.lower() not in overrides}
            )
        context = Context(header, settings.updated(overrides), progress, warnings=misspelt_settings(scan.parameters))

        clock = _Clock()
        items = clock.timed(scan.blocks, "read")
        for link in self.links:
            items = clock.timed(_through(link.step(context, **link.properties), items), link.step.activity)
        results = list(items)
        if len(results) != 1:
            raise FlowError(f"the chain gave {len(results)} results for one scan; check its gadgets")
        return replace(
            results[0], timings_s={link.step.activity: clock.seconds[link.step.activity] for link in self.links}
        )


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


def reconstruct(
    source: Source, *, chain: Chain | None = None, progress: Progress | None = None, **settings: Any
) -> Result:
    """Reconstruct one scan.

    Parameters
    ----------
    source
        The path of an ISMRMRD file (HDF5 or stream), a binary stream of one, a ``KSpace``, or a complex array
        ``(V, T, C, Z, Y, X)``.
    settings
        The options of ``flow-infer``, such as ``venc=150, directions="read,phase,slice"``.

    Raises
    ------
    FlowError
        If the input cannot be used, or the reconstruction does not explain it.
    """
    with open_scan(source) as scan:
        return (chain or Chain()).run(scan, settings, progress)
