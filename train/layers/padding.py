"""Padding without ONNX's Pad, which releases of ONNX Runtime cannot run on a GPU."""

import torch
from torch import Tensor


def zero_padded(values: Tensor, axis: int, before: int, after: int) -> Tensor:
    zeros = torch.zeros_like(values.narrow(axis, 0, 1))
    return torch.cat([*[zeros] * before, values, *[zeros] * after], axis)


def edge_padded(values: Tensor, axis: int) -> Tensor:
    """By one on each side."""
    last = values[(*[slice(None)] * axis, slice(-1, None))]
    return torch.cat([values.narrow(axis, 0, 1), values, last], axis)


def reflection_padded(values: Tensor, axis: int) -> Tensor:
    """By one on each side. An axis of size 1 is repeated."""
    last = values.shape[axis] - 1
    index = last - (last - torch.arange(-1, last + 2, device=values.device).abs()).abs()
    return values.index_select(axis, index * (index > 0).long())
