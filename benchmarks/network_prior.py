"""The NetworkPrior that VAMPRecovery fits on MNIST, at other rates and sensing matrices."""

import argparse
import functools
import resource

import joblib
import numpy as np
from common import (
    PRIOR_CACHE_DIRECTORY,
    add_noise,
    add_noise_at_snr,
    compute_recovery_rate,
    load_bsd_patches,
    load_mnist_prior,
    load_mnist_split,
    make_gaussian_matrix,
    make_mnist_problem,
    print_header,
    print_row,
    time_call,
)
from sklearn.frozen import FrozenEstimator

from skcsen import MixtureRecovery, NetworkPrior, VAMPRecovery
from skcsen.metrics import psnr, support_f1_score

COLUMNS = "PSNR", "recovered", "active in 90% bars", "F1", "F1 at 10 dB", "sure and true"


@functools.cache
def load_digits():
    """Return the MNIST training and test digits, with values in 0..255."""
    train, _, test = load_mnist_split()
    return 255 * train, 255 * test


def describe_selected_model(solver):
    return f"{type(solver.prior_).__name__}, {solver.method_}"


def compute_active_coverage(y, y_pred, stds):
    """Return the fraction of non-zero pixels that are inside their 90% interval."""
    return (np.abs(y_pred - y) <= 1.645 * stds)[y > 0].mean()


def benchmark_default_fit():
    """Fit ``VAMPRecovery`` with default parameters and cache its prior for other parts."""
    A, training_data, (X, y) = make_mnist_problem(0.1)
    solver, seconds = time_call(VAMPRecovery(A, random_state=0).fit, *training_data)
    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    PRIOR_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    joblib.dump(solver.prior_, PRIOR_CACHE_DIRECTORY / "network.joblib")
    print_header("winner at rate 0.1", "steps", "fit, s", "peak GB", "PSNR")
    score = psnr(y, solver.predict(X), peak=255)
    cells = np.round([seconds, peak_memory_gb, score], 1).astype(str)
    print_row(describe_selected_model(solver), solver.prior_.n_iter_, *cells)


def fit_solver(A, frozen_prior, noise_variance=1.2):
    """Fit ``VAMPRecovery`` with a frozen prior on 2,000 digits, to estimate the noise."""
    y = load_digits()[0][:2000]
    return VAMPRecovery(A, prior=frozen_prior).fit(add_noise(y @ A.T, noise_variance), y)


def evaluate_prior(prior, rate):
    """Return the formatted ``COLUMNS``, averaged over three sensing matrices."""
    y = load_digits()[1][:1000]
    results = []
    for seed in range(3):
        A = make_gaussian_matrix(rate, 784, seed)
        X = y @ A.T
        solver = fit_solver(A, prior)
        y_pred, stds = solver.predict(add_noise(X, 1.2, seed=2), return_std=True)
        noiseless_solver = fit_solver(A, prior, noise_variance=0)
        clean_probabilities = noiseless_solver.predict_proba(X)
        noisy_probabilities = noiseless_solver.predict_proba(add_noise_at_snr(X, 10))
        metrics = [
            psnr(y, y_pred, peak=255),
            compute_recovery_rate(y, y_pred),
            compute_active_coverage(y, y_pred, stds),
            support_f1_score(y, clean_probabilities > 0.5),
            support_f1_score(y, noisy_probabilities > 0.5),
            np.mean(y[noisy_probabilities > 0.99] > 0),
        ]
        results.append(metrics)
    score, recovery_rate, coverage, clean_f1, noisy_f1, precision = np.mean(results, axis=0)
    return (
        f"{score:.2f}",
        f"{recovery_rate:.1%}",
        f"{coverage:.0%}",
        clean_f1,
        noisy_f1,
        f"{precision:.1%}",
    )


def benchmark_rates():
    print_header("rate", *COLUMNS)
    for rate in args.rates:
        print_row(str(rate), *evaluate_prior(load_mnist_prior("network"), rate))


