"""A scan of the aorta phantom, as raw data with its truth."""

import math
from dataclasses import dataclass
from pathlib import Path

import ismrmrd
import numpy as np

from flowinfer.runtime.arrays import cartesian_header, cartesian_readouts
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.fourier import to_kspace
from flowinfer.runtime.geometry import Geometry
from flowinfer.runtime.machine import require_memory
from flowinfer.runtime.readouts import RawScan, Readouts, flag_mask
from flowinfer.runtime.settings import IMAGE_AXES
from flowinfer.runtime.velocity import VelocityEncoding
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
    magnitude: np.ndarray
    affine: np.ndarray
    roi: np.ndarray
    """``(Z, Y, X)``, the aorta."""
    maps: np.ndarray
    """``(C, Z, Y, X)``."""

    def save(self, path: Path) -> None:
        np.savez_compressed(path, format_version=TRUTH_FORMAT_VERSION, **vars(self))


def standard_geometry(matrix: tuple[int, int, int]) -> Geometry:
    if matrix[2] == 1:
        return Geometry((280 / matrix[0], 200 / matrix[1], 8.0), np.eye(3), np.array([0.0, 0.0, 15.0]))
    axes = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    return Geometry((220 / matrix[0], 200 / matrix[1], 64 / matrix[2]), axes, np.array([0.0, 0.0, 5.0]))


def simulate_scan(protocol: Protocol, geometry: Geometry | None = None) -> tuple[RawScan, Truth]:
    """The scan starts with noise readouts; its coils' noise is correlated."""
    geometry = geometry or standard_geometry(protocol.matrix)
    readout, lines, partitions = protocol.matrix
    shape, frames, coils = (partitions, lines, readout), protocol.frames, protocol.coils
    if protocol.rate > lines * partitions:
        raise FlowError(f"R = {protocol.rate:g} leaves no sample of {lines * partitions} in a frame; lower --rate")
    require_memory(math.prod(shape) * (200 + 40 * coils + 30 * frames), "this simulation")
    rng = np.random.default_rng(protocol.seed)
    mask = sampling_mask(protocol.pattern, (protocol.encodings, frames, partitions, lines), protocol.rate, rng)
    require_memory(8 * int(mask.sum()) * coils * readout, "this simulation")
    aorta = Aorta(shape, geometry, protocol.peak_cm_s, rng)
    maps = np.ascontiguousarray(np.moveaxis(surface_coils(coils, (readout, partitions, lines), rng), 0, -1))
    encoding = _encoding(protocol)
    vectors = encoding.vectors(geometry.axes)
    phase_per_cm_s = np.vstack([np.zeros(3), np.pi * vectors / np.reshape(encoding.venc_cm_s, (-1, 1))])
    directions = np.eye(3) if len(vectors) == 3 else vectors
    coupling = (np.eye(coils) + 0.3 / coils**0.5 * complex_noise((coils, coils), rng)).astype(
        np.complex64
    ) / protocol.snr

    blocks = [Readouts.of(coupling @ complex_noise((NOISE_READOUTS, coils, readout), rng))]
    blocks[0].head["flags"] = flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
    velocity = np.empty((len(directions), frames, *shape), np.float32)
    magnitude = np.zeros((frames, *shape), np.float32)
    for frame in range(frames):
        patient_velocity = aorta.velocity_cm_s(frame * HEARTBEAT_MS / frames)
        velocity[:, frame] = np.tensordot(directions, patient_velocity, 1)
        for number, weights in enumerate(phase_per_cm_s):
            image = aorta.image(np.tensordot(weights, patient_velocity, 1))
            magnitude[frame] += np.abs(image) ** 2 / protocol.encodings
            kz, ky = np.nonzero(mask[number, frame])
            data = to_kspace(maps * image, (1, 2, 3))[:, kz, ky].swapaxes(0, 1)
            data = data + coupling @ complex_noise(data.shape, rng)
            counters = np.broadcast_arrays(number, frame, kz, ky)
            blocks.append(cartesian_readouts(data, counters, geometry, HEARTBEAT_MS / frames))

    parameters: dict[str, float | str] = {f"VENC_{number}": venc for number, venc in enumerate(encoding.venc_cm_s)}
    if encoding.directions:
        parameters["VelocityDirections"] = ",".join(encoding.directions)
    scan = RawScan(cartesian_header((*mask.shape, readout), geometry, parameters), blocks)
    return scan, Truth(velocity, directions, np.sqrt(magnitude), geometry.affine(shape), aorta.roi, maps)


def _encoding(protocol: Protocol) -> VelocityEncoding:
    """Past the fourth encoding the directions repeat at twice the VENC, as in a dual-VENC scan."""
    count = protocol.encodings - 1
    directions = ("slice",) if count == 1 and protocol.matrix[2] == 1 else (IMAGE_AXES * 2)[:count]
    return VelocityEncoding(directions, tuple(protocol.venc_cm_s * (1 + number // 3) for number in range(count)))
