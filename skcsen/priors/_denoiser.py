"""A trained network as the VAMP denoiser of a whitened problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from skcsen._base.arrays import (
    cast_to_precision,
    compute_squared_magnitudes,
    convert_to_real_matrix,
    get_real_dtype,
    is_complex,
    join_complex_parts,
    split_complex_parts,
)
from skcsen._base.types import FloatArray
from skcsen._networks.iterations import (
    ITERATIONS_PER_NETWORK_CALL,
    IterationConstants,
    IterationSettings,
    NetworkVAMP,
)
from skcsen._networks.network import NetworkState
from skcsen._networks.posterior import DenoiserLayout, compute_atom_posterior
from skcsen._solvers.vamp import State, VAMPPosterior

#: The minimum ``mismatch`` (the energy of ``x1 - x2`` divided by the posterior variance) at
#: which a row that reaches ``max_iter`` is classified as oscillating.
OSCILLATION_THRESHOLD = 0.1
#: The extra variance of the denoiser's error along the DC component, relative to the
#: variance in other directions.
DC_ERROR_VARIANCE = 8.0


@dataclass(eq=False)
class NetworkDenoiser:
    """A denoiser that applies ``network`` to ``(code - centres) / scales``.

    ``mean`` and ``deviations`` are the prior mean and standard deviation of a code. These
    four arrays have shape (n_atoms,). If the sensed ``atoms``, (n_atoms, n_measurements),
    are given, :meth:`run_iterations` runs compiled VAMP iterations.
    """

    network: NetworkState
    centres: NDArray
    scales: FloatArray
    mean: NDArray
    deviations: FloatArray
    atoms: NDArray | None = None

    def __call__(
        self, r: NDArray, t: FloatArray, state: State, iteration: int
    ) -> tuple[NDArray, ...]:
        """Return the posterior means, variances and activation probabilities.

        ``r`` holds the codes plus Gaussian noise of variance ``t``.
        """
        layout = self.layout
        variance_scales = layout.n_parts * self.scales**2
        noisy = self.split((r - self.centres) / self.scales)
        noise_variances = t / variance_scales
        outputs = self.network.run(np.hstack([noisy, noise_variances]))
        means, variances, probabilities = compute_atom_posterior(
            outputs, noisy, t=noise_variances, layout=layout, xp=np
        ).compute_moments(np)
        return (
            cast_to_precision(self.join_parts(means) * self.scales + self.centres, t.dtype),
            cast_to_precision(variances * variance_scales, t.dtype),
            cast_to_precision(probabilities, t.dtype),
        )

    def run_iterations(
        self, X: NDArray, initial_state: State, anneals: bool, max_iter: int, tol: float
    ) -> VAMPPosterior:
        """Return the posterior of the codes of ``X``, by VAMP or by annealing.

        ``initial_state`` is the state that :func:`run_vamp` takes.
        """
        from skcsen._networks.loop import iterate_until_converged

        projection, constants = self.constants_getter(anneals)
        noise_scale = self.noise_scale
        dtype = get_real_dtype(X)
        max_step_count = math.ceil(max_iter / ITERATIONS_PER_NETWORK_CALL)
        settings = IterationSettings(anneals, max_step_count, tol)
        state = NetworkVAMP(self.network.run, self.layout, constants, np).start(
            self.split(X - self.centres @ self.atoms) @ projection,
            initial_state["min_noise"] / noise_scale,
            initial_state["max_noise"] / noise_scale,
            settings,
        )
        state = iterate_until_converged(self.network, constants, state, anneals)

        step_counts = state.count[:, 0].astype(int)
        mismatch = state.mismatch[:, 0]
        reached_max_iter = (step_counts == max_step_count) & (not anneals)
        # Classify a row as improving if its variance decreases by over 10% per iteration.
        is_improving = state.variance_ratio[:, 0] < 0.9**ITERATIONS_PER_NETWORK_CALL
        is_unconverged = reached_max_iter & is_improving
        has_failed = ~np.isfinite(state.means).all(axis=1)
        has_failed |= reached_max_iter & ~is_improving & ~(mismatch < OSCILLATION_THRESHOLD)
        means = self.join_parts(state.means) * self.scale + self.centres
        means = cast_to_precision(means, dtype)
        probabilities = cast_to_precision(state.probabilities, dtype)
        return VAMPPosterior(
            means,
            variances=cast_to_precision(state.variances, dtype) * noise_scale,
            probabilities=probabilities,
            log_odds=logit(probabilities.clip(1e-6, 1 - 1e-6)),
            scales=initial_state["scales"],
            noise=state.noise.astype(float) * noise_scale,
            mismatch=np.where(has_failed, np.inf, mismatch),
            iterations=step_counts * (1 if anneals else ITERATIONS_PER_NETWORK_CALL),
            is_unconverged=is_unconverged,
        )

    @property
    def layout(self) -> DenoiserLayout:
        """The dimensions of the network."""
        return DenoiserLayout(*self.network.settings)

    @property
    def scale(self) -> float:
        """The root mean square of ``scales``, by which the iterations divide codes."""
        return float(np.sqrt(np.mean(self.scales**2)))

    @property
    def noise_scale(self) -> float:
        """The ratio of a variance in the problem to a real part's in the iterations."""
        return self.layout.n_parts * self.scale**2

    @cached_property
    def constants_getter(self) -> Callable[[bool], tuple[FloatArray, IterationConstants]]:
        """The memoized :meth:`_compute_constants`."""
        return cache(self._compute_constants)

    def _compute_constants(self, anneals: bool) -> tuple[FloatArray, IterationConstants]:
        """Return the projection onto the left singular vectors, and the constants."""
        assert self.atoms is not None
        scale = self.scale
        n_parts = self.layout.n_parts
        matrix = (
            convert_to_real_matrix(self.atoms.T) if is_complex(self.atoms) else self.atoms.T
        )
        # Include `dc_columns` in the whitening, since the denoiser's error is largest in
        # the DC component. Otherwise VAMP oscillates if `matrix` has a large DC gain.
        dc_directions = np.kron(np.eye(n_parts), self.scales / np.linalg.norm(self.scales))
        dc_columns = matrix @ dc_directions.T * np.sqrt(DC_ERROR_VARIANCE * (not anneals))
        left, singular, _ = np.linalg.svd(np.c_[matrix, dc_columns], full_matrices=False)
        is_significant = singular >= 1e-7 * singular[0]
        left = left[..., is_significant]
        singular = singular[is_significant]
        right = left.T @ matrix / singular.clip(1e-30)[:, None]
        leverages = (
            compute_squared_magnitudes(right).reshape(len(right), n_parts, -1).mean(axis=1)
        )
        mean = self.split((self.mean - self.centres)[None] / scale)[0]
        variance = [np.mean(self.deviations**2) / self.noise_scale + 1e-12]
        arrays = (singular, right, right.T, leverages, self.scales / scale, mean, variance)
        return left / scale, IterationConstants(
            *(np.ascontiguousarray(array, np.float32) for array in arrays)
        )

    def split(self, rows: NDArray) -> FloatArray:
        """Return ``[rows.real, rows.imag]`` for a complex prior, and else ``rows.real``."""
        return split_complex_parts(rows) if self.layout.n_parts == 2 else rows.real

    def join_parts(self, rows: FloatArray) -> NDArray:
        """Invert :meth:`split`."""
        return join_complex_parts(rows) if self.layout.n_parts == 2 else rows
