"""Batches of snapshot sets, and the LMMSE step that the snapshots of a set share.

A sample is one set of snapshots. An atom's coefficients are independent across snapshots
and have one variance, its *power*. The sample covariance is then a sufficient statistic, so
a sample with more snapshots than measurements is replaced by its R factor. Snapshots with
different missing measurements each use their own projection of the atoms.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_squared_magnitudes, is_complex
from skcsen._base.missing import compute_observed_basis, group_by_pattern, merge_solutions
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen.operators._sensing import MeasurementModel

#: The minimum noise variance, as a fraction of a sample's mean power. Smaller variances are
#: below the rounding error of the covariance inversion.
MIN_NOISE_VARIANCE = 1e-10


class SnapshotBatch(NamedTuple):
    """Samples with one pattern of missing measurements, normalised to unit mean power.

    A *block* is a set of snapshots that share atoms: either all snapshots or, if their
    missing measurements differ, a single one. The atoms have unit norm before their
    projection on the observed measurements.
    """

    #: (n_rows, n_blocks, rank, m): each block's snapshots, or their R factor.
    values: NDArray
    #: (n_rows,): each sample's mean power per entry before normalisation.
    mean_powers: FloatArray
    #: (n_blocks, n_atoms, m): the sensed atoms of each block.
    atoms: NDArray
    #: The number of snapshots in a block.
    block_size: int
    #: (n_blocks, m, m): projectors onto each block's missing subspace, or a 0-D zero array
    #: if ``n_blocks == 1``.
    missing_projectors: NDArray

    @property
    def half_dof(self) -> float:
        """Half the real degrees of freedom of an entry: 1 if complex, and 0.5 if real."""
        return 1.0 if is_complex(self.atoms) else 0.5

    @property
    def n_snapshots(self) -> int:
        """The number of snapshots in a sample."""
        return len(self.atoms) * self.block_size

    @property
    def n_missing(self) -> int:
        """The total dimension of the blocks' missing subspaces."""
        if self.missing_projectors.ndim == 0:
            return 0
        return round(np.einsum("pii", self.missing_projectors).real.sum())

    @property
    def n_observed(self) -> int:
        """The number of observed entries in a sample."""
        return self.n_snapshots * self.atoms.shape[2] - self.n_missing

    def select_rows(self, rows: IntArray | slice) -> "SnapshotBatch":
        """Return the batch of the samples at ``rows``."""
        return self._replace(values=self.values[rows], mean_powers=self.mean_powers[rows])

    def convert_to_relative_variance(self, variance: float) -> FloatArray:
        """Return ``variance / mean_powers``, clipped below at ``MIN_NOISE_VARIANCE``."""
        return np.maximum(variance / self.mean_powers, MIN_NOISE_VARIANCE)

    def compute_covariances(self, powers: FloatArray, noise: FloatArray) -> NDArray:
        """Return ``atoms' diag(powers) atoms + noise * I + missing_projectors`` per block.

        ``powers`` is (n_rows, n_blocks or 1, n_atoms), and ``noise`` is (n_rows,).
        """
        covariances = (self.atoms.conj().swapaxes(1, 2) * powers[:, :, None]) @ self.atoms
        np.einsum("rpii->rpi", covariances)[:] += noise[:, None, None]
        return covariances + self.missing_projectors

    def compute_deviances(self, powers: FloatArray, noise: FloatArray) -> FloatArray:
        """Return each sample's negative log-likelihood, up to an additive constant."""
        covariances = self.compute_covariances(powers[:, None], noise)
        quadratic_forms = np.einsum(
            "rpkm,rpkm->r", self.values @ np.linalg.inv(covariances), self.values.conj()
        )
        log_determinants = np.linalg.slogdet(covariances)[1].sum(axis=1)
        # Each missing dimension has the eigenvalue 1 + noise; remove its contribution.
        log_determinants = log_determinants - self.n_missing * np.log1p(noise)
        return self.half_dof * (self.block_size * log_determinants + quadratic_forms.real)

    def compute_lmmse_step(
        self, residuals: NDArray, powers: FloatArray, noise: FloatArray
    ) -> tuple[NDArray, FloatArray, FloatArray]:
        """Run the step of :mod:`skcsen.operators._lmmse` on each block of ``residuals``.

        Returns
        -------
        correlations : ndarray of shape (n_rows, n_blocks, rank, n_atoms)
        precisions : ndarray of shape (n_rows, n_blocks, n_atoms)
        noise_ratios : ndarray of shape (n_rows,)
        """
        inverses = np.linalg.inv(self.compute_covariances(powers, noise))
        conjugate = self.atoms.conj()
        weighted_residuals = residuals @ inverses
        precisions = np.einsum("rpim,pim->rpi", self.atoms @ inverses, conjugate).real
        traces = np.einsum("rpii->r", inverses).real - self.n_missing / (1 + noise)
        energies = compute_squared_magnitudes(weighted_residuals).sum(axis=(1, 2, 3))
        noise_ratios = energies / (self.block_size * traces.clip(1e-300))
        return weighted_residuals @ conjugate.swapaxes(1, 2), precisions, noise_ratios


#: Maps a batch and its side information to a ``SolverResult`` in the normalised scale.
#: ``codes`` has shape (n_rows, n_blocks, rank, n_atoms); ``variances`` has no rank axis.
type SnapshotSolver = Callable[[SnapshotBatch, NDArray], SolverResult]


