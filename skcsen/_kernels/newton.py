"""The group lasso, by coordinate descent with a semismooth Newton fallback.

For a measurement ``x``, (m,), and ``atoms``, (n, m), it minimises over real codes::

    0.5 * norm(x - code @ atoms)**2 + penalty * sum_g weights[g] * norm(code[g])

A complex coefficient is a group of its real and imaginary parts. The solution path is not
piecewise linear, so the homotopy does not apply, and first-order methods stall at small
penalties. After a stall the solver takes proximal point steps, and solves each one through
its smooth dual: an augmented Lagrangian method with semismooth Newton iterations.
"""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels import penalty_search
from skcsen._kernels.cholesky import solve_lower_triangular, solve_upper_triangular
from skcsen._kernels.compile import compile_kernel, compile_loop
from skcsen._kernels.groups import (
    ROUNDING_ERROR,
    AtomGroups,
    compute_group_norm,
    compute_kkt_violation,
    run_coordinate_descent,
    shrink_group,
    write_residual,
)
from skcsen._kernels.penalty_search import advance_search, compute_max_penalty, start_search
from skcsen._kernels.vectors import compute_energy, copy_vector, correlate_atoms

#: The KKT tolerance of a solution that is only a warm start for the next penalty.
WARM_START_TOL = 0.1
#: The KKT tolerance of a solution that is only used to estimate the risk.
RISK_TOL = 0.01
#: The number of working sets at one penalty after which coordinate descent is considered
#: stalled.
MAX_WORKING_SETS = 20


@compile_kernel
def solve_group_lasso_rows(
    X: NDArray,
    weights: NDArray,
    tasks: NDArray,
    groups: AtomGroups,
    tol: float,
    max_steps: int,
    codes: NDArray,
) -> NDArray:
    """Solve the group lasso for each unit-norm row of ``X``, and fill the zeroed ``codes``.

    ``weights``, (n_rows, n_groups), should be of order 1. ``tasks``, (n_rows, 4), is
    described in :mod:`skcsen._kernels.penalty_search`. Return each row's step count,
    negated if the row did not converge within ``max_steps``.
    """
    step_counts = np.empty(len(X), np.int64)
    for i in range(len(X)):
        step_counts[i] = _solve_row(
            X[i], weights[i], tasks[i], groups, tol, max_steps, codes[i]
        )
    return step_counts


@compile_kernel
def _solve_row(
    x: NDArray,
    weights: NDArray,
    task: NDArray,
    groups: AtomGroups,
    tol: float,
    max_steps: int,
    code: NDArray,
) -> int:
    """Fill one row's zeroed ``code``; return the step count, negated if not converged."""
    mode, min_penalty, penalty_floor, _ = task
    correlations = np.empty(len(code))
    correlation_norms = np.empty(len(weights))
    correlate_atoms(groups.atoms, x, correlations)
    initial_correlations = correlations.copy()
    for g in range(len(weights)):
        correlation_norms[g] = compute_group_norm(correlations, g, groups)
    max_penalty = compute_max_penalty(correlation_norms, weights, penalty_floor)
    search_state = start_search(task, max_penalty, len(code), len(x))
    best_code = code.copy()
    dual = x.copy()
    residual = x.copy()
    decay_factor = 0.6 if mode == penalty_search.MIN_RISK else 0.2
    n_steps = 0
    support_size = 0
    is_stalled = False
    was_stalled_at_best = False
    best_penalty = search_state[penalty_search.PENALTY]
    while True:
        penalty = search_state[penalty_search.PENALTY]
        thresholds = penalty * weights
        step_size = 1 / penalty
        stall_step = n_steps + MAX_WORKING_SETS
        stage_tol = tol
        if penalty > penalty_floor and mode != penalty_search.FIXED_RESIDUAL:
            is_warm_start = mode == penalty_search.FIXED_PENALTY
            stage_tol = max(tol, WARM_START_TOL if is_warm_start else RISK_TOL)
        violation = compute_kkt_violation(code, correlations, weights, penalty, groups)
        initial_code = code.copy()
        while violation > stage_tol:
            if n_steps >= max_steps:
                return -n_steps
            # is_stalled remains true at smaller penalties, where the problem is more
            # ill-conditioned.
            if is_stalled:
                max_newton_steps = min(50, max_steps - n_steps)
                n_steps += _take_proximal_step(
                    x, code, dual, thresholds, step_size, groups, max_newton_steps
                )
                step_size = min(8 * step_size, max(1e4 / penalty, 1e8))
            else:
                is_converged = run_coordinate_descent(
                    code, correlations, weights, penalty, violation, stage_tol, groups
                )
                is_stalled = n_steps >= stall_step or not is_converged
                n_steps += 1
                # Restore `code` to match `dual`, as Newton's method requires.
                if is_stalled:
                    copy_vector(initial_code, code)
            if is_stalled or len(groups.gram) == 0:
                write_residual(x, code, groups.atoms, residual)
                correlate_atoms(groups.atoms, residual, correlations)
            else:  # Update via `gram`, which is faster for a small support.
                write_residual(initial_correlations, code, groups.gram, correlations)
            violation = compute_kkt_violation(code, correlations, weights, penalty, groups)
        write_residual(x, code, groups.atoms, residual)
        residual_dof = 0.0
        if mode == penalty_search.MIN_RISK:
            residual_dof = _compute_residual_dof(code, thresholds, groups)
        previous_support_size = support_size
        support_size = int(np.count_nonzero(code))
        has_support_changed = support_size != previous_support_size or support_size == 0
        action = advance_search(
            search_state,
            decay_factor,
            compute_energy(residual),
            compute_energy(code),
            residual_dof,
            has_support_changed,
        )
        if action == penalty_search.SAVE_AND_CONTINUE:
            best_code = code.copy()
            best_penalty = penalty
            was_stalled_at_best = is_stalled
        elif action == penalty_search.FINISH_WITH_SAVED:
            # best_code is accurate only to RISK_TOL, so solve again at best_penalty with
            # tolerance `tol`.
            mode = penalty_search.FIXED_PENALTY
            penalty = best_penalty
            min_penalty = best_penalty
            penalty_floor = best_penalty
            search_state[penalty_search.MODE] = penalty_search.FIXED_PENALTY
            search_state[penalty_search.PENALTY] = best_penalty
            search_state[penalty_search.PENALTY_FLOOR] = best_penalty
            is_stalled = was_stalled_at_best
            copy_vector(best_code, code)
            write_residual(x, code, groups.atoms, residual)
            correlate_atoms(groups.atoms, residual, correlations)
        elif action == penalty_search.FINISH:
            if min_penalty < penalty <= penalty_floor:
                _debias_code(x, code, penalty_floor, compute_energy(residual), groups)
            return n_steps
        dual = residual * (search_state[penalty_search.PENALTY] / penalty)


