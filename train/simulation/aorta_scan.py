"""A scan of the aorta phantom, as raw data with its truth."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import ismrmrd
import numpy as np

from flowinfer.runtime.data.encoding import VelocityEncoding
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import RawScan, Readouts, flag_mask
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.arrays import cartesian_header, cartesian_readouts
from flowinfer.runtime.settings import IMAGE_AXES
from flowinfer.runtime.system.machine import require_memory
from flowinfer.train.simulation.aorta import HEARTBEAT_MS, Aorta
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Protocol

TRUTH_FORMAT_VERSION = 1
NOISE_READOUTS = 64


@dataclass(frozen=True)
class Truth:
    """Free of noise, and laid out like a ``Result``."""

    velocity: np.ndarray
    """``(D, T, Z, Y, X)`` in cm/s, not wrapped."""
    directions: np.ndarray
    images: np.ndarray
    affine: np.ndarray
    roi: np.ndarray
    """``(Z, Y, X)``, the aorta."""
    maps: np.ndarray
    """``(C, Z, Y, X)``."""

    @property
    def magnitude(self) -> np.ndarray:
        return np.sqrt(np.square(np.abs(self.images)).mean(0))

    @classmethod
    def load(cls, path: Path) -> "Truth":
        with explained(f"cannot read {path.name}", OSError, ValueError, KeyError, BadZipFile), np.load(path) as file:
            if file["format_version"] > TRUTH_FORMAT_VERSION:
                raise FlowError(f"{path.name} was written by a newer flowinfer; upgrade to read it")
            return cls(**{entry.name: file[entry.name] for entry in fields(cls)})

    def save(self, path: Path) -> None:
        np.savez(path, format_version=TRUTH_FORMAT_VERSION, **vars(self))


def standard_geometry(matrix: tuple[int, int, int], thin: bool = False) -> Geometry:
    """A ``thin`` slab has a few planes 3 mm apart, where the usual one spans the chest with however many it has."""
    if matrix[2] == 1:
        return Geometry((280 / matrix[0], 200 / matrix[1], 8.0), np.eye(3), np.array([0.0, 0.0, 15.0]))
    axes = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    return Geometry(
        (3.0 if thin else 220 / matrix[0], 200 / matrix[1], 64 / matrix[2]), axes, np.array([0.0, 0.0, 5.0])
    )


def simulate_scan(protocol: Protocol, geometry: Geometry | None = None) -> tuple[RawScan, Truth]:
    """The scan starts with noise readouts; its coils' noise is correlated."""
    geometry = geometry or standard_geometry(protocol.matrix)
    readout, lines, partitions = protocol.matrix
    shape, frames, coils = (partitions, lines, readout), protocol.frames, protocol.coils
    if protocol.rate > lines * partitions:
        raise FlowError(f"R = {protocol.rate:g} leaves no sample of {lines * partitions} in a frame; lower --rate")
    require_memory(math.prod(shape) * (200 + 40 * coils + (12 + 8 * protocol.encodings) * frames), "this simulation")
    rng = np.random.default_rng(protocol.seed)
    mask = sampling_mask(protocol.pattern, (protocol.encodings, frames, partitions, lines), protocol.rate, rng)
    require_memory(8 * int(mask.sum()) * coils * readout, "this simulation")
    aorta = Aorta(shape, geometry, protocol.peak_cm_s, rng)
    maps = surface_coils(coils, shape, rng)
    encoding = _encoding(protocol, geometry)
    phase_per_cm_s, directions = np.vstack([np.zeros(3), encoding.rad_per_cm_s]), encoding.components
    coupling = (np.eye(coils) + 0.3 / coils**0.5 * complex_noise((coils, coils), rng)).astype(
        np.complex64
    ) / protocol.snr

    # Eddy currents add a smooth phase to each flow encoding.
    z, y, x = (np.indices(shape).T / shape - 0.5).T.astype(np.float32)
    offsets = [
        np.exp(
            1j
            * float(np.linalg.norm(row))
            * protocol.offset_cm_s
            * (-1) ** number
            * (1 + x - 0.8 * y + 2 * y * y + x * z)
        )
        for number, row in enumerate(phase_per_cm_s)
    ]
    blocks = [Readouts.of(coupling @ complex_noise((NOISE_READOUTS, coils, readout), rng))]
    blocks[0].head["flags"] = flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
    velocity = np.empty((len(directions), frames, *shape), np.float32)
    images = np.empty((protocol.encodings, frames, *shape), np.complex64)
    for frame in range(frames):
        patient_velocity = aorta.velocity_cm_s(frame * HEARTBEAT_MS / frames)
        velocity[:, frame] = np.tensordot(directions, patient_velocity, 1)
        for number, weights in enumerate(phase_per_cm_s):
            images[number, frame] = aorta.image(np.tensordot(weights, patient_velocity, 1)) * offsets[number]
            kz, ky = np.nonzero(mask[number, frame])
            data = to_kspace(maps * images[number, frame], (1, 2, 3))[:, kz, ky].swapaxes(0, 1)
            data = data + coupling @ complex_noise(data.shape, rng)
            counters = np.broadcast_arrays(number, frame, kz, ky)
            blocks.append(cartesian_readouts(data, counters, geometry, HEARTBEAT_MS / frames))

    parameters: dict[str, float | str] = {f"VENC_{number}": venc for number, venc in enumerate(encoding.venc_cm_s)}
    if encoding.directions:
        parameters["VelocityDirections"] = ",".join(encoding.directions)
    scan = RawScan(cartesian_header((*mask.shape, readout), geometry, parameters), blocks)
    return scan, Truth(velocity, directions, images, geometry.affine(shape), aorta.roi, maps)


def _encoding(protocol: Protocol, geometry: Geometry) -> VelocityEncoding:
    """Past the fourth encoding the directions repeat at twice the VENC, as in a dual-VENC scan."""
    count = protocol.encodings - 1
    directions = ("slice",) if count == 1 and protocol.matrix[2] == 1 else (IMAGE_AXES * 2)[:count]
    vencs = tuple(protocol.venc_cm_s * (1 + number // 3) for number in range(count))
    return VelocityEncoding.of(directions, vencs, geometry.axes)
