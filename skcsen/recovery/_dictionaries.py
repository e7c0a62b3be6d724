"""Decide whether signals with no dictionary are better recovered in a usual one."""

from typing import Any

import numpy as np

from skcsen._base.arrays import (
    cast_to_precision,
    compute_rms,
    get_nonzero_row_mask,
    is_complex,
    subsample_rows,
)
from skcsen._base.holdout import compute_log_errors, has_lower_loss, sort_nonzero_rows_first
from skcsen._base.rows import BatchSolver, MeasurementBatch, solve_rows
from skcsen._solvers.codes import compute_training_codes, is_sparse
from skcsen._solvers.posterior import make_vamp_solver
from skcsen._solvers.problem import WhitenedProblem, learn_statistics
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors._protocol import make_denoiser
from skcsen.recovery._bayesian import CODE_SPARSITY_FRACTION
from skcsen.sensing import dct_dictionary, dft_dictionary, wavelet_dictionary

#: Shorter signals have no sparsity to speak of, and longer ones make the trial slow.
MIN_FEATURES, MAX_FEATURES = 16, 1024
#: In the log error: a dictionary's best terms must lead as many principal axes by 2 dB, and
#: its independent atoms lag the best method by no more than a prior may gain, 1 dB.
MIN_LEAD, MAX_LAG = 0.46, 0.23
#: The rows that screen a dictionary, that teach it for that, and that judge it at last.
N_SCREENED, N_TAUGHT, N_JUDGED = 32, 500, 192


def try_dictionaries(
    solver: Any,
    X: np.ndarray,
    y: np.ndarray,
    groups: Any,
    best: BatchSolver,
    held: np.ndarray,
) -> Any:
    """Return a copy of a solver with a dictionary, if that beats the ``best`` plan.

    It is fitted without the rows that judge it, which are among those ``held`` out.
    """
    if solver.positive or is_sparse(y) or not MIN_FEATURES <= y.shape[1] <= MAX_FEATURES:
        return None
    held, unit = sort_nonzero_rows_first(held, y)[:N_JUDGED], compute_rms(y)
    rest = np.flatnonzero(~np.isin(groups, groups[held]))
    few, taught = (
        held[:N_SCREENED],
        subsample_rows(rest[get_nonzero_row_mask(y[rest])], N_TAUGHT),
    )
    if (dictionary := _sparsest(solver, y[few], y[taught], unit)) is None:
        return None

    def losses(plan: BatchSolver, rows: np.ndarray) -> np.ndarray:
        return compute_log_errors(
            solve_rows(plan, MeasurementBatch(X[rows]), ["signals"]).signals, y[rows], unit
        )

    is_real = not is_complex(y)
    sensing = MeasurementModel.from_operators(
        solver.sensing_.sensor, dictionary, is_real, solver.noise_
    ).drop_redundant_measurements()
    codes = compute_training_codes(sensing, y[taught], False, None, CODE_SPARSITY_FRACTION)
    problem = WhitenedProblem(
        sensing,
        learn_statistics(sensing, X[taught], y[taught], codes, solver.noise_, False),
    )
    denoise = make_denoiser(None, problem, np.finfo(X.dtype).dtype)
    plain = make_vamp_solver(problem, denoise, solver.max_iter, solver.tol, ())
    if has_lower_loss(losses(best, few) + MAX_LAG, losses(plain, few)):
        return None
    rival = solver._clone_with_params(
        sensing_matrix=solver.sensing_.sensor, dictionary=dictionary
    )
    rival.fit(X[rest], y[rest], sample_groups=groups[rest])
    new = losses(rival._make_batch_solver(X.dtype, ["signals"]), held)
    return rival if has_lower_loss(new, losses(best, held), 2) else None


def _sparsest(solver: Any, y: np.ndarray, others: np.ndarray, unit: float) -> Any:
    """Return the dictionary whose few atoms best give signals, if no subspace does."""
    y, others, n = cast_to_precision(y, float), cast_to_precision(others, float), y.shape[1]
    count = max(1, int(CODE_SPARSITY_FRACTION * min(solver.sensing_.atoms.shape)))
    grid = tuple(side for side in solver.row_shape_ if side > 1)
    grid = grid if len(grid) == 2 else (n,)
    candidates = [dct_dictionary(grid), wavelet_dictionary(grid)]
    candidates += [dft_dictionary(grid, 2)] if is_complex(y) else []
    mean = others.mean(axis=0)
    axes = np.linalg.svd(others - mean, full_matrices=False)[2][:count]
    linear = compute_log_errors(mean + (y - mean) @ axes.conj().T @ axes, y, unit).mean()
    errors = []
    for atoms in candidates:
        codes = compute_training_codes(
            MeasurementModel.from_operators(None, atoms), y, False, count
        )
        errors.append(compute_log_errors(codes @ atoms, y, unit).mean())
    return candidates[int(np.argmin(errors))] if min(errors) < linear - MIN_LEAD else None
