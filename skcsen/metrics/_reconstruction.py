"""Metrics for reconstructed signals."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.grid import has_channels
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import check_real_number
from skcsen.metrics._rows import (
    Score,
    aggregate_scores,
    check_paired_rows,
    compute_row_means,
)

#: The lower bound on a relative error and on its reciprocal, which corresponds to 313 dB.
_EPSILON = np.finfo(float).eps
#: The length of scikit-image's Gaussian window, with sigma=1.5 truncated at 3.5 sigma.
_SSIM_WINDOW_LENGTH = 11


def reconstruction_snr(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: bool = True
) -> Score:
    """Return ``20 log10(norm(y_true) / norm(y_true - y_pred))``, in dB.

    Each row is clipped to [-313, 313] dB, the precision of float64, so that one exact row
    does not make the mean infinite.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples, n_features)
        The true and the reconstructed signals, real or complex.
    average : bool, default=True
        Whether to return the mean over rows.

    Returns
    -------
    snr : float or ndarray of shape (n_samples,)

    Examples
    --------
    >>> round(reconstruction_snr([[10, 0]], [[9, 0]]), 6)
    20.0
    """
    reference, rms_errors, valid_mask = _compute_rms_errors(y_true, y_pred)
    amplitudes = _compute_row_rms(reference, valid_mask)
    relative_errors = _compute_relative_errors(rms_errors, amplitudes)
    return aggregate_scores(_convert_to_snr(relative_errors), valid_mask, average)


def psnr(
    y_true: ArrayLike, y_pred: ArrayLike, *, peak: float | None = None, average: bool = True
) -> Score:
    """Return the peak signal-to-noise ratio, ``20 log10(peak / rms_error)``, in dB.

    An exact row scores 313 dB, as in :func:`reconstruction_snr`.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples, n_features)
        The true and the reconstructed signals.
    peak : float, default=None
        The maximum possible value, such as 255. ``None`` uses the largest magnitude in all
        of ``y_true``. Set it to compare scores across data sets.
    average : bool, default=True
        Whether to return the mean over rows.

    Returns
    -------
    psnr : float or ndarray of shape (n_samples,)

    Examples
    --------
    >>> round(psnr([[16]], [[0]], peak=255), 2)
    24.05
    """
    reference, rms_errors, valid_mask = _compute_rms_errors(y_true, y_pred)
    if peak is None:
        peak = float(np.abs(reference).max())
    else:
        check_real_number(peak, "peak", closed="neither")
    relative_errors = _compute_relative_errors(rms_errors, np.full_like(rms_errors, peak))
    return aggregate_scores(_convert_to_snr(relative_errors), valid_mask, average)


def ssim(
    y_true: ArrayLike, y_pred: ArrayLike, *, peak: float | None = None, average: bool = True
) -> Score:
    """Return the structural similarity index of images, which is 1 if they are equal.

    It is computed by scikit-image, with the Gaussian window of Wang and others (2004).
    Complex images are compared by their magnitudes.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, height, width, ...)
        The true images or volumes, with a length of at least 11 on each spatial axis. A
        third image axis of length 4 or less is the colour channel axis.
    y_pred : array-like of that shape, or (n_samples, n_features)
        The reconstructed images or volumes.
    peak : float, default=None
        The dynamic range, such as 255. ``None`` uses the range of all of ``y_true``,
        extended to include zero.
    average : bool, default=True
        Whether to return the mean over images.

    Returns
    -------
    ssim : float or ndarray of shape (n_samples,)

    Examples
    --------
    >>> import numpy as np
    >>> images = np.random.default_rng(0).random((2, 16, 16))
    >>> round(ssim(images, images / 2), 2)
    0.64
    """
    from skimage.metrics import structural_similarity

    reference, estimate, valid_mask = check_paired_rows(y_true, y_pred)
    input_shape = np.shape(y_true)
    image_shape = input_shape[1:]
    if len(image_shape) < 2 or not valid_mask.all():
        raise ValueError(
            "ssim requires y_true of shape (n_samples, height, width) and no masked "
            f"entries; got shape {input_shape} and {np.count_nonzero(~valid_mask)} masked "
            "entries. For one image, pass image[None]."
        )
    spatial_shape = image_shape[:2] if has_channels(image_shape) else image_shape
    if min(spatial_shape) < _SSIM_WINDOW_LENGTH:
        has_channels_first = has_channels((*image_shape[1:], image_shape[0]))
        if has_channels_first and min(image_shape[1:]) >= _SSIM_WINDOW_LENGTH:
            advice = " Channels are the last axis: pass np.moveaxis(images, 1, -1)."
        elif has_channels((len(reference), *image_shape)):
            advice = " For one colour image, pass image[None]."
        else:
            advice = ""
        raise ValueError(
            f"ssim requires images of at least {_SSIM_WINDOW_LENGTH} pixels on each "
            f"spatial axis; got {spatial_shape} in y_true of shape {input_shape}.{advice}"
        )
    if is_complex(reference, estimate):
        reference = np.abs(reference)
        estimate = np.abs(estimate)
    if peak is None:
        peak = float(np.ptp([0, reference.min(), reference.max()]) or 1)
    check_real_number(peak, "peak", closed="neither")
    compute_similarity = partial(
        structural_similarity,
        data_range=1,
        channel_axis=-1 if has_channels(image_shape) else None,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    true_images = cast_to_precision(reference, float).reshape(-1, *image_shape) / peak
    estimated_images = cast_to_precision(estimate, float).reshape(-1, *image_shape) / peak
    scores = np.array(list(map(compute_similarity, true_images, estimated_images)))
    return aggregate_scores(scores, valid_mask, average)


def prd(
    y_true: ArrayLike, y_pred: ArrayLike, *, centred: bool = False, average: bool = True
) -> Score:
    """Return the percentage root-mean-square difference, the standard metric for ECG.

    It is ``100 * norm(y_true - y_pred) / norm(y_true)``.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples, n_features)
        The true and the reconstructed signals.
    centred : bool, default=False
        Whether to subtract each row's mean from ``y_true`` in the denominator (PRDN), so
        that a constant baseline does not reduce the value.
    average : bool, default=True
        Whether to return the mean over rows.

    Returns
    -------
    prd : float or ndarray of shape (n_samples,)

    Examples
    --------
    >>> round(prd([[3, 4]], [[3, 3]]), 6)
    20.0
    """
    reference, rms_errors, valid_mask = _compute_rms_errors(y_true, y_pred)
    if centred:
        reference = reference - compute_row_means(reference, valid_mask)[:, None]
    amplitudes = _compute_row_rms(reference, valid_mask)
    relative_errors = _compute_relative_errors(rms_errors, amplitudes)
    return aggregate_scores(100 * relative_errors, valid_mask, average)


def _compute_rms_errors(
    y_true: ArrayLike, y_pred: ArrayLike
) -> tuple[NDArray, FloatArray, BoolArray]:
    """Return ``y_true`` as rows, each row's RMS error, and the mask of valid entries."""
    reference, estimate, valid_mask = check_paired_rows(y_true, y_pred)
    reference = cast_to_precision(reference, float)
    return reference, _compute_row_rms(reference - estimate, valid_mask), valid_mask


def _compute_row_rms(rows: NDArray, valid_mask: BoolArray) -> FloatArray:
    return np.sqrt(compute_row_means(np.square(np.abs(rows)), valid_mask))


def _compute_relative_errors(errors: FloatArray, amplitudes: FloatArray) -> FloatArray:
    """Return ``errors / amplitudes``, at most ``1 / _EPSILON``, and 0 where both are 0."""
    min_amplitudes = np.maximum(errors * _EPSILON, np.finfo(float).tiny)
    return errors / np.maximum(amplitudes, min_amplitudes)


def _convert_to_snr(relative_errors: FloatArray) -> FloatArray:
    """Return the signal-to-noise ratios in dB."""
    return -20 * np.log10(np.maximum(relative_errors, _EPSILON))
