"""PyTorch models, each written once for training and export.

A method is a module of this package. It defines ``Model``, a ``Method`` whose keyword arguments are the recipe's
``architecture``.
"""

import pkgutil
from importlib import import_module
from typing import Any

from flowinfer.runtime.errors import explained, unknown_name
from flowinfer.runtime.system.keywords import checked_keywords
from flowinfer.train.unrolling.method import Method


def build_model(method: str, architecture: dict[str, Any]) -> Method:
    methods = [module.name for module in pkgutil.iter_modules(__path__)]
    if method not in methods:
        raise unknown_name("method", method, methods)
    with explained(f"the architecture does not fit the method '{method}'", TypeError):
        model_class = import_module(f"{__name__}.{method}").Model
        return model_class(**checked_keywords(model_class.__init__, architecture))
