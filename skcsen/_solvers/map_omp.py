"""MAP-OMP (Polania and Barner, 2017): greedy maximization of the support's posterior.

Active coefficients and noise are Gaussian. Each step adds the atom that most increases::

    log p(x | support) + sum(log_odds[support])

An atom's ridge penalty is the noise variance divided by its prior variance. Both variants
work in double precision on a whitened problem, and return codes of shape (n_rows, n_atoms)
with at most ``max_atoms`` non-zero coefficients.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from skcsen._base.arrays import (
    cast_to_precision,
    compute_rounding_variances,
    compute_row_energies,
    compute_squared_magnitudes,
    generate_row_slices,
)
from skcsen._base.rows import MeasurementBatch
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._kernels.map_omp import PursuitState, run_map_pursuit
from skcsen._solvers.problem import WhitenedProblem
from skcsen._solvers.vamp import VAMPPosterior

#: Maximum number of searches per row. A row is searched again only if its noise estimate
#: fell by at least 20%.
MAX_SEARCHES = 8


def solve_paper_map_omp(
    batch: MeasurementBatch,
    problem: WhitenedProblem,
    max_atoms: int,
    compute_conditional_log_odds: Callable[[BoolArray], FloatArray] | None,
) -> NDArray:
    """Run the paper's algorithm from the empty support.

    If given, ``compute_conditional_log_odds`` maps the current supports to the prior
    log-odds of each atom, and is called before every step.
    """
    X = problem.whitened_model.prepare_rows(batch.values)
    statistics = problem.statistics
    noise_variances = np.maximum(statistics.noise, compute_rounding_variances(X))[:, 0]
    probabilities = batch.side_information
    if probabilities is None:
        probabilities = statistics.amplitudes.frequencies
    X = cast_to_precision(X, float)
    prior_variances = statistics.amplitudes.variances * problem.gains**2
    penalties = noise_variances[:, None] / prior_variances
    log_odds = logit(probabilities.astype(float).clip(1e-12, 1 - 1e-12))
    log_odds = np.broadcast_to(log_odds, penalties.shape).copy()
    codes = np.zeros(penalties.shape, X.dtype)
    initial_supports = np.empty((len(X), 0), np.int64)
    if compute_conditional_log_odds is None:
        return _search_supports(
            problem,
            X,
            max_atoms=max_atoms,
            noise_variances=noise_variances,
            penalties=penalties,
            log_odds=log_odds,
            initial_supports=initial_supports,
        )
    atoms, gram, _ = problem.whitened_model.get_kernel_arrays(float)
    # Add one atom to all rows of a chunk per step, to vectorize the evaluation of the
    # prior.
    for chunk in generate_row_slices(len(X), max_atoms * len(atoms), 2**23):
        state = PursuitState.from_measurements(X[chunk], atoms, max_atoms, shared=False)
        rows = np.arange(len(state.sizes))
        while len(rows):
            log_odds[chunk][rows] = compute_conditional_log_odds(
                state.sparsity_factors[rows] <= -1
            )
            previous_sizes = state.sizes.copy()
            run_map_pursuit(
                rows,
                state,
                atoms,
                gram,
                noise_variances[chunk],
                penalties[chunk],
                log_odds[chunk],
                initial_supports[chunk],
                1,
                statistics.positive,
                codes[chunk],
            )
            rows = np.flatnonzero(state.sizes > previous_sizes)
    return _enforce_positivity(
        problem,
        X,
        codes,
        max_atoms=max_atoms,
        noise_variances=noise_variances,
        penalties=penalties,
        log_odds=log_odds,
    )


def solve_guided_map_omp(
    batch: MeasurementBatch,
    problem: WhitenedProblem,
    max_atoms: int,
    posterior: VAMPPosterior,
    is_variance_known: bool,
) -> NDArray:
    """Search from the support of VAMP's ``posterior``, and re-estimate the noise."""
    X = problem.whitened_model.prepare_rows(batch.values)
    m = X.shape[1]
    statistics = problem.statistics
    prior_variances = statistics.amplitudes.variances
    if not is_variance_known:
        if statistics.is_unsupervised:
            prior_variances = statistics.amplitudes.scales**2
        prior_variances = prior_variances * posterior.scales**2
    prior_variances = np.broadcast_to(
        prior_variances * problem.gains**2, posterior.means.shape
    )
    min_noise = np.maximum(statistics.min_noise, compute_rounding_variances(X))[:, 0]
    X = cast_to_precision(X, float)
    is_active = posterior.probabilities > 0.5
    # Add the expected energy of atoms outside the initial support to ``noise_variances``.
    energies = compute_squared_magnitudes(posterior.means) + posterior.variances
    inactive_energies = (energies * ~is_active).sum(axis=1, dtype=float)
    noise_variances = np.maximum(posterior.noise[:, 0] + inactive_energies / m, min_noise)
    log_odds = posterior.log_odds.astype(float).clip(-30, 30)
    codes = np.where(is_active, posterior.means, 0).astype(X.dtype)
    rows = np.flatnonzero(X.any(axis=1))
    for _ in range(MAX_SEARCHES):
        if not len(rows):
            break
        codes[rows] = _search_supports(
            problem,
            X[rows],
            max_atoms=max_atoms,
            noise_variances=noise_variances[rows],
            penalties=noise_variances[rows, None] / prior_variances[rows],
            log_odds=log_odds[rows],
            initial_supports=_sort_supports(codes[rows]),
        )
        residual_energies = compute_row_energies(
            X[rows] - codes[rows] @ problem.whitened_model.atoms
        )
        residual_dof = m - np.count_nonzero(codes[rows], axis=1)
        new_variances = np.maximum(
            residual_energies / residual_dof.clip(1), min_noise[rows]
        )
        # Accept an estimate below VAMP's noise variance only if the decrease is significant
        # for ``residual_dof`` degrees of freedom.
        thresholds = noise_variances[rows] * np.exp(-1 - 12 / residual_dof.clip(0.1))
        new_variances = np.where(
            new_variances < thresholds,
            new_variances,
            np.maximum(new_variances, posterior.noise[rows, 0]),
        )
        has_decreased = new_variances < 0.8 * noise_variances[rows]
        rows = rows[has_decreased]
        noise_variances[rows] = new_variances[has_decreased]
    return codes


