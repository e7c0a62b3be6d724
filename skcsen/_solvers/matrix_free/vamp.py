"""Matrix-free VAMP with one variance for each subband of the dictionary.

The iteration is that of :mod:`skcsen._solvers.vamp`, for one row ``x``, (1, m), at a time.
The LMMSE step uses conjugate gradients. Its divergence and its error variance are Monte
Carlo estimates, from the same step on a simulated row. Each band's prior is a spike plus a
Gaussian scale mixture, fitted to the band's message by expectation-maximization.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    get_rounding_tolerance,
    is_complex,
)
from skcsen._base.fitting import make_probe_rng
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import FloatArray, IntArray
from skcsen._solvers.matrix_free.validation import split_measurements
from skcsen._solvers.noise_floor import put_back, spare_noise
from skcsen._solvers.vamp import CONVERGENCE_FRACTION, MAX_DIVERGENCE
from skcsen.operators import Operator
from skcsen.operators._composed import WeightedOperator
from skcsen.operators._sensing import MeasurementModel

#: The minimum number of atoms in a band. Smaller bands are merged into one band.
MIN_BAND_SIZE = 48
#: The variances of the prior's components, relative to the message's variance.
COMPONENT_VARIANCES = np.r_[0, 2 * 4.0 ** np.arange(15)]
#: The bin centers of the histogram of ``log(abs(r)**2 / t)``.
LOG_BIN_CENTERS = np.linspace(-6, 21, 1024)
#: The weight of the new message in a damped VAMP update.
DAMPING = 0.7
#: Conjugate-gradient iterations in one LMMSE step.
N_CG_ITERATIONS = 12
#: Initial iterations that fit only each band's variance, under a Gaussian prior.
N_LINEAR_ITERATIONS = 4
#: Damping is stronger in a band whose LMMSE gain is below this fraction of ``m / n``.
LOW_GAIN_FRACTION = 0.3
#: The minimum eigenvalue that truncated conjugate gradients resolve, as a fraction of the
#: mean atom energy. Lower ridge penalties are solved with ``A.ridge``.
MIN_RESOLVED_FRACTION = 0.01
#: The number of iterations without a lower validation error after which VAMP stops.
N_ITER_NO_CHANGE = 5


class AtomBands(NamedTuple):
    """A partition of the atoms into subbands that share a prior and a variance."""

    labels: IntArray  # (n_atoms,)

    @classmethod
    def from_dictionary(cls, measurement_model: MeasurementModel) -> "AtomBands":
        """Return the dictionary's subbands, or a single band if it defines none."""
        single_band = np.zeros(measurement_model.n_atoms, int)
        labels = getattr(measurement_model.dictionary, "_bands", single_band)
        labels = np.where(np.bincount(labels)[labels] < MIN_BAND_SIZE, -1, labels)
        return cls(np.unique(labels, return_inverse=True)[1])

    def compute_means(self, values: FloatArray) -> FloatArray:
        """Return the mean of ``values``, one per atom, in each band: (n_bands,)."""
        return np.bincount(self.labels, values.ravel()) / np.bincount(self.labels)

    def compute_tempered_stds(self, t: FloatArray) -> FloatArray:
        """Return the atoms' standard deviations for the LMMSE step, (n_atoms,).

        The band variances ``t`` are shrunk towards their geometric mean. Errors are not
        white within a band, so exact weights would amplify the leakage between bands.
        """
        geometric_mean = np.exp(np.log(t)[self.labels].mean())
        return np.sqrt(geometric_mean * (t / geometric_mean) ** (2 / 3))[self.labels]

    def compute_posterior(self, r: NDArray, t: FloatArray) -> tuple[NDArray, ...]:
        """Fit each band's prior to ``r``; return the means, variances and probabilities.

        ``r`` has the shape (1, n_atoms), and its noise variances ``t`` (n_bands,).
        """
        half_dof = (1 + is_complex(r)) / 2
        t = t[self.labels]
        bin_centers = np.exp(LOG_BIN_CENTERS)
        n_bins = len(bin_centers)
        bin_width = np.diff(LOG_BIN_CENTERS)[0]
        positions = (
            np.log(compute_squared_magnitudes(r) / t + 1e-9) - LOG_BIN_CENTERS[0]
        ) / bin_width
        bins = self.labels * n_bins + positions.round().clip(0, n_bins - 1).astype(int)
        flat_counts = np.bincount(bins[0], minlength=(self.labels.max() + 1) * n_bins)
        counts = flat_counts.reshape(-1, n_bins)
        gains = COMPONENT_VARIANCES / (1 + COMPONENT_VARIANCES)
        likelihoods = np.exp(-np.outer(1 - gains, bin_centers)) * (1 - gains)[:, None]
        likelihoods = likelihoods**half_dof
        weights = np.tile(1 / (1 + COMPONENT_VARIANCES) ** 0.25, (len(counts), 1))
        for _ in range(40):  # EM on the histogram, with a small pseudo-count for the spike
            weights = weights * (counts / (weights @ likelihoods) @ likelihoods.T) + 1e-9
            weights[:, 0] += 0.002 * counts.sum(axis=1)

        def compute_expectation(values: NDArray) -> FloatArray:
            """Return each atom's posterior mean of one value per component."""
            return ((weights * values) @ likelihoods / (weights @ likelihoods)).ravel()[
                bins
            ]

        mean_gains = compute_expectation(gains)
        gain_variances = (compute_expectation(gains**2) - mean_gains**2).clip(0)
        # Count the lowest-variance Gaussian as inactive, since it is indistinguishable from
        # the spike at zero.
        probabilities = compute_expectation(COMPONENT_VARIANCES > 2)
        return (
            mean_gains * r,
            mean_gains * t + gain_variances * compute_squared_magnitudes(r),
            probabilities,
        )


