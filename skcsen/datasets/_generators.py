"""Generators of sparse signals whose supports have a known structure."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from skcsen._base.arrays import mask_largest_coefficients
from skcsen._base.fitting import Seed, make_rng
from skcsen._base.types import BoolArray
from skcsen._base.validation import check_integer_range, check_option


def make_sparse_signals(
    n_samples: int = 100,
    n_features: int = 256,
    *,
    n_nonzero_coefs: int | None = None,
    amplitudes: str = "gaussian",
    random_state: Seed = None,
) -> NDArray:
    """Generate signals whose supports are uniformly random, with no structure.

    Parameters
    ----------
    n_samples : int, default=100
        The number of signals.
    n_features : int, default=256
        The length of each signal.
    n_nonzero_coefs : int, default=None
        The number of non-zeros per signal. ``None`` is one tenth of ``n_features``.
    amplitudes : {"gaussian", "positive", "sign", "complex"}, default="gaussian"
        The distribution of the non-zero values: standard normal, uniform on [0.5, 1.5],
        plus or minus 1, or circular complex normal with unit variance.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    signals : ndarray of shape (n_samples, n_features)

    Examples
    --------
    >>> (make_sparse_signals(3, 50, n_nonzero_coefs=4) != 0).sum(axis=1)
    array([4, 4, 4])
    """
    nonzero_count = _check_sizes(n_samples, n_features, n_nonzero_coefs)
    rng = make_rng(random_state)
    sorted_mask = np.arange(n_features) < nonzero_count
    masks = rng.permuted(np.tile(sorted_mask, (n_samples, 1)), axis=1)
    return _sample_amplitudes(masks, amplitudes, rng)


def make_block_sparse(
    n_samples: int = 100,
    n_features: int = 256,
    *,
    n_blocks: int = 2,
    block_length: int | None = None,
    amplitudes: str = "gaussian",
    random_state: Seed = None,
) -> NDArray:
    """Generate 1-D signals with contiguous blocks of non-zeros, like occupied radio bands.

    Blocks start at arbitrary indices. They may be adjacent, but never overlap.

    Parameters
    ----------
    n_samples : int, default=100
        The number of signals.
    n_features : int, default=256
        The length of each signal.
    n_blocks : int, default=2
        The number of blocks per signal.
    block_length : int, default=None
        The length of a block. ``None`` makes one eighth of the features active.
    amplitudes : {"gaussian", "positive", "sign", "complex"}, default="gaussian"
        As in :func:`make_sparse_signals`.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    signals : ndarray of shape (n_samples, n_features)

    Examples
    --------
    >>> (make_block_sparse(2, 64, n_blocks=3, block_length=5) != 0).sum(axis=1)
    array([15, 15])
    """
    _check_sizes(n_samples, n_features, None)
    check_integer_range(n_blocks, "n_blocks", 1, n_features)
    if block_length is None:
        block_length = max(1, n_features // (8 * n_blocks))
    check_integer_range(block_length, "block_length", 1, n_features // n_blocks)
    rng = make_rng(random_state)
    # Represent each block by one True element of `is_block`, permute the elements, then
    # repeat each True element `block_length` times.
    is_block = np.arange(n_features - n_blocks * (block_length - 1)) < n_blocks
    is_block = rng.permuted(np.tile(is_block, (n_samples, 1)), axis=1).ravel()
    masks = np.repeat(is_block, np.where(is_block, block_length, 1)).reshape(n_samples, -1)
    return _sample_amplitudes(masks, amplitudes, rng)


def make_blob_sparse(
    n_samples: int = 100,
    grid_shape: tuple[int, int] = (16, 16),
    *,
    n_nonzero_coefs: int | None = None,
    amplitudes: str = "gaussian",
    random_state: Seed = None,
) -> NDArray:
    """Generate flattened images whose non-zeros form blobs, like extended radar targets.

    Each support consists of the largest values of a smooth Gaussian random field.

    Parameters
    ----------
    n_samples : int, default=100
        The number of images.
    grid_shape : tuple of int, default=(16, 16)
        The height and width of each image.
    n_nonzero_coefs : int, default=None
        The number of non-zeros per image. ``None`` is one tenth of the pixels.
    amplitudes : {"gaussian", "positive", "sign", "complex"}, default="gaussian"
        As in :func:`make_sparse_signals`.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    signals : ndarray of shape (n_samples, height * width)

    Examples
    --------
    >>> make_blob_sparse(5, (7, 9)).shape
    (5, 63)
    """
    height, width = grid_shape
    for axis_length in grid_shape:
        check_integer_range(axis_length, "grid_shape")
    nonzero_count = _check_sizes(n_samples, height * width, n_nonzero_coefs)
    rng = make_rng(random_state)
    field = rng.standard_normal((n_samples, height, width))
    field = gaussian_filter(field, np.sqrt(nonzero_count) / 3, mode="wrap", axes=(1, 2))
    masks = mask_largest_coefficients(np.exp(field).reshape(n_samples, -1), nonzero_count)
    return _sample_amplitudes(masks, amplitudes, rng)


def make_tree_sparse(
    n_samples: int = 100,
    n_features: int = 256,
    *,
    n_nonzero_coefs: int | None = None,
    amplitudes: str = "gaussian",
    random_state: Seed = None,
) -> NDArray:
    """Generate signals whose supports are rooted trees, like wavelet coefficients.

    Feature ``i`` is active only if its parent ``i // 2`` is active. This is the
    coarse-to-fine coefficient order of a full 1-D wavelet transform.

    Parameters
    ----------
    n_samples : int, default=100
        The number of signals.
    n_features : int, default=256
        The length of each signal.
    n_nonzero_coefs : int, default=None
        The number of non-zeros per signal. ``None`` is one tenth of ``n_features``.
    amplitudes : {"gaussian", "positive", "sign", "complex"}, default="gaussian"
        As in :func:`make_sparse_signals`.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    signals : ndarray of shape (n_samples, n_features)

    Examples
    --------
    >>> bool(make_tree_sparse(10, 64)[:, :2].all())
    True
    """
    nonzero_count = _check_sizes(n_samples, n_features, n_nonzero_coefs)
    rng = make_rng(random_state)
    # With random positive edge lengths, the nonzero_count nodes that are nearest to the
    # root form a rooted subtree.
    root_distances = rng.exponential(size=(n_samples, n_features))
    for node in range(1, n_features):
        root_distances[:, node] += root_distances[:, node // 2]
    masks = mask_largest_coefficients(1 / root_distances, nonzero_count)
    return _sample_amplitudes(masks, amplitudes, rng)


def _check_sizes(n_samples: int, n_features: int, n_nonzero_coefs: int | None) -> int:
    """Validate the sizes, and return ``n_nonzero_coefs`` or its default value."""
    check_integer_range(n_samples, "n_samples")
    check_integer_range(n_features, "n_features")
    if n_nonzero_coefs is None:
        return max(1, n_features // 10)
    check_integer_range(n_nonzero_coefs, "n_nonzero_coefs", 1, n_features)
    return n_nonzero_coefs


def _sample_amplitudes(
    masks: BoolArray, amplitudes: str, rng: np.random.Generator
) -> NDArray:
    """Return signals with the supports ``masks`` and the distribution ``amplitudes``."""
    count = masks.sum()
    samplers = {
        "gaussian": lambda: rng.standard_normal(count),
        "positive": lambda: rng.uniform(0.5, 1.5, count),
        "sign": lambda: rng.choice([-1.0, 1.0], count),
        "complex": lambda: rng.standard_normal(2 * count).view(complex) / np.sqrt(2),
    }
    check_option(amplitudes, "amplitudes", samplers)
    values = samplers[amplitudes]()
    signals = np.zeros(masks.shape, values.dtype)
    signals[masks] = values
    return signals
