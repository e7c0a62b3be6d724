"""Greedy pursuits of the support that the snapshots of a sample share."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_squared_magnitudes
from skcsen._base.missing import MissingIndices, solve_padded_systems
from skcsen._base.rows import SolverResult
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._solvers.pursuit import compute_noise_quantile, compute_ratio_thresholds
from skcsen._solvers.snapshots.batch import SnapshotBatch
from skcsen._solvers.snapshots.vamp import SnapshotVAMP

#: The minimum energy of an atom orthogonal to the span of the support. Atoms with less
#: energy count as linearly dependent.
MIN_ORTHOGONAL_ENERGY = 1e-10


class JointPursuit:
    """The state of a pursuit that adds one atom per step to the support of each sample.

    Gram-Schmidt orthogonalisation is applied to all atoms at once. ``ridge_penalties``,
    (n_rows, n_atoms), is the noise variance divided by each atom's power; 0 gives least
    squares.
    """

    def __init__(
        self, snapshots: SnapshotBatch, ridge_penalties: FloatArray | float, max_atoms: int
    ) -> None:
        n_rows = len(snapshots.values)
        n_blocks, n_atoms, _ = snapshots.atoms.shape
        self.snapshots = snapshots
        self.adjoint = snapshots.atoms.conj().swapaxes(1, 2)
        self.ridge_penalties = np.broadcast_to(ridge_penalties, (n_rows, n_atoms))
        # (n_rows, n_blocks, rank, n_atoms): the correlations of atoms with the residuals.
        self.correlations = snapshots.values @ self.adjoint
        # (n_blocks, n_atoms): the squared norms of the atoms.
        self.atom_energies = compute_squared_magnitudes(snapshots.atoms).sum(axis=2)
        # (n_rows, n_blocks, n_atoms): the squared norms of the atoms' components orthogonal
        # to the span of the support.
        self.orthogonal_energies = np.tile(self.atom_energies, (n_rows, 1, 1))
        # The coordinates of all atoms in the orthogonalised basis of the support.
        self.coordinates = np.zeros(
            (n_rows, n_blocks, max_atoms, n_atoms), snapshots.atoms.dtype
        )
        self.supports = np.zeros((n_rows, n_atoms), bool)
        self.n_steps = 0

    @property
    def correlation_energies(self) -> FloatArray:
        """Each block's sum of squared ``correlations``, or 0 for excluded atoms."""
        is_independent = self.orthogonal_energies > MIN_ORTHOGONAL_ENERGY
        is_candidate = is_independent & ~self.supports[:, None]
        return compute_squared_magnitudes(self.correlations).sum(axis=2) * is_candidate

    def add_atoms(self, indices: IntArray, is_running: BoolArray) -> None:
        """Add atom ``indices[i]`` to the support of each sample ``i`` that is running."""
        rows = np.arange(len(indices))
        k = self.n_steps
        energies = self.orthogonal_energies[rows, :, indices]
        penalties = self.ridge_penalties[rows, indices][:, None]
        pivots = np.sqrt(energies.clip(MIN_ORTHOGONAL_ENERGY) + penalties)
        is_added = is_running[:, None] & (energies > MIN_ORTHOGONAL_ENERGY)
        scales = is_added[:, :, None] / pivots[:, :, None]
        gram_rows = (self.snapshots.atoms[:, indices] @ self.adjoint).swapaxes(0, 1)
        overlaps = self.coordinates[rows, :, :k, indices].conj()[:, :, None]
        projections = (overlaps @ self.coordinates[:, :, :k])[:, :, 0]
        new_coordinates = (gram_rows - projections) * scales
        self.coordinates[:, :, k] = new_coordinates
        coefficients = self.correlations[rows, :, :, indices] * scales
        self.correlations -= coefficients[..., None] * new_coordinates[:, :, None]
        self.orthogonal_energies -= compute_squared_magnitudes(new_coordinates)
        self.supports[rows, indices] |= is_running
        self.n_steps += 1


def fit_supports(
    snapshots: SnapshotBatch, supports: BoolArray, ridge_penalties: FloatArray | float = 0.0
) -> NDArray:
    """Return the least-squares or ridge codes on ``supports``, (n_rows, n_atoms)."""
    n_rows, n_atoms = supports.shape
    padded_supports = MissingIndices.from_mask(supports)
    indices = padded_supports.indices
    # `indices` is padded with -1, which writes to one extra column of `codes`.
    codes = np.zeros((*snapshots.values.shape[:3], n_atoms + 1), snapshots.atoms.dtype)
    rows = np.arange(n_rows)[:, None]
    penalties = np.broadcast_to(ridge_penalties, supports.shape)[rows, indices]
    penalty_matrices = penalties[:, None] * np.eye(indices.shape[1])
    for block, atoms in enumerate(snapshots.atoms):
        active_atoms = padded_supports.select_directions(atoms)
        grams = active_atoms.conj() @ active_atoms.swapaxes(1, 2) + penalty_matrices
        correlations = active_atoms.conj() @ snapshots.values[:, block].swapaxes(1, 2)
        codes[rows, block, :, indices] = solve_padded_systems(grams, correlations)
    return codes[..., :n_atoms]


