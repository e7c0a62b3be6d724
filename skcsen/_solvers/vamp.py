"""Vector approximate message passing (Rangan, Schniter and Fletcher, 2019).

An LMMSE estimator and a denoiser alternate, and each passes the other only its *extrinsic*
message: its posterior divided by its input message. In the paper's notation, with a
variance ``t`` for each precision ``1 / gamma``::

    r1, t1 = the extrinsic message of the LMMSE estimate x2, given r2, t2
    x1     = the denoiser's posterior mean, given r1, t1
    alpha  = its divergence, which is its posterior variance divided by t1
    r2, t2 = (x1 - alpha * r1) / (1 - alpha),  t1 * alpha / (1 - alpha)

The paper averages each variance over the atoms (scalar variance). With one variance per
atom (diagonal variance), this is expectation propagation (Minka, 2001).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_row_energies, get_real_dtype
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen.operators._lmmse import (
    DiagonalVarianceLMMSE,
    ScalarVarianceLMMSE,
    rotate_missing_directions,
)

#: Named arrays whose first axis indexes the unconverged rows. A prior may add entries.
State = dict[str, Any]
#: Maps ``(r1, t1, state, iteration)`` to posterior means, variances and probabilities.
Denoiser = Callable[[NDArray, NDArray, State, int], tuple[NDArray, ...]]

#: Upper bound on ``alpha``, which keeps ``t2`` positive where the posterior variance
#: exceeds ``t1``.
MAX_DIVERGENCE = 0.9
#: Minimum weight of a new message. Smaller updates would falsely pass the convergence test.
MIN_DAMPING = 0.15
#: The convergence threshold on the energy of a row's update, as a fraction of its total
#: posterior variance. Equivalent to about 0.05 standard deviations.
CONVERGENCE_FRACTION = 2e-3


class VAMPPosterior(NamedTuple):
    """VAMP's posterior and convergence diagnostics for a batch of rows."""

    means: NDArray  # (n_rows, n_atoms)
    variances: FloatArray  # (n_rows, n_atoms)
    probabilities: FloatArray  # (n_rows, n_atoms): each atom's activation probability
    log_odds: FloatArray  # (n_rows, n_atoms): prior log-odds, given the other atoms
    scales: FloatArray  # (n_rows, 1): amplitude scales, relative to the trained scales
    noise: FloatArray  # (n_rows, 1): noise variances
    #: (n_rows,): the energy of ``x1 - x2`` divided by the total posterior variance; zero at
    #: a fixed point.
    mismatch: FloatArray
    iterations: IntArray  # (n_rows,)
    is_unconverged: BoolArray  # (n_rows,): whether a row still improved at ``max_iter``

    @classmethod
    def empty(cls, n_rows: int, n_atoms: int, dtype: np.dtype) -> "VAMPPosterior":
        """Return an all-zero posterior with unit ``scales`` and ``noise``."""
        real_dtype = np.finfo(dtype).dtype
        variances, probabilities, log_odds = np.zeros((3, n_rows, n_atoms), real_dtype)
        scales, noise = np.ones((2, n_rows, 1))
        return cls(
            means=np.zeros((n_rows, n_atoms), dtype),
            variances=variances,
            probabilities=probabilities,
            log_odds=log_odds,
            scales=scales,
            noise=noise,
            mismatch=np.zeros(n_rows),
            iterations=np.zeros(n_rows, int),
            is_unconverged=np.zeros(n_rows, bool),
        )

    def assign_rows(
        self, rows: NDArray, source: "VAMPPosterior", source_rows: NDArray
    ) -> None:
        """Overwrite ``rows`` of every field with ``source_rows`` of ``source``."""
        for target_field, source_field in zip(self, source, strict=True):
            target_field[rows] = source_field[source_rows]


