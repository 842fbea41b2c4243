"""Carrying a run on by another plan, while its stored recipe keeps saying what really ran."""

from flowinfer.runtime.errors import FlowError
from flowinfer.train.recipe import Recipe

LENGTH_KEYS = {"phases", "warm_up_steps"}
"""The keys that ``--steps`` changes."""


def changed_past(plan: Recipe, recipe: Recipe, new_plan: Recipe, done: int) -> str | None:
    """The key in which ``new_plan`` contradicts the first ``done`` steps of ``plan``, if there is one.

    ``new_plan`` is ``recipe`` at the length that is asked for now.
    """
    earlier, later = (each.model_dump(exclude={"caution", *LENGTH_KEYS}) for each in (plan, new_plan))
    if changed := [key for key in earlier if earlier[key] != later[key]]:
        return changed[0]
    rescaled = recipe.shortened(plan.steps)
    if plan.warm_up_steps not in (recipe.warm_up_steps, rescaled.warm_up_steps, new_plan.warm_up_steps):
        return "warm_up_steps"
    if rescaled.phases == plan.phases:  # Only the length in all differs.
        return None
    start = 0
    for number, (old, new) in enumerate(zip(plan.phases, new_plan.phases, strict=False), 1):
        if start >= done:
            break
        is_open = start + old.steps >= done and start + new.steps >= done and start + max(old.steps, new.steps) > done
        free = {"steps", "final_rate"} if is_open else set()
        if old.model_dump(exclude=free) != new.model_dump(exclude=free):
            return f"phase {number}"
        start += old.steps
    return None


def extended(history: Recipe, new_plan: Recipe, done: int) -> Recipe:
    """The first ``done`` steps of ``history``, and then the later steps of ``new_plan`` at its learning rates."""
    to_come = new_plan.phases_between(done, new_plan.steps)
    if any(phase.first_rate == 0 and phase.final_rate == 0 for phase in to_come):
        raise FlowError("a phase that is still to run has a learning rate of 0 throughout; give it a first_rate")
    phases = [*history.phases_between(0, done), *to_come]
    return new_plan.model_copy(update={"phases": phases, "warm_up_steps": history.warm_up_steps})
