"""Each step's examples. One may serve several steps, as data echoing does (Choi et al., 2019, arXiv:1907.05550).

A GPU takes examples several times as fast as its machine's cores simulate them. So they are kept on the device, and
each use gets another of their exact symmetries, to none of which the networks are invariant.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from flowinfer.runtime.engines.contract import INPUT_AXES
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.example import Example

SPACING = 4
"""This many new batches arrive between two uses of one."""


def source_steps(recipe: Recipe, first: int) -> list[int]:
    """Return, for each step from ``first`` on, the step whose batch it takes."""
    sources = []
    for phase, end in zip(recipe.phases, accumulate(phase.steps for phase in recipe.phases), strict=True):
        start = end - phase.steps
        for step in range(max(first, start), end):
            use = (step - start) % phase.uses
            earlier = step - use - use * SPACING * phase.uses
            sources.append(earlier if earlier >= start else step - use)
    return sources


def reused(sources: Sequence[int], batches: Iterator[list[Example]]) -> Iterator[list[Example]]:
    """Yield the batch of each of ``sources``. ``batches`` gives them once each, in the order of their first use."""
    last_use = {source: place for place, source in enumerate(sources)}
    kept: dict[int, list[Example]] = {}
    for place, source in enumerate(sources):
        if source not in kept:
            kept[source] = next(batches)
        yield kept.pop(source) if last_use[source] == place else kept[source]


def varied(example: Example, rng: np.random.Generator) -> Example:
    """Reorder the flow encodings, and at random reverse the readout, and mirror the plane with its phases."""
    encodings = len(example.target)
    example = _reordered(example, [0, *(1 + rng.permutation(encodings - 1)).tolist()])
    if rng.random() < 0.5:
        example = _with_readout_reversed(example)
    return _conjugated(example) if rng.random() < 0.5 else example


def _reordered(example: Example, order: list[int]) -> Example:
    index = torch.tensor(order, device=example.target.device)

    def reordered(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: values.index_select(places[0], index) if (places := _places(name, "V")) else values
            for name, values in inputs.items()
        }

    venc_cm_s = example.venc_cm_s if example.venc_cm_s.numel() < 2 else example.venc_cm_s[index[1:] - 1]
    return Example(
        reordered(example.inputs), example.target[index], example.vessels, venc_cm_s, reordered(example.withheld)
    )


def _with_readout_reversed(example: Example) -> Example:
    inputs, withheld = (
        {name: values.flip(_places(name, "X")) for name, values in each.items()}
        for each in (example.inputs, example.withheld)
    )
    return replace(
        example, inputs=inputs, withheld=withheld, target=example.target.flip(2), vessels=example.vessels.flip(0)
    )


def _conjugated(example: Example) -> Example:
    """Conjugating the samples conjugates the images and the coil maps, and mirrors them along Z and Y."""

    def conjugated(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not inputs:
            return inputs
        ky, (partitions, lines) = inputs["ky"], example.target.shape[3:]
        kz = torch.arange(partitions, device=ky.device)[:, None]
        # On an axis of even size, a flip is that mirror image shifted by one voxel, which is a ramp in k-space.
        cycles = sum((k - size // 2) / size * (1 - size % 2) for k, size in ((kz, partitions), (ky, lines)))
        ramp = torch.exp(2j * math.pi * torch.as_tensor(cycles))[..., None, None]
        changed = {name: _complex(inputs[name]).flip(_places(name, "ZY")).conj() for name in ("maps", "start")}
        changed["samples"] = _complex(inputs["samples"]).conj() * ramp
        return inputs | {name: torch.view_as_real(values.resolve_conj()) for name, values in changed.items()}

    return replace(
        example,
        inputs=conjugated(example.inputs),
        withheld=conjugated(example.withheld),
        target=example.target.flip(3, 4).conj_physical(),
        vessels=example.vessels.flip(1, 2),
    )


def _complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0], pairs[..., 1])


def _places(name: str, axes: Iterable[str]) -> list[int]:
    """Return where the input ``name`` has those of ``axes`` that it has."""
    return [INPUT_AXES[name].index(axis) for axis in axes if axis in INPUT_AXES[name]]
