"""A case of the CMRx4DFlow challenge as raw data. Its dense k-space is read one frame at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py
import numpy as np

from flowinfer.runtime.data.encoding import direction_vectors
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import Case, RawScan, Readouts
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.arrays import cartesian_header, cartesian_readouts
from flowinfer.runtime.readers.challenge_params import Params
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.runtime.readers.mrd_hdf5 import HDF5_ERRORS
from flowinfer.runtime.settings import PATIENT_AXES, parse_directions
from flowinfer.runtime.system.machine import require_memory


@contextmanager
def open_case(kspace_path: Path) -> Iterator[RawScan]:
    folder, label = kspace_path.parent, case_label(kspace_path)
    params = Params(folder / "params.csv")
    with _variable(kspace_path) as kspace:
        if kspace.ndim != 6 or not kspace.size:
            raise FlowError(f"{kspace_path.name} must hold (V, T, C, Z, Y, X); it holds {kspace.shape}")
        encodings, frames, coils, partitions, lines, readout = kspace.shape
        volume = (partitions, lines, readout)
        mask = _optional(folder / f"usmask_{label}.mat", (1, frames, 1, partitions, lines, 1))
        maps, roi = _optional(folder / "coilmap.mat", (coils, *volume)), _optional(folder / "segmask.mat", volume)
        geometry = _geometry(params, volume[::-1])
        vencs, directions = params.numbers("venc", 1, encodings - 1), ",".join(params.items("venc_order"))
        stated: dict[str, float | str] = {"VelocityDirections": directions} if directions else {}
        stated |= {f"VENC_{number}": vencs[number % len(vencs)] for number in range(encodings - 1) if vencs}
        frame_ms = sum(params.numbers("rr", 1)) / frames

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
    """The one that is named like its file, less the rate."""
    with ExitStack() as stack:
        with explained(_unreadable(path.name), *HDF5_ERRORS):  # As a stream, which HDF5 does not lock.
            file = stack.enter_context(h5py.File(stack.enter_context(path.open("rb")), "r"))
        if not isinstance(variable := file.get(name := path.stem.rstrip("0123456789")), h5py.Dataset):
            raise FlowError(f"{path.name} holds no variable {name}")
        yield variable


def _read(variable: h5py.Dataset, path: Path, *index: int) -> np.ndarray:
    require_memory(32.0 * np.prod(variable.shape[len(index) :], dtype=float), "reading the case")
    with explained(_unreadable(path.name), *HDF5_ERRORS):
        values = variable[index]
        if not values.dtype.names:
            return values
        joined = np.empty(values.shape, np.complex64)
        joined.real, joined.imag = values["real"], values["imag"]
        return joined


def _optional(path: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    if not path.exists():
        return None
    with _variable(path) as variable:
        # MATLAB drops axes of size 1 at one end.
        if [size for size in variable.shape if size > 1] != [size for size in shape if size > 1]:
            raise FlowError(f"{path.name} has the shape {variable.shape}, but the k-space needs {shape}")
        return _read(variable, path).reshape(shape)


def _geometry(params: Params, matrix: tuple[int, ...]) -> Geometry:
    """A case states no position, so its centre is put at the isocentre."""
    voxel_mm = params.numbers("resolution", 3) or np.divide(params.numbers("fov", 3) or matrix, matrix).tolist()
    axes = np.zeros((3, 3))
    if order := params.items("spatial_order"):
        names = parse_directions(order)
        if sorted(name.lstrip("-") for name in names) != sorted(PATIENT_AXES):
            raise FlowError("in params.csv, spatial_order needs one of each patient axis, such as FH;AP;RL")
        axes = direction_vectors(names, None)
    return Geometry(tuple(voxel_mm), axes)
