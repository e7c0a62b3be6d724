"""The dead leaves model: synthetic images with occlusion edges, shading and texture."""

import numpy as np
from scipy import fft, ndimage

from skcsen._base.fitting import Seed, make_rng
from skcsen._base.types import FloatArray, IntArray, Shape
from skcsen._base.validation import MAX_DATA_BYTES, check_integer_range, check_memory_limit
from skcsen._kernels.leaves import paint_leaves

#: The maximum radius of a leaf before elongation, in pixels of the 2x oversampled grid.
MAX_RADIUS = 400
#: The height and width of a texture tile, in pixels of the 2x oversampled grid.
TILE_SIZE = 128


def make_dead_leaves(
    n_samples: int = 1,
    image_shape: int | tuple[int, int] = 128,
    *,
    random_state: Seed = None,
) -> FloatArray:
    """Generate greyscale dead leaves images, whose statistics resemble natural images.

    An image consists of random shapes ("leaves") that occlude each other: ellipses,
    polygons, strokes and rings. The density of their radii is proportional to
    ``radius**-3``, which makes the image scale-invariant, and the small leaves are
    spatially clustered. Each leaf has its own grey level, shading and texture, and some
    have stripes. The image is then warped, blurred and downsampled by a factor of 2, and
    weak Gaussian noise is added.

    Parameters
    ----------
    n_samples : int, default=1
        The number of images.
    image_shape : int or tuple of int, default=128
        The height and width of each image. An integer gives square images.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    images : ndarray of shape (n_samples, height, width)
        Pixel values in [0, 1].

    References
    ----------
    Achddou, Gousseau and Ladjal (2021), "Synthetic images as a regularity prior for image
    restoration neural networks".

    Examples
    --------
    >>> make_dead_leaves(2, (40, 60), random_state=0).shape
    (2, 40, 60)
    """
    height, width = np.broadcast_to(image_shape, 2).tolist()
    check_integer_range(n_samples, "n_samples")
    check_integer_range(height, "image_shape")
    check_integer_range(width, "image_shape")
    check_memory_limit(
        "The images and their working arrays",
        (n_samples + 100, height, width),
        MAX_DATA_BYTES,
    )
    rng = make_rng(random_state)
    images = np.empty((n_samples, height, width))
    for image in images:
        image[:] = _simulate_camera(_render_scene((2 * height, 2 * width), rng), rng)
    return images


