"""Tiny simulated slabs for the tests of the models."""

import numpy as np
import torch

from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import simulate_slab


def small_slab(encodings=4, readout=4, partitions=6, rate=10, pattern=Pattern.KT_GAUSSIAN):
    rng = np.random.default_rng(0)
    return simulate_slab(sampling_mask(pattern, (encodings, 5, partitions, 12), rate, rng), readout, 3, 20, rng)


def dense(slab):
    """K-space, mask, maps and R, as ``paper_equations`` takes them."""
    kspace = np.zeros((*slab.samples.shape[:2], *slab.sampling.shape), np.complex64)
    kspace[:, :, slab.sampling.mask] = slab.samples
    arrays = (
        kspace.transpose(2, 3, 1, 4, 5, 0),
        slab.sampling.mask[:, :, None, ..., None],
        slab.maps.transpose(1, 2, 3, 0),
    )
    return *map(torch.from_numpy, arrays), torch.tensor(slab.sampling.rate)
