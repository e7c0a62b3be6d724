"""The KKT conditions of the group lasso, and a block coordinate descent solver.

For a real measurement ``x``, (m,), the objective is::

    0.5 * norm(x - code @ atoms)**2 + penalty * sum_g weights[g] * norm(code[g])

``correlations = atoms @ (x - code @ atoms)`` is the negative gradient of its first term.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_kernel, compile_loop
from skcsen._kernels.vectors import copy_vector, write_gram_entries

#: The rounding error of a correlation, after amplification by a large proximal step size.
ROUNDING_ERROR = 1e-11
#: The product of a block's step size and Lipschitz constant; must be below 2 for
#: convergence.
RELAXATION = 1.5


class AtomGroups(NamedTuple):
    """Atoms sorted by group, where group ``g`` is ``atoms[edges[g]:edges[g + 1]]``."""

    atoms: NDArray  # (n_atoms, m)
    gram: NDArray  # the Gram matrix; empty if too large to store
    edges: NDArray  # (n_groups + 1,): unsigned, so that numba omits negative-index checks
    positive: bool  # whether codes are constrained to be non-negative


@compile_inline_loop
def compute_group_norm(values: NDArray, g: int, groups: AtomGroups) -> float:
    """Return the norm of group ``g`` of ``values``, clipped at 0 if ``groups.positive``."""
    total = 0.0
    for i in range(groups.edges[g], groups.edges[g + 1]):
        if values[i] > 0 or not groups.positive:
            total += values[i] ** 2
    return np.sqrt(total)


@compile_inline_loop
def shrink_group(
    values: NDArray, g: int, threshold: float, groups: AtomGroups, out: NDArray
) -> None:
    """Write the block soft-thresholding of group ``g`` of ``values`` to ``out``."""
    norm = compute_group_norm(values, g, groups)
    factor = 1 - threshold / norm if norm > threshold else 0.0
    for i in range(groups.edges[g], groups.edges[g + 1]):
        out[i] = factor * values[i] if values[i] > 0 or not groups.positive else 0.0


@compile_loop
def write_residual(x: NDArray, code: NDArray, atoms: NDArray, out: NDArray) -> None:
    """Write ``x - code @ atoms`` to ``out``, skipping the zeros of ``code``."""
    copy_vector(x, out)
    for i in range(len(code)):
        coef = code[i]
        if coef:
            for j in range(len(x)):
                out[j] -= coef * atoms[i, j]


@compile_loop
def compute_kkt_violation(
    code: NDArray,
    correlations: NDArray,
    weights: NDArray,
    penalty: float,
    groups: AtomGroups,
) -> float:
    """Return the maximum distance of a group's correlations from its subdifferential.

    Each distance is relative to ``penalty * weights[g]``, or to ``penalty`` if that is 0.
    """
    max_violation = 0.0
    for g in range(len(weights)):
        norm = compute_group_norm(code, g, groups)
        threshold = penalty * weights[g]
        total = 0.0
        for i in range(groups.edges[g], groups.edges[g + 1]):
            if code[i]:
                total += (correlations[i] - threshold * code[i] / norm) ** 2
            elif correlations[i] > 0 or not groups.positive:
                total += correlations[i] ** 2
        distance = np.sqrt(total) - (0.0 if norm else threshold) - ROUNDING_ERROR
        if distance > 0:
            max_violation = max(max_violation, distance / (penalty * (weights[g] or 1)))
    return max_violation


@compile_kernel
def run_coordinate_descent(
    code: NDArray,
    correlations: NDArray,
    weights: NDArray,
    penalty: float,
    violation: float,
    tol: float,
    groups: AtomGroups,
) -> bool:
    """Update ``code`` on a working set of groups, and return whether it converged there.

    The working set holds the active groups, and the inactive groups whose KKT violation is
    closest to the current maximum, ``violation``. If it holds any inactive group, the
    tolerance is relaxed from ``tol`` to ``max(tol, violation / 20)``.
    """
    m = groups.atoms.shape[1]
    n_active = np.count_nonzero(code)
    working_set = np.empty(len(code), np.int64)
    local_weights = np.empty(len(weights))
    edges = np.zeros(len(weights) + 1, np.uint32)
    n_groups = 0
    n_atoms = 0
    local_tol = tol
    # Raise entry_threshold until the working set adds at most m // 2 atoms to the support.
    for attempt in range(1, 9):
        n_groups = 0
        n_atoms = 0
        local_tol = tol
        entry_threshold = penalty * (1 + violation * (1 - 0.7**attempt))
        for g in range(len(weights)):
            if compute_group_norm(code, g, groups) == 0:
                correlation_norm = compute_group_norm(correlations, g, groups)
                if correlation_norm <= entry_threshold * weights[g]:
                    continue
                local_tol = max(tol, violation / 20)
            for i in range(groups.edges[g], groups.edges[g + 1]):
                working_set[n_atoms] = i
                n_atoms += 1
            local_weights[n_groups] = weights[g]
            n_groups += 1
            edges[n_groups] = n_atoms
        if n_atoms <= n_active + m // 2:
            break
    if n_atoms > 3 * m:
        return False
    gram = np.empty((n_atoms, n_atoms))
    local_code = np.empty(n_atoms)
    local_correlations = np.empty(n_atoms)
    for i in range(n_atoms):
        write_gram_entries(
            groups.atoms, groups.gram, working_set[i], working_set, n_atoms, gram[i]
        )
        local_code[i] = code[working_set[i]]
        local_correlations[i] = correlations[working_set[i]]
    # _sweep_groups does not read Groups.atoms, so pass `gram` as a placeholder.
    local_groups = AtomGroups(gram, gram, edges, groups.positive)
    step_sizes = np.empty(n_groups)
    for g in range(n_groups):
        step_sizes[g] = RELAXATION / _compute_lipschitz_bound(gram, edges[g], edges[g + 1])
    is_converged = False
    trial_code = np.empty(n_atoms)
    # Limit the sweep count to 20 + 2 * m, above which the caller's Newton solver is faster.
    for _ in range(20 + 2 * m):
        sweep_violation = _sweep_groups(
            local_code,
            local_correlations,
            local_weights,
            penalty,
            step_sizes,
            local_groups,
            trial_code,
        )
        if sweep_violation <= local_tol / 3:
            is_converged = True
            break
    for i in range(n_atoms):
        code[working_set[i]] = local_code[i]
    return is_converged


@compile_inline_loop
def _compute_lipschitz_bound(gram: NDArray, start: int, end: int) -> float:
    """Return Gershgorin's bound on the eigenvalues of ``gram[start:end, start:end]``."""
    max_row_sum = 1e-300
    for i in range(start, end):
        row_sum = 0.0
        for j in range(start, end):
            row_sum += abs(gram[i, j])
        max_row_sum = max(max_row_sum, row_sum)
    return max_row_sum


