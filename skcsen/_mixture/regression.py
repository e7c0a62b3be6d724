"""The posterior of a Gaussian mixture given measurements: a mixture of linear regressions.

Component ``k`` has means ``mx`` and ``my`` and covariances ``Cxx`` and ``Cxy``. Under
white noise of variance ``s``, its estimate of the signal of a measurement ``x`` is::

    my + (x - mx) @ inv(Cxx + s * I) @ Cxy

The mixture averages these estimates over components and over a grid of noise variances
(levels), weighted by their posterior probabilities. ``Cxx`` is diagonalized once, so each
level costs O(n_measurements). All arrays are real, and the data has about unit power.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from skcsen._base.arrays import generate_row_slices
from skcsen._base.saving import SavedRecord
from skcsen._base.types import FloatArray, IntArray

#: Components below this fraction of a row's largest weight are not evaluated.
MIN_WEIGHT = 2e-2

#: Maps a component's index, row indices and weighted precisions to the centered rows in the
#: component's eigenbasis and an additional signal variance.
type RowRotation = Callable[
    [int, IntArray, FloatArray], tuple[FloatArray, FloatArray | float]
]


class JointMoments(NamedTuple):
    """The float64 means and covariances of measurements ``x`` and signals ``y``.

    At a low rank, the covariances have rows for the leading measurements only.
    """

    n_pairs: float  # the number of training samples
    mean_x: FloatArray  # (m,)
    mean_y: FloatArray  # (n,)
    cov_x: FloatArray  # (rank, m)
    cov_xy: FloatArray  # (rank, n)
    var_y: FloatArray  # (n,)

    @classmethod
    def from_rows(
        cls, X: FloatArray, Y: FloatArray, rows: IntArray, rank: int
    ) -> "JointMoments":
        """Return the sample moments of ``X[rows]`` and ``Y[rows]``."""
        n_rows = len(rows)
        chunks = [rows[part] for part in generate_row_slices(n_rows, Y.shape[1], 2**22)]

        def compute_mean(array: FloatArray) -> FloatArray:
            sums = [array[chunk].sum(axis=0, dtype=float) for chunk in chunks]
            return np.sum(sums, axis=0) / n_rows

        mean_x = compute_mean(X)
        mean_y = compute_mean(Y)
        scatter_x = np.zeros((rank, len(mean_x)))
        scatter_xy = np.zeros((rank, len(mean_y)))
        scatter_y = np.zeros(len(mean_y))
        for chunk in chunks:
            x = X[chunk] - mean_x
            y = Y[chunk] - mean_y
            scatter_x += x[:, :rank].T @ x
            scatter_xy += x[:, :rank].T @ y
            scatter_y += np.einsum("ij,ij->j", y, y)
        return cls(
            n_pairs=n_rows,
            mean_x=mean_x,
            mean_y=mean_y,
            cov_x=scatter_x / n_rows,
            cov_xy=scatter_xy / n_rows,
            var_y=scatter_y / n_rows,
        )

    def shrink_towards(
        self, target: "JointMoments", pseudo_count: float, scale: float | np.floating = 1
    ) -> "JointMoments":
        """Add ``pseudo_count`` samples with ``scale`` times ``target``'s covariances."""
        weight = pseudo_count / (self.n_pairs + pseudo_count)
        rank = len(self.cov_x)
        return self._replace(
            cov_x=(1 - weight) * self.cov_x + weight * scale * target.cov_x[:rank],
            cov_xy=(1 - weight) * self.cov_xy + weight * scale * target.cov_xy[:rank],
            var_y=(1 - weight) * self.var_y + weight * scale * target.var_y,
        )


