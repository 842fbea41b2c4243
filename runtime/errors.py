"""The one error that users are meant to see."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_QUOTED = 60
"""A message repeats at most this many characters of what a user or a peer wrote."""
GADGET_NOTE = "in the gadget "


class FlowError(Exception):
    """Input that cannot be used. The message is one line that names the cause and, where there is one, the remedy."""


def quoted(text: object) -> str:
    """Return text from a file or a peer in quotes, cut short and on one line."""
    return json.dumps(str(text)[:MAX_QUOTED])


def redacted(message: str, texts: Iterable[str] = ()) -> str:
    """Return ``message`` without ``texts`` and what ``quoted`` put into it, which may be a patient's name."""
    for text in texts:
        message = message.replace(f": {text}", "")
    return re.sub(r'"(?:[^"\\]|\\.)*"', '"..."', message)


def library_texts(error: BaseException) -> list[str]:
    """Return what libraries said in the errors that led to this one. They may repeat their input without quotes."""
    texts = []
    while cause := error.__cause__ or error.__context__:
        if not isinstance(cause, FlowError | OSError):
            texts.append(first_line(cause))
        error = cause
    return texts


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


@contextmanager
def blaming(gadget: str) -> Iterator[None]:
    """Note on an unforeseen error which gadget raised it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, FlowError):
            error.add_note(f"{GADGET_NOTE}{gadget}")
        raise


def unforeseen(error: Exception) -> str:
    """Name an unforeseen error's kind and gadget. Its text is left out, as that may hold patient details."""
    gadgets = [note for note in getattr(error, "__notes__", ()) if note.startswith(GADGET_NOTE)]
    return " ".join([type(error).__name__, *gadgets[:1]])
