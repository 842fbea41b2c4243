"""Score models on cases, through the runtime's own solver step."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.data.records import Solution
from flowinfer.runtime.data.series import Images, Scan
from flowinfer.runtime.engines.contract import CONSTANTS
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.arrays import KSpace, cartesian_header
from flowinfer.runtime.settings import CG_SENSE, ZERO_FILLED, Settings
from flowinfer.runtime.solve.coil_maps import with_maps
from flowinfer.runtime.steps.base import Context
from flowinfer.runtime.steps.reconstruct import Reconstruct
from flowinfer.train.data.recorded import FULL_RATE, moving_blood
from flowinfer.train.evaluation.scores import flow_scores, temporal_scores
from flowinfer.train.evaluation.undersampling import DrawnPattern, Undersampling, is_fully_sampled, undersample
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.truth import Truth

SCORES = (
    *("RelErr", "AngErr", "nRMSE", "SSIM", "ComplexDiffErr", "PSNR"),
    *("Slope", "PeakErr", "NetFlowErr", "CurveErr", "TimeCorr", "Seconds"),
    *("Lag1", "RefLag1", "HighFreq", "RefHighFreq", "TrueR"),
)
SMALLEST_ERROR = 1e-30
"""This keeps the PSNR of a perfect image finite."""


@dataclass(frozen=True)
class Candidate:
    """A model that is to be evaluated."""

    name: str
    """It is named as the user wrote it."""
    model: Any
    engine: str

    def label(self, solution: Solution) -> str:
        """Name what really ran, as a model hands the scans that it does not suit to CG-SENSE."""
        stood_in = solution.model == CG_SENSE and self.name.lower() != CG_SENSE
        return f"{CG_SENSE} (for {self.name})" if stood_in else self.name


class Scored(NamedTuple):
    images: np.ndarray
    """``(V, T, Z, Y, X)``, without the background phase."""
    scores: dict[str, float]
    solution: Solution


@dataclass(frozen=True)
class ScoredCase:
    """A scan with the reference that its reconstructions are scored against."""

    name: str
    scan: Scan
    """It has coil maps, which every model gets."""
    reference: np.ndarray
    """``(V, T, Z, Y, X)``, without ``background_rad``."""
    roi: np.ndarray
    """Boolean ``(Z, Y, X)``, the voxels that are scored."""
    background_rad: np.ndarray
    shares_phase: bool = True
    """Whether the reference was made with these maps. Other maps give all images another phase."""

    @classmethod
    def of(
        cls,
        name: str,
        source: Path | RawScan | KSpace,
        maps: np.ndarray | None = None,
        reference: np.ndarray | None = None,
        roi: np.ndarray | None = None,
        **reading: Any,
    ) -> "ScoredCase":
        """Read a case, with the keywords of ``read_scans`` in ``reading``.

        By default the reference is the fully sampled scan, and the region its segmentation or its moving blood.
        """
        # This loads PyTorch, which a verdict on flow does not need.
        from flowinfer.train.evaluation.challenge_scores import msac_phase, without_background

        if reading.get("coil_maps") is None:
            reading["coil_maps"] = maps
        shares_phase = reference is None or (maps is not None and reading["coil_maps"] is maps)
        scan, *others = read_scans(source, **reading)
        if others:
            raise FlowError(f"{name} holds several slices or repetitions; only scans of one can be scored")
        if reference is None and not is_fully_sampled(scan):
            raise FlowError(f"{name} is undersampled, and has no truth from flow-simulate beside it to score against")
        if reference is not None and reference.shape != scan.image_shape:
            raise FlowError(f"the truth has the shape {reference.shape}, but the scan is read as {scan.image_shape}")
        scan = with_maps(scan, CONSTANTS)
        if reference is None:
            reference = solve(scan, ZERO_FILLED)[0].values
        region = _region(scan, reference, roi)
        with explained(f"the background phase of {name} cannot be fitted", ValueError):
            background_rad = msac_phase(reference) if len(reference) > 1 else np.zeros(reference[1:].shape)
        return cls(name, scan, without_background(reference, background_rad), region, background_rad, shares_phase)

    @classmethod
    def from_file(cls, path: Path, name: str, roi: np.ndarray | None = None, **reading: Any) -> "ScoredCase":
        """Read a case, with the truth that ``flow-simulate`` has put beside it, if there is one."""
        if not (truth_path := path.with_name(f"{path.stem}.truth.npz")).exists():
            return cls.of(name, path, roi=roi, **reading)
        truth = Truth.load(truth_path)
        maps = None if truth.is_folded else truth.maps  # Only estimated maps reach the body that folds in.
        return cls.of(name, path, maps, truth.images, truth.roi if roi is None else roi, **reading)

    def undersampled(self, rates: Sequence[float], pattern: Pattern, seed: int) -> list[tuple[float, Scan]]:
        """Return the ``variants`` of one of our patterns at these rates."""
        return list(self.variants([DrawnPattern(pattern, rate, seed) for rate in rates]))

    def variants(self, undersamplings: Sequence[Undersampling]) -> Iterator[tuple[float, Scan]]:
        """Yield each rate with the scan undersampled to it. A scan that is undersampled already keeps its own rate."""
        if self.scan.sampling.rate >= FULL_RATE:
            yield round(self.scan.sampling.rate), self.scan
            return
        for each in undersamplings:
            scan = undersample(self.scan, each)
            yield each.rate if isinstance(each, DrawnPattern) else round(scan.sampling.rate, 1), scan

    def score(self, scan: Scan, model: Any, engine: str = "auto") -> Scored:
        from flowinfer.train.evaluation.challenge_scores import challenge_scores, without_background

        solved, seconds = solve(scan, model, engine)
        images = without_background(solved.values, self.background_rad)
        scores = challenge_scores(images, self.reference, self.roi)
        if not self.shares_phase:
            del scores["ComplexDiffErr"]
        magnitude = np.abs(self.reference)
        error = max(float(np.square(np.abs(images) - magnitude).mean(dtype=np.float64)) ** 0.5, SMALLEST_ERROR)
        scores |= {
            "PSNR": 20 * float(np.log10(magnitude.max() / error)),
            "Seconds": seconds,
            "TrueR": solved.solution.rate,
        }
        if len(images) > 1:
            velocity, truth = self._velocity(images), self._velocity(self.reference)
            scores |= flow_scores(velocity, truth) | temporal_scores(velocity)
            scores |= {f"Ref{name}": value for name, value in temporal_scores(truth).items()}
        return Scored(images, scores, solved.solution)

    def _velocity(self, images: np.ndarray) -> np.ndarray:
        """Return ``(D, T, n)`` in the region: cm/s if each phase gives one component, and otherwise radians."""
        phases_rad, encoding = flow_phase(images[:, :, self.roi]), self.scan.acquired.encoding
        if encoding.problem or encoding.cm_s_per_rad.shape != (len(phases_rad), len(phases_rad)):
            return phases_rad
        return np.tensordot(encoding.cm_s_per_rad, phases_rad, 1)


def _region(scan: Scan, reference: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Return the voxels ``(Z, Y, X)`` that are labelled in any frame, or else segmented in the case, or else moving."""
    case, shape = scan.acquired.case, reference.shape[2:]
    if labels is None:
        labels = moving_blood(reference) if case is None or case.roi is None else case.roi
    planes = labels.shape[-3:] if shape[0] > 1 else (1, *labels.shape[-2:])
    if planes != shape:
        raise FlowError(
            f"scores are taken on the acquired grid {shape}, and the segmentation is {labels.shape}; add --only flow"
        )
    region = (labels > 0).reshape(-1, *shape).max(0)
    if not region.any():
        raise FlowError("there is no segmented or moving blood to score in")
    return region


def solve(scan: Scan, model: Any, engine: str = "auto") -> tuple[Images, float]:
    """Return the images and the seconds that they took, once the model is loaded."""
    header = Header(cartesian_header(scan.image_shape, scan.acquired.geometry))
    settings = Settings().updated({"model": model, "engine": engine})
    Reconstruct.warm(settings)
    started = time.perf_counter()
    (images,) = Reconstruct(Context(header, settings)).process(scan)
    return images, time.perf_counter() - started
