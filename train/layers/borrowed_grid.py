"""K-space on the whole grid, with the magnitudes that C+Mag borrows from neighbouring frames."""

import torch
from torch import Tensor

from flowinfer.train.unrolling.operators import Problem, SampledSense

EARLIER_BIAS_FRAMES = 0.25
"""Shifting the distances by less than half a frame makes the earlier of two equally near frames win."""
OUT_OF_REACH_FRAMES = 4096
"""A frame that lacks a point is put this far off, which is further than any scan is long."""


def squared_modulus(pairs: Tensor, axis: int = 6) -> Tensor:
    """The squared modulus; the axis of real and imaginary part stays, with size 1."""
    real, imag = (pairs * pairs).split(1, axis)
    return real + imag


class Grid:
    """The samples on the whole grid ``(T, V, Z, Y, B, X, 2, C)``; axes that a member does not vary over have size 1."""

    def __init__(self, problem: Problem) -> None:
        sampled, ky = problem.sense, problem.ky
        lines = torch.arange(sampled.lines, device=ky.device)
        all_lines = lines.expand(sampled.encodings, sampled.frames, sampled.partitions, -1)
        self.sense = SampledSense(all_lines, torch.ones_like(all_lines, dtype=problem.maps.dtype)[None], problem.maps)

        in_use = (problem.weights.sum(0) > 0).to(problem.maps.dtype)
        placement = ((ky[:, :, :, None] == lines[:, None]).to(in_use.dtype) * in_use[:, :, :, None]).transpose(0, 1)
        shape = (*placement.shape[:4], sampled.tiles)
        samples = problem.samples.permute(2, 1, 3, 4, 0, 5, 7, 6).flatten(4)
        samples = (placement @ samples).reshape(*shape, sampled.readout, 2, sampled.coils)
        self.weights = (placement @ problem.weights.permute(2, 1, 3, 4, 0)).reshape(*shape, 1, 1, 1)
        self.data = self.weights * samples
        self.acquired = placement.sum(4).reshape(*shape[:4], 1, 1, 1, 1)
        self.missing = (1 - self.acquired) * self.acquired.sum(0, keepdim=True).clamp_max(1.0)
        """This is the paper's set Delta: 1 at the points that another frame has and this one lacks."""

        # The nearest frame with each point, the earlier of two, without wrapping: real-time frames are no cycle.
        frames = torch.arange(sampled.frames, device=ky.device).to(in_use.dtype)
        distance = (frames - frames[:, None] + EARLIER_BIAS_FRAMES).abs()[:, :, None]
        distance = distance + OUT_OF_REACH_FRAMES * (1 - self.acquired.flatten(1))
        magnitudes = squared_modulus(samples).sqrt()
        flat = magnitudes.flatten(4).flatten(1, 3)
        self.borrowed = flat.gather(0, distance.argmin(1)[:, :, None].expand_as(flat)).reshape(magnitudes.shape)
