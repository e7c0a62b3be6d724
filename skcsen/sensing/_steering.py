"""Steering vectors of a sensor array, with a check for ambiguous directions."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from skcsen._base.fitting import make_probe_rng
from skcsen.operators._exponentials import compute_steering_vectors

#: The tolerance for atom equality. Exceeds the float64 rounding error of phases up to 1e6
#: radians.
ATOM_TOLERANCE = 1e-9
#: The tolerance for direction equality, in radians. At endfire, an atom varies
#: quadratically with the angle.
DIRECTION_TOLERANCE = ATOM_TOLERANCE**0.5


def steering_dictionary(
    positions: int | ArrayLike, angles: ArrayLike, *, wavelength: float = 1.0
) -> np.ndarray:
    """Return an array's response to a plane wave from each of some directions.

    An element at ``p`` responds to a source along the unit vector ``u`` with::

        exp(2j * pi * (p @ u) / wavelength)
        u = (cos(elevation) * sin(azimuth), cos(elevation) * cos(azimuth), sin(elevation))

    So a line of elements lies along x, and azimuth is measured from its broadside, y.

    Parameters
    ----------
    positions : int or array-like of shape (n_elements,), (n_elements, 2) or (n_elements, 3)
        Each element's x, its x and y, or all three. A number is a line of so many, half a
        wavelength apart.
    angles : array-like of shape (n_atoms,) or (n_atoms, 2)
        Azimuths, or azimuths and elevations, in degrees.
    wavelength : float, default=1.0
        In the units of ``positions``.

    Returns
    -------
    dictionary : ndarray of shape (n_atoms, n_elements)
        Entries have unit modulus, so a code's power is its source's at one element.

    Warns
    -----
    UserWarning
        If two directions in ``angles`` have the same atom, up to a phase. Opposite
        directions are exempt, because the usual grid from -90 to 90 ends in such a pair.

    Notes
    -----
    Some directions are ambiguous. A linear array has the same response at the azimuths
    ``a`` and ``180 - a``, so use -90 to 90. A planar array has the same response on both
    sides of its plane. A regular spacing above half a wavelength aliases directions
    (grating lobes), and at exactly half a wavelength -90 aliases 90.

    Examples
    --------
    >>> bool(np.allclose(steering_dictionary(3, [0, 30]), [[1, 1, 1], [1, 1j, -1]]))
    True
    """
    dictionary = compute_steering_vectors(positions, angles, wavelength=wavelength)
    angles = np.atleast_1d(np.asarray(angles))
    pairs = _find_ambiguous_pairs(dictionary, angles)
    if len(pairs):
        first_angle, second_angle = angles[pairs[len(pairs) // 2]].tolist()
        warnings.warn(
            f"angles has ambiguous directions, such as {first_angle} and {second_angle}: "
            "their atoms are equal for these positions, so no solver can distinguish them. "
            "Restrict angles to one side of the array (-90 to 90 for a linear array), and "
            "to a narrower sector if the spacing exceeds half a wavelength.",
            stacklevel=2,
        )
    return dictionary


def _find_ambiguous_pairs(dictionary: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return index pairs of equal atoms with directions that are not equal or opposite."""
    # A random projection hashes each atom, so that sorting makes equal atoms adjacent.
    element_count = dictionary.shape[1]
    projection = make_probe_rng().standard_normal(element_count) / np.sqrt(element_count)
    keys = (dictionary @ projection) * dictionary[:, 0].conj()
    order = np.argsort(keys.real)
    is_equal = np.abs(np.diff(keys[order])) < ATOM_TOLERANCE
    pairs = np.sort(np.column_stack([order[:-1], order[1:]])[is_equal], axis=1)
    # The phases at `axis_positions`, 1 / (2 pi) wavelengths along each axis, equal the
    # components of the unit direction vector.
    axis_positions = np.eye(3) / (2 * np.pi)
    directions = np.angle(compute_steering_vectors(axis_positions, angles))
    sines = np.linalg.norm(
        np.cross(directions[pairs[:, 0]], directions[pairs[:, 1]]), axis=1
    )
    return pairs[sines > DIRECTION_TOLERANCE]
