"""The linear minimum mean squared error (LMMSE) step of message passing.

With ``A`` the atoms as columns, and a Gaussian message of means ``r`` and variances ``t``
on the code, a measurement ``x`` has the covariance ``C = A diag(t) A' + noise * I``.
Atom ``a`` then has the correlation ``q = a' inv(C) (x - A r)`` and the precision
``s = a' inv(C) a``. Its LMMSE estimate is ``r + t * q``. Its extrinsic message, which
excludes its own ``r``, has the mean ``r + q / s`` and the variance ``1 / s - t``.

``missing_directions``, (n_rows, max_missing, m), are the unobserved directions of each row.
With them, ``inv(C)`` is replaced by its limit as the noise variance along those directions
tends to infinity, which the Woodbury identity gives.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from skcsen._base.arrays import (
    cast_to_precision,
    compute_squared_magnitudes,
    generate_row_slices,
    get_rounding_tolerance,
)
from skcsen._base.missing import solve_padded_systems
from skcsen._base.types import FloatArray


class LMMSEResult(NamedTuple):
    """The result of one LMMSE step on a batch of rows."""

    #: The correlations ``q`` of the atoms with the weighted residual, (n_rows, n_atoms).
    correlations: NDArray
    #: The precisions ``s``, (n_rows, n_atoms), or their mean over the atoms, (n_rows, 1).
    precisions: FloatArray
    #: ``norm(inv(C) (x - A r))**2 / trace(inv(C))``, (n_rows, 1): the factor on the noise
    #: variance in the fixed-point update of MacKay (1992).
    noise_ratio: FloatArray


class ScalarVarianceLMMSE:
    """The LMMSE step of VAMP: one variance per row, and one SVD of ``A`` for all rows."""

    uses_scalar_variance = True

    def __init__(self, svd: tuple[NDArray, ...], dtype: DTypeLike) -> None:
        left_vectors, singular_values, right_vectors = svd
        self.left_vectors = cast_to_precision(left_vectors, dtype)
        self.singular_values = cast_to_precision(singular_values, dtype)
        self.right_vectors = cast_to_precision(right_vectors, dtype)
        self.right_conjugate = np.ascontiguousarray(self.right_vectors.conj())
        self.residual_dof = len(left_vectors) - len(singular_values)

    def rotate_rows(self, X: NDArray) -> NDArray:
        """Project ``X`` on the left singular vectors, and append the residual norms."""
        projections = X @ self.left_vectors.conj()
        residual_norms = np.zeros((len(X), 1), X.dtype)
        if self.residual_dof:
            residual_norms[:, 0] = np.linalg.norm(
                X - projections @ self.left_vectors.T, axis=1
            )
        return np.hstack([projections, residual_norms])

    def __call__(
        self,
        X: NDArray,
        means: NDArray,
        variances: FloatArray,
        noise: FloatArray,
        missing_directions: NDArray | None = None,
    ) -> LMMSEResult:
        """Run the step on rotated ``X``; ``variances`` and ``noise`` are (n_rows, 1)."""
        singular_values = self.singular_values
        eigenvalues = singular_values.astype(float) ** 2
        # In the singular basis, inv(C) is diagonal.
        inverse_diagonals = 1 / (eigenvalues * variances + noise)
        weighted_residuals = (
            X[:, :-1] - singular_values * (means @ self.right_vectors.T)
        ) * inverse_diagonals
        if missing_directions is not None:  # Valid only if residual_dof == 0.
            directions = missing_directions[:, :, :-1]
            weighted_directions = directions * inverse_diagonals[:, None]
            adjoint = directions.conj().swapaxes(1, 2)
            identity = np.eye(directions.shape[1])[None]
            woodbury_factors = (
                solve_padded_systems(weighted_directions @ adjoint, identity)
                @ weighted_directions
            )
            corrections = (weighted_residuals[:, None] @ adjoint @ woodbury_factors)[:, 0]
            weighted_residuals = weighted_residuals - corrections
            diagonal_corrections = np.einsum(
                "rkm,rkm->rm", weighted_directions.conj(), woodbury_factors
            ).real
            inverse_diagonals = inverse_diagonals - diagonal_corrections
        precisions = inverse_diagonals @ eigenvalues[:, None] / means.shape[1]
        energies = compute_squared_magnitudes(weighted_residuals).sum(axis=1, keepdims=True)
        energies = energies + compute_squared_magnitudes(X[:, -1:] / noise)
        traces = inverse_diagonals.sum(axis=1, keepdims=True) + self.residual_dof / noise
        correlations = (
            cast_to_precision(weighted_residuals * singular_values, singular_values.dtype)
            @ self.right_conjugate
        )
        return LMMSEResult(correlations, precisions, energies / traces)


class DiagonalVarianceLMMSE:
    """The LMMSE step with one variance per atom.

    It is valid for any matrix, and inverts one (m, m) covariance per row.
    """

    uses_scalar_variance = False

    def __init__(self, atoms: NDArray) -> None:
        self.atoms = atoms

    def rotate_rows(self, X: NDArray) -> NDArray:
        """Return ``X`` in double precision, which the matrix inversions require."""
        return cast_to_precision(X, float)

    def __call__(
        self,
        X: NDArray,
        means: NDArray,
        variances: FloatArray,
        noise: FloatArray,
        missing_directions: NDArray | None = None,
    ) -> LMMSEResult:
        """Run the step; ``variances`` is (n_rows, n_atoms) and ``noise`` (n_rows, 1)."""
        atoms = self.atoms
        n, m = atoms.shape
        conjugate = atoms.conj()
        residuals = X - means @ atoms
        weighted_residuals = np.empty_like(residuals)
        precisions = np.empty(means.shape)
        traces = np.empty(noise.shape)
        for rows in generate_row_slices(len(X), m * max(n, m), 2**17):
            covariances = (atoms.T * variances[rows, None]) @ conjugate
            diagonals = np.einsum("rii->ri", covariances)  # a writable view
            max_diagonals = diagonals.real.max(axis=1, keepdims=True)
            noise_floors = get_rounding_tolerance(X.dtype) * max_diagonals
            diagonals += np.maximum(noise[rows], noise_floors)
            inverses = np.linalg.inv(covariances)
            if missing_directions is not None:
                directions = missing_directions[rows]
                weighted_directions = inverses @ directions.swapaxes(1, 2)
                adjoint = weighted_directions.conj().swapaxes(1, 2)
                grams = directions.conj() @ weighted_directions
                inverses -= weighted_directions @ solve_padded_systems(grams, adjoint)
            weighted_residuals[rows] = (inverses @ residuals[rows, :, None])[:, :, 0]
            precisions[rows] = np.einsum("rim,im->ri", conjugate @ inverses, atoms).real
            traces[rows, 0] = np.einsum("rii->r", inverses).real
        energies = compute_squared_magnitudes(weighted_residuals).sum(axis=1, keepdims=True)
        return LMMSEResult(weighted_residuals @ conjugate.T, precisions, energies / traces)


def rotate_missing_directions(
    lmmse: ScalarVarianceLMMSE | DiagonalVarianceLMMSE, missing_directions: NDArray
) -> NDArray:
    """Apply ``lmmse.rotate`` to ``missing_directions``, (n_rows, max_missing, m)."""
    n_rows, max_missing, n_measurements = missing_directions.shape
    rotated = lmmse.rotate_rows(missing_directions.reshape(-1, n_measurements))
    return rotated.reshape(n_rows, max_missing, -1)