def _sort_supports(codes: NDArray) -> IntArray:
    """Return each code's support indices by decreasing magnitude, padded with -1."""
    order = np.argsort(-np.abs(codes), axis=1, kind="stable")
    return np.where(np.take_along_axis(codes, order, axis=1) != 0, order, -1)


def _search_supports(
    problem: WhitenedProblem,
    X: NDArray,
    *,
    max_atoms: int,
    noise_variances: FloatArray,
    penalties: FloatArray,
    log_odds: FloatArray,
    initial_supports: IntArray,
) -> NDArray:
    """Return the codes of a complete greedy search with fixed ``log_odds``."""
    atoms, gram, _ = problem.whitened_model.get_kernel_arrays(float)
    state = PursuitState.from_measurements(X, atoms, max_atoms, shared=True)
    codes = np.zeros((len(X), len(atoms)), X.dtype)
    run_map_pursuit(
        np.arange(len(X)),
        state,
        atoms,
        gram,
        noise_variances,
        penalties,
        log_odds,
        initial_supports,
        max_atoms,
        problem.statistics.positive,
        codes,
    )
    return _enforce_positivity(
        problem,
        X,
        codes,
        max_atoms=max_atoms,
        noise_variances=noise_variances,
        penalties=penalties,
        log_odds=log_odds,
    )


def _enforce_positivity(
    problem: WhitenedProblem,
    X: NDArray,
    codes: NDArray,
    *,
    max_atoms: int,
    noise_variances: FloatArray,
    penalties: FloatArray,
    log_odds: FloatArray,
) -> NDArray:
    """If codes must be non-negative, search again without the negative atoms."""
    if not problem.statistics.positive:
        return codes
    rows = np.flatnonzero((codes < 0).any(axis=1))
    if len(rows):
        log_odds = log_odds[rows]
        log_odds[codes[rows] < 0] = -np.inf
        codes[rows] = _search_supports(
            problem,
            X[rows],
            max_atoms=max_atoms,
            noise_variances=noise_variances[rows],
            penalties=penalties[rows],
            log_odds=log_odds,
            initial_supports=_sort_supports(codes[rows].clip(0)),
        )
    return codes
