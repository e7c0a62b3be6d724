"""Keep any one training signal from dominating a saved mean or covariance.

These are the two rules of statistical disclosure control, over distinct signals:

- Dominance: :func:`select_typical_rows` excludes a signal whose influence on the
  covariance far exceeds that of the others, and limits the copies of a repeated one.
- Threshold: :func:`merge_small_clusters` leaves no cluster whose mean has too few signals.

They bound what a saved array shows of one signal. They are not differential privacy.
"""

import numpy as np
from scipy import sparse

from skcsen._base.arrays import (
    cast_to_precision,
    compute_column_medians,
    compute_rms,
    compute_row_energies,
    compute_squared_magnitudes,
    generate_row_slices,
    subsample_rows,
)

#: A signal's norm is limited to ``1 / MIN_SIGNAL_COUNT`` of its cluster's summed norms, and
#: its influence to ``MAX_INFLUENCE_RATIO`` times the reference influence.
MIN_SIGNAL_COUNT = 4
MAX_INFLUENCE_RATIO = 4.0
#: Outlier thresholds use the ``REFERENCE_RANK``-th largest value as the reference, so fewer
#: than ``REFERENCE_RANK`` signals are excluded.
REFERENCE_RANK = 8
#: Leverage ignores directions with less than this fraction of one signal's energy.
RIDGE_FRACTION = 0.1
#: The cosine distance attributed to rounding error, and the maximum cosine distance between
#: copies of a signal.
ROUNDING_DISTANCE = 1e-12
MAX_COPY_DISTANCE = 0.01
#: Limits on computation time: the dimensions in which leverages and cosines are computed,
#: and the number of signals that each row is compared with.
LEVERAGE_DIMENSION = 256
COSINE_DIMENSION = 32
WINDOW_SIZE = 4096
#: The label of all-zero rows, which contain no signal data.
ZERO_LABEL = -1


def sketch_rows(signals: np.ndarray) -> np.ndarray:
    """Return the rows at unit power, in at most ``LEVERAGE_DIMENSION`` columns.

    Longer rows pass a CountSketch, which approximately preserves inner products.
    """
    n_features = signals.shape[1]
    scale = compute_rms(signals)
    if n_features <= LEVERAGE_DIMENSION:
        return cast_to_precision(signals, float) / scale
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], size=n_features)
    columns = rng.permutation(n_features) % LEVERAGE_DIMENSION
    projection = sparse.csr_array((signs, (np.arange(n_features), columns)))
    chunks = generate_row_slices(*signals.shape)
    return np.vstack([signals[chunk] @ projection / scale for chunk in chunks])


