"""A loop that runs in PyTorch, and that is exported once, as an ONNX ``Loop``, rather than once for each pass."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

MARKER_DOMAIN = "flowinfer"
_loop_numbers = count()


def repeat(times: int, step: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> tuple[Tensor, ...]:
    """Run ``state = step(index, *state)`` that many ``times``. The index is a tensor; the state keeps its shapes."""
    indices = torch.arange(times, device=state[0].device)
    if not torch.onnx.is_in_onnx_export():
        for index in indices:
            state = step(index, *state)
        return state
    loop = next(_loop_numbers)
    entered = [_Marker.apply("Enter", loop, slot, times, 0, value) for slot, value in enumerate((indices[0], *state))]
    ends = step(*entered)
    # Each result reads every end, or the tracer would drop those that only the next pass needs.
    return tuple(_Marker.apply("Leave", loop, slot, times, slot - 1, *ends) for slot in range(1, len(ends) + 1))


class _Marker(torch.autograd.Function):
    """A marker shows ``flowinfer.export.loops`` where a loop's body begins and ends."""

    @staticmethod
    def forward(context: Any, kind: str, loop: int, slot: int, times: int, passed: int, *values: Tensor) -> Tensor:
        return values[passed].clone()

    @staticmethod
    def symbolic(graph: Any, kind: str, loop: int, slot: int, times: int, passed: int, *values: Any) -> Any:
        marked = graph.op(f"{MARKER_DOMAIN}::{kind}", *values, loop_i=loop, slot_i=slot, times_i=times)
        return marked.setType(values[passed].type())
