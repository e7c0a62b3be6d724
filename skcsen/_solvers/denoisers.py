"""VAMP denoisers: the posterior of a code ``c`` given ``r = c + N(0, t)``."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, compute_squared_magnitudes
from skcsen._base.types import FloatArray
from skcsen._kernels.slab import add_spike
from skcsen._mixture.slab import AmplitudePrior
from skcsen._solvers.vamp import Denoiser, State

#: Maps the atoms' log-likelihood ratios and a support prior's previous state to the prior
#: log-odds and the next state.
type MessageFunction = Callable[..., tuple]

#: The number of initial iterations that all update the support prior, and the update period
#: afterwards. The update dominates iteration time, and the prior's messages change slowly.
PRIOR_UPDATE_PERIOD = 3


def update_log_odds(
    compute_messages: MessageFunction | None,
    log_likelihood_ratios: FloatArray,
    state: State,
    iteration: int,
) -> FloatArray | None:
    """Return a support prior's new log-odds, or ``None`` if ``iteration`` has no update."""
    is_skipped = iteration > PRIOR_UPDATE_PERIOD and iteration % PRIOR_UPDATE_PERIOD != 0
    if not compute_messages or is_skipped:
        return None
    log_odds, state["prior"] = compute_messages(log_likelihood_ratios, state.get("prior"))
    return np.broadcast_to(log_odds, log_likelihood_ratios.shape)


def make_spike_and_slab_denoiser(
    amplitudes: AmplitudePrior,
    gains: FloatArray,
    compute_messages: MessageFunction | None = None,
    learns_scale: bool = False,
    learns_sparsity: bool = False,
) -> Denoiser:
    """Return the MMSE denoiser for the prior ``(1 - p) * delta(c) + p * slab(c / gains)``.

    ``logit(p)`` is ``state["log_odds"]``, which a support prior's ``compute_messages``
    updates, if given. With ``learns_scale`` and ``learns_sparsity``, each row's slab scale
    and ``p`` are estimated by expectation-maximization (Vila and Schniter, 2013).
    """
    slab = amplitudes.slab
    scales = amplitudes.scales * gains

    def compute_posterior(
        r: NDArray, t: FloatArray, state: State, iteration: int
    ) -> tuple[NDArray, ...]:
        row_scales = scales * state["scales"] if learns_scale else scales
        log_ratios, means, variances = slab.compute_posterior(r, t, row_scales)
        log_odds = update_log_odds(compute_messages, log_ratios, state, iteration)
        if log_odds is not None:
            state["log_odds"] = log_odds
        # ``add_spike`` converts ``probabilities`` from posterior log-odds to probabilities
        # in place.
        probabilities = np.add(
            log_ratios, state["log_odds"], dtype=log_ratios.dtype, order="C"
        )
        add_spike(probabilities.reshape(-1), means.reshape(-1), variances.reshape(-1))
        if learns_scale:
            active_counts = probabilities.sum(axis=1, keepdims=True, dtype=float)
            energies = (variances + compute_squared_magnitudes(means)).sum(
                axis=1, keepdims=True, dtype=float
            )
            slab_power = slab.power * scales[0] ** 2
            powers = (energies + slab_power * state["scales"] ** 2) / (active_counts + 1)
            # Keep the slab's RMS above 4 noise standard deviations, so that the slab does
            # not fit noise.
            state["scales"] = np.sqrt(np.maximum(powers, 16 * state["noise"]) / slab_power)
            if learns_sparsity:
                # Leave-one-out ``counts`` exclude an atom's evidence from that atom's
                # prior. The second term keeps ``counts`` positive in a row with no active
                # atom.
                counts = (
                    0.9 * (active_counts - probabilities).clip(0)
                    + 0.1 * amplitudes.frequencies.sum()
                )
                odds = counts / (probabilities.shape[1] - counts)
                state["log_odds"] = np.log(odds.astype(probabilities.dtype))
        return means, variances, probabilities

    return compute_posterior


def make_rescaled_denoiser(
    denoise: Callable[..., Sequence[NDArray]], gains: FloatArray
) -> Denoiser:
    """Adapt a prior's ``denoise``, in the input scale, to codes multiplied by ``gains``."""

    def compute_posterior(
        r: NDArray, t: FloatArray, state: State, iteration: int
    ) -> tuple[NDArray, ...]:
        result = denoise(
            cast_to_precision(r / gains, t.dtype), cast_to_precision(t / gains**2, t.dtype)
        )
        is_sequence = isinstance(result, tuple | list)
        if not is_sequence or np.shape(result[0]) != r.shape:
            received = (
                f"means of shape {np.shape(result[0])}"
                if is_sequence
                else f"an object of type {type(result).__name__}"
            )
            raise ValueError(
                f"prior.denoise must return means of shape {r.shape} and their variances, "
                f"optionally followed by probabilities, as a tuple; got {received}."
            )
        means = result[0] * gains
        variances = np.broadcast_to(result[1] * gains**2, r.shape)
        optional_outputs = [np.asarray(output) for output in result[2:]]
        return means.astype(r.dtype), variances.astype(t.dtype), *optional_outputs

    return compute_posterior
