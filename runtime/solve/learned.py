"""The solver that runs any model under the contract."""

import math
from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np

from flowinfer.runtime.data.fourier import unit_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.base import Engine, require_close
from flowinfer.runtime.engines.contract import ModelInfo, images_in
from flowinfer.runtime.engines.model import Model, choose_engine
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.solve.preparation import as_batch, prepare, select_encodings
from flowinfer.runtime.solve.solvers import Estimate, Solver
from flowinfer.runtime.solve.static import TileData, tile_data
from flowinfer.runtime.solve.tiles import Tile, small_strips, small_tiles, strips, tiles_with_halo, windows

_CHECKED: WeakSet[Engine] = WeakSet()
"""The engines whose model has passed the check of its preparation."""


class Learned(Solver):
    def __init__(
        self,
        sampling: Sampling,
        readout: int,
        coils: int,
        model: Model,
        engine: str = "cpu",
        passed_over: Callable[[str], None] = lambda reason: None,
    ) -> None:
        info = self._info = model.info
        if not info.preparation.counts_repeats:
            sampling = Sampling(sampling.shape, sampling.index)
        super().__init__(sampling, readout, coils)
        self.name, self.sha256, self.trained_on = model.name, model.sha256, info.trained_on
        self.constants, self.states_error = info.preparation, info.states_error
        self.outside_range = info.unsuited_because(sampling) or info.exceeded_by(sampling) or ""
        encodings, frames, partitions, lines = sampling.shape
        self._sizes = {
            "V": min(encodings, info.max_encodings),
            "T": frames,
            "Z": partitions,
            "Y": lines,
            "M": int(sampling.mask.sum(3).max()),
            "C": min(coils, info.preparation.coils) if info.scaling.startswith("static") else coils,
        }
        self.tiles = self._cut(readout, is_2d=partitions == 1)

        def check(candidate: Engine) -> None:
            self._batch_size(candidate)
            _check_preparation(model, candidate)

        self._engine = choose_engine(model, engine, check, passed_over)
        self.engine, self.batch = self._engine.name, self._batch_size(self._engine)

    def _cut(self, readout: int, *, is_2d: bool) -> list[Tile]:
        info, plane_bytes = self._info, self._model_plane_bytes()
        if is_2d:
            return (small_strips if info.takes_small_tiles else strips)(readout, plane_bytes)
        if info.takes_small_tiles:
            return small_tiles(readout, plane_bytes, info.tile_planes)
        if info.readout_halo and not info.readout_window:
            return tiles_with_halo(readout, info.readout_halo, plane_bytes, info.tile_planes)
        return windows(readout, info.readout_window or 1)

    def _model_plane_bytes(self) -> int:
        frames, partitions, lines, coils = (self._sizes[axis] for axis in "TZYC")
        # The graphs of format 1 hold a transform over Z for each line and coil.
        matrices = 64 * partitions * coils if self._info.format_version == 1 else 0
        return partitions * lines * (matrices + self._info.bytes_per_voxel_frame * frames)

    def plane_bytes(self) -> int:
        return super().plane_bytes() + self._model_plane_bytes()

    def _batch_size(self, engine: Engine) -> int:
        width = self.tiles[0].width
        line_matrices = 16 * math.prod(self._sizes[axis] for axis in "VTZMY")
        return engine.batch_size(self._sizes | {"X": width}, width * self._model_plane_bytes() + line_matrices)

    def estimates(self, tiles: Sequence[TileData], threads: int) -> list[Estimate]:
        return run_model(self._engine, self._info, tiles, threads)


def run_model(engine: Engine, info: ModelInfo, tiles: Sequence[TileData], threads: int = 1) -> list[Estimate]:
    """Prepare equally wide ``tiles`` of one scan, run the model on them, and undo the preparation."""
    prepared = [prepare(tile, info.scaling, info.preparation) for tile in tiles]
    inputs = as_batch([each.inputs(tile.samples, tile.sampling) for each, tile in zip(prepared, tiles, strict=True)])
    count, most = tiles[0].sampling.shape[0], info.max_encodings
    outputs = [engine.run(select_encodings(inputs, range(min(most, count))), threads)]
    with np.errstate(all="ignore"):  # The fit reports images that have diverged.
        for first in range(most, count, max(1, most - 1)):
            group = [first] if most == 1 else [0, *range(first, min(first + most - 1, count))]
            output = engine.run(select_encodings(inputs, group), threads)
            if most > 1:
                # Each group has its own estimate of the reference. Keep the phase against that, whose errors it shares.
                turn = unit_phase(images_in(outputs[0])[:, :1] * images_in(output)[:, :1].conj())
                output = output[:, 1:]
                images_in(output)[...] *= turn
            outputs.append(output)
        joined = np.moveaxis(outputs[0] if len(outputs) == 1 else np.concatenate(outputs, 1), 3, 5)
        return [
            Estimate(images_in(output) * each.unit, output[1:, ..., 2] if info.states_error else None)
            for output, each in zip(joined, prepared, strict=True)
        ]


def _check_preparation(model: Model, engine: Engine) -> None:
    """Refuse a model whose inputs this release would prepare otherwise than the one that exported it."""
    if engine in _CHECKED or not model.self_check or not (stored := model.self_check.tile):
        return
    with explained(f"this release of flowinfer cannot run {model.name} as it was exported", FlowError):
        tile = tile_data(stored["samples"], stored["maps"], Sampling.from_mask(stored["mask"]), model.info.preparation)
        images = run_model(engine, model.info, [tile])[0].images
        require_close(images, stored["solved"], engine, model.info.half_precision)
    _CHECKED.add(engine)
