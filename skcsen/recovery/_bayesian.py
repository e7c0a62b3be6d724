"""Fitted state of the solvers that learn amplitude and noise statistics with a prior."""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import get_nonzero_row_mask, subsample_rows
from skcsen._base.rows import MeasurementBatch
from skcsen._base.types import BoolArray, FloatArray, MatrixLike
from skcsen._solvers.posterior import (
    detect_annealing_need,
    estimate_unsupervised_statistics,
)
from skcsen._solvers.problem import WhitenedProblem, learn_statistics
from skcsen._solvers.snapshots.activity import DEFAULT_GRID_WEIGHTS, ActivityPrior
from skcsen._solvers.snapshots.covariance import CovarianceFit
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen._solvers.snapshots.vamp import SnapshotVAMP
from skcsen._solvers.vamp import Denoiser
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors._protocol import (
    fit_snapshot_prior,
    freeze_prior,
    get_builtin_signal_prior,
    get_network_prior,
    make_denoiser,
    make_probability_function,
    make_snapshot_messages,
)
from skcsen.recovery._safeguard import SafeguardMixin

#: The number of non-zeros in the training code of a compressible signal, as a fraction of
#: ``n_measurements``. Smaller coefficients are modelled as Gaussian representation error.
CODE_SPARSITY_FRACTION = 0.25


