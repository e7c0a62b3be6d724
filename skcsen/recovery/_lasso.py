"""The lasso and basis pursuit, with weights, groups, or weights from a learned prior."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator

from skcsen._base.arrays import get_rounding_tolerance
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.supports import make_group_labels
from skcsen._base.types import BoolArray, FloatArray, IntArray, MatrixLike, Shape
from skcsen._base.validation import (
    check_integer_range,
    check_optional_parameters,
    check_real_number,
    check_transform_output,
    convert_to_numeric,
)
from skcsen._solvers.codes import compute_training_codes
from skcsen._solvers.lasso import LassoAlgorithm, PenaltyCriterion, make_lasso_solver
from skcsen._solvers.matrix_free.lasso import make_first_order_lasso
from skcsen._solvers.pursuit import make_stopping_criterion
from skcsen._solvers.review import Review
from skcsen._solvers.snapshots.batch import SnapshotBatch, make_snapshot_solver
from skcsen._solvers.snapshots.lasso import solve_joint_lasso
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.priors._protocol import (
    compute_prior_probabilities,
    fit_snapshot_prior,
    freeze_prior,
)
from skcsen.recovery._base import BaseRecovery
from skcsen.recovery._iterations import IterationsMixin
from skcsen.recovery._vamp import LARGE_PRIOR_HINT, VAMPRecovery


@define_estimator
class LassoRecovery(IterationsMixin, BaseRecovery):
    """Recover sparse signals by l1 minimisation, optionally with learned weights.

    With ``A`` the effective matrix, of shape (n_measurements, n_atoms), the code ``c`` of
    each row ``x`` minimises::

        0.5 * norm(x - A @ c)**2 + alpha * sum(w * abs(c))

    With ``groups``, the penalty is ``alpha * sum_g mean(w[g]) * norm(c[g])``. ``w`` is the
    product of ``weights``, the weights passed to ``predict``, and ``1 / (p + epsilon)`` for
    a prior's probabilities ``p``. Every solution is checked against its optimality
    conditions, and a ``ConvergenceWarning`` reports the number of rows that violate them.

    Given :doc:`snapshots </radio>`, the squared error is summed over them, and ``abs(c)``
    is the norm of an atom's coefficients across snapshots: the l2,1 penalty.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    prior : estimator, default=None
        The source of ``p``, the probability that each atom is active: a support pipeline,
        or any estimator whose ``predict_proba(X)`` has one column per atom. With a prior
        over signals, ``p`` is computed by VAMP. It is cloned and fitted, unless wrapped in
        :class:`sklearn.frozen.FrozenEstimator`.
    alpha : float, default=None
        The regularisation strength; 0 is basis pursuit. ``None`` selects it for each row,
        by generalised cross-validation if the row is noisy and as basis pursuit if it is
        not, and also weights each atom by its norm in ``A``.
    max_residual : float, default=None
        Instead of ``alpha``, basis pursuit denoising: minimise the penalty subject to
        ``norm(x - A @ c) <= max_residual``.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        It sets a lower bound on the selected ``alpha``, and a row that is consistent with
        pure noise gets an empty support. Unused with ``alpha`` or ``max_residual``.
    weights : array-like of shape (n_atoms,), default=None
        Non-negative penalty weights. 0 leaves an atom unpenalised, and ``inf`` excludes it
        and its group.
    groups : int or array-like of shape (n_atoms,), default=None
        The length of consecutive groups of atoms, or each atom's group label.
    epsilon : float, default=0.02
        The offset that keeps the weight ``1 / (p + epsilon)`` finite where ``p`` is 0.
    debias : bool, default=False
        Whether to refit each code by least squares on its support.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the coefficients to be real and non-negative.
    max_iter : int, default=2000
        The maximum number of iterations for one row. An iteration is a homotopy stage; for
        complex codes and groups, a working-set update or a Newton step; and with a large
        operator, a primal-dual step.
    tol : float, default=1e-6
        The allowed violation of an optimality condition, relative to the atom's penalty.
        With a large operator, the relative duality gap is bounded by ``sqrt(tol)``.
    n_jobs : int, default=None
        The number of threads; -1 uses all processors. See :doc:`/conventions`.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    prior_ : estimator or None
        The fitted prior.
    sensing_matrix_ : ndarray of shape (n_measurements, n_features) or None
        The sensing matrix, given or estimated.
    dictionary_ : ndarray of shape (n_atoms, n_features) or None
        The dictionary, given or learned.
    n_iter_ : int or None
        The maximum iteration count over four training rows, or ``None`` if the solver is
        matrix-free.

    References
    ----------
    Tibshirani (1996), "Regression shrinkage and selection via the lasso". The weights from
    a prior are those of Yamac, Ahishali, Kiranyaz and Gabbouj (2023).

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import LassoRecovery
    >>> X = [[3.0, 0.2, -1.0]]
    >>> lasso = LassoRecovery(np.eye(3), alpha=0.5).fit(X)
    >>> lasso.predict(X)
    array([[ 2.5,  0. , -0.5]])
    >>> lasso.predict(X, weights=[[1, 0, 4]])
    array([[2.5, 0.2, 0. ]])
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    prior: BaseEstimator | None = None
    alpha: float | None = None
    max_residual: float | None = None
    noise_variance: float | ArrayLike | None = None
    weights: ArrayLike | None = None
    groups: int | ArrayLike | None = None
    epsilon: float = 0.02
    debias: bool = False
    real: bool = False
    positive: bool = False
    max_iter: int = 2000
    tol: float = 1e-6
    n_jobs: int | None = None
    verbose: bool | None = None

    _supports_snapshots = True
    _supports_operator = True
    _convergence_advice = (
        "The optimality conditions are not satisfied: increase max_iter or tol. If "
        "max_residual is set, the constraint may be infeasible."
    )

    def transform(self, X: ArrayLike, weights: ArrayLike | None = None) -> NDArray:
        """Return the sparse codes.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements.
        weights : array-like of shape (n_samples, n_atoms) or (n_atoms,), default=None
            Penalty weights for these rows, which multiply the estimator's own.

        Returns
        -------
        codes : ndarray of shape (n_samples, n_atoms)
        """
        batch = self._make_weighted_batch(X, weights)
        check_transform_output(self, batch.values.shape)
        return self._compute_outputs(batch, ["codes"]).codes

    def predict(self, X: ArrayLike, weights: ArrayLike | None = None) -> NDArray:
        """Return the recovered signals, (n_samples, n_features); see :meth:`transform`."""
        return self._predict_signals(self._make_weighted_batch(X, weights))

    def predict_support(self, X: ArrayLike, weights: ArrayLike | None = None) -> BoolArray:
        """Return the mask of the non-zero coefficients of :meth:`transform`."""
        batch = self._make_weighted_batch(X, weights)
        return self._compute_outputs(batch, ["supports"]).supports

    def _check_parameters(self) -> None:
        check_optional_parameters(self, check_real_number, "alpha", "max_residual")
        if self.alpha is not None and self.max_residual is not None:
            raise ValueError(
                "Either alpha or max_residual may be set, but not both; got "
                f"alpha={self.alpha} and max_residual={self.max_residual}."
            )
        check_real_number(self.epsilon, "epsilon", closed="neither")
        check_real_number(self.tol, "tol")
        check_integer_range(self.max_iter, "max_iter")
        n_atoms = self.sensing_.n_atoms
        self.weights_ = _check_weights(self.weights, [(n_atoms,)]).copy()
        self.groups_ = (
            None if self.groups is None else make_group_labels(self.groups, n_atoms)
        )

    def _fit_snapshots(self, training_data: SnapshotTrainingData) -> None:
        self._check_parameters()
        magnitudes = (
            None
            if self.prior is None
            else training_data.compute_code_amplitudes(self.sensing_)
        )
        self.prior_ = fit_snapshot_prior(self.prior, training_data, magnitudes)
        self._count_iterations(training_data.batch)

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._check_parameters()
        measurement_model = self.sensing_
        if measurement_model.is_matrix_free and hasattr(self.prior, "denoise"):
            raise ValueError(
                "prior must be None or a prior over supports for a matrix-free fit; got "
                f"{type(self.prior).__name__}. {LARGE_PRIOR_HINT}"
            )
        get_codes = partial(compute_training_codes, measurement_model, y, self.positive)
        self.prior_ = self._fit_prior(X, y, get_codes=get_codes, groups=groups)
        if hasattr(self.prior_, "denoise") and not hasattr(self.prior_, "predict_proba"):
            # Fit VAMP to compute per-row support probabilities from a prior over signals.
            support_estimator = VAMPRecovery(
                measurement_model.sensor,
                measurement_model.dictionary,
                prior=freeze_prior(self.prior_),
                noise_variance=self.noise_variance,
                positive=self.positive,
                verbose=False,
            )
            self.guide_ = support_estimator.fit(X, y, sample_groups=groups)
        self._count_iterations(MeasurementBatch(X))

    def _make_weighted_batch(
        self, X: ArrayLike, weights: ArrayLike | None
    ) -> MeasurementBatch:
        """Return the batch of ``X``, with ``weights`` as its side information."""
        batch = self._make_batch(X)
        if weights is None:
            return batch
        shape = (len(batch.values), self.sensing_.n_atoms)
        row_weights = np.broadcast_to(_check_weights(weights, [shape[1:], shape]), shape)
        return batch._replace(side_information=row_weights)

    def _compute_penalty_weights(self, batch: MeasurementBatch) -> FloatArray:
        """Return the weights ``w``, (n_rows, n_atoms), of the objective."""
        weights = self.weights_
        n_atoms = len(weights)
        if batch.side_information is not None:
            with np.errstate(invalid="ignore"):
                weights = weights * batch.side_information
            # Set NaN (0 * inf) to inf, so that an infinite weight always excludes the atom.
            weights[np.isnan(weights)] = np.inf
        if self.prior_ is not None:
            prior = getattr(self, "guide_", self.prior_)
            probabilities = compute_prior_probabilities(
                prior, batch.values_with_nan, n_atoms
            )
            weights = weights / (probabilities + self.epsilon)
        return np.broadcast_to(weights, (len(batch.values), n_atoms))

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        criterion = PenaltyCriterion(self.alpha, self.max_residual, self._noise_variance)
        stopping_params = (
            float(self.tol),
            int(self.max_iter),
            get_rounding_tolerance(dtype),
        )

        def solve_snapshots(snapshots: SnapshotBatch, weights: NDArray) -> SolverResult:
            return solve_joint_lasso(
                snapshots,
                weights,
                measurement_model=self.sensing_,
                criterion=criterion,
                groups=self.groups_,
                debias=self.debias,
                stopping_parameters=stopping_params,
            )

        batch_solver = make_snapshot_solver(
            self.sensing_,
            solve=solve_snapshots,
            outputs=outputs,
            n_snapshots=n_snapshots,
            n_steps=100,
        )
        return batch_solver._replace(side_information=self._compute_penalty_weights)

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        criterion = PenaltyCriterion(self.alpha, self.max_residual, self._noise_variance)
        positive = bool(self.positive)
        tol = float(self.tol)
        max_iter = int(self.max_iter)
        if self.sensing_.is_matrix_free:
            return make_first_order_lasso(
                self.sensing_,
                criterion,
                groups=self.groups_,
                positive=positive,
                debias=self.debias,
                tol=tol,
                max_iter=max_iter,
            )._replace(side_information=self._compute_penalty_weights)
        algorithm = self._algorithm_getter(positive)
        batch_solver = make_lasso_solver(
            self.sensing_,
            criterion,
            algorithm=algorithm,
            positive=positive,
            debias=self.debias,
            tol=tol,
            max_iter=max_iter,
        )._replace(side_information=self._compute_penalty_weights)
        if not criterion.is_automatic:
            return batch_solver
        pursuit_criterion = make_stopping_criterion(
            self.sensing_,
            dtype,
            positive=self.positive,
            n_nonzero_coefs=None,
            noise_variance=self._noise_variance,
        )
        return self._fallback_check.after(
            batch_solver, pursuit_criterion, outputs, exact_only=True
        )

    @cached_property
    def _algorithm_getter(self) -> Callable[[bool], LassoAlgorithm]:
        """The memoised function from ``positive`` to the algorithm for this model."""
        return cache(partial(LassoAlgorithm.from_model, self.sensing_, self.groups_))

    @cached_property
    def _fallback_check(self) -> Review:
        return Review(self.sensing_)


def _check_weights(weights: Any, allowed_shapes: list[Shape]) -> FloatArray:
    """Return dense, non-negative weights, which may be infinite; ones for ``None``."""
    if weights is None:
        return np.ones(allowed_shapes[0])
    weights = weights.toarray() if sparse.issparse(weights) else np.asarray(weights)
    is_infinite = weights == np.inf
    weights = convert_to_numeric(
        np.where(is_infinite, 0, weights), "weights", allow_complex=False
    )
    if weights.shape not in allowed_shapes:
        expected = " or ".join(map(str, allowed_shapes))
        raise ValueError(f"weights must have shape {expected}; got {weights.shape}.")
    if weights.min() < 0:
        raise ValueError(f"weights must not be negative; got a minimum of {weights.min()}.")
    return np.where(is_infinite, np.inf, weights)
