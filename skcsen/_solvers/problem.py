"""Training statistics of the Bayesian solvers, and the whitened problem that they define.

The model is ``signals = codes @ dictionary + errors``. The sensing matrix maps these
representation errors to colored noise. Solvers work in coordinates in which the total noise
is white, atoms have unit norm and measurements have approximately unit power.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    compute_rms,
    compute_row_energies,
    compute_squared_magnitudes,
    generate_row_slices,
    is_complex,
    subsample_rows,
)
from skcsen._base.missing import (
    MissingIndices,
    compute_measurement_directions,
    compute_observed_basis,
    project_out_directions,
    restrict_to_subspace,
)
from skcsen._base.saving import SavedRecord
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import check_memory_limit
from skcsen._mixture.disclosure import select_typical_rows
from skcsen._mixture.slab import AmplitudePrior, SlabDistribution
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel

#: Maximum number of signal values from which the error covariance is estimated.
MAX_ERROR_VALUES = 2**23

# Thresholds on ``m * m * n``, the multiplications in one diagonal-variance LMMSE step.
#: The maximum cost at which diagonal variance is used even for a generic matrix.
LOW_DIAGONAL_COST = 1e5
#: The maximum cost at which diagonal variance is used; higher costs take minutes per row.
MAX_DIAGONAL_COST = 1e9
#: The maximum cost at which sampling a row's posterior takes only a few milliseconds.
SMALL_PROBLEM_COST = 1e6


class TrainingStatistics(SavedRecord, kind="statistics"):
    """Statistics of the codes and the noise, estimated in ``fit`` apart from the prior."""

    coordinates: CoordinateTransform  # whitens the noise
    amplitudes: AmplitudePrior
    error_variances: FloatArray  # (n_features,): representation error, in the input scale
    #: (m, n_features): the LMMSE map from a whitened residual to the representation error.
    error_estimator: NDArray | None
    max_energy: float  # the maximum energy of a whitened training row
    noise: float  # the nominal noise variance of one whitened measurement
    min_noise: float  # the lower bound on a row's estimated noise variance
    is_noise_known: bool
    #: True if training had no amplitudes; scale and sparsity are then fitted per row.
    is_unsupervised: bool
    positive: bool
    #: Whether a network prior requires annealing, because VAMP's errors under the sensing
    #: matrix are not approximately white.
    needs_annealing: bool = False

    def drop_measurements(self, missing_mask: BoolArray) -> "TrainingStatistics":
        """Return the statistics of rows without the measurements in ``missing_mask``."""
        basis = compute_observed_basis(self.coordinates, missing_mask)
        error_estimator = (
            None if self.error_estimator is None else basis.conj().T @ self.error_estimator
        )
        return replace(
            self,
            coordinates=restrict_to_subspace(self.coordinates, basis),
            error_estimator=error_estimator,
        )


class WhitenedProblem:
    """Holds ``statistics``, and the measurement model in their coordinates."""

    def __init__(
        self, measurement_model: MeasurementModel, statistics: TrainingStatistics
    ) -> None:
        self.statistics = statistics
        self.whitened_model = replace(measurement_model, coordinates=statistics.coordinates)

    @property
    def gains(self) -> FloatArray:
        """The factors from coefficients in the input scale to those of whitened atoms."""
        return self.whitened_model.norms

    @property
    def _diagonal_cost(self) -> int:
        """The multiplications in one diagonal-variance LMMSE step."""
        n, m = self.whitened_model.atoms.shape
        return m * m * n

    @property
    def allows_diagonal_variance(self) -> bool:
        """Whether one variance per atom is within ``MAX_DIAGONAL_COST``."""
        return self._diagonal_cost <= MAX_DIAGONAL_COST

    @property
    def is_small(self) -> bool:
        """Whether VAMP, which is only asymptotically exact, may converge to a wrong fit."""
        return self._diagonal_cost <= SMALL_PROBLEM_COST

    @property
    def is_large(self) -> bool:
        """Whether posterior sampling would be much slower than VAMP."""
        return self._diagonal_cost > 4 * SMALL_PROBLEM_COST and self.uses_scalar_variance

    @cached_property
    def uses_scalar_variance(self) -> bool:
        """Whether VAMP's first attempt uses one variance for all atoms."""
        if not self.allows_diagonal_variance:
            return True
        return self._diagonal_cost > LOW_DIAGONAL_COST and self.is_generic

    @cached_property
    def is_generic(self) -> bool:
        """Whether the atoms have the uniform leverage and low coherence of random ones."""
        return _has_generic_atoms(self.whitened_model)

    @property
    def noise_scale(self) -> float:
        """The factor from a whitened noise variance to one in the input scale."""
        return self.statistics.coordinates.scale**2 * (
            1 + self.whitened_model.coordinates.is_split
        )

    @property
    def nominal_noise_variance(self) -> float:
        """The given or trained noise variance in the input scale; 0 if there is none."""
        is_known = self.statistics.is_noise_known or not self.statistics.is_unsupervised
        return self.statistics.noise * self.noise_scale * is_known

    @property
    def cost(self) -> float:
        """The approximate number of multiplications that VAMP takes for one row."""
        n, m = self.whitened_model.atoms.shape
        return 30.0 * n * (500 + m * (2 if self.uses_scalar_variance else 2 * m))

    def get_missing_directions(self, missing_mask: BoolArray) -> NDArray:
        """Return unit directions, (n_rows, max_missing, m), of the missing measurements."""
        coordinates = self.whitened_model.coordinates
        directions = compute_measurement_directions(coordinates, missing_mask.shape[1])
        energies = compute_row_energies(directions)[:, None]
        # Set ``directions`` to 0 for measurements dropped as redundant, whose directions
        # contain only rounding error.
        is_retained = energies > 1e-20 * energies.max()
        directions = directions / np.sqrt(np.where(is_retained, energies, np.inf))
        missing_indices = MissingIndices.from_mask(missing_mask, coordinates.is_split)
        return missing_indices.select_directions(directions)

    def prepare_rows(
        self,
        X: NDArray,
        missing_directions: NDArray | None,
        precision: DTypeLike | None = None,
    ) -> NDArray:
        """Return the whitened ``X``, with any ``missing_directions`` projected out."""
        rows = self.whitened_model.prepare_rows(X, precision)
        if missing_directions is None:
            return rows
        return project_out_directions(rows, missing_directions)

    def compute_signals(
        self, X: NDArray, codes: NDArray, missing_directions: NDArray | None = None
    ) -> NDArray:
        """Return the signals of ``codes``, plus their estimated representation errors."""
        error_estimator = self.statistics.error_estimator
        signals = self.whitened_model.compute_signals(codes)
        if error_estimator is None:
            return signals
        residuals = (
            self.whitened_model.prepare_rows(X)
            - codes * self.gains @ self.whitened_model.atoms
        )
        if missing_directions is not None:
            residuals = project_out_directions(residuals, missing_directions)
        signals = signals + residuals @ error_estimator
        is_positive = self.statistics.positive and self.whitened_model.dictionary is None
        return signals.real.clip(0) if is_positive else signals


