"""The papers' methods from their equations, with complex numbers, dense grids and plain 3D convolutions.

Each takes its weights under the names and in the layouts of its authors' checkpoints, and makes up any that it has not
met, so that running it also yields such a checkpoint. Images are ``(V, T, Z, Y, X)`` and k-space ``(V, T, C, Z, Y, X)``
with X in image space.
"""

import math

import numpy as np
import torch
from torch.nn import functional as nn


class Weights(dict):
    def __call__(self, name, *shape, scale=0.1, mean=0.0, dtype=torch.float32):
        if name not in self:
            self[name] = mean + scale * torch.randn(shape, dtype=dtype)
        return self[name]

    def layer(self, name, *shape, scale=0.1, dtype=torch.float32):
        return self(f"{name}.weight", *shape, scale=scale, dtype=dtype), self(
            f"{name}.bias", shape[0], scale=scale, dtype=dtype
        )


def fourier(values, transform=torch.fft.fftn):
    axes = (-3, -2)
    return torch.fft.fftshift(transform(torch.fft.ifftshift(values, axes), dim=axes, norm="ortho"), axes)


def expand(images, maps):
    return fourier(images[:, :, None] * maps)


def combine(kspace, maps):
    return (fourier(kspace, torch.fft.ifftn) * maps.conj()).sum(2)


def cg(system, right, images, steps):
    direction = residual = right - system(images)
    for _ in range(steps):
        energy, curved = residual.norm() ** 2, system(direction)
        length = energy / (direction.conj() * curved).real.sum()
        images, residual = images + length * direction, residual - length * curved
        direction = residual + residual.norm() ** 2 / energy * direction
    return images


def over(axes, images, function):
    """``function`` of ``(N, 1, ...)`` over three named ``axes``."""
    order = ["vtzyx".index(axis) for axis in ("v", *(set("tzyx") - set(axes)), *axes)]
    moved = images.permute(order)
    return function(moved.flatten(0, 1)[:, None]).reshape(moved.shape).movedim(list(range(5)), order)


def interpolate(values, knots, low, step, top):
    position = (values.clamp(low, top) - low) / step
    below = position.floor().clamp_max(69).long()
    return knots[below] + (position - below) * (knots[below + 1] - knots[below])


def jssl(weights, kspace, mask, maps, rate, conditioned=True, momentum=True, refine_maps=True):
    magnitudes = kspace.abs()[mask.expand_as(kspace)]
    scale = magnitudes.clamp_max(magnitudes.quantile(0.995)).square().mean().sqrt()
    kspace = kspace / scale
    images, step = combine(kspace, maps), 0

    def convolve(planes, name, *shape):
        layer = weights.layer(f"network.csm_refine.{name}", *shape, 3, 3, dtype=torch.complex64)
        return nn.conv2d(nn.pad(planes, (1, 1, 1, 1), mode="reflect"), *layer)

    if refine_maps:
        hidden = convolve(maps.permute(0, 3, 2, 1).flatten(0, 1)[:, None], "c1", 16, 1)
        threshold = weights("network.csm_refine.act.bias", 1, 16, 1, 1)
        hidden = hidden * (hidden.abs() + threshold).relu() / (hidden.abs() + 1e-3)
        maps = maps + convolve(hidden, "c2", 1, 16).reshape(len(maps), -1, *hidden.shape[2:]).permute(0, 3, 2, 1)
        maps = maps / maps.norm(dim=0)
    for stage in range(2):
        cell, regulariser = f"network.cell_list.{stage}.", 0
        for number, axes in enumerate(("xyz", "xyt", "yzt", "xzt"), 1):
            kernel = weights(f"{cell}conv_kernel_{axes}", 3, 1, 3, 3, 3)
            knots = weights(f"{cell}activation{number}.interpolator.coeff", 3 * 71).view(3, 71)

            def branch(values, kernel=kernel, knots=knots):
                responses = nn.conv3d(values, kernel, padding=1).unbind(1)
                shaped = [interpolate(*each, -3.5, 0.1, 3.4) for each in zip(responses, knots, strict=True)]
                return nn.conv_transpose3d(torch.stack(shaped, 1), kernel, padding=1) / 3

            regulariser = regulariser + over(axes, images.real, branch) + 1j * over(axes, images.imag, branch)
        error = torch.view_as_real(mask * expand(images, maps) - kspace)
        shaped = interpolate(error, weights(f"{cell}activation5.interpolator.coeff", 71), -7, 0.2, 6.8)
        for_prior, for_data = (
            nn.softplus(interpolate(rate, weights(f"{cell}lamb_{term}_modulation.yK", 71, 1)[:, 0], 9, 0.6, 51))
            if conditioned
            else weights(f"{cell}lamb_{term}", mean=1)
            for term in ("ru", "du")
        )
        data = combine(torch.view_as_complex(shaped), maps)
        step = for_prior * regulariser + for_data * data + momentum * weights(f"{cell}alpha").sigmoid() * step
        images = images - step
    return images * scale


