"""Base classes of the displays, and functions that arrange rows as image tiles."""

import math
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.types import Shape
from skcsen._base.validation import check_grid, convert_to_numeric
from skcsen._base.wrappers import list_fitted_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BaseDisplay:
    """A plot that stores its axes in ``ax_`` and its figure in ``figure_``."""

    def _initialize_axes(
        self, ax: "Axes | None", figsize: tuple[float, float] = (6, 3.6)
    ) -> "Axes":
        """Store and return ``ax``, or the axes of a new figure if ``ax`` is ``None``."""
        if ax is None:
            import matplotlib.pyplot as plt

            _, ax = plt.subplots(figsize=figsize, layout="constrained")
        self.ax_ = ax
        self.figure_ = ax.figure
        return ax


class BaseRowsDisplay(BaseDisplay):
    """Plots rows on a 2-D grid as tiles, and rows on a 1-D grid as rows of one image."""

    _xlabel: str

    def __init__(self, rows: ArrayLike, *, grid_shape: Shape | None = None) -> None:
        self.rows = reshape_to_grid(rows, "rows", grid_shape)

    def plot(self, ax: "Axes | None" = None) -> Self:
        """Plot on ``ax``, or on a new figure if it is ``None``."""
        rows = self.rows
        ax = self._initialize_axes(ax)
        is_1d = rows.ndim == 2
        is_signed = rows.min() < 0
        peak = np.abs(rows).max() or 1
        self.image_ = ax.imshow(
            rows if is_1d else tile_images(rows, min(8, len(rows))),
            cmap="RdBu_r" if is_signed else "gray_r",
            vmin=-peak if is_signed else -0.05 * peak,
            vmax=peak,
            aspect="auto" if is_1d else "equal",
            interpolation="nearest",
        )
        if is_1d:
            ax.set(xlabel=self._xlabel, yticks=[])
        else:
            ax.set_axis_off()
        return self


def reshape_to_grid(rows: ArrayLike, name: str, grid_shape: Shape | None = None) -> NDArray:
    """Return ``rows`` as (n_rows, length) or (n_rows, height, width). 1-D is one row."""
    values = np.atleast_2d(convert_to_numeric(rows, name))
    if grid_shape is None:
        grid_shape = values.shape[1:]
    return values.reshape(len(values), *check_grid(grid_shape, values[0].size))


def tile_images(images: NDArray, n_columns: int) -> np.ma.MaskedArray:
    """Return a mosaic of ``images`` in ``n_columns``, separated by one masked pixel."""
    n_images, height, width = images.shape
    n_rows = math.ceil(n_images / n_columns)
    tiles = np.full((n_rows * n_columns, height + 1, width + 1), np.nan)
    tiles[:n_images, :height, :width] = images
    mosaic = tiles.reshape(n_rows, n_columns, height + 1, width + 1).swapaxes(1, 2)
    return np.ma.masked_invalid(mosaic.reshape(n_rows * (height + 1), -1)[:-1, :-1])


def get_last_step(estimator: BaseEstimator) -> BaseEstimator:
    """Return the last step of a pipeline, unwrapped from any fitted meta-estimator."""
    step = list_fitted_steps(estimator)[-1]
    return get_last_step(step.estimator_) if hasattr(step, "estimator_") else step
