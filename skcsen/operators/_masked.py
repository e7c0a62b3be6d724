"""Operators that subsample a signal, or its Fourier or Walsh-Hadamard transform."""

import math
import warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft, linalg, stats

from skcsen._base.arrays import (
    cast_to_precision,
    get_array_module,
    get_fft_module,
    pad_trailing_edges,
)
from skcsen._base.types import BoolArray, IntArray, Shape
from skcsen._base.validation import check_shape, convert_to_numeric
from skcsen.operators._base import (
    Operator,
    check_nonzero_array,
    multiply_matrices,
    register_public_class,
)

#: The size of the dense factor matrices of the fast Walsh-Hadamard transform.
RADIX = 32
#: A bound on the probability that a uniformly random mask is reported as centred.
CENTRED_FALSE_ALARM_RATE = 1e-3


@register_public_class
class SamplingOperator(Operator):
    """Subsample a signal: ``image[mask]``.

    Parameters
    ----------
    mask : array-like of bool
        True at the samples that are measured. It has the shape of one signal, with one,
        two or three axes.

    Examples
    --------
    >>> from skcsen import SamplingOperator
    >>> SamplingOperator([[True, False], [False, True]]).apply([[1, 2, 3, 4]])
    array([[1., 4.]])
    """

    is_tight = True
    is_portable = True

    def __init__(self, mask: ArrayLike) -> None:
        self.mask = _check_mask(mask)
        self.kept, self.places = _make_index_maps(np.flatnonzero(self.mask), self.mask.size)
        super().__init__(len(self.kept), self.mask.shape)

    def apply(self, signals: NDArray) -> NDArray:
        """Return the samples, (n_samples, n_measurements)."""
        rows = self._check_signal_grids(signals).reshape(len(signals), -1)
        return rows.take(self.kept, axis=1)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return signals that equal ``X`` where ``mask`` is true, and zero elsewhere."""
        return _scatter_columns(self._check_measurements(X), self.places)


@register_public_class
class FourierOperator(Operator):
    """Subsample the DFT: ``fftn(coil * image, norm="ortho")[mask]`` for each coil.

    The measurements of the coils are concatenated.

    Parameters
    ----------
    mask : array-like of bool
        True at the frequencies that are measured. It has the shape of one signal, with one,
        two or three axes. The zero frequency is at index 0, so pass a centred mask, and its
        k-space, through :func:`numpy.fft.ifftshift`.
    coil_maps : array-like of shape (n_coils, ...), default=None
        The complex sensitivity map of each receiver coil. ``None`` is a single coil of
        uniform sensitivity. The image is assumed to be zero where all maps are zero.

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import FourierOperator
    >>> FourierOperator([[True, False], [True, False]]).apply(np.ones((1, 4))).real
    array([[2., 0.]])
    """

    is_portable = True

    def __init__(self, mask: ArrayLike, coil_maps: ArrayLike | None = None) -> None:
        self.mask = _check_mask(mask)
        self.is_tight = coil_maps is None
        self.coil_maps = (
            None if coil_maps is None else _check_coil_maps(coil_maps, self.mask)
        )
        self.kept, self.places = _make_index_maps(np.flatnonzero(self.mask), self.mask.size)
        if self.coil_maps is not None:
            self.support = self.coil_maps.any(axis=0).ravel()
        n_coils = 1 if self.coil_maps is None else len(self.coil_maps)
        super().__init__(n_coils * len(self.kept), self.mask.shape, complex)
        if _is_centred(self.mask):
            warnings.warn(
                "mask appears to be centred; expected the zero frequency at index 0. "
                "Pass the mask and the k-space through numpy.fft.ifftshift.",
                stacklevel=2,
            )

    def apply(self, signals: NDArray) -> NDArray:
        """Return the sampled DFT coefficients, (n_samples, n_coils * mask.sum())."""
        images = self._check_signal_grids(signals).reshape(-1, 1, *self.mask.shape)
        if self.coil_maps is not None:
            images = images * cast_to_precision(self.coil_maps, images.dtype)
        spectra = get_fft_module(images).fftn(images, axes=self._fft_axes, norm="ortho")
        samples = spectra.reshape(-1, self.mask.size).take(self.kept, axis=1)
        return samples.reshape(len(images), -1)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return the zero-filled images, flattened, with the coils combined."""
        coil_rows = self._check_measurements(X).reshape(-1, len(self.kept))
        spectra = _scatter_columns(coil_rows, self.places)
        spectra = spectra.reshape(len(X), -1, *self.mask.shape)
        images = get_fft_module(spectra).ifftn(spectra, axes=self._fft_axes, norm="ortho")
        if self.coil_maps is not None:
            coil_maps = cast_to_precision(self.coil_maps, images.dtype)
            images = (images * coil_maps.conj()).sum(axis=1)
        return images.reshape(len(X), -1)

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return self.shape[0] // len(self.kept), len(self.kept)

    @property
    def _fft_axes(self) -> tuple[int, ...]:
        return tuple(range(2, 2 + self.mask.ndim))


