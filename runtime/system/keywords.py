"""Values from a user's file as the keyword arguments of a function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowinfer.runtime.errors import FlowError, quoted, unknown_name


def checked_keywords(
    function: Callable[..., Any], values: Mapping[str, Any], kind: str = "option", also_valid: Iterable[str] = ()
) -> dict[str, Any]:
    """Return ``values`` converted to the annotated types of the keyword-only parameters of ``function``."""
    signature = inspect.signature(function, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY]
    types = {each.name: each.annotation for each in parameters}
    keywords = {}
    for name, value in values.items():
        if name not in types:
            raise unknown_name(kind, name, [*types, *also_valid])
        try:
            annotation = Any if types[name] is inspect.Parameter.empty else types[name]
            keywords[name] = TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            raise FlowError(f"bad value {quoted(value)} for {name}: {error.errors()[0]['msg']}") from None
    for each in parameters:
        if each.default is each.empty and each.name not in keywords:
            raise FlowError(f"the {kind} '{each.name}' is needed")
    return keywords
