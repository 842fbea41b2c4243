"""The flow curve through a region, the numbers that follow from it, and how sure they are."""

from dataclasses import dataclass, replace

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.cautions import FLOWS, Caution, cautions_for
from flowinfer.runtime.flow.field import component_weights, require_velocity
from flowinfer.runtime.flow.peak_speed import peak_speeds_cm_s
from flowinfer.runtime.flow.regions import Patch, Region
from flowinfer.runtime.flow.timing import frame_durations_ms
from flowinfer.runtime.flow.walls import DARK

MS_PER_S = 1000
FEWEST_PLANES_FOR_SCATTER = 3
CONSERVED_SCATTER = 0.05
DOUBTFUL_SCATTER = 0.10
"""The conservation check passes up to the first of these, and fails beyond the second."""
OFFSET_SHARE_OF_VENC = 0.002
"""The standard deviation that is assumed for the offset that background correction leaves. At a VENC of 150 cm/s it
is half of the 0.6 cm/s that is accepted clinically. All planes share the offset, so their scatter does not show it."""
OUTLYING_IN_MEDIAN_DEVIATIONS = 4
"""This is 2.7 standard deviations of a normal distribution."""
IN_PLANE_SHARE = 0.4
"""A plane passes through the voxels that give it over this share of the area that the nearest one does."""


@dataclass(frozen=True)
class Flow:
    """One measurement. Positions and directions are LPS."""

    times_ms: np.ndarray
    flow_ml_s: np.ndarray
    """``(T,)``, positive along ``normal``: the mean over the planes, without outlying ones."""
    peak_velocities_cm_s: np.ndarray
    """``(T,)``, each frame's highest speed: the median over the plane and its two nearest neighbours."""
    region: Region
    plane_flows_ml_s: np.ndarray
    """``(planes, T)``, the curve of each plane of the region."""
    uncertainty: dict[str, float]
    """One standard deviation of each number in ``summary()``."""
    cautions: tuple[Caution, ...] = ()

    @property
    def normal(self) -> np.ndarray:
        return self.region.normal

    @property
    def centre_mm(self) -> np.ndarray:
        return self.region.centre_mm

    @property
    def contours_mm(self) -> tuple[np.ndarray, ...]:
        return self.region.contours_mm

    @property
    def area_cm2(self) -> float:
        return self.region.area_cm2

    @property
    def warnings(self) -> list[str]:
        return [caution.text for caution in self.cautions]

    @property
    def peak_frame(self) -> int:
        """The frame with the strongest flow."""
        return int(np.abs(self.flow_ml_s).argmax())

    @property
    def scatter(self) -> float:
        """The deviation of the planes' net flows, over all that flows either way; NaN without neighbouring planes."""
        if len(self.plane_flows_ml_s) < FEWEST_PLANES_FOR_SCATTER or not self.flow_ml_s.any():
            return np.nan
        shares = cycle_shares(self.times_ms)
        return float(np.std(self.plane_flows_ml_s @ shares, ddof=1) / (np.abs(self.flow_ml_s) @ shares))

    @property
    def conservation(self) -> str:
        """``pass``, ``doubtful``, ``fail`` or ``not checked``: whether neighbouring planes carry the same flow."""
        if np.isnan(self.scatter):
            return "not checked"
        if self.scatter <= CONSERVED_SCATTER:
            return "pass"
        return "doubtful" if self.scatter <= DOUBTFUL_SCATTER else "fail"

    def summary(self) -> dict[str, float]:
        """Return the numbers. Those that a caution withholds are NaN."""
        numbers = _numbers(self.times_ms, self.flow_ml_s, self.peak_velocities_cm_s) | {"area_cm2": self.area_cm2}
        return numbers | _withheld(self.cautions)

    def with_caution(self, caution: Caution) -> "Flow":
        return replace(self, cautions=(caution, *self.cautions))


