"""Where a series lies in the patient, by its readouts' headers."""

from collections.abc import Callable

import numpy as np

from flowinfer.runtime.data.geometry import Geometry, stated_axes
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.sorting.sorted_series import SortedSeries

NO_ORIENTATION = "the readouts state no orientation, so the affine does not place the images in the patient"
SAME_DIRECTION = 0.02
"""Unit vectors whose parts differ by less than this, about a degree, are the same."""
AGREEING_PERCENTILE = 90
"""This many in a hundred readouts must agree on the place. A few damaged headers do no harm."""


def central_rows(series: SortedSeries) -> np.ndarray:
    """Return the row ``(T,)`` of each frame's most central readout. An empty frame gets its neighbour's."""
    frame = series.coordinates[1]
    by_frame_then_distance = np.lexsort((np.hypot(*series.offsets), frame))
    present, firsts = np.unique(frame[by_frame_then_distance], return_index=True)
    nearest = np.abs(np.arange(series.shape[1])[:, None] - present).argmin(1)
    return series.rows[by_frame_then_distance[firsts[nearest]]]


def placement(
    central: np.void, head: np.ndarray, voxel_mm: tuple[float, ...], warn: Callable[[str], None]
) -> tuple[Geometry, bool]:
    """Return the geometry that the ``central`` readout states, and whether it has an orientation.

    ``head (n,)`` holds the headers of all the series' readouts, which must agree with it.
    """
    axes, centre_mm = stated_axes(central), central["position"].astype(np.float64)
    if not np.isfinite(centre_mm).all():
        raise FlowError("the readouts' position is not finite; the file is damaged")
    if axes is None:
        return Geometry(voxel_mm, np.eye(3), centre_mm), False

    def spread(name: str) -> float:
        differences = np.nan_to_num(np.abs(head[name].astype(np.float64) - central[name]).max(1))
        return float(np.percentile(differences, AGREEING_PERCENTILE, method="lower"))

    if max(map(spread, ("read_dir", "phase_dir", "slice_dir"))) > SAME_DIRECTION:
        raise FlowError(
            "readouts of one slice differ in orientation, and would be averaged; count the slices in idx.slice"
        )
    # A scanner that follows the diaphragm moves the slice too, so this alone is no reason to refuse.
    if (distance_mm := spread("position")) > max(voxel_mm):
        warn(
            f"readouts of one slice lie {distance_mm:.0f} mm apart and were combined; unless the scanner followed the "
            "breathing, count the slices in idx.slice"
        )
    return Geometry(voxel_mm, axes, centre_mm), True
