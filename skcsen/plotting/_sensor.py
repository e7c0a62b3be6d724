"""Display of the rows of a sensing matrix."""

from typing import TYPE_CHECKING, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skcsen._base.types import Shape
from skcsen._base.validation import check_integer_range
from skcsen.operators._adapter import convert_to_operator
from skcsen.plotting._base import BaseRowsDisplay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SensorDisplay(BaseRowsDisplay):
    """The rows of a sensing matrix, or the locations of point sensors.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_features) or (n_rows, height, width)
        The measurement patterns.
    grid_shape : tuple of int, default=None
        The layout of flattened rows. With a 1-D layout, each row is one row of the image.
    """

    _xlabel = "feature"

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        n_rows: int = 24,
        grid_shape: Shape | None = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot evenly spaced rows of a sensor's matrix, each normalised by its peak.

        Point sensors are plotted in one image, in which higher-ranked sensors are darker.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skcsen.LearnedSensor` or :class:`~skcsen.CompressiveSensor`.
        n_rows : int, default=24
            The number of rows to plot.
        grid_shape : tuple of int, default=None
            The layout of a row. ``None`` uses the ``block_shape_`` of a learned sensor, and
            is otherwise 1-D.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        check_is_fitted(estimator)
        check_integer_range(n_rows, "n_rows")
        operator = convert_to_operator(estimator.components_)
        n_measurements = operator.shape[0]
        if hasattr(estimator, "indices_"):
            weights = np.linspace(1, 0.3, n_measurements)[None]
        else:
            row_count = min(n_rows, n_measurements)
            row_indices = np.linspace(0, n_measurements - 1, row_count).round()
            weights = 1.0 * (row_indices[:, None] == np.arange(n_measurements))
        rows = operator.apply_adjoint(weights).real
        if grid_shape is None:
            grid_shape = getattr(estimator, "block_shape_", None)
        peaks = np.abs(rows).max(axis=1, keepdims=True)
        return cls(rows / peaks, grid_shape=grid_shape).plot(ax)
