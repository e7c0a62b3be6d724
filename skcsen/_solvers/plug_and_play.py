"""Plug-and-play recovery: alternate data consistency and denoising at decreasing noise.

Unlike VAMP, this does not assume white estimation errors, so it works with structured
operators. With ``ridge`` the regularized pseudo-inverse of ``A``, one step is::

    z = x + MOMENTUM * (x - previous_x)
    d = ridge(X - A z)
    w = DUAL_DECAY * w + d
    x = denoise(z + d + DUAL_DECAY * w, noise_std)

The sum ``w`` acts as a Lagrange multiplier, and weights the data by
``1 / (1 - DUAL_DECAY)``. For complex data, variances are per real or imaginary part.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import gaussian_filter

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    get_array_module,
    is_complex,
)
from skcsen._base.grid import has_channels
from skcsen._base.types import FloatArray, Shape
from skcsen._solvers.noise_floor import (
    noise_floor,
    put_back,
    spare_noise,
    weak_noise,
    white_noise,
)
from skcsen.operators import DCTOperator, Operator
from skcsen.operators._composed import ScaledOperator, SensedDictionary, WeightedOperator

#: A NumPy array, or an array of a device's array module.
type DeviceArray = Any
#: Maps ``(signals, noise_stds, step)`` to denoised signals. ``signals`` has the shape
#: (n_rows, n_features), and ``noise_stds`` (n_rows, 1).
StepDenoiser = Callable[[DeviceArray, DeviceArray, int], DeviceArray]

MOMENTUM = 0.3
DUAL_DECAY = 0.92
#: The denoiser's initial noise standard deviation, relative to the image's contrast.
INITIAL_NOISE_STD = 0.8
#: The denoiser's final noise standard deviation is ``FINAL_NOISE_FACTOR`` divided by the
#: sampling ratio, clipped to ``FINAL_NOISE_RANGE``.
FINAL_NOISE_FACTOR = 0.035
FINAL_NOISE_RANGE = (0.08, 0.35)
#: The fraction of the steps during which the denoiser's noise level decreases.
ANNEALING_FRACTION = 0.7
#: The fraction of the steps, at the end, whose iterates are averaged into the result.
AVERAGING_FRACTION = 0.33
#: Maps each fraction of the steps at which the noise variance is estimated to the
#: estimate's multiplier. Early estimates are biased upwards by reconstruction error.
NOISE_ESTIMATION_SCHEDULE = {0.0: 0.5, 0.25: 0.7, 0.5: 1.2, 0.7: 1.0}
#: Conjugate-gradient iterations in each ridge solve, and in the initial estimate.
N_CG_ITERATIONS = 4
N_INITIAL_CG_ITERATIONS = 12


class StandardizedProblem(NamedTuple):
    """A float32 problem for the standardized ``(signals - offsets) / row_scales``.

    These have zero offset and unit contrast, and ``A`` has a typical gain of 1.
    """

    A: Operator
    X: NDArray  # (n_rows, m): the measurements of the standardized signals
    start: NDArray  # (n_rows, n_features): the initial estimate
    offsets: NDArray  # (n_rows, 1)
    contrasts: FloatArray  # (n_rows, 1): the RMS of the initial estimate minus its offset

    @classmethod
    def from_measurements(
        cls, A: Operator, X: NDArray, grid: Shape
    ) -> "StandardizedProblem":
        """Standardize by :func:`compute_smooth_estimate`, which also gives ``start``."""
        offsets, estimate = compute_smooth_estimate(A, X, grid)
        n_parts = 1 + is_complex(estimate)
        contrasts = np.sqrt(_compute_energies(estimate) / estimate.shape[1] / n_parts)
        scales = np.where(contrasts > 0, contrasts, 1)
        centered = (X - A.apply(offsets + 0 * estimate)) / A._gain
        return cls(
            A=ScaledOperator(A, 1 / A._gain),
            X=cast_to_precision(centered / scales, np.float32),
            start=cast_to_precision(estimate / scales, np.float32),
            offsets=offsets,
            contrasts=contrasts,
        )

    @property
    def row_scales(self) -> FloatArray:
        """The scale of each row: its contrast, or 1 for a constant signal."""
        return np.where(self.contrasts > 0, self.contrasts, 1)

    def compute_signals(self, rows: ArrayLike, dtype: np.dtype) -> NDArray:
        """Convert standardized ``rows`` to the input scale."""
        return self.offsets + cast_to_precision(np.asarray(rows) * self.contrasts, dtype)


def solve_plug_and_play(
    A: Operator,
    X: NDArray,
    noise_variance: float | None,
    grid: Shape,
    make_denoiser: Callable[[NDArray, FloatArray], StepDenoiser],
    n_steps: int,
    xp: ModuleType = np,
) -> NDArray:
    """Return the signals, (n_rows, n_features), of measurements ``X``, (n_rows, m).

    A ``noise_variance`` of ``None`` is estimated for each row. ``make_denoiser`` receives
    the rows' offsets and scales, each (n_rows, 1). The steps run on arrays of ``xp``.
    """
    problem = StandardizedProblem.from_measurements(A, X, grid)
    if noise_variance is None:
        variances = spare_noise(problem.A, problem.X - problem.A.apply(problem.start), 1.0)
    else:
        variances = noise_variance / (problem.row_scales * A._gain) ** 2
    denoise = make_denoiser(problem.offsets, problem.row_scales)
    rate = estimate_measured_fraction(problem.A, problem.start)
    estimate, variances = _run_iterations(
        problem.A._move_to_module(xp),
        xp.asarray(problem.X),
        xp.asarray(problem.start),
        noise_variances=variances,
        grid=grid,
        denoise=denoise,
        rate=rate,
        n_steps=n_steps,
    )
    signals = problem.compute_signals(estimate, X.dtype)
    return put_back(
        problem.A,
        X=X / A._gain,
        signals=signals,
        noise=variances * problem.contrasts**2,
        power=1.0,
    )


def _run_iterations(
    A: Operator,
    X: DeviceArray,
    x: DeviceArray,
    *,
    noise_variances: FloatArray | None,
    grid: Shape,
    denoise: StepDenoiser,
    rate: float,
    n_steps: int,
) -> tuple[DeviceArray, FloatArray]:
    """Iterate from ``x``; return the mean of the last iterates and the noise variances."""
    estimation_factors = {}
    if noise_variances is None:
        estimation_factors = {
            int(fraction * n_steps): factor
            for fraction, factor in NOISE_ESTIMATION_SCHEDULE.items()
        }
        noise_variances = np.full((len(X), 1), 0.01)
    rounding_variances = 1e-11 * _compute_energies(np.asarray(X)) / X.shape[1] + 1e-20
    final_std = compute_final_noise_level(rate)
    n_signal_parts = 1 + is_complex(x)
    sampling_ratio = min(1, X.shape[1] * (1 + is_complex(X)) / x.shape[1] / n_signal_parts)

    # Small singular values amplify noise, and the denoiser produces texture artifacts if
    # its assumed noise variance is too low. ``noise_margin`` scales that variance by the
    # measured ``noise_gain``.
    noise_probe = get_array_module(X).asarray(white_noise(X)[0])
    amplified_probe = np.asarray(A.ridge(noise_probe, 0.03, 2 * N_CG_ITERATIONS))
    noise_gain = _compute_energies(amplified_probe).item() / x.shape[1] / n_signal_parts
    noise_margin = max(1 + 1.25 * sampling_ratio, 8 * noise_gain)
    # Scale the noise floor by ``floor_discount``, since it includes reconstruction error at
    # a low ``sampling_ratio``. The factor increases with ``noise_gain``, which increases
    # the error caused by underestimated noise.
    floor_discount = min(
        0.85, (0.25 + 0.6 * sampling_ratio) * max(1, 0.8 * noise_gain / sampling_ratio**2)
    )
    max_variances = weak_noise(A, X - A.apply(x)) if estimation_factors else np.inf

    def compute_step_parameters(
        step: int, variances: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the denoiser's noise stds and the ridge penalties, each (n_rows, 1)."""
        progress = min(1, step / (ANNEALING_FRACTION * n_steps))
        scheduled_std = INITIAL_NOISE_STD * (final_std / INITIAL_NOISE_STD) ** progress
        denoiser_variances = scheduled_std**2 + noise_margin * variances
        # ``penalties`` increase with the ratio of measurement noise variance to
        # ``denoiser_variances``.
        penalties = (
            (3 + 9 * sampling_ratio) * (variances + rounding_variances) / denoiser_variances
        )
        return np.sqrt(denoiser_variances).astype(np.float32), penalties.astype(np.float32)

    previous_x = x
    dual = 0 * x
    mean = 0 * x
    n_averaged = max(1, round(AVERAGING_FRACTION * n_steps))
    for step in range(n_steps):
        z = x + MOMENTUM * (x - previous_x)
        residuals = X - A.apply(z)
        if step in estimation_factors:
            _, penalties = compute_step_parameters(step, noise_variances)
            correction, *probes = (
                A.ridge(rows + 0 * X, penalties, N_CG_ITERATIONS)
                for rows in (residuals, *white_noise(X))
            )
            images = np.array([z + correction, *probes]).reshape(3, -1, *grid)
            floor_variances = noise_floor(images[0], images[1:])
            estimates = estimation_factors[step] * floor_discount * floor_variances
            noise_variances = np.minimum(estimates, max_variances)
        noise_stds, penalties = compute_step_parameters(step, noise_variances)
        correction = A.ridge(residuals, penalties, N_CG_ITERATIONS)
        dual = DUAL_DECAY * dual + correction
        previous_x = x
        x = denoise(z + correction + DUAL_DECAY * dual, noise_stds, step)
        if step >= n_steps - n_averaged:
            mean = mean + x / n_averaged
    return mean, noise_variances