class _ErrorMoments(NamedTuple):
    """Second moments of the representation error ``e`` and of its measurement ``x``."""

    variances: FloatArray  # (n_features,)
    cross_covariance: NDArray  # E[x.H @ e]
    transposed_matrix: NDArray  # x = e @ transposed_matrix
    signal_coordinates: CoordinateTransform  # splits complex features, if necessary


def learn_statistics(
    measurement_model: MeasurementModel,
    X: NDArray,
    signals: NDArray | None,
    codes: NDArray | None,
    noise_model: NoiseModel,
    positive: bool,
    amplitudes: AmplitudePrior | None = None,
    has_diagonal_errors: bool = False,
) -> TrainingStatistics:
    """Estimate statistics from ``signals`` and their ``codes``, or from ``amplitudes``.

    With ``has_diagonal_errors``, representation errors are modeled as independent between
    features, and ``error_estimator`` is ``None``.
    """
    error_moments = None
    if signals is not None and codes is not None:
        # Exclude outlier signals, which would dominate the statistics saved in the model.
        inlier_indices = select_typical_rows(signals)
        if len(inlier_indices) < len(signals):
            X = X[inlier_indices]
            signals = signals[inlier_indices]
            codes = codes[inlier_indices]
        error_moments = _estimate_error_moments(
            measurement_model, signals, codes, is_diagonal=has_diagonal_errors
        )
    coordinates = replace(measurement_model.coordinates)
    noise_variance = measurement_model.convert_noise_variance(noise_model.variance)
    total_variance = noise_variance
    error_variances: FloatArray = np.zeros(measurement_model.n_features)
    error_estimator = None
    if error_moments is not None:
        error_variances = error_moments.variances
        cross_covariance = error_moments.cross_covariance
        eigenvalues, eigenvectors = np.linalg.eigh(
            cross_covariance @ error_moments.transposed_matrix
        )
        # Clip ``eigenvalues`` to bound the whitening gain in directions with zero error
        # variance.
        eigenvalues = eigenvalues.clip(1e-6 * eigenvalues.mean() + 1e-300) + noise_variance
        total_variance = float(eigenvalues.mean())
        whitening = eigenvectors * np.sqrt(eigenvalues.mean() / eigenvalues)
        coordinates.rotation = (
            whitening if coordinates.rotation is None else coordinates.rotation @ whitening
        )
        if not has_diagonal_errors:
            error_estimator = error_moments.signal_coordinates.inverse_transform(
                whitening.conj().T @ cross_covariance / total_variance
            )
    scale = compute_rms(coordinates.transform(subsample_rows(X, 2000)))
    coordinates.scale = scale

    whitened_model = replace(measurement_model, coordinates=coordinates)
    n, m = whitened_model.atoms.shape
    gains = whitened_model.norms
    is_circular = is_complex(whitened_model.atoms)
    if codes is not None:
        amplitudes = AmplitudePrior.from_codes(codes + 0j if is_circular else codes, gains)
    is_unsupervised = amplitudes is None
    if amplitudes is None:
        # The default of ``min(m, n) / 4`` active atoms is well below the recovery limit.
        frequencies = np.full(n, min(m / n, 1) / 4)
        slab_scales = np.sqrt(m / frequencies.sum()) / gains
        amplitudes = AmplitudePrior(
            slab=SlabDistribution.make_default_slab(is_circular, positive),
            scales=slab_scales,
            variances=slab_scales**2,
            frequencies=frequencies,
            max_energy=np.inf,
        )
    chunk_max_energies = (
        compute_row_energies(coordinates.transform(X[chunk])).max()
        for chunk in generate_row_slices(*X.shape)
    )
    prior_max_energy = 0.0
    if codes is None:
        weights = amplitudes.frequencies * amplitudes.variances
        prior_max_energy = float(amplitudes.max_energy * np.average(gains**2, 0, weights))
    # Halve an estimated ``noise_variance``, since new rows may have less noise than the
    # training rows.
    min_noise = noise_variance if noise_model.is_fixed else noise_variance / 2
    return TrainingStatistics(
        coordinates=coordinates,
        amplitudes=amplitudes,
        error_variances=error_variances,
        error_estimator=None if error_estimator is None else error_estimator * scale,
        max_energy=float(max(prior_max_energy, *chunk_max_energies)),
        noise=total_variance / scale**2,
        min_noise=min_noise / scale**2,
        is_noise_known=noise_model.is_fixed and not error_variances.any(),
        is_unsupervised=is_unsupervised,
        positive=bool(positive),
    )


