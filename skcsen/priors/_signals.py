"""Base class and input validation of the priors over signals."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import CoordinateTransform, get_real_dtype
from skcsen._base.saving import SerializableEstimator
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_rows, convert_to_numeric, flatten_rows
from skcsen._mixture.slab import AmplitudePrior
from skcsen._solvers.vamp import Denoiser


class SignalPrior(SerializableEstimator):
    """A prior over signals that provides a VAMP denoiser.

    Subclasses implement ``_make_denoiser``, ``_coordinates`` and ``_is_sparse``.
    """

    amplitudes_: AmplitudePrior | None
    n_features_in_: int
    #: Whether a solver fitted the prior to the codes of its dictionary, not to signals.
    is_over_codes_: bool

    @property
    def _coordinates(self) -> CoordinateTransform:
        """The scale of the signals, and whether they are complex."""
        raise NotImplementedError

    @property
    def _is_sparse(self) -> bool:
        """Whether the signals have exact zeros."""
        raise NotImplementedError

    def _make_denoiser(self, gains: FloatArray) -> Denoiser:
        """Return the denoiser of coefficients that are multiplied by ``gains``."""
        raise NotImplementedError

    def denoise(self, noisy: ArrayLike, noise_variance: ArrayLike) -> tuple[NDArray, ...]:
        """Estimate signals from observations in additive Gaussian noise.

        Parameters
        ----------
        noisy : array-like of shape (n_samples, n_features)
            The signals plus the noise; images are flattened.
        noise_variance : float or array-like
            Positive, and broadcastable to (n_samples, n_features).

        Returns
        -------
        means, variances : ndarray of shape (n_samples, n_features)
            The posterior means and variances. For sparse signals, a third array follows:
            the posterior probability that each feature is nonzero.
        """
        check_is_fitted(self)
        coordinates = self._coordinates
        scale = coordinates.scale
        rows = check_rows(
            self, flatten_rows(noisy), reset=False, allow_complex=coordinates.is_split
        )
        rows = (rows + 0j if coordinates.is_split else rows) / scale
        noise_variances = np.broadcast_to(
            check_noise_variances(noise_variance) / scale**2, rows.shape
        ).astype(get_real_dtype(rows))
        means, variances, *extra_outputs = self._denoiser(rows, noise_variances, {}, 1)
        probabilities = extra_outputs[:1] if self._is_sparse else []
        return means * scale, variances * scale**2, *probabilities

    @cached_property
    def _denoiser(self) -> Denoiser:
        """The denoiser of signals that are divided by their scale."""
        gains = np.full(self.n_features_in_, 1 / self._coordinates.scale)
        return self._make_denoiser(gains)


def check_training_signals(
    prior: BaseEstimator, X: ArrayLike, y: object, reset: bool = True
) -> NDArray:
    """Validate the training signals ``X``, and flatten them to (n_samples, n_features)."""
    if np.iscomplexobj(np.asarray(y)):
        raise ValueError(
            f"Complex data not supported in y; got dtype {np.asarray(y).dtype}. A prior "
            "ignores y: pass the signals as X."
        )
    return check_rows(prior, flatten_rows(X), reset=reset, allow_complex=True)


def check_noise_variances(noise_variance: ArrayLike) -> FloatArray:
    """Return ``noise_variance`` as a positive array with at least one axis."""
    variances = convert_to_numeric(
        np.atleast_1d(noise_variance), "noise_variance", allow_complex=False
    )
    if variances.min() <= 0:
        raise ValueError(f"noise_variance must be positive; got {variances.min():g}.")
    return variances
