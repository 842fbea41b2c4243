"""The training loop of every method."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.keywords import checked_keywords
from flowinfer.runtime.system.machine import core_count
from flowinfer.train.checkpoints.checkpoint import first_checkpoint, save_checkpoint
from flowinfer.train.data.batches import Batches
from flowinfer.train.data.training_data import TrainingData
from flowinfer.train.fitting.optimisation import Optimisation
from flowinfer.train.recipe import DATA_KEYS, Recipe
from flowinfer.train.unrolling.example import Example
from flowinfer.train.unrolling.method import Method

SAVE_EVERY = 100
VALIDATION_STREAM = 2**31


def train(recipe: Recipe, path: Path, report: Callable[[str], None] = print) -> None:
    """Train into the checkpoint ``path``, carrying on from it if it exists. Uses a GPU where there is one."""
    with _process_group() as (rank, device):
        checkpoint = first_checkpoint(recipe, path)
        if checkpoint.step == recipe.steps:
            return
        recipe = checkpoint.recipe.model_copy(update=recipe.model_dump(include=set(DATA_KEYS)))
        model = checkpoint.model.to(device).train()
        loss_of = partial(_loss, model, recipe, checked_keywords(model.loss, recipe.loss, "loss option"))
        optimisation = Optimisation(model, recipe)
        if checkpoint.progress:
            optimisation.restore(checkpoint.progress)
        data = TrainingData(recipe, path.with_suffix(".cache"), report if rank == 0 else lambda line: None)
        if not checkpoint.step:
            checkpoint = replace(checkpoint, coverage=data.coverage(recipe, checkpoint.coverage))
        validation = _validation_examples(recipe, data)
        batches = Batches(recipe, data.supervised, data.self_supervised, rank)

        losses: list[float] = []
        started = time.perf_counter()
        log = SummaryWriter(path.with_suffix(".logs"), purge_step=checkpoint.step + 1) if rank == 0 else None
        with log or nullcontext():
            for step, loss, gradients in _steps(model, recipe, batches, loss_of, checkpoint.step, device):
                losses.append(optimisation.step(step, loss, gradients))
                done, figures = step + 1, {}
                if validation and (done % recipe.validate_every == 0 or done == recipe.steps):
                    figures["validation loss"] = _validate(model, validation, partial(loss_of, recipe.steps), device)
                    optimisation.note_validation(figures["validation loss"])
                if log and (figures or done % SAVE_EVERY == 0 or done == recipe.steps):
                    progress = optimisation.state() if done < recipe.steps else {}
                    save_checkpoint(replace(checkpoint, step=done, progress=progress), path)
                    figures = {"loss": fmean(losses)} | figures
                    for name, value in (figures | {"rate factor": optimisation.rate_factor(step)}).items():
                        log.add_scalar(name, value, done)
                    shown = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
                    report(f"step {done} of {recipe.steps}: {shown}, {time.perf_counter() - started:.0f} s")
                    losses.clear()
        data.remove_cache()


@contextmanager
def _process_group() -> Iterator[tuple[int, torch.device]]:
    """This process's rank and device. Under torchrun it joins the others."""
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
    if not distributed.is_torchelastic_launched():
        yield 0, device
        return
    distributed.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
    try:
        yield distributed.get_rank(), device
    finally:
        distributed.destroy_process_group()


def _loss(model: Method, recipe: Recipe, options: dict[str, object], step: int, example: Example) -> Tensor:
    if example.withheld:
        return recipe.self_supervision.weight * model.self_supervised_loss(example)
    return model.loss(example, step, **options)


def _steps(
    model: Method,
    recipe: Recipe,
    batches: Batches,
    loss_of: Callable[[int, Example], Tensor],
    first: int,
    device: torch.device,
) -> Iterator[tuple[int, float, list[Tensor]]]:
    """Each step's number, loss and gradient. The loss is NaN if the gradient is not finite."""

    def gradient_of(step: int, example: Example) -> tuple[float, list[Tensor]]:
        loss = loss_of(step, example.to(device))
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        length = nn.utils.get_total_norm(parts)
        divisor = length.clamp_min(1) if recipe.clip else 1
        return loss.item() if length.isfinite() else math.nan, [part / divisor for part in parts]

    # Making examples takes a fifth of a step's time on the CPU, but holds a GPU up.
    cores = max(1, core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    workers = cores - 1 if device.type == "cuda" else (cores + 2) // 4
    # The slabs of a batch differ in shape, so on the CPU each has a thread, unless the model keeps running statistics.
    at_once = 1 if device.type == "cuda" or list(model.buffers()) else min(cores, max(p.batch for p in recipe.phases))
    torch.set_num_threads(max(1, (cores - workers) // at_once))
    steps = range(first, recipe.steps)
    loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=workers)
    # Denormal numbers would slow the threads many times over.
    with ThreadPoolExecutor(at_once, initializer=torch.set_flush_denormal, initargs=(True,)) as pool:
        for step, batch in zip(steps, loader, strict=True):
            losses, gradients = zip(*pool.map(partial(gradient_of, step), batch), strict=True)
            size = recipe.phase(step).batch
            yield step, sum(losses) / size, [torch.stack(parts).sum(0) / size for parts in zip(*gradients, strict=True)]


def _validation_examples(recipe: Recipe, data: TrainingData) -> list[Example]:
    last = recipe.phases[-1].model_copy(update={"batch": 1, "steps": max(1, recipe.validation_examples)})
    plain = recipe.model_copy(update={"phases": [last], "augment": False, "seed": 0})
    batches = Batches(plain, *data.validation, VALIDATION_STREAM)
    return [example for number in range(recipe.validation_examples) for example in batches[number]]


@torch.no_grad()
def _validate(
    model: Method, examples: list[Example], loss_of: Callable[[Example], Tensor], device: torch.device
) -> float:
    model.eval()
    loss = torch.stack([loss_of(example.to(device)) for example in examples]).mean()
    model.train()
    if distributed.is_initialized():  # So that all processes change their rates together.
        distributed.broadcast(loss, 0)
    if not loss.isfinite():
        raise FlowError("the validation loss is not finite; lower the learning rates")
    return loss.item()