class BayesianMixin(SafeguardMixin):
    """Fits ``statistics_``, and derives the whitened problem and the prior's denoiser."""

    positive: bool
    prior: BaseEstimator
    prior_: BaseEstimator
    _supports_snapshots = True
    _learns_from_rows = True

    @property
    def coef_variances_(self) -> FloatArray:
        """The mean square of each atom's coefficient when it is active."""
        if activity := getattr(self, "activity_", None):
            return activity.variances
        return self.statistics_.amplitudes.variances

    @property
    def error_variances_(self) -> FloatArray:
        """Each feature's variance of ``signals - codes @ dictionary``."""
        return self.statistics_.error_variances

    def _apply_prior_dtype(self) -> None:
        """Make the codes real or complex, to match a frozen prior over signals."""
        builtin_prior = get_builtin_signal_prior(self.prior)
        if builtin_prior and builtin_prior is not self.prior:
            is_real = not builtin_prior._coordinates.is_split
            self.sensing_ = MeasurementModel.from_operators(
                self.sensing_.sensor, self.sensing_.dictionary, is_real, self.noise_
            ).drop_redundant_measurements()

    def _fit_statistics(
        self,
        X: NDArray,
        y: NDArray | None,
        codes: NDArray | None,
        has_diagonal_errors: bool = False,
    ) -> None:
        """Set ``statistics_`` from the training data. ``prior_`` must already be set."""
        builtin_prior = get_builtin_signal_prior(self._vamp_prior)
        amplitudes = builtin_prior.amplitudes_ if builtin_prior else None
        self.statistics_ = learn_statistics(
            self.sensing_,
            X,
            signals=y,
            codes=codes,
            noise_model=self.noise_,
            positive=self.positive,
            amplitudes=amplitudes,
            has_diagonal_errors=has_diagonal_errors,
        )
        # Subsample 64 non-zero rows of `X`, to estimate the activation rate and a median.
        sample = MeasurementBatch(subsample_rows(X[X.any(axis=1)], 64))
        if not len(sample.values):
            return
        if self._side_information:
            sample = sample._replace(side_information=self._side_information(sample))
        if self.statistics_.is_unsupervised and not hasattr(self.prior_, "denoise"):
            denoiser = self._denoiser(X.dtype)
            self.statistics_ = estimate_unsupervised_statistics(
                sample, self._problem, denoiser
            )
            del self._problem, self._denoiser
        elif get_network_prior(self._vamp_prior):
            sample = MeasurementBatch(subsample_rows(sample.values, 16))
            denoiser = self._denoiser(X.dtype)
            self.statistics_ = detect_annealing_need(sample, self._problem, denoiser)
            del self._problem, self._denoiser

    def _learn_from_snapshots(
        self, training_data: SnapshotTrainingData, n_nonzero_coefs: int | None = None
    ) -> None:
        """Set ``prior_``, ``activity_`` and ``noise_`` from snapshot sets."""
        magnitudes = training_data.compute_code_amplitudes(self.sensing_, n_nonzero_coefs)
        self.prior_ = fit_snapshot_prior(self.prior, training_data, magnitudes)
        self.activity_, self.noise_ = training_data.learn(
            self.sensing_, self.noise_, magnitudes
        )

    def _uses_snapshot_solver(self, outputs: Collection[str]) -> bool:
        return hasattr(self, "activity_")

    def _make_snapshot_vamp(self, **stopping_params: Any) -> SnapshotVAMP:
        """Return VAMP for snapshots, after a fit on snapshots or on single rows.

        ``stopping_params`` may hold ``max_iter`` and ``tol``.
        """
        activity = getattr(self, "activity_", None)
        if not hasattr(self, "activity_"):
            builtin_prior = get_builtin_signal_prior(self.prior_)
            is_sparse_prior = builtin_prior and builtin_prior._is_sparse
            if hasattr(self.prior_, "denoise") and not is_sparse_prior:
                raise ValueError(
                    f"X must be 2-D, since prior_={type(self.prior_).__name__} does not "
                    "support snapshots; got X.ndim=3. Call fit with a 3-D X, or solve each "
                    "snapshot separately by passing X.reshape(-1, n_measurements)."
                )
            if not self.statistics_.is_unsupervised:
                amplitudes = self.statistics_.amplitudes
                activity = ActivityPrior(
                    amplitudes.frequencies, amplitudes.variances, DEFAULT_GRID_WEIGHTS
                )
        messages = make_snapshot_messages(self._vamp_prior)
        covariance_fit = CovarianceFit.from_model(self.sensing_, self.noise_)
        return SnapshotVAMP(
            covariance_fit, self.sensing_.norms, activity, messages, **stopping_params
        )

    def _drop_measurements(self, missing: BoolArray) -> Self:
        solver = super()._drop_measurements(missing)  # type: ignore[misc]
        if hasattr(self, "statistics_"):
            solver.statistics_ = self.statistics_.drop_measurements(missing)
        return solver

    def _adapt_to_matrix(self, sensing_matrix: MatrixLike | None, X: ArrayLike) -> Self:
        """Return a clone with the frozen prior and ``sensing_matrix``; self if None."""
        if sensing_matrix is None:
            return self
        solver: BaseEstimator = self
        check_is_fitted(solver)
        # A method="mixture" model saved in format 1 stores only the decoder, and no prior.
        lacks_mixture = (
            getattr(solver, "method_", None) == "mixture" and self.prior_ is None
        )
        if lacks_mixture or hasattr(self.prior_, "predict_proba"):
            raise ValueError(
                "sensing_matrix must be None in predict, since "
                f"{type(self).__name__}.prior_ depends on the training sensing_matrix; got "
                f"{type(sensing_matrix).__name__}. Refit the solver with the new "
                "sensing_matrix."
            )
        params = {"sensing_matrix": sensing_matrix, "dictionary": self.sensing_.dictionary}
        if hasattr(solver, "method_"):
            params["method"] = solver.method_
        # Set real=True for real training signals, since `sensing_matrix` may be complex.
        has_signals = getattr(self, "signal_moments_", None) is not None
        has_real_signals = has_signals and not self.sensing_.supports_complex
        if self.sensing_.coordinates.is_split or has_real_signals:
            params["real"] = True
        adapted = solver._clone_with_params(prior=freeze_prior(self.prior_), **params)
        batch = adapted._check_measurement_batch(X, reset=True, allow_complex=True)
        batch = batch.reshape_to_rows()
        # Limit `rows` to 16, so that `fit` skips noise estimation and each prediction is
        # independent of the other rows of `X`.
        rows = subsample_rows(batch.values_with_nan[get_nonzero_row_mask(batch.values)], 16)
        if hasattr(self, "activity_"):
            adapted.fit(rows[:, None])
            adapted.activity_ = self.activity_
        else:
            adapted.fit(rows)
        adapted._check_measurement_batch(X, reset=True, allow_complex=True)
        return adapted

    @property
    def _vamp_prior(self) -> BaseEstimator | None:
        """The prior that VAMP uses."""
        return self.prior_

    @property
    def _side_information(self) -> Callable[[MeasurementBatch], NDArray] | None:
        """The function from a batch to its atoms' prior probabilities, if there is one."""
        return make_probability_function(self._vamp_prior, self.sensing_.n_atoms)

    @cached_property
    def _problem(self) -> WhitenedProblem:
        return WhitenedProblem(self.sensing_, self.statistics_)

    @cached_property
    def _denoiser(self) -> Callable[[np.dtype], Denoiser]:
        """The memoised function from a dtype to the prior's denoiser in that precision."""
        prior = self._vamp_prior
        problem = self._problem
        return cache(lambda dtype: make_denoiser(prior, problem, np.finfo(dtype).dtype))
