"""Compositions of operators, used by the matrix-free solvers."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.types import FloatArray
from skcsen.operators._base import Operator


class WeightedOperator(Operator):
    """The operator ``diag(rows) @ inner @ diag(columns)``.

    ``rows`` and ``columns`` are real weights that broadcast against the measurements and
    the signals; ``None`` is 1. If ``is_real``, the domain is restricted to real signals.
    """

    def __init__(
        self,
        inner: Operator,
        rows: NDArray | None = None,
        columns: NDArray | None = None,
        is_real: bool = False,
    ) -> None:
        super().__init__(inner.shape[0], inner.signal_shape, inner.dtype)
        self.inner = inner
        self.rows = rows
        self.columns = columns
        self.is_real = is_real and is_complex(inner)
        self.is_portable = inner.is_portable

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``inner.apply(signals * columns) * rows``."""
        X = self.inner.apply(_apply_weights(signals, self.columns))
        return _apply_weights(X, self.rows)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``inner.apply_adjoint(X * rows) * columns``, real if ``is_real``."""
        signals = self.inner.apply_adjoint(_apply_weights(X, self.rows))
        return _apply_weights(signals.real if self.is_real else signals, self.columns)

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the ridge estimates."""
        if self.rows is None and self.columns is None and not self.is_real:
            return self.inner.ridge(X, penalty, max_iter)
        return super().ridge(X, penalty, max_iter)

    @cached_property
    def _column_energies(self) -> FloatArray:
        is_unweighted = self.rows is None and self.columns is None
        return self.inner._column_energies if is_unweighted else super()._column_energies


class ScaledOperator(Operator):
    """The operator ``gain * inner``, for a real scalar ``gain``."""

    def __init__(self, inner: Operator, gain: float) -> None:
        super().__init__(inner.shape[0], inner.signal_shape, inner.dtype)
        self.inner = inner
        self.gain = gain
        self.is_portable = inner.is_portable

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``gain * inner.apply(signals)``."""
        return self.gain * self.inner.apply(signals)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``inner.apply_adjoint(gain * X)``."""
        return self.inner.apply_adjoint(self.gain * X)

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the ridge estimates."""
        return self.inner.ridge(X / self.gain, penalty / self.gain**2, max_iter)


class WhitenedOperator(Operator):
    """The operator ``inner``, with its measurements right-multiplied by ``whitener``."""

    def __init__(self, inner: Operator, whitener: NDArray) -> None:
        super().__init__(
            inner.shape[0], inner.signal_shape, np.result_type(inner, whitener)
        )
        self.inner = inner
        self.whitener = whitener

    def apply(self, signals: NDArray) -> NDArray:
        """Return the whitened measurements."""
        return self.inner.apply(signals) @ cast_to_precision(self.whitener, signals.dtype)

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``inner.apply_adjoint(X @ whitener.conj().T)``."""
        return self.inner.apply_adjoint(
            X @ cast_to_precision(self.whitener, X.dtype).conj().T
        )


class SensedDictionary(Operator):
    """The map from codes to measurements: ``codes @ dictionary @ sensor.T``."""

    def __init__(self, sensor: Operator, dictionary: Operator) -> None:
        dtype = np.result_type(sensor, dictionary)
        super().__init__(sensor.shape[0], dictionary.shape[:1], dtype)
        self.sensor = sensor
        self.dictionary = dictionary

    def apply(self, signals: NDArray) -> NDArray:
        """Return the measurements of ``signals``, which are codes, (n_samples, n_atoms)."""
        return self.sensor.apply(synthesize_signals(self.dictionary, signals))

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return the correlations of ``X`` with the sensed atoms, (n_samples, n_atoms)."""
        return self._analyze_signals(self.sensor.apply_adjoint(X))

    def ridge(
        self, X: NDArray, penalty: float | np.floating | NDArray, max_iter: int = 100
    ) -> NDArray:
        """Return the ridge estimates, by ``sensor.ridge`` if the basis is orthonormal."""
        if self.dictionary.is_tight and self.shape[1] == self.sensor.shape[1]:
            return self._analyze_signals(self.sensor.ridge(X, penalty, max_iter))
        return super().ridge(X, penalty, max_iter)

    def _analyze_signals(self, signals: NDArray) -> NDArray:
        """Return ``signals @ dictionary.conj().T``."""
        if is_complex(self.dictionary):
            return self.dictionary.apply(signals.conj()).conj()
        return self.dictionary.apply(signals)


class IdentityOperator(Operator):
    """The identity, which is the sensing matrix of sparse coding."""

    is_tight = True

    def __init__(self, n_features: int) -> None:
        super().__init__(n_features, (n_features,))

    def apply(self, signals: NDArray) -> NDArray:
        """Return ``signals`` unchanged."""
        return signals

    def apply_adjoint(self, X: NDArray) -> NDArray:
        """Return ``X`` unchanged."""
        return X


def synthesize_signals(dictionary: Operator, codes: NDArray) -> NDArray:
    """Return ``codes @ dictionary``."""
    if is_complex(dictionary):
        return dictionary.apply_adjoint(codes.conj()).conj()
    return dictionary.apply_adjoint(codes)


def _apply_weights(values: NDArray, weights: NDArray | None) -> NDArray:
    """Return ``values * weights`` in the precision of ``values``; ``None`` is 1."""
    return values if weights is None else values * cast_to_precision(weights, values.dtype)
