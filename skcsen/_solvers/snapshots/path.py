"""The l2,1-penalised path, by projected Newton steps on one power per group of atoms.

A norm equals the minimum of ``(norm**2 / g + g) / 2`` over ``g > 0``. With a threshold
``t`` for each group, the minimum of the objective over the codes is therefore a smooth,
convex function of powers ``g >= 0``::

    0.5 * trace(X @ inv(I + A' diag(g) A) @ X') + 0.5 * sum(t**2 * g)

Here ``A``, (n_atoms, m), has the atoms as rows, so the inverted matrix is (m, m) for any
number of snapshots (Poon and Peyre, 2021). The codes are the ridge estimate given ``g``.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

from skcsen._base.arrays import compute_squared_magnitudes
from skcsen._base.types import FloatArray, IntArray
from skcsen._kernels import penalty_search
from skcsen._solvers.snapshots.batch import SnapshotBatch


class PenaltyTask(NamedTuple):
    """One sample's penalty criterion, in the field order of ``start_search``."""

    kind: int  # FIXED_PENALTY, FIXED_RESIDUAL or MIN_RISK
    min_penalty: float
    penalty_floor: float  # the lowest penalty to solve for, at least `min_penalty`
    target_residual_energy: float


class PathIterate(NamedTuple):
    """The powers ``g``, and the quantities that depend on them."""

    powers: FloatArray  # (n_groups,)
    covariances: NDArray  # (n_blocks, m, m): I + A' diag(g) A
    residuals: NDArray  # (n_blocks, rank, m): X @ inv(covariances)
    correlations: NDArray  # (n_blocks, rank, n_atoms): residuals @ A'
    energies: FloatArray  # (n_groups,): each group's sum of squared `correlations`
    data_term: float  # trace(residuals @ X'), twice the first term of the objective


