"""Validate pairs of true and estimated rows, and aggregate their scores."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.types import BoolArray
from skcsen._base.validation import ROWS_HINT, split_mask

#: A metric's return type: the mean over rows, or one value per row if ``average=False``.
Score = float | np.ndarray


def check_paired_rows(
    y_true: ArrayLike, y_pred: ArrayLike, name: str = "y_pred"
) -> tuple[NDArray, NDArray, BoolArray]:
    """Return ``y_true``, ``y_pred`` and the mask of valid entries, (n_samples, n_features).

    An entry that is masked in either argument is invalid, and is zero in both results.
    ``name`` is the name of ``y_pred`` in error messages.
    """
    reference, is_reference_valid = split_mask(y_true, "y_true")
    estimate, is_estimate_valid = split_mask(y_pred, name)
    n_rows = len(reference) if max(reference.ndim, estimate.ndim) > 1 else 1
    if min(reference.ndim, estimate.ndim) == 1 and 1 in (len(reference), len(estimate)):
        n_rows = 1
    elif len(reference) != len(estimate):
        n_rows = 0
    if reference.size != estimate.size or not n_rows:
        is_transposed = reference.shape == estimate.shape[::-1]
        advice = f" {ROWS_HINT} the transpose." if is_transposed else ""
        raise ValueError(
            f"y_true and {name} must have the same number of rows and the same size; got "
            f"shapes {reference.shape} and {estimate.shape}.{advice}"
        )
    valid_mask = is_reference_valid.reshape(n_rows, -1) & is_estimate_valid.reshape(
        n_rows, -1
    )
    if not valid_mask.any():
        raise ValueError(
            f"y_true and {name} must have at least one entry that is unmasked in both; got "
            f"0 of {valid_mask.size} entries."
        )
    return (
        reference.reshape(valid_mask.shape) * valid_mask,
        estimate.reshape(valid_mask.shape) * valid_mask,
        valid_mask,
    )


def compute_row_means(values: NDArray, valid_mask: BoolArray) -> NDArray:
    """Return each row's mean over ``valid_mask``, or zero for a fully masked row."""
    return values.sum(axis=1, where=valid_mask) / np.maximum(valid_mask.sum(axis=1), 1)


def aggregate_scores(scores: NDArray, valid_mask: BoolArray, average: bool) -> Score:
    """Return ``scores`` with NaN for fully masked rows, or the mean of the other rows."""
    has_valid_entry = valid_mask.any(axis=1)
    if average:
        return float(scores[has_valid_entry].mean())
    return np.where(has_valid_entry, scores, np.nan)
