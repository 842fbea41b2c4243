"""ISMRMRD's HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np
from ismrmrd.hdf5 import acquisition_dtype, acquisition_header_dtype

from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, RawScan, Readouts, blocks_of
from flowinfer.runtime.errors import FlowError, explained

DAMAGED = "the HDF5 file is cut short or damaged, so copy or convert it again"
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError, OverflowError)


@contextmanager
def open_hdf5(stream: BinaryIO) -> Iterator[list[RawScan]]:
    """The file's measurements, in the order of their groups' names.

    Given a path, HDF5 would take a lock, which fails on some shared disks and can clash with the caller's own.
    """
    with explained(DAMAGED, *HDF5_ERRORS):
        file = h5py.File(stream, "r")
    with file:
        with explained(DAMAGED, *HDF5_ERRORS):
            groups = [file[name] for name in sorted(file, key=lambda name: (len(name), name)) if _is_raw(file[name])]
            scans = [RawScan(bytes(np.ravel(group["xml"][()])[0]), _blocks(group["data"])) for group in groups]
        if not scans:
            raise FlowError(
                "this HDF5 file holds no ISMRMRD raw data (a group with 'xml' and 'data'); convert the raw file"
            )
        yield scans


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
    while start < len(rows):
        with explained(DAMAGED, *HDF5_ERRORS):
            block = rows[start : start + count]
            head = block["head"].astype(acquisition_header_dtype)
        if not head["version"].any() and not head["number_of_samples"].any():
            raise FlowError(f"{DAMAGED}: readouts from number {start} on were never written")
        yield from blocks_of(head, list(block["data"]))
        start += count
        count = int(np.clip(BLOCK_BYTES // 4 // max(1, block["data"][-1].nbytes), 1, 8 * BLOCK_READOUTS))


def write_hdf5(scan: RawScan, path: Path) -> None:
    with h5py.File(path, "w") as file:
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