def cycle_shares(times_ms: np.ndarray) -> np.ndarray:
    """Return each frame's share ``(T,)`` of the cycle, for comparing curves. Unusable times give equal shares."""
    durations_ms = np.nan_to_num(frame_durations_ms(times_ms), nan=1)
    return durations_ms / durations_ms.sum()


def flow_through_region(result: Result, region: Region) -> Flow:
    """Measure ``result`` in a region, which may have been found in another result on the same grid."""
    require_velocity(result)
    if result.mask.shape != region.grid.shape or not np.allclose(result.affine, region.grid.affine, atol=0.02):
        raise FlowError("the region was found on another grid than this result's")
    flows_ml_s, borders_ml_s, peaks_cm_s = np.swapaxes([_sum(result, patch) for patch in region.patches], 0, 1)
    shares = cycle_shares(result.times_ms)
    misses = np.abs(flows_ml_s @ shares - np.median(flows_ml_s @ shares))
    is_usual = misses <= OUTLYING_IN_MEDIAN_DEVIATIONS * np.median(misses)
    flow_ml_s = flows_ml_s[is_usual].mean(0)
    cautions = tuple(cautions_for(result, region))
    uncertainty = _uncertainty(result, region, flows_ml_s, borders_ml_s.mean(0), peaks_cm_s) | _withheld(cautions)
    flow = Flow(
        result.times_ms, flow_ml_s, np.median(peaks_cm_s[:3], axis=0), region, flows_ml_s, uncertainty, cautions
    )
    if flow.conservation == "fail":
        text = f"the flow differs by {flow.scatter:.0%} between neighbouring planes; is there a branch or an artefact?"
        return flow.with_caution(Caution(text, FLOWS))
    return flow


def along_net_flow(result: Result, region: Region) -> Flow:
    """Measure with the normal turned to the side that the net flow goes to."""
    flow = flow_through_region(result, region)
    is_backward = flow.flow_ml_s @ cycle_shares(flow.times_ms) < 0
    return flow_through_region(result, region.reversed()) if is_backward else flow


def runs_against_normal(times_ms: np.ndarray, flow_ml_s: np.ndarray) -> bool:
    """Say whether both the net flow and the peak are negative. In regurgitation, however severe, the peak is not."""
    return bool(flow_ml_s @ cycle_shares(times_ms) < 0 and -flow_ml_s.min() > flow_ml_s.max())


def _withheld(cautions: tuple[Caution, ...]) -> dict[str, float]:
    return {name: np.nan for caution in cautions if caution.withholds for name in caution.numbers}


