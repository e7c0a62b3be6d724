"""Compressive sampling matching pursuit (CoSaMP)."""

from collections.abc import Collection
from dataclasses import KW_ONLY
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.rows import BatchSolver, MeasurementBatch
from skcsen._base.saving import define_estimator
from skcsen._base.types import IntArray, MatrixLike
from skcsen._base.validation import check_integer_range
from skcsen._solvers.matrix_free.pursuit import make_operator_pursuit, run_cosamp_iterations
from skcsen._solvers.pursuit import (
    is_underdetermined,
    make_cosamp_solver,
    make_stopping_criterion,
)
from skcsen._solvers.review import Review
from skcsen.recovery._base import BaseRecovery
from skcsen.recovery._iterations import IterationsMixin

#: The ratio between successive support sizes. A size may exceed the true sparsity by
#: SUPPORT_GROWTH_FACTOR, because a final pursuit removes redundant atoms.
SUPPORT_GROWTH_FACTOR = 1.3


@define_estimator
class CoSaMPRecovery(IterationsMixin, BaseRecovery):
    """Recover sparse signals by compressive sampling matching pursuit.

    With ``A`` the effective matrix, of shape (n_measurements, n_atoms), and ``k`` the
    sparsity, it approximately solves::

        minimise norm(x - A @ c)   subject to   count_nonzero(c) <= k

    Each iteration adds up to ``2 k`` atoms, fits by least squares, keeps the ``k`` largest
    coefficients and fits again. Unlike OMP, it can remove an atom that it selected earlier,
    which helps when the amplitudes are similar.

    If only ``n_nonzero_coefs`` is given, that is ``k``. Otherwise ``k`` increases for each
    row until the fit is exact or within ``tol``. If neither occurs, ``k`` is selected using
    ``noise_variance`` or, without it, by an information criterion.

    Ill-conditioned matrices and determined systems are handled as in :class:`OMPRecovery`.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    n_nonzero_coefs : int, default=None
        The maximum number of active atoms in a code.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        Only atoms that reduce the residual significantly at this noise level are kept.
    tol : float, default=None
        Stop when ``norm(x - A @ c) <= tol * norm(x)``.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the coefficients to be real and non-negative.
    max_iter : int, default=100
        The maximum number of iterations for one ``k``. They stop earlier if the residual
        no longer decreases.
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
    n_iter_ : int or None
        The maximum iteration count over four training rows, or ``None`` if the solver is
        matrix-free.

    References
    ----------
    Needell and Tropp (2009), "CoSaMP: iterative signal recovery from incomplete and
    inaccurate samples".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, CoSaMPRecovery
    >>> from skcsen.datasets import make_sparse_signals
    >>> y = make_sparse_signals(100, 256, n_nonzero_coefs=8, random_state=0)
    >>> sensor = CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> round(CoSaMPRecovery(sensor.components_).fit(X).score(X, y), 6)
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
    max_iter: int = 100
    n_jobs: int | None = None
    verbose: bool | None = None

    _supports_operator = True

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._check_stopping_parameters()
        check_integer_range(self.max_iter, "max_iter")
        self._count_iterations(MeasurementBatch(X))

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        measurement_model = self.sensing_
        n_nonzero_coefs = self.n_nonzero_coefs
        noise_variance = self._noise_variance
        if measurement_model.is_matrix_free:
            return make_operator_pursuit(
                measurement_model,
                update_support=partial(run_cosamp_iterations, max_iter=self.max_iter),
                growth_factor=SUPPORT_GROWTH_FACTOR,
                n_nonzero_coefs=n_nonzero_coefs,
                noise_variance=noise_variance,
                tol=self.tol,
                positive=self.positive,
            )
        criterion = make_stopping_criterion(
            measurement_model,
            dtype,
            positive=self.positive,
            n_nonzero_coefs=n_nonzero_coefs,
            noise_variance=noise_variance,
            tol=self.tol,
        )
        support_sizes = np.array([criterion.max_atoms])
        if not n_nonzero_coefs and is_underdetermined(measurement_model):
            # A solution with more than m / 2 non-zeros is not guaranteed to be unique.
            support_sizes[0] = measurement_model.atoms.shape[1] // 2
        if not n_nonzero_coefs or noise_variance is not None or self.tol is not None:
            geometric_sizes = support_sizes[0] / SUPPORT_GROWTH_FACTOR ** np.arange(40)
            support_sizes = np.unique(np.ceil(geometric_sizes).astype(int))
        precision = np.dtype(float) if self.tol else dtype
        batch_solver = make_cosamp_solver(
            measurement_model,
            criterion,
            precision=precision,
            support_sizes=support_sizes,
            max_iter=int(self.max_iter),
        )
        return self._fallback_check.after(batch_solver, criterion, outputs)

    @cached_property
    def _fallback_check(self) -> Review:
        return Review(self.sensing_)
