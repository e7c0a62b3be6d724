"""The support prior in which atoms are independent Bernoulli variables."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skcsen._base.fitting import Seed
from skcsen._base.saving import define_estimator
from skcsen._base.types import BoolArray, FloatArray
from skcsen.priors._base import SupportPrior, check_parameter
from skcsen.priors._binary import sample_bernoulli


@define_estimator
class IndependentSupportPrior(SupportPrior):
    """A support prior in which each atom is active independently of the others.

    The activation probabilities are the training frequencies, smoothed so that none is
    0 or 1.

    Parameters
    ----------
    n_nonzero_coefs : int, default=None
        If given, only this many of each row's largest coefficients count as active.
    random_state : int, RandomState, Generator or None, default=None
        Seeds :meth:`sample`.

    Attributes
    ----------
    marginals_ : ndarray of shape (n_atoms,)
        The probability that each atom is active.

    Examples
    --------
    >>> from skcsen import IndependentSupportPrior
    >>> prior = IndependentSupportPrior.from_parameters([0.5, 0.1])
    >>> round(prior.score([[1, 0]]), 4)  # log(0.5 * 0.9)
    -0.7985
    """

    _: KW_ONLY
    n_nonzero_coefs: int | None = None
    random_state: Seed = None

    @classmethod
    def from_parameters(
        cls, probabilities: ArrayLike, *, random_state: Seed = None
    ) -> Self:
        """Return a fitted prior with the given ``probabilities``, of shape (n_atoms,)."""
        prior = cls(random_state=random_state)
        marginals = check_parameter(probabilities, "probabilities", (None,))
        if marginals.min() < 0 or marginals.max() > 1:
            raise ValueError(
                "probabilities must lie between 0 and 1; got values from "
                f"{marginals.min()} to {marginals.max()}."
            )
        prior.marginals_ = marginals.clip(1e-12, 1 - 1e-12)
        prior.n_features_in_ = len(marginals)
        return prior

    def _select_training_masks(self, masks: BoolArray) -> BoolArray:
        # Skip outlier removal, so that `marginals_` are the frequencies over all `masks`.
        return masks

    def _fit_masks(self, masks: BoolArray, rng: np.random.Generator) -> None:
        """Do nothing: ``marginals_`` is the only model parameter."""

    def _compute_log_probabilities(self, masks: FloatArray) -> FloatArray:
        return masks @ np.log(self.marginals_) + (1 - masks) @ np.log1p(-self.marginals_)

    def _sample_masks(self, n_samples: int, rng: np.random.Generator) -> FloatArray:
        return sample_bernoulli(np.tile(self.marginals_, (n_samples, 1)), rng)
