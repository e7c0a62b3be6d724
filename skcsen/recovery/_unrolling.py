"""Train the unrolled layers or the prior of plug-and-play, and validate the layers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import is_complex
from skcsen._base.callbacks import propagate_callbacks
from skcsen._base.grid import has_channels
from skcsen._base.holdout import compute_log_errors
from skcsen._base.image_set import MIN_IMAGE_LENGTH, ImageSet
from skcsen._base.types import FloatArray, IntArray, Shape, Tensor
from skcsen._networks.network import concatenate_histories, initialize_training_state
from skcsen._unrolled.blocks import (
    MAX_PIXELS,
    BlockEstimators,
    BlockProducts,
    compute_block_covariance,
    make_matrix_product,
)
from skcsen._unrolled.layers import make_initial_parameters
from skcsen._unrolled.learning import TrainingBudget, train_layers
from skcsen._unrolled.model import UnrolledNetwork
from skcsen._unrolled.tasks import (
    compute_window_shape,
    make_whole_image_task,
    make_window_task,
)
from skcsen.operators import BlockOperator
from skcsen.operators._adapter import convert_to_operator

if TYPE_CHECKING:
    from skcsen.recovery._plug_and_play import PlugAndPlayRecovery

#: The minimum number of training values for which the layers are trained by default.
MIN_TRAINING_VALUES = 2**17
#: The maximum number of real values per image in whole-image training (about 2 GB).
MAX_IMAGE_VALUES = 2**18
#: The maximum number of values used to validate the trained layers.
MAX_VALIDATION_VALUES = 2**18
#: The maximum number of images on which two solvers are compared.
MAX_VALIDATION_SAMPLES = 32


class BlockSensing(NamedTuple):
    """A real matrix, (m, height * width), that measures each 2-D block of an image."""

    matrix: FloatArray
    block_shape: Shape


def learn_from_images(
    solver: "PlugAndPlayRecovery", y: NDArray, groups: IntArray, deadline: float
) -> None:
    """Train the layers of ``solver`` on ``y`` if feasible, and else fine-tune its prior."""
    grid = solver.signal_shape_
    measurement_model = solver.sensing_
    split_rng, rng = initialize_training_state(solver)
    y = y.real if solver.is_real_ or not measurement_model.supports_complex else y + 0j
    images = y.reshape(-1, *grid)
    block_sensing = _get_block_parameters(solver)
    is_image = (len(grid) == 2 or has_channels(grid)) and min(grid[:2]) >= MIN_IMAGE_LENGTH
    fits_in_memory = y.shape[1] * (1 + is_complex(y)) <= MAX_IMAGE_VALUES
    if is_image and (block_sensing or fits_in_memory):
        can_crop = isinstance(measurement_model.sensor, BlockOperator) and bool(
            block_sensing
        )
        validation_images, train_images = ImageSet(images).split(
            groups, split_rng, can_crop
        )
        should_train = solver.n_training_steps or train_images.size >= MIN_TRAINING_VALUES
        if validation_images.items and should_train:
            budget = TrainingBudget(
                solver.n_training_steps,
                deadline,
                split=split_rng,
                rng=rng,
                verbose=solver.verbose,
            )
            _train_unrolled_network(
                solver,
                validation_images=validation_images,
                train_images=train_images,
                block_sensing=block_sensing,
                budget=budget,
            )
            evaluate_trained_layers(solver, validation_images, rng)
            return
    prior = solver.prior_
    solver_params = {
        "max_iter": solver.n_training_steps,
        "max_time": solver.max_time,
        "random_state": solver.seed_,
        "verbose": solver.verbose,
    }
    inherited_params = {
        name: value for name, value in solver_params.items() if getattr(prior, name) is None
    }
    with propagate_callbacks(prior, name="fit-prior"):
        prior.set_params(**inherited_params, warm_start=True)
        prior.fit(images, sample_groups=groups)
    solver.history_ = prior.history_


def _get_block_parameters(solver: "PlugAndPlayRecovery") -> BlockSensing | None:
    """Return the block matrix and shape, if one real matrix measures each 2-D block.

    The noise must also be white and Gaussian, with zero mean.
    """
    sensor = solver.sensing_.sensor
    grid = solver.signal_shape_
    if isinstance(sensor, BlockOperator) and sensor.signal_shape == grid:
        matrix = sensor.matrix
        block_shape = sensor.block_shape
    elif isinstance(sensor, np.ndarray):
        matrix = sensor
        block_shape = grid
    else:
        return None
    has_white_noise = (
        solver.noise_.whitener is None
        and solver.noise_.offset is None
        and not solver._has_poisson_noise
    )
    is_2d_block = (
        len(block_shape) > 1 and math.prod(block_shape[:2]) == matrix.shape[1] <= MAX_PIXELS
    )
    if has_white_noise and is_2d_block and not is_complex(matrix):
        return BlockSensing(matrix, block_shape[:2])
    return None


def make_block_estimators(
    matrix: FloatArray,
    block_shape: Shape,
    covariance: FloatArray,
    train_images: ImageSet,
    noise_variance: float,
) -> BlockEstimators:
    """Return a block's linear estimators, at the SNR of a median training image."""
    relative_variance = noise_variance / train_images.contrast**2
    return BlockEstimators.from_matrix(matrix, block_shape, covariance, relative_variance)


