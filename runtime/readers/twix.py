"""Siemens twix files (``meas.dat``), read a block of readouts at a time.

twixtools supplies the layouts and parses the protocol. Its own ``read_twix`` is not used: that keeps an object for
every readout and channel of the file, and prints instead of failing where a file is cut short.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import BinaryIO

import ismrmrd
import numpy as np
from scipy.spatial.transform import Rotation
from twixtools import hdr_def, mdh_def, twixprot

from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, NOT_IMAGE_DATA, RawScan, Readouts, flag_mask
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.file_kinds import FIRST_TWIX_BUFFER
from flowinfer.runtime.readers.twix_header import BUFFERS, Protocol, twix_header

DAMAGED = "the twix file is cut short or damaged, so copy it from the scanner again"
MAX_HEADER_BYTES = 64 * 2**20
"""Real headers have about 1 MB."""
DMA_LENGTH_BITS = 2**25 - 1
SAMPLE_BYTES = np.dtype(np.complex64).itemsize

COUNTERS = {
    "kspace_encode_step_1": "Lin",
    "kspace_encode_step_2": "Par",
    "average": "Ave",
    "slice": "Sli",
    "contrast": "Eco",
    "phase": "Phs",
    "repetition": "Rep",
    "set": "Set",
    "segment": "Seg",
}
FREE_COUNTERS = ("Ida", "Idb", "Idc", "Idd", "Ide")
FLAGS = {
    "NOISEADJSCAN": ismrmrd.ACQ_IS_NOISE_MEASUREMENT,
    "PATREFSCAN": ismrmrd.ACQ_IS_PARALLEL_CALIBRATION,
    "PATREFANDIMASCAN": ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING,
    "REFLECT": ismrmrd.ACQ_IS_REVERSE,
    "PHASCOR": ismrmrd.ACQ_IS_PHASECORR_DATA,
    "RTFEEDBACK": ismrmrd.ACQ_IS_RTFEEDBACK_DATA,
    "HPFEEDBACK": ismrmrd.ACQ_IS_HPFEEDBACK_DATA,
    "RETRO_DUMMYSCAN": ismrmrd.ACQ_IS_DUMMYSCAN_DATA,
    "REFPHASESTABSCAN": ismrmrd.ACQ_IS_PHASE_STABILIZATION_REFERENCE,
    "PHASESTABSCAN": ismrmrd.ACQ_IS_PHASE_STABILIZATION,
    "FIRSTSCANINSLICE": ismrmrd.ACQ_FIRST_IN_SLICE,
    "LASTSCANINSLICE": ismrmrd.ACQ_LAST_IN_SLICE,
    "LASTSCANINMEAS": ismrmrd.ACQ_LAST_IN_MEASUREMENT,
}
BITS = {name: 1 << number for number, name in enumerate(mdh_def.mask_id)}
"""The bit of each Siemens flag in a readout's ``EvalInfoMask``."""


@dataclass(frozen=True)
class Layout:
    """How a readout is stored: one header, then for each coil another header and the samples."""

    head: np.dtype
    bytes_before_coils: int
    coil_head_bytes: int


_VB_HEAD, _VD_HEAD = np.dtype(mdh_def.VB17_header), np.dtype(mdh_def.Scan_header)
VB = Layout(_VB_HEAD, 0, _VB_HEAD.itemsize)
"""Software VB repeats the readout's whole header for each coil."""
VD = Layout(_VD_HEAD, _VD_HEAD.itemsize, np.dtype(mdh_def.Channel_header).itemsize)
"""VD, VE and XA share this layout."""


