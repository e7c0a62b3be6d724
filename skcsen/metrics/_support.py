"""Metrics for estimated supports."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import roc_curve

from skcsen._base.snapshots import match_estimate_shape
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._base.validation import check_integer_range, split_mask
from skcsen.metrics._rows import (
    Score,
    aggregate_scores,
    check_paired_rows,
    compute_row_means,
)


def support_precision_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: bool = True
) -> Score:
    """Return the fraction of predicted atoms that are active in ``y_true``.

    An empty prediction scores 1 if the true support is also empty, and 0 otherwise.

    The parameters and the return value are as in :func:`support_f1_score`.

    Examples
    --------
    >>> support_precision_score([[1, 1, 0, 0]], [[1, 0, 0, 0]])
    1.0
    """
    true_positives, n_active, n_predicted, valid_mask = _count_positives(y_true, y_pred)
    scores = _divide_counts(true_positives, n_predicted, n_active + n_predicted)
    return aggregate_scores(scores, valid_mask, average)


def support_recall_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: bool = True
) -> Score:
    """Return the fraction of active atoms that are predicted.

    An empty true support scores 1 if the prediction is also empty, and 0 otherwise.

    The parameters and the return value are as in :func:`support_f1_score`.

    Examples
    --------
    >>> support_recall_score([[1, 1, 0, 0]], [[1, 0, 0, 0]])
    0.5
    """
    true_positives, n_active, n_predicted, valid_mask = _count_positives(y_true, y_pred)
    scores = _divide_counts(true_positives, n_active, n_active + n_predicted)
    return aggregate_scores(scores, valid_mask, average)


def support_f1_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: bool = True
) -> Score:
    """Return the harmonic mean of each row's precision and recall.

    A row scores 1 if both of its supports are empty.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples, n_features)
        The true and the estimated supports.
    average : bool, default=True
        Whether to return the mean over rows.

    Returns
    -------
    f1 : float or ndarray of shape (n_samples,)

    Examples
    --------
    >>> support_f1_score([[1, 1, 1, 0]], [[1, 0, 0, 0]])
    0.5
    """
    true_positives, n_active, n_predicted, valid_mask = _count_positives(y_true, y_pred)
    total_sizes = n_active + n_predicted
    scores = _divide_counts(2 * true_positives, total_sizes, total_sizes)
    return aggregate_scores(scores, valid_mask, average)


def support_classification_error(
    y_true: ArrayLike, y_pred: ArrayLike, *, average: bool = True
) -> Score:
    """Return the fraction of all atoms that are false negatives or false positives.

    The parameters and the return value are as in :func:`support_f1_score`.

    Examples
    --------
    >>> support_classification_error([[1, 1, 0, 0]], [[1, 0, 0, 0]])
    0.25
    """
    reference, estimate, valid_mask = _check_paired_supports(y_true, y_pred)
    error_rates = compute_row_means((reference != 0) != (estimate != 0), valid_mask)
    return aggregate_scores(error_rates, valid_mask, average)


def support_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, n_bins: int = 15
) -> float:
    """Return the expected calibration error of support probabilities.

    The atoms of all rows are assigned to probability bins of equal width. The error is the
    absolute difference between a bin's mean probability and its fraction of active atoms,
    averaged over bins in proportion to their sizes.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, n_features)
        The true supports.
    y_proba : array-like of shape (n_samples, n_features)
        The probability that each atom is active.
    n_bins : int, default=15
        The number of bins.

    Returns
    -------
    error : float

    Examples
    --------
    >>> support_calibration_error([[1, 0, 0, 0]], [[0.5, 0.5, 0.5, 0.5]])
    0.25
    """
    check_integer_range(n_bins, "n_bins")
    reference, probabilities, valid_mask = _check_paired_supports(
        y_true, y_proba, "y_proba"
    )
    if np.iscomplexobj(probabilities) or probabilities.min() < 0 or probabilities.max() > 1:
        raise ValueError(
            f"y_proba must have real values from 0 to 1; got {probabilities.dtype} values "
            f"from {probabilities.min()} to {probabilities.max()}."
        )
    bins = np.minimum((probabilities * n_bins).astype(int), n_bins - 1)
    residual_sums = np.bincount(bins.ravel(), (probabilities - (reference != 0)).ravel())
    return float(np.abs(residual_sums).sum() / valid_mask.sum())


def detection_curve(
    y_true: ArrayLike, y_score: ArrayLike
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the false alarm rate and miss rate at each threshold, pooled over all rows.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, n_features)
        The true supports.
    y_score : array-like of shape (n_samples, n_features)
        A detection statistic that is larger for active atoms, such as probability or power.

    Returns
    -------
    false_alarms, misses, thresholds : ndarray of shape (n_thresholds,)
        The fraction of inactive atoms with ``y_score >= threshold``, the fraction of active
        atoms with ``y_score < threshold``, and the thresholds, decreasing from infinity.

    Examples
    --------
    >>> detection_curve([[1, 0, 1, 0]], [[0.9, 0.6, 0.4, 0.1]])[:2]
    (array([0. , 0. , 0.5, 0.5, 1. ]), array([1. , 0.5, 0.5, 0. , 0. ]))
    """
    reference, scores, valid_mask = _check_paired_supports(y_true, y_score, "y_score")
    is_active = reference[valid_mask] != 0
    if np.iscomplexobj(scores):
        raise ValueError(f"y_score must be real; got dtype {scores.dtype}.")
    if is_active.all() or not is_active.any():
        raise ValueError(
            "y_true must have both active and inactive atoms; got "
            f"{is_active.sum()} active atoms out of {is_active.size}."
        )
    false_alarm_rates, detection_rates, thresholds = roc_curve(
        is_active, scores[valid_mask], drop_intermediate=False
    )
    return false_alarm_rates, 1 - detection_rates, thresholds


