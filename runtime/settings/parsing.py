"""Check what users write against the types of ``Settings``, with pydantic."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from flowinfer.runtime.errors import FlowError, explained, quoted, unknown_name
from flowinfer.runtime.settings import FIELDS


def parse_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``values`` that are not None, each as its setting's type."""
    for name in values:
        if name not in FIELDS:
            raise unknown_name("setting", name, FIELDS)
    return {name: _parse(name, value) for name, value in values.items() if value is not None}


def _parse(name: str, value: Any) -> Any:
    with explained(f"bad value for {name}", TypeError, ValueError):
        tidied = FIELDS[name].metadata["tidy"](value)
    try:
        return _adapter(name).validate_python(tidied)
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"] == "literal_error":
        raise unknown_name(name.replace("_", " "), str(value), map(str, get_args(FIELDS[name].type)))
    expected = "write on or off" if FIELDS[name].type is bool else problem["msg"]
    raise FlowError(f"bad value {quoted(value)} for {name}: {expected}")


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    entry = FIELDS[name]
    annotation: Any = Annotated[entry.type, Field(**entry.metadata["bounds"])]
    return TypeAdapter(annotation)
