"""Try a protocol on a fully sampled scan: undersample it, run the whole chain, and measure the same vessels again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flowinfer.runtime.chain import Chain, Link, reconstruct
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.flow_curve import vessels_in_mask
from flowinfer.runtime.flow.vessels import find_vessels
from flowinfer.runtime.settings import CG_SENSE
from flowinfer.runtime.sorting.frames import inferred_frames
from flowinfer.runtime.steps.accumulate import Accumulate
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.train.evaluation.agreement import Agreement, Answer, ReferenceVessel, Tolerances, worst
from flowinfer.train.evaluation.cases import Candidate
from flowinfer.train.evaluation.undersampling import Undersampling, is_fully_sampled, undersample


class RequireFullSampling(Step):
    takes = gives = Scan

    def process(self, scan: Scan) -> Iterator[Scan]:
        if not is_fully_sampled(scan):
            raise FlowError("the scan is undersampled, and the reference for a protocol must be fully sampled")
        yield scan


class Undersample(Step):
    """Keep what the protocol would have acquired. It runs before any step that learns from the samples."""

    takes = gives = Scan

    def __init__(self, context: Context, *, undersampling: Undersampling) -> None:
        super().__init__(context)
        self._undersampling = undersampling

    def process(self, scan: Scan) -> Iterator[Scan]:
        # The maps of a challenge case come from its full data, which the protocol would not have.
        maps = None if self.context.settings.coil_maps is None else scan.maps
        scan = replace(undersample(scan, self._undersampling), maps=maps)
        frames, remarks = inferred_frames(scan.sampling)
        yield scan.recorded(inferred_frames=frames).remarked(remarks)


def _chain_with(link: Link) -> Chain:
    links = list(Chain().links)
    links.insert([each.step for each in links].index(Accumulate) + 1, link)
    return Chain(tuple(links))


def reference_result(path: Path, options: Mapping[str, Any]) -> Result:
    """Reconstruct a fully sampled scan without any prior. The ``options`` are keywords of ``reconstruct``."""
    return reconstruct(path, chain=_chain_with(Link(RequireFullSampling)), model=CG_SENSE, engine="cpu", **options)


@dataclass(frozen=True)
class Trial:
    """One case, undersampled in one way and reconstructed by one model."""

    case: str
    undersampling: Undersampling
    rate: float
    """The true acceleration."""
    model: str
    agreements: tuple[Agreement, ...]
    outside_range: str
    """If the model was not trained for such a scan, this says why."""

    @property
    def protocol(self) -> str:
        return f"R = {self.rate:.3g} ({self.undersampling.name}) with {self.model}"

    @property
    def answer(self) -> Answer:
        answers = [agreement.answer for agreement in self.agreements]
        return worst([*answers, Answer.CANNOT_TELL] if self.outside_range else answers)


@dataclass(frozen=True)
class Reference:
    """A fully sampled scan with its vessels."""

    name: str
    path: Path
    options: Mapping[str, Any]
    vessels: tuple[ReferenceVessel, ...]

    @classmethod
    def of(
        cls, name: str, path: Path, options: Mapping[str, Any], result: Result, labels: np.ndarray | None
    ) -> "Reference":
        """Measure each of the ``labels`` in the scan's ``reference_result``, or else each vessel that is found."""
        vessels = find_vessels(result) if labels is None else vessels_in_mask(result, labels)
        if not vessels:
            raise FlowError("no vessel was found in the fully sampled scan; mark one with --segmentation")
        return cls(name, path, options, tuple(ReferenceVessel.of(result, vessel) for vessel in vessels))

    def trial(self, undersampling: Undersampling, candidate: Candidate, tolerances: Tolerances) -> Trial:
        chain = _chain_with(Link(Undersample, {"undersampling": undersampling}))
        result = reconstruct(self.path, chain=chain, model=candidate.model, engine=candidate.engine, **self.options)
        return Trial(
            case=self.name,
            undersampling=undersampling,
            rate=result.solution.rate,
            model=candidate.label(result.solution),
            agreements=tuple(vessel.compared_with(result, tolerances) for vessel in self.vessels),
            outside_range=result.solution.model_outside_range,
        )
