"""Estimate the amplitudes of training signals of which only the masks are given.

Linear regression of masks on measurements works if each amplitude has a consistent sign.
With random signs or phases, masks and measurements are uncorrelated, so the amplitudes
must be estimated and used as the regression targets.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

from skcsen._base.arrays import (
    cast_to_precision,
    compute_rms,
    compute_row_energies,
    generate_row_slices,
    split_complex_parts,
    subsample_rows,
)
from skcsen._base.holdout import MIN_SELECTION_ROWS, has_lower_loss, split_validation_rows
from skcsen._base.linear import normalize_columns, solve_ridge
from skcsen._base.types import BoolArray, FloatArray

#: The maximum number of rows used to estimate a sensing matrix and to validate it.
MAX_ESTIMATION_ROWS = 5000


def infer_matrix_from_masks(
    X: NDArray, masks: BoolArray, matrix: NDArray | None
) -> tuple[NDArray | None, bool]:
    """Return ``(matrix, True)`` if ``masks`` index its columns, and else ``(None, False)``.

    The test is that the least-squares residual of each row of ``X`` is significantly lower
    on its own support than on another row's. With too few rows, ``matrix`` is accepted.
    """
    if matrix is None or len(X) < MIN_SELECTION_ROWS:
        return matrix, matrix is not None
    indices = subsample_rows(np.arange(len(X)), 200)
    X = cast_to_precision(X[indices], float) / compute_rms(X)
    masks = masks[indices]

    def compute_log_residual_energies(supports: BoolArray) -> FloatArray:
        residuals = X - fill_amplitudes(X, supports, matrix, n_iter=2) @ matrix.T
        return np.log(compute_row_energies(residuals) + 1e-12)

    matched_losses = compute_log_residual_energies(masks)
    shuffled_losses = compute_log_residual_energies(np.roll(masks, len(masks) // 2, axis=0))
    if has_lower_loss(matched_losses, shuffled_losses, 3):
        return matrix, True
    return None, False


def infer_signals_from_masks(
    X: NDArray, masks: BoolArray, matrix: NDArray | None, rng: np.random.Generator
) -> tuple[NDArray, NDArray] | None:
    """Return signals with the supports ``masks``, and the given or estimated ``matrix``.

    Return ``None`` if regressing ``masks`` directly gives at least the same average
    precision on validation rows.
    """
    if len(X) < MIN_SELECTION_ROWS or masks.all() or not masks.any():
        return None
    validation_indices, train_indices = split_validation_rows(
        len(X), rng, None, MAX_ESTIMATION_ROWS // 5
    )
    train_indices = train_indices[: MAX_ESTIMATION_ROWS - len(validation_indices)]
    validation_masks = masks[validation_indices]
    if not validation_masks.any():
        return None
    X_validation = X[validation_indices]
    mask_precision = _score_regression(
        X[train_indices],
        masks[train_indices],
        X_validation=X_validation,
        validation_masks=validation_masks,
    )
    if matrix is None:
        matrix = _estimate_matrix(X[train_indices], masks[train_indices], rng)
        signals = fill_amplitudes(X[train_indices], masks[train_indices], matrix)
        signal_precision = _score_regression(
            X[train_indices],
            signals,
            X_validation=X_validation,
            validation_masks=validation_masks,
        )
    else:
        magnitudes = np.abs(X_validation @ np.linalg.pinv(matrix).T)
        signal_precision = _score_magnitudes(
            magnitudes, validation_masks, masks[train_indices]
        )
    if signal_precision <= mask_precision:
        return None
    return fill_amplitudes(X, masks, matrix), matrix


def fill_amplitudes(
    X: NDArray, masks: BoolArray, matrix: NDArray, n_iter: int = 8
) -> NDArray:
    """Minimize ``norm(x - matrix @ y)`` over ``y`` with support ``mask``, for each row.

    This runs ``n_iter`` steps of Jacobi-preconditioned conjugate gradients on the normal
    equations. A few steps suffice for a proxy, and early stopping regularizes
    ill-conditioned supports. The result has the shape of ``masks``.
    """
    matrix_scale = compute_rms(matrix)
    matrix = matrix / matrix_scale
    column_energies = np.square(np.abs(matrix)).sum(axis=0)
    signals = np.zeros(masks.shape, np.result_type(X, matrix))
    for rows in generate_row_slices(*masks.shape):
        preconditioner = masks[rows] / np.where(
            column_energies > 0, column_energies, np.inf
        )
        residual = X[rows].astype(signals.dtype)
        direction = np.zeros_like(signals[rows])
        previous_energy: FloatArray = np.ones((len(residual), 1))
        for _ in range(n_iter):
            gradient = residual @ matrix.conj()
            gradient_energy = _sum_rows_with_floor(preconditioner * np.abs(gradient) ** 2)
            beta = gradient_energy / previous_energy
            direction = preconditioner * gradient + beta * direction
            sensed_direction = direction @ matrix.T
            sensed_energy = _sum_rows_with_floor(np.abs(sensed_direction) ** 2)
            step_size = gradient_energy / sensed_energy
            signals[rows] += step_size * direction
            residual -= step_size * sensed_direction
            previous_energy = gradient_energy
    return signals / matrix_scale


def fit_amplitudes(
    X: NDArray, masks: BoolArray, matrix: NDArray, *, is_matrix_fixed: bool
) -> tuple[NDArray, NDArray]:
    """Return the least-squares signals, and ``matrix``, refined unless it is fixed."""
    scale = compute_rms(X)
    X = cast_to_precision(X, float)
    if not is_matrix_fixed:
        matrix = scale * _refine_matrix(X / scale, masks, matrix, n_iter=16)
    return fill_amplitudes(X / scale, masks, matrix, n_iter=32) * scale, matrix


def _sum_rows_with_floor(values: FloatArray) -> FloatArray:
    """Return the row sums plus 1e-20, which prevents 0 / 0 once a row has converged."""
    return values.sum(axis=1, keepdims=True) + 1e-20


def _estimate_matrix(X: NDArray, masks: BoolArray, rng: np.random.Generator) -> NDArray:
    """Estimate the sensing matrix, up to the phase and the norm of each column.

    With random signs, ``E[x x' | mask]`` is the sum of ``a a'`` over the active columns
    ``a``. Regressing ``x x'`` on the masks isolates each term, and power iterations
    find its vector without forming it. Alternating least squares then refines them.
    """
    centered_masks = masks - masks.mean(axis=0)
    regression_weights = solve_ridge(centered_masks, None, 1e-1).T
    matrix: NDArray = rng.standard_normal((X.shape[1], masks.shape[1]))
    # The first two iterations use `masks` as `row_weights`, to initialize each column of
    # `matrix` from the rows in which its atom is active.
    for row_weights in [masks] * 2 + [regression_weights] * 10:
        matrix = normalize_columns(X.T @ (row_weights * (X.conj() @ matrix)))
    return _refine_matrix(X, masks, matrix, n_iter=4)


def _refine_matrix(
    X: NDArray, masks: BoolArray, matrix: NDArray, *, n_iter: int
) -> NDArray:
    """Run alternating least squares, with ``n_iter`` steps for the signals per round."""
    for _ in range(6):
        signals = fill_amplitudes(X, masks, matrix, n_iter=n_iter)
        matrix = normalize_columns(solve_ridge(signals, X, 1e-3).T)
    return matrix


def _score_regression(
    X: NDArray, targets: NDArray, *, X_validation: NDArray, validation_masks: BoolArray
) -> float:
    """Fit ridge regression of ``targets`` on ``X``; return its average precision.

    ``targets`` are masks or signals, and the precision is that of ``validation_masks``.
    """
    if np.iscomplexobj(X):
        X = split_complex_parts(X)
        X_validation = split_complex_parts(X_validation)
    X_mean = X.mean(axis=0)
    target_mean = targets.mean(axis=0)
    coefficients = solve_ridge(X - X_mean, targets - target_mean, 1e-2)
    estimates = (X_validation - X_mean) @ coefficients + target_mean
    if targets.dtype == bool:
        return average_precision_score(validation_masks.ravel(), estimates.ravel())
    return _score_magnitudes(np.abs(estimates), validation_masks, targets != 0)


def _score_magnitudes(
    magnitudes: FloatArray, masks: BoolArray, training_masks: BoolArray
) -> float:
    """Return the average precision of ``magnitudes * sqrt(atom_frequencies)``."""
    atom_frequencies = training_masks.mean(axis=0) + 1 / len(training_masks)
    scores = magnitudes * np.sqrt(atom_frequencies)
    return average_precision_score(masks.ravel(), scores.ravel())
