"""A scan of the aorta phantom, as raw data with its truth."""

import math
from collections.abc import Iterator
from itertools import pairwise

import ismrmrd
import numpy as np

from flowinfer.runtime.data.encoding import VelocityEncoding
from flowinfer.runtime.data.fourier import resize_centred, to_kspace
from flowinfer.runtime.data.geometry import Geometry
from flowinfer.runtime.data.readouts import BLOCK_READOUTS, RawScan, Readouts, flag_mask
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.arrays import cartesian_header, cartesian_readouts
from flowinfer.runtime.settings import IMAGE_AXES
from flowinfer.runtime.system.machine import require_memory
from flowinfer.train.simulation.aorta import Aorta
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.orientations import standard_geometry
from flowinfer.train.simulation.protocol import Protocol
from flowinfer.train.simulation.schedule import Schedule, frame_times_ms, schedule_of
from flowinfer.train.simulation.troubles import add_spikes, folded, kept_readouts
from flowinfer.train.simulation.truth import Truth
from flowinfer.train.simulation.waveform import HEARTBEAT_MS

__all__ = ["Truth", "simulate_scan", "standard_geometry"]

NOISE_READOUTS = 64
NOISE_COUPLING = 0.3
"""Each coil also picks up this share of noise from all the others together."""
SAMPLE_BYTES = 8


def simulate_scan(protocol: Protocol, geometry: Geometry | None = None) -> tuple[RawScan, Truth]:
    """Return a scan that starts with noise readouts, and its truth. The coils' noise is correlated."""
    geometry = geometry or standard_geometry(protocol.body_matrix, orientation=protocol.orientation)
    readout, lines, partitions = protocol.matrix
    plane, body_shape, coils = (partitions, lines), protocol.body_matrix[::-1], protocol.coils
    _require_feasible(protocol)
    rng = np.random.default_rng(protocol.seed)
    schedule = schedule_of(protocol, rng)
    require_memory(SAMPLE_BYTES * len(schedule.depth_mm) * coils * readout, "this simulation")
    at_rest = Aorta(body_shape, geometry, protocol.peak_cm_s, rng, protocol.regurgitant_fraction)
    maps = surface_coils(coils, body_shape, rng)
    encoding = _encoding(protocol, geometry)
    phase_per_cm_s = np.vstack([np.zeros(3), encoding.rad_per_cm_s])
    offsets = _eddy_current_phases(phase_per_cm_s, protocol.offset_cm_s, body_shape)
    coupling = np.eye(coils) + NOISE_COUPLING / coils**0.5 * complex_noise((coils, coils), rng)
    coupling = coupling.astype(np.complex64) / protocol.snr
    noise = Readouts.of(coupling @ complex_noise((NOISE_READOUTS, coils, readout), rng))
    noise.head["flags"] = flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)

    def in_view(values: np.ndarray) -> np.ndarray:
        return resize_centred(values, plane, (values.ndim - 3, values.ndim - 2))

    encoding_of, frame_of, kz, ky = schedule.coordinates
    data = np.empty((len(ky), coils, readout), np.complex64)
    velocity = np.empty((len(encoding.components), protocol.frames, *plane, readout), np.float32)
    images = np.empty((*protocol.sampling_shape, readout), np.complex64)
    for depth_mm in np.union1d(0, schedule.depth_mm).tolist():
        aorta = at_rest.inhaled(depth_mm) if depth_mm else at_rest
        for frame, time_ms in enumerate(frame_times_ms(protocol).tolist()):
            in_frame = np.flatnonzero((frame_of == frame) & (schedule.depth_mm == depth_mm))
            patient_velocity = aorta.velocity_cm_s(time_ms)
            if aorta is at_rest:
                velocity[:, frame] = in_view(np.tensordot(encoding.components, patient_velocity, 1))
            for number, weights in enumerate(phase_per_cm_s):
                image = aorta.image(np.tensordot(weights, patient_velocity, 1)) * offsets[number]
                image = image.astype(np.complex64, copy=False)
                if aorta is at_rest:
                    images[number, frame] = in_view(image)
                rows = in_frame[encoding_of[in_frame] == number]
                samples = to_kspace(folded(maps * image, plane), (1, 2, 3))[:, kz[rows], ky[rows]].swapaxes(0, 1)
                data[rows] = samples + coupling @ complex_noise(samples.shape, rng)

    # These draw last, so that a scan with them differs from the one without in nothing else.
    is_kept = kept_readouts(frame_of, protocol, rng)
    add_spikes(data, protocol.spikes, np.flatnonzero(is_kept), rng)
    blocks = [noise, *_blocks(data, schedule, is_kept, geometry, HEARTBEAT_MS / protocol.frames)]
    truth = Truth(
        velocity=velocity,
        directions=encoding.components,
        images=images,
        affine=geometry.affine((*plane, readout)),
        roi=in_view(at_rest.roi),
        maps=in_view(maps),
        is_folded=protocol.body_matrix != protocol.matrix,
    )
    return RawScan(_header(protocol, geometry, encoding), blocks), truth


