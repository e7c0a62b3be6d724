"""An exact homotopy solver for the real weighted lasso, on a working set of atoms.

For a measurement ``x``, (m,), and ``atoms``, (n, m), it minimises::

    0.5 * norm(x - code @ atoms)**2 + penalty * sum(weights * abs(code))

With ``c = atoms @ (x - code @ atoms)``, the KKT conditions are ``c = sign(code) * t`` on
the support and ``abs(c) <= t`` elsewhere, for the thresholds ``t = penalty * weights``. The
current code satisfies them for thresholds derived from its own ``c``. Interpolating
linearly from those to ``t`` moves the solution along a piecewise linear path, with a
breakpoint wherever an atom enters or leaves the support.

A stage follows that path for a working set of candidate atoms, which makes a breakpoint
cheap. All correlations are then recomputed from the residual. They either certify the
solution, or identify the violating atoms for the next stage's working set.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels import penalty_search
from skcsen._kernels.cholesky import (
    delete_row,
    solve_lower_triangular,
    solve_upper_triangular,
)
from skcsen._kernels.compile import compile_kernel, compile_loop
from skcsen._kernels.penalty_search import advance_search, compute_max_penalty, start_search
from skcsen._kernels.vectors import (
    compute_energy,
    compute_residual,
    correlate_atoms,
    find_peak_index,
    subtract_rows,
    write_gram_entries,
)

#: The maximum size of the working set at the start of a stage.
N_CANDIDATES = 32
#: Extra capacity of the working set, for atoms removed from the support during a stage.
N_EXTRA_CANDIDATES = 16
#: The factor by which a stage decreases the penalty, in the mode FIXED_PENALTY.
FIXED_PENALTY_DECAY = 0.5
#: The factor by which a stage decreases the penalty, in the modes FIXED_RESIDUAL and
#: MIN_RISK.
SEARCH_DECAY = 0.65
#: The rounding error of a correlation with the residual of a unit-norm measurement.
ROUNDING_ERROR = 1e-14
#: The squared Cholesky pivot below which an atom is linearly dependent on the support.
MIN_PIVOT = 1e-13


class HomotopyState(NamedTuple):
    """The state of one row's homotopy, for up to k active atoms and b candidates."""

    cholesky: NDArray  # (k, k | 1): the lower factor of the active atoms' Gram matrix
    cross_gram: NDArray  # (k, b): the Gram matrix of active atoms against candidates
    slots: NDArray  # (k,): the row of cross_gram for each active atom
    support: NDArray  # (k,)
    candidates: NDArray  # (b,): the atom indices of the working set
    coefs: NDArray  # (k,)
    signs: NDArray  # (k,)
    active_buffers: NDArray  # (5, k): scratch vectors
    candidate_buffers: NDArray  # (3, b): scratch vectors
    correlations: NDArray  # (n_atoms,): the atom-residual correlations

    @classmethod
    def allocate_arrays(cls, n_atoms: int, n_measurements: int) -> "HomotopyState":
        """Allocate the state for the largest possible support."""
        k = min(n_atoms, n_measurements) + 1
        b = N_CANDIDATES + N_EXTRA_CANDIDATES
        return cls(
            # An odd width maps the entries of a column to different cache sets.
            cholesky=np.empty((k, k + 1 - k % 2)),
            cross_gram=np.zeros((k, b)),
            slots=np.arange(k),
            support=np.zeros(k, np.int64),
            candidates=np.zeros(b, np.int64),
            coefs=np.zeros(k),
            signs=np.zeros(k),
            active_buffers=np.zeros((5, k)),
            candidate_buffers=np.zeros((3, b)),
            correlations=np.zeros(n_atoms),
        )


#: ``(atoms, gram, positive, tol, max_stages, state)``, which all rows share.
type HomotopyProblem = tuple[NDArray, NDArray, bool, float, int, HomotopyState]


@compile_kernel
def solve_lasso_rows(
    X: NDArray, weights: NDArray, tasks: NDArray, codes: NDArray, problem: HomotopyProblem
) -> NDArray:
    """Solve the lasso for each unit-norm row of ``X``, and fill the zeroed ``codes``.

    ``weights`` and ``codes`` have shape (n_rows, n). ``tasks``, (n_rows, 4), is described
    in :mod:`skcsen._kernels.penalty_search`. Return each row's stage count, negated if the
    row did not converge within ``max_stages``.
    """
    stage_counts = np.zeros(len(X), np.int64)
    for row in range(len(X)):
        stage_counts[row] = _solve_row(
            X[row], weights[row], tasks[row], codes[row], problem
        )
    return stage_counts


