"""The training loop."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.machine import core_count
from flowinfer.train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from flowinfer.train.examples import Example, SimulatedBatches
from flowinfer.train.losses import flow_loss
from flowinfer.train.models import build_model
from flowinfer.train.muon import Muon
from flowinfer.train.recipe import Recipe

SAVE_EVERY = 100


def train(recipe: Recipe, path: Path, report: Callable[[str], None] = print) -> None:
    """Train into the checkpoint ``path``, carrying on from it if it exists. Uses a GPU where there is one."""
    checkpoint = _first_checkpoint(recipe, path)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = checkpoint.model.to(device).train()
    optimisers = _optimisers(model, recipe)
    for optimiser, state in zip(optimisers, checkpoint.optimisers, strict=False):
        optimiser.load_state_dict(state)

    # Simulation takes a fifth of a step's time on the CPU, but holds a GPU up.
    workers = max(1, core_count() - 1 if device.type == "cuda" else core_count() // 4)
    largest_batch = max(phase.batch for phase in recipe.phases)
    torch.set_num_threads(max(1, (core_count() - workers) // largest_batch))
    steps = range(checkpoint.step, recipe.steps)
    batches = DataLoader(
        SimulatedBatches(recipe), batch_size=None, sampler=steps, num_workers=workers, prefetch_factor=4
    )
    losses: list[float] = []
    started = time.perf_counter()
    # The planes of a batch differ in shape, so each has a thread. Denormal numbers would slow those many times over.
    with ThreadPoolExecutor(largest_batch, initializer=torch.set_flush_denormal, initargs=(True,)) as pool:
        for step, batch in zip(steps, batches, strict=True):
            batch_losses, gradients = zip(*pool.map(partial(_gradients, model, device), batch), strict=True)
            for values, parts in zip(model.parameters(), zip(*gradients, strict=True), strict=True):
                values.grad = torch.stack(parts).mean(0).contiguous()
            if not all(map(math.isfinite, batch_losses)):
                raise FlowError(f"the loss or its gradient at step {step} is not finite; lower the learning rates")
            for optimiser, rate in zip(optimisers, (recipe.matrix_learning_rate, recipe.learning_rate), strict=True):
                optimiser.param_groups[0]["lr"] = rate * recipe.rate_factor(step)
                optimiser.step()
            losses += batch_losses

            done = step + 1
            if done % SAVE_EVERY == 0 or done == recipe.steps:
                states = [optimiser.state_dict() for optimiser in optimisers] if done < recipe.steps else []
                save_checkpoint(Checkpoint(model, recipe, done, states), path)
                report(
                    f"step {done} of {recipe.steps}: loss {fmean(losses):.4f}, {time.perf_counter() - started:.0f} s"
                )
                losses.clear()


def _gradients(model: nn.Module, device: torch.device, example: Example) -> tuple[float, list[Tensor]]:
    """The loss, NaN if the gradient is not finite, and the gradient cut to length 1 so that no plane dominates."""
    pairs = model(**{name: tensor.to(device) for name, tensor in example.inputs.items()})[0]
    loss = flow_loss(torch.view_as_complex(pairs.contiguous()), example.target.to(device), example.vessels.to(device))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    length = nn.utils.get_total_norm(gradients)
    return loss.item() if length.isfinite() else math.nan, [part / length.clamp_min(1) for part in gradients]


def _first_checkpoint(recipe: Recipe, path: Path) -> Checkpoint:
    if path.exists():
        checkpoint = load_checkpoint(path)
        if checkpoint.recipe != recipe:
            raise FlowError(f"{path} was trained with another recipe; choose another place with -o")
        return checkpoint
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.method, recipe.architecture)
    if recipe.start_from:
        source = load_checkpoint(recipe.start_from)
        if (source.recipe.method, source.recipe.architecture) != (recipe.method, recipe.architecture):
            raise FlowError(
                f"{recipe.start_from} is a '{source.recipe.method}' model with {source.recipe.architecture}; "
                "the recipe must match"
            )
        model = source.model
    return Checkpoint(model, recipe, 0, [])


def _optimisers(model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    inner = {name for name, values in model.named_parameters() if values.ndim > 1 and ".tail." not in name}
    kernels = [values for name, values in model.named_parameters() if name in inner]
    others = [values for name, values in model.named_parameters() if name not in inner]
    return [
        Muon(kernels, recipe.matrix_learning_rate),
        torch.optim.AdamW(others, recipe.learning_rate, betas=(0.9, 0.98), fused=True),
    ]
