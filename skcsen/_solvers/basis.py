"""Common coordinates in which scale-invariant priors are compared.

Measurements are rotated into the left singular basis of the sensed dictionary and scaled
to unit power. The evidence of a prior is the log marginal likelihood in these coordinates,
up to a constant that is the same for all priors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_row_energies, is_complex
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import check_memory_limit
from skcsen.operators._sensing import MeasurementModel

#: Maximum number of coordinates that represent the orthogonal complement of the atoms'
#: span, which contains only noise.
MAX_RESIDUAL_DOF = 32
#: Minimum noise variance, relative to a row's power. Lower noise is indistinguishable from
#: rounding error in single precision or with highly coherent atoms.
MIN_RELATIVE_NOISE = 1e-11


class RotatedRows(NamedTuple):
    """Measurements in the coordinates of a :class:`SingularBasis`."""

    values: NDArray  # (n_rows, m), normalized to unit power
    powers: FloatArray  # (n_rows,): the power before normalization
    is_zero: BoolArray  # (n_rows,): whether the row is all zeros

    def take(self, rows: NDArray | slice) -> "RotatedRows":
        """Return the subset selected by the index ``rows``."""
        return RotatedRows(self.values[rows], self.powers[rows], self.is_zero[rows])

    def convert_to_relative_variance(self, variance: float) -> FloatArray:
        """Return ``variance / powers``, shape (n_rows,), clipped to [ROUNDING, 1e6]."""
        ratios = variance / np.where(self.powers > 0, self.powers, variance or 1)
        return np.maximum(ratios.clip(max=1e6), MIN_RELATIVE_NOISE)


class SingularBasis:
    """The sensed dictionary in its left singular basis.

    Atoms are normalized in the signal domain, not in the measurement domain, so that a low
    sensing gain does not increase an atom's prior variance.

    Attributes
    ----------
    atoms : ndarray of shape (n_atoms, m)
        The rotated atoms, followed by ``residual_dof`` columns of zeros.
    spectrum : ndarray of shape (m,)
        The squared singular values, normalized to a mean of 1. These are the variances of
        the rotated measurements of a white code.
    half : float
        Half the number of real components of a measurement: 1 if complex, else 0.5.
    scales : ndarray of shape (n_atoms,)
        The factors that convert coefficients of ``atoms`` to the input scale.
    """

    def __init__(self, measurement_model: MeasurementModel) -> None:
        self.sensing = measurement_model
        n, m = measurement_model.atoms.shape
        check_memory_limit("The sensed dictionary's SVD", (3 * min(n, m), max(n, m)))
        signal_norms = np.ones(n)
        if measurement_model.dictionary is not None:
            signal_norms = np.sqrt(compute_row_energies(measurement_model.synthesis))
            signal_norms[signal_norms == 0] = 1
        atoms = measurement_model.atoms * (measurement_model.norms / signal_norms)[:, None]
        self.left, singular_values, right_vectors = np.linalg.svd(
            atoms.T, full_matrices=False
        )
        self.residual_dof = min(m - len(singular_values), MAX_RESIDUAL_DOF)
        singular_values = np.pad(singular_values, (0, self.residual_dof))
        scale = np.sqrt(np.mean(singular_values**2)) or 1.0
        singular_values = singular_values / scale
        self.atoms = (
            np.pad(right_vectors.T, [(0, 0), (0, self.residual_dof)]) * singular_values
        )
        is_nonzero = measurement_model.atoms.any(axis=1, keepdims=True)
        self.atoms = np.ascontiguousarray(self.atoms * is_nonzero)
        self.spectrum = singular_values**2
        self.half_dof = 1 if is_complex(atoms) else 0.5
        self.scales = 1 / (scale * signal_norms)

    def transform(self, X: NDArray, noise_variance: float = 0.0) -> RotatedRows:
        """Rotate and normalize ``X``. A zero row gets the power ``noise_variance``."""
        rows = self.sensing.prepare_rows(X, float)
        values = rows @ self.left.conj()
        if self.residual_dof:
            residual_energies = compute_row_energies(rows - values @ self.left.T)[:, None]
            residual_rms = np.sqrt(residual_energies / (rows.shape[1] - values.shape[1]))
            values = np.hstack([values, np.tile(residual_rms, self.residual_dof)])
        powers = compute_row_energies(values) / values.shape[1]
        is_zero = powers == 0
        values /= np.sqrt(powers + is_zero)[:, None]
        values[is_zero] = 1
        powers[is_zero] = noise_variance
        return RotatedRows(values, powers, is_zero)
