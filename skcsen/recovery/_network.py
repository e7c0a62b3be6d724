"""Decide whether a network is worth its training, and whether it has won."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skcsen._base.arrays import add_random_noise, compute_rms, get_nonzero_row_mask
from skcsen._base.holdout import compute_log_errors, has_lower_loss
from skcsen._base.rows import BatchSolver, MeasurementBatch, solve_rows
from skcsen._solvers.codes import is_sparse
from skcsen.priors import NetworkPrior
from skcsen.priors._network import compute_default_step_count

#: With fewer signals or values than these, or shorter signals, the mixture does as well.
MIN_ROWS, MIN_VALUES, MIN_FEATURES = 2000, 2**21, 128
#: Short signals without zeros have few degrees of freedom, which suits a closed form.
MIN_DENSE_FEATURES = 400
#: This share of the training shows whether the rest can win: it gains less than this in the
#: log error, which is 2 dB.
TRIAL_SHARE, MAX_LAG = 0.06, 0.46
MAX_VALIDATION_SAMPLES = 128


def is_promising(solver: Any, y: np.ndarray) -> bool:
    """Say whether there is much data, with structure that one Gaussian lacks."""
    n_rows, n = int(get_nonzero_row_mask(y).sum()), y.shape[1]
    return (
        solver.sensing_.dictionary is None
        and getattr(solver.prior_, "n_components_", 1) > 1
        and (n_rows >= MIN_ROWS and n >= MIN_FEATURES and n_rows * n >= MIN_VALUES)
        and (is_sparse(y) or n >= MIN_DENSE_FEATURES)
    )


def challenge(
    best: BatchSolver,
    make_plan: Callable[[NetworkPrior], BatchSolver],
    prior: NetworkPrior,
    pairs: tuple[np.ndarray, np.ndarray],
    signals: np.ndarray,
    groups: np.ndarray,
) -> BatchSolver | None:
    """Train a prior on ``signals``; return its plan if that beats the best on some pairs.

    Where both are exact, the winner is the one that bears more noise.
    """
    (X, y), unit = pairs, compute_rms(pairs[1])
    X, y = np.vstack([X, add_random_noise(X, np.random.default_rng(0))]), np.vstack([y, y])

    def losses(plan: BatchSolver) -> np.ndarray:
        found = solve_rows(plan, MeasurementBatch(X), ["signals"])
        return compute_log_errors(found.signals, y, unit).reshape(2, -1)

    n_steps, old = compute_default_step_count(len(signals), y.shape[1]), losses(best)
    prior.set_params(max_iter=int(TRIAL_SHARE * n_steps), warm_start=True)
    if has_lower_loss(
        old[0] + MAX_LAG, losses(make_plan(prior.fit(signals, sample_groups=groups)))[0]
    ):
        return None
    prior.set_params(max_iter=n_steps - prior.n_iter_).fit(signals, sample_groups=groups)
    new = losses(plan := make_plan(prior.set_params(max_iter=None, warm_start=False)))
    has_won = has_lower_loss(new[0], old[0]) or (
        has_lower_loss(new[1], old[1]) and not has_lower_loss(old[0], new[0])
    )
    return plan if has_won else None
