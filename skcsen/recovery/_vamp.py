"""Vector approximate message passing (VAMP), with a learned prior."""

from collections.abc import Collection
from dataclasses import KW_ONLY
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone

from skcsen._base.arrays import cast_to_precision, compute_row_energies
from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.holdout import (
    MIN_SELECTION_ROWS,
    sort_nonzero_rows_first,
    split_validation_rows,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.types import BoolArray, IntArray, MatrixLike
from skcsen._base.validation import (
    check_integer_range,
    check_memory_limit,
    check_option,
    check_real_number,
)
from skcsen._mixture.decoder import MixtureDecoder
from skcsen._mixture.learning import MixtureLearner
from skcsen._solvers.codes import compute_training_codes
from skcsen._solvers.matrix_free.vamp import make_bandwise_vamp
from skcsen._solvers.posterior import make_vamp_solver
from skcsen._solvers.safeguard import CAUTIONS
from skcsen._solvers.snapshots.batch import make_snapshot_solver
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors import IndependentSupportPrior, MixturePrior, NetworkPrior
from skcsen.priors._mixture import VARIANCE_FLOORS
from skcsen.priors._protocol import (
    check_prior_compatible,
    get_builtin_signal_prior,
    get_mixture_prior,
    get_network_prior,
    set_prior_grid,
)
from skcsen.recovery._base import BaseRecovery, Prediction
from skcsen.recovery._bayesian import CODE_SPARSITY_FRACTION, BayesianMixin
from skcsen.recovery._dictionaries import try_dictionaries
from skcsen.recovery._iterations import IterationsMixin
from skcsen.recovery._network import MAX_VALIDATION_SAMPLES, challenge, is_promising
from skcsen.recovery._selection import METHODS, allowed_methods, choose_method

#: The maximum ``dense_size`` for the dense solver if ``y`` is None.
MAX_UNSUPERVISED_VALUES = 2**21
#: The maximum ``dense_size`` for the dense solver if ``y`` is given. The limit is higher
#: than MAX_UNSUPERVISED_VALUES, since a matrix-free fit learns only the noise from ``y``.
MAX_SUPERVISED_VALUES = 2**26 - 1
LARGE_PRIOR_HINT = (
    "For an operator above the dense size limit, use the solver's default parameters, or "
    "PlugAndPlayRecovery, which supports any prior over signals."
)
#: The fields of ``SolverResult`` that describe the support.
SUPPORT_OUTPUTS = frozenset({"supports", "probabilities"})


class ValidationSetup(NamedTuple):
    """A batch solver, and the indices of the rows that were held out of its training."""

    batch_solver: BatchSolver
    validation_indices: IntArray


@define_estimator
class VAMPRecovery(IterationsMixin, BayesianMixin, BaseRecovery):
    """Recover signals as their posterior mean, by vector approximate message passing.

    The model is ``x = A @ c + noise``, where ``A`` is the effective matrix, of shape
    (n_measurements, n_atoms), and the code ``c`` follows ``prior``. VAMP approximates
    ``E[c | x]`` by alternating an LMMSE step and the prior's denoiser until convergence.
    Under a prior over supports, the active coefficients follow a Gaussian mixture that is
    learned from the training codes.

    With training signals and no ``prior``, ``fit`` learns a :class:`MixturePrior`, and
    selects on a validation set whether to use it as VAMP's denoiser, in closed form, or not
    at all. Given thousands of structured signals, it also trains a :class:`NetworkPrior`,
    for up to about ten minutes, and keeps it if its validation error is lower; an explicit
    ``method`` skips that training. If the signals are not sparse and ``dictionary`` is
    ``None``, standard dictionaries are evaluated too. Without training signals, ``fit``
    learns a Bernoulli-Gaussian prior from the measurements.

    Given :doc:`snapshots </radio>`, it runs VAMP under a prior over supports, with each
    atom's log-likelihood ratio summed over the snapshots. An active coefficient is
    Gaussian, with a variance that is learned from signals or masks, or else inferred for
    each snapshot set.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    prior : estimator, default=None
        A prior over supports or over signals, or any estimator whose ``predict_proba``
        returns one probability per atom. It is cloned and fitted, unless it is a
        ``FrozenEstimator``.
    method : {"auto", "passing", "joined", "mixture"}, default="auto"
        ``"passing"`` is VAMP, ``"joined"`` is VAMP with a :class:`MixturePrior` as its
        denoiser, and ``"mixture"`` is that prior's closed-form posterior mean. ``"auto"``
        evaluates the methods that ``prior`` allows; for a frozen mixture it is
        ``"joined"`` if the mixture's training signals were sparse. If ``prior`` is a
        mixture, ``"passing"`` means ``"joined"``.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        ``None`` infers it for each row, with half of the training pairs' noise variance as
        a lower bound.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the coefficients to be real and non-negative.
    max_iter : int, default=100
        The maximum number of iterations for one row.
    tol : float, default=1e-5
        A row has converged when an iteration changes its estimate by less than this
        fraction of its norm, or by much less than its posterior standard deviation.
    n_jobs : int, default=None
        The number of threads that run VAMP in prediction; -1 uses all processors. ``fit``
        and the closed form use the thread count of BLAS.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the mixture and the validation split.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    method_ : {"passing", "joined", "mixture"}
        The selected method. Support probabilities always come from VAMP.
    prior_ : estimator or None
        The fitted ``prior``, or the selected one: a :class:`MixturePrior` or, for
        ``"passing"``, a :class:`NetworkPrior` or an :class:`IndependentSupportPrior`. It
        can be frozen and reused.
    with_dictionary_ : VAMPRecovery or None
        A solver with a DCT, wavelet or, for complex signals, twice oversampled DFT
        ``dictionary``, if that had a lower validation error. It then predicts the signals.
    coef_variances_ : ndarray of shape (n_atoms,)
        The mean square of each atom's coefficient when it is active.
    error_variances_ : ndarray of shape (n_features,)
        The variance of the representation error, ``signals - codes @ dictionary``.
    n_iter_ : int or None
        The maximum iteration count over four training rows, or ``None`` if the solver is
        matrix-free.

    Notes
    -----
    On a small problem, or if the atoms are coherent or have unequal gains, VAMP tracks one
    variance per atom, which costs a matrix inversion in each iteration of each row. A row
    whose LMMSE and denoiser estimates still differ at the end is solved again in that way,
    with more damping. If that also fails, or the row is outside the training distribution,
    the solver falls back to the estimate of :class:`SBLRecovery`. It does so for most rows
    of a small problem; see :doc:`/safeguards`.

    With a large operator, the solver is matrix-free: each subband of a wavelet or DCT
    dictionary has its own variance, and a prior that is fitted to each row; see
    :doc:`/operators`.

    References
    ----------
    Rangan, Schniter and Fletcher (2019), "Vector approximate message passing".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, VAMPRecovery
    >>> from skcsen.datasets import make_sparse_signals
    >>> y = make_sparse_signals(50, 256, n_nonzero_coefs=12, random_state=0)
    >>> sensor = CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> solver = VAMPRecovery(sensor.components_).fit(X)
    >>> round(solver.score(X, y), 4)
    1.0
    >>> signals, deviations = solver.predict(X, return_std=True)
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    prior: BaseEstimator | None = None
    method: str = "auto"
    noise_variance: float | ArrayLike | None = None
    real: bool = False
    positive: bool = False
    max_iter: int = 100
    tol: float = 1e-5
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    _has_posterior = True
    #: The closed-form decoder and the support prior of a model migrated from format 1.
    _migrated = (None, None)
    _convergence_advice = "Increase max_iter."

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        sensing_matrix: MatrixLike | None = None,
    ) -> Prediction:
        """Return the recovered signals.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements.
        return_std : bool, default=False
            Whether to return error bars too.
        sensing_matrix : array-like of shape (n_measurements, n_features), default=None
            The matrix that measured ``X``, if it differs from the fitted one. The prior and
            the dictionary are reused, but the learned noise model is not.

        Returns
        -------
        signals : ndarray of shape (n_samples, n_features)
            The posterior means.
        deviations : ndarray of shape (n_samples, n_features)
            Error bars, if ``return_std``. For active coefficients, the intervals
            ``signals ± 1.645 * deviations`` have a nominal coverage of 90%. With a
            dictionary, they are the posterior standard deviations, under the assumption
            that the coefficients' errors are independent.
        """
        solver = self
        if sensing_matrix is not None:
            solver = getattr(self, "with_dictionary_", None) or self
            solver = solver._adapt_to_matrix(sensing_matrix, X)
        return solver._predict_signals(solver._make_batch(X), return_std)

    def _is_matrix_free(
        self, measurement_model: MeasurementModel, y: NDArray | None
    ) -> bool:
        dense_size = measurement_model.dense_size
        if y is None and self.prior is None:
            return dense_size > MAX_UNSUPERVISED_VALUES
        if self.prior is None and self.method in ("auto", "passing"):
            return dense_size > MAX_SUPERVISED_VALUES
        check_memory_limit(
            "The operator's dense form", (dense_size,), advice=LARGE_PRIOR_HINT
        )
        return False

    def _check_parameters(self, methods: Collection[str]) -> None:
        check_option(self.method, "method", ("auto", *methods))
        check_integer_range(self.max_iter, "max_iter")
        check_real_number(self.tol, "tol")
        self.with_dictionary_: VAMPRecovery | None = None

    def _fit_snapshots(self, training_data: SnapshotTrainingData) -> None:
        self._check_parameters(["passing"])
        self.method_ = "passing"
        self._learn_from_snapshots(training_data)
        self._count_iterations(training_data.batch)

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        if delegate := self._get_dictionary_solver(outputs):
            batch_solver = delegate._make_snapshot_solver(
                dtype, [*outputs, "signals"], n_snapshots
            )
            return _wrap_dictionary_solver(delegate, batch_solver)
        vamp = self._make_snapshot_vamp(max_iter=self.max_iter, tol=self.tol)
        batch_solver = make_snapshot_solver(
            self.sensing_,
            solve=vamp.solve,
            outputs=outputs,
            n_snapshots=n_snapshots,
            n_steps=30,
        )
        return batch_solver._replace(side_information=self._side_information)

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._check_parameters(METHODS)
        methods = allowed_methods(self, y)
        if self.sensing_.is_matrix_free:
            self.method_ = "passing"
            self.prior_ = None
            self.n_iter_ = None
            return
        self._apply_prior_dtype()
        self._learn_trust(X, y, groups)
        noise_coordinates = self.noise_.make_coordinates()
        row_energies = compute_row_energies(
            noise_coordinates.transform(cast_to_precision(X, float))
        )
        self.loudest_ = float(row_energies.max())
        self.__dict__.pop("_migrated", None)
        self.method_ = methods[0]
        self.prior_ = None

        mixture = get_mixture_prior(self.prior)
        is_frozen_mixture = mixture is not self.prior
        measurement_model = self.sensing_
        codes = compute_training_codes(
            measurement_model,
            signals=y,
            positive=self.positive,
            n_nonzero_coefs=None,
            share=CODE_SPARSITY_FRACTION,
        )
        validation = None
        if y is not None and self.prior is mixture:  # None, or an unfrozen MixturePrior
            assert groups is not None
            assert codes is not None
            validation = self._select_model(methods, X=X, y=y, groups=groups, codes=codes)
        elif mixture and is_frozen_mixture and self.method_ == "mixture":
            n_features = measurement_model.n_features
            check_prior_compatible(mixture, measurement_model, n_features, y)
            self.prior_ = self.prior
            self._fit_statistics(X, y, codes)
        else:
            is_signal_prior = (
                hasattr(self.prior, "denoise") and measurement_model.dictionary is None
            )
            builtin_prior = get_builtin_signal_prior(self.prior)
            if is_signal_prior and not (
                builtin_prior
                and builtin_prior is not self.prior
                and builtin_prior._is_sparse
            ):
                codes = y  # the prior models the full signal, with no representation error
            self.prior_ = self._fit_prior(X, y, get_codes=lambda: codes, groups=groups)
            self._fit_statistics(X, y, codes)
        # Cache `_denoiser` in `fit`, so that `predict` does not modify `__dict__`.
        _ = self._denoiser
        self._calibrate_fallback(X, y, groups=groups, validation=validation)
        self._count_iterations(MeasurementBatch(X))

    def _select_model(
        self, methods: list[str], X: NDArray, y: NDArray, groups: IntArray, codes: NDArray
    ) -> ValidationSetup | None:
        """Select the method and, if automatic, a network prior or a dictionary."""
        self._fit_statistics(X, y, codes)
        validation = self._select_method(methods, X=X, y=y, groups=groups, codes=codes)
        if not validation or self.prior is not None or self.method != "auto":
            return validation
        if is_promising(self, y):
            network_validation = self._evaluate_network_prior(
                X, y, groups=groups, baseline=validation
            )
            if network_validation:
                return network_validation
        if self.sensing_.dictionary is None:
            self.with_dictionary_ = try_dictionaries(
                self,
                X,
                y=y,
                groups=groups,
                best=validation.batch_solver,
                held=validation.validation_indices,
            )
        return validation

    def _select_method(
        self, methods: list[str], X: NDArray, y: NDArray, groups: IntArray, codes: NDArray
    ) -> ValidationSetup | None:
        """Set ``method_`` to the best of ``methods`` on validation rows, and ``prior_``.

        Return the selected method's validation setup, or ``None`` if no row was held out.
        """
        variance_floor = VARIANCE_FLOORS[0]
        amplitudes = self.statistics_.amplitudes
        prior = MixturePrior() if self.prior is None else clone(self.prior)
        validation = None
        can_select = len(methods) > 1 and len(X) >= MIN_SELECTION_ROWS
        if self.method_ != "passing" or can_select:
            seed = self.random_state if prior.random_state is None else prior.random_state
            learner = MixtureLearner(
                X, y, groups, self.sensing_.matrix, self.noise_, make_rng(seed)
            )
            learner.search(prior.n_components, self.verbose)
            if learner.validation_decoder:
                batch_solver = learner.validation_decoder.make_batch_solver(True)
                if methods != ["mixture"]:
                    self.method_, variance_floor, batch_solver = choose_method(
                        methods, learner, codes, self
                    )
                validation = ValidationSetup(batch_solver, learner.validation_indices)
        if self.method_ == "passing":
            self.prior_ = IndependentSupportPrior.from_parameters(amplitudes.frequencies)
        elif self.method_ == "mixture":
            self.prior_ = prior._set_from_learner(learner, learner.rows)
        else:
            self.prior_ = prior._set_from_learner(learner, learner.rows, codes, amplitudes)
            prior.floor_ = variance_floor
            prior.is_over_codes_ = self.sensing_.dictionary is not None
        return validation

    def _evaluate_network_prior(
        self, X: NDArray, y: NDArray, groups: IntArray, baseline: ValidationSetup
    ) -> ValidationSetup | None:
        """Train a ``NetworkPrior``, and use it if its error is below that of ``baseline``.

        Return its validation setup, or ``None`` if it is rejected.
        """
        sorted_indices = sort_nonzero_rows_first(baseline.validation_indices, y)
        validation_indices = sorted_indices[:MAX_VALIDATION_SAMPLES]
        train_mask = ~np.isin(groups, groups[validation_indices])
        candidate = self._copy_without_caches()

        def make_candidate_solver(prior: NetworkPrior) -> BatchSolver:
            nonlocal candidate
            candidate = self._copy_without_caches()
            candidate.method_ = "passing"
            candidate.prior_ = prior
            candidate._fit_statistics(X, y, codes=y)
            return candidate._make_unchecked_solver(X.dtype, ["variances"])

        seed = draw_seed(make_rng(self.random_state))
        prior = set_prior_grid(
            NetworkPrior(random_state=seed, verbose=self.verbose), self.row_shape_
        )
        batch_solver = challenge(
            baseline.batch_solver,
            make_candidate_solver,
            prior,
            pairs=(X[validation_indices], y[validation_indices]),
            signals=y[train_mask],
            groups=groups[train_mask],
        )
        if batch_solver is None:
            return None
        self.__dict__ = candidate.__dict__
        return ValidationSetup(batch_solver, validation_indices)

    def _calibrate_fallback(
        self,
        X: NDArray,
        y: NDArray | None,
        groups: IntArray | None,
        validation: ValidationSetup | None,
    ) -> None:
        """Set ``trust_``, which weights the SBL fallback against the primary estimate."""
        problem = self._problem
        is_closed_form = self.method_ == "mixture"
        assert self.trust_ is not None
        # Without y, there are no validation rows on which to evaluate a given prior.
        has_unvalidated_prior = self.prior is not None and y is None
        has_network_prior = bool(get_network_prior(self.prior_))
        self.trust_.is_informed = has_unvalidated_prior or has_network_prior
        if y is not None and len(X) >= MIN_SELECTION_ROWS:
            assert groups is not None
            batch_solver, validation_indices = validation or (
                self._make_unchecked_solver(X.dtype, ["variances"]),
                split_validation_rows(groups, np.random.default_rng(0))[0],
            )
            if len(validation_indices):
                nominal_noise_variance = (
                    self.noise_.variance
                    if is_closed_form
                    else problem.nominal_noise_variance
                )
                is_fallback_cheap = problem.is_small and not is_closed_form
                is_unconstrained = self.prior is None and not self.positive
                self._calibrate(
                    batch_solver,
                    nominal_noise_variance,
                    X,
                    y,
                    validation_indices,
                    is_cheap=is_fallback_cheap,
                    is_preferred=is_fallback_cheap and is_unconstrained,
                )
                return
        # Without validation rows, VAMP has no more prior information than the SBL fallback,
        # except for `prior` and `positive`, which the fallback ignores.
        has_dense_codes = self.habits_.weights[-1] < 0.5
        if self.prior is None and (
            has_dense_codes or (not self.positive and not problem.is_large)
        ):
            self._distrust()

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        if self.sensing_.is_matrix_free:
            noise_variance = self.noise_.variance if self.noise_.is_fixed else None
            return make_bandwise_vamp(
                self.sensing_,
                noise_variance,
                positive=bool(self.positive),
                max_iter=self.max_iter,
                tol=self.tol,
                with_variances="variances" in outputs,
            )
        if delegate := self._get_dictionary_solver(outputs):
            batch_solver = delegate._make_batch_solver(dtype, [*outputs, "signals"])
            return _wrap_dictionary_solver(delegate, batch_solver)
        batch_solver = self._make_unchecked_solver(dtype, outputs)
        problem = self._problem
        if not self._uses_vamp(outputs):
            return self._guarded(batch_solver, outputs, self.noise_.variance)
        return self._guarded(
            batch_solver,
            outputs,
            problem.nominal_noise_variance,
            CAUTIONS[0] * problem.is_small,
        )

    def _get_dictionary_solver(self, outputs: Collection[str]) -> "VAMPRecovery | None":
        """Return ``with_dictionary_``, unless ``outputs`` needs the features' support."""
        if SUPPORT_OUTPUTS.intersection(outputs):
            return None
        return getattr(self, "with_dictionary_", None)

    def _drop_measurements(self, missing: BoolArray) -> Self:
        solver = super()._drop_measurements(missing)
        if delegate := getattr(self, "with_dictionary_", None):
            solver.with_dictionary_ = delegate._drop_measurements(missing)
        return solver

    def _uses_vamp(self, outputs: Collection[str]) -> bool:
        """Return whether ``outputs`` come from VAMP, and not from the closed form."""
        return self.method_ != "mixture" or bool(SUPPORT_OUTPUTS.intersection(outputs))

    def _make_unchecked_solver(
        self, dtype: np.dtype, outputs: Collection[str]
    ) -> BatchSolver:
        """Return the batch solver of ``method_``, without the SBL fallback."""
        if not self._uses_vamp(outputs):
            return self._make_closed_form_solver(outputs)
        prior = self._vamp_prior
        builtin_prior = get_builtin_signal_prior(prior)
        if self.trust_ and self.trust_.is_informed:
            outputs = [*outputs, "variances"]
        has_spike = (
            builtin_prior._is_sparse if builtin_prior else not hasattr(prior, "denoise")
        )
        batch_solver = make_vamp_solver(
            self._problem,
            denoise=self._denoiser(dtype),
            max_iter=self.max_iter,
            tol=self.tol,
            outputs=outputs,
            has_spike=has_spike,
        )
        return batch_solver._replace(side_information=self._side_information)

    def _make_closed_form_solver(self, outputs: Collection[str]) -> BatchSolver:
        """Return the solver for the mixture's posterior mean and its minimum-norm code."""
        mixture_solver = self._decoder.make_batch_solver("variances" in outputs)
        analysis_matrix = self._analysis_matrix

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            solution = mixture_solver.solve(batch)
            signals = solution.signals
            if analysis_matrix is None:
                if self.statistics_.positive:
                    signals = signals.real.clip(0)
                codes = signals
            else:
                codes = signals @ analysis_matrix if "codes" in outputs else None
            return solution._replace(codes=codes, signals=signals)

        return mixture_solver._replace(solve=solve_batch)

    @property
    def _vamp_prior(self) -> BaseEstimator | None:
        return self._migrated[1] if self.method_ == "mixture" else self.prior_

    @cached_property
    def _decoder(self) -> MixtureDecoder:
        return self._migrated[0] or self.prior_.mixture_.make_decoder(
            self.sensing_.matrix, self.noise_, self.loudest_
        )

    @cached_property
    def _analysis_matrix(self) -> NDArray | None:
        """The dictionary's pseudo-inverse, which maps signals to minimum-norm codes."""
        return None if self.dictionary_ is None else np.linalg.pinv(self.dictionary_)


def _wrap_dictionary_solver(solver: VAMPRecovery, batch_solver: BatchSolver) -> BatchSolver:
    """Wrap a ``batch_solver`` of ``solver``, so that it returns its signals as codes."""

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        solution = batch_solver.solve(batch)
        signals = solver._derive_outputs(solution, ["signals"], batch.values.dtype).signals
        return solution._replace(codes=signals, signals=signals, active_variances=None)

    return batch_solver._replace(solve=solve_batch)
