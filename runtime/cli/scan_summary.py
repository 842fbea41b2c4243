"""What a scan holds, and what must still be stated to reconstruct it. It shows nothing of the patient."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowinfer.runtime.chain import Chain
from flowinfer.runtime.data.encoding import stated_encoding
from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA, RawScan, Readouts, joined_heads
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.solve.coil_maps import has_calibration
from flowinfer.runtime.steps.base import Context, Scan


@dataclass
class Summary:
    lines: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """What stops a reconstruction, each with its remedy."""
    sampling: Sampling | None = None
    """Of the first series, if the readouts could be sorted."""


def summarise(raw: RawScan, chain: Chain, overrides: Mapping[str, Any]) -> Summary:
    context, summary, heads = chain.context(raw, overrides), Summary(), list[np.ndarray]()
    stated = context.settings
    context.settings = stated.updated({"directions": "none"})

    def tapped(blocks: Iterable[Readouts]) -> Iterator[Readouts]:
        for block in blocks:
            heads.append(block.head[~block.flagged(*NOT_IMAGE_DATA)])
            yield block

    try:
        scans = list(chain.scans(replace(raw, blocks=tapped(raw.blocks)), context))
    except FlowError as error:
        scans = []
        summary.missing.append(str(error))
    context.settings = stated
    summary.lines += [*_header_lines(context), *_readout_lines(heads, context)]
    for scan in scans:
        summary.lines += _series_lines(scan, context, summary.missing)
    summary.lines += [f"Note: {line}" for line in dict.fromkeys(context.notes)]
    summary.lines += [f"Warning: {line}" for line in dict.fromkeys(context.warnings)]
    summary.sampling = scans[0].sampling if scans else None
    return summary


def _joined(values: Iterable[float], separator: str = ", ", digits: int = 4) -> str:
    return separator.join(f"{value + 0.0:.{digits}g}" for value in values)


def _header_lines(context: Context) -> Iterator[str]:
    header = context.header
    vendor = header.text("acquisitionSystemInformation/systemVendor")
    convention = "mirrored" if context.is_mirrored else "standard"
    yield f"Vendor: {quoted(vendor) if vendor else 'not stated'}; k-space is {convention}"
    for name, space in zip(("Encoded", "Recon"), header.spaces(), strict=True):
        yield f"{name} space: {_joined(space.matrix, ' x ')} over {_joined(space.fov_mm, ' x ')} mm"
    known = {name: value for name, value in header.user_parameters.items() if name.startswith(("VENC_", "VelocityDir"))}
    stated = ", ".join(f"{quoted(name)} = {quoted(value)}" for name, value in known.items())
    yield f"In the header: {stated or 'no VENC'}"


def _readout_lines(heads: list[np.ndarray], context: Context) -> Iterator[str]:
    if heads and len(head := joined_heads(heads)):
        samples, coils = (_joined(np.unique(head[name]), " or ") for name in ("number_of_samples", "active_channels"))
        yield f"Readouts: {len(head)}, of {samples} samples and {coils} coils"
        counters = {name: head["idx"][name] for name in head["idx"].dtype.names or () if name != "user"}
        ranges = [f"{name} {values.min()}-{values.max()}" for name, values in counters.items() if values.any()]
        yield f"Counters: {', '.join(ranges) or 'all 0'}"
    yield f"Skipped: {', '.join(f'{count} {kind}' for kind, count in (+context.skipped).items()) or 'nothing'}"


def _series_lines(scan: Scan, context: Context, missing: list[str]) -> Iterator[str]:
    acquired, sampling, geometry = scan.acquired, scan.sampling, scan.acquired.geometry
    name = "".join(f", {counter} {value}" for counter, value in acquired.series.items())
    yield f"Series{name}: (V, T, Z, Y, X) = {(*sampling.shape, len(scan.samples))}, R = {sampling.rate:.2f}"
    yield f"  R of each frame: {_joined(sampling.frame_rates, ' ', 3)}"
    yield f"  Frame times (ms): {_joined(acquired.times_ms.round(), ' ', 6)}"
    yield f"  Voxel {_joined(geometry.voxel_mm, ' x ')} mm, centre at LPS ({_joined(geometry.centre_mm)}) mm"
    if acquired.has_orientation:
        named = zip(("Read", "phase", "slice"), geometry.axes.round(3), strict=True)
        yield f"  {', '.join(f'{axis} ({_joined(vector)})' for axis, vector in named)}"
    problems = []
    try:
        axes = geometry.axes if acquired.has_orientation else None
        encoding = stated_encoding(context.header, context.settings, sampling.shape[0], axes, context.warnings.append)
        velocity = (
            f"VENC {_joined(encoding.venc_cm_s)} cm/s along {','.join(encoding.directions)}, {context.settings.scheme}"
        )
        yield f"  {velocity if encoding.directions else 'No velocity encoding'}"
    except FlowError as error:
        problems.append(str(error))
    if scan.maps is None and not has_calibration(sampling):
        problems.append("there are no usable reference lines for coil maps; supply them with --coil-maps")
    missing += [problem for problem in problems if problem not in missing]
