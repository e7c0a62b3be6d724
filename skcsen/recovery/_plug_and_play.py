"""Plug-and-play recovery of images under any operator, with a denoiser as the prior."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from skcsen._base.arrays import (
    cast_to_precision,
    compute_excess_gains,
    compute_rms,
    compute_row_energies,
    is_complex,
)
from skcsen._base.fitting import Seed
from skcsen._base.holdout import MIN_SELECTION_ROWS, compute_log_errors
from skcsen._base.image_set import split_validation_images
from skcsen._base.progress import make_progress_bar
from skcsen._base.rows import CHUNK_COST, BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.threads import count_threads, is_worker
from skcsen._base.types import BoolArray, IntArray, MatrixLike, Shape
from skcsen._base.validation import (
    check_integer_range,
    check_option,
    check_optional_parameters,
)
from skcsen._mixture.decoder import MixtureDecoder
from skcsen._networks.network import check_deadline, concatenate_histories
from skcsen._solvers.plug_and_play import solve_plug_and_play, weight_photon_counts
from skcsen._unrolled.blocks import MAX_PIXELS
from skcsen.operators import Operator
from skcsen.operators._adapter import (
    check_is_instance,
    check_operator,
    check_shapes,
    convert_to_operator,
)
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors import ImagePrior, MixturePrior
from skcsen.priors._grids import GridPrior
from skcsen.priors._protocol import (
    fit_solver_prior,
    get_builtin_signal_prior,
    get_mixture_prior,
    resolve_signal_shape,
)
from skcsen.priors._step_denoiser import make_step_denoiser, select_array_module
from skcsen.recovery._base import BaseRecovery
from skcsen.recovery._unrolling import MAX_VALIDATION_SAMPLES, learn_from_images

#: ``function(image, sigma)``, which removes white noise from one real image.
type DenoisingFunction = Callable[[NDArray, float], ArrayLike]


@define_estimator
class PlugAndPlayRecovery(BaseRecovery):
    """Recover whole images under any operator, with or without training data.

    For an operator ``A`` of shape (n_measurements, n_features) and measurements ``x``, it
    alternates a data-fidelity step and the prior's denoiser, to find a fixed point of::

        y = denoise(y + weight * ridge(x - A @ y), level)

    where ``ridge`` is the regularised minimum-norm update that fits a residual. The noise
    ``level`` decreases from the image's standard deviation to a final value that depends on
    the measurement rate and the noise. The solver is matrix-free, so time and memory grow
    with the number of pixels.

    Given training images, ``fit`` unrolls a few iterations into layers, and trains an
    :class:`ImagePrior` and each layer's parameters for this operator and this noise. The
    layers are used if they have a lower error on validation images. If the images are too
    few or too large for that, only the prior is fine-tuned; :doc:`/training` lists the
    limits. A frozen prior is not changed.

    Parameters
    ----------
    sensing_matrix : operator or array-like, default=None
        One of the :doc:`operators </operators>`, an operator of SciPy, PyLops or SigPy, or
        an array. ``None`` estimates it from the training pairs.
    prior : estimator or callable, default=None
        Any prior over signals, or a ``function(image, sigma)`` that removes white noise of
        standard deviation ``sigma`` from one real image. ``None`` is :class:`ImagePrior`
        or, given training signals that are not images, a :class:`MixturePrior`. For images
        of up to 4,096 pixels, the mixture is selected if its validation error is lower.
    signal_shape : int or tuple of int, default=None
        The shape of one signal, if neither the operator nor ``y`` gives it. A third axis of
        length up to four holds colour channels.
    noise_variance : float, array-like or "poisson", default=None
        One variance for all measurements, one for each, or a covariance matrix. With
        ``"poisson"``, ``X`` holds photon counts. ``None`` estimates it from the training
        pairs, or else for each row from its image's bands and regions of lowest energy.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the signals to be real and non-negative.
    max_iter : int, default=30
        The number of iterations, each of which calls the denoiser once. It is unused with a
        mixture, whose posterior mean has a closed form.
    n_layers : int, default=7
        The number of unrolled iterations that are trained.
    n_training_steps : int, default=None
        The number of gradient steps. ``None`` increases with the size of the training set,
        up to about twenty minutes on two cores.
    max_time : float, default=None
        The maximum training time in seconds. The learning rate schedule is then a function
        of the elapsed time.
    warm_start : bool, default=False
        Whether training resumes from the current weights, for example after Ctrl-C.
    n_jobs : int, default=None
        The number of threads, which work on separate images or, if there are fewer images
        than threads, on their FFTs; -1 uses all processors. A network uses the threads of
        the Keras backend.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the training. Prediction is deterministic.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    prior_ : estimator or callable
        The prior that prediction uses.
    signal_shape_ : tuple of int
        The shape of one signal, given or inferred.
    is_unrolled_ : bool
        Whether prediction uses the trained layers.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"`` at each training ``"step"`` with a validation.
    n_iter_ : int
        The number of iterations for each row.

    References
    ----------
    Venkatakrishnan, Bouman and Wohlberg (2013), "Plug-and-play priors for model based
    reconstruction".

    Examples
    --------
    >>> from skcsen import FourierOperator, PlugAndPlayRecovery, radial_mask
    >>> from skcsen.datasets import make_dead_leaves
    >>> from skcsen.metrics import psnr
    >>> images = make_dead_leaves(1, 64, random_state=0)
    >>> A = FourierOperator(radial_mask((64, 64), 0.3))
    >>> X = A.apply(images)
    >>> recovered = PlugAndPlayRecovery(A, real=True).fit(X).predict(X)
    >>> psnr(images, recovered) > psnr(images, A.apply_adjoint(X).real) + 3
    True
    """

    sensing_matrix: MatrixLike | None = None
    _: KW_ONLY
    prior: BaseEstimator | DenoisingFunction | None = None
    signal_shape: int | tuple[int, ...] | None = None
    noise_variance: float | ArrayLike | str | None = None
    real: bool = False
    positive: bool = False
    max_iter: int = 30
    n_layers: int = 7
    n_training_steps: int | None = None
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    _needs_matrix = True
    _resumed = ("prior_", "unrolled_", "history_", "seed_")
    #: Set by ``_solve`` on a copy of the solver. ``_progress_bar`` has no type annotation,
    #: since annotated attributes become constructor parameters.
    _progress_bar = cast(tqdm, None)
    #: The number of rows that share the ``n_jobs`` threads; set by ``_solve`` on a copy.
    _row_count = 1

    def predict(self, X: ArrayLike, sensing_matrix: MatrixLike | None = None) -> NDArray:
        """Return the recovered signals.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements.
        sensing_matrix : operator or array-like, default=None
            The operator that measured ``X``, if it differs from the fitted one, for example
            in its mask, coil maps or image size. The learned noise model and the trained
            layers are reused only if it is a block operator with the same block matrix.

        Returns
        -------
        signals : ndarray of shape (n_samples, n_features)
            Flattened signals; reshape them to ``(-1, *signal_shape_)``.
        """
        solver = (
            self if sensing_matrix is None else self._adapt_to_matrix(sensing_matrix, X)
        )
        return solver._predict_signals(solver._make_batch(X))

    @property
    def n_iter_(self) -> int:
        """The number of iterations, or of trained layers, for each row."""
        return len(self.unrolled_.settings) if self.is_unrolled_ else self.max_iter

    def _adapt_to_matrix(self, sensing_matrix: MatrixLike, X: ArrayLike) -> Self:
        """Return a copy with the same prior, for ``X`` measured by ``sensing_matrix``."""
        check_is_fitted(self)
        solver = self._copy_without_caches()
        matrix = check_operator(sensing_matrix, "sensing_matrix")
        solver.sensing_matrix = matrix
        rows = solver._check_measurement_batch(X, reset=True, allow_complex=True).values
        check_shapes(rows, None, matrix, None)
        if not (self.is_unrolled_ and self.unrolled_.accepts_operator(matrix)):
            solver.noise_ = self._check_noise_variance(rows.shape[1])
            solver.is_unrolled_ = False
        solver.sensing_ = MeasurementModel.from_operators(
            matrix, None, self.is_real_, solver.noise_
        )
        solver.sensing_.is_matrix_free = True
        operator = convert_to_operator(matrix)
        if self.loudest_:  # rescale the maximum training energy to the new operator's gain
            fitted_operator = convert_to_operator(self.sensing_.sensor)
            solver.loudest_ *= (operator._gain / fitted_operator._gain) ** 2
        has_same_size = matrix.shape[1] == math.prod(self.signal_shape_)
        if len(operator.signal_shape) > 1 or not has_same_size:
            solver.signal_shape_ = resolve_signal_shape(solver.sensing_, signal_shape=None)
        return solver

    def _drop_measurements(self, missing: BoolArray) -> Self:
        solver = super()._drop_measurements(missing)
        solver.is_unrolled_ = False  # the trained layers require all measurements
        return solver

    def _is_matrix_free(
        self, measurement_model: MeasurementModel, y: NDArray | None
    ) -> bool:
        return True

    def _check_noise_variance(self, n_measurements: int) -> NoiseModel:
        if not self._has_poisson_noise:
            return super()._check_noise_variance(n_measurements)
        check_option(self.noise_variance, "noise_variance", ["poisson"])
        return NoiseModel(is_fixed=True)

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        deadline = check_deadline(self)
        check_is_instance(self.prior, "prior")
        check_integer_range(self.max_iter, "max_iter")
        check_integer_range(self.n_layers, "n_layers")
        check_optional_parameters(self, check_integer_range, "n_training_steps")
        builtin_prior = get_builtin_signal_prior(self.prior)
        if self._has_poisson_noise and self.sensing_.supports_complex:
            raise ValueError(
                "noise_variance='poisson' requires a real-valued sensing_matrix; got a "
                "complex-valued sensing_matrix."
            )
        grid = self._resolve_signal_shape(y, builtin_prior)
        prior: BaseEstimator = self.prior
        if prior is None:
            is_image = y is None or len(grid) > 1
            prior = (
                ImagePrior() if is_image else MixturePrior(random_state=self.random_state)
            )
        if not (callable(prior) or hasattr(prior, "denoise")):
            raise TypeError(
                "prior must be a prior over signals, with a denoise method, or a "
                f"function(image, sigma); got {type(prior).__name__}."
            )
        self.signal_shape_: Shape = grid
        # `unrolled_` is an UnrolledNetwork or None; never None if `is_unrolled_` is true.
        self.unrolled_: Any = getattr(self, "unrolled_", None)
        self.history_ = concatenate_histories(getattr(self, "history_", None))
        noise_model = self.noise_
        self._set_prior(prior, noise_model, X=X, y=y, groups=groups)
        if not isinstance(prior, ImagePrior) or y is None:
            return
        assert groups is not None
        learn_from_images(self, y, groups=groups, deadline=deadline)

        # Evaluate a MixturePrior on images of at most MAX_PIXELS pixels, since a mixture
        # models global correlations that a local denoiser does not.
        is_small = y.shape[1] <= MAX_PIXELS and len(y) >= MIN_SELECTION_ROWS
        validation_indices, train_indices = split_validation_images(
            groups, np.random.default_rng(self.seed_)
        )
        validation_indices = validation_indices[:MAX_VALIDATION_SAMPLES]
        if self.prior is None and is_small and len(validation_indices):
            mixture = MixturePrior(random_state=self.seed_)
            candidate = self._copy_without_caches()
            candidate._set_prior(
                mixture,
                noise_model,
                X=X[train_indices],
                y=y[train_indices],
                groups=groups[train_indices],
            )
            X_validation = X[validation_indices]
            y_validation = y[validation_indices]
            mixture_error = candidate._compute_mean_log_error(X_validation, y_validation)
            if mixture_error < self._compute_mean_log_error(X_validation, y_validation):
                self._set_prior(mixture, noise_model, X=X, y=y, groups=groups)

    def _resolve_signal_shape(
        self, y: NDArray | None, builtin_prior: BaseEstimator | None
    ) -> Shape:
        """Return ``signal_shape``, or else that of the operator, ``y`` or the prior."""
        operator_shape = convert_to_operator(self.sensing_.sensor).signal_shape
        are_shapes_flat = len(operator_shape) < 2 and len(self.row_shape_) < 2
        signal_shape = self.signal_shape
        if signal_shape is None and builtin_prior and are_shapes_flat:
            signal_shape = getattr(builtin_prior, "signal_shape_", self.sensing_.n_features)
        return resolve_signal_shape(
            self.sensing_, signal_shape=signal_shape, row_shape=self.row_shape_, signals=y
        )

    def _set_prior(
        self,
        prior: BaseEstimator,
        noise_model: NoiseModel,
        X: NDArray,
        y: NDArray | None,
        groups: IntArray | None,
    ) -> None:
        """Set ``prior_`` and ``noise_``. Fit ``prior`` first, unless it is a GridPrior."""
        measurement_model = self.sensing_
        previous_prior = getattr(self, "prior_", None)
        if isinstance(prior, GridPrior):  # with warm_start, keep the fine-tuned weights
            prior = copy.copy(
                previous_prior if type(previous_prior) is type(prior) else prior
            )
        elif hasattr(prior, "denoise"):
            prior = fit_solver_prior(
                prior,
                X,
                y=y,
                measurement_model=measurement_model,
                get_codes=lambda: y,
                groups=groups,
                row_shape=self.signal_shape_,
            )
        self.prior_: BaseEstimator = prior
        self.is_unrolled_: bool = False
        self.loudest_: float = 0.0
        has_signals = y is not None
        has_real_signals = y is not None and np.isrealobj(y)
        self.is_real_: bool = bool(self.real or self.positive or has_real_signals)
        if builtin_prior := get_builtin_signal_prior(prior):
            self.is_real_ = not builtin_prior._coordinates.is_split
            measurement_model.coordinates.is_split = (
                self.is_real_ and measurement_model.supports_complex
            )
            max_energy = float(compute_row_energies(cast_to_precision(X, float)).max())
            self.loudest_ = has_signals * max_energy
        # MixturePrior infers the noise variance per row; other priors use the variance
        # estimated from the training data.
        uses_training_noise = has_signals and not get_mixture_prior(prior)
        is_fixed = noise_model.is_fixed or uses_training_noise
        self.noise_ = replace(noise_model, is_fixed=is_fixed)
        if get_mixture_prior(prior):
            # Cache `_decoder` in `fit`, so that `predict` does not modify `__dict__`.
            _ = self._decoder

    def _compute_mean_log_error(self, X: NDArray, y: NDArray) -> float:
        signals = self._solve(MeasurementBatch(X), ["signals"]).signals
        return compute_log_errors(signals, y, compute_rms(y)).mean()

    def _solve(
        self,
        batch: MeasurementBatch,
        outputs: Collection[str],
        verbose: bool | None = False,
    ) -> SolverResult:
        # The progress bar counts iterations instead of rows, since one row can take 60 s.
        step_count = len(batch.values) * self.n_iter_
        with make_progress_bar(step_count, "Recovering", verbose, "step") as progress_bar:
            solver = copy.copy(self)
            solver._progress_bar = progress_bar
            solver._row_count = len(batch.values)
            return BaseRecovery._solve(solver, batch, outputs)

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        measurement_model = self.sensing_
        if get_mixture_prior(self.prior_):
            mixture_solver = self._decoder.make_batch_solver(False)

            def solve_closed_form(batch: MeasurementBatch) -> SolverResult:
                return self._make_solution(mixture_solver.solve(batch).signals)

            return mixture_solver._replace(solve=solve_closed_form)

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            excess_gains = compute_excess_gains(batch.values, self.loudest_)
            signals = self._run_iterations(
                measurement_model.signal_operator,
                measurement_model.prepare_rows(batch.values) / excess_gains,
                grid=self.signal_shape_,
                is_unrolled=self.is_unrolled_,
                update_progress=self._progress_bar.update,
            )
            return self._make_solution(signals * excess_gains)

        # cost=1 runs the solver in the calling thread, which receives KeyboardInterrupt.
        # Poisson noise has per-row weights, so cost=CHUNK_COST forces one row per chunk.
        cost = CHUNK_COST if self._has_poisson_noise else 1
        return BatchSolver(solve_batch, cost=cost, width=measurement_model.n_features)

    def _run_iterations(
        self,
        A: Operator,
        X: NDArray,
        grid: Shape,
        is_unrolled: bool,
        update_progress: Callable[[int], object] = lambda step_count: None,
    ) -> NDArray:
        """Recover the whitened ``X``, with the trained layers if ``is_unrolled``."""
        support = convert_to_operator(self.sensing_.sensor).support
        # The noise variance per real component, or None to infer the variance for each row.
        variance = None
        if self.noise_.is_fixed:
            variance = self.noise_.variance / (1 + is_complex(X))
        thread_count = 1 if is_worker() else count_threads(self.n_jobs)
        with fft.set_workers(max(1, thread_count // self._row_count)):
            if is_unrolled:
                row_variances = (
                    X.mean(axis=1, keepdims=True) if self._has_poisson_noise else variance
                )
                return self.unrolled_.recover(
                    A, X, row_variances, grid, support, update_progress
                )
            if self._has_poisson_noise:
                A, X = weight_photon_counts(A, X, grid)
                variance = 1.0
            make_denoiser = partial(
                make_step_denoiser,
                self.prior_,
                grid,
                support,
                bool(self.positive),
                update_progress,
            )
            xp = select_array_module(self.prior_) if A.is_portable else np
            return solve_plug_and_play(
                A,
                X,
                noise_variance=variance,
                grid=grid,
                make_denoiser=make_denoiser,
                n_steps=self.max_iter,
                xp=xp,
            )

    @property
    def _has_poisson_noise(self) -> bool:
        return isinstance(self.noise_variance, str)

    def _make_solution(self, signals: NDArray) -> SolverResult:
        """Return ``signals`` as the codes of a solution, clipped at 0 if ``positive``."""
        return SolverResult(codes=signals.clip(0) if self.positive else signals)

    @cached_property
    def _decoder(self) -> MixtureDecoder:
        noise_model = NoiseModel() if self._has_poisson_noise else self.noise_
        return self.prior_.mixture_.make_decoder(
            self.sensing_.matrix, noise_model, self.loudest_
        )
