"""MAP-OMP: a greedy search for the support with the maximum posterior probability.

For white noise of variance ``noise_variance`` and a Gaussian coefficient of variance ``v``,
let ``ridge = noise_variance / v``. Let ``C`` be the covariance of the measurement ``x``
under the current support, divided by ``noise_variance``. Adding an atom ``a``, with
``s = a' inv(C) a`` and ``q = a' inv(C) x``, increases the log posterior by::

    half_dof * (abs(q)**2 / (noise_variance * (s + ridge)) - log(1 + s / ridge)) + log_odds

where ``half_dof`` is 1/2 for real and 1 for complex values. Step ``k`` subtracts an outer
product ``u u'`` from ``inv(C)``, and row ``k`` of ``basis`` holds the correlation of every
atom with ``u``.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_kernel, compile_loop
from skcsen._kernels.vectors import (
    compute_squared_magnitude,
    correlate_atoms,
    subtract_rows,
)


class PursuitState(NamedTuple):
    """The resumable search state of a batch of rows."""

    correlations: NDArray  # (n_rows, n_atoms): q = a' inv(C) x for each atom a
    #: (n_rows, n_atoms): s = a' inv(C) a for each atom a; at most -1 for a selected atom.
    sparsity_factors: NDArray
    basis: NDArray  # (n_rows or 1, max_atoms, n_atoms)
    #: (n_rows, max_atoms): u' x, for each step's rank-one update u u' of inv(C).
    projections: NDArray
    pivots: NDArray  # (n_rows, max_atoms): sqrt(sparsity_factor + ridge) for each step
    support: NDArray  # (n_rows, max_atoms)
    sizes: NDArray  # (n_rows,): the support sizes

    @classmethod
    def from_measurements(
        cls, X: NDArray, atoms: NDArray, max_atoms: int, shared: bool
    ) -> "PursuitState":
        """Return the state with an empty support for each row of ``X``, (n_rows, m).

        If ``shared``, all rows reuse one ``basis``, and the search cannot be resumed.
        """
        n_rows = len(X)
        return cls(
            correlations=X @ atoms.conj().T,
            sparsity_factors=np.tile(1.0 * atoms.any(axis=1), (n_rows, 1)),
            basis=np.empty((1 if shared else n_rows, max_atoms, len(atoms)), X.dtype),
            projections=np.zeros((n_rows, max_atoms), X.dtype),
            pivots=np.zeros((n_rows, max_atoms)),
            support=np.zeros((n_rows, max_atoms), np.int64),
            sizes=np.zeros(n_rows, np.int64),
        )


@compile_kernel
def run_map_pursuit(
    row_indices: NDArray,
    state: PursuitState,
    atoms: NDArray,
    gram: NDArray,
    noise_variances: NDArray,
    ridges: NDArray,
    log_odds: NDArray,
    initial_supports: NDArray,
    max_steps: int,
    positive: bool,
    codes: NDArray,
) -> None:
    """Add each row's ``initial_supports``, and then take up to ``max_steps`` greedy steps.

    ``initial_supports`` is padded with -1. ``ridges``, ``log_odds`` and ``codes`` have
    shape (n_rows, n_atoms). ``codes`` receives the posterior mean on the support.
    """
    max_atoms = state.projections.shape[1]
    weights = np.empty(max_atoms, atoms.dtype)
    step_indices = np.arange(max_atoms)
    for row in row_indices:
        for j in initial_supports[row]:
            # Skip initial atoms that are nearly linearly dependent on the support; the
            # greedy search can still select those atoms.
            if (
                j >= 0
                and state.sizes[row] < max_atoms
                and state.sparsity_factors[row, j] > 2 * ridges[row, j]
            ):
                _add_atom(j, row, state, atoms, gram, ridges[row, j], weights, step_indices)
        for _ in range(min(max_steps, max_atoms - state.sizes[row])):
            j = _find_best_atom(
                row, state, noise_variances[row], ridges[row], log_odds[row], positive
            )
            if j < 0:
                break
            _add_atom(j, row, state, atoms, gram, ridges[row, j], weights, step_indices)
        # Solve for the posterior mean by back substitution.
        basis = state.basis[row % len(state.basis)]
        support = state.support[row]
        for k in range(state.sizes[row] - 1, -1, -1):
            total = state.projections[row, k]
            for i in range(k + 1, state.sizes[row]):
                total -= np.conj(basis[k, support[i]]) * codes[row, support[i]]
            codes[row, support[k]] = total / state.pivots[row, k]


@compile_loop
def _find_best_atom(
    row: int,
    state: PursuitState,
    noise_variance: float,
    ridges: NDArray,
    log_odds: NDArray,
    positive: bool,
) -> int:
    """Return the atom that increases the log posterior most, or -1 if none increases it."""
    q = state.correlations[row]
    s = state.sparsity_factors[row]
    half_dof = 1.0 if np.iscomplexobj(q) else 0.5
    best_atom = -1
    best_gain = 0.0
    for j in range(len(q)):
        upper_bound = (
            half_dof
            * compute_squared_magnitude(q[j])
            / (noise_variance * (s[j] + ridges[j]))
            + log_odds[j]
        )
        # Evaluate log1p only if `upper_bound` exceeds `best_gain`.
        if upper_bound > best_gain and s[j] > 0 and not (positive and q[j].real <= 0):
            gain = upper_bound - half_dof * np.log1p(s[j] / ridges[j])
            if gain > best_gain:
                best_atom = j
                best_gain = gain
    return best_atom


@compile_loop
def _add_atom(
    j: int,
    row: int,
    state: PursuitState,
    atoms: NDArray,
    gram: NDArray,
    ridge: float,
    weights: NDArray,
    step_indices: NDArray,
) -> None:
    """Add atom ``j`` to the support of ``row``, and update ``q`` and ``s`` of all atoms.

    ``weights`` is a scratch buffer, and ``step_indices`` is ``arange(max_atoms)``.
    """
    q = state.correlations[row]
    s = state.sparsity_factors[row]
    k = state.sizes[row]
    basis = state.basis[row % len(state.basis)]
    new_row = basis[k]
    if len(gram):
        for i in range(len(new_row)):
            new_row[i] = gram[j, i]
    else:
        correlate_atoms(atoms, atoms[j], new_row)
    for i in range(k):
        weights[i] = np.conj(basis[i, j])
    subtract_rows(new_row, basis, step_indices, weights, k)
    pivot = np.sqrt(max(s[j], 0.0) + ridge)
    projection = q[j] / pivot
    inverse_pivot = 1 / pivot
    for i in range(len(new_row)):
        new_row[i] *= inverse_pivot
        q[i] -= projection * new_row[i]
        s[i] -= compute_squared_magnitude(new_row[i])
    s[j] = -1
    state.projections[row, k] = projection
    state.pivots[row, k] = pivot
    state.support[row, k] = j
    state.sizes[row] = k + 1
