"""Tiny simulated tiles for the tests of the models."""

import numpy as np
import torch

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import simulate_tile


def small_tile(encodings=4, readout=4, partitions=6, rate=10, pattern=Pattern.KT_GAUSSIAN):
    rng = np.random.default_rng(0)
    sampling = Sampling.from_mask(sampling_mask(pattern, (encodings, 5, partitions, 12), rate, rng))
    return simulate_tile(sampling, readout, 3, 20, rng)


def dense(tile):
    """K-space, mask, maps and R, as ``paper_equations`` takes them."""
    kspace = np.zeros((*tile.sampling.shape, *tile.samples.shape[1:]), np.complex64)
    kspace[tile.sampling.mask] = tile.samples
    arrays = (np.moveaxis(kspace, 4, 2), tile.sampling.mask[:, :, None, ..., None], tile.maps)
    return *map(torch.from_numpy, arrays), torch.tensor(tile.sampling.rate)
