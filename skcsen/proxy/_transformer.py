"""The transformer that maps measurements to proxies."""

from dataclasses import KW_ONLY
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import (
    add_random_noise,
    cast_to_precision,
    compute_rms,
    generate_row_slices,
    get_real_dtype,
    is_complex,
)
from skcsen._base.fitting import Seed, make_fit_atomic, make_rng
from skcsen._base.holdout import group_rows, make_folds
from skcsen._base.linear import compute_ridge_inverse
from skcsen._base.missing import group_by_pattern
from skcsen._base.progress import make_progress_bar
from skcsen._base.rows import MeasurementBatch
from skcsen._base.saving import BaseTransformer, SerializableEstimator, define_estimator
from skcsen._base.supports import is_mask
from skcsen._base.types import FloatArray, IntArray, MatrixLike, Prior, Shape
from skcsen._base.validation import (
    check_batch,
    check_integer_range,
    check_option,
    check_real_number,
    check_signals,
    convert_to_numeric,
)
from skcsen._mixture.decoder import MixtureDecoder
from skcsen._mixture.learning import MixtureLearner
from skcsen._solvers.codes import compute_training_codes, is_sparse
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen.operators._adapter import check_matrix, check_shapes
from skcsen.priors._protocol import fit_solver_prior
from skcsen.proxy._amplitudes import infer_matrix_from_masks, infer_signals_from_masks
from skcsen.proxy._classes import check_labels, select_atom_indices
from skcsen.proxy._samples import SampleCoder, select_kernel_settings
from skcsen.proxy._selection import (
    analyze_training_data,
    convert_to_real_proxies,
    fit_vamp_proxy,
    impute_measurements,
    needs_mixture_fallback,
    select_vamp_proxy,
)
from skcsen.proxy._snapshots import SnapshotProxy, compute_snapshot_proxies
from skcsen.proxy._vamp import VAMPProxy

METHODS = ("auto", "learned", "passing", "covariance", "lmmse", "correlation")
#: The fraction of training rows to which ``fit_transform`` adds noise, as augmentation
#: for later pipeline steps.
NOISY_ROW_FRACTION = 0.15


class MixtureFit(NamedTuple):
    """The learner of a fitted mixture, and the indices of its rows in the training data."""

    learner: MixtureLearner
    inlier_indices: IntArray