@compile_kernel
def _solve_row(
    x: NDArray, weights: NDArray, task: NDArray, code: NDArray, problem: HomotopyProblem
) -> int:
    """Write one row's ``code``; return its stage count, negated if it did not converge."""
    mode, min_penalty, penalty_floor, _ = task
    atoms, gram, positive, tol, max_stages, state = problem
    support = state.support
    coefs = state.coefs
    correlations = state.correlations
    residual = x.copy()
    kkt_ratios = np.empty(len(atoms))
    correlate_atoms(atoms, x, correlations)
    max_penalty = compute_max_penalty(
        correlations if positive else np.abs(correlations), weights, penalty_floor
    )
    search_state = start_search(task, max_penalty, len(atoms), len(x))
    k = 0
    residual_energy = 1.0
    n_breakpoints = 1
    is_penalty_fixed = mode == penalty_search.FIXED_PENALTY
    decay_factor = FIXED_PENALTY_DECAY if is_penalty_fixed else SEARCH_DECAY
    for stage in range(1, max_stages + 1):
        penalty = search_state[penalty_search.PENALTY]
        # Loosen `stage_tol` for intermediate penalties, whose solutions are only warm
        # starts.
        stage_tol = 1.0 if is_penalty_fixed and penalty > penalty_floor else tol
        if _is_optimal(k, penalty, weights, positive, stage_tol, state):
            action = advance_search(
                search_state,
                decay_factor,
                residual_energy,
                compute_energy(coefs[:k]),
                len(x) - k,
                n_breakpoints > 0,
            )
            if action == penalty_search.FINISH_WITH_SAVED:
                return stage
            if action == penalty_search.FINISH:
                final_penalty = min_penalty if penalty <= penalty_floor else penalty
                _extrapolate_solution(k, penalty, final_penalty, weights, state)
                _write_code(k, state, code)
                return stage
            if action == penalty_search.SAVE_AND_CONTINUE:
                _write_code(k, state, code)
            penalty = search_state[penalty_search.PENALTY]
            n_breakpoints = 0
        n_candidates = _select_candidates(k, penalty, weights, positive, state, kkt_ratios)
        k, n_stage_breakpoints = _follow_path(
            k, n_candidates, penalty, weights, atoms, gram, positive, state
        )
        n_breakpoints += n_stage_breakpoints
        residual_energy = compute_residual(x, atoms, support, coefs, k, residual)
        correlate_atoms(atoms, residual, correlations)
    _write_code(k, state, code)
    return -max_stages


@compile_loop
def _write_code(k: int, state: HomotopyState, code: NDArray) -> None:
    """Scatter the ``k`` active coefficients into the dense ``code``."""
    code[:] = 0
    for i in range(k):
        code[state.support[i]] = state.coefs[i]


@compile_loop
def _is_optimal(
    k: int,
    penalty: float,
    weights: NDArray,
    positive: bool,
    tol: float,
    state: HomotopyState,
) -> bool:
    """Return whether each KKT condition holds to within ``tol`` times its threshold."""
    correlations = state.correlations
    error_scale = 1.0
    for i in range(k):
        error_scale += abs(state.coefs[i])
    rounding_error = ROUNDING_ERROR * error_scale
    n_violations = 0
    for j in range(len(correlations)):
        magnitude = correlations[j] if positive else abs(correlations[j])
        n_violations += magnitude > (1 + tol) * penalty * weights[j] + rounding_error
    for i in range(k):
        j = state.support[i]
        error = abs(correlations[j] - state.signs[i] * penalty * weights[j])
        n_violations += error > tol * penalty * weights[j] + rounding_error
    return n_violations == 0


@compile_loop
def _select_candidates(
    k: int,
    penalty: float,
    weights: NDArray,
    positive: bool,
    state: HomotopyState,
    kkt_ratios: NDArray,
) -> int:
    """Fill the working set, and return its size; ``kkt_ratios`` is a scratch buffer.

    It gets the inactive atoms with the largest ratio of correlation to threshold.
    """
    correlations = state.correlations
    for j in range(len(correlations)):
        magnitude = correlations[j] if positive else abs(correlations[j])
        kkt_ratios[j] = magnitude / (penalty * weights[j] + ROUNDING_ERROR)
    for i in range(k):
        kkt_ratios[state.support[i]] = -np.inf
    n_candidates = min(N_CANDIDATES, len(correlations) - k)
    for i in range(n_candidates):
        state.candidates[i] = find_peak_index(kkt_ratios, True)
        kkt_ratios[state.candidates[i]] = -np.inf
    return n_candidates