def twix_measurements(stream: BinaryIO) -> list[RawScan]:
    """Return the file's measurements in their order. ``stream`` must stay open while their blocks are read."""
    size = stream.seek(0, io.SEEK_END)
    if _read(stream, 8, len(FIRST_TWIX_BUFFER), size) == FIRST_TWIX_BUFFER:  # VB has no table of contents.
        return [_measurement(stream, VB, 0, size)]
    table = np.frombuffer(_read(stream, 0, hdr_def.MultiRaidFileHeader.itemsize, size), hdr_def.MultiRaidFileHeader)[0]
    scans = []
    for entry in table["entry"][: table["hdr"]["count_"]]:
        start, length = int(entry["off_"]), int(entry["len_"])
        if start + length > size:
            raise FlowError(f"{DAMAGED}: it has {size:,} of at least {start + length:,} bytes")
        # Some tools that copy raw data leave the length at 0.
        scans.append(_measurement(stream, VD, start, start + length if length else size))
    return scans


def _read(stream: BinaryIO, start: int, length: int, end: int) -> bytes:
    """Return the bytes at ``start``, which must lie before ``end``. The measurements share the stream."""
    if start + length <= end:
        stream.seek(start)
        if len(data := stream.read(length)) == length:
            return data
    raise FlowError(f"{DAMAGED}: a measurement breaks off near byte {start:,}")


