"""The empirical phase transition of basis pursuit, compared with the Donoho-Tanner curve.

Matrices and coefficients are Gaussian, and a trial succeeds if recovery is exact.
"""

import argparse

import numpy as np
from common import print_header, print_row
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import norm

from skcsen import LassoRecovery
from skcsen.metrics import phase_transition

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--features", type=int, default=400)
args = parser.parse_args()


def compute_critical_rate(sparsity):
    """Return the statistical dimension of the l1 norm's descent cone, per feature."""

    def compute_squared_distance(t):
        tail = (1 + t**2) * norm.sf(t) - t * norm.pdf(t)
        return sparsity * (1 + t**2) + 2 * (1 - sparsity) * tail

    return minimize_scalar(compute_squared_distance, bounds=(0, 10)).fun


def compute_critical_sparsity(rate):
    """Return the fraction of non-zeros at which ``rate`` is the critical rate."""
    return brentq(lambda sparsity: compute_critical_rate(sparsity) - rate, 1e-6, 1)


print_header("rate", "measured non-zeros per feature", "Donoho-Tanner", "ratio")
for rate in (0.1, 0.2, 0.3, 0.5, 0.7, 0.9):
    theoretical = compute_critical_sparsity(rate)
    nonzero_counts = np.round(theoretical * args.features * np.linspace(0.6, 1.4, 13))
    result = phase_transition(
        LassoRecovery(alpha=0, n_jobs=-1),
        [rate],
        np.unique(nonzero_counts) / args.features,
        n_features=args.features,
        n_trials=10,
        n_matrices=4,
        tol=1e-5,
        random_state=0,
    )
    measured = result.transition[0]
    print_row(
        f"{rate:.1f}", f"{measured:.4f}", f"{theoretical:.4f}", measured / theoretical
    )
