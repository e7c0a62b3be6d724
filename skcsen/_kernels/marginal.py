"""The terms of a Gaussian log density, with missing measurements marginalised out.

Let ``P`` be the precision matrix, ``z`` the centred row, and the rows of ``U`` the
directions of its missing measurements. The marginal's squared Mahalanobis distance is the
minimum over ``t`` of ``(z + t U) P (z + t U)'``, and the determinant of its precision is
``det(P) / det(U P U')``. Gaussian elimination on ``[U; z] P [U; z]'`` gives both. Each SIMD
lane evaluates one noise level.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.simd import load_vector, store_vector

#: The number of noise levels, which equals the lane count of a float64 SIMD vector.
N_LEVELS = 16
#: The maximum number of entries of the projected precision matrix ``U P U'`` that are
#: cached across rows.
MAX_CACHE_ENTRIES = 2**16


class MarginalWorkspace(NamedTuple):
    """The buffers for evaluating one Gaussian component."""

    gram: NDArray  # ((max_missing + 1)**2, N_LEVELS): [U; z] P [U; z]', flattened
    #: (2, N_LEVELS): the current reciprocal pivot, and the running product of reciprocal
    #: pivots.
    pivots: NDArray
    #: (m, N_LEVELS): -z P, for the centred row z and the precision matrix P.
    weighted_row: NDArray
    cache_values: NDArray  # (n_slots, N_LEVELS): a direct-mapped cache of entries of U P U'
    cache_keys: NDArray  # (n_slots,): the encoded pair of measurement indices, or -1

    @classmethod
    def allocate_arrays(
        cls, max_missing: int, n_measurements: int, m: int
    ) -> "MarginalWorkspace":
        """Allocate buffers for rows of length ``m`` with up to ``max_missing`` missing."""
        n_slots = min(n_measurements**2, MAX_CACHE_ENTRIES)
        return cls(
            gram=np.empty(((max_missing + 1) ** 2, N_LEVELS)),
            pivots=np.empty((2, N_LEVELS)),
            weighted_row=np.empty((m, N_LEVELS)),
            cache_values=np.empty((n_slots, N_LEVELS)),
            cache_keys=np.empty(n_slots, np.int64),
        )


@compile_inline_loop
def _compute_negated_product(weights: NDArray, matrix: NDArray) -> Any:
    """Return ``-weights @ matrix`` as a SIMD vector, for ``matrix`` of shape (m, N_LEVELS).

    Two independent accumulators provide instruction-level parallelism.
    """
    m = len(weights)
    even_sum = odd_sum = 0.0 * load_vector(matrix, 0)
    for pair in range(m // 2):
        axis = 2 * pair
        even_sum = even_sum - weights[np.uintp(axis)] * load_vector(matrix, axis)
        odd_sum = odd_sum - weights[np.uintp(axis + 1)] * load_vector(matrix, axis + 1)
    if m % 2:
        even_sum = even_sum - weights[m - 1] * load_vector(matrix, m - 1)
    return even_sum - -1.0 * odd_sum


@compile_loop
def _fill_gram(
    z: NDArray,
    directions: NDArray,
    precisions: NDArray,
    missing_indices: NDArray,
    workspace: MarginalWorkspace,
) -> None:
    """Write the lower triangle of ``gram``, with ``U = directions[missing_indices]``."""
    k = len(missing_indices)
    gram = workspace.gram
    weighted_row = workspace.weighted_row
    for axis in range(len(z)):
        store_vector(weighted_row, axis, -z[axis] * load_vector(precisions, axis))
    store_vector(gram, k * (k + 1) + k, _compute_negated_product(z, weighted_row))
    for i in range(k):
        u_i = directions[missing_indices[i]]
        store_vector(gram, k * (k + 1) + i, _compute_negated_product(u_i, weighted_row))
        for j in range(i + 1):
            key = missing_indices[i] * len(directions) + missing_indices[j]
            slot = key
            if slot >= len(workspace.cache_keys):
                slot %= len(workspace.cache_keys)
            if workspace.cache_keys[slot] != key:
                u_j = directions[missing_indices[j]]
                total = 0.0 * load_vector(precisions, 0)
                for axis in range(len(z)):
                    total = total - (-u_i[axis] * u_j[axis]) * load_vector(precisions, axis)
                store_vector(workspace.cache_values, slot, total)
                workspace.cache_keys[slot] = key
            store_vector(gram, i * (k + 1) + j, load_vector(workspace.cache_values, slot))


@compile_loop
def marginalize_rows(
    rotated_rows: NDArray,
    directions: NDArray,
    precisions: NDArray,
    missing_indices: NDArray,
    prior_precisions: NDArray,
    workspace: MarginalWorkspace,
    distances: NDArray,
    log_determinants: NDArray,
) -> None:
    """Compute each row's squared distance and ``log(det(U P U'))`` at each noise level.

    Parameters
    ----------
    rotated_rows : ndarray of shape (n_rows, m)
        The centred rows ``z``, in the eigenbasis of the Gaussian.
    directions : ndarray of shape (n_measurements, m)
        The direction of each measurement, in that basis.
    precisions : ndarray of shape (m, N_LEVELS)
        The eigenvalues of ``P``.
    missing_indices : ndarray of shape (n_rows, max_missing)
        The indices of each row's missing measurements, padded with -1.
    prior_precisions : ndarray of shape (n_rows, max_missing, max_missing)
        A prior precision matrix of ``t``, which is added to ``U P U'``.
    workspace : MarginalWorkspace
        Scratch buffers.
    distances, log_determinants : ndarray of shape (n_rows, N_LEVELS)
        The outputs.
    """
    gram = workspace.gram
    pivots = workspace.pivots
    for slot in range(len(workspace.cache_keys)):
        workspace.cache_keys[slot] = -1
    for row in range(len(rotated_rows)):
        k = 0
        while k < missing_indices.shape[1] and missing_indices[row, k] >= 0:
            k += 1
        stride = k + 1
        _fill_gram(
            rotated_rows[row], directions, precisions, missing_indices[row, :k], workspace
        )
        for level in range(N_LEVELS):
            pivots[1, level] = 1
            log_determinants[row, level] = 0
        for i in range(k):
            for j in range(i + 1):
                entry = load_vector(gram, i * stride + j)
                # pivots[1] is all ones, so the product broadcasts prior_precisions[row, i,
                # j] to all SIMD lanes.
                entry = entry - -prior_precisions[row, i, j] * load_vector(pivots, 1)
                store_vector(gram, i * stride + j, entry)
        for pivot in range(k):
            diagonal = gram[pivot * stride + pivot]
            for level in range(N_LEVELS):
                pivots[0, level] = 1 / max(diagonal[level], 1e-12)
            inverse_pivot = load_vector(pivots, 0)
            store_vector(pivots, 1, inverse_pivot * load_vector(pivots, 1))
            for i in range(pivot + 1, stride):
                factor = inverse_pivot * load_vector(gram, i * stride + pivot)
                for j in range(pivot + 1, i + 1):
                    update = factor * load_vector(gram, j * stride + pivot)
                    index = i * stride + j
                    store_vector(gram, index, load_vector(gram, index) - update)
            # Accumulate the logarithm of the pivot product every 16 pivots, to prevent
            # overflow and underflow.
            if pivot % 16 == 15 or pivot == k - 1:
                for level in range(N_LEVELS):
                    log_determinants[row, level] -= np.log(pivots[1, level])
                    pivots[1, level] = 1
        for level in range(N_LEVELS):
            distances[row, level] = max(gram[k * stride + k, level], 0.0)
