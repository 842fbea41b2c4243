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
    """Return measurement ``number``, counted from 1, with the noise readouts of those before it.

    By default it is the one with flow, or else the last with images. Measurements in a list can be read in any order.
    Those of a stream can each be read only until the next is taken.
    """
    if isinstance(measurements, list) and len(measurements) == 1 and number in (None, 1):
        return measurements[0]
    is_stream = not isinstance(measurements, list)
    remaining = iter(measurements)
    noise: list[Readouts] = []
    fallback: RawScan | None = None
    count = 0
    for count, measurement in enumerate(remaining, 1):
        scan, has_images = _peeked(measurement)
        is_chosen = count == number if number else has_images and Header(scan.header_xml).states_flow
        if fallback and not is_chosen and not has_images:
            noise += noise_readouts(scan)
            continue
        if fallback:  # This measurement takes its place.
            noise += noise_readouts(fallback)
        if is_chosen:
            rest = () if number else _refuse_second_flow_scan(remaining, count)
            # What follows in a stream can be checked only after the scan has been read; a list is checked at once.
            return replace(scan, blocks=chain(noise, scan.blocks, rest if is_stream else list(rest)))
        fallback = replace(scan, blocks=list(scan.blocks)) if is_stream else scan
    if fallback is None:
        raise FlowError("the MRD stream holds no measurement")
    if number is not None:
        raise FlowError(f"there is no measurement {number}; the file holds {count}")
    return replace(fallback, blocks=chain(noise, fallback.blocks))


def _peeked(scan: RawScan) -> tuple[RawScan, bool]:
    """Return the scan, still whole, and whether it holds image data: a noise scan may have the flow scan's header."""
    blocks, seen = iter(scan.blocks), []
    for block in blocks:
        seen.append(block)
        if not block.flagged(*NOT_IMAGE_DATA).all():
            return replace(scan, blocks=chain(seen, blocks)), True
    return replace(scan, blocks=seen), False


def _refuse_second_flow_scan(later: Iterator[RawScan], first: int) -> Iterator[Readouts]:
    """Yield no readouts. This is a generator so that the check can wait at the end of a scan's blocks."""
    for number, scan in enumerate(later, first + 1):
        if Header(scan.header_xml).states_flow:
            _, has_images = _peeked(scan)
            if has_images:
                raise FlowError(f"measurements {first} and {number} are both flow scans; choose with --measurement N")
    yield from ()
