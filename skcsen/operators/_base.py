"""The base class of linear operators on batches of signals."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.sparse.linalg import LinearOperator

from skcsen._base.arrays import (
    compute_squared_magnitudes,
    generate_row_slices,
    get_array_module,
)
from skcsen._base.fitting import make_probe_rng
from skcsen._base.saving import is_cached_attribute
from skcsen._base.types import BoolArray, FloatArray, Shape
from skcsen._base.validation import check_memory_limit
from skcsen.operators._ridge import solve_conjugate_gradients

DENSE_HINT = (
    "This estimator requires a dense matrix. PlugAndPlayRecovery, VAMPRecovery, "
    "LassoRecovery, OMPRecovery and CoSaMPRecovery support matrix-free operators."
)
#: Attributes that ``LinearOperator.__init__`` sets again on loading. ``_xp`` is a module.
SCIPY_ATTRIBUTES = ("_xp", "ndim")


class Operator(LinearOperator):
    """A SciPy linear operator that works on batches of flattened signals.

    A subclass implements :meth:`apply` and :meth:`apply_adjoint`, and :meth:`ridge` if the
    ridge estimate has a closed form. An instance can be passed as ``sensing_matrix`` or
    ``dictionary``, and ``X = y @ A.T`` holds as for an array.

    Parameters
    ----------
    n_measurements : int
        The length of the output vector.
    signal_shape : tuple of int
        The shape of one signal before it is flattened.
    dtype : dtype, default=float
        The data type of the matrix entries.

    Examples
    --------
    >>> from skcsen.operators import Operator
    >>> class CumulativeSum(Operator):
    ...     def apply(self, signals):
    ...         return signals.cumsum(axis=1)
    ...
    ...     def apply_adjoint(self, X):
    ...         return X[:, ::-1].cumsum(axis=1)[:, ::-1]
    >>> CumulativeSum(2, (2,)).toarray()
    array([[1., 0.],
           [1., 1.]])
    """

    #: Whether the rows are orthonormal: ``A @ A.H = I``.
    is_tight = False
    #: Whether the methods accept JAX arrays, after ``_move_to_module(jax.numpy)``.
    is_portable = False
    #: A mask, (n_features,), outside of which signals are zero; ``None`` if unrestricted.
    support: BoolArray | None = None
    #: A hint appended to the error message when ``X.shape[1]`` is not ``n_measurements``.
    _shape_hint = ""

    def __init__(
        self, n_measurements: int, signal_shape: Shape, dtype: DTypeLike = float
    ) -> None:
        super().__init__(np.dtype(dtype), (n_measurements, math.prod(signal_shape)))
        self.signal_shape = signal_shape

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``signals @ A.T`` for ``signals`` of shape (n_samples, n_features)."""
        raise NotImplementedError

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``X @ A.conj()`` for ``X`` of shape (n_samples, n_measurements)."""
        raise NotImplementedError

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the signals that minimise ``norm(x - A @ s)**2 + penalty * norm(s)**2``.

        ``penalty`` is a scalar or has shape (n_samples, 1). Without a closed form, the
        estimate is computed by at most ``max_iter`` conjugate gradient iterations.
        """
        X = self._check_ridge_inputs(X, penalty)
        if self.is_tight:
            return self.apply_adjoint(X / (1 + penalty))
        return solve_conjugate_gradients(self, X, penalty, max_iter)

    def toarray(self) -> NDArray:
        """Return the dense matrix, (n_measurements, n_features)."""
        check_memory_limit("The operator's matrix", self.shape, advice=DENSE_HINT)
        n_features = self.shape[1]
        matrix = np.empty(self.shape, np.result_type(self.dtype, float))
        for columns in generate_row_slices(n_features, n_features):
            column_count = columns.stop - columns.start
            unit_vectors = np.eye(column_count, n_features, columns.start, matrix.dtype)
            matrix[:, columns] = self.apply(unit_vectors).T
        return matrix

    @cached_property
    def _column_energies(self) -> FloatArray:
        """Each column's squared norm, estimated from 32 Rademacher probes.

        If sampling error explains their variation, all are set to their mean.
        """
        rng = make_probe_rng()
        energies = np.zeros(self.shape[1])
        for _ in range(16):
            probes = rng.choice([-1, 1], (2, self.shape[0])).astype(np.float32)
            energies += compute_squared_magnitudes(self.apply_adjoint(probes)).sum(
                axis=0, dtype=float
            )
        energies /= 32
        # Treat `energies` as uniform if their coefficient of variation is near the sampling
        # error, sqrt(2 / 32) = 0.25.
        is_uniform = energies.std() < 0.3 * energies.mean()
        return np.full(len(energies), energies.mean()) if is_uniform else energies

    @cached_property
    def _gain(self) -> float:
        """The root mean square of the column norms, estimated from a Rademacher probe."""
        signs = make_probe_rng().choice(np.array([-1.0, 1.0]), (1, self.shape[1]))
        signs -= signs.mean()  # A binary matrix would amplify a non-zero probe mean.
        return float(np.linalg.norm(self.apply(signs)) / np.sqrt(signs.size)) or 1.0

    def _move_to_module(self, xp: ModuleType) -> Self:
        """Return this operator with its arrays converted by ``xp``; see ``is_portable``."""
        if xp is np:  # A copy would discard the cached properties.
            return self
        converted = copy.copy(self)
        for name, value in vars(converted).items():
            if isinstance(value, Operator):
                setattr(converted, name, value._move_to_module(xp))
            elif isinstance(value, np.ndarray):
                setattr(converted, name, xp.asarray(value))
        return converted

    def _check_signal_grids(self, signals: ArrayLike) -> NDArray:
        """Return ``signals`` as floats of shape (n_samples, *signal_shape)."""
        return check_operand(signals, "signals", self.signal_shape)

    @property
    def _output_shape(self) -> Shape:
        """The shape of one sample's measurements before they are flattened."""
        return self.shape[:1]

    def _check_measurements(self, X: ArrayLike) -> NDArray:
        """Return ``X`` as floats of shape (n_samples, n_measurements)."""
        return check_operand(X, "X", self._output_shape).reshape(-1, self.shape[0])

    def _check_ridge_inputs(self, X: ArrayLike, penalty: ArrayLike) -> NDArray:
        """Check that ``penalty`` is a number or a column, and return the checked ``X``."""
        rows = self._check_measurements(X)
        if np.shape(penalty)[-1:] not in ((), (1,)):
            raise ValueError(
                f"penalty must be a number or have shape ({len(rows)}, 1); got shape "
                f"{np.shape(penalty)}."
            )
        return rows

    def _matmat(self, columns: NDArray) -> NDArray:
        return _apply_to_columns(self.apply, columns)

    def _rmatmat(self, columns: NDArray) -> NDArray:
        return _apply_to_columns(self.apply_adjoint, columns)

    def __sklearn_clone__(self) -> Self:
        return copy_operator(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in SCIPY_ATTRIBUTES and not is_cached_attribute(self, name)
        }
        return state | {"dtype": self.dtype.name}  # skops rejects dtype objects.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)
        LinearOperator.__init__(self, np.dtype(state["dtype"]), state["shape"])


