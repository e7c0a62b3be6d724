"""Sampling, enumeration and annealed importance sampling of binary units."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from skcsen._base.arrays import compute_sigmoid
from skcsen._base.fitting import make_probe_rng
from skcsen._base.types import BoolArray, FloatArray, IntArray

#: The maximum number of units for which a partition function is summed exactly.
MAX_ENUMERATED_UNITS = 14
#: The default numbers of chains and of temperatures in annealed importance sampling. At
#: equal cost, increasing N_TEMPERATURES reduces the error more than increasing N_CHAINS.
N_CHAINS = 64
N_TEMPERATURES = 3000
#: The number of Gibbs sweeps that decorrelate a sample from the initial state of its chain.
N_BURN_IN_SWEEPS = 200
#: The number of training masks in a group of :func:`aggregate_masks`.
GROUP_SIZE = 16


def compute_softplus(x: FloatArray) -> FloatArray:
    """Return ``log(1 + exp(x))``; faster than ``np.logaddexp``."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.minimum(np.abs(x), 40)))


def sample_bernoulli(probabilities: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return Bernoulli samples with the shape and dtype of ``probabilities``."""
    uniform = rng.random(probabilities.shape, dtype=np.float32)
    return (uniform < probabilities).astype(probabilities.dtype)


def compute_bernoulli_log_likelihood(states: NDArray, log_odds: FloatArray) -> FloatArray:
    """Return the log probability of each row of ``states``, for independent units."""
    return (states * log_odds - compute_softplus(log_odds)).sum(axis=-1, dtype=float)


def enumerate_states(n_units: int) -> FloatArray:
    """Return all binary states, as an array of shape (2**n_units, n_units)."""
    return (np.arange(2**n_units)[:, None] >> np.arange(n_units) & 1).astype(float)


def run_annealed_importance_sampling(
    initial_log_odds: FloatArray,
    run_transition: Callable[[FloatArray, float, float], tuple[FloatArray, FloatArray]],
    rng: np.random.Generator,
    n_chains: int = N_CHAINS,
    n_temperatures: int = N_TEMPERATURES,
) -> tuple[float, FloatArray]:
    """Run annealed importance sampling (Neal, 2001), starting from independent units.

    ``run_transition(states, old_beta, new_beta)`` returns the change in the unnormalized
    log probability of ``states`` from inverse temperature ``old_beta`` to ``new_beta``, and
    the states after a Gibbs sweep at ``new_beta``.

    Returns
    -------
    log_ratio : float
        The estimate of ``log(Z(beta=1) / Z(beta=0))``, for the partition function ``Z``.
    states : ndarray of shape (n_chains, n_units)
        The final states of the chains.
    """
    states = sample_bernoulli(
        np.tile(compute_sigmoid(initial_log_odds), (n_chains, 1)), rng
    )
    log_weights = np.zeros(n_chains)
    for index in range(n_temperatures):
        old_beta = index / n_temperatures
        new_beta = (index + 1) / n_temperatures
        log_weight_increments, states = run_transition(states, old_beta, new_beta)
        log_weights += log_weight_increments
    return float(logsumexp(log_weights) - np.log(n_chains)), states


def aggregate_masks(masks: BoolArray, max_group_count: int) -> FloatArray:
    """Return the trimmed means, (n_groups, n_units), of disjoint groups of similar masks.

    This is microaggregation (Domingo-Ferrer and Mateo-Sanz, 2002): a group is a mask and
    its nearest ungrouped neighbours. Gibbs chains that start at the means cover the modes
    of the data in their proportions. A chain that started at an atypical training mask
    could stay there, because training makes that mask a local mode.

    A mask with fewer than ``GROUP_SIZE`` copies fills at most the quarter of a group that
    trimming can remove. A mean may equal a mask with more copies. If no group is
    complete, the result is the mean of all masks.
    """
    masks = masks[make_probe_rng().permutation(len(masks))[: max_group_count * GROUP_SIZE]]
    _, mask_ids, copy_counts = np.unique(
        np.packbits(masks, axis=1), axis=0, return_inverse=True, return_counts=True
    )
    values = masks.astype(np.float32)

    def drop_excess_copies(indices: IntArray) -> IntArray:
        ids = mask_ids[indices]
        copy_ranks = np.tril(ids[:, None] == ids, -1).sum(axis=1)
        return indices[(copy_ranks < GROUP_SIZE // 4) | (copy_counts[ids] >= GROUP_SIZE)]

    remaining = np.arange(len(masks))
    groups = []
    while len(remaining) >= 2 * GROUP_SIZE:
        # The Hamming distance to the first remaining mask, up to a constant.
        distances = values[remaining] @ (1 - 2 * values[remaining[0]])
        # `drop_excess_copies` retains at least GROUP_SIZE indices of `candidates`.
        candidates = remaining[np.argsort(distances, kind="stable")[: 4 * GROUP_SIZE]]
        groups.append(drop_excess_copies(candidates)[:GROUP_SIZE])
        remaining = np.setdiff1d(remaining, groups[-1])
    groups.append(drop_excess_copies(remaining))
    means = [
        _compute_trimmed_mean(values[group]) for group in groups if len(group) >= GROUP_SIZE
    ]
    return np.array(means or [values.mean(axis=0)])


def _compute_trimmed_mean(masks: FloatArray) -> FloatArray:
    """Return the mean of ``masks`` without the quarter that is farthest from their mean."""
    distances = np.square(masks - masks.mean(axis=0)).sum(axis=1)
    inlier_count = len(masks) - len(masks) // 4
    return masks[np.argsort(distances, kind="stable")[:inlier_count]].mean(axis=0)
