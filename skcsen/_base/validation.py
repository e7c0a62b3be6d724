"""Validate parameters and data, and convert data to finite floating-point arrays."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_scalar
from sklearn.utils.validation import validate_data

from skcsen._base.rows import MeasurementBatch
from skcsen._base.types import Shape

#: The maximum size in bytes of one array of a fitted model.
MAX_MODEL_BYTES = 2**31
#: The maximum size in bytes of sparse input after conversion to a dense array.
MAX_DATA_BYTES = 2**35

ROWS_HINT = "Samples must be rows; if the samples are columns, pass"
AXES_HINT = "Snapshots must be on axis 1; if they are on axis 2, pass X.swapaxes(1, 2)."
SNAPSHOTS_HINT = (
    "X of shape (n_samples, n_snapshots, n_measurements), for snapshots that share a "
    "support, is accepted by VAMPRecovery, SBLRecovery, OMPRecovery, MapOMPRecovery, "
    "LassoRecovery, ProxyTransformer and the support estimators."
)


def convert_to_numeric(
    values: Any,
    name: str,
    *,
    allow_complex: bool = True,
    ensure_2d: bool = False,
    hint: str = "",
    allow_nan: bool = False,
) -> NDArray:
    """Return a finite, dense, C-ordered array of floats or complex numbers.

    Single precision is preserved. Integers and booleans become float64, to avoid integer
    overflow. A structured array with the fields ``real`` and ``imag``, as in MATLAB files,
    becomes complex. ``hint`` is appended to the error for complex values.
    """
    if sparse.issparse(values):
        check_memory_limit(f"The dense form of {name}", values.shape, MAX_DATA_BYTES)
        values = values.toarray()
    options = {
        "dtype": (np.float64, np.float32),
        "order": "C",
        "input_name": name,
        "ensure_2d": ensure_2d,
        "allow_nd": not ensure_2d,
        "ensure_all_finite": "allow-nan" if allow_nan else True,
    }
    array = _join_complex_fields(convert_to_array(values, name), name)
    if allow_nan and np.ma.is_masked(array):
        dtype = np.result_type(array.dtype if array.dtype.kind in "fc" else float)
        array = np.ma.filled(array.astype(dtype), np.nan)
        values = array
    check_no_masked_entries(array, name)
    if array.dtype.kind != "c":
        # Suppress warnings from check_array, whose finiteness test sums `values` and can
        # overflow.
        with np.errstate(over="ignore", invalid="ignore"):
            return check_array(values, **options)
    if not allow_complex:
        raise ValueError(f"Complex data not supported: {name} is complex.{hint}")
    return check_array(array.real, **options) + 1j * check_array(array.imag, **options)


def convert_to_array(values: object, name: str = "X") -> NDArray:
    """Return an array that keeps the mask of ``values``, or of a list's items."""
    items = values if isinstance(values, list | tuple) else [values]
    array = np.ma.asarray(values) if any(map(np.ma.isMA, items)) else np.asarray(values)
    # NumPy wraps an iterable that is not a sequence in an object array of 0 dimensions.
    is_wrapped = array.ndim == 0 and array.dtype == object and array.item() is values
    if is_wrapped and isinstance(values, Iterable) and not sparse.issparse(values):
        raise TypeError(
            f"{name} must be an array or a sequence; got {type(values).__name__!r}. "
            f"Convert an iterator with list({name})."
        )
    return array


def convert_container(X: Any) -> Any:
    """Return ``X`` as an ndarray, unless it is a data frame or a sparse matrix.

    Containers such as ``xarray.DataArray`` and ``h5py.Dataset`` lack ``reshape``, and
    others lack ``ndim``. A data frame is kept for its column names.
    """
    return X if _is_data_frame(X) or sparse.issparse(X) else convert_to_array(X)


def _is_data_frame(X: object) -> bool:
    # Inspect the type, since a DataArray instance exposes a dimension named "columns" as an
    # attribute.
    return hasattr(type(X), "columns")


