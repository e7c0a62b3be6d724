"""The weighted group lasso with an explicit matrix.

For a measurement ``x``, (m,), and the sensed dictionary ``A``, (m, n), the code minimizes::

    0.5 * norm(x - A @ c)**2 + alpha * sum(w[g] * norm(c[g]) for g in groups)

Real problems without groups are solved by homotopy, and all others by the group solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from skcsen._base.arrays import (
    convert_to_real_matrix,
    get_rounding_tolerance,
    is_complex,
    join_complex_parts,
    split_complex_parts,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._kernels import penalty_search
from skcsen._kernels.groups import AtomGroups
from skcsen._kernels.homotopy import HomotopyState, solve_lasso_rows
from skcsen._kernels.newton import solve_group_lasso_rows
from skcsen._solvers.pursuit import compute_detection_threshold, refit_least_squares
from skcsen.operators._sensing import MeasurementModel, compute_padded_gram

#: Maps ``(X, group_weights, search_tasks, tol, max_iter)`` to the codes and the iteration
#: counts, which are negative for rows that did not converge.
type RowSolver = Callable[
    [NDArray, FloatArray, FloatArray, float, int], tuple[NDArray, IntArray]
]


class PenaltyCriterion(NamedTuple):
    """Selects each row's penalty: ``alpha``, else ``max_residual``, else minimum risk."""

    alpha: float | None
    max_residual: float | None
    noise_variance: float | None

    @property
    def is_automatic(self) -> bool:
        """Whether the penalty is selected automatically: no ``alpha`` or residual bound."""
        return self.alpha is None and self.max_residual is None


class LassoAlgorithm(NamedTuple):
    """A lasso solver for rows of unit norm, and its precomputed arrays."""

    solve: RowSolver
    cost: float  # approximate multiplications per row
    #: The minimum penalty, below which numerical error would change the support.
    min_penalty: float
    labels: IntArray  # (n_atoms,): the group of each atom
    #: (n_groups,): the RMS norm of each group's atoms. All atoms of a group are divided by
    #: the same factor, since per-atom factors would change the group norm.
    norms: FloatArray

    @classmethod
    def from_model(
        cls, measurement_model: MeasurementModel, groups: IntArray | None, positive: bool
    ) -> "LassoAlgorithm":
        """Return the homotopy for real, ungrouped atoms, and otherwise the group solver."""
        atoms = measurement_model.atoms
        atom_norms = measurement_model.norms
        n, m = atoms.shape
        labels = np.arange(n) if groups is None else groups
        group_norms = np.sqrt(np.bincount(labels, atom_norms**2) / np.bincount(labels))
        if is_complex(atoms) or len(group_norms) < n:
            scaled_atoms = atoms * (atom_norms / group_norms[labels])[:, None]
            solve, cost = _make_group_solver(scaled_atoms, labels, positive)
            return cls(solve, cost, min_penalty=1e-7, labels=labels, norms=group_norms)
        gram = measurement_model.get_kernel_arrays(float).gram

        def solve_homotopy(
            X: NDArray, weights: FloatArray, tasks: FloatArray, tol: float, max_iter: int
        ) -> tuple[NDArray, IntArray]:
            codes = np.zeros((len(X), n))
            weights = np.ascontiguousarray(weights[:, labels])
            settings = (
                atoms,
                gram,
                positive,
                tol,
                max_iter,
                HomotopyState.allocate_arrays(n, m),
            )
            return codes, solve_lasso_rows(X, weights, tasks, codes, settings)

        cost = 2.0 * min(n, m) ** 3 + 30.0 * n * m
        return cls(solve_homotopy, cost, min_penalty=1e-9, labels=labels, norms=group_norms)


def make_lasso_solver(
    measurement_model: MeasurementModel,
    criterion: PenaltyCriterion,
    algorithm: LassoAlgorithm,
    positive: bool,
    debias: bool,
    tol: float,
    max_iter: int,
) -> BatchSolver:
    """Return a lasso solver for batches whose ``side_information`` holds atom weights."""
    atoms = measurement_model.atoms
    n, m = atoms.shape
    labels = algorithm.labels
    group_sizes = np.bincount(labels)

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values, float)
        row_norms = np.linalg.norm(X, axis=1)
        penalty_floor = max(
            get_rounding_tolerance(batch.values.dtype), algorithm.min_penalty
        )
        codes = np.zeros((len(X), n), X.dtype)
        signed_n_iter = np.zeros(len(X), np.int64)  # negative if not converged
        rows = np.flatnonzero(_has_signal(X, row_norms, measurement_model, criterion))
        if len(rows):
            X = X[rows] / row_norms[rows, None]
            row_norms = row_norms[rows]
            weights = compute_group_means(batch.side_information[rows], labels, group_sizes)
            # An automatic penalty applies to normalized atoms, so selection does not depend
            # on atom norms. An explicit penalty applies to coefficients in the input scale.
            if not criterion.is_automatic:
                weights = weights / algorithm.norms
            weights, reference_weights = compute_relative_weights(
                weights, m // group_sizes.max()
            )
            mode, min_penalties, target_energies = make_search_task(
                criterion, row_norms, reference_weights, measurement_model
            )
            penalty_floors = np.maximum(min_penalties, penalty_floor)
            tasks = np.column_stack(
                np.broadcast_arrays(mode, min_penalties, penalty_floors, target_energies)
            )
            row_codes, row_n_iter = algorithm.solve(X, weights, tasks, tol, max_iter)
            row_codes /= algorithm.norms[labels]
            if mode == penalty_search.FIXED_RESIDUAL:
                residual_norms = np.linalg.norm(
                    X - (row_codes * measurement_model.norms) @ atoms, axis=1
                )
                max_norms = 1.001 * np.sqrt(target_energies) + 10 * penalty_floor
                is_infeasible = residual_norms > max_norms
                row_n_iter[is_infeasible] = -np.abs(row_n_iter[is_infeasible]).clip(1)
            codes[rows] = row_codes * row_norms[:, None]
            signed_n_iter[rows] = row_n_iter
        if debias:
            refit_least_squares(measurement_model, batch.values, codes, positive=positive)
        return SolverResult(
            codes, iterations=np.abs(signed_n_iter), converged=signed_n_iter >= 0
        )

    return BatchSolver(solve_batch, algorithm.cost, n)


