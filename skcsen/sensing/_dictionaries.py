"""Fixed dictionaries: orthonormal bases and tight frames."""

import math

import numpy as np
from numpy.typing import NDArray

from skcsen._base import validation
from skcsen._base.types import Shape
from skcsen.operators import DCTOperator, Operator, WaveletOperator
from skcsen.operators._bases import compute_padded_grid, get_max_level


def dct_dictionary(shape: int | tuple[int, ...]) -> NDArray | Operator:
    """Return the orthonormal basis of the discrete cosine transform (DCT-II).

    Parameters
    ----------
    shape : int or tuple of int
        A signal's length, or an image's height and width.

    Returns
    -------
    dictionary : ndarray of shape (n_features, n_features)
        Each row is a flattened atom. Codes, reshaped to ``shape``, are those of
        :func:`scipy.fft.dctn`. From 16,384 features on, it is a :class:`DCTOperator`.

    Examples
    --------
    >>> dct_dictionary((2, 2))[0]
    array([0.5, 0.5, 0.5, 0.5])
    """
    return _densify_if_small(DCTOperator(shape))


def wavelet_dictionary(
    shape: int | tuple[int, ...], wavelet: str = "sym8", level: int | None = None
) -> NDArray | Operator:
    """Return a periodic wavelet basis, which is orthonormal if the wavelet is.

    Parameters
    ----------
    shape : int or tuple of int
        A signal's length, or an image's height and width.
    wavelet : str, default="sym8"
        The name of a discrete wavelet of PyWavelets.
    level : int, default=None
        The number of decomposition levels, as in :class:`WaveletOperator`. If a length is
        not divisible by ``2**level``, there are more atoms than features.

    Returns
    -------
    dictionary : ndarray of shape (n_atoms, n_features)
        Each row is a flattened atom, from coarse to fine in the layout of
        :func:`pywt.coeffs_to_array`. If that array would take 2 GiB, as for 128x128
        pixels, it is a :class:`WaveletOperator`.

    Examples
    --------
    >>> wavelet_dictionary(4, "haar")[1]
    array([ 0.5,  0.5, -0.5, -0.5])
    """
    return _densify_if_small(WaveletOperator(shape, wavelet, level))


def _densify_if_small(operator: Operator) -> NDArray | Operator:
    n_bytes = 8 * math.prod(operator.shape)
    return operator if n_bytes >= validation.MAX_MODEL_BYTES else operator.toarray()


def infer_wavelet_layout(dictionary: NDArray) -> tuple[Shape, int] | None:
    """Return the padded grid and the level of a wavelet dictionary, or else ``None``.

    Along a row of the grid, the atoms of a band at level ``d`` are shifts by ``2**d``.
    """
    n_atoms, n = dictionary.shape
    for width in (width for width in range(n, 2, -1) if n % width == 0):
        signal_shape = (n,) if width == n else (n // width, width)
        for depth in range(1, get_max_level(signal_shape) + 1):
            grid = compute_padded_grid(signal_shape, depth)
            if math.prod(grid) != n_atoms:
                continue
            rows = dictionary.reshape(-1, grid[-1], n // width, width)
            finest = rows[len(rows) // 2, grid[-1] // 2 :]
            coarsest = rows[0, : grid[-1] >> depth]
            if _are_shifts(finest, 2) and _are_shifts(coarsest, 2**depth):
                return grid, depth
    return None


def _are_shifts(atoms: NDArray, step: int) -> bool:
    """Return whether each atom is the previous one, shifted by ``step`` columns."""
    differences = atoms[1:, :, step:] - atoms[:-1, :, :-step]
    return bool(np.linalg.norm(differences) <= 1e-5 * np.linalg.norm(atoms))
