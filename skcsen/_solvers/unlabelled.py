"""What measurements alone show of their noise: whatever makes their codes sparser."""

from dataclasses import replace
from typing import Any

import numpy as np

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    get_nonzero_row_mask,
    subsample_rows,
)
from skcsen._base.holdout import MIN_SELECTION_ROWS, has_lower_loss
from skcsen._base.linear import normalize_columns
from skcsen._base.rows import SolverResult
from skcsen._solvers.basis import MIN_RELATIVE_NOISE, SingularBasis
from skcsen._solvers.gaussian import find_nearest_noise_index
from skcsen._solvers.habits import EVEN, count_rows, is_offset, learn_weights, rounding_of
from skcsen._solvers.scale_free import WHITENESS, Habits, ScaleFree
from skcsen.operators._noise import (
    NoiseModel,
    compute_norm_clipping_weights,
    estimate_lattice_step,
    estimate_offset,
)
from skcsen.operators._sensing import MeasurementModel

#: These many rows settle a mean and a variance.
MAX_ROWS = 500
#: A lead of this many nats is not chance.
DECISIVE = 4.0
#: A direction is noisy if it has this many times the usual variance.
LOUD = 2.0
#: The most such directions that are sought.
MAX_LOUD = 12


def learn_from_measurements(
    sensing: MeasurementModel, noise: NoiseModel, X: np.ndarray
) -> ScaleFree:
    """Return the solver under whose noise the rows are sparsest.

    Signals that are not sparse are taken to be smooth, as far as the rows bear that out.
    """
    X = cast_to_precision(subsample_rows(X[get_nonzero_row_mask(X)], MAX_ROWS), float)
    habits = Habits(
        np.zeros((0, sensing.n_atoms)),
        EVEN,
        sensing.convert_noise_variance(noise.variance),
        is_smooth=True,
    )
    best = ScaleFree(SingularBasis(sensing), noise, habits)
    if len(X) >= MIN_SELECTION_ROWS:
        if not noise.is_fixed:
            habits.rounding = rounding_of(sensing, X) * (not _are_counts(best, X))
            best = _changed(best, X, noise)
        if count_rows(best) >= MIN_SELECTION_ROWS:
            best = _without_mean(best, X)
            if noise.whitener is None and not noise.is_fixed:
                best = _without_loud_noise(best, X)
        best = _with_steady_atoms(best, X)
    rows = best.transform(X)
    best.habits.weights, best.habits.power = (
        learn_weights(best, rows),
        float(rows.powers.mean()),
    )
    if sensing.dictionary is not None and not noise.is_fixed:
        start = best.weigh(best.transform(subsample_rows(X, count_rows(best))))[2]
        counts, n = (start.supports >= 0).sum(axis=1), len(sensing.atoms)
        # Many atoms explain most of a row, yet half of them barely stand out.
        is_fading = (
            (counts >= 8)
            & (start.levels.sum(axis=1) < 0.15)
            & (start.contrasts < 6 * np.log(n))
        )
        best.habits.is_fading = bool(is_fading.mean() > 0.5)
    return best


def _changed(
    solver: ScaleFree, X: np.ndarray, noise: NoiseModel, **habits: Any
) -> ScaleFree:
    """Return the solver of another noise, or of other habits."""
    basis = solver.basis
    if noise is not solver.noise:
        frame = noise.make_coordinates(is_split=solver.sensing.coordinates.is_split)
        basis = SingularBasis(
            replace(solver.sensing, coordinates=frame).drop_redundant_measurements()
        )
    solver = ScaleFree(basis, noise, replace(solver.habits, **habits))
    if not noise.is_fixed:
        solver.habits.noise = max(solver.habits.rounding, _pooled_noise(solver, X))
    return solver


