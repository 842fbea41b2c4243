"""ISMRMRD's HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np
from ismrmrd.hdf5 import acquisition_dtype, acquisition_header_dtype

from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, NOT_IMAGE_DATA, RawScan, Readouts, blocks_of
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.file_kinds import FileKind

DAMAGED = "the HDF5 file is cut short or damaged, so copy or convert it again"
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError, OverflowError)
READ_BYTES = BLOCK_BYTES // 4
"""So much is read at a time. HDF5 and h5py each hold further copies of it."""
MAX_READ_ROWS = 8 * BLOCK_READOUTS
OTHER_HDF5 = FileKind(
    "an HDF5 file that holds no ISMRMRD raw data (a group with 'xml' and 'data')",
    "convert the raw file, or give a k-space array in it to flow-convert",
)


@contextmanager
def open_hdf5(stream: BinaryIO) -> Iterator[list[RawScan]]:
    """Open the file's measurements, in the order of their groups' names.

    Given a path, HDF5 would take a lock, which fails on some shared disks and can clash with the caller's own.
    """
    with explained(DAMAGED, *HDF5_ERRORS):
        file = h5py.File(stream, "r")
    with file:
        with explained(DAMAGED, *HDF5_ERRORS):
            if (kind := _kind_of_hdf5(file)).advice:
                raise kind.refusal()
            names = sorted(file, key=lambda name: (len(name), name))  # dataset_10 follows dataset_9.
            groups = [file[name] for name in names if _is_raw(file[name])]
            scans = [RawScan(bytes(np.ravel(group["xml"][()])[0]), _blocks(group["data"])) for group in groups]
        yield scans


def kind_of_hdf5_file(path: Path) -> FileKind:
    """Return what an HDF5 file holds. Raw data and files that cannot be read are both plain ``HDF5``."""
    with suppress(*HDF5_ERRORS), path.open("rb") as stream, h5py.File(stream, "r") as file:
        return _kind_of_hdf5(file)
    return file_kinds.HDF5


def _kind_of_hdf5(file: h5py.File) -> FileKind:
    if any(map(_is_raw, file.values())):
        return file_kinds.HDF5
    if "format_version" in file.attrs and "magnitude" in file:
        return file_kinds.RESULT
    if "H5ArchiveVersion" in file.attrs:
        return file_kinds.GE_ARCHIVE
    if file.visit(lambda name: name.endswith("/attributes") or None):  # Each series of images has such a table.
        return file_kinds.MRD_IMAGES
    return OTHER_HDF5


def _is_raw(group: object) -> bool:
    return (
        isinstance(group, h5py.Group)
        and "xml" in group
        and isinstance(rows := group.get("data"), h5py.Dataset)
        and {"head", "data"} <= set(rows.dtype.names or ())
        and rows.dtype["head"].names == acquisition_header_dtype.names
    )


def _blocks(rows: h5py.Dataset) -> Iterator[Readouts]:
    start, count = 0, BLOCK_READOUTS
    measurement_uids: set[int] = set()
    while start < len(rows):
        with explained(DAMAGED, *HDF5_ERRORS):
            entries = rows[start : start + count]
            head = entries["head"].astype(acquisition_header_dtype)
        if not head["version"].any() and not head["number_of_samples"].any():
            raise FlowError(f"{DAMAGED}: readouts from number {start} on were never written")
        for block in blocks_of(head, list(entries["data"])):
            # The converters append to a file that exists, and two scans would then be averaged into one.
            measurement_uids.update(block.head["measurement_uid"][~block.flagged(*NOT_IMAGE_DATA)].tolist())
            if len(measurement_uids - {0}) > 1:
                raise FlowError(
                    "the image readouts come from several measurements, as happens when a converter writes to a file "
                    "that exists; convert the scan again into a new file"
                )
            yield block
        start += count
        row_bytes = max(1, entries["data"][-1].nbytes)
        count = int(np.clip(READ_BYTES // row_bytes, 1, MAX_READ_ROWS))


def write_hdf5(scan: RawScan, path: Path) -> None:
    # Through a Python file, so that a full disk is a plain OSError.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        group = file.create_group("dataset")
        group.create_dataset("xml", data=[scan.header_xml], dtype=h5py.string_dtype("ascii"))
        rows = group.create_dataset("data", (0,), acquisition_dtype, maxshape=(None,), chunks=(BLOCK_READOUTS,))
        for block in scan.blocks:
            entries = np.empty(len(block), acquisition_dtype)
            entries["head"] = block.head
            for number, data in enumerate(block.data):
                entries["traj"][number] = np.empty(0, np.float32)
                entries["data"][number] = data.ravel().view(np.float32)
            rows.resize(len(rows) + len(block), 0)
            rows[len(rows) - len(block) :] = entries
