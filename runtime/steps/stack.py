"""The step that joins the slices of a 2D scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from flowinfer.runtime.data.records import Reading, Solution
from flowinfer.runtime.data.result import STORED_ARRAYS, Result, remarks_on_scan
from flowinfer.runtime.steps.base import Context, Step

STACK_TOLERANCE = 0.05
"""A slice may lie off its place in the stack by this share of the distance between slices."""
MIN_SPACING_MM = 0.01
"""Slices that are closer than this lie at the same place."""
STAMP_TOLERANCE_MS = 5
"""The slices' frame times may differ by half a frame, and by this much for the rounding of time stamps."""


class StackSlices(Step):
    """Join the slices of a 2D scan along Z, by position, where one affine and one set of times fit them all."""

    takes = gives = Result
    activity = "velocity"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._held: list[Result] = []

    def process(self, result: Result) -> Iterator[Result]:
        if "slice" in result.reading.series:
            self._held.append(result)
        else:
            yield result

    def finish(self) -> Iterator[Result]:
        for counters, group in groupby(sorted(self._held, key=_other_counters), _other_counters):
            slices = sorted(group, key=lambda each: each.affine[:3, 3] @ _normal(each))
            if (affine := _stack_affine(slices)) is not None:
                yield _stacked(slices, affine, dict(counters))
                continue
            for each in slices:
                yield each.noted("the slices are not one evenly spaced, equally timed stack, so each is a result")


def _other_counters(result: Result) -> list[tuple[str, int]]:
    return [(name, value) for name, value in result.reading.series.items() if name != "slice"]


def _normal(result: Result) -> np.ndarray:
    return result.affine[:3, 2] / result.voxel_mm[2]


def _stack_affine(slices: Sequence[Result]) -> np.ndarray | None:
    """Return the affine of the stack, or None if the slices form none."""
    first, last = slices[0], slices[-1]
    spacing_mm = (last.affine[:3, 3] - first.affine[:3, 3]) @ _normal(first) / max(1, len(slices) - 1)
    if len(first.mask) > 1 or spacing_mm < MIN_SPACING_MM:
        return None
    affine = first.affine.copy()
    affine[:3, 2] = spacing_mm * _normal(first)
    for number, each in enumerate(slices):
        if (
            each.images.shape != first.images.shape
            or not np.allclose(each.affine[:3, :3], first.affine[:3, :3], atol=1e-3)
            or np.linalg.norm(each.affine[:3, 3] - affine[:3] @ (0, 0, number, 1)) > STACK_TOLERANCE * spacing_mm
            or np.abs(each.times_ms - first.times_ms).max() > first.frame_ms / 2 + STAMP_TOLERANCE_MS
        ):
            return None
    return affine


def _stacked(slices: Sequence[Result], affine: np.ndarray, series: dict[str, int]) -> Result:
    arrays: dict[str, Any] = {}
    for name, entry in STORED_ARRAYS.items():
        parts = [getattr(each, name) for each in slices]
        present = [part for part in parts if part is not None]
        if not present or (len(present) < len(parts) and not entry.metadata["none_is_zero"]):
            arrays[name] = None
        else:
            filled = [np.zeros_like(present[0]) if part is None else part for part in parts]
            arrays[name] = entry.metadata["over_slices"](filled)
    arrays["affine"] = affine
    return replace(
        slices[0],
        **arrays,
        reading=Reading.over_slices([each.reading for each in slices]).changed(series=series),
        solution=Solution.over_slices([each.solution for each in slices]),
        corrections=tuple(entry.changed(z=z) for z, each in enumerate(slices) for entry in each.corrections),
        checks=max((each.checks for each in slices), key=lambda checks: checks.peak_cm_s or 0),
        remarks=remarks_on_scan(slices),
    )