def _are_counts(solver: ScaleFree, X: np.ndarray) -> bool:
    """Say whether measurements lie on a lattice because the matrix and the signals do."""
    if not estimate_lattice_step(X):
        return False
    matrix = solver.sensing.matrix
    if not estimate_lattice_step(
        np.r_[matrix.ravel(), np.arange(3) * np.abs(matrix).max()]
    ):
        return False
    loudest = X[
        np.argsort(-compute_row_energies(X))[: min(len(X) // 4, count_rows(solver))]
    ]
    return bool(
        np.median(solver.weigh(solver.transform(loudest))[2].levels[:, 0])
        < 10 * MIN_RELATIVE_NOISE
    )


def _gains(old: ScaleFree, new: ScaleFree, X: np.ndarray) -> np.ndarray:
    """Return how much further a sparse code leads all Gaussians, under a new solver."""
    few, leads = subsample_rows(X, count_rows(old)), []
    for solver in (new, old):
        evidence = solver.weigh(solver.transform(few))[0]
        leads.append((evidence[:, -1] - evidence[:, :-1].max(axis=1)).clip(0, 100))
    return leads[0] - leads[1]


def _is_sparser(old: ScaleFree, new: ScaleFree, X: np.ndarray) -> bool:
    gains = _gains(old, new, X)
    return has_lower_loss(-gains, 0 * gains, 2.5) and gains.mean() > DECISIVE / 2


def _residuals(solver: ScaleFree, X: np.ndarray) -> np.ndarray:
    """Return what the likely atoms leave of some rows, in the caller's frame."""
    X, habits = subsample_rows(X, count_rows(solver)), solver.habits
    found = solver.solve(solver.transform(X), ["probabilities"])
    codes = found.codes if habits.baseline is None else found.codes - habits.baseline
    signals = solver.sensing.compute_signals(codes * (found.probabilities > 0.5))
    shared = (part for part in (habits.centre, solver.noise.offset) if part is not None)
    return X - sum(shared) - signals @ solver.sensing.matrix.T


def _with_steady_atoms(solver: ScaleFree, X: np.ndarray) -> ScaleFree:
    """Shape the Gaussians by the atoms that most rows have, if that is likelier."""
    rows = solver.transform(subsample_rows(X, count_rows(solver)))
    evidence, _, start = solver.weigh(rows)
    n = len(solver.basis.scales)
    counts = np.bincount(start.supports[start.supports >= 0], minlength=n)
    if not len(steady := np.flatnonzero(counts > 0.4 * len(rows.values))):
        return solver
    factor = np.zeros((len(steady), n))
    factor[np.arange(len(steady)), steady] = 1
    other = ScaleFree(
        solver.basis, solver.noise, replace(solver.habits, factor=factor, is_smooth=False)
    )
    new, old = other.dense_evidence(rows), evidence[:, :-1].max(axis=1)
    return other if has_lower_loss(-new, -old, 2) else solver


def _without_mean(solver: ScaleFree, X: np.ndarray) -> ScaleFree:
    """Take the rows' mean for a baseline or an offset, if they are then sparser."""
    if (mean := estimate_offset(X)) is None:
        return solver
    centred = _changed(solver, X, solver.noise, centre=mean)
    if not _is_sparser(solver, centred, X):
        return solver
    for _ in range(3):  # the mean holds that of the sparse signals, which no row has
        if (change := estimate_offset(_residuals(centred, X))) is not None:
            centred.habits.centre = mean = mean + change
    if (shared := _baseline(solver, mean, X)) is None:
        return _changed(solver, X, replace(solver.noise, offset=mean))
    centred.habits.baseline, centred.habits.variances = shared.codes[0], shared.variances[0]
    return centred


def _baseline(solver: ScaleFree, mean: np.ndarray, X: np.ndarray) -> SolverResult | None:
    """Return the posterior behind the rows' mean, or ``None`` if that is the sensor's own.

    It is a signal if it is sparse or smooth, or most of a row, or determines a code.
    """
    habits = replace(solver.habits, noise=solver.habits.noise / len(X))
    solver, (n, m) = ScaleFree(solver.basis, solver.noise, habits), solver.basis.atoms.shape
    evidence = solver.weigh(rows := solver.transform(mean[None]))[0][0]
    is_signal = evidence.max() > evidence[-2] + DECISIVE or m >= n or is_offset(X)
    return solver.solve(rows, ()) if is_signal else None


def _without_loud_noise(solver: ScaleFree, X: np.ndarray) -> ScaleFree:
    """Give less weight to sensors, or to their sum, if the rows are then sparser."""
    m, basis, first, rows = X.shape[1], solver.basis, solver, solver.transform(X)
    directions = normalize_columns(np.vstack([np.eye(m), np.ones(m)]).T).T
    images = solver.sensing.coordinates.linear.transform(directions) @ basis.left.conj()
    images = np.pad(images, [(0, 0), (0, basis.residual_dof)])
    # What an atom or a constant signal would give as well is no noise.
    smooth = solver.factor @ basis.atoms
    signals = normalize_columns(np.vstack([basis.atoms, smooth[:1]]).T).T
    is_open = np.abs(images.conj() @ signals.T).max(axis=1) < 0.99
    # Smooth signals are louder at some sensors too, and most of all at these.
    leads = solver.dense_evidence(rows) - solver.fit(rows).evidence
    is_smooth = np.median(leads) > DECISIVE
    likeliest = compute_row_energies(images.conj() @ smooth.T).argsort()[-2:]

    def quieter(powers: np.ndarray) -> ScaleFree | None:
        """Return the solver for which directions have these powers, beside white noise."""
        if (is_smooth and powers[likeliest].all()) or not (
            powers := powers * is_open
        ).any():
            return None
        values, axes = np.linalg.eigh(np.eye(m) + (directions.T * powers) @ directions)
        return _changed(first, X, replace(first.noise, whitener=axes / np.sqrt(values)))

    # Noise that is louder than the signals shows in the rows, and hides every code.
    shape = basis.spectrum + max(1e-3, solver.habits.noise / (np.median(rows.powers) or 1))
    values, roots = rows.values * np.sqrt(rows.powers)[:, None], np.sqrt(shape)
    powers = _loud_powers(
        (values - values.mean(axis=0)) / roots, np.vstack([images, signals]) / roots
    )
    if not basis.residual_dof and (other := quieter(1e6 * (powers[: m + 1] > 0))):
        solver = other if _is_sparser(first, other, X) else solver
    # The residuals then show its true size, and any that is fainter.
    other = quieter(_loud_powers(_residuals(solver, X), directions))
    if other and _is_sparser(first, other, X):
        solver = (
            other
            if solver is first or _gains(solver, other, X).mean() > -DECISIVE
            else solver
        )
    return solver


def _loud_powers(rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the few directions' powers that, beside white rows of power 1, explain rows.

    Each step takes the one that raises the likelihood most, and gives it its likeliest
    power.
    """
    rows, powers = rows * compute_norm_clipping_weights(rows), np.zeros(len(directions))
    images, is_used = (
        directions.astype(np.result_type(rows, directions)),
        directions.any(axis=1),
    )
    for _ in range(min(MAX_LOUD, rows.shape[1] // 4)):
        spans = np.einsum("ij,ij->i", images, directions.conj()).real.clip(1e-300)
        sizes = compute_squared_magnitudes(rows @ images.conj().T).mean(axis=0) / spans
        best, usual = sizes.argmax(), np.median(sizes[is_used])
        if not sizes[best] > LOUD * usual > 0:
            break
        step = (sizes[best] / usual - 1) / spans[best]
        powers[best] += step
        overlaps = directions @ images[best].conj()
        images = images - np.outer(overlaps, images[best]) * step / (1 + step * spans[best])
    return powers


def _pooled_noise(solver: ScaleFree, X: np.ndarray) -> float:
    """Return the least noise that is about as likely as any, if codes are white."""
    centre = X.mean(axis=0) - (0 if solver.noise.offset is None else solver.noise.offset)
    rows = solver.basis.transform(subsample_rows(X, 128) - centre)
    ladder = solver.gaussian(len(WHITENESS) - 1).make_variance_grid(rows)
    variances = np.r_[0, np.geomspace(1e-12, 1, 55) * np.median(rows.powers)]
    numbers = np.arange(len(rows.values))
    scores = np.array(
        [
            ladder.evidence[numbers, find_nearest_noise_index(ladder, rows, v)]
            for v in variances
        ]
    )
    # A few rows with bad values do not decide.
    totals = np.maximum(scores - scores.max(axis=0), -5 * rows.values.shape[1]).sum(axis=1)
    return float(variances[np.argmax(totals >= totals.max() - DECISIVE)])