def _require_feasible(protocol: Protocol) -> None:
    _, lines, partitions = protocol.matrix
    if protocol.rate > lines * partitions:
        raise FlowError(f"R = {protocol.rate:g} leaves no sample of {lines * partitions} in a frame; lower --rate")
    # A voxel takes room in the phantom's own arrays, in the coils' images, and in the truth of every frame.
    voxel_bytes = 200 + 40 * protocol.coils + (12 + 8 * protocol.encodings) * protocol.frames
    require_memory(math.prod(protocol.body_matrix) * voxel_bytes, "this simulation")


def _encoding(protocol: Protocol, geometry: Geometry) -> VelocityEncoding:
    """Past the fourth encoding the directions repeat at twice the VENC, as in a dual-VENC scan."""
    count = protocol.encodings - 1
    directions = ("slice",) if count == 1 and protocol.matrix[2] == 1 else (IMAGE_AXES * 2)[:count]
    vencs = tuple(protocol.venc_cm_s * (1 + number // 3) for number in range(count))
    return VelocityEncoding.of(directions, vencs, geometry.axes)


def _eddy_current_phases(phase_per_cm_s: np.ndarray, offset_cm_s: float, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return a smooth factor ``(Z, Y, X)`` for each encoding: a quadratic phase, whose sign alternates."""
    z, y, x = (np.indices(shape).T / shape - 0.5).T.astype(np.float32)
    pattern = 1 + x - 0.8 * y + 2 * y * y + x * z
    return [
        np.exp(1j * float(np.linalg.norm(row)) * offset_cm_s * (-1) ** number * pattern)
        for number, row in enumerate(phase_per_cm_s)
    ]


def _blocks(
    data: np.ndarray, schedule: Schedule, is_kept: np.ndarray, geometry: Geometry, frame_ms: float
) -> Iterator[Readouts]:
    """Yield the kept readouts with their headers. A gated scan has a block for each frame and encoding."""
    if schedule.stamps is None:
        starts = np.flatnonzero(np.diff(schedule.coordinates[:2], prepend=-1).any(0))
    else:
        starts = np.arange(0, len(data), BLOCK_READOUTS)
    for start, stop in pairwise([*starts, len(data)]):
        block = cartesian_readouts(data[start:stop], schedule.coordinates[:, start:stop], geometry, frame_ms)
        if schedule.stamps is not None:
            block.head["idx"]["phase"] = 0
            block.head["acquisition_time_stamp"], block.head["physiology_time_stamp"][:, 0] = schedule.stamps[
                :, start:stop
            ]
        if len(block := block.where(is_kept[start:stop])):
            yield block


def _header(protocol: Protocol, geometry: Geometry, encoding: VelocityEncoding) -> bytes:
    parameters: dict[str, float | str] = {f"VENC_{number}": venc for number, venc in enumerate(encoding.venc_cm_s)}
    if encoding.directions:
        parameters["VelocityDirections"] = ",".join(encoding.directions)
    encodings, frames, partitions, lines = protocol.sampling_shape
    if protocol.is_free_running:
        parameters["RetroGatedImages"], frames = frames, 1
    return cartesian_header((encodings, frames, partitions, lines, protocol.matrix[0]), geometry, parameters)