@compile_inline_loop
def _sweep_groups(
    code: NDArray,
    correlations: NDArray,
    weights: NDArray,
    penalty: float,
    step_sizes: NDArray,
    groups: AtomGroups,
    trial_code: NDArray,
) -> float:
    """Take a proximal gradient step in each group; update ``code`` and ``correlations``.

    Return the maximum norm of a group's gradient mapping, relative to its threshold, as an
    estimate of the KKT violation. ``trial_code`` is a scratch buffer.
    """
    max_squared_norm = 0.0
    gram = groups.gram
    for g in range(len(step_sizes)):
        start = groups.edges[g]
        end = groups.edges[g + 1]
        update_energy = 0.0
        for i in range(start, end):
            trial_code[i] = code[i] + step_sizes[g] * correlations[i]
        threshold = step_sizes[g] * penalty * weights[g]
        shrink_group(trial_code, g, threshold, groups, trial_code)
        for i in range(start, end):
            update = trial_code[i] - code[i]
            code[i] = trial_code[i]
            if update:
                update_energy += update * update
                for j in range(len(correlations)):
                    correlations[j] -= update * gram[i, j]
        squared_norm = update_energy / (step_sizes[g] * (weights[g] or 1)) ** 2
        max_squared_norm = max(max_squared_norm, squared_norm)
    return (np.sqrt(max_squared_norm) - ROUNDING_ERROR / 10) / penalty
