"""What a scan holds, and what must still be stated to reconstruct it. It shows nothing of the patient."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from flowinfer.runtime.chain import Chain
from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA, RawScan, Readouts, joined_heads
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.readers.twix_header import direction_proposal
from flowinfer.runtime.settings.merging import Choices
from flowinfer.runtime.solve.coil_maps import has_calibration
from flowinfer.runtime.steps.base import Context


@dataclass
class Summary:
    lines: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """What stops a reconstruction, each with its remedy."""
    sampling: Sampling | None = None
    """The first series' sampling, if the readouts could be sorted."""


def summarise(raw: RawScan, choices: Choices) -> Summary:
    chain, summary = Chain(), Summary()
    context = chain.context(raw, choices)
    heads: list[np.ndarray] = []

    def tapped(blocks: Iterable[Readouts]) -> Iterator[Readouts]:
        for block in blocks:
            heads.append(block.head[~block.flagged(*NOT_IMAGE_DATA)])
            yield block

    try:
        scans = list(chain.scans(replace(raw, blocks=tapped(raw.blocks)), context))
    except FlowError as error:
        scans = []
        summary.missing.append(str(error))
    summary.lines += [*_header_lines(context), *_readout_lines(heads, context)]
    for scan in scans:
        summary.lines += _series_lines(scan, context, summary.missing)
    remarks = sum((scan.remarks for scan in scans), context.remarks)
    summary.lines += [f"Note: {line}" for line in remarks.notes]
    summary.lines += [f"Warning: {line}" for line in remarks.warnings]
    summary.sampling = scans[0].sampling if scans else None
    return summary


def _joined(values: Iterable[float], separator: str = ", ", digits: int = 4) -> str:
    return separator.join(f"{value + 0.0:.{digits}g}" for value in values)


def _header_lines(context: Context) -> Iterator[str]:
    header = context.header
    vendor = header.vendor
    convention = "mirrored" if context.is_mirrored else "standard"
    yield f"Vendor: {quoted(vendor) if vendor else 'not stated'}; k-space is {convention}"
    for name, space in zip(("Encoded", "Recon"), header.spaces(), strict=True):
        yield f"{name} space: {_joined(space.matrix, ' x ')} over {_joined(space.fov_mm, ' x ')} mm"
    known = {name: value for name, value in header.user_parameters.items() if name.startswith(("VENC_", "VelocityDir"))}
    stated = ", ".join(f"{quoted(name)} = {quoted(value)}" for name, value in known.items())
    yield f"In the header: {stated or 'no VENC'}"
    if proposal := direction_proposal(header):
        yield proposal


def _readout_lines(heads: list[np.ndarray], context: Context) -> Iterator[str]:
    if sum(map(len, heads)):
        head = joined_heads(heads)
        samples, coils = (_joined(np.unique(head[name]), " or ") for name in ("number_of_samples", "active_channels"))
        yield f"Readouts: {len(head)}, of {samples} samples and {coils} coils"
        counters = {name: head["idx"][name] for name in head["idx"].dtype.names or () if name != "user"}
        ranges = [f"{name} {values.min()}-{values.max()}" for name, values in counters.items() if values.any()]
        yield f"Counters: {', '.join(ranges) or 'all 0'}"
    skipped = [f"{count} {kind}" for kind, count in context.skipped.items() if count]
    yield f"Skipped: {', '.join(skipped) or 'nothing'}"


def _series_lines(scan: Scan, context: Context, missing: list[str]) -> Iterator[str]:
    acquired, sampling, geometry = scan.acquired, scan.sampling, scan.acquired.geometry
    name = "".join(f", {counter} {value}" for counter, value in acquired.series.items())
    yield f"Series{name}: (V, T, Z, Y, X) = {scan.image_shape}, R = {sampling.rate:.2f}"
    yield f"  R of each frame: {_joined(sampling.frame_rates, ' ', 3)}"
    yield f"  Frame times (ms): {_joined(acquired.times_ms.round(), ' ', 6)}"
    reading = acquired.reading
    beat = f"; a heartbeat lasts {reading.cycle_ms:.0f} ms" if reading.cycle_ms else ""
    yield f"  The time stamps count ticks of {reading.tick_ms:g} ms{beat}"
    if reading.breathing and not reading.breathing.compensated:
        yield f"  No breathing is compensated: {reading.breathing.reason}"
    yield f"  Voxel {_joined(geometry.voxel_mm, ' x ')} mm, centre at LPS ({_joined(geometry.centre_mm)}) mm"
    if acquired.has_orientation:
        named = zip(("Read", "phase", "slice"), geometry.axes.round(3), strict=True)
        yield f"  {', '.join(f'{axis} ({_joined(vector)})' for axis, vector in named)}"
    encoding, problems = acquired.encoding, []
    if encoding.problem:
        problems.append(encoding.problem)
    elif encoding.directions:
        directions = ",".join(encoding.directions)
        yield f"  VENC {_joined(encoding.venc_cm_s)} cm/s along {directions}, {context.settings.scheme}"
    else:
        yield "  No velocity encoding"
    if scan.maps is None and not has_calibration(sampling):
        problems.append("there are no usable reference lines for coil maps; supply them with --coil-maps")
    missing += [problem for problem in problems if problem not in missing]