def solve_simultaneous_omp(
    snapshots: SnapshotBatch,
    n_nonzero_coefs: int | None,
    noise_variance: float | None,
    tol: float | None,
    rounding_tolerance: float,
) -> SolverResult:
    """Run simultaneous OMP (Tropp, Gilbert and Strauss, 2006).

    Each step adds the atom ``a`` that maximises ``norm(R @ a.conj())**2 / norm(a)**2``,
    where ``R``, (n_snapshots, m), is the least-squares residual. The stopping rules are
    those of ``OMPRecovery``. If the three stopping parameters are ``None``, the support
    size is selected by a test on the ratios of successive residual energies.
    """
    n_rows = len(snapshots.values)
    n_atoms = snapshots.atoms.shape[1]
    n_snapshots = snapshots.n_snapshots
    m = snapshots.n_observed / n_snapshots  # the mean number of observed measurements
    selects_size = n_nonzero_coefs is None and noise_variance is None and tol is None
    max_atoms = min(n_atoms, math.ceil(m), n_nonzero_coefs or n_atoms)
    if selects_size and m > 16 and 2 * n_atoms > 3 * m:
        # Limit ``max_atoms``: if ``n_atoms > 1.5 * m``, a larger support indicates failed
        # recovery.
        max_atoms = math.ceil(m * (1 - 0.4 / n_snapshots))
    pursuit = JointPursuit(snapshots, ridge_penalties=0.0, max_atoms=max_atoms)
    rows = np.arange(n_rows)
    total_energies = compute_squared_magnitudes(snapshots.values).sum(axis=(1, 2, 3))
    target_energies = max(tol or 0, 4 * rounding_tolerance, 3e-7) ** 2 * total_energies
    noise_quantile = compute_noise_quantile(n_atoms, snapshots.half_dof, n_snapshots)
    min_reductions = noise_quantile * (noise_variance or 0) / snapshots.mean_powers
    energy_history = [total_energies]
    selection_order = np.full((n_rows, max_atoms), n_atoms)
    is_running = total_energies > target_energies
    while is_running.any() and pursuit.n_steps < max_atoms:
        energies = pursuit.correlation_energies
        scores = (energies / pursuit.atom_energies.clip(MIN_ORTHOGONAL_ENERGY)).sum(axis=1)
        best_atoms = scores.argmax(axis=1)
        reductions = energies / pursuit.orthogonal_energies.clip(MIN_ORTHOGONAL_ENERGY)
        reductions = reductions.sum(axis=1)[rows, best_atoms]
        is_running &= reductions > min_reductions
        selection_order[is_running, pursuit.n_steps] = best_atoms[is_running]
        pursuit.add_atoms(best_atoms, is_running)
        energy_history.append(energy_history[-1] - reductions * is_running)
        is_running &= energy_history[-1] > target_energies

    supports = pursuit.supports
    n_steps = pursuit.n_steps
    if selects_size and n_steps:
        # Truncate each support after the last step that is significant or gives an exact
        # fit.
        residual_energies = np.maximum(energy_history, 1e-300)
        steps = np.arange(1, n_steps + 1)
        critical_ratios = compute_ratio_thresholds(
            n_atoms, m, max_atoms, snapshots.half_dof * n_snapshots
        )[0, :n_steps]
        is_significant = (
            critical_ratios > (residual_energies[1:] / residual_energies[:-1]).T
        )
        is_exact = (residual_energies[1:] <= target_energies).T & (steps < m)
        support_sizes = (steps * (is_significant | is_exact)).max(axis=1)
        supports = np.zeros((n_rows, n_atoms + 1), bool)  # The last column is padding.
        supports[rows[:, None], selection_order[:, :n_steps]] = (
            steps <= support_sizes[:, None]
        )
        supports = supports[:, :n_atoms]
        residual_dof = n_snapshots * (m - support_sizes)
        min_reductions = (
            noise_quantile * residual_energies[support_sizes, rows] / residual_dof
        )
    if n_nonzero_coefs is None and tol is None:
        for row in np.flatnonzero(supports.any(axis=1)):
            _prune_support(
                snapshots.values[row],
                atoms=snapshots.atoms,
                support=supports[row],
                min_reduction=max(min_reductions[row], target_energies[row]),
            )
    if selects_size and n_atoms == m:
        # In a square system, a sample without a sparse solution uses all atoms.
        support_sizes = supports.sum(axis=1)
        is_dense = (support_sizes == 0) | (support_sizes > 0.6 * m)
        supports[is_dense & (total_energies > 0)] = True
    return SolverResult(codes=fit_supports(snapshots, supports), supports=supports)


