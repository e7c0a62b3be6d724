"""Train the matrix and the decoder of a ``LearnedSensor``, on rows or on image blocks."""

import math
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.grid import resolve_signal_grid
from skcsen._base.holdout import compute_log_errors, group_rows, split_validation_rows
from skcsen._base.image_set import MIN_IMAGE_LENGTH, ImageSet, group_images
from skcsen._base.types import FloatArray, IntArray, Tensor
from skcsen._mixture.disclosure import select_typical_rows
from skcsen._networks.network import concatenate_histories
from skcsen._unrolled.blocks import (
    BlockProducts,
    compute_block_covariance,
    compute_linear_estimators,
    compute_matrix_gain,
    make_matrix_product,
)
from skcsen._unrolled.layers import make_initial_parameters
from skcsen._unrolled.learning import TrainingBudget, train_layers
from skcsen._unrolled.matrices import make_initial_matrix, realize_matrix
from skcsen._unrolled.model import UnrolledNetwork
from skcsen._unrolled.rows import DenseDecoder, SignalMoments, train_decoder
from skcsen._unrolled.tasks import make_window_task
from skcsen.priors._image import load_pretrained_network
from skcsen.recovery._mixture import MixtureRecovery
from skcsen.recovery._plug_and_play import PlugAndPlayRecovery
from skcsen.recovery._unrolling import (
    MIN_TRAINING_VALUES,
    evaluate_trained_layers,
    make_block_estimators,
)

if TYPE_CHECKING:
    from skcsen.recovery._learned_sensor import LearnedSensor

#: The minimum number of rows for which the dense decoder is trained by default.
MIN_TRAINING_ROWS = 500
#: The approximate maximum size of the dense decoder's validation set.
MAX_VALIDATION_ROWS = 2000


def train_row_sensor(
    sensor: "LearnedSensor",
    rows: NDArray,
    sample_groups: ArrayLike | None,
    n_measurements: int,
    budget: TrainingBudget,
) -> None:
    """Train the matrix with a dense decoder, on whole rows or on their blocks."""
    groups = group_rows(rows, rows, sample_groups)
    block_size = math.prod(sensor.block_shape_)
    blocks_per_row = rows.shape[1] // block_size
    if not blocks_per_row:
        raise ValueError(
            f"prod(block_shape) must be at most n_features={rows.shape[1]}; got "
            f"block_shape={sensor.block_shape_}."
        )
    rows = rows[:, : blocks_per_row * block_size].reshape(-1, block_size)
    groups = np.repeat(groups, blocks_per_row) if groups.any() else group_rows(rows, rows)
    # Remove outliers, so that no single signal dominates the saved mean and principal axes.
    inlier_indices = select_typical_rows(rows)
    rows = rows[inlier_indices]
    groups = groups[inlier_indices]
    moments = SignalMoments.from_rows(rows)
    noise_variance = sensor._noise_variance
    entries = sensor.entries
    if hasattr(sensor, "latent_"):  # warm start
        decoder = sensor.decoder_
        latent = sensor.latent_
    else:
        latent = make_initial_matrix(
            moments.covariance, n_measurements, entries, budget.rng
        )
        grid = sensor.block_shape_
        if sensor.block_shape is None and sensor.signal_shape is None:
            grid = resolve_signal_grid(block_size, None, grid, signals=rows)
        decoder = DenseDecoder.make_untrained_decoder(
            rows, grid, moments, n_measurements, budget.rng
        )
    validation_fraction = min(0.1, MAX_VALIDATION_ROWS / len(rows))
    validation_indices, train_indices = split_validation_rows(
        groups, budget.split, validation_fraction
    )
    should_train = len(validation_indices) and (
        budget.n_steps or len(rows) >= MIN_TRAINING_ROWS
    )
    if should_train:
        decoder, latent, history = train_decoder(
            decoder,
            latent,
            entries=entries,
            moments=moments,
            noise_variance=noise_variance,
            validation_signals=rows[validation_indices],
            train_signals=rows[train_indices],
            budget=budget,
        )
        sensor.history_ = concatenate_histories(sensor.history_, history)
    sensor.latent_ = latent
    sensor.components_ = realize_matrix(latent, entries)
    sensor.decoder_ = decoder.adapt_to_matrix(
        sensor.components_, moments, noise_variance, rows
    )
    if should_train:
        _fit_mixture_blend(
            sensor, rows, validation_indices, train_indices, groups, budget.rng
        )