def flowmodl(weights, kspace, mask, maps, rate):
    scale = kspace[mask.expand_as(kspace)].abs().square().mean().sqrt()
    images = back = combine(kspace / scale, maps)
    for cascade in range(2):
        prefix = f"cascades.{cascade}."

        def mlp(name, value, hidden, outputs, prefix=prefix):
            inner = nn.linear(value[None], *weights.layer(f"{prefix}{name}.0", hidden, 1)).relu()
            return nn.linear(inner, *weights.layer(f"{prefix}{name}.2", outputs, hidden))

        def spatial(values, name, *shape, prefix=prefix):
            layer = weights.layer(f"{prefix}denoiser.{name}", *shape, 3, 3, 3, scale=0.05)
            return nn.conv3d(nn.pad(values, (1,) * 6, mode="replicate"), *layer)

        gain, offset = mlp("denoiser.cond_mlp", (rate / 30).log() / (math.log(5) / 2), 16, 12).view(2, 6, 1, 1, 1)
        hidden = spatial(torch.cat([images.real, images.imag]).transpose(0, 1), "head", 6, 8) * (1 + gain) + offset
        for block in range(2):
            series = spatial(hidden, f"blocks.{block}.spatial", 6, 6).relu().flatten(2).permute(2, 1, 0)
            mixed = nn.conv1d(series, *weights.layer(f"{prefix}denoiser.blocks.{block}.temporal", 6, 6, 5), padding=2)
            hidden = (hidden + mixed.permute(2, 1, 0).reshape(hidden.shape)).relu() * (1 + gain) + offset
        denoised = images + torch.complex(*spatial(hidden, "tail", 8, 6).transpose(0, 1).chunk(2))
        weight = nn.softplus(weights(f"{prefix}lam_raw") + mlp("lam_mlp", rate.log(), 8, 1))
        images = cg(
            lambda x, w=weight: combine(mask * expand(x, maps), maps) + w * x, back + weight * denoised, denoised, 10
        )
    return images * scale


def clear_scale(knots, rate):
    """The paper's alpha for one filter: R exp(s), where s is linear in 1 / R between 5 knots from 1/51 to 1/9."""
    return rate * math.exp(np.interp(1 / rate, np.linspace(1 / 51, 1 / 9, 5), knots))


def clear_objective(weights, images, kspace, mask, maps, rate):
    """The objective of the authors' code, for one encoding that is scaled already."""

    def huber(values):
        return torch.where(values <= 1, values**2 / 2, values - 0.5)

    value = (mask * expand(images, maps) - kspace).norm() ** 2 / 2
    for axes in ("xyz", "tyz", "txz", "txy"):
        prefix = f"branches.{axes}."
        first, *others = (
            weights(f"{prefix}filters.{name}", *shape, 3, 3, 3, dtype=torch.complex64)
            for name, shape in (
                ("0.conv.parametrizations.weight.original", (2, 1)),
                ("1.conv.weight", (4, 2)),
                ("2.conv.weight", (16, 4)),
            )
        )

        first = first - first.mean((1, 2, 3, 4), keepdim=True)

        def filtered(values, kernels=(first, *others)):
            for kernel in kernels:
                values = nn.conv3d(values, kernel, padding=1)
            return values

        impulse = torch.zeros(1, 1, 7, 7, 7, dtype=torch.complex64)
        impulse[0, 0, 4, 4, 4] = 1
        gain = torch.fft.fftn(filtered(impulse), dim=(2, 3, 4)).abs().square().sum(1).max().sqrt()
        knots = weights(f"{prefix}scaling.s_at_knots", 1, 5, 16, scale=1, mean=-1)[0].view(5, 16, 1, 1, 1)
        alpha, beta = rate * (knots[0] + (knots[1] - knots[0]) / rate).exp(), weights(f"{prefix}beta", mean=1.5).exp()

        def potential(values, filtered=filtered, gain=gain, alpha=alpha, beta=beta):
            size = alpha * (filtered(values) / gain).abs()
            return ((huber(beta * size) / beta - huber(size)) / alpha**2).sum(1)

        value = value + weights("lmbd").sigmoid() / 4 * over(axes, images, potential).sum()
    return value


