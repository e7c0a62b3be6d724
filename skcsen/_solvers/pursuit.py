"""OMP and CoSaMP with an explicit matrix, and their stopping criteria.

Both approximately minimize ``norm(x - A @ c)`` over sparse codes ``c``. They stop at a
support size, at a relative residual, or when the next atom is not significant.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from skcsen._base.arrays import compute_row_energies, get_rounding_tolerance, is_complex
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult, solve_rows
from skcsen._base.types import FloatArray, IntArray
from skcsen._kernels.basis import PursuitWorkspace
from skcsen._kernels.omp import StoppingCriterion, solve_omp_rows
from skcsen._kernels.refinement import solve_refined_rows
from skcsen._kernels.subsets import refit_rows, solve_cosamp_rows
from skcsen.operators._sensing import MeasurementModel

#: Probability of selecting an atom for a noise-only row, if the noise variance is known.
FALSE_ALARM_RATE = 0.005
#: Significance level of the residual ratio test over all steps of a pursuit.
FAMILYWISE_SIGNIFICANCE = 0.05
#: Significance level of the weaker residual ratio test of a single step.
STEP_SIGNIFICANCE = 0.3
#: Minimum ``atoms.size`` at which the time saved by single precision exceeds the time of
#: refinement in double precision.
MIN_MIXED_VALUES = 2**15


def compute_detection_threshold(
    measurement_model: MeasurementModel, noise_variance: float
) -> float:
    """Return the detection threshold on the largest squared correlation with an atom."""
    half_dof = 1.0 if is_complex(measurement_model.atoms) else 0.5
    quantile = compute_noise_quantile(measurement_model.n_atoms, half_dof)
    return measurement_model.convert_noise_variance(noise_variance) * quantile


def compute_noise_quantile(n_atoms: int, half_dof: float, n_snapshots: int = 1) -> float:
    """Return the chi-squared threshold on squared correlations with unit-variance noise.

    Its level is ``FALSE_ALARM_RATE / n_atoms`` (Bonferroni correction). ``half_dof`` is 1
    for complex atoms and 0.5 for real ones.
    """
    quantile = special.chdtri(2 * half_dof * n_snapshots, FALSE_ALARM_RATE / n_atoms)
    return float(quantile / (2 * half_dof))


def compute_ratio_thresholds(
    n: int, m: float, max_atoms: int, half_dof: float
) -> FloatArray:
    """Return thresholds, (2, max_atoms), on the ratio of successive residual energies.

    For noise alone, the ratio at step ``k`` is ``Beta(half_dof * (m - k), half_dof)``
    (Kallummil and Kalyani, 2018), for ``n`` atoms and ``m`` measurements. ``half_dof`` is
    half the number of real parameters of one atom. The two rows are the thresholds at
    ``FAMILYWISE_SIGNIFICANCE`` and at ``STEP_SIGNIFICANCE``.
    """
    k = np.arange(1, max_atoms + 1)
    levels = np.array([[FAMILYWISE_SIGNIFICANCE / max_atoms], [STEP_SIGNIFICANCE]])
    levels = levels / (n - k + 2)
    thresholds = special.betaincinv(half_dof * np.maximum(m - k, 1), half_dof, levels)
    return np.where(k < m, thresholds, 0)


def is_underdetermined(measurement_model: MeasurementModel) -> bool:
    """Return whether ``n > 1.5 * m`` and ``m > 16``, so large supports overfit any row."""
    n, m = measurement_model.atoms.shape
    return m > 16 and 2 * n > 3 * m


def make_stopping_criterion(
    measurement_model: MeasurementModel,
    dtype: np.dtype,
    positive: bool,
    n_nonzero_coefs: int | None = None,
    noise_variance: float | None = None,
    tol: float | None = None,
) -> StoppingCriterion:
    """Return the stopping criterion for measurements of ``dtype``.

    It is the residual ratio test if ``n_nonzero_coefs``, ``noise_variance`` and ``tol`` are
    all ``None``.
    """
    n, m = measurement_model.atoms.shape
    max_atoms = min(n, m, n_nonzero_coefs or n)
    ratio_thresholds: FloatArray = np.empty((2, 0))
    if n_nonzero_coefs is None and noise_variance is None and tol is None:
        if is_underdetermined(measurement_model):
            # Limit ``max_atoms``, since a greedy pursuit cannot recover supports above
            # ``0.6 * m``.
            max_atoms = math.ceil(0.6 * m)
        half_dof = 1.0 if is_complex(measurement_model.atoms) else 0.5
        ratio_thresholds = compute_ratio_thresholds(
            n, m, max_atoms=max_atoms, half_dof=half_dof
        )
    squared_tol = float(tol) ** 2 if tol and tol > 1e-7 else -1.0
    return StoppingCriterion(
        int(max_atoms),
        squared_tol,
        compute_detection_threshold(measurement_model, noise_variance or 0.0),
        ratio_thresholds,
        get_rounding_tolerance(dtype),
        bool(positive),
    )


def make_omp_solver(
    measurement_model: MeasurementModel, criterion: StoppingCriterion, precision: np.dtype
) -> BatchSolver:
    """Return orthogonal matching pursuit (Pati, Rezaiifar and Krishnaprasad, 1993)."""
    atoms, gram, scales = measurement_model.get_kernel_arrays(precision)
    n, m = atoms.shape
    max_atoms = criterion.max_atoms
    adjoint = atoms.conj().T

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values, precision)
        codes = np.zeros((len(X), n), X.dtype)
        workspace = PursuitWorkspace.allocate_arrays(max_atoms, n, m, X.dtype)
        solve_omp_rows(X, X @ adjoint, atoms, gram, criterion, workspace, scales, codes)
        return SolverResult(codes)

    cost = n * (max_atoms * max_atoms / 2 + m * (1 if len(gram) else max_atoms))
    return BatchSolver(solve_batch, cost, n)


def make_mixed_precision_omp(
    measurement_model: MeasurementModel, criterion: StoppingCriterion
) -> BatchSolver:
    """Return OMP that selects atoms in float32 and refines coefficients in float64.

    A row whose selection or fit is ambiguous in float32 is solved again in float64.
    """
    float32 = np.dtype(np.float32)
    float64 = np.dtype(float)
    double_atoms = measurement_model.atoms
    if (
        criterion.positive
        or is_complex(double_atoms)
        or double_atoms.size < MIN_MIXED_VALUES
    ):
        return make_omp_solver(measurement_model, criterion, float64)
    atoms, gram, scales = measurement_model.get_kernel_arrays(float32)
    single_tolerance = get_rounding_tolerance(float32)

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values, float64)
        row_norms = np.sqrt(compute_row_energies(X))
        divisors = np.where(row_norms > 0, row_norms, 1)[:, None]
        normalized_rows = np.empty(X.shape, float32)
        np.divide(X, divisors, normalized_rows, casting="same_kind")
        codes = np.zeros((len(X), len(atoms)))
        is_solved = np.ones(len(X), bool)
        workspace = PursuitWorkspace.allocate_arrays(
            criterion.max_atoms, len(atoms), X.shape[1], float32
        )
        solve_refined_rows(
            (X, row_norms, double_atoms, np.empty((3, X.shape[1]))),
            (normalized_rows, normalized_rows @ atoms.T, atoms, gram, single_tolerance),
            criterion,
            workspace,
            scales,
            codes,
            is_solved,
        )
        unsolved_rows = np.flatnonzero(~is_solved)
        if len(unsolved_rows):
            double_solver = make_omp_solver(measurement_model, criterion, float64)
            codes[unsolved_rows] = double_solver.solve(batch.take(unsolved_rows)).codes
        return SolverResult(codes)

    single_solver = make_omp_solver(measurement_model, criterion, float32)
    return single_solver._replace(solve=solve_batch)


def make_cosamp_solver(
    measurement_model: MeasurementModel,
    criterion: StoppingCriterion,
    precision: np.dtype,
    support_sizes: IntArray,
    max_iter: int,
) -> BatchSolver:
    """Return CoSaMP (Needell and Tropp, 2009), run at each of ``support_sizes`` in turn."""
    atoms, gram, scales = measurement_model.get_kernel_arrays(precision)
    n, m = atoms.shape
    max_candidates = min(n, 3 * int(support_sizes[-1]))
    max_rank = min(max_candidates, m)

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values, precision)
        codes = np.zeros((len(X), n), X.dtype)
        workspace = PursuitWorkspace.allocate_arrays(max_rank, max_candidates, m, X.dtype)
        signed_n_iter = solve_cosamp_rows(
            X, support_sizes, max_iter, atoms, gram, criterion, workspace, scales, codes
        )
        return SolverResult(
            codes, iterations=np.abs(signed_n_iter), converged=signed_n_iter >= 0
        )

    cost = 5.0 * len(support_sizes) * (n * m + max_rank**3 / 4)
    return BatchSolver(solve_batch, cost, n)


def refit_least_squares(
    measurement_model: MeasurementModel, X: NDArray, codes: NDArray, positive: bool
) -> None:
    """Overwrite double-precision ``codes`` with the least-squares fit on their supports."""
    max_support_size = np.count_nonzero(codes, axis=1).max()
    if not max_support_size:
        return
    atoms, gram, scales = measurement_model.get_kernel_arrays(float)
    criterion = make_stopping_criterion(
        measurement_model, X.dtype, positive=positive, n_nonzero_coefs=max_support_size
    )
    workspace = PursuitWorkspace.allocate_arrays(
        criterion.max_atoms, max_support_size, 0, atoms.dtype
    )
    rows = measurement_model.prepare_rows(X, float)
    refit_rows(rows, atoms, gram, criterion, workspace, scales, codes)


def compute_sparse_codes(
    measurement_model: MeasurementModel,
    signals: NDArray,
    n_nonzero_coefs: int,
    positive: bool = False,
    *,
    n_jobs: int | None = None,
    verbose: bool | None = False,
) -> NDArray:
    """Return the OMP codes of ``signals``, with at most ``n_nonzero_coefs`` atoms each."""
    criterion = make_stopping_criterion(
        measurement_model, signals.dtype, positive=positive, n_nonzero_coefs=n_nonzero_coefs
    )
    batch_solver = make_omp_solver(measurement_model, criterion, signals.dtype)
    return solve_rows(
        batch_solver,
        batch=MeasurementBatch(signals),
        outputs=["codes"],
        n_jobs=n_jobs,
        verbose=verbose,
    ).codes