def check_no_masked_entries(values: object, name: str) -> None:
    """Raise if ``values`` has masked entries, whose underlying data is arbitrary."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} must have no masked entries; got {np.ma.count_masked(values)}. "
            f"Remove them, or fill them with {name}.filled(value)."
        )


def split_mask(values: Any, name: str, **options: Any) -> tuple[NDArray, NDArray]:
    """Return numeric ``values``, zero where masked, and the mask of valid entries."""
    array = (
        values
        if sparse.issparse(values)
        else _join_complex_fields(convert_to_array(values, name), name)
    )
    numbers = convert_to_numeric(
        array.filled(0) if np.ma.isMA(array) else array, name, **options
    )
    return numbers, np.broadcast_to(~np.ma.getmask(array), numbers.shape)


def _join_complex_fields(array: NDArray, name: str) -> NDArray:
    """Return a structured array as complex numbers, and any other unchanged."""
    if (fields := array.dtype.names) is None:
        return array
    if set(fields) != {"real", "imag"}:
        raise ValueError(
            f"{name} must have the fields 'real' and 'imag' if it is a structured array; "
            f"got {fields}. Pass the numeric field, as {name}[field_name]."
        )
    # scipy.io.loadmat returns a MATLAB struct as one record whose fields are arrays.
    record = array.flat[0] if array.dtype.hasobject and array.size == 1 else array
    return record["real"] + 1j * record["imag"]


def _get_complex_hint(estimator: BaseEstimator) -> str:
    if not hasattr(estimator, "sensing_matrix"):
        return ""
    alternative = " or dictionary" if hasattr(estimator, "dictionary") else ""
    return f" That needs a complex sensing_matrix{alternative}."


def flatten_rows(X: Any) -> Any:
    """Flatten each sample if ``X`` has more than two axes, as a stack of images has."""
    X = convert_container(X)
    return X.reshape(X.shape[0], math.prod(X.shape[1:])) if len(X.shape) > 2 else X


def check_rows(
    estimator: BaseEstimator, X: ArrayLike, *, reset: bool, allow_complex: bool = False
) -> NDArray:
    """Check ``X``, and record or compare its width and column names."""
    array = convert_container(X)
    _check_sample_axis(estimator, array.shape, reset=reset)
    _check_two_axes(estimator, array.shape)
    return _convert_rows(estimator, array, reset=reset, allow_complex=allow_complex)


def check_batch(
    estimator: BaseEstimator,
    X: ArrayLike,
    reset: bool,
    allow_complex: bool,
    allow_snapshots: bool,
) -> MeasurementBatch:
    """Check ``X`` as :func:`check_rows` does. NaN and masked entries are missing."""
    array = convert_container(X)
    _check_sample_axis(estimator, array.shape, reset=reset)
    has_snapshots = allow_snapshots and len(array.shape) == 3
    if not has_snapshots:
        _check_two_axes(estimator, array.shape)
    elif 0 in array.shape:
        raise ValueError(f"X must have no axis of length 0; got shape {array.shape}.")
    rows = _convert_rows(
        estimator,
        array,
        reset=reset,
        allow_complex=allow_complex,
        allow_nan=True,
        ensure_2d=not has_snapshots,
    )
    missing = np.isnan(rows)
    if not missing.any():
        return MeasurementBatch(rows)
    return MeasurementBatch(np.where(missing, 0, rows), missing=missing)


def _check_sample_axis(estimator: BaseEstimator, shape: Shape, *, reset: bool) -> None:
    """Refuse an ``X`` of ``shape`` whose samples have the expected size on several axes.

    Examples are one image, (height, width), and multi-coil data, (n_samples, n_coils, m).
    """
    if reset:
        matrix = getattr(estimator, "sensing_matrix", None)
        matrix_shape: Shape = getattr(matrix, "shape", ())
        expected_width = matrix_shape[0] if len(matrix_shape) == 2 else None
    else:
        expected_width = getattr(estimator, "n_features_in_", None)
    # If either of the last two axes has length `expected_width`, X is valid or transposed;
    # transposition is reported separately.
    if expected_width is None or expected_width in shape[-2:] or len(shape) < 2:
        return
    if math.prod(shape[1:]) == expected_width and expected_width not in shape[1:]:
        advice = "Flatten each sample: pass X.reshape(len(X), -1)."
    elif math.prod(shape) == expected_width:
        advice = "If X is one sample, such as one image, pass X.reshape(1, -1)."
    else:
        return
    raise ValueError(
        f"X must have shape (n_samples, {expected_width}) for {type(estimator).__name__}; "
        f"got {shape}. {advice}"
    )


def _check_two_axes(estimator: BaseEstimator, shape: Shape) -> None:
    if len(shape) > 2:
        raise ValueError(
            f"X must have shape (n_samples, n_features) for {type(estimator).__name__}; "
            f"got {shape}. Flatten each sample with "
            f"X.reshape(len(X), -1). {SNAPSHOTS_HINT}"
        )


def _convert_rows(
    estimator: BaseEstimator,
    X: ArrayLike,
    *,
    reset: bool,
    allow_complex: bool,
    allow_nan: bool = False,
    ensure_2d: bool = True,
) -> NDArray:
    rows = convert_to_numeric(
        X,
        "X",
        allow_complex=allow_complex,
        allow_nan=allow_nan,
        ensure_2d=ensure_2d,
        hint=_get_complex_hint(estimator),
    )
    m = None if reset else getattr(estimator, "n_features_in_", None)
    if rows.shape[-2] == m != rows.shape[-1]:
        raise ValueError(
            f"X has {rows.shape[-1]} features, but {type(estimator).__name__} is expecting "
            f"{m} features as input. "
            + (f"{ROWS_HINT} X.T." if rows.ndim == 2 else AXES_HINT)
        )
    table = X if _is_data_frame(X) else rows.reshape(-1, rows.shape[-1])
    validate_data(estimator, table, reset=reset, skip_check_array=True)
    return rows


def check_target_length(
    estimator: BaseEstimator, y: Any, n_samples: int | None = None
) -> None:
    """Check that ``y`` is not ``None``, and has ``n_samples`` rows if that is given."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    if n_samples is not None and len(y) != n_samples:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_samples} and {len(y)}. "
            f"{ROWS_HINT} the transpose."
        )


