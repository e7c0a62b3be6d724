"""Estimate the sensing matrix, the dictionary and the noise from training data."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from sklearn.base import BaseEstimator, clone

from skcsen._base.arrays import (
    cast_to_precision,
    compute_column_medians,
    compute_rms,
    compute_row_energies,
    compute_squared_magnitudes,
    generate_row_slices,
    get_nonzero_row_mask,
    is_complex,
    subsample_rows,
)
from skcsen._base.types import IntArray, MatrixLike
from skcsen._base.validation import check_memory_limit
from skcsen.operators._adapter import (
    check_is_instance,
    check_operator,
    convert_to_dense,
    convert_to_operator,
)
from skcsen.operators._noise import (
    NoiseModel,
    compute_norm_clipping_weights,
    estimate_lattice_step,
    estimate_offset,
    estimate_whitener,
)

#: The size of the subsample of training rows from which the noise is estimated.
MAX_NOISE_SAMPLES = 2000
#: The minimum residual degrees of freedom of a model that corrects ``sensing_matrix``.
MIN_RESIDUAL_DOF = 16
#: The maximum relative residual attributed to rounding error, large enough for float64 data
#: that was computed in float32.
ROUNDING_TOLERANCE = 1e-5
#: The ratio of residual energy to its median above which a training row is an outlier.
MAX_RESIDUAL_RATIO = 36

#: A sensing-matrix correction: per-row gains, ``"reestimate"``, or ``None`` (no change).
type MatrixCorrection = NDArray | Literal["reestimate"] | None


def learn_dictionary(learner: BaseEstimator, signals: NDArray | None) -> Any:
    """Fit a clone of ``learner`` to ``signals``, and return its validated ``components_``.

    ``signals`` may be ``None`` if ``learner`` is a ``FrozenEstimator``.
    """
    check_is_instance(learner, "dictionary")
    learner = clone(learner, safe=False)
    if signals is None and not hasattr(learner, "components_"):
        raise ValueError(
            f"Fitting dictionary={type(learner).__name__} requires training signals y; "
            "got y=None."
        )
    if signals is not None:
        learner.fit(signals, None)
    return check_operator(learner.components_, "dictionary")


def fit_measurement_model(
    X: NDArray, y: NDArray, matrix: MatrixLike | None, noise: NoiseModel
) -> tuple[IntArray | slice, Any, NoiseModel]:
    """Fit ``X = y @ matrix.T + noise``; return the inlier rows, the matrix and the noise.

    ``matrix`` is estimated if it is ``None``, and corrected with a warning if the data
    contradicts it. The variance and whitener of ``noise`` are kept if ``noise.is_fixed``.
    """
    is_matrix_given = matrix is not None
    if matrix is None:
        matrix = estimate_sensing_matrix(X, y)
    inliers = _find_inlier_rows(X, y, matrix)
    sample_size = max(MAX_NOISE_SAMPLES, 2 * y.shape[1])
    rows = subsample_rows(np.arange(len(X))[inliers], sample_size)
    X_sample = cast_to_precision(X[rows], float)
    y_sample = cast_to_precision(y[rows], float)
    has_outliers = not isinstance(inliers, slice)
    if _is_exact_fit(X_sample, y_sample, matrix) and (is_matrix_given or not has_outliers):
        return inliers, matrix, noise

    correction: MatrixCorrection = "reestimate"
    if is_matrix_given:
        correction = _select_matrix_correction(X_sample, y_sample, matrix)
        if correction is not None:
            warnings.warn(
                "X and y contradict sensing_matrix: expected X = y @ sensing_matrix.T + "
                "noise. The matrix estimated from X and y is used instead; see "
                "sensing_matrix_.",
                stacklevel=4,
            )
    if isinstance(correction, np.ndarray):
        matrix = correction[:, None] * convert_to_dense(matrix, "sensing_matrix")
    elif correction is not None:
        matrix = _estimate_matrix_with_offset(X[inliers], y[inliers])
    noise = _estimate_noise(X_sample, y_sample, matrix=matrix, initial_noise=noise)
    return inliers, matrix, noise


def estimate_operator_noise(
    X: NDArray, y: NDArray, operator: MatrixLike, noise: NoiseModel
) -> NoiseModel:
    """Estimate the offset and variance of the noise in ``X = y @ operator.T + noise``.

    This is for an ``operator`` that is too large to re-estimate, so it raises a
    ``ValueError`` if the residuals are correlated with the predicted measurements.
    """
    scale = compute_rms(X)
    rows = subsample_rows(np.arange(len(X)), max(8, 2**23 // y.shape[1]))
    X = X[rows] / scale
    predictions = convert_to_operator(operator).apply(y[rows]) / scale
    offset = estimate_offset(X - predictions)
    residuals = X - predictions - (0 if offset is None else offset)
    energy = compute_squared_magnitudes(predictions).sum()
    variance = compute_squared_magnitudes(residuals).mean(dtype=float)
    if abs(np.vdot(predictions, residuals)) > 0.1 * energy + 5 * np.sqrt(variance * energy):
        raise ValueError(
            "X and y contradict sensing_matrix: expected X = y @ sensing_matrix.T + noise, "
            "but the residuals are correlated with y @ sensing_matrix.T. Check the scale "
            "and row order of sensing_matrix, and that the rows of X and y are aligned."
        )
    noise = replace(noise, offset=None if offset is None else offset * scale)
    return noise if noise.is_fixed else replace(noise, variance=variance * scale**2)


def _compute_residuals(X: NDArray, y: NDArray, matrix: MatrixLike) -> NDArray:
    """Return ``X - y @ matrix.T``."""
    return X - convert_to_operator(matrix).apply(y)


def _is_exact_fit(X: NDArray, y: NDArray, matrix: MatrixLike) -> bool:
    """Return whether ``X`` equals ``y @ matrix.T`` to within ``ROUNDING_TOLERANCE``."""
    residuals = _compute_residuals(X, y, matrix)
    if not residuals.any():
        return True
    return compute_rms(residuals) <= ROUNDING_TOLERANCE * compute_rms(X)


def _find_inlier_rows(X: NDArray, y: NDArray, matrix: MatrixLike) -> IntArray | slice:
    """Return the indices of the training rows that are not outliers, or a slice of all.

    The noise variance may be constant, or proportional to each row's energy. An outlier's
    residual energy exceeds ``MAX_RESIDUAL_RATIO`` times the median under both models.
    """
    subset = subsample_rows(np.arange(len(X)), MAX_NOISE_SAMPLES)
    scale = compute_rms(X)
    offset = compute_column_medians(_compute_residuals(X[subset], y[subset], matrix))
    residual_energies = np.empty(len(X))
    signal_energies = np.empty(len(X))
    for rows in generate_row_slices(len(y), y.shape[1], 2**22):
        predictions = convert_to_operator(matrix).apply(y[rows])
        residual_energies[rows] = compute_row_energies(
            (X[rows] - predictions - offset) / scale
        )
        # Use the smaller of the predicted and measured energies, since either X or y may
        # contain the outlier.
        signal_energies[rows] = np.minimum(
            compute_row_energies(predictions / scale),
            compute_row_energies((X[rows] - offset) / scale),
        )
    if len(X) < 8 or not signal_energies.any():
        return slice(None)
    has_signal = signal_energies > 0
    median_ratio = np.median(residual_energies[has_signal] / signal_energies[has_signal])
    # Subtract the largest residual energy that quantisation can cause.
    residual_energies -= X.shape[1] * (estimate_lattice_step(X[subset]) / scale) ** 2 / 4
    typical_energies = np.maximum(
        np.median(residual_energies),
        max(median_ratio, ROUNDING_TOLERANCE**2) * signal_energies,
    )
    min_energy = ROUNDING_TOLERANCE**2 * signal_energies.mean()
    thresholds = MAX_RESIDUAL_RATIO * np.maximum(typical_energies, min_energy)
    is_inlier = residual_energies <= thresholds
    return slice(None) if is_inlier.all() else np.flatnonzero(is_inlier)


def _select_matrix_correction(
    X: NDArray, y: NDArray, matrix: MatrixLike
) -> MatrixCorrection:
    """Select the simplest model whose residual variance is at most twice the minimum.

    The candidates are ``matrix`` itself (``None``), ``matrix`` with one gain or with a gain
    for each row (an array of shape (n_measurements,)), and a least-squares estimate
    (``"reestimate"``).
    """
    lattice_step = estimate_lattice_step(X)
    is_nonzero = get_nonzero_row_mask(y)  # A zero signal is consistent with any matrix.
    X = X[is_nonzero]
    y = y[is_nonzero]
    n_rows, n_measurements = X.shape
    predictions = convert_to_operator(matrix).apply(y)
    weights = compute_norm_clipping_weights(predictions)
    measurement_scale = compute_rms(X)
    variance_floor = ROUNDING_TOLERANCE**2 + (lattice_step / measurement_scale) ** 2 / 6

    def standardize_rows(rows: NDArray, scale: float) -> NDArray:
        return (rows - np.average(rows, 0, weights[:, 0] ** 2)) * weights / scale

    X = standardize_rows(X, measurement_scale)
    predictions = standardize_rows(predictions, measurement_scale)
    y = standardize_rows(y, compute_rms(y))
    if n_rows < 4 or X.size < MIN_RESIDUAL_DOF or not predictions.any() or not X.any():
        return None
    correlations = (X * predictions.conj()).sum(axis=0)
    energies = compute_row_energies(predictions.T)
    common_gain = correlations.sum() / energies.sum()
    row_gains = correlations / energies.clip(1e-300)

    def estimate_variance(fitted: NDArray, n_parameters: float) -> float:
        """Return the residual variance, given the parameter count per measurement."""
        residual_dof = n_measurements * (n_rows - 1 - n_parameters)
        return compute_squared_magnitudes(X - fitted).sum() / residual_dof + variance_floor

    candidates: list[tuple[MatrixCorrection, float]] = []
    candidates.append((None, estimate_variance(predictions, 0)))
    variance = estimate_variance(common_gain * predictions, 1 / n_measurements)
    candidates.append((np.full(n_measurements, common_gain), variance))
    if n_rows > MIN_RESIDUAL_DOF:
        variance = estimate_variance(row_gains * predictions, 1)
        candidates.append((np.where(energies > 0, row_gains, 1), variance))
    if n_rows > MIN_RESIDUAL_DOF + y.shape[1]:
        coefficients, _, rank, _ = linalg.lstsq(y, X, 1e-7, lapack_driver="gelsy")
        candidates.append(("reestimate", estimate_variance(y @ coefficients, rank)))
    min_variance = min(variance for _, variance in candidates)

    # Raise if `common_gain` is four standard errors below 0.5, where `matrix` has a larger
    # error than a zero prediction, and no candidate explains half of the variance.
    gain_scores = ((X - common_gain * predictions) * predictions.conj()).sum(axis=1)
    gain_margin = 4 * np.linalg.norm(gain_scores) / energies.sum()
    if (
        common_gain.real < 0.5 - gain_margin
        and compute_squared_magnitudes(predictions).mean() > variance_floor
        and min_variance > estimate_variance(0 * X, 0) / 2
    ):
        raise ValueError(
            "X and y contradict sensing_matrix: regressing X on y @ sensing_matrix.T gives "
            f"a gain of {common_gain.real:.2g}; expected 1. No other matrix fits X and y. "
            "Check the row and column order of sensing_matrix, and that the rows of X and "
            "y are aligned."
        )
    return next(
        correction for correction, variance in candidates if variance <= 2 * min_variance
    )


def _estimate_matrix_with_offset(X: NDArray, y: NDArray) -> NDArray:
    """Estimate the sensing matrix jointly with an intercept, if both are identifiable."""
    with suppress(ValueError):
        # The intercept column makes `augmented` rank-deficient if a linear combination of
        # the features of `y` is constant.
        augmented = np.c_[y, np.full(len(y), 1e-3 * compute_rms(y), y.dtype)]
        return estimate_sensing_matrix(X, augmented)[:, :-1]
    return estimate_sensing_matrix(X, y)


def _estimate_noise(
    X: NDArray, y: NDArray, matrix: MatrixLike, initial_noise: NoiseModel
) -> NoiseModel:
    """Estimate the noise offset and, unless they are fixed, its whitener and variance."""
    # If X was quantised to zero, the residuals are the negated predictions, not noise.
    if not X.any() or _is_exact_fit(X, y, matrix):
        return initial_noise
    scale = compute_rms(X)
    residuals = _compute_residuals(X, y, matrix)
    lattice_step = estimate_lattice_step(X) / scale
    offset = estimate_offset(residuals / scale)
    # Discard an `offset` within the quantisation error, which is correlated across similar
    # rows.
    if offset is not None and np.abs(offset).max() < 0.71 * lattice_step:
        offset = None
    noise = replace(initial_noise, offset=None if offset is None else offset * scale)
    if noise.is_fixed:
        return noise
    X = noise.make_coordinates().transform(X)
    if _is_exact_fit(X, y, matrix):
        return noise

    residuals = _compute_residuals(X, y, matrix) / scale
    if lattice_step:
        # Replace residuals by uniform noise where the prediction is below `lattice_step`,
        # since those residuals underestimate the quantisation error.
        is_below_step = np.abs(X / scale - residuals) < lattice_step
        dither = np.random.default_rng(0).uniform(
            -lattice_step / 2, lattice_step / 2, (*X.shape, 2)
        )
        residuals = np.where(is_below_step, dither @ [1, 1j * is_complex(X)], residuals)
        residuals = residuals if is_complex(X) else residuals.real
        # Remove duplicate rows of `X`, whose quantisation errors are not independent.
        distinct_residuals = residuals[np.unique(X, axis=0, return_index=True)[1]]
    else:
        distinct_residuals = residuals
    distinct_residuals = distinct_residuals[distinct_residuals.any(axis=1)]
    if len(distinct_residuals) > 3:
        weights = compute_norm_clipping_weights(distinct_residuals)
        noise.whitener = estimate_whitener(distinct_residuals * weights)
    residuals = noise.make_coordinates().linear.transform(residuals)
    return replace(noise, variance=(scale * compute_rms(residuals)) ** 2)


def estimate_sensing_matrix(X: NDArray, y: NDArray) -> NDArray:
    """Return the ``A``, (n_measurements, n_features), that minimises ``norm(X - y @ A.T)``.

    ``A`` needs to be identifiable only on the span of the signals, so ``y`` may be
    rank-deficient, for example through a pixel that is always zero. A row of leverage 1 is
    outside the span of the other rows, which implies that new signals will be too. If ``y``
    is rank-deficient and more than 1% of its rows are such, this raises a ``ValueError``.
    """
    n_samples, n_features = y.shape
    scale = compute_rms(y)
    check_memory_limit(
        "Estimating sensing_matrix needs an array that",
        (min(n_samples, n_features), n_features),
    )
    # The R factor of [y, X], accumulated over chunks, is sufficient for least squares.
    r_factor = np.empty((0, n_features + X.shape[1]), np.result_type(X, y, float))
    for rows in generate_row_slices(n_samples, 1, max(4096, 4 * r_factor.shape[1])):
        stacked = np.vstack([r_factor, np.hstack([y[rows] / scale, X[rows]])])
        r_factor = np.asarray(np.linalg.qr(stacked, mode="r"))[:n_features]
    left_vectors, singular_values, right_vectors = np.linalg.svd(
        r_factor[:, :n_features], full_matrices=False
    )
    is_nonzero = singular_values > singular_values[0] * 30 * np.finfo(y.dtype).eps
    rank = is_nonzero.sum()
    whitener = right_vectors[is_nonzero].conj().T / (singular_values[is_nonzero] * scale)
    if rank < n_features:
        y_sample = y[:: max(1, n_samples // 2000)]
        leverages = np.square(np.abs(y_sample @ whitener)).sum(axis=1)
        if not rank or np.mean(leverages > 1 - 1e-4) > 0.01:
            raise ValueError(
                f"X and y cannot determine sensing_matrix: with n_samples={n_samples}, y "
                f"has rank {rank}; expected {n_features}. Pass sensing_matrix, or more "
                "training samples."
            )
    return (whitener @ (left_vectors[:, is_nonzero].conj().T @ r_factor[:, n_features:])).T
