"""Display of estimated supports, compared with the true supports."""

from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skcsen._base.snapshots import match_estimate_shape
from skcsen._base.types import Shape
from skcsen._base.validation import convert_to_numeric
from skcsen._base.wrappers import predict_support_masks
from skcsen.plotting._base import BaseDisplay, get_last_step, reshape_to_grid, tile_images

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Legend labels and colour-blind-safe colours, ordered by ``2 * is_active + is_predicted``.
OUTCOME_COLORS = {
    "": "#f2f2f2",
    "false alarm": "#d55e00",
    "miss": "#56b4e9",
    "hit": "#222222",
}


class SupportDisplay(BaseDisplay):
    """Support maps that show hits (true positives), misses and false alarms.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples, n_atoms) or (n_samples, height, width)
        True and estimated supports: non-zero means active. ``y_true`` may also be signals
        with a snapshot axis.
    grid_shape : tuple of int, default=None
        The layout of flattened rows. With a 1-D layout, each row is one row of the image.

    Attributes
    ----------
    outcomes : ndarray
        0 for a true negative, 1 for a false alarm, 2 for a miss and 3 for a hit.

    Examples
    --------
    >>> SupportDisplay([[1, 1, 0, 0]], [[1, 0, 1, 0]]).outcomes
    array([[3, 2, 1, 0]])
    """

    def __init__(
        self, y_true: ArrayLike, y_pred: ArrayLike, *, grid_shape: Shape | None = None
    ) -> None:
        reference = match_estimate_shape(
            convert_to_numeric(y_true, "y_true"), convert_to_numeric(y_pred, "y_pred")
        )
        is_active = reshape_to_grid(reference, "y_true", grid_shape) != 0
        is_predicted = reshape_to_grid(y_pred, "y_pred", is_active.shape[1:]) != 0
        self.outcomes = 2 * is_active + is_predicted

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: ArrayLike,
        y: ArrayLike,
        *,
        grid_shape: Shape | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot the supports that an estimator predicts.

        Parameters
        ----------
        estimator : estimator
            A fitted support estimator, sparse solver or pipeline.
        X, y : array-like
            The measurements, and the true signals or masks, of a small number of samples.
        grid_shape : tuple of int, default=None
            The layout of the atoms. ``None`` uses the shape of the images in ``y``, or the
            estimator's ``grid_shape_`` if ``y`` is 2-D.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        if grid_shape is None and np.ndim(y) == 2:
            grid_shape = getattr(get_last_step(estimator), "grid_shape_", None)
        return cls(y, predict_support_masks(estimator, X), grid_shape=grid_shape).plot(ax)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Plot on ``ax``, or on a new figure if it is ``None``."""
        from matplotlib.colors import ListedColormap
        from matplotlib.patches import Patch

        is_1d = self.outcomes.ndim == 2
        if is_1d:
            image = self.outcomes
            figure_height = 3.5
        else:
            image = tile_images(self.outcomes, min(8, len(self.outcomes)))
            figure_height = 0.6 + 8 * len(image) / image.shape[1]
        ax = self._initialize_axes(ax, figsize=(8, figure_height))
        self.image_ = ax.imshow(
            image,
            cmap=ListedColormap(list(OUTCOME_COLORS.values())),
            vmin=-0.5,
            vmax=3.5,
            aspect="auto" if is_1d else "equal",
            interpolation="nearest",
        )
        if is_1d:
            ax.set(xlabel="atom", ylabel="row")
        else:
            ax.set_axis_off()
        handles = [
            Patch(color=color, label=label)
            for label, color in OUTCOME_COLORS.items()
            if label
        ]
        ax.legend(
            handles=handles[::-1], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
        )
        return self