def _make_group_solver(
    atoms: NDArray, labels: IntArray, positive: bool
) -> tuple[RowSolver, float]:
    """Return the group lasso solver and its cost per row.

    The real and imaginary parts of a complex coefficient belong to the same group.
    """
    is_split = is_complex(atoms)
    if is_split:
        atoms = convert_to_real_matrix(atoms.T).T
        labels = np.tile(labels, 2)
    n, m = atoms.shape
    order = np.argsort(labels, kind="stable")
    atoms = np.ascontiguousarray(atoms[order])
    group_offsets = np.r_[0, np.cumsum(np.bincount(labels))].astype(np.uint32)
    groups = AtomGroups(atoms, compute_padded_gram(atoms), group_offsets, positive)

    def solve_groups(
        X: NDArray, weights: FloatArray, tasks: FloatArray, tol: float, max_iter: int
    ) -> tuple[NDArray, IntArray]:
        codes = np.zeros((len(X), n))
        X = split_complex_parts(X) if is_split else X
        n_iter = solve_group_lasso_rows(X, weights, tasks, groups, tol, max_iter, codes)
        codes = np.ascontiguousarray(codes[:, np.argsort(order)])
        return join_complex_parts(codes) if is_split else codes, n_iter

    return solve_groups, 10.0 * m * (m * m + 4 * n)


def make_search_task(
    criterion: PenaltyCriterion,
    row_norms: FloatArray,
    reference_weights: FloatArray,
    measurement_model: MeasurementModel,
    n_snapshots: int = 1,
) -> tuple[int, FloatArray, FloatArray]:
    """Return the penalty search's mode, minimum penalties and target residual energies.

    Both arrays have shape (n_rows,) and refer to rows divided by ``row_norms``.
    """
    zeros = np.zeros(len(row_norms))
    if criterion.alpha is not None:
        penalties = criterion.alpha * reference_weights / row_norms
        return penalty_search.FIXED_PENALTY, penalties, zeros
    if criterion.max_residual:
        target_energies = (criterion.max_residual / row_norms) ** 2
        return penalty_search.FIXED_RESIDUAL, zeros, target_energies
    if not criterion.is_automatic or criterion.noise_variance == 0:
        return penalty_search.FIXED_PENALTY, zeros, zeros
    # The search ends at a penalty of half the noise standard deviation.
    noise_variance = measurement_model.convert_noise_variance(criterion.noise_variance)
    noise_std = np.sqrt(n_snapshots * noise_variance)
    return penalty_search.MIN_RISK, noise_std / 2 / row_norms, zeros


def _has_signal(
    X: NDArray,
    row_norms: FloatArray,
    measurement_model: MeasurementModel,
    criterion: PenaltyCriterion,
) -> BoolArray:
    """Return the mask of the rows whose code may be non-zero."""
    if not (criterion.is_automatic and criterion.noise_variance):
        return row_norms > (criterion.max_residual or 0)
    # Reject the noise-only hypothesis by a chi-squared test of the row's energy at level
    # 1e-3, or by a test of its peak correlation with the atoms.
    n_parts = 1 + is_complex(X)
    peak_correlations = np.abs(X @ measurement_model.atoms.conj().T).max(axis=1)
    variance = measurement_model.convert_noise_variance(criterion.noise_variance) / n_parts
    has_high_energy = row_norms**2 > variance * special.chdtri(n_parts * X.shape[1], 1e-3)
    peak_threshold = compute_detection_threshold(
        measurement_model, criterion.noise_variance
    )
    return has_high_energy | (peak_correlations**2 > peak_threshold)


def compute_group_means(
    weights: FloatArray, labels: IntArray, group_sizes: IntArray
) -> FloatArray:
    """Average ``weights``, (n_rows, n_atoms), over each group: (n_rows, n_groups)."""
    if group_sizes.max() == 1:
        return np.ascontiguousarray(weights[:, np.argsort(labels)], float)
    sorted_weights = weights[:, np.argsort(labels, kind="stable")].astype(float)
    group_offsets = group_sizes.cumsum() - group_sizes
    sums = np.ascontiguousarray(np.add.reduceat(sorted_weights, group_offsets, 1))
    return sums / group_sizes


def compute_relative_weights(
    weights: FloatArray, max_active_groups: int
) -> tuple[FloatArray, FloatArray]:
    """Return ``weights`` divided by each row's reference weight, and the references.

    The reference represents a typical active group. It is the positive, finite weight of
    rank ``min(n_groups, max_active_groups) // 4`` in ascending order.
    """
    rank = min(weights.shape[1], max_active_groups) // 4
    zero_counts = (weights == 0).sum(axis=1)
    ranks = np.minimum(zero_counts + rank, np.isfinite(weights).sum(axis=1) - 1)
    references = np.sort(weights, axis=1)[np.arange(len(weights)), ranks]
    references[ranks < 0] = 1  # rows whose weights are all infinite
    return weights / np.where(references > 0, references, 1)[:, None], references
