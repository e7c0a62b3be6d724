"""The base class of all solvers: the measurement model and the public methods."""

import copy
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import cast_to_precision, compute_squared_magnitudes, is_complex
from skcsen._base.distributed import solve_on_workers
from skcsen._base.fitting import make_fit_atomic
from skcsen._base.holdout import group_rows
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult, solve_rows
from skcsen._base.saving import BaseTransformer, SerializableEstimator
from skcsen._base.snapshots import check_snapshot_signals
from skcsen._base.types import BoolArray, FloatArray, IntArray, MatrixLike, Shape
from skcsen._base.validation import (
    check_batch,
    check_boolean_parameter,
    check_integer_range,
    check_memory_limit,
    check_real_number,
    check_sample_weight,
    check_signals,
    check_transform_output,
)
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.metrics import support_f1_score
from skcsen.operators._adapter import check_operator, check_shapes, convert_to_operator
from skcsen.operators._base import DENSE_HINT
from skcsen.operators._imputation import impute_from_signals, impute_rows
from skcsen.operators._learning import (
    estimate_operator_noise,
    fit_measurement_model,
    learn_dictionary,
)
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors._protocol import fit_solver_prior
from skcsen.recovery._missing import MissingMixin, compute_signal_moments

#: The lower bound on a predicted variance, as a fraction of ``active_variances``. A
#: fraction of 1 would give intervals whose coverage exceeds the nominal level.
ACTIVE_ERROR_FRACTION = 0.8**2
#: The maximum number of entries of a dense matrix. For larger matrices, the construction
#: time exceeds the time saved by the dense kernels.
MAX_DENSE_VALUES = 2**24

#: The return type of ``predict``: ``signals``, or ``(signals, std)`` if
#: ``return_std=True``.
type Prediction = Any


