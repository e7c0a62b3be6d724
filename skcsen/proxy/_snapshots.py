"""The proxy of a snapshot set: the square root of each atom's power over the snapshots."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, get_real_dtype, is_complex
from skcsen._base.rows import MeasurementBatch, SolverResult, solve_rows
from skcsen._base.saving import SavedRecord
from skcsen._base.snapshots import compute_snapshot_rms
from skcsen._base.threads import get_blas_thread_count
from skcsen._base.types import FloatArray, Prior
from skcsen._solvers.snapshots.activity import ActivityPrior
from skcsen._solvers.snapshots.batch import SnapshotBatch, make_snapshot_solver
from skcsen._solvers.snapshots.covariance import CovarianceFit
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen._solvers.snapshots.vamp import SnapshotVAMP
from skcsen._solvers.unrolled import N_ITERATIONS
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors._protocol import (
    fit_snapshot_prior,
    make_probability_function,
    make_snapshot_messages,
)
from skcsen.proxy._selection import analyze_training_data, impute_measurements


class SnapshotProxy(SavedRecord, kind="frame_proxy"):
    """Estimates atom powers by covariance fitting or, if ``activity`` is set, by VAMP."""

    sensing: MeasurementModel
    noise: NoiseModel
    activity: ActivityPrior | None = None
    prior: Prior | None = None

    @classmethod
    def fit(
        cls,
        training: SnapshotTrainingData,
        matrix: NDArray | None,
        *,
        uses_vamp: bool,
        prior: Prior | None,
    ) -> "SnapshotProxy | None":
        """Fit the proxy, or return None if no sensing matrix is given or estimable."""
        X, missing_mask, y = training.prepare_rows()
        noise = NoiseModel()
        targets = training.masks if y is None else y
        if (
            matrix is not None
            and targets is not None
            and matrix.shape[1] != targets.shape[1]
        ):
            matrix = None  # y contains coefficients in an unknown dictionary
        if y is not None:
            _, matrix, noise = analyze_training_data(
                impute_measurements(X, missing_mask, y, matrix), y, matrix
            )
        if matrix is None:
            return None
        has_real_signals = y is not None and not is_complex(y)
        model = MeasurementModel.from_operators(matrix, None, has_real_signals, noise)
        proxy = cls(model.drop_redundant_measurements(), noise)
        if uses_vamp:
            magnitudes = training.compute_code_amplitudes(proxy.sensing)
            proxy.activity, proxy.noise = training.learn(proxy.sensing, noise, magnitudes)
            proxy.prior = fit_snapshot_prior(prior, training, magnitudes)
        return proxy

    def predict(self, batch: MeasurementBatch) -> FloatArray:
        """Map snapshot sets, (n_rows, n_snapshots, m), to proxies, (n_rows, n_atoms)."""
        model = self.sensing
        covariance_fit = CovarianceFit.from_model(model, self.noise)
        messages = make_snapshot_messages(self.prior)
        vamp = SnapshotVAMP(
            covariance_fit,
            norms=model.norms,
            activity=self.activity,
            messages=messages,
            max_iter=N_ITERATIONS,
        )

        def solve_batch(
            snapshots: SnapshotBatch, prior_probabilities: FloatArray | None
        ) -> SolverResult:
            if self.activity:
                return vamp.solve(snapshots, prior_probabilities)
            return SolverResult(powers=covariance_fit.fit(snapshots)[0])

        n_rows, n_snapshots, _ = batch.values.shape
        batch_solver = make_snapshot_solver(
            model,
            solve=solve_batch,
            outputs=["powers"],
            n_snapshots=n_snapshots,
            n_steps=10,
        )
        batch_solver = batch_solver._replace(
            side_information=make_probability_function(self.prior, model.n_atoms),
            n_threads=get_blas_thread_count(),
        )
        proxies = np.zeros((n_rows, model.n_atoms), get_real_dtype(batch.values))
        nonzero_rows = np.flatnonzero(batch.values.any(axis=(1, 2)))
        if len(nonzero_rows):
            powers = solve_rows(batch_solver, batch.take(nonzero_rows), ["powers"]).powers
            proxies[nonzero_rows] = cast_to_precision(np.sqrt(powers), proxies.dtype)
        return proxies


def compute_snapshot_proxies(
    transform_rows: Callable[[MeasurementBatch], FloatArray], batch: MeasurementBatch
) -> FloatArray:
    """Apply ``transform_rows`` to a 2-D batch, or to each snapshot of a 3-D batch.

    For a 3-D batch, return the root mean square over the observed snapshots.
    """
    if batch.values.ndim == 2:
        return transform_rows(batch)
    n_rows, n_snapshots, _ = batch.values.shape
    proxies = compute_snapshot_rms(
        transform_rows(batch.reshape_to_rows()).reshape(n_rows, n_snapshots, -1)
    )
    observed_fractions = SnapshotTrainingData(batch).lengths / n_snapshots
    return proxies / np.sqrt(observed_fractions[:, None], dtype=proxies.dtype)
