"""Sense and recover a record of any length, window by window."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.arrays import get_real_dtype
from skcsen._base.types import IntArray, Shape
from skcsen._base.validation import check_integer_range, convert_to_numeric


def record_to_windows(record: ArrayLike, length: int, step: int | None = None) -> NDArray:
    """Split a record into windows. The last one is aligned with the end of the record.

    This avoids padding, which would differ from the signals that a solver was trained on.
    Only a record that is shorter than a window is padded, by reflection.

    Parameters
    ----------
    record : array-like of shape (n_times,) or (n_times, n_channels)
        NaN and masked entries become NaN.
    length : int
        A window's length.
    step : int, default=None
        The hop size between windows. ``None`` is ``length``, so that only the last window
        may overlap its predecessor.

    Returns
    -------
    windows : ndarray of shape (n_windows * n_channels, length)
        Ordered by start time, and then by channel. So
        ``windows.reshape(-1, n_channels, length)`` has the channels as snapshots.

    Examples
    --------
    >>> record_to_windows([1, 2, 3, 4, 5], 3)
    array([[1., 2., 3.],
           [3., 4., 5.]])
    """
    samples = convert_to_numeric(record, "record", allow_nan=True)
    starts = _compute_window_starts(samples.shape, length, step)
    padding = max(0, length - len(samples))
    padded = np.pad(samples.reshape(len(samples), -1), [(0, padding), (0, 0)], "symmetric")
    return sliding_window_view(padded, length, axis=0)[starts].reshape(-1, length)


def windows_to_record(
    windows: ArrayLike, record_shape: int | tuple[int, ...], step: int | None = None
) -> NDArray:
    """Reassemble a record from the windows of :func:`record_to_windows`.

    Overlapping windows are averaged with Hann weights, which avoids discontinuities.

    Parameters
    ----------
    windows : array-like of shape (n_windows * n_channels, length)
        The windows. Channels may have an axis of their own, as snapshots do. NaN, or a
        masked entry, has no weight: a sample is NaN only if no window has a value for it.
    record_shape : int or tuple of int
        The length or the shape of the original record.
    step : int, default=None
        The ``step`` that was passed to :func:`record_to_windows`.

    Returns
    -------
    record : ndarray of shape record_shape

    Examples
    --------
    >>> windows_to_record([[1, 2, 3], [3, 4, 5]], 5, step=2)
    array([1., 2., 3., 4., 5.])
    """
    values = np.atleast_2d(convert_to_numeric(windows, "windows", allow_nan=True))
    shape = tuple(np.atleast_1d(record_shape).tolist())
    length = values.shape[-1]
    starts = _compute_window_starts(shape, length, step)
    n_channels = (*shape, 1)[1]
    if values.size != len(starts) * n_channels * length:
        raise ValueError(
            f"windows must contain {len(starts) * n_channels} windows of {length} samples "
            f"for record_shape={shape} and step={step or length}; got shape {values.shape}."
        )
    times = starts[:, None] + range(length)
    taper = np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2
    values = values.reshape(-1, n_channels, length).swapaxes(1, 2)
    observed_mask = ~np.isnan(values)
    weights = observed_mask * taper[:, None]
    total_weights = np.zeros((times.max() + 1, n_channels))
    np.add.at(total_weights, times, weights)
    np.divide(weights, total_weights[times], out=weights, where=observed_mask)
    terms = np.where(observed_mask, values, 0) * weights.astype(get_real_dtype(values))
    record = np.zeros(total_weights.shape, values.dtype)
    np.add.at(record, times, terms)
    record[total_weights == 0] = np.nan
    return record[: shape[0]].reshape(shape)


def sense_record(
    sensor: BaseEstimator, record: ArrayLike, step: int | None = None
) -> NDArray:
    """Measure each window of a record.

    Parameters
    ----------
    sensor : CompressiveSensor
        Fitted on windows.
    record : array-like of shape (n_times,) or (n_times, n_channels)
        The record, with NaN or a mask where a sample is missing.
    step : int, default=None
        As in :func:`record_to_windows`.

    Returns
    -------
    X : ndarray of shape (n_windows * n_channels, n_measurements)
        The row of a window that contains a missing sample is all NaN.
    """
    return sense_complete_rows(
        sensor, record_to_windows(record, sensor.n_features_in_, step)
    )


def sense_complete_rows(sensor: BaseEstimator, signals: NDArray) -> NDArray:
    """Return ``sensor.transform(signals)``, with a row of NaN where a signal has a NaN."""
    incomplete_mask = np.isnan(signals).any(axis=1, keepdims=True)
    measurements = sensor.transform(np.where(incomplete_mask, 0, signals))
    return np.where(incomplete_mask, np.nan, measurements)


def recover_record(
    solver: BaseEstimator,
    X: ArrayLike,
    record_shape: int | tuple[int, ...],
    step: int | None = None,
) -> NDArray:
    """Recover a record from the measurements of :func:`sense_record`.

    A window whose measurements are all missing has no weight where another window overlaps
    it. Elsewhere it is the solver's estimate of a row without measurements.

    Parameters
    ----------
    solver : estimator
        Any fitted recovery estimator.
    X : array-like of shape (n_windows * n_channels, n_measurements)
        Measurements, with NaN for any that are missing. Channels may be snapshots.
    record_shape : int or tuple of int
        The length or the shape of the record.
    step : int, default=None
        The ``step`` that was passed to :func:`sense_record`.

    Returns
    -------
    record : ndarray of shape record_shape

    Examples
    --------
    >>> from skcsen import CompressiveSensor, OMPRecovery, dct_dictionary
    >>> record = np.full(1000, 7.0)
    >>> sensor = CompressiveSensor(random_state=0).fit(record_to_windows(record, 64))
    >>> X = sense_record(sensor, record)
    >>> solver = OMPRecovery(sensor.components_, dct_dictionary(64)).fit(X)
    >>> np.allclose(recover_record(solver, X, len(record)), record)
    True
    """
    windows = solver.predict(X)
    record = windows_to_record(windows, record_shape, step)
    missing_mask = np.isnan(convert_to_numeric(X, "X", allow_nan=True)).all(axis=-1)
    if not missing_mask.any():
        return record
    measured_windows = np.array(windows)
    measured_windows[missing_mask] = np.nan
    measured_record = windows_to_record(measured_windows, record_shape, step)
    return np.where(np.isnan(measured_record), record, measured_record)


def _compute_window_starts(shape: Shape, length: int, step: int | None) -> IntArray:
    """Return the start index of each window in a record of ``shape``."""
    if len(shape) not in (1, 2):
        raise ValueError(
            f"record must have one axis, or two with channels; got shape {shape}."
        )
    for axis_length in shape:
        check_integer_range(axis_length, "record_shape")
    if len(shape) == 2 and shape[0] < min(length, shape[1]):
        raise ValueError(
            f"record must have shape (n_times, n_channels); got {shape}, which has more "
            "channels than samples. Pass its transpose."
        )
    check_integer_range(length, "length")
    step = length if step is None else step
    check_integer_range(step, "step", 1, length)
    last_start = max(0, shape[0] - length)
    return np.r_[np.arange(0, last_start, step), last_start]
