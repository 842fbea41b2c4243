"""PyTorch models, each written once for training and export.

A method is a module of this package. It defines ``Model``, whose keyword arguments are the recipe's ``architecture``.
"""

import pkgutil
from importlib import import_module
from typing import Any

from torch import nn

from flowinfer.runtime.errors import explained, unknown_name


def build_model(method: str, architecture: dict[str, Any]) -> nn.Module:
    methods = [module.name for module in pkgutil.iter_modules(__path__)]
    if method not in methods:
        raise unknown_name("method", method, methods)
    with explained(f"the architecture does not fit the method '{method}'", TypeError):
        return import_module(f"{__name__}.{method}").Model(**architecture)
