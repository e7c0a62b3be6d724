"""MAP-OMP: a greedy search for the most probable support under a learned prior."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.types import BoolArray, FloatArray, IntArray, MatrixLike
from skcsen._base.validation import check_coef_variance, check_memory_limit, check_option
from skcsen._solvers.codes import compute_training_codes
from skcsen._solvers.map_omp import solve_guided_map_omp, solve_paper_map_omp
from skcsen._solvers.posterior import (
    MIN_ROWS,
    compute_whitened_posterior,
    summarize_posterior,
)
from skcsen._solvers.snapshots.activity import ActivityPrior
from skcsen._solvers.snapshots.batch import SnapshotBatch, make_snapshot_solver
from skcsen._solvers.snapshots.pursuit import solve_joint_map_omp
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.priors._protocol import get_builtin_signal_prior
from skcsen.recovery._base import BaseRecovery
from skcsen.recovery._bayesian import CODE_SPARSITY_FRACTION, BayesianMixin


@define_estimator
class MapOMPRecovery(BayesianMixin, BaseRecovery):
    """Recover sparse signals by a greedy search for the most probable support.

    Active coefficients are Gaussian with variances ``v``. The noise, which includes the
    dictionary's representation error, has the covariance ``N``. With ``A`` the effective
    matrix, of shape (n_measurements, n_atoms), the solver adds atoms to a support ``S``
    while that increases the log-posterior::

        log Normal(x; 0, A[:, S] @ diag(v[S]) @ A[:, S].T + N) + log prior(S)

    It returns the posterior mean given that support. ``fit`` computes the training codes,
    and estimates the prior, ``v`` and ``N`` from them. For compressible signals,
    ``predict`` adds to ``codes @ dictionary`` the representation error that it estimates
    from the residual.

    Given :doc:`snapshots </radio>`, the first term is summed over them, with white noise.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    prior : estimator, default=None
        As in :class:`VAMPRecovery`. ``None`` assumes that atoms are independent.
    variant : {"guided", "paper"}, default="guided"
        ``"paper"`` starts from the empty support, treats unselected atoms as inactive, and
        keeps ``N`` fixed; at low noise, the prior then has no effect on its first steps. It
        assumes that representation errors are independent between features, and does not
        add them to the signal. ``"guided"`` starts from the atoms that are probable under
        VAMP's posterior, and takes the prior log-odds and each row's noise variance from
        VAMP. It is far more accurate.
    n_nonzero_coefs : int, default=None
        The maximum number of active atoms in a code, including the training codes. With
        ``None``, those of signals that are not exactly sparse have ``n_measurements / 4``.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        ``None`` estimates it from the training pairs, and ``"guided"`` then infers it for
        each row.
    coef_variance : float or array-like of shape (n_atoms,), default=None
        The variance of an active coefficient, if it is known.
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
    prior_ : estimator or None
        The fitted prior.
    coef_variances_ : ndarray of shape (n_atoms,)
        The variances ``v``.
    error_variances_ : ndarray of shape (n_features,)
        The variance of the representation error, ``signals - codes @ dictionary``.
    sensing_matrix_ : ndarray of shape (n_measurements, n_features) or None
        The sensing matrix, given or estimated.
    dictionary_ : ndarray of shape (n_atoms, n_features) or None
        The dictionary, given or learned.

    References
    ----------
    Polania and Barner (2017), "Exploiting restricted Boltzmann machines and deep belief
    networks in compressed sensing".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, MapOMPRecovery, RBMSupportPrior
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(600, 64, n_blocks=1, random_state=0)
    >>> sensor = CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> prior = RBMSupportPrior(random_state=0)
    >>> solver = MapOMPRecovery(sensor.components_, prior=prior).fit(X[:500], y[:500])
    >>> solver.score(X[500:], y[500:]) > 0.9
    True
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    prior: BaseEstimator | None = None
    variant: str = "guided"
    n_nonzero_coefs: int | None = None
    noise_variance: float | ArrayLike | None = None
    coef_variance: ArrayLike | None = None
    real: bool = False
    positive: bool = False
    n_jobs: int | None = None
    verbose: bool | None = None

    def predict(self, X: ArrayLike, sensing_matrix: MatrixLike | None = None) -> NDArray:
        """Return the recovered signals; see :meth:`VAMPRecovery.predict`."""
        solver = self._adapt_to_matrix(sensing_matrix, X)
        return solver._predict_signals(solver._make_batch(X))

    def _check_parameters(self) -> None:
        check_option(self.variant, "variant", ("guided", "paper"))
        self._check_stopping_parameters()
        self.variant_ = self.variant

    def _fit_snapshots(self, training_data: SnapshotTrainingData) -> None:
        self._check_parameters()
        self._learn_from_snapshots(training_data, self.n_nonzero_coefs)
        coef_variances = check_coef_variance(self.coef_variance, self.sensing_.n_atoms)
        if coef_variances is not None:
            self.activity_ = ActivityPrior.from_variances(
                coef_variances, self.activity_, self.sensing_.atoms.shape[1]
            )

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        vamp = self._make_snapshot_vamp()
        is_guided = self.variant_ == "guided"
        max_atoms = self._max_atoms
        conditionals = self._make_conditionals()

        def solve_snapshots(
            snapshots: SnapshotBatch, probabilities: NDArray | None
        ) -> SolverResult:
            return solve_joint_map_omp(
                snapshots,
                prior_probabilities=probabilities,
                vamp=vamp,
                max_atoms=max_atoms,
                is_guided=is_guided,
                compute_log_odds=conditionals,
            )

        batch_solver = make_snapshot_solver(
            self.sensing_,
            solve=solve_snapshots,
            outputs=outputs,
            n_snapshots=n_snapshots,
            n_steps=30,
        )
        return batch_solver._replace(side_information=self._side_information)

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._check_parameters()
        self._apply_prior_dtype()
        self.trust_ = None
        if self.variant == "guided":
            self._learn_trust(X, y, groups)
        n_atoms = self.sensing_.n_atoms
        check_memory_limit("The MAP-OMP basis matrix", (self._max_atoms, n_atoms))
        coef_variances = check_coef_variance(self.coef_variance, n_atoms)
        codes = compute_training_codes(
            self.sensing_,
            signals=y,
            positive=self.positive,
            n_nonzero_coefs=self.n_nonzero_coefs,
            share=CODE_SPARSITY_FRACTION,
        )
        self.prior_ = self._fit_prior(X, y, get_codes=lambda: codes, groups=groups)
        self._fit_statistics(X, y, codes, has_diagonal_errors=self.variant == "paper")
        if coef_variances is not None:
            min_variance = 1e-30 * coef_variances.max() or 1
            self.statistics_.amplitudes = replace(
                self.statistics_.amplitudes, variances=coef_variances.clip(min_variance)
            )
        # Solve one row, so that errors from an invalid model are raised in `fit`.
        self._solve(MeasurementBatch(X[:1]), ())

    @property
    def _vamp_prior(self) -> BaseEstimator | None:
        # A prior over dense signals has no information about supports.
        builtin_prior = get_builtin_signal_prior(self.prior_)
        return None if builtin_prior and not builtin_prior._is_sparse else self.prior_

    @property
    def _max_atoms(self) -> int:
        n, m = self.sensing_.atoms.shape
        return min(n, self.n_nonzero_coefs or m)

    def _make_conditionals(self) -> Callable[[BoolArray], FloatArray] | None:
        """Return the prior's function from masks to conditional log-odds, for "paper"."""
        if self.variant_ == "guided":
            return None
        make_conditionals = getattr(self.prior_, "make_conditionals", None)
        return make_conditionals() if make_conditionals else None

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        problem = self._problem
        max_atoms = self._max_atoms
        is_guided = self.variant_ == "guided"
        conditionals = self._make_conditionals()
        denoise = self._denoiser(dtype)
        n_kernel_atoms = len(problem.whitened_model.get_kernel_arrays(float).rows)

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            if is_guided:
                posterior = compute_whitened_posterior(batch, problem, denoise)
                is_variance_known = self.coef_variance is not None
                codes = solve_guided_map_omp(
                    batch,
                    problem,
                    max_atoms=max_atoms,
                    posterior=posterior,
                    is_variance_known=is_variance_known,
                )
                solution = summarize_posterior(batch, problem, posterior)._replace(
                    probabilities=1.0 * (codes != 0)
                )
            else:
                codes = solve_paper_map_omp(batch, problem, max_atoms, conditionals)
                solution = SolverResult()
            codes /= problem.gains
            signals = problem.compute_signals(batch.values, codes)
            return solution._replace(codes=codes, signals=signals)

        batch_solver = BatchSolver(
            solve_batch,
            cost=n_kernel_atoms * max_atoms**2 / 4 + problem.cost,
            width=n_kernel_atoms,
            min_rows=MIN_ROWS if is_guided and problem.uses_scalar_variance else 1,
            side_information=self._side_information,
        )
        solver_with_fallback = self._guarded(
            batch_solver, ["probabilities"], problem.nominal_noise_variance
        )

        def solve_and_threshold(batch: MeasurementBatch) -> SolverResult:
            solution = solver_with_fallback.solve(batch)
            # The fallback solver's codes are dense posterior means. Retain the
            # `support_sizes` coefficients of largest magnitude in each row.
            ranks = np.argsort(np.argsort(-np.abs(solution.codes) * problem.gains))
            probabilities = solution.probabilities
            support_sizes = probabilities.sum(
                axis=1, keepdims=True, where=probabilities > 0.1
            ).round()
            codes = solution.codes * (ranks < support_sizes.clip(max=max_atoms))
            if problem.statistics.error_estimator is None:
                return SolverResult(codes, self.sensing_.compute_signals(codes))
            return SolverResult(codes, solution.signals)

        if not is_guided:
            return batch_solver
        return solver_with_fallback._replace(solve=solve_and_threshold)
