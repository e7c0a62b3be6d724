"""VAMP for arbitrary matrices: initialization, retries on divergence and a fallback."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from skcsen._base.arrays import (
    cast_to_precision,
    compute_excess_gains,
    compute_rounding_variances,
    compute_row_energies,
    compute_sigmoid,
    compute_squared_magnitudes,
    get_real_dtype,
    is_complex,
)
from skcsen._base.rows import (
    RARE_ATOM_PROBABILITY,
    BatchSolver,
    MeasurementBatch,
    SolverResult,
)
from skcsen._base.types import FloatArray
from skcsen._solvers.problem import TrainingStatistics, WhitenedProblem
from skcsen._solvers.vamp import Denoiser, State, VAMPPosterior, run_vamp
from skcsen.operators._lmmse import (
    DiagonalVarianceLMMSE,
    ScalarVarianceLMMSE,
    rotate_missing_directions,
)

#: The value of ``VAMPPosterior.mismatch`` above which a row counts as diverged.
MAX_MISMATCH = 1.0
#: The initial value of an unknown noise variance, as a fraction of the row's power.
INITIAL_NOISE_FRACTION = 1e-3
#: Without training signals, a low-probability atom's coefficient is set to zero if its gain
#: is below this fraction of the median gain, since division by the gain would amplify
#: noise.
LOW_GAIN_FRACTION = 0.1
#: Minimum batch size at which the scalar-variance step's matrix products are efficient.
MIN_ROWS = 128


class IterativeDenoiser(Protocol):
    """A denoiser, such as a network, that implements its own VAMP loop."""

    def run_iterations(
        self, X: NDArray, state: State, /, anneals: bool, max_iter: int, tol: float
    ) -> VAMPPosterior:
        """Return the posterior of ``X``, from the initial ``state`` of :func:`run_vamp`."""


def make_vamp_solver(
    problem: WhitenedProblem,
    denoise: Denoiser,
    max_iter: int,
    tol: float,
    outputs: Collection[str],
    has_spike: bool = True,
) -> BatchSolver:
    """Return the solver of each row's posterior, in the input scale.

    Variances are computed only if ``outputs`` contains ``"variances"``. ``has_spike`` means
    that ``denoise`` returns the moments of a spike-and-slab posterior.
    """
    statistics = problem.statistics
    gains = problem.gains
    is_overdetermined = problem.whitened_model.atoms.shape[1] > len(gains)
    supports_missing = not hasattr(denoise, "run_iterations") and not (
        is_overdetermined and problem.uses_scalar_variance
    )

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        missing_directions = None
        if supports_missing and batch.missing is not None:
            missing_directions = problem.get_missing_directions(batch.missing)
        posterior = compute_whitened_posterior(
            batch,
            problem,
            denoise,
            max_iter=max_iter,
            tol=tol,
            missing_directions=missing_directions,
        )
        means = posterior.means
        codes = (means.clip(0) if statistics.positive else means) / gains
        variances = None
        active_variances = None
        if "variances" in outputs:
            variances = problem.whitened_model.compute_signal_variances(
                posterior.variances / gains**2
            )
            variances = variances.clip(0) + statistics.error_variances
            if has_spike:
                probabilities = posterior.probabilities
                active_variances = (
                    (
                        posterior.variances
                        - (1 - probabilities) * compute_squared_magnitudes(means)
                    )
                    / probabilities.clip(RARE_ATOM_PROBABILITY)
                    / gains**2
                )
        signals = problem.compute_signals(batch.values, codes, missing_directions)
        summary = summarize_posterior(batch, problem, posterior, missing_directions)
        return summary._replace(
            codes=codes,
            signals=signals,
            variances=variances,
            active_variances=active_variances,
        )

    min_rows = MIN_ROWS if problem.uses_scalar_variance else 1
    return BatchSolver(
        solve_batch, problem.cost, len(gains), min_rows, supports_missing=supports_missing
    )


def summarize_posterior(
    batch: MeasurementBatch,
    problem: WhitenedProblem,
    posterior: VAMPPosterior,
    missing_directions: NDArray | None = None,
) -> SolverResult:
    """Return the probabilities, noise variances and diagnostics, without the estimates."""
    n, m = problem.whitened_model.atoms.shape
    noise_variances = posterior.noise[:, 0]
    X = problem.prepare_rows(batch.values, missing_directions, float)
    support_sizes = posterior.probabilities.sum(axis=1)
    if missing_directions is not None:
        m = (m - missing_directions.any(axis=2).sum(axis=1)).clip(1)
    # Approximate ``log_ratios``, the log-likelihood ratios against white noise, as the gain
    # over the residual degrees of freedom minus the support's description length, in nats.
    power_ratios = (compute_row_energies(X) / m / noise_variances).clip(1)
    gains_per_dof = np.log(power_ratios) * (1 if is_complex(X) else 0.5)
    description_lengths = support_sizes * (3 + np.log(n / support_sizes.clip(1)))
    log_ratios = (m - support_sizes) * gains_per_dof - description_lengths
    is_ratio_valid = problem.statistics.error_estimator is None and problem.is_generic
    has_diverged = posterior.mismatch > MAX_MISMATCH
    return SolverResult(
        probabilities=posterior.probabilities,
        noise=noise_variances * problem.noise_scale,
        iterations=posterior.iterations,
        converged=~posterior.is_unconverged & (posterior.mismatch <= MAX_MISMATCH),
        log_likelihood_ratios=np.where(has_diverged, -np.inf, log_ratios * is_ratio_valid),
    )


def compute_whitened_posterior(
    batch: MeasurementBatch,
    problem: WhitenedProblem,
    denoise: Denoiser,
    max_iter: int = 100,
    tol: float = 1e-4,
    missing_directions: NDArray | None = None,
) -> VAMPPosterior:
    """Return the posterior of the whitened atoms' coefficients.

    ``batch.side_information``, if present, holds prior activation probabilities. A row that
    diverges is retried with diagonal variance and stronger damping or, with a network, with
    annealing. If every attempt diverges, it gets the LMMSE estimate and infinite mismatch.
    """
    X = problem.prepare_rows(batch.values, missing_directions)
    statistics = problem.statistics
    excess_gains = compute_excess_gains(X, statistics.max_energy)
    real_dtype = get_real_dtype(X)
    X = X / excess_gains
    min_noise = statistics.min_noise / excess_gains.astype(float) ** 2
    result = VAMPPosterior.empty(len(X), len(problem.gains), X.dtype)
    # An infinite mismatch marks a row as unsolved.
    result.mismatch[X.any(axis=1) | (not statistics.is_unsupervised)] = np.inf

    def make_row_state(rows: NDArray) -> State:
        state = _make_initial_state(
            X[rows],
            problem,
            probabilities=batch.take(rows).side_information,
            min_noise=min_noise[rows],
        )
        if missing_directions is not None:
            state["missing_directions"] = missing_directions[rows]
        return state

    attempted_rows = np.flatnonzero(result.mismatch)
    first_is_unconverged = None
    # Ignore floating-point warnings from diverging rows, which ``mismatch`` identifies.
    with np.errstate(all="ignore"):
        for run_attempt in _make_attempts(problem, denoise, real_dtype):
            rows = np.flatnonzero(result.mismatch > MAX_MISMATCH)
            if not len(rows):
                break
            posterior = run_attempt(
                X[rows], make_row_state(rows), max_iter=max_iter, tol=tol
            )
            is_improved = posterior.mismatch < result.mismatch[rows]
            if first_is_unconverged is None:
                first_is_unconverged = posterior.is_unconverged
            result.assign_rows(rows[is_improved], posterior, is_improved)
    rows = np.flatnonzero(result.mismatch > MAX_MISMATCH)
    if len(rows):
        lmmse = problem.whitened_model.make_lmmse(
            real_dtype, not problem.allows_diagonal_variance
        )
        posterior = _compute_lmmse_posterior(
            X[rows], lmmse, make_row_state(rows), n_iter=max_iter
        )
        result.assign_rows(rows, posterior, np.arange(len(rows)))
    # Take ``is_unconverged`` from the first attempt only, since the retries use stronger
    # damping and converge more slowly.
    if first_is_unconverged is not None:
        result.is_unconverged[attempted_rows] = first_is_unconverged
    if statistics.is_unsupervised:
        has_low_gain = problem.gains < LOW_GAIN_FRACTION * np.median(problem.gains)
        result.means[has_low_gain & (result.probabilities < 0.5)] = 0
    return result._replace(
        means=result.means * excess_gains,
        variances=result.variances * excess_gains**2,
        scales=result.scales * excess_gains,
        noise=result.noise * excess_gains**2,
    )


def _make_attempts(
    problem: WhitenedProblem, denoise: Denoiser, real_dtype: np.dtype
) -> list[Callable[..., VAMPPosterior]]:
    """Return functions of ``(X, state, max_iter, tol)`` to try in order on a row."""
    if hasattr(denoise, "run_iterations"):
        annealing_flags = [True] if problem.statistics.needs_annealing else [False, True]
        return [
            partial(denoise.run_iterations, anneals=anneals) for anneals in annealing_flags
        ]

    def run_attempt(
        X: NDArray,
        state: State,
        max_iter: int,
        tol: float,
        uses_scalar_variance: bool,
        max_damping: float,
    ) -> VAMPPosterior:
        lmmse = problem.whitened_model.make_lmmse(real_dtype, uses_scalar_variance)
        return run_vamp(
            X, lmmse, denoise, state, max_iter=max_iter, tol=tol, max_damping=max_damping
        )

    requires_scalar_variance = not problem.allows_diagonal_variance
    # ``schedule`` lists (uses_scalar_variance, max_damping) for each attempt.
    # Diagonal-variance messages have higher precision, so their first attempt has a lower
    # ``max_damping``.
    if problem.uses_scalar_variance:
        schedule = [(True, 0.95), (requires_scalar_variance, 0.5)]
    else:
        schedule = [(False, 0.7)]
    schedule.append((requires_scalar_variance, 0.2))
    return [
        partial(run_attempt, uses_scalar_variance=is_scalar, max_damping=max_damping)
        for is_scalar, max_damping in schedule
    ]


def detect_annealing_need(
    batch: MeasurementBatch, problem: WhitenedProblem, denoise: Denoiser
) -> TrainingStatistics:
    """Return statistics with ``needs_annealing`` set if over 30% of rows fail without it.

    ``denoise`` must be an :class:`IterativeDenoiser`.
    """
    X = problem.whitened_model.prepare_rows(batch.values)
    statistics = problem.statistics
    min_noise = np.full((len(X), 1), statistics.min_noise)
    state = _make_initial_state(X, problem, probabilities=None, min_noise=min_noise)
    denoiser = cast(IterativeDenoiser, denoise)
    posterior = denoiser.run_iterations(X, state, anneals=False, max_iter=100, tol=1e-3)
    has_failed = (posterior.mismatch > MAX_MISMATCH) | posterior.is_unconverged
    return replace(statistics, needs_annealing=bool(has_failed.mean() > 0.3))


def estimate_unsupervised_statistics(
    batch: MeasurementBatch, problem: WhitenedProblem, denoise: Denoiser
) -> TrainingStatistics:
    """Return statistics with the sparsity, scale and noise estimated from ``batch``."""
    posterior = compute_whitened_posterior(batch, problem, denoise)
    statistics = problem.statistics
    active_rate = np.clip(posterior.probabilities.mean(), 0.2 / len(problem.gains), 0.9)
    variances = statistics.amplitudes.variances * np.median(posterior.scales) ** 2
    amplitudes = replace(
        statistics.amplitudes,
        frequencies=np.full_like(variances, active_rate),
        variances=variances,
    )
    noise_variance = (
        statistics.noise if statistics.is_noise_known else float(np.median(posterior.noise))
    )
    return replace(statistics, amplitudes=amplitudes, noise=noise_variance)


def _make_initial_state(
    X: NDArray,
    problem: WhitenedProblem,
    *,
    probabilities: FloatArray | None,
    min_noise: FloatArray,
) -> State:
    """Return the state of :func:`run_vamp`: the prior's moments and the noise bounds."""
    statistics = problem.statistics
    amplitudes = statistics.amplitudes
    slab = amplitudes.slab
    probabilities = (
        amplitudes.frequencies if probabilities is None else probabilities.astype(float)
    )
    # Clip ``probabilities``, so that the prior log-odds are finite and the likelihood can
    # override the prior.
    probabilities = probabilities.clip(1e-6, 1 - 1e-6)
    powers = compute_row_energies(cast_to_precision(X, float))[:, None] / X.shape[1]
    atom_scales = amplitudes.scales * problem.gains
    row_scales = np.ones((len(X), 1))
    if statistics.is_unsupervised:
        prior_energies = (probabilities * atom_scales**2).sum(axis=-1, keepdims=True)
        row_scales = np.sqrt(powers * X.shape[1] / prior_energies)
    means = probabilities * slab.mean * atom_scales * row_scales
    min_noise = np.maximum(min_noise, compute_rounding_variances(X))
    max_noise = min_noise if statistics.is_noise_known else np.maximum(powers, min_noise)
    log_odds = logit(probabilities).astype(get_real_dtype(X))
    return {
        "r2": means,
        "t2": probabilities * slab.power * (atom_scales * row_scales) ** 2
        - compute_squared_magnitudes(means),
        "log_odds": np.broadcast_to(log_odds, means.shape),
        "scales": row_scales,
        "noise": np.clip(INITIAL_NOISE_FRACTION * powers, min_noise, max_noise),
        "min_noise": min_noise,
        "max_noise": max_noise,
    }


def _compute_lmmse_posterior(
    X: NDArray,
    lmmse: ScalarVarianceLMMSE | DiagonalVarianceLMMSE,
    state: State,
    n_iter: int,
) -> VAMPPosterior:
    """Return the posterior under the Gaussian prior ``N(state["r2"], state["t2"])``."""
    X = lmmse.rotate_rows(X)
    r2 = state["r2"]
    t2 = state["t2"]
    if lmmse.uses_scalar_variance:
        t2 = t2.mean(axis=1, keepdims=True)
    missing_directions = None
    if "missing_directions" in state:
        missing_directions = rotate_missing_directions(lmmse, state["missing_directions"])
    step = lmmse(X, r2.astype(X.dtype), t2, state["noise"], missing_directions)
    return VAMPPosterior(
        means=r2 + t2 * step.correlations,
        variances=(t2 - t2**2 * step.precisions).clip(0),
        probabilities=compute_sigmoid(state["log_odds"]),
        log_odds=state["log_odds"],
        scales=state["scales"],
        noise=state["noise"],
        mismatch=np.full(len(X), np.inf),
        iterations=np.full(len(X), n_iter),
        is_unconverged=np.zeros(len(X), bool),
    )
