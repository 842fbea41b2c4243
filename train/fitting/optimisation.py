"""From the gradients of a batch to new weights."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from flowinfer.runtime.errors import FlowError
from flowinfer.train.fitting.muon import Muon
from flowinfer.train.recipe import Recipe

SNAPSHOT_EVERY = 20
ADAM_ONLY = re.compile(r"\.tail\.|refinement|knots")
"""Output layers and tables, which are not matrices between features."""


class Optimisation:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        inner = {
            name
            for name, values in model.named_parameters()
            if recipe.matrix_learning_rate and values.ndim > 2 and not ADAM_ONLY.search(name)
        }
        kernels = [values for name, values in model.named_parameters() if name in inner]
        others = [values for name, values in model.named_parameters() if name not in inner]
        betas = (0.9, 0.98 if kernels else 0.999)
        adam = torch.optim.AdamW(others, recipe.learning_rate, betas, weight_decay=recipe.weight_decay, fused=True)
        self._optimisers: list[tuple[torch.optim.Optimizer, float]] = [(adam, recipe.learning_rate)]
        if kernels and recipe.matrix_learning_rate:
            self._optimisers.append((Muon(kernels, recipe.matrix_learning_rate), recipe.matrix_learning_rate))
        self._plateau = {"factor": 1.0, "best": math.inf, "since": 0}
        self._snapshot = copy.deepcopy(model.state_dict())

    def state(self) -> dict[str, Any]:
        optimisers = [optimiser.state_dict() for optimiser, _ in self._optimisers]
        return {"optimisers": optimisers, "plateau": self._plateau, "snapshot": self._snapshot}

    def restore(self, state: dict[str, Any]) -> None:
        for (optimiser, _), saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self._plateau, self._snapshot = state["plateau"], state["snapshot"]

    def step(self, number: int, loss: float, gradients: Sequence[Tensor]) -> float:
        """Move the weights, and return the loss. Both are averaged over the processes of a torchrun."""
        if distributed.is_initialized():
            joined = torch.cat([gradients[0].new_tensor([loss]), *(part.flatten() for part in gradients)])
            distributed.all_reduce(joined)
            first, *parts = (joined / distributed.get_world_size()).split([1, *(part.numel() for part in gradients)])
            loss, gradients = first.item(), parts
        if self._recipe.max_loss and not loss <= self._recipe.max_loss:
            self._model.load_state_dict(self._snapshot)
            return loss
        if not math.isfinite(loss):
            raise FlowError(f"the loss or its gradient at step {number} is not finite; lower the learning rates")
        if self._recipe.max_loss and number % SNAPSHOT_EVERY == 0:
            self._snapshot = copy.deepcopy(self._model.state_dict())
        for values, gradient in zip(self._model.parameters(), gradients, strict=True):
            values.grad = gradient.reshape(values.shape).contiguous()
        for optimiser, rate in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate * self.rate_factor(number)
            optimiser.step()
        return loss

    def rate_factor(self, step: int) -> float:
        return self._recipe.rate_factor(step) * self._plateau["factor"]

    def note_validation(self, loss: float) -> None:
        plateau = self._plateau
        plateau["since"] = 0 if loss < plateau["best"] else plateau["since"] + 1
        plateau["best"] = min(loss, plateau["best"])
        if plateau["since"] > self._recipe.plateau_patience:
            plateau["factor"] *= self._recipe.plateau_factor
            plateau["since"] = 0
