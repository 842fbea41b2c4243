"""Checkpoints of earlier formats, as today's."""

from typing import Any

from flowinfer.runtime.engines.contract import PreparationConstants

FORMAT_VERSION = 2


def version_1_architecture(method: str, architecture: dict[str, Any]) -> dict[str, Any]:
    """``architecture`` with the choices spelled out that version 1 took by default, where today's defaults differ."""
    if method == "clear":
        return {"spline": "cubic"} | architecture
    if method == "cmag" and architecture.get("splitting") == "pgd":
        return {"steps": 10} | architecture
    return architecture


def migrated(contents: dict[str, Any]) -> dict[str, Any]:
    """The ``contents`` of a checkpoint of any version up to today's, such that its model gives the same images."""
    if contents["format_version"] > 1:
        return contents
    recipe = contents["recipe"]
    architecture = version_1_architecture(recipe["method"], recipe["architecture"])
    recipe = recipe | {"architecture": architecture, "preparation": PreparationConstants().model_dump()}
    return contents | {"format_version": FORMAT_VERSION, "recipe": recipe}