def _time_unet(weights, images, unroll):
    def norm(values, name):
        size = values.shape[1]
        return nn.group_norm(
            values, 32, weights(f"Network.{name}.weight", size, mean=1), weights(f"Network.{name}.bias", size)
        )

    def conv(values, name, outputs, size=3):
        return nn.conv2d(
            values,
            *weights.layer(f"Network.{name}", outputs, values.shape[1], size, size, scale=0.03),
            padding=size // 2,
        )

    def linear(values, name, outputs):
        return nn.linear(values, *weights.layer(f"Network.{name}", outputs, len(values)))

    def block(values, name, width, resample=lambda values: values):
        hidden = conv(resample(nn.silu(norm(values, f"{name}.in_layers.0"))), f"{name}.in_layers.2", width)
        scale, shift = linear(nn.silu(embedded), f"{name}.emb_layers.1", 2 * width).view(2, -1, 1, 1)
        hidden = conv(
            nn.silu(norm(hidden, f"{name}.out_layers.0") * (1 + scale) + shift), f"{name}.out_layers.3", width
        )
        return hidden + (
            resample(values) if values.shape[1] == width else conv(values, f"{name}.skip_connection", width, 1)
        )

    angles = unroll * 10000 ** (-torch.arange(16) / 16)
    embedded = linear(
        nn.silu(linear(torch.cat([angles.cos(), angles.sin()]), "time_embed.0", 128)), "time_embed.2", 128
    )
    deviation, mean = torch.std_mean(images, (2, 3), keepdim=True)
    skips = [conv((images - mean) / deviation, "input_blocks.0.0", 32)]
    for level, width in enumerate((32, 64, 96)):
        skips.append(block(skips[-1], f"input_blocks.{len(skips)}.0", width))
        if level < 2:
            skips.append(block(skips[-1], f"input_blocks.{len(skips)}.0", width, lambda x: nn.avg_pool2d(x, 2)))
    hidden = block(skips[-1], "middle_block.0", 96)
    qkv = nn.conv1d(
        norm(hidden, "middle_block.1.norm").flatten(2), *weights.layer("Network.middle_block.1.qkv", 288, 96, 1)
    )
    attended = nn.scaled_dot_product_attention(*qkv.mT.chunk(3, 2)).mT
    hidden = hidden + nn.conv1d(attended, *weights.layer("Network.middle_block.1.proj_out", 96, 96, 1)).view(
        hidden.shape
    )
    hidden = block(hidden, "middle_block.2", 96)
    for number, width in enumerate((96, 96, 64, 64, 32, 32)):
        hidden = block(torch.cat([hidden, skips.pop()], 1), f"output_blocks.{number}.0", width)
        if number in (1, 3):
            hidden = block(hidden, f"output_blocks.{number}.1", width, lambda x: nn.interpolate(x, scale_factor=2))
    return conv(nn.silu(norm(hidden, "out.0")), "out.2", 2) * deviation + mean


def cmag(weights, kspace, mask, maps, rate):
    """For Z = 1."""
    scale = combine(kspace, maps).abs().amax((1, 2, 3, 4), keepdim=True)
    kspace = kspace / scale[:, None]
    borrowed, frames = torch.zeros(kspace.shape), range(kspace.shape[1])
    for frame in frames:
        for other in sorted(frames, key=lambda other: (abs(other - frame), other), reverse=True):
            borrowed[:, frame] = torch.where(mask[:, other], kspace[:, other].abs(), borrowed[:, frame])
    missing = ~mask & mask.any(1, keepdim=True)
    penalties, dual_steps = (nn.softplus(weights(name, 2, mean=0.2), 20) for name in ("DataConsistency.mu", "beta"))
    lengths = nn.softplus(weights("DataConsistency.eta", 3, 2, mean=0.2), 20)
    momenta, pulls = (
        weights("DataConsistency.beta_momentum", 3, 2, mean=0.8),
        weights("DataConsistency.lamda", 2, mean=0.3),
    )
    images = first = combine(kspace, maps)
    dual = 0
    for unroll in range(2):
        planes = torch.view_as_real(images + dual)[:, :, 0].flatten(0, 1).permute(0, 3, 2, 1)
        denoised = torch.complex(*_time_unet(weights, planes, unroll + 1).mT.unbind(1)).reshape(images.shape)
        images, mean = first, 0
        for step in range(3):
            ahead = images - momenta[step, unroll] * mean
            full = expand(ahead, maps)
            pull = full - borrowed * full / (full.abs().square() + 1e-9).sqrt()
            gradient = combine(mask * full - kspace + pulls[unroll] * missing * pull, maps)
            mean = momenta[step, unroll] * mean + gradient + penalties[unroll] * (ahead - denoised + dual)
            images = images - lengths[step, unroll] * mean
        dual = dual + dual_steps[unroll] * (images - denoised)
    return images * scale