class VAMPIterate(NamedTuple):
    """The denoiser's posterior, and the resulting message to the LMMSE step."""

    x1: NDArray  # (1, n_atoms), as are ``variances``, ``probabilities`` and ``r2``
    variances: FloatArray
    probabilities: FloatArray
    r2: NDArray
    t2: FloatArray  # (n_bands,)
    noise_variance: float


def make_bandwise_vamp(
    measurement_model: MeasurementModel,
    noise_variance: float | None,
    positive: bool,
    max_iter: int,
    tol: float,
    with_variances: bool,
) -> BatchSolver:
    """Return the solver of each row's posterior. ``noise_variance=None`` is estimated."""
    A = measurement_model.operator
    bands = AtomBands.from_dictionary(measurement_model)
    column_scales: FloatArray | float = 1.0
    if np.ptp(measurement_model.norms) > 0:
        column_scales = 1 / measurement_model.norms
        A = WeightedOperator(A, columns=column_scales)
    atom_energy = cast(float, A._column_energies.mean())

    def solve_row(x: NDArray) -> SolverResult:
        scale = np.abs(x).max() or 1.0
        n_parts = 1 + is_complex(x)
        rounding_tolerance = get_rounding_tolerance(x.dtype)
        x = cast_to_precision(x, float) / scale
        fixed_noise: float | None
        if noise_variance is not None:
            fixed_noise = noise_variance / scale**2
        else:
            residual_noise = spare_noise(A, x, atom_energy)
            fixed_noise = (
                None if residual_noise is None else residual_noise.item() * n_parts
            )
        generate_iterates = partial(
            _generate_iterates,
            A,
            x,
            bands,
            fixed_noise=fixed_noise,
            rounding_tolerance=rounding_tolerance,
            tol=tol,
        )
        n_iter, blend_weight, has_converged = _select_hyperparameters(
            A, x, bands, generate_iterates=generate_iterates, max_iter=max_iter
        )

        full_mask = np.ones(1)
        iterates = generate_iterates(full_mask)
        linear_iterate = next(iterates)
        last_iterate = deque(islice(iterates, n_iter), maxlen=1).pop()
        linear_codes = _compute_lmmse_estimate(
            A, x, bands=bands, iterate=linear_iterate, mask=full_mask
        )
        sparse_codes = _compute_lmmse_estimate(
            A, x, bands=bands, iterate=last_iterate, mask=full_mask
        )
        codes = linear_codes + blend_weight * (sparse_codes - linear_codes)

        part_variance = last_iterate.noise_variance / n_parts
        if noise_variance is None:
            residual_noise = spare_noise(A, x - A.apply(codes), atom_energy)
            if residual_noise:
                part_variance = min(part_variance, residual_noise.item())
        codes = put_back(A, X=x, signals=codes, noise=part_variance, power=atom_energy)
        penalty = n_parts * part_variance / np.median(last_iterate.t2[bands.labels])
        if penalty < MIN_RESOLVED_FRACTION * atom_energy:
            codes = codes + A.ridge(x - A.apply(codes), penalty, N_CG_ITERATIONS)
        codes = (codes.clip(0) if positive else codes) * scale * column_scales
        variances = None
        if with_variances:
            variances = measurement_model.compute_signal_variances(
                last_iterate.variances * (scale * column_scales) ** 2
            )
        return SolverResult(
            codes,
            variances=variances,
            probabilities=last_iterate.probabilities,
            iterations=np.array([n_iter]),
            converged=np.array([has_converged]),
        )

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        rows = measurement_model.prepare_rows(batch.values)[:, None]
        return SolverResult.join(map(solve_row, rows))

    n_atoms = measurement_model.n_atoms
    return BatchSolver(solve_batch, 1e5 * n_atoms, n_atoms)


