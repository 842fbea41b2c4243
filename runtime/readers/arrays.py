"""K-space arrays as a source of raw data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ismrmrd import xsd

from flowinfer.runtime.data.axes import PATIENT_AXES
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import BLOCK_READOUTS, TICK_MS, RawScan, Readouts
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers import mrd_header
from flowinfer.runtime.settings import parse_directions

VOXEL_RANGE_MM = (0.02, 50)
"""From small-animal scans to thick slices. Sizes in metres or micrometres lie outside."""
PLACEHOLDER_FREQUENCY_HZ = 127_700_000
"""The schema demands a resonance frequency, but nothing here depends on it. This is that of 3 T."""


@dataclass(frozen=True)
class KSpace:
    data: np.ndarray
    """Complex ``(V, T, C, Z, Y, X)``, with the centre of k-space at ``size // 2`` on the last three axes."""
    mask: np.ndarray | None = None
    """The acquired points, which broadcast to ``(V, T, Z, Y)``. By default, the readouts that are not all zero."""
    geometry: Geometry = field(default_factory=Geometry)
    frame_ms: float = 0.0
    """The time from one frame to the next, or 0 if it is not known."""

    def as_raw_scan(self) -> RawScan:
        if self.data.ndim != 6 or not np.iscomplexobj(self.data) or not self.data.size:
            raise FlowError(f"k-space must be complex (V, T, C, Z, Y, X); got {self.data.dtype} {self.data.shape}")
        require_frame_time(self.frame_ms)
        encodings, frames, _, partitions, lines, readout = self.data.shape
        shape = (encodings, frames, partitions, lines)
        try:
            mask = self.data.any((2, 5)) if self.mask is None else np.broadcast_to(self.mask, shape)
        except ValueError:
            raise FlowError(
                f"the mask must broadcast to (V, T, Z, Y) = {shape}; got {np.asarray(self.mask).shape}"
            ) from None
        return RawScan(cartesian_header((*shape, readout), self.geometry), self._blocks(np.argwhere(mask)))

    def _blocks(self, points: np.ndarray) -> Iterator[Readouts]:
        for start in range(0, len(points), BLOCK_READOUTS):
            coordinates = points[start : start + BLOCK_READOUTS].T
            encoding, frame, kz, ky = coordinates
            yield cartesian_readouts(self.data[encoding, frame, :, kz, ky], coordinates, self.geometry, self.frame_ms)


def require_frame_time(frame_ms: float) -> None:
    """Refuse a frame time that the time stamps cannot hold, such as one in seconds. 0 stands for an unknown one."""
    if frame_ms != 0 and not TICK_MS <= frame_ms < math.inf:
        raise FlowError(f"the frame time must be in ms, and at least {TICK_MS}; got {frame_ms:g}")


def stated_geometry(voxel_mm: Sequence[float], orientation: Sequence[str]) -> Geometry:
    """Return a slab at the isocentre whose x, y and z run along the patient axes in ``orientation``, such as FH.

    With no ``orientation`` the axes are zero, which in ISMRMRD means that none is stated.
    """
    smallest, largest = VOXEL_RANGE_MM
    if len(voxel_mm) != 3 or not all(smallest <= size <= largest for size in voxel_mm):
        raise FlowError(
            f"the voxel size needs three numbers in mm, from {smallest} to {largest}; "
            f"got {', '.join(f'{size:g}' for size in voxel_mm)}"
        )
    axes = np.zeros((3, 3))
    if orientation:
        names = parse_directions(orientation)
        if sorted(name.lstrip("-") for name in names) != sorted(PATIENT_AXES):
            raise FlowError("the orientation needs each of the patient's three axes once, such as FH, AP and RL")
        for axis, name in zip(axes, names, strict=True):
            axis[PATIENT_AXES.index(name.lstrip("-"))] = -1 if name.startswith("-") else 1
    return Geometry(tuple(voxel_mm), axes)


def names_patient_axes(directions: Sequence[str]) -> bool:
    """Return whether any of these velocity directions can be related to the images only through their orientation."""
    return bool(directions) and any(name.lstrip("-") in PATIENT_AXES for name in parse_directions(directions))


def cartesian_readouts(
    data: np.ndarray, coordinates: Sequence[np.ndarray] | np.ndarray, geometry: Geometry, frame_ms: float
) -> Readouts:
    """Return ``data (n, C, X)`` as readouts. The ``coordinates (4, n)`` are their encoding, frame, kz and ky."""
    readouts = Readouts.of(data)
    head, counters = readouts.head, readouts.head["idx"]
    counters["set"], counters["phase"], counters["kspace_encode_step_2"], counters["kspace_encode_step_1"] = coordinates
    head["physiology_time_stamp"][:, 0] = np.rint(counters["phase"] * (frame_ms / TICK_MS))
    head["position"] = geometry.centre_mm
    head["read_dir"], head["phase_dir"], head["slice_dir"] = geometry.axes
    return readouts


def cartesian_header(
    shape: tuple[int, ...], geometry: Geometry, user_parameters: Mapping[str, float | str] | None = None
) -> bytes:
    """Return the ISMRMRD header of a scan of ``shape (V, T, Z, Y, X)``."""
    encodings, frames, partitions, lines, readout = shape
    matrix = (readout, lines, partitions)
    space = mrd_header.encoding_space(matrix, np.multiply(matrix, geometry.voxel_mm).tolist())
    limits = xsd.encodingLimitsType(
        kspace_encoding_step_1=xsd.limitType(maximum=lines - 1, center=lines // 2),
        kspace_encoding_step_2=xsd.limitType(maximum=partitions - 1, center=partitions // 2),
        phase=xsd.limitType(maximum=frames - 1),
        set=xsd.limitType(maximum=encodings - 1),
    )
    encoding = xsd.encodingType(
        encodedSpace=space, reconSpace=space, encodingLimits=limits, trajectory=xsd.trajectoryType.CARTESIAN
    )
    header = xsd.ismrmrdHeader(
        experimentalConditions=xsd.experimentalConditionsType(H1resonanceFrequency_Hz=PLACEHOLDER_FREQUENCY_HZ),
        encoding=[encoding],
        userParameters=mrd_header.user_parameters(user_parameters or {}),
    )
    return xsd.ToXML(header).encode()