def check_signals(
    estimator: BaseEstimator,
    y: ArrayLike | None,
    n_samples: int,
    *,
    allow_complex: bool = True,
) -> tuple[NDArray, Shape]:
    """Return ``y`` as (n_samples, n_features), and the original shape of one row."""
    check_target_length(estimator, y)
    signals = convert_to_numeric(
        y, "y", allow_complex=allow_complex, hint=_get_complex_hint(estimator)
    )
    check_target_length(estimator, signals, n_samples)
    if signals.size == 0:
        raise ValueError(f"y must have at least one feature; got shape {signals.shape}.")
    return signals.reshape(n_samples, -1), signals.shape[1:]


def check_sample_weight(sample_weight: ArrayLike | None, n_samples: int) -> NDArray:
    """Return one weight for each row, in [0, 1], with a positive sum.

    They are divided by their maximum, so that weighted sums cannot overflow.
    """
    if sample_weight is None:
        return np.ones(n_samples)
    if (shape := convert_to_array(sample_weight, "sample_weight").shape) != (n_samples,):
        raise ValueError(f"sample_weight must have shape ({n_samples},); got {shape}.")
    weights = convert_to_numeric(
        sample_weight, "sample_weight", allow_complex=False
    ).astype(float)
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight must be non-negative; got {weights.min()} at index "
            f"{weights.argmin()}."
        )
    if weights.max() == 0:
        raise ValueError(
            f"sample_weight must have at least one positive value; got {n_samples} zeros."
        )
    return weights / weights.max()


