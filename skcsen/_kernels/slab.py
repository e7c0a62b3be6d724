"""Elementwise posteriors under a spike-and-slab prior with a Gaussian mixture slab."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_kernel, compile_loop
from skcsen._kernels.simd import compute_elementwise_maximum
from skcsen._kernels.vectors import compute_squared_magnitude


@compile_inline_loop
def approximate_exp(x: float) -> float:
    """Approximate ``exp(x)`` for ``x <= 0`` in vectorisable form, to 1e-11 in float64.

    It evaluates the Taylor polynomial of degree 6 at ``x / 256``, and squares it 8 times.
    """
    real_type = type(x)
    z = compute_elementwise_maximum(x, real_type(-48)) * real_type(1 / 256)
    y = real_type(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        y = y * z + real_type(coefficient)
    for _ in range(8):
        y *= y
    return y


@compile_kernel
def compute_slab_posteriors(
    noisy: NDArray,
    noise_variances: NDArray,
    scales: NDArray,
    component_weights: NDArray,
    component_means: NDArray,
    component_variances: NDArray,
    exponents: NDArray,
    factors: NDArray,
    means: NDArray,
    variances: NDArray,
) -> None:
    """Write the posterior ``means`` and ``variances`` of coefficients that are active.

    The model is ``noisy = scales * amplitude + noise``, with Gaussian noise and an
    amplitude from the mixture. The likelihood ratio of an active to a zero coefficient is
    ``factors * exp(exponents)``. The ``component_*`` arrays have shape (n_components,), and
    all others (n_rows, n). Below, ``r`` and ``t`` are ``noisy`` and ``noise_variances`` in
    the scale of the amplitude.
    """
    n = noisy.shape[1]
    is_real = not np.iscomplexobj(noisy)
    real_type = noise_variances.dtype.type
    template = noise_variances[0]
    half_dof = real_type(0.5 if is_real else 1)
    one = real_type(1)
    precisions = np.empty((len(component_weights), n), real_type)
    log_terms = np.empty((len(component_weights), n), real_type)
    t = np.empty_like(template)
    max_log_term = np.empty_like(template)
    total_weight = np.empty_like(template)
    second_moment = np.empty_like(template)
    r = np.empty(n, component_means.dtype)
    first_moment = np.empty(n, component_means.dtype)
    for row in range(len(noisy)):
        for i in range(n):
            inverse_scale = one / scales[row, i]
            value = noisy[row, i] * inverse_scale
            noise_variance = noise_variances[row, i] * inverse_scale * inverse_scale
            r[i] = value
            t[i] = noise_variance
            max_log_term[i] = -1e37
            total_weight[i] = 0
            first_moment[i] = 0
            second_moment[i] = 0
        for j in range(len(component_weights)):
            mean = component_means[j]
            variance = component_variances[j]
            for i in range(n):
                precisions[j, i] = one / (variance + t[i])
                log_terms[j, i] = (
                    -half_dof * compute_squared_magnitude(r[i] - mean) * precisions[j, i]
                )
            for i in range(n):
                max_log_term[i] = compute_elementwise_maximum(
                    max_log_term[i], log_terms[j, i]
                )
        for j in range(len(component_weights)):
            weight = component_weights[j]
            mean = component_means[j]
            variance = component_variances[j]
            for i in range(n):
                shrinkage = t[i] * precisions[j, i]
                responsibility = weight * (np.sqrt(shrinkage) if is_real else shrinkage)
                responsibility *= approximate_exp(log_terms[j, i] - max_log_term[i])
                # Accumulate moments about r[i], to avoid catastrophic cancellation at small
                # noise variances.
                shift = shrinkage * (mean - r[i])
                total_weight[i] += responsibility
                first_moment[i] += responsibility * shift
                second_moment[i] += responsibility * (
                    variance * shrinkage + compute_squared_magnitude(shift)
                )
        for i in range(n):
            exponent = max_log_term[i] + half_dof * compute_squared_magnitude(r[i]) / t[i]
            exponents[row, i] = min(exponent, real_type(1e30))
            factors[row, i] = total_weight[i]
        for i in range(n):
            normalizer = one / total_weight[i]
            scale = scales[row, i]
            shift = first_moment[i] * normalizer
            means[row, i] = (r[i] + shift) * scale
            variances[row, i] = (
                (second_moment[i] * normalizer - compute_squared_magnitude(shift))
                * scale
                * scale
            )


@compile_loop
def add_spike(log_odds: NDArray, means: NDArray, variances: NDArray) -> None:
    """Convert slab posteriors to spike-and-slab posteriors in place, for 1-D arrays.

    ``log_odds`` is overwritten with the probability ``p`` that each coefficient is active,
    ``variances`` with ``p * (variances + (1 - p) * abs(means)**2)``, and ``means`` with
    ``p * means``.
    """
    half = log_odds.dtype.type(0.5)
    one = log_odds.dtype.type(1)
    probabilities = log_odds
    for i in range(len(log_odds)):
        # The tanh form of the sigmoid rounds probabilities below machine epsilon to 0,
        # which avoids slow subnormal arithmetic.
        odds = approximate_exp(-abs(log_odds[i]))
        deviation = np.copysign(half * (one - odds) / (one + odds), log_odds[i])
        probabilities[i] = half + deviation
    for i in range(len(probabilities)):
        variances[i] = probabilities[i] * (
            variances[i] + (one - probabilities[i]) * compute_squared_magnitude(means[i])
        )
        means[i] *= probabilities[i]
