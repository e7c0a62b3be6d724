"""Closed-form recovery under a Gaussian mixture prior over signals."""

from collections.abc import Collection
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.fitting import Seed, make_rng
from skcsen._base.rows import BatchSolver
from skcsen._base.saving import define_estimator
from skcsen._base.types import IntArray, MatrixLike
from skcsen._base.validation import check_integer_range, check_optional_parameters
from skcsen._mixture.learning import MixtureLearner
from skcsen.recovery._base import BaseRecovery, Prediction
from skcsen.recovery._safeguard import SafeguardMixin

#: With ``n_components=None``, the maximum multiplications per row for computing the
#: components' responsibilities, chosen for a throughput of thousands of rows per second.
MAX_COST = 2.6e6


@define_estimator
class MixtureRecovery(SafeguardMixin, BaseRecovery):
    """Recover signals as their posterior mean under a learned Gaussian mixture.

    With ``A`` the sensing matrix, of shape (n_measurements, n_features), and ``s`` the
    noise variance, the posterior mean of the signal given its measurements ``x``, under a
    component with mean ``u`` and covariance ``S``, is::

        u + S @ A.T @ inv(A @ S @ A.T + s * I) @ (x - A @ u)

    These estimates are averaged, weighted by the components' posterior probabilities given
    ``x``. Signals need not be sparse, and there is no iteration.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` learns the covariances from the training pairs.
    n_components : int, default=None
        The number of components. ``None`` selects up to 128 clusters on a validation set,
        and adds two coarser clusterings. Above about 100 measurements the limit is lower,
        for speed. Clusters of fewer than four distinct signals are merged, so
        ``n_components_`` may be less than ``n_components``.
    rank : int, default=None
        The rank of each component's own covariance, which is added to a shared one.
        ``None`` is full rank, unless few components would then fit in memory.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        It is used only with a ``sensing_matrix``. ``None`` infers it for each row.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the clustering and the validation split.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    n_components_ : int
        The number of components of the fitted mixture.
    rank_ : int
        The rank of each component's own covariance. A complex measurement counts as two.

    References
    ----------
    Yu and Sapiro (2011), "Statistical compressed sensing of Gaussian mixture models".

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import CompressiveSensor, MixtureRecovery
    >>> y = np.random.default_rng(0).normal(size=(500, 64)).cumsum(axis=1)  # smooth
    >>> sensor = CompressiveSensor(measurement_rate=0.25, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> solver = MixtureRecovery(sensor.components_, random_state=0).fit(X[:400], y[:400])
    >>> solver.score(X[400:], y[400:]) > 0.95
    True
    >>> signals, deviations = solver.predict(X[400:], return_std=True)
    """

    sensing_matrix: MatrixLike | None = None
    _: KW_ONLY
    n_components: int | None = None
    rank: int | None = None
    noise_variance: float | ArrayLike | None = None
    random_state: Seed = None
    verbose: bool | None = None

    _needs_signals = True

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        assert y is not None  # guaranteed by _needs_signals=True
        assert groups is not None
        check_optional_parameters(self, check_integer_range, "rank")
        matrix = self.sensing_matrix_
        rng = make_rng(self.random_state)
        noise_model = None if matrix is None else self.noise_
        learner = MixtureLearner(X, y, groups, matrix, noise_model, rng, self.rank)
        learner.search(self.n_components, self.verbose, MAX_COST)
        self.mixture_ = learner.make_decoder(learner.rows)
        self.trust_ = None
        self.mixture_.inflation = learner.estimate_inflation()
        self.n_components_, self.rank_, _ = self.mixture_.regressions.loadings.shape
        if matrix is None:
            return
        self._learn_trust(X, y, groups)
        if learner.validation_decoder:
            batch_solver = learner.validation_decoder.make_batch_solver(True)
            self._calibrate(
                batch_solver, self.noise_.variance, X, y, learner.validation_indices
            )
        elif self.n_components is None:
            self._distrust()

    def predict(self, X: ArrayLike, return_std: bool = False) -> Prediction:
        """Return the signals' posterior means, (n_samples, n_features).

        With ``return_std``, also return their standard deviations, in the same shape.
        """
        return self._predict_signals(self._make_batch(X), return_std)

    def transform(self, X: ArrayLike) -> NDArray:
        """Return the recovered signals, (n_samples, n_features), as a pipeline step."""
        return self._compute_outputs(self._make_batch(X), ["signals"]).signals

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        batch_solver = self.mixture_.make_batch_solver("variances" in outputs)
        return self._guarded(batch_solver, outputs, self.noise_.variance)

    @property
    def _supports_complex(self) -> bool:
        return self.mixture_.inputs.is_split

    @property
    def _n_features_out(self) -> int:
        decoder = self.mixture_
        n_real_outputs = (decoder.shared or decoder.regressions).means_y.shape[1]
        return n_real_outputs // (1 + decoder.outputs.is_split)