def equal_error_rate(y_true: ArrayLike, y_score: ArrayLike) -> float:
    """Return the error rate at which the miss rate equals the false alarm rate.

    The parameters are those of :func:`detection_curve`. The curve is interpolated linearly,
    which corresponds to a randomised decision for atoms with tied scores.

    Examples
    --------
    >>> equal_error_rate([[1, 0, 1, 0]], [[0.9, 0.6, 0.4, 0.1]])
    0.5
    """
    false_alarm_rates, miss_rates, _ = detection_curve(y_true, y_score)
    return float(np.interp(0, false_alarm_rates - miss_rates, miss_rates))


def _check_paired_supports(
    y_true: ArrayLike, y_pred: ArrayLike, name: str = "y_pred"
) -> tuple[NDArray, NDArray, BoolArray]:
    """Apply :func:`check_paired_rows`, after reducing a snapshot axis that only one has."""
    if max(np.ndim(y_true), np.ndim(y_pred)) > 2:
        reference, reference_valid_mask = split_mask(y_true, "y_true")
        estimate, estimate_valid_mask = split_mask(y_pred, name)
        reduced_reference = match_estimate_shape(reference, estimate)
        reduced_estimate = match_estimate_shape(estimate, reference)
        # An atom is masked if it is masked in every snapshot.
        if reduced_reference is not reference:
            y_true = np.ma.array(reduced_reference, mask=~reference_valid_mask.any(axis=1))
        elif reduced_estimate is not estimate:
            y_pred = np.ma.array(reduced_estimate, mask=~estimate_valid_mask.any(axis=1))
    return check_paired_rows(y_true, y_pred, name)


def _count_positives(
    y_true: ArrayLike, y_pred: ArrayLike
) -> tuple[IntArray, IntArray, IntArray, BoolArray]:
    """Return per-row counts of true positives, active atoms and predicted atoms.

    The fourth result is the mask of valid entries.
    """
    reference, estimate, valid_mask = _check_paired_supports(y_true, y_pred)
    true_masks = reference != 0
    predicted_masks = estimate != 0
    true_positives = (true_masks & predicted_masks).sum(axis=1)
    return true_positives, true_masks.sum(axis=1), predicted_masks.sum(axis=1), valid_mask


def _divide_counts(
    numerators: IntArray, denominators: IntArray, total_sizes: IntArray
) -> FloatArray:
    """Return the ratios, or 1 where ``total_sizes`` is 0 as both supports are empty."""
    return np.where(total_sizes > 0, numerators / np.maximum(denominators, 1), 1.0)
