"""Muon: momentum whose update to each weight matrix is made nearly orthogonal (Jordan et al., 2024).

``torch.optim.Muon`` takes no convolution kernels, and works in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
"""The coefficients of Muon's polynomial, which raises small singular values as fast as it can."""


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels: Iterable[Tensor], lr: float) -> None:
        super().__init__(kernels, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
                momentum.lerp_(kernel.grad, 1 - MOMENTUM)
                # A complex kernel has a leading axis for its real and imaginary part.
                update = _orthogonalised(
                    kernel.grad.lerp(momentum, MOMENTUM).flatten(max(1, kernel.ndim - 4)).flatten(0, -2)
                )
                kernel.sub_(update.view_as(kernel), alpha=group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    """A few Newton-Schulz steps bring all singular values near 1."""
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = LINEAR * matrix + (QUINTIC * gram @ gram + CUBIC * gram) @ matrix
    return matrix
