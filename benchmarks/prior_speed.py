"""Speed of solvers with a learned prior, RBM training and K-SVD, against baselines."""

import argparse
import warnings
from functools import partial

import numpy as np
import spams
from common import (
    load_bsd_patches,
    load_mnist_prior,
    load_mnist_split,
    make_mnist_problem,
    measure_min_seconds,
    measure_seconds,
    print_header,
    print_row,
)
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.linear_model import orthogonal_mp_gram
from sklearn.neural_network import BernoulliRBM

from skcsen import (
    KSVD,
    MapOMPRecovery,
    MixtureRecovery,
    OMPRecovery,
    RBMSupportPrior,
    VAMPRecovery,
)
from skcsen.metrics import psnr


def compare_solvers(dtype, y, cases):
    """Print a row for each ``(name, X, predict)`` in ``cases``, relative to the first."""
    times = measure_min_seconds(
        *(partial(predict, X) for _, X, predict in cases), repeats=2
    )
    throughputs = [
        len(X) / seconds for (_, X, _), seconds in zip(cases, times, strict=True)
    ]
    for (name, X, predict), throughput in zip(cases, throughputs, strict=True):
        score = psnr(y[:128], predict(X[:128]), peak=255)
        speedup = throughput / throughputs[0]
        print_row(dtype, name, f"{score:.1f}", f"{throughput:.0f}", f"{speedup:.1f}")


def benchmark_map_omp():
    print_header("dtype", "MNIST at rate 0.35", "PSNR", "rows/s", "ratio")
    A, training_data, (X_test, y) = make_mnist_problem(0.35, 512)
    solver = MapOMPRecovery(A, prior=load_mnist_prior("RBM")).fit(*training_data)

    def predict_map_omp(X, n_jobs):
        return solver.set_params(n_jobs=n_jobs).predict(X)

    for dtype in ("float32", "float64"):
        norms = np.linalg.norm(A, axis=0).astype(dtype)
        atoms = A / norms
        X = X_test.astype(dtype)

        def predict_sklearn_omp(X, atoms=atoms, norms=norms):
            codes = orthogonal_mp_gram(atoms.T @ atoms, atoms.T @ X.T, n_nonzero_coefs=150)
            return codes.T / norms

        cases = [("scikit-learn's OMP, 150 atoms", X[:128], predict_sklearn_omp)]
        for n_jobs in (1, 2):
            predict = partial(predict_map_omp, n_jobs=n_jobs)
            cases.append((f"MAP-OMP with an RBM, n_jobs={n_jobs}", X, predict))
        compare_solvers(dtype, y, cases)


def benchmark_vamp():
    print_header("dtype", "MNIST at rate 0.25, two threads", "PSNR", "rows/s", "ratio")
    A, training_data, (X_test, y) = make_mnist_problem(0.25, 4096)
    rbm_vamp = VAMPRecovery(A, prior=load_mnist_prior("RBM"), n_jobs=2).fit(*training_data)
    network_vamp = VAMPRecovery(A, prior=load_mnist_prior("network"), n_jobs=2)
    network_vamp.fit(*training_data)
    mixture = MixtureRecovery(A, random_state=0).fit(*training_data)
    for dtype in ("float32", "float64"):
        atoms = np.asfortranarray(A, dtype)
        X = X_test.astype(dtype)

        def predict_spams_lasso(X, atoms=atoms):
            codes = spams.lasso(X.T / 255, D=atoms, lambda1=1e-3, numThreads=2)
            return 255 * codes.T.toarray()

        cases = [
            ("SPAMS's lasso", X[:256], predict_spams_lasso),
            ("VAMP with an RBM", X[:1024], rbm_vamp.predict),
            ("VAMP with the network", X[:1024], network_vamp.predict),
            ("mixture", X, mixture.predict),
        ]
        compare_solvers(dtype, y, cases)


def convert_sklearn_rbm(rbm):
    """Return an ``RBMSupportPrior`` with the parameters of a fitted ``BernoulliRBM``."""
    return RBMSupportPrior.from_parameters(
        rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_, random_state=0
    )


def benchmark_rbm():
    masks, _, test = ((digits > 0).astype("float32") for digits in load_mnist_split())
    train = masks[:20_000]
    validation = masks[20_000:22_000]
    print_header("128 units on 20,000 digits", "fit (s)", "validation nats", "test nats")
    results = []
    for learning_rate in (0.01, 0.03, 0.1):
        baseline = BernoulliRBM(
            128, learning_rate=learning_rate, batch_size=32, n_iter=6, random_state=0
        )
        seconds = measure_seconds(baseline.fit, train)
        name = f"BernoulliRBM, rate {learning_rate}"
        results.append((name, seconds, convert_sklearn_rbm(baseline)))
    # Choose n_epochs so that the training time matches that of the fastest baseline.
    time_budget = min(seconds for _, seconds, _ in results)
    rbm = RBMSupportPrior(128, max_iter=1, random_state=0).fit(train)
    n_epochs = int(time_budget / measure_seconds(rbm.fit, train))
    seconds = measure_seconds(rbm.set_params(max_iter=n_epochs).fit, train)
    results.append((f"RBMSupportPrior, {n_epochs} epochs", seconds, rbm))
    for name, seconds, prior in results:
        values = (seconds, prior.score(validation), prior.score(test))
        print_row(name, *(f"{value:.1f}" for value in values))


def benchmark_ksvd():
    train, test = (
        patches - patches.mean(axis=1, keepdims=True) for patches in load_bsd_patches()
    )
    scale = train.std()
    train = train / scale
    test = test / scale

    def evaluate_learner(name, learner):
        seconds = measure_seconds(learner.fit, train)
        coder = OMPRecovery(dictionary=learner.components_, n_nonzero_coefs=10).fit(test)
        error = np.linalg.norm(coder.predict(test) - test) / np.linalg.norm(test)
        print_row(name, f"{seconds:.1f}", f"{error:.4f}")

    print_header("128 atoms, 10 to a code", "fit (s)", "test error")
    KSVD(128, max_iter=1).fit(train[:500])  # Compile before timing.
    baseline = MiniBatchDictionaryLearning(128, random_state=0)
    evaluate_learner("MiniBatchDictionaryLearning", baseline)
    for max_iter in (10, 40):
        ksvd = KSVD(128, n_nonzero_coefs=10, max_iter=max_iter, random_state=0)
        evaluate_learner(f"KSVD, up to {max_iter} passes", ksvd)


BENCHMARKS = {
    "pursuit": benchmark_map_omp,
    "passing": benchmark_vamp,
    "rbm": benchmark_rbm,
    "ksvd": benchmark_ksvd,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", default=list(BENCHMARKS), choices=BENCHMARKS)
args = parser.parse_args()
warnings.filterwarnings("ignore", module="sklearn")
for part in args.parts:
    BENCHMARKS[part]()