class BaseRecovery(MissingMixin, BaseTransformer, SerializableEstimator):
    """Base class of solvers.

    A subclass implements ``_make_batch_solver`` and, to check parameters or learn state,
    ``_fit_solver``. If it sets ``_supports_snapshots``, it also implements
    ``_make_snapshot_solver`` and ``_fit_snapshots``.
    """

    sensing_matrix: MatrixLike | None
    verbose: bool | None
    _has_posterior: ClassVar[bool] = False
    _needs_signals: ClassVar[bool] = False
    _supports_snapshots: ClassVar[bool] = False
    #: Whether ``_fit_solver`` learns from ``X`` when ``y`` is ``None``.
    _learns_from_rows: ClassVar[bool] = False
    _supports_operator: ClassVar[bool] = False
    #: Whether ``fit`` estimates the matrix if ``sensing_matrix`` is None. Implied for
    #: solvers with a ``dictionary`` parameter.
    _needs_matrix: ClassVar[bool] = False
    _convergence_advice: ClassVar[str] = "Increase max_iter."

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        """Check the subclass's parameters, and fit its state."""

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        """Return the solver for rows of ``dtype``. It needs to fill only ``outputs``."""
        raise NotImplementedError

    def _fit_snapshots(self, training_data: SnapshotTrainingData) -> None:
        """Replace :meth:`_fit_solver` when ``X`` has a snapshot axis."""

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        """Replace :meth:`_make_batch_solver` when ``X`` has a snapshot axis."""
        raise NotImplementedError

    def _uses_snapshot_solver(self, outputs: Collection[str]) -> bool:
        """Return whether each row of a 2-D ``X`` is solved as a set of one snapshot."""
        return False

    def _is_matrix_free(
        self, measurement_model: MeasurementModel, y: NDArray | None
    ) -> bool:
        """Return whether to solve matrix-free. Raise if a required matrix is too large."""
        if self._supports_operator:
            return measurement_model.dense_size > MAX_DENSE_VALUES
        _check_dense_size(measurement_model)
        return False

    def _check_noise_variance(self, n_measurements: int) -> NoiseModel:
        return NoiseModel.from_variance(
            getattr(self, "noise_variance", None), n_measurements
        )

    @make_fit_atomic
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
    ) -> Self:
        """Build the measurement model, and learn the parts that are not given.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements, in which NaN or a masked entry is missing. Some solvers also
            accept (n_samples, n_snapshots, n_measurements); see :doc:`/radio`.
        y : array-like of shape (n_samples, n_features), default=None
            Training signals; images are flattened. Required only if the solver, its matrix,
            its dictionary or its prior is learned. If ``y`` is real, so are the recovered
            signals. The training pairs are also used to estimate the noise's offset and
            covariance, and to detect outliers and an incorrect ``sensing_matrix``. With
            snapshots, ``y`` holds signals with the same snapshot axis, or masks of shape
            (n_samples, n_atoms).
        sample_groups : array-like of shape (n_samples,), default=None
            Group labels, such as patient identifiers. The validation split keeps each group
            on one side, and does the same for rows that measure the same signal.
        """
        effective_n_jobs(getattr(self, "n_jobs", None))  # raises if n_jobs is invalid
        matrix = check_operator(self.sensing_matrix, "sensing_matrix")
        dictionary_param = getattr(self, "dictionary", None)
        learns_dictionary = hasattr(dictionary_param, "fit")
        dictionary = (
            None if learns_dictionary else check_operator(dictionary_param, "dictionary")
        )
        allow_complex = MeasurementModel.from_operators(matrix, dictionary).supports_complex
        batch = self._check_measurement_batch(X, reset=True, allow_complex=allow_complex)
        X = batch.values
        missing = batch.missing
        has_y = y is not None or self.__sklearn_tags__().target_tags.required
        self.n_snapshots_ = X.shape[1] if X.ndim == 3 else None
        self.row_shape_: Shape = ()

        signals = None
        if self.n_snapshots_:
            training_data = SnapshotTrainingData(batch)
            if has_y:
                training_data, self.row_shape_ = SnapshotTrainingData.from_user_data(
                    self, batch, y, sample_groups, allow_complex
                )
            training_data.check_shapes(matrix, dictionary, learns_dictionary)
            X, missing, signals = training_data.prepare_rows()
        elif has_y:
            signals, self.row_shape_ = check_signals(
                self, y, len(X), allow_complex=allow_complex
            )
        self.flat_output_ = has_y and not self.row_shape_
        groups = None
        if signals is not None and not self.n_snapshots_:
            groups = group_rows(X, signals, sample_groups)

        X, inlier_indices = self._fit_measurement_model(
            X, missing=missing, signals=signals, matrix=matrix, dictionary=dictionary
        )
        self.signal_moments_ = (
            None if signals is None else compute_signal_moments(signals, inlier_indices)
        )
        if self.n_snapshots_:
            self._check_snapshots_supported()
            self._fit_snapshots(training_data)
            return self
        if signals is not None and groups is not None:
            self._fit_solver(
                X[inlier_indices], signals[inlier_indices], groups[inlier_indices]
            )
        elif missing is not None:
            rows = self._select_unsupervised_rows(X, missing, self._learns_from_rows)
            self._fit_solver(rows, None, None)
        else:
            self._fit_solver(X, None, None)
        if self._supports_operator and not self.sensing_.is_matrix_free:
            # Build the batch solver, so that size-limit errors are raised in `fit`.
            self._make_batch_solver(X.dtype, ())
        return self

    def _fit_measurement_model(
        self,
        X: NDArray,
        missing: BoolArray | None,
        signals: NDArray | None,
        matrix: Any,
        dictionary: Any,
    ) -> tuple[NDArray, IntArray | slice]:
        """Set ``sensing_`` and ``noise_``, estimating the matrix or dictionary if needed.

        ``matrix`` and ``dictionary`` are results of ``check_operator``. Return ``X``, with
        missing entries imputed if there are ``signals``, and the indices of the inliers.
        """
        positive = check_boolean_parameter(self, "positive")
        real = check_boolean_parameter(self, "real")
        noise_model = self._check_noise_variance(X.shape[1])
        inlier_indices: IntArray | slice = slice(None)
        needs_matrix = self._needs_matrix or hasattr(self, "dictionary")
        is_sparse_coding = matrix is None and (
            signals is None or _are_equal_where_observed(X, missing, signals)
        )
        if matrix is not None:
            check_shapes(X, signals, matrix, dictionary)
        initial_model = MeasurementModel.from_operators(matrix, dictionary)
        if self.n_snapshots_:  # the snapshot solvers require a dense matrix
            _check_dense_size(initial_model)
        is_matrix_free = not self.n_snapshots_ and self._is_matrix_free(
            initial_model, signals
        )

        if missing is not None and signals is not None:
            if is_sparse_coding:
                X = signals
            else:
                X = impute_from_signals(X, missing, signals, matrix)
        is_small = matrix is None or matrix.shape[0] * matrix.shape[1] <= MAX_DENSE_VALUES
        uses_matrix = needs_matrix or matrix is not None
        if signals is not None and is_matrix_free and not is_small:
            noise_model = estimate_operator_noise(X, signals, matrix, noise_model)
        elif signals is not None and not is_sparse_coding and uses_matrix:
            inlier_indices, matrix, noise_model = fit_measurement_model(
                X, signals, matrix, noise_model
            )
            signals = signals[inlier_indices]

        dictionary_param = getattr(self, "dictionary", None)
        if hasattr(dictionary_param, "fit"):
            training_signals = signals
            if signals is None and matrix is None:  # sparse coding: X holds the signals
                training_signals = X
                if missing is not None:
                    training_signals = cast_to_precision(impute_rows(X, missing), X.dtype)
            dictionary = learn_dictionary(dictionary_param, training_signals)
        if is_sparse_coding and needs_matrix and dictionary is None:
            matrix = np.eye(X.shape[1])
        check_shapes(X, signals, matrix, dictionary)

        if self._has_explicit_objective and not noise_model.is_fixed:
            noise_model = replace(noise_model, whitener=None)
        atoms = None if dictionary is None else convert_to_operator(dictionary)
        if real and is_complex(signals, atoms):
            complex_name = "y" if is_complex(signals) else "dictionary"
            raise ValueError(
                "real=True requires real-valued y and dictionary; got a complex-valued "
                f"{complex_name}."
            )
        has_real_signals = signals is not None and not is_complex(signals, atoms)
        has_real_codes = real or positive or has_real_signals
        self.noise_ = noise_model
        self.sensing_ = MeasurementModel.from_operators(
            matrix, dictionary, has_real_codes, noise_model
        )
        self.sensing_.is_matrix_free = is_matrix_free
        if needs_matrix and not self._has_explicit_objective:
            self.sensing_ = self.sensing_.drop_redundant_measurements()
        return X, inlier_indices

    def predict(self, X: ArrayLike) -> NDArray:
        """Return the signals, (n_samples, n_features), recovered from measurements ``X``.

        If ``X`` has a snapshot axis, so has the result, here and in :meth:`transform`.
        """
        return self._predict_signals(self._make_batch(X))

    def transform(self, X: ArrayLike) -> NDArray:
        """Return the codes, (n_samples, n_atoms). Without a dictionary, the signals."""
        batch = self._make_batch(X)
        check_transform_output(self, batch.values.shape)
        return self._compute_outputs(batch, ["codes"]).codes

    @available_if(lambda solver: hasattr(solver, "dictionary"))
    def predict_support(self, X: ArrayLike) -> BoolArray:
        """Return the mask of active atoms, (n_samples, n_atoms).

        For a solver with a posterior, those are the atoms with a probability above 0.5.
        """
        return self._compute_outputs(self._make_batch(X), ["supports"]).supports

    @available_if(lambda solver: solver._has_posterior)
    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the posterior probability, (n_samples, n_atoms), that each atom is active.

        Only solvers with a posterior have this method. After a fit with a 1-D ``y``, it
        returns two columns, as a binary classifier does: inactive and active.
        """
        solution = self._compute_outputs(self._make_batch(X), ["probabilities"])
        probabilities = solution.probabilities
        if self.flat_output_ and probabilities.shape[1] == 1:
            return np.hstack([1 - probabilities, probabilities])
        return probabilities

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the R² of the recovered signals, pooled over features.

        That is ``1 - sum(abs(y - predict(X))**2) / sum(abs(y - y.mean(axis=0))**2)`` for
        the true signals ``y``, so it stays defined if some features are constant. If ``X``
        has snapshots and ``y`` holds masks, it is the mean F1 score of the supports.
        """
        if self._supports_snapshots and np.ndim(X) == 3:
            targets, _ = check_snapshot_signals(self, y, self._make_batch(X).values)
            if targets.ndim == 2:
                scores = support_f1_score(targets, self.predict_support(X), average=False)
                weights = check_sample_weight(sample_weight, len(targets))
                return float(np.average(scores, weights=weights))
        predicted = self.predict(X)
        predicted = predicted.reshape(len(predicted), -1)
        true_signals = cast_to_precision(check_signals(self, y, len(predicted))[0], float)
        if true_signals.shape != predicted.shape:
            raise ValueError(
                f"y must have the shape of the predicted signals, {predicted.shape}; got "
                f"shape {true_signals.shape}."
            )
        weights = check_sample_weight(sample_weight, len(true_signals))
        mean_signal = np.average(true_signals, axis=0, weights=weights)
        residual_energy = weights @ compute_squared_magnitudes(
            true_signals - predicted
        ).sum(axis=1)
        total_energy = weights @ compute_squared_magnitudes(true_signals - mean_signal).sum(
            axis=1
        )
        if total_energy > 0:
            return float(1 - residual_energy / total_energy)
        return float(residual_energy == 0)

    @property
    def sensing_matrix_(self) -> Any:
        """The sensing matrix, given or estimated; ``None`` in sparse coding.

        It is an array, unless the solver is matrix-free.
        """
        measurement_model = self.sensing_
        if measurement_model.sensor is None or measurement_model.is_matrix_free:
            return measurement_model.sensor
        return measurement_model.matrix

    @property
    def dictionary_(self) -> Any:
        """The dictionary, given or learned; ``None`` if the signals are sparse."""
        if self.sensing_.is_matrix_free:
            return self.sensing_.dictionary
        return self.sensing_.synthesis

    def _clone_with_params(self, **params: object) -> Self:
        """Return an unfitted copy without callbacks, with ``params`` replaced.

        Their old values are not deep-copied, which an operator may not support.
        """
        template = copy.copy(self).set_params(**dict.fromkeys(params))
        return clone(template).set_callbacks().set_params(**params)

    def _make_batch(self, X: ArrayLike) -> MeasurementBatch:
        """Validate ``X`` for prediction, and return it as a batch."""
        check_is_fitted(self)
        batch = self._check_measurement_batch(
            X, reset=False, allow_complex=self._supports_complex
        )
        if batch.values.ndim == 3:
            self._check_snapshots_supported()
        return batch

    def _check_measurement_batch(
        self, X: ArrayLike, reset: bool, allow_complex: bool
    ) -> MeasurementBatch:
        return check_batch(
            self,
            X,
            reset=reset,
            allow_complex=allow_complex,
            allow_snapshots=self._supports_snapshots,
        )

    def _check_snapshots_supported(self) -> None:
        """Raise if ``positive`` or a matrix-free fit is incompatible with snapshots."""
        if getattr(self, "positive", False):
            raise ValueError(
                "positive must be False if X has snapshots (X.ndim=3); got positive=True. "
                "To solve each snapshot separately, pass X.reshape(-1, n_measurements)."
            )
        if self.sensing_.is_matrix_free:
            raise ValueError(
                f"X must be 2-D, since {type(self).__name__} was fitted matrix-free and "
                "snapshots require a dense matrix; got X.ndim=3. Call fit with a 3-D X."
            )

    def _predict_signals(
        self, batch: MeasurementBatch, return_std: bool = False
    ) -> Prediction:
        """Return the signals and, if ``return_std``, their deviations; 1-D if ``y`` was."""
        outputs = ["signals", "variances"] if return_std else ["signals"]
        solution = self._compute_outputs(batch, outputs)
        columns = 0 if self.flat_output_ else slice(None)
        if not return_std:
            return solution.signals[:, columns]
        deviations = cast_to_precision(np.sqrt(solution.variances), batch.values.dtype)
        return solution.signals[:, columns], deviations[:, columns]

    def _compute_outputs(
        self, batch: MeasurementBatch, outputs: Collection[str]
    ) -> SolverResult:
        """Solve ``batch`` on joblib's backend, and warn if any row did not converge."""
        solution = solve_on_workers(self, batch, (*outputs, "converged"))
        converged = solution.converged
        if converged is not None and not converged.all():
            warnings.warn(
                f"{type(self).__name__} did not converge on {(~converged).sum()} of "
                f"{len(batch.values)} rows. {self._convergence_advice}",
                ConvergenceWarning,
                stacklevel=4,
            )
        return solution

    def _solve(
        self,
        batch: MeasurementBatch,
        outputs: Collection[str],
        verbose: bool | None = False,
    ) -> SolverResult:
        """Return the ``outputs`` of ``batch``, computed in this process."""
        batch_solver = self._select_batch_solver(batch, outputs)
        n_jobs = getattr(self, "n_jobs", None)
        run_solver = partial(solve_rows, outputs=outputs, n_jobs=n_jobs, verbose=verbose)
        if batch.missing is None:
            return run_solver(batch_solver, batch)
        return self._solve_with_missing(
            batch_solver, batch, outputs=outputs, run_solver=run_solver
        )

    def _select_batch_solver(
        self, batch: MeasurementBatch, outputs: Collection[str]
    ) -> BatchSolver:
        """Return the solver for the shape and dtype of ``batch``, with only ``outputs``."""
        dtype = batch.values.dtype
        if batch.values.ndim == 3 or self._uses_snapshot_solver(outputs):
            n_snapshots = batch.reshape_to_snapshots().values.shape[1]
            batch_solver = self._make_snapshot_solver(dtype, outputs, n_snapshots)
        else:
            batch_solver = self._make_batch_solver(dtype, outputs)

        def solve_chunk(chunk: MeasurementBatch) -> SolverResult:
            return self._derive_outputs(batch_solver.solve(chunk), outputs, dtype)

        return batch_solver._replace(solve=solve_chunk)

    def _derive_outputs(
        self, solution: SolverResult, outputs: Collection[str], dtype: np.dtype
    ) -> SolverResult:
        """Return the fields in ``outputs``, deriving signals and supports if absent."""
        codes = solution.codes
        signals = solution.signals
        variances = solution.variances
        probabilities = solution.probabilities
        supports = solution.supports
        active_variances = solution.active_variances
        has_variance_floor = "variances" in outputs and active_variances is not None
        if has_variance_floor and self.dictionary_ is None:
            # Bound `variances` below, since the posterior underestimates the error of false
            # negative atoms.
            variances = np.maximum(variances, ACTIVE_ERROR_FRACTION * active_variances)
        if "signals" in outputs and signals is None:
            signals = self.sensing_.compute_signals(cast_to_precision(codes, dtype))
        if "supports" in outputs and supports is None:
            supports = codes != 0 if probabilities is None else probabilities > 0.5
        float_fields = {
            "codes": codes,
            "signals": signals,
            "probabilities": probabilities,
            "powers": solution.powers,
        }
        cast_fields = {
            name: cast_to_precision(values, dtype)
            for name, values in float_fields.items()
            if name in outputs
        }
        solution = solution._replace(variances=variances, supports=supports, **cast_fields)
        return SolverResult(**{name: getattr(solution, name) for name in outputs})

    def _fit_prior(
        self,
        X: NDArray,
        y: NDArray | None,
        get_codes: Callable[[], NDArray | None],
        groups: IntArray | None,
    ) -> BaseEstimator | None:
        """Return a fitted clone of ``prior``, or ``prior`` itself if frozen or ``None``."""
        return fit_solver_prior(
            self.prior,
            X,
            y=y,
            measurement_model=self.sensing_,
            get_codes=get_codes,
            groups=groups,
            row_shape=self.row_shape_,
        )

    def _check_stopping_parameters(self) -> None:
        """Check a greedy solver's ``n_nonzero_coefs`` and ``tol``."""
        n_nonzero_coefs = getattr(self, "n_nonzero_coefs", None)
        if n_nonzero_coefs is not None:
            check_integer_range(
                n_nonzero_coefs, "n_nonzero_coefs", 1, self.sensing_.n_atoms
            )
        tol = getattr(self, "tol", None)
        if tol is not None:
            check_real_number(tol, "tol", 0, 1)

    @property
    def _has_explicit_objective(self) -> bool:
        """Whether ``alpha`` or ``max_residual`` is set, which fixes the residual's norm."""
        return any(
            getattr(self, name, None) is not None for name in ("alpha", "max_residual")
        )

    @property
    def _noise_variance(self) -> float | None:
        """The given ``noise_variance`` of one whitened measurement, or ``None``."""
        variances = getattr(self, "noise_variance", None)
        if variances is None:
            return None
        if np.ndim(variances) == 2:
            variances = np.diagonal(variances)
        return float(np.mean(variances).real)

    @property
    def _supports_complex(self) -> bool:
        return self.sensing_.supports_complex

    @property
    def _n_features_out(self) -> int:
        return self.sensing_.n_atoms

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = True
        has_dictionary = getattr(self, "dictionary", None) is not None
        has_model = self.sensing_matrix is not None or has_dictionary
        tags.target_tags.required = self._needs_signals or not has_model
        if self._has_posterior:
            tags.classifier_tags = ClassifierTags(multi_class=False, multi_label=True)
        return tags


def _check_dense_size(measurement_model: MeasurementModel) -> None:
    """Raise a ``MemoryError`` if the model's dense matrix exceeds the size limit."""
    size = measurement_model.dense_size
    check_memory_limit("The operator's dense form", (size,), advice=DENSE_HINT)


def _are_equal_where_observed(X: NDArray, missing: BoolArray | None, y: NDArray) -> bool:
    """Return whether ``X``, which is zero where ``missing``, equals ``y`` elsewhere."""
    return X.shape == y.shape and np.array_equal(X, y if missing is None else y * ~missing)
