"""Gibbs sampling and single-unit conditional log-odds for Boltzmann machines."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_loop


@compile_loop
def run_gibbs_sweep(
    states: NDArray,
    fields: NDArray,
    weights: NDArray,
    inverse_temperature: float,
    thresholds: NDArray,
) -> None:
    """Resample each unit of the binary ``states``, (n_chains, n_units), in place.

    A unit is set to 1 if ``inverse_temperature * field`` exceeds its entry of
    ``thresholds``, which is logistic noise minus the unit's bias. ``fields`` must equal
    ``states @ weights``. It is updated after each flip, which is cheaper than the matrix
    product because few units flip.
    """
    for row in range(len(states)):
        field = fields[row]
        for i in range(len(field)):
            change = (inverse_temperature * field[i] > thresholds[row, i]) - states[row, i]
            if change:
                states[row, i] += change
                for j in range(len(field)):
                    field[j] += change * weights[i, j]


@compile_loop
def add_hidden_log_odds(
    masks: NDArray,
    hidden_probabilities: NDArray,
    activation_terms: NDArray,
    deactivation_terms: NDArray,
    out: NDArray,
) -> None:
    """Add the hidden units' contribution to each atom's conditional log-odds in an RBM.

    ``masks`` and ``out`` have shape (n_rows, n_atoms). Activating atom ``i`` multiplies the
    marginal over hidden unit ``j`` by ``1 + hidden_probabilities[row, j] *
    activation_terms[i, j]``, where ``activation_terms = expm1(weights)``. Deactivating it
    does the same with ``deactivation_terms = expm1(-weights)``.
    """
    n_hidden = hidden_probabilities.shape[1]
    for row in range(len(masks)):
        for i in range(masks.shape[1]):
            terms = deactivation_terms[i] if masks[row, i] else activation_terms[i]
            log_ratio = 0.0
            # Take one logarithm per block of 32 factors; longer products could overflow.
            for start in range(0, n_hidden, 32):
                product = 1.0
                for j in range(np.uintp(start), np.uintp(min(start + 32, n_hidden))):
                    product *= 1 + hidden_probabilities[row, j] * terms[j]
                log_ratio += np.log(product)
            out[row, i] += -log_ratio if masks[row, i] else log_ratio
