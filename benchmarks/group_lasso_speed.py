"""Speed of the group lasso against SPAMS's FISTA, and of the complex lasso against NumPy's.

Each baseline's step count grows geometrically until its objective is within a relative
1e-6 of skcsen's. All solvers use two threads, and skcsen's time includes ``fit``.
"""

import numpy as np
import spams
from common import measure_min_seconds, print_header, print_row, solve_lasso_fista
from threadpoolctl import threadpool_limits

from skcsen import LassoRecovery

N_ROWS = 500


def make_problem(m, n, group_size, n_active_groups, is_complex):
    """Return ``A`` of shape (m, n) and noisy measurements of group-sparse signals."""
    rng = np.random.default_rng(0)

    def draw_normal(*shape):
        components = rng.standard_normal((*shape, 2))
        return components @ [1, 1j] / np.sqrt(2) if is_complex else components[..., 0]

    A = draw_normal(m, n)
    A /= np.linalg.norm(A, axis=0)
    group_masks = rng.random((N_ROWS, n // group_size)).argsort(axis=1) < n_active_groups
    y = draw_normal(N_ROWS, n) * group_masks.repeat(group_size, axis=1)
    return A, y @ A.T + 0.01 * draw_normal(N_ROWS, m)


def solve_group_lasso_spams(A, X, alpha, group_size, n_steps):
    initial_codes = np.zeros((A.shape[1], len(X)), order="F")
    return spams.fistaFlat(
        X.T,
        np.asfortranarray(A),
        initial_codes,
        loss="square",
        regul="group-lasso-l2",
        size_group=group_size,
        numThreads=2,
        lambda1=alpha,
        max_it=n_steps,
        it0=n_steps,
        tol=0.0,
        compute_gram=True,
        L0=np.linalg.norm(A, 2) ** 2,
        fixed_step=True,
    ).T


def compare_solvers(m, n, group_size, n_active_groups, alpha):
    """Print one table row; ``group_size=1`` selects the complex lasso."""
    is_complex = group_size == 1
    A, X = make_problem(m, n, group_size, n_active_groups, is_complex)
    groups = None if is_complex else group_size
    solver = LassoRecovery(A, alpha=alpha, groups=groups, n_jobs=2)

    def compute_objective(codes):
        group_norms = np.linalg.norm(codes.reshape(len(X), -1, group_size), axis=2)
        return np.linalg.norm(X - codes @ A.T) ** 2 / 2 + alpha * group_norms.sum()

    def run_baseline():
        if is_complex:
            return solve_lasso_fista(A, X, alpha, n_steps)
        return solve_group_lasso_spams(A, X, alpha, group_size, n_steps)

    target_objective = compute_objective(solver.fit_transform(X)) * (1 + 1e-6)
    n_steps = 40
    while compute_objective(run_baseline()) > target_objective and n_steps < 5000:
        n_steps = round(1.25 * n_steps)
    skcsen_seconds, baseline_seconds = measure_min_seconds(
        lambda: solver.fit_transform(X), run_baseline, repeats=4
    )
    print_row(
        "complex" if is_complex else f"groups of {group_size}",
        (m, n, n_active_groups),
        f"{alpha:g}",
        round(N_ROWS / skcsen_seconds),
        round(N_ROWS / baseline_seconds),
        n_steps,
        f"{baseline_seconds / skcsen_seconds:.1f}",
    )


print_header("lasso", "m, n, active", "alpha", "rows/s", "the peer's", "its steps", "ratio")
with threadpool_limits(2):
    compare_solvers(m=128, n=512, group_size=8, n_active_groups=5, alpha=0.05)
    compare_solvers(m=90, n=300, group_size=3, n_active_groups=12, alpha=0.01)
    compare_solvers(m=64, n=256, group_size=1, n_active_groups=10, alpha=0.03)
    compare_solvers(m=100, n=300, group_size=1, n_active_groups=30, alpha=0.01)
