"""Support masks, their statistics, and groups of atoms."""

import warnings
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import mask_largest_coefficients
from skcsen._base.validation import check_integer_range


def compute_support_masks(codes: NDArray, n_nonzero_coefs: int | None) -> NDArray:
    """Return the mask of non-zeros, limited to each row's ``n_nonzero_coefs`` largest."""
    if n_nonzero_coefs is not None:
        check_integer_range(n_nonzero_coefs, "n_nonzero_coefs", 1, codes.shape[1])
        return mask_largest_coefficients(codes, n_nonzero_coefs)
    masks = codes != 0
    if masks.all():
        warnings.warn(
            "The training data has no zero coefficients and n_nonzero_coefs=None, so "
            f"all {codes.shape[1]} atoms are labelled active. Set n_nonzero_coefs to keep "
            "only the largest coefficients of each row.",
            stacklevel=4,
        )
    return masks


def is_mask(y: NDArray) -> bool:
    """Return whether all non-zero entries of ``y`` are equal."""
    masks = y != 0
    return np.array_equal(masks, y == y.flat[masks.argmax()])


def estimate_active_rate(masks: NDArray) -> float:
    """Return the fraction of active entries, smoothed to lie strictly between 0 and 1."""
    return (masks.sum() + 0.5) / (masks.size + 1)


def estimate_atom_frequencies(masks: NDArray) -> NDArray:
    """Return each atom's activation frequency, with one pseudo-row at the mean rate."""
    return (masks.sum(axis=0) + estimate_active_rate(masks)) / (len(masks) + 1)


def make_group_labels(groups: ArrayLike, n_atoms: int) -> NDArray:
    """Return each atom's group index, given a block length or labels."""
    if isinstance(groups, Integral):
        check_integer_range(groups, "groups", 1, n_atoms)
        return np.arange(n_atoms) // int(groups)
    # Some containers, such as h5py.Dataset, cannot convert themselves to dtype=object.
    groups = np.asarray(groups) if hasattr(groups, "__array__") else groups
    labels = np.asarray(groups, dtype=object)
    if labels.shape != (n_atoms,) or any(np.ndim(label) for label in labels):
        raise ValueError(
            f"groups must be a block length, or one label for each of the {n_atoms} "
            f"atoms; got shape {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)[1]