@compile_loop
def _shrink_groups(
    values: NDArray, thresholds: NDArray, groups: AtomGroups, code: NDArray
) -> None:
    """Write the block soft-thresholding of all groups of ``values`` to ``code``."""
    for g in range(len(thresholds)):
        shrink_group(values, g, thresholds[g], groups, code)


@compile_kernel
def _take_proximal_step(
    x: NDArray,
    code: NDArray,
    dual: NDArray,
    thresholds: NDArray,
    step_size: float,
    groups: AtomGroups,
    max_steps: int,
) -> int:
    """Minimise the objective plus ``norm(code - initial_code)**2 / (2 * step_size)``.

    Newton's method solves ``dual = x - code @ atoms``, where ``code`` is the block
    soft-thresholding of ``initial_code + step_size * atoms @ dual``. ``code`` and ``dual``
    are updated in place. Return the number of Newton steps.
    """
    initial_code = code.copy()
    scaled_thresholds = step_size * thresholds
    gradient = np.empty(len(x))
    correlations = np.empty(len(code))
    trial_values = np.empty(len(code))
    correlate_atoms(groups.atoms, dual, correlations)
    values = initial_code + step_size * correlations
    _shrink_groups(values, scaled_thresholds, groups, code)
    for n_steps in range(max_steps):
        write_residual(x, code, groups.atoms, gradient)
        gradient = dual - gradient
        if n_steps:
            gradient_energy = compute_energy(gradient)
            update_energy = compute_energy(code - initial_code) / step_size**2
            if gradient_energy <= max(update_energy, ROUNDING_ERROR**2) / 100:
                return n_steps
        direction = -_solve_hessian(
            _compute_jacobian_root(code, scaled_thresholds, groups), step_size, gradient
        )
        correlate_atoms(groups.atoms, direction, correlations)
        # The line search uses the directional derivative, because at small penalties
        # rounding errors dominate the differences of the dual objective.
        initial_slope = np.dot(gradient, direction)
        previous_code = code.copy()
        min_step = 0.0
        max_step = 1.0
        step = 1.0
        for attempt in range(40):
            if attempt:
                step = (min_step + max_step) / 2 if min_step else max_step / 4
            for i in range(len(code)):
                trial_values[i] = values[i] + step * step_size * correlations[i]
            _shrink_groups(trial_values, scaled_thresholds, groups, code)
            slope = initial_slope + step * compute_energy(direction)
            for i in range(len(code)):
                slope += (code[i] - previous_code[i]) * correlations[i]
            if abs(slope) <= -0.3 * initial_slope or (slope < 0 and step == 1):
                break
            if slope < 0:
                min_step = step
            else:
                max_step = step
        for j in range(len(x)):
            dual[j] += step * direction[j]
        free_buffer = values
        values = trial_values
        trial_values = free_buffer
    return max_steps


