"""Muon: momentum whose update to each weight matrix is made nearly orthogonal (Jordan et al., 2024).

``torch.optim.Muon`` takes no convolution kernels, and works in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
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
            # Kernels of one shape go together, since on a GPU every operation costs a launch.
            by_shape = defaultdict(list)
            for kernel in group["params"]:
                by_shape[kernel.shape].append(kernel)
            for kernels in by_shape.values():
                updates = _orthogonalised(torch.stack([self._direction(kernel) for kernel in kernels]))
                for kernel, update in zip(kernels, updates, strict=True):
                    kernel.sub_(update.view_as(kernel), alpha=group["lr"])

    def _direction(self, kernel: Tensor) -> Tensor:
        """Return the gradient with Nesterov's momentum, as a matrix."""
        assert kernel.grad is not None
        if "momentum" not in self.state[kernel]:
            self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        momentum = self.state[kernel]["momentum"].lerp_(kernel.grad, 1 - MOMENTUM)
        # A complex kernel has a leading axis for its real and imaginary part.
        return kernel.grad.lerp(momentum, MOMENTUM).flatten(max(1, kernel.ndim - 4)).flatten(0, -2)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """A few Newton-Schulz steps bring all singular values near 1. The matrices lie in the last two axes."""
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = LINEAR * matrices + (QUINTIC * gram @ gram + CUBIC * gram) @ matrices
    return matrices
