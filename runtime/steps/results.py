"""Steps that make, check, join and write results."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from flowinfer.runtime.direction_check import check_directions
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.outputs import DEFAULT_FORMATS, format_names, write_outputs
from flowinfer.runtime.result import Result
from flowinfer.runtime.steps.base import Context, Phases, Step

PEAK_VOXELS = 10
"""The peak in the checks is that of the tenth fastest voxel, so that single outliers do not set it."""
NOISE_VOXELS = 30_000
STACK_TOLERANCE = 0.05
"""Of the distance between slices."""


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


class ResultStep(Step):
    takes = gives = Result
    activity = "checks"


class CheckVelocity(ResultStep):
    """The peak against the VENC, and the divergence test of the stated directions."""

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


class StackSlices(ResultStep):
    """Join the slices of a 2D scan along Z, by position, where one affine and one set of times fit them all."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._held: list[Result] = []

    def process(self, result: Result) -> Iterator[Result]:
        if "slice" in result.attributes["series"]:
            self._held.append(result)
        else:
            yield result

    def finish(self) -> Iterator[Result]:
        def others(result: Result) -> list[tuple[str, int]]:
            return [item for item in result.attributes["series"].items() if item[0] != "slice"]

        for counters, group in groupby(sorted(self._held, key=others), others):
            slices = sorted(group, key=lambda each: each.affine[:3, 3] @ each.affine[:3, 2] / each.voxel_mm[2])
            if (affine := _stack_affine(slices)) is None:
                self.context.notes.append(
                    "the slices are not one evenly spaced, equally timed stack, so each is a result"
                )
                yield from slices
            else:
                yield _stacked(slices, affine, dict(counters))


def _stack_affine(slices: Sequence[Result]) -> np.ndarray | None:
    first = slices[0]
    affine, normal = first.affine.copy(), first.affine[:3, 2] / first.voxel_mm[2]
    spacing_mm = (slices[-1].affine[:3, 3] - affine[:3, 3]) @ normal / max(1, len(slices) - 1)
    if len(first.mask) > 1 or spacing_mm < 0.01:
        return None
    affine[:3, 2] = spacing_mm * normal
    for number, each in enumerate(slices):
        if (
            each.images.shape != first.images.shape
            or not np.allclose(each.affine[:3, :3], first.affine[:3, :3], atol=1e-3)
            or np.linalg.norm(each.affine[:3, 3] - affine[:3] @ (0, 0, number, 1)) > STACK_TOLERANCE * spacing_mm
            or np.abs(each.times_ms - first.times_ms).max() > first.frame_ms / 2 + 5
        ):
            return None
    return affine


def _stacked(slices: Sequence[Result], affine: np.ndarray, series: dict[str, int]) -> Result:
    first, records = slices[0], [each.attributes for each in slices]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in slices], -3)
        for name in ("images", "magnitude", "mask", "velocity", "pcmra")
    }
    if any(each.wraps is not None for each in slices):
        none = np.zeros(first.images[1:].shape, np.int8)
        arrays["wraps"] = np.concatenate([none if each.wraps is None else each.wraps for each in slices], -3)
    attributes = first.attributes | {
        "series": series,
        "rate": max(each["rate"] for each in records),
        "data_residual": max(each["data_residual"] for each in records),
        "checks": max((each["checks"] for each in records), key=lambda checks: checks.get("peak_cm_s", 0)),
        "corrections": [entry | {"z": z} for z, each in enumerate(records) for entry in each["corrections"]],
    }
    return replace(
        first,
        **arrays,
        affine=affine,
        times_ms=np.mean([each.times_ms for each in slices], 0),
        velocity_noise_cm_s=np.fmax.reduce([each.velocity_noise_cm_s for each in slices]),
        attributes=attributes,
    )


class WriteFiles(ResultStep):
    """For a server's chain: also write each result into a new folder in ``folder``, which only its owner can read."""

    activity = "write"

    def __init__(self, context: Context, *, folder: Path, format: str = DEFAULT_FORMATS) -> None:
        super().__init__(context)
        self._folder = folder.expanduser() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._formats = format_names(format)

    def process(self, result: Result) -> Iterator[Result]:
        with explained("cannot make a folder for the result's files", OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        write_outputs(result, self._folder / result.series_name, self._formats)
        self.context.notes.append(f"the files are in the folder {self._folder.name}")
        yield result
