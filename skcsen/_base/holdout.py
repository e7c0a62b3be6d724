"""Split off validation rows, and compare models on them."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from skcsen._base.arrays import (
    compute_column_medians,
    compute_rms,
    compute_row_energies,
    subsample_rows,
)
from skcsen._base.supports import is_mask
from skcsen._base.types import IntArray
from skcsen._base.validation import check_real_number

#: The minimum number of training rows for model selection on a 20% validation split.
MIN_SELECTION_ROWS = 20


def group_rows(
    X: NDArray,
    y: NDArray,
    sample_groups: ArrayLike | None = None,
    *,
    keep_single_group: bool = False,
) -> IntArray:
    """Return a group index for each row, shared by rows that must not be separated.

    Rows are linked if they have the same label in ``sample_groups``, or the same non-zero
    signal. Equal masks are linked only if their measurements are closer to each other than
    to the median measurement.

    If all rows have the same label, no group could validate a model. The label is then
    ignored, unless ``keep_single_group``.
    """
    indices = np.arange(len(y))
    first_index_by_hash: dict[int, int] = {}
    hashes = (hash((signal + 0).tobytes()) for signal in y)  # + 0 normalises -0.0 to 0.0
    first_indices = np.array(
        [first_index_by_hash.setdefault(key, index) for index, key in enumerate(hashes)]
    )
    duplicates = np.flatnonzero(first_indices != indices)
    is_repeat = y[duplicates].any(axis=1)
    if is_repeat.any() and is_mask(y):
        scale = compute_rms(X)
        median = compute_column_medians(subsample_rows(X, 2000))
        originals = X[first_indices[duplicates]]
        original_distances = compute_row_energies((X[duplicates] - originals) / scale)
        median_distances = compute_row_energies((X[duplicates] - median) / scale)
        is_repeat &= original_distances < median_distances / 2
    first_indices[duplicates] = np.where(is_repeat, first_indices[duplicates], duplicates)
    links = [first_indices]
    if sample_groups is not None:
        labels = _check_group_labels(sample_groups, n_rows=len(y))
        _, starts, inverse = np.unique(labels, return_index=True, return_inverse=True)
        if len(starts) > 1 or keep_single_group:
            links.append(starts[inverse])
    sources = np.tile(indices, len(links))
    targets = np.concatenate(links)
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (len(y), len(y)))
    return connected_components(graph, directed=False)[1]


def _check_group_labels(sample_groups: ArrayLike, n_rows: int) -> NDArray:
    """Return ``sample_groups`` as one label for each row, all numbers or all strings."""
    labels = np.asarray(sample_groups)
    if labels.shape != (n_rows,):
        raise ValueError(f"sample_groups must have shape {(n_rows,)}; got {labels.shape}.")
    if labels.dtype == object:
        try:
            np.sort(labels)
        except TypeError as error:
            types = sorted({type(label).__name__ for label in labels})
            raise ValueError(
                "sample_groups must be all numbers or all strings, with no missing label; "
                f"got the types {types}."
            ) from error
    return labels


def split_validation_rows(
    groups: int | NDArray,
    rng: np.random.Generator,
    fraction: float | None = None,
    max_count: int = 2000,
) -> tuple[NDArray, NDArray]:
    """Return shuffled validation indices and training indices, with disjoint groups.

    ``groups`` holds each row's group, or is the number of ungrouped rows. Without a
    ``fraction``, about one fifth of the rows validate, up to ``max_count``.
    """
    if isinstance(groups, int):
        groups = np.arange(groups)
    n_rows = len(groups)
    validation_count = min(n_rows // 5, max_count)
    if fraction is not None:
        check_real_number(fraction, "validation_fraction", 0, 1, closed="left")
        validation_count = min(int(np.ceil(fraction * n_rows - 1e-9)), n_rows - 1)
    order = rng.permutation(n_rows)
    if not validation_count:
        return order[:0], order
    ranks = _rank_groups(groups, order)
    is_validation = ranks <= min(np.sort(ranks)[validation_count - 1], ranks.max() - 1)
    return order[is_validation], order[~is_validation]


def sort_nonzero_rows_first(indices: NDArray, y: NDArray) -> NDArray:
    """Move the indices of zero signals, which any model recovers, to the end."""
    return indices[np.argsort(~y[indices].any(axis=1), kind="stable")]


def make_folds(groups: NDArray, order: NDArray, n_folds: int) -> list[NDArray]:
    """Partition the shuffled indices ``order`` into up to ``n_folds`` folds of groups."""
    ranks = _rank_groups(groups, order)
    fold_indices = ranks * n_folds // (ranks.max() + 1)
    return [order[fold_indices == fold] for fold in np.unique(fold_indices)]


def _rank_groups(groups: NDArray, order: NDArray) -> IntArray:
    """Return the group of each index in ``order``, numbered by first occurrence."""
    _, starts, inverse = np.unique(groups[order], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(starts))[inverse]


def has_lower_loss(
    losses: NDArray, baseline_losses: NDArray, n_errors: float = 1.0
) -> bool:
    """Return whether paired ``losses`` are lower, by ``n_errors`` standard errors."""
    gains = baseline_losses.astype(float) - losses
    sampling_margin = n_errors * gains.std() / np.sqrt(len(gains))
    # Add a tolerance to `margin`, since rounding error can produce a small positive mean of
    # `gains` with zero variance.
    margin = sampling_margin + 2e-4 * baseline_losses.std() + 1e-9
    return bool(gains.mean() > margin)


def compute_log_errors(estimates: NDArray, signals: NDArray, scale: float) -> NDArray:
    """Return each row's log mean squared error, whose mean ranks models as the SNR does.

    Rows more than 40 dB below ``scale`` get less weight, so that many nearly zero rows do
    not dominate a few non-zero ones.
    """
    n_features = signals.shape[1]
    errors = compute_row_energies((estimates - signals) / scale).astype(float) / n_features
    powers = compute_row_energies(signals / scale).astype(float) / n_features
    # Clip `errors` at -80 dB, so that floating-point rounding does not affect the ranking.
    return np.log(np.maximum(errors, 1e-8)) * (1e4 * powers).clip(0.01, 1)


def select_best_candidate[Name](
    candidates: Mapping[Name, Callable[[NDArray], NDArray]],
    indices: NDArray,
    initial_count: int,
) -> Name:
    """Return the first candidate whose loss is within one standard error of the lowest.

    Each candidate maps row indices to their losses. All are evaluated on ``initial_count``
    of ``indices``, and the count then doubles in each round. A candidate that is three
    standard errors worse than the best is eliminated early.
    """
    losses = {name: np.empty(0) for name in candidates}
    evaluated_count = 0
    while len(losses) > 1:
        new_indices = indices[evaluated_count : max(initial_count, 2 * evaluated_count)]
        if not len(new_indices):
            break
        losses = {
            name: np.r_[previous, candidates[name](new_indices)]
            for name, previous in losses.items()
        }
        evaluated_count += len(new_indices)
        best_losses = min(losses.values(), key=np.mean)
        n_errors = 3 if evaluated_count < len(indices) else 1
        losses = {
            name: values
            for name, values in losses.items()
            if not has_lower_loss(best_losses, values, n_errors)
        }
    return next(iter(losses))
