"""Select the threshold that converts probabilities to support masks."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, logit

from skcsen._base.arrays import generate_row_slices
from skcsen._base.types import BoolArray, FloatArray, IntArray

#: The number of candidate thresholds that ``find_best_threshold`` evaluates.
N_THRESHOLDS = 300


def count_above_thresholds(
    probabilities: FloatArray, masks: BoolArray, thresholds: FloatArray
) -> tuple[NDArray, NDArray]:
    """Return the numbers of predicted positives and of true positives at each threshold.

    ``probabilities`` and the true ``masks`` are (n_rows, n_atoms), and ``thresholds`` is
    increasing. Both results are (n_rows, n_thresholds).
    """
    n_rows = len(masks)
    n_bins = len(thresholds) + 1
    bins = np.searchsorted(thresholds, probabilities)
    # Offset each row's bin indices, so that one bincount gives the histograms of all rows.
    bins += n_bins * np.arange(n_rows)[:, None]

    def count_in_higher_bins(flat_bins: IntArray) -> IntArray:
        histograms = np.bincount(flat_bins, minlength=n_rows * n_bins).reshape(-1, n_bins)
        return histograms[:, :0:-1].cumsum(axis=1)[:, ::-1]

    return count_in_higher_bins(bins.ravel()), count_in_higher_bins(bins[masks])


def compute_f1_curve(
    probabilities: FloatArray, masks: BoolArray, thresholds: FloatArray
) -> FloatArray:
    """Return the mean per-row F1 of ``probabilities > t`` for each threshold ``t``."""
    f1_sums = np.zeros(len(thresholds))
    for rows in generate_row_slices(len(masks), masks.shape[1] + len(thresholds)):
        predicted_counts, true_positives = count_above_thresholds(
            probabilities[rows], masks[rows], thresholds
        )
        denominators = predicted_counts + masks[rows].sum(axis=1, keepdims=True)
        f1_sums += np.where(
            denominators > 0, 2 * true_positives / np.maximum(denominators, 1), 1
        ).sum(axis=0)
    return f1_sums / len(masks)


def find_best_threshold(probabilities: FloatArray, masks: BoolArray) -> float:
    """Return the median of the thresholds whose smoothed mean F1 is near the maximum."""
    # The thresholds are uniform in log-odds over the range of the positive probabilities.
    min_probability = probabilities.min(where=probabilities > 0, initial=0.5)
    max_probability = probabilities.max(initial=min_probability)
    bounds = np.clip([min_probability, max_probability], 1e-5, 1 - 1e-3)
    min_log_odds, max_log_odds = logit(bounds.astype(float))
    thresholds = expit(np.linspace(min_log_odds - 0.01, max_log_odds + 0.01, N_THRESHOLDS))
    f1_curve = compute_f1_curve(probabilities, masks, thresholds)
    # With few active atoms, the argmax of f1_curve is dominated by sampling noise. The
    # smoothing width and the tolerance therefore grow with sampling_error.
    sampling_error = 1 / np.sqrt(masks.sum() + 1)
    f1_curve = gaussian_filter1d(f1_curve, min(8, 150 * sampling_error), mode="nearest")
    tolerance = min(0.03, 0.3 * sampling_error)
    best_thresholds = thresholds[f1_curve >= f1_curve.max() * (1 - tolerance)]
    return float(best_thresholds[len(best_thresholds) // 2])
