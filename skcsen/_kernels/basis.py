"""Incremental Gram-Schmidt orthogonalisation of the atoms that a pursuit selects.

The orthonormal vectors ``q[i]`` are never formed. Row ``i`` of ``basis`` holds the
correlation of every atom with ``q[i]``, and ``projections[i]`` is the coordinate of the
measurement along ``q[i]``. Selecting atom ``j`` in step ``k`` computes::

    weights = conj(basis[:k, j])
    pivot = 1 - norm(weights)**2
    basis[k] = (gram[j] - weights @ basis[:k]) / sqrt(pivot)
    projections[k] = correlations[j] / sqrt(pivot)
    correlations -= projections[k] * basis[k]

A step therefore costs one pass over ``basis`` and no triangular solve. ``basis`` is stored
in column tiles that are one SIMD vector wide, so that a pass reads memory sequentially and
keeps its accumulators in registers.

Atoms are ranked by the score ``max(correlation, sign_factor * correlation)``, where
``sign_factor`` is -1 for the absolute value, or 0 for non-negative codes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.simd import (
    compute_elementwise_maximum,
    count_lanes,
    find_max_lane,
    get_lane_count,
    load_vector,
    prefetch_vector,
    round_up_to_vectors,
    store_vector,
)
from skcsen._kernels.vectors import compute_energy, compute_squared_magnitude

#: The maximum number of candidate atoms whose basis rows are computed speculatively.
POOL_SIZE = 6


class PursuitWorkspace(NamedTuple):
    """The buffers of a pursuit, which are reused for each row of a batch."""

    basis: NDArray  # (n_tiles, max_atoms | 1, lane_count)
    correlations: NDArray  # (padded n_atoms,): the atom-residual correlations
    lane_peaks: NDArray  # (lane_count,): the maximum score in each SIMD lane
    #: (POOL_SIZE + 1, padded n_atoms): partially orthogonalised rows, then a scratch row.
    pool_rows: NDArray
    #: (2, POOL_SIZE): for each pool slot, the atom index (-1 if empty) and the number of
    #: basis rows already subtracted.
    pool_state: NDArray
    weights: NDArray  # (2, max_atoms): two columns of the basis
    projections: NDArray  # (max_atoms,)
    coefs: NDArray  # (max_atoms,)
    previous_coefs: NDArray  # (max_atoms,)
    support: NDArray  # (max_atoms,)
    scan_direction: NDArray  # (1,): 1 or -1, the tile order of the last speculative pass
    gains: NDArray  # (3 * max_atoms,): the decrease in residual energy at each step
    residual: NDArray  # (m,)

    @classmethod
    def allocate_arrays(
        cls, max_atoms: int, n_atoms: int, m: int, dtype: np.dtype
    ) -> "PursuitWorkspace":
        """Allocate buffers to select ``max_atoms`` of ``n_atoms`` atoms of length ``m``."""
        width = round_up_to_vectors(n_atoms)
        # An odd height maps successive tiles to different cache sets.
        height = max_atoms | 1
        # Align the rows to 64-byte cache lines, which makes vector loads faster.
        n_bytes = (height + POOL_SIZE + 2) * width * dtype.itemsize
        buffer = np.zeros(n_bytes + 64, np.uint8)
        offset = -buffer.ctypes.data % 64
        rows = buffer[offset : offset + n_bytes].view(dtype).reshape(-1, width)
        projections, coefs, previous_coefs = np.zeros((3, max_atoms), dtype)
        return cls(
            basis=rows[:height].reshape(-1, height, get_lane_count(dtype)),
            correlations=rows[height],
            lane_peaks=np.zeros(get_lane_count(dtype), dtype),
            pool_rows=rows[height + 1 :],
            pool_state=np.zeros((2, POOL_SIZE), np.int64),
            weights=np.zeros((2, max_atoms), dtype),
            projections=projections,
            coefs=coefs,
            previous_coefs=previous_coefs,
            support=np.zeros(max_atoms, np.int64),
            scan_direction=np.zeros(1, np.int64),
            # A non-negative pursuit also removes atoms, so its step count can exceed
            # max_atoms.
            gains=np.zeros(3 * max_atoms),
            residual=np.zeros(m, dtype),
        )


@compile_inline_loop
def find_lane_peaks(
    correlations: NDArray, n: int, sign_factor: float, lane_peaks: NDArray
) -> None:
    """Write the maximum score of ``correlations[:n]`` in each lane to ``lane_peaks``."""
    peaks = sign_factor * load_vector(correlations, 0)
    for tile in range(-(-n // count_lanes(correlations))):
        values = load_vector(correlations, tile)
        peaks = compute_elementwise_maximum(
            peaks, compute_elementwise_maximum(values, sign_factor * values)
        )
    store_vector(lane_peaks, 0, peaks)


@compile_inline_loop
def pop_best_atom(correlations: NDArray, positive: bool, lane_peaks: NDArray) -> int:
    """Return the best atom of the lane with the largest peak, and set that peak to -1."""
    lane = find_max_lane(load_vector(lane_peaks, 0))
    lane_peaks[lane] = -1
    best_atom = 0
    best_score = -np.inf
    for j in range(lane, len(correlations), count_lanes(correlations)):
        value = correlations[np.uintp(j)]
        score = value.real if positive else compute_squared_magnitude(value)
        if score > best_score:
            best_atom = j
            best_score = score
    return best_atom


@compile_inline_loop
def read_column(basis: NDArray, j: int, k: int, out: NDArray) -> float:
    """Write atom ``j``'s coordinates along ``q[:k]`` to ``out``; return their energy."""
    tile, lane = divmod(np.uintp(j), np.uintp(count_lanes(basis)))
    for i in range(k):
        out[i] = np.conj(basis[tile, i, lane])
    return compute_energy(out[:k])


