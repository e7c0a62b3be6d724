"""SigPy's linear operators, which have no ``shape``, ``dtype`` or ``matvec``."""

import math
import sys
from typing import Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, get_rounding_tolerance, is_complex
from skcsen._base.fitting import make_probe_rng
from skcsen.operators._base import Operator, check_operand, register_public_class


class Linop(Protocol):
    """The part of ``sigpy.linop.Linop`` that is used."""

    ishape: list[int]
    oshape: list[int]
    H: "Linop"

    def apply(self, input: NDArray) -> NDArray:
        """Map an array of shape ``ishape`` to one of shape ``oshape``."""


def is_sigpy_operator(value: object) -> TypeGuard[Linop]:
    """Return whether ``value`` is a SigPy ``Linop``, without importing SigPy."""
    module = sys.modules.get("sigpy.linop")
    return module is not None and isinstance(value, module.Linop)


@register_public_class
class SigPyOperator(Operator):
    """A SigPy linear operator as an :class:`Operator`.

    Estimators wrap a ``sensing_matrix`` or ``dictionary`` from SigPy in this class.

    Parameters
    ----------
    linop : sigpy.linop.Linop
        An operator on NumPy arrays. Its ``ishape`` is the ``signal_shape``, and its output
        is flattened. The ``dtype`` is real if it maps a real signal to real values.
    """

    def __init__(self, linop: Linop) -> None:
        self.linop = linop
        signal_shape = tuple(map(int, linop.ishape))
        probe = make_probe_rng().standard_normal(signal_shape).astype(complex)
        output = linop.apply(probe)
        # A real convolution by FFT leaves rounding errors in the imaginary part.
        tolerance = get_rounding_tolerance(np.dtype(np.float32)) * np.linalg.norm(output)
        dtype = complex if np.linalg.norm(output.imag) > tolerance else float
        super().__init__(int(math.prod(linop.oshape)), signal_shape, dtype)

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``linop(signal)`` for each signal, flattened."""
        return self._apply_linop(self.linop, self._check_signal_grids(signals))

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``linop.H(x)`` for each row, flattened."""
        return self._apply_linop(self.linop.H, check_operand(X, "X", self._output_shape))

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.linop.oshape))

    def _apply_linop(self, linop: Linop, arrays: NDArray) -> NDArray:
        # Cast `arrays` to complex: with real input, SigPy's FFT rounds to complex64 and its
        # complex convolutions fail.
        dtype = np.result_type(arrays, np.complex64)
        outputs = np.array([linop.apply(array.astype(dtype)).ravel() for array in arrays])
        return cast_to_precision(
            outputs if is_complex(self, arrays) else outputs.real, dtype
        )
