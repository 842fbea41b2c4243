"""A scan as a sequence of MRD messages, in both directions."""

import io
import json
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
from ismrmrd.hdf5 import acquisition_header_dtype

from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, RawScan, Readouts, blocks_of
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers.mrd_messages import Kind, Message, read_messages

HEAD_BYTES = acquisition_header_dtype.itemsize


def scan_from_messages(messages: Iterator[Message]) -> RawScan:
    """Read up to the first readout; the rest is read as the scan's blocks are taken."""
    header_xml: bytes | None = None
    parameters: dict[str, Any] = {}
    first = []
    for message in messages:
        if message.kind is Kind.ACQUISITION:
            first.append(message)
            break
        if message.kind is Kind.HEADER:
            header_xml = message.text
        elif message.kind is Kind.TEXT:
            parameters |= parameters_in(message.text)
    if header_xml is None:
        raise FlowError("the MRD stream has no header before its data")
    return RawScan(header_xml, _blocks(chain(first, messages)), parameters)


def scans_in_stream(stream: io.BufferedReader) -> Iterator[RawScan]:
    """A measurement starts at each header, whether or not a CLOSE ended the last. Taking one skips the rest of that."""

    def numbered() -> Iterator[tuple[int, Message]]:
        headers = 0
        while stream.peek(1):
            for message in read_messages(stream):
                headers += message.kind is Kind.HEADER
                yield max(headers, 1), message

    for _, group in groupby(numbered(), lambda pair: pair[0]):
        yield scan_from_messages(message for _, message in group)


def parameters_in(text: bytes) -> dict[str, Any]:
    """The parameters in a JSON message. Other text is a remark and holds none."""
    text = text.decode("utf-8-sig", errors="replace").strip().encode()
    if not text.startswith(b"{"):
        return {}
    with explained("the JSON parameter message is not valid", ValueError, RecursionError):
        parameters = json.loads(text).get("parameters", {})
    if not isinstance(parameters, dict):
        raise FlowError("'parameters' in the JSON message must be an object of names and values")
    return parameters


def _blocks(messages: Iterator[Message]) -> Iterator[Readouts]:
    bodies: list[bytes] = []
    size = 0
    for message in messages:
        if message.kind is Kind.HEADER:
            raise FlowError("the MRD stream has a second header; send each measurement on its own")
        if message.kind is not Kind.ACQUISITION:
            continue
        bodies.append(message.body)
        size += len(message.body)
        if len(bodies) == BLOCK_READOUTS or size > BLOCK_BYTES:
            yield from _decode(bodies)
            bodies, size = [], 0
    if bodies:
        yield from _decode(bodies)


def _decode(bodies: list[bytes]) -> Iterator[Readouts]:
    head = np.frombuffer(b"".join(body[:HEAD_BYTES] for body in bodies), acquisition_header_dtype)
    starts = HEAD_BYTES + 4 * head["number_of_samples"].astype(np.int64) * head["trajectory_dimensions"]
    values = [np.frombuffer(body, np.float32, offset=start) for body, start in zip(bodies, starts, strict=True)]
    return blocks_of(head, values)


def messages_from_scan(scan: RawScan) -> Iterator[Message]:
    """The header, any parameters and the readouts; neither a configuration nor CLOSE."""
    yield Message.of_text(Kind.HEADER, scan.header_xml)
    if scan.parameters:
        yield Message.of_text(Kind.TEXT, json.dumps({"parameters": scan.parameters}))
    for block in scan.blocks:
        if block.head["trajectory_dimensions"].any():
            raise FlowError("the readouts carry a trajectory; only Cartesian scans can be reconstructed")
        for head, data in zip(block.head, block.data, strict=True):
            yield Message(Kind.ACQUISITION, head.tobytes() + data.tobytes())
