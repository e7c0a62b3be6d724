"""The continuation schedule that selects each row's lasso penalty.

Both lasso solvers decrease the penalty in stages, and warm-start each stage from the
previous solution. The target is a fixed penalty, a fixed residual energy, or the penalty
with the minimum estimated risk. Measurements and atoms have unit norm.

A row's ``task`` is the float vector ``[mode, min_penalty, penalty_floor, target_energy]``.
The search ``state`` is a float vector that ends with ``task``, indexed by the constants of
this module.
"""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_kernel, compile_loop
from skcsen._kernels.omp import should_keep_all_atoms

# The values of state[MODE], which select the search's stopping criterion.
FIXED_PENALTY, FIXED_RESIDUAL, MIN_RISK = range(3)

# The return values of advance_search: solve at the next penalty; save the current solution,
# then continue; return the current solution; return the saved solution.
CONTINUE, SAVE_AND_CONTINUE, FINISH, FINISH_WITH_SAVED = range(4)

# Indices into `state`: the current penalty, and the last factor applied to the penalty.
PENALTY, DECAY_FACTOR = range(2)
# Indices into `state`: the minimum risk, and the residual degrees of freedom and code
# energy at that minimum.
BEST_RISK, BEST_DOF, BEST_CODE_ENERGY = range(2, 5)
# Indices into `state`: the maximum increase of log(risk) since BEST_RISK, in standard
# deviations, and the result of should_keep_all_atoms.
RISK_INCREASE, KEEPS_ALL_ATOMS = range(5, 7)
# Indices into `state`: the bracket around TARGET_ENERGY, and the number of root-finding
# steps.
UPPER_PENALTY, UPPER_ENERGY, LOWER_PENALTY, LOWER_ENERGY, N_BRACKET_STEPS = range(7, 12)
# Indices into `state`: the search parameters. Below PENALTY_FLOOR, support changes are due
# to rounding errors, so solvers stop at PENALTY_FLOOR and extrapolate to MIN_PENALTY.
MODE, MIN_PENALTY, PENALTY_FLOOR, TARGET_ENERGY = range(-4, 0)

#: The threshold on ``state[RISK_INCREASE]`` above which the minimum-risk solution is
#: selected at the penalty floor.
MAX_RISK_INCREASE_AT_FLOOR = 1.0
#: The threshold on ``state[RISK_INCREASE]`` above which the search terminates before the
#: penalty floor.
MAX_RISK_INCREASE = 5.0


@compile_loop
def compute_max_penalty(
    correlations: NDArray, weights: NDArray, penalty_floor: float
) -> float:
    """Return a penalty of at least ``penalty_floor`` at which no penalised atom is active.

    ``correlations`` holds the magnitude of each atom's or group's correlation with ``x``.
    """
    has_unpenalized = False
    max_penalty = penalty_floor
    for j in range(len(weights)):
        has_unpenalized |= weights[j] == 0
    for j in range(len(weights)):
        if weights[j] > 0:
            # With unpenalised atoms, bound the correlation by the residual norm, which is
            # at most 1.
            bound = max(1.0, correlations[j]) if has_unpenalized else correlations[j]
            max_penalty = max(max_penalty, bound / weights[j])
    return max_penalty


@compile_kernel
def start_search(task: NDArray, max_penalty: float, n_atoms: int, m: int) -> NDArray:
    """Return the initial search state, which is that of a zero code at ``max_penalty``."""
    state = np.concatenate((np.zeros(N_BRACKET_STEPS + 1), task))
    state[PENALTY] = max_penalty
    state[DECAY_FACTOR] = 0.5
    state[BEST_RISK] = 1 / m**2
    state[BEST_DOF] = m
    state[KEEPS_ALL_ATOMS] = should_keep_all_atoms(n_atoms, m)
    state[UPPER_PENALTY] = max_penalty
    state[UPPER_ENERGY] = 1.0
    return state


