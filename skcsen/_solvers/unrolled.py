"""VAMP unrolled to a fixed number of iterations, on NumPy arrays or Keras tensors.

The variance is scalar and the damping constant, so every iteration is the same few matrix
products. See :mod:`skcsen._solvers.vamp` for the equations. All arrays are real: a complex
code is split into its real and imaginary parts.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import logit

from skcsen._base.arrays import (
    compute_sigmoid,
    convert_to_real_matrix,
    is_complex,
    split_complex_parts,
)
from skcsen._solvers.posterior import INITIAL_NOISE_FRACTION
from skcsen._solvers.problem import WhitenedProblem
from skcsen._solvers.vamp import MAX_DIVERGENCE

#: An array of the module ``xp``: a NumPy array, or a symbolic tensor of the untyped
#: ``keras.ops``.
type BackendArray = Any
#: ``[X, min_noise, noise, r2, t2, log_odds, codes]``, where ``X`` is in the singular basis
#: and ``codes`` is the latest estimate, followed by the support prior's state, if any.
State = list[BackendArray]

N_ITERATIONS = 24
DAMPING = 0.8
#: The minimum noise variance that float32 resolves, as a fraction of a row's power.
MIN_NOISE_VARIANCE = 1e-6
#: The minimum output magnitude of an active coefficient, as a fraction of its atom's RMS.
MIN_ACTIVE_MAGNITUDE = 0.4
#: The maximum weight of the fallback estimate, and the maximum attenuation under noise.
MAX_BLEND_WEIGHT = 0.7
#: The unexplained fraction of a row's power at which the fallback estimate's weight is
#: ``MAX_BLEND_WEIGHT / 2``.
HALF_BLEND_FRACTION = 0.02


class UnrolledVAMP:
    """The constants of a whitened ``problem`` in ``dtype``, and one VAMP iteration on them.

    ``sweep`` is the message function of a support prior, and ``xp`` the array module.
    """

    def __init__(
        self,
        problem: WhitenedProblem,
        dtype: DTypeLike,
        sweep: Callable[..., tuple] | None = None,
        xp: ModuleType = np,
    ) -> None:
        statistics = problem.statistics
        amplitudes = statistics.amplitudes
        slab = amplitudes.slab
        atoms = problem.whitened_model.atoms
        self.sweep = sweep
        self.xp = xp
        self.n_parts = 1 + is_complex(atoms)

        matrix = convert_to_real_matrix(atoms.T) if self.n_parts == 2 else atoms.T
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            matrix, full_matrices=False
        )
        self.left_vectors = np.ascontiguousarray(left_vectors, dtype)
        self.singular_values = np.ascontiguousarray(singular_values, dtype)
        self.right_vectors = np.ascontiguousarray(right_vectors, dtype)
        self.adjoint = self.right_vectors.T.copy()

        atom_scales = amplitudes.scales * problem.gains
        frequencies = amplitudes.frequencies
        centres = slab.centres[:, None] * atom_scales
        centres = split_complex_parts(centres + 0j) if self.n_parts == 2 else centres.real
        variances = slab.component_variances[:, None] * atom_scales**2 / self.n_parts
        prior_means = np.tile(frequencies, self.n_parts) * (slab.weights @ centres)
        prior_power = np.mean(frequencies * slab.power * atom_scales**2) / self.n_parts
        self.centres = np.ascontiguousarray(centres, dtype)
        self.component_variances = np.ascontiguousarray(variances, dtype)
        self.log_weights = np.log(slab.weights).tolist()
        self.log_odds = logit(frequencies).astype(dtype)
        self.prior_means = np.ascontiguousarray(prior_means, dtype)
        self.prior_variance = float(prior_power - np.mean(prior_means**2))

        self.min_noise = statistics.min_noise / self.n_parts
        self.max_energy = statistics.max_energy
        active_rms = np.sqrt(amplitudes.variances) * problem.gains
        self.min_magnitudes = (MIN_ACTIVE_MAGNITUDE * active_rms).astype(dtype)
        self.output_scales = (1 / problem.gains).astype(dtype)

    def start(self, rows: BackendArray) -> tuple[State, BackendArray]:
        """Return the initial state of whitened real ``rows``, and their excess gains.

        Rows are divided by those gains, (n_rows, 1), to at most ``2 * max_energy``.
        """
        xp = self.xp
        energies = xp.sum(rows * rows, axis=1, keepdims=True)
        excess_gains = xp.sqrt(xp.maximum(energies / (2 * self.max_energy), 1.0))
        powers = energies / (excess_gains * excess_gains * len(self.left_vectors))
        zeros = energies * 0.0
        min_noise = (
            powers * MIN_NOISE_VARIANCE
            + self.min_noise / (excess_gains * excess_gains)
            + 1e-12
        )
        r2 = zeros + self.prior_means
        X = xp.matmul(rows / excess_gains, self.left_vectors)
        noise = powers * INITIAL_NOISE_FRACTION + min_noise
        t2 = zeros + self.prior_variance
        log_odds = zeros + self.log_odds
        state = [X, min_noise, noise, r2, t2, log_odds, r2]
        if self.sweep:
            _, prior_state = self.sweep(log_odds * 0.0, None)
            state.append(prior_state)
        return state, excess_gains

    def step(self, state: State, denoise: Callable[..., tuple] | None = None) -> State:
        """Return the state after one iteration.

        If given, ``denoise(r1, t1)`` replaces the spike-and-slab denoiser. It returns the
        posterior means and variances of split codes.
        """
        xp = self.xp
        X, min_noise, noise, r2, t2, log_odds, _, *prior_state = state
        singular_values = self.singular_values
        eigenvalues = singular_values**2
        n = self.right_vectors.shape[1]
        precisions = 1.0 / (t2 * eigenvalues + noise)
        residuals = (X - xp.matmul(r2, self.adjoint) * singular_values) * precisions
        total_precision = xp.sum(precisions * eigenvalues, axis=1, keepdims=True) + 1e-20
        trace = xp.sum(precisions, axis=1, keepdims=True)
        correlations = xp.matmul(residuals * singular_values, self.right_vectors)
        r1 = r2 + correlations * (n / total_precision)
        nullity = float(n - len(eigenvalues))
        t1 = (t2 * nullity + t2 * noise * trace) / (t2 * total_precision)

        if denoise is None:
            log_ratios, means, variances = self._compute_slab_posterior(r1, t1)
            if self.sweep:
                log_odds, prior_state[0] = self.sweep(log_ratios, prior_state[0])
            probabilities = compute_sigmoid(log_ratios + log_odds, xp)
            energies = self._sum_parts(means * means)
            x1 = means * self._tile_parts(probabilities)
            variances = probabilities * (
                variances + (1.0 - probabilities) * energies / self.n_parts
            )
            # Scale active coefficients up to at least ``min_magnitudes``, so that the
            # output distinguishes active coefficients from zeros.
            gains = xp.maximum(xp.sqrt(energies + 1e-30) ** -1.0 * self.min_magnitudes, 1.0)
            codes = x1 * self._tile_parts(gains)
        else:
            x1, variances = denoise(r1, t1)
            codes = x1
        alpha = xp.clip(
            xp.mean(variances, axis=1, keepdims=True) / t1, 1e-6, MAX_DIVERGENCE
        )
        extrinsic_means = x1 + (x1 - r1) * (alpha / (1.0 - alpha))
        new_precision = (1.0 - alpha) * DAMPING / (t1 * alpha)
        gamma2 = new_precision + (1 - DAMPING) / t2
        noise_ratio = xp.clip(
            xp.sum(residuals * residuals, axis=1, keepdims=True) / trace, 0.1, 10.0
        )
        r2 = r2 + (extrinsic_means - r2) * (new_precision / gamma2)
        noise = xp.maximum(noise * noise_ratio, min_noise)
        return [X, min_noise, noise, r2, 1.0 / gamma2, log_odds, codes, *prior_state]

    def compute_outputs(
        self, state: State, excess_gains: BackendArray, fallback: BackendArray | None = None
    ) -> BackendArray:
        """Return the codes in the input scale or, if they are complex, their magnitudes.

        The weight of the ``fallback`` estimate grows with a row's unexplained variance.
        The result is attenuated as the noise exceeds ``4 * min_noise``, so that its
        magnitude reflects its reliability.
        """
        xp = self.xp
        X, min_noise, noise, _, t2, _, codes, *_ = state
        if self.n_parts == 2:
            codes = xp.sqrt(self._sum_parts(codes * codes))
        codes = codes * excess_gains * self.output_scales
        midpoint = xp.mean(X * X, axis=1, keepdims=True) * HALF_BLEND_FRACTION
        if fallback is not None:
            unexplained_variance = noise + t2 * float(np.mean(self.singular_values**2))
            fallback_weight = (
                unexplained_variance * MAX_BLEND_WEIGHT / (unexplained_variance + midpoint)
            )
            codes = codes + (fallback - codes) * fallback_weight
        excess_noise = xp.maximum(noise - min_noise * 4.0, 0.0)
        attenuation = excess_noise * MAX_BLEND_WEIGHT / (excess_noise + midpoint + 1e-30)
        return codes * (1.0 - attenuation)

    def _compute_slab_posterior(
        self, r: BackendArray, t: BackendArray
    ) -> tuple[BackendArray, BackendArray, BackendArray]:
        """Return log-likelihood ratios of slab to spike, and the slab's posterior moments.

        The input is ``r = c + N(0, t)``. The variances are per real or imaginary part.
        """
        xp = self.xp
        log_likelihoods = []
        shrinkages = []
        shifts = []  # ``r`` minus each component's posterior mean
        for log_weight, centre, variance in zip(
            self.log_weights, self.centres, self.component_variances, strict=True
        ):
            precision = 1.0 / (t + variance)
            deviation = r - centre
            shrinkage = t * precision
            shrinkages.append(shrinkage)
            shifts.append(deviation * self._tile_parts(shrinkage))
            log_determinant = xp.log(shrinkage) * self.n_parts
            squared_distance = self._sum_parts(deviation * deviation) * precision
            log_likelihoods.append((log_determinant - squared_distance) * 0.5 + log_weight)
        max_log_likelihood = log_likelihoods[0]
        for log_likelihood in log_likelihoods[1:]:
            max_log_likelihood = xp.maximum(max_log_likelihood, log_likelihood)

        total_weight = 0.0
        first_moment = 0.0
        second_moment = 0.0
        for log_likelihood, shrinkage, shift, variance in zip(
            log_likelihoods, shrinkages, shifts, self.component_variances, strict=True
        ):
            weight = xp.exp(xp.maximum(log_likelihood - max_log_likelihood, -30.0))
            total_weight = weight + total_weight
            first_moment = shift * self._tile_parts(weight) + first_moment
            power = shrinkage * variance + self._sum_parts(shift * shift) / self.n_parts
            second_moment = weight * power + second_moment
        mean_shift = first_moment / self._tile_parts(total_weight)
        variances = (
            second_moment / total_weight
            - self._sum_parts(mean_shift * mean_shift) / self.n_parts
        )
        log_ratios = (
            max_log_likelihood + xp.log(total_weight) + self._sum_parts(r * r) / (t * 2.0)
        )
        return log_ratios, r - mean_shift, xp.maximum(variances, 0.0)

    def _sum_parts(self, values: BackendArray) -> BackendArray:
        """Add the real and imaginary halves: (n_rows, n_parts * n) to (n_rows, n)."""
        n = len(self.output_scales)
        return values if self.n_parts == 1 else values[:, :n] + values[:, n:]

    def _tile_parts(self, values: BackendArray) -> BackendArray:
        """Repeat values for both parts: (n_rows, n) to (n_rows, n_parts * n)."""
        if self.n_parts == 1:
            return values
        return self.xp.concatenate([values, values], axis=1)
