"""Targets of snapshot sets: signals, which have a snapshot axis, or masks, which do not."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.arrays import compute_rms, compute_squared_magnitudes
from skcsen._base.holdout import group_rows
from skcsen._base.types import IntArray, Shape
from skcsen._base.validation import check_signals


def check_snapshot_signals(
    estimator: BaseEstimator, y: ArrayLike | None, X: NDArray, allow_complex: bool = True
) -> tuple[NDArray, Shape]:
    """Return ``y`` with each signal or mask flattened, and the original shape of one."""
    values, shape = check_signals(estimator, y, len(X), allow_complex=allow_complex)
    if len(shape) == 1:
        return values, shape
    if not shape or shape[0] != X.shape[1]:
        raise ValueError(
            f"X has {X.shape[1]} snapshots, so y must be signals of shape ({len(X)}, "
            f"{X.shape[1]}, n_features) or masks of shape ({len(X)}, n_atoms); got "
            f"{(len(X), *shape)}."
        )
    return values.reshape(*X.shape[:2], -1), shape[1:]


def compute_snapshot_rms(values: NDArray) -> NDArray:
    """Return the root mean square over the snapshot axis, or 2-D ``values`` unchanged."""
    if values.ndim == 2:
        return values
    scale = compute_rms(values)
    return scale * np.sqrt(compute_squared_magnitudes(values / scale).mean(axis=1))


def group_snapshot_samples(
    X: NDArray,
    y: NDArray,
    sample_groups: ArrayLike | None,
    *,
    keep_single_group: bool = False,
) -> IntArray:
    """Apply :func:`group_rows` to samples with or without a snapshot axis."""
    return group_rows(
        X.reshape(len(X), -1),
        y.reshape(len(y), -1),
        sample_groups,
        keep_single_group=keep_single_group,
    )


def match_estimate_shape(truth: NDArray, estimate: NDArray) -> NDArray:
    """Reduce ``truth`` to its RMS over snapshots if ``estimate`` has no snapshot axis."""
    if truth.ndim > 2 and truth.size > estimate.size == truth[:, 0].size:
        flattened = truth.reshape(*truth.shape[:2], -1)
        return compute_snapshot_rms(flattened).reshape(truth[:, 0].shape)
    return truth
