"""Recovery accuracy of VAMP and the Gaussian mixture on MNIST, BSD patches and ECG."""

import argparse

from common import (
    add_noise,
    compute_recovery_rate,
    load_bsd_patches,
    load_ecg_windows,
    load_mnist_prior,
    make_gaussian_matrix,
    make_mnist_problem,
    measure_seconds,
    print_header,
    print_row,
)

from skcsen import MixtureRecovery, VAMPRecovery
from skcsen.metrics import psnr, reconstruction_snr, support_f1_score

DEFAULT_RATES = {"MNIST": [0.05, 0.1, 0.15, 0.2, 0.25], "BSD": [0.3], "ECG": [0.125, 0.25]}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", nargs="+", default=["MNIST", "BSD", "ECG"])
parser.add_argument(
    "--rates", type=float, nargs="+", help="override each dataset's default rates"
)
args = parser.parse_args()


def generate_problems(dataset, rate):
    """Yield ``A``, training data and test data: one matrix for MNIST, otherwise three."""
    if dataset == "MNIST":
        yield make_mnist_problem(rate)
        return
    y_train, y_test = load_bsd_patches() if dataset == "BSD" else load_ecg_windows()
    noise_variance = 1 if dataset == "BSD" else 0
    for seed in range(3):
        A = make_gaussian_matrix(rate, y_train.shape[1], seed)
        X_train = add_noise(y_train @ A.T, noise_variance)
        X_test = add_noise(y_test @ A.T, noise_variance, seed=2)
        yield A, (X_train, y_train), (X_test, y_test)


def build_solvers(dataset, rate, A):
    """Return the unfitted solvers to evaluate, keyed by their name in the table."""
    if dataset == "MNIST":
        # On MNIST, method="auto" trains a NetworkPrior, which network_prior.py measures.
        solvers = {"joined": VAMPRecovery(A, method="joined", random_state=0)}
    else:
        solvers = {"default": VAMPRecovery(A, method="auto", random_state=0)}
    if rate not in (0.15, 0.2):
        solvers["mixture"] = MixtureRecovery(A, random_state=0)
    if dataset == "MNIST":
        solvers["RBM"] = VAMPRecovery(A, prior=load_mnist_prior("RBM"))
    return solvers


print_header(
    "data", "rate", "solver", "dB", "recovered", "support F1", "in 90% bars", "fit (s)"
)
for dataset in args.data:
    for rate in args.rates or DEFAULT_RATES[dataset]:
        results = {}
        for A, training_data, (X, y) in generate_problems(dataset, rate):
            for name, solver in build_solvers(dataset, rate, A).items():
                fit_seconds = measure_seconds(solver.fit, *training_data)
                y_pred, stds = solver.predict(X, return_std=True)
                if dataset == "ECG":
                    score_db = reconstruction_snr(y, y_pred)
                else:
                    score_db = psnr(y, y_pred, peak=255)
                has_f1 = dataset == "MNIST" and name != "mixture" and rate == 0.25
                f1 = support_f1_score(y, solver.predict_support(X)) if has_f1 else 0
                coverage = (abs(y_pred - y) <= 1.645 * stds).mean()
                label = f"default ({solver.method_})" if name == "default" else name
                results.setdefault(label, []).append(
                    [score_db, compute_recovery_rate(y, y_pred), f1, coverage, fit_seconds]
                )
        for label, rows in results.items():
            score_db, recovery_rate, f1, coverage, fit_seconds = (
                sum(column) / len(column) for column in zip(*rows, strict=True)
            )
            print_row(
                dataset,
                str(rate),
                label,
                f"{score_db:.2f}",
                f"{recovery_rate:.1%}",
                f1 or "",
                f"{coverage:.0%}",
                f"{fit_seconds:.0f}",
            )