class JointLassoPath:
    """The path of one sample ``X``, (n_blocks, rank, m), of unit norm.

    ``labels``, (n_atoms,), assigns the ``atoms``, (n_blocks, n_atoms, m), to groups.
    """

    def __init__(
        self, X: NDArray, atoms: NDArray, labels: IntArray, snapshots: SnapshotBatch
    ) -> None:
        self.X = X
        self.atoms = atoms
        self.labels = labels
        self.snapshots = snapshots
        self.adjoint = atoms.conj().swapaxes(1, 2)

    def evaluate_powers(self, powers: FloatArray) -> PathIterate:
        """Return the iterate at ``powers``, (n_groups,)."""
        atom_powers = powers[self.labels]
        active = np.flatnonzero(atom_powers)
        covariances = (self.adjoint[:, :, active] * atom_powers[active]) @ self.atoms[
            :, active
        ]
        covariances += np.eye(self.X.shape[2])
        residuals = _solve_from_right(self.X, covariances)
        correlations = residuals @ self.adjoint
        atom_energies = compute_squared_magnitudes(correlations).sum(axis=(0, 1))
        return PathIterate(
            powers=powers,
            covariances=covariances,
            residuals=residuals,
            correlations=correlations,
            energies=np.bincount(self.labels, atom_energies, len(powers)),
            data_term=np.vdot(self.X, residuals).real,
        )

    def compute_hessian(
        self, iterate: PathIterate, groups: IntArray, square_inverse: bool = False
    ) -> FloatArray:
        """Return the Hessian of the objective with respect to the powers of ``groups``.

        If ``square_inverse``, ``A inv(covariances) A'`` in it has the inverse squared.
        """
        members = np.flatnonzero(np.isin(self.labels, groups))
        atoms = self.atoms[:, members]
        correlations = iterate.correlations[:, :, members]
        weighted_atoms = _solve_from_right(atoms, iterate.covariances)
        right_factor = weighted_atoms if square_inverse else atoms
        grams = weighted_atoms @ right_factor.conj().swapaxes(1, 2)
        hessian = (grams * (correlations.swapaxes(1, 2) @ correlations.conj())).real.sum(
            axis=0
        )
        membership = 1.0 * (self.labels[members] == groups[:, None])
        return membership @ hessian @ membership.T

    def minimize_objective(
        self, iterate: PathIterate, thresholds: FloatArray, *, tol: float, max_steps: int
    ) -> tuple[PathIterate, int]:
        """Return the last iterate and the step count, ``max_steps + 1`` if unconverged."""
        for n_steps in range(max_steps + 1):
            powers = iterate.powers
            correlation_norms = np.sqrt(iterate.energies)
            residual_norm = np.linalg.norm(iterate.residuals)
            rounding_error = 1e-14 * (1 + powers.max()) * residual_norm + 1e-16
            excess = correlation_norms - thresholds
            kkt_violations = np.where(powers > 0, np.abs(excess), excess) - rounding_error
            if (kkt_violations <= tol * thresholds).all() or n_steps == max_steps:
                return iterate, n_steps + bool((kkt_violations > tol * thresholds).any())

            # The working set contains the active groups and the inactive groups with the
            # largest ``kkt_ratios`` above 1.
            kkt_ratios = correlation_norms / thresholds
            max_size = 8 + 3 * np.count_nonzero(powers) // 2
            ranked = np.argsort(-np.where(powers > 0, np.inf, kkt_ratios))[:max_size]
            groups = ranked[(powers[ranked] > 0) | (kkt_ratios[ranked] > 1)]
            gradient = (thresholds**2 - iterate.energies)[groups] / 2
            kkt_ratios = kkt_ratios[groups].clip(1e-3)
            # ``scaling`` makes the Newton step exact for one atom, from any initial power.
            scaling = np.sqrt((1 + kkt_ratios) / 2) / kkt_ratios
            hessian = self.compute_hessian(iterate, groups) * scaling * scaling[:, None]
            minimizer = _minimize_nonnegative_quadratic(hessian, gradient, powers[groups])
            step = np.zeros(len(powers))
            step[groups] = minimizer - powers[groups]

            # Backtrack until the directional derivative or the objective shows a decrease.
            for _ in range(30):
                trial = self.evaluate_powers((powers + step).clip(0))
                is_descending = step @ (thresholds**2 - trial.energies) <= 0
                if (
                    is_descending
                    or trial.data_term + thresholds**2 @ step < iterate.data_term
                ):
                    break
                step /= 2
            else:
                break
            iterate = trial
        return iterate, max_steps + 1

    def compute_residual_dof(self, iterate: PathIterate) -> float:
        """Return the sample's count of real values minus the fit's degrees of freedom."""
        snapshots = self.snapshots
        traces = np.einsum("pii", np.linalg.inv(iterate.covariances)).real
        trace = traces.sum() - snapshots.n_missing
        active = np.flatnonzero(iterate.powers)
        power_dof = 0.0  # degrees of freedom from the dependence of the powers on X
        if len(active):
            hessian = self.compute_hessian(iterate, active)
            inverse_roots = hessian.diagonal().clip(1e-300) ** -0.5
            scales = np.outer(inverse_roots, inverse_roots)
            inverse = np.linalg.inv(hessian * scales + 1e-10 * np.eye(len(active))) * scales
            sensitivities = self.compute_hessian(iterate, active, square_inverse=True)
            power_dof = (inverse * sensitivities).sum()
        return float(2 * snapshots.half_dof * snapshots.block_size * trace - power_dof)

    def search_penalty(
        self, weights: FloatArray, task: PenaltyTask, *, tol: float, max_iter: int
    ) -> tuple[NDArray, int]:
        """Decrease the penalty until ``task`` is met; thresholds are ``penalty * weights``.

        Returns the codes and the number of Newton steps, or ``-max_iter`` if unconverged.
        """
        iterate = self.evaluate_powers(np.zeros(len(weights)))
        best_iterate = iterate
        minimizes_risk = task.kind == penalty_search.MIN_RISK
        max_penalty = penalty_search.compute_max_penalty(
            np.sqrt(iterate.energies), weights, task.penalty_floor
        )
        entry_dof = round(2 * self.snapshots.half_dof)
        n_unknowns = len(self.labels) * self.snapshots.n_snapshots
        n_observed = self.snapshots.n_observed
        state = penalty_search.start_search(
            np.array(task), max_penalty, entry_dof * n_unknowns, entry_dof * n_observed
        )
        total_steps = 0
        while True:
            penalty = state[penalty_search.PENALTY]
            previous_n_active = np.count_nonzero(iterate.powers)
            iterate, n_steps = self.minimize_objective(
                iterate, penalty * weights, tol=tol, max_steps=max_iter - total_steps
            )
            total_steps += n_steps
            if total_steps > max_iter:
                return self.compute_codes(iterate), -max_iter
            n_active = np.count_nonzero(iterate.powers)
            residual_energy = float(compute_squared_magnitudes(iterate.residuals).sum())
            code_energy = float(iterate.powers**2 @ iterate.energies)
            residual_dof = self.compute_residual_dof(iterate) if minimizes_risk else 0.0
            # With many snapshots, the risk varies quickly even on a constant support, so
            # set ``has_changed`` to prevent the penalty search from increasing its step
            # size.
            has_changed = (
                n_active != previous_n_active
                or n_active == 0
                or (minimizes_risk and penalty > 1e-3)
            )
            decay = 0.6 if minimizes_risk else 0.3
            action = penalty_search.advance_search(
                state, decay, residual_energy, code_energy, residual_dof, has_changed
            )
            if action == penalty_search.SAVE_AND_CONTINUE:
                best_iterate = iterate
            # In an underdetermined system, a rising risk with few residual degrees of
            # freedom indicates overfitting, not an exact sparse solution.
            risk_increase = state[penalty_search.RISK_INCREASE] * (n_unknowns > n_observed)
            is_saturated = residual_dof < 0.15 * entry_dof * n_observed
            is_overfit = risk_increase > 2 or (risk_increase > 0 and is_saturated)
            if action == penalty_search.FINISH_WITH_SAVED or is_overfit:
                return self.compute_codes(best_iterate), total_steps
            if action == penalty_search.FINISH:
                # An exact fit at ``penalty_floor`` approximates a penalty of zero. Drop
                # groups whose norm is O(``penalty``), since their norm tends to zero with
                # ``penalty``.
                is_negligible = iterate.powers * np.sqrt(iterate.energies) <= 300 * penalty
                is_exact = (
                    task.min_penalty < penalty <= task.penalty_floor
                    and residual_energy <= (300 * penalty) ** 2
                )
                is_dropped = (is_exact & is_negligible)[self.labels]
                return self.compute_codes(iterate) * ~is_dropped, total_steps
            # Warm start: a group's norm is about its power times its threshold.
            next_penalty = state[penalty_search.PENALTY]
            iterate = self.evaluate_powers(iterate.powers * penalty / next_penalty)

    def compute_codes(self, iterate: PathIterate) -> NDArray:
        """Return the ridge estimate at ``iterate``, (n_blocks, rank, n_atoms)."""
        return iterate.correlations * iterate.powers[self.labels]


