"""Greedy placement of point sensors."""

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd

from skcsen._base.arrays import compute_rms, compute_row_energies, subsample_rows
from skcsen._base.fitting import draw_seed
from skcsen._base.types import BoolArray, IntArray

#: The maximum rank of the covariance model, and the maximum training-data element count.
MAX_RANK = 256
MAX_VALUES = 2**25


def place_sensors(
    signals: NDArray,
    n_sensors: int,
    allowed_mask: BoolArray,
    noise_variance: float,
    rng: np.random.Generator,
) -> IntArray:
    """Return feature indices that greedily minimise a Gaussian posterior's total variance.

    The prior covariance is ``C = factor @ factor.T + diag(unique_variances)``: the leading
    principal components, with the remainder taken as independent, because it would not
    generalise to new signals. Measuring feature ``j`` reduces ``trace(C)`` by
    ``norm(C[j])**2 / (C[j, j] + noise_variance)``.
    """
    sample = subsample_rows(signals, max(100, MAX_VALUES // signals.shape[1]))
    centred = sample - sample.mean(axis=0, dtype=float)
    scale = compute_rms(centred)
    centred /= scale * np.sqrt(len(sample))
    rank = max(1, min(MAX_RANK, len(sample) // 2, signals.shape[1]))
    axes, singular, _ = randomized_svd(centred.T, rank, random_state=draw_seed(rng))
    factor = np.asfortranarray(axes * singular)
    low_rank_variances = compute_row_energies(factor)
    unique_variances = (compute_row_energies(centred.T) - low_rank_variances).clip(0) + 1e-6
    error_variances = unique_variances + noise_variance / scale**2
    # The squared norm of each row of factor @ factor.T.
    energies = compute_row_energies(factor * singular)
    allowed_mask = allowed_mask.copy()
    indices = []
    for _ in range(n_sensors):
        diagonal_terms = unique_variances * (2 * low_rank_variances + unique_variances)
        reductions = (energies + diagonal_terms) / (low_rank_variances + error_variances)
        best = np.argmax(np.where(allowed_mask, reductions, -np.inf))
        indices.append(best)
        allowed_mask[best] = False
        row = factor[best].copy()
        innovation_variance = row @ row + error_variances[best]
        gains = factor @ row / np.sqrt(innovation_variance)
        energies += gains * (gains * (gains @ gains) - 2 * factor @ (gains @ factor))
        low_rank_variances -= gains**2
        # Potter's square-root form of the Kalman update.
        denominator = np.sqrt(innovation_variance) + np.sqrt(error_variances[best])
        factor -= np.outer(gains, row / denominator)
    return np.array(indices)
