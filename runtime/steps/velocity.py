"""Steps that decode the velocity, and check it."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from flowinfer.runtime.data.encoding import SCHEME_ROWS, VelocityEncoding
from flowinfer.runtime.data.ownership import owned
from flowinfer.runtime.data.provenance import Provenance
from flowinfer.runtime.data.records import Remarks, Topic
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.data.series import Acquired, Phases
from flowinfer.runtime.flow.direction_check import check_directions
from flowinfer.runtime.flow.velocity_error import SHARED_REFERENCE_CORRELATION, decoded_error, typical_error_in_blood
from flowinfer.runtime.flow.velocity_noise import velocity_noise_cm_s
from flowinfer.runtime.steps.base import Step

PEAK_VOXELS = 10
"""The peak in the checks is that of the tenth fastest voxel, so that single outliers do not set it."""


class DecodeVelocity(Step):
    """Turn phases into velocity along the patient's axes, with its error and the angiogram."""

    takes, gives = Phases, Result
    activity = "velocity"

    def process(self, phases: Phases) -> Iterator[Result]:
        acquired, encoding = phases.acquired, phases.acquired.encoding
        cm_s_per_rad = encoding.cm_s_per_rad.astype(np.float32)
        velocity = _decoded(phases.values_rad, cm_s_per_rad)
        pcmra = _angiogram(velocity, phases.magnitude)
        if phases.images.phase_error_rad is None or not len(velocity):
            error_cm_s, noise_cm_s = None, velocity_noise_cm_s(velocity, phases.signal)
        else:
            correlation = SHARED_REFERENCE_CORRELATION if self.context.settings.scheme in SCHEME_ROWS else 0
            error_cm_s = decoded_error(phases.images.phase_error_rad, cm_s_per_rad, correlation)
            noise_cm_s = typical_error_in_blood(error_cm_s, pcmra, phases.signal)
        yield Result(
            images=phases.images.values,
            magnitude=phases.magnitude,
            mask=phases.signal,
            affine=acquired.geometry.affine(phases.signal.shape),
            times_ms=acquired.times_ms,
            velocity=velocity,
            directions=encoding.components,
            velocity_range_cm_s=encoding.range_cm_s,
            velocity_noise_cm_s=noise_cm_s,
            velocity_error_cm_s=error_cm_s,
            pcmra=pcmra,
            wraps=phases.wraps,
            unresolved_wraps=phases.unresolved_wraps,
            provenance=self._provenance(encoding),
            reading=acquired.reading.changed(has_orientation=acquired.has_orientation),
            solution=phases.images.solution,
            corrections=phases.corrections,
            remarks=self.context.remarks + phases.remarks,
            acquired=acquired,
            header=self.context.header,
        )

    def _provenance(self, encoding: VelocityEncoding) -> Provenance:
        settings = self.context.settings
        record = settings.as_record()
        if encoding.directions:
            record |= {"venc": list(encoding.venc_cm_s), "directions": list(encoding.directions)}
        return Provenance(
            flowinfer_version=version("flowinfer"),
            settings=record,
            setting_origins={name: str(origin) for name, origin in settings.origins.items()},
        )


def _decoded(phases_rad: np.ndarray, cm_s_per_rad: np.ndarray) -> np.ndarray:
    """Return the velocity ``(D, T, Z, Y, X)``, in the memory of ``phases_rad (V - 1, T, Z, Y, X)`` if that is ours."""
    # There are at least as many phases as components, and a frame's phases are not needed again.
    velocity = owned(phases_rad[: len(cm_s_per_rad)])
    for frame in range(phases_rad.shape[1]):
        velocity[:, frame] = np.tensordot(cm_s_per_rad, phases_rad[:, frame], 1)
    return velocity


def _angiogram(velocity: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """Return the PC-MRA ``(Z, Y, X)``: the root mean square over the frames of magnitude times speed."""
    peak = magnitude.max() or np.float32(1)  # Squares on the raw data's scale could overflow.
    energy = np.zeros(magnitude.shape[1:], np.float32)
    for frame in range(len(magnitude)):
        energy += np.square(velocity[:, frame] * (magnitude[frame] / peak)).sum(0)
    return np.sqrt(energy / len(magnitude)) * peak


class CheckVelocity(Step):
    """Compare the peak with the VENC, and test the stated directions by the divergence of the flow."""

    takes = gives = Result
    activity = "checks"

    def process(self, result: Result) -> Iterator[Result]:
        if (acquired := result.acquired) and len(result.velocity):
            for name, check in (("peak velocity", _with_peak), ("directions", _with_divergence)):
                try:
                    result = check(result, acquired)
                except Exception as error:  # A fault in a check must not cost a finished reconstruction.
                    result = result.warned(f"the {name} could not be checked ({type(error).__name__})")
        yield result


def _with_peak(result: Result, acquired: Acquired) -> Result:
    fastest = np.maximum(result.velocity.max(1), -result.velocity.min(1))[:, result.mask]
    top = np.sort(fastest, 1)[:, -PEAK_VOXELS:]
    peak_cm_s = float(top[:, 0].max()) if top.size else 0.0
    checks = result.checks.changed(peak_cm_s=peak_cm_s, peak_over_venc=peak_cm_s / max(acquired.encoding.venc_cm_s))
    return replace(result, checks=checks)


def _with_divergence(result: Result, acquired: Acquired) -> Result:
    stated = acquired.encoding.directions
    check = check_directions(result.velocity, result.mask, result.affine, stated, acquired.geometry.axes)
    if check is None:
        return result
    result = replace(result, checks=result.checks.changed(divergence=check))
    if not check.is_suspect:
        return result
    warning = (
        f"THE DIRECTIONS ARE PROBABLY WRONG: --directions {check.best_other}, or its reversal, gives a divergence of "
        f"{check.best_other_per_s:.1f} /s, and the stated {','.join(stated)} {check.stated_per_s:.1f} /s"
    )
    # It matters more than any other warning, so it comes first.
    return replace(result, remarks=Remarks.warning(warning, topic=Topic.DIRECTIONS) + result.remarks)
