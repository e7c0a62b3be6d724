"""Determine the 1-D, 2-D or 3-D grid on which atoms or features are arranged."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from skcsen._base.types import Shape
from skcsen._base.validation import check_grid, check_shape

#: The maximum number of array elements used to estimate the autocovariance.
MAX_VALUES = 2**22


def resolve_grid(
    grid_shape: ArrayLike | None, row_shape: Shape, masks: NDArray, name: str = "grid_shape"
) -> Shape:
    """Return ``grid_shape`` if given, else a 2-D ``row_shape``, else the masks' grid."""
    if grid_shape is not None:
        return check_grid(grid_shape, masks.shape[1], name)
    shape = tuple(length for length in row_shape if length > 1)
    if len(shape) > 2:
        raise ValueError(
            f"y must have one or two grid axes per sample; got sample shape {row_shape}. "
            f"Flatten each sample, or set {name}."
        )
    return shape if len(shape) == 2 else find_grid(masks)


def find_grid(masks: NDArray) -> Shape:
    """Return ``(height, width)`` if the rows are flattened images, and else ``(n,)``.

    Vertically adjacent pixels are ``width`` indices apart, so the autocovariance of
    flattened images has a local maximum at the lag ``width``.
    """
    n = masks.shape[1]
    sample = masks[:: math.ceil(masks.size / MAX_VALUES)]
    spectra = fft.rfft(sample - sample.mean(axis=0), 2 * n)
    row_autocovariances = fft.irfft(np.abs(spectra) ** 2)[:, :n]
    autocovariance = row_autocovariances.mean(axis=0)

    peak_lags = []
    for lag in range(2, n // 2 + 1):
        if n % lag or autocovariance[lag] < autocovariance[lag - 1 : lag + 2].max():
            continue
        trough_lag = autocovariance[:lag].argmin()
        prominences = row_autocovariances[:, lag] - row_autocovariances[:, trough_lag]
        # To allow for multiple testing, require a peak prominence above both five standard
        # errors and 3% of the variance.
        significance_threshold = 5 * prominences.std() / np.sqrt(len(prominences))
        threshold = max(0.03 * autocovariance[0], significance_threshold)
        if min(prominences.mean(), 2 * autocovariance[lag]) > threshold:
            peak_lags.append(lag)
    if not peak_lags:
        return (n,)
    # Select the smallest lag within 10% of `max_peak`, since the autocovariance also peaks
    # at multiples of `width`.
    max_peak = autocovariance[peak_lags].max()
    width = next(lag for lag in peak_lags if autocovariance[lag] >= 0.9 * max_peak)
    return (n // width, width)


def resolve_signal_grid(
    n_features: int,
    signal_shape: ArrayLike | None,
    *candidate_shapes: Shape,
    signals: NDArray | None = None,
) -> Shape:
    """Return the grid of a signal, without axes of length 1.

    It is ``signal_shape`` if given, else the first of ``candidate_shapes`` with several
    axes, else the grid that :func:`find_grid` detects in ``signals``.
    """
    multiaxis_shapes = [shape for shape in candidate_shapes if len(shape) > 1]
    if signal_shape is not None:
        grid = check_shape(signal_shape)
        if math.prod(grid) != n_features:
            raise ValueError(
                f"signal_shape must have the product n_features={n_features}; got {grid}."
            )
    elif multiaxis_shapes:
        grid = check_shape([length for length in multiaxis_shapes[0] if length > 1] or 1)
    elif signals is not None:
        grid = find_grid((signals - signals.mean(axis=1, keepdims=True)).real)
    else:
        raise ValueError(
            f"signal_shape is required for flattened signals with {n_features} features; "
            "got signal_shape=None. For a single image, add a batch axis: image[None]."
        )
    return tuple(length for length in grid if length > 1) or (1,)


def has_channels(grid: Shape) -> bool:
    """Return whether the last axis of ``grid`` holds colour channels."""
    return len(grid) == 3 and grid[2] <= 4
