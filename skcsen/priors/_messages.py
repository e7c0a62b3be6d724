"""Extrinsic log-odds of each atom under a support prior, given soft evidence.

The functions run mean-field sweeps with the Onsager correction (the TAP equations), which
subtracts the feedback of each unit on itself. A sweep resumes from the ``state`` that the
previous sweep returned.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from skcsen._base.arrays import compute_sigmoid
from skcsen._base.types import FloatArray
from skcsen.priors._machine import RestrictedBoltzmannMachine

#: Maps ``(evidence, state)`` to ``(log_odds, state)``. The first ``state`` is None.
Messages = Callable[[FloatArray, FloatArray | None], tuple[FloatArray, FloatArray]]

#: The step size of the damped mean-field updates. Undamped updates can oscillate.
DAMPING = 0.5
#: The minimum first-layer weight count at which the mean-field sweeps use float32, to
#: reduce the run time. The precision of float32 is sufficient for log-odds.
MIN_FLOAT32_WEIGHT_COUNT = 2**16


def _factorize_squared_weights(weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the row and column factors of a rank-one approximation of ``weights**2``.

    The approximation halves the number of matrix products in a sweep.
    """
    squares = np.square(weights)
    return squares.sum(axis=1), squares.sum(axis=0) / (squares.sum() or 1)


def _compute_onsager_term(
    target: FloatArray,
    source: FloatArray,
    *,
    target_factor: FloatArray,
    source_factor: FloatArray,
) -> FloatArray:
    """Return ``(target - 0.5) * ((source * (1 - source)) @ weights**2)``.

    ``target`` and ``source`` are the probabilities of the updated units and of their
    inputs, and ``weights**2`` is ``outer(source_factor, target_factor)``.
    """
    source_variances = source - source * source
    return (target - 0.5) * (source_variances @ source_factor[:, None] * target_factor)


def make_layered_messages(
    machines: Sequence[RestrictedBoltzmannMachine],
    initial_log_odds: FloatArray,
    dtype: DTypeLike,
    xp: ModuleType = np,
) -> Messages:
    """Return the mean-field sweep of a stack of machines, in the array module ``xp``.

    Each machine above the first replaces the marginal distribution that the machine below
    defines over its hidden units, so those units get the difference of the two log-odds as
    a correction. ``state`` concatenates the visible log-odds, the corrections, and the
    probabilities of the first hidden layer.
    """
    if machines[0].weights.size >= MIN_FLOAT32_WEIGHT_COUNT:
        dtype = np.float32
    stack = [machine.astype(dtype) for machine in machines]
    bottom = stack[0]
    hidden_factor, visible_factor = _factorize_squared_weights(bottom.weights)
    layer_sizes = [len(machine.visible_bias) for machine in stack]
    initial_state = np.r_[
        initial_log_odds,
        np.zeros(sum(layer_sizes[1:])),
        np.full(len(bottom.hidden_bias), 0.5),
    ].astype(dtype)

    def run_sweep(
        evidence: FloatArray, state: FloatArray | None
    ) -> tuple[FloatArray, FloatArray]:
        evidence = evidence.astype(dtype, copy=False) if xp is np else evidence
        if state is None:
            state = xp.zeros_like(evidence[:, :1]) + initial_state
        log_odds, *corrections, h = xp.split(state, np.cumsum(layer_sizes).tolist(), axis=1)

        # Bottom-up pass: the probabilities of each hidden layer.
        v = compute_sigmoid(evidence + log_odds, xp)
        onsager_term = _compute_onsager_term(
            h, v, target_factor=hidden_factor, source_factor=visible_factor
        )
        hidden_log_odds: FloatArray = bottom.compute_hidden_log_odds(v) - onsager_term
        layers = []
        for machine, correction in zip(stack[1:], corrections, strict=True):
            layers.append(compute_sigmoid(hidden_log_odds + correction, xp))
            hidden_log_odds = machine.compute_hidden_log_odds(layers[-1])
        layers.append(compute_sigmoid(hidden_log_odds, xp))

        # Top-down pass: update `corrections`, and then the visible units' `log_odds`.
        for index, (lower, upper) in enumerate(pairwise(stack)):
            reconstruction = compute_sigmoid(
                lower.compute_visible_log_odds(layers[index]), xp
            )
            lower_log_odds = lower.compute_hidden_log_odds(reconstruction)
            upper_log_odds = upper.compute_visible_log_odds(layers[index + 1])
            update = upper_log_odds - lower_log_odds - corrections[index]
            corrections[index] = corrections[index] + DAMPING * update
        h = layers[0]
        log_odds = bottom.compute_visible_log_odds(h) - _compute_onsager_term(
            v, h, target_factor=visible_factor, source_factor=hidden_factor
        )
        return log_odds, xp.concatenate([log_odds, *corrections, h], axis=1)

    return run_sweep


def make_pairwise_messages(
    couplings: FloatArray,
    intercept: FloatArray,
    initial_log_odds: FloatArray,
    dtype: DTypeLike,
) -> Messages:
    """Return the mean-field sweep of a fully visible machine. ``state`` is the log-odds.

    If all training supports have about the same size, that size determines each atom given
    the others. Pseudo-likelihood then makes all couplings so negative that sweeps oscillate
    between full and empty supports, and it leaves the marginals poorly determined. In that
    case the additive component ``a[i] + a[j]`` is subtracted from ``couplings``, and
    ``intercept`` is set so that ``initial_log_odds`` is a fixed point at zero evidence.
    """
    couplings = couplings.astype(dtype)
    intercept = intercept.astype(dtype)
    initial_log_odds = initial_log_odds.astype(dtype)
    marginals = compute_sigmoid(initial_log_odds)
    expected_pair_count = marginals.sum() ** 2 - marginals @ marginals + 1e-30
    mean_coupling = marginals @ couplings @ marginals / expected_pair_count
    feedback_gain = -mean_coupling * (marginals - marginals**2).sum()
    is_oscillatory = feedback_gain > 1 and mean_coupling < -1
    if is_oscillatory:
        additive_terms = (
            couplings @ marginals / (marginals.sum() - marginals) - mean_coupling / 2
        )
        couplings = couplings - additive_terms - additive_terms[:, None]
        np.fill_diagonal(couplings, 0)
    row_factor, column_factor = _factorize_squared_weights(couplings)

    def compute_interactions(v: FloatArray) -> FloatArray:
        return v @ couplings - _compute_onsager_term(
            v, v, target_factor=row_factor, source_factor=column_factor
        )

    if is_oscillatory:
        intercept = initial_log_odds - compute_interactions(marginals[None])[0]

    def run_sweep(
        evidence: FloatArray, state: FloatArray | None
    ) -> tuple[FloatArray, FloatArray]:
        previous = initial_log_odds if state is None else state
        update = (
            compute_interactions(compute_sigmoid(evidence + previous))
            + intercept
            - previous
        )
        log_odds = previous + DAMPING * update
        return log_odds, log_odds

    return run_sweep
