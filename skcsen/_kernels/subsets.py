"""Least squares on a subset of atoms, and the CoSaMP and truncation kernels."""

import math

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.basis import PursuitWorkspace
from skcsen._kernels.compile import compile_inline_loop, compile_kernel
from skcsen._kernels.omp import (
    StoppingCriterion,
    count_significant_steps,
    run_pursuit,
    should_keep_all_atoms,
    write_code,
)
from skcsen._kernels.simd import count_lanes
from skcsen._kernels.vectors import (
    compute_energy,
    compute_residual,
    correlate_atom,
    correlate_atoms,
    find_peak_index,
    write_gram_entries,
)


@compile_kernel
def fit_subset(
    x: NDArray,
    subset: NDArray,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    max_steps: int,
    workspace: PursuitWorkspace,
    ridge: float,
) -> tuple[NDArray, NDArray, int]:
    """Minimise ``norm(x - coefs @ atoms[subset])**2 + ridge * norm(coefs)**2``.

    ``x`` has unit norm. The solver is OMP restricted to ``subset``, so it omits linearly
    dependent atoms and honours ``criterion.positive``. Return the support, its coefficients
    multiplied by ``sqrt(1 + ridge)``, and the step count.
    """
    size = len(subset)
    subset_gram = np.zeros((size, size + -size % count_lanes(x)), x.dtype)
    correlations = np.empty(size, x.dtype)
    for i in range(size):
        write_gram_entries(atoms, gram, subset[i], subset, size, subset_gram[i])
        correlations[i] = correlate_atom(atoms, subset[i], x)
    if ridge:
        # Augment the atoms with sqrt(ridge) * I, and renormalise them to unit norm.
        subset_gram *= x.real.dtype.type(1 / (1 + ridge))
        correlations *= x.real.dtype.type(1 / np.sqrt(1 + ridge))
        for i in range(size):
            subset_gram[i, i] = 1
    k, n_steps = run_pursuit(
        correlations, 1.0, atoms, subset_gram, criterion, max_steps, workspace
    )
    return subset[workspace.support[:k]], workspace.coefs[:k].copy(), n_steps


@compile_kernel
def _normalize_vector(x: NDArray) -> tuple[NDArray, float]:
    """Return ``x / norm(x)``, or zeros if ``x`` is zero, and ``norm(x)``."""
    norm = np.sqrt(compute_energy(x))
    return x * x.real.dtype.type(1 / norm if norm > 0 else 0), norm


@compile_kernel
def refit_rows(
    X: NDArray,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
    scales: NDArray,
    codes: NDArray,
) -> None:
    """Replace each row of ``codes`` by the least-squares solution on its support."""
    for row in range(len(X)):
        subset = np.flatnonzero(codes[row])
        if len(subset):
            x, norm = _normalize_vector(X[row])
            support, coefs, _ = fit_subset(
                x, subset, atoms, gram, criterion, len(workspace.gains), workspace, 0.0
            )
            codes[row] = 0
            write_code(support, coefs, norm, criterion, scales, codes[row])


@compile_kernel
def _find_largest_indices(values: NDArray, count: int, positive: bool) -> NDArray:
    """Return the indices of the ``count`` largest magnitudes, or values if ``positive``.

    They are in descending order of that score, and ties go to the lower index.
    """
    scores = values.real.copy() if positive else np.abs(values)
    indices = np.empty(min(count, len(scores)), np.int64)
    for i in range(len(indices)):
        indices[i] = find_peak_index(scores, True)
        scores[indices[i]] = -np.inf
    return indices


@compile_kernel
def _compute_loss(
    residual_energy: float, coefs: NDArray, tolerance: float, is_regularized: bool
) -> float:
    """Return ``residual_energy``, penalised for large ``coefs`` if ``is_regularized``.

    The penalty factor ``max(1, norm(coefs)**2)`` applies only above ``tolerance``.
    """
    if is_regularized and residual_energy > tolerance:
        return residual_energy * max(1.0, compute_energy(coefs))
    return residual_energy


