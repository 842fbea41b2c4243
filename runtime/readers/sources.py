"""Open whatever holds a scan. Files are told apart by their content, not their name."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.arrays import KSpace
from flowinfer.runtime.readers.challenge import open_case
from flowinfer.runtime.readers.inputs import case_label, find_scans
from flowinfer.runtime.readers.measurements import choose_measurement
from flowinfer.runtime.readers.mrd_hdf5 import open_hdf5
from flowinfer.runtime.readers.mrd_stream import scans_in_stream

Source: TypeAlias = str | os.PathLike[str] | BinaryIO | np.ndarray | KSpace | RawScan


@contextmanager
def open_scan(source: Source, measurement: int | None = None) -> Iterator[RawScan]:
    """Open the scan in ``source``. Of several measurements it is number ``measurement``, by default the flow scan."""
    with ExitStack() as stack:
        yield choose_measurement(_measurements(source, stack), measurement)


def _measurements(source: Source, stack: ExitStack) -> Iterable[RawScan]:
    """Return the measurements in ``source``. What is opened for them is closed by ``stack``."""
    if isinstance(source, np.ndarray):
        source = KSpace(source)
    if isinstance(source, KSpace):
        return [source.as_raw_scan()]
    if isinstance(source, RawScan):
        return [source]
    if isinstance(source, io.BufferedReader):
        return _measurements_in_stream(source, "", stack)
    if not isinstance(source, str | os.PathLike):
        buffered: io.BufferedReader = io.BufferedReader(source)  # type: ignore[arg-type]
        stack.callback(buffered.detach)  # The caller's stream stays open.
        return _measurements_in_stream(buffered, "", stack)

    path, *others = find_scans(Path(source))
    if others:
        raise FlowError(f"the directory holds {1 + len(others)} scans; name one, such as {path.name}")
    if case_label(path):
        return [stack.enter_context(open_case(path))]
    with explained("cannot read the file", OSError):
        stream = stack.enter_context(path.open("rb"))
    return _measurements_in_stream(stream, path.name, stack)


def _measurements_in_stream(stream: io.BufferedReader, name: str, stack: ExitStack) -> Iterable[RawScan]:
    if not (start := stream.peek(file_kinds.START_BYTES)):
        raise FlowError("the input is empty")
    kind = file_kinds.kind_of(start, name)
    if kind.advice:
        raise kind.refusal()
    if kind is file_kinds.MRD_STREAM:
        return scans_in_stream(stream)
    if not stream.seekable():
        raise FlowError(f"{kind.name} cannot be read from a pipe; give the file's path, or pipe an MRD stream")
    if kind is file_kinds.HDF5:
        return stack.enter_context(open_hdf5(stream))
    # twixtools takes half a second to import, which other formats need not pay.
    from flowinfer.runtime.readers.twix import twix_measurements

    return twix_measurements(stream)
