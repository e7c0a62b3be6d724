"""The mixture's posterior for rows with missing measurements, which are marginalized.

For one component and one noise variance, marginalizing equals imputing the conditional
mean, so each component with non-zero weight imputes the row separately. An imputed row is
``row + shifts @ directions``, with one direction for each missing measurement.
"""

from functools import cached_property

import numpy as np

from skcsen._base.missing import MissingIndices, solve_padded_systems
from skcsen._base.types import FloatArray, IntArray
from skcsen._kernels.marginal import N_LEVELS, MarginalWorkspace, marginalize_rows
from skcsen._mixture.regression import ComponentRegressions


class MarginalRegressions:
    """``regressions``, with the ``directions`` of all measurements in their coordinates."""

    def __init__(self, regressions: ComponentRegressions, directions: FloatArray) -> None:
        self.regressions = regressions
        self.directions = directions

    @cached_property
    def _rotated_directions(self) -> FloatArray:
        """``directions`` in each component's eigenbasis."""
        return self.directions @ self.regressions.axes

    def compute_posterior(
        self,
        X: FloatArray,
        missing_indices: MissingIndices,
        prior_precisions: FloatArray,
        with_variances: bool,
    ) -> tuple[FloatArray, FloatArray | None, FloatArray]:
        """Return the means, the variances if requested, and the mean imputation shifts.

        ``prior_precisions``, (n_rows, max_missing, max_missing), are those of a zero-mean
        Gaussian prior on the shifts, (n_rows, 1, max_missing).
        """
        regressions = self.regressions
        mean_shifts = np.zeros((len(X), 1, missing_indices.indices.shape[1]))
        weights = self._compute_weights(X, missing_indices, prior_precisions)

        def impute_rows(
            k: int, rows: IntArray, precisions: FloatArray
        ) -> tuple[FloatArray, FloatArray | float]:
            directions = missing_indices.take(rows).select_directions(
                self._rotated_directions[k]
            )
            responsibilities = weights[k, rows].sum(1)
            rotated = (X[rows] - regressions.means_x[k]) @ regressions.axes[k]
            weighted_directions = (
                directions * (precisions / responsibilities[:, None])[:, None]
            )
            grams = weighted_directions @ directions.swapaxes(1, 2) + prior_precisions[rows]
            correlations = weighted_directions @ rotated[:, :, None]
            shifts = -solve_padded_systems(grams, correlations).swapaxes(1, 2)
            mean_shifts[rows] += responsibilities[:, None, None] * shifts
            imputed = rotated + (shifts @ directions)[:, 0]
            if not with_variances:
                return imputed, 0
            return imputed, _compute_missing_variances(
                weighted_directions, grams, regressions.loadings[k]
            )

        means, variances = regressions.average_components(
            weights, impute_rows, with_variances
        )
        return means, variances, mean_shifts

    def _compute_weights(
        self, X: FloatArray, missing_indices: MissingIndices, prior_precisions: FloatArray
    ) -> FloatArray:
        """Return the weights, (K, n_rows, n_levels), given the observed measurements."""
        regressions = self.regressions
        n_components, n_levels, m = regressions.precisions.shape
        indices = missing_indices.indices
        workspace = MarginalWorkspace.allocate_arrays(
            indices.shape[1], len(self.directions), m
        )
        precisions = np.ones((m, N_LEVELS))
        distances, log_dets = np.empty((2, n_components, len(X), N_LEVELS), np.float32)
        for k in range(n_components):
            precisions[:, :n_levels] = regressions.precisions[k].T
            marginalize_rows(
                (X - regressions.means_x[k]) @ regressions.axes[k],
                self._rotated_directions[k],
                precisions,
                indices,
                prior_precisions,
                workspace,
                distances[k],
                log_dets[k],
            )
        missing_counts = (indices >= 0).sum(axis=1, keepdims=True)
        observed_counts = (m - missing_counts).clip(0).astype(np.float32)
        degrees_of_freedom = regressions.degrees_of_freedom
        scores = np.log(distances + np.float32(degrees_of_freedom))
        scores = scores * (observed_counts + degrees_of_freedom) + log_dets
        scores = -0.5 * scores[:, :, :n_levels]
        scores += (regressions.half_log_dets + regressions.log_weights[:, None])[:, None]
        # Rescale ``scores``, so that the effective number of measurements does not depend
        # on ``observed_counts``.
        scores *= np.minimum(
            1, regressions.inverse_temperature * m / observed_counts.clip(1)
        )
        scores += regressions.level_log_weights
        return regressions.normalize_weights(scores)


def impute_trailing_components(
    shared: ComponentRegressions,
    residuals: FloatArray,
    directions: FloatArray,
    prior_precisions: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the MAP shifts of the trailing measurements' ``residuals`` under ``shared``.

    Also return the shifts' precision matrices, and the variance that the missing
    measurements add to each feature. ``prior_precisions`` regularizes the shifts that
    ``residuals`` do not determine.
    """
    precisions = shared.precisions[0, 0]
    directions = directions @ shared.axes[0]
    rotated = residuals @ shared.axes[0]
    weighted_directions = directions * precisions
    grams = weighted_directions @ directions.swapaxes(1, 2)
    correlations = weighted_directions @ rotated[:, :, None]
    shifts = -solve_padded_systems(grams + prior_precisions, correlations).swapaxes(1, 2)
    # All components use the same ``shared`` Gaussian, so estimate its scale for each row.
    distances = (rotated + (shifts @ directions)[:, 0]) ** 2 @ precisions
    observed_counts = (rotated.shape[1] - directions.any(axis=2).sum(axis=1)).clip(0)
    inverse_scales = (observed_counts + 1) / (distances + 1)
    missing_variances = _compute_missing_variances(
        weighted_directions, grams + prior_precisions, shared.loadings[0]
    )
    return shifts, grams * inverse_scales[:, None, None], missing_variances


def _compute_missing_variances(
    weighted_directions: FloatArray, grams: FloatArray, loadings: FloatArray
) -> FloatArray:
    """Return the variance, (n_rows, n), that the missing measurements would explain."""
    sensitivities = weighted_directions @ loadings
    shift_covariances = solve_padded_systems(grams, np.eye(grams.shape[1])[None])
    return (sensitivities * (shift_covariances @ sensitivities)).sum(axis=1)
