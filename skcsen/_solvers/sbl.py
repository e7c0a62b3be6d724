"""Sparse Bayesian learning (Tipping, 2001), with MCMC sampling of the support.

The model is ``x = A @ c + noise`` with ``c[j] ~ N(0, powers[j])``. A greedy search for the
support of maximum marginal likelihood initializes each chain. The scale-invariant prior is
described in :mod:`skcsen._kernels.supports`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_row_energies, compute_squared_magnitudes, is_complex
from skcsen._base.rows import RARE_ATOM_PROBABILITY, BatchSolver, MeasurementBatch
from skcsen._base.types import FloatArray, IntArray
from skcsen._kernels.powers import ActiveSetModel, maximize_evidence
from skcsen._kernels.supports import (
    POWER_PRIOR_SHAPE,
    ChainSamples,
    RandomVariates,
    RotatedAtoms,
    sample_supports,
    search_supports,
)
from skcsen._solvers.basis import RotatedRows, SingularBasis
from skcsen._solvers.gaussian import GaussianFit
from skcsen._solvers.pursuit import make_omp_solver, make_stopping_criterion
from skcsen._solvers.review import Review
from skcsen.operators._sensing import MeasurementModel

#: The possible noise and background variances, as fractions of a row's power.
VARIANCE_GRID = np.r_[2 * 0.6 ** np.arange(61), 0]
#: The relative noise variance in each sweep of evidence maximization. The gradual decrease
#: avoids most local maxima.
ANNEALING_SCHEDULE = np.geomspace(1e-1, 1e-5, 12)
#: The approximate multiplication budget of one row's Markov chain, and the bounds on its
#: sweep count.
CHAIN_COST = 1e8
MIN_SWEEPS = 16
MAX_SWEEPS = 64
#: A row with ``contrasts > HIGH_CONTRAST`` is limited to ``HIGH_CONTRAST_SWEEPS`` sweeps.
HIGH_CONTRAST = 300
HIGH_CONTRAST_SWEEPS = 24
#: Maximum multiplications of one greedy search, which take about a second.
MAX_SEARCH_COST = 2e9


class SupportSearchResult(NamedTuple):
    """The support of highest evidence that the search found for each row."""

    evidence: FloatArray  # (n_rows,): the log marginal likelihood with that support
    supports: IntArray  # (n_rows, max_atoms): atom indices, padded with -1
    levels: FloatArray  # (n_rows, 2): the noise and background variances
    contrasts: FloatArray  # (n_rows,): typical active-atom power, relative to ``levels``


class _SearchStart(NamedTuple):
    """The initialization of one greedy search."""

    level_fractions: FloatArray  # (n_rows, 2): the proportions of noise and background
    energies: FloatArray  # (n_rows, n_atoms or 0): atoms are added by decreasing energy
    min_noise: FloatArray  # (n_rows,)
    log_prior_penalty: IntArray | int  # subtracted from the evidence, in nats


class SparseBayes:
    """Support search and posterior sampling for rows in the coordinates of ``basis``.

    ``nominal_noise`` is the expected noise variance. It is exact if ``is_fixed``, and a
    lower bound if ``is_lower_bound``.
    """

    def __init__(
        self,
        basis: SingularBasis,
        nominal_noise: float,
        is_fixed: bool,
        is_lower_bound: bool,
    ) -> None:
        self.basis = basis
        self.nominal_noise = nominal_noise
        self.is_fixed = is_fixed
        self.is_lower_bound = is_lower_bound
        n, m = basis.atoms.shape
        squared_atoms = compute_squared_magnitudes(basis.atoms)
        self.energies = squared_atoms.sum(axis=1)
        # The prior expects about ``min(m, n) / 4`` active atoms, well below the recovery
        # limit.
        activation_penalty = 4 * max(1.0, n / m)
        self.atoms = RotatedAtoms(
            basis.atoms,
            squared_atoms,
            self.energies,
            basis.spectrum,
            activation_penalty,
            VARIANCE_GRID,
        )
        # The maximum support size.
        self.most = max(1, min(n, m - 1 - m // 10, int(MAX_SEARCH_COST / (n * m))))

    def estimate_atom_powers(self, rows: RotatedRows, white_fit: GaussianFit) -> FloatArray:
        """Return maximum-likelihood atom powers, (n_rows, n_atoms), by annealed ascent.

        ``white_fit``, the fit of a white Gaussian code, sets the annealed noise's spectrum.
        """
        atoms = self.basis.atoms
        n, m = atoms.shape
        spectra = white_fit.noise[:, None] + white_fit.scales[:, None] * self.basis.spectrum
        powers = np.ones((len(spectra), n))
        workspace = np.empty(m, atoms.dtype)
        nonzero_rows = np.flatnonzero(rows.powers)
        chunk_size = max(1, 2**20 // (m * max(m, n)))
        boundaries = range(chunk_size, len(nonzero_rows), chunk_size)
        for chunk in np.split(nonzero_rows, boundaries):
            chunk_powers = powers[chunk]
            chunk_rows = rows.take(chunk)
            nominal_variances = chunk_rows.convert_to_relative_variance(self.nominal_noise)
            for noise_fraction in ANNEALING_SCHEDULE:
                covariances = (atoms.T.conj() * chunk_powers[:, None]) @ atoms
                noise = noise_fraction * spectra[chunk] + nominal_variances[:, None]
                np.einsum("rii->ri", covariances)[:] += noise
                precisions = np.linalg.inv(covariances)
                maximize_evidence(
                    rows.values[chunk], atoms, precisions, chunk_powers, workspace
                )
            powers[chunk] = chunk_powers
        return powers

    def compute_omp_codes(self, rows: RotatedRows) -> NDArray:
        """Return OMP codes, (n_rows, n_atoms), as an inexpensive alternative estimate."""
        if not len(rows.values):
            return np.zeros((0, len(self.energies)))
        return self._omp_solver.solve(MeasurementBatch(rows.values)).codes

    @cached_property
    def _omp_solver(self) -> BatchSolver:
        measurement_model = MeasurementModel.from_operators(self.basis.atoms.T, None)
        dtype = np.dtype(float)
        criterion = make_stopping_criterion(measurement_model, dtype, positive=False)
        batch_solver = make_omp_solver(measurement_model, criterion, dtype)
        return Review(measurement_model).after(batch_solver, criterion, ["codes"])

    def search(
        self,
        rows: RotatedRows,
        white_fit: GaussianFit,
        initial_powers: Sequence[FloatArray] = (),
    ) -> SupportSearchResult:
        """Return each row's best support over several greedy searches.

        They start from the empty support, from OMP's, and from each of ``initial_powers``.
        """
        n_rows, m = rows.values.shape
        n = len(self.energies)
        white_levels = np.column_stack([white_fit.noise, white_fit.scales])
        starts = self._make_search_starts(rows, white_levels, initial_powers)
        best = SupportSearchResult(
            evidence=np.full(n_rows, -np.inf),
            supports=np.full((n_rows, self.most), -1),
            levels=white_levels,
            contrasts=np.zeros(n_rows),
        )
        model = ActiveSetModel.allocate_arrays(self.most, n, m, rows.values.dtype)
        for start in starts:
            order = np.argsort(-start.energies, axis=1, kind="stable")
            is_active = np.take_along_axis(start.energies, order, axis=1) > 0
            initial_supports = np.hstack(
                [np.where(is_active, order, -1), np.full((n_rows, 1), -1)]
            )
            fractions = start.level_fractions
            noise_spectra = fractions[:, :1] + fractions[:, 1:] * self.basis.spectrum
            evidence = np.empty(n_rows)
            supports = np.full_like(best.supports, -1)
            total_levels, contrasts = np.ones((2, n_rows))
            search_supports(
                rows.values,
                self.atoms,
                noise_spectra,
                start.min_noise,
                initial_supports,
                model,
                evidence,
                supports,
                total_levels,
                contrasts,
            )
            candidate = SupportSearchResult(
                evidence=evidence - start.log_prior_penalty,
                supports=supports,
                levels=total_levels[:, None] * fractions,
                contrasts=contrasts,
            )
            is_better = candidate.evidence > best.evidence
            for best_field, candidate_field in zip(best, candidate, strict=True):
                best_field[is_better] = candidate_field[is_better]
        return best

    def _make_search_starts(
        self,
        rows: RotatedRows,
        white_levels: FloatArray,
        initial_powers: Sequence[FloatArray],
    ) -> list[_SearchStart]:
        """Return the initializations that :meth:`search` compares."""
        n_rows = len(rows.values)
        noise_only = np.tile([1.0, 0.0], (n_rows, 1))
        no_atoms = np.zeros((n_rows, 0))
        nominal_variances = rows.convert_to_relative_variance(self.nominal_noise)
        # A background variance on all atoms whitens the measurements, which reduces atom
        # coherence up to a limit set by the noise. Penalize its evidence by 2 nats.
        white_fractions = white_levels / white_levels.sum(axis=1, keepdims=True)
        background_penalties = 2 * (white_fractions[:, 1] > 0)
        starts = [
            _SearchStart(noise_only, no_atoms, nominal_variances, 0),
            _SearchStart(
                white_fractions, no_atoms, nominal_variances, background_penalties
            ),
        ]
        initial_energies = [
            powers * self.energies
            for powers in [
                compute_squared_magnitudes(self.compute_omp_codes(rows)),
                *initial_powers,
            ]
        ]
        for energies in initial_energies:
            starts.append(_SearchStart(noise_only, energies, nominal_variances, 0))
        if self.nominal_noise and not self.is_lower_bound:
            # Penalize the evidence by 8 nats for allowing noise below ``nominal_noise``.
            rounding_variances = rows.convert_to_relative_variance(0)
            for energies in initial_energies:
                starts.append(_SearchStart(noise_only, energies, rounding_variances, 8))
        return starts

    def sample(self, rows: RotatedRows, start: SupportSearchResult) -> tuple[NDArray, ...]:
        """Run each row's chain from ``start``; stack its :func:`_summarize_chain` results.

        The results refer to the coefficients of ``basis`` and to rows of unit power.
        """
        n_rows, m = rows.values.shape
        n = len(self.energies)
        nominal_variances = rows.convert_to_relative_variance(self.nominal_noise)
        noise_grids = VARIANCE_GRID + rows.convert_to_relative_variance(0)[:, None]
        grid_weights = np.select(
            [VARIANCE_GRID > 0.3, VARIANCE_GRID > 1e-6], [0.003, 0.03], 0.003
        )
        noise_weights = np.tile(grid_weights, (n_rows, 1))
        grid_indices = (
            _find_grid_indices(nominal_variances)
            if self.nominal_noise
            else len(VARIANCE_GRID) - 1
        )
        nominal_index = (np.arange(n_rows), grid_indices)
        noise_grids[nominal_index] = nominal_variances
        noise_weights[nominal_index] = 3.0 if self.nominal_noise else 0.05
        # Clip ``noise_grids`` at half the nominal variance unless ``start.levels`` is
        # already lower, since low-probability codes can overfit quantized values.
        has_nominal_noise = start.levels[:, :1] > nominal_variances[:, None] / 2
        noise_grids = np.maximum(
            noise_grids, has_nominal_noise * nominal_variances[:, None] / 2
        )
        if self.is_fixed:
            noise_grids[:] = nominal_variances[:, None]
        noise_log_priors = np.log(noise_weights)
        background_log_prior = np.log(
            np.select([VARIANCE_GRID > 0.4, VARIANCE_GRID > 0], [0.005, 3e-4], 1.0)
        )
        initial_grid_indices = _find_grid_indices(start.levels)

        draws = self._draws
        dtype = rows.values.dtype
        max_sweeps = len(draws.normals)
        model = ActiveSetModel.allocate_arrays(self.most, n, m, dtype)
        probabilities, gains, conditional_variances = np.empty((3, max_sweeps, n))
        correlations = np.empty((max_sweeps, n), dtype)
        backgrounds, noise = np.empty((2, max_sweeps, 1))
        chain = ChainSamples(
            probabilities, gains, conditional_variances, correlations, backgrounds, noise
        )
        summaries = []
        for row, x in enumerate(rows.values):
            # Limit ``n_sweeps`` for high-contrast rows, whose posterior is concentrated on
            # few supports.
            n_sweeps = max_sweeps
            if start.contrasts[row] > HIGH_CONTRAST:
                n_sweeps = min(max_sweeps, HIGH_CONTRAST_SWEEPS)
            sample_supports(
                x,
                self.atoms,
                (noise_grids[row], noise_log_priors[row], background_log_prior),
                start.supports[row],
                initial_grid_indices[row],
                RandomVariates(*(array[:n_sweeps] for array in draws)),
                model,
                chain,
            )
            n_burn_in = n_sweeps // 4
            samples = ChainSamples(*(array[n_burn_in:n_sweeps] for array in chain))
            summaries.append(_summarize_chain(samples))
        return tuple(map(np.array, zip(*summaries, strict=True)))

    @cached_property
    def _draws(self) -> RandomVariates:
        """The random numbers of all sweeps, which every row's chain reuses."""
        n, m = self.basis.atoms.shape
        rng = np.random.default_rng(0)
        n_sweeps = int(np.clip(CHAIN_COST / (n * m * (5 + m / 4)), MIN_SWEEPS, MAX_SWEEPS))
        gammas = rng.gamma(
            [[POWER_PRIOR_SHAPE], [POWER_PRIOR_SHAPE + self.basis.half_dof]],
            size=(n_sweeps, 2, n),
        )
        normals = rng.standard_normal((n_sweeps, n, 2)) @ [1, 1j]
        # The maximum (noise, background) grid step of each Metropolis proposal. The first
        # two proposals are defined in ``sample_supports``.
        max_steps = np.array([[0, 0], [0, 0], [2, 0], [0, 2], [6, 6], [31, 0], [0, 31]])
        steps = rng.integers(-max_steps, max_steps + 1, (n_sweeps, *max_steps.shape))
        return RandomVariates(
            gammas,
            normals / np.sqrt(2) if is_complex(self.basis.atoms) else normals.real.copy(),
            rng.random((n_sweeps, 2, n)),
            steps,
            rng.exponential(size=steps.shape[:2]),
        )


