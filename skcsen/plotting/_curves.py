"""Displays of phase transitions and of training histories."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skcsen.metrics import phase_transition
from skcsen.plotting._base import BaseDisplay, get_last_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PhaseTransitionDisplay(BaseDisplay):
    """The sparsity at which a solver's success rate is 0.5, against the measurement rate.

    Parameters
    ----------
    result : Bunch
        The return value of :func:`skcsen.metrics.phase_transition`.
    name : str, default=None
        The legend label of the curve.
    """

    def __init__(self, result: Bunch, *, name: str | None = None) -> None:
        self.result = result
        self.name = name

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        rates: ArrayLike,
        sparsities: ArrayLike,
        *,
        name: str | None = None,
        shade: bool = False,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> Self:
        """Measure and plot the phase transition of a solver.

        Parameters
        ----------
        estimator : estimator
            A solver, which need not be fitted.
        rates, sparsities : array-like
            The grid, as in :func:`skcsen.metrics.phase_transition`.
        name : str, default=None
            The legend label of the curve. ``None`` uses the solver's class name.
        shade : bool, default=False
            Whether to shade each grid cell by its success rate.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        **options : dict
            Keyword arguments of :func:`skcsen.metrics.phase_transition`.
        """
        result = phase_transition(estimator, rates, sparsities, **options)
        return cls(result, name=name or type(estimator).__name__).plot(ax, shade=shade)

    def plot(self, ax: "Axes | None" = None, *, shade: bool = False) -> Self:
        """Plot on ``ax`` or on a new figure. ``shade`` adds each cell's success rate."""
        ax = self._initialize_axes(ax)
        result = self.result
        if shade:
            mesh = ax.pcolormesh(
                result.rates,
                result.sparsities,
                result.success.T,
                cmap="Greys",
                vmin=0,
                vmax=1,
                alpha=0.4,
            )
            self.figure_.colorbar(mesh, ax=ax, label="success rate")
        (self.line_,) = ax.plot(result.rates, result.transition, "o-", label=self.name)
        ax.set(xlabel="measurements per feature", ylabel="non-zeros per feature")
        if self.name:
            ax.legend()
        return self


class TrainingHistoryDisplay(BaseDisplay):
    """The training loss and validation loss of a network after each epoch.

    Parameters
    ----------
    history : dict of array-like
        An estimator's ``history_``.
    best_epoch : int, default=None
        The selected epoch, which is marked by a vertical line.
    """

    def __init__(
        self, history: Mapping[str, NDArray | list[float]], *, best_epoch: int | None = None
    ) -> None:
        self.history = history
        self.best_epoch = best_epoch

    @classmethod
    def from_estimator(cls, estimator: BaseEstimator, *, ax: "Axes | None" = None) -> Self:
        """Plot the training history of a network.

        Parameters
        ----------
        estimator : estimator
            A fitted CSEN or LAMP estimator, or a pipeline that ends in one.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        last_step = get_last_step(estimator)
        check_is_fitted(last_step)
        if not hasattr(last_step, "history_"):
            raise TypeError(
                f"estimator must have a history_ attribute; got {type(last_step).__name__}"
                ", which is not trained by epochs."
            )
        best_epoch = getattr(last_step, "best_epoch_", None)
        return cls(last_step.history_, best_epoch=best_epoch).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Plot on ``ax``, or on a new figure if it is ``None``."""
        ax = self._initialize_axes(ax)
        for key, label in [("loss", "training"), ("val_loss", "validation")]:
            losses = self.history[key]
            if len(losses):
                ax.plot(np.arange(1, len(losses) + 1), losses, ".-", label=label)
        if self.best_epoch is not None:
            ax.axvline(self.best_epoch, color="grey", linestyle=":", label="best epoch")
        ax.set(xlabel="epoch", ylabel="loss")
        ax.locator_params(axis="x", integer=True)
        ax.legend()
        return self
