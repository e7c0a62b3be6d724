"""The posterior that assumes no scale: sparse or Gaussian, as the evidence says."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import fft
from scipy.special import softmax

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.saving import SavedRecord
from skcsen._solvers.basis import MIN_RELATIVE_NOISE, RotatedRows, SingularBasis
from skcsen._solvers.codes import compute_dense_codes
from skcsen._solvers.gaussian import GaussianFit, ScaledGaussian
from skcsen._solvers.sbl import SparseBayes, SupportSearchResult
from skcsen.operators._noise import NoiseModel

#: The white share of each Gaussian's covariance. The last is that of the pseudo-inverse.
WHITENESS = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 0.05, 0.25, 1.0)
#: A prior with less of a row's weight than this is not evaluated.
MIN_WEIGHT = 0.01


class Habits(SavedRecord, kind="habits"):
    """What training rows say of a problem, apart from the size of any one row."""

    #: (rank, n_atoms): ``factor' factor`` has the shape of the codes' second moment.
    factor: np.ndarray
    #: How often each Gaussian, and last the sparse prior, explains a row.
    weights: np.ndarray
    #: The variance of one entry's noise under the Gaussians, and the mean power of an
    #: entry.
    noise: float = 0.0
    power: float = 0.0
    rounding: float = 0.0  # the variance of rounding to a lattice
    #: Whether large coefficients fade into the residual with no gap, as an image's do.
    is_fading: bool = False
    is_smooth: bool = False  # whether smooth signals fill out the training signals
    #: A code that all rows share, its measurement, and the variances of its signal.
    baseline: Any = None
    centre: Any = None
    variances: Any = 0.0


class ScaleFree:
    """Averages the sparse posterior and the Gaussian ones."""

    def __init__(self, basis: SingularBasis, noise: NoiseModel, habits: Habits) -> None:
        self.basis, self.sensing, self.noise, self.habits = (
            basis,
            basis.sensing,
            noise,
            habits,
        )
        usual, self.is_fixed = (
            self.sensing.convert_noise_variance(noise.variance),
            noise.is_fixed,
        )
        self.sparse = SparseBayes(
            basis,
            usual or habits.rounding,
            noise.is_fixed,
            noise.is_fixed or habits.rounding > 0,
        )
        self.gaussian: Callable[[int], ScaledGaussian] = cache(
            lambda k: ScaledGaussian(basis, self.factor, WHITENESS[k])
        )

    @cached_property
    def factor(self) -> np.ndarray:
        """The axes of the Gaussians, in the basis's coefficients."""
        factor = cast_to_precision(self.habits.factor, float)
        if self.habits.is_smooth:
            # Those of a random walk: cosines, each over its frequency.
            n = self.sensing.n_features
            cosines = fft.idct(np.eye(min(n, 128), n), norm="ortho")
            smooth = compute_dense_codes(
                self.sensing, cosines / np.arange(1, len(cosines) + 1)[:, None]
            )
            smooth = smooth / self.basis.scales
            weight = 0.3 * np.linalg.norm(factor) / (np.linalg.norm(smooth) or 1) or 1
            factor = np.vstack([factor, weight * smooth])
        return factor

    @property
    def cost(self) -> float:
        """The multiplications in a row, roughly."""
        return 8.0 * self.basis.atoms.size * (400 + self.sparse.most)

    def transform(self, X: np.ndarray) -> RotatedRows:
        """Return the caller's measurements, less their centre, in the basis."""
        centre = self.habits.centre
        X = X if centre is None else X - cast_to_precision(centre, X.dtype)
        return self.basis.transform(X, self.sparse.nominal_noise)

    def fit(self, rows: RotatedRows, k: int = len(WHITENESS) - 1) -> GaussianFit:
        """Return how one of the Gaussians explains rows; by default, the white one."""
        # Noise could stand in for a white share between two that are tried.
        slack = (6 + 0.15 * self.basis.half_dof * rows.values.shape[1]) * (WHITENESS[k] < 1)
        # In a square system, a row shows noise by chance more often than it has any.
        slack += 5 * (len(self.basis.scales) == rows.values.shape[1])
        return self.gaussian(k).fit(
            rows, self.habits.noise, 30 if self.is_fixed else 3 + slack
        )

    def dense_evidence(self, rows: RotatedRows) -> np.ndarray:
        """Return each row's evidence under the Gaussian that suits it best."""
        return np.max([self.fit(rows, k).evidence for k in range(len(WHITENESS))], axis=0)

    def ridge(self, rows: RotatedRows) -> SolverResult:
        """Return the signals and variances under white codes, which assume nothing."""
        means, variances = self.gaussian(len(WHITENESS) - 1).compute_posterior(
            rows, self.fit(rows)
        )
        scales, sensing = np.sqrt(rows.powers)[:, None] * self.basis.scales, self.sensing
        codes = means * scales + (
            0 if self.habits.baseline is None else self.habits.baseline
        )
        return SolverResult(
            codes,
            sensing.compute_signals(codes),
            sensing.compute_signal_variances(variances * scales**2),
        )

    def weigh(
        self,
        rows: RotatedRows,
        searched: Any = slice(None),
        guesses: Sequence[np.ndarray] = (),
    ) -> tuple[np.ndarray, list[GaussianFit], SupportSearchResult]:
        """Return each prior's evidence, (n_rows, n_priors), and the fits behind it.

        The sparse prior has none for rows that are not ``searched``. ``guesses`` are the
        powers of those that are.
        """
        fits = [self.fit(rows, k) for k in range(len(WHITENESS))]
        white = GaussianFit(*(values[searched] for values in fits[-1]))
        start = self.sparse.search(rows.take(searched), white, guesses)
        evidence = np.column_stack([fit.evidence for fit in [*fits, fits[-1]]])
        evidence[:, -1] = -np.inf
        # One support is only a part of the evidence: each atom has rivals, and very many
        # supports together explain a row almost as white codes do.
        n, m = self.basis.atoms.shape
        own = start.evidence + 1.5 + 0.75 * (start.supports >= 0).sum(axis=1)
        # A support that explains far less than no atom at all is no place to start from.
        is_poor = own < white.evidence - 1.5
        # What a row determines is taken for noise only on good evidence, which very few
        # measurements cannot give.
        doubt = 40 / m**2
        if m == n and not self.sparse.nominal_noise:
            # It takes far more if training pairs had no noise, or training rows were dense.
            is_clean = len(self.habits.factor) or self.habits.weights[-1] < 0.4
            doubt += 4 + self.basis.half_dof * m * bool(is_clean)
        evidence[searched, -1] = np.logaddexp(own, white.evidence - 1.5) - doubt
        start.supports[is_poor] = -1
        start.levels[is_poor] = np.column_stack([white.noise, white.scales])[is_poor]
        return evidence, fits, start

    def solve(
        self,
        rows: RotatedRows,
        wanted: Collection[str],
        searched: np.ndarray | None = None,
        guesses: Sequence[np.ndarray] = (),
    ) -> SolverResult:
        """Return the posterior, in the caller's units."""
        n_rows, n, habits = len(rows.values), len(self.basis.scales), self.habits
        searched = np.arange(n_rows) if searched is None else searched
        is_live = (
            rows.powers[searched] > 0
        )  # where there is not even noise, there is no atom
        searched, guesses = searched[is_live], [powers[is_live] for powers in guesses]
        evidence, fits, start = self.weigh(rows, searched, guesses)
        weights = (softmax(evidence + np.log(habits.weights), axis=1) - MIN_WEIGHT).clip(0)
        weights /= weights.sum(axis=1, keepdims=True)

        parts, (p, if_active) = [], np.zeros((2, n_rows, n))
        for k in np.flatnonzero(weights[:, :-1].any(axis=0)).tolist():
            used = np.flatnonzero(weights[:, k])
            fit = GaussianFit(*(values[used] for values in fits[k]))
            parts.append(
                (
                    used,
                    weights[used, k],
                    *self.gaussian(k).compute_posterior(rows.take(used), fit),
                    fit.noise,
                )
            )
        needs_all = bool({"probabilities", "supports"} & set(wanted))
        if (is_used := (weights[searched, -1] > 0) | needs_all).any():
            used, start = (
                searched[is_used],
                SupportSearchResult(*(values[is_used] for values in start)),
            )
            means, variances, p[used], errors, noise = self.sparse.sample(
                rows.take(used), start
            )
            if_active[used] = weights[used, -1:] * errors
            parts.append((used, weights[used, -1], means, variances, noise))

        codes, spreads, noise = (
            np.zeros((n_rows, n), rows.values.dtype),
            np.zeros((n_rows, n)),
            np.zeros(n_rows),
        )
        # As within the chain, the estimate leans to the likeliest answer.
        totals = (weights**3).sum(axis=1)
        for used, shares, means, _, level in parts:
            codes[used] += (shares**3 / totals[used])[:, None] * means
            noise[used] += shares * level
        for used, shares, means, variances, _ in parts:
            spreads[used] += shares[:, None] * (
                variances + compute_squared_magnitudes(means - codes[used])
            )
        spreads *= rows.powers[:, None]
        # A row says nothing of an atom that is not sensed, not even by being quiet.
        is_unseen = self.sparse.energies == 0
        spreads[:, is_unseen] = spreads[:, is_unseen].clip(habits.power)
        codes *= (np.sqrt(rows.powers) * ~rows.is_zero)[:, None] * self.basis.scales
        codes = codes if habits.baseline is None else codes + habits.baseline
        variances = (
            self.sensing.compute_signal_variances(spreads * self.basis.scales**2)
            + habits.variances
        )
        noise *= rows.powers * (1 + self.sensing.coordinates.is_split)
        if_active *= rows.powers[:, None]
        if_active[:, is_unseen] = (
            spreads[:, is_unseen] * self.sparse.atoms.activation_penalty
        )
        if_active *= self.basis.scales**2
        is_empty = np.column_stack([fit.scales < fit.noise / 4 for fit in fits])
        p *= 1 - (weights[:, :-1] * is_empty).sum(axis=1, keepdims=True).clip(max=1)
        p[rows.is_zero] = 0
        return SolverResult(
            codes,
            self.sensing.compute_signals(codes),
            variances,
            p,
            noise=noise,
            active_variances=if_active,
        )

    def complete(self, X: np.ndarray, found: SolverResult) -> SolverResult:
        """Add the residual of codes that fade into it, as that is more of the signal.

        Unmeasured directions hold as much again, unseen. What the codes put there is
        trusted only as far as it stands out from that.
        """
        basis, habits = self.basis, self.habits
        if not habits.is_fading or habits.baseline is not None or found.codes is None:
            return found
        rows = self.transform(X)
        scales = np.sqrt(rows.powers + rows.is_zero)[:, None] * basis.scales
        values, codes = rows.values * ~rows.is_zero[:, None], found.codes / scales
        fitted = codes @ basis.atoms
        left = (
            compute_squared_magnitudes(values - fitted).mean(axis=1, keepdims=True)
            + MIN_RELATIVE_NOISE
        )
        inverses = 1 / (
            basis.spectrum
            + np.maximum(
                0.01,
                (
                    rows.convert_to_relative_variance(habits.noise)[:, None]
                    - MIN_RELATIVE_NOISE
                )
                / left,
            )
        )
        seen, rest = (
            (part * inverses) @ basis.atoms.conj().T for part in (fitted, values - fitted)
        )
        energies, doubt = compute_row_energies(codes - seen)[:, None], left * codes.shape[1]
        codes = (codes + rest - (codes - seen) * doubt / (energies + doubt)) * scales
        found = found._replace(codes=codes, signals=self.sensing.compute_signals(codes))
        if found.variances is None:
            return found
        return found._replace(
            variances=np.maximum(
                found.variances, self.sensing.compute_signal_variances(left * scales**2)
            )
        )

    def make_batch_solver(self, wanted: Collection[str]) -> BatchSolver:
        """Return the algorithm whose search is led by the powers of greatest likelihood."""

        def solve(batch: MeasurementBatch) -> SolverResult:
            rows = self.transform(batch.values)
            found = self.solve(
                rows, wanted, None, [self.sparse.estimate_atom_powers(rows, self.fit(rows))]
            )
            return self.complete(batch.values, found)

        n, m = self.basis.atoms.shape
        return BatchSolver(solve, self.cost + 50.0 * m * m * n, n)
