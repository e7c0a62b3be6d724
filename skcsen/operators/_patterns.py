"""Standard sampling patterns. In every mask, the zero frequency is at index 0."""

import numpy as np
from scipy import fft

from skcsen._base.fitting import Seed, make_rng
from skcsen._base.types import BoolArray, IntArray, Shape
from skcsen._base.validation import check_option, check_real_number, check_shape
from skcsen.operators._masked import compute_hadamard_shape


def variable_density_mask(
    shape: int | tuple[int, ...], rate: float = 0.25, *, random_state: Seed = None
) -> BoolArray:
    """Draw a random mask of frequencies with a density of ``1 / frequency**2``.

    The lowest frequencies are fully sampled.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    rate : float, default=0.25
        The fraction of frequencies that are sampled, in (0, 1].
    random_state : int, RandomState, Generator or None, default=None
        The seed or generator of the random draws.

    Returns
    -------
    mask : ndarray of bool
        The ``mask`` of a :class:`FourierOperator`.

    Examples
    --------
    >>> int(variable_density_mask((10, 20), 0.3, random_state=0).sum())
    60
    """
    shape = _check_mask_parameters(shape, rate)
    squared_radii = sum(frequencies**2 for frequencies in np.ix_(*map(fft.fftfreq, shape)))
    sort_keys = squared_radii * make_rng(random_state).random(np.shape(squared_radii))
    ranks = np.argsort(np.argsort(sort_keys, axis=None)).reshape(sort_keys.shape)
    return ranks < max(1, round(rate * sort_keys.size))


def line_mask(
    shape: tuple[int, ...], rate: float = 0.25, *, random_state: Seed = None
) -> BoolArray:
    """Draw a Cartesian MRI mask, which samples complete lines along the last axis.

    The lines are chosen by :func:`variable_density_mask`.

    Parameters
    ----------
    shape : tuple of int
        The shape of one signal, with two or three axes.
    rate : float, default=0.25
        The fraction of lines that are sampled, in (0, 1].
    random_state : int, RandomState, Generator or None, default=None
        The seed or generator of the random draws.

    Returns
    -------
    mask : ndarray of bool

    Examples
    --------
    >>> sorted(line_mask((4, 3), 0.5, random_state=0).sum(axis=1).tolist())
    [0, 0, 3, 3]
    """
    shape = _check_mask_parameters(shape, rate, allowed_ndims=(2, 3))
    is_line_sampled = variable_density_mask(shape[:-1], rate, random_state=random_state)
    return np.repeat(is_line_sampled[..., None], shape[-1], axis=-1)


def radial_mask(shape: tuple[int, int], rate: float = 0.25) -> BoolArray:
    """Return a mask of evenly spaced radial spokes through the zero frequency.

    Parameters
    ----------
    shape : tuple of int
        An image's height and width.
    rate : float, default=0.25
        The minimum fraction of frequencies that are sampled, in (0, 1]. Spokes are added
        until it is reached.

    Returns
    -------
    mask : ndarray of bool

    Examples
    --------
    >>> radial_mask((3, 3), 0.5).astype(int)
    array([[1, 1, 1],
           [1, 0, 0],
           [1, 0, 0]])
    """
    height, width = _check_mask_parameters(shape, rate, allowed_ndims=(2,))
    vertical_frequencies = fft.fftfreq(height)[:, None]
    horizontal_frequencies = fft.fftfreq(width)
    angles = np.arctan2(vertical_frequencies, horizontal_frequencies)
    radii = np.hypot(vertical_frequencies, horizontal_frequencies)
    n_spokes = 0
    mask = np.zeros((height, width), bool)
    while mask.mean() < rate:
        n_spokes += 1 + n_spokes // 100
        spoke_angles = np.round(angles * n_spokes / np.pi) * np.pi / n_spokes
        # `spoke_widths` selects one frequency from each row or column that a spoke crosses.
        spoke_widths = np.maximum(
            np.abs(np.cos(spoke_angles)) / height, np.abs(np.sin(spoke_angles)) / width
        )
        mask = radii * np.abs(np.sin(angles - spoke_angles)) <= spoke_widths / 2
    return mask


def hadamard_order(
    shape: int | tuple[int, ...], order: str = "sequency", *, random_state: Seed = None
) -> IntArray:
    """Return the indices of all rows of a :class:`HadamardOperator`, in sampling order.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    order : {"sequency", "cake", "variable", "random"}, default="sequency"
        ``"sequency"`` sorts patterns by their number of sign changes, summed over the axes.
        ``"cake"`` sorts them by their number of constant regions. ``"variable"`` is a
        random order that favours low sequency, and ``"random"`` a uniform one.
        The constant pattern is always first.
    random_state : int, RandomState, Generator or None, default=None
        The seed or generator of the random draws.

    Returns
    -------
    rows : ndarray of int
        Pass ``rows[:n_measurements]`` to :class:`HadamardOperator`.

    Examples
    --------
    >>> hadamard_order(4)
    array([0, 2, 3, 1])
    """
    check_option(order, "order", ("sequency", "cake", "variable", "random"))
    padded_shape = compute_hadamard_shape(check_shape(shape))
    sequencies = np.meshgrid(*map(_compute_sequencies, padded_shape), indexing="ij")
    total_sequencies = np.sum(sequencies, axis=0)
    uniform_draws = make_rng(random_state).random(total_sequencies.shape)
    sort_keys = {
        "sequency": total_sequencies,
        "cake": np.prod(np.add(sequencies, 1), axis=0),
        "variable": uniform_draws * total_sequencies**2,
        "random": uniform_draws * (total_sequencies > 0),
    }
    return np.argsort(sort_keys[order], axis=None, kind="stable")


def _compute_sequencies(size: int) -> IntArray:
    """Return the number of sign changes in each row of the Sylvester-Hadamard matrix."""
    counts = np.zeros(1, int)
    while len(counts) < size:
        # Sylvester recursion for the sign-change `counts`: a Hadamard row h gains one sign
        # change in [h, h] if its count is odd, and in [h, -h] if its count is even.
        counts = np.r_[2 * counts + counts % 2, 2 * counts + 1 - counts % 2]
    return counts


def _check_mask_parameters(
    shape: int | Shape, rate: float, allowed_ndims: tuple[int, ...] = (1, 2, 3)
) -> Shape:
    """Validate ``shape`` and ``rate``, and return ``shape`` as a tuple."""
    check_real_number(rate, "rate", 0, 1, closed="right")
    checked_shape = check_shape(shape, "shape")
    if len(checked_shape) not in allowed_ndims:
        raise ValueError(
            f"shape must have {' or '.join(map(str, allowed_ndims))} axes; got {shape}."
        )
    return checked_shape
