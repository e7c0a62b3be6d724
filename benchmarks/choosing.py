"""Each solver, with default parameters, on each problem type in ``doc/choosing.md``.

Signals have 128 features and 48 measurements, at an SNR of 35 dB. Each cell holds the
median SNR of 100 test rows in dB, and the CPU time per row in milliseconds.
"""

import time
import warnings
from functools import partial

import numpy as np
from common import add_noise_at_snr, make_gaussian_matrix, print_header, print_row
from threadpoolctl import threadpool_limits

import skcsen
from skcsen.datasets import make_block_sparse, make_sparse_signals, make_tree_sparse
from skcsen.metrics import reconstruction_snr, support_f1_score, support_recall_score

N_MEASUREMENTS = 48
N_FEATURES = 128
N_TRAIN = 2000
N_TEST = 100
SOLVERS = "VAMP", "SBL", "Mixture", "MapOMP", "OMP", "CoSaMP", "Lasso", "TreeBCS"


def generate_problems():
    """Yield ``(problem_name, A, dictionary, signals, is_supervised)`` tuples."""
    shape = (N_TRAIN + N_TEST, N_FEATURES)
    rng = np.random.default_rng(0)
    A = make_gaussian_matrix(N_MEASUREMENTS / N_FEATURES, N_FEATURES, dtype=float)
    centres = np.linspace(0, N_FEATURES - 1, N_MEASUREMENTS)
    blur_matrix = np.exp(-((centres[:, None] - np.arange(N_FEATURES)) ** 2) / 12)
    wavelets = skcsen.wavelet_dictionary(N_FEATURES, "haar", level=7)
    sparse_5 = make_sparse_signals(*shape, n_nonzero_coefs=5, random_state=0)
    sparse_14 = make_sparse_signals(*shape, n_nonzero_coefs=14, random_state=0)
    random_walks = rng.standard_normal(shape).cumsum(axis=1)
    tree_sparse = make_tree_sparse(*shape, n_nonzero_coefs=20, random_state=0) @ wavelets
    block_sparse = make_block_sparse(*shape, random_state=0)
    yield "runs of atoms, trained", A, None, block_sparse, True
    yield "random walks, trained", A, None, random_walks, True
    yield "the same, with no matrix", A, None, random_walks, True
    yield "5 atoms", A, None, sparse_5, False
    yield "14 atoms", A, None, sparse_14, False
    yield "5 atoms under a blur", blur_matrix, None, sparse_5, False
    yield "random walks, in wavelets", A, wavelets, random_walks, False
    yield "trees of 20 wavelets", A, wavelets, tree_sparse, False


def evaluate_solver(solver_name, problem_name, A, dictionary, y, is_supervised):
    """Return one table cell, or an empty string if the solver does not apply."""
    if solver_name == "Mixture" and not is_supervised:
        return ""
    if solver_name == "TreeBCS" and dictionary is None:
        return ""
    solver_class = getattr(skcsen, f"{solver_name}Recovery")
    solver = solver_class(None if "no matrix" in problem_name else A)
    X = add_noise_at_snr(y @ A.T, 35)
    params = {"dictionary": dictionary, "random_state": 0}
    solver.set_params(**{k: v for k, v in params.items() if hasattr(solver, k)})
    solver.fit(X[N_TEST:], y[N_TEST:] if is_supervised else None)
    solver.predict(X[:5])  # Warm-up call, which excludes compilation from the timing.
    start = time.process_time()
    y_pred = solver.predict(X[:N_TEST])
    milliseconds = 1000 * (time.process_time() - start) / N_TEST
    median_snr = np.median(reconstruction_snr(y[:N_TEST], y_pred, average=False))
    return f"{median_snr:.1f}, {milliseconds:.2f}"


print_header("dB, ms", *SOLVERS)
with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
    for problem in generate_problems():
        print_row(problem[0], *(evaluate_solver(name, *problem) for name in SOLVERS))

print_header("supports from 32 measurements at 15 dB", "F1", "false discoveries", "recall")
y = make_block_sparse(3 * N_TRAIN, N_FEATURES, random_state=0)
A = make_gaussian_matrix(0.25, N_FEATURES)
X_train, X_test = np.split(add_noise_at_snr(y @ A.T, 15), [2 * N_TRAIN])
y_train, y_test = np.split(y, [2 * N_TRAIN])
true_support = y_test != 0
network = skcsen.CSENSupportEstimator(random_state=0)
make_conformal = partial(skcsen.ConformalSupportEstimator, network, random_state=0)
for name, estimator in {
    "CSENSupportEstimator": network,
    "false_discovery_rate=0.05": make_conformal(false_discovery_rate=0.05),
    "recall=0.95": make_conformal(recall=0.95),
}.items():
    support = estimator.fit(X_train, y_train).predict(X_test)
    # This differs from 1 - precision: an empty predicted support has no false discovery.
    n_false_positives = (support & ~true_support).sum(axis=1)
    false_discovery_rate = np.mean(n_false_positives / support.sum(axis=1).clip(1))
    f1 = support_f1_score(true_support, support)
    recall = support_recall_score(true_support, support)
    print_row(name, f1, false_discovery_rate, recall)
