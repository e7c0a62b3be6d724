"""Learned approximate message passing (LAMP)."""

from collections.abc import Collection
from dataclasses import KW_ONLY
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    compute_rms,
    convert_to_real_matrix,
    is_complex,
)
from skcsen._base.callbacks import compute_fitted_attributes
from skcsen._base.fitting import Seed, make_rng
from skcsen._base.holdout import split_validation_rows
from skcsen._base.linear import compute_ridge_inverse
from skcsen._base.missing import (
    MissingIndices,
    compute_measurement_directions,
    project_out_directions,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.types import BoolArray, IntArray, MatrixLike
from skcsen._base.validation import check_integer_range, check_memory_limit
from skcsen._networks.network import (
    MAX_VALIDATION_ROWS,
    BatchSource,
    NetworkState,
    TrainingResult,
    check_schedule,
)
from skcsen._solvers.codes import compute_training_codes
from skcsen._solvers.lamp import apply_lamp_layers
from skcsen.recovery._base import BaseRecovery
from skcsen.support._threshold import find_best_threshold

#: With ``max_iter=None``, the number of training rows per layer, summed over epochs.
ROW_BUDGET = 200_000
#: With ``max_iter=None``, the maximum number of epochs for one layer.
MAX_EPOCHS = 10
#: The number of forward passes that impute a row's missing measurements.
IMPUTATION_PASS_COUNT = 12


@define_estimator
class LAMPRecovery(BaseRecovery):
    """Recover sparse signals with a few unrolled AMP iterations, trained as a network.

    With ``A`` the effective matrix, of shape (n_measurements, n_atoms), each layer updates
    a code ``c`` and a residual ``v``::

        c = gain * soft_threshold(c + B @ v, threshold * rms(v))
        v = x - A @ c + gain * count_nonzero(c) / n_measurements * v

    Layers are added one at a time. After each addition, ``B``, ``threshold`` and ``gain``
    of all layers are trained to minimise the squared error of the codes. Only ``fit`` uses
    Keras.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    n_layers : int, default=4
        The number of layers.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    positive : bool, default=False
        Whether to constrain the coefficients to be real and non-negative.
    max_iter : int, default=None
        The maximum number of epochs for each layer. ``None`` is 10 for a small training
        set, and fewer for a large one.
    batch_size : int, default=128
        The number of rows in each gradient step.
    learning_rate : float, default=1e-2
        The peak learning rate of Adam.
    learning_rate_schedule : {"cosine", "constant"}, default="cosine"
        ``"cosine"`` warms up, then decays to zero at ``max_iter``.
    validation_fraction : float, default=None
        The fraction of rows that are held out for early stopping and to select
        ``threshold_``. ``None`` is one fifth, up to 4,000 rows.
    n_iter_no_change : int or None, default=3
        Add the next layer after this many epochs without a lower validation loss.
    n_jobs : int, default=None
        The number of threads in prediction; -1 uses all processors.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the validation split and the shuffling.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    filters_ : ndarray of shape (n_layers, n_measurements, n_atoms)
        Each layer's ``B``, transposed, for unit-norm atoms. For complex atoms, the last two
        axes are twice as long.
    shrinkers_ : ndarray of shape (n_layers, 2)
        The logarithms of each layer's threshold and gain.
    threshold_ : float
        The magnitude above which :meth:`predict_support` reports a coefficient as active.
        It maximises the F1 score on the validation set.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"`` after each epoch, concatenated over the layers.
    n_iter_ : int
        The total number of epochs.

    References
    ----------
    Borgerding, Schniter and Rangan (2017), "AMP-inspired deep networks for sparse linear
    inverse problems".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, LAMPRecovery
    >>> from skcsen.datasets import make_sparse_signals
    >>> y = make_sparse_signals(1100, 64, n_nonzero_coefs=4, random_state=0)
    >>> sensor = CompressiveSensor(measurement_rate=0.5, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> solver = LAMPRecovery(sensor.components_, random_state=0).fit(X[:1000], y[:1000])
    >>> solver.score(X[1000:], y[1000:]) > 0.9
    True
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    n_layers: int = 4
    real: bool = False
    positive: bool = False
    max_iter: int | None = None
    batch_size: int | None = 128
    learning_rate: float = 1e-2
    learning_rate_schedule: str = "cosine"
    validation_fraction: float | None = None
    n_iter_no_change: int | None = 3
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    _needs_signals = True

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        assert groups is not None  # guaranteed by _needs_signals=True
        rng = make_rng(self.random_state)
        validation_indices, train_indices = split_validation_rows(
            groups, rng, self.validation_fraction, MAX_VALIDATION_ROWS
        )
        schedule = check_schedule(self, min(ROW_BUDGET / len(train_indices), MAX_EPOCHS))
        check_integer_range(self.n_layers, "n_layers")
        self.unit_ = compute_rms(self.sensing_.prepare_rows(X))
        self.positive_ = bool(self.positive)
        coordinates, atoms = self._make_real_problem()
        n, m = atoms.shape
        check_memory_limit(
            "The layer weights and optimiser state", (3 * self.n_layers, m, n)
        )
        codes = compute_training_codes(self.sensing_, y, self.positive)
        assert codes is not None
        inputs = coordinates.transform(self.sensing_.prepare_rows(X)).astype(np.float32)
        targets = coordinates.transform(
            codes * cast_to_precision(self.sensing_.norms, codes.dtype)
        )
        batches = BatchSource.from_arrays(
            (inputs[train_indices], targets[train_indices]), self.batch_size, rng
        )

        from skcsen._networks.architectures import build_model
        from skcsen._networks.losses import compute_squared_error
        from skcsen._networks.training import train_network

        n_parts = 1 + coordinates.is_split
        network = NetworkState("lamp", (self.n_layers, m, n, n_parts, self.positive_))
        model = build_model(network, rng)
        # The first layer is initialised as AMP: trace(B @ A) = n makes the filter unbiased,
        # and the threshold grows with log(n / m).
        initial_filter = compute_ridge_inverse(atoms.T, 0.1).T
        initial_filter *= n / (np.sum(initial_filter.T * atoms) or 1)
        filters = np.tile(initial_filter, (self.n_layers, 1, 1))
        shrinkers = np.zeros((self.n_layers, 2))
        shrinkers[:, 0] = np.log(1 + 0.3 * np.log(max(n / m, 1)))
        validation_pairs = (inputs[validation_indices], targets[validation_indices])
        threshold_indices = validation_indices if len(validation_indices) else train_indices
        threshold_indices = threshold_indices[:MAX_VALIDATION_ROWS]
        layer_results: list[TrainingResult] = []
        finish_fit = partial(
            type(self)._finish_fit,
            X=X[threshold_indices],
            supports=codes[threshold_indices] != 0,
            code_scale=compute_rms(codes),
        )

        def get_attributes(outcome: TrainingResult) -> dict[str, object]:
            return compute_fitted_attributes(
                self, finish_fit, layer_results=[*layer_results, outcome]
            )

        # The one-hot output_weights selects the layer whose codes the model returns.
        for layer_index, output_weights in enumerate(np.eye(self.n_layers)):
            if layer_index:  # initialise the layer from layer_index - 1
                filters[layer_index] = filters[layer_index - 1]
                shrinkers[layer_index] = shrinkers[layer_index - 1]
            model.set_weights([filters, shrinkers, atoms, output_weights])
            result = train_network(
                network,
                initial_model=model,
                loss=compute_squared_error,
                batches=batches,
                validation=validation_pairs,
                schedule=schedule,
                rng=rng,
                verbose=self.verbose,
                get_attributes=get_attributes,
            )
            filters, shrinkers, *_ = result.network.weights
            layer_results.append(result)
        finish_fit(self, layer_results=layer_results)

    def _finish_fit(
        self,
        *,
        layer_results: list[TrainingResult],
        X: NDArray,
        supports: BoolArray,
        code_scale: float,
    ) -> None:
        """Store the layers trained so far, and fit ``threshold_`` to ``supports``."""
        filters, shrinkers, *_ = layer_results[-1].network.weights
        self.filters_ = filters[: len(layer_results)]
        self.shrinkers_ = shrinkers[: len(layer_results)]
        self.history_ = {
            name: np.concatenate([result.history[name] for result in layer_results])
            for name in layer_results[-1].history
        }
        self.n_iter_ = len(self.history_["loss"])

        # _solve requires threshold_ to be set
        self.threshold_ = 0.0
        magnitudes = np.abs(self._solve(MeasurementBatch(X), ["codes"]).codes)
        # Map `magnitudes` to [0, 1] for find_best_threshold, and then invert the mapping.
        fraction = find_best_threshold(magnitudes / (magnitudes + code_scale), supports)
        self.threshold_ = code_scale * fraction / (1 - fraction)

    def _make_real_problem(self) -> tuple[CoordinateTransform, NDArray]:
        """Return the real coordinates of measurements and codes, and the atoms in them."""
        atoms = self.sensing_.atoms
        is_split = is_complex(atoms)
        real_atoms = convert_to_real_matrix(atoms.T).T if is_split else atoms
        return CoordinateTransform(self.unit_, is_split), real_atoms

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        coordinates, atoms = self._make_real_problem()
        weights = [
            cast_to_precision(array, dtype)
            for array in (atoms, self.filters_, self.shrinkers_)
        ]
        n_parts = 1 + coordinates.is_split

        def apply_layers(rows: NDArray) -> NDArray:
            codes = apply_lamp_layers(
                coordinates.transform(rows),
                weights,
                n_parts=n_parts,
                positive=self.positive_,
                xp=np,
            )[-1]
            return coordinates.inverse_transform(np.asarray(codes))

        def impute_missing_values(rows: NDArray, missing: BoolArray) -> NDArray:
            """Impute with the network's predictions, as the filters need complete rows."""
            model_coordinates = self.sensing_.coordinates
            missing_indices = MissingIndices.from_mask(missing, model_coordinates.is_split)
            missing_directions = missing_indices.select_directions(
                compute_measurement_directions(model_coordinates, missing.shape[1])
            )
            imputed = project_out_directions(rows, missing_directions)
            for _ in range(IMPUTATION_PASS_COUNT):
                predicted = (apply_layers(imputed) @ self.sensing_.atoms).astype(rows.dtype)
                residuals = project_out_directions(rows - predicted, missing_directions)
                imputed = predicted + residuals
            return imputed

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            rows = self.sensing_.prepare_rows(batch.values)
            if batch.missing is not None:
                rows = impute_missing_values(rows, batch.missing)
            codes = apply_layers(rows) / self.sensing_.norms
            return SolverResult(codes, supports=np.abs(codes) > self.threshold_)

        return BatchSolver(
            solve_batch,
            cost=2.0 * self.filters_.size,
            width=self.sensing_.n_atoms,
            supports_missing=True,
        )
