"""Score models on cases, through the runtime's own solver step."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.engines.contract import CONSTANTS
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.arrays import KSpace, cartesian_header
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.solve.coil_maps import with_maps
from flowinfer.runtime.steps.base import Context
from flowinfer.runtime.steps.reconstruct import Reconstruct
from flowinfer.train.data.recorded import FULL_RATE, moving_blood
from flowinfer.train.evaluation.challenge_scores import challenge_scores, msac_phase, without_background
from flowinfer.train.evaluation.scores import flow_scores
from flowinfer.train.simulation.aorta_scan import Truth
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern

SCORES = (
    *("RelErr", "AngErr", "nRMSE", "SSIM", "ComplexDiffErr", "PSNR"),
    *("Slope", "PeakErr", "NetFlowErr", "CurveErr", "TimeCorr", "Seconds"),
)


@dataclass(frozen=True)
class ScoredCase:
    """A scan with the reference that its reconstructions are scored against."""

    name: str
    scan: Scan
    """It has coil maps, which every model gets."""
    reference: np.ndarray
    """``(V, T, Z, Y, X)``, without ``background_rad``."""
    roi: np.ndarray
    background_rad: np.ndarray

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
        if reading.get("coil_maps") is None:
            reading["coil_maps"] = maps
        scan, *others = read_scans(source, **reading)
        if others:
            raise FlowError(f"{name} holds several slices or repetitions; only scans of one can be scored")
        if reference is None and scan.sampling.rate >= FULL_RATE:
            raise FlowError(f"{name} is undersampled, and has no truth from flow-simulate beside it to score against")
        scan = with_maps(scan, CONSTANTS)
        reference = solve(scan, "zero-filled")[0] if reference is None else reference
        if roi is None:
            case = scan.acquired.case
            roi = moving_blood(reference) if case is None or case.roi is None else case.roi
        if not roi.any():
            raise FlowError(f"{name} has no segmented or moving blood to score in")
        with explained(f"the background phase of {name} cannot be fitted", ValueError):
            background_rad = msac_phase(reference) if len(reference) > 1 else np.zeros(reference[1:].shape)
        return cls(name, scan, without_background(reference, background_rad), roi, background_rad)

    @classmethod
    def from_file(cls, path: Path, name: str, **reading: Any) -> "ScoredCase":
        if not (truth_path := path.with_name(f"{path.stem}.truth.npz")).exists():
            return cls.of(name, path, **reading)
        truth = Truth.load(truth_path)
        return cls.of(name, path, truth.maps, truth.images, truth.roi, **reading)

    def undersampled(self, rates: Sequence[float], pattern: Pattern, seed: int) -> Iterator[tuple[float, Scan]]:
        """Yield each rate with the scan undersampled to it. A scan that is undersampled already keeps its own rate."""
        full = self.scan.sampling
        if full.rate >= FULL_RATE:
            yield round(full.rate), self.scan
            return
        for rate in rates:
            mask = sampling_mask(pattern, full.shape, rate, np.random.default_rng([seed, round(rate)])) & full.mask
            if not mask.any((2, 3)).all():
                raise FlowError(f"R = {rate:g} leaves a frame of {self.name} without samples; lower --rates")
            acquired = replace(self.scan.acquired, sampling=Sampling.from_mask(mask))
            yield rate, replace(self.scan, samples=self.scan.samples[mask[full.mask]], acquired=acquired)

    def score(self, scan: Scan, model: Any, engine: str = "auto") -> tuple[np.ndarray, dict[str, float]]:
        """Return the images, without the background phase, and their scores."""
        images, seconds = solve(scan, model, engine)
        images = without_background(images, self.background_rad)
        scores = challenge_scores(images, self.reference, self.roi)
        magnitude = np.abs(self.reference)
        error = max(float(np.square(np.abs(images) - magnitude).mean(dtype=np.float64)) ** 0.5, 1e-30)
        scores |= {"PSNR": 20 * float(np.log10(magnitude.max() / error)), "Seconds": seconds}
        if len(images) > 1:
            scores |= flow_scores(*(flow_phase(each[:, :, self.roi]) for each in (images, self.reference)))
        return images, scores


def solve(scan: Scan, model: Any, engine: str = "auto") -> tuple[np.ndarray, float]:
    """Return the images ``(V, T, Z, Y, X)`` and the seconds that they took, once the model is loaded."""
    header = Header(cartesian_header(scan.image_shape, scan.acquired.geometry))
    settings = Settings().updated({"model": model, "engine": engine})
    Reconstruct.warm(settings)
    started = time.perf_counter()
    (images,) = Reconstruct(Context(header, settings)).process(scan)
    return images.values, time.perf_counter() - started
