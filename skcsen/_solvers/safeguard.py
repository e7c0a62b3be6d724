"""Check a learned solver's rows against the posterior that assumes no scale.

Most rows pass a few cheap tests, and stay as they are. The others are solved again. The new
answer takes the place of one that it rules out, and of any for a row unlike those of
training. Otherwise it widens the error bars, by as much as held-out rows needed.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from skcsen._base.arrays import (
    cast_to_precision,
    compute_rms,
    compute_row_energies,
    compute_squared_magnitudes,
)
from skcsen._base.holdout import compute_log_errors, has_lower_loss
from skcsen._base.missing import group_by_pattern
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult, solve_rows
from skcsen._base.saving import SavedRecord
from skcsen._solvers.basis import RotatedRows, SingularBasis
from skcsen._solvers.gaussian import find_nearest_noise_index
from skcsen._solvers.scale_free import ScaleFree

#: A row is unexplained with this many times the usual noise, beside this share of its
#: power.
MAX_NOISE, SLACK = 4.0, 1e-7
#: That share for a closed form, which always allows for a little noise.
CLOSED_SLACK = 1e-3
#: An answer is ruled out if its squared distance is this many times the posterior variance.
MAX_DISTANCE = 3.0
#: An answer is exact if its variance is below this share of its energy.
EXACT = 1e-6
#: A row is unlike those of training if white codes explain it better by this many nats.
MAX_LEAD = 6.0
#: The weight of the second answer in the error bars of a row that is unexplained.
LEAST_CAUTION = 0.1
#: The weights that held-out rows choose from.
CAUTIONS = (0.03, 0.1, 0.25, 0.5, 1.0)
#: The fall in the log error, about half a decibel, for which all rows are solved twice.
WORTH_TIME = 0.12
#: Message passing that has not settled by now is unlikely to beat the second answer.
ENOUGH_ITERATIONS = 50


class Trust(SavedRecord, kind="trust"):
    """How far a learned solver is believed."""

    #: The power of a measurement's entries without noise, at least and at most.
    quietest: float = 0.0
    max_energy: float = np.inf
    #: The weight of the second answer in the error bars of a row that nothing vouches for,
    #: and in its estimate. With no caution, such rows are not solved again.
    caution: float = 0.0
    blend: float = 0.0
    #: Whether the solver, which then always finds variances, has a prior with structure.
    is_informed: bool = False


class Doubts(NamedTuple):
    """Some rows of a batch, and their second answer."""

    rows: np.ndarray
    answer: SolverResult
    is_searched: np.ndarray  # or only the Gaussians were tried
    is_lost: np.ndarray  # whether the first answer counts for nothing


class Safeguard:
    """Checks a solver whose noise is ``usual``, in the variance of one measurement."""

    def __init__(self, free: ScaleFree, trust: Trust, usual: float, positive: bool = False):
        self.free, self.trust, self.nominal_noise, self.positive = (
            free,
            trust,
            usual,
            positive,
        )

    def guard(self, plan: BatchSolver, wanted: Collection[str]) -> BatchSolver:
        """Return a plan, which finds signals, with its rows checked."""

        def solve(batch: MeasurementBatch) -> SolverResult:
            found, X = plan.solve(batch), batch.values
            if batch.missing is None or not plan.supports_missing:
                found = self._check(X, found, wanted)
            else:
                X = np.where(batch.missing, self._expected(found.signals, X.dtype), X)
                found = self._check_partly(X, batch.missing, found, wanted)
            return found if self.positive else self.free.complete(X, found)

        return plan._replace(
            solve=solve, cost=plan.cost + bool(self.trust.caution) * self.free.cost
        )

    def _check(
        self, X: np.ndarray, found: SolverResult, wanted: Collection[str]
    ) -> SolverResult:
        doubts = self._second(X, found, wanted)
        return self._merge(found, doubts) if doubts else found

    def _expected(self, signals: np.ndarray, dtype: np.dtype) -> np.ndarray:
        offset = self.free.noise.offset
        clean = signals @ self.free.sensing.matrix.T
        return cast_to_precision(clean if offset is None else clean + offset, dtype)

    def _check_partly(
        self,
        X: np.ndarray,
        missing: np.ndarray,
        found: SolverResult,
        wanted: Collection[str],
    ) -> SolverResult:
        """Check rows whose gaps hold what the first answer expects.

        Those serve for the cheap tests. A second answer needs the basis of what remains.
        """
        free, parts = self.free, []
        is_chosen = self._screen(free.transform(X), X, found)[0]
        if not len(chosen := np.flatnonzero(is_chosen)):
            return found
        for rows, pattern in group_by_pattern(missing[chosen]):
            basis, rows = (
                SingularBasis(free.sensing.drop_measurements(pattern)),
                chosen[rows],
            )
            own = ScaleFree(basis, free.noise, free.habits)
            check = Safeguard(own, self.trust, self.nominal_noise, self.positive)
            if doubts := check._second(X[rows], found.take(rows), wanted):
                parts.append(doubts._replace(rows=rows[doubts.rows]))
        if not parts:
            return found
        rows, is_searched, is_lost = (
            np.concatenate([own[k] for own in parts]) for k in (0, 2, 3)
        )
        answer = SolverResult.join(own.answer for own in parts)
        return self._merge(found, Doubts(rows, answer, is_searched, is_lost))

    def calibrate(
        self,
        plan: BatchSolver,
        X: np.ndarray,
        y: np.ndarray,
        is_cheap: bool,
        is_preferred: bool,
    ) -> Trust:
        """Return the trust under which a plan, with variances, does best on held-out pairs.

        Unless solving again ``is_cheap``, it must earn its time by better estimates. If
        it ``is_preferred``, the plan must earn its place.
        """
        found, unit = (
            solve_rows(plan, MeasurementBatch(X), SolverResult._fields),
            compute_rms(y),
        )
        wary = Safeguard(
            self.free,
            replace(self.trust, caution=1.0, blend=1.0),
            self.nominal_noise,
            self.positive,
        )
        doubts = wary._second(X, found, ())

        def losses(caution: float, blend: float) -> tuple[np.ndarray, np.ndarray]:
            """Return the log errors, and the deviances under the error bars."""
            wary.trust = replace(self.trust, caution=caution, blend=blend)
            merged = wary._merge(found, doubts) if caution and doubts else found
            spreads = merged.variances.sum(axis=1) / unit**2 + 1e-8 * y.shape[1]
            ratios = compute_row_energies((merged.signals - y) / unit) / spreads
            return compute_log_errors(merged.signals, y, unit), np.log(spreads) + ratios

        options = [(CAUTIONS[0], 0.0), (0.5, 0.5), (1.0, 1.0)]
        caution, blend = options[-1] if is_preferred else (CAUTIONS[0] * is_cheap, 0.0)
        for other in options:
            new, old = losses(*other)[0], losses(caution, blend)[0]
            if has_lower_loss(new + (not caution) * WORTH_TIME, old, 1.5 if caution else 2):
                caution, blend = other
        if caution:
            allowed = [value for value in CAUTIONS if value >= blend]
            caution = min(allowed, key=lambda value: losses(value, blend)[1].mean())
        return replace(self.trust, caution=caution, blend=blend)

    def _second(
        self, X: np.ndarray, found: SolverResult, wanted: Collection[str]
    ) -> Doubts | None:
        """Solve again the rows that are in doubt, if any are."""
        free, sensing, rows = self.free, self.free.sensing, self.free.transform(X)
        is_chosen, is_searched, is_lost = self._screen(rows, X, found)
        if not len(chosen := np.flatnonzero(is_chosen)):
            return None
        guesses = []
        if found.probabilities is not None:
            guesses = [
                compute_squared_magnitudes(found.codes[is_searched] / free.basis.scales)
            ]
        other = free.solve(
            rows.take(chosen), wanted, np.flatnonzero(is_searched[chosen]), guesses
        )
        if self.positive:
            codes = other.codes.real.clip(0)
            other = other._replace(codes=codes, signals=sensing.compute_signals(codes))
        return Doubts(chosen, other, is_searched[chosen], is_lost[chosen])

    def _screen(
        self, rows: RotatedRows, X: np.ndarray, found: SolverResult
    ) -> tuple[np.ndarray, ...]:
        """Say which rows need a second answer, a sparse one, and which have no first."""
        free, trust, sensing = self.free, self.trust, self.free.sensing
        white, noise = free.fit(rows).evidence, found.noise
        is_lost, oddness = self._is_strange(rows, white)
        # A closed form cannot find a sparse code itself, so less is needed to look for one.
        is_odd = oddness > (-MAX_LEAD if noise is None else MAX_LEAD)
        slack = CLOSED_SLACK if noise is None else SLACK
        if noise is None:
            residuals = sensing.prepare_rows(X) - sensing.measure(found.signals)
            noise = compute_row_energies(cast_to_precision(residuals, float)) / X.shape[1]
        shares = sensing.convert_noise_variance(1) * noise / rows.powers.clip(1e-300)
        is_unexplained = (noise > MAX_NOISE * self.nominal_noise) & (shares > slack)
        leads = (
            np.zeros(len(X))
            if found.log_likelihood_ratios is None
            else found.log_likelihood_ratios
        )
        is_lost = is_lost | (leads == -np.inf)
        is_searched = is_lost.copy()
        if trust.caution:
            # A row is spared if few atoms fit it far better than white codes do.
            bar = (white + free.basis.half_dof * rows.values.shape[1]).clip(
                0
            ) + 2 * MAX_LEAD
            is_searched |= (leads < bar) | (
                shares > SLACK if trust.blend else is_unexplained
            )
        is_probed = (is_odd | (is_unexplained & (found.noise is not None))) & ~is_searched
        if is_probed.any():
            shares = np.where(is_odd, np.maximum(shares, 0.1), shares)
            is_searched[is_probed] = self._is_sparser(
                rows.take(is_probed), shares[is_probed]
            )
        if len(left := np.flatnonzero(is_unexplained & ~is_searched)):
            is_searched[left] = _rules_out(free.ridge(rows.take(left)), found.signals[left])
        # What a closed form takes for noise may be signal, which its error bars must allow.
        is_chosen = is_searched | (
            is_unexplained & (found.noise is None) & (found.variances is not None)
        )
        return is_chosen, is_searched, is_lost

    def _is_strange(
        self, rows: RotatedRows, white: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Say which rows are louder or quieter than any in training, or of another shape.

        Return too how far their evidence under ``white`` codes leads that of usual rows.
        """
        free, trust, m = self.free, self.trust, rows.values.shape[1]
        is_strange = rows.powers > 3 * trust.max_energy + free.sparse.nominal_noise * (
            1 + 6 / np.sqrt(m)
        )
        is_strange |= rows.powers < trust.quietest / 3
        if not np.isfinite(trust.max_energy):
            return is_strange, np.full(len(white), -np.inf)
        gaussian = free.gaussian(int(free.habits.weights[:-1].argmax()))
        ladder = gaussian.make_variance_grid(rows)
        usual = ladder.evidence[
            np.arange(len(white)), find_nearest_noise_index(ladder, rows, free.habits.noise)
        ]
        is_strange |= white > ladder.evidence.max(axis=1) + MAX_LEAD
        return is_strange, white - usual

    def _is_sparser(self, rows: RotatedRows, noise: np.ndarray) -> np.ndarray:
        """Say for which rows a quick pursuit leaves far less than some share of noise."""
        codes = self.free.sparse.compute_omp_codes(rows)
        left = compute_row_energies(rows.values - codes @ self.free.basis.atoms)
        spare = rows.values.shape[1] - np.count_nonzero(codes, axis=1)
        return MAX_NOISE * left < spare * noise

    def _merge(self, found: SolverResult, doubts: Doubts) -> SolverResult:
        rows, other, is_searched, is_lost = doubts
        is_out = is_searched & _rules_out(other, found.signals[rows])
        if self.trust.is_informed and found.noise is not None:
            # The second answer knows nothing of the prior, and between atoms that are alike
            # it can be sure of a code that merely fits as well.
            own, spreads = found.variances[rows].sum(axis=1), other.variances.sum(axis=1)
            is_surer = spreads < np.maximum(
                own, EXACT * compute_row_energies(other.signals)
            )
            # With over half as many atoms as measurements, any row can be fitted closely.
            n, m = self.free.basis.atoms.shape
            is_unique = (2 * other.probabilities.sum(axis=1) <= m) | (m >= n)
            is_closer = is_unique & (MAX_NOISE * other.noise < found.noise[rows])
            is_out &= is_surer | is_closer
        is_out |= is_lost
        blends = np.where(is_out, 1.0, self.trust.blend)[:, None]
        cautions = np.maximum(self.trust.caution or LEAST_CAUTION, blends)

        def mixed(name: str, weights: np.ndarray) -> Any:
            if (values := getattr(found, name)) is not None:
                values = values.astype(np.result_type(values, getattr(other, name)))
                values[rows] = (1 - weights) * values[rows] + weights * getattr(other, name)
            return values

        signals, variances = mixed("signals", blends), mixed("variances", cautions)
        if variances is not None:
            for weights, own in [
                (1 - cautions, found.signals[rows]),
                (cautions, other.signals),
            ]:
                variances[rows] += weights * compute_squared_magnitudes(own - signals[rows])
            variances[rows] = np.maximum(
                variances[rows], (1 - blends) * found.variances[rows]
            )
        if found.active_variances is None:
            found = found._replace(
                active_variances=np.zeros((len(signals), other.codes.shape[1]))
            )
        converged = found.converged
        if converged is not None:
            converged = converged.copy()
            converged[rows] |= (blends[:, 0] == 1) & (
                found.iterations[rows] >= ENOUGH_ITERATIONS
            )
        return found._replace(
            converged=converged,
            active_variances=mixed("active_variances", cautions),
            codes=mixed("codes", blends),
            signals=signals,
            variances=variances,
            probabilities=mixed("probabilities", cautions * is_searched[:, None]),
        )


def _rules_out(posterior: SolverResult, signals: np.ndarray) -> np.ndarray:
    distances = compute_row_energies(signals - posterior.signals)
    return ~(distances <= MAX_DISTANCE * posterior.variances.sum(axis=1))
