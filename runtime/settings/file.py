"""A site's protocol, saved as TOML."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.settings import Origin, Settings, setting_name

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SettingsFile:
    settings: Settings = field(default_factory=Settings)
    formats: Any = None
    """The output formats for ``flow-infer`` as they are written, if the file states any."""


def read_settings_file(path: str | Path | None) -> SettingsFile:
    """Read and check a settings file. Files that it names are relative to it. Without a path, nothing is stated."""
    if not path:
        return SettingsFile()
    path = Path(path)
    with explained(f"cannot read the settings {path}", OSError, UnicodeError):
        text = path.read_text("utf-8-sig")
    with explained(f'{path} is not TOML (write text in quotes, as in directions = "read,phase,slice")', ValueError):
        written = tomllib.loads(text)
    values = {setting_name(name.lower()): value for name, value in written.items()}
    if len(values) < len(written):
        raise FlowError(f"{path} states a setting twice")
    if str(values.pop("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise FlowError(f"{path} is not of format version {FORMAT_VERSION}; upgrade flowinfer to read it")
    formats = values.pop("format", None)
    try:
        settings = Settings().updated(values, Origin.SETTINGS_FILE)
    except FlowError as error:
        raise FlowError(f"in {path}: {error}") from error
    return SettingsFile(settings.relative_to(path.absolute().parent), formats)
