"""Who may change an array.

A writable array belongs to the step that was handed it, which may reuse its memory. Once a site's gadget has yielded an
item, the chain passes its arrays on as read-only views, since the gadget may have kept them. A step therefore calls
``owned`` before it writes. That costs nothing in the standard chain, and one copy after a gadget.
"""

import contextlib
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from flowinfer.runtime.data.series import Images


def owned(array: np.ndarray) -> np.ndarray:
    """Return an array with these values that the caller may change: this one if nobody has kept it, or else a copy."""
    return array if array.flags.writeable else array.copy()


def shared(item: Any) -> Any:
    """Return an item with read-only views of the arrays of ``item``."""
    return _with_views(item, lambda view: view.setflags(write=False))


def released(item: Any) -> Any:
    """Undo ``shared`` for the caller of a chain, who owns the results once the last gadget has finished."""

    def make_writable(view: np.ndarray) -> None:
        with contextlib.suppress(ValueError):  # A gadget's own array may be read-only for good.
            view.setflags(write=True)

    return _with_views(item, make_writable)


def _with_views(item: Any, set_flags: Callable[[np.ndarray], None]) -> Any:
    changes = {}
    for entry in fields(item):
        value = getattr(item, entry.name)
        if isinstance(value, np.ndarray):
            changes[entry.name] = value.view()
            set_flags(changes[entry.name])
        elif isinstance(value, Images):
            changes[entry.name] = _with_views(value, set_flags)
    return replace(item, **changes)
