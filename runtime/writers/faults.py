"""How a fault in writing is told, without costing what did work."""

from flowinfer.runtime.errors import FlowError


class MissingFormatsError(FlowError):
    """Some formats could not be written. The others are in place."""


def explanation(error: Exception) -> str:
    """Return our own errors' text, and only the type of others, whose text may hold anything."""
    return str(error) if isinstance(error, FlowError) else f"an internal error occurred ({type(error).__name__})"