def _select_hyperparameters(
    A: Operator,
    x: NDArray,
    bands: AtomBands,
    generate_iterates: Callable[[FloatArray], Iterator[VAMPIterate]],
    max_iter: int,
) -> tuple[int, float, bool]:
    """Select the iteration count and the blend weight on held-out measurements.

    Return the count, the weight of VAMP's estimate against the linear one, and whether the
    validation error stopped improving before ``max_iter``.
    """
    is_validation, _ = split_measurements(x)
    train_mask = 1.0 * ~is_validation
    iterates = generate_iterates(train_mask)
    linear_iterate = next(iterates)
    best_error = np.inf
    last_improvement = 0
    for iteration, iterate in enumerate(islice(iterates, max_iter), start=1):
        error = np.abs(x - A.apply(iterate.x1))[is_validation].sum()
        if error < 0.99 * best_error:
            last_improvement = iteration
        if error <= best_error:
            best_error = error
            best_n_iter = iteration
            best_iterate = iterate
        if iteration == last_improvement + N_ITER_NO_CHANGE:
            break
    linear_fit = A.apply(
        _compute_lmmse_estimate(A, x, bands=bands, iterate=linear_iterate, mask=train_mask)
    )
    sparse_fit = A.apply(
        _compute_lmmse_estimate(A, x, bands=bands, iterate=best_iterate, mask=train_mask)
    )
    # Regress the residuals of ``linear_fit`` on ``sparse_fit - linear_fit``, and subtract
    # one standard error from the regression coefficient.
    differences = (sparse_fit - linear_fit)[is_validation]
    residuals = (x - linear_fit)[is_validation]
    standard_error = np.linalg.norm(differences * (residuals - differences))
    correlation = np.vdot(differences, residuals).real - standard_error
    blend_weight = np.clip(
        correlation / (compute_squared_magnitudes(differences).sum() + 1e-300), 0, 1
    )
    return best_n_iter, blend_weight, last_improvement < max_iter


