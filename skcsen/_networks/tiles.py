"""Denoise signals, colour images and volumes with a network for greyscale tiles."""

import cmath
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations, product
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from skcsen._base.arrays import get_array_module
from skcsen._base.fitting import make_probe_rng
from skcsen._base.grid import has_channels
from skcsen._base.types import Shape, Tensor
from skcsen._networks.network import NetworkState
from skcsen.operators._base import multiply_matrices

#: The network's total stride, which must divide the height and width of its input.
CELL_SIZE = 8
#: The maximum height and width of a tile.
MAX_TILE_LENGTH = 576
#: The width of the border that is discarded where tiles overlap.
HALO_WIDTH = 32


def denoise_grids(
    network: NetworkState, noisy: NDArray, augmentation_index: int
) -> tuple[NDArray, NDArray]:
    """Estimate the unit-variance noise in real grids, and the estimate's error variance.

    ``noisy`` is a NumPy or JAX array of shape (n_samples, *grid), as are both results.
    ``augmentation_index`` selects a flip, sign, shift and slicing direction, so that the
    errors of successive calls are less correlated.
    """
    xp = get_array_module(noisy)
    grid = noisy.shape[1:]
    if len(grid) == 1:
        # Convert each 1-D signal to an image with unit-variance white noise: repeat the
        # signal in CELL_SIZE rows, and add noise with zero mean over the rows.
        rng = make_probe_rng(augmentation_index)
        added_noise = rng.standard_normal((CELL_SIZE, *grid), np.float32)
        added_noise = added_noise - added_noise.mean(axis=0)
        planes = noisy[:, None] / math.sqrt(CELL_SIZE) + added_noise
        noise, variances = _denoise_planes(network, planes, augmentation_index)
        noise = noise.mean(axis=1)
        variances = variances.mean(axis=1)
        return noise * math.sqrt(CELL_SIZE), (variances * CELL_SIZE).clip(0, 1)
    if has_channels(grid):
        rotation = make_color_rotation(grid[2])
        rotated = multiply_matrices(noisy, rotation)
        noise, variances = _denoise_slices(network, rotated, (1, 2), augmentation_index)
        return (
            multiply_matrices(noise, rotation.T),
            multiply_matrices(variances, rotation.T**2),
        )
    min_length = min(2 * CELL_SIZE, sorted(grid)[-2])
    long_axes = [axis for axis, length in enumerate(grid, 1) if length >= min_length]
    axis_pairs = list(combinations(long_axes, 2))
    axes = axis_pairs[augmentation_index % len(axis_pairs)]
    return _denoise_slices(network, xp.asarray(noisy), axes, augmentation_index)


def _denoise_slices(
    network: NetworkState, grids: NDArray, axes: tuple[int, int], augmentation_index: int
) -> tuple[NDArray, NDArray]:
    """Apply :func:`_denoise_planes` to each 2-D slice of ``grids`` along ``axes``."""
    xp = get_array_module(grids)
    slices = xp.moveaxis(grids, axes, (-2, -1))
    planes = slices.reshape(-1, *slices.shape[-2:])
    noise, variances = _denoise_planes(network, planes, augmentation_index)
    return (
        xp.moveaxis(noise.reshape(slices.shape), (-2, -1), axes),
        xp.moveaxis(variances.reshape(slices.shape), (-2, -1), axes),
    )


def _denoise_planes(
    network: NetworkState, planes: NDArray, augmentation_index: int
) -> tuple[NDArray, NDArray]:
    """Return the noise estimate and its error variance, each in the shape of ``planes``."""
    xp = get_array_module(planes)
    noise, log_variances = run_with_symmetry(
        partial(run_tiles, network), planes, augmentation_index, n_shifts=CELL_SIZE, xp=xp
    )
    return noise, xp.exp(xp.tanh(log_variances / 6) * 6)


