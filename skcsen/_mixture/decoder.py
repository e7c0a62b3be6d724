"""The closed-form posterior of signals under a mixture, in the input scale.

:mod:`skcsen._mixture.regression` gives the equations. This module adds covariance
shrinkage, the low-rank approximation and the handling of missing measurements.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from skcsen._base.arrays import CoordinateTransform, cast_to_precision, compute_excess_gains
from skcsen._base.missing import (
    MissingIndices,
    compute_measurement_directions,
    project_out_directions,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult, solve_rows
from skcsen._base.saving import SavedRecord
from skcsen._base.threads import get_blas_thread_count
from skcsen._base.types import BoolArray, FloatArray
from skcsen._mixture.marginal import MarginalRegressions, impute_trailing_components
from skcsen._mixture.regression import ComponentRegressions, JointMoments
from skcsen.operators._noise import NoiseModel

#: Candidate noise variances besides the nominal variance, relative to the mean measurement
#: variance. Several are near zero, so the prior favors noise-free rows.
NOISE_VARIANCE_GRID = np.r_[1e-6, 1e-5, np.logspace(-4, 1, 11)]
#: The maximum number of array elements in a mixture, to bound memory and time per row.
MAX_MIXTURE_VALUES = 25_000_000


class MixtureHyperparameters(SavedRecord, kind="settings"):
    """Hyperparameters selected on validation rows.

    Both shrinkages are in pseudo-samples per measurement.
    """

    n_clusters: int = 1
    #: The shrinkage strength of the pooled covariance towards the covariance of independent
    #: features.
    global_shrinkage: float = 1 / 64
    #: The shrinkage strength of each component's covariance towards the pooled covariance.
    shrinkage: float = 1 / 2
    #: The maximum effective number of measurements in a tempered likelihood.
    evidence: float = 12

    def compute_inverse_temperature(self, rank: int) -> float:
        """Return the factor that tempers a log-likelihood of ``rank`` measurements."""
        return min(1.0, self.evidence / rank)


class PooledGaussian:
    """The Gaussian of all training rows, towards which each component is shrunk.

    If ``rank`` is below the number of measurements, components condition only on the
    leading ``rank`` of them, and predict the trailing ones along with the signal. One
    ``shared`` regression then corrects the signal from the errors of that prediction.
    """

    def __init__(
        self, moments: JointMoments, noise: NoiseModel, rank: int, dtype: np.dtype
    ) -> None:
        self.moments = moments
        self.rank = rank
        self.dtype = dtype
        self.nominal_log_odds = noise.nominal_log_odds
        mean_variance = np.maximum(moments.cov_x.diagonal().mean(), 1e-12)
        self.noise_variances = np.array([noise.variance + 1e-10 * mean_variance])
        if not noise.is_fixed:
            self.noise_variances = np.r_[
                self.noise_variances, mean_variance * NOISE_VARIANCE_GRID
            ]
        self.shared = None
        if rank < len(moments.cov_x):
            conditional_moments = self._compute_conditional_moments()
            self.shared = self._make_regressions([conditional_moments], n_components=1)

    def make_component_regressions(
        self,
        components: Iterable[JointMoments],
        n_components: int,
        hyperparameters: MixtureHyperparameters,
    ) -> ComponentRegressions:
        """Return the regressions of ``components``, shrunk towards the pooled moments."""
        pooled = self.moments
        rank = self.rank

        def shrink_component(component: JointMoments) -> JointMoments:
            # Rescale ``pooled`` to the component's power, so that shrinkage does not depend
            # on the overall scale of ``pooled``.
            power_ratio = component.var_y.sum() / (pooled.var_y.sum() + 1e-30)
            scale = (component.n_pairs * power_ratio + 1) / (component.n_pairs + 1)
            return component.shrink_towards(pooled, hyperparameters.shrinkage * rank, scale)

        if n_components > 1:
            components = map(shrink_component, components)
        else:
            components = [
                pooled._replace(cov_x=pooled.cov_x[:rank], cov_xy=pooled.cov_xy[:rank])
            ]
        regressions = self._make_regressions(components, n_components)
        regressions.inverse_temperature = hyperparameters.compute_inverse_temperature(rank)
        return regressions

    def _compute_conditional_moments(self) -> JointMoments:
        """Return the moments of the trailing measurements and signals, given the leading.

        These are Schur complements under the nominal noise variance.
        """
        rank = self.rank
        cov_x = self.moments.cov_x
        cov_xy = self.moments.cov_xy
        cholesky = linalg.cholesky(
            cov_x[:rank, :rank] + self.noise_variances[0] * np.eye(rank), lower=True
        )
        factor_x = linalg.solve_triangular(cholesky, cov_x[:rank, rank:], lower=True)
        factor_y = linalg.solve_triangular(cholesky, cov_xy[:rank], lower=True)
        return JointMoments(
            n_pairs=1,
            mean_x=0 * factor_x[0],
            mean_y=0 * factor_y[0],
            cov_x=cov_x[rank:, rank:] - factor_x.T @ factor_x,
            cov_xy=cov_xy[rank:] - factor_x.T @ factor_y,
            var_y=(self.moments.var_y - np.square(factor_y).sum(axis=0)).clip(0),
        )

    def _make_regressions(
        self, components: Iterable[JointMoments], n_components: int
    ) -> ComponentRegressions:
        """Return regressions whose noise prior favors the nominal variance, at index 0."""
        regressions = ComponentRegressions.from_moments(
            components, n_components, noise_variances=self.noise_variances, dtype=self.dtype
        )
        n_levels = len(self.noise_variances)
        regressions.level_log_weights = self.nominal_log_odds * np.eye(n_levels)[0]
        return regressions


class _ComponentPosterior(NamedTuple):
    """The components' posterior of a batch, before the ``shared`` correction."""

    rows: FloatArray  # the measurements, imputed and divided by ``excess_gains``
    excess_gains: FloatArray  # (n_rows, 1)
    means: FloatArray
    variances: FloatArray | None
    #: The variance that missing measurements add to the ``shared`` regression's variance.
    missing_variances: FloatArray | float


