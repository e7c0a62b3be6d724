"""Unrolled recovery when one real (m, n) matrix measures each block of an image.

A decoder for such a matrix applies to images of any size.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import generate_row_slices
from skcsen._base.image_set import ImageSet
from skcsen._base.saving import SavedRecord
from skcsen._base.types import Shape, Tensor
from skcsen._mixture.disclosure import select_typical_rows
from skcsen._unrolled.layers import LayerInputs, compute_ridge_penalty
from skcsen.operators import BlockOperator

#: The maximum number of pixels in a block, whose covariance is stored as a dense matrix.
MAX_PIXELS = 4096
#: The correlation length, in pixels, of the prior covariance of natural images.
CORRELATION_LENGTH = 12.0

#: A function that multiplies a batch of rows by a fixed matrix.
type MatrixProduct = Callable[[Tensor], Tensor]


class BlockEstimators(SavedRecord, kind="blocks"):
    """A block's sensing matrix, and the two linear estimators that the layers use."""

    shape: tuple[int, ...]  # the height and width of a block
    matrix: NDArray  # (m, n), in the input scale
    gain: float
    #: The Wiener and the ridge estimator, each (m, n), for ``matrix / gain``.
    start: NDArray
    ridge: NDArray

    @classmethod
    def from_matrix(
        cls,
        matrix: NDArray,
        block_shape: Sequence[int],
        covariance: NDArray,
        noise_variance: float,
    ) -> "BlockEstimators":
        """Compute the estimators. ``noise_variance`` is relative to an image's variance."""
        gain = compute_matrix_gain(matrix)
        wiener, ridge = compute_linear_estimators(
            matrix / gain, covariance, noise_variance=noise_variance / gain**2, xp=np
        )
        return cls(tuple(block_shape), matrix=matrix, gain=gain, start=wiener, ridge=ridge)

    def make_operator(self, grid: Shape) -> BlockOperator:
        """Return the operator that applies ``matrix`` to images of shape ``grid``."""
        return BlockOperator(self.matrix, grid, self.shape)

    def make_products(self, make_product: Callable[[NDArray], Callable]) -> "BlockProducts":
        """Convert the unit-gain matrix and both estimators with ``make_product``."""
        return BlockProducts(
            block_shape=self.shape,
            m=len(self.matrix),
            apply_matrix=make_product(self.matrix.T / self.gain),
            apply_wiener=make_product(self.start),
            apply_ridge=make_product(self.ridge),
        )


class BlockProducts(NamedTuple):
    """The matrix and its two estimators, as functions of rows that each hold one block.

    Measurements are in the order of ``BlockOperator``.
    """

    block_shape: Shape
    m: int
    apply_matrix: MatrixProduct
    apply_wiener: MatrixProduct
    apply_ridge: MatrixProduct

    def measure(self, images: Tensor, xp: ModuleType) -> Tensor:
        """Return the flat measurements of ``images``, (n_images, height, width, depth)."""
        block_height, block_width = self.block_shape
        height, width, depth = images.shape[1:]
        n_rows = math.ceil(height / block_height)
        n_columns = math.ceil(width / block_width)
        padding = ((0, 0), (0, -height % block_height), (0, -width % block_width), (0, 0))
        images = xp.pad(images, padding)
        blocks = xp.reshape(
            images, (-1, n_rows, block_height, n_columns, block_width, depth)
        )
        blocks = xp.transpose(blocks, (0, 1, 3, 5, 2, 4))
        blocks = xp.reshape(blocks, (-1, block_height * block_width))
        n_measurements = n_rows * n_columns * depth * self.m
        return xp.reshape(self.apply_matrix(blocks), (-1, n_measurements))

    def make_layer_inputs(
        self, X: Tensor, noise_variance: Tensor | None, image_shape: Shape, xp: ModuleType
    ) -> LayerInputs:
        """Return the layers' inputs. ``image_shape`` is (height, width, depth)."""
        block_height, block_width = self.block_shape
        height, width, depth = image_shape
        n_rows = math.ceil(height / block_height)
        n_columns = math.ceil(width / block_width)
        padded_shape = (-1, n_rows * block_height, n_columns * block_width, depth)

        def estimate_images(apply_estimator: MatrixProduct, measurements: Tensor) -> Tensor:
            blocks = apply_estimator(xp.reshape(measurements, (-1, self.m)))
            blocks = xp.reshape(
                blocks, (-1, n_rows, n_columns, depth, block_height, block_width)
            )
            blocks = xp.transpose(blocks, (0, 1, 4, 2, 5, 3))
            return xp.reshape(blocks, padded_shape)[:, :height, :width]

        def compute_correction(images: Tensor) -> Tensor:
            return estimate_images(self.apply_ridge, X - self.measure(images, xp))

        wiener_estimate = estimate_images(self.apply_wiener, X)
        return LayerInputs(wiener_estimate, compute_correction, noise_variance)


