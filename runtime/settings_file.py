"""A site's protocol, saved as TOML."""

import tomllib
from pathlib import Path
from typing import Any

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.settings import Settings, setting_name

FORMAT_VERSION = 1


def read_settings_file(path: str | Path) -> tuple[dict[str, Any], Any]:
    """The settings that it states, checked and with files relative to it; and its output formats, or None."""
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
        settings = Settings().updated(values).relative_to(path.parent)
    except FlowError as error:
        raise FlowError(f"in {path}: {error}") from error
    return {name: getattr(settings, name) for name in values}, formats
