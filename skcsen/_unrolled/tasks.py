"""Training examples for the unrolled layers: whole images, or windows of a few blocks."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import is_complex
from skcsen._base.image_set import ImageSet
from skcsen._base.types import Shape, Tensor
from skcsen._networks.network import TrainingPairs
from skcsen._solvers.plug_and_play import StandardizedProblem, estimate_measured_fraction
from skcsen._unrolled.blocks import BlockProducts
from skcsen._unrolled.layers import LayerInputs, compute_ridge_penalty
from skcsen._unrolled.model import (
    compute_data_correction,
    convert_from_float_rows,
    convert_to_float_rows,
)
from skcsen.operators import Operator

#: The target height and width of a training window, before rounding to whole blocks.
WINDOW_LENGTH = 96

#: Maps noiseless measurements to noisy measurements and a column of noise variances, per
#: real or imaginary part.
type NoiseSampler = Callable[[NDArray, np.random.Generator], tuple[NDArray, NDArray]]
#: Maps ``(count, rng)`` to ``count`` random training examples.
type PairSampler = Callable[[int, np.random.Generator], TrainingPairs]


class TrainingTask(NamedTuple):
    """The functions that generate examples and convert them to the layers' inputs."""

    image_shape: Shape  # of one example: height, width and channels
    draw_training_pairs: PairSampler
    draw_validation_pairs: PairSampler
    #: Builds ``LayerInputs`` from a batch of inputs, the extra trainable arrays and
    #: ``keras.ops``.
    make_layer_inputs: Callable[[Tensor, list[Tensor], ModuleType], LayerInputs]


