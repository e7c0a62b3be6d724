"""Maximum-likelihood atom powers for a snapshot set, by coordinate descent.

The method is that of Haghighatshoar, Jung and Caire (2018). With ``'`` for the conjugate
transpose, ``atoms`` of shape (n, m) and snapshots ``X`` scaled so that ``X' X`` is their
sample covariance, it minimises over non-negative ``powers``::

    log(det(C)) + trace(inv(C) X' X),    C = atoms' diag(powers) atoms + noise_variance * I

The coordinate update for an atom ``a`` is ``(energy / precision - 1) / precision``, where
``energy = norm(X inv(C) a')**2`` and ``precision = a inv(C) a'``. The state is the matrix
``inv(C) [I, X']``, so one product with ``a`` gives both, and a rank-one update follows each
step. Real problems are solved in complex arithmetic.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.simd import count_lanes, get_lane_count, load_vector, store_vector

#: The lower bound on ``1 + step * precision``, the denominator of the rank-one update,
#: whose reciprocal amplifies rounding errors.
MIN_RATIO = 1e-3


class CovarianceWorkspace(NamedTuple):
    """Complex buffers, each with a float view for SIMD loads and stores."""

    state: NDArray  # (m, width): inv(C) [I, X'], padded with zeros
    state_floats: NDArray  # (m, 2 * width)
    products: NDArray  # (2, width): atom @ state, and 1j * (atom @ state)
    product_floats: NDArray  # (2, 2 * width)

    @classmethod
    def allocate_arrays(cls, n_snapshots: int, m: int) -> "CovarianceWorkspace":
        """Allocate buffers for one set of ``n_snapshots`` snapshots of length ``m``."""
        width = m + n_snapshots
        width += -width % (get_lane_count(np.dtype(float)) // 2)
        state = np.zeros((m, width), complex)
        products = np.zeros((2, width), complex)
        return cls(
            state=state,
            state_floats=state.view(float),
            products=products,
            product_floats=products.view(float),
        )


@compile_loop
def _compute_atom_statistics(
    atoms: NDArray, j: int, workspace: CovarianceWorkspace
) -> tuple[float, float]:
    """Return atom ``j``'s ``energy`` and ``precision``, and write ``products[0]``."""
    state = workspace.state_floats
    products = workspace.products
    m = atoms.shape[1]
    n_vectors = state.shape[1] // count_lanes(state)
    # Multiply the state by the real and the imaginary part of the atom separately.
    for vector_index in range(n_vectors):
        first_row = load_vector(state, vector_index)
        real_sum = atoms[j, 0].real * first_row
        imaginary_sum = atoms[j, 0].imag * first_row
        for i in range(1, m):
            row = load_vector(state, i * n_vectors + vector_index)
            real_sum = real_sum - (-atoms[j, i].real) * row
            imaginary_sum = imaginary_sum - (-atoms[j, i].imag) * row
        store_vector(workspace.product_floats, vector_index, real_sum)
        store_vector(workspace.product_floats, n_vectors + vector_index, imaginary_sum)
    energy = precision = 0.0
    for i in range(products.shape[1]):
        real_term = products[0, i]
        imaginary_term = products[1, i]
        products[0, i] = complex(
            real_term.real - imaginary_term.imag, real_term.imag + imaginary_term.real
        )
    for i in range(m):
        precision += products[0, i].real * atoms[j, i].real
        precision += products[0, i].imag * atoms[j, i].imag
    for i in range(m, products.shape[1]):
        energy += products[0, i].real ** 2 + products[0, i].imag ** 2
    return energy, precision


@compile_loop
def _apply_rank_one_update(factor: float, workspace: CovarianceWorkspace) -> None:
    """Apply the Sherman-Morrison update ``state -= factor * outer(conj(p[:m]), p)``.

    ``p = products[0]`` comes from the last call of :func:`_compute_atom_statistics`.
    """
    state = workspace.state_floats
    products = workspace.products
    product_floats = workspace.product_floats
    n_vectors = state.shape[1] // count_lanes(state)
    for i in range(products.shape[1]):
        products[1, i] = complex(-products[0, i].imag, products[0, i].real)
    for vector_index in range(n_vectors):
        scaled = factor * load_vector(product_floats, vector_index)
        rotated = -factor * load_vector(product_floats, n_vectors + vector_index)
        for i in range(len(state)):
            index = i * n_vectors + vector_index
            weight = products[0, i]
            row = load_vector(state, index) - weight.real * scaled - weight.imag * rotated
            store_vector(state, index, row)


@compile_inline_loop
def _initialize_state(
    X: NDArray,
    atoms: NDArray,
    powers: NDArray,
    noise_variance: float,
    workspace: CovarianceWorkspace,
) -> None:
    """Set ``workspace.state`` to ``inv(C) [I, X']`` for one snapshot set ``X``."""
    state = workspace.state
    m = atoms.shape[1]
    for i in range(m):
        for column in range(state.shape[1]):
            state[i, column] = (column == i) / noise_variance
        for snapshot in range(len(X)):
            state[i, m + snapshot] = np.conj(X[snapshot, i]) * (1 / noise_variance)
    for j in range(len(atoms)):
        if powers[j] > 0:
            precision = _compute_atom_statistics(atoms, j, workspace)[1]
            _apply_rank_one_update(powers[j] / (1 + powers[j] * precision), workspace)


@compile_loop
def update_powers(
    X: NDArray,
    atoms: NDArray,
    noise_variances: NDArray,
    sweep_orders: NDArray,
    max_sweeps: int,
    tol: float,
    workspace: CovarianceWorkspace,
    powers: NDArray,
    statistics: NDArray,
) -> None:
    """Update ``powers``, (n_rows, n), for snapshot sets ``X``, (n_rows, n_snapshots, m).

    The first sweep visits the atoms in ``sweep_orders[row]``, a list terminated by -1.
    Later sweeps skip those with zero power. Iteration stops when ``abs(step) * precision``
    is below ``tol`` for all of them.

    ``statistics``, (n_rows, 2, n + 1), receives each atom's final ``energy`` and
    ``precision``. Its last column holds their sums over the standard basis vectors, which
    are the statistics of the noise.
    """
    n, m = atoms.shape
    for row in range(len(X)):
        _initialize_state(X[row], atoms, powers[row], noise_variances[row], workspace)
        for sweep in range(max_sweeps):
            max_change = 0.0
            for index in range(n):
                j = sweep_orders[row, index]
                if j < 0:
                    break
                if sweep and powers[row, j] == 0:
                    continue
                energy, precision = _compute_atom_statistics(atoms, j, workspace)
                if not precision > 0:
                    continue
                step = (max(energy / precision, MIN_RATIO) - 1) / precision
                step = max(step, -powers[row, j])
                if step:
                    powers[row, j] += step
                    max_change = max(max_change, abs(step) * precision)
                    _apply_rank_one_update(step / (1 + step * precision), workspace)
            if max_change < tol:
                break
        for j in range(n):
            statistics[row, 0, j], statistics[row, 1, j] = _compute_atom_statistics(
                atoms, j, workspace
            )
        energy = trace = 0.0
        for i in range(m):
            trace += workspace.state[i, i].real
            for column in range(2 * m, workspace.state_floats.shape[1]):
                energy += workspace.state_floats[i, column] ** 2
        statistics[row, 0, n] = energy
        statistics[row, 1, n] = trace
