"""Time and peak memory of each estimator family, as the row and feature counts increase.

Each job runs in a new process, after a small warm-up job that triggers compilation. A job
is ``fit`` and one prediction on the training rows. Its memory is the peak increase in
resident set size. Linux only.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from common import make_gaussian_matrix, measure_seconds, print_header, print_row
from joblib.externals.loky import ProcessPoolExecutor

import skcsen
from skcsen.datasets import make_block_sparse, make_dead_leaves

SEED = {"random_state": 0}
SHORT_TRAINING = {"max_iter": 100, **SEED}


def make_wavelet_factory(solver_class, **params):
    """Return a function that builds ``solver_class`` from ``A``, in a wavelet basis."""

    def build_solver(A):
        return solver_class(A, skcsen.WaveletOperator(A.signal_shape), real=True, **params)

    return build_solver


#: (function from A to the estimator, kind of training data, base row count)
FAMILIES = {
    "KSVD": (lambda A: skcsen.KSVD(max_iter=5, **SEED), "signals", 1000),
    "proxy": (lambda A: skcsen.ProxyTransformer(A, **SEED), "supervised", 1000),
    "CSEN": (
        lambda A: skcsen.CSENSupportEstimator(A, max_iter=3, **SEED),
        "supervised",
        1000,
    ),
    "RBM": (lambda A: skcsen.RBMSupportPrior(64, max_iter=10, **SEED), "signals", 1000),
    "OMP": (skcsen.OMPRecovery, "supervised", 1000),
    "lasso": (skcsen.LassoRecovery, "supervised", 1000),
    "MAP-OMP": (skcsen.MapOMPRecovery, "supervised", 1000),
    "TS-BCS": (
        lambda A: skcsen.TreeBCSRecovery(A, n_burn_in=20, n_draws=10),
        "supervised",
        1000,
    ),
    "VAMP": (lambda A: skcsen.VAMPRecovery(A, **SEED), "supervised", 300),
    "mixture": (lambda A: skcsen.MixtureRecovery(A, **SEED), "supervised", 300),
    "SBL": (skcsen.SBLRecovery, "supervised", 30),
    "LAMP": (lambda A: skcsen.LAMPRecovery(A, max_iter=3, **SEED), "supervised", 1000),
    "CSEN classifier": (
        lambda A: skcsen.CSENClassifier(max_iter=1, **SEED),
        "labels",
        1000,
    ),
    "CRC": (lambda A: skcsen.CRCClassifier(), "labels", 1000),
    "network prior": (lambda A: skcsen.NetworkPrior(**SHORT_TRAINING), "signals", 1000),
    "learned sensor": (lambda A: skcsen.LearnedSensor(**SHORT_TRAINING), "signals", 600),
    "OMP with gaps": (skcsen.OMPRecovery, "missing", 100),
    "VAMP, 8 snapshots": (skcsen.VAMPRecovery, "snapshots", 30),
    "SBL, 8 snapshots": (skcsen.SBLRecovery, "snapshots", 30),
    "plug-and-play": (lambda A: skcsen.PlugAndPlayRecovery(A, real=True), "kspace", 1),
    "lasso, operator": (
        make_wavelet_factory(skcsen.LassoRecovery, alpha=0.01),
        "kspace",
        1,
    ),
    "VAMP, operator": (make_wavelet_factory(skcsen.VAMPRecovery), "kspace", 1),
}


def make_problem(kind, n_rows, n_features):
    """Return a sensing matrix or operator, and the positional arguments of ``fit``."""
    if kind == "kspace":
        image_size = math.isqrt(n_features)
        A = skcsen.FourierOperator(skcsen.radial_mask((image_size, image_size), 0.3))
        images = make_dead_leaves(n_rows, image_size, **SEED).astype(np.float32)
        return A, (A.apply(images),)
    A = make_gaussian_matrix(0.4, n_features)
    rng = np.random.default_rng(0)
    y = make_block_sparse(n_rows, n_features, **SEED).astype(np.float32)
    if kind == "snapshots":
        y = y[:, None] * rng.standard_normal((n_rows, 8, n_features), np.float32)
    X = y @ A.T
    if kind == "missing":
        X[rng.random(X.shape) < 0.1] = np.nan
    fit_args_by_kind = {"signals": (y,), "labels": (y, np.abs(y).argmax(1) % 10)}
    return A, fit_args_by_kind.get(kind, (X, y))


def measure_job(family, n_rows, n_features):
    """Return the seconds and the peak memory increase in MB of one fit and prediction."""
    build_estimator, kind, base_rows = FAMILIES[family]
    A, fit_args = make_problem(kind, n_rows, n_features)

    def fit_and_predict(*arrays):
        model = build_estimator(A).fit(*arrays)
        if hasattr(model, "denoise"):
            return model.denoise(arrays[0], 0.01)
        return (getattr(model, "predict", None) or model.transform)(arrays[0])

    n_warmup_rows = 600 if family == "learned sensor" else math.ceil(base_rows / 5)
    fit_and_predict(*(array[:n_warmup_rows] for array in fit_args))
    initial_memory = read_memory_mb("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    seconds = measure_seconds(fit_and_predict, *fit_args)
    return seconds, read_memory_mb("VmHWM") - initial_memory


def read_memory_mb(field):
    """Return a memory ``field`` of ``/proc/self/status``, in MB."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1e3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    print_header(
        "family", "rows x features", "at that size", "ten times the rows", "more features"
    )
    for family in parser.parse_args().families:
        _, kind, base_rows = FAMILIES[family]
        base_features = 128**2 if kind == "kspace" else 128
        max_features = 416**2 if kind == "kspace" else 512
        cells = []
        for n_rows, n_features in [
            (base_rows, base_features),
            (10 * base_rows, base_features),
            (base_rows, max_features),
        ]:
            with ProcessPoolExecutor(1) as pool:
                seconds, memory = pool.submit(
                    measure_job, family, n_rows, n_features
                ).result()
            cells.append(f"{seconds:.2g} s, {memory:.0f} MB")
        print_row(family, f"{base_rows:,} x {base_features:,}", *cells)
