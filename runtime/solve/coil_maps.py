"""The coil maps of a scan: those that were given, or else estimated ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.engines.contract import PreparationConstants
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.solve.calibration import has_calibration, is_regular
from flowinfer.runtime.solve.plane_maps import plane_maps
from flowinfer.runtime.solve.scan_maps import fit_scan_maps
from flowinfer.runtime.solve.sense import normalise_maps
from flowinfer.runtime.solve.static import tile_data
from flowinfer.runtime.solve.subspaces import with_subspaces

PIECE_PLANES = 8

TileMaps = Callable[[slice], np.ndarray]
"""Gives the maps ``(C, Z, Y, X)`` of some readout positions, with a root sum of squares of 1 or 0. Where the body
folds over they reach beyond the field of view, and ``static.tile_data`` brings them back to it."""


def maps_of(scan: Scan, constants: PreparationConstants) -> TileMaps:
    """Return the scan's own maps, or estimate them from its reference lines or else from its samples."""
    if (given := scan.maps) is not None:
        unit_maps = normalise_maps(given)[0]
        return lambda x: unit_maps[..., x]
    if scan.calibration is None and not has_calibration(scan.sampling):
        raise FlowError(
            "the same regular lines are skipped in every frame and there are no usable reference lines, "
            "so coil maps cannot be estimated; supply them with --coil-maps"
        )
    return estimate_maps(*(scan.calibration or (scan.samples, scan.sampling)), constants, scan.sampling)


def with_maps(scan: Scan, constants: PreparationConstants) -> Scan:
    """Return the scan with maps, estimated if it has none, and without what folds over into ghosts."""
    if scan.maps is not None:
        return scan
    maps, readout = maps_of(scan, constants), scan.samples.shape[2]
    pieces = [slice(first, first + PIECE_PLANES) for first in range(0, readout, PIECE_PLANES)]
    tiles = [tile_data(scan.samples[..., x], maps(x), scan.sampling, constants) for x in pieces]
    samples = np.concatenate([tile.samples for tile in tiles], 2)
    return replace(scan, samples=samples, maps=np.concatenate([tile.maps for tile in tiles], 3))


def estimate_maps(
    samples: np.ndarray, sampling: Sampling, constants: PreparationConstants, imaged: Sampling | None = None
) -> TileMaps:
    """Estimate maps from ``samples (N, C, X)``, in the way that a model was trained with.

    If these are separate reference lines, ``imaged`` is the sampling of the scan that the maps are for.
    """
    if constants.coil_maps == "whole-scan":
        smooth = fit_scan_maps(samples, sampling)
        return with_subspaces(smooth, samples, sampling) if is_regular(imaged or sampling) else smooth
    if sampling.shape[2] > 1:
        return lambda x: plane_maps(samples[..., x], sampling)
    whole_slice = plane_maps(samples, sampling)
    return lambda x: whole_slice[..., x]
