"""Solve slabs, with a model or without. Their images are ``(V, T, X, Z, Y)``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowinfer.runtime.data.fourier import unit_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.base import Engine
from flowinfer.runtime.engines.model import Model, choose_engine
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import CG_SENSE, LLR, ZERO_FILLED
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.low_rank import locally_low_rank
from flowinfer.runtime.solve.preparation import MODEL_COILS, as_batch, prepare, select_encodings, static_images
from flowinfer.runtime.solve.residual import Fit
from flowinfer.runtime.solve.sense import Sense, normalise_maps
from flowinfer.runtime.solve.tiles import Tile, slabs_with_halo, strips, windows

CG_STEPS = 30
CG_DAMPING = 0.015


@dataclass(frozen=True)
class Slab:
    samples: np.ndarray
    """``(X, C, N)``, with a peak of 1, where float32 squares neither overflow nor vanish."""
    maps: np.ndarray
    """``(X, C, Z, Y)``, with a root sum of squares of 1 or 0."""
    static: np.ndarray
    """``(V, X, Z, Y)``, the time-averaged images."""


class Solver:
    """A method, set up for one scan of ``readout`` positions and ``coils``."""

    name: str
    sha256 = trained_on = outside_range = ""
    engine = "cpu"
    batch = 1
    """Slabs that are solved in one call."""

    def __init__(self, sampling: Sampling, readout: int, coils: int) -> None:
        self.sampling, self.coils = sampling, coils
        self.tiles = windows(readout, readout if sampling.shape[2] == 1 else 1)

    def plane_bytes(self) -> int:
        """A generous estimate of the memory that each readout position of a slab takes."""
        encodings, frames, partitions, lines = self.sampling.shape
        return partitions * lines * encodings * (48 * self.coils + 32 * frames)

    def images(self, slabs: Sequence[Slab], threads: int) -> list[np.ndarray]:
        raise NotImplementedError

    def fit(self, images: np.ndarray, slab: Slab) -> Fit:
        return Fit.of(images, slab.static, slab.samples, slab.maps, self.sampling)

    def solve(
        self, parts: Sequence[tuple[np.ndarray, np.ndarray | None]], threads: int = 1
    ) -> list[tuple[np.ndarray, Fit]]:
        """The images and their fit for each ``(samples, maps)``. Maps that are None are estimated."""
        slabs, units = [], []
        for samples, given in parts:
            scale = np.abs(samples).max()
            samples = samples / scale if scale > np.finfo(np.float32).tiny else np.zeros_like(samples)
            maps, shading = normalise_maps(estimate_maps(samples, self.sampling) if given is None else given)
            slabs.append(Slab(samples, maps, static_images(samples, maps, self.sampling)))
            units.append((shading, scale))
        solved = []
        for images, slab, (shading, scale) in zip(self.images(slabs, threads), slabs, units, strict=True):
            fit = self.fit(images, slab).scaled(float(scale))
            with np.errstate(all="ignore"):  # The fit reports images that have diverged.
                images *= shading * scale
            solved.append((images, fit))
        return solved


class ZeroFilled(Solver):
    name = ZERO_FILLED

    def images(self, slabs: Sequence[Slab], threads: int) -> list[np.ndarray]:
        return [Sense(slab.maps).adjoint(slab.samples, self.sampling) for slab in slabs]

    def fit(self, images: np.ndarray, slab: Slab) -> Fit:
        """It does not try to explain the data, so it is asked only to be no worse than an empty image."""
        fit = super().fit(images, slab)
        return replace(fit, allowed=1.01 * fit.data)


class CgSense(Solver):
    name = CG_SENSE

    def images(self, slabs: Sequence[Slab], threads: int) -> list[np.ndarray]:
        return [cg_sense(slab.samples, slab.maps, self.sampling) for slab in slabs]


class LowRank(Solver):
    name = LLR

    def __init__(self, sampling: Sampling, readout: int, coils: int) -> None:
        super().__init__(sampling, readout, coils)
        self.tiles = [Tile.of(0, readout)]

    def images(self, slabs: Sequence[Slab], threads: int) -> list[np.ndarray]:
        return [locally_low_rank(slab.samples, slab.maps, self.sampling, threads) for slab in slabs]


BASELINES: dict[str, type[Solver]] = {solver.name: solver for solver in (CgSense, LowRank, ZeroFilled)}


def check_baseline_engine(name: str, engine: str) -> None:
    if engine not in ("auto", "cpu"):
        raise FlowError(f"the engine '{engine}' is not available for {name}, which runs on the CPU; leave --engine out")


def cg_sense(samples: np.ndarray, maps: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Least squares, each image on its own, so nothing leaks between frames or encodings."""
    sense = Sense(maps)
    images = sense.adjoint(samples, sampling)
    # Full sampling needs no damping and so gets none.
    damping = CG_DAMPING * (1 - 1 / sampling.rate)
    for frame in np.ndindex(images.shape[:2]):
        start = np.zeros_like(images[frame])
        images[frame] = sense.solve(images[frame], sampling.mask[frame], start=start, damping=damping, steps=CG_STEPS)
    return images