@compile_kernel
def _compute_jacobian_root(
    code: NDArray, thresholds: NDArray, groups: AtomGroups
) -> NDArray:
    """Return ``B``, (n_active, m), where the dual Hessian is ``I + step_size * B.T @ B``.

    ``B = sqrt(J) @ atoms[active]``, where ``J`` is the Jacobian of block soft-thresholding.
    In group ``g``, its eigenvalue is 1 along ``code[g]``, and ``norm / (norm +
    thresholds[g])`` in the orthogonal directions.
    """
    atoms = groups.atoms
    m = groups.atoms.shape[1]
    B = np.empty((np.count_nonzero(code), m))
    radial_atom = np.empty(m)
    k = 0
    for g in range(len(thresholds)):
        norm = compute_group_norm(code, g, groups)
        if norm == 0:
            continue
        root = np.sqrt(norm / (norm + thresholds[g]))
        radial_atom[:] = 0
        for i in range(groups.edges[g], groups.edges[g + 1]):
            for j in range(m):
                radial_atom[j] += code[i] / norm * atoms[i, j]
        for i in range(groups.edges[g], groups.edges[g + 1]):
            if code[i]:
                for j in range(m):
                    B[k, j] = (
                        root * atoms[i, j] + (1 - root) * code[i] / norm * radial_atom[j]
                    )
                k += 1
    return B[:k]


@compile_kernel
def _factorize_gram(rows: NDArray, step_size: float) -> NDArray:
    """Return the lower Cholesky factor of ``I + step_size * rows @ rows.T``."""
    matrix = np.dot(rows, rows.T)
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            matrix[i, j] *= step_size
        # Add at least the rounding error of matrix[i, i] to the diagonal, to keep `matrix`
        # positive definite.
        matrix[i, i] += max(1.0, 1e-14 * matrix[i, i])
    return np.ascontiguousarray(np.linalg.cholesky(matrix))


@compile_kernel
def _solve_gram(rows: NDArray, step_size: float, v: NDArray) -> NDArray:
    """Return the solution ``u`` of ``(I + step_size * rows @ rows.T) @ u = v``."""
    L = _factorize_gram(rows, step_size)
    solution = v.copy()
    solve_lower_triangular(L, len(L), solution)
    solve_upper_triangular(L, len(L), solution)
    return solution


@compile_kernel
def _solve_hessian(B: NDArray, step_size: float, v: NDArray) -> NDArray:
    """Solve ``(I + step_size * B.T @ B) @ u = v``; by Woodbury's identity if B is wide."""
    if len(B) == 0:
        return v
    if 3 * len(B) < 2 * len(v) and step_size <= 1e9:
        return v - step_size * np.dot(_solve_gram(B, step_size, np.dot(B, v)), B)
    return _solve_gram(np.ascontiguousarray(B.T), step_size, v)


@compile_kernel
def _compute_residual_dof(code: NDArray, thresholds: NDArray, groups: AtomGroups) -> float:
    """Return ``m`` minus the degrees of freedom of the fit.

    This is the trace of the inverse dual Hessian, in the limit of a large ``step_size``.
    """
    step_size = 1e11
    m = groups.atoms.shape[1]
    B = _compute_jacobian_root(code, step_size * thresholds, groups)
    if len(B) == 0:
        return float(m)
    L = _factorize_gram(B if len(B) < m else np.ascontiguousarray(B.T), step_size)
    trace = float(m - len(L))
    column = np.empty(len(L))
    for i in range(len(L)):
        column[:] = 0
        column[i] = 1
        solve_upper_triangular(L, i + 1, column)
        trace += compute_energy(column)
    return trace


@compile_kernel
def _debias_code(
    x: NDArray,
    code: NDArray,
    penalty_floor: float,
    residual_energy: float,
    groups: AtomGroups,
) -> None:
    """Extrapolate ``code`` from ``penalty_floor`` to a penalty of zero.

    Remove the groups whose norm is of the order of the shrinkage bias, and refit by least
    squares. ``code`` is unchanged if the refit is infeasible, or if its residual energy
    exceeds ``residual_energy``.
    """
    debiased_code = code.copy()
    residual = np.empty(len(x))
    n_groups = len(groups.edges) - 1
    for g in range(n_groups):
        if compute_group_norm(code, g, groups) <= 300 * penalty_floor:
            debiased_code[groups.edges[g] : groups.edges[g + 1]] = 0
    support = np.flatnonzero(debiased_code)
    if len(support) == 0:
        return
    # With zero thresholds the Jacobian is the identity, so active_atoms equals
    # atoms[support].
    active_atoms = _compute_jacobian_root(debiased_code, np.zeros(n_groups), groups)
    write_residual(x, debiased_code, groups.atoms, residual)
    update = 1e10 * _solve_gram(active_atoms, 1e10, np.dot(active_atoms, residual))
    for i in range(len(support)):
        debiased_code[support[i]] += update[i]
    write_residual(x, debiased_code, groups.atoms, residual)
    is_improved = compute_energy(residual) <= residual_energy
    if is_improved and not (groups.positive and debiased_code.min() < 0):
        copy_vector(debiased_code, code)