def check_transform_output(estimator: BaseEstimator, shape: Shape) -> None:
    """Refuse snapshots, an ``X`` of 3-D ``shape``, if the output must be a data frame."""
    # set_output has no public getter.
    output_config = getattr(estimator, "_sklearn_output_config", {})
    container = output_config.get("transform", get_config()["transform_output"])
    if len(shape) > 2 and container != "default":
        raise ValueError(
            f"X must have 2 axes for data frame output; got snapshots of shape {shape} "
            f"with output {container!r}. Call "
            "set_output(transform='default') on this estimator."
        )


def check_coef_variance(coef_variance: ArrayLike | None, n_atoms: int) -> NDArray | None:
    """Return one variance for each atom, or ``None`` if none is given."""
    if coef_variance is None:
        return None
    values = convert_to_numeric(
        np.atleast_1d(coef_variance), "coef_variance", allow_complex=False
    )
    if values.shape not in [(1,), (n_atoms,)] or values.min() < 0:
        raise ValueError(
            "coef_variance must be one non-negative value, or one per atom, of shape "
            f"({n_atoms},); got shape {values.shape} with a minimum of {values.min()}."
        )
    return np.broadcast_to(values.astype(float), n_atoms)


def check_grid(grid_shape: ArrayLike, n_atoms: int, name: str = "grid_shape") -> Shape:
    """Return a 1-D or 2-D shape that holds exactly ``n_atoms``."""
    grid = tuple(np.atleast_1d(grid_shape).tolist())
    for length in grid:
        check_integer_range(length, name)
    if len(grid) not in (1, 2) or np.prod(grid) != n_atoms:
        raise ValueError(
            f"{name} must have one or two axes whose product is {n_atoms}; got {grid}."
        )
    return grid


def check_shape(shape: ArrayLike, name: str = "signal_shape") -> Shape:
    """Return ``shape`` as a tuple of one, two or three positive integers."""
    lengths = tuple(np.atleast_1d(shape).tolist())
    check_integer_range(len(lengths), f"The number of axes of {name}", 1, 3)
    for length in lengths:
        check_integer_range(length, name)
    return lengths


def check_boolean_parameter(estimator: object, name: str) -> bool:
    """Return the boolean parameter ``name``, or false if ``estimator`` lacks it."""
    if not isinstance(value := getattr(estimator, name, False), bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {reprlib.repr(value)}.")
    return bool(value)


def check_option(value: object, name: str, options: Collection[str]) -> None:
    """Check that a parameter is one of the strings in ``options``."""
    if not isinstance(value, str) or value not in options:
        option_list = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {option_list}; got {reprlib.repr(value)}.")


def check_integer_range(
    value: object, name: str, low: int = 1, high: int | None = None
) -> None:
    """Check that a parameter is an integer from ``low`` to ``high``."""
    check_scalar(value, name, Integral, min_val=low, max_val=high)


def check_optional_parameters(
    estimator: object, check: Callable[..., None], *names: str
) -> None:
    """Apply ``check`` to each parameter in ``names`` that is not ``None``."""
    for name in names:
        if getattr(estimator, name, None) is not None:
            check(getattr(estimator, name), name)


def check_real_number(
    value: Any,
    name: str,
    low: float | None = 0,
    high: float | None = None,
    closed: str = "both",
) -> None:
    """Check that a parameter is a finite number in an interval."""
    check_scalar(value, name, Real)
    if not np.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}.")
    check_scalar(value, name, Real, min_val=low, max_val=high, include_boundaries=closed)


def check_memory_limit(
    description: str,
    shape: Shape,
    limit: int = MAX_MODEL_BYTES,
    *,
    advice: str = "Work on blocks of the signal.",
) -> None:
    """Raise a ``MemoryError`` if a float64 array of ``shape`` exceeds ``limit`` bytes."""
    n_bytes = 8 * np.prod(shape, dtype=float)
    if n_bytes > limit:
        raise MemoryError(
            f"{description} would have shape {shape} and take {n_bytes / 2**30:.1f} GiB; "
            f"the limit is {limit / 2**30:.0f} GiB. {advice}"
        )