class ComponentRegressions(SavedRecord, kind="regressions"):
    """The linear regressions of K components, from m measurements to n features."""

    log_weights: FloatArray  # (K,)
    means_x: FloatArray  # (K, m)
    means_y: FloatArray  # (K, n)
    axes: FloatArray  # (K, m, m): the eigenvectors of Cxx, as columns
    loadings: FloatArray  # (K, m, n): axes.T @ Cxy
    precisions: FloatArray  # (K, n_levels, m): 1 / (eigenvalue + noise variance)
    half_log_dets: FloatArray  # (K, n_levels): log(det(precision matrix)) / 2
    variances_y: FloatArray  # (K, n): used only for posterior variances
    level_log_weights: FloatArray | float = 0.0  # the log prior of the noise levels
    inverse_temperature: float = 1.0  # multiplies the log-likelihoods
    #: The degrees of freedom of the Student's t likelihoods, whose heavy tails prevent
    #: assigning an outlier entirely to the component of largest variance.
    degrees_of_freedom: float = 5.0

    @classmethod
    def from_moments(
        cls,
        components: Iterable[JointMoments],
        n_components: int,
        noise_variances: FloatArray,
        dtype: np.dtype,
    ) -> "ComponentRegressions":
        """Regress on the leading measurements, with the trailing ones as extra features."""
        fields: list[FloatArray] = []
        for k, moments in enumerate(components):
            rank, m = moments.cov_x.shape
            eigenvalues, axes = np.linalg.eigh(moments.cov_x[:, :rank])
            precisions = 1 / (eigenvalues.clip(0) + noise_variances[:, None])
            # ``values`` must follow the field order of ``ComponentRegressions``.
            values = (
                np.log(moments.n_pairs),
                moments.mean_x[:rank],
                np.r_[moments.mean_y, moments.mean_x[rank:]],
                axes,
                axes.T @ np.hstack([moments.cov_xy, moments.cov_x[:, rank:]]),
                precisions,
                0.5 * np.log(precisions).sum(axis=1),
                np.pad(moments.var_y, (0, m - rank)),
            )
            if not fields:
                fields = [np.empty((n_components, *value.shape), dtype) for value in values]
            for field, value in zip(fields, values, strict=True):
                field[k] = value
        return cls(*fields)  # type: ignore[arg-type]

    def compute_posterior(
        self, X: FloatArray, with_variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return the posterior means, (n_rows, n), and their variances if requested."""
        X = X.astype(self.axes.dtype)

        def rotate_rows(k: int, rows: IntArray, _: FloatArray) -> tuple[FloatArray, float]:
            return (X[rows] - self.means_x[k]) @ self.axes[k], 0

        return self.average_components(
            self._compute_weights(X), rotate_rows, with_variances
        )

    def average_components(
        self, weights: FloatArray, rotate_rows: RowRotation, with_variances: bool
    ) -> tuple[FloatArray, FloatArray | None]:
        """Return the means, and optionally variances, under the posterior ``weights``.

        ``weights`` has the shape (K, n_rows, n_levels).
        """
        responsibilities = weights.sum(axis=2)
        means = responsibilities.T @ self.means_y
        second_moments = np.zeros(means.shape if with_variances else 0)
        for k in np.flatnonzero(responsibilities.any(axis=1)).tolist():
            rows = np.flatnonzero(responsibilities[k])
            # ``precisions``, and therefore ``updates``, include the responsibility as a
            # factor.
            precisions = weights[k, rows] @ self.precisions[k]
            rotated, extra_variances = rotate_rows(k, rows, precisions)
            updates = (rotated * precisions) @ self.loadings[k]
            means[rows] += updates
            if with_variances:
                responsibility = responsibilities[k, rows, None].astype(float)
                variances = responsibility * (self.variances_y[k] + extra_variances)
                variances -= precisions @ self.loadings[k] ** 2
                second_moments[rows] += (
                    variances.clip(0)
                    + responsibility * (self.means_y[k] + updates / responsibility) ** 2
                )
        if not with_variances:
            return means, None
        return means, (second_moments - np.square(means, dtype=float)).clip(0)

    def compute_score_terms(self) -> tuple[float, FloatArray]:
        """Return ``slope`` and ``offsets``, (K, n_levels), of the log posterior weights.

        These are ``slope * log(squared_distance + degrees_of_freedom) + offsets``.
        """
        m = self.axes.shape[1]
        slope = -0.5 * (m + self.degrees_of_freedom) * self.inverse_temperature
        offsets = self.inverse_temperature * (
            self.half_log_dets + self.log_weights[:, None]
        )
        return slope, offsets + self.level_log_weights

    def _compute_weights(self, X: FloatArray) -> FloatArray:
        """Return the posterior weights, (K, n_rows, n_levels), of components and levels."""
        n_components, n_levels, _ = self.precisions.shape
        scores = np.empty((n_components, len(X), n_levels), X.dtype)
        # Process as many components at a time as fit in the CPU cache.
        for chunk in generate_row_slices(n_components, X.size, 2**17):
            rotated = (X - self.means_x[chunk, None]) @ self.axes[chunk]
            np.square(rotated, out=rotated)
            np.matmul(rotated, self.precisions[chunk].swapaxes(1, 2), out=scores[chunk])
        # Convert squared Mahalanobis distances to log posteriors, in place.
        scores += self.degrees_of_freedom
        np.log(scores, out=scores)
        slope, offsets = self.compute_score_terms()
        scores *= slope
        scores += offsets[:, None].astype(X.dtype)
        return self.normalize_weights(scores)

    @staticmethod
    def normalize_weights(scores: FloatArray) -> FloatArray:
        """Convert log posteriors, (K, n_rows, n_levels), to normalized weights in place."""
        scores -= scores.max(axis=0).max(axis=1, keepdims=True)
        # Clip ``scores`` at -50 to avoid subnormal ``weights``, which slow down matrix
        # products.
        weights = np.exp(np.maximum(scores, -50, out=scores), out=scores)
        totals = weights @ np.ones(scores.shape[2], scores.dtype)
        # Soft-threshold ``totals``, so that the estimate is continuous in the measurements.
        thresholded = (totals - MIN_WEIGHT * totals.max(axis=0)).clip(0)
        weights *= (thresholded / thresholded.sum(axis=0) / totals)[:, :, None]
        return weights
