"""The data term at the two resolutions that the model works on."""

import math

import torch
from torch import Tensor

from flowinfer.train.layers.blur import Blur
from flowinfer.train.models.volumetric.planes import Planes
from flowinfer.train.unrolling.operators import SampledSense, by_slot, central_rows

CONDITIONS = 5
ALL_BUT_PLANES = (0, 1, 2, 3, 5, 6, 7)
ERROR_SHARE = 0.3
"""About this share of a level's first residual is error of the images that later stages still have to find."""
PEAK_SHARE = 0.12
"""The gradient is divided by its mean response to an error, plus this share of its strongest. Without the second, a
frame with few samples would magnify them without bound."""


class Level:
    """A weighted data term, whose gradient is about the error of the images plus the aliasing of that error.

    Each sample of each coil counts by the inverse of what is expected to be in it besides news: its noise, and the
    error that it shares with the samples round it. That is a Kalman gain with a diagonal covariance.
    """

    def __init__(
        self,
        planes: Planes,
        sense: SampledSense,
        maps: Tensor,
        data: Tensor,
        residual: Tensor,
        sample_terms: tuple[Tensor, Tensor, Tensor],
        still: Tensor | None = None,
    ) -> None:
        """``sample_terms`` are each slot's use, weight and noise. ``data`` lack the images ``still``, if given."""
        self.planes, self._sense, self._data, self._is_coarse = planes, sense, data, still is not None
        self.still = planes.still if still is None else still
        self.blur = Blur(self.still)
        used, weights, noise = sample_terms
        strength = maps.square().sum(5).flatten(3).mean(3)[:, :, None]
        noise = noise.clamp_min(1e-6)
        trust = used / noise
        power = _by_frame(residual.detach().square() * trust) / _by_frame(trust * strength).clamp_min(1e-6)
        expected = (ERROR_SHARE * _spread(power) + 1e-6) / weights.clamp_min(1e-3)
        gains = used / (expected * strength + noise)
        # A coarse voxel stands for several, and gathers the gradient of each.
        area = (4 - 2 * planes.is_2d) if self._is_coarse else 1
        points = planes.partitions * planes.lines * sense.readout * planes.encodings
        shares = (gains * strength).sum(7, keepdim=True)
        total = _by_frame(shares) + 1e-4
        peak = _by_frame((gains * strength).square() / weights.clamp_min(1e-3)) / total
        self._gains = gains * _spread(1 / (area * (area * total / points + PEAK_SHARE * peak)))
        density = total.square() / (_by_frame(shares.square()) + 1e-4) * area / points
        # In one sum each, as TensorRT-RTX fails to compile a row of them here.
        level = (used.sum(ALL_BUT_PLANES) / trust.sum(ALL_BUT_PLANES).clamp_min(1e-6))[:, None]
        ones = torch.ones_like(density)
        self._conditions = [
            (density + 1e-3).log() / 2 + 1,
            ones * ((level + 1e-6).log() / 4 + 1.3),
            ones * planes.has_neighbours[:, None],
            ones * planes.encodings / 4,
        ]

    def residual(self, images: Tensor) -> Tensor:
        return self._data - self._sense.forward(images - self.still if self._is_coarse else images)

    def gradient(self, residual: Tensor) -> Tensor:
        return self._sense.adjoint(residual * self._gains)

    def conditions(self, gradient_size: Tensor) -> Tensor:
        """Return ``(N, T, CONDITIONS)``: that size, the sampling's density, the noise, the neighbours and encodings."""
        return torch.stack([(gradient_size + 1e-3).log() / 2 + 1, *self._conditions], 2)

    def line_search(self, step: Tensor, gradient: Tensor) -> Tensor:
        """Return ``(N, T)``, at most half of the multiple of ``step`` that fits each frame's data best."""
        descent = (step * gradient).flatten(2).sum(2).relu()
        curvature = _by_frame(self._sense.forward(step).square() * self._gains)
        return descent / (descent + 2 * curvature + 1e-9)


def coarse_level(planes: Planes) -> tuple[Level, Tensor]:
    """Return the level for what moves, at half the resolution, and the residual of its still images."""
    maps = _halved(_halved(_halved(planes.maps, 1), 3), 4)
    rows = central_rows(planes.partitions, maps.shape[3])
    ky, kz = planes.ky[:, :, rows], torch.arange(planes.partitions, device=maps.device)[rows]
    data = _halved((planes.data - planes.sense.forward(planes.still))[:, :, rows], 5)
    weights = planes.weights[:, :, rows]
    band = _within_half(ky, planes.lines, maps) * _within_half(kz, planes.partitions, maps)[:, None]
    used = (weights > 0).to(maps.dtype) * by_slot(band[None])
    # In a 2D scan, pairs of readout positions are averaged.
    terms = used, weights, planes.noise[:, :, rows] / (1 + planes.is_2d)
    sense = type(planes.sense)(ky, None, maps, (planes.partitions, planes.lines))
    return Level(planes, sense, maps, data, data, terms, _halved(_halved(planes.still, 4), 5)), data


def fine_level(planes: Planes, images: Tensor) -> tuple[Level, Tensor]:
    """Return the level at full resolution, and the residual of ``images`` there."""
    residual = planes.data - planes.sense.forward(images)
    terms = (planes.weights > 0).to(images.dtype), planes.weights, planes.noise
    return Level(planes, planes.sense, planes.maps, planes.data, residual, terms), residual


def doubled(coarse: Tensor, like: Tensor) -> Tensor:
    """Interpolate the last two axes to those of ``like``, with a windowed sinc."""
    matrices = []
    for axis in (-2, -1):
        fine, wide = (torch.arange(each.shape[axis], device=like.device).to(like.dtype) for each in (like, coarse))
        lag = (fine[:, None] - 0.5) / 2 - wide
        weights = (math.pi * lag).sin() / lag * (-lag.square().clamp_max(200.0) / 8).exp()
        matrices.append(weights / weights.sum(1, keepdim=True))
    return matrices[0] @ (coarse @ matrices[1].t())


def _halved(values: Tensor, axis: int) -> Tensor:
    """Average pairs along ``axis``. An odd last entry stays as it is."""
    size = values.shape[axis]
    first = 2 * torch.arange((size + 1) // 2, device=values.device)
    return (values.index_select(axis, first) + values.index_select(axis, first + (first + 1 < size).long())) / 2


def _within_half(index: Tensor, size: int, like: Tensor) -> Tensor:
    """Return 1 in the central half of k-space, falling to 0 at its edge, where the coils mix in what lies outside."""
    room = size + 3 + 2 * (1 // size) - 4 * (index - size // 2).abs()
    return (room.to(like.dtype) / 6).clamp(0.0, 1.0)


def _by_frame(kspace: Tensor) -> Tensor:
    """Sum k-space to ``(N, T)``."""
    return kspace.flatten(5).flatten(1, 3).sum(1).sum(2).t()


def _spread(values: Tensor) -> Tensor:
    """Reorder ``(N, T)`` so that it multiplies k-space."""
    return values.t()[:, None, None, None, :, None, None, None]