def _sum(result: Result, patch: Patch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flow through a patch, the flow through its border, and its highest speed, each ``(T,)``."""
    if (weights := component_weights(result, patch.normal)) is None:
        raise FlowError("the scan did not measure the velocity along the plane's normal")
    z, y, x = np.unravel_index(patch.voxels, result.mask.shape)
    velocity, magnitude = result.velocity[:, :, z, y, x], result.magnitude[:, z, y, x]
    # A voxel that is part blood and part lung has the blood's phase, but only that part of its signal and its flow.
    # Most voxels of a thin vessel are such, so they must not set the magnitude of blood.
    is_core = patch.is_lumen & ~patch.is_rim
    blood = np.median(magnitude[:, is_core if is_core.any() else patch.is_lumen], axis=1, keepdims=True)
    blood_shares = np.divide(magnitude, blood, out=np.ones_like(magnitude), where=patch.is_rim & (magnitude < blood))
    through = patch.interpolation @ (np.tensordot(weights, velocity, 1) * blood_shares).T
    areas_cm2 = (patch.interpolation.T @ patch.areas_cm2).T
    is_in_plane = areas_cm2 > IN_PLANE_SHARE * areas_cm2.max(1, keepdims=True)
    peaks_cm_s = peak_speeds_cm_s(result, patch.voxels, patch.is_lumen & is_in_plane & (blood_shares > DARK))
    return (through * patch.areas_cm2).sum(0), (through * patch.border_cm2).sum(0), peaks_cm_s


def _numbers(times_ms: np.ndarray, flow_ml_s: np.ndarray, peaks_cm_s: np.ndarray) -> dict[str, float]:
    durations_s = frame_durations_ms(times_ms) / MS_PER_S
    forward_ml = float(np.maximum(flow_ml_s, 0) @ durations_s)
    backward_ml = float(np.maximum(-flow_ml_s, 0) @ durations_s)
    is_against = runs_against_normal(times_ms, flow_ml_s)
    ejected_ml, returned_ml = (backward_ml, forward_ml) if is_against else (forward_ml, backward_ml)
    return {
        "net_volume_ml": forward_ml - backward_ml,
        "forward_volume_ml": forward_ml,
        "backward_volume_ml": backward_ml,
        "regurgitant_fraction": returned_ml / ejected_ml if ejected_ml else np.nan,
        "mean_flow_ml_s": (forward_ml - backward_ml) / float(durations_s.sum()),
        "peak_flow_ml_s": float(flow_ml_s.min() if is_against else flow_ml_s.max()),
        "peak_velocity_cm_s": float(peaks_cm_s.max()),
    }


def _uncertainty(
    result: Result, region: Region, flows_ml_s: np.ndarray, border_ml_s: np.ndarray, peaks_cm_s: np.ndarray
) -> dict[str, float]:
    """Add in squares the scatter between the planes ``(planes, T)``, and what border, offset and noise can change."""

    def numbers(flow_ml_s: np.ndarray, peak_cm_s: np.ndarray = peaks_cm_s[0]) -> np.ndarray:
        return np.array(list(_numbers(result.times_ms, flow_ml_s, peak_cm_s).values()))

    mean_ml_s = flows_ml_s.mean(0)
    usual = numbers(mean_ml_s)
    offset_ml_s = OFFSET_SHARE_OF_VENC * result.velocity_range_cm_s.min() * region.area_cm2
    variance = np.square(numbers(mean_ml_s + border_ml_s) - usual) + np.square(numbers(mean_ml_s + offset_ml_s) - usual)
    if len(flows_ml_s) >= FEWEST_PLANES_FOR_SCATTER:
        variance += np.var([numbers(*plane) for plane in zip(flows_ml_s, peaks_cm_s, strict=True)], axis=0, ddof=1)
    else:  # Where there are neighbours, their scatter holds the noise already.
        noise_cm_s = _noise_cm_s(result, region)
        voxel_areas_cm2 = region.patches[0].interpolation.T @ region.patches[0].areas_cm2
        noise_ml_s = np.linalg.norm(noise_cm_s * voxel_areas_cm2, axis=0)
        for change_ml_s in np.diag(noise_ml_s):
            variance += np.square(numbers(mean_ml_s + change_ml_s) - usual)
        variance += np.square(numbers(mean_ml_s, peaks_cm_s[0] + noise_cm_s.mean(0)) - usual)
    names = _numbers(result.times_ms, mean_ml_s, peaks_cm_s[0])
    # The wall is known to about a quarter of a voxel.
    section = region.section
    area_cm2 = section.area_cm2 * section.voxel_mm / 2 / section.radius_mm if section else np.nan
    return dict(zip(names, np.sqrt(variance).tolist(), strict=True)) | {"area_cm2": area_cm2}


def _noise_cm_s(result: Result, region: Region) -> np.ndarray:
    """Return the standard deviation ``(m, T)`` of the velocity in each voxel of the first patch."""
    z, y, x = np.unravel_index(region.patches[0].voxels, result.mask.shape)
    if result.velocity_error_cm_s is None:
        return np.full((len(z), len(result.times_ms)), result.velocity_noise_cm_s.max())
    # The error is huge in the dark voxels beyond the wall, but those hardly count in the sum.
    errors_cm_s = result.velocity_error_cm_s[:, :, z, y, x].max(0).T
    is_lumen = region.patches[0].is_lumen
    return np.where(is_lumen[:, None], errors_cm_s, np.median(errors_cm_s[is_lumen], axis=0))
