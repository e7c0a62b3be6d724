"""Learning-aided recovery of MNIST without noise, with default parameters.

A digit counts as recovered if its relative error is at most 0.1. ``--figure`` instead plots
the phase transitions over the measurement rate and the fraction of non-zero pixels, as in
Figure 13 of the CSEN paper; it trains a smaller prior at each rate.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from common import (
    load_mnist_split,
    make_gaussian_matrix,
    print_header,
    print_row,
    time_call,
)
from sklearn.frozen import FrozenEstimator

from skcsen import (
    CSENSupportEstimator,
    LassoRecovery,
    OMPRecovery,
    Pipeline,
    ProxyTransformer,
)
from skcsen.metrics import phase_transition, prd, psnr
from skcsen.plotting import PhaseTransitionDisplay

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=2000, help="number of test digits")
parser.add_argument("--figure", help="output path of the phase transition plot")
args = parser.parse_args()

train, _, test = load_mnist_split()


def build_support_pipeline(**csen_params):
    network = CSENSupportEstimator(random_state=0, **csen_params)
    return Pipeline([ProxyTransformer(random_state=0), network])


def benchmark_recovery():
    A = make_gaussian_matrix(0.25, 784)
    y = test[: args.rows]
    aided_lasso = LassoRecovery(A, prior=build_support_pipeline()).fit(train @ A.T, train)
    X = y @ A.T
    solvers = {
        "OMP": OMPRecovery(A).fit(X),
        "lasso": LassoRecovery(A).fit(X),
        "learning-aided": aided_lasso,
        "learning-aided, positive": LassoRecovery(
            A, prior=FrozenEstimator(aided_lasso.prior_), positive=True
        ).fit(X),
    }
    print_header("solver", "recovered", "median PSNR, dB", "rows/s")
    for name, solver in solvers.items():
        y_pred, seconds = time_call(solver.predict, X)
        recovery_rate = np.mean(prd(y, y_pred, average=False) <= 10)
        median_psnr = np.median(psnr(y, y_pred, peak=1, average=False))
        print_row(
            name, f"{recovery_rate:.1%}", f"{median_psnr:.1f}", round(len(X) / seconds)
        )


def plot_phase_transitions(output_path):
    aided_lasso = LassoRecovery(prior=build_support_pipeline(max_iter=3), n_jobs=-1)
    cases = {
        "OMP": (OMPRecovery(n_jobs=-1), np.arange(0.25, 0.81, 0.05), None),
        "lasso": (LassoRecovery(n_jobs=-1), np.arange(0.25, 0.66, 0.05), None),
        "learning-aided": (aided_lasso, np.arange(0.10, 0.36, 0.05), train[:8000]),
    }
    _, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, (solver, rates, training_signals) in cases.items():
        result = phase_transition(
            solver,
            rates,
            np.arange(0.06, 0.35, 0.02),
            signals=test,
            training_signals=training_signals,
            n_trials=12,
            random_state=0,
        )
        print(name, result.rates.round(2), result.transition.round(3))
        PhaseTransitionDisplay(result, name=name).plot(ax)
    ax.grid(alpha=0.3)
    plt.savefig(output_path, dpi=100)


if args.figure:
    plot_phase_transitions(args.figure)
else:
    benchmark_recovery()
