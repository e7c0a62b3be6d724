"""Linear algebra that several estimators need."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from skcsen._base.arrays import cast_to_precision


def normalize_columns(matrix: NDArray) -> NDArray:
    """Scale each non-zero column to unit norm."""
    norms = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(norms > 0, norms, 1)


def solve_ridge(inputs: NDArray, targets: NDArray | None, penalty: float) -> NDArray:
    """Return the ``W`` that minimises ``norm(inputs @ W - targets)**2 + p * norm(W)**2``.

    ``p`` is ``penalty`` times the mean diagonal of the smaller Gram matrix of ``inputs``.
    If ``targets`` is ``None``, the result is the matrix that maps targets to ``W``.
    """
    is_wide = inputs.shape[1] > inputs.shape[0]
    adjoint = inputs.conj().T
    gram = cast_to_precision(inputs @ adjoint if is_wide else adjoint @ inputs, float)
    gram[np.diag_indices_from(gram)] += penalty * (gram.diagonal().mean() or 1)
    factor = linalg.cho_factor(gram)
    if is_wide:
        inverse = linalg.cho_solve(factor, inputs).conj().T
        return inverse if targets is None else inverse @ targets
    return linalg.cho_solve(factor, adjoint if targets is None else adjoint @ targets)


def compute_ridge_inverse(matrix: NDArray, penalty: float) -> NDArray:
    """Return ``inv(A' A + p * I) A'`` for ``A = matrix``, by its SVD.

    ``p`` is ``penalty`` times the columns' mean squared norm, and may be zero.
    """
    left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    is_nonzero = singular > singular[0] * max(matrix.shape) * np.finfo(float).eps
    penalty *= np.square(singular).sum() / matrix.shape[1]
    gains = singular[is_nonzero] / (singular[is_nonzero] ** 2 + penalty)
    return (right[is_nonzero].conj().T * gains) @ left[:, is_nonzero].conj().T


def compute_sorted_eigenvectors(covariance: NDArray) -> NDArray:
    """Return the eigenvectors as columns, by decreasing eigenvalue."""
    return np.linalg.eigh(covariance)[1][:, ::-1].copy()
