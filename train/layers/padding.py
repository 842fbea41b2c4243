"""Padding without ONNX's Pad, which releases of ONNX Runtime cannot run on a GPU."""

import torch
from torch import Tensor


def zero_padded(values: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Add zeros ``before`` and ``after`` the values along ``axis``."""
    zeros = torch.zeros_like(values.narrow(axis, 0, 1))
    return torch.cat([*[zeros] * before, values, *[zeros] * after], axis)


def edge_padded(values: Tensor, axis: int) -> Tensor:
    """Repeat the first and the last value along ``axis`` once."""
    last = values[(*[slice(None)] * axis, slice(-1, None))]
    return torch.cat([values.narrow(axis, 0, 1), values, last], axis)


def reflection_padded(values: Tensor, axis: int) -> Tensor:
    """Mirror one value at each end of ``axis``. An axis of size 1 is repeated."""
    last = values.shape[axis] - 1
    index = last - (last - torch.arange(-1, last + 2, device=values.device).abs()).abs()
    # On an axis of size 1 the mirrored index is negative, and the product makes it 0.
    return values.index_select(axis, index * (index > 0).long())
