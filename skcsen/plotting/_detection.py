"""Display of detection error trade-off curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.snapshots import compute_snapshot_rms
from skcsen.metrics import detection_curve, equal_error_rate
from skcsen.plotting._base import BaseDisplay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class DetectionCurveDisplay(BaseDisplay):
    """The miss rate against the false alarm rate, labelled with the equal error rate.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, n_atoms)
        The true supports, or signals with a snapshot axis.
    y_score : array-like of shape (n_samples, n_atoms), or dict of array-like
        Probabilities or powers, or a dict that maps detector names to them.

    Attributes
    ----------
    equal_error_rates : dict of float
        The equal error rate for each detector name.

    Examples
    --------
    >>> DetectionCurveDisplay([[1, 0]], {"SBL": [[0.8, 0.1]]}).equal_error_rates
    {'SBL': 0.0}
    """

    def __init__(
        self, y_true: ArrayLike, y_score: ArrayLike | Mapping[str, ArrayLike]
    ) -> None:
        scores_by_name = y_score if isinstance(y_score, Mapping) else {"detector": y_score}
        self.curves = {
            name: detection_curve(y_true, scores)[:2]
            for name, scores in scores_by_name.items()
        }
        self.equal_error_rates = {
            name: equal_error_rate(y_true, scores)
            for name, scores in scores_by_name.items()
        }

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator | Mapping[str, BaseEstimator],
        X: ArrayLike,
        y: ArrayLike,
        *,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot the detection curve of each estimator.

        Parameters
        ----------
        estimator : estimator or dict of estimators
            A fitted estimator, or a dict that maps names to them. Atoms are ranked by
            ``predict_proba`` if it is available, and otherwise by coefficient magnitude.
        X, y : array-like
            The measurements, and the corresponding signals or masks.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        if not isinstance(estimator, Mapping):
            estimator = {type(estimator).__name__: estimator}
        scores_by_name = {
            name: _compute_detection_scores(detector, X)
            for name, detector in estimator.items()
        }
        return cls(y, scores_by_name).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Plot on ``ax``, or on a new figure if it is ``None``."""
        ax = self._initialize_axes(ax, figsize=(5.5, 4.5))
        for name, (false_alarm_rates, miss_rates) in self.curves.items():
            # Omit the last point, (1, 0), whose line segment is distorted on log axes.
            label = f"{name}: {self.equal_error_rates[name]:.3g}"
            ax.plot(false_alarm_rates[:-1], miss_rates[:-1], label=label)
        all_rates = np.concatenate(
            [rates for curve in self.curves.values() for rates in curve]
        )
        min_rate = max(1e-4, min(0.1, float(all_rates[all_rates > 0].min())))
        limits = (min_rate, 1)
        ax.plot(limits, limits, ":", color="grey", lw=0.8)
        ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
        ax.set(xlabel="false alarms", ylabel="misses")
        ax.legend(title="equal-error rate")
        return self


def _compute_detection_scores(estimator: BaseEstimator, X: ArrayLike) -> NDArray:
    """Return probabilities or coefficient magnitudes, of shape (n_samples, n_atoms)."""
    if hasattr(estimator, "predict_proba"):
        return compute_snapshot_rms(estimator.predict_proba(X))
    return compute_snapshot_rms(np.abs(estimator.transform(X)))
