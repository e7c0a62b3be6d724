"""Choose between message passing and the mixture, on held-out pairs."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from skcsen._base.holdout import (
    compute_log_errors,
    select_best_candidate,
    sort_nonzero_rows_first,
)
from skcsen._base.rows import BatchSolver, MeasurementBatch, solve_rows
from skcsen._base.threads import get_blas_thread_count
from skcsen._mixture.learning import MixtureLearner
from skcsen._solvers.codes import is_sparse
from skcsen._solvers.posterior import make_vamp_solver
from skcsen._solvers.problem import WhitenedProblem, learn_statistics
from skcsen.priors._mixture import VARIANCE_FLOORS, MixturePrior
from skcsen.priors._protocol import get_mixture_prior, make_denoiser

#: Each method is tried on as many rows as take about two seconds, within these counts. An
#: eighth of them may show that it has lost.
TRIAL_BUDGET, FEWEST_TRIALS, MOST_TRIALS = 1e10, 24, 192

METHODS = ("passing", "joined", "mixture")


def allowed_methods(solver: Any, y: np.ndarray | None) -> list[str]:
    """Return the methods that a solver's parameters allow, the likeliest to serve first."""
    prior, sensing, method = solver.prior, solver.sensing_, solver.method
    methods = list(METHODS if prior is None and y is not None else METHODS[:1])
    if mixture := get_mixture_prior(prior):
        is_fitted, method = mixture is not prior, method.replace("passing", "joined")
        has_zeros = mixture.amplitudes_ if is_fitted else y is None or is_sparse(y)
        methods = ["joined", "mixture"] if has_zeros else ["mixture", "joined"]
        if is_fitted and (mixture.is_over_codes_ or sensing.dictionary is not None):
            methods = ["joined" if mixture.is_over_codes_ else "mixture"]
    if (
        sensing.dictionary is not None
        and "mixture" in methods
        and (
            solver.positive or np.linalg.matrix_rank(sensing.synthesis) < sensing.n_features
        )
    ):
        methods.remove("mixture")  # its signals would have no codes
    if not methods or method not in ("auto", *methods):
        raise ValueError(
            f"method={method!r} cannot be used here; {methods or 'none'} can. All but "
            "'passing' need a MixturePrior, or no prior and training signals y. A frozen "
            "one that describes signals cannot be joined to a dictionary. The closed form "
            "needs a dictionary to span the signals, without positive=True."
        )
    return methods if method == "auto" else [method]


def choose_method(
    methods: Collection[str], learner: MixtureLearner, codes: np.ndarray, solver: Any
) -> tuple[str, float, BatchSolver]:
    """Return the best method, or of equals the simplest; its floor; and its trial plan."""
    dtype, stop = np.finfo(learner.X.dtype).dtype, (solver.max_iter, solver.tol)
    X, y, known = (array[learner.train_indices] for array in (learner.X, learner.y, codes))
    statistics = learn_statistics(
        solver.sensing_, X, y, known, solver.noise_, solver.positive
    )
    problem = WhitenedProblem(solver.sensing_, statistics)

    def trial(plan: BatchSolver) -> Callable[[np.ndarray], np.ndarray]:
        def losses(rows: np.ndarray) -> np.ndarray:
            found = solve_rows(
                plan,
                MeasurementBatch(learner.X[rows]),
                ["signals"],
                get_blas_thread_count(),
            )
            return compute_log_errors(found.signals, learner.y[rows], learner.outputs.scale)

        return losses

    def passing(prior: Any) -> BatchSolver:
        return make_vamp_solver(
            problem, make_denoiser(prior, problem, dtype), *stop, ["variances"]
        )

    plans = {("passing", VARIANCE_FLOORS[0]): passing(None)}
    if learner.validation_decoder:
        plans["mixture", VARIANCE_FLOORS[0]] = learner.validation_decoder.make_batch_solver(
            True
        )
    prior = MixturePrior()._set_from_learner(
        learner, learner.train_indices, codes, statistics.amplitudes
    )
    for floor in VARIANCE_FLOORS:
        prior.floor_ = floor
        plans["joined", floor] = passing(prior)
    count = int(np.clip(TRIAL_BUDGET / problem.cost, FEWEST_TRIALS, MOST_TRIALS))
    trials = {name: trial(plan) for name, plan in plans.items() if name[0] in methods}
    held = sort_nonzero_rows_first(learner.validation_indices, learner.y)
    best = select_best_candidate(trials, held[:count], count // 8)
    return *best, plans[best]
