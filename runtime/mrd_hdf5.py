"""ISMRMRD's HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np
from ismrmrd.hdf5 import acquisition_dtype, acquisition_header_dtype

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readouts import BLOCK_READOUTS, RawScan, Readouts, blocks_of

DAMAGED = "the HDF5 file is cut short or damaged"
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError)


@contextmanager
def open_hdf5(source: Path | BinaryIO) -> Iterator[RawScan]:
    with explained(DAMAGED, *HDF5_ERRORS):
        file = h5py.File(source, "r", locking=False)
    with file:
        with explained(DAMAGED, *HDF5_ERRORS):
            group = _measurement(file)
            header_xml, rows = bytes(np.ravel(group["xml"][()])[0]), group["data"]
        yield RawScan(header_xml, _blocks(rows))


def _measurement(file: h5py.File) -> h5py.Group:
    groups = [
        group
        for group in file.values()
        if isinstance(group, h5py.Group)
        and "xml" in group
        and isinstance(rows := group.get("data"), h5py.Dataset)
        and {"head", "data"} <= set(rows.dtype.names or ())
        and rows.dtype["head"].names == acquisition_header_dtype.names
    ]
    if not groups:
        raise FlowError("this HDF5 file holds no ISMRMRD raw data (a group with 'xml' and 'data')")
    if len(groups) > 1:
        raise FlowError(f"this file holds {len(groups)} measurements; convert the flow scan into a file of its own")
    return groups[0]


def _blocks(rows: h5py.Dataset) -> Iterator[Readouts]:
    for start in range(0, len(rows), 4 * BLOCK_READOUTS):
        with explained(DAMAGED, *HDF5_ERRORS):
            block = rows[start : start + 4 * BLOCK_READOUTS]
            head = block["head"].astype(acquisition_header_dtype)
        if not head["version"].any() and not head["number_of_samples"].any():
            raise FlowError(f"{DAMAGED}: readouts from number {start} on were never written")
        yield from blocks_of(head, list(block["data"]))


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
