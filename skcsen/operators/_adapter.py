"""Convert matrices and third-party operators to :class:`Operator`, and validate them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.types import FloatArray, LinearOperatorLike, MatrixLike
from skcsen._base.validation import (
    ROWS_HINT,
    check_memory_limit,
    check_real_number,
    convert_to_numeric,
)
from skcsen.operators._adjoint import (
    MISSING_ADJOINT_ERRORS,
    estimate_mismatch,
    measure_probes,
    validate_adjoint,
)
from skcsen.operators._base import DENSE_HINT, Operator, check_nonzero_array, copy_operator
from skcsen.operators._ridge import should_use_svd, solve_svd_ridge
from skcsen.operators._sigpy import SigPyOperator, is_sigpy_operator

SAMPLING_HINT = (
    " If sensing_matrix contains sampling indices or a sampling mask, pass "
    "SamplingOperator(mask), or np.eye(n_features)[indices.ravel()]."
)

#: A ``sensing_matrix`` or ``dictionary`` after :func:`check_operator`.
type CheckedMatrix = NDArray | sparse.csr_array | LinearOperatorLike


class OperatorAdapter(Operator):
    """Wrap an array, a sparse matrix or a third-party operator as an :class:`Operator`."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.wrapped = aslinearoperator(source)
        n_measurements, n_features = self.wrapped.shape
        # PyLops stores the signal shape in `dims`.
        signal_shape = tuple(map(int, getattr(source, "dims", (n_features,))))
        dtype = np.result_type(self.wrapped.dtype, np.float32)
        super().__init__(n_measurements, signal_shape, dtype)

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``signals @ A.T``."""
        rows = self._check_signal_grids(signals).reshape(-1, self.shape[1])
        if isinstance(self.source, np.ndarray):
            return rows @ cast_to_precision(self.source, rows.dtype).T
        return self._multiply_rows(self.wrapped.matmat, rows)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``X @ A.conj()``."""
        X = self._check_measurements(X)
        if isinstance(self.source, np.ndarray):  # SciPy would cache a conjugate copy.
            return (X.conj() @ cast_to_precision(self.source, X.dtype)).conj()
        return self._multiply_rows(self.wrapped.rmatmat, X)

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the ridge estimates, from the SVD if ``source`` is a small array."""
        if not should_use_svd(self.source):
            return super().ridge(X, penalty, max_iter)
        return solve_svd_ridge(self._check_ridge_inputs(X, penalty), penalty, self._svd)

    def toarray(self) -> NDArray:
        """Return the dense matrix. A ``source`` that is an array is not copied."""
        if sparse.issparse(self.source):
            check_memory_limit(
                "The dense form of a sparse matrix", self.shape, advice=DENSE_HINT
            )
            return self.source.toarray()
        return self.source if isinstance(self.source, np.ndarray) else super().toarray()

    def _multiply_rows(
        self, multiply: Callable[[NDArray], NDArray], rows: NDArray
    ) -> NDArray:
        """Apply ``multiply``, a function of column vectors, to each row of ``rows``."""
        # Some real operators discard the imaginary part of their input.
        if is_complex(rows) and not is_complex(self):
            real_product = self._multiply_rows(multiply, rows.real)
            return real_product + 1j * self._multiply_rows(multiply, rows.imag)
        # Some operators allocate their output with the dtype of their input.
        columns = rows.T.astype(np.result_type(rows, self.dtype), copy=False)
        return cast_to_precision(np.asarray(multiply(columns)).T, rows.dtype)

    @cached_property
    def _svd(self) -> tuple[NDArray, ...]:
        return tuple(
            np.linalg.svd(cast_to_precision(self.source, float), full_matrices=False)
        )

    @cached_property
    def _column_energies(self) -> FloatArray:
        if sparse.issparse(self.source) or isinstance(self.source, np.ndarray):
            return np.asarray((abs(self.source) ** 2).sum(axis=0), float)
        return super()._column_energies


def convert_to_operator(matrix: MatrixLike) -> Operator:
    """Return a validated matrix or a third-party operator as an :class:`Operator`."""
    if is_sigpy_operator(matrix):
        return SigPyOperator(matrix)
    return matrix if isinstance(matrix, Operator) else OperatorAdapter(matrix)


def check_adjoint(operator: object, *, rtol: float = 1e-3) -> float:
    """Check that an operator's adjoint matches its forward map: the dot-product test.

    It compares ``<A @ x, y>`` with ``<x, A.H @ y>`` for a few fixed random ``x`` and ``y``.
    An operator that is linear over the reals only, such as a real FFT, is valid.

    Parameters
    ----------
    operator : operator or array-like
        An :class:`Operator`, an operator of SciPy, PyLops or SigPy, or a matrix.
    rtol : float, default=1e-3
        The maximum relative error. The default allows for single precision.

    Returns
    -------
    error : float
        An estimate of ``norm(B - A.H) / norm(A)`` in the Frobenius norm, where ``B`` is
        the adjoint as implemented.

    Raises
    ------
    ValueError
        If ``error`` exceeds ``rtol``. The message gives the likely cause.

    Examples
    --------
    >>> from scipy.sparse.linalg import LinearOperator
    >>> from skcsen import DCTOperator, check_adjoint
    >>> check_adjoint(DCTOperator((8, 8))) < 1e-12
    True
    >>> check_adjoint(LinearOperator((8, 8), lambda x: 2 * x, lambda y: y / 2, dtype=float))
    Traceback (most recent call last):
    ValueError: The adjoint of operator ... is 0.25 times the true adjoint...
    """
    check_real_number(rtol, "rtol")
    adapted = convert_to_operator(_convert_matrix(operator, "operator"))
    signals, measurements = measure_probes(adapted, "operator")
    try:
        mismatch = estimate_mismatch(adapted, signals, measurements)
    except MISSING_ADJOINT_ERRORS as error:
        raise ValueError(
            "operator must have an adjoint (rmatvec, or apply_adjoint in an Operator); "
            f"calling it raised {error!r}."
        ) from error
    if mismatch.error > rtol:
        raise ValueError(mismatch.format_message("operator", rtol))
    return mismatch.error


def check_is_instance(value: object, name: str) -> None:
    """Raise if the parameter ``name`` is a class, and not an instance."""
    if isinstance(value, type):
        raise TypeError(
            f"{name} must be an instance; got the class {value.__name__}. Pass "
            f"{value.__name__}(...)."
        )


def check_operator(matrix: object, name: str) -> Any:
    """Return a checked copy of a matrix parameter, which may be an operator."""
    if matrix is None:
        return None
    converted = _convert_matrix(matrix, name)
    if not hasattr(converted, "matvec"):
        return converted
    is_builtin = type(converted).__module__.partition(".")[0] == "skcsen"
    if not is_builtin or isinstance(converted, SigPyOperator):
        validate_adjoint(convert_to_operator(converted), name)
    return copy_operator(converted)


def _convert_matrix(matrix: Any, name: str) -> CheckedMatrix:
    """Return an operator that has ``matvec``, or a checked copy of a matrix."""
    check_is_instance(matrix, name)
    if is_sigpy_operator(matrix):
        return SigPyOperator(matrix)
    if hasattr(matrix, "matvec"):
        return matrix
    if sparse.issparse(matrix):
        csr_matrix = sparse.csr_array(matrix, copy=True)
        check_nonzero_array(csr_matrix.data, name)
        csr_matrix.data = convert_to_numeric(csr_matrix.data, name)
        return csr_matrix
    if len(getattr(matrix, "shape", ())) == 2:
        advice = "Pass an operator, or split the signal into blocks."
        check_memory_limit(f"The dense form of {name}", matrix.shape, advice=advice)
    array = convert_to_numeric(matrix, name)
    if array.ndim != 2:
        raise ValueError(
            f"{name} must have two axes; got shape {array.shape}."
            + SAMPLING_HINT * (name == "sensing_matrix")
        )
    check_nonzero_array(array, name)
    return array.copy() if np.may_share_memory(array, np.asarray(matrix)) else array


def convert_to_dense(matrix: MatrixLike, name: str) -> NDArray:
    """Return a checked matrix or operator as an array in double precision."""
    return cast_to_precision(
        convert_to_numeric(convert_to_operator(matrix).toarray(), name), float
    )


def check_matrix(matrix: object, name: str) -> NDArray | None:
    """Check a matrix parameter, which may be ``None``, and return it dense."""
    if matrix is None:
        return None
    # Skip adjoint validation, since conversion to a dense array uses only the forward map.
    array = convert_to_dense(_convert_matrix(matrix, name), name)
    check_nonzero_array(array, name)
    return array


def check_shapes(
    X: NDArray,
    y: NDArray | None,
    matrix: CheckedMatrix | None,
    dictionary: CheckedMatrix | None,
) -> None:
    """Raise unless ``X``, ``y``, ``matrix`` and ``dictionary`` have consistent shapes."""
    n_features = X.shape[1]
    if matrix is not None:
        _check_sensing_matrix_shape(X, y, matrix)
        n_features = matrix.shape[1]
    if dictionary is not None and dictionary.shape[1] != n_features:
        advice = " Pass its transpose." * (dictionary.shape[0] == n_features)
        if matrix is not None and _is_sampling_pattern(matrix, X.shape[1]):
            advice = f" sensing_matrix has shape {matrix.shape}.{SAMPLING_HINT}"
        elif matrix is None and len(X) == dictionary.shape[1]:
            advice += f" X has shape {X.shape}. {ROWS_HINT} X.T."
        raise ValueError(
            f"dictionary must have shape (n_atoms, {n_features}); got "
            f"{dictionary.shape}.{advice}"
        )


def _check_sensing_matrix_shape(
    X: NDArray, y: NDArray | None, matrix: CheckedMatrix
) -> None:
    """Raise unless ``matrix`` has shape ``(X.shape[1], y.shape[1])``."""
    n_measurements = X.shape[1]
    n_rows, n_columns = matrix.shape
    n_features = None if y is None else y.shape[1]
    is_pattern = _is_sampling_pattern(matrix, n_measurements)
    is_transposed = (
        n_columns == n_measurements and n_features in (None, n_rows) and not is_pattern
    )
    if len(X) == n_rows != n_measurements and not (is_pattern or is_transposed):
        raise ValueError(
            f"X has shape {X.shape}; expected (n_samples, {n_rows}) for a sensing_matrix "
            f"of shape {matrix.shape}. {ROWS_HINT} X.T."
        )
    is_matrix_error = is_pattern or (is_transposed and not isinstance(matrix, Operator))
    if n_rows != n_measurements and not is_matrix_error:
        _check_row_layout(X, matrix)
    if n_rows != n_measurements or n_features not in (None, n_columns):
        expected = (n_measurements, n_features or (n_rows if is_transposed else n_columns))
        raise ValueError(
            f"sensing_matrix must have shape (n_measurements, n_features) = {expected}; "
            f"got {matrix.shape}."
            + " Pass its transpose, sensing_matrix.T." * is_transposed
            + SAMPLING_HINT * is_pattern
        )


def _check_row_layout(X: NDArray, matrix: CheckedMatrix) -> None:
    """Raise if ``X``, and not ``matrix``, is the likely cause of a shape mismatch."""
    n_rows, n_columns = matrix.shape
    message = f"X must have shape (n_samples, {n_rows}); got rows of shape {X.shape}."
    output_shape = matrix._output_shape if isinstance(matrix, Operator) else (n_rows,)
    # An X of shape (n_samples, n_coils, n_kept) is parsed as snapshots, so its first two
    # axes have been merged.
    if X.size == n_rows or (X.shape[1:] == output_shape[1:] and X.size % n_rows == 0):
        raise ValueError(
            f"{message} Flatten each sample's image or coils into one row: "
            f"X.reshape(-1, {n_rows})."
        )
    if isinstance(matrix, Operator):
        is_signal_sized = n_columns in (X.size, X.shape[1])
        hint = " X has the size of a signal, not of its measurements." * is_signal_sized
        raise ValueError(
            f"{message} sensing_matrix has shape {matrix.shape} and signal_shape="
            f"{matrix.signal_shape}.{matrix._shape_hint or hint}"
        )


def _is_sampling_pattern(matrix: CheckedMatrix, n_measurements: int) -> bool:
    """Return whether ``matrix`` could be the indices or the mask of that many samples."""
    if not isinstance(matrix, np.ndarray):
        return False
    if matrix.size == n_measurements:
        return np.array_equal(matrix, np.abs(matrix).round())
    return bool(np.count_nonzero(matrix) == n_measurements == np.sum(matrix == 1))
