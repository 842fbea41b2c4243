"""The messages of the MRD v1 streaming protocol: a 16-bit id, then a body whose layout depends on the id."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import IO

import numpy as np
from ismrmrd.hdf5 import acquisition_header_dtype, image_header_dtype, waveform_header_dtype

from flowinfer.runtime.data.readouts import COMPRESSED, COMPRESSED_REFUSAL
from flowinfer.runtime.errors import FlowError

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_TEXT_BYTES = 4 * 2**20
ITEM_BYTES = {1: 2, 2: 2, 3: 4, 4: 4, 5: 4, 6: 8, 7: 8, 8: 16}
"""The size of one value of each ISMRMRD data type."""
CONFIG_NAME_BYTES = 1024
MAX_ARRAY_RANK = 16


class Kind(IntEnum):
    CONFIG_FILE = 1
    CONFIG_TEXT = 2
    HEADER = 3
    CLOSE = 4
    TEXT = 5
    QUERY = 6
    RESPONSE = 7
    ERROR = 8
    ACQUISITION = 1008
    IMAGE = 1022
    WAVEFORM = 1026
    NDARRAY = 1030


TEXT_PREFIX = {
    Kind.CONFIG_TEXT: struct.Struct("<I"),
    Kind.HEADER: struct.Struct("<I"),
    Kind.TEXT: struct.Struct("<I"),
    Kind.QUERY: struct.Struct("<QQQ"),
    Kind.RESPONSE: struct.Struct("<QQ"),
    Kind.ERROR: struct.Struct("<Q"),
}
"""The numbers in front of each kind of text; the last is its length."""


class StreamError(FlowError):
    """The stream cannot be read any further."""


@dataclass(frozen=True, slots=True)
class Message:
    kind: Kind
    body: bytes = b""

    @classmethod
    def of_text(cls, kind: Kind, text: str | bytes, *numbers: int) -> "Message":
        encoded = text.encode(errors="replace") if isinstance(text, str) else text
        if kind is Kind.CONFIG_FILE:
            return cls(kind, encoded[: CONFIG_NAME_BYTES - 1].ljust(CONFIG_NAME_BYTES, b"\0"))
        return cls(kind, TEXT_PREFIX[kind].pack(*numbers, len(encoded)) + encoded)

    @property
    def text(self) -> bytes:
        start = 0 if self.kind is Kind.CONFIG_FILE else TEXT_PREFIX[self.kind].size
        return self.body[start:].partition(b"\0")[0]

    def __bytes__(self) -> bytes:
        return self.kind.to_bytes(2, "little") + self.body


CLOSE = Message(Kind.CLOSE)


def read_messages(stream: IO[bytes]) -> Iterator[Message]:
    """Yield the messages before CLOSE. ``stream`` is buffered, so a short read means that it has ended."""
    while True:
        number = int.from_bytes(_read(stream, 2), "little")
        try:
            kind = Kind(number)
        except ValueError:
            raise StreamError(f"unknown message id {number}: this is not MRD v1 raw data, or it is damaged") from None
        if kind is Kind.CLOSE:
            return
        yield Message(kind, _read_body(kind, stream))


def _read(stream: IO[bytes], size: int, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    if size > limit:
        raise StreamError(f"a message announces {size:,} bytes; the limit is {limit:,}")
    if len(data := stream.read(size)) < size:
        raise StreamError("the MRD stream is cut short: it ends before its CLOSE message; copy or send it again")
    return data


def _read_body(kind: Kind, stream: IO[bytes]) -> bytes:
    if kind is Kind.CONFIG_FILE:
        return _read(stream, CONFIG_NAME_BYTES)
    if prefix := TEXT_PREFIX.get(kind):
        start = _read(stream, prefix.size)
        return start + _read(stream, prefix.unpack(start)[-1], MAX_TEXT_BYTES)
    if kind is Kind.ACQUISITION:
        start, head = _read_head(stream, acquisition_header_dtype)
        if head["flags"] & COMPRESSED:  # Their body has another layout.
            raise StreamError(COMPRESSED_REFUSAL)
        # Each sample has a float32 for each dimension of its trajectory, and a complex64 for each coil.
        sample_bytes = 4 * int(head["trajectory_dimensions"]) + 8 * int(head["active_channels"])
        size = int(head["number_of_samples"]) * sample_bytes
    elif kind is Kind.WAVEFORM:
        start, head = _read_head(stream, waveform_header_dtype)
        size = 4 * int(head["number_of_samples"]) * int(head["channels"])  # The values are uint32.
    elif kind is Kind.IMAGE:
        start, head = _read_head(stream, image_header_dtype)
        attributes_length = _read(stream, 8)
        start += attributes_length
        pixels = math.prod(head["matrix_size"].tolist()) * int(head["channels"])
        size = int.from_bytes(attributes_length, "little") + pixels * _item_bytes(int(head["data_type"]))
    else:  # An array starts with its data type, version and rank.
        start = _read(stream, 6)
        data_type, _, rank = struct.unpack("<HHH", start)
        shape = _read(stream, 8 * rank, limit=8 * MAX_ARRAY_RANK)
        start += shape
        size = math.prod(struct.unpack(f"<{rank}Q", shape)) * _item_bytes(data_type)
    return start + _read(stream, size)


def _read_head(stream: IO[bytes], dtype: np.dtype) -> tuple[bytes, np.void]:
    data = _read(stream, dtype.itemsize)
    return data, np.frombuffer(data, dtype)[0]


def _item_bytes(data_type: int) -> int:
    if data_type not in ITEM_BYTES:
        raise StreamError(f"a message has the unknown data type {data_type}; the stream is damaged")
    return ITEM_BYTES[data_type]
