"""The loss and the gradient of each step's batch."""

import math
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from flowinfer.runtime.system.machine import core_count
from flowinfer.train.data.batches import Batches
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.example import Example


def batch_gradients(
    model: nn.Module,
    recipe: Recipe,
    batches: Batches,
    loss_of: Callable[[int, Example], Tensor],
    first: int,
    device: torch.device,
) -> Generator[tuple[int, list[Example], float, list[Tensor]], None, None]:
    """Each step's number, examples, loss and gradient, from ``first`` on. A gradient that is not finite gives NaN."""

    def gradient_of(step: int, example: Example) -> tuple[float, list[Tensor]]:
        loss = loss_of(step, example.to(device))
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        length = nn.utils.get_total_norm(parts)
        divisor = length.clamp_min(1) if recipe.clip is True else 1
        return loss.item() if length.isfinite() else math.nan, [part / divisor for part in parts]

    cores = max(1, core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # Making examples takes a fifth of a step's time on the CPU, but holds a GPU up. One core means no worker at all.
    workers = cores - 1 if device.type == "cuda" else (cores + 2) // 4
    # The tiles of a batch differ in shape, so on the CPU each has a thread, unless the model keeps running statistics.
    is_serial = device.type == "cuda" or bool(list(model.buffers()))
    at_once = 1 if is_serial else min(cores, max(phase.batch for phase in recipe.phases))
    torch.set_num_threads(max(1, (cores - workers) // at_once))
    steps = range(first, recipe.steps)
    loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=workers, worker_init_fn=_leave_group)
    # Denormal numbers would slow the threads many times over.
    with ThreadPoolExecutor(at_once, initializer=torch.set_flush_denormal, initargs=(True,)) as pool:
        for step, batch in zip(steps, loader, strict=True):
            losses, gradients = zip(*pool.map(partial(gradient_of, step), batch), strict=True)
            # Supervised and self-supervised examples each make a batch of this size, and their two losses add up.
            size = recipe.phase(step).batch
            mean_gradient = [torch.stack(parts).sum(0) / size for parts in zip(*gradients, strict=True)]
            yield step, batch, sum(losses) / size, mean_gradient


def _leave_group(worker: int) -> None:
    """A signal to the whole process group would kill the workers, and with them the run before it has saved."""
    os.setpgrp()
