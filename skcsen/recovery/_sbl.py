"""Sparse Bayesian learning (SBL)."""

from collections.abc import Collection
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.rows import BatchSolver, SolverResult
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray, IntArray, MatrixLike
from skcsen._solvers.snapshots.batch import SnapshotBatch, make_snapshot_solver
from skcsen._solvers.snapshots.covariance import CovarianceFit
from skcsen.recovery._base import BaseRecovery, Prediction
from skcsen.recovery._safeguard import ScaleFreeMixin


@define_estimator
class SBLRecovery(ScaleFreeMixin, BaseRecovery):
    """Recover signals by sparse Bayesian learning, which has no hyperparameter to tune.

    With ``A`` the effective matrix, of shape (n_measurements, n_atoms), it finds for each
    row ``x`` the atom powers ``g`` that maximise the marginal likelihood::

        log Normal(x; 0, A @ diag(g) @ A.T + noise_variance * I)

    Most powers are zero. The posterior given these powers is overconfident, so a Markov
    chain then samples supports and noise variances, and the result is averaged over the
    samples. It is suitable for any matrix, including coherent and ill-conditioned ones, and
    for amplitudes of any scale. A row that is not sparse is solved by ridge regression.

    Given :doc:`snapshots </radio>`, the sum of the log-likelihoods is maximised by
    coordinate descent. That needs only the sample covariance, so the cost stops increasing
    once the snapshots outnumber the measurements. There is then no Markov chain: codes are
    the posterior mean given the optimal powers, and each atom's probability is computed
    from its marginal likelihood given the other atoms' powers.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        The atoms, or an estimator that learns them, as in :class:`OMPRecovery`.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        ``None`` infers it for each row.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    n_jobs : int, default=None
        The number of threads; -1 uses all processors. See :doc:`/conventions`.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    sensing_matrix_ : ndarray of shape (n_measurements, n_features) or None
        The sensing matrix, given or estimated.
    dictionary_ : ndarray of shape (n_atoms, n_features) or None
        The dictionary, given or learned.

    References
    ----------
    Tipping (2001), "Sparse Bayesian learning and the relevance vector machine". For
    snapshots: Wipf and Rao (2007), and Haghighatshoar, Jung and Caire (2018).

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import SBLRecovery
    >>> blur = np.exp(-0.5 * ((np.arange(64)[:, None] - np.arange(64)) / 3) ** 2)
    >>> X = [2 * blur[20] - blur[24]]
    >>> solver = SBLRecovery(blur).fit(X)
    >>> np.flatnonzero(solver.predict_proba(X) > 0.99)
    array([20, 24])
    >>> signals, deviations = solver.predict(X, return_std=True)
    >>> signals[0, [20, 24]].round(3)
    array([ 2., -1.])
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    noise_variance: float | ArrayLike | None = None
    real: bool = False
    n_jobs: int | None = None
    verbose: bool | None = None

    _supports_snapshots = True
    _learns_from_rows = True
    _has_posterior = True

    def predict(self, X: ArrayLike, return_std: bool = False) -> Prediction:
        """Return the recovered signals, (n_samples, n_features).

        With ``return_std``, also return error bars. As in :meth:`VAMPRecovery.predict`,
        ``signals ± 1.645 * deviations`` has a nominal coverage of 90%.
        """
        return self._predict_signals(self._make_batch(X), return_std)

    def predict_power(self, X: ArrayLike) -> FloatArray:
        """Return each atom's maximum-likelihood power, (n_samples, n_atoms).

        A power is the variance of the atom's coefficient in one snapshot, and most are
        zero. Over a grid of directions or frequencies, the powers are a spectrum that
        :func:`spectrum_peaks` accepts.
        """
        return self._compute_outputs(self._make_batch(X), ["powers"]).powers

    def _uses_snapshot_solver(self, outputs: Collection[str]) -> bool:
        return "powers" in outputs or not hasattr(self, "habits_")

    def _make_snapshot_solver(
        self, dtype: np.dtype, outputs: Collection[str], n_snapshots: int
    ) -> BatchSolver:
        covariance_fit = CovarianceFit.from_model(self.sensing_, self.noise_)

        def solve_snapshots(snapshots: SnapshotBatch, _: NDArray | None) -> SolverResult:
            if set(outputs) <= {"powers", "converged"}:
                return SolverResult(powers=covariance_fit.fit(snapshots)[0])
            return covariance_fit.compute_posterior(snapshots)[0]

        return make_snapshot_solver(
            self.sensing_,
            solve=solve_snapshots,
            outputs=outputs,
            n_snapshots=n_snapshots,
            n_steps=10,
        )

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        self._learn_habits(X, y, groups)

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        return self._scale_free.make_batch_solver(outputs)