def _generate_iterates(
    A: Operator,
    x: NDArray,
    bands: AtomBands,
    mask: FloatArray,
    *,
    fixed_noise: float | None,
    rounding_tolerance: float,
    tol: float,
) -> Iterator[VAMPIterate]:
    """Yield the fitted Gaussian prior and then each VAMP iterate, until convergence.

    Only measurements where ``mask`` is 1 are used. The noise variance is estimated if
    ``fixed_noise`` is ``None``. The first item has an empty posterior.
    """
    rng = make_probe_rng()
    m, n = A.shape
    labels = bands.labels
    r2 = 0 * A.apply_adjoint(x)
    x1 = r2
    code_probe = _draw_unit_probe(r2, rng)
    noise_probe = _draw_unit_probe(x, rng)
    energy = compute_row_energies(x).item() + 1e-200
    band_sizes = np.bincount(labels)
    min_noise = (10 * rounding_tolerance) ** 2 * energy / m
    noise_variance = (
        1e-2 * np.median(compute_squared_magnitudes(x))
        if fixed_noise is None
        else fixed_noise
    )
    noise_variance = max(noise_variance, min_noise)
    # Initialize ``t2`` with equal energy per band, as in the octaves of natural images.
    t2 = energy / (len(band_sizes) * band_sizes * A._column_energies.mean())
    for iteration in itertools.count(1 - N_LINEAR_ITERATIONS):
        operator = WeightedOperator(A, mask, bands.compute_tempered_stds(t2))
        stds = np.sqrt(t2)[labels]
        # ``rows[0]`` is the measured residual; ``rows[1]`` is a residual simulated from the
        # model.
        rows = np.vstack(
            [
                x - A.apply(r2),
                A.apply(stds * code_probe) + noise_variance**0.5 * noise_probe,
            ]
        )
        rows = rows * mask
        solutions = operator.ridge(rows, noise_variance, N_CG_ITERATIONS)
        update, simulated_update = solutions * operator.columns / stds
        if fixed_noise is None:
            residual_energy, simulated_energy = (
                compute_row_energies(rows - operator.apply(solutions)) + 1e-300
            )
            noise_ratio = np.clip(residual_energy / simulated_energy, 0.1, 10)
            noise_variance = max(noise_variance * noise_ratio, min_noise)
        gains = bands.compute_means((simulated_update * code_probe.conj()).real).clip(1e-4)
        update_powers = bands.compute_means(compute_squared_magnitudes(update)) + 1e-12
        simulated_powers = (
            bands.compute_means(compute_squared_magnitudes(simulated_update)) + 1e-12
        )
        power_ratios = update_powers / simulated_powers
        if iteration < 1:
            t2 = t2 * power_ratios.clip(1e-2, 1e2)
            if iteration == 0:
                empty = np.empty(0)
                yield VAMPIterate(
                    empty,
                    variances=empty,
                    probabilities=empty,
                    r2=r2,
                    t2=t2,
                    noise_variance=noise_variance,
                )
            continue
        r1 = r2 + update * stds / gains[labels]
        error_powers = bands.compute_means(
            compute_squared_magnitudes(simulated_update / gains[labels] - code_probe)
        )
        t1 = t2 * power_ratios * error_powers.clip(1e-9)
        previous_x1 = x1
        x1, variances, probabilities = bands.compute_posterior(r1, t1)
        alpha = (bands.compute_means(variances) / t1).clip(1e-9, MAX_DIVERGENCE)
        # Reduce ``damping`` in low-gain bands, whose large values are leakage from other
        # bands.
        low_gain = LOW_GAIN_FRACTION * min(1, m / n)
        damping = DAMPING * np.minimum(1, gains / low_gain) ** 2
        r2 = r2 + damping[labels] * (x1 + (alpha / (1 - alpha))[labels] * (x1 - r1) - r2)
        t2 = t2 ** (1 - damping) * (t1 * alpha / (1 - alpha)) ** damping
        yield VAMPIterate(
            x1,
            variances,
            probabilities=probabilities,
            r2=r2,
            t2=t2,
            noise_variance=noise_variance,
        )
        threshold = (
            tol**2 * compute_row_energies(x1).item()
            + CONVERGENCE_FRACTION * variances.sum()
        )
        if compute_row_energies(x1 - previous_x1).item() <= threshold:
            return


def _compute_lmmse_estimate(
    A: Operator, x: NDArray, bands: AtomBands, iterate: VAMPIterate, mask: FloatArray
) -> NDArray:
    """Return ``x2`` for ``iterate``, which fits ``x`` even under a wrong prior."""
    operator = WeightedOperator(A, mask, bands.compute_tempered_stds(iterate.t2))
    residual = (x - A.apply(iterate.r2)) * mask
    update = operator.ridge(residual, iterate.noise_variance, 4 * N_CG_ITERATIONS)
    return iterate.r2 + operator.columns * update


def _draw_unit_probe(template: NDArray, rng: np.random.Generator) -> NDArray:
    """Return random signs shaped like ``template``, or powers of 1j if it is complex."""
    exponents = rng.integers(4 if is_complex(template) else 2, size=template.shape)
    return 1j**exponents if is_complex(template) else 1.0 - 2 * exponents