def benchmark_step_counts():
    print_header("steps", "rate", *COLUMNS)
    for n_steps in args.steps:
        prior = NetworkPrior(max_iter=n_steps, random_state=0).fit(load_digits()[0])
        for rate in args.rates[:2]:
            print_row(n_steps, str(rate), *evaluate_prior(FrozenEstimator(prior), rate))


def benchmark_small_training_sets():
    print_header("digits at rate 0.1", "winner", "PSNR", "joined mixture's", "fit, s")
    A, (X_train, y_train), (X, y) = make_mnist_problem(0.1, 500)
    for n_train in (500, 5000):
        training_data = (X_train[:n_train], y_train[:n_train])
        solver, seconds = time_call(VAMPRecovery(A, random_state=0).fit, *training_data)
        baseline = VAMPRecovery(A, method="joined", random_state=0).fit(*training_data)
        cells = [
            f"{psnr(y, model.predict(X), peak=255):.1f}" for model in (solver, baseline)
        ]
        print_row(n_train, describe_selected_model(solver), *cells, f"{seconds:.0f}")


def benchmark_matrices():
    rng = np.random.default_rng(0)
    offsets = np.linspace(1, 26, 10)[:, None] - np.arange(28)
    blur_1d = np.exp(-0.5 * (offsets / 1.8) ** 2)
    y_train = load_digits()[0][:5000]
    y = load_digits()[1][:200]
    print_header(
        "matrix", "measurements", "anneals", "PSNR", "one Gaussian's", "active in 90% bars"
    )
    for name, A in {
        "zeros and ones": 1.0 * (rng.random((78, 784)) < 0.5),
        "Fourier rows": np.fft.fft(np.eye(784), norm="ortho")[rng.permutation(392)[:78]],
        "blur": np.kron(blur_1d, blur_1d),
        "one matrix on each block": np.kron(np.eye(7), rng.normal(size=(16, 112))),
        "pixels": np.eye(784)[rng.permutation(784)[:196]],
    }.items():
        X = y @ A.T
        solver = fit_solver(A, load_mnist_prior("network"), noise_variance=0)
        y_pred, stds = solver.predict(X, return_std=True)
        baseline = MixtureRecovery(A, n_components=1).fit(y_train @ A.T, y_train)
        print_row(
            name,
            len(A),
            solver.statistics_.needs_annealing,
            f"{psnr(y, y_pred, peak=255):.1f}",
            f"{psnr(y, baseline.predict(X), peak=255):.1f}",
            f"{compute_active_coverage(y, y_pred, stds):.0%}",
        )


def benchmark_patches():
    print_header("24x24 BSD patches at rate 0.25", "winner", "PSNR", "mixture's", "fit, s")
    y_train, y = load_bsd_patches(patch_size=24, patches_per_image=(16, 10))
    A = make_gaussian_matrix(0.25, 576)
    X_train = add_noise(y_train @ A.T, 1)
    X = add_noise(y @ A.T, 1, seed=2)
    solver, seconds = time_call(VAMPRecovery(A, random_state=0).fit, X_train, y_train)
    baseline = MixtureRecovery(A, random_state=0).fit(X_train, y_train)
    cells = [f"{psnr(y, model.predict(X), peak=255):.1f}" for model in (solver, baseline)]
    print_row(len(y_train), describe_selected_model(solver), *cells, f"{seconds:.0f}")


BENCHMARKS = {
    "fit": benchmark_default_fit,
    "rates": benchmark_rates,
    "lengths": benchmark_step_counts,
    "few": benchmark_small_training_sets,
    "matrices": benchmark_matrices,
    "patches": benchmark_patches,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", default=list(BENCHMARKS), choices=BENCHMARKS)
parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.1, 0.125, 0.25])
parser.add_argument("--steps", type=int, nargs="+", default=[1000, 48_000])
args = parser.parse_args()
for part in args.parts:
    BENCHMARKS[part]()
