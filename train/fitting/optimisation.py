"""From the gradients of a batch to new weights, and to their moving average."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from flowinfer.runtime.errors import FlowError
from flowinfer.train.fitting.muon import Muon
from flowinfer.train.fitting.processes import mean_over_processes
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.method import Method

SNAPSHOT_EVERY = 20
"""How often the weights are kept that a step beyond ``max_loss`` goes back to."""
ADAM_ONLY = re.compile(r"\.tail\.|refinement|knots")
"""Muon leaves out output layers and tables, which are not matrices between features."""
EARLY_AVERAGE_SHARE = 0.1
"""Early on, the average reaches back over only this share of the steps so far, so that it forgets the first weights."""


class Optimisation:
    """Trains ``model`` from step ``done`` on. ``state`` is what ``state()`` gave at that step, if it was kept."""

    def __init__(self, model: Method, recipe: Recipe, done: int = 0, state: Mapping[str, Any] | None = None) -> None:
        self._model, self._recipe = model, recipe
        self._optimisers = _optimisers(model, recipe)
        # The schedule sets the real rates anew at each step, so the cuts act on a stand-in whose rate is their product.
        self._cuts = torch.optim.SGD([torch.zeros(())], lr=1.0)
        self._plateau = ReduceLROnPlateau(self._cuts, patience=recipe.plateau_patience, threshold=0, eps=0)
        self._plateau.factor = recipe.plateau_factor  # The constructor refuses 1, which means no cuts.
        self._period_losses: list[float] = []
        self._snapshot = copy.deepcopy(model.state_dict()) if recipe.max_loss else {}
        self._average = AveragedModel(model, multi_avg_fn=self._blend) if recipe.average_steps else None
        if self._average:
            self._average.n_averaged.fill_(done)
        if state and "optimisers" in state:
            self._restore(state)

    @property
    def result(self) -> Method:
        """The model that is validated, stored and exported: the moving average, if the recipe asks for one."""
        return cast(Method, self._average.module) if self._average else self._model

    def state(self) -> dict[str, Any]:
        """What a later run needs, beside the weights of ``result``, to go on as if this one had not stopped."""
        plateau = {
            "factor": self._cuts.param_groups[0]["lr"],
            "best": self._plateau.best,
            "since": self._plateau.num_bad_epochs,
            "losses": self._period_losses,
        }
        optimisers = [optimiser.state_dict() for optimiser, _ in self._optimisers]
        state = {"optimisers": optimisers, "plateau": plateau, "snapshot": self._snapshot}
        return state | {"weights": self._model.state_dict()} if self._average else state

    def _restore(self, state: Mapping[str, Any]) -> None:
        for (optimiser, _), saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self._cuts.param_groups[0]["lr"] = state["plateau"]["factor"]
        self._plateau.best, self._plateau.num_bad_epochs = state["plateau"]["best"], state["plateau"]["since"]
        self._period_losses = state["plateau"].get("losses", [])
        self._snapshot = state["snapshot"]
        if self._average:
            self._model.load_state_dict(state["weights"])

    def step(self, number: int, loss: float, gradients: Sequence[Tensor]) -> float:
        """Move the weights, and return the loss. Both are averaged over the processes of a torchrun."""
        mean_loss, *gradients = mean_over_processes(gradients[0].new_tensor(loss), *gradients)
        loss, max_loss = mean_loss.item(), self._recipe.max_loss
        if max_loss and not loss <= max_loss:
            self._model.load_state_dict(self._snapshot)
        elif math.isfinite(loss):
            self._descend(number, gradients)
            self._period_losses.append(loss)
        else:
            raise FlowError(f"the loss or its gradient at step {number} is not finite; lower the learning rates")
        if self._average:
            self._average.update_parameters(self._model)
        return loss

    def _descend(self, number: int, gradients: Sequence[Tensor]) -> None:
        if self._recipe.max_loss and number % SNAPSHOT_EVERY == 0:
            self._snapshot = copy.deepcopy(self._model.state_dict())
        for values, gradient in zip(self._model.parameters(), gradients, strict=True):
            values.grad = gradient.contiguous()
        if self._recipe.clip == "sum":
            nn.utils.clip_grad_norm_(self._model.parameters(), 1)
        rate_factor = self.rate_factor(number)
        for optimiser, rate in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate * rate_factor
            optimiser.step()

    def _blend(self, averages: Any, weights: Any, count: Tensor | int) -> None:
        assert self._recipe.average_steps
        horizon = min(self._recipe.average_steps, 1 + EARLY_AVERAGE_SHARE * int(count))
        get_ema_multi_avg_fn(1 - 1 / horizon)(averages, weights, count)

    def rate_factor(self, step: int) -> float:
        """The share of the recipe's learning rates that ``step`` takes."""
        return self._recipe.rate_factor(step) * self._cuts.param_groups[0]["lr"]

    def end_period(self, validation_loss: float | None) -> None:
        """Cut the learning rates if the loss that the recipe watches has stopped falling."""
        training_loss = fmean(self._period_losses) if self._period_losses else None
        self._period_losses = []
        loss = training_loss if self._recipe.plateau_on == "training" else validation_loss
        if loss is not None:
            self._plateau.step(loss)


def _optimisers(model: nn.Module, recipe: Recipe) -> list[tuple[torch.optim.Optimizer, float]]:
    """AdamW and, if the recipe gives it a rate, Muon, each with its full learning rate."""
    kernels: list[Tensor] = []
    others: list[Tensor] = []
    for name, values in model.named_parameters():
        is_for_muon = recipe.matrix_learning_rate and values.ndim > 2 and not ADAM_ONLY.search(name)
        (kernels if is_for_muon else others).append(values)
    # Muon changes the features quickly, so beside it Adam needs a shorter memory of the gradients' size.
    betas = (0.9, 0.98 if kernels else 0.999)
    adam = torch.optim.AdamW(others, recipe.learning_rate, betas, weight_decay=recipe.weight_decay, fused=True)
    if kernels and recipe.matrix_learning_rate:
        return [(adam, recipe.learning_rate), (Muon(kernels, recipe.matrix_learning_rate), recipe.matrix_learning_rate)]
    return [(adam, recipe.learning_rate)]
