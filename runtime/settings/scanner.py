"""Settings that come over the network or travel with a scan, mixed with parameters that are not ours."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from flowinfer.runtime.errors import MAX_QUOTED, FlowError, quoted, unknown_name
from flowinfer.runtime.settings import FILE_SETTINGS, SETTING_NAMES, installed_models, setting_name

MISSPELLING_SIMILARITY = 0.75
"""By difflib's measure, this takes ``vnec`` for ``venc``, and leaves ``version`` alone."""


def settings_among(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that are settings, unparsed. An empty one counts as not given."""
    values: dict[str, Any] = {}
    for written, value in parameters.items():
        name = setting_name(written)
        if name not in SETTING_NAMES or value is None or not str(value).strip():
            continue
        if values.setdefault(name, value) != value:
            raise FlowError(f"the scan's parameters state {name} twice, with different values")
    return values


def require_no_files(values: Mapping[str, Any]) -> None:
    """A peer or a scan must not make us open files of its choice."""
    if named := values.keys() & FILE_SETTINGS:
        raise FlowError(f"a scan's parameters cannot name a file, as {min(named).replace('_', ' ')} would")
    if "model" in values and str(values["model"]).strip().lower() not in installed_models():
        raise unknown_name("model", str(values["model"]), installed_models())


def misspelt_settings(names: Iterable[str]) -> list[str]:
    """Warn of each name that is close to a setting's. Scanners send other parameters too, so none is an error."""
    return [
        f"the parameter {quoted(name)} was ignored; did you mean '{nearest}'?"
        for name in names
        if setting_name(name) not in SETTING_NAMES
        for nearest in difflib.get_close_matches(
            name.lower()[:MAX_QUOTED], SETTING_NAMES, n=1, cutoff=MISSPELLING_SIMILARITY
        )
    ]
