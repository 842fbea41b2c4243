"""Non-monotone accelerated proximal gradient (Li and Lin, 2015) for a smooth objective, as CLEAR uses it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# These are the values of CLEAR's authors.
SUFFICIENT_DECREASE = 0.1
"""A step must lower the objective by this multiple of its squared length."""
MEMORY = 0.8
"""Each earlier value counts this much less in the running average that a step must beat."""
BACKTRACKING = 0.9
"""A step that fails is shortened by this factor."""
MAX_BACKTRACKS = 150
MIN_LIPSCHITZ = 0.1
ROUNDING_ALLOWANCE = 1.0001
"""The plain step may end this far above the average, which near the minimum is within rounding of every value."""
MAX_ITERATIONS = 1000


def _barzilai_borwein(gradient_change: Tensor, move: Tensor) -> float:
    """An estimate of the gradient's Lipschitz constant, from how much the gradient changed over a ``move``."""
    estimate = gradient_change.square().sum() / (gradient_change * move).sum().abs().clamp_min(1e-12)
    return max(MIN_LIPSCHITZ, float(estimate))


@torch.no_grad()
def nmapg(
    objective: Callable[[Tensor], float],
    gradient: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerance: float,
    note_value: Callable[[float], None] = lambda value: None,
) -> tuple[Tensor, float]:
    """The minimiser, to a relative change of ``tolerance``, and the last estimate of the Lipschitz constant.

    ``note_value`` is given the objective after each iteration.
    """

    def descend(point: Tensor, slope: Tensor, lipschitz: float, ceiling: float) -> tuple[Tensor, float, float]:
        """The first step, of ever shorter ones, that ends well below ``ceiling``; its value; and its constant."""
        for _ in range(MAX_BACKTRACKS):
            trial = point - slope / lipschitz
            value = objective(trial)
            if value <= ceiling - SUFFICIENT_DECREASE * float((trial - point).square().sum()):
                break
            lipschitz /= BACKTRACKING
        return trial, value, lipschitz

    images = before = ahead = start
    momentum, last_momentum, lipschitz = 1.0, 0.0, 1.0
    average, count = objective(start), 1.0
    last: tuple[Tensor, Tensor] | None = None  # The last extrapolated point, and the gradient there.
    for _ in range(MAX_ITERATIONS):
        point = (
            images + last_momentum / momentum * (ahead - images) + (last_momentum - 1) / momentum * (images - before)
        )
        before, slope = images, gradient(point)
        if last:
            lipschitz = _barzilai_borwein(slope - last[1], point - last[0])
        ahead, value, lipschitz = descend(point, slope, lipschitz, max(objective(point), average))
        images = ahead
        if value >= average - SUFFICIENT_DECREASE * float((ahead - point).square().sum()):
            # The extrapolated step gained too little, so a plain one competes with it.
            plain_slope = gradient(before)
            if last:
                lipschitz = _barzilai_borwein(plain_slope - last[1], before - last[0])
            plain, plain_value, lipschitz = descend(before, plain_slope, lipschitz, ROUNDING_ALLOWANCE * average)
            if plain_value <= value:
                images, value = plain, plain_value
        note_value(value)
        if last and (images - before).norm() <= tolerance * images.norm():
            break
        last = point, slope
        last_momentum, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        average, count = (MEMORY * count * average + value) / (MEMORY * count + 1), MEMORY * count + 1
    return images, lipschitz
