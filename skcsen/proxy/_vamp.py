"""The VAMP proxy, which recovers the random signs and phases that regression cannot."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.special import logit

from skcsen._base.arrays import (
    cast_to_precision,
    get_real_dtype,
    is_complex,
    join_complex_parts,
    split_complex_parts,
)
from skcsen._base.missing import group_by_pattern
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult, solve_rows
from skcsen._base.saving import SavedRecord
from skcsen._base.threads import get_blas_thread_count
from skcsen._base.types import FloatArray, Prior
from skcsen._base.wrappers import list_fitted_steps
from skcsen._solvers.codes import compute_training_codes
from skcsen._solvers.posterior import MIN_ROWS, compute_whitened_posterior
from skcsen._solvers.problem import TrainingStatistics, WhitenedProblem, learn_statistics
from skcsen._solvers.unrolled import MIN_ACTIVE_MAGNITUDE, N_ITERATIONS, UnrolledVAMP
from skcsen._solvers.vamp import Denoiser, State
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors import DBNSupportPrior, IndependentSupportPrior, RBMSupportPrior
from skcsen.priors._messages import make_layered_messages
from skcsen.priors._protocol import (
    get_network_prior,
    make_denoiser,
    make_probability_function,
)

#: The priors that :meth:`VAMPProxy.make_unrolled_vamp` can express in backend operations.
EXPORTABLE_PRIORS = (IndependentSupportPrior, RBMSupportPrior, DBNSupportPrior)
#: The index of the prior log-odds in the state of :class:`UnrolledVAMP`.
LOG_ODDS_INDEX = 5


class VAMPProxy(SavedRecord, kind="passing"):
    """A proxy that runs ``N_ITERATIONS`` VAMP iterations. ``prior`` is fitted, or None."""

    sensing: MeasurementModel
    statistics: TrainingStatistics
    prior: Prior | None = None

    @classmethod
    def fit(
        cls, X: NDArray, y: NDArray, *, matrix: NDArray, noise: NoiseModel
    ) -> "VAMPProxy":
        """Fit the amplitude and noise statistics to measurements ``X`` of signals ``y``."""
        model = MeasurementModel.from_operators(
            matrix, None, not is_complex(y), noise
        ).drop_redundant_measurements()
        codes = compute_training_codes(model, y, False, share=0.25)
        return cls(
            model,
            learn_statistics(
                model, X, signals=y, codes=codes, noise_model=noise, positive=False
            ),
        )

    @cached_property
    def problem(self) -> WhitenedProblem:
        """The whitened measurement model."""
        return WhitenedProblem(self.sensing, self.statistics)

    def predict_batch(
        self, batch: MeasurementBatch, fallback: FloatArray | None
    ) -> FloatArray:
        """Run :meth:`predict` on the observed measurements of each missing-data pattern."""
        X = batch.values
        if batch.missing is None:
            return self.predict(X, fallback)
        proxies = np.zeros((len(X), self.sensing.n_atoms), get_real_dtype(X))
        for rows, missing_mask in group_by_pattern(batch.missing):
            if missing_mask.all():
                continue
            proxy = self
            if missing_mask.any():
                statistics = self.statistics.drop_measurements(missing_mask)
                proxy = replace(self, statistics=statistics)
            proxies[rows] = proxy.predict(
                X[rows], None if fallback is None else fallback[rows]
            )
        return proxies

    def predict(self, X: NDArray, fallback: FloatArray | None = None) -> FloatArray:
        """Return the proxies, (n_rows, n_atoms), of the measurements ``X``.

        Each is blended with its row of ``fallback``, if that is given, with a weight that
        increases with the row's noise and posterior variance.
        """
        problem = self.problem
        dtype = get_real_dtype(X)
        if get_network_prior(self.prior):
            return self._predict_with_network(X)
        unrolled = self._unrolled_factory(dtype)
        n_atoms, n_measurements = problem.whitened_model.atoms.shape
        compute_probabilities = make_probability_function(self.prior, n_atoms)

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            rows = problem.whitened_model.prepare_rows(batch.values)
            state, excess_gains = unrolled.start(
                split_complex_parts(rows) if is_complex(rows) else rows
            )
            # side_information is [prior probabilities, fallback]; either may be absent.
            batch_fallback = None
            if fallback is not None:
                batch_fallback = batch.side_information[:, -n_atoms:]
            if compute_probabilities and not unrolled.sweep:
                probabilities = batch.side_information[:, :n_atoms]
                state[LOG_ODDS_INDEX] = _compute_log_odds(probabilities, dtype)
            denoiser = None
            if hasattr(self.prior, "denoise"):
                denoiser = self._make_split_denoiser(state[LOG_ODDS_INDEX], dtype)
            for _ in range(N_ITERATIONS):
                state = unrolled.step(state, denoiser)
            proxies = unrolled.compute_outputs(state, excess_gains, batch_fallback)
            return SolverResult(signals=cast_to_precision(proxies, dtype))

        row_cost = N_ITERATIONS * n_atoms * (2.0 * n_measurements + 500)
        # Overestimate `row_width` to reduce the chunk size, so that each chunk fits in the
        # CPU cache.
        row_width = 4 * n_atoms
        batch_solver = BatchSolver(
            solve_batch, row_cost, row_width, 64, n_threads=get_blas_thread_count()
        )
        blocks = (
            [compute_probabilities(MeasurementBatch(X))] if compute_probabilities else []
        )
        if fallback is not None:
            blocks.append(fallback)
        side_information = np.hstack(blocks) if blocks else None
        return solve_rows(
            batch_solver, MeasurementBatch(X, side_information), ["signals"]
        ).signals

    def _predict_with_network(self, X: NDArray) -> FloatArray:
        """Return the proxies under a ``NetworkPrior``, iterating until convergence."""
        problem = self.problem
        dtype = get_real_dtype(X)
        floors = MIN_ACTIVE_MAGNITUDE * np.sqrt(self.statistics.amplitudes.variances)

        def solve_batch(batch: MeasurementBatch) -> SolverResult:
            posterior = compute_whitened_posterior(
                batch, problem, self._denoiser_factory(dtype), tol=1e-3
            )
            codes = posterior.means / problem.gains
            # Bound `magnitudes` below by `floors` times the activity probability, so that a
            # small active coefficient is distinguishable from an inactive coefficient.
            magnitudes = np.maximum(np.abs(codes), floors * posterior.probabilities)
            proxies = magnitudes if is_complex(codes) else np.sign(codes) * magnitudes
            return SolverResult(signals=proxies)

        batch_solver = BatchSolver(solve_batch, problem.cost, len(floors), MIN_ROWS)
        solution = solve_rows(batch_solver, MeasurementBatch(X), ["signals"])
        return cast_to_precision(solution.signals, dtype)

    def make_unrolled_vamp(self, xp: ModuleType) -> UnrolledVAMP:
        """Return the float32 iterations in the array module ``xp``, for export."""
        prior = list_fitted_steps(self.prior)[-1]
        if prior is not None and type(prior) not in EXPORTABLE_PRIORS:
            names = ", ".join(prior_class.__name__ for prior_class in EXPORTABLE_PRIORS)
            raise TypeError(
                f"prior must be None or one of {names} to export the proxy; got "
                f"prior={type(prior).__name__}."
            )
        unrolled = UnrolledVAMP(self.problem, np.float32, None, xp)
        if hasattr(prior, "_rbm_layers"):
            unrolled.sweep = make_layered_messages(
                prior._rbm_layers, logit(prior.marginals_), dtype=np.float32, xp=xp
            )
        elif prior is not None:
            unrolled.log_odds = _compute_log_odds(prior.marginals_, np.float32)
        return unrolled

    @cached_property
    def _unrolled_factory(self) -> Callable[[np.dtype], UnrolledVAMP]:
        """A memoized function from a dtype to the NumPy iterations."""
        make_messages = getattr(self.prior, "make_messages", None)

        def make_iterations(dtype: np.dtype) -> UnrolledVAMP:
            messages = make_messages(dtype) if make_messages else None
            return UnrolledVAMP(self.problem, dtype, messages)

        return cache(make_iterations)

    @cached_property
    def _denoiser_factory(self) -> Callable[[np.dtype], Denoiser]:
        """A memoized function from a dtype to the denoiser of ``prior``."""
        return cache(lambda dtype: make_denoiser(self.prior, self.problem, dtype))

    def _make_split_denoiser(
        self, log_odds: FloatArray, dtype: np.dtype
    ) -> Callable[[FloatArray, FloatArray], tuple[FloatArray, FloatArray]]:
        """Return a stateful denoiser of codes split into real and imaginary parts."""
        state: State = {"log_odds": log_odds}
        iterations = count(1)
        denoise = self._denoiser_factory(dtype)
        n_parts = 1 + is_complex(self.problem.whitened_model.atoms)

        def denoise_parts(r: FloatArray, t: FloatArray) -> tuple[FloatArray, FloatArray]:
            codes = join_complex_parts(r) if n_parts == 2 else r
            means, variances, _ = denoise(codes, n_parts * t, state, next(iterations))
            return split_complex_parts(
                means
            ) if n_parts == 2 else means, variances / n_parts

        return denoise_parts


def _compute_log_odds(probabilities: FloatArray, dtype: DTypeLike) -> FloatArray:
    return logit(probabilities.astype(float).clip(1e-6, 1 - 1e-6)).astype(dtype)
