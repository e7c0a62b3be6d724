"""Recovery from rows with missing measurements, for any solver."""

import copy
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, get_real_dtype, subsample_rows
from skcsen._base.holdout import MIN_SELECTION_ROWS
from skcsen._base.missing import label_patterns, make_pattern_solver, merge_solutions
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import is_cached_attribute
from skcsen._base.types import BoolArray, IntArray
from skcsen._mixture.disclosure import WINDOW_SIZE, select_typical_rows
from skcsen.operators._imputation import impute_rows
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel

#: The approximate cost, in multiplications, of building one missing-value mask's solver.
PATTERN_COST = 1e7
#: The maximum number of rows that a preliminary fit imputes for the final fit.
MAX_IMPUTED_ROWS = 96


def compute_signal_moments(signals: NDArray, inlier_indices: IntArray | slice) -> NDArray:
    """Return the feature means and variances, (2, n_features), of a sample of inliers."""
    sample_size = min(max(16, 2**20 // signals.shape[1]), WINDOW_SIZE)
    sample_indices = subsample_rows(np.arange(len(signals))[inlier_indices], sample_size)
    sample = cast_to_precision(signals[sample_indices], float)
    sample = sample[select_typical_rows(sample)]
    return np.array([sample.mean(axis=0), sample.var(axis=0)])


class MissingMixin:
    """Solves rows with missing measurements, by a reduced model for each missing pattern.

    That works with any ``BatchSolver``. One with ``supports_missing`` receives the masks
    instead, and is not rebuilt.
    """

    noise_: NoiseModel
    sensing_: MeasurementModel
    # Attributes that the `BaseRecovery` subclass provides.
    _n_features_out: Any
    _supports_complex: Any
    _select_batch_solver: Callable[..., BatchSolver]
    _fit_solver: Callable[..., None]
    _solve: Callable[..., SolverResult]

    def _copy_without_caches(self) -> Self:
        """Return a shallow copy without the values of cached properties."""
        solver = copy.copy(self)
        solver.__dict__ = {
            name: value
            for name, value in vars(self).items()
            if not is_cached_attribute(self, name)
        }
        return solver

    def _drop_measurements(self, missing: BoolArray) -> Self:
        """Return a copy that ignores the ``missing`` measurements, which its rows set to 0.

        A subclass extends this to adapt any other state that is indexed by measurement.
        """
        solver = self._copy_without_caches()
        solver.sensing_ = self.sensing_.drop_measurements(missing)
        return solver

    def _solve_with_missing(
        self,
        batch_solver: BatchSolver,
        batch: MeasurementBatch,
        outputs: Collection[str],
        run_solver: Callable[[BatchSolver, MeasurementBatch], SolverResult],
    ) -> SolverResult:
        """Solve the complete, the partly missing and the fully missing rows separately."""

        def make_reduced_solver(
            pattern: BoolArray,
        ) -> Callable[[MeasurementBatch], SolverResult]:
            reduced_solver = self._drop_measurements(pattern)
            return reduced_solver._select_batch_solver(batch, outputs).solve

        missing_mask = batch.missing.reshape(len(batch.values), -1)
        is_complete = ~missing_mask.any(axis=1)
        is_unobserved = missing_mask.all(axis=1)
        parts = []

        indices = np.flatnonzero(is_complete)
        if len(indices):
            solution = run_solver(batch_solver, batch.take(indices)._replace(missing=None))
            parts.append((indices, solution))

        indices = np.flatnonzero(~is_complete & ~is_unobserved)
        if len(indices):
            pattern_labels = label_patterns(missing_mask[indices])
            indices = indices[np.argsort(pattern_labels, kind="stable")]
            if not batch_solver.supports_missing:
                pattern_count = pattern_labels.max() + 1
                batch_solver = batch_solver._replace(
                    solve=make_pattern_solver(make_reduced_solver),
                    cost=batch_solver.cost + PATTERN_COST * pattern_count / len(indices),
                    min_rows=1,
                )
            parts.append((indices, run_solver(batch_solver, batch.take(indices))))

        indices = np.flatnonzero(is_unobserved)
        if len(indices):
            defaults = self._make_unobserved_solution(batch.values[indices])
            # merge_solutions requires the same fields in every solution of `parts`.
            fields = {
                name: getattr(defaults, name)
                for name in outputs
                if not parts or getattr(parts[0][1], name) is not None
            }
            parts.append((indices, SolverResult(**fields)))
        return merge_solutions(parts)

    def _make_unobserved_solution(self, X: NDArray) -> SolverResult:
        """Return the solution for rows with no measurement, whose supports are empty.

        The signals and variances are those of ``signal_moments_``. Without training
        signals, they are zero and infinite.
        """
        measurement_model = self.sensing_
        n_atoms = self._n_features_out
        is_real = measurement_model.coordinates.is_split or not self._supports_complex
        code_dtype = get_real_dtype(X) if is_real else (X + 0j).dtype
        codes = np.zeros((*X.shape[:-1], n_atoms), code_dtype)
        signals = measurement_model.compute_signals(codes)
        variances = np.full(signals.shape, np.inf)
        probabilities = np.zeros((len(X), n_atoms), get_real_dtype(X))
        moments = getattr(self, "signal_moments_", None)
        if moments is not None:
            mean = cast_to_precision(moments[0], X.dtype)
            signals = np.broadcast_to(mean, signals.shape).copy()
            variances[:] = moments[1].real
        return SolverResult(
            codes=signals if measurement_model.dictionary is None else codes,
            signals=signals,
            variances=variances,
            probabilities=probabilities,
            supports=probabilities > 0,
            iterations=np.zeros(len(X), int),
            converged=np.ones(len(X), bool),
            powers=probabilities,
        )

    def _select_unsupervised_rows(
        self, X: NDArray, missing: BoolArray, learns_from_rows: bool
    ) -> NDArray:
        """Return rows to fit on without ``y``: the complete rows, or else imputed ones."""
        is_complete = ~missing.any(axis=1)
        if is_complete.sum() >= min(len(X) / 2, MIN_SELECTION_ROWS):
            return X[is_complete]
        if not learns_from_rows or self.sensing_.is_matrix_free or missing.all():
            return X
        # Gaussian imputation reduces the sparsity of the codes, so use it only to fit
        # `preliminary_solver`, whose predictions provide the final imputed values.
        preliminary_solver = self._copy_without_caches()
        indices = np.flatnonzero(~missing.all(axis=1))
        preliminary_solver._fit_solver(
            cast_to_precision(impute_rows(X[indices], missing[indices]), X.dtype),
            None,
            None,
        )
        batch = MeasurementBatch(X, missing=missing).take(
            subsample_rows(indices, MAX_IMPUTED_ROWS)
        )
        signals = preliminary_solver._solve(batch, ["signals"]).signals
        offset = preliminary_solver.noise_.offset
        predicted = signals @ self.sensing_.matrix.T + (0 if offset is None else offset)
        return np.where(batch.missing, cast_to_precision(predicted, X.dtype), batch.values)
