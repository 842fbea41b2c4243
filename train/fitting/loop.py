"""The training loop of every method."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.keywords import checked_keywords
from flowinfer.train.checkpoints.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from flowinfer.train.data.batches import Batches
from flowinfer.train.data.coverage import Experience
from flowinfer.train.data.training_data import TrainingData
from flowinfer.train.fitting.beginning import first_checkpoint
from flowinfer.train.fitting.gradients import batch_gradients
from flowinfer.train.fitting.optimisation import Optimisation
from flowinfer.train.fitting.processes import deferred_stop, mean_over_processes, process_group
from flowinfer.train.fitting.progress import Progress
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.method import Method

SAVE_EVERY = 100
VALIDATION_STREAM = 2**31
"""The validation examples' stream of random numbers, which is no process's rank."""


def train(
    recipe: Recipe,
    path: Path,
    report: Callable[[str], None] = print,
    *,
    steps: int | None = None,
    sharers: int = 1,
    waited: Callable[[float], None] = lambda seconds: None,
) -> None:
    """Train into the checkpoint ``path``, carrying on from it if it exists. A GPU is used where there is one.

    ``steps`` stretches or shrinks the recipe to that many steps in all. Ctrl-C and SIGTERM act once the step under way
    has been saved. Each process of a torchrun draws a whole batch, or its part of one that has so many ``sharers``.
    ``waited`` hears the seconds that each new batch kept training waiting.
    """
    with process_group() as (rank, device):
        report = report if rank == 0 else lambda line: None
        checkpoint = first_checkpoint(recipe, path, steps)
        recipe = checkpoint.recipe
        if checkpoint.step == recipe.steps and load_checkpoint(path).recipe == recipe.without_paths():
            return
        data = TrainingData(recipe, path.with_suffix(".cache"), report)
        sources = [*data.supervised, *data.self_supervised]
        experience = Experience(sources, checkpoint.coverage, checkpoint.step, recipe.steps)
        if checkpoint.step < recipe.steps:
            _fit(checkpoint, data, experience, path, report, rank, device, sharers, waited)
        elif rank == 0:  # The run is ended where it stands.
            save_checkpoint(replace(checkpoint, coverage=experience.coverage()), path)
        data.remove_cache()


def _fit(
    checkpoint: Checkpoint,
    data: TrainingData,
    experience: Experience,
    path: Path,
    report: Callable[[str], None],
    rank: int,
    device: torch.device,
    sharers: int,
    waited: Callable[[float], None],
) -> None:
    """Run the steps that are left. The first process saves and reports."""
    recipe, done = checkpoint.recipe, checkpoint.step
    model = checkpoint.model.to(device).train()
    loss_of = partial(_loss, recipe, checked_keywords(model.loss, recipe.loss, "loss option"))
    optimisation = Optimisation(model, recipe, done, checkpoint.progress)
    examples = _validation_examples(recipe, data)
    validate = partial(_validate, optimisation.result, examples, partial(loss_of, optimisation.result, recipe.steps))
    own_phases = [phase.model_copy(update={"batch": max(1, phase.batch // sharers)}) for phase in recipe.phases]
    own_part = recipe.model_copy(update={"phases": own_phases})
    batches = Batches(own_part, data.supervised, data.self_supervised, rank)
    if done:
        afresh = "" if "optimisers" in checkpoint.progress else "; it holds only weights, so the optimisers start anew"
        report(f"carrying on from step {done} of {path}{afresh}")

    with ExitStack() as stack:
        progress = Progress(done, recipe.steps, path.with_suffix(".logs"), report) if rank == 0 else None
        if progress:
            stack.callback(progress.close)
        if examples and not done:
            first_loss = validate(device)
            if progress:
                progress.show(0, optimisation.rate_factor(0), first_loss)
        is_asked_to_stop = stack.enter_context(deferred_stop(device))
        steps = batch_gradients(model, own_part, batches, partial(loss_of, model), done, device, waited)
        for step, batch, loss, gradients in stack.enter_context(closing(steps)):
            experience.note(recipe.phase(step), batch)
            loss, done = optimisation.step(step, loss, gradients), step + 1
            ends_period, is_last = done % recipe.validate_every == 0, done == recipe.steps
            validation_loss = validate(device) if examples and (ends_period or is_last) else None
            if ends_period:
                optimisation.end_period(validation_loss)
            must_stop = is_asked_to_stop()
            must_save = must_stop or is_last or ends_period or done % SAVE_EVERY == 0
            if progress:
                progress.note(loss)
                if must_save:
                    state = checkpoint.progress | optimisation.state()
                    save_checkpoint(Checkpoint(optimisation.result, recipe, done, experience.coverage(), state), path)
                if must_save or progress.is_due or step == checkpoint.step:
                    progress.show(done, optimisation.rate_factor(step), validation_loss)
            if must_stop:
                report(f"stopped, and saved in {path}; the same command carries on")
                break
    if done < recipe.steps:
        raise FlowError("another process of this run was asked to stop")


def _loss(recipe: Recipe, options: dict[str, object], model: Method, step: int, example: Example) -> Tensor:
    if example.withheld:
        return recipe.self_supervision.weight * model.self_supervised_loss(example)
    return model.loss(example, step, **options)


def _validation_examples(recipe: Recipe, data: TrainingData) -> list[Example]:
    """Fixed examples like those of the last phase."""
    last = recipe.phases[-1].model_copy(update={"batch": 1, "steps": max(1, recipe.validation_examples)})
    plain = recipe.model_copy(update={"phases": [last], "augment": False, "seed": 0})
    batches = Batches(plain, *data.validation, VALIDATION_STREAM)
    return [example for number in range(recipe.validation_examples) for example in batches[number]]


@torch.no_grad()
def _validate(
    model: nn.Module, examples: list[Example], loss_of: Callable[[Example], Tensor], device: torch.device
) -> float:
    model.eval()
    loss = torch.stack([loss_of(example.to(device)) for example in examples]).mean()
    model.train()
    (loss,) = mean_over_processes(loss)  # So that all processes change their rates together.
    if not loss.isfinite():
        raise FlowError("the validation loss is not finite; lower the learning rates")
    return loss.item()
