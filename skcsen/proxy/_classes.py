"""Label validation, atom selection and score calibration for classification."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax
from sklearn.base import BaseEstimator
from sklearn.preprocessing import normalize
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skcsen._base.arrays import apply_leaky_relu, compute_rms
from skcsen._base.types import FloatArray, IntArray
from skcsen._base.validation import (
    check_integer_range,
    check_no_masked_entries,
    check_target_length,
)

#: The maximum number of training samples used as atoms, unless there are more classes.
#: The kernel matrix needs O(n_atoms**2) memory, and its inverse O(n_atoms**3) time.
MAX_ATOMS = 4096
#: The precision of the Gaussian prior on each standardized readout weight.
READOUT_PENALTY = 0.1


def check_labels(
    estimator: BaseEstimator, y: ArrayLike | None, n_samples: int
) -> tuple[NDArray, IntArray]:
    """Validate ``y``, and return the sorted classes and each row's class index."""
    check_target_length(estimator, y)
    check_no_masked_entries(y, "y")
    labels = check_array(
        column_or_1d(y, warn=True), dtype=None, ensure_2d=False, input_name="y"
    )
    check_target_length(estimator, labels, n_samples)
    check_classification_targets(labels)
    return np.unique(labels, return_inverse=True)


def select_atom_indices(
    labels: IntArray, max_atoms_per_class: int | None = None
) -> IntArray:
    """Return the indices of the rows to use as atoms, sorted by class.

    The rows are evenly spaced within each class. ``max_atoms_per_class`` defaults to the
    largest value for which the total is at most ``MAX_ATOMS``.
    """
    class_sizes = np.bincount(labels)
    if max_atoms_per_class is None:
        limits = np.arange(1, min(int(class_sizes.max()), MAX_ATOMS) + 1)
        # totals[i] is the sum of minimum(class_sizes, limits[i]).
        totals = np.cumsum(len(class_sizes) - np.searchsorted(np.sort(class_sizes), limits))
        max_atoms_per_class = max(1, int(np.count_nonzero(totals <= MAX_ATOMS)))
    check_integer_range(max_atoms_per_class, "n_atoms_per_class")
    class_members = np.split(np.argsort(labels, kind="stable"), np.cumsum(class_sizes)[:-1])
    atom_counts = np.minimum(class_sizes, max_atoms_per_class)
    return np.concatenate(
        [
            members[np.arange(atom_count) * len(members) // atom_count]
            for members, atom_count in zip(class_members, atom_counts, strict=True)
        ]
    )


def sum_by_class(values: NDArray, atom_labels: IntArray) -> FloatArray:
    """Sum ``values``, (n_rows, n_atoms), over each class. ``atom_labels`` is sorted."""
    start_indices = np.flatnonzero(np.diff(atom_labels, prepend=-1))
    return np.add.reduceat(values, start_indices, axis=1, dtype=float)


def fit_inverse_temperature(
    scores: FloatArray, labels: IntArray
) -> tuple[float, FloatArray]:
    """Return the ``beta`` that minimizes the log loss of ``softmax(beta * scores)``.

    The log loss of each row is returned with it.
    """
    score_std = float(np.std(scores - scores.mean(axis=1, keepdims=True))) or 1.0
    # Label smoothing keeps beta finite if the scores classify every row correctly.
    smoothing = 1 / (len(labels) + 2)

    def compute_losses(log_beta: float) -> FloatArray:
        log_probabilities = log_softmax(scores * (np.exp(log_beta) / score_std), axis=1)
        label_terms = log_probabilities[np.arange(len(labels)), labels]
        return -(1 - smoothing) * label_terms - smoothing * log_probabilities.mean(axis=1)

    result = minimize_scalar(
        lambda log_beta: compute_losses(log_beta).mean(),
        bounds=(-6, 6),
        options={"xatol": 1e-3},
    )
    return float(np.exp(result.x) / score_std), compute_losses(result.x)


def compute_log_class_sizes(atom_labels: IntArray) -> FloatArray:
    """Return the logarithm of each class's number of atoms, centered on zero."""
    log_sizes = np.log(np.bincount(atom_labels))
    return log_sizes - log_sizes.mean()


def fit_readout(
    codes: FloatArray, atom_labels: IntArray, labels: IntArray
) -> tuple[FloatArray, float]:
    """Return the weights, (7, n_classes), of :func:`apply_readout`, and their log loss.

    A class has one weight for each of the six :func:`_generate_code_features`, and a bias.
    Negative coefficients get separate weights, because they are evidence against a class
    that is a cluster, but for a class that is a subspace. A class with more atoms has
    larger sums, so each weight is an affine function of the log class size.

    The weights are fitted by multinomial logistic regression, with an L2 penalty towards
    the calibrated leaky ReLU :func:`apply_leaky_relu`.
    """
    # Omit classes that are absent from `labels`, which would bias the class size slopes.
    classes = np.unique(labels)
    log_sizes = compute_log_class_sizes(atom_labels)
    log_sizes -= log_sizes[classes].mean()
    # Subsample the rows so that n_rows * n_classes is at most about 2**20.
    stride = -(-len(labels) * len(log_sizes) // 2**20)
    codes = codes[::stride]
    labels = labels[::stride]
    inverse_temperature, _ = fit_inverse_temperature(
        sum_by_class(apply_leaky_relu(codes), atom_labels), labels
    )
    negative_slope = -apply_leaky_relu(np.array(-1.0))
    initial_weights = inverse_temperature * np.r_[1, negative_slope, np.zeros(5)]

    class_sums = np.stack(  # (n_rows, n_classes, 6)
        [
            sum_by_class(feature, atom_labels)[:, classes]
            for feature in _generate_code_features(codes)
        ],
        axis=2,
    )
    # Use one scale in `pair_scales` for the positive and negative parts of each feature.
    centered_sums = (class_sums - class_sums.mean(axis=1, keepdims=True)).reshape(-1, 3, 2)
    pair_scales = [compute_rms(pair) for pair in centered_sums.swapaxes(0, 1)]
    feature_scales = np.r_[np.repeat(pair_scales, 2), 1]
    features = np.dstack([class_sums, np.ones(class_sums.shape[:2])])
    initial_scores = features @ initial_weights
    features = np.dstack([features, features * log_sizes[classes, None]])
    features /= np.tile(feature_scales, 2)
    smoothing = 1 / (len(labels) + 2)  # label smoothing, as in fit_inverse_temperature
    targets = (1 - smoothing) * (labels[:, None] == classes) + smoothing / len(classes)

    def compute_loss_and_gradient(offsets: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = log_softmax(initial_scores + features @ offsets, axis=1)
        penalty = READOUT_PENALTY * offsets @ offsets / 2
        loss = penalty - np.sum(targets * log_probabilities)
        errors = np.exp(log_probabilities) - targets
        return loss, READOUT_PENALTY * offsets + np.tensordot(errors, features, 2)

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(features.shape[2]),
        jac=True,
        method="BFGS",
        tol=1e-4,
    )
    intercepts, slopes = result.x.reshape(2, -1, 1) / feature_scales[:, None]
    weights = initial_weights[:, None] + intercepts + slopes * log_sizes
    return weights, result.fun / len(labels)


def apply_readout(
    codes: FloatArray, atom_labels: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the contribution, (n_rows, n_atoms), of each atom to its class's logit."""
    *feature_weights, class_biases = weights[:, atom_labels]
    atom_biases = class_biases / np.bincount(atom_labels)[atom_labels]
    features = _generate_code_features(codes)
    terms = (
        weight * feature for weight, feature in zip(feature_weights, features, strict=True)
    )
    return sum(terms, atom_biases)


def _generate_code_features(codes: FloatArray) -> Iterator[FloatArray]:
    """Yield the positive and negative parts of ``codes``, ``u`` and ``u * abs(u)``.

    ``u`` is ``codes`` with each row scaled to unit norm.
    """
    normalized = normalize(codes)
    for values in (codes, normalized, normalized * np.abs(normalized)):
        yield values.clip(0)
        yield values.clip(None, 0)