def run_vamp(
    X: NDArray,
    lmmse: ScalarVarianceLMMSE | DiagonalVarianceLMMSE,
    denoise: Denoiser,
    state: State,
    max_iter: int,
    tol: float,
    max_damping: float,
) -> VAMPPosterior:
    """Iterate until each row of ``X``, (n_rows, m), converges or reaches ``max_iter``.

    ``max_damping`` is the maximum weight of a new message. ``state`` holds:

    - ``r2`` and ``t2``, (n_rows, n_atoms): the prior means and variances;
    - ``noise``, (n_rows, 1): the initial noise variance, and its bounds ``min_noise`` and
      ``max_noise``;
    - ``log_odds``, ``scales`` and any other array that ``denoise`` uses;
    - optionally ``missing_directions``: the directions of the missing measurements.
    """
    state = state | {"X": lmmse.rotate_rows(X), "rows": np.arange(len(X))}
    if "missing_directions" in state:
        state["missing_directions"] = rotate_missing_directions(
            lmmse, state["missing_directions"]
        )
    real_dtype = get_real_dtype(state["X"])
    rounding_tolerance = 16 * np.finfo(real_dtype).eps
    tiny = np.finfo(real_dtype).tiny
    result = VAMPPosterior.empty(len(X), state["r2"].shape[1], state["X"].dtype)

    def reduce_variances(variances: FloatArray) -> FloatArray:
        if lmmse.uses_scalar_variance:
            return variances.mean(axis=1, keepdims=True, dtype=float)
        return variances

    state["r2"] = state["r2"].astype(result.means.dtype)
    state["t2"] = reduce_variances(state["t2"])
    state["x1"] = state["r2"]
    state["update"] = np.zeros_like(state["x1"])
    state["damping"] = np.full((len(X), 1), max_damping)
    state["min_total_variance"] = np.full(len(X), np.inf)
    # ``min_precision`` keeps ``t1`` finite for atoms in the null space, whose precision is
    # 0.
    state["min_precision"] = 1e-8 / state["t2"].max(axis=1, keepdims=True)
    for iteration in range(1, max_iter + 1):
        r2 = state["r2"]
        t2 = state["t2"]
        step = lmmse(state["X"], r2, t2, state["noise"], state.get("missing_directions"))
        t1_plus_t2 = 1 / np.maximum(step.precisions, state["min_precision"])
        r1 = r2 + step.correlations * t1_plus_t2.astype(real_dtype)
        t1 = np.maximum(t1_plus_t2 - t2, rounding_tolerance * t1_plus_t2)
        x1, variances, probabilities = denoise(r1, t1.astype(real_dtype), state, iteration)
        alpha = (reduce_variances(variances) / t1).clip(1e-9, MAX_DIVERGENCE)
        extrinsic_means = x1 + (alpha / (1 - alpha)).astype(real_dtype) * (x1 - r1)

        # Decrease ``damping`` when successive updates of ``x1`` have negative cosine
        # similarity; increase it otherwise.
        update = x1 - state["x1"]
        previous_update = state["update"]
        update_energies = compute_row_energies(update)
        previous_norms = np.sqrt(compute_row_energies(previous_update))
        cosine = np.einsum("ij,ij->i", update, previous_update.conj()).real
        cosine /= np.sqrt(update_energies) * previous_norms + tiny
        damping = state["damping"] * np.exp(np.minimum(0.1, 0.2 * cosine))[:, None]
        damping = damping.clip(MIN_DAMPING, max_damping)
        # Weight the old and new messages by precision, so a high-variance message has
        # little effect on ``r2``.
        new_precision = damping * (1 - alpha) / (t1 * alpha)
        gamma2 = new_precision + (1 - damping) / t2
        # Limit the change in ``noise`` to a factor of 10 per iteration, since the estimate
        # is unreliable until ``r2`` is accurate.
        noise = state["noise"] * step.noise_ratio.clip(0.1, 10)
        state |= {"x1": x1, "update": update, "damping": damping, "t2": 1 / gamma2}
        step_size = (new_precision / gamma2).astype(real_dtype)
        state["r2"] = r2 + step_size * (extrinsic_means - r2)
        state["noise"] = np.clip(noise, state["min_noise"], state["max_noise"])

        energy_tolerance = max(tol, rounding_tolerance) ** 2 * compute_row_energies(x1)
        total_variance = variances.sum(axis=1)
        threshold = energy_tolerance + CONVERGENCE_FRACTION * total_variance
        is_changing = update_energies > damping[:, 0] ** 2 * threshold
        min_total_variance = state["min_total_variance"]
        state["min_total_variance"] = np.minimum(min_total_variance, total_variance)
        is_finished = (~is_changing & (iteration > 2)) | (iteration == max_iter)
        if not is_finished.any():
            continue

        x2 = r2 + step.correlations * t2.astype(real_dtype)
        gap_energies = compute_row_energies(x2 - x1)
        gap_tolerance = 100 * energy_tolerance + tiny
        means = x1
        if not lmmse.uses_scalar_variance:
            # With coherent atoms, only ``x2`` is guaranteed to be consistent with ``X``.
            means = np.where((gap_energies > gap_tolerance)[:, None], x2, x1)
        # Set ``is_improving`` only if ``total_variance`` still decreases, since more
        # iterations do not reduce the error of an oscillating row.
        is_improving = is_changing & (total_variance < 0.9 * min_total_variance)
        posterior = VAMPPosterior(
            means=means,
            variances=variances,
            probabilities=probabilities,
            log_odds=state["log_odds"],
            scales=state["scales"],
            noise=state["noise"],
            mismatch=gap_energies / (total_variance + gap_tolerance),
            iterations=np.full(len(x1), iteration),
            is_unconverged=is_improving & (iteration == max_iter),
        )
        result.assign_rows(state["rows"][is_finished], posterior, is_finished)
        state = {name: values[~is_finished] for name, values in state.items()}
        if is_finished.all():
            break
    return result
