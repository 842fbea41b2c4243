"""The one error that users are meant to see."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_QUOTED = 60
"""A message repeats at most this many characters of what a user or a peer wrote."""


class FlowError(Exception):
    """Input that cannot be used. The message is one line that names the cause and, where there is one, the remedy."""


def quoted(text: object) -> str:
    """Return text from a file or a peer in quotes, cut short and on one line."""
    return json.dumps(str(text)[:MAX_QUOTED])


def redacted(message: str) -> str:
    """Return ``message`` without what ``quoted`` put into it, which may be anything, a patient's name included."""
    return re.sub(r'"(?:[^"\\]|\\.)*"', '"..."', message)


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> FlowError:
    valid = sorted(valid)
    if not valid:
        return FlowError(f"unknown {kind} {quoted(name)}; there are none")
    nearest = difflib.get_close_matches(name[:MAX_QUOTED], valid, n=1, cutoff=0)[0]
    return FlowError(f"unknown {kind} {quoted(name)}; did you mean '{nearest}'? Valid: {', '.join(valid)}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def explained(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's errors of these ``kinds`` into a ``FlowError`` that starts with ``problem``."""
    try:
        yield
    except kinds as error:
        raise FlowError(f"{problem}: {getattr(error, 'strerror', None) or first_line(error)}") from error
