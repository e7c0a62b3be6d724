"""The matrix-free group lasso. :mod:`skcsen._solvers.lasso` states the objective."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.fitting import make_probe_rng
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import FloatArray, IntArray
from skcsen._solvers.lasso import PenaltyCriterion
from skcsen._solvers.matrix_free.primal_dual import (
    DataFidelity,
    NormPenalty,
    solve_primal_dual,
)
from skcsen._solvers.matrix_free.pursuit import refit_on_support
from skcsen._solvers.matrix_free.validation import select_best_stage
from skcsen.operators import Operator
from skcsen.operators._composed import WeightedOperator
from skcsen.operators._sensing import MeasurementModel

#: The factor by which the penalty is multiplied at each stage of the regularization path.
PENALTY_DECAY = 0.4
N_PATH_STAGES = 15
#: The relative duality gap and the iteration limit of one stage of the path.
STAGE_GAP_TOL = 0.03
STAGE_MAX_ITER = 60


def make_first_order_lasso(
    measurement_model: MeasurementModel,
    criterion: PenaltyCriterion,
    groups: IntArray | None,
    positive: bool,
    debias: bool,
    tol: float,
    max_iter: int,
) -> BatchSolver:
    """Return a lasso solver for batches whose ``side_information`` holds atom weights."""
    A = measurement_model.operator

    def average_groups(values: FloatArray) -> FloatArray:
        if groups is None:
            return values
        return np.bincount(groups, values) / np.bincount(groups)

    # Reduce the step size of atoms with more than 10 times the median energy, which occur
    # in binary matrices.
    energies = average_groups(A._column_energies)
    preconditioner = 1 / np.maximum(energies, 10 * np.median(energies[energies > 0]))
    column_scales = np.sqrt(preconditioner if groups is None else preconditioner[groups])
    preconditioner /= _estimate_squared_norm(WeightedOperator(A, columns=column_scales))

    def solve_rows(
        operator: Operator,
        X: NDArray,
        weights: FloatArray,
        *,
        alpha: ArrayLike,
        radius: ArrayLike = 0,
        initial_codes: NDArray | None = None,
        is_path_stage: bool = False,
    ) -> tuple[NDArray, IntArray]:
        real_dtype = X.real.dtype
        if initial_codes is None:
            initial_codes = 0 * operator.apply_adjoint(X)
        column_shape = (len(weights), 1)
        fidelity = DataFidelity(
            X,
            alpha=np.broadcast_to(alpha, column_shape).astype(real_dtype),
            radius=np.broadcast_to(radius, column_shape).astype(real_dtype),
        )
        # The objective's error is about the square of the duality gap at a rescaled dual
        # point.
        return solve_primal_dual(
            operator,
            fidelity,
            NormPenalty(weights.astype(real_dtype), groups, positive),
            initial_codes=initial_codes,
            preconditioner=preconditioner.astype(real_dtype),
            tol=STAGE_GAP_TOL if is_path_stage else np.sqrt(tol),
            max_iter=STAGE_MAX_ITER if is_path_stage else max_iter,
        )

    def solve_with_validation(x: NDArray, weights: FloatArray) -> tuple[NDArray, IntArray]:
        """Solve one row, (1, m), at the penalty of lowest validation error."""

        def generate_path(
            train_operator: Operator, x_train: NDArray
        ) -> Iterator[tuple[NDArray, float]]:
            penalty = NormPenalty(weights, groups, positive)
            max_alpha = penalty.compute_dual_norm(train_operator.apply_adjoint(x_train))
            codes = None
            for alpha in max_alpha.item() * PENALTY_DECAY ** np.arange(
                1, N_PATH_STAGES + 1
            ):
                codes, _ = solve_rows(
                    train_operator,
                    x_train,
                    weights,
                    alpha=alpha,
                    initial_codes=codes,
                    is_path_stage=True,
                )
                yield codes, alpha

        codes, alpha = select_best_stage(generate_path, A, x)
        return solve_rows(A, x, weights, alpha=alpha, initial_codes=codes)

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values)
        weights = np.array([average_groups(row) for row in batch.side_information])
        scales = np.abs(X).max(axis=1, keepdims=True)
        scales[scales == 0] = 1
        X = X / scales
        if criterion.is_automatic:
            # An automatic penalty applies to normalized atoms, so selection does not depend
            # on atom norms.
            weights = weights * average_groups(measurement_model.norms)
        if criterion.is_automatic and criterion.noise_variance != 0:
            results = map(solve_with_validation, X[:, None], weights[:, None])
            codes, signed_n_iter = map(np.concatenate, zip(*results, strict=True))
        else:
            codes, signed_n_iter = solve_rows(
                A,
                X,
                weights,
                alpha=(criterion.alpha or 0) / scales,
                radius=(criterion.max_residual or 0) / scales,
            )
        if debias:
            codes = refit_on_support(
                A, X, codes, support_mask=codes != 0, positive=positive, max_iter=100
            )
        return SolverResult(
            codes * scales, iterations=np.abs(signed_n_iter), converged=signed_n_iter >= 0
        )

    n_atoms = measurement_model.n_atoms
    return BatchSolver(solve_batch, 1e5 * n_atoms, n_atoms)


def _estimate_squared_norm(A: Operator) -> float:
    """Return the largest eigenvalue of ``A.H @ A`` by power iteration, with a margin."""
    vector = make_probe_rng().standard_normal((1, A.shape[1]))
    eigenvalue = 0.0
    for _ in range(50):
        vector = A.apply_adjoint(A.apply(vector / np.linalg.norm(vector)))
        previous_eigenvalue = eigenvalue
        eigenvalue = float(np.linalg.norm(vector))
        if eigenvalue < (1 + 3e-4) * previous_eigenvalue:
            break
    return eigenvalue * (1.02 + 50 * abs(1 - previous_eigenvalue / eigenvalue))
