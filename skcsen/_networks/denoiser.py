"""The network that denoises signals, and its loss.

Its input is a noisy signal ``r``, followed by each atom's noise variance ``t``. Its output
holds the prior parameters from which :mod:`skcsen._networks.posterior` computes the
posterior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from skcsen._base.types import Tensor
from skcsen._networks.backend import keras, ops
from skcsen._networks.posterior import (
    MAX_NOISE_VARIANCE,
    MIN_NOISE_VARIANCE,
    DenoiserLayout,
    compute_atom_posterior,
)

if TYPE_CHECKING:
    from skcsen._networks.architectures import LayerFactory

#: The maximum number of grid cells in the U-Net's dense bottleneck layer.
MAX_BOTTLENECK_CELLS = 64
#: The maximum number of atoms for which a dense network replaces the U-Net.
MAX_DENSE_ATOMS = 16


def predict_prior_parameters(
    inputs: Tensor, layout: DenoiserLayout, apply_backbone: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the prior parameters, (batch, n_outputs * n_atoms), for rows ``[r, t]``.

    ``apply_backbone`` maps feature maps to maps with ``layout.n_outputs`` channels.
    """
    *r_parts, t = layout.split_parts(inputs)
    clipped_t = ops.clip(t, MIN_NOISE_VARIANCE, MAX_NOISE_VARIANCE)
    features = _compute_features(r_parts, t=t, clipped_t=clipped_t, layout=layout)
    maps = ops.reshape(apply_backbone(features), (-1, t.shape[1], layout.n_outputs))
    outputs = keras.layers.Flatten()(ops.transpose(maps, (0, 2, 1)))
    log_variance, *other_outputs = layout.split_parts(outputs)
    variance = ops.exp(ops.tanh(log_variance / 12) * 12)
    if layout.is_sparse:
        return ops.concatenate([variance, *other_outputs], axis=1)
    # Predict a correction to the Wiener estimate r / (1 + t), scaled by
    # sqrt(wiener_variance), so that the network outputs have a similar magnitude at all
    # noise levels.
    wiener_variance = clipped_t / (1 + clipped_t)
    means = [
        r / (1 + t) + correction * ops.sqrt(wiener_variance)
        for r, correction in zip(r_parts, other_outputs, strict=True)
    ]
    return ops.concatenate([variance * wiener_variance, *means], axis=1)


def _compute_features(
    r_parts: list[Tensor], t: Tensor, clipped_t: Tensor, layout: DenoiserLayout
) -> Tensor:
    """Return maps of the scaled values, their log signal-to-noise ratios, and log ``t``."""
    reshape_to_map = keras.layers.Reshape((layout.n_rows, layout.n_columns, 1))
    wiener_gains = 1 / (1 + t)
    gains = wiener_gains / ops.sqrt(ops.mean(wiener_gains, axis=1, keepdims=True))
    values = [reshape_to_map(r * gains) for r in r_parts]
    noise_std = reshape_to_map(ops.sqrt(clipped_t))
    details = values
    if not layout.is_sparse:
        details = [_subtract_neighbour_mean(part) for part in values]
    log_snrs = [
        ops.sign(part) * ops.log(1 + ops.abs(part) / noise_std) / 2 for part in details
    ]
    return ops.concatenate([*values, *log_snrs, ops.log(noise_std) / 2 + 0.75], axis=-1)


def _subtract_neighbour_mean(maps: Tensor) -> Tensor:
    """High-pass filter ``maps``, using 2 neighbours on a 1-D grid and 4 on a 2-D grid."""
    padded = ops.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)])
    horizontal_mean = (padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]) / 2
    vertical_mean = (padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1]) / 2
    if maps.shape[1] == 1:
        return maps - horizontal_mean
    return maps - (horizontal_mean + vertical_mean) / 2


