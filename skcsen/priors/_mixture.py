"""A Gaussian mixture as a prior over signals."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import CoordinateTransform, cast_to_precision
from skcsen._base.fitting import Seed, make_fit_atomic, make_rng
from skcsen._base.holdout import group_rows
from skcsen._base.saving import define_estimator
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import FloatArray, IntArray
from skcsen._mixture.denoiser import MixtureDenoiser
from skcsen._mixture.learning import MixtureLearner
from skcsen._mixture.slab import AmplitudePrior
from skcsen._solvers.codes import is_sparse
from skcsen._solvers.denoisers import make_spike_and_slab_denoiser
from skcsen._solvers.vamp import Denoiser, State
from skcsen.operators._noise import NoiseModel
from skcsen.priors._signals import SignalPrior, check_training_signals

#: Candidates for the variance added to each mixture component of sparse codes, as fractions
#: of an active coefficient's power. Index 0 is the default; a solver with training data
#: evaluates all candidates.
VARIANCE_FLOORS = (0.02, 0.005, 0.08)


@define_estimator
class MixturePrior(SignalPrior):
    """A Gaussian mixture over signals, usable with any sensing matrix and noise level.

    Each component is a Gaussian fitted to a cluster of the training signals, and shrunk
    towards the Gaussian of all signals. The hyperparameters minimize the error with which
    validation signals are recovered from random measurements.

    :class:`VAMPRecovery` computes the posterior in closed form or, if at least a quarter of
    the training values are zero, by message passing. In message passing, the mixture
    predicts each coefficient from the others, and that prediction is combined with a
    spike-and-slab prior.

    Parameters
    ----------
    n_components : int, default=None
        As in :class:`MixtureRecovery`.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the clustering and the validation split.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    n_components_ : int
        The number of mixture components.
    marginals_ : ndarray of shape (n_features,)
        The frequency with which each feature is nonzero.

    References
    ----------
    Yu and Sapiro (2011), "Statistical compressed sensing of Gaussian mixture models".

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.frozen import FrozenEstimator
    >>> from skcsen import MixturePrior, VAMPRecovery
    >>> rng = np.random.default_rng(0)
    >>> y, A = rng.normal(size=(500, 64)).cumsum(axis=1), rng.normal(size=(16, 64))
    >>> prior, X = FrozenEstimator(MixturePrior(random_state=0).fit(y[:400])), y[400:] @ A.T
    >>> VAMPRecovery(A, prior=prior).fit(X).score(X, y[400:]) > 0.95
    True
    """

    _: KW_ONLY
    n_components: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: object = None, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Fit the prior to real or complex signals, (n_samples, n_features), or to images.

        Rows with the same label in ``sample_groups`` are held out together.
        """
        signals = check_training_signals(self, X, y)
        rng = make_rng(self.random_state)
        n_features = signals.shape[1]
        # Select hyperparameters at a typical measurement rate of 1/4, with at most 128
        # measurements to bound the run time.
        n_measurements = min(max(1, n_features // 4), 128)
        matrix = rng.standard_normal((n_measurements, n_features))
        measurements = signals @ cast_to_precision(matrix, signals.dtype).T
        groups = group_rows(measurements, signals, sample_groups)
        learner = MixtureLearner(measurements, signals, groups, matrix, NoiseModel(), rng)
        learner.search(self.n_components, self.verbose)
        if not is_sparse(signals):
            return self._set_from_learner(learner, learner.rows)
        amplitudes = AmplitudePrior.from_codes(
            signals[np.sort(learner.rows)], np.ones(n_features)
        )
        return self._set_from_learner(
            learner, learner.rows, codes=signals, amplitudes=amplitudes
        )

    def _set_from_learner(
        self,
        learner: MixtureLearner,
        row_indices: IntArray,
        codes: NDArray | None = None,
        amplitudes: AmplitudePrior | None = None,
    ) -> Self:
        """Set the fitted attributes from the rows ``row_indices`` of ``learner``.

        The mixture models the sparse ``codes`` if they are given, and else the signals.
        """
        self.mixture_ = learner.make_mixture(row_indices, codes)
        self.amplitudes_ = amplitudes
        self.n_components_ = len(self.mixture_.components)
        self.floor_ = VARIANCE_FLOORS[0]
        masks = (learner.y if codes is None else codes) != 0
        self.marginals_ = estimate_atom_frequencies(masks[learner.rows])
        self.n_features_in_ = masks.shape[1]
        self.frequencies_: FloatArray | None = None
        self.is_over_codes_ = False  # set to True by a solver that has a dictionary
        if codes is None:
            self.mixture_.inflation = learner.estimate_inflation()
        else:
            # Smooth each cluster's frequencies with two pseudo-observations of marginals_.
            frequencies = [
                (masks[members].sum(axis=0) + 2 * self.marginals_) / (len(members) + 2)
                for members in learner.get_cluster_members(row_indices)
            ]
            self.frequencies_ = np.array(frequencies, np.float32)
        return self

    def _make_denoiser(self, gains: FloatArray) -> Denoiser:
        """Return the denoiser of coefficients that are multiplied by ``gains``."""
        amplitudes = self.amplitudes_
        if amplitudes is None:
            return MixtureDenoiser(self.mixture_, gains)
        active_power = np.average(
            amplitudes.variances * gains**2, weights=amplitudes.frequencies
        )
        mixture_denoiser = MixtureDenoiser(
            self.mixture_, gains, self.floor_ * float(active_power), self.frequencies_
        )
        sparse_denoiser = make_spike_and_slab_denoiser(amplitudes, gains)

        def denoise(
            r: NDArray, t: FloatArray, state: State, iteration: int
        ) -> tuple[NDArray, ...]:
            means, variances = mixture_denoiser(r, t, state, iteration)
            return sparse_denoiser(means, variances, state, iteration)

        return denoise

    @property
    def _coordinates(self) -> CoordinateTransform:
        return self.mixture_.coordinates

    @property
    def _is_sparse(self) -> bool:
        return self.amplitudes_ is not None
