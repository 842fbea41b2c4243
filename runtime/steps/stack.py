"""The step that joins the slices of a 2D scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.steps.base import Context, Step

STACK_TOLERANCE = 0.05
"""Of the distance between slices."""


class StackSlices(Step):
    """Join the slices of a 2D scan along Z, by position, where one affine and one set of times fit them all."""

    takes = gives = Result
    activity = "velocity"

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
