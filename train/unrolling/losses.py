"""Training losses. Images are complex ``(V, T, X, Z, Y)``, velocities ``(D, T, X, Z, Y)`` and masks ``(X, Z, Y)``."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from flowinfer.train.unrolling.example import IN_VESSEL
from flowinfer.train.unrolling.ssim import ssim

VESSEL_WEIGHT = 8.0
SSIM_LEVEL_WEIGHTS = (0.0448, 0.2856, 0.3001)


def length(vectors: Tensor, floor: float = 1e-6) -> Tensor:
    """Over the first axis, and smooth at zero."""
    return (vectors.square().sum(0) + floor).sqrt()


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0 where there is no weight."""
    values, weights = torch.broadcast_tensors(values, weights)
    return (values * weights).sum() / weights.sum().clamp_min(1e-8)


def flow_phase(images: Tensor) -> Tensor:
    """The phase of each encoding against the reference. The offset keeps the gradient finite where there is none."""
    product = images[1:] * images[:1].conj()
    return torch.atan2(product.imag, product.real + 1e-8)


def cosine_distance(velocity: Tensor, target: Tensor, floor: float) -> Tensor:
    """``(T, X, Z, Y)``: one minus the cosine of the angle between the vectors."""
    return 1 - ((velocity * target).sum(0) / (length(velocity, 1e-12) * length(target, 1e-12) + floor)).clamp(-1, 1)


def l1_l2(values: Tensor, target: Tensor) -> Tensor:
    """The relative l2 error plus the relative l1 error, of real or complex values; 0 for an empty target."""
    error, size = (values - target).abs() * target.any(), target.abs()
    return error.norm() / size.norm().clamp_min(1e-12) + error.sum() / size.sum().clamp_min(1e-12)


def multiscale_ssim_loss(images: Tensor, target: Tensor, roi: Tensor) -> Tensor:
    """Between levels Z and Y are halved, where they can be."""
    levels = [images.abs().flatten(0, 1), target.abs().flatten(0, 1), roi]
    similarity = torch.zeros((), device=roi.device)
    for weight in SSIM_LEVEL_WEIGHTS:
        similarity = similarity + weight / sum(SSIM_LEVEL_WEIGHTS) * ssim(*levels)
        levels = [avg_pool2d(each, [min(2, size) for size in each.shape[-2:]]) for each in levels]
    return 1 - similarity


def _phase_error(images: Tensor, target: Tensor) -> Tensor:
    """Of each encoding against the reference. The floor bounds its gradient where the estimate has no signal."""
    product, true_product = (each[1:] * each[:1].conj() for each in (images, target))
    turn = product * true_product.sgn().conj()
    return torch.atan2(turn.imag, turn.real + 0.02)


def flow_loss(images: Tensor, target: Tensor, vessels: Tensor, detail: float = 0) -> Tensor:
    """The error of the images and of their differences to the reference, plus that of the velocity in vessels.

    ``detail`` weighs what those hardly see: the direction of slow flow, and the magnitude of blood.
    """
    weight = 1 + VESSEL_WEIGHT * vessels
    error = images - target
    loss = weighted_mean(error.abs(), weight)
    if len(images) == 1:
        return loss
    loss = loss + 2 * weighted_mean((error[1:] - error[:1]).abs(), weight)

    inside = vessels > IN_VESSEL
    if not inside.any():
        return loss
    true_phase = flow_phase(target[:, :, inside])
    phase_error = _phase_error(images[:, :, inside], target[:, :, inside])
    phase = true_phase + phase_error
    speed, true_speed = length(phase), length(true_phase)
    # Squared, so that the few systolic frames count as they do in a flow measurement.
    speed_error = ((speed - true_speed).square().mean() + 1e-6).sqrt()
    turned = phase / length(phase, 1e-3) - true_phase / length(true_phase, 1e-3)
    magnitude_error = ((images[:, :, inside].abs() - target[:, :, inside].abs()).square().mean() + 1e-6).sqrt()
    return (
        loss + 0.5 * length(phase_error).mean() + speed_error + detail * (0.3 * length(turned).mean() + magnitude_error)
    )


def net_flow_loss(images: Tensor, target: Tensor, vessels: Tensor) -> Tensor:
    """The phase error summed over patches round vessels, in each frame and over the cycle.

    A small bias hardly shows in each voxel's error, yet it is what a flow measurement adds up.
    """
    inside = (vessels > IN_VESSEL).flatten(0, 1)
    if len(images) == 1 or not inside.any():
        return images.new_zeros((), dtype=torch.float32)
    near = max_pool2d(inside[None].float(), 5, 1, 2)
    error = _phase_error(images, target).flatten(2, 3) * near
    summed = avg_pool2d(pad(error, (4, 4, 4, 4)), 9, 1)[:, :, inside]
    return 2 * length(summed).mean() + 8 * length(summed.mean(1)).mean()
