"""Plug-and-play iterations unrolled into layers, each with its own learned parameters.

Let ``correction(z)`` be the ridge estimate of the change that makes ``z`` consistent with
the measurements, and ``noise(u, sigma)`` the denoiser's estimate of the noise in ``u``.
With the fields of :class:`LayerParameters`, a layer computes::

    z = x + momentum * (x - previous_x)
    d = correction(z)
    w = decay * w + d
    u = z + step_size * d + sum_step_size * w
    sigma = sqrt(exp(2 * log_level) + exp(log_margin) * noise_variance)
    x = u - strength * noise(u, sigma)
    mean = mean + mean_weight * (x - mean)

The result is ``mean + final_step_size * correction(mean)``. Images have unit variance and
the shape (n_images, height, width, n_channels). The real and imaginary parts of a complex
image are adjacent channels.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.types import Tensor
from skcsen._networks.tiles import (
    compute_phase_rotation,
    make_color_rotation,
    run_with_symmetry,
)
from skcsen._solvers.plug_and_play import compute_final_noise_level

#: The number of shifts of the denoiser's input along each axis. A larger value would pad a
#: window of three 33-pixel blocks to the next multiple of ``CELL_SIZE``.
N_SHIFTS = 6
#: The initial value of the first layer's noise standard deviation.
INITIAL_NOISE_LEVEL = 0.7


class LayerParameters(NamedTuple):
    """One layer's parameters, which are scalar tensors during training.

    The module's docstring gives the equations.
    """

    momentum: float = 0.45
    decay: float = 0.75  # the decay factor of the accumulated corrections
    step_size: float = 1.1  # the step size of the current correction
    sum_step_size: float = 0.85  # the step size of the accumulated corrections
    log_level: float = 0.0  # the log of the denoiser's base noise standard deviation
    log_margin: float = 0.4  # the log weight of the measurement noise variance
    strength: float = 1.0  # the fraction of the estimated noise that is subtracted
    mean_weight: float = 1.0  # the weight of the layer's output in the running mean
    final_step_size: float = 1.0  # the step size of the final correction; last layer only


class LayerInputs(NamedTuple):
    """The inputs of :func:`apply_layers`."""

    start: Tensor  # the initial estimate
    compute_correction: Callable
    #: (n_images, 1): the noise variance per real or imaginary part, for a unit-gain
    #: operator.
    noise_variance: Tensor | None
    is_complex: bool = False


def make_initial_parameters(n_layers: int, measurement_rate: float) -> NDArray:
    """Return the :class:`LayerParameters` before training, with shape (n_layers, 9)."""
    final_level = compute_final_noise_level(measurement_rate)
    noise_levels = np.geomspace(INITIAL_NOISE_LEVEL, final_level, n_layers)
    layers = [LayerParameters(log_level=np.log(level)) for level in noise_levels]
    return np.array([*layers[:-1], layers[-1]._replace(mean_weight=0.6)], np.float32)


def compute_ridge_penalty(noise_variance: float, measurement_rate: float) -> float:
    """Return the ridge penalty of the data correction, for a nominal ``noise_variance``."""
    total_variance = compute_final_noise_level(measurement_rate) ** 2 + noise_variance
    return (1 + 3 * measurement_rate) * noise_variance / total_variance + 1e-6


def apply_layers(
    inputs: LayerInputs, settings: Iterable[Sequence[float]], run: Callable, xp: ModuleType
) -> Tensor:
    """Apply one layer for each row of ``settings``, and return the estimated images.

    A row holds the fields of :class:`LayerParameters`. ``run`` maps padded planes to the
    denoising network's two output channels.
    """
    x = previous_x = mean = inputs.start
    correction_sum = 0.0
    noise_variance = xp.reshape(inputs.noise_variance, (-1, 1, 1, 1))
    for index, row in enumerate(settings):
        layer = LayerParameters(*(row[i] for i in range(len(LayerParameters._fields))))
        z = x + (x - previous_x) * layer.momentum
        correction = inputs.compute_correction(z)
        correction_sum = correction + correction_sum * layer.decay
        noisy = z + correction * layer.step_size + correction_sum * layer.sum_step_size
        sigma = xp.sqrt(
            noise_variance * math.e**layer.log_margin + math.e ** (2 * layer.log_level)
        )
        noise = _estimate_noise(
            noisy / sigma, inputs.is_complex, layer_index=index, run_model=run, xp=xp
        )
        previous_x = x
        x = noisy - noise * sigma * layer.strength
        mean = mean + (x - mean) * layer.mean_weight
    return mean + inputs.compute_correction(mean) * layer.final_step_size


def _estimate_noise(
    images: Tensor, is_complex: bool, layer_index: int, run_model: Callable, xp: ModuleType
) -> Tensor:
    """Estimate the noise in each channel separately, after a colour and phase rotation."""
    height, width, n_channels = images.shape[1:]
    phase = compute_phase_rotation(layer_index)
    phase_rotation = (
        [[phase.real, phase.imag], [-phase.imag, phase.real]] if is_complex else [[1]]
    )
    color_rotation = make_color_rotation(n_channels // len(phase_rotation))
    rotation = np.kron(color_rotation, phase_rotation).astype(np.float32)
    images = xp.matmul(images, rotation) if n_channels > 1 else images
    planes = xp.reshape(xp.transpose(images, (0, 3, 1, 2)), (-1, height, width))
    noise = run_with_symmetry(run_model, planes, layer_index, n_shifts=N_SHIFTS, xp=xp)[0]
    noise = xp.transpose(xp.reshape(noise, (-1, n_channels, height, width)), (0, 2, 3, 1))
    return xp.matmul(noise, rotation.T.copy()) if n_channels > 1 else noise
