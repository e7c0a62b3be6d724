"""VAMP and annealed plug-and-play with a denoising network, in NumPy or Keras.

Each step calls the network once, and leaves converged rows unchanged. Codes are centred,
and in the scale of a problem's whitened atoms. Complex codes are split into real parts.
The symbols ``r1``, ``t1``, ``x1``, ``alpha``, ``r2``, ``t2`` and ``gamma2`` are those of
:mod:`skcsen._solvers.vamp`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from skcsen._base.types import Tensor
from skcsen._networks.posterior import DenoiserLayout, compute_atom_posterior
from skcsen._solvers.posterior import INITIAL_NOISE_FRACTION
from skcsen._solvers.vamp import CONVERGENCE_FRACTION, MAX_DIVERGENCE, MIN_DAMPING

#: The number of VAMP iterations per network evaluation, which dominates the run time.
ITERATIONS_PER_NETWORK_CALL = 3
#: The upper bound on ``damping``, the weight of the new message in a VAMP update.
MAX_DAMPING = 0.9
#: The minimum noise variance that float32 resolves, as a fraction of a row's power.
MIN_NOISE_FRACTION = 1e-11

N_ANNEALING_STEPS = 40
#: The number of final estimates that are averaged to give the annealing result.
N_AVERAGED_STEPS = 6
#: The weight of the previous update in an annealing step.
MOMENTUM = 0.5
#: The decay factor of ``residual_sum`` per annealing step.
RESIDUAL_DECAY = 0.9
#: The initial and final prior variance ``t2`` of annealing, relative to the variance of an
#: active coefficient.
INITIAL_VARIANCE = 1.0
FINAL_VARIANCE = 0.05**2
#: Annealing updates the posterior variances while ``t2`` exceeds this multiple of VAMP's
#: estimated fixed point.
FIXED_POINT_MARGIN = 1.5


class IterationConstants(NamedTuple):
    """The arrays that all rows share. The effective matrix is ``U * singular @ right``."""

    singular: Tensor  # (k,)
    right: Tensor  # (k, n_parts * n_atoms)
    adjoint: Tensor  # the transpose of ``right``
    leverages: Tensor  # (k, n_atoms): the squares of ``right``, averaged over the parts
    scales: Tensor  # (n_atoms,): the network's input scales, with a mean square of 1
    mean: Tensor  # (n_parts * n_atoms,): the prior mean of a code
    variance: Tensor  # (1,): the prior variance, averaged over the coefficients


class IterationSettings(NamedTuple):
    """The choice between annealing and VAMP, and VAMP's stopping criteria."""

    anneals: bool
    n_steps: int
    tol: float


class IterationState[Array](NamedTuple):
    """The state between steps. Each field is 2-D, with one row for each sample."""

    steps_left: Array  # the number of remaining steps; 0 for a converged row
    count: Array  # type: ignore[assignment]  # the number of completed steps
    tol: Array
    X: Array  # the measurements, in the basis of the left singular vectors
    min_noise: Array
    max_noise: Array
    noise: Array  # the estimated noise variance
    r2: Array
    t2: Array
    damping: Array
    update: Array  # the last update of the denoised estimate ``x1``
    residual_sum: Array  # the exponentially decayed sum of residuals, for annealing
    #: The mean squared difference of the LMMSE and denoised estimates, relative to the
    #: posterior variance.
    mismatch: Array
    #: The mean posterior variance, divided by that of the previous step.
    variance_ratio: Array
    means: Array
    variances: Array
    probabilities: Array


