"""A stored k-space array, with its axes in any order, as raw data."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.limits import MAX_COILS, MAX_ENCODINGS, MAX_FRAMES, MAX_MATRIX
from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, RawScan, Readouts
from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.readers.array_files import READ_ERRORS, UNREADABLE, StoredArray, as_complex64
from flowinfer.runtime.readers.arrays import cartesian_header, cartesian_readouts, require_frame_time

AXES = {
    "X": ("readout samples", MAX_MATRIX[0]),
    "Y": ("lines", MAX_MATRIX[1]),
    "Z": ("partitions", MAX_MATRIX[2]),
    "C": ("coils", MAX_COILS),
    "T": ("frames", MAX_FRAMES),
    "V": ("encodings", MAX_ENCODINGS),
}
"""What each axis counts, and its largest size."""
COUNTED_AXES = "VTZY"
"""The axes that tell one readout from another, in the order of ``cartesian_readouts``."""


def shape_text(shape: Sequence[int]) -> str:
    """Return the sizes less the ones that BART appends to every array."""
    return " x ".join(map(str, _without_trailing_ones(shape))) or "1"


def _without_trailing_ones(shape: Sequence[int]) -> list[int]:
    sizes = list(shape)
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return sizes


def name_axes(shape: Sequence[int], names: Sequence[str]) -> dict[str, int]:
    """Return the number of each named axis that is longer than 1, in an array of ``shape``.

    Axes of size 1 may be left out of ``names``. Neighbouring ones are either all named or all left out, and the
    earliest are taken to be the named ones, so that X,Y,Z,C,T,V also fits a 2D array in BART's order.
    """
    names = [name.upper() for name in names]
    if len(set(names)) < len(names) or not {"X", "Y"} <= set(names) <= set(AXES):
        raise FlowError(
            f"--axes takes X and Y, and any of Z, C, T and V, each once and with commas; got {quoted(','.join(names))}"
        )
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    spare = len(names) - len(long_axes)
    named, position = {}, 0
    for previous, axis in zip([-1, *long_axes], long_axes, strict=False):
        skipped = axis - previous - 1 if spare else 0
        if spare < skipped:  # There are too few names, or they would cover only a part of a run of size 1.
            raise FlowError(
                f"the array is {shape_text(shape)}, which the {len(names)} names of --axes do not fit; name exactly "
                f"its {len(long_axes)} axes that are longer than 1"
            )
        spare -= skipped
        position += skipped
        named[names[position]] = axis
        position += 1
    for name, (counted, limit) in AXES.items():
        size = shape[named[name]] if name in named else 1
        if not (2 if name in "XY" else 1) <= size <= limit:
            raise FlowError(
                f"the array is {shape_text(shape)}, so {name} would count {size} {counted}, which cannot be "
                f"reconstructed (the limit is {limit}); check the order of --axes"
            )
    return named


def axis_sizes(shape: Sequence[int], axes: Mapping[str, int]) -> dict[str, int]:
    """Return the size of each of ``AXES``, given the ``axes`` that ``name_axes`` found."""
    return {name: shape[axes[name]] if name in axes else 1 for name in AXES}


def array_scan(
    array: StoredArray,
    axes: Mapping[str, int],
    geometry: Geometry,
    frame_ms: float,
    user_parameters: Mapping[str, float | str],
) -> RawScan:
    """Return the readouts of ``array`` that are not all zero. ``axes`` is what ``name_axes`` found."""
    require_frame_time(frame_ms)
    sizes = axis_sizes(array.shape, axes)
    last = len(array.shape) - 1
    stored_axes = {name: last - axis if array.is_reversed else axis for name, axis in axes.items()}

    def blocks() -> Iterator[Readouts]:
        has_signal = False
        for corner, part in _parts(array, stored_axes, sizes):
            if not np.isfinite(part).all():
                raise FlowError("the array holds NaN, infinity, or values too large for single precision")
            points = np.argwhere(part.any((4, 5)))
            has_signal |= bool(len(points))
            for start in range(0, len(points), BLOCK_READOUTS):
                within = points[start : start + BLOCK_READOUTS]
                yield cartesian_readouts(part[tuple(within.T)], (corner + within).T, geometry, frame_ms)
        if not has_signal:
            raise FlowError("the array holds nothing but zeros")

    return RawScan(cartesian_header(tuple(sizes[name] for name in "VTZYX"), geometry, user_parameters), blocks())


def _parts(
    array: StoredArray, stored_axes: Mapping[str, int], sizes: Mapping[str, int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the array in parts ``(V, T, Z, Y, C, X)``, each after the index ``(4,)`` of its first readout.

    It is cut along the axes that change most slowly in the file, so that each part is read in few pieces.
    """
    in_file_order = sorted(stored_axes, key=stored_axes.__getitem__)
    cut: list[str] = []
    part_bytes = math.prod(sizes.values()) * np.dtype(np.complex64).itemsize
    for name in in_file_order:
        if name in COUNTED_AXES and part_bytes > BLOCK_BYTES:
            cut.append(name)
            part_bytes //= sizes[name]
    names = in_file_order + [name for name in AXES if name not in stored_axes]
    part_shape = [1 if name in cut else sizes[name] for name in names]
    order = [names.index(name) for name in COUNTED_AXES + "CX"]

    for place in np.ndindex(*(sizes[name] for name in cut)):
        corner = dict(zip(cut, place, strict=True))
        index: list[int | slice] = [slice(None)] * len(array.shape)
        for name, position in corner.items():
            index[stored_axes[name]] = position
        with explained(UNREADABLE, *READ_ERRORS):
            part = as_complex64(array.values[tuple(index)])
        yield np.array([corner.get(name, 0) for name in COUNTED_AXES]), part.reshape(part_shape).transpose(order)
