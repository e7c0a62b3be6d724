"""A second opinion on the rows that a sparse solver has coded.

Its rules assume nearly orthogonal atoms, and a row that has a sparse code. Two rivals
cover the rest: a pursuit on whitened measurements and, in a determined system, the dense
code. The least *cost* wins, which is twice the row's negative log-likelihood, less a
constant. Rows and atoms have unit norm here.
"""

import math
from collections.abc import Collection
from functools import cached_property

import numpy as np
from scipy import special

from skcsen._base.arrays import compute_row_energies, compute_squared_magnitudes, is_complex
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.threads import limit_blas_threads
from skcsen._base.validation import MAX_MODEL_BYTES
from skcsen._kernels.omp import StoppingCriterion
from skcsen._kernels.subsets import truncate_codes
from skcsen._solvers.pursuit import make_omp_solver, make_stopping_criterion
from skcsen.operators._sensing import MeasurementModel

#: A difference of costs that chance does not make: odds of 1,000 to 1.
DECISIVE = 2 * math.log(1000)
#: The noise that each whitening allows for, beside the largest singular value, and the
#: atoms per measurement that a pursuit can place under that noise.
WHITENINGS = (1e-12, 0.6), (1e-2, 0.3), (1e-1, 0.3)

SVD = tuple[np.ndarray, ...]


