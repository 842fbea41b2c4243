"""Which of several statements of a setting wins. Every entry point goes through ``merge_settings``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import Origin, Settings, parse_directions, parse_venc
from flowinfer.runtime.settings.scanner import require_no_files, settings_among


@dataclass(frozen=True)
class Choices:
    """What users have stated apart from the chain and the scan."""

    settings_file: Settings = field(default_factory=Settings)
    peer: Mapping[str, Any] = field(default_factory=dict)
    """The properties of a peer's configuration, as it wrote them."""
    options: Settings = field(default_factory=Settings)
    """The options of a command, or the keywords of a function."""


def merge_settings(
    choices: Choices,
    chain: Settings | None = None,
    header: Header | None = None,
    message: Mapping[str, Any] | None = None,
) -> Settings:
    """Merge all statements in the order of ``Origin``, and remember where each value came from.

    ``message`` holds the parameters that followed the header. Only the winning value of a setting is checked, so an
    option can replace a bad value in a scan. Whether a value may overrule the header's velocity encoding is judged by
    ``sorting.stated_encoding``, once the number of encodings is known.
    """
    in_scan = settings_among(header.user_parameters if header else {}) | settings_among(message or {})
    statements = {
        Origin.HEADER: encoding_in_header(header) if header else {},
        Origin.SETTINGS_FILE: choices.settings_file.stated(),
        Origin.CHAIN: chain.stated() if chain else {},
        Origin.PEER: settings_among(choices.peer),
        Origin.SCAN: in_scan,
        Origin.OPTION: choices.options.stated(),
    }
    winners = {name: origin for origin, values in statements.items() for name in values}
    settings = Settings()
    for origin, values in statements.items():
        won = {name: value for name, value in values.items() if winners[name] is origin}
        if origin in (Origin.PEER, Origin.SCAN):
            require_no_files(won)
            settings = settings.updated(won, origin)
        else:
            settings = settings.with_parsed(won, origin)
    return settings


def encoding_in_header(header: Header) -> dict[str, tuple[Any, ...]]:
    """Return the header's VENCs and directions as settings, where it states usable ones.

    Unusable ones are no error yet, as a scan with one encoding does not need them.
    """
    values = {}
    for name in ("venc", "directions"):
        try:
            value = parsed_from_header(header, name)
        except FlowError:
            continue
        if value is not None:
            values[name] = value
    return values


def parsed_from_header(header: Header, name: str) -> tuple[Any, ...] | None:
    """Return the header's ``venc`` or ``directions``, or None if it states none. A bad value raises ``FlowError``."""
    if name == "directions":
        text = header.user_parameters.get("VelocityDirections")
        return parse_directions(text) if text else None
    texts: list[str] = []
    while text := header.venc_text(len(texts)):
        texts.append(text)
    if not texts:
        return None
    # Siemens scanners count in cm/s, so a VENC as low as that for cerebrospinal fluid is not in doubt there.
    return parse_venc([*texts, "cm/s"] if header.is_siemens else texts)
