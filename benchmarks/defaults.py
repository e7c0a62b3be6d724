"""How often each solver, with default parameters, matches the baseline methods.

The column "holds" is the fraction of problems on which a solver is within 2 dB of the
best of the pseudo-inverse, OMP and, given training signals, ridge regression.
``--pipeline`` evaluates support estimation instead.
"""

import argparse
import warnings

import numpy as np
from common import print_header, print_row
from joblib import Parallel, delayed
from problems import draw_problem, run_trial

import skcsen
from skcsen import datasets
from skcsen.metrics import support_f1_score

SOLVERS = "VAMP", "SBL", "MapOMP", "Mixture", "OMP", "CoSaMP", "Lasso", "TreeBCS", "LAMP"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--solvers", nargs="*", default=SOLVERS, choices=SOLVERS)
parser.add_argument("--pipeline", action="store_true")
parser.add_argument("--problems", type=int, default=300)
parser.add_argument("--seed", type=int, default=102)
parser.add_argument(
    "--losses", action="store_true", help="list trials over 2 dB below the best baseline"
)
args = parser.parse_args()


def run_solver(solver_name, problem_index):
    solver_class = getattr(skcsen, f"{solver_name}Recovery")
    with warnings.catch_warnings(action="ignore"):
        return run_trial(solver_class, draw_problem(args.seed, problem_index))


def format_fraction(trials, numerator_field, denominator_field):
    """Return the ratio of two ``Trial`` counts, summed over ``trials``, in per cent."""
    numerator = sum(getattr(trial, numerator_field) for trial in trials)
    denominator = sum(getattr(trial, denominator_field) for trial in trials)
    return f"{numerator / denominator:.1%}" if denominator else ""


def benchmark_solvers():
    print_header(
        "solver",
        "training signals",
        "problems",
        "holds",
        "worst shortfall, dB",
        "mean lead, dB",
        "wrong rows far outside",
        "active in 90% bars",
        "sure and true",
    )
    failure_rows = []
    for name in args.solvers:
        all_trials = Parallel(-1)(
            delayed(run_solver)(name, index) for index in range(args.problems)
        )
        failure_rows += [
            (name, index, *trial.kinds.values(), trial.snr_deficit)
            for index, trial in enumerate(all_trials)
            if trial and trial.snr_deficit > 2
        ]
        for is_supervised in (True, False):
            trials = [
                trial
                for trial in all_trials
                if trial and (trial.kinds["training"] != "none") == is_supervised
            ]
            if not trials:
                continue
            deficits = np.array([trial.snr_deficit for trial in trials])
            print_row(
                name,
                "yes" if is_supervised else "no",
                len(deficits),
                f"{np.mean(deficits <= 2):.1%}",
                f"{deficits.max():.1f}",
                f"{-deficits.mean():.1f}",
                format_fraction(trials, "n_overconfident", "n_failed"),
                format_fraction(trials, "n_covered", "n_active"),
                format_fraction(trials, "n_confident_active", "n_confident"),
            )
    if args.losses:
        print_header(
            "solver", "problem", "matrix", "signals", "noise", "training", "shortfall"
        )
        for cells in failure_rows:
            print_row(*cells)


def compute_f1_scores(A, X_train, y_train, X_test, y_test, proxy_uses_matrix=True):
    """Return the support F1 of OMP, VAMP and the pipeline, and the proxy's ``method_``."""
    proxy = skcsen.ProxyTransformer(A if proxy_uses_matrix else None, random_state=0)
    pipeline = skcsen.Pipeline([proxy, skcsen.CSENSupportEstimator(random_state=0)])
    with warnings.catch_warnings(action="ignore"):
        solver_scores = [
            support_f1_score(y_test, solver.fit(X_train, y_train).predict_support(X_test))
            for solver in (skcsen.OMPRecovery(A), skcsen.VAMPRecovery(A, random_state=0))
        ]
        pipeline_score = pipeline.fit(X_train, y_train).score(X_test, y_test)
    return *solver_scores, pipeline_score, pipeline[0].method_


def benchmark_pipeline():
    print_header("supports", "m, n", "SNR", "OMP", "VAMP", "pipeline", "its proxy")
    for name in ("sparse_signals", "block_sparse", "tree_sparse"):
        make_signals = getattr(datasets, f"make_{name}")
        for m, n, snr in [(40, 128, 30), (19, 64, None), (64, 256, 20)]:
            options = {"n_nonzero_coefs": n // 16} if name == "sparse_signals" else {}
            y = make_signals(4500, n, random_state=args.seed, **options)
            sensor = skcsen.CompressiveSensor(
                measurement_rate=m / n, snr=snr, random_state=args.seed
            ).fit(y)
            A = sensor.components_
            X = sensor.transform(y)
            scores = compute_f1_scores(
                A, X[500:], y[500:], X[:500], y[:500], proxy_uses_matrix=False
            )
            print_row(name, f"{len(A)}, {n}", snr or "", *scores)

    problems = (draw_problem(args.seed, index) for index in range(args.problems))
    sparse_problems = [
        problem
        for problem in problems
        if problem.y_train is not None and np.mean(problem.y_test != 0) < 0.5
    ]
    scores = np.array([compute_f1_scores(*problem[1:])[:3] for problem in sparse_problems])
    print_header("drawn problems", "OMP", "VAMP", "pipeline", "within 0.03 of both")
    is_within_tolerance = scores[:, 2] >= scores[:, :2].max(axis=1) - 0.03
    print_row(len(scores), *scores.mean(axis=0), f"{is_within_tolerance.mean():.0%}")


if args.pipeline:
    benchmark_pipeline()
else:
    benchmark_solvers()