@compile_loop
def _follow_path(
    k: int,
    n_candidates: int,
    penalty: float,
    weights: NDArray,
    atoms: NDArray,
    gram: NDArray,
    positive: bool,
    state: HomotopyState,
) -> tuple[int, int]:
    """Follow the solution path to the thresholds ``penalty * weights``.

    The path parameter runs from 0 to 1. ``z`` is ``inv(L)`` times the rate of decrease of
    the active correlations. ``coef_slopes = inv(L.T) @ z`` and ``correlation_slopes`` are
    the derivatives of the active coefficients and of the candidates' ``correlations``.
    ``bounds`` holds the candidates' current thresholds. Return the support size and the
    number of breakpoints.
    """
    L = state.cholesky
    cross_gram = state.cross_gram
    slots = state.slots
    support = state.support
    candidates = state.candidates
    coefs = state.coefs
    signs = state.signs
    z = state.active_buffers[0]
    coef_slopes = state.active_buffers[1]
    column = state.active_buffers[2]
    correlations = state.candidate_buffers[0]
    bounds = state.candidate_buffers[1]
    correlation_slopes = state.candidate_buffers[2]

    max_kkt_ratio = 1.0
    for i in range(k):
        j = support[i]
        z[i] = state.correlations[j] - signs[i] * penalty * weights[j]
        write_gram_entries(atoms, gram, j, candidates, n_candidates, cross_gram[slots[i]])
        if weights[j] > 0:
            kkt_ratio = abs(state.correlations[j]) / (penalty * weights[j])
            max_kkt_ratio = max(max_kkt_ratio, kkt_ratio)
    solve_lower_triangular(L, k, z)
    for i in range(n_candidates):
        j = candidates[i]
        correlations[i] = state.correlations[j]
        # Set bounds[i] strictly above the correlation of a KKT-violating atom; the 1e-4 * i
        # term breaks ties.
        bounds[i] = max(
            max_kkt_ratio * penalty * weights[j], (1.01 + 1e-4 * i) * abs(correlations[i])
        )

    remaining = 1.0
    n_breakpoints = 0
    excluded_index = -1
    for _ in range(20 * len(correlations) + 4 * k):
        for i in range(k):
            coef_slopes[i] = z[i]
        solve_upper_triangular(L, k, coef_slopes)
        correlation_slopes[:] = 0
        subtract_rows(correlation_slopes, cross_gram, slots, coef_slopes, k)

        # Find the next breakpoint. `entering` indexes `candidates`; `leaving` indexes
        # `support`.
        step = remaining
        entering = -1
        leaving = -1
        entering_sign = 0.0
        for i in range(n_candidates):
            # A candidate can enter the support only if `final_correlation` exceeds
            # `threshold` in magnitude.
            threshold = penalty * weights[candidates[i]]
            final_correlation = correlations[i] + remaining * correlation_slopes[i]
            sign = 1.0 if positive or final_correlation > 0 else -1.0
            excess = sign * final_correlation - threshold
            if excess > 1e-9 * threshold + ROUNDING_ERROR / 4 and i != excluded_index:
                margin = max(bounds[i] - sign * correlations[i], 0.0)
                crossing_step = remaining * margin / (margin + excess)
                if crossing_step < step:
                    step = crossing_step
                    entering = i
                    entering_sign = sign
        for i in range(k):
            # A coefficient with zero weight may change sign, unless `positive` is true.
            if (
                signs[i] * (coefs[i] + step * coef_slopes[i]) < 0
                and signs[i] * coef_slopes[i] < 0
                and (positive or weights[support[i]] > 0)
            ):
                step = max(-coefs[i] / coef_slopes[i], 0.0)
                entering = -1
                leaving = i

        for i in range(k):
            coefs[i] += step * coef_slopes[i]
        for i in range(n_candidates):
            correlations[i] += step * correlation_slopes[i]
            bounds[i] += step / remaining * (penalty * weights[candidates[i]] - bounds[i])
        remaining -= step
        if (entering < 0 and leaving < 0) or remaining <= 0:
            break
        n_breakpoints += 1
        excluded_index = -1

        entering_coef = 0.0
        if entering >= 0:
            pivot = _compute_cholesky_row(entering, k, state)
            if pivot < MIN_PIVOT or k == len(L) - 1:
                # The entering atom is linearly dependent on the support, so exchange it for
                # an active atom.
                leaving, entering_coef = _exchange_dependent_atom(
                    k, entering_sign, weights, positive, state
                )
                if leaving < 0:
                    excluded_index = entering
                    continue
        if leaving >= 0:
            # The leaving atom's correlation equals its bound, and has the slope -L[leaving]
            # @ z.
            j = support[leaving]
            rate = 0.0
            for i in range(leaving + 1):
                rate += L[leaving, i] * z[i]
            correlation = signs[leaving] * penalty * weights[j] + remaining * rate
            k = _deactivate_atom(leaving, k, state)
            if n_candidates < len(correlations):
                candidates[n_candidates] = j
                correlations[n_candidates] = correlation
                bounds[n_candidates] = abs(correlation)
                write_gram_entries(atoms, gram, j, support, k, column)
                for i in range(k):
                    cross_gram[slots[i], n_candidates] = column[i]
                n_candidates += 1
            if entering >= 0:
                pivot = max(_compute_cholesky_row(entering, k, state), MIN_PIVOT)
        if entering >= 0:
            j = candidates[entering]
            rate = (
                correlations[entering] - entering_sign * penalty * weights[j]
            ) / remaining
            for i in range(k):
                L[k, i] = column[i]
                rate -= column[i] * z[i]
            L[k, k] = np.sqrt(pivot)
            z[k] = rate / L[k, k]
            support[k] = j
            coefs[k] = entering_coef
            signs[k] = entering_sign
            # Remove candidates[entering] by overwriting it with the last candidate.
            n_candidates -= 1
            candidates[entering] = candidates[n_candidates]
            correlations[entering] = correlations[n_candidates]
            bounds[entering] = bounds[n_candidates]
            for i in range(k):
                cross_gram[slots[i], entering] = cross_gram[slots[i], n_candidates]
            write_gram_entries(
                atoms, gram, j, candidates, n_candidates, cross_gram[slots[k]]
            )
            k += 1
    return k, n_breakpoints