def run_with_symmetry[Array: Tensor](
    run_model: Callable,
    planes: Array,
    augmentation_index: int,
    n_shifts: int,
    xp: ModuleType,
) -> tuple[Array, Array]:
    """Transform ``planes``, apply ``run_model``, and invert the transform on its outputs.

    ``augmentation_index`` selects the shift, which is below ``n_shifts``, and the sign,
    flips and transposition. ``run_model`` maps padded planes to the network's two channels,
    which are returned separately. ``xp`` is an array module or ``keras.ops``.
    """
    index = augmentation_index
    height, width = planes.shape[1:]
    top = (3 * index + index // 8) % n_shifts
    left = (5 * index + index // 2 + 2) % n_shifts
    padded_height, padded_width = compute_padded_shape((height, width), n_shifts)
    bottom = padded_height - height - top
    right = padded_width - width - left
    pad_widths = ((0, 0), (top, bottom), (left, right))
    sign = (-1) ** (index % 16).bit_count()
    flipped_axes = [axis for axis in (1, 2) if index & axis]
    # Transpose only square planes, to avoid recompiling for the transposed shape.
    is_transposed = index & 4 and padded_height == padded_width
    axis_order = (0, 2, 1, 3) if is_transposed else (0, 1, 2, 3)

    padded = reduce(xp.flip, flipped_axes, xp.pad(planes, pad_widths, "reflect")) * sign
    outputs = xp.transpose(run_model(xp.transpose(padded, axis_order[:3])), axis_order)
    outputs = reduce(xp.flip, flipped_axes, outputs)
    outputs = outputs[:, top : top + height, left : left + width]
    return sign * outputs[:, :, :, 0], outputs[:, :, :, 1]


def compute_padded_shape(shape: Shape, n_shifts: int) -> Shape:
    """Add ``n_shifts - 1`` to each length, and round up to a multiple of ``CELL_SIZE``."""
    return tuple(
        CELL_SIZE * math.ceil((length + n_shifts - 1) / CELL_SIZE) for length in shape
    )


def make_color_rotation(n_channels: int) -> NDArray:
    """Return the orthonormal DCT from colour channels to luminance and chrominance."""
    return fft.dct(np.eye(n_channels, dtype=np.float32), norm="ortho")


def compute_phase_rotation(augmentation_index: int) -> complex:
    """Return the phase factor that precedes a split into real and imaginary parts.

    The phase advances by the golden angle, 2.4 radians, with each ``augmentation_index``.
    """
    return cmath.exp(2.4j * augmentation_index)


def run_tiles(network: NetworkState, planes: NDArray) -> NDArray:
    """Run ``network`` on overlapping tiles, and return (n_planes, height, width, 2).

    ``CELL_SIZE`` must divide the height and width of ``planes``.
    """
    xp = get_array_module(planes)
    row_tiles, column_tiles = map(_split_into_tiles, planes.shape[1:])
    outputs = []
    for (rows, valid_rows), (columns, valid_columns) in product(row_tiles, column_tiles):
        tiles = planes[:, rows, columns]
        tile_network = replace(network, settings=tiles.shape[1:])
        flat_outputs = tile_network.run(tiles.reshape(len(tiles), -1))
        outputs.append(flat_outputs.reshape(*tiles.shape, 2)[:, valid_rows, valid_columns])
    tiles_per_strip = len(column_tiles)
    strips = [
        xp.concatenate(outputs[start : start + tiles_per_strip], axis=2)
        for start in range(0, len(outputs), tiles_per_strip)
    ]
    return xp.concatenate(strips, axis=1)


def _split_into_tiles(axis_length: int) -> list[tuple[slice, slice]]:
    """Cover an axis with overlapping tiles of equal length.

    Return each tile's slice of the axis, and the slice of the tile that is not discarded.
    """
    overlap = 2 * HALO_WIDTH
    tile_count = max(1, math.ceil((axis_length - overlap) / (MAX_TILE_LENGTH - overlap)))
    stride = CELL_SIZE * math.ceil((axis_length - overlap) / tile_count / CELL_SIZE)
    tile_length = stride + overlap
    starts = [min(index * stride, axis_length - tile_length) for index in range(tile_count)]
    boundaries = [0, *(start + HALO_WIDTH for start in starts[1:]), axis_length]
    return [
        (slice(start, start + tile_length), slice(low - start, high - start))
        for start, low, high in zip(starts, boundaries, boundaries[1:], strict=False)
    ]
