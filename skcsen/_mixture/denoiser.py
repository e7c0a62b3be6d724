"""A Gaussian mixture as a denoiser, by leave-one-out prediction of each coefficient.

Component ``k`` has the covariance ``axes[k].H @ diag(component_variances[k]) @ axes[k]``
plus ``variance_floor * I``. For a code in white noise, the prediction of one coefficient
from all the others has a closed form. It is independent of that coefficient's own noise, so
it can be multiplied into the coefficient's message without double counting.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit, softmax

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    get_real_dtype,
)
from skcsen._base.types import FloatArray
from skcsen._mixture.gaussians import GaussianMixtureModel

#: The maximum number of principal axes per component that are used for prediction.
MAX_RANK = 64
#: The number of principal axes per component that are used to compute responsibilities.
RESPONSIBILITY_RANK = 24
#: Iterations between updates of the responsibilities, which change slowly.
RESPONSIBILITY_PERIOD = 4
#: The multiplier of log-likelihoods. Untempered responsibilities would be overconfident on
#: non-Gaussian signals.
INVERSE_TEMPERATURE = 0.2
#: Components below this fraction of a row's largest responsibility are skipped.
MIN_RELATIVE_RESPONSIBILITY = 0.1
#: The multiplier of predictive variances, which compensates for correlated errors in
#: neighboring predictions.
VARIANCE_INFLATION = 2.0
#: The degrees of freedom of the Student's t model that down-weights outlying predictions.
DEGREES_OF_FREEDOM = 3.0


class MixtureDenoiser:
    """The predictor of a K-component ``mixture``, for n coefficients times ``gains``.

    ``frequencies``, (K, n), are each component's activation probabilities, if codes are
    sparse. A ``variance_floor`` of 0 is replaced by the mean variance outside the axes.
    """

    def __init__(
        self,
        mixture: GaussianMixtureModel,
        gains: FloatArray,
        variance_floor: float = 0,
        frequencies: FloatArray | None = None,
    ) -> None:
        components = mixture.components
        coordinates = mixture.coordinates
        n = len(gains)
        counts = [component.count for component in components]
        self.frequencies = frequencies
        self.log_weights = np.log(counts, dtype=np.float32)
        means = np.array([component.mean for component in components], float)
        self.means = cast_to_precision(
            coordinates.inverse_transform(means) * gains, np.float32
        )
        # Limit ``rank``, since leverages approach 1 at full rank and prediction becomes
        # degenerate.
        rank = min(MAX_RANK, max(1, n // 4))
        self.axes = np.zeros((len(components), rank, n), self.means.dtype)
        self.component_variances = np.zeros((len(components), rank), np.float32)
        residual_sum = 0.0
        for k, component in enumerate(components):
            factor = coordinates.inverse_transform(component.factor.astype(float)) * gains
            eigenvalues, eigenvectors = np.linalg.eigh(factor @ factor.conj().T)
            is_significant = eigenvalues > 1e-8 * eigenvalues.max(initial=1e-30)
            indices = np.flatnonzero(is_significant)[::-1][:rank]
            normalized_vectors = eigenvectors[:, indices] / np.sqrt(eigenvalues[indices])
            self.axes[k, : len(indices)] = normalized_vectors.conj().T @ factor
            self.component_variances[k, : len(indices)] = eigenvalues[indices]
            scales = np.resize(gains * coordinates.scale, len(component.remainder))
            diagonal_energy = component.remainder @ scales**2
            truncated_energy = eigenvalues.sum() - eigenvalues[indices].sum()
            residual_sum += component.count * (truncated_energy + diagonal_energy) / n
        self.variance_floor = variance_floor or float(max(residual_sum / sum(counts), 1e-6))

    def __call__(
        self, r: NDArray, t: FloatArray, state: dict[str, NDArray], iteration: int
    ) -> tuple[NDArray, FloatArray]:
        """Return the moments of ``N(r, t)`` multiplied by the leave-one-out predictions."""
        floor = self.variance_floor
        # Clip ``t``, so that the variance of an unmeasured atom cannot dominate the mean.
        white_variances = np.minimum(t, 1e3 * floor).mean(axis=1, keepdims=True) + floor
        if iteration % RESPONSIBILITY_PERIOD == 1:
            state["responsibilities"] = self._compute_responsibilities(
                r, white_variances + floor
            )
            if self.frequencies is not None:
                # Halve ``log_odds``, since the predictions contain largely the same
                # evidence.
                frequencies = self.frequencies.clip(0, 1 - 1e-6)
                state["log_odds"] = logit(state["responsibilities"] @ frequencies) / 2
        responsibilities = state["responsibilities"]
        means = np.zeros_like(r)
        second_moments = np.zeros(r.shape, get_real_dtype(r))
        for k in np.flatnonzero(responsibilities.any(axis=0)):
            rows = np.flatnonzero(responsibilities[:, k])
            axes = self.axes[k]
            axis_variances = self.component_variances[k]
            centered = r[rows] - self.means[k]
            wiener_gains = axis_variances / (axis_variances + white_variances[rows])
            leverages = np.minimum(wiener_gains @ compute_squared_magnitudes(axes), 0.999)
            smoothed = (centered @ axes.conj().T * wiener_gains) @ axes
            loo_factors = 1 / (1 - leverages)
            loo_means = self.means[k] + (smoothed - leverages * centered) * loo_factors
            weights = responsibilities[rows, k, None]
            means[rows] += weights * loo_means
            second_moments[rows] += weights * (
                white_variances[rows] * leverages * loo_factors
                + compute_squared_magnitudes(loo_means)
            )
        variances = VARIANCE_INFLATION * (
            np.maximum(second_moments - compute_squared_magnitudes(means), 0) + floor
        )
        squared_z_scores = compute_squared_magnitudes(r - means) / (variances + t)
        variances *= np.maximum(
            1, (DEGREES_OF_FREEDOM + squared_z_scores) / (DEGREES_OF_FREEDOM + 1)
        )
        prediction_weights = t / (t + variances)
        return r + prediction_weights * (means - r), prediction_weights * variances

    def _compute_responsibilities(
        self, r: NDArray, white_variances: FloatArray
    ) -> FloatArray:
        """Return the tempered posterior probability, (n_rows, K), of each component."""
        axes = self.axes[:, :RESPONSIBILITY_RANK].conj()
        axis_variances = self.component_variances[:, :RESPONSIBILITY_RANK]
        projections = r @ axes.reshape(-1, r.shape[1]).T
        projections = projections.reshape(len(r), *axis_variances.shape)
        projections -= np.einsum("krn,kn->kr", axes, self.means)
        total_variances = axis_variances + white_variances[:, :, None]
        distances = compute_row_energies(self.means) - 2 * (r @ self.means.conj().T).real
        distances -= (
            compute_squared_magnitudes(projections) * axis_variances / total_variances
        ).sum(axis=2)
        log_determinants = np.log(total_variances).sum(axis=2)
        log_likelihoods = -0.5 * (distances / white_variances + log_determinants)
        weights = softmax(INVERSE_TEMPERATURE * log_likelihoods + self.log_weights, axis=1)
        # Soft-threshold ``weights``, so that the responsibilities are continuous in ``r``.
        thresholds = MIN_RELATIVE_RESPONSIBILITY * weights.max(axis=1, keepdims=True)
        weights = (weights - thresholds).clip(0)
        return weights / weights.sum(axis=1, keepdims=True)