def compute_final_noise_level(rate: float) -> float:
    """Return the denoiser's last noise standard deviation, relative to the contrast."""
    return float(np.clip(FINAL_NOISE_FACTOR / rate, *FINAL_NOISE_RANGE))


def compute_smooth_estimate(
    A: Operator, X: NDArray, grid: Shape
) -> tuple[NDArray, NDArray]:
    """Return offsets, (n_rows, 1), and a linear estimate of the signals minus them.

    The estimate assumes DCT coefficients whose amplitudes decay as ``1 / frequency``.
    """
    X = X / A._gain
    A = ScaledOperator(A, 1 / A._gain)
    constant_response = A.apply(np.ones((1, A.shape[1]), X.real.dtype))
    # Add 1e-6, so that ``offsets`` is zero if constant signals are in the null space of
    # ``A``.
    response_energy = _compute_energies(constant_response) + 1e-6
    offsets = A.apply_adjoint(X).sum(axis=1, keepdims=True) / response_energy
    offsets = cast_to_precision(offsets, X.dtype)
    basis = DCTOperator(grid)
    frequencies = np.ix_(*(np.arange(length) / length for length in grid))
    n_spatial_axes = len(grid) - has_channels(grid)
    radii = np.sqrt(sum(frequency**2 for frequency in frequencies[:n_spatial_axes]))
    prior_stds = np.broadcast_to(1 / (radii + 0.05), grid).ravel().astype(X.real.dtype)
    weighted_operator = WeightedOperator(SensedDictionary(A, basis), columns=prior_stds)
    coefficients = prior_stds * weighted_operator.ridge(
        X - offsets * constant_response, 0.0, N_INITIAL_CG_ITERATIONS
    )
    return offsets, basis.apply_adjoint(coefficients)


