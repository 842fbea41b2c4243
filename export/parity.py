"""Check that an exported model computes what its PyTorch model does."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from flowinfer.runtime.engine import OnnxModel
from flowinfer.runtime.fourier import TINY
from flowinfer.runtime.preparation import prepare, static_images
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import simulate_slab

TOLERANCE = 1e-4
CASES = {
    "odd": ((4, 9, 1, 15, 31), 7, 8),
    "even": ((4, 8, 1, 12, 24), 10, 6),
    "smaller": ((2, 3, 1, 4, 6), 2, 2),
    "larger": ((4, 20, 1, 36, 80), 12, 30),
    "2D": ((2, 10, 24, 1, 33), 6, 4),
    "one frame, encoding and coil": ((1, 1, 1, 8, 9), 1, 2),
}
"""(V, T, X, Z, Y), coils and R."""


def parity_inputs() -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    rng = np.random.default_rng(0)
    for name, ((encodings, frames, readout, partitions, lines), coils, rate) in CASES.items():
        mask = sampling_mask(Pattern.KT_GAUSSIAN_PER_ENCODING, (encodings, frames, partitions, lines), rate, rng)
        slab = simulate_slab(mask, readout, coils, 20, rng)
        inputs = prepare(
            slab.samples, slab.maps, slab.sampling, static_images(slab.samples, slab.maps, slab.sampling)
        ).inputs
        yield name, inputs
        if name == "even":
            zero = {key: values if key == "ky" else np.zeros_like(values) for key, values in inputs.items()}
            yield "all zero", zero
            yield (
                "batch",
                {
                    key: values if key == "ky" else np.concatenate([values, zero[key], values[:, ::-1]])
                    for key, values in inputs.items()
                },
            )


def parity_errors(model: nn.Module, exported: OnnxModel) -> dict[str, float]:
    """The relative l2 difference between the two in each case; NaN if either is not finite."""
    errors = {}
    for name, inputs in parity_inputs():
        with torch.no_grad():
            pairs = model(**{key: torch.from_numpy(values) for key, values in inputs.items()})
        expected = torch.view_as_complex(pairs.contiguous()).numpy()
        errors[name] = float(np.linalg.norm(exported.run(inputs) - expected) / np.linalg.norm(expected).clip(TINY))
    return errors
