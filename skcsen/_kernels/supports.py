"""Greedy search and MCMC sampling of supports, under a hierarchical sparse prior.

A measurement, normalised to unit power, is the sum of a few active atoms, a dense Gaussian
background on all atoms, and white noise. In the singular basis of the atoms, the last two
are independent noise with the variances::

    background_variance * spectrum + noise_variance

An active atom's power is ``scale / Gamma(POWER_PRIOR_SHAPE)``, so its coefficient has a
Student's t distribution; ``scale`` is inferred for each row. The fraction of active atoms
has the prior ``Beta(1, activation_penalty)``. ``half_dof`` is 1/2 for real and 1 for
complex values, and ``q`` and ``s`` are defined in :mod:`skcsen._kernels.powers`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.powers import (
    MIN_SPARSITY_RATIO,
    ActiveSetModel,
    add_atom,
    can_add_atom,
    clear_active_set,
    compute_deviance,
    compute_influence,
    compute_leave_one_out_factors,
    remove_atom,
)
from skcsen._kernels.vectors import compute_squared_magnitude

#: The shape parameter of the inverse-gamma prior on coefficient variances: half the degrees
#: of freedom of the resulting Student's t distribution.
POWER_PRIOR_SHAPE = 2.0
#: The minimum ratio of ``scale`` to the noise variance of a coefficient. At lower ratios,
#: active and inactive atoms are statistically indistinguishable.
MIN_SNR = 12.0
#: The maximum ratio of one atom's energy to the row's energy, in the greedy search.
MAX_ATOM_ENERGY_RATIO = 100.0

#: A row's grid of noise variances, their log prior, and the background grid's log prior.
type NoisePriors = tuple[NDArray, NDArray, NDArray]


class RotatedAtoms(NamedTuple):
    """The atoms in their singular basis, and the hyperparameters of the prior."""

    rows: NDArray  # (n, m)
    squares: NDArray  # (n, m): abs(rows)**2
    energies: NDArray  # (n,): the squared norms of the atoms
    spectrum: NDArray  # (m,): the squared singular values, normalised to a mean of 1
    activation_penalty: float
    variance_grid: NDArray  # the possible values of the background variance


class RandomVariates(NamedTuple):
    """The random variates of each sweep. All rows share them, for batch independence."""

    #: (n_sweeps, 2, n): gamma variates with the prior and the posterior shape parameter of
    #: a coefficient variance.
    gammas: NDArray
    normals: NDArray  # (n_sweeps, n)
    uniforms: NDArray  # (n_sweeps, 2, n): for the Gibbs updates, and for the swap moves
    steps: NDArray  # (n_sweeps, n_moves, 2): the proposed offsets of the grid indices
    exponentials: NDArray  # (n_sweeps, n_moves): for the Metropolis acceptance tests


class ChainSamples(NamedTuple):
    """The conditional posterior of each atom, (n_sweeps, n), and each sweep's variances.

    An active coefficient has the mean ``gains * correlations`` and the variance
    ``gains * variance_fractions``. For an inactive one, ``backgrounds`` replaces ``gains``.
    """

    probabilities: NDArray
    gains: NDArray
    variance_fractions: NDArray  # max(1 - background_variance * sparsity_factor, 0)
    correlations: NDArray  # the quality factors, a' inv(C) x for each atom a
    backgrounds: NDArray  # (n_sweeps, 1): the background variance
    noise: NDArray  # (n_sweeps, 1): the noise variance


@compile_loop
def search_supports(
    X: NDArray,
    atoms: RotatedAtoms,
    noise_profiles: NDArray,
    min_noise_levels: NDArray,
    initial_supports: NDArray,
    model: ActiveSetModel,
    log_evidences: NDArray,
    supports: NDArray,
    noise_levels: NDArray,
    median_snrs: NDArray,
) -> None:
    """Grow each row's support greedily, and select the prefix with the maximum evidence.

    The atoms of ``initial_supports[row]``, a list terminated by -1, are added first. The
    noise variances are ``noise_profiles[row]``, (m,), times an estimated level of at least
    ``min_noise_levels[row]``.

    The last four arrays are outputs for the best non-empty prefix: its approximate log
    evidence, its atoms, its noise level, and the ratio of the energy that its middle atom
    explains to that level.
    """
    n, m = atoms.rows.shape
    max_atoms = len(model.support)
    gains = model.score_buffer
    half_dof = 1.0 if np.iscomplexobj(X) else 0.5
    for j in range(n):
        model.powers[j] = 1e30  # A flat prior, which gives least-squares coefficients.
    for row in range(len(X)):
        residual_energy = 0.0
        log_prior = 0.0
        best_size = 0
        cursor = 0
        log_evidences[row] = -np.inf
        for i in range(m):
            model.precisions[i] = 1 / noise_profiles[row, i]
            residual_energy += compute_squared_magnitude(X[row, i]) / noise_profiles[row, i]
            log_prior -= half_dof * np.log(noise_profiles[row, i])
        clear_active_set(model, X[row], atoms.rows, atoms.squares)
        for k in range(max_atoms + 1):
            noise_level = max(residual_energy / max(m - k, 1), min_noise_levels[row])
            cost = m * np.log(noise_level) + residual_energy / noise_level
            for slot in range(k):
                # Add each atom's complexity penalty to `cost`, with `power` bounded below
                # by gains[k // 2] and MIN_SNR * noise_level.
                power = max(gains[slot], gains[k // 2], MIN_SNR * noise_level)
                cost += np.log(power / noise_level) + 1.5
                # Reject or penalise supports with a large coefficient `energy`, which
                # indicates overfitting by nearly linearly dependent atoms.
                energy = compute_squared_magnitude(model.means[slot])
                if energy * atoms.energies[model.support[slot]] > MAX_ATOM_ENERGY_RATIO * m:
                    cost = np.inf
                relative_energy = (
                    energy * _compute_scale_prior_rate(atoms) / (4 * POWER_PRIOR_SHAPE)
                )
                cost += (1 + POWER_PRIOR_SHAPE / half_dof) * np.log(
                    max(relative_energy, 1.0)
                )
            if k and log_prior - half_dof * cost > log_evidences[row]:
                log_evidences[row] = log_prior - half_dof * cost
                best_size = k
                noise_levels[row] = noise_level
            while initial_supports[row, cursor] >= 0 and not can_add_atom(
                model, initial_supports[row, cursor]
            ):
                cursor += 1
            if initial_supports[row, cursor] >= 0:
                j = initial_supports[row, cursor]
            else:
                j = _find_best_atom(model)
            if (
                k == max_atoms
                or j < 0
                or (k and residual_energy < 0.3 * min_noise_levels[row] * (m - k))
            ):
                break
            gains[k] = compute_squared_magnitude(model.quality_factors[j]) / max(
                model.sparsity_factors[j], 1e-300
            )
            residual_energy = max(residual_energy - gains[k], 0.0)
            log_prior += np.log((k + 1) / (n - k - 1 + atoms.activation_penalty))
            add_atom(model, j, atoms.rows)
        for slot in range(best_size):
            supports[row, slot] = model.support[slot]
        median_snrs[row] = gains[best_size // 2] / noise_levels[row] if best_size else 0.0


@compile_loop
def _find_best_atom(model: ActiveSetModel) -> int:
    """Return the inactive atom that maximises ``abs(q)**2 / s``, or -1 if none exists."""
    best_atom = -1
    best_gain = 0.0
    # `ridge` reduces the gain of atoms with a near-zero sparsity factor, whose coefficients
    # would be ill-conditioned.
    ridge = 1e-9 * _compute_mean(model.energies)
    for j in range(len(model.sparsity_factors)):
        gain = compute_squared_magnitude(model.quality_factors[j]) / (
            model.sparsity_factors[j] + ridge
        )
        if gain > best_gain and can_add_atom(model, j):
            best_atom = j
            best_gain = gain
    return best_atom


@compile_inline_loop
def _compute_scale_prior_rate(atoms: RotatedAtoms) -> float:
    """Return the rate of the exponential prior of ``scale``.

    At the prior mean of ``scale``, the expected number of active atoms explains a row.
    """
    return 1 / len(atoms.rows) + 1 / (1 + atoms.activation_penalty)


@compile_inline_loop
def _compute_mean(values: NDArray) -> float:
    """Return the arithmetic mean of ``values``."""
    total = 0.0
    for value in values:
        total += value
    return total / len(values)


@compile_loop
def sample_supports(
    x: NDArray,
    atoms: RotatedAtoms,
    noise_priors: NoisePriors,
    initial_support: NDArray,
    grid_indices: NDArray,
    draws: RandomVariates,
    model: ActiveSetModel,
    chain: ChainSamples,
) -> None:
    """Run one Markov chain for the measurement ``x``, and record its sweeps in ``chain``.

    ``initial_support`` is padded with -1. ``grid_indices``, (2,), holds the indices of the
    noise variance in ``noise_priors[0]`` and of the background variance in
    ``atoms.variance_grid``; it is updated in place.
    """
    half_dof = 1.0 if np.iscomplexobj(x) else 0.5
    noise_grid = noise_priors[0]
    scale = 0.0
    k = 0
    while k < len(initial_support) and initial_support[k] >= 0:
        model.support[k] = initial_support[k]
        model.powers[initial_support[k]] = 1e6
        k += 1
    model.size[0] = k
    _set_noise_precisions(
        model, atoms, noise_grid[grid_indices[0]], atoms.variance_grid[grid_indices[1]]
    )
    _recompute_posterior(model, x, atoms)
    for sweep in range(len(draws.normals)):
        scale = _sample_powers(model, scale, half_dof, atoms, draws, sweep)
        _sample_noise_variances(
            model, x, grid_indices, noise_priors, half_dof, atoms, draws, sweep
        )
        _recompute_posterior(model, x, atoms)
        for slot in range(model.size[0] - 1, -1, -1):
            _sample_slot_atom(model, slot, half_dof, atoms, draws.uniforms[sweep, 1, slot])
        background_variance = atoms.variance_grid[grid_indices[1]]
        chain.backgrounds[sweep, 0] = background_variance
        chain.noise[sweep, 0] = noise_grid[grid_indices[0]]
        uniforms = draws.uniforms[sweep, 0]
        _sample_atom_states(
            model, background_variance, half_dof, atoms, uniforms, chain, sweep
        )


@compile_loop
def _set_noise_precisions(
    model: ActiveSetModel,
    atoms: RotatedAtoms,
    noise_variance: float,
    background_variance: float,
) -> None:
    """Set ``model.precisions`` to the precisions of the noise plus the background."""
    for i in range(len(atoms.spectrum)):
        model.precisions[i] = 1 / (noise_variance + background_variance * atoms.spectrum[i])


@compile_loop
def _recompute_posterior(model: ActiveSetModel, x: NDArray, atoms: RotatedAtoms) -> None:
    """Recompute the posterior of the active set, after its powers or precisions changed."""
    k = model.size[0]
    clear_active_set(model, x, atoms.rows, atoms.squares)
    for slot in range(k):
        if can_add_atom(model, model.support[slot]):
            add_atom(model, model.support[slot], atoms.rows)


@compile_loop
def _sample_powers(
    model: ActiveSetModel,
    scale: float,
    half_dof: float,
    atoms: RotatedAtoms,
    draws: RandomVariates,
    sweep: int,
) -> float:
    """Sample the active powers, then ``scale``, then the inactive powers; return ``scale``.

    ``scale`` is 0 in the first sweep, where each coefficient's energy replaces it.
    """
    n = len(model.powers)
    gammas = draws.gammas[sweep]
    shape = 1.0
    rate = _compute_scale_prior_rate(atoms)
    min_scale = MIN_SNR / _compute_mean(model.energies)
    for slot in range(model.size[0]):
        j = model.support[slot]
        std = np.sqrt(abs(model.covariance[slot, slot]))
        energy = compute_squared_magnitude(
            model.means[slot] + std * draws.normals[sweep, j]
        )
        posterior_scale = max(scale or energy, min_scale) + half_dof * energy
        model.powers[j] = posterior_scale / gammas[1, j]
        shape = shape + gammas[0, j]
        rate = rate + 1 / model.powers[j]
    scale = max(shape / rate, min_scale)
    for j in range(n):
        if model.slots[j] < 0:
            model.powers[j] = scale / gammas[0, j]
    return scale


@compile_loop
def _sample_noise_variances(
    model: ActiveSetModel,
    x: NDArray,
    grid_indices: NDArray,
    noise_priors: NoisePriors,
    half_dof: float,
    atoms: RotatedAtoms,
    draws: RandomVariates,
    sweep: int,
) -> None:
    """Update ``grid_indices`` by Metropolis steps on the marginal likelihood."""
    current_log_posterior = -np.inf
    steps = draws.steps[sweep]
    noise_grid = noise_priors[0]
    # Move 0 evaluates the current state; move 1 proposes to swap noise_index and
    # background_index.
    for move in range(len(steps)):
        noise_index = (grid_indices[0] + steps[move, 0]) % len(noise_grid)
        background_index = (grid_indices[1] + steps[move, 1]) % len(noise_grid)
        if move == 1:
            noise_index = grid_indices[1]
            background_index = grid_indices[0]
        _set_noise_precisions(
            model, atoms, noise_grid[noise_index], atoms.variance_grid[background_index]
        )
        log_posterior = noise_priors[1][noise_index] + noise_priors[2][background_index]
        log_posterior -= half_dof * compute_deviance(model, x, atoms.rows)
        if log_posterior > current_log_posterior - draws.exponentials[sweep, move]:
            current_log_posterior = log_posterior
            grid_indices[0] = noise_index
            grid_indices[1] = background_index
    _set_noise_precisions(
        model, atoms, noise_grid[grid_indices[0]], atoms.variance_grid[grid_indices[1]]
    )


@compile_loop
def _sample_slot_atom(
    model: ActiveSetModel, slot: int, half_dof: float, atoms: RotatedAtoms, uniform: float
) -> None:
    """Resample which atom occupies ``slot``, at a fixed power.

    This swap move mixes between highly correlated atoms, which single-atom Gibbs updates
    cannot exchange.
    """
    old_atom = model.support[slot]
    scores = model.score_buffer
    power = model.powers[old_atom]
    mean = model.means[slot]
    variance = model.covariance[slot, slot]
    compute_influence(model, slot)
    q, s = compute_leave_one_out_factors(model, old_atom)
    max_score = _compute_log_likelihood_ratio(q, s, power, half_dof)
    scores[old_atom] = max_score
    for j in range(len(scores)):
        if j != old_atom:
            q = model.quality_factors[j] + mean * model.row_buffer[j]
            s = model.sparsity_factors[j] + variance.real * compute_squared_magnitude(
                model.row_buffer[j]
            )
            scores[j] = -np.inf
            # Skip the logarithm if an upper bound on scores[j] is at least 12 nats below
            # max_score.
            is_candidate = half_dof * compute_squared_magnitude(q) * power > (
                max_score - 12
            ) * (1 + power * s)
            if (
                is_candidate
                and model.slots[j] < 0
                and s >= MIN_SPARSITY_RATIO * model.energies[j]
            ):
                scores[j] = _compute_log_likelihood_ratio(q, s, power, half_dof)
                max_score = max(max_score, scores[j])
    # Overwrite `scores` with the unnormalised CDF, for inverse transform sampling.
    total = 0.0
    for j in range(len(scores)):
        total += np.exp(scores[j] - max_score) if scores[j] > max_score - 12 else 0.0
        scores[j] = total
    new_atom = 0
    while new_atom < len(scores) - 1 and scores[new_atom] < uniform * total:
        new_atom += 1
    if model.slots[new_atom] < 0:
        remove_atom(model, old_atom)
        model.powers[old_atom] = model.powers[new_atom]
        model.powers[new_atom] = power
        add_atom(model, new_atom, atoms.rows)


@compile_inline_loop
def _compute_log_likelihood_ratio(
    q: complex, s: float, power: float, half_dof: float
) -> float:
    """Return the increase in log marginal likelihood from activating an atom."""
    return half_dof * (
        compute_squared_magnitude(q) * power / (1 + power * s) - np.log1p(power * s)
    )


@compile_loop
def _sample_atom_states(
    model: ActiveSetModel,
    background_variance: float,
    half_dof: float,
    atoms: RotatedAtoms,
    uniforms: NDArray,
    chain: ChainSamples,
    sweep: int,
) -> None:
    """Gibbs-sample whether each atom is active, and record its conditional posterior."""
    n = len(uniforms)
    for j in range(n):
        q, s = compute_leave_one_out_factors(model, j)
        power = model.powers[j]
        is_active = model.slots[j] >= 0
        n_others = model.size[0] - is_active
        probability = 0.0
        if is_active or (n_others < len(model.support) and can_add_atom(model, j)):
            inactive_odds = (n - n_others - 1 + atoms.activation_penalty) / (n_others + 1)
            log_ratio = _compute_log_likelihood_ratio(q, s, power, half_dof)
            probability = 1 / (1 + inactive_odds * np.exp(-log_ratio))
        gain = (background_variance + power) / (1 + power * s)
        variance_fraction = max(1 - background_variance * s, 0.0)
        chain.probabilities[sweep, j] = probability
        chain.variance_fractions[sweep, j] = variance_fraction
        chain.correlations[sweep, j] = q
        chain.gains[sweep, j] = gain
        if is_active and uniforms[j] >= probability:
            remove_atom(model, j)
        elif not is_active and uniforms[j] < probability:
            add_atom(model, j, atoms.rows)
