"""The model of measurement noise: its mean, variance and covariance."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    is_complex,
)
from skcsen._base.saving import SavedRecord
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_real_number, convert_to_numeric

#: The significance level of the tests for a non-zero mean and for unequal variances.
FALSE_ALARM_RATE = 1e-4
#: The minimum noise variance in any direction, as a fraction of the mean variance.
MIN_RELATIVE_VARIANCE = 1e-10


class NoiseModel(SavedRecord, kind="noise"):
    """Noise for which ``(noise - offset) @ whitener`` is white, with ``variance``."""

    variance: float = 0.0
    #: Whether ``variance`` is fixed for all rows. If false, solvers may estimate a noise
    #: variance per row.
    is_fixed: bool = False
    #: The prior log-odds, in nats, of ``variance`` against any other value. Prevents
    #: selection of a slightly larger variance by chance, which over-smooths the estimate.
    nominal_log_odds: float = 4.0
    #: The noise mean, (n_measurements,), or ``None`` for zero.
    offset: NDArray | None = None
    #: The whitening matrix, its diagonal, or ``None`` for the identity.
    whitener: NDArray | None = None

    @classmethod
    def from_variance(
        cls, noise_variance: ArrayLike | None, n_measurements: int
    ) -> "NoiseModel":
        """Validate ``noise_variance``: a scalar, a vector of variances or a covariance."""
        if noise_variance is None:
            return cls()
        if np.ndim(noise_variance) == 0:
            check_real_number(noise_variance, "noise_variance")
            return cls(variance=float(np.asarray(noise_variance)), is_fixed=True)
        covariance = convert_to_numeric(noise_variance, "noise_variance")
        covariance = cast_to_precision(covariance, float)
        vector_shape = (n_measurements,)
        matrix_shape = (n_measurements, n_measurements)
        if covariance.shape not in [vector_shape, matrix_shape]:
            raise ValueError(
                f"noise_variance must be a number, or have the shape {vector_shape} or "
                f"{matrix_shape}; got {covariance.shape}."
            )
        if covariance.ndim == 2:
            eigenvalues, eigenvectors = np.linalg.eigh(covariance.T)
        else:
            eigenvalues = covariance.real
            eigenvectors = None
        tolerance = 1e-6 * np.abs(covariance).max()
        asymmetry = np.abs(covariance - covariance.conj().T).max()
        if eigenvalues.min() < -tolerance or asymmetry > tolerance:
            raise ValueError(
                "noise_variance must be non-negative or, as a matrix, symmetric and "
                f"positive semi-definite; got a minimum variance of {eigenvalues.min():g} "
                f"and a maximum asymmetry of {asymmetry:g}."
            )
        variance = float(eigenvalues.mean())
        if not variance:
            return cls(variance=0.0, is_fixed=True)
        gains = (eigenvalues / variance).clip(MIN_RELATIVE_VARIANCE) ** -0.5
        whitener = gains if eigenvectors is None else eigenvectors * gains
        return cls(variance=variance, is_fixed=True, whitener=whitener)

    def make_coordinates(
        self, scale: float = 1.0, is_split: bool = False
    ) -> CoordinateTransform:
        """Return the coordinates in which the noise is white and has zero mean."""
        return CoordinateTransform(
            scale=scale, is_split=is_split, offset=self.offset, whitener=self.whitener
        )

    def convert_to_coordinates(self, coordinates: CoordinateTransform) -> "NoiseModel":
        """Return a copy whose ``variance`` is that of one entry in ``coordinates``."""
        variance = self.variance / coordinates.scale**2 / (1 + coordinates.is_split)
        return replace(self, variance=variance)


def estimate_lattice_step(X: NDArray) -> float:
    """Return the step of the uniform quantiser that produced ``X``, or 0 if none did."""
    spacings = np.diff(np.unique(X.real))
    if not 1 < len(spacings) < X.size / 2:
        return 0.0
    step = np.median(spacings[spacings < 1.5 * spacings.min()])
    multiples = spacings / step
    max_deviation = np.abs(multiples - multiples.round())[multiples < 100].max()
    return float(step) if max_deviation < 0.01 else 0.0


def estimate_offset(residuals: NDArray) -> NDArray | None:
    """Return the column means of ``residuals``, or ``None`` if none is significant.

    If the F-test of all columns together is not significant, only the columns whose own
    Bonferroni-corrected test is significant keep their mean.
    """
    n_rows, n_measurements = residuals.shape
    mean = residuals.mean(axis=0)
    if n_rows < 3 or not mean.any():
        return None
    mean_variances = (
        residuals.var(axis=0, ddof=1) + 1e-24 * compute_squared_magnitudes(mean).mean()
    ) / n_rows
    f_statistics = compute_squared_magnitudes(mean) / mean_variances
    # Columns may be perfectly correlated, so the joint test has one degree of freedom.
    joint_p_value = stats.f.sf(f_statistics.mean(), 1, n_rows - 1)
    p_values = stats.f.sf(f_statistics, 1, n_rows - 1)
    is_significant = (joint_p_value < FALSE_ALARM_RATE) | (
        p_values < FALSE_ALARM_RATE / n_measurements
    )
    return mean * is_significant if is_significant.any() else None


def estimate_whitener(residuals: NDArray) -> NDArray | None:
    """Estimate the whitener of centred ``residuals``, (n_rows, n_measurements).

    Variances that do not differ significantly from the median are averaged, as are the
    eigenvalues of the correlation matrix that lie within the Marchenko-Pastur bounds.

    Returns
    -------
    whitener : ndarray or None
        A matrix for correlated noise, its diagonal for independent noise of unequal
        variances, and ``None`` for white noise.
    """
    n_rows, n_measurements = residuals.shape
    dof = (n_rows - 1) * (1 + is_complex(residuals))
    variances = compute_squared_magnitudes(residuals).mean(axis=0)
    variances = variances.clip(MIN_RELATIVE_VARIANCE * variances.mean())
    common_variance = np.median(variances) * dof / stats.chi2.median(dof)
    tail_probability = FALSE_ALARM_RATE / n_measurements
    min_ratio, max_ratio = (
        stats.chi2.ppf([tail_probability, 1 - tail_probability], dof) / dof
    )
    min_variance = min(min_ratio, 0.6) * common_variance
    max_variance = max(max_ratio, 1.6) * common_variance
    has_common_variance = (variances > min_variance) & (variances < max_variance)
    if has_common_variance.any():
        pooled_variance = variances[has_common_variance].mean()
        variances = np.where(has_common_variance, pooled_variance, variances)
    gains = np.sqrt(variances.mean() / variances)

    standardized = residuals / np.sqrt(variances * (n_rows - 1))
    _, singular_values, eigenvectors = np.linalg.svd(standardized, full_matrices=False)
    eigenvalues = singular_values**2
    half_width = np.sqrt(n_measurements / (n_rows - 1))
    margin = 4 / np.sqrt(n_rows)
    upper_edge = max(2, (1 + half_width + margin) ** 2)
    lower_edge = min(0.5, max(0, 1 - half_width - margin) ** 2)
    is_outlier = eigenvalues > upper_edge * eigenvalues.sum() / n_measurements
    is_outlier |= eigenvalues < lower_edge * eigenvalues.sum() / n_measurements
    if not is_outlier.any():
        return None if has_common_variance.all() else gains
    bulk_mean = eigenvalues[~is_outlier].sum() / max(1, n_measurements - is_outlier.sum())
    bulk_mean = max(bulk_mean, MIN_RELATIVE_VARIANCE)
    eigenvectors = eigenvectors[is_outlier]
    outlier_gains = eigenvalues[is_outlier].clip(MIN_RELATIVE_VARIANCE) ** -0.5
    gain_differences = outlier_gains - bulk_mean**-0.5
    return gains[:, None] * (
        np.eye(n_measurements) / np.sqrt(bulk_mean)
        + (eigenvectors.conj().T * gain_differences) @ eigenvectors
    )


def compute_norm_clipping_weights(rows: NDArray) -> FloatArray:
    """Return factors, (n_rows, 1), that clip row norms at twice their non-zero median."""
    norms = np.sqrt(compute_row_energies(rows))
    max_norm = 2 * np.median(norms[norms > 0]) if norms.any() else 1.0
    return (max_norm / np.maximum(norms, max_norm))[:, None]
