"""Gaussian prior of unknown scale: ridge regression with a penalty estimated per row."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_squared_magnitudes
from skcsen._base.types import FloatArray, IntArray
from skcsen._solvers.basis import MIN_RELATIVE_NOISE, RotatedRows, SingularBasis

#: The grid of noise-to-signal ratios on which the marginal likelihood is evaluated.
NOISE_RATIO_GRID = np.geomspace(MIN_RELATIVE_NOISE / 100, 1e3, 49)


class GaussianFit(NamedTuple):
    """Maximum-likelihood hyperparameters of a :class:`ScaledGaussian` for each row."""

    evidence: FloatArray  # the log marginal likelihood
    scales: FloatArray  # the multiplier of the code's covariance
    noise: FloatArray  # the noise variance, relative to the row's power


class ScaledGaussian:
    """Zero-mean Gaussian codes with an unknown ``scale`` in each row.

    The covariance is ``scale * (whiteness * I + weight**2 * factor.H @ factor)``, where
    ``factor``, (rank, n_atoms), is in the coefficients of ``basis``, and ``weight`` gives
    the second term the fraction ``1 - whiteness`` of the measurements' power. ``factor`` is
    unused if ``whiteness`` is 1.
    """

    def __init__(
        self, basis: SingularBasis, factor: NDArray | None, whiteness: float
    ) -> None:
        self.basis = basis
        self.whiteness = whiteness
        # The eigendecomposition of the noise-free measurements' covariance.
        self.eigenvectors = None
        self.eigenvalues = basis.spectrum
        if whiteness < 1:
            sensed_factor = factor @ basis.atoms
            energy = compute_squared_magnitudes(sensed_factor).sum() or 1
            weight = np.sqrt((1 - whiteness) * sensed_factor.shape[1] / energy)
            self.factor = weight * factor
            self.sensed_factor = weight * sensed_factor
            covariance = self.sensed_factor.conj().T @ self.sensed_factor
            covariance = covariance + np.diag(whiteness * self.eigenvalues)
            eigenvalues, self.eigenvectors = np.linalg.eigh(covariance)
            self.eigenvalues = eigenvalues.clip(0)
        variances = self.eigenvalues + NOISE_RATIO_GRID[:, None]
        self.precisions = 1 / variances.T
        self.log_determinants = np.log(variances).sum(axis=1)

    def make_variance_grid(self, rows: RotatedRows) -> GaussianFit:
        """Return fits of shape (n_rows, n_ratios), one per ``NOISE_RATIO_GRID`` value."""
        m = len(self.eigenvalues)
        squared_distances = (
            compute_squared_magnitudes(self._rotate_rows(rows)) @ self.precisions
        )
        scales = np.maximum(
            squared_distances / m, MIN_RELATIVE_NOISE / NOISE_RATIO_GRID / 3
        )
        deviances = self.log_determinants + m * np.log(scales) + squared_distances / scales
        return GaussianFit(
            -self.basis.half_dof * deviances, scales, scales * NOISE_RATIO_GRID
        )

    def fit(
        self, rows: RotatedRows, nominal_noise: float, log_prior_penalty: float
    ) -> GaussianFit:
        """Return each row's MAP fit on the grid.

        ``log_prior_penalty``, in nats, is subtracted from the evidence of every noise
        variance except the one that matches ``nominal_noise``.
        """
        grid_fit = self.make_variance_grid(rows)
        row_indices = np.arange(len(rows.values))
        scores = grid_fit.evidence - log_prior_penalty
        nominal_indices = find_nearest_noise_index(grid_fit, rows, nominal_noise)
        scores[row_indices, nominal_indices] += log_prior_penalty
        best_index = (row_indices, scores.argmax(axis=1))
        return GaussianFit(
            scores[best_index], grid_fit.scales[best_index], grid_fit.noise[best_index]
        )

    def compute_posterior(
        self, rows: RotatedRows, fit: GaussianFit
    ) -> tuple[NDArray, FloatArray]:
        """Return posterior means and variances, (n_rows, n_atoms), for unit-power rows."""
        cross_covariance, prior_variances = self._prior_moments
        scales = fit.scales[:, None]
        gains = scales / (scales * self.eigenvalues + fit.noise[:, None])
        variances = prior_variances - gains @ compute_squared_magnitudes(cross_covariance)
        variances = scales * variances.clip(1e-15 * prior_variances)
        return (self._rotate_rows(rows) * gains) @ cross_covariance, variances

    def _rotate_rows(self, rows: RotatedRows) -> NDArray:
        """Return the rows in the eigenbasis of their covariance."""
        return rows.values if self.eigenvectors is None else rows.values @ self.eigenvectors

    @cached_property
    def _prior_moments(self) -> tuple[NDArray, FloatArray]:
        """The cross-covariance of rotated rows and the code, and the code's variances."""
        cross_covariance = self.whiteness * self.basis.atoms.conj().T
        if self.eigenvectors is None:
            return cross_covariance, np.ones(cross_covariance.shape[1])
        cross_covariance = self.eigenvectors.conj().T @ (
            cross_covariance + self.sensed_factor.conj().T @ self.factor
        )
        return cross_covariance, self.whiteness + compute_squared_magnitudes(
            self.factor
        ).sum(axis=0)


def find_nearest_noise_index(
    grid_fit: GaussianFit, rows: RotatedRows, variance: float
) -> IntArray:
    """Return each row's grid index of maximum evidence with noise close to ``variance``."""
    relative_variances = rows.convert_to_relative_variance(variance)[:, None]
    log_distances = np.abs(np.log(grid_fit.noise / relative_variances))
    is_close = log_distances <= np.maximum(log_distances.min(axis=1, keepdims=True), 0.4)
    if not variance:
        is_close = grid_fit.noise <= 1.5 * np.maximum(
            grid_fit.noise[:, :1], MIN_RELATIVE_NOISE
        )
    return np.where(is_close, grid_fit.evidence, -np.inf).argmax(axis=1)