class Review:
    """The rivals that a sensed dictionary calls for, and the choice among them."""

    def __init__(self, sensing: MeasurementModel) -> None:
        self.sensing, self.atoms = sensing, sensing.atoms
        seen = np.flatnonzero(compute_row_energies(self.atoms))
        n, m = len(seen), self.atoms.shape[1]
        with limit_blas_threads():
            overlaps = compute_squared_magnitudes(
                self.atoms[seen[:: 1 + n // 32]].conj() @ self.atoms.T
            )
        # Random atoms have squared correlations of 1 / m. Larger ones mean that a few
        # directions dominate the measurements.
        is_uneven = overlaps.sum() > 1.25 * len(overlaps) * (1 + n / m)
        has_room = 3 * self.atoms.nbytes <= MAX_MODEL_BYTES  # for the SVD
        self.whitens = has_room and is_uneven and sensing.sensor is not None
        self.is_determined = has_room and 0 < n <= m

    def after(
        self,
        plan: BatchSolver,
        stop: StoppingCriterion,
        wanted: Collection[str],
        exact_only: bool = False,
    ) -> BatchSolver:
        """Return a plan whose codes give way to likelier ones that obey ``stop``.

        With ``exact_only`` the solver shrinks its codes, and is trusted wherever there is
        noise. An atom whose side information is infinite is barred.
        """
        has_rival = self.whitens or (self.is_determined and stop.ratios.size)
        if not has_rival or set(wanted) <= {"iterations"}:
            return plan
        (n, m), norms = self.atoms.shape, self.sensing.norms

        def solve(batch: MeasurementBatch) -> SolverResult:
            found, X = plan.solve(batch), self.sensing.prepare_rows(batch.values, float)
            sizes = np.linalg.norm(X, axis=1, keepdims=True)
            sizes[sizes == 0] = 1
            X, own = X / sizes, found.codes * norms / sizes
            # Uneven measurements can hide a wrong code in their rounding.
            is_sure = self._is_unique(X, own, stop) & (not self.whitens)
            if not len(rows := np.flatnonzero(~is_sure)):
                return found
            X, own, sizes = X[rows], own[rows], sizes[rows]
            codes, wins = self._rival(X, own.copy(), stop, exact_only)
            if exact_only:
                wins &= self._fits(X, codes, stop)
            elif not stop.ratios.size:  # the caller's own rule must prefer it too
                old, new = (
                    compute_row_energies(X - c @ self.atoms).clip(stop.tolerance)
                    + np.count_nonzero(c, axis=1) * stop.min_gain / sizes[:, 0] ** 2
                    for c in (own, codes)
                )
                wins &= new <= old
            if batch.side_information is not None:
                is_barred = np.isinf(batch.side_information[rows])
                wins &= ~(is_barred & (np.abs(codes) > 4 * stop.resolution)).any(axis=1)
            codes[np.abs(codes) <= 4 * stop.resolution] = 0
            found.codes[rows[wins]] = codes[wins] * sizes[wins] / norms
            return found

        return plan._replace(solve=solve, cost=plan.cost + self.whitens * n * m * m / 4)

    def _rival(
        self, X: np.ndarray, codes: np.ndarray, stop: StoppingCriterion, is_shrunk: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replace each code by its likeliest rival; return these, and which win."""
        least, whole = truncate_codes(X, self.atoms, stop, codes)
        bar, wins = least.copy() if is_shrunk else whole, np.zeros(len(X), bool)
        if self.whitens:
            for rotation, frame, count in self._whitened:
                rows = np.flatnonzero(~self._is_unique(X, codes, stop))
                rule = make_stopping_criterion(frame, X.dtype, stop.positive, count)
                pool = (
                    make_omp_solver(frame, rule, X.dtype)
                    .solve(MeasurementBatch(X[rows] @ rotation))
                    .codes
                )
                pool *= frame.norms
                costs = truncate_codes(X[rows], self.atoms, stop, pool)[0]
                is_better = costs < least[rows]
                codes[rows[is_better]] = pool[is_better]
                least[rows[is_better]] = costs[is_better]
            wins, bar = least <= bar, np.minimum(least, bar)
        if self.is_determined and stop.ratios.size:
            dense, costs, is_clean = self._dense(X, stop)
            # The benefit of the doubt goes to a code without noise, or else to the solver.
            is_dense = costs + np.where(is_clean, -DECISIVE, DECISIVE) < bar
            is_dense |= is_clean & ~_is_sparse(codes, X)
            if not self.whitens:  # else noise that is as uneven as the sensor would pass
                is_dense |= is_clean & (self._tailed_costs(dense) + DECISIVE < least)
            if stop.positive:
                dense = dense.clip(0)
                is_dense &= self._fits(X, dense, stop)
            codes[is_dense], wins = dense[is_dense], wins | is_dense
        return codes, wins

    def _dense(self, X: np.ndarray, stop: StoppingCriterion) -> tuple[np.ndarray, ...]:
        """Return ridge regression's codes and costs, and which rows show no noise."""
        ratios = np.geomspace((8 * stop.resolution) ** 2, 1e4, 64)
        costs = np.stack([_ridge_costs(X, svd, ratios) for svd in self._svds], axis=1)
        least = costs.min(axis=(1, 2))
        # A square system fits any noise, so there is presumed to be none until it shows.
        costs[:, :, 0] -= DECISIVE
        models, levels = divmod(costs.reshape(len(X), -1).argmin(axis=1), len(ratios))
        codes = np.zeros((len(X), len(self.atoms)), X.dtype)
        for model, (left, s, right) in enumerate(self._svds):
            rows = models == model
            gains = s / (s**2 + ratios[levels[rows], None])
            codes[rows] = (X[rows] @ left.conj() * gains) @ right.conj()
        return codes, least, levels == 0

    def _tailed_costs(self, codes: np.ndarray) -> np.ndarray:
        """Return the costs of a square system's codes, as large atoms among small ones."""
        (n, m), s = self.atoms.shape, self._svds[0][1]
        if n != m or n == 1 or s.min() < 1e-13:
            return np.full(len(codes), np.inf)
        sums, k = np.sort(compute_squared_magnitudes(codes)).cumsum(axis=1), np.arange(1, n)
        small, large = sums[:, :-1] / k, (sums[:, -1:] - sums[:, :-1]) / (n - k)
        costs = k * np.log(small + 1e-300) + (n - k) * np.log(large + 1e-300)
        costs += 2 * np.log(s).sum()
        choices = -2 * (special.betaln(k + 1, n - k + 1) + np.log(n + 1))
        return ((1 + is_complex(codes)) * costs + choices).min(axis=1)

    def _is_unique(
        self, X: np.ndarray, codes: np.ndarray, stop: StoppingCriterion
    ) -> np.ndarray:
        return self._fits(X, codes, stop) & _is_sparse(codes, X)

    def _fits(
        self, X: np.ndarray, codes: np.ndarray, stop: StoppingCriterion
    ) -> np.ndarray:
        return compute_row_energies(X - codes @ self.atoms) <= (8 * stop.resolution) ** 2

    @cached_property
    def _svds(self) -> list[SVD]:
        """That of ``atoms.T``, and one for each other way in which a code may be white."""
        atoms, norms = self.atoms, self.sensing.norms / self.sensing.norms.max()
        code = np.random.default_rng(0).standard_normal(len(atoms))
        if np.abs(atoms.conj() @ (code @ atoms) - code).max() < 1e-12:  # orthonormal
            svds: list[SVD] = [(atoms.T, np.ones(len(code)), np.eye(len(code)))]
        else:
            svds = [self.sensing.svd]
        if norms.min() < 0.5:
            # Coefficients may be alike in the caller's units, and not at unit norm.
            left, s, right = np.linalg.svd(atoms.T * norms, full_matrices=False)
            svds.append((left, s, right * norms))
        return svds

    @cached_property
    def _whitened(self) -> list[tuple[np.ndarray, MeasurementModel, int]]:
        """Each whitening's map of rows, its atoms, and how many of them to pursue."""
        (left, s, _), m = self.sensing.svd, self.atoms.shape[1]
        maps = (left.conj() / np.hypot(s / s[0], noise) for noise, _ in WHITENINGS)
        return [
            (
                rotation,
                MeasurementModel.from_operators(None, self.atoms @ rotation),
                math.ceil(share * m),
            )
            for rotation, (_, share) in zip(maps, WHITENINGS, strict=True)
        ]


def _is_sparse(codes: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Say which codes have so few atoms that no other as sparse has their measurements."""
    return np.asarray(2 * np.count_nonzero(codes, axis=1) <= X.shape[1])


def _ridge_costs(X: np.ndarray, svd: SVD, ratios: np.ndarray) -> np.ndarray:
    """Return the rows' costs under a Gaussian code, for each ratio of noise to code.

    A singular direction then has the variance ``s**2 + ratio``, up to a factor.
    """
    (left, s, _), m = svd, X.shape[1]
    inside, variances = X @ left.conj(), s**2 + ratios[:, None]
    outside = compute_row_energies(X - inside @ left.T)[:, None]
    powers = (compute_squared_magnitudes(inside) @ (1 / variances.T) + outside / ratios) / m
    volumes = np.log(variances).sum(axis=1) + (m - len(s)) * np.log(ratios)
    return (1 + is_complex(X)) * (m * np.log(powers) + volumes)
