"""K-space arrays as a source of raw data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ismrmrd import xsd

from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import BLOCK_READOUTS, TICK_MS, RawScan, Readouts
from flowinfer.runtime.errors import FlowError


@dataclass(frozen=True)
class KSpace:
    data: np.ndarray
    """Complex ``(V, T, C, Z, Y, X)``, with the centre of k-space at ``size // 2`` on the last three axes."""
    mask: np.ndarray | None = None
    """Acquired points; broadcasts to ``(V, T, Z, Y)``. By default, the readouts that are not all zero."""
    geometry: Geometry = field(default_factory=Geometry)
    frame_ms: float = 0.0

    def as_raw_scan(self) -> RawScan:
        if self.data.ndim != 6 or not np.iscomplexobj(self.data) or not self.data.size:
            raise FlowError(f"k-space must be complex (V, T, C, Z, Y, X); got {self.data.dtype} {self.data.shape}")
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
            encoding, frame, kz, ky = coordinates = points[start : start + BLOCK_READOUTS].T
            yield cartesian_readouts(self.data[encoding, frame, :, kz, ky], coordinates, self.geometry, self.frame_ms)


def cartesian_readouts(
    data: np.ndarray, coordinates: Sequence[np.ndarray] | np.ndarray, geometry: Geometry, frame_ms: float
) -> Readouts:
    """``data (n, C, X)`` with the encoding, frame, kz and ky of each readout."""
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
    """The ISMRMRD header of a scan of ``shape (V, T, Z, Y, X)``."""
    encodings, frames, partitions, lines, readout = shape
    fov_x, fov_y, fov_z = (np.array([readout, lines, partitions], float) * geometry.voxel_mm).tolist()
    space = xsd.encodingSpaceType(
        matrixSize=xsd.matrixSizeType(x=readout, y=lines, z=partitions),
        fieldOfView_mm=xsd.fieldOfViewMm(x=fov_x, y=fov_y, z=fov_z),
    )
    limits = xsd.encodingLimitsType(
        kspace_encoding_step_1=xsd.limitType(maximum=lines - 1, center=lines // 2),
        kspace_encoding_step_2=xsd.limitType(maximum=partitions - 1, center=partitions // 2),
        phase=xsd.limitType(maximum=frames - 1),
        set=xsd.limitType(maximum=encodings - 1),
    )
    stated = xsd.userParametersType()
    for name, value in (user_parameters or {}).items():
        if isinstance(value, str):
            stated.userParameterString.append(xsd.userParameterStringType(name=name, value=value))
        else:
            stated.userParameterDouble.append(xsd.userParameterDoubleType(name=name, value=value))
    encoding = xsd.encodingType(
        encodedSpace=space, reconSpace=space, encodingLimits=limits, trajectory=xsd.trajectoryType.CARTESIAN
    )
    # The schema demands a field strength; nothing here depends on it.
    conditions = xsd.experimentalConditionsType(H1resonanceFrequency_Hz=127_700_000)
    return xsd.ToXML(
        xsd.ismrmrdHeader(experimentalConditions=conditions, encoding=[encoding], userParameters=stated)
    ).encode()
