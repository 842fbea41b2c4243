"""Learned piecewise-linear functions."""

import torch
from torch import Tensor


def piecewise_linear(values: Tensor, knots: Tensor, low: float, high: float, top: float | None = None) -> Tensor:
    """Each channel of ``values (N, F, ...)`` through its row of ``knots (F, K)``, which spread evenly from ``low`` to
    ``high``. Values are first clamped between ``low`` and ``top``, which is ``high`` unless it is given.
    """
    intervals = int(knots.shape[1]) - 1
    spacing = (high - low) / intervals
    last = float(intervals) if top is None else (top - low) / spacing
    position = (values * (1 / spacing) + (-low / spacing)).clamp(0.0, last).flatten(2)
    slopes = torch.cat([knots[:, 1:] - knots[:, :-1], 0 * knots[:, :1]], 1)
    offsets = knots - slopes * torch.arange(intervals + 1, device=knots.device)
    index = position.long()
    slope, offset = (table[None].expand(values.shape[0], -1, -1).gather(2, index) for table in (slopes, offsets))
    return (slope * position + offset).reshape(values.shape)