def _render_scene(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Return an image of shaded and textured leaves, with leaf 0 as the background."""
    leaves = _sample_leaves(shape, rng)
    labels = np.zeros(shape, np.int64)  # the index of the visible leaf at each pixel
    paint_leaves(leaves, labels)
    y, x, major_radii = leaves.T[:3]
    n_leaves = len(leaves)

    def sample_parameter_map(low: float, high: float, probability: float = 1) -> FloatArray:
        """Return each pixel's leaf value: log-uniform with ``probability``, else zero."""
        is_enabled = rng.random(n_leaves) < probability
        return (is_enabled * _sample_log_uniform(low, high, rng, size=n_leaves))[labels]

    # (u, v) are coordinates relative to each leaf's centre, rotated by a random angle.
    angles = rng.uniform(0, 2 * np.pi, n_leaves)
    y_offsets = np.arange(shape[0])[:, None] - y[labels]
    x_offsets = np.arange(shape[1]) - x[labels]
    cos = np.cos(angles)[labels]
    sin = np.sin(angles)[labels]
    u = x_offsets * cos + y_offsets * sin
    v = y_offsets * cos - x_offsets * sin

    centre_pixels = _convert_to_pixel_indices(y, x, shape)
    gray_levels = 0.5 + 0.15 * _sample_smooth_field(shape, 120, rng)[centre_pixels]
    deviations = rng.standard_normal(n_leaves)
    gray_levels += deviations * _sample_log_uniform(0.05, 0.35, rng, size=n_leaves)

    shading = sample_parameter_map(0.02, 0.3, probability=0.9)
    shading_frequencies = rng.uniform(0.5, 3, n_leaves) / major_radii
    shading *= np.sin(u * shading_frequencies[labels])

    tiles = np.array([_sample_texture_tile(rng) for _ in range(4)])
    rows = (u * sample_parameter_map(0.15, 1.2)).astype(int)
    columns = (v * sample_parameter_map(0.5, 1.2)).astype(int)
    tile_indices = rng.integers(4, size=n_leaves)[labels]
    row_shifts = rng.integers(TILE_SIZE, size=n_leaves)[labels]
    texture = sample_parameter_map(0.008, 0.12, probability=0.8)
    texture *= tiles[tile_indices, (rows + row_shifts) % TILE_SIZE, columns % TILE_SIZE]

    # Stripes are a sinusoid with a random period and offset, saturated by tanh.
    sinusoid = np.sin(2 * np.pi * v / sample_parameter_map(4.5, 40))
    sinusoid += rng.uniform(-0.5, 0.5, n_leaves)[labels]
    stripes = sample_parameter_map(0.03, 0.3, probability=0.12)
    stripes *= np.tanh(sinusoid * sample_parameter_map(0.7, 4))
    return gray_levels[labels] + shading + texture + stripes


def _sample_leaves(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Return the (n_leaves, 7) leaf parameters that :func:`paint_leaves` takes.

    Before small leaves are discarded, the total nominal area is 4 to 10 times that of the
    image padded by ``MAX_RADIUS``.
    """
    min_radius = _sample_log_uniform(2, 12, rng)
    padded_shape = np.add(shape, MAX_RADIUS)
    mean_area = 2 * np.pi * min_radius**2 * np.log(MAX_RADIUS / min_radius)
    n_leaves = int(rng.uniform(4, 10) * padded_shape.prod() / mean_area)
    y, x = (rng.random((n_leaves, 2)) * padded_shape - MAX_RADIUS / 2).T
    # Inverse transform sampling of the density radius**-3 on [min_radius, MAX_RADIUS].
    radii = min_radius / np.sqrt(rng.uniform((min_radius / MAX_RADIUS) ** 2, 1, n_leaves))
    is_stroke, is_ring = rng.random((2, n_leaves)) < [[0.15], [0.06]]
    major_radii = radii * (1 + 2 * is_stroke)
    stroke_radii = _sample_log_uniform(0.8, 4, rng, size=n_leaves)
    minor_radii = np.where(is_stroke, stroke_radii, radii * rng.uniform(0.3, 1, n_leaves))
    ring_widths = _sample_log_uniform(1.5, 10, rng, size=n_leaves)
    hole_radii = is_ring * (1 - ring_widths / minor_radii).clip(0)
    vertex_counts = rng.choice([3, 4, 4, 5, 64, 64, 64], n_leaves)
    angles = rng.uniform(0, 2 * np.pi, n_leaves)
    major_radii[0] = MAX_RADIUS  # exceeds `cutoffs`, to retain the background leaf
    leaves = np.c_[y, x, major_radii, minor_radii, angles, vertex_counts, hole_radii]

    # Filter `leaves` by a spatially varying radius cutoff, so that small-radius leaves are
    # spatially clustered.
    centre_pixels = _convert_to_pixel_indices(y, x, shape)
    field_values = _sample_smooth_field(shape, 100, rng)[centre_pixels]
    cutoffs = _sample_log_uniform(15, 200, rng) * np.exp(1.5 * field_values)
    return leaves[major_radii > cutoffs.clip(0, 150) * rng.random(n_leaves) ** 0.7]


def _simulate_camera(scene: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Warp and blur ``scene``, downsample it by 2, add noise, and clip it to [0, 1]."""
    shape = scene.shape
    coordinates = np.indices(shape, float)
    # Add two displacement fields to `coordinates`: length_scale=60 for low-frequency edge
    # distortion, and length_scale=8 for high-frequency edge distortion.
    for length_scale, max_relative_shift in [(60, 0.2), (8, 0.15)]:
        amplitude = length_scale * max_relative_shift * rng.random() ** 2
        for axis in range(2):
            coordinates[axis] += amplitude * _sample_smooth_field(shape, length_scale, rng)
    scene = ndimage.map_coordinates(scene, coordinates, order=1, mode="mirror")
    sharp = ndimage.gaussian_filter(scene, rng.uniform(0.5, 1.5))
    blurred = ndimage.gaussian_filter(scene, _sample_log_uniform(1.5, 5, rng))
    # A negative defocus weight gives unsharp masking, which models in-camera sharpening.
    defocus = (0.6 * _sample_smooth_field(shape, 150, rng)).clip(-0.4, 1)
    image = (sharp + defocus * (blurred - sharp))[::2, ::2]
    noise = _sample_log_uniform(0.001, 0.01, rng) * rng.standard_normal(image.shape)
    return (image + noise).clip(0, 1)


def _sample_smooth_field(
    shape: Shape, length_scale: int, rng: np.random.Generator
) -> FloatArray:
    """Return a 2-D Gaussian random field with approximately unit variance.

    It is a sum of separable Gaussian basis functions, spaced ``length_scale`` pixels apart.
    """

    def make_basis(axis_length: int) -> FloatArray:
        centres = np.arange(-2, axis_length / length_scale + 2)
        return np.exp(-np.square(np.arange(axis_length)[:, None] / length_scale - centres))

    row_basis = make_basis(shape[0])
    column_basis = make_basis(shape[1])
    coefficients = rng.standard_normal((row_basis.shape[1], column_basis.shape[1]))
    return row_basis @ coefficients @ column_basis.T / 1.25


def _sample_texture_tile(rng: np.random.Generator) -> FloatArray:
    """Return standardised power-law noise, optionally saturated or rectified."""
    frequencies = np.hypot(*np.meshgrid(fft.rfftfreq(TILE_SIZE), fft.fftfreq(TILE_SIZE)))
    corner_frequency = _sample_log_uniform(0.01, 0.1, rng)
    gains = (frequencies + corner_frequency) ** -rng.uniform(0.8, 2.5)
    tile = fft.irfft2(fft.rfft2(rng.standard_normal((TILE_SIZE, TILE_SIZE))) * gains)
    tile = (tile - tile.mean()) / tile.std()
    variants = [tile, np.tanh(3 * tile), np.abs(tile)]
    tile = variants[rng.choice(3, p=[0.6, 0.2, 0.2])]
    return (tile - tile.mean()) / tile.std()


def _convert_to_pixel_indices(
    y: FloatArray, x: FloatArray, shape: tuple[int, int]
) -> tuple[IntArray, IntArray]:
    """Truncate the coordinates to row and column indices, clipped to ``shape``."""
    return y.astype(int).clip(0, shape[0] - 1), x.astype(int).clip(0, shape[1] - 1)


def _sample_log_uniform(
    low: float, high: float, rng: np.random.Generator, size: int | None = None
) -> FloatArray:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))
