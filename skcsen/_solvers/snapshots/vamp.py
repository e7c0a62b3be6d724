"""Message passing for snapshot sets (Kim and others, 2011), with one variance per atom.

The snapshots of a block share that variance, so they need one matrix inversion, and an
atom's log-likelihood ratio is summed over all snapshots. For :func:`run_vamp`, each sample
is flattened to one row of length ``n_blocks * rank * n_atoms``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_sigmoid, compute_squared_magnitudes
from skcsen._base.rows import RARE_ATOM_PROBABILITY, SolverResult
from skcsen._base.types import FloatArray
from skcsen._solvers.denoisers import update_log_odds
from skcsen._solvers.posterior import INITIAL_NOISE_FRACTION, MAX_MISMATCH
from skcsen._solvers.snapshots.activity import (
    ActivityPrior,
    GridLikelihoods,
    VarianceGridPrior,
)
from skcsen._solvers.snapshots.batch import SnapshotBatch
from skcsen._solvers.snapshots.covariance import CovarianceFit
from skcsen._solvers.vamp import State, VAMPPosterior, run_vamp
from skcsen.operators._lmmse import LMMSEResult

#: The maximum weight of a new message in the first run, and in the retry of failed samples.
DAMPING_FACTORS = (0.7, 0.25)


class SnapshotVAMP(NamedTuple):
    """The message passing solver for snapshot sets."""

    #: The fallback for samples on which message passing does not reach a fixed point.
    covariance: CovarianceFit
    #: (n_atoms,): the norms of the sensed atoms before normalisation.
    norms: FloatArray
    #: The learned prior. If ``None``, ``covariance`` fits one to each sample.
    activity: ActivityPrior | None = None
    #: The result of a support prior's ``make_messages``.
    messages: Callable[..., tuple] | None = None
    max_iter: int = 100
    tol: float = 1e-4

    def initialize_prior(
        self, snapshots: SnapshotBatch, prior_probabilities: FloatArray | None
    ) -> tuple[VarianceGridPrior, FloatArray, SolverResult | None]:
        """Return the prior, the noise variances, and the covariance fit if one was run."""
        if self.activity is None:
            solution, prior = self.covariance.compute_posterior(
                snapshots, prior_probabilities
            )
            return prior, solution.noise, solution
        if self.covariance.nominal_noise:
            noise = snapshots.convert_to_relative_variance(self.covariance.nominal_noise)
        else:
            noise = np.full(len(snapshots.values), INITIAL_NOISE_FRACTION)
        min_noise, max_noise = self.covariance.compute_noise_limits(snapshots)
        noise = noise.clip(min_noise, max_noise)
        prior = self.activity.make_prior(snapshots, self.norms)
        return prior.apply_probabilities(prior_probabilities), noise, None

    def solve(
        self, snapshots: SnapshotBatch, prior_probabilities: FloatArray | None
    ) -> SolverResult:
        """Return the solution of :meth:`compute_posterior`."""
        return self.compute_posterior(snapshots, prior_probabilities)[0]

    def compute_posterior(
        self, snapshots: SnapshotBatch, prior_probabilities: FloatArray | None
    ) -> tuple[SolverResult, VarianceGridPrior]:
        """Return the posterior, and the prior with log-odds conditioned on the other atoms.

        A sample whose mismatch stays above ``MAX_MISMATCH`` gets the covariance fit.
        """
        prior, noise, initial_fit = self.initialize_prior(snapshots, prior_probabilities)
        n_rows = len(noise)
        if initial_fit and self.covariance.is_coherent and prior_probabilities is None:
            solution = initial_fit._replace(
                iterations=np.ones(n_rows, int), converged=np.ones(n_rows, bool)
            )
            return solution, prior

        n_atoms = len(self.norms)
        code_shape = (*snapshots.values.shape[:3], n_atoms)
        row_length = int(np.prod(code_shape[1:]))
        posterior = VAMPPosterior.empty(n_rows, row_length, snapshots.values.dtype)
        posterior.mismatch[:] = np.inf
        unsolved_rows = np.arange(n_rows)
        # Ignore floating-point warnings from diverging samples, which ``mismatch``
        # identifies.
        with np.errstate(all="ignore"):
            for damping in DAMPING_FACTORS:
                attempt = self._run_iterations(
                    snapshots.select_rows(unsolved_rows),
                    prior=prior.select_rows(unsolved_rows),
                    noise=noise[unsolved_rows],
                    damping=damping,
                )
                is_improved = attempt.mismatch < posterior.mismatch[unsolved_rows]
                posterior.assign_rows(unsolved_rows[is_improved], attempt, is_improved)
                unsolved_rows = np.flatnonzero(posterior.mismatch > MAX_MISMATCH)
                if not len(unsolved_rows):
                    break

        codes = posterior.means.reshape(code_shape)
        variances = posterior.variances.reshape(code_shape)[:, :, 0]
        probabilities = posterior.probabilities[:, :n_atoms]
        log_odds = posterior.log_odds[:, :n_atoms]
        mean_squares = compute_squared_magnitudes(codes).sum(axis=2) / snapshots.block_size
        active_errors = variances - (1 - probabilities[:, None]) * mean_squares
        solution = SolverResult(
            codes=codes,
            variances=variances,
            probabilities=probabilities,
            supports=probabilities > 0.5,
            noise=posterior.noise[:, 0],
            active_variances=active_errors
            / probabilities.clip(RARE_ATOM_PROBABILITY)[:, None],
            powers=(variances + mean_squares).mean(axis=1),
        )
        if len(unsolved_rows):
            if initial_fit:
                fallback = initial_fit.take(unsolved_rows)
            else:
                if prior_probabilities is not None:
                    prior_probabilities = prior_probabilities[unsolved_rows]
                fallback, _ = self.covariance.compute_posterior(
                    snapshots.select_rows(unsolved_rows), prior_probabilities
                )
            for field, fallback_field in zip(solution, fallback, strict=True):
                if field is not None:
                    field[unsolved_rows] = fallback_field
            log_odds[unsolved_rows] = prior.log_odds[unsolved_rows]
        solution = solution._replace(
            iterations=posterior.iterations, converged=~posterior.is_unconverged
        )
        return solution, prior._replace(log_odds=log_odds)

    def _run_iterations(
        self,
        snapshots: SnapshotBatch,
        *,
        prior: VarianceGridPrior,
        noise: FloatArray,
        damping: float,
    ) -> VAMPPosterior:
        """Call :func:`run_vamp` once, starting from the moments of ``prior``."""
        steps = _FlattenedSteps(snapshots, self.messages)
        min_noise, max_noise = self.covariance.compute_noise_limits(snapshots)
        prior_variances = compute_sigmoid(prior.log_odds) * prior.typical_powers + 1e-30
        t2 = steps.broadcast_to_rows(prior_variances[:, None])
        state = {
            "r2": 0 * t2,
            "t2": t2,
            "log_odds": steps.broadcast_to_rows(prior.log_odds[:, None]),
            "noise": noise[:, None],
            "min_noise": min_noise[:, None],
            "max_noise": max_noise[:, None],
            "scales": 1 + 0 * noise[:, None],
            "nominal_powers": prior.nominal_powers,
            "weights": prior.weights,
        }
        lmmse: Any = steps  # ``steps`` implements the DiagonalVarianceLMMSE interface
        return run_vamp(
            snapshots.values, lmmse, steps.denoise, state, self.max_iter, self.tol, damping
        )


class _FlattenedSteps:
    """The LMMSE step and the denoiser, on samples that are flattened to rows."""

    uses_scalar_variance = False

    def __init__(
        self, snapshots: SnapshotBatch, messages: Callable[..., tuple] | None
    ) -> None:
        self.snapshots = snapshots
        self.messages = messages
        self.n_atoms = snapshots.atoms.shape[1]
        self.code_shape = (*snapshots.values.shape[1:3], self.n_atoms)

    def broadcast_to_rows(self, values: FloatArray) -> FloatArray:
        """Repeat ``values``, (n_rows, n_blocks or 1, n_atoms), per snapshot and flatten."""
        repeated = np.broadcast_to(values[:, :, None], (len(values), *self.code_shape))
        return repeated.reshape(len(values), -1)

    def rotate_rows(self, X: NDArray) -> NDArray:
        """Return ``X`` unchanged, since this LMMSE step needs no change of basis."""
        return X

    def __call__(
        self,
        X: NDArray,
        r2: NDArray,
        t2: FloatArray,
        noise: FloatArray,
        missing_directions: None,
    ) -> LMMSEResult:
        """Run the LMMSE step on a message with means ``r2`` and variances ``t2``."""
        r2 = r2.reshape(-1, *self.code_shape)
        t2 = t2.reshape(-1, *self.code_shape)
        correlations, precisions, noise_ratios = self.snapshots.compute_lmmse_step(
            X - r2 @ self.snapshots.atoms, t2[:, :, 0], noise[:, 0]
        )
        return LMMSEResult(
            correlations=correlations.reshape(len(X), -1),
            precisions=self.broadcast_to_rows(precisions),
            noise_ratio=noise_ratios[:, None],
        )

    def denoise(
        self, r1: NDArray, t1: FloatArray, state: State, iteration: int
    ) -> tuple[NDArray, FloatArray, FloatArray]:
        """Return posterior means, variances and probabilities of being active.

        The incoming message has means ``r1`` and variances ``t1``.
        """
        r1 = r1.reshape(-1, *self.code_shape)
        t1 = t1.reshape(-1, *self.code_shape)[:, :, 0]
        energies = compute_squared_magnitudes(r1).sum(axis=2)
        likelihoods = GridLikelihoods.from_message(
            self.snapshots,
            energies=energies,
            variances=t1,
            nominal_powers=state["nominal_powers"],
        )
        log_ratios = likelihoods.compute_log_ratios(state["weights"])
        new_log_odds = update_log_odds(self.messages, log_ratios, state, iteration)
        if new_log_odds is not None:
            state["log_odds"] = self.broadcast_to_rows(new_log_odds[:, None])
        probabilities = compute_sigmoid(log_ratios + state["log_odds"][:, : self.n_atoms])[
            :, None
        ]
        mean_gains, mean_square_gains = likelihoods.compute_gain_moments(state["weights"])
        means = (r1 * (probabilities * mean_gains)[:, :, None]).reshape(len(r1), -1)
        # The law of total variance, over the mixture of grid values and the inactive state.
        gain_variances = (mean_square_gains - probabilities * mean_gains**2).clip(0)
        between_variances = gain_variances * energies / self.snapshots.block_size
        variances = probabilities * (mean_gains * t1 + between_variances)
        return (
            means,
            self.broadcast_to_rows(variances),
            self.broadcast_to_rows(probabilities),
        )
