"""Open the arrays that BART, NumPy and MATLAB store, where possible without loading them."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.file_kinds import FileKind
from flowinfer.runtime.readers.mrd_hdf5 import HDF5_ERRORS, OTHER_HDF5
from flowinfer.runtime.system.machine import require_memory

ARRAY_KINDS = (file_kinds.BART, file_kinds.NUMPY, file_kinds.NUMPY_ARCHIVE, file_kinds.MATLAB, OTHER_HDF5)
UNREADABLE = "cannot read the array"
READ_ERRORS = (*HDF5_ERRORS, EOFError, zipfile.BadZipFile, zlib.error, scipy.io.matlab.MatReadError)
CHUNK_CACHE_BYTES = 256 * 2**20
"""MATLAB compresses in chunks that span several of our reads. The cache keeps them from being unpacked for each."""
LOADMAT_BYTES_PER_VALUE = 32
"""SciPy holds the real and imaginary parts and their join at once, in double precision at worst."""


@dataclass(frozen=True)
class StoredArray:
    values: Any
    """An array or an HDF5 dataset, with the axis that changes fastest in the file last."""
    is_reversed: bool
    """Whether its own program numbers the axes the other way round, as BART and MATLAB do."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes in the order of the array's own program."""
        return self.values.shape[::-1] if self.is_reversed else self.values.shape


@contextmanager
def open_array(path: Path, kind: FileKind, variable: str | None = None) -> Iterator[StoredArray]:
    """Open the complex array in a file of one of ``ARRAY_KINDS``. Among several it is the one named ``variable``."""
    if variable and kind in (file_kinds.BART, file_kinds.NUMPY):
        raise FlowError(f"{kind.name} has no variables; leave --variable out")
    with ExitStack() as stack:
        with explained(UNREADABLE, *READ_ERRORS):
            if kind is file_kinds.BART:
                array = _bart(path)
            elif kind is file_kinds.NUMPY:
                array = _numpy(np.load(path, mmap_mode="r"))
            elif kind is file_kinds.NUMPY_ARCHIVE:
                array = _numpy_archive(path, variable)
            elif h5py.is_hdf5(path):
                stream = stack.enter_context(path.open("rb"))  # HDF5 takes no lock on a stream.
                file = stack.enter_context(h5py.File(stream, "r", rdcc_nbytes=CHUNK_CACHE_BYTES))
                array = StoredArray(_dataset(file, variable), is_reversed=kind is file_kinds.MATLAB)
            else:
                array = _matlab_5(path, variable)
        if not is_complex(array.values.dtype):
            raise FlowError(f"k-space must be complex, but the array holds {array.values.dtype}")
        yield array


def is_complex(dtype: np.dtype) -> bool:
    """MATLAB v7.3 stores complex numbers as records of two parts."""
    return dtype.kind == "c" or dtype.names == ("real", "imag")


def as_complex64(values: np.ndarray) -> np.ndarray:
    """Return ``values`` in single precision. Those too large for it become infinite."""
    with np.errstate(over="ignore"):
        if not values.dtype.names:
            return np.asarray(values, np.complex64)
        joined = np.empty(values.shape, np.complex64)
        joined.real, joined.imag = values["real"], values["imag"]
        return joined


def _bart(path: Path) -> StoredArray:
    """The ``.hdr`` file lists the sizes, and the ``.cfl`` file holds the samples with the first axis fastest."""
    sizes_path, samples_path = path.with_suffix(".hdr"), path.with_suffix(".cfl")
    for part in (sizes_path, samples_path):
        if not part.exists():
            raise FlowError(f"a BART array is a .cfl and a .hdr file, and {part.name} is missing")
    lines = (line for line in sizes_path.read_text("utf-8-sig").splitlines() if line.strip() and line[0] != "#")
    shape = [int(size) for size in next(lines, "").split()]
    needed_bytes, found_bytes = math.prod(shape) * np.dtype(np.complex64).itemsize, samples_path.stat().st_size
    if needed_bytes != found_bytes:
        raise FlowError(f"{sizes_path.name} states {needed_bytes:,} bytes, but {samples_path.name} has {found_bytes:,}")
    return StoredArray(np.memmap(samples_path, "<c8", "r", shape=tuple(shape[::-1])), is_reversed=True)


def _numpy(values: np.ndarray) -> StoredArray:
    return StoredArray(values.T, is_reversed=True) if np.isfortran(values) else StoredArray(values, is_reversed=False)


def _numpy_archive(path: Path, variable: str | None) -> StoredArray:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        shapes = {}
        for name, member in members.items():
            with archive.open(member) as stream:
                major, _ = np.lib.format.read_magic(stream)
                read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
                shapes[name] = read_header(stream)[0]
        member = members[_choose(shapes, variable)]
        require_memory(member.file_size, "loading a .npz archive, unlike a .npy file,")
        with archive.open(member) as stream:
            return _numpy(np.lib.format.read_array(stream))


def _dataset(file: h5py.File, variable: str | None) -> h5py.Dataset:
    """The field of a MATLAB struct is named as in MATLAB, such as ``scan.kspace``."""
    datasets = {}

    def collect(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith("#"):  # MATLAB keeps cells' contents in #refs#.
            datasets[name.replace("/", ".")] = item

    file.visititems(collect)
    shapes = {name: dataset.shape or () for name, dataset in datasets.items()}
    return datasets[_choose(shapes, variable and variable.strip("/").replace("/", "."))]


def _matlab_5(path: Path, variable: str | None) -> StoredArray:
    shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path)}
    name = _choose(shapes, variable)
    require_memory(LOADMAT_BYTES_PER_VALUE * math.prod(shapes[name]), "loading a MATLAB file older than v7.3")
    return StoredArray(np.asarray(scipy.io.loadmat(path, variable_names=[name])[name]).T, is_reversed=True)


def _choose(shapes: Mapping[str, tuple[int, ...]], variable: str | None) -> str:
    """Return ``variable``, or else the only name that is more than a number or a list. Coil maps are complex too."""
    candidates = [name for name, shape in shapes.items() if sum(size > 1 for size in shape) >= 2]
    if variable and variable in shapes:
        return variable
    if not candidates:
        raise FlowError("the file holds no array of two or more axes; save the k-space as a variable of its own")
    if variable is None and len(candidates) == 1:
        return candidates[0]
    problem = f"there is no variable {quoted(variable)}" if variable else "the file holds several arrays"
    raise FlowError(f"{problem}; name the k-space with --variable: {', '.join(map(quoted, candidates))}")
