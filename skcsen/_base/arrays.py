"""Array utilities: row slices, scales, precision, and complex rows as real ones."""

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import fft

from skcsen._base.saving import SavedRecord
from skcsen._base.types import BoolArray, Shape, Tensor


class HasDType(Protocol):
    """An array, a sparse matrix or an operator."""

    @property
    def dtype(self) -> np.dtype:
        """The type of its entries."""


def get_array_module(values: object) -> ModuleType:
    """Return ``jax.numpy`` for a JAX array, which may be on a GPU, and otherwise NumPy."""
    if hasattr(values, "devices") and hasattr(values, "__array_namespace__"):
        return values.__array_namespace__()
    return np


def get_fft_module(values: object) -> ModuleType:
    """Return the FFT module for the device that holds ``values``."""
    xp = get_array_module(values)
    return fft if xp is np else xp.fft


def pad_trailing_edges(grids: NDArray, shape: Shape) -> NDArray:
    """Append zeros to each axis of a batch of grids, so that each grid has ``shape``."""
    pad_widths = [
        (0, padded_length - length)
        for padded_length, length in zip(shape, grids.shape[1:], strict=True)
    ]
    if not np.any(pad_widths):
        return grids
    return get_array_module(grids).pad(grids, [(0, 0), *pad_widths])


