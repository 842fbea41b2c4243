"""Twix files of a flow scan whose k-space is analytic. The bytes are packed here, without the reader's library."""

import struct
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

ACQEND, RTFEEDBACK, SYNCDATA, RAWDATACORRECTION, PATREF, PATREF_AND_IMAGE, REFLECT, NOISE, DUMMY = (
    1 << bit for bit in (0, 1, 5, 10, 22, 23, 24, 25, 51)
)
TURN = Rotation.from_euler("xyz", [20, -35, 50], degrees=True)
PHASE, READ, SLICE = TURN.as_matrix().T
CENTRE_MM = np.array([10.0, -20.0, 30.0])
BLOB_MM = CENTRE_MM + 9 * READ - 7 * PHASE + 4 * SLICE
BLOB_WIDTH_MM = 7
VELOCITY_CM_S = np.array([[30, -20, 40], [10, 25, -15], [-35, 5, 20]])
"""The blob's LPS velocity in each frame."""
VENCS_CM_S = (150, 100, 80)
FRAME_TICKS = 120
COILS = np.array([1, 0.5j, -0.8])


@dataclass
class Line:
    data: np.ndarray
    flags: int = 0
    counters: dict = field(default_factory=dict)
    centre: tuple = (0, 0, 0)
    clock: int = 0
    since_trigger: int = 0
    position_mm: np.ndarray = field(default_factory=CENTRE_MM.copy)


def flow_protocol():
    """A 3D protocol of 16 x 12 x 8 voxels of 5 mm that encodes phase, read and slice."""
    protocol = {
        "sKSpace.ucDimension": "0x4",
        "sKSpace.ucTrajectory": "0x1",
        "sKSpace.lBaseResolution": 16,
        "sKSpace.lPhaseEncodingLines": 12,
        "sKSpace.lPartitions": 8,
        "sKSpace.lImagesPerSlab": 8,
        "sSliceArray.lSize": 1,
        "sSliceArray.asSlice[0].dReadoutFOV": 80.0,
        "sSliceArray.asSlice[0].dPhaseFOV": 60.0,
        "sSliceArray.asSlice[0].dThickness": 40.0,
        "sRXSPEC.alDwellTime[0]": 4200,
        "sPhysioImaging.lSignal1": 2,
        "sPhysioImaging.lMethod1": 2,
        "sPhysioImaging.lPhases": 3,
        "sPhysioImaging.lRetroGatedImages": 16,
        "sAngio.sFlowArray.lSize": 3,
    }
    for number, (venc, code) in enumerate(zip(VENCS_CM_S, ("0x1", 2, 4), strict=True)):
        element = f"sAngio.sFlowArray.asElm[{number}]"
        protocol |= {f"{element}.nVelocity": venc, f"{element}.nDir": code}
    return protocol


def flow_lines(lines=range(-6, 6), partitions=range(-4, 4), fov_mm=(160, 60, 40), axes=(PHASE, READ, SLICE)):
    """A Gaussian blob, one heartbeat for each line. The sign in the exponent is Siemens'."""
    result = []
    offset_mm = (BLOB_MM - CENTRE_MM) @ np.transpose([READ, PHASE, SLICE])
    phases = np.pi * VELOCITY_CM_S @ np.transpose(axes) / VENCS_CM_S[: len(axes)]
    for beat, (kz, ky) in enumerate(product(partitions, lines)):
        k = np.stack(np.broadcast_arrays(np.arange(-16, 16), ky, kz), 1) / fov_mm
        signal = np.exp(2j * np.pi * k @ offset_mm - 2 * (np.pi * BLOB_WIDTH_MM) ** 2 * (k**2).sum(1))
        for frame, encoding in product(range(3), range(1 + len(axes))):
            phase = phases[frame, encoding - 1] if encoding else 0
            counters = {"line": ky - lines[0], "partition": kz - partitions[0], "phase": frame, "set": encoding}
            since = frame * FRAME_TICKS + FRAME_TICKS // 2
            clock = 10_000_000 + beat * 3 * FRAME_TICKS + since
            data = np.outer(COILS, signal * np.exp(1j * phase))
            result.append(Line(data, 0, counters, (16, -lines[0], -partitions[0]), clock, since))
    return result


def noise_lines(coils=3):
    values = np.random.default_rng(0).normal(size=(8, coils, 64, 2)) @ [1, 1j]
    return [Line(1e-4 * data, NOISE) for data in values]


def header_bytes(protocol, name="4D flow", patient="Müller^<A&B>"):
    ascconv = "".join(f"{key}\t = \t{value}\n" for key, value in protocol.items())
    texts = {
        "tProtocolName": name,
        "tPatientName": patient,
        "PatientID": "00123",
        "PatientBirthDay": "19800229",
        "tPatientPosition": "HFS",
        "SoftwareVersions": "syngo MR E11",
    }
    buffers = {
        "Config": "".join(f'<ParamString."{key}">  {{ "{value}"  }}\n' for key, value in texts.items()),
        "Dicom": '<ParamDouble."flReadoutOSFactor">  { <Precision> 6  2.000000  }\n',
        "MeasYaps": f"### ASCCONV BEGIN ###\n{ascconv}\n### ASCCONV END ###\n",
    }
    body = b"".join(
        key.encode() + b"\0" + struct.pack("<I", len(text)) + text.encode("latin-1") for key, text in buffers.items()
    )
    body += bytes(-(8 + len(body)) % 32)
    return struct.pack("<II", 8 + len(body), len(buffers)) + body


def line_bytes(line, is_vb, uid=7):
    """A line of waveforms, or the one that ends a measurement, has bytes for its data."""
    is_readout = not isinstance(line.data, bytes)
    coils, samples = line.data.shape if is_readout else (0, 0)
    order = ("line", "average", "slice", "partition", "echo", "phase", "repetition", "set", "segment")
    counters = [line.counters.get(name, 0) for name in order]
    middle = struct.pack("<QHH9H10x4xH10xHH", line.flags, samples, coils, *counters, *line.centre)
    slab = struct.pack("<7f", *line.position_mm, *np.roll(TURN.as_quat(), 1))
    rest = middle + bytes(16) + slab + bytes(4) if is_vb else bytes(20) + middle + slab + bytes(64)
    length = 20 + len(rest) + (0 if is_readout else len(line.data))
    head = struct.pack("<IiIII", length, uid, 1, line.clock, line.since_trigger) + rest
    if not is_readout:
        return head + line.data
    rows = [row.astype("<c8").tobytes() for row in line.data]
    return b"".join(head + row for row in rows) if is_vb else head + b"".join(bytes(32) + row for row in rows)


def measurement_bytes(header, lines, is_vb=False):
    return header + b"".join(line_bytes(line, is_vb) for line in [*lines, Line(bytes(160), ACQEND)])


def twix_bytes(*measurements):
    """A file of software VD or later. One of VB is just ``measurement_bytes``."""
    table, body = struct.pack("<II", 0, len(measurements)), b""
    for measurement in measurements:
        table += struct.pack("<IIQQ128x", 7, 1, 10240 + len(body), len(measurement))
        body += measurement + bytes(-len(measurement) % 512)
    return table.ljust(10240, b"\0") + body


def flow_twix(protocol=None, lines=None):
    return twix_bytes(measurement_bytes(header_bytes(flow_protocol() | (protocol or {})), lines or flow_lines()))