class Learned(Solver):
    """Any model under the contract."""

    def __init__(
        self,
        sampling: Sampling,
        readout: int,
        coils: int,
        model: Model,
        engine: str = "cpu",
        passed_over: Callable[[str], None] = lambda reason: None,
    ) -> None:
        super().__init__(sampling, readout, coils)
        self.name, self.sha256, self._info = model.name, model.sha256, (info := model.info)
        encodings, frames, partitions, lines = sampling.shape
        self.trained_on = info.trained_on
        self.outside_range = info.unsuited_because(frames, sampling.rate) or info.exceeded_by(sampling) or ""
        self._sizes = {
            "V": min(encodings, info.max_encodings),
            "T": frames,
            "Z": partitions,
            "Y": lines,
            "M": int(sampling.mask.sum(3).max()),
            "C": min(coils, MODEL_COILS) if info.scaling == "static-image" else coils,
        }
        if partitions == 1:
            self.tiles = strips(readout, self._model_plane_bytes())
        elif info.readout_window:
            self.tiles = windows(readout, info.readout_window)
        elif info.readout_halo:
            self.tiles = slabs_with_halo(readout, info.readout_halo, self._model_plane_bytes())
        self._engine = choose_engine(model, engine, self._batch_size, passed_over)
        self.engine, self.batch = self._engine.name, self._batch_size(self._engine)

    def _model_plane_bytes(self) -> int:
        frames, partitions, lines, coils = (self._sizes[axis] for axis in "TZYC")
        return partitions * lines * (64 * partitions * coils + self._info.bytes_per_voxel_frame * frames)

    def plane_bytes(self) -> int:
        return super().plane_bytes() + self._model_plane_bytes()

    def _batch_size(self, engine: Engine) -> int:
        width = self.tiles[0].width
        line_matrices = 8 * int(np.prod([self._sizes[axis] for axis in "VTZMY"]))
        return engine.batch_size(self._sizes | {"X": width}, width * self._model_plane_bytes() + line_matrices)

    def images(self, slabs: Sequence[Slab], threads: int) -> list[np.ndarray]:
        sampling, most = self.sampling, self._info.max_encodings
        prepared = [prepare(slab.samples, slab.maps, sampling, slab.static, self._info.scaling) for slab in slabs]
        inputs = as_batch([each.inputs(slab.samples, sampling) for each, slab in zip(prepared, slabs, strict=True)])

        def run(encodings: Sequence[int]) -> np.ndarray:
            return self._engine.run(select_encodings(inputs, encodings), threads)

        count = sampling.shape[0]
        parts = [run(range(min(most, count)))]
        with np.errstate(all="ignore"):  # The fit reports images that have diverged.
            for first in range(most, count, max(1, most - 1)):
                if most == 1:
                    parts.append(run([first]))
                    continue
                group = run([0, *range(first, min(first + most - 1, count))])
                # Each group has its own estimate of the reference. Keep the phase against that, whose errors it shares.
                parts.append(group[:, 1:] * unit_phase(parts[0][:, :1] * group[:, :1].conj()))
            return [images * each.unit for images, each in zip(np.concatenate(parts, 1), prepared, strict=True)]