@compile_kernel
def _run_cosamp(
    x: NDArray,
    support: NDArray,
    k: int,
    max_iter: int,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
    is_regularized: bool,
) -> tuple[NDArray, float, int]:
    """Run CoSaMP with sparsity ``k`` on a unit-norm ``x``, from an initial ``support``.

    Each iteration merges the support with the atoms most correlated with the residual,
    fits by least squares, prunes to the ``k`` largest coefficients, and refits. Nearly
    dependent atoms get large coefficients and survive pruning. So if ``is_regularized``, or
    once ``norm(coefs) > 2``, even iterations use the residual energy as a ridge penalty.

    Return the best support, its loss, and the iteration count, negated if not converged.
    """
    residual = x.copy()
    correlations = np.empty(len(atoms), x.dtype)
    max_steps = len(workspace.gains)
    residual_energy = 1.0
    best_loss = 1.0
    tolerance = max(criterion.tolerance, (8 * criterion.resolution) ** 2)
    if len(support):
        support, coefs, _ = fit_subset(
            x, support, atoms, gram, criterion, max_steps, workspace, 0.0
        )
        residual_energy = compute_residual(x, atoms, support, coefs, len(support), residual)
        best_loss = _compute_loss(residual_energy, coefs, tolerance, is_regularized)
    best_support = support
    # Each iteration that does not improve best_loss decrements n_remaining_retries.
    n_remaining_retries = 3
    for n_iter in range(1, max_iter + 1):
        correlate_atoms(atoms, residual, correlations)
        correlations[support] = 0
        # Add 2 * k atoms, or fewer if the merged support would exceed 3/5 of len(x).
        n_new = max(1, k - len(support), min(2 * k, 3 * len(x) // 5 - len(support)))
        new_atoms = _find_largest_indices(correlations, n_new, criterion.positive)
        merged = np.concatenate((support, new_atoms))
        ridge = residual_energy if is_regularized and n_iter % 2 == 0 else 0.0
        merged, coefs, _ = fit_subset(
            x, merged[: len(atoms)], atoms, gram, criterion, max_steps, workspace, ridge
        )
        if len(merged) == 0:
            return best_support, best_loss, n_iter
        pruned = merged[_find_largest_indices(coefs, k, False)]
        support, coefs, _ = fit_subset(
            x, pruned, atoms, gram, criterion, max_steps, workspace, 0.0
        )
        previous_energy = residual_energy
        residual_energy = compute_residual(x, atoms, support, coefs, len(support), residual)
        is_regularized |= compute_energy(coefs) > 4
        loss = _compute_loss(residual_energy, coefs, tolerance, is_regularized)
        if loss < 0.9999 * best_loss:
            best_support = support
            best_loss = loss
        else:
            n_remaining_retries -= 1
        if (
            n_remaining_retries == 0
            or abs(residual_energy - previous_energy) < 1e-4 * residual_energy
            or residual_energy <= tolerance
        ):
            return best_support, best_loss, n_iter
    return best_support, best_loss, -max_iter


@compile_kernel
def solve_cosamp_rows(
    X: NDArray,
    support_sizes: NDArray,
    max_iter: int,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
    scales: NDArray,
    codes: NDArray,
) -> NDArray:
    """Run CoSaMP on each row of ``X``, (n_rows, m), and fill the zeroed ``codes``.

    Each of the increasing ``support_sizes`` is warm-started from the previous one, and the
    size with the lowest score is selected. Return each row's iteration count at that size,
    negated if the row did not converge within ``max_iter``.
    """
    iteration_counts = np.zeros(len(X), np.int64)
    m = X.shape[1]
    n = len(atoms)
    max_steps = len(workspace.gains)
    rounding_energy = (8 * criterion.resolution) ** 2
    is_regularized = len(support_sizes) > 1
    least_squares_criterion = StoppingCriterion(
        len(workspace.coefs),
        criterion.tolerance,
        0.0,
        criterion.ratios,
        criterion.resolution,
        criterion.positive,
        0.0,
    )
    for row in range(len(X)):
        x, norm = _normalize_vector(X[row])
        if norm == 0:
            continue
        support = best_support = np.empty(0, np.int64)
        best_score = np.inf
        for k in support_sizes:
            support, loss, n_iter = _run_cosamp(
                x,
                support,
                k,
                max_iter,
                atoms,
                gram,
                least_squares_criterion,
                workspace,
                is_regularized,
            )
            # Penalise `score` by min_gain per atom, or use an information criterion if the
            # noise variance is unknown.
            score = loss * norm**2 + k * criterion.min_gain
            if criterion.ratios.size:
                log_support_count = _compute_log_binomial(n, k)
                log_variance = np.log(loss / max(m - k, 1) + rounding_energy)
                score = (m - k) * log_variance + 2 * log_support_count
            # A support of m atoms fits any x exactly, so its zero residual is
            # uninformative.
            is_informative = len(support) < m or should_keep_all_atoms(m + 1, m)
            is_exact = loss <= criterion.tolerance or (
                is_informative and loss <= rounding_energy
            )
            if score < best_score or is_exact:
                best_support = support
                best_score = score
                iteration_counts[row] = n_iter
            if is_exact:
                break
        if len(best_support) == 0:
            continue
        # Remove insignificant atoms with a final pursuit restricted to best_support.
        final_criterion = StoppingCriterion(
            criterion.max_atoms,
            criterion.tolerance,
            criterion.min_gain / norm**2,
            criterion.ratios,
            criterion.resolution,
            criterion.positive,
            0.0,
        )
        support, coefs, n_steps = fit_subset(
            x, best_support, atoms, gram, final_criterion, max_steps, workspace, 0.0
        )
        residual_energy = compute_residual(
            x, atoms, support, coefs, len(support), np.empty_like(x)
        )
        if criterion.ratios.size and residual_energy > rounding_energy:
            _, n_retained = count_significant_steps(
                workspace.gains[:n_steps], residual_energy, criterion.ratios
            )
            if 0 < n_retained < n_steps:
                support, coefs, _ = fit_subset(
                    x,
                    best_support,
                    atoms,
                    gram,
                    final_criterion,
                    n_retained,
                    workspace,
                    0.0,
                )
        write_code(support, coefs, norm, criterion, scales, codes[row])
    return iteration_counts


@compile_kernel
def truncate_codes(
    X: NDArray, atoms: NDArray, criterion: StoppingCriterion, codes: NDArray
) -> NDArray:
    """Truncate each code to the minimum-cost number of its largest atoms, and refit it.

    The rows of ``X`` have unit norm. The cost is twice the negative log-likelihood, up to a
    constant, for a uniformly drawn support, Gaussian coefficients and white noise. Return
    the costs of the truncated codes and of the full supports, with shape (2, n_rows).
    """
    costs = np.empty((2, len(X)))
    for row in range(len(X)):
        order = _find_largest_indices(codes[row], np.count_nonzero(codes[row]), False)
        costs[0, row], costs[1, row] = _truncate_code(
            X[row], order, atoms, criterion, codes[row]
        )
    return costs


@compile_kernel
def _truncate_code(
    x: NDArray, order: NDArray, atoms: NDArray, criterion: StoppingCriterion, code: NDArray
) -> tuple[float, float]:
    """Write the least-squares ``code`` on the minimum-cost prefix of ``order``.

    Return its cost, and that of the last prefix evaluated, which is ``inf`` if that prefix
    is linearly dependent.
    """
    n, m = atoms.shape
    reals_per_value = x.itemsize // x.real.itemsize
    rounding_energy = (8 * criterion.resolution) ** 2
    has_tolerance = criterion.tolerance > 0
    # Orthogonalise the atoms directly, because their Gram matrix squares the condition
    # number. The invariant is basis = basis_coefs @ atoms[order].
    basis = atoms[order]
    basis_coefs = np.zeros((len(order), len(order)), x.dtype)
    residual = x.copy()
    coefs = np.zeros(len(order), x.dtype)
    min_cost = cost = np.inf if has_tolerance else -reals_per_value * m * np.log(m)
    log_determinant = 0.0
    code[:] = 0
    for j in range(len(order)):
        basis_coefs[j, j] = 1
        k = j + 1
        for i in range(j):
            correlation = correlate_atom(basis, i, basis[j])
            _add_scaled_vector(basis[j], -correlation, basis[i])
            _add_scaled_vector(basis_coefs[j], -correlation, basis_coefs[i])
        pivot = compute_energy(basis[j])
        if pivot <= rounding_energy:
            return min_cost, np.inf
        basis[j] *= 1 / np.sqrt(pivot)
        basis_coefs[j] *= 1 / np.sqrt(pivot)
        projection = correlate_atom(basis, j, residual)
        _add_scaled_vector(residual, -projection, basis[j])
        _add_scaled_vector(coefs, projection, basis_coefs[j])
        residual_energy = max(compute_energy(residual), rounding_energy)
        log_determinant = log_determinant + np.log(pivot)
        noise_cost = (m - k) * np.log(residual_energy / max(m - k, 1))
        coef_energy = max(compute_energy(coefs), rounding_energy)
        signal_cost = k * np.log(coef_energy / k) + log_determinant
        cost = reals_per_value * (noise_cost + signal_cost) + 2 * _compute_log_binomial(
            n, k
        )
        is_converged = residual_energy <= max(rounding_energy, criterion.tolerance)
        is_feasible = k <= criterion.max_atoms and (is_converged or not has_tolerance)
        if (
            cost < min_cost
            and is_feasible
            and not (criterion.positive and coefs.real.min() < 0)
        ):
            min_cost = cost
            for i in range(k):
                code[order[i]] = coefs[i]
        if is_converged:
            break
    return min_cost, cost


@compile_inline_loop
def _add_scaled_vector(out: NDArray, weight: complex, values: NDArray) -> None:
    """Add ``weight * values`` to ``out``."""
    for i in range(len(out)):
        out[i] += weight * values[i]


@compile_inline_loop
def _compute_log_binomial(n: int, k: int) -> float:
    """Return the logarithm of the binomial coefficient of ``n`` and ``k``."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