def compute_window_shape(
    images: ImageSet, block_shape: Shape, target_length: int = WINDOW_LENGTH
) -> Shape:
    """Return a shape in whole blocks, near ``target_length``, within the median image."""
    median_shape = np.median([image.shape[:2] for image in images.items], axis=0)
    target_counts = np.round(target_length / np.array(block_shape))
    block_counts = np.minimum(target_counts, median_shape // block_shape).clip(1)
    return tuple((block_counts * block_shape).astype(int).tolist())


def make_window_task(
    validation_images: ImageSet,
    train_images: ImageSet,
    block_shape: Shape,
    m: int,
    noise_variance: float,
    make_products: Callable[[list, ModuleType], BlockProducts],
) -> TrainingTask:
    """Return the task for a unit-gain matrix that takes ``m`` measurements of each block.

    An input row is ``[window, noise variance, measurement noise]``. The model computes the
    measurements with ``make_products(extra_arrays, ops)``, so the matrix can be trained.
    """
    window_shape = compute_window_shape(train_images, block_shape)
    image_shape = (*window_shape, *train_images.items[0].shape[2:], 1)[:3]
    n = math.prod(image_shape)
    n_measurements = n // math.prod(block_shape) * m

    def draw_examples(
        images: ImageSet, image_stds: NDArray, count: int, rng: np.random.Generator
    ) -> TrainingPairs:
        windows, image_indices = images.sample_windows(image_shape, count, rng)
        # Draw `gains` with a mean above 1, because prediction normalises by the standard
        # deviation of a linear estimate, which underestimates that of the image.
        gains = rng.uniform(0.95, 1.25, (count, 1))
        targets = convert_to_float_rows(windows.reshape(count, n) * gains)
        noise_stds = math.sqrt(noise_variance) * gains / image_stds[image_indices, None]
        noise = noise_stds * rng.standard_normal((count, n_measurements))
        return np.hstack([targets, noise_stds**2, noise], dtype=np.float32), targets

    def make_layer_inputs(
        batch: Tensor, extra_arrays: list[Tensor], ops: ModuleType
    ) -> LayerInputs:
        products = make_products(extra_arrays, ops)
        images = ops.reshape(batch[:, :n], (-1, *image_shape))
        X = products.measure(images, ops) + batch[:, n + 1 :]
        return products.make_layer_inputs(X, batch[:, n : n + 1], image_shape, ops)

    return TrainingTask(
        image_shape=image_shape,
        draw_training_pairs=partial(draw_examples, *train_images.standardize_images()),
        draw_validation_pairs=partial(
            draw_examples, *validation_images.standardize_images()
        ),
        make_layer_inputs=make_layer_inputs,
    )


def make_whole_image_task(
    validation_images: ImageSet,
    train_images: ImageSet,
    A: Operator,
    support: NDArray | None,
    add_noise: NoiseSampler,
) -> tuple[TrainingTask, float, float]:
    """Return the task for any operator, its ridge penalty and its measurement rate.

    An input row is ``[initial estimate, noise variance, zero level, measurements]``.
    """
    grid = train_images.items[0].shape

    def sample_problem(
        images: ImageSet, count: int, rng: np.random.Generator
    ) -> tuple[StandardizedProblem, NDArray, NDArray]:
        """Return a standardised problem, its noise variances and the true signals."""
        y = images.sample_windows(grid, count, rng)[0].reshape(count, -1)
        X, noise_variances = add_noise(A.apply(y), rng)
        problem = StandardizedProblem.from_measurements(A, X, grid)
        return problem, noise_variances / (problem.row_scales * A._gain) ** 2, y

    def draw_examples(
        images: ImageSet, count: int, rng: np.random.Generator
    ) -> TrainingPairs:
        problem, noise_variances, y = sample_problem(images, count, rng)
        zero_levels = -problem.offsets / problem.row_scales
        fields = (problem.start, noise_variances, zero_levels, problem.X)
        inputs = np.hstack([convert_to_float_rows(field) for field in fields])
        return inputs, convert_to_float_rows(y / problem.row_scales + zero_levels)

    sample_count = min(8, len(train_images.items))
    sample, noise_variances, _ = sample_problem(
        train_images, sample_count, np.random.default_rng(0)
    )
    reference_row = sample.start[:1]
    measurement_rate = estimate_measured_fraction(sample.A, sample.start)
    penalty = compute_ridge_penalty(float(np.median(noise_variances)), measurement_rate)
    n_parts = 1 + is_complex(reference_row)
    image_shape = (*grid[:2], math.prod(grid[2:]) * n_parts)
    n = reference_row.size * n_parts

    def compute_host_correction(images: NDArray, data: NDArray | None = None) -> NDArray:
        """Return the correction for ``data = [zero level, X]``; else its linear part."""
        X: NDArray | int = 0
        zero_levels: NDArray | int = 0
        if data is not None:
            X = convert_from_float_rows(data[:, n_parts:], sample.X)
            zero_levels = convert_from_float_rows(data[:, :n_parts], reference_row)
        correction = compute_data_correction(
            sample.A,
            convert_from_float_rows(images, reference_row),
            X=X,
            penalty=penalty,
            support=support,
            zero_levels=zero_levels,
        )
        return convert_to_float_rows(correction).reshape(images.shape)

    def make_layer_inputs(
        batch: Tensor, _extra_arrays: list[Tensor], ops: ModuleType
    ) -> LayerInputs:
        from skcsen._networks.function_model import apply_host_affine

        def compute_correction(images: Tensor) -> Tensor:
            return apply_host_affine(
                compute_host_correction, compute_host_correction, images, batch[:, n + 1 :]
            )

        return LayerInputs(
            start=ops.reshape(batch[:, :n], (-1, *image_shape)),
            compute_correction=compute_correction,
            noise_variance=batch[:, n : n + 1],
            is_complex=n_parts == 2,
        )

    task = TrainingTask(
        image_shape=image_shape,
        draw_training_pairs=partial(draw_examples, train_images),
        draw_validation_pairs=partial(draw_examples, validation_images),
        make_layer_inputs=make_layer_inputs,
    )
    return task, penalty, measurement_rate