def _estimate_error_moments(
    measurement_model: MeasurementModel, signals: NDArray, codes: NDArray, is_diagonal: bool
) -> _ErrorMoments | None:
    """Return the moments of ``signals - codes @ dictionary``, or ``None`` if negligible."""
    scale = compute_rms(signals)
    stride = -(-signals.size // MAX_ERROR_VALUES)
    errors = (
        signals[::stride] - measurement_model.compute_signals(codes[::stride])
    ) / scale
    variances = compute_squared_magnitudes(errors).mean(axis=0, dtype=float)
    if variances.mean() < 1e-10:
        return None
    shape = (measurement_model.n_features, measurement_model.atoms.shape[1])
    check_memory_limit("The errors' covariance", shape)
    coordinates = measurement_model.coordinates
    signal_coordinates = CoordinateTransform(
        is_split=coordinates.is_split and is_complex(errors)
    )
    errors = signal_coordinates.transform(errors)
    transposed_matrix = coordinates.transform_matrix(
        measurement_model.matrix, signal_coordinates
    ).T
    cross_covariance = transposed_matrix.conj().T * compute_squared_magnitudes(errors).mean(
        axis=0, dtype=float
    )
    if not is_diagonal:
        # Shrink the sample covariance towards its diagonal, with ``m`` pseudo-samples.
        pseudo_count = transposed_matrix.shape[1]
        sums = (errors @ transposed_matrix).conj().T @ errors
        sums = sums + pseudo_count * cross_covariance
        cross_covariance = sums / (len(errors) + pseudo_count)
    return _ErrorMoments(
        variances=variances * scale**2,
        cross_covariance=cross_covariance * scale**2,
        transposed_matrix=transposed_matrix,
        signal_coordinates=signal_coordinates,
    )


def _has_generic_atoms(measurement_model: MeasurementModel) -> bool:
    """Return whether atoms have uniform leverages and low coherence in the row space.

    Scalar-variance VAMP assumes both. Random matrices satisfy the thresholds by a wide
    margin, and blurs and non-uniform sampling violate them by a wide margin.
    """
    _, singular_values, right_vectors = measurement_model.svd
    is_significant = singular_values > 1e-4 * singular_values[0]
    atoms = cast_to_precision(right_vectors[is_significant].T, float)
    leverages = compute_row_energies(atoms)
    if leverages.std() > 0.5 * leverages.mean() or leverages.min() < 1e-20:
        return False
    atoms = atoms / np.sqrt(leverages)[:, None]
    sample_indices = np.linspace(0, len(atoms) - 1, min(len(atoms), 256)).astype(int)
    cosines = np.abs(atoms[sample_indices] @ atoms.conj().T)
    cosines[np.arange(len(sample_indices)), sample_indices] = 0
    return bool(np.quantile(cosines.max(axis=1), 0.9) < 0.7)
