"""Orthogonal matching pursuit (OMP), computed from correlations and the Gram matrix.

OMP greedily minimises ``norm(x - coefs @ atoms[support])**2``: each step adds the atom that
is most correlated with the residual, and refits by least squares. The update equations are
in :mod:`skcsen._kernels.basis`. Each measurement is normalised to unit norm, so energies
and tolerances are relative unless stated otherwise.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.basis import (
    POOL_SIZE,
    PursuitWorkspace,
    extend_basis,
    find_lane_peaks,
    find_pool_slot,
    orthogonalize_candidates,
    pop_best_atom,
    read_column,
    remove_basis_atom,
    solve_coefficients,
)
from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.simd import count_lanes, load_vector, store_vector
from skcsen._kernels.vectors import (
    compute_energy,
    compute_residual,
    compute_squared_magnitude,
    correlate_atoms,
)

#: The basis size in bytes above which candidate atoms are orthogonalised speculatively.
L1_BYTES = 20_000


class StoppingCriterion(NamedTuple):
    """The conditions that terminate a pursuit."""

    max_atoms: int
    #: The relative residual energy at which to stop; a negative value disables the test.
    tolerance: float
    #: The minimum decrease in residual energy, in the input scale, for adding an atom.
    min_gain: float
    #: Empty, or (2, max_atoms): the strict and the lenient threshold on each step's ratio
    #: of successive residual energies. See :func:`count_significant_steps`.
    ratios: NDArray
    #: The rounding error, relative to the norm of a measurement.
    resolution: float
    #: Whether coefficients are constrained to be non-negative.
    positive: bool
    #: The early-stopping limit on the sum of ``1 - gain / lenient_gain`` over the steps
    #: since the last strictly significant step, where ``lenient_gain`` is the gain at the
    #: lenient threshold. 0 disables early stopping.
    n_iter_no_change: float = 0.0


@compile_loop
def solve_omp_rows(
    X: NDArray,
    correlations: NDArray,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
    scales: NDArray,
    codes: NDArray,
) -> None:
    """Run OMP on each row of ``X``, (n_rows, m), and fill the zeroed ``codes``.

    ``correlations`` is ``X @ conj(atoms).T``. The coefficient of atom ``j`` is multiplied
    by ``scales[j]``.
    """
    support = workspace.support
    coefs = workspace.coefs
    for row in range(len(X)):
        x = X[row]
        norm = np.sqrt(compute_energy(x))
        if norm > 0:
            k = select_support(
                x, norm, correlations[row], atoms, gram, criterion, workspace
            )
            write_code(support[:k], coefs[:k], norm, criterion, scales, codes[row])


@compile_inline_loop
def write_code(
    support: NDArray,
    coefs: NDArray,
    norm: float,
    criterion: StoppingCriterion,
    scales: NDArray,
    code: NDArray,
) -> None:
    """Write the ``coefs`` above the rounding error to ``code``, in the input scale."""
    for i in range(len(support)):
        if compute_squared_magnitude(coefs[i]) > (4 * criterion.resolution) ** 2:
            code[support[i]] = coefs[i] * (norm * scales[support[i]])


@compile_loop
def select_support(
    x: NDArray,
    norm: float,
    initial_correlations: NDArray,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    workspace: PursuitWorkspace,
) -> int:
    """Run OMP on ``x``, discard insignificant trailing steps, and return the support size.

    The solution for ``x / norm`` is left in ``workspace.support`` and ``workspace.coefs``.
    """
    k, n_steps = run_pursuit(
        initial_correlations, norm, atoms, gram, criterion, len(workspace.gains), workspace
    )
    if criterion.ratios.size == 0 or n_steps == 0:
        return k
    scaled_coefs = workspace.previous_coefs
    for i in range(k):
        scaled_coefs[i] = workspace.coefs[i] * norm
    residual_energy = (
        compute_residual(x, atoms, workspace.support, scaled_coefs, k, workspace.residual)
        / norm**2
    )
    if residual_energy <= (8 * criterion.resolution) ** 2 and k < len(x):
        return k
    n_significant, n_retained = count_significant_steps(
        workspace.gains[:n_steps], residual_energy, criterion.ratios
    )
    # A coefficient energy above 100 indicates noise amplification by nearly linearly
    # dependent atoms.
    is_bounded = compute_energy(workspace.coefs[:k]) <= 100
    if n_retained == n_steps or (
        n_significant == 0 and is_bounded and should_keep_all_atoms(len(atoms), len(x))
    ):
        return k
    n_retained = max(n_retained, 1)
    if criterion.positive:
        # Rerun the pursuit for n_retained steps, because the discarded steps may have
        # removed atoms from the support.
        return run_pursuit(
            initial_correlations, norm, atoms, gram, criterion, n_retained, workspace
        )[0]
    solve_coefficients(n_retained, workspace)
    return n_retained


@compile_loop
def should_keep_all_atoms(n_atoms: int, m: int) -> bool:
    """Return whether a row with no significant step gets the full least-squares fit.

    It does if the system is not underdetermined, or if ``m`` is too small for a
    significance test.
    """
    return n_atoms <= m or m <= 4


@compile_loop
def count_significant_steps(
    gains: NDArray, residual_energy: float, ratios: NDArray
) -> tuple[int, int]:
    """Apply the residual ratio test of Kallummil and Kalyani to the steps of a pursuit.

    For pure noise, the ratio of successive residual energies has a known distribution that
    does not depend on the noise variance. ``gains`` holds each step's decrease in energy,
    and ``residual_energy`` is the energy after the last step.

    Returns
    -------
    n_significant : int
        The index of the last step whose ratio is below the strict threshold
        ``ratios[0, step]``, or 0 if there is none.
    n_retained : int
        ``n_significant`` plus the number of consecutive steps, from that index, whose ratio
        is below the lenient threshold ``ratios[1, step]``.
    """
    n_significant = 0
    n_lenient = 0
    last_column = ratios.shape[1] - 1
    for step in range(len(gains) - 1, -1, -1):
        ratio = residual_energy / (residual_energy + gains[step])
        residual_energy += gains[step]
        n_lenient = n_lenient + 1 if ratio < ratios[1, min(step, last_column)] else 0
        if ratio < ratios[0, min(step, last_column)]:
            n_significant = step
            break
    return n_significant, n_significant + n_lenient


@compile_loop
def run_pursuit(
    initial_correlations: NDArray,
    norm: float,
    atoms: NDArray,
    gram: NDArray,
    criterion: StoppingCriterion,
    max_steps: int,
    workspace: PursuitWorkspace,
) -> tuple[int, int]:
    """Add atoms until ``criterion`` is met; return the support size and the step count.

    ``initial_correlations``, (n,), are those of the atoms with a measurement whose norm is
    ``norm``. The solution is left in ``workspace.support`` and ``workspace.coefs``.
    """
    basis = workspace.basis
    projections = workspace.projections
    support = workspace.support
    pool_state = workspace.pool_state
    n = len(initial_correlations)
    real_type = initial_correlations.real.dtype.type
    weights = workspace.weights[0]
    correlations = workspace.correlations[:n]
    inverse_norm = real_type(1 / norm)
    sign_factor = real_type(0 if criterion.positive else -1)
    for i in range(n):
        correlations[i] = initial_correlations[i] * inverse_norm
    workspace.correlations[n:] = 0
    find_lane_peaks(workspace.correlations, n, sign_factor, workspace.lane_peaks)
    k = 0
    n_steps = 0
    residual_energy = 1.0
    # gain_deficit becomes finite at the first strictly significant step.
    gain_deficit = -np.inf
    pool_state[0] = -1
    workspace.scan_direction[0] = 1
    while (
        k < criterion.max_atoms
        and n_steps < max_steps
        and residual_energy > criterion.tolerance
    ):
        j = pop_best_atom(correlations, criterion.positive, workspace.lane_peaks)
        peak = correlations[j]
        if compute_squared_magnitude(peak) <= criterion.resolution**2 or (
            criterion.positive and peak.real < 0
        ):
            break
        pivot = 1 - read_column(basis, j, k, weights)
        if pivot <= 4 * criterion.resolution:  # Atom j is in the span of the support.
            correlations[j] = 0
            find_lane_peaks(workspace.correlations, n, sign_factor, workspace.lane_peaks)
            continue
        gain = compute_squared_magnitude(peak) / pivot
        if gain * norm**2 < criterion.min_gain:
            break

        n_subtracted = 0
        source_row = workspace.pool_rows[POOL_SIZE]
        slot = find_pool_slot(j, pool_state)
        if slot >= 0:
            n_subtracted = pool_state[1, slot]
            source_row = workspace.pool_rows[slot]
            pool_state[0, slot] = -1
        elif len(gram) == 0:
            correlate_atoms(atoms, atoms[j], source_row)
        elif k * n * basis.itemsize > L1_BYTES and count_lanes(basis) > 1:
            orthogonalize_candidates(
                j, k, gram, criterion.positive, correlations, workspace
            )
            n_subtracted = k
        else:
            source_row = gram[j]
        scale = real_type(1 / np.sqrt(pivot))
        projections[k] = peak * scale
        support[k] = j
        extend_basis(
            basis,
            k,
            n_subtracted,
            source_row,
            weights,
            scale,
            projections[k],
            workspace.correlations,
            n,
            sign_factor,
            workspace.lane_peaks,
        )
        k += 1
        if criterion.positive:
            k, energy_increase = _restore_positivity(k, workspace)
            gain -= energy_increase
            find_lane_peaks(workspace.correlations, n, sign_factor, workspace.lane_peaks)
        workspace.gains[n_steps] = gain
        # Skip early stopping once residual_energy is dominated by rounding error.
        if criterion.n_iter_no_change and residual_energy > 100 * criterion.resolution:
            gain_fraction = gain / residual_energy
            step = min(n_steps, criterion.ratios.shape[1] - 1)
            gain_deficit += 1 - gain_fraction / (1 - criterion.ratios[1, step])
            is_significant = gain_fraction > 1 - criterion.ratios[0, step]
            gain_deficit = 0 if is_significant else gain_deficit
        n_steps += 1
        residual_energy -= gain
        if gain_deficit >= criterion.n_iter_no_change:
            break
    solve_coefficients(k, workspace)
    return k, n_steps


@compile_loop
def _restore_positivity(k: int, workspace: PursuitWorkspace) -> tuple[int, float]:
    """Run the inner loop of Lawson and Hanson's non-negative least squares.

    Interpolate from the feasible ``previous_coefs`` towards the least-squares ``coefs``,
    remove the first atom whose coefficient reaches zero, and repeat until ``coefs`` is
    feasible. Return the new support size and the increase in residual energy.
    """
    coefs = workspace.coefs
    previous_coefs = workspace.previous_coefs
    correlations = workspace.correlations
    energy_increase = 0.0
    previous_coefs[k - 1] = 0
    while True:
        solve_coefficients(k, workspace)
        step_size = 1.0
        blocking_index = -1
        for i in range(k):
            old_coef = previous_coefs[i].real
            new_coef = coefs[i].real
            if new_coef < 0 and old_coef / (old_coef - new_coef) < step_size:
                step_size = old_coef / (old_coef - new_coef)
                blocking_index = i
        for i in range(k):
            previous_coefs[i] += step_size * (coefs[i] - previous_coefs[i])
        if blocking_index < 0:
            return k, energy_increase
        k -= 1
        remove_basis_atom(blocking_index, k, workspace)
        energy_increase += compute_squared_magnitude(workspace.projections[k])
        # Invalidate `pool_rows`, which were orthogonalised against the basis before
        # remove_basis_atom rotated it.
        workspace.pool_state[0] = -1
        for tile in range(len(workspace.basis)):
            row = load_vector(workspace.basis, tile * workspace.basis.shape[1] + k)
            values = load_vector(correlations, tile) - -workspace.projections[k] * row
            store_vector(correlations, tile, values)