@register_public_class
class HadamardOperator(Operator):
    """Subsample the Walsh-Hadamard transform, computed by the fast algorithm.

    The matrix is ``scipy.linalg.hadamard(n)[rows] / sqrt(n)``. An axis whose length is not
    a power of two is zero-padded to the next one, which crops the patterns.

    Parameters
    ----------
    signal_shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    rows : array-like of int
        The indices of the patterns, in measurement order; see :func:`hadamard_order`.
    binary : bool, default=False
        If true, positive entries become 1 and negative entries 0, as on a micromirror
        array, and the patterns are not normalised.
    gains : array-like of shape signal_shape, default=None
        A factor for each sample, applied before the transform: the illumination, or random
        signs that scramble the signal.

    Examples
    --------
    >>> from skcsen import HadamardOperator
    >>> HadamardOperator((2, 2), [0, 3], binary=True).toarray()
    array([[1., 1., 1., 1.],
           [1., 0., 0., 1.]])
    """

    is_portable = True

    def __init__(
        self,
        signal_shape: int | tuple[int, ...],
        rows: ArrayLike,
        *,
        binary: bool = False,
        gains: ArrayLike | None = None,
    ) -> None:
        self.sides = check_shape(signal_shape)
        self.binary = bool(binary)
        self.padded = compute_hadamard_shape(self.sides)
        n_patterns = math.prod(self.padded)
        row_indices = _check_row_indices(rows, n_patterns)
        self.rows, self.places = _make_index_maps(row_indices, n_patterns)
        self.gains = None
        if gains is not None:
            gain_values = convert_to_numeric(gains, "gains", allow_complex=False)
            self.gains = gain_values.reshape(-1).copy()
            if len(self.gains) != math.prod(self.sides):
                raise ValueError(
                    f"gains must have shape {self.sides}; got {np.shape(gains)}."
                )
            check_nonzero_array(self.gains, "gains")
        self.factor = linalg.hadamard(RADIX, np.float32)
        self.is_tight = self.padded == self.sides and gains is None and not binary
        super().__init__(len(row_indices), self.sides)

    def apply(self, signals: NDArray) -> NDArray:
        """Return the inner products with the patterns, (n_samples, n_measurements)."""
        images = self._apply_gains(self._check_signal_grids(signals))
        images = images.reshape(-1, *self.sides)
        coefficients = self._apply_transform(pad_trailing_edges(images, self.padded))
        X = coefficients.take(self.rows, axis=1)
        if self.binary:  # A 0/1 Hadamard row equals (signed row + all-ones row 0) / 2.
            return (X + coefficients[:, :1]) / 2
        return X / math.sqrt(coefficients.shape[1])

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return the sums of the patterns weighted by ``X``, (n_samples, n_features)."""
        X = self._check_measurements(X)
        sums = self._apply_transform(_scatter_columns(X, self.places))
        sums = (sums + sums[:, :1]) / 2 if self.binary else sums / math.sqrt(sums.shape[1])
        return self._apply_gains(sums.reshape(-1, *self.padded)[:, *map(slice, self.sides)])

    def _apply_gains(self, images: NDArray) -> NDArray:
        """Flatten ``images`` and multiply them by ``gains``, if there are any."""
        rows = images.reshape(len(images), -1)
        if self.gains is None:
            return rows
        return rows * cast_to_precision(self.gains, rows.dtype)

    def _apply_transform(self, images: NDArray) -> NDArray:
        """Multiply by the Sylvester-Hadamard matrix, one Kronecker factor at a time."""
        remaining_size = len(self.places)
        while remaining_size > 1:
            factor_size = min(remaining_size, RADIX)
            products = multiply_matrices(
                images.reshape(-1, factor_size), self.factor[:factor_size, :factor_size]
            )
            images = products.reshape(len(images), -1, factor_size).swapaxes(1, 2)
            remaining_size //= factor_size
        return images.reshape(len(images), -1)


def compute_hadamard_shape(shape: Shape) -> Shape:
    """Round each length in ``shape`` up to a power of two."""
    return tuple(1 << (length - 1).bit_length() for length in shape)


def _make_index_maps(indices: IntArray, size: int) -> tuple[IntArray, IntArray]:
    """Return ``indices`` and their inverse map, of length ``size``.

    The inverse map is ``len(indices)`` at positions that ``indices`` does not contain.
    """
    inverse_indices = np.full(size, len(indices))
    inverse_indices[indices] = np.arange(len(indices))
    return indices.astype(np.intp), inverse_indices


def _scatter_columns(X: NDArray, inverse_indices: IntArray) -> NDArray:
    """Scatter the columns of ``X`` into zeros, by an inverse map of the indices.

    This gathers from a zero-padded ``X``, because JAX arrays are immutable.
    """
    return get_array_module(X).pad(X, [(0, 0), (0, 1)]).take(inverse_indices, axis=1)


def _check_row_indices(rows: ArrayLike, n_patterns: int) -> IntArray:
    """Return ``rows``, a mask or indices, as distinct indices below ``n_patterns``."""
    indices = np.array(rows)
    if indices.dtype == bool and indices.size == n_patterns:
        indices = np.flatnonzero(indices)
    if indices.ndim == 1 and indices.dtype.kind in "iu":
        is_in_range = (indices >= 0) & (indices < n_patterns)
        if 0 < len(np.unique(indices[is_in_range])) == len(indices):
            return indices
    raise ValueError(
        f"rows must be distinct integers from 0 to {n_patterns - 1}; got "
        f"{np.array2string(indices, threshold=10)}."
    )


def _check_mask(mask: ArrayLike) -> BoolArray:
    """Return ``mask`` as booleans. It must have exactly one distinct non-zero value."""
    values = convert_to_numeric(mask, "mask", allow_complex=False)
    check_shape(values.shape, "mask")
    n_distinct = len(np.unique(values[values != 0]))
    if n_distinct != 1:
        raise ValueError(
            "mask must be boolean, with at least one true entry and no indices or weights; "
            f"got {n_distinct} distinct non-zero values."
        )
    return values != 0


def _check_coil_maps(coil_maps: ArrayLike, mask: BoolArray) -> NDArray:
    """Return a copy of ``coil_maps`` with shape (n_coils, *mask.shape)."""
    maps = convert_to_numeric(coil_maps, "coil_maps")
    map_shape = maps.shape[1:] if maps.ndim > mask.ndim else maps.shape
    if map_shape != mask.shape:
        raise ValueError(
            f"coil_maps must have shape (n_coils, {', '.join(map(str, mask.shape))}), with "
            f"the coils first; got {maps.shape}."
        )
    check_nonzero_array(maps, "coil_maps")
    return maps.reshape(-1, *mask.shape).copy()


def _is_centred(mask: BoolArray) -> bool:
    """Return whether ``ifftshift(mask)`` favours low frequencies, more than ``mask``."""
    # Collapse each axis along which `mask` is constant, since the entries along that axis
    # are not independent samples.
    for axis in range(mask.ndim):
        first_slice = mask.take([0], axis)
        if (mask == first_slice).all():
            mask = first_slice
    squared_radii = sum(f**2 for f in np.ix_(*map(fft.fftfreq, mask.shape)))
    order = np.argsort(squared_radii, axis=None, kind="stable")
    shifted_p_value = _compute_density_p_value(fft.ifftshift(mask).ravel()[order])
    p_value = _compute_density_p_value(mask.ravel()[order])
    return shifted_p_value < min(CENTRED_FALSE_ALARM_RATE, p_value)


def _compute_density_p_value(is_kept: BoolArray) -> float:
    """Return the p-value of the densest prefix of ``is_kept``, under a random permutation.

    This is Fisher's exact test on the first 1, 2, 4, ... entries, Bonferroni-corrected.
    """
    lengths = 2 ** np.arange(len(is_kept).bit_length())
    kept_counts = np.cumsum(is_kept)[lengths - 1]
    p_values = stats.hypergeom.sf(kept_counts - 1, len(is_kept), is_kept.sum(), lengths)
    return float(len(lengths) * p_values.min())
