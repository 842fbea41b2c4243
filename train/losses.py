"""Training losses. Images are complex ``(V, T, X, Z, Y)`` and ``vessels`` is ``(X, Z, Y)``."""

import torch
from torch import Tensor

VESSEL_WEIGHT = 8.0


def _length(vectors: Tensor) -> Tensor:
    """Over the first axis, and smooth at zero."""
    return (vectors.square().sum(0) + 1e-6).sqrt()


def flow_loss(images: Tensor, target: Tensor, vessels: Tensor) -> Tensor:
    """The error of the images and of their differences to the reference, plus that of the velocity in vessels."""
    weight = 1 + VESSEL_WEIGHT * vessels
    weight = weight / weight.mean()
    error = images - target
    loss = (weight * error.abs()).mean()
    if len(images) == 1:
        return loss
    loss = loss + 2 * (weight * (error[1:] - error[:1]).abs()).mean()

    inside = vessels > 0.4
    if not inside.any():
        return loss
    product, true_product = (each[1:, :, inside] * each[:1, :, inside].conj() for each in (images, target))
    true_phase = true_product.angle()
    # The floor bounds the gradient of the angle where the estimate has no signal yet.
    turn = product * true_product.sgn().conj()
    phase_error = torch.atan2(turn.imag, turn.real + 0.02)
    speed, true_speed = _length(true_phase + phase_error), _length(true_phase)
    # Squared, so that the few systolic frames count as they do in a flow measurement.
    speed_error = ((speed - true_speed).square().mean() + 1e-6).sqrt()
    return loss + 0.5 * _length(phase_error).mean() + speed_error
