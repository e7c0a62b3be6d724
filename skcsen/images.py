"""Sense and recover an image of any size, block by block."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.types import Shape
from skcsen._base.validation import check_grid, check_integer_range, convert_to_numeric
from skcsen.sensing._records import sense_complete_rows


def image_to_blocks(image: ArrayLike, block_shape: int | Shape) -> NDArray:
    """Split an image into blocks, after padding its bottom and right by reflection.

    Parameters
    ----------
    image : array-like of shape (height, width) or (height, width, n_channels)
        Each channel is split separately. NaN and masked entries become NaN.
    block_shape : int or tuple of int
        The length of a square block, or a block's height and width.

    Returns
    -------
    blocks : ndarray of shape (n_blocks, block_height * block_width)
        The flattened blocks, in row-major order.

    Examples
    --------
    >>> image_to_blocks([[1, 2, 3], [4, 5, 6]], 2)
    array([[1., 2., 4., 5.],
           [3., 3., 6., 6.]])
    """
    pixels = convert_to_numeric(image, "image", allow_nan=True)
    (height, width), (n_rows, n_columns, _) = _compute_tiling(pixels.shape, block_shape)
    pixels = np.atleast_3d(pixels)
    bottom_padding = n_rows * height - pixels.shape[0]
    right_padding = n_columns * width - pixels.shape[1]
    padded = np.pad(pixels, [(0, bottom_padding), (0, right_padding), (0, 0)], "symmetric")
    tiles = padded.reshape(n_rows, height, n_columns, width, -1)
    return tiles.transpose(0, 2, 4, 1, 3).reshape(-1, height * width)


def blocks_to_image(
    blocks: ArrayLike, image_shape: Shape, block_shape: ArrayLike
) -> NDArray:
    """Reassemble an image from the blocks of :func:`image_to_blocks`.

    Parameters
    ----------
    blocks : array-like of shape (n_blocks, block_height * block_width)
        The blocks.
    image_shape : tuple of int
        The shape of the original image.
    block_shape : int or tuple of int
        The length of a square block, or a block's height and width.

    Returns
    -------
    image : ndarray of shape image_shape
    """
    values = convert_to_numeric(blocks, "blocks", allow_nan=True)
    (height, width), counts = _compute_tiling(image_shape, block_shape)
    if (len(values), values[0].size) != (math.prod(counts), height * width):
        raise ValueError(
            f"blocks must have {math.prod(counts)} blocks of {height}x{width} pixels for "
            f"image_shape={image_shape}; got shape {values.shape}."
        )
    tiles = values.reshape(*counts, height, width).transpose(0, 3, 1, 4, 2)
    pixels = tiles.reshape(counts[0] * height, counts[1] * width, -1)
    return pixels[: image_shape[0], : image_shape[1]].reshape(image_shape)


def sense_image(
    sensor: BaseEstimator, image: ArrayLike, block_shape: tuple[int, int] | None = None
) -> NDArray:
    """Measure each block of an image.

    Parameters
    ----------
    sensor : CompressiveSensor
        Fitted on blocks.
    image : array-like of shape (height, width) or (height, width, n_channels)
        The image, with NaN or a mask where a pixel is missing.
    block_shape : tuple of int, default=None
        A block's height and width. ``None`` is square.

    Returns
    -------
    X : ndarray of shape (n_blocks, n_measurements)
        The row of a block that contains a missing pixel is all NaN.
    """
    shape = _resolve_block_shape(block_shape, sensor.n_features_in_)
    return sense_complete_rows(sensor, image_to_blocks(image, shape))


def recover_image(
    solver: BaseEstimator,
    X: ArrayLike,
    image_shape: Shape,
    block_shape: tuple[int, int] | None = None,
) -> NDArray:
    """Recover an image from the measurements of :func:`sense_image`.

    Parameters
    ----------
    solver : estimator
        Any fitted recovery estimator.
    X : array-like of shape (n_blocks, n_measurements)
        Measurements.
    image_shape : tuple of int
        The shape of the image.
    block_shape : tuple of int, default=None
        A block's height and width. ``None`` is square.

    Returns
    -------
    image : ndarray of shape image_shape

    Examples
    --------
    >>> from skcsen import CompressiveSensor, OMPRecovery, dct_dictionary
    >>> image = np.full((13, 21), 7.0)
    >>> sensor = CompressiveSensor(random_state=0).fit(image_to_blocks(image, 8))
    >>> X = sense_image(sensor, image)
    >>> solver = OMPRecovery(sensor.components_, dct_dictionary((8, 8))).fit(X)
    >>> np.allclose(recover_image(solver, X, image.shape), image)
    True
    """
    blocks = solver.predict(X)
    return blocks_to_image(
        blocks, image_shape, _resolve_block_shape(block_shape, blocks.shape[1])
    )


def _resolve_block_shape(block_shape: ArrayLike | None, size: int) -> Shape:
    """Return the height and width of blocks of ``size`` pixels; by default, a square."""
    if block_shape is None and math.isqrt(size) ** 2 != size:
        raise ValueError(
            f"block_shape is required when blocks are not square; got block_shape=None "
            f"for blocks of {size} pixels."
        )
    shape = np.broadcast_to(math.isqrt(size) if block_shape is None else block_shape, 2)
    return check_grid(shape, size, "block_shape")


def _compute_tiling(image_shape: Shape, block_shape: ArrayLike) -> tuple[Shape, Shape]:
    """Return a block's shape, and the numbers of block rows, columns and channels."""
    if len(image_shape) not in (2, 3):
        raise ValueError(
            f"image must have two axes, or three with channels; got shape {image_shape}."
        )
    height, width = np.broadcast_to(block_shape, 2).tolist()
    check_integer_range(height, "block_shape")
    check_integer_range(width, "block_shape")
    image_height, image_width, n_channels = (*image_shape, 1)[:3]
    return (height, width), (
        -(-image_height // height),
        -(-image_width // width),
        n_channels,
    )
