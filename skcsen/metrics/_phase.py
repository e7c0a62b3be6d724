"""The empirical phase transition of a solver, over measurement rate and sparsity."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.isotonic import isotonic_regression
from sklearn.utils import Bunch
from sklearn.utils.parallel import Parallel, delayed

from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.progress import make_progress_bar
from skcsen._base.types import FloatArray, IntArray
from skcsen._base.validation import (
    check_integer_range,
    check_real_number,
    convert_to_numeric,
)
from skcsen.datasets import make_sparse_signals
from skcsen.metrics._reconstruction import prd
from skcsen.sensing import CompressiveSensor


def phase_transition(
    solver: BaseEstimator,
    rates: ArrayLike,
    sparsities: ArrayLike,
    *,
    n_features: int = 256,
    signals: ArrayLike | None = None,
    training_signals: ArrayLike | None = None,
    sensor: CompressiveSensor | None = None,
    n_trials: int = 20,
    n_matrices: int = 1,
    tol: float = 0.1,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool | None = None,
) -> Bunch:
    """Measure a solver's success rate on a grid of measurement rates and sparsities.

    A recovery is successful if its relative error is at most ``tol``. The transition is the
    sparsity at which the success rate is 0.5. With the same ``random_state``, all solvers
    are evaluated on the same matrices and signals.

    Parameters
    ----------
    solver : estimator
        An estimator with a ``sensing_matrix`` parameter whose ``predict`` returns signals.
        It is cloned and fitted for each matrix.
    rates : array-like of shape (n_rates,)
        Values of ``n_measurements / n_features``.
    sparsities : array-like of shape (n_sparsities,)
        Fractions of non-zero features, in increasing order.
    n_features : int, default=256
        The length of the generated signals, which have Gaussian values on uniformly random
        supports.
    signals : array-like of shape (n_samples, n_features), default=None
        Test signals to use in place of generated ones. Each is assigned to the nearest
        value in ``sparsities``.
    training_signals : array-like of shape (n_training, n_features), default=None
        Signals on which the solver is fitted.
    sensor : CompressiveSensor, default=None
        Defines the matrix ensemble and the noise. ``None`` is Gaussian, without noise.
    n_trials : int, default=20
        The number of signals per matrix and sparsity. With ``signals``, it is a maximum.
    n_matrices : int, default=1
        The number of matrices per rate.
    tol : float, default=0.1
        The maximum relative error of a successful recovery.
    n_jobs : int, default=None
        The number of matrices that joblib processes in parallel.
    random_state : int, RandomState, Generator or None, default=None
        The seed of the matrices and the signals.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long computations in a
        terminal or notebook.

    Returns
    -------
    result : Bunch
        ``rates`` and ``sparsities``; ``success``, of shape (n_rates, n_sparsities), which
        is NaN for a sparsity without signals; and ``transition``, of shape (n_rates,),
        which is NaN where the success rate does not cross 0.5 within the grid.

    Examples
    --------
    >>> from skcsen import OMPRecovery
    >>> result = phase_transition(
    ...     OMPRecovery(), [0.5], [0.05, 0.45], n_features=128, random_state=0
    ... )
    >>> result.success
    array([[1., 0.]])
    """
    rate_grid = _check_fractions(rates, "rates")
    sparsity_grid = _check_fractions(sparsities, "sparsities")
    if np.any(np.diff(sparsity_grid) <= 0):
        raise ValueError(
            "sparsities must be in strictly increasing order; got "
            f"sparsities={sparsity_grid}."
        )
    check_integer_range(n_features, "n_features")
    check_integer_range(n_trials, "n_trials")
    check_integer_range(n_matrices, "n_matrices")
    check_real_number(tol, "tol")
    test_rows = _check_optional_signals(signals, "signals")
    train_rows = _check_optional_signals(training_signals, "training_signals")
    if test_rows is None and train_rows is not None:
        n_features = train_rows.shape[1]
    sensor = CompressiveSensor() if sensor is None else sensor
    rng = make_rng(random_state)

    def generate_jobs() -> Iterator[object]:
        for rate in np.repeat(rate_grid, n_matrices):
            signals_by_sparsity = _sample_signals(
                test_rows, sparsity_grid, n_features=n_features, n_trials=n_trials, rng=rng
            )
            trial_sensor = clone(sensor).set_params(
                measurement_rate=rate, n_measurements=None, random_state=draw_seed(rng)
            )
            yield delayed(_count_successes)(
                solver,
                trial_sensor,
                signals_by_sparsity=signals_by_sparsity,
                training_signals=train_rows,
                tol=tol,
            )
            # Update `progress_bar` on task dispatch, because some joblib backends do not
            # report task completion.
            progress_bar.update()

    n_rates = len(rate_grid)
    with make_progress_bar(
        n_rates * n_matrices, "Phase transition", verbose, unit="matrix"
    ) as progress_bar:
        counts = Parallel(n_jobs, pre_dispatch="n_jobs")(generate_jobs())
    totals = np.reshape(counts, (n_rates, n_matrices, 2, len(sparsity_grid))).sum(axis=1)
    success_counts = totals[:, 0]
    trial_counts = totals[:, 1]
    success_rates = np.where(
        trial_counts > 0, success_counts / np.maximum(trial_counts, 1), np.nan
    )
    transitions = [
        _interpolate_transition(sparsity_grid, success_rates[index], trial_counts[index])
        for index in range(n_rates)
    ]
    return Bunch(
        rates=rate_grid,
        sparsities=sparsity_grid,
        success=success_rates,
        transition=np.array(transitions),
    )


def _check_fractions(values: ArrayLike, name: str) -> FloatArray:
    fractions = convert_to_numeric(np.atleast_1d(values), name, allow_complex=False)
    if fractions.ndim != 1 or fractions.min() <= 0 or fractions.max() > 1:
        raise ValueError(
            f"{name} must be a 1-D array of values in (0, 1]; got shape {fractions.shape} "
            f"with values from {fractions.min()} to {fractions.max()}."
        )
    return fractions


def _check_optional_signals(signals: ArrayLike | None, name: str) -> NDArray | None:
    if signals is None:
        return None
    array = convert_to_numeric(signals, name)
    return array.reshape(len(array), -1)


def _sample_signals(
    signals: NDArray | None,
    sparsities: FloatArray,
    *,
    n_features: int,
    n_trials: int,
    rng: np.random.Generator,
) -> list[NDArray]:
    """Return the test signals of each sparsity: a subset of ``signals``, or generated."""
    if signals is None:
        nonzero_counts = np.maximum(1, np.round(sparsities * n_features)).astype(int)
        return [
            make_sparse_signals(
                n_trials, n_features, n_nonzero_coefs=count, random_state=rng
            )
            for count in nonzero_counts
        ]
    signal_sparsities = np.count_nonzero(signals, axis=1) / signals.shape[1]
    # The bin edges are the midpoints of padded_grid. Odd reflection centres the first and
    # last bins on their sparsities, and a single bin covers all of [0, 1].
    if len(sparsities) > 1:
        padded_grid = np.pad(sparsities, 1, mode="reflect", reflect_type="odd")
    else:
        padded_grid = np.r_[-1, sparsities, 2]
    bin_edges = (padded_grid[:-1] + padded_grid[1:]) / 2
    bin_indices = np.digitize(signal_sparsities, bin_edges) - 1
    if not np.isin(bin_indices, range(len(sparsities))).any():
        raise ValueError(
            "signals must have a row whose fraction of non-zeros is in the range of "
            f"sparsities, [{bin_edges[0]:.3f}, {bin_edges[-1]:.3f}); got fractions from "
            f"{signal_sparsities.min():.3f} to {signal_sparsities.max():.3f}."
        )
    return [
        signals[rng.permutation(np.flatnonzero(bin_indices == index))[:n_trials]]
        for index in range(len(sparsities))
    ]


def _count_successes(
    solver: BaseEstimator,
    sensor: CompressiveSensor,
    *,
    signals_by_sparsity: list[NDArray],
    training_signals: NDArray | None,
    tol: float,
) -> IntArray:
    """Return the success counts and trial counts, (2, n_sparsities), for one matrix."""
    signals = np.vstack(signals_by_sparsity)
    sensor.fit(signals if training_signals is None else training_signals)
    X = sensor.transform(signals)
    solver = clone(solver).set_params(sensing_matrix=sensor.components_)
    if training_signals is None:
        solver.fit(X)
    else:
        solver.fit(sensor.transform(training_signals), training_signals)
    is_success = np.asarray(prd(signals, solver.predict(X), average=False)) <= 100 * tol
    trial_counts = [len(rows) for rows in signals_by_sparsity]
    successes_by_sparsity = np.split(is_success, np.cumsum(trial_counts)[:-1])
    success_counts = [successes.sum() for successes in successes_by_sparsity]
    return np.array([success_counts, trial_counts])


def _interpolate_transition(
    sparsities: FloatArray, success_rates: FloatArray, trial_counts: IntArray
) -> float:
    """Return the sparsity where the decreasing isotonic fit to ``success_rates`` is 0.5."""
    has_trials = trial_counts > 0
    fitted_rates = isotonic_regression(
        success_rates[has_trials], sample_weight=trial_counts[has_trials], increasing=False
    )
    return float(
        np.interp(-0.5, -fitted_rates, sparsities[has_trials], left=np.nan, right=np.nan)
    )