class MixtureDecoder(SavedRecord, kind="decoder"):
    """Mixture regressions, with the coordinates of their measurements and signals."""

    inputs: CoordinateTransform
    outputs: CoordinateTransform
    regressions: ComponentRegressions
    shared: ComponentRegressions | None = None  # see :class:`PooledGaussian`
    max_energy: float = np.inf  # the maximum energy of a training row
    #: The multiplier of posterior standard deviations, calibrated on validation coverage.
    inflation: float = 1.0

    def make_batch_solver(self, with_variances: bool = False) -> BatchSolver:
        """Return the solver of the signals' posterior means and, optionally, variances."""
        n_components, rank, n = self.regressions.loadings.shape
        n_levels = self.regressions.precisions.shape[1]
        row_width = max(n_components * n_levels, rank, n, 1024) // 4
        # Each component processes only the rows assigned to it, so batches must be large.
        min_rows = 1024
        # Process row chunks on as many threads as BLAS uses, to parallelize non-BLAS
        # operations too.
        n_threads = get_blas_thread_count()
        return BatchSolver(
            functools.partial(self._solve_batch, with_variances=with_variances),
            cost=n_components * rank**2,
            width=row_width,
            min_rows=min_rows,
            side_information=None,
            n_threads=n_threads,
            supports_missing=True,
        )

    def predict(
        self, X: NDArray, *extra_outputs: str, missing: BoolArray | None = None
    ) -> SolverResult:
        """Return the signals and, if ``extra_outputs`` names them, their variances."""
        batch_solver = self.make_batch_solver(with_variances=bool(extra_outputs))
        batch = MeasurementBatch(X, None, missing)
        return solve_rows(batch_solver, batch, ("signals", *extra_outputs))

    def _solve_batch(self, batch: MeasurementBatch, with_variances: bool) -> SolverResult:
        rows = self.inputs.transform(batch.values)
        rank = self.regressions.axes.shape[1]
        if batch.missing is None:
            excess_gains = compute_excess_gains(rows, self.max_energy)
            rows = rows / excess_gains
            means, variances = self.regressions.compute_posterior(
                rows[:, :rank], with_variances
            )
            missing_variances: FloatArray | float = 0
        else:
            missing_indices = MissingIndices.from_mask(batch.missing, self.inputs.is_split)
            rows, excess_gains, means, variances, missing_variances = (
                self._marginalize_missing_values(rows, missing_indices, with_variances)
            )
        if self.shared is not None:
            n = self.shared.means_y.shape[1]
            corrections, shared_variances = self.shared.compute_posterior(
                rows[:, rank:] - means[:, n:], with_variances
            )
            means = means[:, :n] + corrections
            if variances is not None and shared_variances is not None:
                variances = (
                    variances[:, :n]
                    * (shared_variances + missing_variances)
                    / self.shared.variances_y.clip(1e-30)
                )
        signals = cast_to_precision(
            self.outputs.inverse_transform(means * excess_gains), rows.dtype
        )
        if variances is None:
            return SolverResult(signals=signals)
        if self.outputs.is_split:
            real_variances, imaginary_variances = np.hsplit(variances, 2)
            variances = real_variances + imaginary_variances
        scales = excess_gains.astype(float) * (self.inflation * self.outputs.scale)
        return SolverResult(signals=signals, variances=variances * scales**2)

    def _marginalize_missing_values(
        self, rows: FloatArray, missing_indices: MissingIndices, with_variances: bool
    ) -> _ComponentPosterior:
        """Impute the missing measurements of ``rows``, and return their posterior."""
        dtype = rows.dtype
        rank = self.regressions.axes.shape[1]
        directions = missing_indices.select_directions(self._measurement_directions)
        rows = project_out_directions(rows.astype(float), directions)
        excess_gains = compute_excess_gains(rows, self.max_energy)
        rows = rows / excess_gains
        leading_directions = directions[:, :, :rank]
        max_missing = directions.shape[1]
        shift_precisions: FloatArray = np.zeros((len(rows), max_missing, max_missing))
        missing_variances: FloatArray = np.zeros(())
        means = self.regressions.means_y.mean(axis=0, keepdims=True)
        # With a ``shared`` regression (low rank), alternate between imputing from the
        # trailing and from the leading measurements.
        for _ in range(3 if self.shared else 1):
            if self.shared:
                residuals = rows[:, rank:] - means[:, self.shared.means_y.shape[1] :]
                prior_precisions = (
                    leading_directions @ leading_directions.swapaxes(1, 2) / rows.shape[1]
                )
                shifts, shift_precisions, missing_variances = impute_trailing_components(
                    self.shared,
                    residuals,
                    directions=directions[:, :, rank:],
                    prior_precisions=prior_precisions,
                )
                rows = rows + (shifts @ directions)[:, 0]
            means, variances, shifts = self._marginal_regressions.compute_posterior(
                rows[:, :rank],
                missing_indices,
                prior_precisions=shift_precisions,
                with_variances=with_variances,
            )
            rows = rows + (shifts @ directions)[:, 0]
        return _ComponentPosterior(
            rows=rows.astype(dtype),
            excess_gains=excess_gains,
            means=means,
            variances=variances,
            missing_variances=missing_variances,
        )

    @functools.cached_property
    def _measurement_directions(self) -> FloatArray:
        """The direction of each measurement in the ``inputs`` coordinates."""
        rotation = self.inputs.rotation
        m = self.regressions.axes.shape[1] if rotation is None else len(rotation)
        return compute_measurement_directions(self.inputs, m // (1 + self.inputs.is_split))

    @functools.cached_property
    def _marginal_regressions(self) -> MarginalRegressions:
        rank = self.regressions.axes.shape[1]
        return MarginalRegressions(self.regressions, self._measurement_directions[:, :rank])


def compute_max_rank(m: int, n: int, n_components: int = 1) -> int:
    """Return the rank that memory allows, for ``m`` measurements and ``n`` features.

    Memory is reserved for at least 24 components, which improve accuracy more than a full
    rank does. An already fitted mixture may use four times ``MAX_MIXTURE_VALUES``.
    """
    return min(m, max(16, int(MAX_MIXTURE_VALUES / max(24, n_components / 4) / (m + n))))
