"""Matrix-free dictionaries. Rows are atoms, so ``apply`` is the analysis transform."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pywt
from numpy.typing import NDArray
from scipy import fft

from skcsen._base.arrays import pad_trailing_edges
from skcsen._base.types import IntArray, Shape
from skcsen._base.validation import check_integer_range, check_shape
from skcsen.operators._base import Operator, check_operand, register_public_class

#: The maximum orthogonality error of a wavelet filter. PyWavelets' orthogonal filters have
#: errors below 1e-10, except the truncated discrete Meyer filter (2e-3).
ORTHOGONALITY_TOLERANCE = 1e-8


@register_public_class
class DCTOperator(Operator):
    """The orthonormal basis of the discrete cosine transform (DCT-II).

    Parameters
    ----------
    signal_shape : int or tuple of int
        The shape of one signal, with one, two or three axes. Coefficients, reshaped to it,
        equal those of :func:`scipy.fft.dctn`.

    Examples
    --------
    >>> from skcsen import DCTOperator
    >>> DCTOperator((2, 2)).apply([[1, 1, 1, 1]]).round(9)
    array([[2., 0., 0., 0.]])
    """

    is_tight = True

    def __init__(self, signal_shape: int | tuple[int, ...]) -> None:
        shape = check_shape(signal_shape)
        super().__init__(math.prod(shape), shape)

    def apply(self, signals: NDArray) -> NDArray:
        """Return the DCT coefficients of ``signals``, (n_samples, n_features)."""
        return self._apply_transform(fft.dctn, self._check_signal_grids(signals))

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return the inverse DCT of the coefficients ``X``, (n_samples, n_features)."""
        return self._apply_transform(fft.idctn, check_operand(X, "X", self.signal_shape))

    def _apply_transform(
        self, transform: Callable[..., NDArray], grids: NDArray
    ) -> NDArray:
        axes = range(1, len(self.signal_shape) + 1)
        return transform(grids, axes=axes, norm="ortho").reshape(len(grids), -1)

    @property
    def _output_shape(self) -> Shape:
        return self.signal_shape

    @property
    def _bands(self) -> IntArray:
        """Each atom's subband label, which encodes its frequency octave on every axis."""
        octaves = np.frexp(np.indices(self.signal_shape) // 8)[1]
        return np.ravel_multi_index(tuple(octaves), (64,) * len(octaves)).ravel()


@register_public_class
class WaveletOperator(Operator):
    """A periodic wavelet basis, which is orthonormal if the wavelet is.

    Atoms are ordered from coarse to fine, in the layout of :func:`pywt.coeffs_to_array`.
    :meth:`apply` inverts :meth:`apply_adjoint` only for orthogonal wavelets, which
    excludes ``"dmey"`` and the biorthogonal families.

    Parameters
    ----------
    signal_shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    wavelet : str, default="sym8"
        The name of a discrete wavelet of PyWavelets.
    level : int, default=None
        The number of decomposition levels. ``None`` is the number of times that all axis
        lengths can be halved, and at least 4 for a 1-D signal and 2 for an image (3 if a
        length is odd), if the signal is large enough. If a length is not divisible by
        ``2**level``, the basis of the next larger shape is cropped, which gives a tight
        frame with more atoms than features.

    Examples
    --------
    >>> from skcsen import WaveletOperator
    >>> WaveletOperator(4, "haar").apply([[1, 1, 3, 3]]).round(9)
    array([[ 4., -2.,  0.,  0.]])
    """

    def __init__(
        self,
        signal_shape: int | tuple[int, ...],
        wavelet: str = "sym8",
        level: int | None = None,
    ) -> None:
        shape = check_shape(signal_shape)
        max_level = get_max_level(shape)
        if level is None:
            # The approximation band is not sparse, so limit it to 1/16 of the atoms.
            level = min(max(get_default_level(shape), 4 // len(shape)), max_level)
        check_integer_range(level, "level", 0, max_level)
        self.wavelet = wavelet
        self.level = level
        self.padded = compute_padded_grid(shape, level)
        self.is_tight = _is_orthogonal(self._filter_bank) and self.padded == shape
        super().__init__(math.prod(self.padded), shape)

    def apply(self, signals: NDArray) -> NDArray:
        """Return the inner products of ``signals`` with the atoms, (n_samples, n_atoms).

        For an orthogonal wavelet, these are the wavelet coefficients.
        """
        codes = np.array(pad_trailing_edges(self._check_signal_grids(signals), self.padded))
        for level_slice in self._level_slices:
            block = codes[level_slice]
            for _ in self.padded:
                subbands = pywt.dwt(_cycle_axes(block), self._filter_bank, "periodization")
                block = np.concatenate(subbands, axis=-1)
            codes[level_slice] = block
        return codes.reshape(len(codes), -1)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return the signals synthesised from coefficients ``X``, (n_samples, n_atoms)."""
        images = np.array(check_operand(X, "X", self.padded))
        # Invert one level at a time, from coarse to fine, overwriting `images` in place.
        for level_slice in self._level_slices[::-1]:
            block = images[level_slice]
            for _ in self.padded:
                approximation, detail = np.split(_cycle_axes(block), 2, axis=-1)
                block = pywt.idwt(approximation, detail, self._filter_bank, "periodization")
            images[level_slice] = block
        return images[:, *map(slice, self.signal_shape)].reshape(len(X), -1)

    @property
    def _output_shape(self) -> Shape:
        return self.padded

    @cached_property
    def _filter_bank(self) -> pywt.Wavelet:
        """The wavelet, with analysis filters that are the adjoint of its synthesis."""
        wavelet = pywt.Wavelet(self.wavelet)
        filters = [
            wavelet.rec_lo[::-1],
            wavelet.rec_hi[::-1],
            wavelet.rec_lo,
            wavelet.rec_hi,
        ]
        return wavelet if wavelet.orthogonal else pywt.Wavelet(filter_bank=filters)

    @property
    def _level_slices(self) -> list[tuple[slice, ...]]:
        """The block of a batch of coefficients that each level transforms, finest first."""
        return [
            (slice(None), *(slice(length >> level) for length in self.padded))
            for level in range(self.level)
        ]

    @property
    def _bands(self) -> IntArray:
        """Each atom's subband label, which encodes its level and orientation."""
        labels = np.zeros(self.padded, int)
        for level, (_, *block) in enumerate(self._level_slices):
            shape = labels[*block].shape
            is_highpass = np.greater_equal(np.indices(shape).T, np.array(shape) // 2)
            labels[*block] = 8 * level + (is_highpass @ 2 ** np.arange(len(shape))).T
        return labels.ravel()


def _is_orthogonal(wavelet: pywt.Wavelet) -> bool:
    """Return whether the scaling filter is orthonormal to its even shifts."""
    taps = np.array(wavelet.rec_lo)
    errors = np.correlate(taps, taps, "full")[len(taps) - 1 :: 2]
    errors[0] -= 1
    return bool(wavelet.orthogonal and np.abs(errors).max() < ORTHOGONALITY_TOLERANCE)


def _cycle_axes(grids: NDArray) -> NDArray:
    """Move axis 1 to the end, since PyWavelets is fastest along the last axis."""
    return np.ascontiguousarray(np.moveaxis(grids, 1, -1))


def get_default_level(shape: Shape) -> int:
    """Return how many times all lengths in ``shape`` can be halved; up to 3 if never."""
    n_halvings = min((length & -length).bit_length() - 1 for length in shape)
    return n_halvings or min(3, get_max_level(shape))


def get_max_level(shape: Shape) -> int:
    """Return the level at which the shortest axis has one approximation coefficient."""
    return (min(shape) - 1).bit_length()


def compute_padded_grid(shape: Shape, level: int) -> Shape:
    """Round each length in ``shape`` up to a multiple of ``2**level``."""
    return tuple(length + -length % 2**level for length in shape)
