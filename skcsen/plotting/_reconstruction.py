"""Display of signals and their reconstructions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skcsen._base.arrays import is_complex
from skcsen._base.types import Shape
from skcsen._base.validation import convert_to_numeric
from skcsen.metrics import reconstruction_snr
from skcsen.plotting._base import BaseDisplay, reshape_to_grid, tile_images

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ReconstructionDisplay(BaseDisplay):
    """Signals and their reconstructions, labelled with each method's mean SNR.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, n_features) or (n_samples, height, width)
        The true signals. Complex signals are plotted as magnitudes.
    y_pred : array-like or dict of array-like
        The reconstructions, or a dict that maps method names to them.
    grid_shape : tuple of int, default=None
        The layout of flattened rows. With a 1-D layout, the rows are concatenated.

    Examples
    --------
    >>> list(ReconstructionDisplay([[10, 0]], {"OMP": [[9, 0]]}).estimates)
    ['OMP']
    """

    def __init__(
        self,
        y_true: ArrayLike,
        y_pred: ArrayLike | Mapping[str, ArrayLike],
        *,
        grid_shape: Shape | None = None,
    ) -> None:
        self.truth = reshape_to_grid(y_true, "y_true", grid_shape)
        rows_by_name = y_pred if isinstance(y_pred, Mapping) else {"recovered": y_pred}
        self.estimates = {
            name: reshape_to_grid(rows, "y_pred", self.truth.shape[1:])
            for name, rows in rows_by_name.items()
        }

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator | Mapping[str, BaseEstimator],
        X: ArrayLike,
        y: ArrayLike,
        *,
        grid_shape: Shape | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot the reconstructions of one or more solvers.

        Parameters
        ----------
        estimator : estimator or dict of estimators
            A fitted solver, or a dict that maps names to them.
        X, y : array-like
            The measurements and true signals of a small number of samples. Snapshots are
            plotted as consecutive rows.
        grid_shape : tuple of int, default=None
            The layout of the features. ``None`` uses the shape of a row of ``y``.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        if not isinstance(estimator, Mapping):
            estimator = {type(estimator).__name__: estimator}
        estimates = {name: solver.predict(X) for name, solver in estimator.items()}
        if np.ndim(X) == 3:  # merge the sample axis and the snapshot axis
            y = np.concatenate(list(convert_to_numeric(y, "y")))
            estimates = {
                name: np.concatenate(snapshots) for name, snapshots in estimates.items()
            }
        return cls(y, estimates, grid_shape=grid_shape).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Plot on ``ax``, or on a new figure if it is ``None``."""
        labels = ["true"] + [
            f"{name}\n{reconstruction_snr(self.truth, rows):.1f} dB"
            for name, rows in self.estimates.items()
        ]
        # `signals` has shape (n_labels, n_samples, *grid_shape); index 0 is `self.truth`.
        signals = np.stack([self.truth, *self.estimates.values()])
        if is_complex(signals):
            signals = np.abs(signals)
        n_labels = len(labels)
        min_value = signals[0].min()
        max_value = signals[0].max()
        if signals.ndim == 3:
            ax = self._initialize_axes(ax, figsize=(8, 1.1 * n_labels + 0.5))
            offsets = -1.2 * ((max_value - min_value) or 1) * np.arange(n_labels)
            for index, (rows, offset) in enumerate(zip(signals, offsets, strict=True)):
                color = f"C{index - 1}" if index else "k"
                ax.plot(rows.ravel() + offset, color=color, lw=0.9)
            tick_positions = offsets + signals[0].mean()
            ax.set(xlabel="feature")
        else:
            _, n_samples, height, width = signals.shape
            mosaic = tile_images(signals.reshape(-1, height, width), n_columns=n_samples)
            figure_height = min(8, 0.2 + 7 * len(mosaic) / mosaic.shape[1])
            ax = self._initialize_axes(ax, figsize=(8, figure_height))
            ax.imshow(
                mosaic, cmap="gray", vmin=min_value, vmax=max_value, interpolation="nearest"
            )
            tick_positions = (np.arange(n_labels) + 0.5) * (height + 1) - 1
            ax.set(xticks=[], frame_on=False)
        ax.set_yticks(tick_positions, labels)
        ax.tick_params(axis="y", length=0)
        return self
