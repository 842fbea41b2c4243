"""Simulated training examples, prepared by the runtime's own functions."""

from dataclasses import dataclass

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import Dataset

from flowinfer.runtime.coil_maps import estimate_maps
from flowinfer.runtime.preparation import prepare, static_images
from flowinfer.train.recipe import Recipe
from flowinfer.train.simulation.random_scan import Slab, training_slab

ESTIMATED_MAPS_SHARE = 0.6


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]
    target: Tensor
    """Complex ``(V, T, X, Z, Y)``, in the model's units."""
    vessels: Tensor
    """``(X, Z, Y)``, the share of each voxel that is flowing blood."""


def make_example(slab: Slab, rng: np.random.Generator) -> Example:
    estimated = rng.random() < ESTIMATED_MAPS_SHARE
    maps = estimate_maps(slab.samples, slab.sampling) if estimated else slab.maps
    prepared = prepare(slab.samples, maps, slab.sampling, static_images(slab.samples, maps, slab.sampling))
    # Estimated maps have a phase of their own; the target is the truth as seen through them.
    target = slab.images * (maps.conj() * slab.maps).sum(1) / prepared.unit
    inputs = {name: torch.from_numpy(array) for name, array in prepared.inputs.items()}
    return Example(inputs, torch.from_numpy(target), torch.from_numpy(slab.vessels))


class SimulatedBatches(Dataset[list[Example]]):
    """The batch of a ``step`` depends only on the recipe, so a resumed run sees the same data."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __getitem__(self, step: int) -> list[Example]:
        rng, phase = np.random.default_rng([self._recipe.seed, step]), self._recipe.phase(step)
        with threadpool_limits(1, user_api="blas"):
            return [make_example(training_slab(phase.voxel_frames, phase, rng), rng) for _ in range(phase.batch)]
