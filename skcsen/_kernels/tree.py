"""Gibbs sampling of wavelet coefficients under a tree-structured spike-and-slab prior."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_kernel
from skcsen._kernels.vectors import (
    compute_energy,
    compute_squared_magnitude,
    correlate_atom,
)

#: The shape and the rate of the non-informative Gamma prior on each precision.
GAMMA_HYPERPARAMETER = 1e-6


@compile_kernel
def sample_tree(
    x: NDArray,
    atoms: NDArray,
    norms: NDArray,
    parents: NDArray,
    levels: NDArray,
    pseudo_counts: NDArray,
    min_noise_variance: float,
    n_burn_in: int,
    n_samples: int,
    rng: np.random.Generator,
    scalar_basis: NDArray,
    code: NDArray,
    probabilities: NDArray,
) -> None:
    """Accumulate the posterior mean and support probabilities over ``n_samples`` sweeps.

    The model, of He and Carin (2009), is ``x = (code * norms) @ atoms + noise``. An active
    coefficient is Gaussian with one variance per level. Its probability of being active
    depends on its level and on its parent's state.

    ``code`` and ``probabilities``, (n,), must be zeroed. ``pseudo_counts[level,
    parent_state]`` holds the Beta prior's counts for inactive and active; a parent of -1
    counts as active. ``scalar_basis`` is ``[1]``, or ``[1, 1j]`` for complex codes.
    """
    n, m = atoms.shape
    half_dof = len(scalar_basis) / 2
    n_levels = len(pseudo_counts)
    residual = x.copy()
    coefs = np.zeros(n, x.dtype)
    states = np.zeros(n + 1, np.int64)
    states[-1] = 1  # The sentinel for parents[i] == -1.
    children = np.full((n + 1, 8), -1)
    n_children = np.zeros(n + 1, np.int64)
    for i in range(n):
        if parents[i] >= 0:
            children[parents[i], n_children[parents[i]]] = i
            n_children[parents[i]] += 1
    noise_variance = max(compute_energy(x) / m / 10, min_noise_variance)
    initial_variance = compute_energy(x) / max(compute_energy(norms), 1e-300) * 10
    slab_variances = np.full(n_levels, initial_variance)
    log_transitions = np.log(
        pseudo_counts / pseudo_counts.sum(axis=2).reshape(n_levels, 2, 1)
    )
    for sweep in range(n_burn_in + n_samples):
        for i in range(n):
            level = levels[i]
            parent_state = states[parents[i]]
            precision = 1 / slab_variances[level] + norms[i] ** 2 / noise_variance
            # The posterior mean of the slab is weighted_mean / precision.
            weighted_mean = (
                norms[i]
                * (correlate_atom(atoms, i, residual) + norms[i] * coefs[i])
                / noise_variance
            )
            log_odds = half_dof * (
                compute_squared_magnitude(weighted_mean) / precision
                - np.log(slab_variances[level] * precision)
            )
            log_odds += (
                log_transitions[level, parent_state, 1]
                - log_transitions[level, parent_state, 0]
            )
            for child in children[i, : n_children[i]]:
                child_table = log_transitions[levels[child]]
                log_odds += child_table[1, states[child]] - child_table[0, states[child]]
            probability = 1 / (1 + np.exp(-max(log_odds, -700)))
            states[i] = rng.random() < probability
            sample = weighted_mean / precision
            for direction in scalar_basis:
                sample += (
                    direction
                    * rng.standard_normal()
                    / np.sqrt(len(scalar_basis) * precision)
                )
            update = (sample * states[i] - coefs[i]) * norms[i]
            coefs[i] = sample * states[i]
            if update != 0:
                for j in range(m):
                    residual[j] -= update * atoms[i, j]
            if sweep >= n_burn_in:
                code[i] += probability * weighted_mean / precision / n_samples
                probabilities[i] += probability / n_samples

        counts = np.zeros((n_levels, 2, 2))
        energies = np.zeros(n_levels)
        for i in range(n):
            counts[levels[i], states[parents[i]], states[i]] += 1
            energies[levels[i]] += compute_squared_magnitude(coefs[i])
        for level in range(n_levels):
            # Do not resample slab_variances[level] if n_active is 0: a draw from the
            # non-informative prior would prevent all later activations at that level.
            n_active = counts[level, 0, 1] + counts[level, 1, 1]
            if n_active > 0:
                rate = GAMMA_HYPERPARAMETER + half_dof * energies[level]
                shape = GAMMA_HYPERPARAMETER + half_dof * n_active
                slab_variances[level] = rate / rng.standard_gamma(shape)
            for parent_state in range(2):
                inactive_count, active_count = (
                    pseudo_counts[level, parent_state] + counts[level, parent_state]
                )
                transition = rng.beta(active_count, inactive_count)
                transition = min(max(transition, 1e-12), 1 - 1e-12)
                log_transitions[level, parent_state, 0] = np.log1p(-transition)
                log_transitions[level, parent_state, 1] = np.log(transition)
        rate = GAMMA_HYPERPARAMETER + half_dof * compute_energy(residual)
        shape = GAMMA_HYPERPARAMETER + half_dof * m
        noise_variance = max(rate / rng.standard_gamma(shape), min_noise_variance)
