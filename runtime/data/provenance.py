"""The record of where a result came from. It holds no file name or header text, as either may name the patient."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA, Readouts
from flowinfer.runtime.data.records import Record

SCAN_ID = r"\d{8}-\d{6}-[0-9a-f]{6}"
HASHED_READOUTS = 64
"""The noise in this many readouts tells a scan from every other."""


class SourceRecord(Record):
    """The raw data that a result was made from."""

    kind: str
    """This is ``file``, ``stream``, ``server`` or ``memory``."""
    file_bytes: int | None = None
    file_sha256: str | None = None
    """This is what ``sha256sum`` prints for the file."""
    samples_sha256: str
    """The hash of the first image readouts, which stays the same in a converted or anonymised copy."""
    measurement_uid: int
    """The scanner's number for the measurement, which a Siemens file name holds as its MID."""


class GadgetRecord(Record):
    name: str
    package: str | None = None
    """The distribution and version that a site's own gadget came from."""
    properties: dict[str, bool | int | float | str] | None = None
    """Numbers and switches are stated. Other values, which may be paths, are only marked as given."""


class ChainRecord(Record):
    name: str
    gadgets: tuple[GadgetRecord, ...]


class Provenance(Record):
    """Which program made a result, from what, and what it was told. Release 0.1.0 recorded only the first two."""

    flowinfer_version: str
    settings: dict[str, Any]
    setting_origins: dict[str, str] | None = None
    """Where each setting that was not left at its default came from."""
    scan_id: str | None = None
    """The scan's id in the server's log, if it came through a server."""
    source: SourceRecord | None = None
    chain: ChainRecord | None = None
    acquisition_type: str | None = None
    """This is ``2D`` or ``3D``."""
    series_number: int | None = None
    """This counts the series of one scan, from 0."""


def new_scan_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@dataclass
class Trace:
    """What is learnt of a scan's source while its readouts pass."""

    kind: str = "memory"
    path: Path | None = None
    scan_id: str | None = None
    _readouts: list[bytes] = field(default_factory=list, init=False, repr=False)
    _measurement_uid: int = field(default=0, init=False, repr=False)

    @classmethod
    def of_file(cls, path: Path) -> "Trace":
        """A scan that the server has kept is named by its id."""
        if not path.is_file():  # A pipe cannot be read again for its hash.
            return cls("stream")
        return cls("file", path, path.stem if re.fullmatch(SCAN_ID, path.stem) else None)

    @property
    def has_enough(self) -> bool:
        return len(self._readouts) == HASHED_READOUTS

    def watched(self, blocks: Iterable[Readouts]) -> Iterator[Readouts]:
        """Hand the blocks on, and note the first image readouts that are more than zeros."""
        for block in blocks:
            if not self.has_enough:
                images = block.where(~block.flagged(*NOT_IMAGE_DATA) & block.data.any((1, 2)))
                if len(images):
                    self._measurement_uid = int(images.head["measurement_uid"][0])
                wanted = images.data[: HASHED_READOUTS - len(self._readouts)]
                self._readouts += [hashlib.sha256(samples.tobytes()).digest() for samples in wanted]
            yield block

    @property
    def samples_sha256(self) -> str:
        return hashlib.sha256(b"".join(self._readouts)).hexdigest()

    @cached_property
    def source(self) -> SourceRecord:
        record = SourceRecord(kind=self.kind, samples_sha256=self.samples_sha256, measurement_uid=self._measurement_uid)
        if self.path is None:
            return record
        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                return record.changed(file_bytes=file.tell(), file_sha256=digest)
        except OSError:  # A file that was moved during the solve must not cost the result.
            return record