def _apply_to_columns(apply: Callable[[NDArray], NDArray], columns: NDArray) -> NDArray:
    """Apply a function of rows to the columns of each matrix in a batch, (..., n, k)."""
    rows = np.asarray(columns).mT
    results = apply(rows.reshape(-1, rows.shape[-1]))
    return results.reshape(*rows.shape[:-1], -1).mT


def copy_operator[T](operator: T) -> T:
    """Return a deep copy or, if there is none, ``operator`` itself.

    An operator may hold a native handle, such as an FFT plan. A shallow copy would free
    that handle twice.
    """
    try:
        return copy.deepcopy(operator)
    except Exception:  # Non-copyable C extension objects raise various exception types.
        return operator


def check_operand(values: ArrayLike, name: str, shape: Shape) -> NDArray:
    """Return a batch of samples, flat or of ``shape``, as floats of (n_samples, *shape)."""
    batch = _convert_to_float(values)
    sample_shapes = dict.fromkeys([(math.prod(shape),), tuple(shape)])
    if batch.shape[1:] not in sample_shapes:
        expected = " or ".join(
            f"(n_samples, {', '.join(map(str, sample_shape))})"
            for sample_shape in sample_shapes
        )
        hint = f" For one sample, pass {name}[None]." * (batch.shape in sample_shapes)
        raise ValueError(f"{name} must have shape {expected}; got {batch.shape}.{hint}")
    return batch.reshape(len(batch), *shape)


def check_nonzero_array(values: NDArray, name: str) -> None:
    """Raise if the array that defines an operator holds only zeros."""
    if not values.any():
        raise ValueError(f"{name} must have a non-zero entry; got only zeros.")


def multiply_matrices(left: NDArray, right: NDArray) -> NDArray:
    """Return ``left @ right`` in full precision. On a GPU, JAX's default is TF32."""
    xp = get_array_module(left)
    return left @ right if xp is np else xp.matmul(left, right, precision="highest")


def register_public_class[Class: type](cls: Class) -> Class:
    """Set ``cls.__module__`` to ``"skcsen"``, the import path that saved files record."""
    cls.__module__ = "skcsen"
    return cls


register_public_class(Operator)


def _convert_to_float(values: ArrayLike) -> NDArray:
    """Return ``values`` as an array; integers and float16 become float64."""
    array = get_array_module(values).asarray(values)
    return array if array.dtype.kind in "fc" and array.itemsize > 2 else array.astype(float)