def generate_row_slices(n_rows: int, width: int, n_values: int = 2**20) -> Iterator[slice]:
    """Yield slices over ``n_rows`` rows of ``width`` values, of about ``n_values`` each."""
    # Avoid sklearn's gen_batches: its argument validation is slower than solving one row.
    size = max(1, n_values // max(1, width))
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def subsample_rows(rows: NDArray, max_row_count: int) -> NDArray:
    """Return a fixed random subset of at most ``max_row_count`` rows, in their order."""
    if len(rows) <= max_row_count:
        return rows
    indices = np.random.default_rng(0).choice(len(rows), max_row_count, replace=False)
    return rows[np.sort(indices)]


def get_nonzero_row_mask(rows: NDArray) -> BoolArray:
    """Return the mask of rows with a non-zero entry, or of all rows if there is none."""
    return np.asarray(rows.any(axis=1) | ~rows.any())


def compute_rms(values: NDArray) -> float:
    """Return the root mean square of ``values``, or 1 if all are zero.

    Dividing by it makes a computation invariant to the input scale.
    """
    slices = list(generate_row_slices(len(values), values[:1].size))
    peak = max((float(np.abs(values[rows]).max()) for rows in slices), default=0.0)
    if peak == 0:
        return 1.0
    # Divide `values` by `peak` before squaring, to prevent overflow and underflow.
    energy = sum(
        np.square(np.abs(values[rows]) / peak, dtype=float).sum() for rows in slices
    )
    return peak * float(np.sqrt(energy / values.size))


def get_rounding_tolerance(dtype: np.dtype) -> float:
    """Return the relative rounding error that a solver accumulates in ``dtype``."""
    return 1e-6 if np.finfo(dtype).bits == 32 else 1e-13


def compute_rounding_variances(rows: NDArray) -> NDArray:
    """Return each row's minimum noise variance, (n_rows, 1), which covers rounding."""
    power = compute_row_energies(cast_to_precision(rows, float))[:, None] / rows.shape[1]
    # Covariances are inverted in float64, so its tolerance is a lower bound on
    # `relative_variance`.
    relative_variance = max(
        10 * get_rounding_tolerance(rows.dtype) ** 2,
        get_rounding_tolerance(np.dtype(float)),
    )
    return relative_variance * np.where(power > 0, power, 1)


def compute_squared_magnitudes(values: NDArray) -> NDArray:
    """Return the squared magnitudes."""
    return values.real**2 + values.imag**2 if is_complex(values) else values * values


def compute_row_energies(rows: NDArray) -> NDArray:
    """Return each row's squared norm."""
    conjugate = rows.conj() if is_complex(rows) else rows
    return get_array_module(rows).einsum("ij,ij->i", rows, conjugate).real


def compute_column_medians(rows: NDArray) -> NDArray:
    """Return each column's median, with real and imaginary parts taken separately."""
    real = np.median(rows.real, axis=0)
    return real + 1j * np.median(rows.imag, axis=0) if is_complex(rows) else real


def compute_excess_gains(rows: NDArray, max_energy: float) -> NDArray:
    """Return the divisors, (n_rows, 1), that bound row energies by ``2 * max_energy``.

    A learned model would otherwise attribute to noise a row with far more energy than any
    training row. The divisors are at least 1.
    """
    energies = compute_row_energies(cast_to_precision(rows, float))
    energy_ratios = energies / (2 * max_energy or np.inf)
    return np.sqrt(np.maximum(1, energy_ratios[:, None])).astype(get_real_dtype(rows))


def add_random_noise(X: NDArray, rng: np.random.Generator) -> NDArray:
    """Add white Gaussian noise to each row, at an SNR drawn uniformly from 5 to 25 dB."""
    amplitudes = np.abs(X).mean(axis=1, keepdims=True) * np.sqrt(np.pi / 2)
    parts = rng.standard_normal((*X.shape, 2))
    noise = parts @ [1, 1j] / np.sqrt(2) if is_complex(X) else parts[..., 0]
    noise_stds = amplitudes * 10 ** -rng.uniform(0.25, 1.25, amplitudes.shape)
    return (X + noise_stds * noise).astype(X.dtype)


def compute_sigmoid[T: Tensor](log_odds: T, xp: ModuleType = np) -> T:
    """Return the logistic function, computed by tanh, which NumPy vectorises."""
    return 0.5 + 0.5 * xp.tanh(0.5 * log_odds)


def apply_leaky_relu[T: Tensor](codes: T, xp: ModuleType = np) -> T:
    """Apply a leaky ReLU: a negative coefficient is weaker evidence for its class."""
    return xp.maximum(codes, 0.3 * codes)


def is_complex(*arrays: HasDType | None) -> bool:
    """Return whether any of the arrays or operators is complex. ``None`` is not."""
    return any(array is not None and array.dtype.kind == "c" for array in arrays)


def get_real_dtype(values: NDArray) -> np.dtype:
    """Return float32 or float64, whichever has the precision of ``values``."""
    return np.finfo(values.dtype).dtype


def cast_to_precision(values: NDArray, dtype: DTypeLike) -> NDArray:
    """Cast ``values`` to the precision of ``dtype``. Complex values stay complex."""
    min_dtype = np.complex64 if is_complex(values) else np.float32
    precision = np.finfo(dtype).dtype
    return values.astype(np.result_type(precision, min_dtype), copy=False)


def split_complex_parts(rows: NDArray) -> NDArray:
    """Return each row's real part, followed by its imaginary part."""
    return np.hstack([rows.real, rows.imag])


def join_complex_parts(rows: NDArray) -> NDArray:
    """Invert :func:`split_complex_parts`."""
    real, imaginary = np.split(rows, 2, axis=1)
    return real + 1j * imaginary


def convert_to_real_matrix(matrix: NDArray) -> NDArray:
    """Return the real matrix that acts on split rows as the complex ``matrix`` does."""
    coordinates = CoordinateTransform(is_split=True)
    return coordinates.transform_matrix(matrix, coordinates)


class CoordinateTransform(SavedRecord, kind="frame"):
    """An affine map from input rows to the coordinates that an algorithm works in.

    It is ``split((rows - offset) @ whitener) / scale @ rotation``, where ``split`` is
    :func:`split_complex_parts` if ``is_split``. A field that is ``None`` is skipped.
    """

    scale: float = 1.0
    is_split: bool = False
    rotation: NDArray | None = None
    offset: NDArray | None = None
    whitener: NDArray | None = None  # a matrix, or one scale factor per column

    @property
    def linear(self) -> "CoordinateTransform":
        """The same transform without ``offset``, for atoms and for differences."""
        return replace(self, offset=None)

    def transform(self, rows: NDArray) -> NDArray:
        """Return ``rows`` in these coordinates, in their own precision."""
        if self.offset is not None:
            rows = rows - cast_to_precision(self.offset, rows.dtype)
        if self.whitener is not None:
            whitener = cast_to_precision(self.whitener, rows.dtype)
            rows = rows * whitener if whitener.ndim == 1 else rows @ whitener
        if self.is_split:
            rows = split_complex_parts(rows)
        if self.scale != 1:
            rows = rows / self.scale
        if self.rotation is None:
            return rows
        return rows @ cast_to_precision(self.rotation, rows.dtype)

    def inverse_transform(self, rows: NDArray) -> NDArray:
        """Invert :meth:`transform`, which must only rescale and split."""
        return self.scale * (join_complex_parts(rows) if self.is_split else rows)

    def transform_matrix(self, matrix: NDArray, inputs: "CoordinateTransform") -> NDArray:
        """Return ``matrix`` as a map from the coordinates ``inputs`` to these."""
        columns = cast_to_precision(matrix, float).T * inputs.scale
        if inputs.is_split:  # stack the columns for the real and imaginary parts
            columns = np.vstack([columns, 1j * columns])
        return self.linear.transform(columns).T


def mask_largest_coefficients(codes: NDArray, count: int) -> BoolArray:
    """Return the mask of each row's ``count`` largest non-zero coefficients."""
    masks = np.zeros(codes.shape, dtype=bool)
    for rows in generate_row_slices(*codes.shape):
        order = np.argsort(-np.abs(codes[rows]), axis=1, kind="stable")
        np.put_along_axis(masks[rows], order[:, :count], True, axis=1)
    return masks & (codes != 0)
