"""Mixed-precision OMP: atom selection in float32, and iterative refinement in float64."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.basis import (
    PursuitWorkspace,
    pop_best_atom,
    read_column,
    solve_coefficients,
)
from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.omp import StoppingCriterion, select_support, write_code
from skcsen._kernels.vectors import compute_energy, compute_residual, correlate_atom

#: The minimum ratio of the largest residual correlation to the float32 rounding error for
#: accepting an inexact fit.
MIN_CORRELATION_RATIO = 100


@compile_loop
def solve_refined_rows(
    double_inputs: tuple[NDArray, NDArray, NDArray, NDArray],
    single_inputs: tuple[NDArray, NDArray, NDArray, NDArray, float],
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
    scales: NDArray,
    codes: NDArray,
    is_solved: NDArray,
) -> None:
    """Fill ``codes`` as :func:`solve_omp_rows` does, for real rows.

    ``is_solved[row]`` is cleared if float32 is not accurate enough for that row.

    ``double_inputs`` holds, in float64, the rows ``X``, their norms, the atoms and a
    scratch array of shape (3, m). ``single_inputs`` holds, in float32, the normalised rows,
    their correlations, the atoms and their Gram matrix, and then float32's rounding error.
    """
    X, norms, double_atoms, buffers = double_inputs
    normalized_rows, initial_correlations, atoms, gram, single_resolution = single_inputs
    x = buffers[0]
    coefs = buffers[1]
    residual = buffers[2]
    for row in range(len(X)):
        norm = norms[row]
        if norm == 0:
            continue
        single_criterion = StoppingCriterion(
            criterion.max_atoms,
            criterion.tolerance,
            criterion.min_gain / norm**2,
            criterion.ratios,
            single_resolution,
            criterion.positive,
            criterion.n_iter_no_change,
        )
        k = select_support(
            normalized_rows[row],
            1.0,
            initial_correlations[row],
            atoms,
            gram,
            single_criterion,
            workspace,
        )
        correlations = workspace.correlations[: len(atoms)]
        best_atom = pop_best_atom(correlations, criterion.positive, workspace.lane_peaks)
        peak = abs(correlations[best_atom])
        for i in range(len(x)):
            x[i] = X[row, i] * (1 / norm)
        residual_energy = _refine_coefficients(
            x, double_atoms, k, criterion.resolution, workspace, coefs, residual
        )
        is_exact = residual_energy <= criterion.resolution**2 and k < len(x)
        is_solved[row] = is_exact or (
            peak > MIN_CORRELATION_RATIO * single_resolution and residual_energy < np.inf
        )
        write_code(workspace.support[:k], coefs[:k], norm, criterion, scales, codes[row])


@compile_inline_loop
def _refine_coefficients(
    x: NDArray,
    atoms: NDArray,
    k: int,
    resolution: float,
    workspace: PursuitWorkspace,
    coefs: NDArray,
    residual: NDArray,
) -> float:
    """Write the least-squares ``coefs``; return the residual energy, or ``inf`` on failure.

    Iterative refinement solves the normal equations of the float64 residual with the
    pursuit's float32 Cholesky factor. It converges linearly, so the energy of the remaining
    error is estimated as ``update_energy**2 / previous_update_energy``.
    """
    for i in range(k):
        coefs[i] = workspace.coefs[i]
    previous_update_energy = 1.0
    column = workspace.weights[0]
    projections = workspace.projections
    for _ in range(3):
        residual_energy = compute_residual(x, atoms, workspace.support, coefs, k, residual)
        for i in range(k):
            read_column(workspace.basis, workspace.support[i], i + 1, column)
            correlation = np.float32(correlate_atom(atoms, workspace.support[i], residual))
            for j in range(i):
                correlation -= column[j] * projections[j]
            projections[i] = correlation / column[i]
        solve_coefficients(k, workspace)
        for i in range(k):
            coefs[i] += workspace.coefs[i]
        update_energy = compute_energy(workspace.coefs[:k])
        if update_energy > 1e-8:  # The support is too ill-conditioned for float32.
            break
        # `tolerance` is a squared error norm: 1e-11 times the residual norm, combined with
        # resolution / 1000.
        tolerance = 1e-22 * residual_energy + (resolution / 1000) ** 2
        if update_energy * update_energy <= previous_update_energy * tolerance:
            return residual_energy - compute_energy(projections[:k])
        previous_update_energy = update_energy or previous_update_energy
    return np.inf
