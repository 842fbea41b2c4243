"""A scan as a sequence of MRD messages, in both directions."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
from ismrmrd.hdf5 import acquisition_header_dtype

from flowinfer.runtime.data.readouts import BLOCK_BYTES, BLOCK_READOUTS, RawScan, Readouts, blocks_of
from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.readers.mrd_messages import Kind, Message, read_messages

HEAD_BYTES = acquisition_header_dtype.itemsize
JSON_START = r"""[\["'\s]*\{"""
"""An object, or one that a sender has wrapped in a list or in quotes by mistake."""
JSON_EXAMPLE = '{"parameters": {"venc": 150}}'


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
    return RawScan(header_xml, _blocks(chain(first, messages), parameters), parameters)


def scans_in_stream(stream: io.BufferedReader) -> Iterator[RawScan]:
    """Yield the stream's measurements. Taking one skips what is left of the one before.

    A measurement starts at each header, whether or not a CLOSE ended the last.
    """

    def numbered() -> Iterator[tuple[int, Message]]:
        headers = 0
        while stream.peek(1):
            for message in read_messages(stream):
                if message.kind is Kind.HEADER:
                    headers += 1
                yield max(headers, 1), message  # What comes before the first header belongs to it.

    for _, group in groupby(numbered(), lambda pair: pair[0]):
        yield scan_from_messages(message for _, message in group)


def parameters_in(text: bytes) -> dict[str, Any]:
    """Return the parameters in a JSON message. Other text is a remark and holds none.

    They may stand under ``parameters``, in any letter case, or at the top level.
    """
    message = text.decode("utf-8-sig", errors="replace").strip()
    if not re.match(JSON_START, message):
        return {}
    with explained("the JSON parameter message is not valid", ValueError, RecursionError):
        content = json.loads(message, object_pairs_hook=_without_contradictions)
    if not isinstance(content, dict):
        raise FlowError(f"the JSON parameter message must be an object, such as {JSON_EXAMPLE}")
    entries: list[tuple[str, Any]] = []
    for name, value in content.items():
        if name.strip().lower() == "parameters":
            if not isinstance(value, dict):
                raise FlowError("'parameters' in the JSON message must be an object of names and values")
            entries += value.items()
        elif isinstance(value, dict):
            raise FlowError(f"the JSON message has the unknown section {quoted(name)}; write it like {JSON_EXAMPLE}")
        elif name != "version":  # OpenRecon states the version of the message's own format.
            entries.append((name, value))
    return _without_contradictions(entries)


def _without_contradictions(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in entries:
        if name in values and values[name] != value:
            raise FlowError(f"the JSON message gives {quoted(name)} two different values")
        values[name] = value
    return values


def _blocks(messages: Iterator[Message], parameters: dict[str, Any]) -> Iterator[Readouts]:
    bodies: list[bytes] = []
    size = 0
    for message in messages:
        if message.kind is Kind.HEADER:
            raise FlowError("the MRD stream has a second header; send each measurement on its own")
        if message.kind is Kind.TEXT and not parameters_in(message.text).items() <= parameters.items():
            raise FlowError("parameters came after the first readout, too late to apply; send them before the data")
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
    # A trajectory of float32 values lies between a readout's header and its samples.
    starts = HEAD_BYTES + 4 * head["number_of_samples"].astype(np.int64) * head["trajectory_dimensions"]
    values = [np.frombuffer(body, np.float32, offset=start) for body, start in zip(bodies, starts, strict=True)]
    return blocks_of(head, values)


def messages_from_scan(scan: RawScan) -> Iterator[Message]:
    """Yield the header, any parameters and the readouts, but neither a configuration nor CLOSE."""
    yield Message.of_text(Kind.HEADER, scan.header_xml)
    if scan.parameters:
        yield Message.of_text(Kind.TEXT, json.dumps({"parameters": scan.parameters}))
    for block in scan.blocks:
        if block.head["trajectory_dimensions"].any():
            raise FlowError("the readouts carry a trajectory; only Cartesian scans can be reconstructed")
        for head, data in zip(block.head, block.data, strict=True):
            yield Message(Kind.ACQUISITION, head.tobytes() + data.tobytes())
