"""Training losses. Images are complex ``(V, T, X, Z, Y)``, velocities ``(D, T, X, Z, Y)`` and masks ``(X, Z, Y)``."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from flowinfer.train.unrolling.example import IN_VESSEL
from flowinfer.train.unrolling.ssim import ssim

VESSEL_WEIGHT = 8.0
PRODUCT_FLOOR = 0.02
"""This bounds the gradient of a phase where the estimate has no signal."""
PATCH = 9
PATCH_STEP = 5
"""Net flow is summed over squares of ``PATCH`` voxels, round every so many voxels of a vessel."""
INTERVAL_90 = 1.645
"""Nine in ten normal errors lie within this many standard errors."""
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
    """Return the error of each encoding's phase against the reference."""
    product, true_product = (each[1:] * each[:1].conj() for each in (images, target))
    turn = product * true_product.sgn().conj()
    return torch.atan2(turn.imag, turn.real + PRODUCT_FLOOR)


def _modulus(values: Tensor) -> Tensor:
    """Return ``abs`` of complex values, several times faster, and smooth at zero."""
    return (values.real.square() + values.imag.square() + 1e-10).sqrt()


def flow_loss(images: Tensor, target: Tensor, vessels: Tensor, detail: float = 0) -> Tensor:
    """Return the error of the images and of their differences to the reference, plus that of the velocity in vessels.

    ``detail`` weighs what those hardly see: the direction of slow flow, the magnitude of blood, and a bias in speed.
    """
    weight = 1 + VESSEL_WEIGHT * vessels
    error = images - target
    loss = weighted_mean(_modulus(error), weight)
    if len(images) == 1:
        return loss
    loss = loss + 2 * weighted_mean(_modulus(error[1:] - error[:1]), weight)

    inside = vessels > IN_VESSEL
    if not inside.any():
        return loss
    images, target, counts = images[:, :, inside], target[:, :, inside], vessels[inside].square()

    def rms(values: Tensor) -> Tensor:
        """Squares let the few systolic frames count as they do in a flow measurement."""
        return (weighted_mean(values.square(), counts) + 1e-6).sqrt()

    true_phase, phase_error = flow_phase(target), _phase_error(images, target)
    phase = true_phase + phase_error
    true_speed = length(true_phase)
    speed_error = length(phase) - true_speed
    turned = length(phase / length(phase, 1e-3) - true_phase / length(true_phase, 1e-3))
    bias = weighted_mean(speed_error * true_speed, counts).abs() / rms(true_speed)
    details = 0.3 * weighted_mean(turned, counts) + rms(_modulus(images) - _modulus(target)) + bias
    return loss + 0.5 * weighted_mean(length(phase_error), counts) + rms(speed_error) + detail * details


def net_flow_loss(images: Tensor, target: Tensor, vessels: Tensor) -> Tensor:
    """Return the phase error summed over patches round vessels, in each frame and over the cycle.

    A small bias hardly shows in each voxel's error, yet it is what a flow measurement adds up. The patches take in the
    voxels beside a vessel, so that its flow does not leak into dark ones.
    """
    inside = (vessels > IN_VESSEL).flatten(0, 1)
    if len(images) == 1 or not inside.any():
        return images.new_zeros((), dtype=torch.float32)
    near = max_pool2d(inside[None].float(), 5, 1, 2)[0] > 0
    error = _phase_error(images.flatten(2, 3)[:, :, near], target.flatten(2, 3)[:, :, near])
    in_patch = torch.cdist(near.nonzero().float(), inside.nonzero()[::PATCH_STEP].float(), p=math.inf) <= PATCH // 2
    summed, counts = error @ in_patch.float() / PATCH**2, vessels.flatten(0, 1)[inside][::PATCH_STEP].square()
    return 2 * weighted_mean(length(summed), counts) + 8 * weighted_mean(length(summed.mean(1)), counts)


def error_bar_loss(error_rad: Tensor, images: Tensor, target: Tensor, vessels: Tensor) -> Tensor:
    """Return how badly the standard errors ``(V - 1, T, X, Z, Y)`` of the flow phases fit their real errors.

    This is the pinball loss of the 90% interval, on a log scale, so it is least if nine in ten lie within it.
    """
    if len(images) == 1:
        return error_rad.sum()
    true_error = (images[1:] * images[:1].conj() * target[1:].conj() * target[:1]).detach().angle().abs()
    excess = ((true_error + 1e-3) / (INTERVAL_90 * error_rad + 1e-3)).log()
    return weighted_mean(torch.maximum(0.9 * excess, -0.1 * excess), 0.05 + vessels)