def _measurement(stream: BinaryIO, layout: Layout, start: int, end: int) -> RawScan:
    header_bytes = int.from_bytes(_read(stream, start, 4, end), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise FlowError(f"{DAMAGED}: a protocol announces {header_bytes:,} bytes")
    protocol = _protocol(_read(stream, start, header_bytes, end))
    dwell_us = protocol.number("sRXSPEC.alDwellTime.0") / 1000

    def blocks() -> Iterator[Readouts]:
        return _blocks(_records(stream, layout, start + header_bytes, end), layout, dwell_us)

    return RawScan(twix_header(protocol, *_kspace_centre(blocks())), blocks())


def _protocol(header: bytes) -> Protocol:
    """After its length and their count, the header holds buffers of text, each with a name and a length."""
    buffers, position = {}, 8
    with explained(f"{DAMAGED}: a protocol cannot be read", ValueError, LookupError, TypeError, struct.error):
        for _ in range(struct.unpack_from("<I", header, 4)[0]):
            name_end = header.index(b"\0", position)
            name, (length,) = (
                header[position:name_end].decode("latin-1"),
                struct.unpack_from("<I", header, name_end + 1),
            )
            start = name_end + 5
            position = start + length
            if name in BUFFERS:
                buffers[name] = twixprot.parse_buffer(header[start:position].decode("latin-1"))
    return Protocol(buffers)


def _kspace_centre(blocks: Iterator[Readouts]) -> tuple[int, int]:
    """Return the line and partition that the first image readout names as the centre.

    Under partial Fourier they do not follow from the protocol's sizes.
    """
    for block in blocks:
        if len(heads := block.head[~block.flagged(*NOT_IMAGE_DATA, ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)]):
            line, partition = heads["idx"]["user"][0, 5:7].tolist()
            return line, partition
    return 0, 0


def _records(stream: BinaryIO, layout: Layout, position: int, end: int) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Yield each readout's numbers of coils and samples, and its bytes, up to the mark that ends the measurement."""
    fields = layout.head[["FlagsAndDMALength", "MeasUID", "EvalInfoMask", "SamplesInScan", "UsedChannels"]]
    own_uid = 0
    while True:
        head = _read(stream, position, layout.head.itemsize, end)
        dma_length, uid, flags, samples, coils = np.frombuffer(head, fields).item()
        # Samples that are mistaken for a header could carry any flag, such as the end mark, but not this number.
        if own_uid and uid not in (own_uid, 0):
            raise FlowError(f"{DAMAGED}: there is no readout at byte {position:,}")
        if flags & BITS["ACQEND"]:
            return
        if flags & BITS["SYNCDATA"]:  # These hold waveforms, such as the ECG.
            position += max(dma_length & DMA_LENGTH_BITS, layout.head.itemsize)
            continue
        if not samples or not coils:
            raise FlowError(f"{DAMAGED}: there is no readout at byte {position:,}")
        own_uid = own_uid or uid
        length = layout.bytes_before_coils + coils * (layout.coil_head_bytes + samples * SAMPLE_BYTES)
        yield (coils, samples), _read(stream, position, length, end)
        position += length


def _blocks(records: Iterator[tuple[tuple[int, int], bytes]], layout: Layout, dwell_us: float) -> Iterator[Readouts]:
    for (coils, samples), alike in groupby(records, lambda record: record[0]):
        stored = np.dtype([("head", f"V{layout.coil_head_bytes}"), ("samples", "<c8", (samples,))])
        count = int(np.clip(BLOCK_BYTES // (coils * stored.itemsize), 1, BLOCK_READOUTS))
        while batch := [record for _, record in islice(alike, count)]:
            heads = np.frombuffer(b"".join(record[: layout.head.itemsize] for record in batch), layout.head)
            if layout is VB and (heads["EvalInfoMask"] & np.uint64(BITS["RAWDATACORRECTION"])).any():
                raise FlowError(
                    "this VB file's readouts need the scanner's raw-data correction factors, which are not applied; "
                    "read it with mapVBVD and flagDoRawDataCorrect, and give the array to flow-convert"
                )
            data = [np.frombuffer(record, stored, coils, layout.bytes_before_coils)["samples"] for record in batch]
            readouts = Readouts.of(np.stack(data))
            _translate_heads(heads, readouts.head, dwell_us)
            yield readouts


def _translate_heads(siemens: np.ndarray, head: np.ndarray, dwell_us: float) -> None:
    """Fill the ISMRMRD headers ``head (n,)`` from Siemens' own, field for field as siemens_to_ismrmrd does."""
    head["measurement_uid"], head["scan_counter"] = siemens["MeasUID"], siemens["ScanCounter"]
    head["acquisition_time_stamp"] = siemens["TimeStamp"]
    head["physiology_time_stamp"][:, 0] = siemens["PMUTimeStamp"]
    head["center_sample"] = siemens["CenterCol"]
    head["discard_pre"], head["discard_post"] = siemens["CutOff"]["Pre"], siemens["CutOff"]["Post"]

    for ours, theirs in COUNTERS.items():
        head["idx"][ours] = siemens["Counter"][theirs]
    free = [*(siemens["Counter"][name] for name in FREE_COUNTERS), siemens["CenterLin"], siemens["CenterPar"]]
    head["idx"]["user"][:, : len(free)] = np.transpose(free)

    def flagged(name: str) -> np.ndarray:
        return (siemens["EvalInfoMask"] & np.uint64(BITS[name])) != 0

    for name, flag in FLAGS.items():
        head["flags"][flagged(name)] |= flag_mask(flag)
    # In ISMRMRD, the plain calibration flag means a line that is not image data.
    head["flags"][flagged("PATREFANDIMASCAN")] &= ~flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    # Noise has a dwell time of its own, which the protocol does not state.
    head["sample_time_us"] = np.where(flagged("NOISEADJSCAN"), 0, dwell_us)

    slab = siemens["SliceData"]
    head["position"] = np.transpose([slab["SlicePos"][name] for name in ("Sag", "Cor", "Tra")])
    head["phase_dir"], head["read_dir"], head["slice_dir"] = _rotation_columns(slab["Quaternion"])
    if "PTABPosX" in (siemens.dtype.names or ()):
        head["patient_table_position"] = np.transpose([siemens[f"PTABPos{axis}"] for axis in "XYZ"])


def _rotation_columns(quaternions: np.ndarray) -> np.ndarray:
    """Return the phase, read and slice directions ``(3, n, 3)`` in LPS, from ``quaternions (n, 4)`` in order WXYZ.

    Where a quaternion is no rotation they are zero, which in ISMRMRD means that no orientation is stated.
    """
    with np.errstate(all="ignore"):
        is_rotation = np.isclose(np.linalg.norm(quaternions, axis=1), 1, atol=0.01)
    matrices = np.zeros((len(quaternions), 3, 3))
    if is_rotation.any():
        matrices[is_rotation] = Rotation.from_quat(np.roll(quaternions[is_rotation], -1, axis=1)).as_matrix()
    return matrices.transpose(2, 0, 1)