def _prune_support(
    X: NDArray, *, atoms: NDArray, support: BoolArray, min_reduction: float
) -> None:
    """Apply backward elimination to one sample's ``support``, in place.

    An atom is removed if that increases the residual energy by at most ``min_reduction``.
    """
    indices = np.flatnonzero(support)
    active_atoms = atoms[:, indices]
    grams = active_atoms.conj() @ active_atoms.swapaxes(1, 2)
    inverses = solve_padded_systems(grams, np.eye(len(indices))[None])
    coefficients = inverses @ active_atoms.conj() @ X.swapaxes(1, 2)
    while support.any():
        pivots = np.einsum("pii->pi", inverses).real.clip(1e-300)
        increases = (
            np.where(
                support[indices], compute_squared_magnitudes(coefficients).sum(axis=2), 0
            )
            / pivots
        )
        increases = np.where(support[indices], increases.sum(axis=0), np.inf)
        weakest = increases.argmin()
        if increases[weakest] > min_reduction:
            break
        support[indices[weakest]] = False
        # A rank-one downdate of the coefficients and of the inverse Gram matrices.
        column = inverses[:, :, [weakest]] / pivots[:, weakest, None, None]
        coefficients = coefficients - column @ coefficients[:, [weakest]]
        inverses = inverses - column @ inverses[:, [weakest]]


def solve_joint_map_omp(
    snapshots: SnapshotBatch,
    prior_probabilities: FloatArray | None,
    vamp: SnapshotVAMP,
    max_atoms: int,
    is_guided: bool,
    compute_log_odds: Callable[[BoolArray], FloatArray] | None = None,
) -> SolverResult:
    """Run MAP-OMP (Polania and Barner, 2017), with log-likelihoods summed over snapshots.

    Each step adds the atom that most increases ``log p(X | support) + log p(support)``,
    until none does. ``compute_log_odds`` maps supports to each atom's conditional prior
    log-odds. If ``is_guided``, the atoms in the support that ``vamp`` estimates are added
    first, in decreasing order of power.
    """
    if is_guided:
        posterior, prior = vamp.compute_posterior(snapshots, prior_probabilities)
        priorities = posterior.supports * posterior.powers
        # Model the atoms outside ``posterior.supports`` as additional white noise.
        inactive_powers = (posterior.powers * ~posterior.supports).sum(axis=1)
        noise = posterior.noise + inactive_powers / snapshots.atoms.shape[2]
        active_powers = posterior.powers / posterior.probabilities.clip(0.5)
        powers = np.where(priorities > 0, active_powers, prior.typical_powers)
    else:
        prior, noise, _ = vamp.initialize_prior(snapshots, prior_probabilities)
        powers = prior.typical_powers
        priorities = 0 * prior.nominal_powers
    ridge_penalties = noise[:, None] / powers
    block_penalties = ridge_penalties[:, None]
    log_odds = prior.log_odds.clip(-30, 30)
    pursuit = JointPursuit(snapshots, ridge_penalties=ridge_penalties, max_atoms=max_atoms)
    is_running = np.ones(len(snapshots.values), bool)
    while is_running.any() and pursuit.n_steps < max_atoms:
        if compute_log_odds is not None:
            log_odds = compute_log_odds(pursuit.supports)
        energies = pursuit.orthogonal_energies.clip(0)
        data_terms = (
            pursuit.correlation_energies
            / (energies + block_penalties)
            / noise[:, None, None]
        )
        log_determinants = snapshots.block_size * np.log1p(energies / block_penalties)
        log_ratios = snapshots.half_dof * (data_terms - log_determinants).sum(axis=1)
        scores = np.where(pursuit.supports, -np.inf, log_ratios + log_odds)
        pending = priorities * ~pursuit.supports
        scores = np.where(pending.any(axis=1, keepdims=True), pending, scores)
        is_running &= scores.max(axis=1) > 0
        pursuit.add_atoms(scores.argmax(axis=1), is_running)
    codes = fit_supports(snapshots, pursuit.supports, ridge_penalties)
    return SolverResult(codes=codes, supports=pursuit.supports)
