"""The group lasso by the primal-dual method of Chambolle and Pock (2011).

It minimizes ``sum(weights * group_norms(c)) + norm(x - A @ c)**2 / (2 * alpha)`` or, if
``alpha`` is 0, the first term subject to ``norm(x - A @ c) <= radius``. With the dual
variable ``t``, which converges to the residual divided by ``alpha``, one step is::

    c' = prox(c + tau * A.H @ t, tau * weights)
    t' = (t + sigma * (x - A @ (2 c' - c))) / (1 + sigma * alpha)

Steps are over-relaxed. ``tau * sigma`` is the inverse of the operator's squared norm, and
``tau / sigma`` adapts to the changes of ``c`` and ``t`` (Applegate et al., 2021).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_squared_magnitudes
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen.operators import Operator
from skcsen.operators._composed import WeightedOperator

#: The over-relaxation factor.
RELAXATION = 1.8
#: The number of iterations between evaluations of the duality gap.
GAP_CHECK_PERIOD = 5


class NormPenalty(NamedTuple):
    """The regularizer ``sum(weights * group_norms(codes))``."""

    weights: FloatArray  # (n_rows, n_groups)
    labels: IntArray | None  # (n_atoms,): each atom's group; ``None`` for single atoms
    positive: bool

    def compute_group_norms(self, codes: NDArray) -> FloatArray:
        """Return the norms, (n_rows, n_groups); if ``positive``, of the positive part."""
        codes = codes.clip(0) if self.positive else codes
        if self.labels is None:
            return np.abs(codes)
        energies = [
            np.bincount(self.labels, row) for row in compute_squared_magnitudes(codes)
        ]
        return np.sqrt(energies).astype(codes.real.dtype)

    def apply_prox(self, codes: NDArray, step_sizes: FloatArray) -> NDArray:
        """Return the proximal map of ``codes``, with one step size per group."""
        gains = np.fmax(1 - step_sizes * self.weights / self.compute_group_norms(codes), 0)
        return (codes.clip(0) if self.positive else codes) * self.expand_to_atoms(gains)

    def expand_to_atoms(self, values: NDArray) -> NDArray:
        """Repeat each group's value for its atoms: (..., n_groups) to (..., n_atoms)."""
        return values if self.labels is None else values[..., self.labels]

    def compute_dual_norm(self, correlations: NDArray) -> FloatArray:
        """Return ``max(group_norms / weights)`` over penalized groups, (n_rows, 1)."""
        weights = np.where(self.weights > 0, self.weights, np.inf)
        return (self.compute_group_norms(correlations) / weights).max(axis=1, keepdims=True)


