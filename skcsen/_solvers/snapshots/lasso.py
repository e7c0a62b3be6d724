"""The joint lasso: prepare each sample's weights and criterion, and solve its path."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from skcsen._base.arrays import compute_squared_magnitudes
from skcsen._base.rows import SolverResult
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._kernels import penalty_search
from skcsen._solvers.lasso import (
    PenaltyCriterion,
    compute_group_means,
    compute_relative_weights,
    make_search_task,
)
from skcsen._solvers.pursuit import compute_noise_quantile
from skcsen._solvers.snapshots.batch import SnapshotBatch
from skcsen._solvers.snapshots.path import JointLassoPath, PenaltyTask
from skcsen._solvers.snapshots.pursuit import fit_supports
from skcsen.operators._sensing import MeasurementModel

#: The minimum relative penalty, below which rounding error changes the support.
MIN_PENALTY = 1e-7


def solve_joint_lasso(
    snapshots: SnapshotBatch,
    weights: FloatArray,
    measurement_model: MeasurementModel,
    criterion: PenaltyCriterion,
    groups: IntArray | None,
    debias: bool,
    stopping_parameters: tuple[float, int, float],
) -> SolverResult:
    """Minimise ``0.5 * norm(X - C @ atoms)**2 + alpha * sum(w[g] * norm(C[:, g]))``.

    The sum is over the ``groups`` of atoms, which are single atoms by default, and ``w`` is
    each group's mean of ``weights``, (n_rows, n_atoms). ``criterion`` selects ``alpha``.
    ``stopping_parameters`` is ``(tol, max_iter, rounding_tolerance)``. If ``debias``, the
    codes ``C`` are refitted by least squares on their support.
    """
    tol, max_iter, rounding_tolerance = stopping_parameters
    n_rows, n_atoms = weights.shape
    n_snapshots = snapshots.n_snapshots
    labels = np.arange(n_atoms) if groups is None else groups
    group_sizes = np.bincount(labels)
    # Normalise all atoms of a group by one factor, since per-atom factors would change the
    # group penalty.
    atom_energies = (
        compute_squared_magnitudes(snapshots.atoms).sum(axis=2).mean(axis=0)
        * measurement_model.norms**2
    )
    group_norms = np.sqrt(np.bincount(labels, atom_energies) / group_sizes)
    group_norms[group_norms < 1e-12 * group_norms.max()] = group_norms.max() or 1
    atom_gains = measurement_model.norms / group_norms[labels]
    atoms = snapshots.atoms * atom_gains[:, None]

    group_weights = compute_group_means(weights, labels, group_sizes)
    max_active_groups = snapshots.n_observed // n_snapshots // int(group_sizes.max())
    group_weights, typical_weights = compute_relative_weights(
        group_weights if criterion.is_automatic else group_weights / group_norms,
        max_active_groups,
    )
    sample_norms = np.sqrt(compute_squared_magnitudes(snapshots.values).sum(axis=(1, 2, 3)))
    input_norms = (sample_norms * np.sqrt(snapshots.mean_powers)).clip(1e-150)
    kind, min_penalties, target_energies = make_search_task(
        criterion,
        row_norms=input_norms,
        reference_weights=typical_weights,
        measurement_model=measurement_model,
        n_snapshots=n_snapshots,
    )
    penalty_floors = np.maximum(min_penalties, max(rounding_tolerance, MIN_PENALTY))
    has_signal = _detect_signal(
        snapshots, sample_norms, measurement_model=measurement_model, criterion=criterion
    )

    codes = np.zeros((*snapshots.values.shape[:3], n_atoms), snapshots.atoms.dtype)
    step_counts = np.zeros(n_rows, int)  # negative if unconverged
    for row in np.flatnonzero(has_signal):
        X = snapshots.values[row] / sample_norms[row]
        task = PenaltyTask(
            kind=kind,
            min_penalty=min_penalties[row],
            penalty_floor=penalty_floors[row],
            target_residual_energy=target_energies[row],
        )
        row_codes, step_counts[row] = _solve_sample(
            X,
            atoms=atoms,
            labels=labels,
            weights=group_weights[row],
            snapshots=snapshots,
            task=task,
            tol=tol,
            max_iter=max_iter,
        )
        codes[row] = row_codes * atom_gains * sample_norms[row]
        residual_norm = linalg.norm((X - row_codes @ atoms).ravel())
        max_residual = 1.001 * np.sqrt(target_energies[row]) + 10 * penalty_floors[row]
        if kind == penalty_search.FIXED_RESIDUAL and residual_norm > max_residual:
            step_counts[row] = -max(1, abs(step_counts[row]))
    supports = np.asarray(codes.any(axis=(1, 2)))
    return SolverResult(
        codes=fit_supports(snapshots, supports) if debias else codes,
        supports=supports,
        iterations=np.abs(step_counts),
        converged=step_counts >= 0,
    )


def _solve_sample(
    X: NDArray,
    *,
    atoms: NDArray,
    labels: IntArray,
    weights: FloatArray,
    snapshots: SnapshotBatch,
    task: PenaltyTask,
    tol: float,
    max_iter: int,
) -> tuple[NDArray, int]:
    """Return the codes and the step count of one sample ``X`` of unit norm.

    A group of zero weight is unpenalised, and a group of infinite weight is excluded.
    """
    is_unpenalized = (weights == 0)[labels]
    is_group_penalized = np.isfinite(weights) & (weights > 0)
    pseudoinverse = np.linalg.pinv(atoms[:, is_unpenalized])
    path_atoms = atoms * is_group_penalized[labels, None]
    path_values = X
    if is_unpenalized.any():
        # Solve in the orthogonal complement of the unpenalised atoms.
        projectors = np.eye(X.shape[2]) - pseudoinverse @ atoms[:, is_unpenalized]
        path_values = X @ projectors
        path_atoms = path_atoms @ projectors
    path = JointLassoPath(path_values, atoms=path_atoms, labels=labels, snapshots=snapshots)
    codes, n_steps = path.search_penalty(
        np.where(is_group_penalized, weights, 1), task, tol=tol, max_iter=max_iter
    )
    codes[:, :, is_unpenalized] = (X - codes @ atoms) @ pseudoinverse
    return codes, n_steps


def _detect_signal(
    snapshots: SnapshotBatch,
    sample_norms: FloatArray,
    *,
    measurement_model: MeasurementModel,
    criterion: PenaltyCriterion,
) -> BoolArray:
    """Return the mask of the samples whose codes may be non-zero.

    With a known noise variance and a free penalty, a sample's total energy or its largest
    correlation must be significant. Otherwise its norm must exceed ``max_residual``.
    """
    if not (criterion.is_automatic and criterion.noise_variance):
        return sample_norms * np.sqrt(snapshots.mean_powers) > (criterion.max_residual or 0)
    noise_variance = measurement_model.convert_noise_variance(criterion.noise_variance)
    noise = noise_variance / snapshots.mean_powers
    entry_dof = 2 * snapshots.half_dof
    energy_quantile = special.chdtri(entry_dof * snapshots.n_observed, 1e-3)
    is_energy_significant = entry_dof * sample_norms**2 > noise * energy_quantile
    correlations = snapshots.values @ snapshots.atoms.conj().swapaxes(1, 2)
    peak_energies = compute_squared_magnitudes(correlations).sum(axis=(1, 2)).max(axis=1)
    peak_quantile = compute_noise_quantile(
        measurement_model.n_atoms, snapshots.half_dof, snapshots.n_snapshots
    )
    return is_energy_significant | (peak_energies > noise * peak_quantile)
