"""Estimate each atom's activity, and the noise variance, from training snapshots."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.arrays import (
    cast_to_precision,
    compute_squared_magnitudes,
    generate_row_slices,
    get_nonzero_row_mask,
    get_rounding_tolerance,
    is_complex,
    mask_largest_coefficients,
    subsample_rows,
)
from skcsen._base.missing import group_by_pattern
from skcsen._base.rows import MeasurementBatch, SolverResult, solve_rows
from skcsen._base.snapshots import check_snapshot_signals, group_snapshot_samples
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray, IntArray, Shape
from skcsen._base.validation import AXES_HINT
from skcsen._solvers.codes import compute_dense_codes, is_orthonormal, is_sparse
from skcsen._solvers.snapshots.activity import ActivityPrior
from skcsen._solvers.snapshots.batch import (
    SnapshotBatch,
    make_snapshot_batch,
    make_snapshot_solver,
)
from skcsen._solvers.snapshots.covariance import CovarianceFit
from skcsen._solvers.snapshots.pursuit import solve_simultaneous_omp
from skcsen.operators._adapter import CheckedMatrix
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel

#: The multiplication budget, at one LMMSE step per sample, that sets the subsample size for
#: fitting atom powers when ``y`` contains masks.
MAX_FIT_COST = 1e10
#: The bounds on the subsample size for fitting atom powers.
MIN_FIT_SAMPLES = 50
MAX_FIT_SAMPLES = 2000


class SnapshotTrainingData(NamedTuple):
    """Training snapshots, with their signals, their support masks, or neither."""

    batch: MeasurementBatch
    signals: Any = None  # (n_rows, n_snapshots, n_features), or None
    masks: Any = None  # (n_rows, n_atoms), or None
    groups: NDArray | None = None  # (n_rows,): samples of one group are held out together

    @classmethod
    def from_user_data(
        cls,
        estimator: BaseEstimator,
        batch: MeasurementBatch,
        y: ArrayLike | None,
        sample_groups: ArrayLike | None,
        allow_complex: bool,
    ) -> tuple["SnapshotTrainingData", Shape]:
        """Validate ``y``, and return the training data and the shape of one signal."""
        targets, signal_shape = check_snapshot_signals(
            estimator, y, batch.values, allow_complex
        )
        groups = group_snapshot_samples(batch.values, targets, sample_groups)
        if targets.ndim == 3:
            return cls(batch, signals=targets, groups=groups), signal_shape
        return cls(batch, masks=targets != 0, groups=groups), signal_shape

    def check_shapes(
        self,
        matrix: CheckedMatrix | None,
        dictionary: CheckedMatrix | None,
        is_learned: bool = False,
    ) -> None:
        """Check that snapshots are on axis 1, and that ``masks`` has one column per atom.

        The masks are not checked if the dictionary ``is_learned``.
        """
        _, n_snapshots, n_columns = self.batch.values.shape
        operator = dictionary if matrix is None else matrix
        if operator is not None:
            n_measurements = operator.shape[1 if matrix is None else 0]
            if n_snapshots == n_measurements != n_columns:
                raise ValueError(
                    f"X must have {n_measurements} measurements on axis 2; got shape "
                    f"{self.batch.values.shape}. {AXES_HINT}"
                )
        if self.masks is None or is_learned:
            return
        if dictionary is not None:
            n_atoms = dictionary.shape[0]
        elif matrix is not None:
            n_atoms = matrix.shape[1]
        else:
            raise ValueError(
                "A 2-D y (support masks) with a 3-D X requires a sensing_matrix; got "
                "sensing_matrix=None."
            )
        if self.masks.shape[1] != n_atoms:
            raise ValueError(
                f"A 2-D y (support masks) with a 3-D X must have {n_atoms} columns, one "
                f"per atom; got shape {self.masks.shape}."
            )

    def prepare_rows(self) -> tuple[NDArray, BoolArray | None, NDArray | None]:
        """Return ``X``, its missing mask and ``y``, with one row per observed snapshot."""
        X, _, missing = self.batch.reshape_to_rows()
        y = None if self.signals is None else self.signals.reshape(len(X), -1)
        if missing is None or missing.all():
            return X, missing, y
        is_present = ~missing.all(axis=1)
        missing = missing[is_present]
        y = None if y is None else y[is_present]
        return X[is_present], missing if missing.any() else None, y

    @property
    def lengths(self) -> IntArray:
        """Each sample's number of snapshots that are not entirely missing, at least 1."""
        values, _, missing = self.batch
        if missing is None:
            return np.full(len(values), values.shape[1])
        return (~missing.all(axis=2)).sum(axis=1).clip(1)

    def compute_code_amplitudes(
        self, measurement_model: MeasurementModel, n_nonzero_coefs: int | None = None
    ) -> FloatArray | None:
        """Return the root mean square over snapshots of sparse codes, (n_rows, n_atoms).

        Codes keep at most ``n_nonzero_coefs`` atoms. By default, those that are not exactly
        sparse keep ``min(m, n_atoms) // 2``. Without ``signals``, the result is ``masks``
        as floats, or ``None``.
        """
        y = self.signals
        n_atoms, n_measurements = measurement_model.atoms.shape
        if y is None:
            return None if self.masks is None else 1.0 * self.masks
        n_rows, n_snapshots, n_features = y.shape
        max_atoms = n_nonzero_coefs or max(1, min(n_measurements, n_atoms) // 2)
        if measurement_model.dictionary is not None:
            dictionary = measurement_model.synthesis
            coding_model = MeasurementModel.from_operators(
                sensor=None,
                dictionary=dictionary + 0j if is_complex(y) else dictionary,
                real_codes=measurement_model.coordinates.is_split,
            )
            if not is_orthonormal(coding_model.atoms):
                return self._compute_omp_amplitudes(coding_model, max_atoms)
        code_norms = np.empty((n_rows, n_atoms))
        for rows in generate_row_slices(n_rows, n_snapshots * n_atoms):
            signals = cast_to_precision(y[rows], float).reshape(-1, n_features)
            codes = compute_dense_codes(measurement_model, signals)
            energies = (
                compute_squared_magnitudes(codes)
                .reshape(-1, n_snapshots, n_atoms)
                .sum(axis=1)
            )
            code_norms[rows] = np.sqrt(energies)
        if measurement_model.dictionary is not None:
            code_norms[code_norms < 1e-6 * code_norms.max(axis=1, keepdims=True)] = 0
        if n_nonzero_coefs or not is_sparse(code_norms):
            code_norms *= mask_largest_coefficients(code_norms, max_atoms)
        return code_norms / np.sqrt(self.lengths)[:, None]

    def _compute_omp_amplitudes(
        self, coding_model: MeasurementModel, max_atoms: int
    ) -> FloatArray:
        """Return the root mean square of the simultaneous OMP codes of ``signals``."""
        rounding_tolerance = max(get_rounding_tolerance(self.signals.dtype), 1e-6)

        def compute_code_energies(snapshots: SnapshotBatch, _: object) -> SolverResult:
            solution = solve_simultaneous_omp(
                snapshots,
                n_nonzero_coefs=max_atoms,
                noise_variance=None,
                tol=None,
                rounding_tolerance=rounding_tolerance,
            )
            return solution._replace(
                powers=compute_squared_magnitudes(solution.codes).sum(axis=(1, 2))
            )

        batch_solver = make_snapshot_solver(
            coding_model,
            solve=compute_code_energies,
            outputs=["powers"],
            n_snapshots=self.signals.shape[1],
            n_steps=1,
        )
        energies = solve_rows(
            batch_solver, MeasurementBatch(self.signals), ["powers"]
        ).powers
        return np.sqrt(energies / self.lengths[:, None])

    def learn(
        self,
        measurement_model: MeasurementModel,
        noise: NoiseModel,
        amplitudes: FloatArray | None,
    ) -> tuple[ActivityPrior | None, NoiseModel]:
        """Fit the activity to ``amplitudes``, from :meth:`compute_code_amplitudes`.

        With ``masks``, the powers come from a covariance fit on each support, which also
        estimates ``noise.variance`` unless it is fixed. Returns the activity and the noise.
        """
        gamma_shapes = self.lengths * (1.0 if is_complex(measurement_model.atoms) else 0.5)
        if amplitudes is None:
            return None, noise
        if self.signals is not None:
            return ActivityPrior.from_powers(amplitudes**2, gamma_shapes), noise
        n_atoms, m = measurement_model.atoms.shape
        step_cost = 4 * n_atoms * m * m
        n_samples = int(np.clip(MAX_FIT_COST / step_cost, MIN_FIT_SAMPLES, MAX_FIT_SAMPLES))
        subset = subsample_rows(np.arange(len(amplitudes)), n_samples)
        solver = CovarianceFit.from_model(measurement_model, noise)
        X, _, missing = self.batch.take(subset)
        if missing is None:
            missing = np.zeros(X.shape, bool)
        masks = self.masks[subset]
        powers = np.zeros(masks.shape)
        noise_variances = np.full(len(subset), np.nan)
        for pattern_rows, pattern in group_by_pattern(missing):
            is_present = ~pattern.all(axis=1)
            if not is_present.any():
                continue
            present_pattern = pattern[is_present] if pattern[is_present].any() else None
            for chunk in generate_row_slices(len(pattern_rows), n_atoms * m):
                rows = pattern_rows[chunk]
                snapshots, _ = make_snapshot_batch(
                    measurement_model, X[rows][:, is_present], present_pattern
                )
                relative_powers, relative_noise = solver.fit(snapshots, masks[rows])
                scales = snapshots.mean_powers
                powers[rows] = (
                    relative_powers * scales[:, None] / measurement_model.norms**2
                )
                noise_variances[rows] = relative_noise * scales
        # The noise is identifiable only if the support leaves residual degrees of freedom.
        is_identifiable = (masks.sum(axis=1) < 0.9 * m) & ~np.isnan(noise_variances)
        if not noise.is_fixed and is_identifiable.any():
            entry_variance = np.median(noise_variances[is_identifiable])
            variance = entry_variance / measurement_model.convert_noise_variance(1)
            noise = replace(noise, variance=float(variance))
        activity = ActivityPrior.from_powers(powers, gamma_shapes[subset])
        activity.frequencies = estimate_atom_frequencies(
            self.masks[get_nonzero_row_mask(self.masks)]
        )
        return activity, noise