def _summarize_chain(chain: ChainSamples) -> tuple[NDArray, ...]:
    """Return the estimate, variances, probabilities, variances if active, and mean noise.

    The estimate minimizes the expected log squared error, by iteratively reweighted
    averaging. Unlike the mean, it is not degraded by a few improbable supports.
    """
    p, active_gains, unit_gain_variances, correlations, inactive_gains, noise = chain
    gains = inactive_gains + p * (active_gains - inactive_gains)
    sweep_means = gains * correlations
    squared_gaps = compute_squared_magnitudes(
        correlations * (active_gains - inactive_gains)
    )
    sweep_variances = gains * unit_gain_variances + p * (1 - p) * squared_gaps
    estimate = sweep_means.mean(axis=0)
    total_variances = sweep_variances.sum(axis=1)
    for _ in range(8):
        squared_errors = compute_row_energies(sweep_means - estimate) + total_variances
        weights = 1 / (squared_errors + 1e-300)
        estimate = weights @ sweep_means / weights.sum()
    variances = (sweep_variances + compute_squared_magnitudes(sweep_means - estimate)).mean(
        axis=0
    )
    probabilities = p.mean(axis=0)
    active_errors = active_gains * unit_gain_variances + compute_squared_magnitudes(
        active_gains * correlations - estimate
    )
    active_variances = (p * active_errors).mean(axis=0) / probabilities.clip(
        RARE_ATOM_PROBABILITY
    )
    return estimate, variances, probabilities, active_variances, noise.mean()


def _find_grid_indices(variances: FloatArray) -> IntArray:
    """Return the indices of the nearest values in ``VARIANCE_GRID``, on a log scale."""
    boundaries = np.sqrt(VARIANCE_GRID[1:] * VARIANCE_GRID[:-1] + 1e-28)
    return np.searchsorted(-boundaries, -variances)