def _fit_mixture_blend(
    sensor: "LearnedSensor",
    y: NDArray,
    validation_indices: IntArray,
    train_indices: IntArray,
    groups: IntArray,
    rng: np.random.Generator,
) -> None:
    """Fit ``mixture_``, and set ``mixture_share_`` to minimise the validation error."""
    A = sensor.components_
    noise_variance = sensor._noise_variance
    X = y @ A.T + rng.normal(0, math.sqrt(noise_variance), (len(y), len(A)))
    mixture = MixtureRecovery(
        A, noise_variance=noise_variance, random_state=sensor.seed_, verbose=sensor.verbose
    )
    mixture.fit(X[train_indices], y[train_indices], sample_groups=groups[train_indices])
    decoder_estimates, _ = sensor.decoder_.decode_rows(X[validation_indices], A)
    mixture_estimates = mixture.predict(X[validation_indices])

    def compute_mean_log_error(weight: float) -> float:
        estimates = decoder_estimates + weight * (mixture_estimates - decoder_estimates)
        scale = sensor.decoder_.scale
        return compute_log_errors(estimates, y[validation_indices], scale).mean()

    best_weight = min(np.linspace(0, 1, 6).tolist(), key=compute_mean_log_error)
    sensor.mixture_share_ = best_weight
    sensor.mixture_ = mixture if best_weight else None


def train_image_sensor(
    sensor: "LearnedSensor",
    images: list[NDArray],
    sample_groups: ArrayLike | None,
    n_measurements: int,
    budget: TrainingBudget,
) -> None:
    """Train the matrix with the unrolled layers of plug-and-play as its decoder."""
    block_shape = sensor.block_shape_
    groups = group_images(images, sample_groups)
    validation_images, train_images = ImageSet(images).split(groups, budget.split)
    covariance = compute_block_covariance(
        train_images.standardize_images()[0], block_shape, budget.rng
    )
    if not hasattr(sensor, "latent_"):
        sensor.latent_ = make_initial_matrix(
            covariance, n_measurements, sensor.entries, budget.rng
        )
    network = None
    can_train = (
        validation_images.items and min(train_images.items[0].shape[:2]) >= MIN_IMAGE_LENGTH
    )
    if can_train and (budget.n_steps or train_images.size >= MIN_TRAINING_VALUES):
        network = _train_matrix_and_layers(
            sensor,
            validation_images=validation_images,
            train_images=train_images,
            covariance=covariance.astype(np.float32),
            budget=budget,
        )
    sensor.components_ = realize_matrix(sensor.latent_, sensor.entries)
    A = sensor._make_operator(sensor.signal_shape_ or images[0].shape)
    noise_variance = sensor._noise_variance
    solver = PlugAndPlayRecovery(A, noise_variance=noise_variance, verbose=sensor.verbose)
    sensor.decoder_ = solver.fit(np.zeros((1, A.shape[0])))
    if network:
        block_estimators = make_block_estimators(
            sensor.components_,
            block_shape,
            covariance=covariance,
            train_images=train_images,
            noise_variance=noise_variance,
        )
        solver.unrolled_ = replace(network, blocks=block_estimators)
        evaluate_trained_layers(solver, validation_images, budget.rng)


def _train_matrix_and_layers(
    sensor: "LearnedSensor",
    validation_images: ImageSet,
    train_images: ImageSet,
    covariance: FloatArray,
    budget: TrainingBudget,
) -> UnrolledNetwork:
    """Train ``sensor.latent_``, (m, n), jointly with the layers, and return the layers."""
    m, n = sensor.latent_.shape
    block_shape = sensor.block_shape_
    entries = sensor.entries
    gain = compute_matrix_gain(realize_matrix(sensor.latent_, entries))
    unit_gain_variance = sensor._noise_variance / gain**2
    relative_variance = unit_gain_variance / train_images.contrast**2

    def make_products(trainable_arrays: list[Tensor], ops: ModuleType) -> BlockProducts:
        latent = ops.reshape(trainable_arrays[0], (m, n))
        matrix = realize_matrix(latent, entries, ops) / gain
        wiener, ridge = compute_linear_estimators(
            matrix, covariance, relative_variance, ops
        )
        make_product = make_matrix_product(ops)
        return BlockProducts(
            block_shape,
            m,
            apply_matrix=make_product(ops.transpose(matrix)),
            apply_wiener=make_product(wiener),
            apply_ridge=make_product(ridge),
        )

    initial_network = sensor.decoder_.unrolled_ if hasattr(sensor, "decoder_") else None
    if not initial_network:
        parameters = make_initial_parameters(PlugAndPlayRecovery.n_layers, m / n)
        initial_network = UnrolledNetwork(load_pretrained_network(), parameters, None)
    task = make_window_task(
        validation_images,
        train_images,
        block_shape=block_shape,
        m=m,
        noise_variance=unit_gain_variance,
        make_products=make_products,
    )
    network, (flat_latent,), history = train_layers(
        initial_network,
        extra_arrays=[sensor.latent_.ravel()],
        task=task,
        n_training_values=train_images.size,
        budget=budget,
    )
    sensor.latent_ = flat_latent.reshape(m, n).astype(float)
    sensor.history_ = concatenate_histories(sensor.history_, history)
    return network
