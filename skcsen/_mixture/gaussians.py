"""A Gaussian mixture over signals, independent of the sensing matrix."""

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import CoordinateTransform, compute_row_energies, is_complex
from skcsen._base.linear import compute_sorted_eigenvectors
from skcsen._base.saving import SavedRecord
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_memory_limit
from skcsen._mixture.decoder import (
    MixtureDecoder,
    MixtureHyperparameters,
    PooledGaussian,
    compute_max_rank,
)
from skcsen._mixture.regression import JointMoments
from skcsen.operators._noise import NoiseModel

#: The maximum matrix order for eigendecomposition, which limits its run time to seconds.
MAX_EIGH_ORDER = 4096


class GaussianComponent(SavedRecord, kind="gaussian"):
    """``N(mean, factor.T @ factor + diag(remainder))``, fitted to ``count`` real rows."""

    count: float
    mean: FloatArray  # (n,)
    factor: FloatArray  # (rank, n)
    remainder: FloatArray  # (n,)

    @classmethod
    def from_rows(cls, rows: FloatArray, rank: int) -> "GaussianComponent":
        """Fit ``rank`` principal axes, and the residual variances, to shuffled ``rows``."""
        count = len(rows)
        mean = rows.mean(axis=0, dtype=float)
        sample = rows[:MAX_EIGH_ORDER] if rows.shape[1] > MAX_EIGH_ORDER else rows
        centered = sample - mean
        centered /= np.sqrt(len(centered))
        if len(centered) <= centered.shape[1]:
            eigenvectors = compute_sorted_eigenvectors(centered @ centered.T)
            factor = eigenvectors[:, : min(rank, count - 1)].T @ centered
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered)
            factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[::-1][:rank]
        remainder = compute_row_energies(centered.T) - compute_row_energies(factor.T)
        return cls(
            count=count,
            mean=mean.astype(rows.dtype, "C"),
            factor=factor.astype(rows.dtype, "C"),
            remainder=remainder.clip(0).astype(rows.dtype, "C"),
        )

    def compute_moments(self, matrix: FloatArray, rank: int | None = None) -> JointMoments:
        """Return the joint moments of signals ``y`` and measurements ``y @ matrix.T``."""
        factor = self.factor.astype(float)
        mean = self.mean.astype(float)
        cov_xy = (matrix[:rank] @ factor.T) @ factor + matrix[:rank] * self.remainder
        return JointMoments(
            n_pairs=self.count,
            mean_x=matrix @ mean,
            mean_y=mean,
            cov_x=cov_xy @ matrix.T,
            cov_xy=cov_xy,
            var_y=compute_row_energies(factor.T) + self.remainder,
        )


class GaussianMixtureModel(SavedRecord, kind="mixture"):
    """Gaussian components of signals in ``coordinates``, and their shrinkage targets."""

    coordinates: CoordinateTransform
    components: list[GaussianComponent]
    overall: GaussianComponent  # fitted to all signals
    independent: GaussianComponent  # fitted to all signals, with a diagonal covariance
    settings: MixtureHyperparameters
    max_energy: float  # the maximum energy of a training signal
    inflation: float = 1.0  # see ``MixtureDecoder.inflation``

    def make_decoder(
        self, matrix: NDArray, noise: NoiseModel, max_energy: float
    ) -> MixtureDecoder:
        """Return the decoder for ``matrix``, whose measurements reach ``max_energy``."""
        inputs = noise.make_coordinates(
            is_split=is_complex(matrix) or self.coordinates.is_split
        )
        n_components = len(self.components)
        matrix = inputs.transform_matrix(matrix, self.coordinates)
        m, n = matrix.shape
        rank = compute_max_rank(m, n, n_components)
        check_memory_limit("The measurements' covariance with the signals", (m, m + n))
        overall = self.overall.compute_moments(matrix)
        mean_energy = overall.cov_x.trace() + overall.mean_x @ overall.mean_x
        inputs.scale = float(np.sqrt(mean_energy / m)) or 1.0
        matrix = matrix / inputs.scale
        if rank < m:
            inputs.rotation = compute_sorted_eigenvectors(overall.cov_x)
            matrix = inputs.rotation.T @ matrix
        pooled_moments = self.overall.compute_moments(matrix).shrink_towards(
            self.independent.compute_moments(matrix), self.settings.global_shrinkage * m
        )
        pooled = PooledGaussian(
            pooled_moments,
            noise=noise.convert_to_coordinates(inputs),
            rank=rank,
            dtype=self.overall.mean.dtype,
        )
        components = (
            gaussian.compute_moments(matrix, rank) for gaussian in self.components
        )
        regressions = pooled.make_component_regressions(
            components, n_components, self.settings
        )
        # Signals and measurements both have unit power, so energies scale by ``m / n``.
        max_energy = max(max_energy / inputs.scale**2, self.max_energy * m / n)
        return MixtureDecoder(
            inputs=inputs,
            outputs=self.coordinates,
            regressions=regressions,
            shared=pooled.shared,
            max_energy=max_energy,
            inflation=self.inflation,
        )
