"""PyTorch models, each written once for training and export.

A method is a subclass of ``Method`` whose keyword-only arguments are the recipe's ``architecture``. Ours are the
classes called ``Model`` in the modules of this package. Another package adds its own through an entry point.
"""

import pkgutil
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from flowinfer.runtime.errors import FlowError, explained, unknown_name
from flowinfer.runtime.system.keywords import checked_keywords
from flowinfer.train.unrolling.method import Method

ENTRY_POINT_GROUP = "flowinfer.methods"


def build_model(method: str, architecture: dict[str, Any]) -> Method:
    """A model of this ``method`` with random weights."""
    model_class = _find_method(method)
    with explained(f"the architecture does not fit the method '{method}'", TypeError):
        model = model_class(**checked_keywords(model_class.__init__, architecture))
    if not hasattr(model, "bytes_per_voxel_frame"):
        raise FlowError(f"the method '{method}' must state its working memory as bytes_per_voxel_frame")
    return model


def _find_method(name: str) -> type[Method]:
    ours = [module.name for module in pkgutil.iter_modules(__path__)]
    if name in ours:
        return import_module(f"{__name__}.{name}").Model
    added = entry_points(group=ENTRY_POINT_GROUP)
    if name not in added.names:
        raise FlowError(f"{unknown_name('method', name, [*ours, *added.names])}. Another needs its package installed")
    with explained(f"the method '{name}' cannot be loaded", Exception):
        model_class = added[name].load()
    if not (isinstance(model_class, type) and issubclass(model_class, Method)):
        raise FlowError(f"the method '{name}' must be a subclass of {Method.__module__}.Method")
    return model_class
