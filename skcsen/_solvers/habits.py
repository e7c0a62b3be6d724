"""Learn what the prior with no scale can use, from training pairs."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from skcsen._base.arrays import (
    cast_to_precision,
    compute_squared_magnitudes,
    get_nonzero_row_mask,
    is_complex,
    subsample_rows,
)
from skcsen._base.holdout import split_validation_rows
from skcsen._base.linear import normalize_columns
from skcsen._solvers.basis import RotatedRows, SingularBasis
from skcsen._solvers.codes import compute_dense_codes, is_sparse
from skcsen._solvers.scale_free import WHITENESS, Habits, ScaleFree
from skcsen.operators._noise import NoiseModel, estimate_lattice_step
from skcsen.operators._sensing import MeasurementModel

#: Rows are searched for about this many multiplications, within these counts.
BUDGET, FEWEST_ROWS, MOST_ROWS = 2e9, 6, 48
#: These many rows settle a second moment, and these many of its axes are kept.
MAX_ROWS, MAX_VALUES = 4000, 2**21
#: Before any row is seen, half are sparse, and most of the others white.
EVEN = np.r_[np.full(len(WHITENESS) - 1, 0.02), 0.36, 0.5]


def learn_from_pairs(
    basis: SingularBasis,
    noise: NoiseModel,
    X: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
) -> Habits:
    """Learn the shape of the signals' second moment, and how often it explains a row."""
    sensing, rng = basis.sensing, np.random.default_rng(0)
    rows = subsample_rows(np.flatnonzero(get_nonzero_row_mask(y)), MAX_ROWS)
    X, codes = X[rows], compute_dense_codes(sensing, cast_to_precision(y[rows], float))
    habits = Habits(codes, EVEN, sensing.convert_noise_variance(noise.variance))
    habits.rounding = rounding_of(sensing, X) if noise.variance else 0.0

    # A baseline that the sensor cannot see is the same at any gain, so it is kept apart.
    mean, centre = codes.mean(axis=0), X.mean(axis=0, dtype=np.result_type(X, float))
    images = sensing.prepare_rows(X, float)
    if is_offset(codes) and not is_offset(images):
        habits.baseline, codes = mean, codes - mean
        habits.centre = centre - (0 if noise.offset is None else noise.offset)

    held, rest = split_validation_rows(groups[rows], rng)
    solver = ScaleFree(basis, noise, replace(habits, factor=_factor(codes[rest], basis)))
    new = solver.transform(subsample_rows(X[held], 128))
    habits.power = float(solver.transform(X).powers.mean())
    if len(held) and len(rest) < 2 * codes.shape[1]:
        # Few rows leave many directions out, which smooth signals may fill.
        other = ScaleFree(basis, noise, replace(solver.habits, is_smooth=True))
        if other.dense_evidence(new).mean() > solver.dense_evidence(new).mean():
            solver, habits.is_smooth = other, True
    # Where few rows are held out, exact zeros in the others say more than those.
    start = EVEN.copy()
    start[-1] *= 20 if is_sparse(y) and sensing.dictionary is None else 1
    habits.weights = start / start.sum()
    if len(held):
        habits.weights = learn_weights(solver, new, habits.weights)
    return replace(habits, factor=_factor(codes, basis))


def refit(solver: ScaleFree, y: np.ndarray) -> ScaleFree:
    """Return a solver that knows no signals but these."""
    habits, y = solver.habits, subsample_rows(y[get_nonzero_row_mask(y)], MAX_ROWS)
    codes = compute_dense_codes(solver.sensing, cast_to_precision(y, float))
    factor = _factor(
        codes if habits.baseline is None else codes - habits.baseline, solver.basis
    )
    return ScaleFree(solver.basis, solver.noise, replace(habits, factor=factor))


def rounding_of(sensing: MeasurementModel, X: np.ndarray) -> float:
    """Return the variance of an entry's rounding, if measurements lie on a lattice."""
    return sensing.convert_noise_variance(
        estimate_lattice_step(X) ** 2 / 12 * (1 + is_complex(X))
    )


def is_offset(rows: np.ndarray) -> bool:
    """Say whether the mean row is larger than what varies."""
    return bool(
        len(rows) > 3
        and compute_squared_magnitudes(rows.mean(axis=0)).sum() > 2 * rows.var(axis=0).sum()
    )


def _factor(codes: np.ndarray, basis: SingularBasis) -> np.ndarray:
    """Return the axes of codes in the basis, in which each row counts the same."""
    rows = normalize_columns((codes / basis.scales).T).T
    rank = max(16, MAX_VALUES // rows.shape[1])
    if len(rows) > rows.shape[1] <= rank:
        rows = np.asarray(np.linalg.qr(rows, mode="r"))
    return cast_to_precision(subsample_rows(rows, rank), np.float32)


def count_rows(solver: ScaleFree) -> int:
    """Return how many rows it is worth searching, to learn from them."""
    cost = solver.basis.atoms.size * solver.sparse.most
    return int(np.clip(BUDGET / (3 * cost), FEWEST_ROWS, MOST_ROWS))


def learn_weights(
    solver: ScaleFree, rows: RotatedRows, start: np.ndarray = EVEN
) -> np.ndarray:
    """Return the priors' likeliest weights, by expectation-maximisation."""
    rows = rows.take(subsample_rows(np.arange(len(rows.values)), count_rows(solver)))
    evidence, weights = solver.weigh(rows)[0], start
    for _ in range(20):
        shares = softmax(evidence + np.log(weights), axis=1)
        weights = (shares.sum(axis=0) + 4 * start) / (len(shares) + 4)
    return weights
