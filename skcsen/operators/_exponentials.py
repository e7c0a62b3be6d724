"""Dictionaries of complex exponentials: Fourier atoms and array steering vectors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.types import FloatArray
from skcsen._base.validation import (
    check_integer_range,
    check_memory_limit,
    check_real_number,
    check_shape,
    convert_to_numeric,
)


def dft_dictionary(n: int | tuple[int, ...], oversampling: int = 1) -> NDArray:
    """Return complex exponentials of unit norm, at evenly spaced frequencies.

    Parameters
    ----------
    n : int or tuple of int
        The length of a signal, or its shape, such as that of a planar antenna array.
    oversampling : int, default=1
        The number of frequencies per sample along each axis. With 1 the dictionary is
        orthonormal, and the coefficients equal ``numpy.fft.fft(signal, norm="ortho")``.
        With 2 or more, a sinusoid between the DFT frequencies needs fewer atoms.

    Returns
    -------
    dictionary : ndarray of shape (n_atoms, n_features)
        Each row is a flattened atom. Along each axis, the frequencies are
        ``numpy.fft.fftfreq(oversampling * n)``, in cycles per sample.

    Examples
    --------
    >>> dft_dictionary(4, oversampling=2).shape
    (8, 4)
    >>> bool(np.allclose(2 * dft_dictionary(4)[1], [1, 1j, -1, -1j]))
    True
    """
    shape = check_shape(n, "n")
    check_integer_range(oversampling, "oversampling")
    check_memory_limit("The dictionary", (2, oversampling ** len(shape), *shape, *shape))
    dictionary = np.ones((1, 1))
    for length in shape:
        n_frequencies = oversampling * length
        # Compute `phase_steps` modulo `n_frequencies` in integers, to limit rounding error.
        phase_steps = np.outer(np.arange(n_frequencies), np.arange(length)) % n_frequencies
        axis_atoms = np.exp(2j * np.pi * phase_steps / n_frequencies) / np.sqrt(length)
        dictionary = np.kron(dictionary, axis_atoms)
    return dictionary


def compute_steering_vectors(
    positions: int | ArrayLike, angles: ArrayLike, *, wavelength: float = 1.0
) -> NDArray:
    """Return the atoms of :func:`skcsen.steering_dictionary`, with no ambiguity check."""
    check_real_number(wavelength, "wavelength", closed="neither")
    if np.ndim(positions) == 0:
        check_integer_range(positions, "positions")
        positions = np.arange(np.asarray(positions).item()) * wavelength / 2
    coordinates = _check_coordinates(positions, "positions", n_columns=3) / wavelength
    azimuths, elevations = np.radians(_check_coordinates(angles, "angles", n_columns=2)).T
    check_memory_limit("The dictionary", (2, len(azimuths), len(coordinates)))
    cos_elevations = np.cos(elevations)
    directions = np.c_[
        cos_elevations * np.sin(azimuths),
        cos_elevations * np.cos(azimuths),
        np.sin(elevations),
    ]
    return np.exp(2j * np.pi * directions @ coordinates.T)


def _check_coordinates(values: ArrayLike, name: str, n_columns: int) -> FloatArray:
    """Return ``values`` as floats of shape (n_points, n_columns), padded with zeros."""
    array = convert_to_numeric(np.atleast_1d(values), name, allow_complex=False)
    array = array.astype(float)
    if array.ndim > 2 or (array.ndim == 2 and array.shape[1] > n_columns):
        raise ValueError(
            f"{name} must have one row per point and at most {n_columns} columns; got "
            f"shape {array.shape}."
        )
    array = array.reshape(len(array), -1)
    return np.pad(array, [(0, 0), (0, n_columns - array.shape[1])])