def recover_blocks[Array: Tensor](
    estimators: BlockEstimators,
    X: Array,
    noise_variance: float | NDArray,
    grid: Shape,
    run_layers: Callable[[LayerInputs], Tensor],
    make_product: Callable[[NDArray], Callable],
    xp: ModuleType,
) -> Array:
    """Return flat images in the input scale.

    ``run_layers`` receives a standardised problem: the least-squares constant image is
    subtracted, and the remainder is divided by the RMS of its Wiener estimate.
    """
    image_shape = (*grid, 1)[:3]
    products = estimators.make_products(make_product)
    gain = estimators.gain
    dc_response = estimators.make_operator(grid).apply(np.ones((1, *grid))) / gain
    measurements = X / gain
    offsets = make_product(dc_response.T / (np.sum(dc_response**2) + 1e-6))(measurements)
    measurements = measurements - make_product(dc_response)(offsets)
    estimate = products.make_layer_inputs(measurements, None, image_shape, xp).start
    powers = xp.reshape(xp.mean(estimate * estimate, axis=(1, 2, 3)), (-1, 1))
    scales = xp.sqrt(xp.where(powers > 0, powers, 1.0))
    scaled_variance = noise_variance / gain**2 / (scales * scales)
    inputs = products.make_layer_inputs(
        measurements / scales, scaled_variance, image_shape, xp
    )
    images = run_layers(inputs)
    return offsets + xp.sqrt(powers) * xp.reshape(images, (-1, math.prod(grid)))


def make_matrix_product(xp: ModuleType) -> Callable[[Tensor], MatrixProduct]:
    """Return the function that converts ``matrix`` to ``lambda rows: rows @ matrix``."""
    return lambda matrix: lambda rows: xp.matmul(rows, matrix)


def compute_matrix_gain(matrix: NDArray) -> float:
    """Return the RMS column norm after subtracting the mean, as of a binary matrix."""
    return float(math.sqrt(len(matrix)) * matrix.std() or np.abs(matrix).max() or 1)


def compute_linear_estimators[Array: Tensor](
    matrix: Array, covariance: Tensor, noise_variance: float, xp: ModuleType
) -> tuple[Array, Array]:
    """Return the Wiener and the ridge estimator, each (m, n), of a unit-gain ``matrix``.

    With ``A = matrix`` and ``C = covariance``, they are
    ``inv(A C A' + noise_variance * I) A C`` and ``inv(A A' + penalty * I) A``.
    """
    m, n = matrix.shape
    adjoint = xp.transpose(matrix)
    cross_covariance = xp.matmul(matrix, covariance)
    penalty = compute_ridge_penalty(noise_variance, min(1, m / n))
    wiener = xp.linalg.solve(
        xp.matmul(cross_covariance, adjoint) + (noise_variance + 1e-6) * xp.eye(m),
        cross_covariance,
    )
    ridge = xp.linalg.solve(xp.matmul(matrix, adjoint) + penalty * xp.eye(m), matrix)
    return wiener, ridge


def compute_block_covariance(
    images: ImageSet, block_shape: Shape, rng: np.random.Generator
) -> NDArray:
    """Return the second moments, (n, n), of random blocks of standardised ``images``.

    The estimate is shrunk towards ``exp(-distance / CORRELATION_LENGTH)``, a model of
    natural images, which has the weight of ``n / 4`` blocks.
    """
    image_shape, *other_shapes = {image.shape for image in images.items}
    if not other_shapes and np.less_equal(image_shape[:2], block_shape).all():
        # Each block is a whole image. Remove outlier images, which would dominate the
        # principal axes of the covariance.
        stacked = np.asarray(images.items)
        inliers = select_typical_rows(stacked.reshape(len(stacked), -1))
        images = images._replace(items=stacked[inliers])
    n = math.prod(block_shape)
    block_count = min(8 * images.size // n + 1, max(2000, 2**23 // n))
    scatter = 0.0
    for chunk in generate_row_slices(block_count, n):
        windows = images.sample_windows(block_shape, chunk.stop - chunk.start, rng)[0]
        rows = np.moveaxis(windows.reshape(len(windows), n, -1), 1, 2).reshape(-1, n)
        scatter += rows.T @ rows * (len(windows) / len(rows))
    y, x = np.indices(block_shape, np.float32).reshape(2, n, 1)
    prior_covariance = np.exp(-np.hypot(y - y.T, x - x.T) / CORRELATION_LENGTH)
    # The constant 0.3 models the variance of the error in an image's estimated offset.
    return ((scatter + n / 4 * prior_covariance) / (block_count + n / 4) + 0.3).astype(
        float
    )
