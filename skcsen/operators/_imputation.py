"""Impute missing measurements in training data.

A missing value is replaced by a posterior sample, not the posterior mean, so that imputed
rows have the same noise variance as complete ones. This is stochastic
expectation-maximisation (Celeux and Diebolt, 1985).
"""

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    cast_to_precision,
    compute_rms,
    compute_squared_magnitudes,
    generate_row_slices,
    is_complex,
    subsample_rows,
)
from skcsen._base.fitting import make_probe_rng
from skcsen._base.missing import MissingIndices, solve_missing_shifts
from skcsen._base.types import BoolArray, MatrixLike
from skcsen._base.validation import check_memory_limit
from skcsen.operators._adapter import convert_to_operator
from skcsen.operators._noise import compute_norm_clipping_weights, estimate_lattice_step

#: The maximum number of rows from which the covariance is estimated.
MAX_COVARIANCE_ROWS = 1000
#: The maximum ``n_measurements`` for a full covariance; larger models are diagonal.
MAX_COVARIANCE_SIZE = 512
#: The number of EM iterations. Each multiplies the error by about the missing fraction.
N_EM_ITERATIONS = 6


def impute_from_signals(
    X: NDArray, missing: BoolArray, y: NDArray, matrix: MatrixLike | None
) -> NDArray:
    """Return ``X`` with its ``missing`` entries set to ``y @ matrix.T`` plus sampled noise.

    If ``matrix`` is ``None`` or fits badly, ``X`` is regressed on ``y`` instead. If the
    observed values are quantised, the imputed values are rounded to the same lattice.
    """
    lattice_step = estimate_lattice_step(X[~missing])
    predictions = None
    if matrix is not None:
        predictions = convert_to_operator(matrix).apply(y)
        # Discard `predictions` if `matrix` fits poorly, since the imputed values would bias
        # the re-estimated sensing matrix towards `matrix`.
        is_poor_fit = compute_rms((X - predictions) * ~missing) > 0.3 * compute_rms(X)
        if is_poor_fit and y.shape[1] < min(len(y) / 4, 4 * MAX_COVARIANCE_SIZE):
            predictions = None
    # Exclude `quantization_variance` from the sampled noise, since rounding to multiples of
    # `lattice_step` adds the same variance.
    quantization_variance = lattice_step**2 / 12 * (1 + is_complex(X))
    if predictions is not None:
        imputed = predictions + impute_rows(X - predictions, missing, quantization_variance)
    else:
        imputed = X
        excluded = missing
        # Regressions on different subsets of rows distort the noise correlations between
        # measurements, so the later iterations regress on all of the imputed rows.
        for _ in range(3):
            predictions = _predict_by_regression(imputed, excluded, y)
            excluded = np.zeros_like(missing)
            imputed = predictions + impute_rows(
                X - predictions, missing, quantization_variance
            )
    if lattice_step:
        origin = X[~missing][0]
        imputed = origin + lattice_step * np.round((imputed - origin) / lattice_step)
    return np.where(missing, cast_to_precision(imputed, X.dtype), X)


def impute_rows(X: NDArray, missing: BoolArray, excluded_variance: float = 0.0) -> NDArray:
    """Return ``X`` with its ``missing`` entries sampled from a Gaussian fitted to its rows.

    The mean variance of the samples is reduced by ``excluded_variance``.
    """
    rng = make_probe_rng()
    n_samples, n_measurements = X.shape
    observed_counts = (~missing).sum(axis=0)
    X = cast_to_precision(X, float) * ~missing
    mean = X.sum(axis=0) / observed_counts.clip(1)
    centred = (X - mean) * ~missing
    scale = compute_rms(centred)
    centred /= scale
    # Downweight outlier rows, which would inflate the variances of all samples.
    weights = (
        compute_norm_clipping_weights(centred) if centred.any() else np.ones((n_samples, 1))
    )
    variances = compute_squared_magnitudes(centred * weights).sum(
        axis=0
    ) / observed_counts.clip(1)
    variances[observed_counts < 2] = variances.mean()
    shrinkage = np.sqrt(max(0, 1 - excluded_variance / scale**2 / (variances.mean() or 1)))

    def sample_standard_normal(n_rows: int) -> NDArray:
        draws = rng.standard_normal((n_rows, n_measurements, 1 + is_complex(X)))
        return draws @ [1, 1j] / np.sqrt(2) if is_complex(X) else draws[..., 0]

    imputed = np.where(
        missing, shrinkage * sample_standard_normal(n_samples) * np.sqrt(variances), centred
    )
    subset = subsample_rows(np.arange(n_samples), MAX_COVARIANCE_ROWS)
    can_estimate_covariance = (
        n_measurements <= MAX_COVARIANCE_SIZE
        and len(subset) > 2 * n_measurements
        and variances.any()
    )
    if not can_estimate_covariance:
        return mean + scale * imputed

    # Run EM on `subset`, then impute all rows under the final covariance.
    for rows in [subset] * N_EM_ITERATIONS + [np.arange(n_samples)]:
        sample = (imputed * weights)[subset]
        eigenvalues, eigenvectors = np.linalg.eigh(sample.conj().T @ sample / len(subset))
        eigenvalues = eigenvalues.clip(1e-12 * eigenvalues.mean())
        precision = (eigenvectors / eigenvalues) @ eigenvectors.conj().T
        for chunk in generate_row_slices(len(rows), n_measurements**2 // 4):
            indices = rows[chunk]
            # Matheron's rule: sample the prior, then condition on the observed entries.
            prior_samples = sample_standard_normal(len(indices)) * np.sqrt(eigenvalues)
            prior_samples = shrinkage * prior_samples @ eigenvectors.conj().T
            missing_indices = MissingIndices.from_mask(missing[indices])
            missing_directions = missing_indices.select_directions(np.eye(n_measurements))
            shifts = solve_missing_shifts(
                centred[indices] - prior_samples,
                missing_directions,
                missing_indices.select_directions(precision),
            )
            imputed[indices] = centred[indices] + (shifts @ missing_directions)[:, 0]
    return mean + scale * imputed


def _predict_by_regression(X: NDArray, missing: BoolArray, y: NDArray) -> NDArray:
    """Regress each column of ``X`` on ``y``, and return the predictions for all rows.

    Each regression has an intercept, and uses the rows in which its column is observed.
    """
    check_memory_limit(
        "Estimating sensing_matrix needs an array that", (3, *y.shape[1:] * 2)
    )
    design = np.c_[cast_to_precision(y, float) / compute_rms(y), np.ones(len(y))]
    gram = design.conj().T @ design
    correlations = design.conj().T @ (X * ~missing)
    gram[np.diag_indices_from(gram)] += 1e-12 * len(y)
    if not missing.any():
        return design @ np.linalg.solve(gram, correlations)
    coefficients = [
        np.linalg.solve(gram - design[is_missing].conj().T @ design[is_missing], target)
        for is_missing, target in zip(missing.T, correlations.T, strict=True)
    ]
    return design @ np.transpose(coefficients)
