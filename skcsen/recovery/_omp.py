"""Orthogonal matching pursuit (OMP)."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.arrays import get_rounding_tolerance, subsample_rows
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.types import IntArray, MatrixLike
from skcsen._solvers.matrix_free.pursuit import add_atoms, make_operator_pursuit
from skcsen._solvers.pursuit import (
    is_underdetermined,
    make_mixed_precision_omp,
    make_omp_solver,
    make_stopping_criterion,
)
from skcsen._solvers.review import Review
from skcsen._solvers.snapshots.batch import SnapshotBatch, make_snapshot_solver
from skcsen._solvers.snapshots.pursuit import solve_simultaneous_omp
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.recovery._base import BaseRecovery

#: The number of training rows on which early stopping is evaluated.
EARLY_STOPPING_ROW_COUNT = 48
#: The ratio between successive support sizes of the matrix-free pursuit.
SUPPORT_GROWTH_FACTOR = 1.125


@define_estimator
class OMPRecovery(BaseRecovery):
    """Recover sparse signals by orthogonal matching pursuit.

    With ``A`` the effective matrix, of shape (n_measurements, n_atoms), it approximately
    solves::

        minimise norm(x - A @ c)   subject to   count_nonzero(c) <= n_nonzero_coefs

    Each step adds the atom with the largest normalised correlation with the residual, and
    refits by least squares. It stops at an exact fit, or when the first of the given
    criteria ``n_nonzero_coefs``, ``noise_variance`` and ``tol`` is met. If none is given,
    each row stops where its residual becomes indistinguishable from noise.

    With an ill-conditioned matrix it also runs on whitened measurements, and in a
    determined system it also evaluates the dense code; see :doc:`/recovery`. With a large
    operator it is matrix-free, and each step enlarges the support by one eighth; see
    :doc:`/operators`.

    Given :doc:`snapshots </radio>`, it runs simultaneous OMP: each step adds the atom with
    the largest sum of squared correlations with the snapshots' residuals.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, of any norm, or an estimator that learns them from ``y`` as its
        ``components_``. With ``None``, the signals themselves are sparse. With a dictionary
        but no ``sensing_matrix`` or ``y``, ``X`` holds the signals: this is sparse coding.
    n_nonzero_coefs : int, default=None
        The maximum number of active atoms in a code.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        Stop when the next atom does not reduce the residual significantly at this level.
    tol : float, default=None
        Stop when ``norm(x - A @ c) <= tol * norm(x)``.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the coefficients to be real and non-negative.
    n_jobs : int, default=None
        The number of threads; -1 uses all processors. See :doc:`/conventions`.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    sensing_matrix_ : ndarray of shape (n_measurements, n_features) or None
        The sensing matrix, given or estimated.
    dictionary_ : ndarray of shape (n_atoms, n_features) or None
        The dictionary, given or learned.

    References
    ----------
    Pati, Rezaiifar and Krishnaprasad (1993), "Orthogonal matching pursuit".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, OMPRecovery
    >>> from skcsen.datasets import make_sparse_signals
    >>> y = make_sparse_signals(100, 256, n_nonzero_coefs=8, random_state=0)
    >>> sensor = CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> round(OMPRecovery(sensor.components_).fit(X).score(X, y), 6)
    1.0
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    n_nonzero_coefs: int | None = None
    noise_variance: float | ArrayLike | None = None
    tol: float | None = None
    real: bool = False
    positive: bool = False
    n_jobs: int | None = None
    verbose: bool | None = None

    _supports_snapshots = True
    _supports_operator = True

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._check_stopping_parameters()
        self._calibrate_early_stopping(X)

    def _calibrate_early_stopping(self, X: NDArray) -> None:
        """Enable early stopping if it changes the support of under 5% of a sample of ``X``.

        ``patience_`` is the criterion's ``n_iter_no_change``, and 0 disables it. It is not
        always safe: many small coefficients of equal magnitude resemble noise until nearly
        all of them are selected.
        """
        measurement_model = self.sensing_
        stopping_params = [self.n_nonzero_coefs, self.noise_variance, self.tol]
        if (
            any(value is not None for value in stopping_params)
            or measurement_model.is_matrix_free
            or not is_underdetermined(measurement_model)
        ):
            return
        nonzero_indices = np.flatnonzero(X.any(axis=1))
        if len(nonzero_indices) < 8 * EARLY_STOPPING_ROW_COUNT:
            return
        sample = MeasurementBatch(
            X[subsample_rows(nonzero_indices, EARLY_STOPPING_ROW_COUNT)]
        )
        reference_supports = self._solve(sample, ["supports"]).supports
        self.patience_ = math.sqrt(measurement_model.atoms.shape[1]) / 5
        early_supports = self._solve(sample, ["supports"]).supports
        changed_fraction = (early_supports != reference_supports).any(axis=1).mean()
        if changed_fraction >= 0.05:
            self.patience_ = 0.0

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        measurement_model = self.sensing_
        if measurement_model.is_matrix_free:
            return make_operator_pursuit(
                measurement_model,
                update_support=add_atoms,
                growth_factor=SUPPORT_GROWTH_FACTOR,
                n_nonzero_coefs=self.n_nonzero_coefs,
                noise_variance=self._noise_variance,
                tol=self.tol,
                positive=self.positive,
            )
        criterion = make_stopping_criterion(
            measurement_model,
            dtype,
            positive=self.positive,
            n_nonzero_coefs=self.n_nonzero_coefs,
            noise_variance=self._noise_variance,
            tol=self.tol,
        )
        if criterion.ratios.size:  # early stopping requires criterion.ratios
            criterion = criterion._replace(n_iter_no_change=getattr(self, "patience_", 0.0))
        # `tol` requires float64, to limit cancellation in the residual energy update.
        if self.tol or np.finfo(dtype).bits == 32:
            precision = np.dtype(float) if self.tol else dtype
            batch_solver = make_omp_solver(measurement_model, criterion, precision)
        else:
            batch_solver = make_mixed_precision_omp(measurement_model, criterion)
        return self._fallback_check.after(batch_solver, criterion, outputs)

    def _fit_snapshots(self, training_data: SnapshotTrainingData) -> None:
        self._check_stopping_parameters()

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        noise_variance = self._noise_variance
        if noise_variance is not None:
            noise_variance = self.sensing_.convert_noise_variance(noise_variance)
        rounding_tolerance = get_rounding_tolerance(dtype)

        def solve_snapshots(snapshots: SnapshotBatch, _: NDArray | None) -> SolverResult:
            return solve_simultaneous_omp(
                snapshots,
                n_nonzero_coefs=self.n_nonzero_coefs,
                noise_variance=noise_variance,
                tol=self.tol,
                rounding_tolerance=rounding_tolerance,
            )

        return make_snapshot_solver(
            self.sensing_,
            solve=solve_snapshots,
            outputs=outputs,
            n_snapshots=n_snapshots,
            n_steps=1,
        )

    @cached_property
    def _fallback_check(self) -> Review:
        return Review(self.sensing_)
