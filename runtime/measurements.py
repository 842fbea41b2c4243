"""Pick the scan from a file of several measurements, such as an adjustment scan and then the flow scan."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import ismrmrd

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.header import Header
from flowinfer.runtime.readouts import RawScan, Readouts


def noise_readouts(scan: RawScan) -> Iterator[Readouts]:
    for block in scan.blocks:
        if len(noise := block.where(block.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT))):
            yield noise


def choose_measurement(measurements: Iterable[RawScan], number: int | None) -> RawScan:
    """Measurement ``number``, counted from 1; by default the one with flow, or else the last. It is given the noise
    readouts of those before it.

    Unless ``measurements`` is a list, each can be read only until the next is taken.
    """
    remaining, noise = iter(measurements), list[Readouts]()
    last: RawScan | None = None
    count = 0
    for count, scan in enumerate(remaining, 1):
        if last:
            noise += noise_readouts(last)
        if count == number or (number is None and Header(scan.header_xml).states_flow):
            later = _refuse_second_flow_scan(remaining if number is None else iter(()), count)
            if isinstance(measurements, list):
                list(later)
            return replace(scan, blocks=chain(noise, scan.blocks, later))
        last = scan if isinstance(measurements, list) else replace(scan, blocks=list(scan.blocks))
    if last is None:
        raise FlowError("the MRD stream holds no measurement")
    if number is not None:
        raise FlowError(f"there is no measurement {number}; the file holds {count}")
    return replace(last, blocks=chain(noise, last.blocks))


def _refuse_second_flow_scan(later: Iterator[RawScan], first: int) -> Iterator[Readouts]:
    for number, scan in enumerate(later, first + 1):
        if Header(scan.header_xml).states_flow:
            raise FlowError(f"measurements {first} and {number} are both flow scans; choose with --measurement N")
    yield from ()
