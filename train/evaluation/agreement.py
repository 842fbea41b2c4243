"""How the flow in a vessel agrees between an undersampled scan and its fully sampled reference.

Both are measured in the reference's planes and contours. The statistics are those of Bland and Altman (Lancet 1986).
"""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from flowinfer.runtime.data.records import Topic
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.field import component_weights
from flowinfer.runtime.flow.quantities import Flow, flow_through_region
from flowinfer.runtime.flow.regions import Region
from flowinfer.runtime.flow.vessels import Vessel

NOISE_DRAWS = 32
"""This many draws give a standard deviation to within about an eighth."""
LIMITS_IN_DEVIATIONS = 1.96
"""This many standard deviations either way hold 95% of a normal distribution."""
FRAME_FLOW, VOXEL_VELOCITY = "frame_flow_ml_s", "voxel_velocity_cm_s"


class Answer(StrEnum):
    """The answer to whether the undersampled number may be used. They are listed from the best to the worst."""

    YES = "yes"
    CANNOT_TELL = "cannot tell"
    NO = "no"


def worst(answers: list[Answer]) -> Answer:
    return max(answers, key=list(Answer).index, default=Answer.CANNOT_TELL)


@dataclass(frozen=True)
class Tolerances:
    volume_share: float
    peak_share: float

    def of(self, numbers: dict[str, float]) -> dict[str, float]:
        """Return how far each judged number may lie from the reference's ``numbers``, in its own unit."""
        # Regurgitation can bring the net volume near zero, so its tolerance is a share of what is ejected.
        ejected_ml = float(np.maximum(numbers["forward_volume_ml"], numbers["backward_volume_ml"]))
        return {
            "net_volume_ml": self.volume_share * ejected_ml,
            "regurgitant_fraction": self.volume_share,
            "peak_flow_ml_s": self.peak_share * abs(numbers["peak_flow_ml_s"]),
            "peak_velocity_cm_s": self.peak_share * numbers["peak_velocity_cm_s"],
        }


@dataclass(frozen=True)
class Pairs:
    """One quantity in both scans: a single number, or one for each frame or voxel."""

    reference: np.ndarray
    undersampled: np.ndarray
    noise: float
    """The root mean square of what noise adds to the reference's value."""
    tolerance: float = np.nan
    """It is NaN for a quantity that is not judged."""

    @property
    def differences(self) -> np.ndarray:
        return self.undersampled - self.reference

    @property
    def bias(self) -> float:
        return float(self.differences.mean())

    @property
    def deviation(self) -> float:
        return float(self.differences.std(ddof=1)) if self.differences.size > 1 else np.nan

    @property
    def noise_share(self) -> float:
        """The share of the mean squared difference that the reference's noise would make on its own, at most 1."""
        mean_square = float(np.square(self.differences).mean())
        return float(np.minimum(self.noise**2 / mean_square, 1)) if mean_square else np.nan

    @property
    def answer(self) -> Answer:
        """Yes needs a reference that is surer than the tolerance, and no needs more than its noise can explain."""
        doubt = LIMITS_IN_DEVIATIONS * self.noise
        if abs(self.bias) > self.tolerance + doubt:
            return Answer.NO
        return Answer.YES if abs(self.bias) <= self.tolerance and doubt <= self.tolerance else Answer.CANNOT_TELL


@dataclass(frozen=True)
class Agreement:
    vessel: str
    reference: Flow
    undersampled: Flow
    numbers: dict[str, Pairs]
    """The numbers that are judged, by their names in ``Flow.summary()``."""
    series: dict[str, Pairs]
    """The flow of each frame, and the velocity through the plane of each voxel and frame."""

    @property
    def has_aliased_reference(self) -> bool:
        return any(caution.topic == Topic.ALIASING for caution in self.reference.cautions)

    @property
    def answer(self) -> Answer:
        answers = [pairs.answer for pairs in self.numbers.values()]
        return worst([*answers, Answer.CANNOT_TELL] if self.has_aliased_reference else answers)


@dataclass(frozen=True)
class ReferenceVessel:
    """A vessel as the fully sampled scan shows it."""

    vessel: Vessel
    values: dict[str, np.ndarray]
    noise: dict[str, float]

    @classmethod
    def of(cls, result: Result, vessel: Vessel) -> "ReferenceVessel":
        """Find the noise of each quantity by adding the voxels' noise once more, and measuring again."""
        region, rng = vessel.flow.region, np.random.default_rng(0)
        voxels = np.unique(np.concatenate([patch.voxels for patch in region.patches]))
        z, y, x = np.unravel_index(voxels, result.mask.shape)
        velocity_cm_s = result.velocity[:, :, z, y, x]
        if result.velocity_error_cm_s is None:
            error_cm_s = result.velocity_noise_cm_s[:, None, None]
        else:
            error_cm_s = result.velocity_error_cm_s[:, :, z, y, x]
        values = _quantities(result, vessel.flow)
        if not np.isfinite(error_cm_s).all():
            return cls(vessel, values, dict.fromkeys(values, np.nan))
        noisier = replace(result, velocity=result.velocity.copy())
        squares = dict.fromkeys(values, 0.0)
        for _ in range(NOISE_DRAWS):
            noisier.velocity[:, :, z, y, x] = velocity_cm_s + error_cm_s * rng.standard_normal(velocity_cm_s.shape)
            for name, drawn in _quantities(noisier, flow_through_region(noisier, region)).items():
                squares[name] += float(np.square(drawn - values[name]).mean())
        return cls(vessel, values, {name: (total / NOISE_DRAWS) ** 0.5 for name, total in squares.items()})

    def compared_with(self, result: Result, tolerances: Tolerances) -> Agreement:
        flow = flow_through_region(result, self.vessel.flow.region)
        values = _quantities(result, flow)

        def pairs(name: str, tolerance: float = np.nan) -> Pairs:
            return Pairs(self.values[name], values[name], self.noise[name], tolerance)

        judged = {name: pairs(name, limit) for name, limit in tolerances.of(self.vessel.flow.summary()).items()}
        series = {name: pairs(name) for name in (FRAME_FLOW, VOXEL_VELOCITY)}
        return Agreement(self.vessel.name, self.vessel.flow, flow, judged, series)


def _quantities(result: Result, flow: Flow) -> dict[str, np.ndarray]:
    numbers = {name: np.array([value]) for name, value in flow.summary().items()}
    return numbers | {FRAME_FLOW: flow.flow_ml_s, VOXEL_VELOCITY: _through_plane_cm_s(result, flow.region).ravel()}


def _through_plane_cm_s(result: Result, region: Region) -> np.ndarray:
    """Return the velocity ``(T, n)`` along the normal in the lumen's voxels."""
    voxels = np.unique(np.concatenate([patch.voxels[patch.is_lumen] for patch in region.patches]))
    z, y, x = np.unravel_index(voxels, result.mask.shape)
    weights = component_weights(result, region.normal)
    assert weights is not None, "the flow through this plane has been measured"
    return np.tensordot(weights, result.velocity[:, :, z, y, x], 1)
