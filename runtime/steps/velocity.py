"""Steps that decode the velocity, and check it."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.direction_check import check_directions
from flowinfer.runtime.steps.base import Phases, Step

PEAK_VOXELS = 10
"""The peak in the checks is that of the tenth fastest voxel, so that single outliers do not set it."""
NOISE_VOXELS = 30_000


class DecodeVelocity(Step):
    """Velocity in patient axes, its noise, and the angiogram."""

    takes, gives = Phases, Result
    activity = "velocity"

    def process(self, phases: Phases) -> Iterator[Result]:
        context, images, acquired, magnitude = self.context, phases.images, phases.acquired, phases.magnitude
        encoding, signal = acquired.encoding, phases.signal
        if not float(magnitude.max()) * 1e5 * images.scale < np.finfo(np.float32).max.item():
            raise FlowError("the images are too large for single precision; scale the raw data down")
        matrix = encoding.cm_s_per_rad.astype(np.float32)
        # The phases are not needed again, and there are at least as many of them as components.
        velocity, energy = phases.values_rad[: len(matrix)], np.zeros(signal.shape, np.float32)
        for frame in range(len(magnitude)):
            velocity[:, frame] = np.tensordot(matrix, phases.values_rad[:, frame], 1)
            energy += np.square(velocity[:, frame] * magnitude[frame]).sum(0)
        images.values[...] *= images.scale
        magnitude *= images.scale

        settings = context.settings.as_record()
        if encoding.directions:
            settings |= {"venc": list(encoding.venc_cm_s), "directions": list(encoding.directions)}
        attributes = context.attributes | images.attributes
        attributes |= {
            "flowinfer_version": version("flowinfer"),
            "slice_thickness_mm": acquired.geometry.voxel_mm[2],
            "series": acquired.series,
            "settings": settings,
            "corrections": list(phases.corrections),
            "checks": {},
        }
        yield Result(
            images=images.values,
            magnitude=magnitude,
            mask=signal,
            velocity=velocity,
            directions=encoding.components,
            velocity_range_cm_s=encoding.range_cm_s,
            velocity_noise_cm_s=_noise_cm_s(velocity, signal),
            pcmra=np.sqrt(energy / len(magnitude)) * np.float32(images.scale),
            affine=acquired.geometry.affine(signal.shape),
            times_ms=acquired.times_ms,
            attributes=attributes | {"notes": context.notes, "warnings": context.warnings},
            wraps=phases.wraps,
            acquired=acquired,
            header=context.header,
        )


def _noise_cm_s(velocity: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """The larger of two scatters: from frame to frame in all tissue, and along the readout in blood at its slowest.

    A learned model leaves almost none of the first kind, so that alone would flatter it.
    """

    def deviation(curvature: np.ndarray) -> np.ndarray:
        """Of the values whose second differences these ``(D, n)`` are; the median leaves real structure out."""
        return np.median(np.abs(curvature), 1) / (0.6745 * 6**0.5) if curvature.size else np.full(len(velocity), np.nan)

    if not len(velocity) or not signal.any():
        return np.full(len(velocity), np.nan)
    points = np.nonzero(signal)
    some = tuple(axis[:: 1 + len(axis) // NOISE_VOXELS] for axis in points)
    series = velocity[:, :, some[0], some[1], some[2]]
    curvature = np.diff(series, 2, axis=1)
    # Dim voxels swing too, but not smoothly.
    swing = np.ptp(series, axis=1).max(0) * (
        np.square(curvature).sum((0, 1)) < 2 * series.shape[1] * series.var(1).sum(0)
    )
    is_blood = (swing > 0.3 * swing.max()) & (some[2] > 0) & (some[2] < signal.shape[2] - 1)
    z, y, x = (axis[is_blood] for axis in some)
    slowest = velocity[:, np.square(series[..., is_blood]).sum((0, 2)).argmin()]
    in_blood = deviation(slowest[:, z, y, x - 1] - 2 * slowest[:, z, y, x] + slowest[:, z, y, x + 1])
    return np.fmax(deviation(curvature.reshape(len(series), -1)), in_blood)


class CheckVelocity(Step):
    """The peak against the VENC, and the divergence test of the stated directions."""

    takes = gives = Result
    activity = "checks"

    def process(self, result: Result) -> Iterator[Result]:
        acquired, checks = result.acquired, result.attributes["checks"]
        if acquired and len(result.velocity):
            fastest = np.maximum(result.velocity.max(1), -result.velocity.min(1))[:, result.mask]
            peaks = np.sort(fastest, 1)[:, -PEAK_VOXELS:][:, :1].max(1, initial=0)
            checks |= {
                "peak_cm_s": float(peaks.max()),
                "peak_over_venc": float(peaks.max() / max(acquired.encoding.venc_cm_s)),
            }
        if acquired and acquired.has_orientation:
            stated, axes = acquired.encoding.directions, acquired.geometry.axes
            if check := check_directions(result.velocity, result.mask, result.affine, stated, axes):
                checks["divergence"] = asdict(check) | {"is_suspect": check.is_suspect}
                if check.is_suspect:
                    self.context.warnings.insert(
                        0,
                        f"THE DIRECTIONS ARE PROBABLY WRONG: --directions {check.best_other}, or its reversal, gives a "
                        f"divergence of {check.best_other_per_s:.1f} /s, and the stated {','.join(stated)} "
                        f"{check.stated_per_s:.1f} /s",
                    )
        yield result
