"""Raw data as every source delivers it: a header, then blocks of readouts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import ismrmrd
import numpy as np
from ismrmrd.hdf5 import acquisition_header_dtype

from flowinfer.runtime.errors import FlowError

BLOCK_READOUTS = 256
BLOCK_BYTES = 16 * 2**20
TICK_MS = 2.5
"""The unit of Siemens' time stamps, and of those in the raw data that we write."""
NOT_IMAGE_DATA = {
    ismrmrd.ACQ_IS_NOISE_MEASUREMENT: "noise",
    ismrmrd.ACQ_IS_NAVIGATION_DATA: "navigator",
    ismrmrd.ACQ_IS_PHASECORR_DATA: "phase correction",
    ismrmrd.ACQ_IS_HPFEEDBACK_DATA: "feedback",
    ismrmrd.ACQ_IS_DUMMYSCAN_DATA: "dummy",
    ismrmrd.ACQ_IS_RTFEEDBACK_DATA: "feedback",
    ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA: "surface-coil correction",
    ismrmrd.ACQ_IS_PHASE_STABILIZATION_REFERENCE: "phase stabilisation",
    ismrmrd.ACQ_IS_PHASE_STABILIZATION: "phase stabilisation",
}


def flag_mask(*flags: int) -> np.uint64:
    return np.uint64(sum(1 << (flag - 1) for flag in flags))


COMPRESSED = flag_mask(53, 54, 55, 56)
"""These are the flags ``ACQ_COMPRESSION1`` to ``4``."""
COMPRESSED_REFUSAL = "the readouts are compressed; send or convert them without compression"


@dataclass(frozen=True)
class Readouts:
    head: np.ndarray
    """``(n,)`` ISMRMRD acquisition headers, as a structured array."""
    data: np.ndarray
    """complex64 ``(n, coils, samples)``."""

    def __len__(self) -> int:
        return len(self.head)

    def flagged(self, *flags: int) -> np.ndarray:
        """Return which readouts ``(n,)`` carry any of the ISMRMRD ``flags``."""
        return (self.head["flags"] & flag_mask(*flags)) != 0

    def are_finite(self) -> np.ndarray:
        """Return which readouts ``(n,)`` hold neither NaN nor infinity."""
        return np.asarray(np.isfinite(self.data.view(np.float32)).all((1, 2)))

    def where(self, keep: np.ndarray) -> "Readouts":
        return self if keep.all() else Readouts(self.head[keep], self.data[keep])

    @classmethod
    def of(cls, data: np.ndarray) -> "Readouts":
        """Wrap ``data (n, coils, samples)`` with headers that state its sizes and nothing else."""
        head = np.zeros(len(data), acquisition_header_dtype)
        head["version"] = 1
        head["available_channels"] = head["active_channels"] = data.shape[1]
        head["number_of_samples"], head["center_sample"] = data.shape[2], data.shape[2] // 2
        return cls(head, np.ascontiguousarray(data, np.complex64))


@dataclass(frozen=True)
class Case:
    """What a case folder of the CMRx4DFlow challenge holds besides its k-space."""

    label: str
    """The kind of its k-space file, such as ``ktGaussian30`` or ``full``."""
    maps: np.ndarray | None
    """``(C, Z, Y, X)``."""
    roi: np.ndarray | None
    """Boolean, ``(Z, Y, X)``."""


@dataclass(frozen=True)
class RawScan:
    header_xml: bytes
    blocks: Iterable[Readouts]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """These come from the JSON message that may follow the header in a stream."""
    case: Case | None = None


def blocks_of(head: np.ndarray, values: list[np.ndarray]) -> Iterator[Readouts]:
    """Yield runs of equally sized readouts, from their headers ``(n,)`` and their samples as float32 pairs."""
    if (head["flags"] & COMPRESSED).any():
        raise FlowError(COMPRESSED_REFUSAL)
    sizes = np.stack([head["active_channels"], head["number_of_samples"]], 1).astype(np.int64)
    if not np.array_equal(2 * sizes.prod(1), np.fromiter(map(len, values), np.int64)):
        raise FlowError("a readout does not hold as many samples as its header states; the file is damaged")
    bounds = [0, *(np.flatnonzero(np.diff(sizes, axis=0).any(1)) + 1), len(head)]
    for start, stop in pairwise(bounds):
        data = np.concatenate(values[start:stop], dtype=np.float32).view(np.complex64)
        yield Readouts(head[start:stop], data.reshape(stop - start, *sizes[start]))


def joined_heads(heads: Iterable[np.ndarray]) -> np.ndarray:
    """Join acquisition headers as raw bytes, which NumPy joins many times faster than records."""
    return np.concatenate([head.view(f"V{head.itemsize}") for head in heads]).view(acquisition_header_dtype)
