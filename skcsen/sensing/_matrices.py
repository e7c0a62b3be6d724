"""Sensing matrices. Each has ``m`` rows, and columns of about unit norm."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from skcsen._base.types import Shape
from skcsen.operators import FourierOperator, HadamardOperator, Operator
from skcsen.operators._masked import compute_hadamard_shape

#: The non-zero count per column of a sparse binary matrix, sufficient to match the recovery
#: accuracy of a dense matrix.
ONES_PER_COLUMN = 8


def make_gaussian_matrix(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Return independent N(0, 1/m) entries."""
    return rng.standard_normal((m, n)) / np.sqrt(m)


def make_bernoulli_matrix(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Return independent entries of ``+-1 / sqrt(m)``."""
    return rng.choice([-1.0, 1.0], (m, n)) / np.sqrt(m)


def make_sparse_binary_matrix(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Return a matrix with a few equal non-zeros in each column, at random rows."""
    count = max(1, min(ONES_PER_COLUMN, m // 2))
    column = (np.arange(m) < count) / np.sqrt(count)
    return rng.permuted(np.tile(column[:, None], n), axis=0)


def make_hadamard_matrix(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Return random rows of Sylvester's matrix, truncated to the first ``n`` columns.

    The rows are orthogonal if ``n`` is a power of two, and always linearly independent,
    because they are drawn from the first ``n``.
    """
    # Hadamard entry (i, j) is (-1) ** popcount(i & j); XOR folding computes the parity.
    parities = _sample_row_indices(m, n, rng)[:, None] & np.arange(n)
    for shift in (16, 8, 4, 2, 1):
        parities ^= parities >> shift
    return (1 - 2 * (parities & 1)) / np.sqrt(m)


def make_fourier_matrix(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Return random rows of the discrete Fourier transform."""
    cycles = _sample_row_indices(m, n, rng)[:, None] * np.arange(n) % n / n
    return np.exp(-2j * np.pi * cycles) / np.sqrt(m)


def _sample_row_indices(m: int, n: int, rng: np.random.Generator) -> NDArray:
    """Draw ``m`` row indices, including row 0, which alone measures a signal's mean."""
    return np.sort(np.r_[0, 1 + rng.choice(n - 1, m - 1, replace=False)]).astype(int)


def make_random_operator(
    kind: str, m: int, grid: Shape, rng: np.random.Generator
) -> Operator | sparse.csc_array:
    """Return an operator or a sparse matrix of a random ``kind``, for large sizes.

    Gaussian and Bernoulli matrices are replaced by rows of a Hadamard matrix, with a
    random sign on each column.
    """
    n = math.prod(grid)
    if kind == "sparse_binary":
        count = max(1, min(ONES_PER_COLUMN, m // 2))
        # Each column has one non-zero in each of `count` disjoint row ranges.
        edges = np.linspace(0, m, count + 1).astype(int)
        rows = rng.integers(edges[:-1], edges[1:], (n, count))
        starts = count * np.arange(n + 1)
        return sparse.csc_array(
            (np.full(rows.size, count**-0.5), rows.ravel(), starts), (m, n)
        )
    rows = _sample_row_indices(m, n, rng)
    operator: Operator
    if kind == "fourier":
        operator = FourierOperator(
            np.bincount(rows, minlength=n), np.full(n, np.sqrt(n / m))
        )
    else:
        signs = np.ones(n) if kind == "hadamard" else rng.choice([-1.0, 1.0], n)
        operator = HadamardOperator(
            n, rows, gains=signs * np.sqrt(compute_hadamard_shape((n,))[0] / m)
        )
    operator.signal_shape = grid  # the transform is still applied to flattened signals
    return operator


def compute_principal_axes(m: int, signals: NDArray) -> NDArray:
    """Return the ``m`` orthonormal rows that capture most of the signals' energy."""
    if m > len(signals):
        raise ValueError(
            "kind='pca' requires at least as many signals as measurements; got "
            f"n_samples={len(signals)} and n_measurements={m}."
        )
    if len(signals) > signals.shape[1]:
        signals = linalg.qr(signals, mode="raw")[1]
    axes = linalg.svd(signals, full_matrices=False)[2][:m]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1)
    return axes * np.sign(largest)


def optimize_duarte_matrix(
    m: int, dictionary: NDArray, rng: np.random.Generator
) -> NDArray:
    """Return the rows that make the sensed atoms most nearly orthogonal.

    They are the leading eigenvectors of ``D' D``, each divided by the square root of its
    eigenvalue (Duarte-Carvajalino and Sapiro, 2009), scaled to the Frobenius norm of a
    Gaussian matrix.
    """
    n = dictionary.shape[1]
    gram = dictionary.T @ dictionary
    # Add `jitter` to randomise the eigenvectors of repeated eigenvalues. Otherwise LAPACK
    # may return standard basis vectors, each of which measures only one feature.
    jitter = rng.standard_normal((n, n))
    values, vectors = linalg.eigh(gram + 1e-11 * gram.trace() / n * (jitter + jitter.T))
    if values[-m] <= 1e-8 * values[-1] or not gram.any():
        raise ValueError(
            f"dictionary must have rank at least n_measurements={m}; got rank "
            f"{np.count_nonzero(values > 1e-8 * values[-1])}."
        )
    rows = (vectors[:, -m:] / np.sqrt(values[-m:])).T[::-1]
    return rows * (np.sqrt(n) / np.linalg.norm(rows))


RANDOM_KINDS = {
    "gaussian": make_gaussian_matrix,
    "bernoulli": make_bernoulli_matrix,
    "sparse_binary": make_sparse_binary_matrix,
    "hadamard": make_hadamard_matrix,
    "fourier": make_fourier_matrix,
}