@compile_loop
def advance_search(
    state: NDArray,
    decay_factor: float,
    residual_energy: float,
    code_energy: float,
    residual_dof: float,
    has_support_changed: bool,
) -> int:
    """Record the solution at ``state[PENALTY]``, set the next one, and return an action.

    ``residual_dof`` is the number of measurements minus the fit's degrees of freedom.
    """
    action = CONTINUE
    mode = state[MODE]
    penalty_floor = state[PENALTY_FLOOR]
    target_energy = state[TARGET_ENERGY]
    if mode == FIXED_RESIDUAL:
        is_converged = abs(residual_energy - target_energy) <= 1e-7 * target_energy
        if is_converged or state[N_BRACKET_STEPS] > 60:
            return FINISH
        if _update_bracket(state, residual_energy, target_energy):
            return CONTINUE
    elif mode == MIN_RISK:
        if _record_risk(state, residual_energy, code_energy, residual_dof):
            action = SAVE_AND_CONTINUE
        is_at_floor = state[PENALTY] <= penalty_floor
        if state[RISK_INCREASE] > (
            MAX_RISK_INCREASE_AT_FLOOR if is_at_floor else MAX_RISK_INCREASE
        ):
            return FINISH_WITH_SAVED
    if state[PENALTY] <= penalty_floor:
        return FINISH
    # While the support is unchanged, square state[DECAY_FACTOR] to decrease the penalty
    # faster.
    state[DECAY_FACTOR] = (
        decay_factor if has_support_changed else max(state[DECAY_FACTOR] ** 2, 1e-3)
    )
    state[PENALTY] = max(penalty_floor, state[PENALTY] * state[DECAY_FACTOR])
    return action


@compile_loop
def _record_risk(
    state: NDArray, residual_energy: float, code_energy: float, residual_dof: float
) -> bool:
    """Record a solution's risk, and return whether it is the new minimum.

    The risk is the generalised cross-validation estimate of the prediction error,
    ``residual_energy / residual_dof**2``.
    """
    # Require a larger decrease in `risk` if code_energy exceeds 4 times its reference
    # value: nearly linearly dependent atoms can overfit noise with large coefficients.
    is_inflated = code_energy > 4 * max(1.0, state[BEST_CODE_ENERGY])
    if residual_dof >= 0.5:
        risk = residual_energy / residual_dof**2
        log_risk_std = np.sqrt(max(2 / residual_dof - 2 / state[BEST_DOF], 0.0) + 1e-4)
        # Increase `margin` for small residual_dof, where log(risk) has a heavy lower tail.
        margin = log_risk_std * max(0.5, 4 * log_risk_std) + 3 * is_inflated
        if risk < state[BEST_RISK] * np.exp(-margin):
            state[BEST_RISK] = risk
            state[BEST_DOF] = residual_dof
            state[BEST_CODE_ENERGY] = code_energy
            state[RISK_INCREASE] = 0
            return True
        if state[BEST_CODE_ENERGY] > 0 or not state[KEEPS_ALL_ATOMS]:
            state[RISK_INCREASE] = max(
                state[RISK_INCREASE], np.log(risk / state[BEST_RISK]) / log_risk_std
            )
    if is_inflated:
        has_diverged = code_energy > 1e4 * max(1.0, state[BEST_CODE_ENERGY])
        threshold = MAX_RISK_INCREASE if has_diverged else MAX_RISK_INCREASE_AT_FLOOR
        state[RISK_INCREASE] = max(state[RISK_INCREASE], 2 * threshold)
    return False


@compile_loop
def _update_bracket(state: NDArray, residual_energy: float, target_energy: float) -> bool:
    """Update the bracket of ``target_energy``; if it has both ends, set the next penalty.

    Return whether it has both ends. On a fixed support the residual energy is linear in
    the squared penalty, so a secant step is exact. Every third step is a bisection, so
    that both ends of the bracket converge.
    """
    endpoint = UPPER_PENALTY if residual_energy > target_energy else LOWER_PENALTY
    state[endpoint] = state[PENALTY]
    state[endpoint + 1] = residual_energy
    if state[LOWER_PENALTY] == 0:
        return False
    state[N_BRACKET_STEPS] += 1
    fraction = (target_energy - state[LOWER_ENERGY]) / (
        state[UPPER_ENERGY] - state[LOWER_ENERGY]
    )
    if state[N_BRACKET_STEPS] % 3 == 0:
        fraction = 0.5
    state[PENALTY] = np.sqrt(
        (1 - fraction) * state[LOWER_PENALTY] ** 2 + fraction * state[UPPER_PENALTY] ** 2
    )
    return True
