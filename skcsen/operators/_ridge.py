"""Ridge estimates, which minimise ``norm(x - A @ s)**2 + penalty * norm(s)**2``."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, compute_row_energies, get_array_module

if TYPE_CHECKING:
    from skcsen.operators._base import Operator

#: The maximum cost, ``m * n * min(m, n)`` multiplications, of an SVD for ridge estimates.
MAX_SVD_COST = 2e10


def solve_conjugate_gradients(
    A: "Operator", X: NDArray, penalty: float | np.floating | NDArray, max_iter: int
) -> NDArray:
    """Return the ridge estimate of each row of ``X`` by CGLS (Hestenes and Stiefel, 1952).

    A row has converged when its gradient norm is below ``30 * eps`` times the initial one.
    With JAX arrays, all ``max_iter`` iterations run and converged rows take zero steps,
    because an early exit would synchronise with the device.
    """
    xp = get_array_module(X)
    real_dtype = X.real.dtype
    # Normalise each row, since products of squared norms can overflow float32.
    row_scales = xp.abs(X).max(axis=1, keepdims=True)
    residuals = X / xp.where(row_scales > 0, row_scales, 1)
    penalty = xp.asarray(penalty, real_dtype)
    gradients = A.apply_adjoint(residuals)
    directions = gradients
    signals = 0 * gradients
    gradient_energies = compute_row_energies(gradients)[:, None]
    min_energies = (30 * np.finfo(real_dtype).eps) ** 2 * gradient_energies
    for iteration in range(1, max_iter + 1):
        is_unconverged = gradient_energies > min_energies
        if xp is np and not is_unconverged.any():
            break
        gradient_norms = xp.where(is_unconverged, xp.sqrt(gradient_energies), 1)
        directions = directions / gradient_norms
        measured_directions = A.apply(directions)
        curvatures = (
            compute_row_energies(measured_directions)[:, None]
            + penalty * compute_row_energies(directions)[:, None]
        )
        # An exact line search cannot increase the objective, even if `gradients` is
        # dominated by rounding error.
        slopes = xp.einsum("ij,ij->i", gradients, directions.conj()).real[:, None]
        step_sizes = is_unconverged * slopes / xp.where(curvatures > 0, curvatures, 1)
        signals = signals + step_sizes * directions
        if iteration < max_iter:
            residuals = residuals - step_sizes * measured_directions
            gradients = A.apply_adjoint(residuals) - penalty * signals
            gradient_energies = compute_row_energies(gradients)[:, None]
            gradient_energies = xp.where(is_unconverged, gradient_energies, 0)
            directions = gradients + gradient_energies / gradient_norms * directions
    return signals * row_scales


def should_use_svd(matrix: object) -> bool:
    """Return whether ``matrix`` is an array whose SVD costs less than ``MAX_SVD_COST``."""
    return isinstance(matrix, np.ndarray) and matrix.size * min(matrix.shape) < MAX_SVD_COST


def solve_svd_ridge(
    X: NDArray, penalty: float | np.floating | NDArray, svd: tuple[NDArray, ...]
) -> NDArray:
    """Return ``V diag(s / (s**2 + penalty)) U' x`` for each row, given ``(U, s, V')``."""
    left_vectors, singular_values, right_vectors = svd
    rounding_floor = (1e-13 * singular_values[0]) ** 2
    gains = singular_values / (singular_values**2 + penalty + rounding_floor + 1e-300)
    gains = cast_to_precision(gains, X.dtype)
    left_vectors = cast_to_precision(left_vectors, X.dtype)
    right_vectors = cast_to_precision(right_vectors, X.dtype)
    return (X @ left_vectors.conj() * gains) @ right_vectors.conj()
