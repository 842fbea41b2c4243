"""Check that an exported model computes what its PyTorch model does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.base import Engine
from flowinfer.runtime.engines.contract import Inputs, ModelInfo, images_in
from flowinfer.runtime.solve.preparation import as_batch, prepare, select_encodings
from flowinfer.runtime.solve.static import TileData, tile_data
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import simulate_tile

VENC_CM_S = 150.0
SNR = 20
TOLERANCE = 1e-4
VELOCITY_TOLERANCE_CM_S = 0.005 * VENC_CM_S
CASES = {
    "odd": ((4, 9, 3, 15, 21), 7, 8),
    "even": ((4, 8, 2, 12, 24), 10, 6),
    "smaller": ((2, 3, 1, 4, 6), 2, 2),
    "larger": ((2, 12, 1, 20, 48), 12, 20),
    "2D": ((2, 10, 14, 1, 33), 6, 4),
    "one frame, encoding and coil": ((1, 1, 1, 8, 9), 1, 2),
}
"""Each case states (V, T, X, Z, Y), the coils and R."""
SELF_CHECK_CASE = ((2, 4, 2, 6, 9), 3, 3)


@dataclass(frozen=True)
class Difference:
    relative: float
    """That of the whole output, in the l2 norm."""
    velocity_cm_s: float
    """The largest in any voxel with signal, at a VENC of ``VENC_CM_S``."""

    def is_accepted(self, is_half: bool) -> bool:
        """This is False for NaN."""
        return self.velocity_cm_s < VELOCITY_TOLERANCE_CM_S and self.relative <= (1e-2 if is_half else TOLERANCE)

    def __str__(self) -> str:
        return f"{self.relative:.1e} relative, {self.velocity_cm_s:.1e} cm/s"


def case_tile(case: tuple[tuple[int, ...], int, int], info: ModelInfo) -> TileData:
    """Simulate a tile of the sizes, coils and R of ``case``."""
    (encodings, frames, readout, partitions, lines), coils, rate = case
    rng = np.random.default_rng(0)
    shape = (encodings, frames, partitions, lines)
    sampling = Sampling.from_mask(sampling_mask(Pattern.KT_GAUSSIAN_PER_ENCODING, shape, rate, rng))
    tile = simulate_tile(sampling, readout if info.readout_halo or partitions == 1 else 1, coils, SNR, rng)
    return tile_data(tile.samples, tile.maps, sampling, info.preparation)


def case_inputs(case: tuple[tuple[int, ...], int, int], info: ModelInfo) -> Inputs:
    tile = case_tile(case, info)
    return prepare(tile, info.scaling, info.preparation).inputs(tile.samples, tile.sampling)


def parity_inputs(info: ModelInfo) -> Iterator[tuple[str, Inputs]]:
    for name, case in CASES.items():
        yield name, (inputs := case_inputs(case, info))
        if name == "even":
            zero = inputs | {key: 0 * inputs[key] for key in ("samples", "weights", "maps", "start")}
            yield "all zero", zero
            yield (
                "batch",
                as_batch([select_encodings(inputs, order) | {"ky": inputs["ky"][:2]} for order in ([0, 1], [1, 0])]),
            )


def differences(exported: Engine, original: Engine, info: ModelInfo) -> dict[str, Difference]:
    return {name: _difference(exported.run(inputs), original.run(inputs)) for name, inputs in parity_inputs(info)}


def _difference(output: np.ndarray, expected_output: np.ndarray) -> Difference:
    """Compare two outputs of the model contract."""
    if output.shape != expected_output.shape:
        return Difference(np.inf, np.inf)
    images, expected = images_in(output), images_in(expected_output)
    # Inputs have a scale of about 1, so an output far below that is empty, and its rounding does not count.
    relative = float(
        np.linalg.norm(output - expected_output) / max(np.linalg.norm(expected_output), 0.05 * expected.size**0.5)
    )
    magnitude = np.abs(expected).min(1)
    with np.errstate(all="ignore"):
        turn = images.astype(np.complex128) * expected.conj()
        turned_rad = np.abs(flow_phase(turn.swapaxes(0, 1))).max(0, initial=0)
    has_signal = magnitude > max(0.25 * np.percentile(magnitude, 95), 1e-3)
    return Difference(relative, float(turned_rad[has_signal].max(initial=0)) * VENC_CM_S / np.pi)
