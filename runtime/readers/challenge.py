"""A case of the CMRx4DFlow challenge as raw data. Its dense k-space is read one frame at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py
import numpy as np

from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import Case, RawScan, Readouts
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.array_files import as_complex64, is_complex
from flowinfer.runtime.readers.arrays import (
    cartesian_header,
    cartesian_readouts,
    names_patient_axes,
    require_frame_time,
    stated_geometry,
)
from flowinfer.runtime.readers.challenge_params import Params
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.runtime.readers.mrd_hdf5 import HDF5_ERRORS
from flowinfer.runtime.readers.mrd_header import encoding_parameters
from flowinfer.runtime.system.machine import require_memory

READ_BYTES_PER_VALUE = 32
"""A value is held in double precision as it is stored, then in single precision, and then as a part of a readout."""


@contextmanager
def open_case(kspace_path: Path) -> Iterator[RawScan]:
    folder, label = kspace_path.parent, case_label(kspace_path)
    params = Params(folder / "params.csv")
    with _variable(kspace_path) as kspace:
        if kspace.ndim != 6 or not kspace.size or not is_complex(kspace.dtype):
            raise FlowError(
                f"{kspace_path.name} must hold complex (V, T, C, Z, Y, X); it holds {kspace.dtype} {kspace.shape}"
            )
        encodings, frames, coils, partitions, lines, readout = kspace.shape
        volume = (partitions, lines, readout)
        mask = _optional(folder / f"usmask_{label}.mat", (1, frames, 1, partitions, lines, 1))
        maps = _optional(folder / "coilmap.mat", (coils, *volume))
        roi = _optional(folder / "segmask.mat", volume)
        geometry, frame_ms = _geometry(params, volume[::-1]), _frame_ms(params, frames)
        stated = encoding_parameters(
            params.numbers("venc", 1, encodings - 1), params.items("venc_order"), encodings - 1
        )

        def blocks() -> Iterator[Readouts]:
            for encoding, frame in np.ndindex(encodings, frames):
                dense = _read(kspace, kspace_path, encoding, frame)
                kz, ky = np.nonzero(dense.any((0, 3)) if mask is None else mask[0, frame, 0, :, :, 0])
                counters = np.broadcast_arrays(encoding, frame, kz, ky)
                yield cartesian_readouts(dense[:, kz, ky].swapaxes(0, 1), counters, geometry, frame_ms)

        header = cartesian_header((encodings, frames, *volume), geometry, stated)
        yield RawScan(header, blocks(), case=Case(label, maps, None if roi is None else roi != 0))


def _unreadable(name: str) -> str:
    return f"cannot read {name}, which must be a whole MATLAB v7.3 file"


@contextmanager
def _variable(path: Path) -> Iterator[h5py.Dataset]:
    """Open the variable that is named like its file, less the rate at the end."""
    name = path.stem.rstrip("0123456789")
    with ExitStack() as stack:
        with explained(_unreadable(path.name), *HDF5_ERRORS):
            stream = stack.enter_context(path.open("rb"))  # HDF5 takes no lock on a stream.
            file = stack.enter_context(h5py.File(stream, "r"))
        if not isinstance(variable := file.get(name), h5py.Dataset):
            raise FlowError(f"{path.name} holds no variable {name}")
        yield variable


def _read(variable: h5py.Dataset, path: Path, *index: int) -> np.ndarray:
    require_memory(READ_BYTES_PER_VALUE * math.prod(variable.shape[len(index) :]), "reading the case")
    with explained(_unreadable(path.name), *HDF5_ERRORS):
        values = variable[index]
        return as_complex64(values) if is_complex(values.dtype) else values


def _optional(path: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    if not path.exists():
        return None
    with _variable(path) as variable:
        # MATLAB drops axes of size 1 at one end.
        if [size for size in variable.shape if size > 1] != [size for size in shape if size > 1]:
            raise FlowError(f"{path.name} has the shape {variable.shape}, but the k-space needs {shape}")
        return _read(variable, path).reshape(shape)


def _geometry(params: Params, matrix: tuple[int, ...]) -> Geometry:
    """Return the geometry of a case with this ``matrix`` (x, y, z). A case states no position."""
    voxel_mm = params.numbers("resolution", 3)
    if not voxel_mm and (fov_mm := params.numbers("fov", 3)):
        voxel_mm = np.divide(fov_mm, matrix).tolist()
    if not voxel_mm:
        raise FlowError(
            "the case states no voxel size, which every area and flow depends on; its params.csv needs a column headed "
            "resolution, with the size in mm along x, y and z, such as 2.5;2.5;2.5"
        )
    orientation = params.items("spatial_order")
    if not orientation and names_patient_axes(params.items("venc_order")):
        raise FlowError(
            "the velocities cannot be related to the images; params.csv needs a column headed spatial_order, with the "
            "patient axes of x, y and z, such as FH;AP;RL"
        )
    with explained("in params.csv, check resolution and spatial_order", FlowError):
        return stated_geometry(voxel_mm, orientation)


def _frame_ms(params: Params, frames: int) -> float:
    """Return 0 for a case that states no heartbeat. It then has flows, but no volumes."""
    beat_ms = params.numbers("rr", 1)
    frame_ms = beat_ms[0] / frames if beat_ms else 0.0
    with explained("in params.csv, check RR", FlowError):
        require_frame_time(frame_ms)
    return frame_ms