def _solve_from_right(rows: NDArray, covariances: NDArray) -> NDArray:
    """Return ``rows @ inv(covariances)``, more accurately than by an explicit inverse."""
    return np.linalg.solve(covariances.swapaxes(1, 2), rows.swapaxes(1, 2)).swapaxes(1, 2)


def _minimize_nonnegative_quadratic(
    hessian: FloatArray, gradient: FloatArray, start: FloatArray
) -> FloatArray:
    """Return the non-negative minimiser of a quadratic with ``gradient`` at ``start``."""
    scales = np.sqrt(hessian.diagonal().clip(1e-300))
    # The 1e-8 ridge term keeps ``hessian`` positive definite if the active atoms are
    # linearly dependent.
    factor = linalg.cholesky(hessian / scales / scales[:, None] + 1e-8 * np.eye(len(start)))
    whitened_gradient = linalg.solve_triangular(factor, gradient / scales, "T")
    target = factor @ (start * scales) - whitened_gradient
    unconstrained = linalg.solve_triangular(factor, target)
    if unconstrained.min() >= 0:
        return unconstrained / scales
    target_norm = np.linalg.norm(target) or 1
    minimizer, _ = optimize.nnls(factor, target / target_norm, maxiter=30 * len(start))
    return minimizer * target_norm / scales