def evaluate_trained_layers(
    solver: "PlugAndPlayRecovery", validation_images: ImageSet, rng: np.random.Generator
) -> None:
    """Set ``is_unrolled_`` if the layers have a lower error than the plain iterations."""
    A = solver.sensing_.signal_operator
    grid = solver.signal_shape_
    if block_estimators := solver.unrolled_.blocks:
        window_shape = compute_window_shape(validation_images, block_estimators.shape, 200)
        grid = (*window_shape, *validation_images.items[0].shape[2:])
        A = block_estimators.make_operator(grid)
    value_count = min(MAX_VALIDATION_VALUES, validation_images.size)
    window_count = np.clip(value_count // math.prod(grid), 1, MAX_VALIDATION_SAMPLES)
    windows, _ = validation_images.sample_windows(grid, window_count, rng)
    y = windows.reshape(window_count, -1)
    X, _ = _add_noise(solver, A.apply(y), rng)
    scale = validation_images.contrast

    def compute_mean_log_error(is_unrolled: bool) -> np.floating:
        log_errors = []
        for x, signal in zip(X[:, None], y[:, None], strict=True):
            estimate = solver._run_iterations(A, x, grid=grid, is_unrolled=is_unrolled)
            log_errors.append(compute_log_errors(estimate, signal, scale))
        return np.mean(log_errors)

    trained_error = compute_mean_log_error(is_unrolled=True)
    untrained_error = compute_mean_log_error(is_unrolled=False)
    solver.is_unrolled_ = bool(trained_error < untrained_error)


def _train_unrolled_network(
    solver: "PlugAndPlayRecovery",
    validation_images: ImageSet,
    train_images: ImageSet,
    block_sensing: BlockSensing | None,
    budget: TrainingBudget,
) -> None:
    """Train ``solver.unrolled_``: on windows with ``block_sensing``, else whole images."""
    penalty = 0.0
    block_estimators = None
    if block_sensing:
        matrix, block_shape = block_sensing
        noise_variance = solver.noise_.variance
        covariance = compute_block_covariance(
            train_images.standardize_images()[0], block_shape, budget.rng
        )
        block_estimators = make_block_estimators(
            matrix,
            block_shape,
            covariance=covariance,
            train_images=train_images,
            noise_variance=noise_variance,
        )
        measurement_rate = min(1, len(matrix) / matrix.shape[1])
        unit_gain_variance = noise_variance / block_estimators.gain**2

        def make_products(_: list[Tensor], ops: ModuleType) -> BlockProducts:
            def make_product(array: NDArray) -> Callable[[Tensor], Tensor]:
                return make_matrix_product(ops)(array.astype(np.float32))

            return block_estimators.make_products(make_product)

        task = make_window_task(
            validation_images,
            train_images,
            block_shape=block_shape,
            m=len(matrix),
            noise_variance=unit_gain_variance,
            make_products=make_products,
        )
    else:
        task, penalty, measurement_rate = make_whole_image_task(
            validation_images,
            train_images,
            A=solver.sensing_.signal_operator,
            support=convert_to_operator(solver.sensing_.sensor).support,
            add_noise=partial(_add_noise, solver),
        )
    initial_network = solver.unrolled_
    if initial_network is None or len(initial_network.settings) != solver.n_layers:
        parameters = make_initial_parameters(solver.n_layers, measurement_rate)
        initial_network = UnrolledNetwork(solver.prior_._network, parameters, None)
    initial_network = replace(initial_network, blocks=block_estimators, penalty=penalty)
    solver.unrolled_, _, history = train_layers(
        initial_network,
        extra_arrays=[],
        task=task,
        n_training_values=train_images.size,
        budget=budget,
    )
    solver.history_ = concatenate_histories(solver.history_, history)


def _add_noise(
    solver: "PlugAndPlayRecovery", X: NDArray, rng: np.random.Generator
) -> tuple[NDArray, FloatArray]:
    """Return ``X`` with the solver's noise, and its variance per part, (n_rows, 1)."""
    if solver._has_poisson_noise:
        counts = rng.poisson(X.clip(0)).astype(X.dtype)
        return counts, counts.mean(axis=1, keepdims=True)
    variance = solver.noise_.variance / (1 + is_complex(X))
    real, imaginary = rng.normal(0, math.sqrt(variance), (2, *X.shape))
    noise = real + 1j * imaginary if is_complex(X) else real
    return X + noise.astype(X.dtype), np.full((len(X), 1), variance)
