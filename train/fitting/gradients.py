"""The loss and the gradient of each step's batch."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from flowinfer.runtime.system.machine import core_count
from flowinfer.train.data.batches import Batches
from flowinfer.train.fitting.reuse import reused, source_steps, varied
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.example import Example

VARIATION_STREAM = 2**31 + 1
"""The stream of random numbers that varies reused examples, which is no process's rank."""


def batch_gradients(
    model: nn.Module,
    recipe: Recipe,
    batches: Batches,
    loss_of: Callable[[int, Example], Tensor],
    first: int,
    device: torch.device,
    waited: Callable[[float], None] = lambda seconds: None,
) -> Generator[tuple[int, list[Example], float, list[Tensor]], None, None]:
    """Each step's number, examples, loss and gradient, from ``first`` on. A gradient that is not finite gives NaN.

    ``waited`` hears how long each batch that had to be made kept its step waiting.
    """

    parameters = list(model.parameters())

    def gradient_of(step: int, example: Example) -> tuple[float, Tensor]:
        loss = loss_of(step, example)
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        length = nn.utils.get_total_norm(parts)
        # As one vector, since on a GPU every operation costs a launch.
        gradient = torch.cat([part.flatten() for part in parts])
        divisor = length.clamp_min(1) if recipe.clip is True else 1
        return loss.item() if length.isfinite() else math.nan, gradient / divisor

    cores = max(1, core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # Making examples takes a fifth of a step's time on the CPU, but holds a GPU up. One core means no worker at all.
    workers = cores - 1 if device.type == "cuda" else (cores + 2) // 4
    # The tiles of a batch differ in shape, so on the CPU each has a thread, unless the model keeps running statistics.
    is_serial = device.type == "cuda" or bool(list(model.buffers()))
    at_once = 1 if is_serial else min(cores, max(phase.batch for phase in recipe.phases))
    torch.set_num_threads(max(1, (cores - workers) // at_once))
    sources = source_steps(recipe, first)
    made = list(dict.fromkeys(sources))
    loader = DataLoader(batches, batch_size=None, sampler=made, num_workers=workers, worker_init_fn=_leave_group)

    def on_device() -> Iterator[list[Example]]:
        asked_s = time.perf_counter()
        for batch in loader:
            waited(time.perf_counter() - asked_s)
            yield [example.to(device) for example in batch]
            asked_s = time.perf_counter()

    # Denormal numbers would slow the threads many times over.
    with ThreadPoolExecutor(at_once, initializer=torch.set_flush_denormal, initargs=(True,)) as pool:
        for step, batch in enumerate(reused(sources, on_device()), first):
            phase = recipe.phase(step)
            if phase.uses > 1:
                rng = np.random.default_rng([recipe.seed, step, VARIATION_STREAM])
                batch = [varied(example, rng) for example in batch]
            losses, gradients = zip(*pool.map(partial(gradient_of, step), batch), strict=True)
            # Supervised and self-supervised examples each make a batch of this size, and their two losses add up.
            parts = (torch.stack(gradients).sum(0) / phase.batch).split([each.numel() for each in parameters])
            mean_gradient = [part.view(each.shape) for part, each in zip(parts, parameters, strict=True)]
            yield step, batch, sum(losses) / phase.batch, mean_gradient


def _leave_group(worker: int) -> None:
    """A signal to the whole process group would kill the workers, and with them the run before it has saved."""
    os.setpgrp()
