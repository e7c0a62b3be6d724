"""Speed of the weighted and unweighted lasso against SPAMS, skglm and scikit-learn.

The data is MNIST at rate 0.25, with ``alpha = 1e-3``. Each row's weights are
``1 / (p + 0.2)``, where ``p`` holds support probabilities. The objective gap is the maximum
relative difference between a solver's objective and skcsen's. A second table shows how
prediction time scales with the number of rows.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import spams
from common import (
    load_mnist_split,
    make_gaussian_matrix,
    measure_min_seconds,
    print_header,
    print_row,
    time_call,
)
from skglm import WeightedLasso
from sklearn.linear_model import Lasso
from threadpoolctl import threadpool_limits

from skcsen import CoSaMPRecovery, CSENSupportEstimator, LassoRecovery, OMPRecovery
from skcsen.datasets import make_sparse_signals

ALPHA = 1e-3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=400)
args = parser.parse_args()

train, _, test = load_mnist_split(np.float64)
A = make_gaussian_matrix(0.25, 784, dtype=np.float64)
A_fortran = np.asfortranarray(A)
X = test[: args.rows] @ A.T
csen = CSENSupportEstimator(max_iter=3, random_state=0)
csen.fit(train[:8000] @ A.T, train[:8000])
learned_weights = 1 / (csen.predict_proba(X) + 0.2)


def compute_objectives(codes, weights):
    """Return the weighted lasso objective of each of the first ``len(codes)`` rows."""
    n_rows = len(codes)
    squared_error = 0.5 * np.sum((X[:n_rows] - codes @ A.T) ** 2, axis=1)
    return squared_error + ALPHA * np.sum(weights[:n_rows] * np.abs(codes), axis=1)


def format_objective_gap(codes, reference_codes, weights):
    objectives = compute_objectives(codes, weights)
    reference_objectives = compute_objectives(reference_codes[: len(codes)], weights)
    return f"{np.abs(objectives / reference_objectives - 1).max():.0e}"


def solve_each_row(solve, weights, n_rows=6):
    return np.array([solve(x, w) for x, w in zip(X[:n_rows], weights, strict=False)])


def solve_with_skglm(x, weights):
    lasso = WeightedLasso(ALPHA / len(A), weights, fit_intercept=False, tol=1e-9)
    return lasso.fit(A_fortran, x).coef_


def solve_with_sklearn(x, weights):
    lasso = Lasso(ALPHA / len(A), fit_intercept=False, tol=1e-8, max_iter=20_000)
    return lasso.fit(A_fortran / weights, x).coef_ / weights


def compare_solvers(name, weights, n_threads):
    is_weighted = name == "weighted"

    def run_skcsen():
        lasso = LassoRecovery(A, alpha=ALPHA, n_jobs=n_threads).fit(X)
        return lasso.transform(X, weights=weights if is_weighted else None)

    def run_spams():
        params = {"lambda1": ALPHA, "mode": 2, "numThreads": n_threads}
        if is_weighted:
            return spams.lassoWeighted(X.T, A_fortran, weights.T, **params).T.toarray()
        return spams.lasso(X.T, A_fortran, **params).T.toarray()

    codes = run_skcsen()
    skcsen_seconds, spams_seconds = measure_min_seconds(run_skcsen, run_spams, repeats=2)
    print_row(name, n_threads, "skcsen", round(len(X) / skcsen_seconds), "", "")
    print_row(
        name,
        n_threads,
        "SPAMS",
        round(len(X) / spams_seconds),
        f"{spams_seconds / skcsen_seconds:.2f}",
        format_objective_gap(run_spams(), codes, weights),
    )
    if n_threads != 1:
        return
    for library, solve in [
        ("skglm", solve_with_skglm),
        ("scikit-learn", solve_with_sklearn),
    ]:
        with warnings.catch_warnings(action="ignore"):
            solve_each_row(solve, weights, n_rows=1)
            baseline_codes, seconds = time_call(solve_each_row, solve, weights)
        speedup = len(X) / skcsen_seconds * seconds / len(baseline_codes)
        print_row(
            name,
            1,
            library,
            f"{len(baseline_codes) / seconds:.1f}",
            round(speedup),
            format_objective_gap(baseline_codes, codes, weights),
        )


print_header("lasso", "threads", "solver", "rows/s", "skcsen's lead", "objective gap")
unit_weights = np.ones_like(learned_weights)
for name, weights in [("weighted", learned_weights), ("plain", unit_weights)]:
    for n_threads in (1, 2):
        with threadpool_limits(n_threads):
            compare_solvers(name, weights, n_threads)

print_header("solver", "2,000 rows, s", "20,000 rows, s", "ratio")
A_sparse = make_gaussian_matrix(0.25, 256, dtype=np.float64)
X_sparse = make_sparse_signals(20_000, 256, n_nonzero_coefs=8, random_state=0) @ A_sparse.T
for solver_class in (OMPRecovery, CoSaMPRecovery, LassoRecovery):
    solver = solver_class(A_sparse).fit(X_sparse)
    subset_seconds, full_seconds = measure_min_seconds(
        partial(solver.predict, X_sparse[:2000]),
        partial(solver.predict, X_sparse),
        repeats=1,
    )
    time_ratio = full_seconds / subset_seconds
    print_row(solver_class.__name__, subset_seconds, full_seconds, f"{time_ratio:.1f}")
