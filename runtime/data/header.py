"""The parts of the ISMRMRD XML header that a reconstruction needs. Everything else is ignored."""

import math
from dataclasses import dataclass
from functools import cached_property
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from flowinfer.runtime.data.limits import MAX_MATRIX
from flowinfer.runtime.errors import FlowError, explained, quoted

LARGEST_NUMBER = 1e12
"""No field of a real header comes near this, and products of such numbers still fit a float."""
SMALLEST_FOV_MM = 1e-3


@dataclass(frozen=True)
class Space:
    matrix: tuple[int, ...]
    """The number of points along x, y and z."""
    fov_mm: tuple[float, ...]

    @property
    def voxel_mm(self) -> tuple[float, ...]:
        return tuple(fov / size for fov, size in zip(self.fov_mm, self.matrix, strict=True))


def parse_xml(text: bytes, what: str) -> Element:
    """Parse untrusted XML, refusing entities and DTDs."""
    try:
        with explained(f"{what} is not valid XML", ParseError, LookupError):
            return ElementTree.fromstring(text.lstrip(), forbid_dtd=True)
    except DefusedXmlException:
        raise FlowError(f"{what} declares a DTD or entities, which are not allowed") from None
    except ValueError as error:
        raise FlowError(f"{what} is not valid XML: {error}") from None


def _anywhere(path: str) -> str:
    """Return a form of ``path`` that matches in any namespace."""
    return "/".join("{*}" + name for name in path.split("/"))


def _text(element: Element, path: str) -> str:
    return element.findtext(_anywhere(path), "").strip()


def _number(text: str, what: str) -> float | None:
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) < LARGEST_NUMBER:
        raise FlowError(f"the header's {what} is {quoted(text)}, which is not a usable number")
    return value


class Header:
    """Fields are read on demand, so a noise measurement needs no valid encoding section."""

    def __init__(self, xml: bytes) -> None:
        # Some producers count a closing NUL into the text.
        text = xml.partition(b"\0")[0]
        # The Python library declares ASCII, whatever names are put in later.
        self._root = parse_xml(text.replace(b'encoding="ascii"', b'encoding="utf-8"', 1), "the ISMRMRD header")
        if self._root.tag.rpartition("}")[2] != "ismrmrdHeader":
            raise FlowError("the header's root element is not ismrmrdHeader, so this is not an ISMRMRD scan")

    def text(self, path: str) -> str:
        """Return the text of the first element at ``path``, such as ``encoding/trajectory``, or an empty one."""
        return _text(self._root, path)

    def texts(self, path: str) -> list[str]:
        """Return the text of every element at ``path``."""
        return [(element.text or "").strip() for element in self._root.findall(_anywhere(path))]

    def number(self, path: str) -> float | None:
        return _number(self.text(path), path)

    def spaces(self) -> tuple[Space, Space]:
        """Return the encodedSpace and the reconSpace."""
        encoded, recon = self._space("encodedSpace"), self._space("reconSpace")
        padded = tuple(round(fov / voxel) for fov, voxel in zip(encoded.fov_mm, recon.voxel_mm, strict=True))
        for matrix in (encoded.matrix, recon.matrix, padded):
            if any(size > limit for size, limit in zip(matrix, MAX_MATRIX, strict=True)):
                raise FlowError(
                    f"the header asks for a matrix of {matrix}; the limit is {MAX_MATRIX}, so check its sizes"
                )
        return encoded, recon

    def _space(self, name: str) -> Space:
        matrix, fov_mm = (
            [self.number(f"encoding/{name}/{part}/{axis}") or 0 for axis in "xyz"]
            for part in ("matrixSize", "fieldOfView_mm")
        )
        if min(matrix) < 1 or min(fov_mm) < SMALLEST_FOV_MM:
            raise FlowError(f"the header's {name} needs a positive matrixSize and fieldOfView_mm on each axis")
        # Philips' converter multiplies by a rounded oversampling factor, and writes 35.9996 for 36.
        return Space(tuple(map(round, matrix)), tuple(fov_mm))

    def limit(self, counter: str, part: str) -> int | None:
        """Return the ``minimum``, ``maximum`` or ``center`` of a counter."""
        value = self.number(f"encoding/encodingLimits/{counter}/{part}")
        return None if value is None else round(value)

    @cached_property
    def user_parameters(self) -> dict[str, str]:
        entries = self._root.findall(_anywhere("userParameters/*"))
        return {_text(entry, "name"): _text(entry, "value") for entry in entries}

    def user_number(self, name: str) -> float:
        """Return a user parameter as a number, which is 0 if it is absent or empty."""
        return _number(self.user_parameters.get(name, ""), name) or 0

    def venc_text(self, number: int) -> str:
        """Return the VENC of direction ``number`` as written. Converters write 0 where the scanner states none."""
        text = self.user_parameters.get(f"VENC_{number}", "")
        return text if text.strip("0.") else ""

    @property
    def vendor(self) -> str:
        return self.text("acquisitionSystemInformation/systemVendor")

    @property
    def is_siemens(self) -> bool:
        return "siemens" in self.vendor.lower()

    @property
    def is_philips(self) -> bool:
        return "philips" in self.vendor.lower()

    @property
    def states_flow(self) -> bool:
        """Whether it speaks of several encodings or of a VENC, as no adjustment scan does."""
        is_adjustment = self.text("measurementInformation/protocolName").lower().startswith("adj")
        has_encodings = any(self.limit(name, "maximum") for name in ("set", "contrast"))
        return not is_adjustment and (has_encodings or bool(self.venc_text(0)))

    @property
    def measurement_id(self) -> str:
        return self.text("measurementInformation/measurementID")

    @property
    def noise_measurement_id(self) -> str:
        """The separate noise measurement that this scan names; empty if there is none."""
        for entry in self._root.findall(_anywhere("measurementInformation/measurementDependency")):
            if _text(entry, "dependencyType").lower() == "noise":
                named = _text(entry, "measurementID")
                # A bare number replaces the last part of the scan's own ID.
                prefix, separator, _ = self.measurement_id.rpartition("_")
                return prefix + separator + named if named.isdigit() else named
        return ""