class NetworkVAMP:
    """The iterations with ``run_network`` as the denoiser, in the array module ``xp``."""

    def __init__(
        self,
        run_network: Callable,
        layout: DenoiserLayout,
        constants: IterationConstants,
        xp: ModuleType,
    ) -> None:
        self.run_network = run_network
        self.layout = layout
        self.constants = constants
        self.xp = xp

    def start(
        self, X: Tensor, min_noise: Tensor, max_noise: Tensor, settings: IterationSettings
    ) -> IterationState:
        """Return the initial state, given bounds on each row's noise variance.

        ``X``, (n_samples, k), is in the basis of the left singular vectors.
        """
        xp = self.xp
        constants = self.constants
        power = self._compute_row_means(X * X)
        min_noise = xp.maximum(min_noise, power * MIN_NOISE_FRACTION + 1e-20)
        zeros = power * 0.0
        max_noise = xp.maximum(max_noise, min_noise)
        means = zeros + constants.mean
        noise = xp.minimum(xp.maximum(power * INITIAL_NOISE_FRACTION, min_noise), max_noise)
        n_steps = N_ANNEALING_STEPS if settings.anneals else settings.n_steps
        return IterationState(
            steps_left=zeros + n_steps,
            count=zeros,
            tol=zeros + max(settings.tol, 2e-6),
            X=X,
            min_noise=min_noise,
            max_noise=max_noise,
            noise=noise,
            r2=means,
            t2=zeros + (INITIAL_VARIANCE if settings.anneals else constants.variance),
            damping=zeros + MAX_DAMPING,
            update=means * 0.0,
            residual_sum=means * 0.0,
            mismatch=zeros,
            variance_ratio=zeros,
            means=means,
            variances=zeros + constants.scales,
            probabilities=zeros + constants.scales,
        )

    def step(self, state: IterationState, anneals: bool) -> IterationState:
        """Apply one step of annealing or VAMP to the rows that have not converged."""
        run_step = self._run_annealing_step if anneals else self._run_vamp_step
        updated_state = run_step(state)
        is_active = state.steps_left > 0.5
        return IterationState._make(
            self.xp.where(is_active, updated, previous)
            for updated, previous in zip(updated_state, state, strict=True)
        )

    def _run_vamp_step(self, state: IterationState[Tensor]) -> IterationState[Tensor]:
        """Run VAMP iterations with a diagonal variance ``t1`` and a scalar ``t2``."""
        xp = self.xp
        constants = self.constants
        prior_parameters = None
        for _ in range(ITERATIONS_PER_NETWORK_CALL):
            precisions, weighted_residuals, correlations = self._compute_lmmse_terms(
                state, state.r2, state.t2
            )
            atom_precisions = xp.matmul(
                precisions * constants.singular**2, constants.leverages
            )
            # Bound `atom_precisions` below, so that unmeasured atoms, whose precision is 0,
            # have finite `total_variances`.
            total_variances = 1.0 / xp.maximum(atom_precisions, 1e-4 / (state.t2 + 1.0))
            r1 = state.r2 + correlations * self._tile_over_parts(total_variances)
            t1 = xp.maximum(total_variances - state.t2, total_variances * 1e-6)
            prior_parameters, x1, variances, probabilities = self._denoise_codes(
                r1, t1, prior_parameters
            )
            alpha = xp.clip(self._compute_row_means(variances / t1), 1e-6, MAX_DIVERGENCE)
            extrinsic = x1 + (x1 - r1) * (alpha / (1.0 - alpha))
            mean_variance = self._compute_row_means(variances) + state.min_noise * 1e-3
            damped_precision = state.damping * (1.0 - alpha) / mean_variance
            gamma2 = damped_precision + (1.0 - state.damping) / state.t2
            # `differences` is the LMMSE estimate minus the denoised estimate `x1`.
            differences = state.r2 + correlations * state.t2 - x1
            state = state._replace(
                r2=state.r2 + (extrinsic - state.r2) * (damped_precision / gamma2),
                t2=1.0 / gamma2,
                noise=self._estimate_noise(state, precisions, weighted_residuals),
            )

        update = x1 - state.means
        tolerance = self._compute_row_means(x1 * x1) * state.tol * state.tol
        update_power = self._compute_row_means(update * update)
        previous_power = self._compute_row_means(state.update * state.update)
        # Decrease `damping` when successive updates of `x1` have negative cosine
        # similarity; increase it otherwise.
        inner_product = self._compute_row_means(update * state.update)
        cosine = inner_product / (xp.sqrt(update_power) * xp.sqrt(previous_power) + 1e-30)
        damping = state.damping * xp.exp(xp.minimum(cosine * 0.4, 0.1))
        variance_tolerance = (
            mean_variance * CONVERGENCE_FRACTION * ITERATIONS_PER_NETWORK_CALL**2
        )
        threshold = state.damping * state.damping * (tolerance + variance_tolerance)
        should_continue = (update_power > threshold) | (state.count < 1.5)
        difference_power = self._compute_row_means(differences * differences)
        return state._replace(
            steps_left=xp.where(should_continue, state.steps_left - 1.0, 0.0),
            count=state.count + 1.0,
            damping=xp.clip(damping, MIN_DAMPING, MAX_DAMPING),
            update=update,
            mismatch=difference_power / (mean_variance + tolerance * 100.0),
            variance_ratio=mean_variance
            / (self._compute_row_means(state.variances) + 1e-30),
            means=x1,
            variances=variances,
            probabilities=probabilities,
        )

    def _run_annealing_step(self, state: IterationState[Tensor]) -> IterationState[Tensor]:
        """Run a data-consistency step and the denoiser, then decrease the variance ``t2``.

        Unlike VAMP, this does not assume that the error is white noise. ``r2`` is the
        estimate, and ``residual_sum`` acts as a Lagrange multiplier.
        """
        xp = self.xp
        extrapolated = state.r2 + state.update * MOMENTUM
        # Scale `t2` by 1 - RESIDUAL_DECAY, because each residual has a total weight of
        # 1 / (1 - RESIDUAL_DECAY) in `residual_sum`.
        step_variance = state.t2 * (1 - RESIDUAL_DECAY)
        residual = (
            self._compute_lmmse_terms(state, extrapolated, step_variance)[2] * step_variance
        )
        residual_sum = state.residual_sum * RESIDUAL_DECAY + residual
        t1 = state.t2 + state.variances * 0.0
        r1 = extrapolated + residual + residual_sum * RESIDUAL_DECAY
        _, x1, variances, probabilities = self._denoise_codes(r1, t1, None)
        precisions, weighted_residuals, correlations = self._compute_lmmse_terms(
            state, x1, state.t2
        )

        # The denoiser's `variances` decrease with `t2` regardless of the true error, so are
        # valid only while `t2` exceeds the variance at VAMP's fixed point.
        code_precisions = precisions * self.constants.singular**2
        measured_dof = xp.sum(code_precisions, axis=1, keepdims=True) * state.t2
        unmeasured_error = self._compute_row_means(variances) * (x1.shape[1] - measured_dof)
        is_valid = state.t2 * measured_dof > unmeasured_error * FIXED_POINT_MARGIN
        is_valid = is_valid | (state.count < 0.5)

        averaging_weight = 1.0 / xp.maximum(N_AVERAGED_STEPS + 1.0 - state.steps_left, 1.0)
        decay = (FINAL_VARIANCE / INITIAL_VARIANCE) ** (1 / (N_ANNEALING_STEPS - 1))
        x2 = x1 + correlations * state.t2
        return state._replace(
            steps_left=state.steps_left - 1.0,
            count=state.count + 1.0,
            noise=self._estimate_noise(state, precisions, weighted_residuals),
            r2=x1,
            t2=state.t2 * decay,
            update=x1 - state.r2,
            residual_sum=residual_sum,
            means=state.means + (x2 - state.means) * averaging_weight,
            variances=xp.where(is_valid, variances, state.variances),
            probabilities=xp.where(is_valid, probabilities, state.probabilities),
        )

    def _estimate_noise(
        self, state: IterationState[Tensor], precisions: Tensor, weighted_residuals: Tensor
    ) -> Tensor:
        """Update the noise variance towards maximum likelihood, by a factor up to 10."""
        xp = self.xp
        residual_power = self._compute_row_means(weighted_residuals * weighted_residuals)
        ratio = residual_power / self._compute_row_means(precisions)
        noise = state.noise * xp.clip(ratio, 0.1, 10.0)
        return xp.minimum(xp.maximum(noise, state.min_noise), state.max_noise)

    def _compute_lmmse_terms(
        self, state: IterationState[Tensor], means: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the terms of the LMMSE estimate ``means + variance * correlations``.

        They are the precision of each singular direction, the residuals weighted by these
        precisions, and the correlations of the weighted residuals with the atoms.
        """
        xp = self.xp
        singular = self.constants.singular
        precisions = 1.0 / (variance * singular**2 + state.noise)
        residuals = state.X - xp.matmul(means, self.constants.adjoint) * singular
        weighted_residuals = residuals * precisions
        correlations = xp.matmul(weighted_residuals * singular, self.constants.right)
        return precisions, weighted_residuals, correlations

    def _denoise_codes(
        self, r: Tensor, t: Tensor, prior_parameters: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the prior parameters and the posterior means, variances, probabilities.

        The network runs only if ``prior_parameters`` is ``None``.
        """
        xp = self.xp
        scales = t * 0.0 + self.constants.scales
        r = r / self._tile_over_parts(scales)
        t = t / (scales * scales)
        if prior_parameters is None:
            prior_parameters = self.run_network(xp.concatenate([r, t], axis=1))
        posterior = compute_atom_posterior(
            prior_parameters, noisy=r, t=t, layout=self.layout, xp=xp
        )
        means, variances, probabilities = posterior.compute_moments(xp)
        means = means * self._tile_over_parts(scales)
        return prior_parameters, means, variances * scales * scales, probabilities

    def _compute_row_means(self, values: Tensor) -> Tensor:
        return self.xp.mean(values, axis=1, keepdims=True)

    def _tile_over_parts(self, values: Tensor) -> Tensor:
        return self.xp.concatenate([values] * self.layout.n_parts, axis=1)
