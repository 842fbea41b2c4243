"""Slabs as training examples, prepared by the runtime's own functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import Dataset

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import Scaling
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.preparation import Inputs, prepare, select_encodings, static_images
from flowinfer.runtime.solve.sense import normalise_maps
from flowinfer.train.recipe import Phase, Recipe, SelfSupervision
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.random_scan import Slab, training_slab
from flowinfer.train.unrolling.example import Example


class SlabSource(Protocol):
    def draw(self, phase: Phase, rng: np.random.Generator) -> Slab: ...


class Simulator:
    def draw(self, phase: Phase, rng: np.random.Generator) -> Slab:
        slab = training_slab(phase.voxel_frames, phase, rng)
        if rng.random() >= phase.share_estimated_maps:
            return slab
        maps = estimate_maps(slab.samples, slab.sampling)
        # Estimated maps have a phase of their own; the target is the truth as seen through them.
        return replace(slab, maps=maps, images=slab.images * (maps.conj() * slab.maps).sum(1))


def augmented(slab: Slab, rng: np.random.Generator) -> Slab:
    """JSSL-VN's: a flip of the readout, a phase with a ramp along it, more noise and errors in the maps."""
    x = slice(None, None, rng.choice([1, -1]))
    cycles = rng.random() + rng.uniform(-1, 1) * np.arange(len(slab.maps)) / len(slab.maps)
    turn = np.exp(2j * np.pi * cycles).astype(np.complex64)[:, None, None]
    noise_level = rng.uniform(0, 0.04) * float(np.sqrt(np.square(np.abs(slab.samples)).mean()))
    return replace(
        slab,
        samples=slab.samples[x] * turn + noise_level * complex_noise(slab.samples.shape, rng),
        maps=normalise_maps(slab.maps[x] * (1 + rng.uniform(0, 0.1) * complex_noise(slab.maps.shape, rng)))[0],
        images=slab.images[:, :, x] * turn,
        vessels=slab.vessels[x].copy(),
    )


def withheld_points(sampling: Sampling, rule: SelfSupervision, rng: np.random.Generator) -> np.ndarray:
    """``(N,)``. A point is withheld from all encodings together, as they would give it away to one another."""
    _, frames, partitions, lines = sampling.shape
    _, frame, kz, ky = sampling.coordinates
    outer = np.hypot(kz - partitions // 2, ky - lines // 2) >= rule.kept_radius
    withheld = outer & (rng.random((frames, partitions, lines)) < rule.withheld_share)[frame, kz, ky]
    if not withheld.any():
        withheld[-1] = True
    return withheld


def make_example(slab: Slab, scaling: Scaling, encodings: Sequence[int], withheld: np.ndarray | None = None) -> Example:
    """``withheld (N,)`` marks the samples that a self-supervised model must predict."""
    samples, sampling = slab.samples, slab.sampling
    seen = (samples, sampling) if withheld is None else _part(slab, ~withheld)
    preparation = prepare(samples, slab.maps, sampling, static_images(seen[0], slab.maps, seen[1]), scaling)

    def tensors(inputs: Inputs) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in select_encodings(inputs, encodings).items()}

    unit = np.where(np.abs(preparation.unit) > TINY, preparation.unit, 1)
    venc_cm_s = np.resize(np.array(slab.venc_cm_s, np.float32), sampling.shape[0] - 1)
    return Example(
        inputs=tensors(preparation.inputs(*seen)),
        target=torch.from_numpy((slab.images / unit)[list(encodings)].astype(np.complex64)),
        vessels=torch.from_numpy(slab.vessels),
        venc_cm_s=torch.from_numpy(venc_cm_s[[number - 1 for number in encodings[1:]]]),
        withheld={} if withheld is None else tensors(preparation.inputs(*_part(slab, withheld))),
    )


def _part(slab: Slab, keep: np.ndarray) -> tuple[np.ndarray, Sampling]:
    return slab.samples[..., keep], Sampling(slab.sampling.shape, slab.sampling.index[keep])


class Batches(Dataset[list[Example]]):
    """The batch of a ``step`` depends only on the recipe and the ``stream``, so a resumed run sees the same data."""

    def __init__(
        self, recipe: Recipe, supervised: Sequence[SlabSource], self_supervised: Sequence[SlabSource], stream: int = 0
    ) -> None:
        self._recipe, self._supervised, self._self_supervised = recipe, supervised, self_supervised
        self._stream = stream

    def __getitem__(self, step: int) -> list[Example]:
        rng, phase = np.random.default_rng([self._recipe.seed, step, self._stream]), self._recipe.phase(step)
        makers = [self._labelled] * bool(self._supervised) + [self._unlabelled] * bool(self._self_supervised)
        with threadpool_limits(1, user_api="blas"):
            return [make(phase, rng) for make in makers for _ in range(phase.batch)]

    def _labelled(self, phase: Phase, rng: np.random.Generator) -> Example:
        slab = self._supervised[int(rng.integers(len(self._supervised)))].draw(phase, rng)
        slab = augmented(slab, rng) if self._recipe.augment else slab
        return make_example(slab, self._recipe.scaling, _encodings(slab, phase.one_encoding, rng))

    def _unlabelled(self, phase: Phase, rng: np.random.Generator) -> Example:
        rule, number = self._recipe.self_supervision, int(rng.integers(len(self._self_supervised)))
        slab = self._self_supervised[number].draw(phase, rng)
        split_rng = np.random.default_rng([number, int(rng.integers(rule.splits))]) if rule.splits else rng
        withheld = withheld_points(slab.sampling, rule, split_rng)
        return make_example(slab, self._recipe.scaling, _encodings(slab, rule.one_encoding, rng), withheld)


def _encodings(slab: Slab, only_one: bool, rng: np.random.Generator) -> list[int]:
    """One at random, or the reference with up to three others, which is what the models take."""
    count = slab.sampling.shape[0]
    if only_one:
        return [int(rng.integers(count))]
    return list(range(count)) if count <= 4 else [0, *sorted(rng.choice(range(1, count), 3, replace=False).tolist())]