class DataFidelity(NamedTuple):
    """The data term: quadratic with the penalty ``alpha``, or a residual ``radius``."""

    X: NDArray  # (n_rows, m)
    alpha: FloatArray  # (n_rows, 1)
    radius: FloatArray  # (n_rows, 1)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def solve_primal_dual(
    A: Operator,
    fidelity: DataFidelity,
    penalty: NormPenalty,
    initial_codes: NDArray,
    preconditioner: FloatArray,
    tol: float,
    max_iter: int,
) -> tuple[NDArray, IntArray]:
    """Return the codes, (n_rows, n_atoms), and the iteration counts, (n_rows,).

    A count is negative if the relative duality gap did not reach ``tol``.
    ``preconditioner``, (n_groups,), multiplies each group's step size. ``A`` must have a
    norm of at most 1 when its columns are scaled by the square root of these factors.
    """
    result = initial_codes.copy()
    signed_n_iter = np.full(len(initial_codes), -max_iter)
    rows = np.arange(len(initial_codes))
    c = initial_codes
    fitted = A.apply(c)
    is_warm_started = c.any(axis=1, keepdims=True) & (fidelity.alpha > 0)
    t = np.where(is_warm_started, (fidelity.X - fitted) / fidelity.alpha, 0)
    tau = _compute_initial_step_size(A, fidelity.X, penalty, preconditioner)
    checkpoint_c = c
    checkpoint_t = t
    next_adaptation = 10
    atom_scales = np.sqrt(penalty.expand_to_atoms(preconditioner))
    for iteration in range(1, max_iter + 1):
        correlations = A.apply_adjoint(t)
        step_sizes = tau * preconditioner
        new_c = penalty.apply_prox(
            c + penalty.expand_to_atoms(step_sizes) * correlations, step_sizes
        )
        new_fitted = A.apply(new_c)
        new_t = t + (fidelity.X - 2 * new_fitted + fitted) / tau
        dual_gains = np.fmax(1 - fidelity.radius / (tau * _compute_norms(new_t)), 0)
        new_t *= dual_gains / (1 + fidelity.alpha / tau)
        is_converged = np.zeros(len(rows), bool)
        if iteration % GAP_CHECK_PERIOD == 0:
            is_converged = _has_small_duality_gap(
                A,
                fidelity,
                penalty,
                codes=new_c,
                fitted=new_fitted,
                t=t,
                correlations=correlations,
                tol=tol,
            )
        if iteration == next_adaptation:
            primal_change = _compute_norms((new_c - checkpoint_c) / atom_scales)
            dual_change = _compute_norms(new_t - checkpoint_t)
            ratio = np.sqrt(primal_change / dual_change / tau)
            tau = tau * np.nan_to_num(ratio, nan=1).clip(0.3, 3)
            checkpoint_c = new_c
            checkpoint_t = new_t
            next_adaptation += max(5, next_adaptation // 4)
        c = c + RELAXATION * (new_c - c)
        t = t + RELAXATION * (new_t - t)
        fitted = fitted + RELAXATION * (new_fitted - fitted)
        if is_converged.any():
            result[rows[is_converged]] = new_c[is_converged]
            signed_n_iter[rows[is_converged]] = iteration
            is_remaining = ~is_converged
            rows = rows[is_remaining]
            new_c = new_c[is_remaining]
            c = c[is_remaining]
            t = t[is_remaining]
            fitted = fitted[is_remaining]
            tau = tau[is_remaining]
            checkpoint_c = checkpoint_c[is_remaining]
            checkpoint_t = checkpoint_t[is_remaining]
            penalty = penalty._replace(weights=penalty.weights[is_remaining])
            fidelity = DataFidelity(*(array[is_remaining] for array in fidelity))
            if not len(rows):
                break
    result[rows] = new_c
    return result, signed_n_iter


def _compute_initial_step_size(
    A: Operator, X: NDArray, penalty: NormPenalty, preconditioner: FloatArray
) -> FloatArray:
    """Return ``tau``, (n_rows, 1), from the ratio of correlations to finite weights."""
    magnitudes = penalty.compute_group_norms(A.apply_adjoint(X)) * preconditioner
    total_magnitude = _compute_inner_products(
        magnitudes, np.isfinite(penalty.weights) * 1.0
    )
    total_weight = _compute_inner_products(
        np.nan_to_num(penalty.weights, posinf=0), 0 * magnitudes + preconditioner
    )
    tau = 0.3 * total_magnitude / total_weight
    return np.where(np.isfinite(tau) & (tau > 0), tau, 1).astype(magnitudes.dtype)


def _has_small_duality_gap(
    A: Operator,
    fidelity: DataFidelity,
    penalty: NormPenalty,
    *,
    codes: NDArray,
    fitted: NDArray,
    t: NDArray,
    correlations: NDArray,
    tol: float,
) -> BoolArray:
    """Return the mask of feasible rows whose relative duality gap is at most ``tol``.

    ``fitted`` is ``A @ codes`` and ``correlations`` is ``A.H @ t``.
    """
    X, alpha, radius = fidelity
    group_norms = penalty.compute_group_norms(codes)
    residual_norms = _compute_norms(X - fitted)
    primal = np.sum(
        group_norms * penalty.weights, axis=1, where=group_norms > 0, dtype=float
    )[:, None]
    primal += np.where(alpha > 0, residual_norms**2 / (2 * alpha), 0)
    is_unpenalized = penalty.weights == 0
    if is_unpenalized.any():
        # Project ``t`` onto the orthogonal complement of the unpenalized atoms, since
        # scaling alone cannot make ``t`` dual feasible.
        is_unpenalized = penalty.expand_to_atoms(is_unpenalized)
        if penalty.positive:
            is_unpenalized = is_unpenalized & ((codes > 0) | (correlations > 0))
        submatrix = WeightedOperator(A, columns=is_unpenalized.astype(np.float32))
        t = t - submatrix.apply(submatrix.ridge(t, 0.0, 30))
        correlations = A.apply_adjoint(t)
    t = t / np.maximum(penalty.compute_dual_norm(correlations), 1)
    t_norms = _compute_norms(t)
    dual = _compute_inner_products(X, t) - alpha * t_norms**2 / 2 - radius * t_norms
    max_residual_norms = radius * (1 + tol) + 0.01 * tol * _compute_norms(X)
    is_feasible = (alpha > 0) | (residual_norms <= max_residual_norms)
    return (is_feasible & (primal - dual.clip(0) <= tol * primal))[:, 0]


def _compute_norms(rows: NDArray) -> FloatArray:
    """Return the rows' Euclidean norms, (n_rows, 1)."""
    return np.sqrt(_compute_inner_products(rows, rows))


def _compute_inner_products(first: NDArray, second: NDArray) -> FloatArray:
    """Return the real parts of the row-wise inner products, (n_rows, 1)."""
    return np.array([[np.vdot(a, b).real] for a, b in zip(first, second, strict=True)])