@define_estimator
class ProxyTransformer(BaseTransformer, SerializableEstimator):
    """Compute a proxy, a fast approximate estimate of the signal, from measurements.

    For a measurement vector ``x`` and a sensing matrix ``A``, the proxy is

    - ``"correlation"``: ``A' x``;
    - ``"lmmse"``: ``inv(A' A + ridge * I) A' x``;
    - ``"learned"``: the posterior mean under a mixture of linear estimators that is
      fitted to the training data. It needs no matrix, and infers each row's noise level;
    - ``"passing"``: the result of a small, fixed number of message passing (VAMP)
      iterations, with a matrix that is given or estimated from the training data. It
      recovers random signs, which no linear estimator can. Small coefficients with a high
      probability of being active are enlarged;
    - ``"covariance"``: the square root of each atom's power, as estimated by
      :meth:`SBLRecovery.predict_power`. It is meant for snapshots, and needs no training.

    The proxy of a set of :doc:`snapshots </radio>` is each atom's root mean square over
    them. ``"covariance"`` and ``"passing"`` process the snapshots jointly, and the other
    methods process them separately.

    If ``y`` holds class labels, the atoms are the training samples, sorted by class, and
    the proxy is the kernel ridge code that :class:`CSENClassifier` takes.

    Proxies are real: the proxy of a complex signal estimates its magnitude.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        Required by ``"correlation"`` and ``"lmmse"``, and for complex data. It improves
        the other methods on small training sets, and is ignored if it is inconsistent
        with the training data.
    method : {"auto", "learned", "passing", "covariance", "lmmse", "correlation"}
        With ``y``, ``"auto"`` selects ``"learned"`` or ``"passing"`` on validation rows.
        Without ``y`` it is ``"lmmse"``. On snapshots it is ``"covariance"`` or, with a
        ``prior``, ``"passing"``. The default is ``"auto"``.
    prior : estimator, default=None
        The prior of ``"passing"``, as in :class:`VAMPRecovery`. With ``None``, atoms are
        independent, unless ``"auto"`` selects an :class:`RBMSupportPrior` by validation.
    n_components : int, default=None
        The number of mixture components; 1 is linear regression. ``None`` selects it on
        validation rows. If it is given, ``"auto"`` always uses the mixture.
    ridge : float, default=1e-3
        The penalty of ``"lmmse"``, relative to the mean squared norm of the columns
        of ``A``.
    cv : int, "auto" or None, default="auto"
        The number of cross-fitting folds. A learned proxy is optimistically biased on its
        training rows, which would make a later pipeline step overconfident. So
        ``fit_transform`` computes each fold with a mixture fitted to the other folds, and
        differs from ``fit`` followed by ``transform``. ``"auto"`` is 5 folds, and up to
        20 on fewer than 400 rows, where omitting a fifth of them would cost accuracy.
        ``fit_transform`` also adds noise to a few rows, so that a later step stays
        calibrated at higher noise levels. ``None`` disables both.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the clustering and the folds.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    method_ : str
        The selected method; ``"samples"`` if ``y`` holds class labels.
    atom_indices_ : ndarray of shape (n_atoms,)
        With class labels, the index of the training row of each atom.
    components_ : ndarray of shape (n_features, n_measurements)
        The linear map of ``"correlation"`` and ``"lmmse"``.
    mixture_ : object
        The parameters of the learned mixture.
    prior_ : estimator or None
        The fitted prior of ``"passing"``.
    n_components_ : int
        The number of components of the learned mixture.
    n_features_out_ : int
        The length of a proxy.

    Examples
    --------
    >>> from skcsen import CompressiveSensor, ProxyTransformer
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(500, 64, random_state=0)
    >>> X = CompressiveSensor(measurement_rate=0.5, random_state=0).fit_transform(y)
    >>> ProxyTransformer(random_state=0).fit(X, y).transform(X[:3]).shape
    (3, 64)
    """

    sensing_matrix: MatrixLike | None = None
    _: KW_ONLY
    method: str = "auto"
    prior: Prior | None = None
    n_components: int | None = None
    ridge: float = 1e-3
    cv: int | str | None = "auto"
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the proxy.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements, in which NaN or masked entries are missing; or snapshots, of
            shape (n_samples, n_snapshots, n_measurements).
        y : array-like of shape (n_samples, n_features), default=None
            The signals, codes or masks; images are flattened. A 1-D ``y`` holds class
            labels. With snapshots, ``y`` holds signals with the same snapshot axis, or
            masks.
        sample_groups : array-like of shape (n_samples,), default=None
            Group labels, such as patient IDs. Rows of one group are held out together, as
            are rows that measure the same signal.
        """
        self._fit_proxy(X, y, sample_groups)
        return self

    @make_fit_atomic
    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
    ) -> FloatArray:
        """Run :meth:`fit`, and return the cross-fitted proxies of ``X``; see ``cv``."""
        batch, groups, mixture_fit = self._fit_proxy(X, y, sample_groups)
        # Skip cross-fitting for a single row, which cannot be split, and for a single
        # output feature, whose support is trivial.
        if (
            groups is None
            or self.cv is None
            or 1 in (len(batch.values), self.n_features_out_)
        ):
            return self._transform(batch)
        batch = _add_noise_to_random_rows(batch, make_rng(self.random_state))
        if mixture_fit is None:
            return self._transform(batch)
        cross_fit = partial(self._cross_fit_rows, groups=groups, mixture_fit=mixture_fit)
        return compute_snapshot_proxies(cross_fit, batch)

    def _cross_fit_rows(
        self, batch: MeasurementBatch, *, groups: IntArray, mixture_fit: MixtureFit
    ) -> FloatArray:
        """Return the proxies of each fold, from a mixture fitted to the other folds."""
        learner, inlier_indices = mixture_fit
        n_rows = len(batch.values)
        proxies = np.empty((n_rows, self.n_features_out_), get_real_dtype(batch.values))
        n_folds = self.cv if self.cv and self.cv != "auto" else _count_auto_folds(n_rows)
        folds = make_folds(groups[inlier_indices], learner.rows, int(n_folds))
        if len(folds) < 2:
            return self._transform_rows(batch)
        # The mixture was not fitted to the rows in `unused_indices`, so their proxies
        # require no cross-fitting.
        unused_indices = np.setdiff1d(np.arange(n_rows), inlier_indices[learner.rows])
        if len(unused_indices):
            proxies[unused_indices] = self._transform_rows(batch.take(unused_indices))
        with make_progress_bar(n_rows, "Cross-fitting the proxy", self.verbose) as bar:
            for fold_index, fold in enumerate(folds):
                other_folds = folds[:fold_index] + folds[fold_index + 1 :]
                decoder = learner.make_decoder(np.concatenate(other_folds))
                rows = inlier_indices[fold]
                proxies[rows] = self._compute_learned_proxies(decoder, batch.take(rows))
                bar.update(len(fold))
        return proxies

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the proxy, (n_samples, n_features), of each row or snapshot set."""
        check_is_fitted(self)
        return self._transform(
            check_batch(
                self,
                X,
                reset=False,
                allow_complex=self.complex_input_,
                allow_snapshots=True,
            )
        )

    def _fit_proxy(
        self, X: ArrayLike, y: ArrayLike | None, sample_groups: ArrayLike | None
    ) -> tuple[MeasurementBatch, IntArray | None, MixtureFit | None]:
        """Fit the proxy, and return the validated ``X``, its groups and the mixture fit.

        The groups are None unless the proxy was fitted to signals, codes or masks.
        """
        check_option(self.method, "method", METHODS)
        check_real_number(self.ridge, "ridge")
        if self.cv not in (None, "auto"):
            check_integer_range(self.cv, "cv", 2)
        matrix = check_matrix(self.sensing_matrix, "sensing_matrix")
        self.complex_input_ = is_complex(matrix)
        batch = check_batch(
            self, X, reset=True, allow_complex=self.complex_input_, allow_snapshots=True
        )
        X = batch.values
        check_shapes(X.reshape(-1, X.shape[-1]), None, matrix, None)
        self.method_ = self.method
        self.n_snapshots_ = X.shape[1] if X.ndim == 3 else None
        if self.method in ("lmmse", "correlation") or (
            self.method == "auto" and y is None and matrix is not None and X.ndim == 2
        ):
            self._fit_linear_proxy(matrix)
            return batch, None, None
        if X.ndim == 3 or self.method == "covariance":
            groups, mixture_fit = self._fit_snapshot_proxy(
                batch, y, matrix=matrix, sample_groups=sample_groups
            )
            return batch, groups, mixture_fit
        self.method_ = self.method.replace("auto", "learned")
        if self.method_ == "learned" and _is_class_labels(y, matrix):
            self._fit_sample_coder(convert_to_numeric(batch.values_with_nan, "X"), y)
            return batch, None, None
        y, row_shape = check_signals(self, y, len(X), allow_complex=self.complex_input_)
        groups = group_rows(X, y, sample_groups)
        X = impute_measurements(X, batch.missing, y, matrix)
        mixture_fit = self._fit_learned_proxy(
            X, y, matrix=matrix, groups=groups, row_shape=row_shape
        )
        return batch, groups, mixture_fit

    def _fit_linear_proxy(self, matrix: NDArray | None) -> None:
        if matrix is None:
            raise ValueError(
                f"method={self.method!r} requires a sensing_matrix; got "
                "sensing_matrix=None."
            )
        self.method_ = self.method.replace("auto", "lmmse")
        self.components_ = self._compute_linear_map(matrix)
        self.n_features_out_ = matrix.shape[1]

    def _compute_linear_map(self, matrix: NDArray) -> NDArray:
        """Return the ridge inverse of ``matrix`` for ``"lmmse"``, and else its adjoint."""
        if self.method_ == "lmmse":
            return compute_ridge_inverse(matrix, self.ridge)
        return matrix.conj().T.copy()

    def _fit_snapshot_proxy(
        self,
        batch: MeasurementBatch,
        y: ArrayLike | None,
        *,
        matrix: NDArray | None,
        sample_groups: ArrayLike | None,
    ) -> tuple[IntArray | None, MixtureFit | None]:
        """Fit a joint proxy if possible, and else a proxy of individual snapshots."""
        training = SnapshotTrainingData(batch.reshape_to_snapshots())
        row_shape: Shape = ()
        uses_vamp = self.method == "passing" or (
            self.method == "auto" and self.prior is not None
        )
        if y is not None or matrix is None or uses_vamp or self._requires_mixture:
            if batch.values.ndim == 2:
                y = check_signals(self, y, len(batch.values))[0][:, None]
            training, row_shape = SnapshotTrainingData.from_user_data(
                self, training.batch, y, sample_groups, self.complex_input_
            )
        if not self._requires_mixture:
            joint_proxy = SnapshotProxy.fit(
                training, matrix, uses_vamp=uses_vamp, prior=self.prior
            )
            if joint_proxy is not None:
                self.method_ = "passing" if uses_vamp else "covariance"
                self.prior_ = joint_proxy.prior
                self.joint_ = joint_proxy
                self.n_features_out_ = joint_proxy.sensing.n_atoms
                return None if y is None else np.arange(len(batch.values)), None
        if uses_vamp or self.method == "covariance":
            raise ValueError(
                f"method={self.method!r} with snapshots requires a sensing_matrix that "
                "maps y to X, or enough training signals y to estimate the matrix; got "
                f"{_describe_matrix(matrix)} and X of shape {batch.values.shape}."
            )
        X, _, missing_mask = training.batch.reshape_to_rows()
        n_snapshots = training.batch.values.shape[1]
        if training.signals is None:
            assert training.masks is not None  # from_user_data sets signals or masks
            y = 1.0 * training.masks.repeat(n_snapshots, axis=0)
        else:
            y = training.signals.reshape(len(X), -1)
        self.method_ = "learned"
        groups = np.repeat(np.asarray(training.groups), n_snapshots)
        mixture_fit = self._fit_learned_proxy(
            impute_measurements(X, missing_mask, y, matrix),
            y,
            matrix=matrix,
            groups=groups,
            row_shape=row_shape,
        )
        return groups, mixture_fit

    def _fit_sample_coder(self, X: NDArray, y: ArrayLike | None) -> None:
        """Fit kernel ridge coding to the samples ``X`` with the class labels ``y``."""
        if self.complex_input_:
            raise ValueError(
                "X and sensing_matrix must be real when y contains class labels; got a "
                "complex sensing_matrix."
            )
        _, labels = check_labels(self, y, len(X))
        self.method_ = "samples"
        self.atom_indices_ = select_atom_indices(labels)
        samples = X[self.atom_indices_]
        settings = select_kernel_settings(samples, labels[self.atom_indices_], ridge=None)
        self.coder_ = SampleCoder.fit(samples, settings)
        self.n_features_out_ = len(samples)

    def _fit_learned_proxy(
        self,
        X: NDArray,
        y: NDArray,
        *,
        matrix: NDArray | None,
        groups: IntArray,
        row_shape: Shape,
    ) -> MixtureFit | None:
        """Fit ``mixture_``, ``passing_`` or both. Return None if there is no mixture."""
        rng = make_rng(self.random_state)
        self.n_features_out_ = y.shape[1]
        if self.complex_input_:
            X = X + 0j
        y_scale = compute_rms(y)
        if matrix is not None and matrix.shape[1] != y.shape[1]:
            matrix = None  # y contains coefficients in an unknown dictionary
        inliers = analyze_training_data(X, y, matrix)
        if len(inliers.indices) < len(X):
            X = X[inliers.indices]
            y = y[inliers.indices]
            groups = groups[inliers.indices]

        # `signals` is the mixture's regression target: y, or the estimated amplitudes if y
        # contains support masks.
        signals = y
        initial_matrix = inliers.matrix
        is_matrix_fixed = False
        if is_mask(y):
            matrix, is_matrix_fixed = infer_matrix_from_masks(X, y != 0, matrix)
            inferred = infer_signals_from_masks(X / compute_rms(X), y != 0, matrix, rng)
            if inferred is not None:
                signals, matrix = inferred
                gain = y_scale / compute_rms(signals)
                signals = signals * gain
                matrix = matrix * (compute_rms(X) / gain)
            if matrix is not None:
                initial_matrix = matrix
        elif matrix is not None:
            matrix = inliers.matrix

        vamp_proxy = None
        if not self._requires_mixture:
            vamp_proxy = fit_vamp_proxy(
                X,
                y,
                inliers=inliers,
                initial_matrix=initial_matrix,
                is_matrix_fixed=is_matrix_fixed,
            )
        if vamp_proxy and self.prior is not None:
            vamp_proxy.prior = fit_solver_prior(
                self.prior,
                X,
                y,
                measurement_model=vamp_proxy.sensing,
                get_codes=partial(compute_training_codes, vamp_proxy.sensing, y, False),
                groups=groups,
                row_shape=row_shape,
            )
        elif not vamp_proxy and self.method == "passing":
            raise ValueError(
                "method='passing' requires a sensing_matrix that maps y to X, or enough "
                f"training samples to estimate the matrix; got X of shape {X.shape} and y "
                f"of shape {y.shape}, from which no matrix could be estimated."
            )

        if self.method != "passing":
            # Cluster sqrt(abs(y)), so that large amplitudes do not dominate the distances.
            features = np.sqrt(np.abs(cast_to_precision(y / y_scale, X.dtype)))
            learner = MixtureLearner(
                X, signals, groups, matrix, None, rng, 2 * X.shape[1], features
            )
            # Disable per-row rescaling, so that the mixture can be exported.
            learner.max_energy = np.inf
            learner.search(self.n_components, self.verbose)
            if vamp_proxy and learner.validation_decoder:
                vamp_proxy = select_vamp_proxy(vamp_proxy, learner, y, rng)
            elif matrix is None or not is_sparse(y):
                vamp_proxy = None
        self.passing_: VAMPProxy | None = vamp_proxy
        self.mixture_: MixtureDecoder | None = None
        if vamp_proxy:
            self.method_ = "passing"
            self.prior_ = vamp_proxy.prior
            if (
                self.method == "passing"
                or is_mask(y)
                or not needs_mixture_fallback(vamp_proxy, learner, y, rng)
            ):
                return None
        self.mixture_ = learner.make_decoder(learner.rows)
        self.n_components_ = len(self.mixture_.regressions.axes)
        return MixtureFit(learner, inliers.indices)

    def _transform(self, batch: MeasurementBatch) -> FloatArray:
        """Return the proxies of a validated batch of rows or snapshot sets."""
        if hasattr(self, "joint_"):
            return self.joint_.predict(batch.reshape_to_snapshots())
        if getattr(self, "n_snapshots_", None):
            batch = batch.reshape_to_snapshots()
        return compute_snapshot_proxies(self._transform_rows, batch)

    def _transform_rows(self, batch: MeasurementBatch) -> FloatArray:
        X = batch.values
        proxies = np.empty((len(X), self.n_features_out_), get_real_dtype(X))
        with make_progress_bar(len(X), "Proxy", self.verbose) as bar:
            for rows in generate_row_slices(len(X), self.n_features_out_, 2**22):
                chunk = batch.take(rows)
                if self.method_ in ("learned", "passing"):
                    proxies[rows] = self._compute_learned_proxies(self.mixture_, chunk)
                elif self.method_ == "samples":
                    # convert_to_numeric raises on missing values, which the kernel does not
                    # support.
                    complete_rows = convert_to_numeric(chunk.values_with_nan, "X")
                    proxies[rows] = self.coder_.transform(complete_rows)
                else:
                    proxies[rows] = self._compute_linear_proxies(chunk)
                bar.update(rows.stop - rows.start)
        return proxies

    def _compute_linear_proxies(self, batch: MeasurementBatch) -> FloatArray:
        X = batch.values
        proxies = X @ cast_to_precision(self.components_, X.dtype).T
        # Missing entries of X are zero, so they do not contribute to the "correlation"
        # proxy. "lmmse" requires a separate inverse for each distinct missing-value mask.
        if batch.missing is not None and self.method_ == "lmmse":
            matrix = np.asarray(check_matrix(self.sensing_matrix, "sensing_matrix"))
            for rows, missing_mask in group_by_pattern(batch.missing):
                if missing_mask.any() and not missing_mask.all():
                    linear_map = self._compute_linear_map(matrix[~missing_mask])
                    proxies[rows] = X[rows][:, ~missing_mask] @ linear_map.T
        return np.abs(proxies) if self.complex_input_ else proxies

    def _compute_learned_proxies(
        self, mixture: MixtureDecoder | None, batch: MeasurementBatch
    ) -> FloatArray:
        """Return the proxies of ``mixture``, or of ``passing_`` with those as fallback."""
        proxies = None
        if mixture is not None:
            proxies = convert_to_real_proxies(
                mixture.predict(batch.values, missing=batch.missing).signals
            )
        if self.method_ == "passing" and self.passing_ is not None:
            proxies = self.passing_.predict_batch(batch, fallback=proxies)
        assert proxies is not None
        # Set `proxies` to zero in rows whose measurements are all zero or missing.
        return proxies * batch.observed[:, None]

    @property
    def _requires_mixture(self) -> bool:
        """Whether ``method`` or ``n_components`` rules out every proxy but the mixture."""
        return self.method == "learned" or (
            self.method == "auto" and self.n_components is not None
        )

    @property
    def _n_features_out(self) -> int:
        return self.n_features_out_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_supervised = self.method in ("learned", "passing")
        tags.target_tags.required = self.sensing_matrix is None or is_supervised
        # If sensing_matrix is None, y may contain class labels, in which case X must have
        # no NaN.
        tags.input_tags.allow_nan = self.sensing_matrix is not None
        return tags


