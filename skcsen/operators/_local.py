"""Local operators: strided convolution and block-wise sensing."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from skcsen._base.arrays import (
    cast_to_precision,
    compute_squared_magnitudes,
    get_fft_module,
    is_complex,
    pad_trailing_edges,
)
from skcsen._base.types import Shape
from skcsen._base.validation import (
    check_integer_range,
    check_option,
    check_shape,
    convert_to_numeric,
)
from skcsen.operators._base import (
    Operator,
    check_nonzero_array,
    multiply_matrices,
    register_public_class,
)
from skcsen.operators._masked import SamplingOperator


@register_public_class
class ConvolutionOperator(Operator):
    """Convolution with a kernel, followed by downsampling by ``stride`` from index 0.

    The convolution equals :func:`scipy.ndimage.convolve`: along each axis, the centre of
    the kernel is at index ``length // 2``.

    Parameters
    ----------
    kernel : array-like
        Real or complex. If it has fewer axes than the signal, it acts on the leading axes,
        so that all colour channels of an image are convolved with the same kernel.
    signal_shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    stride : int, default=1
        The downsampling factor along each axis of ``kernel``.
    mode : {"wrap", "constant", "valid"}, default="wrap"
        The boundary condition: ``"wrap"`` is periodic and ``"constant"`` pads with zeros.
        ``"valid"`` keeps only the samples for which the kernel is entirely inside the
        signal. Use it for a photograph, which is then recovered with a margin:
        ``signal_shape`` is the photograph's shape plus ``kernel.shape`` minus 1.

    Examples
    --------
    >>> from skcsen import ConvolutionOperator
    >>> ConvolutionOperator([1, 2, 1], 6, stride=2).apply([[0, 1, 0, 0, 0, 5]]).round(9) + 0
    array([[6., 1., 5.]])
    """

    is_portable = True

    def __init__(
        self,
        kernel: ArrayLike,
        signal_shape: int | tuple[int, ...],
        stride: int = 1,
        *,
        mode: str = "wrap",
    ) -> None:
        taps = convert_to_numeric(kernel, "kernel")
        shape = check_shape(signal_shape)
        check_nonzero_array(taps, "kernel")
        check_integer_range(stride, "stride")
        check_option(mode, "mode", ("wrap", "constant", "valid"))
        if taps.ndim > len(shape) or (np.array(taps.shape) > shape[: taps.ndim]).any():
            raise ValueError(
                f"kernel must have at most {len(shape)} axes, with lengths at most "
                f"signal_shape={shape}; got shape {taps.shape}."
            )
        self.kernel = taps.copy()
        self.stride = stride
        self.mode = mode
        dtype = np.result_type(taps, float)

        # Every mode is a circular convolution; "constant" pads to prevent wrap-around.
        kernel_shape = np.array(taps.shape + (1,) * (len(shape) - taps.ndim))
        fft_shape = tuple((shape + (kernel_shape - 1) * (mode == "constant")).tolist())
        padded_kernel = pad_trailing_edges(
            taps.reshape(1, *kernel_shape).astype(dtype), fft_shape
        )
        centre = kernel_shape // 2
        self.response = fft.fftn(np.roll(padded_kernel[0], -centre, range(len(fft_shape))))

        leading_margins = (kernel_shape - 1) // 2 * (mode == "valid")
        trailing_margins = centre * (mode == "valid")
        strides = np.where(np.arange(len(shape)) < taps.ndim, stride, 1)
        sampled = tuple(map(slice, leading_margins, shape - trailing_margins, strides))
        mask = np.zeros(fft_shape)
        mask[sampled] = 1
        self.sampling = SamplingOperator(mask)

        self.eigenvalues = None
        if mode == "wrap" and not (shape % strides).any():
            # A @ A.H is circulant, so the DFT diagonalises it.
            self.eigenvalues = np.abs(
                fft.fftn(fft.ifftn(compute_squared_magnitudes(self.response))[sampled])
            )
        super().__init__(self.sampling.shape[0], shape, dtype)

    def apply(self, signals: NDArray) -> NDArray:
        """Return the convolved and downsampled ``signals``, (n_samples, n_measurements)."""
        images = pad_trailing_edges(self._check_signal_grids(signals), self.response.shape)
        return self.sampling.apply(self._apply_filter(images, self.response))

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Upsample ``X`` by zero insertion, and correlate it with the kernel."""
        images = self.sampling.apply_adjoint(self._check_measurements(X))
        images = images.reshape(-1, *self.response.shape)
        images = self._apply_filter(images, self.response.conj())
        return images[:, *map(slice, self.signal_shape)].reshape(len(X), -1)

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the ridge estimates, by a Wiener filter if ``A @ A.H`` is circulant."""
        if self.eigenvalues is None:
            return super().ridge(X, penalty, max_iter)
        X = self._check_ridge_inputs(X, penalty)
        eigenvalues = self.eigenvalues.reshape(1, -1)
        relative_floor = (30 * np.finfo(X.dtype).eps) ** 2 + 1e-15 * (self.stride > 1)
        response = 1 / (eigenvalues + penalty + relative_floor * eigenvalues.max())
        response = response.reshape(-1, *self.eigenvalues.shape)
        images = X.reshape(-1, *self.eigenvalues.shape)
        return self.apply_adjoint(self._apply_filter(images, response).reshape(X.shape))

    @property
    def _output_shape(self) -> Shape:
        lengths = zip(self.signal_shape, self.kernel.shape, strict=False)
        strided_shape = tuple(
            math.ceil((length - (tap_count - 1) * (self.mode == "valid")) / self.stride)
            for length, tap_count in lengths
        )
        return strided_shape + self.signal_shape[self.kernel.ndim :]

    @property
    def _shape_hint(self) -> str:  # type: ignore[override]
        return (
            " With mode='valid', signal_shape must be the blurred image's shape plus "
            f"kernel.shape minus 1: the operator's output has shape {self._output_shape}."
        ) * (self.mode == "valid")

    def _apply_filter(self, images: NDArray, response: NDArray) -> NDArray:
        """Multiply the DFT of each image by the frequency ``response``, and invert it."""
        fft_module = get_fft_module(images)
        axes = tuple(range(1, images.ndim))
        response = cast_to_precision(response, images.dtype)
        spectra = fft_module.fftn(images, axes=axes) * response
        filtered = fft_module.ifftn(spectra, axes=axes)
        return filtered if is_complex(self, images) else filtered.real


@register_public_class
class BlockOperator(Operator):
    """Block-wise sensing: apply the same matrix to each block of a signal.

    The blocks, and the samples within a block, are in row-major order. Each axis is
    zero-padded at its end to a multiple of the block length.

    Parameters
    ----------
    matrix : array-like of shape (n_block_measurements, n_block_features)
        Real or complex.
    signal_shape : int or tuple of int
        The shape of one signal, with one, two or three axes.
    block_shape : int or tuple of int
        The length of a block along each axis, or its shape. If it has fewer axes than the
        signal, it applies to the leading axes, so that each colour channel of an image has
        separate blocks.

    Examples
    --------
    >>> from skcsen import BlockOperator
    >>> BlockOperator([[1, 1, 1, 1]], (2, 3), 2).apply([[1, 2, 3, 4, 5, 6]])
    array([[12.,  9.]])
    """

    is_portable = True

    def __init__(
        self,
        matrix: ArrayLike,
        signal_shape: int | tuple[int, ...],
        block_shape: int | tuple[int, ...],
    ) -> None:
        self.matrix = convert_to_numeric(matrix, "matrix", ensure_2d=True).copy()
        check_nonzero_array(self.matrix, "matrix")
        shape = check_shape(signal_shape)
        block_lengths = check_shape(block_shape, "block_shape")
        n_columns = self.matrix.shape[1]
        if np.ndim(block_shape) == 0:
            # Repeat a scalar `block_shape` `ndim` times, to give `n_columns` elements.
            for ndim in (3, 2):
                if block_lengths[0] ** ndim == n_columns and ndim <= len(shape):
                    block_lengths *= ndim
                    break
        if math.prod(block_lengths) != n_columns or len(block_lengths) > len(shape):
            raise ValueError(
                f"block_shape must have product matrix.shape[1]={n_columns} and at most "
                f"{len(shape)} axes for signal_shape={shape}; got {block_shape}."
            )
        self.block_shape = block_lengths + (1,) * (len(shape) - len(block_lengths))
        # The number of blocks along each axis.
        self.counts = tuple(
            -(-length // block_length)
            for length, block_length in zip(shape, self.block_shape, strict=True)
        )
        self.padded = tuple(np.multiply(self.counts, self.block_shape).tolist())
        gram_errors = self.matrix @ self.matrix.conj().T - np.eye(len(self.matrix))
        self.is_tight = self.padded == shape and bool(np.abs(gram_errors).max() < 1e-6)
        n_measurements = math.prod(self.counts) * len(self.matrix)
        super().__init__(n_measurements, shape, np.result_type(self.matrix, float))

    def apply(self, signals: NDArray) -> NDArray:
        """Return the concatenated block measurements, (n_samples, n_measurements)."""
        images = pad_trailing_edges(self._check_signal_grids(signals), self.padded)
        ndim = len(self.counts)
        # Split each axis into (block index, offset), then move the block indices first.
        blocks = images.reshape(-1, *np.c_[self.counts, self.block_shape].ravel().tolist())
        blocks = blocks.transpose(0, *range(1, 2 * ndim, 2), *range(2, 2 * ndim + 1, 2))
        matrix = cast_to_precision(self.matrix, images.dtype)
        products = multiply_matrices(blocks.reshape(-1, matrix.shape[1]), matrix.T)
        return products.reshape(len(images), -1)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Back-project each block of ``X``, and assemble (n_samples, n_features)."""
        rows = self._check_measurements(X).reshape(-1, len(self.matrix))
        ndim = len(self.counts)
        blocks = multiply_matrices(rows, cast_to_precision(self.matrix, rows.dtype).conj())
        blocks = blocks.reshape(-1, *self.counts, *self.block_shape)
        interleaved_axes = [1 + axis + shift for axis in range(ndim) for shift in (0, ndim)]
        blocks = blocks.transpose(0, *interleaved_axes)
        images = blocks.reshape(-1, *self.padded)[:, *map(slice, self.signal_shape)]
        return images.reshape(len(X), -1)

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return math.prod(self.counts), len(self.matrix)
