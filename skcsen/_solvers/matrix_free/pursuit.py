"""Matrix-free OMP and CoSaMP, with least squares by conjugate gradients.

Both approximately minimize ``norm(x - A @ c)`` over sparse codes, one row at a time: ``x``
has the shape (1, m) and ``codes`` (1, n_atoms).
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    compute_row_energies,
    compute_squared_magnitudes,
    get_rounding_tolerance,
    is_complex,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import BoolArray, FloatArray
from skcsen._solvers.matrix_free.validation import select_best_stage
from skcsen._solvers.pursuit import compute_noise_quantile
from skcsen.operators import Operator
from skcsen.operators._composed import WeightedOperator
from skcsen.operators._sensing import MeasurementModel

#: Conjugate-gradient iterations after each change of support, and in the final refit.
N_CG_ITERATIONS = 6
N_FINAL_CG_ITERATIONS = 100

#: Maps ``(A, x, codes, atom_norms, support_size, positive)`` to codes of that support size.
type SupportUpdate = Callable[[Operator, NDArray, NDArray, FloatArray, int, bool], NDArray]


def refit_on_support(
    A: Operator,
    X: NDArray,
    codes: NDArray,
    support_mask: BoolArray,
    positive: bool,
    max_iter: int,
) -> NDArray:
    """Return ``codes`` after up to ``max_iter`` CG iterations on ``support_mask``."""
    energies = _get_atom_energies(A)
    column_scales = support_mask / np.sqrt(energies.clip(0.1 * energies.mean() + 1e-300))
    submatrix = WeightedOperator(A, columns=column_scales.astype(X.real.dtype))
    codes = codes * support_mask
    codes = codes + submatrix.columns * submatrix.ridge(X - A.apply(codes), 0.0, max_iter)
    return codes.clip(0) if positive else codes


def add_atoms(
    A: Operator,
    x: NDArray,
    codes: NDArray,
    atom_norms: FloatArray,
    support_size: int,
    positive: bool,
) -> NDArray:
    """Extend the support to ``support_size`` atoms in one OMP step, and refit."""
    scores = _compute_magnitudes(A.apply_adjoint(x - A.apply(codes)), positive) / atom_norms
    support_mask = _mask_top_scores(np.where(codes != 0, np.inf, scores), support_size)
    return refit_on_support(
        A, x, codes, support_mask, positive=positive, max_iter=N_CG_ITERATIONS
    )


def run_cosamp_iterations(
    A: Operator,
    x: NDArray,
    codes: NDArray,
    atom_norms: FloatArray,
    support_size: int,
    positive: bool,
    max_iter: int,
) -> NDArray:
    """Run CoSaMP until an iteration lowers the residual energy by less than 10%."""
    n_candidates = min(
        3 * support_size, max(support_size + 1, (support_size + x.size) // 2)
    )
    best_energy = np.inf
    for _ in range(max_iter):
        candidate_codes = add_atoms(
            A, x, codes, atom_norms, support_size=n_candidates, positive=positive
        )
        support_mask = _mask_top_scores(
            compute_squared_magnitudes(candidate_codes) * _get_atom_energies(A),
            support_size,
        )
        new_codes = refit_on_support(
            A, x, candidate_codes, support_mask, positive=positive, max_iter=N_CG_ITERATIONS
        )
        residual_energy = compute_row_energies(x - A.apply(new_codes)).item()
        if residual_energy < best_energy:
            codes = new_codes
        if not residual_energy < 0.9 * best_energy:
            break
        best_energy = residual_energy
    return codes


def make_operator_pursuit(
    measurement_model: MeasurementModel,
    update_support: SupportUpdate,
    growth_factor: float,
    n_nonzero_coefs: int | None,
    noise_variance: float | None,
    tol: float | None,
    positive: bool,
) -> BatchSolver:
    """Return a pursuit whose support size is multiplied by ``growth_factor`` at each stage.

    If ``n_nonzero_coefs``, ``noise_variance`` and ``tol`` are all ``None``, the stage is
    selected on held-out measurements.
    """
    A = measurement_model.operator
    m, n = A.shape
    atom_norms = measurement_model.norms
    uses_validation = n_nonzero_coefs is None and noise_variance is None and tol is None
    n_parts = 1 + measurement_model.coordinates.is_split
    max_atoms = min(n, n_nonzero_coefs or math.ceil(0.6 * m * n_parts))

    def generate_path(
        operator: Operator, x: NDArray, rounding_tolerance: float
    ) -> Iterator[tuple[NDArray, None]]:
        codes = 0 * operator.apply_adjoint(x)
        support_size = 0
        threshold = compute_noise_quantile(n, (1 + is_complex(codes)) / 2)
        threshold *= measurement_model.convert_noise_variance(noise_variance)
        relative_tolerance = max(tol or 0, rounding_tolerance)
        yield codes, None
        while support_size < max_atoms:
            residual = x - operator.apply(codes)
            if np.linalg.norm(residual) <= relative_tolerance * np.linalg.norm(x):
                return
            support_size = min(
                max_atoms, max(support_size + 1, int(growth_factor * support_size))
            )
            if noise_variance:
                scores = compute_squared_magnitudes(operator.apply_adjoint(residual)) * (
                    codes == 0
                )
                n_significant = (scores > threshold * _get_atom_energies(operator)).sum()
                if not n_significant:
                    return
                support_size = min(support_size, np.count_nonzero(codes) + n_significant)
            codes = update_support(operator, x, codes, atom_norms, support_size, positive)
            yield codes, None

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        rounding_tolerance = 10 * get_rounding_tolerance(batch.values.dtype)
        generate_stages = partial(generate_path, rounding_tolerance=rounding_tolerance)
        row_codes = []
        for x in measurement_model.prepare_rows(batch.values)[:, None]:
            if uses_validation:
                codes, _ = select_best_stage(generate_stages, A, x)
            else:
                codes, _ = deque(generate_stages(A, x), maxlen=1).pop()
            codes = refit_on_support(
                A,
                x,
                codes,
                support_mask=codes != 0,
                positive=positive,
                max_iter=N_FINAL_CG_ITERATIONS,
            )
            # Remove falsely selected atoms, whose refitted coefficients are at
            # rounding-error level.
            min_magnitude = rounding_tolerance * np.linalg.norm(x)
            row_codes.append(codes * (np.abs(codes) * atom_norms > min_magnitude))
        return SolverResult(np.concatenate(row_codes))

    return BatchSolver(solve_batch, 1e5 * n, n)


def _get_atom_energies(A: Operator) -> FloatArray:
    """Return the squared column norms, ignoring the small effect of a validation mask."""
    if isinstance(A, WeightedOperator) and isinstance(A.inner, WeightedOperator):
        return A.inner._column_energies
    return A._column_energies


def _compute_magnitudes(correlations: NDArray, positive: bool) -> FloatArray:
    """Return the absolute values or, if ``positive``, the positive parts."""
    return correlations.clip(0) if positive else np.abs(correlations)


def _mask_top_scores(scores: FloatArray, count: int) -> BoolArray:
    """Return the mask of the ``count`` highest positive ``scores``, (1, n_atoms)."""
    mask = np.zeros(scores.shape, bool)
    mask[0, np.argpartition(-scores[0], min(count, scores.size) - 1)[:count]] = True
    return mask & (scores > 0)