def weight_photon_counts(A: Operator, X: NDArray, grid: Shape) -> tuple[Operator, NDArray]:
    """Return ``A`` and the counts ``X``, weighted to give Poisson noise unit variance."""
    if X.min() < 0:
        raise ValueError(
            "X must contain non-negative counts when noise_variance='poisson'; got "
            f"X.min()={X.min():g}."
        )
    # Compute the weights from a smoothed estimate, since weights from ``X`` would bias the
    # result towards counts with negative noise.
    offsets, estimate = compute_smooth_estimate(A, X, grid)
    sigmas = [0] + [2 * (length > 4) for length in grid]
    estimate = gaussian_filter(estimate.reshape(-1, *grid), sigmas).reshape(estimate.shape)
    expected_counts = A.apply(offsets + estimate)
    min_counts = 0.1 * X.mean(axis=1, keepdims=True) + 1e-3
    weights = np.maximum(expected_counts, min_counts) ** -0.5
    return WeightedOperator(A, weights), X * weights


def estimate_measured_fraction(A: Operator, signals: NDArray) -> float:
    """Estimate ``rank(A) / n_features`` of a unit-gain operator with one random probe.

    ``signals`` determines only the probe's length and whether it is complex.
    """
    probe = white_noise(signals)[0]
    projection = A.ridge(A.apply(probe), 0.01, 2 * N_CG_ITERATIONS)
    fraction = np.vdot(probe, projection) / np.vdot(probe, probe)
    return float(np.clip(fraction.real, 1e-3, 1))


def _compute_energies(rows: NDArray) -> FloatArray:
    """Return the rows' energies in double precision, shape (n_rows, 1)."""
    return compute_row_energies(cast_to_precision(rows, float))[:, None]
