"""Where a run begins: from its own checkpoint, from another model, or from random weights."""

from dataclasses import replace
from pathlib import Path

import torch

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.train.checkpoints.checkpoint import Checkpoint, load_checkpoint
from flowinfer.train.checkpoints.migrations import version_1_architecture
from flowinfer.train.fitting.extension import changed_past, extended
from flowinfer.train.models import build_model
from flowinfer.train.recipe import DATA_KEYS, Recipe

INHERITED_KEYS = {"method", "architecture", "scaling", "preparation", "loss", "caution"}
CURRICULUM_ENDINGS = ("_from_step", "ramp_steps")
"""Loss options with these endings bring a term in gradually, which a trained model no longer needs."""
PLANES_WITH_CONTEXT = 3
"""A model that looks along the readout needs tiles this wide, so that one plane has both neighbours."""


def first_checkpoint(recipe: Recipe, path: Path, steps: int | None = None) -> Checkpoint:
    """Where training into ``path`` begins, with ``steps`` in all if that is given.

    The result's recipe is what has run and will run. Its ``progress["plan"]`` is the recipe as it was asked for, which
    differs once a run has been extended.
    """
    origin = path if path.exists() else recipe.start_from
    source = load_checkpoint(origin) if origin else None
    if source and not recipe.method:
        recipe = _inheriting(recipe, source)
    elif source and path.exists():
        # A run that version 1 began keeps that version's defaults.
        if "preparation" not in recipe.model_fields_set:
            recipe = recipe.model_copy(update={"preparation": source.recipe.preparation})
        as_begun = version_1_architecture(recipe.method, recipe.architecture)
        if as_begun == source.recipe.architecture:
            recipe = recipe.model_copy(update={"architecture": as_begun})
    plan = recipe.shortened(steps) if steps else recipe
    checkpoint = _carried_on(source, recipe, plan, path) if source and path.exists() else _new(plan, source)
    return replace(checkpoint, progress=checkpoint.progress | {"plan": plan.without_paths().model_dump(mode="json")})


def _inheriting(recipe: Recipe, source: Checkpoint) -> Recipe:
    inherited = {name: getattr(source.recipe, name) for name in INHERITED_KEYS}
    loss = {name: value for name, value in inherited["loss"].items() if not name.endswith(CURRICULUM_ENDINGS)}
    planes = PLANES_WITH_CONTEXT if source.model.readout_halo else 1
    phases = [phase.model_copy(update={"readout": max(phase.readout, planes)}) for phase in recipe.phases]
    return recipe.model_copy(update=inherited | {"loss": loss | recipe.loss, "phases": phases})


def _carried_on(stored: Checkpoint, recipe: Recipe, plan: Recipe, path: Path) -> Checkpoint:
    earlier_plan = Recipe.model_validate(stored.progress.get("plan", stored.recipe))
    if plan.without_paths() in (earlier_plan, stored.recipe):
        return replace(stored, recipe=stored.recipe.model_copy(update=plan.model_dump(include={"reading", *DATA_KEYS})))
    if key := changed_past(earlier_plan, recipe.without_paths(), plan.without_paths(), stored.step):
        raise FlowError(
            f"{path} was trained with another recipe or other data: '{key}' differs, and {stored.step} steps have run "
            "with it; choose another place with -o"
        )
    if plan.steps < stored.step:
        raise FlowError(f"{path} has already had {stored.step} steps, which is more than {plan.steps}")
    return replace(stored, recipe=extended(stored.recipe, plan, stored.step))


def _new(recipe: Recipe, source: Checkpoint | None) -> Checkpoint:
    if not recipe.method:
        raise FlowError("the recipe names no method; add --start-from CHECKPOINT")
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.method, recipe.architecture)
    if recipe.scaling not in model.scalings:
        raise FlowError(f"the method '{recipe.method}' needs the scaling {' or '.join(model.scalings)}")
    if source:
        with explained(f"the recipe does not fit {recipe.start_from}, which is {source.recipe.method}", RuntimeError):
            if source.recipe.scaling != recipe.scaling:
                raise RuntimeError(f"its scaling is {source.recipe.scaling}")
            model.load_state_dict(source.model.state_dict())
    return Checkpoint(model, recipe, 0, source.coverage if source else None)
