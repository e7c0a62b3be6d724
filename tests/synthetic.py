"""Small synthetic problems, and the metrics that tests of default parameters use."""

import numpy as np
from scipy import stats

from skcsen._base.rows import MeasurementBatch
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import reconstruction_snr

#: The probability that a statistical assertion fails on a correct implementation.
FALSE_ALARM_RATE = 1e-3


def make_gaussian_matrix(m, n=64, seed=0):
    return np.random.default_rng(seed).normal(size=(m, n)) / np.sqrt(m)


def make_sparse_rows(n_rows, seed=0, n=64, k=5, **options):
    return make_sparse_signals(n_rows, n, n_nonzero_coefs=k, random_state=seed, **options)


def make_random_walks(n_rows, seed=0):
    return np.random.default_rng([seed, 1]).normal(size=(n_rows, 64)).cumsum(axis=1)


def add_noise(X, deviation, seed=0):
    return X + deviation * np.random.default_rng([seed, len(X)]).normal(size=X.shape)


def compute_relative_errors(y, estimates):
    return np.linalg.norm(estimates - y, axis=1) / np.linalg.norm(y, axis=1)


def compute_median_snr(y, estimates):
    """Return the median reconstruction SNR over the rows, in dB."""
    return -20 * np.log10(np.median(compute_relative_errors(y, estimates)) + 1e-300)


def compute_failure_rate(y, estimates):
    """Return the fraction of rows with a relative error above 0.1."""
    return np.mean(compute_relative_errors(y, estimates) > 0.1)


def compute_snr_gain_bound(y, estimates, baseline):
    """Return the upper confidence bound, in dB, on the mean SNR gain over `baseline`.

    Requiring it to exceed `g` is a one-sided paired t-test of "the gain is at least `g`",
    at the level `FALSE_ALARM_RATE`.
    """
    gains = reconstruction_snr(y, estimates, average=False)
    gains = gains - reconstruction_snr(y, baseline, average=False)
    return gains.mean() + stats.t.isf(FALSE_ALARM_RATE, df=len(y) - 1) * stats.sem(gains)


def solve_without_fallback(solver, X):
    """Return the `Solution` of a `VAMPRecovery` without its SBL fallback.

    `predict` solves failed rows again with SBL, which would mask a bug in VAMP.
    """
    return solver._make_unchecked_solver(X.dtype, ["variances"]).solve(MeasurementBatch(X))


def compute_calibration(solver, X, y):
    """Return the overconfidence rate, the coverage and the precision of `solver`.

    The overconfidence rate is the fraction of failed rows whose error norm exceeds 5
    times the norm of the predicted standard deviations. The coverage is the fraction of
    nonzero coefficients inside their 90% intervals. The precision is that of the atoms
    with a support probability above 0.99.
    """
    estimates, stds = solver.predict(X, return_std=True)
    is_failed = compute_relative_errors(y, estimates) > 0.1
    errors = np.abs(estimates - y)
    is_overconfident = np.linalg.norm(errors, axis=1) > 5 * np.linalg.norm(stds, axis=1)
    overconfidence_rate = np.sum(is_failed & is_overconfident) / max(1, is_failed.sum())
    coverage = np.mean((errors <= 1.645 * stds)[y != 0])
    precision = np.mean(y[solver.predict_proba(X) > 0.99] != 0)
    return overconfidence_rate, coverage, precision
