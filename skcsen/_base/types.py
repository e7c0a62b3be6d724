"""Type aliases, and the protocols of operators, priors and backend tensors."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

# An unparameterised NDArray denotes an array with a real or complex dtype.
type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type BoolArray = NDArray[np.bool_]
type Shape = tuple[int, ...]


class LinearOperatorLike(Protocol):
    """What SciPy's ``aslinearoperator`` accepts, other than arrays and sparse matrices."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""

    def matvec(self, x: NDArray, /) -> NDArray:
        """Return the product with one vector."""


#: The accepted input types of ``sensing_matrix`` and ``dictionary``.
type MatrixLike = ArrayLike | LinearOperatorLike


class Prior(Protocol):
    """An estimator that a solver takes as ``prior``."""

    fit: Callable[..., object]


class DenoisingPrior(Prior, Protocol):
    """A prior over signals."""

    def denoise(
        self, noisy: NDArray, noise_variance: ArrayLike, /
    ) -> tuple[NDArray, NDArray]:
        """Return the posterior means and variances of signals in Gaussian noise."""


#: The untyped second operand of a backend tensor's arithmetic operators.
type _Operand = Any


class Tensor(Protocol):
    """An array of NumPy, JAX, PyTorch or TensorFlow, or a symbolic Keras tensor."""

    @property
    def shape(self) -> Shape:
        """The length of each axis."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator["Tensor"]: ...
    def __getitem__(self, key: _Operand, /) -> "Tensor": ...
    def __neg__(self) -> Self: ...
    def __add__(self, other: _Operand, /) -> "Tensor": ...
    def __radd__(self, other: _Operand, /) -> "Tensor": ...
    def __sub__(self, other: _Operand, /) -> "Tensor": ...
    def __rsub__(self, other: _Operand, /) -> "Tensor": ...
    def __mul__(self, other: _Operand, /) -> "Tensor": ...
    def __rmul__(self, other: _Operand, /) -> "Tensor": ...
    def __truediv__(self, other: _Operand, /) -> "Tensor": ...
    def __rtruediv__(self, other: _Operand, /) -> "Tensor": ...
    def __pow__(self, other: _Operand, /) -> "Tensor": ...
    def __matmul__(self, other: _Operand, /) -> "Tensor": ...
    def __lt__(self, other: _Operand, /) -> _Operand: ...
    def __gt__(self, other: _Operand, /) -> _Operand: ...
    def __and__(self, other: _Operand, /) -> "Tensor": ...
    def __or__(self, other: _Operand, /) -> "Tensor": ...
