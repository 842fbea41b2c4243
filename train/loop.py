"""The training loop."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from torch import nn
from torch.utils.data import DataLoader

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.machine import core_count
from flowinfer.train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from flowinfer.train.examples import SimulatedExamples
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
    torch.set_num_threads(max(1, core_count() - workers))
    torch.set_flush_denormal(True)
    steps = range(checkpoint.step, recipe.steps)
    examples = DataLoader(
        SimulatedExamples(recipe), batch_size=None, sampler=steps, num_workers=workers, prefetch_factor=8
    )
    losses, started = [], time.perf_counter()
    for step, example in zip(steps, examples, strict=True):
        pairs = model(**{name: tensor.to(device) for name, tensor in example.inputs.items()})[0]
        loss = flow_loss(
            torch.view_as_complex(pairs.contiguous()), example.target.to(device), example.vessels.to(device)
        )
        model.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise FlowError(f"the gradient at step {step} is not finite; lower the learning rates")
        for optimiser, rate in zip(optimisers, (recipe.matrix_learning_rate, recipe.learning_rate), strict=True):
            optimiser.param_groups[0]["lr"] = rate * recipe.rate_factor(step)
            optimiser.step()
        losses.append(loss.item())

        done = step + 1
        if done % SAVE_EVERY == 0 or done == recipe.steps:
            states = [optimiser.state_dict() for optimiser in optimisers] if done < recipe.steps else []
            save_checkpoint(Checkpoint(model, recipe, done, states), path)
            report(f"step {done} of {recipe.steps}: loss {fmean(losses):.4f}, {time.perf_counter() - started:.0f} s")
            losses.clear()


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