def _count_auto_folds(n_rows: int) -> int:
    """Return the number of folds for ``cv="auto"``."""
    return int(np.clip(2000 // n_rows, 5, 20))


def _describe_matrix(matrix: NDArray | None) -> str:
    """Return the description of ``sensing_matrix`` for an error message."""
    if matrix is None:
        return "sensing_matrix=None"
    return f"a sensing_matrix of shape {matrix.shape}"


def _add_noise_to_random_rows(
    batch: MeasurementBatch, rng: np.random.Generator
) -> MeasurementBatch:
    """Return a copy of ``batch`` with noise added to ``NOISY_ROW_FRACTION`` of its rows."""
    X = batch.values.copy()
    flat_view = X.reshape(len(X), -1)
    noisy_indices = rng.permutation(len(X))[: int(NOISY_ROW_FRACTION * len(X))]
    flat_view[noisy_indices] = add_random_noise(flat_view[noisy_indices], rng)
    return batch._replace(values=X if batch.missing is None else X * ~batch.missing)


def _is_class_labels(y: ArrayLike | None, matrix: NDArray | None) -> bool:
    """Return whether ``y`` holds class labels, as opposed to signals with one feature."""
    values = np.asarray(y)
    if values.ndim != 1 or (matrix is not None and matrix.shape[1] == 1):
        return False
    if values.dtype.kind in "fc" and not (np.isreal(values) & np.isfinite(values)).all():
        return False
    return type_of_target(values, "y") in ("binary", "multiclass")
