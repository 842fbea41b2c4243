"""Open whatever holds a scan. Files are told apart by their content, not their name."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.arrays import KSpace
from flowinfer.runtime.readers.challenge import open_case
from flowinfer.runtime.readers.inputs import case_label, find_scans
from flowinfer.runtime.readers.measurements import choose_measurement
from flowinfer.runtime.readers.mrd_hdf5 import open_hdf5
from flowinfer.runtime.readers.mrd_stream import scans_in_stream

Source: TypeAlias = str | os.PathLike[str] | BinaryIO | np.ndarray | KSpace | RawScan


@contextmanager
def open_scan(source: Source, measurement: int | None = None) -> Iterator[RawScan]:
    if isinstance(source, np.ndarray):
        source = KSpace(source)
    if isinstance(source, KSpace):
        source = source.as_raw_scan()
    if isinstance(source, RawScan):
        yield source
        return
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            place, *others = find_scans(Path(source))
            if others:
                raise FlowError(f"the directory holds {1 + len(others)} scans; name one, such as {place.name}")
            if case_label(place):
                yield stack.enter_context(open_case(place))
                return
            with explained("cannot read the file", OSError):
                stream = stack.enter_context(place.open("rb"))
        elif isinstance(source, io.BufferedReader):
            stream = source
        else:
            stream = io.BufferedReader(source)  # type: ignore[arg-type]
            stack.callback(stream.detach)  # The caller's stream stays open.
        start = stream.peek(1)[:1]
        if not start:
            raise FlowError("the input is empty")
        # No MRD message id starts with the first byte of HDF5's signature.
        if start != b"\x89":
            yield choose_measurement(scans_in_stream(stream), measurement)
        elif stream.seekable():
            yield choose_measurement(stack.enter_context(open_hdf5(stream)), measurement)
        else:
            raise FlowError("HDF5 cannot be read from a pipe; give the file's path, or pipe an MRD stream")