def make_snapshot_batch(
    measurement_model: MeasurementModel,
    X: NDArray,
    missing: BoolArray | None,
    return_q_factors: bool = False,
) -> tuple[SnapshotBatch, NDArray | None]:
    """Convert ``X``, (n_rows, n_snapshots, m), whose rows share the mask ``missing``.

    Returns
    -------
    snapshots : SnapshotBatch
    q_factors : ndarray or None
        If ``return_q_factors`` and samples were replaced by their R factors, the matrices
        that map codes of the R factors back to codes of the snapshots.
    """
    n_rows, block_size, _ = X.shape
    coordinates = measurement_model.coordinates
    values = measurement_model.prepare_rows(X.reshape(n_rows * block_size, -1), float)
    values = values.reshape(n_rows, 1, block_size, -1)
    atoms = measurement_model.atoms[None]
    missing_projectors = np.zeros(())
    if missing is not None and (missing == missing[0]).all():
        basis = compute_observed_basis(coordinates, missing[0])
        values = values @ basis
        atoms = atoms @ basis
    elif missing is not None:
        bases = (compute_observed_basis(coordinates, pattern) for pattern in missing)
        observed_projectors = np.array([basis @ basis.conj().T for basis in bases])
        values = values.swapaxes(1, 2) @ observed_projectors
        atoms = atoms @ observed_projectors
        block_size = 1
        missing_projectors = np.eye(observed_projectors.shape[1]) - observed_projectors
    q_factors = None
    if block_size > values.shape[3] and return_q_factors:
        q_factors, values = np.linalg.qr(values)
    elif block_size > values.shape[3]:
        values = np.asarray(np.linalg.qr(values, mode="r"))
    snapshots = SnapshotBatch(
        values=values,
        mean_powers=np.ones(n_rows),
        atoms=atoms,
        block_size=block_size,
        missing_projectors=missing_projectors,
    )
    mean_powers = compute_squared_magnitudes(values).sum(axis=(1, 2, 3)) / max(
        1, snapshots.n_observed
    )
    mean_powers[mean_powers == 0] = 1
    values = values / np.sqrt(mean_powers)[:, None, None, None]
    return snapshots._replace(values=values, mean_powers=mean_powers), q_factors


def make_snapshot_solver(
    measurement_model: MeasurementModel,
    solve: SnapshotSolver,
    outputs: Collection[str],
    n_snapshots: int,
    n_steps: int,
) -> BatchSolver:
    """Wrap ``solve`` as a batch solver that returns ``outputs`` in the input scale.

    ``n_steps`` is the cost of ``solve`` in LMMSE steps. Each row of a 2-D batch is treated
    as a sample with one snapshot.
    """
    n_atoms, n_measurements = measurement_model.atoms.shape
    needs_codes = "codes" in outputs or "signals" in outputs

    def solve_pattern(batch: MeasurementBatch, missing: BoolArray | None) -> SolverResult:
        """Solve samples that share the mask ``missing``, (n_snapshots, m)."""
        is_present = np.ones(n_snapshots, bool) if missing is None else ~missing.all(axis=1)
        X = batch.values if is_present.all() else batch.values[:, is_present]
        if missing is not None:
            missing = missing[is_present] if missing[is_present].any() else None
        snapshots, q_factors = make_snapshot_batch(
            measurement_model, X, missing=missing, return_q_factors=needs_codes
        )
        solution = solve(snapshots, batch.side_information)
        power_scales = snapshots.mean_powers[:, None] / measurement_model.norms**2
        powers = None if solution.powers is None else solution.powers * power_scales

        def insert_absent_snapshots(values: NDArray, fill_value: NDArray | int) -> NDArray:
            result = np.empty((len(X), n_snapshots, n_atoms), values.dtype)
            result[:, is_present] = values
            result[:, ~is_present] = fill_value
            return result

        codes = None
        if needs_codes:
            codes = solution.codes if q_factors is None else q_factors @ solution.codes
            codes = codes.reshape(len(X), -1, n_atoms) * np.sqrt(power_scales)[:, None]
            codes = insert_absent_snapshots(codes, 0)
        variances = None
        active_variances = None
        if "variances" in outputs and powers is not None:
            # In a snapshot with no measurements, a coefficient has its prior variance.
            variances = insert_absent_snapshots(
                solution.variances * power_scales[:, None], powers[:, None]
            )
            variances = measurement_model.compute_signal_variances(variances)
            active_variances = insert_absent_snapshots(
                solution.active_variances * power_scales[:, None], powers[:, None]
            )
        return solution._replace(
            codes=codes,
            variances=variances,
            active_variances=active_variances,
            powers=powers,
            noise=None,
        )

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        if batch.values.ndim == 2:
            solution = solve_batch(batch.reshape_to_snapshots())
            squeezed_fields = {
                name: getattr(solution, name)[:, 0]
                for name in ("codes", "variances", "active_variances")
                if getattr(solution, name) is not None
            }
            return solution._replace(**squeezed_fields)
        if batch.missing is None:
            return solve_pattern(batch, None)
        return merge_solutions(
            (rows, solve_pattern(batch.take(rows), pattern))
            for rows, pattern in group_by_pattern(batch.missing)
        )

    row_cost = 4.0 * n_steps * n_atoms * n_measurements * n_measurements
    row_width = n_atoms * max(n_measurements, n_snapshots * needs_codes)
    return BatchSolver(solve_batch, row_cost, row_width, supports_missing=True)