@compile_loop
def _compute_cholesky_row(candidate: int, k: int, state: HomotopyState) -> float:
    """Write the new Cholesky row to ``active_buffers[2]``; return its squared pivot."""
    row = state.active_buffers[2]
    pivot = 1.0
    for i in range(k):
        row[i] = state.cross_gram[state.slots[i], candidate]
    solve_lower_triangular(state.cholesky, k, row)
    for i in range(k):
        pivot -= row[i] ** 2
    return pivot


@compile_loop
def _exchange_dependent_atom(
    k: int, sign: float, weights: NDArray, positive: bool, state: HomotopyState
) -> tuple[int, float]:
    """Grow a dependent atom's coefficient at constant fit, until an active one is zero.

    ``active_buffers[2]`` must hold the dependent atom's Cholesky row. Return the support
    index of the zeroed coefficient, or -1 if there is none, and the new coefficient.
    """
    coordinates = state.active_buffers[2]
    solve_upper_triangular(state.cholesky, k, coordinates)
    step = np.inf
    leaving = -1
    for i in range(k):
        decrease_rate = sign * state.signs[i] * coordinates[i]
        if (
            decrease_rate > 1e-6
            and (positive or weights[state.support[i]] > 0)
            and abs(state.coefs[i]) / decrease_rate < step
        ):
            step = abs(state.coefs[i]) / decrease_rate
            leaving = i
    if leaving >= 0:
        for i in range(k):
            state.coefs[i] -= sign * step * coordinates[i]
    return leaving, sign * step


@compile_loop
def _deactivate_atom(position: int, k: int, state: HomotopyState) -> int:
    """Remove ``support[position]`` from ``state``, and return the new support size."""
    buffers = state.active_buffers
    delete_row(state.cholesky, k, position, buffers[0], buffers[3], buffers[4])
    freed_slot = state.slots[position]
    for i in range(position, k - 1):
        state.support[i] = state.support[i + 1]
        state.slots[i] = state.slots[i + 1]
        state.coefs[i] = state.coefs[i + 1]
        state.signs[i] = state.signs[i + 1]
    state.slots[k - 1] = freed_slot
    return k - 1


@compile_loop
def _extrapolate_solution(
    k: int, penalty: float, final_penalty: float, weights: NDArray, state: HomotopyState
) -> None:
    """Extrapolate the solution from ``penalty`` to ``final_penalty`` on a fixed support.

    A coefficient is set to zero if it is penalised and changes sign, or if it decreases to
    nearly zero, which shows that it only compensated for the shrinkage bias.
    """
    update = state.active_buffers[1]
    for i in range(k):
        j = state.support[i]
        update[i] = state.correlations[j] - state.signs[i] * final_penalty * weights[j]
    solve_lower_triangular(state.cholesky, k, update)
    solve_upper_triangular(state.cholesky, k, update)
    for i in range(k):
        coef = state.coefs[i] + update[i]
        is_bias = final_penalty < penalty and abs(coef) < max(penalty, 0.5 * abs(update[i]))
        has_changed_sign = weights[state.support[i]] > 0 and state.signs[i] * coef < 0
        state.coefs[i] = 0.0 if is_bias or has_changed_sign else coef
