"""A sensing matrix that is trained jointly with its decoder."""

import math
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import cast_to_precision
from skcsen._base.fitting import Seed, make_fit_atomic
from skcsen._base.grid import has_channels, resolve_signal_grid
from skcsen._base.image_set import check_ragged_images
from skcsen._base.saving import BaseTransformer, SerializableEstimator, define_estimator
from skcsen._base.types import Shape
from skcsen._base.validation import (
    check_integer_range,
    check_option,
    check_optional_parameters,
    check_real_number,
    check_rows,
    check_shape,
    convert_to_array,
    convert_to_numeric,
    flatten_rows,
)
from skcsen._networks.network import (
    check_deadline,
    count_training_steps,
    initialize_training_state,
)
from skcsen._solvers.noise_floor import put_back
from skcsen._unrolled.blocks import MAX_PIXELS, compute_matrix_gain
from skcsen._unrolled.learning import TrainingBudget
from skcsen._unrolled.matrices import ENTRY_KINDS
from skcsen.operators import BlockOperator
from skcsen.recovery._mixture import MixtureRecovery
from skcsen.recovery._sensor_training import train_image_sensor, train_row_sensor
from skcsen.sensing._sensor import count_measurements


@define_estimator
class LearnedSensor(BaseTransformer, SerializableEstimator):
    """A sensing matrix that is trained jointly with its decoder.

    Training minimises the error of ``decoder(signals @ components_.T + noise)`` over the
    matrix and the decoder. For image blocks, the decoder is the unrolled network of
    :class:`PlugAndPlayRecovery`, which accepts images of any size. For rows, it is the
    Wiener estimate plus a dense network, corrected by local networks, and blended with a
    Gaussian mixture's estimate by a weight that is selected on a validation set.

    Parameters
    ----------
    measurement_rate : float, default=0.25
        Measurements per feature of a block, in (0, 1]. The number of measurements is
        rounded down, and is at least 1.
    n_measurements : int, default=None
        The number of measurements of a block. It overrides ``measurement_rate``.
    block_shape : int or tuple of int, default=None
        The side length or the shape of a block, in images or along rows; each colour
        channel has its own blocks. With ``None``, each whole signal is one block. A block
        has at most 4,096 features.
    signal_shape : int or tuple of int, default=None
        The shape of one signal, if the rows are flattened. ``None`` infers it from them.
    entries : {"real", "signs", "binary"}, default="real"
        The allowed matrix entries. ``"real"``: any values, with columns of unit norm on
        average, as in :class:`CompressiveSensor`. ``"signs"``: -1 and 1. ``"binary"``: 0
        and 1.
    noise_variance : float, default=None
        The variance of the white noise that the hardware will add to each measurement.
        ``None`` is noiseless.
    max_iter : int, default=None
        The number of gradient steps. ``None`` increases with the size of the training set,
        up to about twenty minutes on two cores, and is 0 for fewer than 500 rows or two
        images of 256x256 pixels.
    max_time : float, default=None
        The maximum training time in seconds. The learning rate schedule is then a function
        of the elapsed time.
    warm_start : bool, default=False
        Whether ``fit`` resumes from the current matrix and decoder, for example after
        Ctrl-C.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the validation split, the initialisation and the sampling of examples.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    components_ : ndarray of shape (n_measurements, n_block_features)
        The sensing matrix. A block's features are in row-major order.
    block_shape_ : tuple of int
        The shape of a block, which may be a whole signal.
    signal_shape_ : tuple of int or None
        The shape of the training signals, or ``None`` if their sizes differ.
    decoder_ : object
        The decoder. For image blocks, it is a fitted :class:`PlugAndPlayRecovery`.
    mixture_share_ : float
        For rows, the weight of the mixture's estimate in the result.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"`` at each training ``"step"`` with a validation.
    n_iter_ : int
        The total number of training steps, plus one for the closed-form initialisation.

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import LearnedSensor
    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 40))
    >>> sensor = LearnedSensor(0.1, entries="signs", random_state=0).fit(y)
    >>> np.unique(sensor.components_)
    array([-1.,  1.])
    >>> bool(np.abs(sensor.inverse_transform(sensor.transform(y)) - y).max() < 0.01)
    True
    """

    measurement_rate: float = 0.25
    _: KW_ONLY
    n_measurements: int | None = None
    block_shape: int | tuple[int, ...] | None = None
    signal_shape: int | tuple[int, ...] | None = None
    entries: str = "real"
    noise_variance: float | None = None
    max_iter: int | None = None
    max_time: float | None = None
    warm_start: bool = False
    random_state: Seed = None
    verbose: bool | None = None

    _resumed = ("latent_", "decoder_", "block_shape_", "history_", "seed_")

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: object = None, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Train on the real rows or images ``X``.

        With a ``block_shape``, ``X`` may be a list of images of different sizes. The
        validation split keeps signals with the same label in ``sample_groups`` on one side.
        """
        deadline = check_deadline(self)
        check_option(self.entries, "entries", ENTRY_KINDS)
        check_optional_parameters(self, check_integer_range, "max_iter")
        check_optional_parameters(self, check_real_number, "noise_variance")
        signals, block_shape = self._check_training_signals(X)
        block_size = math.prod(block_shape)
        if block_size > MAX_PIXELS:
            raise ValueError(
                f"Each block must have at most {MAX_PIXELS} features; got {block_size} "
                f"with block_shape={self.block_shape}. Set a smaller block_shape, such as "
                "32."
            )
        n_measurements = count_measurements(self, block_size)
        if hasattr(self, "latent_") and (
            block_shape != self.block_shape_ or n_measurements != len(self.latent_)
        ):
            raise ValueError(
                f"warm_start=True requires the fitted block_shape={self.block_shape_} and "
                f"n_measurements={len(self.latent_)}; got block_shape={block_shape} and "
                f"n_measurements={n_measurements}."
            )
        self.block_shape_: Shape = block_shape
        self.mixture_: MixtureRecovery | None = None
        self.mixture_share_ = 0.0
        split_rng, rng = initialize_training_state(self)
        budget = TrainingBudget(
            self.max_iter, deadline, split=split_rng, rng=rng, verbose=self.verbose
        )
        train_sensor = train_image_sensor if self._has_image_blocks else train_row_sensor
        train_sensor(self, signals, sample_groups, n_measurements, budget)
        self.n_iter_ = 1 + count_training_steps(self.history_)
        return self

    def transform(self, X: ArrayLike) -> NDArray:
        """Return the noiseless measurements of the signals ``X``, concatenated over blocks.

        With a ``block_shape``, ``X`` may be a stack of images of any one size.
        """
        check_is_fitted(self)
        if self._has_image_blocks and (np.ndim(X) > 2 or self.signal_shape_ is None):
            images = convert_to_numeric(X, "X", allow_complex=False)
            grid = resolve_signal_grid(images[0].size, None, images.shape[1:])
            return self._make_operator(grid).apply(images.reshape(len(images), -1))
        if self.block_shape is not None and not self._has_image_blocks:
            rows = convert_to_numeric(
                flatten_rows(X), "X", allow_complex=False, ensure_2d=True
            )
            return self._make_operator(rows.shape[1:]).apply(rows)
        A = self._make_operator(None)
        return A.apply(check_rows(self, flatten_rows(X), reset=False))

    def inverse_transform(
        self, X: ArrayLike, signal_shape: int | tuple[int, ...] | None = None
    ) -> NDArray:
        """Return the signals recovered from the measurements ``X``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            Measurements in the layout of :meth:`transform`. NaN or a masked entry is
            missing.
        signal_shape : int or tuple of int, default=None
            With a ``block_shape``, the shape of one signal, if it is not ``signal_shape_``.

        Returns
        -------
        signals : ndarray of shape (n_samples, n_features)
            Flattened signals; reshape them to ``(-1, *signal_shape)``.
        """
        check_is_fitted(self)
        A = self._make_operator(signal_shape)
        rows = convert_to_numeric(
            X, "X", allow_complex=False, ensure_2d=True, allow_nan=True
        )
        if rows.shape[1] != A.shape[0]:
            raise ValueError(
                f"X must have {A.shape[0]} measurements for signal_shape={A.signal_shape}; "
                f"got {rows.shape[1]}. Pass the signal_shape of the measured signals."
            )
        if self._has_image_blocks:
            return self.decoder_.predict(rows, sensing_matrix=A)
        matrix = self.components_
        X = rows.astype(float)
        blocks = X.reshape(-1, len(matrix))
        signals, is_in_distribution = self.decoder_.decode_rows(blocks, matrix)
        if self.mixture_share_:
            assert self.mixture_ is not None
            # The mixture marginalises missing measurements exactly, whereas the network was
            # trained only on complete blocks.
            has_missing = np.isnan(blocks).any(axis=1, keepdims=True)
            weights = np.where(has_missing, 1, self.mixture_share_) * is_in_distribution
            signals += weights * (self.mixture_.predict(blocks) - signals)
        signals = signals.reshape(len(X), -1)[:, : A.shape[1]]
        missing_mask = np.isnan(X)
        if missing_mask.any():
            X = np.where(missing_mask, A.apply(signals), X)
        # Enforce consistency with the measurements `X`, which the network does not
        # guarantee for out-of-distribution signals.
        signals = put_back(
            A,
            X,
            signals,
            noise=2 * self._noise_variance,
            power=compute_matrix_gain(matrix) ** 2,
        )
        return cast_to_precision(signals, rows.dtype)

    def _check_training_signals(self, X: ArrayLike) -> tuple[Any, Shape]:
        """Set ``signal_shape_``; return rows or a list of images, and the block shape."""
        block_shape: Shape = ()
        images = None
        if self.block_shape is not None:
            block_shape = check_shape(self.block_shape, "block_shape")
            images = check_ragged_images(X, allow_complex=False)
        self.signal_shape_: Shape | None = None
        if not images:
            rows = check_rows(self, flatten_rows(X), reset=True)
            row_shape = convert_to_array(X).shape[1:]
            grid = rows.shape[1:]
            if self.signal_shape is not None or len(row_shape) > 1 or len(block_shape) > 1:
                grid = resolve_signal_grid(
                    grid[0], self.signal_shape, row_shape, signals=rows
                )
            self.signal_shape_ = grid
            if not block_shape or len(grid) == len(block_shape) == 1:
                return rows, block_shape or grid
            images = list(rows.reshape(-1, *grid))
        first_shape = images[0].shape
        has_same_channels = all(image.shape[2:] == first_shape[2:] for image in images)
        is_image = len(first_shape) == 2 or has_channels(first_shape)
        if len(block_shape) > 2 or not (has_same_channels and is_image):
            raise ValueError(
                "block_shape must have at most 2 axes, and X must contain 2-D images with "
                "equal channel counts, or flattened rows with signal_shape set; got "
                f"block_shape={self.block_shape} and a first signal of shape {first_shape}."
            )
        return images, block_shape * (2 // len(block_shape))

    def _make_operator(self, signal_shape: ArrayLike | None) -> BlockOperator:
        """Return the block operator for ``signal_shape``, or else for ``signal_shape_``."""
        grid = self.signal_shape_ if signal_shape is None else check_shape(signal_shape)
        if grid is None:
            raise ValueError(
                "signal_shape is required when the training images have different shapes; "
                "got signal_shape=None."
            )
        if self.block_shape is None:
            n_features = self.n_features_in_
            resolve_signal_grid(n_features, grid)  # raises if prod(grid) != n_features
            return BlockOperator(self.components_, n_features, n_features)
        return BlockOperator(self.components_, grid, self.block_shape_)

    @property
    def _has_image_blocks(self) -> bool:
        return self.block_shape is not None and len(self.block_shape_) == 2

    @property
    def _noise_variance(self) -> float:
        return float(self.noise_variance or 0)

    @property
    def _n_features_out(self) -> int:
        return self._make_operator(None).shape[0]
