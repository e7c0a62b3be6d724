"""Base class of the priors that denoise signals on any grid without training."""

import math
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags

from skcsen._base.arrays import cast_to_precision, generate_row_slices
from skcsen._base.fitting import make_fit_atomic
from skcsen._base.grid import resolve_signal_grid
from skcsen._base.saving import SerializableEstimator
from skcsen._base.types import FloatArray, Shape
from skcsen._base.validation import (
    check_rows,
    convert_to_array,
    convert_to_numeric,
    flatten_rows,
)
from skcsen.priors._signals import check_noise_variances, check_training_signals


class GridPrior(SerializableEstimator):
    """A prior over signals on a grid. Subclasses implement ``_remove_noise``."""

    _: KW_ONLY
    signal_shape: int | tuple[int, ...] | None

    def _remove_noise(
        self, noisy: NDArray, iteration: int, return_variances: bool
    ) -> tuple[NDArray, FloatArray]:
        """Denoise ``noisy``, (n_samples, *grid), a NumPy or JAX array.

        The noise has unit variance in each of the real and imaginary parts. Return the
        estimates and their error variances per part, which may be empty unless
        ``return_variances`` is true. ``iteration`` is the index of the solver's step.
        """
        raise NotImplementedError

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Set ``signal_shape_`` from images, or infer it from flattened signals."""
        self._fit_signal_shape(X, y)
        return self

    def _fit_signal_shape(self, X: ArrayLike, y: object) -> NDArray:
        """Set ``signal_shape_``, and return ``X`` with shape (n_samples, *grid)."""
        signals = check_training_signals(self, X, y)
        row_shape = convert_to_array(X).shape[1:]
        grid = resolve_signal_grid(
            signals.shape[1], self.signal_shape, row_shape, signals=signals
        )
        self.signal_shape_: Shape | None = grid
        return signals.reshape(-1, *grid)

    def denoise(
        self, noisy: ArrayLike, noise_variance: ArrayLike
    ) -> tuple[NDArray, FloatArray]:
        """Estimate signals from observations in additive white Gaussian noise.

        Parameters
        ----------
        noisy : array-like of shape (n_samples, n_features) or (n_samples, ...)
            The signals plus the noise, real or complex.
        noise_variance : float or array-like
            Positive, and broadcastable to (n_samples, n_features). The mean of each row
            is used.

        Returns
        -------
        means, variances : ndarray of shape (n_samples, n_features)
            The estimates, and their expected squared errors.
        """
        row_shape = convert_to_array(noisy).shape[1:]
        signal_shape = self.signal_shape
        if len(row_shape) > 1:  # images, whose shape may differ from signal_shape_
            rows = convert_to_numeric(flatten_rows(noisy), "noisy")
        else:
            rows = check_rows(self, noisy, reset=False, allow_complex=True)
            signal_shape = getattr(self, "signal_shape_", None) or signal_shape
        grid = resolve_signal_grid(rows.shape[1], signal_shape, row_shape)
        noise_variances = np.broadcast_to(check_noise_variances(noise_variance), rows.shape)
        row_variances = noise_variances.mean(axis=1, keepdims=True, dtype=float)
        noise_stds = np.sqrt(row_variances / (1 + np.iscomplexobj(rows)))
        means = np.empty_like(rows)
        variances = np.empty_like(rows.real)
        for chunk in generate_row_slices(len(rows), math.prod(grid)):
            # Subtract each row's mean before the float32 cast, to avoid loss of precision.
            offsets = rows[chunk].mean(axis=1, keepdims=True)
            scaled = cast_to_precision(
                (rows[chunk] - offsets) / noise_stds[chunk], np.float32
            )
            clean, error_variances = self._remove_noise(scaled.reshape(-1, *grid), 0, True)
            scaled_noise = scaled - clean.reshape(scaled.shape)
            means[chunk] = rows[chunk] - scaled_noise * noise_stds[chunk]
            variances[chunk] = error_variances.reshape(scaled.shape) * row_variances[chunk]
        return means, variances

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
