"""Sparse Bayesian learning from snapshots (Wipf and Rao, 2007), or covariance fitting.

The powers ``g >= 0``, (n_atoms,), and the noise variance of each sample minimise::

    log(det(C)) + trace(inv(C) @ S),  where C = A diag(g) A' + noise * I

``A``, (m, n_atoms), has the atoms as columns, and ``S`` is the sample covariance of the
snapshots.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_sigmoid, compute_squared_magnitudes, subsample_rows
from skcsen._base.rows import RARE_ATOM_PROBABILITY, SolverResult
from skcsen._base.types import BoolArray, FloatArray
from skcsen._kernels.covariance import CovarianceWorkspace, update_powers
from skcsen._solvers.snapshots.activity import (
    DEFAULT_GRID_WEIGHTS,
    VARIANCE_GRID,
    GridLikelihoods,
    VarianceGridPrior,
)
from skcsen._solvers.snapshots.batch import SnapshotBatch
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel

#: The initial noise variance, as a fraction of a sample's mean power.
INITIAL_NOISE_FRACTION = 0.05
#: The bounds on the factor by which one iteration changes the noise variance.
MIN_NOISE_RATIO = 0.1
MAX_NOISE_RATIO = 2.0
#: The convergence threshold on the change in each atom power, in standard errors.
TOLERANCE = 0.3
#: The maximum number of iterations, each of which updates the powers and then the noise.
MAX_ITERATIONS = 40
#: The number of initial iterations in which the noise variance is allowed to increase.
N_WARMUP_ITERATIONS = 8
#: The maximum number of coordinate descent sweeps over the powers in one iteration.
N_SWEEPS = 6
#: The number of fixed-point updates in the initialisation of the powers.
N_FIXED_POINT_STEPS = 5
#: The approximate reduction in residual degrees of freedom per selected atom.
SELECTION_DOF = 0.8
#: The penalty, in nats, on each atom with non-zero power when weak atoms are pruned.
ATOM_PENALTY = 2.0
#: The squared cosine similarity above which two atoms are coherent and may represent a
#: single source.
COHERENCE_THRESHOLD = 0.7
#: The minimum detectable power, in standard errors of the power of an atom's message.
DETECTION_THRESHOLD = 4.0


class CovarianceFit(NamedTuple):
    """The covariance fitting solver for one measurement model and noise model."""

    atoms: NDArray  # (n_atoms, m), of unit norm
    is_coherent: bool  # whether a squared cosine exceeds COHERENCE_THRESHOLD
    nominal_noise: float  # the noise variance of one entry, in the input scale
    is_noise_fixed: bool

    @classmethod
    def from_model(
        cls, measurement_model: MeasurementModel, noise: NoiseModel
    ) -> "CovarianceFit":
        """Return the solver. Coherence is tested between 64 sampled atoms and the rest."""
        atoms = measurement_model.atoms
        subset = subsample_rows(np.arange(measurement_model.n_atoms), 64)
        squared_cosines = compute_squared_magnitudes(atoms[subset] @ atoms.conj().T)
        squared_cosines[np.arange(len(subset)), subset] = 0
        return cls(
            atoms=atoms,
            is_coherent=bool(squared_cosines.max() > COHERENCE_THRESHOLD),
            nominal_noise=measurement_model.convert_noise_variance(noise.variance),
            is_noise_fixed=noise.is_fixed,
        )

    def compute_noise_limits(
        self, snapshots: SnapshotBatch
    ) -> tuple[FloatArray, FloatArray]:
        """Return each sample's minimum and maximum noise variance, in its normalised scale.

        Unless it is fixed, the variance may be as low as half of ``nominal_noise``.
        """
        min_noise = snapshots.convert_to_relative_variance(
            self.nominal_noise / (1 if self.is_noise_fixed else 2)
        )
        return min_noise, min_noise if self.is_noise_fixed else np.maximum(min_noise, 1)

    def fit(
        self, snapshots: SnapshotBatch, supports: BoolArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the powers, (n_rows, n_atoms), and the noise variances, (n_rows,).

        If ``supports`` is given, powers are zero outside it.
        """
        min_noise, max_noise = self.compute_noise_limits(snapshots)
        n_rows = len(min_noise)
        n_blocks, n_atoms, m = snapshots.atoms.shape
        is_allowed = np.broadcast_to(
            True if supports is None else supports, (n_rows, n_atoms)
        )
        noise = np.maximum(min_noise, INITIAL_NOISE_FRACTION)
        powers, scores = self._initialize_powers(snapshots, noise, is_allowed)
        atoms = np.array(
            snapshots.atoms[0] if n_blocks == 1 else self.atoms, complex, order="C"
        )
        rank = snapshots.values.shape[2] if n_blocks == 1 else m
        workspace = CovarianceWorkspace.allocate_arrays(rank, m)
        tol = TOLERANCE / np.sqrt(snapshots.n_snapshots)
        # ``selection_dofs`` is zero if at most ``m`` atoms are allowed.
        excess_fractions = 1 - m / is_allowed.sum(axis=1).clip(m)
        selection_dofs = SELECTION_DOF / snapshots.half_dof * excess_fractions
        rows = np.arange(n_rows)  # the samples that have not converged
        for iteration in range(MAX_ITERATIONS):
            is_warmup = iteration < N_WARMUP_ITERATIONS
            row_powers = powers[rows]
            row_noise = noise[rows]
            factors = self._compute_covariance_factors(
                snapshots.select_rows(rows), row_powers, row_noise
            )
            # Update atoms in decreasing order of ``scores``, so that a source's power is
            # not assigned to a sidelobe atom.
            orders = np.argsort(-scores, axis=1)
            orders[np.take_along_axis(scores, orders, axis=1) <= 0] = -1
            # ``update_powers`` writes one column of ``statistics`` per atom, and a last
            # column for the noise.
            statistics = np.empty((len(rows), 2, n_atoms + 1))
            update_powers(
                factors,
                atoms,
                row_noise,
                orders,
                N_SWEEPS,
                tol / 2,
                workspace,
                row_powers,
                statistics,
            )
            powers[rows] = row_powers
            energies, precisions = statistics.swapaxes(0, 1)
            changes = energies[:, :n_atoms] / precisions[:, :n_atoms].clip(1e-300) - 1
            scores = np.where(row_powers > 0, np.abs(changes) + 1e-9, changes)
            scores = scores * is_allowed[rows]

            # MacKay's noise update, with `residual_dof` corrected for atom selection.
            residual_dof = row_noise * precisions[:, n_atoms]
            variance_ratios = 1 - row_powers * precisions[:, :n_atoms]
            n_selected = variance_ratios.sum(axis=1, where=row_powers > 0)
            dof_correction = selection_dofs[rows] * n_selected / snapshots.n_snapshots
            residual_dof = np.maximum(residual_dof - dof_correction, residual_dof / 5)
            noise_ratios = (row_noise * energies[:, n_atoms] / residual_dof).clip(
                MIN_NOISE_RATIO, MAX_NOISE_RATIO if is_warmup else 1
            )
            new_noise = row_noise * (
                MIN_NOISE_RATIO if self.is_noise_fixed else noise_ratios
            )
            new_noise = np.minimum(new_noise, np.maximum(max_noise[rows], row_noise))
            new_noise = np.maximum(new_noise, min_noise[rows])

            noise_changes = np.abs(new_noise / row_noise - 1)
            is_unconverged = (scores.max(axis=1) > tol) | (noise_changes > tol / 2)
            # If ``n_blocks > 1``, run all warm-up iterations, so that EM imputes the
            # missing values.
            is_unconverged |= n_blocks > 1 and is_warmup
            rows = rows[is_unconverged]
            scores = scores[is_unconverged]
            noise[rows] = new_noise[is_unconverged]
            if not len(rows):
                break
        return powers, noise

    def _initialize_powers(
        self, snapshots: SnapshotBatch, noise: FloatArray, is_allowed: BoolArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the initial powers, and the scores that order the first sweep."""
        n_blocks, _, m = snapshots.atoms.shape
        if not self.is_coherent and n_blocks == 1:
            correlations = snapshots.values @ snapshots.atoms.conj().swapaxes(1, 2)
            scores = compute_squared_magnitudes(correlations).sum(axis=(1, 2))
            return np.zeros(is_allowed.shape), scores * is_allowed
        # From zero powers, coordinate descent would converge to one atom between two close
        # sources. Start from uniform powers and apply fixed-point updates instead.
        powers = is_allowed * m / is_allowed.sum(axis=1, keepdims=True).clip(1)
        for _ in range(N_FIXED_POINT_STEPS):
            correlations, precisions, _ = snapshots.compute_lmmse_step(
                snapshots.values, powers[:, None], noise
            )
            expected_energies = (snapshots.block_size * precisions.sum(axis=1)).clip(1e-300)
            powers *= (
                compute_squared_magnitudes(correlations).sum(axis=(1, 2))
                / expected_energies
            )
        return powers, powers.copy()

    def _compute_covariance_factors(
        self, snapshots: SnapshotBatch, powers: FloatArray, noise: FloatArray
    ) -> NDArray:
        """Return for each sample a complex factor ``X`` of its covariance, ``S = X' X``.

        With missing values, ``S`` is its expectation given ``powers`` and ``noise``.
        """
        if len(snapshots.atoms) == 1:
            factors = snapshots.values[:, 0] / np.sqrt(snapshots.block_size)
            return np.array(factors, complex, order="C")
        complete = snapshots._replace(
            atoms=self.atoms[None], missing_projectors=np.zeros(())
        )
        precisions = np.linalg.inv(complete.compute_covariances(powers[:, None], noise))
        # The posterior precision of the missing values is ``precisions`` restricted to the
        # missing subspace. Add a multiple of the observed-subspace projector to make the
        # matrix invertible.
        projectors = snapshots.missing_projectors
        traces = np.einsum("rpii->rp", precisions).real[..., None, None]
        posterior_covariances = projectors @ np.linalg.inv(
            projectors @ precisions @ projectors
            + traces * (np.eye(projectors.shape[1]) - projectors)
        )
        imputed = snapshots.values - snapshots.values @ precisions @ posterior_covariances
        imputed = imputed[:, :, 0]
        eigenvalues, eigenvectors = np.linalg.eigh(
            imputed.conj().swapaxes(1, 2) @ imputed + posterior_covariances.sum(axis=1)
        )
        deviations = np.sqrt(eigenvalues.clip(0) / snapshots.n_snapshots)
        factors = eigenvectors.conj() * deviations[:, None]
        return np.array(factors.swapaxes(1, 2), complex, order="C")

    def compute_posterior(
        self, snapshots: SnapshotBatch, prior_probabilities: FloatArray | None = None
    ) -> tuple[SolverResult, VarianceGridPrior]:
        """Return the posterior under the fitted powers, and an empirical Bayes prior."""
        powers, noise = self.fit(snapshots)
        if not self.is_noise_fixed:
            min_noise, _ = self.compute_noise_limits(snapshots)
            powers, noise = _prune_weak_atoms(
                snapshots, powers=powers, noise=noise, min_noise=min_noise
            )
        correlations, precisions, _ = snapshots.compute_lmmse_step(
            snapshots.values, powers[:, None], noise
        )
        energies, message_variances = _compute_extrinsic_messages(
            correlations, precisions, powers
        )
        merged_powers = powers
        if self.is_coherent:
            merged_powers = self._merge_coherent_powers(powers)
            merged_correlations, merged_precisions, _ = snapshots.compute_lmmse_step(
                snapshots.values, merged_powers[:, None], noise
            )
            merged_energies, merged_variances = _compute_extrinsic_messages(
                merged_correlations, merged_precisions, merged_powers
            )
            is_representative = (merged_powers > 0)[:, None]
            energies = np.where(is_representative, merged_energies, energies)
            message_variances = np.where(
                is_representative, merged_variances, message_variances
            )
        prior, likelihoods = _fit_grid_prior(
            snapshots, powers=merged_powers, energies=energies, variances=message_variances
        )
        prior = prior.apply_probabilities(prior_probabilities)
        probabilities = compute_sigmoid(
            likelihoods.compute_log_ratios(prior.weights) + prior.log_odds
        )
        mean_gains, _ = likelihoods.compute_gain_moments(prior.weights)
        variances = (powers[:, None] * (1 - powers[:, None] * precisions)).clip(0)
        # ``omission_errors`` is the expected squared coefficient of an active atom whose
        # fitted power is zero.
        omission_errors = (
            mean_gains
            * (message_variances + mean_gains * energies / snapshots.block_size)
            * (merged_powers == 0)[:, None]
        )
        active_weights = np.minimum(1, probabilities / RARE_ATOM_PROBABILITY)
        solution = SolverResult(
            codes=correlations * powers[:, None, None],
            variances=variances + omission_errors * probabilities[:, None],
            probabilities=probabilities,
            supports=probabilities > 0.5,
            noise=noise,
            active_variances=variances + omission_errors * active_weights[:, None],
            powers=powers,
        )
        return solution, prior

    def _merge_coherent_powers(self, powers: FloatArray) -> FloatArray:
        """Add each atom's power to the most coherent stronger atom, if there is one.

        A source between two atoms splits its power, and neither would then be significant
        given the other.
        """
        merged_powers = np.zeros_like(powers)
        for row_powers, row_merged in zip(powers, merged_powers, strict=True):
            active = np.argsort(-row_powers)[: np.count_nonzero(row_powers)]
            squared_cosines = compute_squared_magnitudes(
                self.atoms[active] @ self.atoms[active].conj().T
            )
            is_representative = np.zeros(len(active), bool)
            for i, similarities in enumerate(squared_cosines):
                nearest = (similarities * is_representative).argmax()
                should_merge = (
                    is_representative[nearest]
                    and similarities[nearest] > COHERENCE_THRESHOLD
                )
                is_representative[i] = not should_merge
                row_merged[active[nearest if should_merge else i]] += row_powers[active[i]]
        return merged_powers


def _prune_weak_atoms(
    snapshots: SnapshotBatch,
    *,
    powers: FloatArray,
    noise: FloatArray,
    min_noise: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Move the powers below a threshold into ``noise``; return the new powers and noise.

    Weak atoms in all directions of an antenna array are indistinguishable from white noise.
    The threshold minimises the negative log-likelihood plus ``ATOM_PENALTY`` per atom. A
    square system has one more candidate: its exact solution, at half of that penalty.
    """
    _, n_atoms, m = snapshots.atoms.shape
    candidate_powers = []
    candidate_noise = []
    costs = []

    def add_candidate(
        new_powers: FloatArray, new_noise: FloatArray, discount: float = 0.0
    ) -> None:
        penalties = ATOM_PENALTY * np.count_nonzero(new_powers, axis=1)
        costs.append(
            snapshots.compute_deviances(new_powers, new_noise) + penalties - discount
        )
        candidate_powers.append(new_powers)
        candidate_noise.append(new_noise)

    for threshold in np.r_[0, np.geomspace(1e-8, 0.3, 15)] * m:
        pruned_powers = powers * (powers > threshold)
        add_candidate(pruned_powers, noise + (powers - pruned_powers).sum(axis=1) / m)
    if n_atoms == m and not snapshots.n_missing:
        codes = snapshots.values[:, 0] @ np.linalg.pinv(snapshots.atoms[0])
        exact_powers = compute_squared_magnitudes(codes).sum(axis=1) / snapshots.block_size
        add_candidate(exact_powers, min_noise, discount=ATOM_PENALTY * m / 2)
    best = np.argmin(costs, axis=0)
    rows = np.arange(len(noise))
    return np.array(candidate_powers)[best, rows], np.array(candidate_noise)[best, rows]


def _compute_extrinsic_messages(
    correlations: NDArray, precisions: FloatArray, powers: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the energy and the variance of each atom's extrinsic message, per block."""
    total_variances = 1 / precisions.clip(1e-12)
    energies = compute_squared_magnitudes(correlations).sum(axis=2) * total_variances**2
    return energies, np.maximum(total_variances - powers[:, None], 1e-14 * total_variances)


def _fit_grid_prior(
    snapshots: SnapshotBatch,
    *,
    powers: FloatArray,
    energies: FloatArray,
    variances: FloatArray,
) -> tuple[VarianceGridPrior, GridLikelihoods]:
    """Fit each sample's prior to messages with the given ``energies`` and ``variances``.

    Grid values below the minimum detectable power get zero weight.
    """
    n_atoms = powers.shape[1]
    snrs = (powers[:, None] / variances).sum(axis=1) * snapshots.block_size
    is_active = snrs / np.sqrt(snapshots.n_snapshots / snapshots.half_dof) > 1
    n_active = is_active.sum(axis=1)
    min_powers = (
        DETECTION_THRESHOLD
        * np.median(variances, axis=(1, 2))
        / np.sqrt(snapshots.half_dof * snapshots.n_snapshots)
    )
    # Use the geometric mean of a sample's active powers as the nominal power of all its
    # atoms.
    mean_log_powers = np.log(np.where(is_active, powers, 1)).sum(axis=1) / n_active.clip(1)
    nominal_powers = np.maximum(np.exp(mean_log_powers) * (n_active > 0), min_powers)[
        :, None
    ]
    is_detectable = nominal_powers * VARIANCE_GRID >= min_powers[:, None]
    weights = np.sqrt(DEFAULT_GRID_WEIGHTS) * is_detectable
    nominal_powers = np.repeat(nominal_powers, n_atoms, axis=1)
    likelihoods = GridLikelihoods.from_message(
        snapshots, energies=energies, variances=variances, nominal_powers=nominal_powers
    )
    weights, log_odds = likelihoods.fit_prior(
        initial_weights=weights / weights.sum(axis=1, keepdims=True),
        active_rates=(n_active / 2 + 0.2) / (n_atoms + 1),
    )
    return VarianceGridPrior(nominal_powers, weights, log_odds), likelihoods
