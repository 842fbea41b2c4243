"""One branch of CLEAR's regulariser: a bank of complex 3D filters W, and a potential psi for each filter."""

import math
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from flowinfer.train.layers.branches import Convolution, complex_kernel
from flowinfer.train.layers.difference_filters import difference_filters
from flowinfer.train.layers.splines import piecewise_linear

WIDTHS = (1, 2, 4, 16)
"""The channels before and after each of the three convolutions of 3 x 3 x 3 taps."""
RESPONSE_SIZE = 7
"""The three convolutions together span this many voxels."""
SPECTRUM_SIZE = 16
"""The largest gain of W is sought among this many frequencies along each axis."""
ONE_LAYER_BETA = 7.0
ONE_LAYER_ALPHAS = (10.5, 8.5, 7.6, 7.1, 6.8)
"""These first values of beta, and of alpha at each knot, suit the difference filters on the aorta phantom."""
KNOTS = 5
INVERSE_RATES = (1 / 51, 1 / 9)
"""The knots of the spline are spread evenly over this range of 1 / R."""
Spline = Literal["linear", "cubic"]
# A natural cubic spline is linear in its knots, so this matrix tabulates any, at 16 points between two knots.
_CUBIC_TABLE = CubicSpline(range(KNOTS), np.eye(KNOTS), bc_type="natural")(np.linspace(0, KNOTS - 1, 65))


class Branch(nn.Module):
    """The arguments are those of CLEAR's ``Model``. Kernels hold the real part, then the imaginary."""

    def __init__(self, max_beta: float, spline: Spline, as_released: bool, axes: str, one_layer: bool) -> None:
        super().__init__()
        self.max_beta, self.spline, self.as_released = max_beta, spline, as_released
        self.one_layer = one_layer
        if one_layer:
            real = difference_filters(axes)
            kernels, log_beta = [torch.stack([real, 0 * real])], math.log(ONE_LAYER_BETA)
            knots = (torch.tensor(ONE_LAYER_ALPHAS) * torch.linspace(*INVERSE_RATES, KNOTS)).log()
        else:
            kernels = [
                torch.randn(2, outputs, inputs, 3, 3, 3) / math.sqrt(6 * 27 * inputs)
                for inputs, outputs in pairwise(WIDTHS)
            ]
            log_beta, knots = 1.0, torch.zeros(KNOTS)
        self.kernels, self.filters = nn.ParameterList(kernels), kernels[-1].shape[1]
        self.log_beta = nn.Parameter(torch.tensor(log_beta))
        self.scale_knots = nn.Parameter(knots.repeat(self.filters, 1))
        self._frozen_norm: float | None = None

    def train(self, mode: bool = True) -> "Branch":
        """ONNX has no FFT that GPUs run, so outside training the norm is fixed here."""
        self._frozen_norm = None if mode else self._norm().item()
        return super().train(mode)

    def _layers(self, norm: Tensor | float = 1.0) -> list[Convolution]:
        first, *others = self.kernels
        kernels = (first - first.mean((2, 3, 4, 5), keepdim=True)) / norm, *others
        return [Convolution(complex_kernel(kernel[0], kernel[1]), 3) for kernel in kernels]

    def layers(self, *, through_norm: bool = False) -> list[Convolution]:
        """The convolutions that together are W, scaled so that its norm is 1.

        The paper passes no gradient ``through_norm``, so that its filters keep growing to no effect.
        """
        return self._layers(self._frozen_norm or (self._norm() if through_norm else self._norm().item()))

    def impulse_response(self, centre: int = RESPONSE_SIZE // 2) -> Tensor:
        """The complex response ``(filters, 7, 7, 7)`` to an impulse at ``centre``, before W is normalised."""
        values = torch.zeros(1, RESPONSE_SIZE, 2, RESPONSE_SIZE, RESPONSE_SIZE, device=self.log_beta.device)
        values[0, centre, 0, centre, centre] = 1
        for layer in self._layers():
            values = layer.forward(values)
        return torch.complex(*values[0].transpose(0, 1).chunk(2))

    def _norm(self) -> Tensor:
        """The largest gain of W at any frequency. The authors' code cuts the response off, and so finds less."""
        middle = RESPONSE_SIZE // 2
        centre, size = (middle + 1, RESPONSE_SIZE) if self.as_released else (middle, SPECTRUM_SIZE)
        spectrum = torch.fft.fftn(self.impulse_response(centre), (size,) * 3)
        return spectrum.abs().square().sum(0).max().sqrt()

    def beta(self) -> Tensor:
        """How sharp the potentials are at 0. The paper keeps it above 1, and the authors' code does not."""
        return self.log_beta.exp() if self.as_released else self.log_beta.abs().exp().clamp_max(self.max_beta)

    def alpha(self, rate: Tensor) -> Tensor:
        """Each filter's scale ``(filters, 1, 1)``: R exp(s), where s is a spline in 1 / R."""
        knots: Tensor = self.scale_knots
        if self.one_layer:  # Below the last knot alpha would fall with R, and the prior grow as the data improve.
            rate = rate.clamp_min(1 / INVERSE_RATES[1])
        if self.as_released:  # The authors' code puts its knots at 0, 1, 2, ..., so it uses only the first two.
            log_scale = knots[:, :1] + (knots[:, 1:2] - knots[:, :1]) / rate
        else:
            if self.spline == "cubic":
                knots = knots @ torch.tensor(_CUBIC_TABLE.T, dtype=knots.dtype, device=knots.device)
            log_scale = piecewise_linear((1 / rate).expand(1, self.filters, 1), knots, *INVERSE_RATES)[0]
        return (rate * log_scale.exp())[:, :, None]

    def potential(self, size: Tensor, rate: Tensor) -> Tensor:
        """The potential psi of the responses' moduli ``size (..., filters, H, W)``."""
        alpha, beta = self.alpha(rate), self.beta()
        scaled = alpha * size
        sharp, soft = (huber_loss(each, torch.zeros_like(each), reduction="none") for each in (beta * scaled, scaled))
        return (sharp / beta - soft) / alpha.square()