def label_distinct_signals(sketch: np.ndarray) -> np.ndarray:
    """Return one label for each row, shared by exact, rescaled and noisy copies.

    Two rows are copies if their cosine distance is below ``MAX_COPY_DISTANCE`` and their
    angle is below half the median angle between nearest neighbours. The second condition
    keeps signals distinct in data where most signals are similar.
    """
    labels = np.full(len(sketch), ZERO_LABEL)
    indices = np.flatnonzero(compute_row_energies(sketch))
    if not len(indices):
        return labels
    directions = sketch[indices]
    if sketch.shape[1] > COSINE_DIMENSION:
        shape = (sketch.shape[1], COSINE_DIMENSION)
        directions = directions @ np.random.default_rng(0).standard_normal(shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    min_cosine = 1 - _estimate_copy_distance(directions)
    # Sort by the magnitude of the first coordinate, so that copies of a signal fall within
    # one sliding window.
    order = np.argsort(np.abs(directions[:, 0]), kind="stable")
    representatives = order[:0]
    for chunk in generate_row_slices(len(order), WINDOW_SIZE):
        rows = order[chunk]
        candidates = np.r_[representatives[-WINDOW_SIZE:], rows]
        cosines = np.abs(directions[rows] @ directions[candidates].conj().T)
        matches = candidates[np.argmax(cosines >= min_cosine, axis=1)]
        labels[indices[rows]] = matches
        representatives = np.r_[representatives, rows[matches == rows]]
    return labels


def select_typical_rows(
    signals: np.ndarray, signal_labels: np.ndarray | None = None
) -> np.ndarray:
    """Return the sorted indices of the rows that saved statistics may be computed from.

    A distinct signal is excluded if its influence exceeds ``MAX_INFLUENCE_RATIO`` times
    the reference influence. Each other signal keeps at most the reference number of copies.

    Parameters
    ----------
    signals : ndarray of shape (n_samples, n_features)
        Real or complex rows.
    signal_labels : ndarray of shape (n_samples,), default=None
        The result of :func:`label_distinct_signals`, if it is already known.
    """
    sketch = sketch_rows(signals)
    if signal_labels is None:
        signal_labels = label_distinct_signals(sketch)
    is_selected = signal_labels == ZERO_LABEL
    indices = np.flatnonzero(~is_selected)
    if not len(indices):
        return np.arange(len(signals))
    # Sort by signal label, then by decreasing energy, so that each signal's highest-energy
    # copy is its representative.
    indices = indices[
        np.lexsort((-compute_row_energies(sketch[indices]), signal_labels[indices]))
    ]
    _, starts, copy_counts = np.unique(
        signal_labels[indices], return_index=True, return_counts=True
    )
    influences = _compute_influences(sketch[indices[starts]])
    is_typical = influences <= MAX_INFLUENCE_RATIO * _get_reference(influences)
    selected_counts = np.minimum(copy_counts, _get_reference(copy_counts)) * is_typical
    # Select evenly spaced copies, to preserve the distribution of each signal's scale.
    copy_indices = np.arange(len(indices)) - starts.repeat(copy_counts)
    numerators = selected_counts.repeat(copy_counts)
    denominators = copy_counts.repeat(copy_counts)
    is_selected[indices] = copy_indices * numerators % denominators < numerators
    return np.flatnonzero(is_selected)


def has_enough_signals(signal_labels: np.ndarray, norms: np.ndarray) -> bool:
    """Return whether no signal exceeds ``1 / MIN_SIGNAL_COUNT`` of the summed ``norms``."""
    _, inverse = np.unique(signal_labels, return_inverse=True)
    totals = np.bincount(inverse, weights=norms)
    # The tolerance accepts exactly MIN_SIGNAL_COUNT signals of equal norm.
    return bool(MIN_SIGNAL_COUNT * totals.max() <= (1 + 1e-6) * totals.sum())


def merge_small_clusters(
    points: np.ndarray,
    cluster_labels: np.ndarray,
    signal_labels: np.ndarray,
    norms: np.ndarray,
) -> np.ndarray:
    """Return cluster labels after merging clusters that fail :func:`has_enough_signals`.

    The smallest such cluster is removed first, and each of its rows moves to the nearest
    remaining centre of ``points``. Rows of zeros stay, as a cluster of their own.
    """
    cluster_labels = cluster_labels.copy()
    is_nonzero = signal_labels != ZERO_LABEL
    clusters = {
        label: np.flatnonzero((cluster_labels == label) & is_nonzero)
        for label in np.unique(cluster_labels[is_nonzero])
    }
    centres = {label: points[rows].mean(axis=0) for label, rows in clusters.items()}
    unchecked = set(clusters)
    while unchecked and len(clusters) > 1:
        label = min(unchecked, key=lambda key: (len(clusters[key]), key))
        unchecked.remove(label)
        rows = clusters[label]
        if has_enough_signals(signal_labels[rows], norms[rows]):
            continue
        del clusters[label], centres[label]
        remaining = np.array(list(centres.values()))
        distances = compute_row_energies(remaining) - 2 * points[rows] @ remaining.T
        targets = np.array(list(centres))[distances.argmin(axis=1)]
        cluster_labels[rows] = targets
        for target in np.unique(targets):
            clusters[target] = np.r_[clusters[target], rows[targets == target]]
            unchecked.add(target)
    return cluster_labels


def _estimate_copy_distance(directions: np.ndarray) -> float:
    """Return the cosine distance below which unit rows are copies of one signal."""
    sample = subsample_rows(directions, WINDOW_SIZE)
    distances = 1 - np.abs(subsample_rows(sample, 256) @ sample.conj().T)
    distances[distances < ROUNDING_DISTANCE] = 1
    # Divide by 4 to halve the angle, since cosine distance is quadratic in small angles.
    distance = np.median(distances.min(axis=1)) / 4
    return float(np.clip(distance, ROUNDING_DISTANCE, MAX_COPY_DISTANCE))


def _compute_influences(rows: np.ndarray) -> np.ndarray:
    """Return each row's squared Mahalanobis distance under the scatter of the other rows.

    That is ``h / (1 - h)`` for the ridge leverage ``h``: the largest ratio, over all
    directions, of the row's energy to that of all other rows.
    """
    centred = rows - compute_column_medians(rows)
    energies = compute_row_energies(centred)
    # Scale ``penalties`` with the row energy, since a low-norm row can also be linearly
    # independent of the other rows.
    penalties = RIDGE_FRACTION * np.minimum(energies, _get_reference(energies))
    penalties = penalties.clip(ROUNDING_DISTANCE * (energies.max() or 1))
    if len(rows) > rows.shape[1]:
        eigenvalues, axes = np.linalg.eigh(centred.conj().T @ centred)
        squared_scores = compute_squared_magnitudes(centred @ axes)
    else:
        eigenvalues, axes = np.linalg.eigh(centred @ centred.conj().T)
        squared_scores = compute_squared_magnitudes(axes) * eigenvalues.clip(0)
    leverages = (squared_scores / (eigenvalues.clip(0) + penalties[:, None])).sum(axis=1)
    return leverages / (1 - leverages).clip(ROUNDING_DISTANCE)


def _get_reference(values: np.ndarray) -> np.ndarray:
    """Return the ``REFERENCE_RANK``-th largest value or, of few, the upper quartile."""
    rank = np.clip(len(values) // 4 + 1, 2, REFERENCE_RANK)
    return np.sort(values)[-min(rank, len(values))]
