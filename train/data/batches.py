"""Tiles as training examples, prepared by the runtime's own functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.utils.data import Dataset

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import CONSTANTS, Inputs, PreparationConstants, Scaling
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.preparation import prepare, select_encodings
from flowinfer.runtime.solve.sense import normalise_maps
from flowinfer.runtime.solve.static import TileData, static_images, tile_data
from flowinfer.train.recipe import Phase, Recipe, SelfSupervision
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.random_scan import LabelledTile, training_tile
from flowinfer.train.unrolling.example import Example

MAX_ENCODINGS = 4
MAX_ADDED_NOISE = 0.04
MAX_MAP_ERROR = 0.1
"""JSSL-VN's augmentation adds up to these shares of the samples' and of the maps' size."""


class TileSource(Protocol):
    def draw(self, phase: Phase, rng: np.random.Generator) -> LabelledTile: ...


@dataclass(frozen=True)
class Simulator:
    constants: PreparationConstants = CONSTANTS

    def draw(self, phase: Phase, rng: np.random.Generator) -> LabelledTile:
        is_estimated = rng.random() < phase.share_estimated_maps
        tile = training_tile(phase.voxel_frames, phase, rng, may_fold=is_estimated)
        if not is_estimated:
            return tile
        maps = estimate_maps(tile.samples, tile.sampling, self.constants)(slice(None))
        return tile.seen_through(tile_data(tile.samples, maps, tile.sampling, self.constants))


def augmented(tile: LabelledTile, rng: np.random.Generator) -> LabelledTile:
    """Apply JSSL-VN's flip of the readout, phase with a ramp along it, added noise and errors in the maps."""
    x, readout = slice(None, None, rng.choice([1, -1])), tile.samples.shape[2]
    cycles = rng.random() + rng.uniform(-1, 1) * np.arange(readout) / readout
    turn = np.exp(2j * np.pi * cycles).astype(np.complex64)
    noise_level = rng.uniform(0, MAX_ADDED_NOISE) * float(np.sqrt(np.square(np.abs(tile.samples)).mean()))
    map_error = rng.uniform(0, MAX_MAP_ERROR) * complex_noise(tile.maps.shape, rng)
    return replace(
        tile,
        samples=tile.samples[..., x] * turn + noise_level * complex_noise(tile.samples.shape, rng),
        maps=normalise_maps(tile.maps[..., x] * (1 + map_error))[0],
        images=tile.images[..., x] * turn,
        vessels=tile.vessels[..., x],
        static=None,
    )


def withheld_points(sampling: Sampling, rule: SelfSupervision, rng: np.random.Generator) -> np.ndarray:
    """Return ``(N,)``. A point is withheld from all encodings together, as they would give it away to one another."""
    _, frames, partitions, lines = sampling.shape
    _, frame, kz, ky = sampling.coordinates
    outer = np.hypot(kz - partitions // 2, ky - lines // 2) >= rule.kept_radius
    withheld = outer & (rng.random((frames, partitions, lines)) < rule.withheld_share)[frame, kz, ky]
    if not withheld.any():
        withheld[-1] = True
    return withheld


def make_example(
    tile: LabelledTile,
    scaling: Scaling,
    encodings: Sequence[int],
    withheld: np.ndarray | None = None,
    constants: PreparationConstants = CONSTANTS,
) -> Example:
    """Prepare ``tile`` for a model. ``withheld (N,)`` marks the samples that a self-supervised one must predict."""

    def part(keep: np.ndarray) -> tuple[np.ndarray, Sampling]:
        return tile.samples[keep], tile.sampling.where(keep)

    def tensors(inputs: Inputs) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in select_encodings(inputs, encodings).items()}

    def readout_first(volumes: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(np.moveaxis(volumes, -1, -3)))

    samples, sampling = (tile.samples, tile.sampling) if withheld is None else part(~withheld)
    static = tile.static
    if static is None or withheld is not None:
        static = static_images(samples, tile.maps, sampling, constants)
    preparation = prepare(TileData(tile.samples, tile.sampling, tile.maps, static), scaling, constants)
    unit = np.where(np.abs(preparation.unit) > TINY, preparation.unit, 1)
    venc_cm_s = np.resize(np.array(tile.venc_cm_s, np.float32), sampling.shape[0] - 1)
    return Example(
        inputs=tensors(preparation.inputs(samples, sampling)),
        target=readout_first((tile.images * (1 / unit))[list(encodings)].astype(np.complex64)),
        vessels=readout_first(tile.vessels),
        venc_cm_s=torch.from_numpy(venc_cm_s[[number - 1 for number in encodings[1:]]]),
        withheld={} if withheld is None else tensors(preparation.inputs(*part(withheld))),
    )


class Batches(Dataset[list[Example]]):
    """The batch of a ``step`` depends only on the recipe and the ``stream``, so a resumed run sees the same data."""

    def __init__(
        self, recipe: Recipe, supervised: Sequence[TileSource], self_supervised: Sequence[TileSource], stream: int = 0
    ) -> None:
        self._recipe, self._supervised, self._self_supervised = recipe, supervised, self_supervised
        self._stream = stream

    def __getitem__(self, step: int) -> list[Example]:
        rng, phase = np.random.default_rng([self._recipe.seed, step, self._stream]), self._recipe.phase(step)
        makers = [self._labelled] if self._supervised else []
        if self._self_supervised:
            makers.append(self._unlabelled)
        with _thread_pools().limit(limits=1, user_api="blas"):
            return [make(phase, rng) for make in makers for _ in range(phase.batch)]

    def _labelled(self, phase: Phase, rng: np.random.Generator) -> Example:
        tile = self._supervised[int(rng.integers(len(self._supervised)))].draw(phase, rng)
        tile = augmented(tile, rng) if self._recipe.augment else tile
        return make_example(
            tile, self._recipe.scaling, _encodings(tile, phase.one_encoding, rng), None, self._recipe.preparation
        )

    def _unlabelled(self, phase: Phase, rng: np.random.Generator) -> Example:
        rule, number = self._recipe.self_supervision, int(rng.integers(len(self._self_supervised)))
        tile = self._self_supervised[number].draw(phase, rng)
        split_rng = np.random.default_rng([number, int(rng.integers(rule.splits))]) if rule.splits else rng
        withheld = withheld_points(tile.sampling, rule, split_rng)
        return make_example(
            tile, self._recipe.scaling, _encodings(tile, rule.one_encoding, rng), withheld, self._recipe.preparation
        )


@cache
def _thread_pools() -> ThreadpoolController:
    """Find the libraries' thread pools once, as the search takes as long as a small example."""
    return ThreadpoolController()


def _encodings(tile: LabelledTile, only_one: bool, rng: np.random.Generator) -> list[int]:
    """Choose one at random, or the reference with up to three others, which is what the models take."""
    count = tile.sampling.shape[0]
    if only_one:
        return [int(rng.integers(count))]
    if count <= MAX_ENCODINGS:
        return list(range(count))
    return [0, *sorted(rng.choice(range(1, count), MAX_ENCODINGS - 1, replace=False).tolist())]
