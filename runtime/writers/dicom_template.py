"""The many DICOM files of a series, which differ in a few elements, with the rest encoded only once."""

import struct
from collections.abc import Collection, Mapping

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import Tag

PREAMBLE = bytes(128) + b"DICM"
META_LENGTH = struct.Struct("<HH2sHI")
"""The element (0002,0000), which states the length of the rest of its group."""
PIXEL_DATA_START = struct.Struct("<HH2s2xI")
"""The element (7FE0,0010), which comes last."""


class FileTemplate:
    """Files in explicit little-endian VR (DICOM PS3.5, 7.1.2, and PS3.10, 7.1). The ``varying`` elements are text."""

    def __init__(self, image: Dataset, varying: Collection[str]) -> None:
        self._meta, self._body = _Elements(), _Elements()
        fixed = {element.tag: element for element in (*image.file_meta, *image)}
        keywords = {Tag(tag_for_keyword(keyword) or 0): keyword for keyword in varying}
        for tag in sorted(fixed | keywords):
            elements = self._meta if tag.group == 2 else self._body
            if tag in keywords:
                elements.add_varying(keywords[tag], tag.group, tag.element, dictionary_VR(tag))
            else:
                buffer = DicomBytesIO()
                buffer.is_little_endian, buffer.is_implicit_VR = True, False
                write_data_element(buffer, fixed[tag], image.SpecificCharacterSet)
                elements.fixed[-1] += buffer.getvalue()

    def filled(self, texts: Mapping[str, str], pixels: bytes) -> bytes:
        """Return a whole file. The character set must be UTF-8."""
        meta = self._meta.filled(texts)
        meta_length = META_LENGTH.pack(0x0002, 0x0000, b"UL", 4, len(meta))
        pixel_start = PIXEL_DATA_START.pack(0x7FE0, 0x0010, b"OW", len(pixels))
        return b"".join((PREAMBLE, meta_length, meta, self._body.filled(texts), pixel_start, pixels))


class _Elements:
    """Runs of encoded elements, with one varying element between each two."""

    def __init__(self) -> None:
        self.fixed = [b""]
        self._varying: list[tuple[str, bytes]] = []

    def add_varying(self, keyword: str, group: int, element: int, representation: str) -> None:
        self.fixed[-1] += struct.pack("<HH2s", group, element, representation.encode())
        self.fixed.append(b"")
        self._varying.append((keyword, b"\0" if representation == "UI" else b" "))

    def filled(self, texts: Mapping[str, str]) -> bytes:
        parts = [self.fixed[0]]
        for (keyword, padding), following in zip(self._varying, self.fixed[1:], strict=True):
            value = texts[keyword].encode()
            if len(value) % 2:  # Every value has an even length.
                value += padding
            parts += (len(value).to_bytes(2, "little"), value, following)
        return b"".join(parts)
