"""OMP throughput against SPAMS and scikit-learn, in rows per second of each public API.

Atoms are Gaussian with unit norm, coefficients are Gaussian, the noise has a standard
deviation of 0.01, and the sparsity is fixed. skcsen's time includes ``fit``, and the
baselines' time includes their Gram matrix. The last column is skcsen's FLOP/s as a fraction
of that of a large matrix product.
"""

import argparse
from functools import partial

import numpy as np
import spams
from common import measure_min_seconds, measure_seconds, print_header, print_row, time_call
from scipy.stats import gmean
from sklearn.linear_model import orthogonal_mp_gram
from threadpoolctl import threadpool_limits

from skcsen import OMPRecovery
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import reconstruction_snr

#: Number of rows, keyed by (m measurements, n features, k non-zeros).
ROW_COUNTS = {(64, 256, 8): 100_000, (256, 1024, 32): 6000, (314, 784, 150): 600}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"])
args = parser.parse_args()


def make_problem(m, n, k, n_rows, dtype):
    """Return ``A`` of shape (m, n), noisy measurements ``X`` and k-sparse signals ``y``."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((m, n))
    A /= np.linalg.norm(A, axis=0)
    y = make_sparse_signals(n_rows, n, n_nonzero_coefs=k, random_state=0)
    X = y @ A.T + rng.normal(0, 0.01, (n_rows, m))
    return A.astype(dtype), X.astype(dtype), y


def measure_peak_flops(dtype):
    """Return the FLOP/s of a 1500 x 1500 matrix product."""
    left = np.ones((1500, 1500), dtype)
    right = left.copy()
    return 2 * 1500**3 / measure_min_seconds(lambda: left @ right)[0]


def compare_solvers(m, n, k, n_rows, dtype, n_threads):
    """Print one table row and return skcsen's speedup over SPAMS."""
    A, X, _ = make_problem(m, n, k, n_rows, dtype)
    A_fortran = np.asfortranarray(A)
    X_subset = X[: n_rows // 60]

    def run_skcsen():
        return OMPRecovery(A, n_nonzero_coefs=k, n_jobs=n_threads).fit(X).transform(X)

    def run_spams():
        # Without eps and lambda1, SPAMS can return zeros in float32.
        return spams.omp(X.T, A_fortran, L=k, eps=0.0, lambda1=0.0, numThreads=n_threads).T

    def run_sklearn():
        return orthogonal_mp_gram(A.T @ A, A.T @ X_subset.T, n_nonzero_coefs=k).T

    skcsen_seconds, spams_seconds = measure_min_seconds(run_skcsen, run_spams, repeats=7)
    sklearn_codes, sklearn_seconds = time_call(run_sklearn)
    codes = run_skcsen()
    spams_codes = run_spams()
    skcsen_residual = np.linalg.norm(X - codes @ A.T, axis=1).mean()
    spams_residual = np.linalg.norm(X - spams_codes @ A.T, axis=1).mean()
    has_same_support = ((codes[: len(X_subset)] != 0) == (sklearn_codes != 0)).all(axis=1)
    flops = 2 * n * (m + k * (k + 3) / 2) * n_rows / skcsen_seconds
    speedup = spams_seconds / skcsen_seconds
    print_row(
        dtype,
        n_threads,
        (m, n, k),
        round(n_rows / skcsen_seconds),
        round(n_rows / spams_seconds),
        round(len(X_subset) / sklearn_seconds),
        f"{speedup:.2f}",
        f"{skcsen_residual / spams_residual:.2f}",
        f"{has_same_support.mean():.1%}",
        f"{flops / measure_peak_flops(dtype):.0%}",
    )
    return speedup


A, X, _ = make_problem(m=8, n=16, k=2, n_rows=1, dtype="float64")
seconds = measure_seconds(OMPRecovery(A).fit_transform, X)
print(f"Compiling, or loading the cache: {seconds:.1f} s")
print_header(
    "dtype",
    "threads",
    "m, n, atoms",
    "skcsen",
    "SPAMS",
    "scikit-learn",
    "ratio to SPAMS",
    "residual to SPAMS's",
    "supports as scikit-learn's",
    "share of matmul's FLOP/s",
)
mean_speedups = {}
for dtype in args.dtypes:
    for n_threads in args.threads:
        with threadpool_limits(n_threads):
            speedups = [
                compare_solvers(m, n, k, n_rows, dtype, n_threads)
                for (m, n, k), n_rows in ROW_COUNTS.items()
            ]
        mean_speedups[dtype, n_threads] = gmean(speedups)
print_header("dtype", "threads", "geometric mean of the ratios")
for (dtype, n_threads), mean_speedup in mean_speedups.items():
    print_row(dtype, n_threads, f"{mean_speedup:.2f}")

# Compare the default stopping criterion with n_nonzero_coefs set to the true sparsity.
print_header(
    "dtype", "m, n, atoms", "default, rows/s", "speed beside told", "dB", "told, dB"
)
for dtype in args.dtypes:
    for (m, n, k), n_rows in ROW_COUNTS.items():
        A, X, y = make_problem(m, n, k, n_rows, dtype)
        run_default = partial(OMPRecovery(A, n_jobs=2).fit_transform, X)
        run_known_k = partial(OMPRecovery(A, n_nonzero_coefs=k, n_jobs=2).fit_transform, X)
        default_seconds, known_k_seconds = measure_min_seconds(run_default, run_known_k)
        print_row(
            dtype,
            (m, n, k),
            round(n_rows / default_seconds),
            f"{known_k_seconds / default_seconds:.2f}",
            f"{reconstruction_snr(y, run_default()):.1f}",
            f"{reconstruction_snr(y, run_known_k()):.1f}",
        )
