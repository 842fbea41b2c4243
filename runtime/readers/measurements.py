"""Pick the scan from a file of several measurements, such as an adjustment scan and then the flow scan."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import ismrmrd

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA, RawScan, Readouts
from flowinfer.runtime.errors import FlowError


def noise_readouts(scan: RawScan) -> Iterator[Readouts]:
    for block in scan.blocks:
        if len(noise := block.where(block.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT))):
            yield noise


def choose_measurement(measurements: Iterable[RawScan], number: int | None) -> RawScan:
    """Measurement ``number``, counted from 1; by default the one with flow, or else the last with images. It is given
    the noise readouts of those before it.

    Unless ``measurements`` is a list, each can be read only until the next is taken.
    """
    remaining, noise = iter(measurements), list[Readouts]()
    fallback: RawScan | None = None
    count = 0
    for count, each in enumerate(remaining, 1):
        scan, has_images = _peeked(each)
        if count == number or (number is None and has_images and Header(scan.header_xml).states_flow):
            if fallback:
                noise += noise_readouts(fallback)
            later = _refuse_second_flow_scan(remaining if number is None else iter(()), count)
            if isinstance(measurements, list):
                list(later)
            return replace(scan, blocks=chain(noise, scan.blocks, later))
        if fallback and not has_images:
            noise += noise_readouts(scan)
            continue
        if fallback:
            noise += noise_readouts(fallback)
        fallback = scan if isinstance(measurements, list) else replace(scan, blocks=list(scan.blocks))
    if fallback is None:
        raise FlowError("the MRD stream holds no measurement")
    if number is not None:
        raise FlowError(f"there is no measurement {number}; the file holds {count}")
    return replace(fallback, blocks=chain(noise, fallback.blocks))


def _peeked(scan: RawScan) -> tuple[RawScan, bool]:
    """The scan, still whole, and whether it holds image data. A noise measurement may have the flow scan's header."""
    blocks, seen = iter(scan.blocks), []
    for block in blocks:
        seen.append(block)
        if not block.flagged(*NOT_IMAGE_DATA).all():
            return replace(scan, blocks=chain(seen, blocks)), True
    return replace(scan, blocks=seen), False


def _refuse_second_flow_scan(later: Iterator[RawScan], first: int) -> Iterator[Readouts]:
    for number, scan in enumerate(later, first + 1):
        if Header(scan.header_xml).states_flow and _peeked(scan)[1]:
            raise FlowError(f"measurements {first} and {number} are both flow scans; choose with --measurement N")
    yield from ()