def apply_unet(maps: Tensor, factory: "LayerFactory", layout: DenoiserLayout) -> Tensor:
    """Apply a U-Net of residual blocks, with a dense layer at its bottleneck."""
    if layout.n_atoms <= MAX_DENSE_ATOMS:
        flattened = keras.layers.Flatten()(maps)
        hidden = factory.apply_dense(flattened, 16 * layout.width, "relu")
        return factory.apply_dense(hidden, layout.n_atoms * layout.n_outputs, gain=0)
    stride = 4 if factory.is_1d else 2
    kernel_size = 5 if factory.is_1d else 3
    depth = max(1, math.ceil(math.log2(layout.n_atoms / MAX_BOTTLENECK_CELLS) / 2))
    mean_noise_feature = ops.mean(maps[..., -1:], axis=(1, 2))
    noise_embedding = factory.apply_dense(mean_noise_feature, 16, "tanh", gain=3)

    def apply_residual_block(x: Tensor) -> Tensor:
        """Apply a block whose channel gains depend on ``noise_embedding``."""
        n_channels = x.shape[-1]
        modulation = factory.apply_dense(noise_embedding, n_channels, gain=0)
        gains = 1 + keras.layers.Reshape((1, 1, n_channels))(modulation)
        hidden = factory.apply_conv(x, n_channels, kernel_size, activation=None)
        hidden = ops.relu(hidden * gains)
        return x + factory.apply_conv(hidden, n_channels, 1, activation=None)

    def upsample_maps(x: Tensor, n_filters: int, gain: float = 1) -> Tensor:
        return factory.apply_conv(
            x, n_filters, stride, activation=None, stride=stride, transposed=True, gain=gain
        )

    x = factory.pad_to_multiple(maps, stride**depth)
    skip_connections = []
    for n_channels in [layout.width] + [2 * layout.width] * (depth - 1):
        x = factory.apply_conv(x, n_channels, stride, activation=None, stride=stride)
        x = apply_residual_block(x)
        skip_connections.append(x)

    bottleneck = factory.apply_conv(x, layout.width // 2, 1, activation=None)
    bottleneck = keras.layers.Flatten()(bottleneck)
    hidden = ops.concatenate([bottleneck, noise_embedding], axis=1)
    hidden = factory.apply_dense(hidden, 16 * layout.width, "relu")
    bottleneck = factory.apply_dense(hidden, bottleneck.shape[1])
    bottleneck = keras.layers.Reshape((*x.shape[1:3], -1))(bottleneck)
    bottleneck = factory.apply_conv(bottleneck, x.shape[-1], 1, activation=None)
    x = apply_residual_block(x + bottleneck)

    for skip in skip_connections[-2::-1]:
        x = apply_residual_block(skip + upsample_maps(x, skip.shape[-1]))
    return upsample_maps(x, layout.n_outputs, gain=0)[:, : maps.shape[1], : maps.shape[2]]


@dataclass(frozen=True)
class PosteriorLoss:
    """The posterior's negative log-likelihood, plus its mean's weighted squared error.

    A row of the targets is the clean signal ``y``, followed by the input ``[r, t]``.
    """

    layout: DenoiserLayout

    def __call__(self, targets: Tensor, prior_parameters: Tensor) -> Tensor:
        """Return each row's loss per atom."""
        layout = self.layout
        n_values = layout.n_atoms * layout.n_parts
        y = targets[:, :n_values]
        r = targets[:, n_values : 2 * n_values]
        t = targets[:, 2 * n_values :]
        posterior = compute_atom_posterior(prior_parameters, r, t, layout=layout, xp=ops)
        y_parts = layout.split_parts(y)
        squared_residuals = sum(
            ops.square(part - mean)
            for part, mean in zip(y_parts, posterior.means, strict=True)
        )
        variances = posterior.component_variances
        losses = (squared_residuals / variances + len(y_parts) * ops.log(variances)) / 2
        if layout.is_sparse:
            active_losses = ops.softplus(-posterior.log_odds)
            inactive_losses = ops.softplus(posterior.log_odds)
            is_active = sum(map(ops.abs, y_parts)) > 0
            losses = ops.where(is_active, active_losses + losses, inactive_losses)
        means = posterior.compute_moments(ops)[0]
        errors = ops.sum(ops.square(y - means), axis=1)
        return ops.mean(losses, axis=1) + errors / ops.sum(ops.minimum(t, 0.1), axis=1)
