"""The record of where a result came from."""

from typing import Any

from flowinfer.runtime.data.records import Record


class Provenance(Record):
    """Which program made a result, and what it was told."""

    flowinfer_version: str
    settings: dict[str, Any]
    setting_origins: dict[str, str] | None = None
    """Where each setting that was not left at its default came from."""
