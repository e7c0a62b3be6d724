"""The dot-product test, ``<A @ x, y> == <x, A.H @ y>`` (Claerbout, 1992).

Signal probes are real and only real parts are compared. That determines a complex-linear
adjoint, and also holds for an operator that is linear over the reals only.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.fitting import make_probe_rng
from skcsen.operators._base import Operator

#: The number of random probes in each of the signal and measurement spaces. The 16 inner
#: products estimate the adjoint error to about 25%.
PROBE_COUNT = 4
#: The maximum relative adjoint error that ``fit`` accepts. A backprojector with different
#: interpolation, such as scikit-image's, has an error of up to 0.1 with no loss of recovery
#: accuracy.
FIT_TOLERANCE = 0.2
#: The exception types that SciPy and PyLops raise when an operator has no adjoint.
MISSING_ADJOINT_ERRORS = (NotImplementedError, TypeError, AttributeError)


class AdjointMismatch(NamedTuple):
    """Estimates of how a claimed adjoint ``B`` differs from ``A.H``, in Frobenius norm."""

    #: The relative error ``norm(B - A.H) / norm(A)`` of the implemented adjoint ``B``.
    error: float
    #: The scale factor ``trace(B @ A) / norm(A)**2``, equal to ``c`` if ``B = c * A.H``.
    gain: float
    #: The likely cause of the mismatch, appended to the error message.
    cause: str

    def format_message(self, name: str, tolerance: float) -> str:
        """Return the message for the parameter ``name``."""
        return (
            f"The adjoint of {name} does not match its forward map: the dot-product test "
            f"has a relative error of {self.error:.2g}; expected at most {tolerance:g}. "
            f"{self.cause}"
        )


def measure_probes(operator: Operator, name: str) -> tuple[NDArray, NDArray]:
    """Return random real signals and their measurements, which must not all be zero."""
    n_measurements, n_features = operator.shape
    signals = make_probe_rng().standard_normal((PROBE_COUNT, n_features))
    measurements = _apply_to_probes(operator.apply, signals, dtype=operator.dtype)
    if measurements.shape != (PROBE_COUNT, n_measurements):
        raise ValueError(
            f"{name} has shape {operator.shape}, so it must map signals of shape "
            f"{signals.shape} to {(PROBE_COUNT, n_measurements)}; got "
            f"{measurements.shape}."
        )
    if not (np.isfinite(measurements).all() and measurements.any()):
        raise ValueError(
            f"{name} must map random signals to finite values that are not all zero; got "
            f"a largest magnitude of {np.abs(measurements).max()}."
        )
    return signals, measurements


def estimate_mismatch(
    operator: Operator, signals: NDArray, measurements: NDArray
) -> AdjointMismatch:
    """Run the dot-product test on the output of :func:`measure_probes`."""
    real, imaginary = make_probe_rng(1).standard_normal((2, *measurements.shape))
    probes = real + 1j * imaginary if is_complex(measurements) else real
    # Scale `measurements` to unit variance, so that the adjoint does not overflow float32.
    scale = np.sqrt(np.mean(np.abs(measurements) ** 2))
    adjoints = _apply_to_probes(
        operator.apply_adjoint,
        np.vstack([probes, measurements / scale]),
        dtype=operator.dtype,
    )
    expected_shape = (2 * PROBE_COUNT, operator.shape[1])
    if adjoints.shape != expected_shape:
        cause = f"The adjoint must return shape {expected_shape}; got {adjoints.shape}."
        return AdjointMismatch(error=np.inf, gain=np.nan, cause=cause)
    if not np.isfinite(adjoints).all():
        cause = "The adjoint must return finite values; got NaN or infinity."
        return AdjointMismatch(error=np.inf, gain=np.nan, cause=cause)

    probe_adjoints, normal_products = np.split(adjoints.real, 2)
    forward_products = (measurements @ probes.conj().T).real
    adjoint_products = signals @ probe_adjoints.T
    gain = float(np.vdot(signals, normal_products) / (scale * measurements.size))

    def compute_error(expected: NDArray) -> float:
        difference = np.linalg.norm(adjoint_products - expected)
        return float(difference / np.linalg.norm(forward_products))

    error = compute_error(forward_products)
    if compute_error(gain * forward_products) < FIT_TOLERANCE * min(error, abs(gain)):
        cause = f"The output is {gain:.3g} times the true adjoint; divide by that factor."
    elif compute_error((measurements @ probes.T).real) < FIT_TOLERANCE * error:
        cause = "The adjoint applies the transpose without the complex conjugate."
    else:
        cause = (
            "The adjoint must be the conjugate transpose, not an inverse or a filtered "
            "backprojection. Check its scale, kernel orientation and boundary handling."
        )
    return AdjointMismatch(error=error, gain=gain, cause=cause)


def validate_adjoint(operator: Operator, name: str) -> None:
    """Raise if an adjoint's gain is wrong, and warn if its error exceeds the tolerance.

    Conjugate gradients take their step length from the gain, and diverge if it is wrong.
    Other errors, such as at an image's boundary, may be harmless.
    """
    signals, measurements = measure_probes(operator, name)
    try:
        mismatch = estimate_mismatch(operator, signals, measurements)
    except MISSING_ADJOINT_ERRORS:
        return  # solvers that build a dense matrix do not require an adjoint
    message = mismatch.format_message(name, FIT_TOLERANCE)
    if not abs(mismatch.gain - 1) <= FIT_TOLERANCE:
        raise ValueError(message)
    if mismatch.error > FIT_TOLERANCE:
        warnings.warn(message, stacklevel=5)


def _apply_to_probes(
    apply: Callable[[NDArray], NDArray], probes: NDArray, dtype: np.dtype
) -> NDArray:
    """Apply a function to a copy of ``probes`` in ``dtype``; return double precision."""
    dtype = np.result_type(dtype, np.complex64 if is_complex(probes) else np.float32)
    return cast_to_precision(np.asarray(apply(probes.astype(dtype))), float)