@compile_inline_loop
def extend_basis(
    basis: NDArray,
    k: int,
    n_subtracted: int,
    source_row: NDArray,
    weights: NDArray,
    scale: float,
    projection: float,
    correlations: NDArray,
    n: int,
    sign_factor: float,
    lane_peaks: NDArray,
) -> None:
    """Write row ``k`` of ``basis``, and update ``correlations`` and ``lane_peaks``.

    ``source_row`` is the new atom's Gram row, already orthogonalised against the first
    ``n_subtracted`` rows of ``basis``. ``scale`` is ``1 / sqrt(pivot)``.
    """
    peaks = load_vector(correlations, 0) - load_vector(correlations, 0)
    for tile in range(-(-n // count_lanes(basis))):
        prefetch_vector(source_row, tile + 8)
        offset = tile * basis.shape[1]
        new_row = load_vector(source_row, tile)
        for i in range(n_subtracted, k):
            new_row = new_row - weights[np.uintp(i)] * load_vector(basis, offset + i)
        new_row = scale * new_row
        store_vector(basis, offset + k, new_row)
        values = load_vector(correlations, tile) - projection * new_row
        store_vector(correlations, tile, values)
        peaks = compute_elementwise_maximum(
            peaks, compute_elementwise_maximum(values, sign_factor * values)
        )
    store_vector(lane_peaks, 0, peaks)


@compile_inline_loop
def find_pool_slot(j: int, pool_state: NDArray) -> int:
    """Return the pool slot of atom ``j``, or -1 if it has none."""
    for slot in range(POOL_SIZE):
        if pool_state[0, slot] == j:
            return slot
    return -1


@compile_inline_loop
def orthogonalize_candidates(
    j: int,
    k: int,
    gram: NDArray,
    positive: bool,
    correlations: NDArray,
    workspace: PursuitWorkspace,
) -> None:
    """Orthogonalise atom ``j`` into the scratch row, and a second candidate into the pool.

    A pass over ``basis`` is memory-bound, so two atoms share one pass. If a later step
    selects the candidate, it subtracts only the basis rows from ``k`` onwards.
    ``workspace.weights[0]`` must hold column ``j`` of ``basis``.
    """
    basis = workspace.basis
    selected_weights = workspace.weights[0]
    candidate_weights = workspace.weights[1]
    slot = _assign_pool_slot(k, positive, correlations, workspace)
    read_column(basis, workspace.pool_state[0, slot], k, candidate_weights)
    selected_gram = gram[j]
    candidate_gram = gram[workspace.pool_state[0, slot]]
    n_tiles = -(-len(correlations) // count_lanes(basis))
    # Alternate `scan_direction`, so that each pass starts on the tiles still in the CPU
    # cache.
    direction = -workspace.scan_direction[0]
    workspace.scan_direction[0] = direction
    for index in range(n_tiles):
        tile = index if direction > 0 else n_tiles - 1 - index
        prefetch_vector(selected_gram, tile + 6 * direction)
        prefetch_vector(candidate_gram, tile + 6 * direction)
        selected_row = load_vector(selected_gram, tile)
        candidate_row = load_vector(candidate_gram, tile)
        offset = tile * basis.shape[1]
        for i in range(k):
            basis_row = load_vector(basis, offset + i)
            selected_row = selected_row - selected_weights[i] * basis_row
            candidate_row = candidate_row - candidate_weights[i] * basis_row
        store_vector(workspace.pool_rows[POOL_SIZE], tile, selected_row)
        store_vector(workspace.pool_rows[slot], tile, candidate_row)


@compile_inline_loop
def _assign_pool_slot(
    k: int, positive: bool, correlations: NDArray, workspace: PursuitWorkspace
) -> int:
    """Assign a slot to the highest-scoring atom outside the pool, and return the slot.

    If no slot is free, evict the pooled atom with the smallest correlation magnitude.
    """
    pool_state = workspace.pool_state
    candidate = 0
    for _ in range(POOL_SIZE):
        candidate = pop_best_atom(correlations, positive, workspace.lane_peaks)
        if find_pool_slot(candidate, pool_state) < 0:
            break
    slot = 0
    min_score = np.inf
    for i in range(POOL_SIZE):
        score = (
            -1.0
            if pool_state[0, i] < 0
            else compute_squared_magnitude(correlations[pool_state[0, i]])
        )
        if score < min_score:
            slot = i
            min_score = score
    pool_state[0, slot] = candidate
    pool_state[1, slot] = k
    return slot


@compile_inline_loop
def solve_coefficients(k: int, workspace: PursuitWorkspace) -> None:
    """Write the least-squares coefficients of ``support[:k]`` to ``workspace.coefs``."""
    coefs = workspace.coefs
    column = workspace.weights[1]
    for i in range(k):
        coefs[i] = workspace.projections[i]
    for i in range(k - 1, -1, -1):
        read_column(workspace.basis, workspace.support[i], i + 1, column)
        coef = coefs[i] / column[i].real
        coefs[i] = coef
        for j in range(i):
            coefs[j] -= coef * column[j]


@compile_loop
def remove_basis_atom(position: int, k: int, workspace: PursuitWorkspace) -> None:
    """Remove ``support[position]`` by Givens rotations, which leaves ``k`` real atoms.

    Row ``k`` of ``basis`` and ``projections[k]`` then describe the removed direction.
    """
    basis = workspace.basis
    projections = workspace.projections
    support = workspace.support
    for i in range(position, k):
        support[i] = support[i + 1]
        workspace.previous_coefs[i] = workspace.previous_coefs[i + 1]
        tile, lane = divmod(support[i], count_lanes(basis))
        diagonal = basis[tile, i, lane].real
        subdiagonal = basis[tile, i + 1, lane].real
        cos = diagonal / np.hypot(diagonal, subdiagonal)
        sin = subdiagonal / np.hypot(diagonal, subdiagonal)
        upper_projection = cos * projections[i] + sin * projections[i + 1]
        lower_projection = cos * projections[i + 1] - sin * projections[i]
        projections[i] = upper_projection
        projections[i + 1] = lower_projection
        for tile in range(len(basis)):
            index = tile * basis.shape[1] + i
            upper_row = load_vector(basis, index)
            lower_row = load_vector(basis, index + 1)
            store_vector(basis, index, cos * upper_row - -sin * lower_row)
            store_vector(basis, index + 1, cos * lower_row - sin * upper_row)
