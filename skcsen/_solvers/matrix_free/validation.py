"""Select a stage of a regularization path on held-out measurements (Ward, 2009)."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from skcsen._base.fitting import make_probe_rng
from skcsen._base.types import BoolArray
from skcsen.operators import Operator
from skcsen.operators._composed import WeightedOperator

#: The fraction of the measurements that is held out for validation.
VALIDATION_FRACTION = 0.05
#: The fraction of measurements, largest first, that is excluded from validation because the
#: other measurements cannot predict such values.
LARGEST_FRACTION = 0.02
#: The minimum relative decrease in validation error for a denser code to be selected.
MIN_IMPROVEMENT = 0.003
#: A path stops after ``N_STAGES_NO_CHANGE`` stages without improvement in which the mean
#: training error is below ``OVERFITTING_RATIO`` times the mean validation error.
N_STAGES_NO_CHANGE = 3
OVERFITTING_RATIO = 0.7


def split_measurements(x: NDArray) -> tuple[BoolArray, BoolArray]:
    """Return masks of the validation measurements and of the largest, for ``x``, (1, m)."""
    deviations = np.abs(x - np.median(x.real))
    is_large = deviations > np.quantile(deviations, 1 - LARGEST_FRACTION)
    is_validation = (make_probe_rng().random(x.shape) < VALIDATION_FRACTION) & ~is_large
    return is_validation, is_large


def select_best_stage[Parameter](
    generate_path: Callable[[Operator, NDArray], Iterator[tuple[NDArray, Parameter]]],
    A: Operator,
    x: NDArray,
) -> tuple[NDArray, Parameter]:
    """Return the stage with the lowest absolute validation error on ``x``, (1, m).

    ``generate_path(A, x)`` yields ``(codes, parameter)`` for increasingly dense codes.
    """
    is_validation, is_large = split_measurements(x)
    train_mask = (~is_validation).astype(np.float32)
    best_loss = np.inf
    n_overfitted_stages = 0
    for stage in generate_path(WeightedOperator(A, train_mask), x * train_mask):
        errors = np.abs(x - A.apply(stage[0]))
        validation_error = errors[is_validation].sum(dtype=float)
        large_error = errors[is_large].sum(dtype=float)
        train_error = errors[~is_validation & ~is_large].sum(dtype=float)
        loss = validation_error / VALIDATION_FRACTION + large_error
        if loss < (1 - MIN_IMPROVEMENT) * best_loss:
            best_stage = stage
            best_loss = loss
            n_overfitted_stages = 0
        elif (
            train_error / (1 - VALIDATION_FRACTION)
            < OVERFITTING_RATIO * validation_error / VALIDATION_FRACTION
        ):
            n_overfitted_stages += 1
        if n_overfitted_stages == N_STAGES_NO_CHANGE:
            break
    return best_stage
