"""The convolutional support estimator network (CSEN)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import compute_rms, generate_row_slices, get_real_dtype, is_complex
from skcsen._base.callbacks import compute_fitted_attributes
from skcsen._base.fitting import Seed, draw_seed, make_fit_atomic, make_rng
from skcsen._base.grid import resolve_grid
from skcsen._base.holdout import has_lower_loss, split_validation_rows
from skcsen._base.progress import make_progress_bar
from skcsen._base.rows import MeasurementBatch
from skcsen._base.saving import BaseTransformer, define_estimator
from skcsen._base.snapshots import compute_snapshot_rms, group_snapshot_samples
from skcsen._base.supports import compute_support_masks, make_group_labels
from skcsen._base.types import BoolArray, FloatArray, Shape
from skcsen._base.validation import check_batch, check_option, check_real_number
from skcsen._networks.network import (
    MAX_VALIDATION_ROWS,
    PAPER_ARCHITECTURES,
    BatchSource,
    NetworkState,
    TrainingPairs,
    TrainingResult,
    check_architecture,
    check_schedule,
)
from skcsen.metrics import support_f1_score
from skcsen.operators._adapter import check_matrix
from skcsen.proxy import ProxyTransformer
from skcsen.proxy._selection import is_proxy_input
from skcsen.support._base import SupportEstimator
from skcsen.support._threshold import find_best_threshold

if TYPE_CHECKING:
    import keras

#: With ``max_iter=None``, the target value of ``n_epochs * n_training_rows * n_atoms``.
ATOM_BUDGET = 2e8
#: The maximum number of epochs with ``max_iter=None``.
MAX_EPOCHS = 40


@define_estimator
class CSENSupportEstimator(BaseTransformer, SupportEstimator):
    """Estimate which atoms of a signal are non-zero, with a convolutional network.

    The network maps a proxy (a coarse estimate of the signal) to probabilities ``p``, one
    per atom. With ``v`` the signal's support mask, training minimises the mean over
    training rows of::

        sum_i loss(p[i], v[i]) + group_penalty * sum_g norm(p[g])

    ``X`` is treated as proxies if ``sensing_matrix`` is ``None`` and each column of ``X``
    is correlated with the same column of ``y``. Otherwise ``X`` is treated as measurements,
    and a :class:`ProxyTransformer` is fitted first.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        Passed to the inner :class:`ProxyTransformer`. Required for complex measurements.
    architecture : str or callable, default="compact"
        ``"compact"`` is a small U-Net that corrects the thresholded proxy, and is selected
        only if it outperforms the thresholded proxy on the validation set. ``"csen1"``,
        ``"csen2"`` and ``"reconnet"`` are the paper's networks. ``"osen1"`` and ``"osen2"``
        have operational layers. ``"slim"`` adds two convolutions with few channels to a
        leaky ReLU of its input. A callable takes the input shape ``(*grid_shape, 1)`` and
        returns a Keras model with one output per atom: log-odds, or probabilities if its
        last activation is a sigmoid.
    grid_shape : int or tuple of int, default=None
        The 1-D or 2-D layout of the atoms. ``None`` uses the shape of the images in ``y``,
        or infers the layout from the training supports if the rows of ``y`` are flat.
    loss : {"cross_entropy", "squared_error"}, default="cross_entropy"
        Cross-entropy gives calibrated probabilities. Squared error is the paper's loss;
        with it, the output activation of the paper's three networks is a ReLU clipped to 1.
    groups : int or array-like of shape (n_features,), default=None
        The length of consecutive groups of atoms, or each atom's group label.
    group_penalty : float, default=0.0
        The weight of the group-sparsity penalty.
    threshold : float, default=None
        An atom is predicted as active if its probability exceeds this value. ``None``
        selects the value that maximises the mean F1 score on the validation set.
    n_nonzero_coefs : int, default=None
        If set, only this many of the largest coefficients in each row of ``y`` are active,
        and at most this many atoms are predicted. Use it for approximately sparse signals.
    max_iter : int, default=None
        The maximum number of epochs. ``None`` is 40 for a small training set, and decreases
        towards 1 as the training set grows.
    batch_size : int, default=None
        The number of rows per gradient step. ``None`` is 32, or fewer on grids of over
        1,024 atoms.
    learning_rate : float, default=5e-3
        The peak learning rate of Adam.
    learning_rate_schedule : {"cosine", "constant"}, default="cosine"
        ``"cosine"`` warms up, then decays to zero at ``max_iter``.
    validation_fraction : float, default=None
        The fraction of rows held out to select the epoch and the threshold. ``None`` is one
        fifth, up to 4,000 rows. With 0, the weights of the last epoch are used, and the
        threshold is selected on training rows.
    n_iter_no_change : int or None, default=10
        Stop after this many epochs without a decrease of the validation loss.
    random_state : int, RandomState, Generator or None, default=None
        The seed of the validation split, the initial weights and the shuffling.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long computations in a
        terminal or notebook.

    Attributes
    ----------
    grid_shape_ : tuple of int
        The layout of the atoms.
    weights_ : list of ndarray
        The network's weights at ``best_epoch_``.
    threshold_ : float
        The probability threshold of :meth:`predict`.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"``, per atom, after each epoch.
    n_iter_ : int
        The number of epochs that were run.
    best_epoch_ : int
        The selected epoch, counted from 1, or 0 if none improved on the initial weights.
    proxy_ : ProxyTransformer or None
        The inner transformer, if ``X`` holds measurements.
    target_names_in_ : ndarray of shape (n_features,)
        The column names of ``y``, which are also the output column names. Defined only when
        ``y`` is a data frame whose column names are all strings.

    References
    ----------
    Yamac, Ahishali, Kiranyaz and Gabbouj (2023), "Convolutional sparse support estimator
    network (CSEN): from energy-efficient support estimation to learning-aided compressive
    sensing", referred to above as "the paper".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, CSENSupportEstimator
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(600, 64, random_state=0)
    >>> X = CompressiveSensor(measurement_rate=0.5, random_state=0).fit_transform(y)
    >>> csen = CSENSupportEstimator(max_iter=5, random_state=0).fit(X[:500], y[:500])
    >>> csen.grid_shape_
    (64,)
    >>> csen.score(X[500:], y[500:]) > 0.7
    True
    """

    sensing_matrix: ArrayLike | None = None
    _: KW_ONLY
    architecture: str | Callable[[Shape], "keras.Model"] = "compact"
    grid_shape: int | tuple[int, ...] | None = None
    loss: str = "cross_entropy"
    groups: int | ArrayLike | None = None
    group_penalty: float = 0.0
    threshold: float | None = None
    n_nonzero_coefs: int | None = None
    max_iter: int | None = None
    batch_size: int | None = None
    learning_rate: float = 5e-3
    learning_rate_schedule: str = "cosine"
    validation_fraction: float | None = None
    n_iter_no_change: int | None = 10
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: ArrayLike, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Train the network.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples, n_measurements)
            Proxies or measurements, in which NaN and masked entries are missing; or
            :doc:`snapshots </radio>` of shape (n_samples, n_snapshots, n_measurements).
        y : array-like of shape (n_samples, n_features) or (n_samples, height, width)
            Sparse signals, codes or masks: non-zero means active. For snapshots, ``y`` may
            also have a snapshot axis.
        sample_groups : array-like of shape (n_samples,), default=None
            Group labels, such as patient identifiers. The validation split does not
            separate rows of one group, or rows that measure the same signal.
        """
        check_architecture(self.architecture)
        check_option(self.loss, "loss", ("cross_entropy", "squared_error"))
        check_real_number(self.group_penalty, "group_penalty")
        if self.group_penalty and self.groups is None:
            raise ValueError(
                f"group_penalty={self.group_penalty} requires groups; got groups=None."
            )
        if self.threshold is not None:
            check_real_number(self.threshold, "threshold", 0, 1)
        matrix = check_matrix(self.sensing_matrix, "sensing_matrix")
        batch = check_batch(
            self, X, reset=True, allow_complex=is_complex(matrix), allow_snapshots=True
        )
        X = batch.values
        column_names = list(getattr(y, "columns", ()))
        if column_names and all(isinstance(name, str) for name in column_names):
            self.target_names_in_ = np.array(column_names, dtype=object)
        y, row_shape, targets = self._check_targets(y, X)
        n_atoms = y.shape[1]
        self.flat_output_ = not row_shape
        masks = compute_support_masks(y, self.n_nonzero_coefs)
        self.grid_shape_ = resolve_grid(self.grid_shape, row_shape, masks)
        atom_groups = ()
        if self.groups is not None:
            atom_groups = tuple(make_group_labels(self.groups, n_atoms).tolist())
        rng = make_rng(self.random_state)
        row_groups = group_snapshot_samples(X, targets, sample_groups)
        validation_indices, train_indices = split_validation_rows(
            row_groups, rng, self.validation_fraction, max_count=MAX_VALIDATION_ROWS
        )
        n_epochs = np.ceil(ATOM_BUDGET / (len(train_indices) * n_atoms))
        schedule = check_schedule(self, min(n_epochs, MAX_EPOCHS))

        from skcsen._networks.architectures import build_model, initialize_from_data
        from skcsen._networks.losses import SupportLoss
        from skcsen._networks.training import train_network

        self.rectified_ = (
            self.loss == "squared_error" and self.architecture in PAPER_ARCHITECTURES
        )
        network = NetworkState(self.architecture, self.grid_shape_)
        model = build_model(network, rng)

        self.proxy_ = None
        if matrix is not None or X.ndim == 3 or not is_proxy_input(X, masks):
            proxy_transformer = ProxyTransformer(
                matrix, random_state=draw_seed(rng), verbose=self.verbose
            )
            self.proxy_ = proxy_transformer.set_output(transform="default")
            X = self.proxy_.fit_transform(
                batch.values_with_nan, targets, sample_groups=row_groups
            )
        self.proxy_unit_ = compute_rms(X)
        inputs = self._scale_proxies(X)
        train_inputs = inputs[train_indices]
        train_masks = masks[train_indices]
        train_pairs = (train_inputs, train_masks)
        validation_pairs = (inputs[validation_indices], masks[validation_indices])
        del X, y, batch, targets, inputs

        initialize_from_data(
            model,
            proxies=train_inputs,
            masks=train_masks,
            rectified=self.rectified_,
            rng=rng,
        )
        initial_network = replace(network, weights=list(map(np.array, model.get_weights())))
        loss = SupportLoss(self.loss, self.rectified_, self.group_penalty, atom_groups)
        batches = BatchSource.from_arrays(train_pairs, self.batch_size, rng)
        finish_fit = partial(
            type(self)._finish_fit,
            initial_network=initial_network,
            train_pairs=train_pairs,
            validation_pairs=validation_pairs,
        )
        result = train_network(
            network,
            initial_model=model,
            loss=loss,
            batches=batches,
            validation=validation_pairs,
            schedule=schedule,
            rng=rng,
            verbose=self.verbose,
            get_attributes=partial(compute_fitted_attributes, self, finish_fit),
        )
        finish_fit(self, outcome=result)
        return self

    def _finish_fit(
        self,
        *,
        outcome: TrainingResult,
        initial_network: NetworkState,
        train_pairs: TrainingPairs,
        validation_pairs: TrainingPairs,
    ) -> None:
        """Select the trained network or ``initial_network``, and set ``threshold_``."""
        self.network_, self.best_epoch_, self.history_ = outcome
        self.n_iter_ = len(self.history_["loss"])

        validation_inputs, validation_masks = validation_pairs
        validation_count = len(validation_inputs)
        train_inputs = train_pairs[0][:MAX_VALIDATION_ROWS]
        train_masks = train_pairs[1][:MAX_VALIDATION_ROWS]
        self.threshold_, scores = self._evaluate_network(
            self.network_,
            inputs=validation_inputs if validation_count else train_inputs,
            masks=validation_masks if validation_count else train_masks,
        )
        if validation_count and self.architecture == "compact" and not self.group_penalty:
            # initial_network only thresholds the proxy and cannot overfit, so training
            # rows are included when selecting its threshold.
            initial_threshold, initial_scores = self._evaluate_network(
                initial_network,
                inputs=np.concatenate([validation_inputs, train_inputs]),
                masks=np.concatenate([validation_masks, train_masks]),
            )
            if not has_lower_loss(-scores, -initial_scores[:validation_count], n_errors=2):
                self.network_ = initial_network
                self.best_epoch_ = 0
                self.threshold_ = initial_threshold
        if self.threshold is not None:
            self.threshold_ = float(self.threshold)

    def _predict_atom_probabilities(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        allow_complex = self.proxy_ is not None and self.proxy_.complex_input_
        batch = check_batch(
            self, X, reset=False, allow_complex=allow_complex, allow_snapshots=True
        )
        X = batch.values
        probabilities = np.empty((len(X), self._n_features_out), get_real_dtype(X))
        with make_progress_bar(len(X), "Estimating supports", self.verbose) as progress_bar:
            for rows in generate_row_slices(len(X), self._n_features_out, 2**22):
                chunk = batch.take(rows)
                if self.proxy_ is None:
                    proxies = compute_snapshot_rms(chunk.values)
                else:
                    proxies = self.proxy_._transform(chunk)
                probabilities[rows] = self._compute_probabilities(
                    self.network_, self._scale_proxies(proxies)
                )
                progress_bar.update(len(proxies))
        return probabilities

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the probability, (n_samples, n_features), that each atom is active."""
        return self._predict_atom_probabilities(X)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray:
        """Return the output column names: those of ``y`` in :meth:`fit`, if it had names.

        Otherwise they are ``"csensupportestimator0"`` and so on. ``input_features`` is only
        validated against ``feature_names_in_``.
        """
        default_names = super().get_feature_names_out(input_features)
        return getattr(self, "target_names_in_", default_names).copy()

    @property
    def weights_(self) -> list[NDArray]:
        """The network's weights."""
        return self.network_.weights

    def _scale_proxies(self, proxies: FloatArray) -> FloatArray:
        """Return float32 network inputs: ``proxies`` divided by their training RMS."""
        return (proxies / self.proxy_unit_).astype(np.float32, copy=False)

    def _compute_probabilities(
        self, network: NetworkState, inputs: FloatArray
    ) -> FloatArray:
        outputs = network.run(inputs)
        probabilities = outputs.clip(0, 1) if self.rectified_ else expit(outputs)
        # An all-zero row of inputs has an empty support, regardless of the learned biases.
        probabilities[~MeasurementBatch(inputs).observed] = 0
        return probabilities

    def _apply_threshold(self, probabilities: FloatArray, threshold: float) -> BoolArray:
        masks = super()._apply_threshold(probabilities, threshold)
        if self.n_nonzero_coefs is not None:
            masks &= compute_support_masks(probabilities, self.n_nonzero_coefs)
        return masks

    def _evaluate_network(
        self, network: NetworkState, inputs: FloatArray, masks: BoolArray
    ) -> tuple[float, FloatArray]:
        """Return the best threshold for ``network``, and each row's F1 score at it."""
        probabilities = self._compute_probabilities(network, inputs)
        # If n_nonzero_coefs is set, zero all but the n_nonzero_coefs largest
        # `probabilities` in each row.
        probabilities *= self._apply_threshold(probabilities, 0)
        threshold = find_best_threshold(probabilities, masks)
        scores = support_f1_score(masks, probabilities > threshold, average=False)
        return threshold, np.asarray(scores)

    @property
    def _n_features_out(self) -> int:
        return int(np.prod(self.grid_shape_))
