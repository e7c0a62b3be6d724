"""Display of the samples and the filters of a support prior."""

from typing import TYPE_CHECKING, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skcsen._base.fitting import Seed
from skcsen._base.types import Shape
from skcsen._base.validation import check_integer_range, check_option
from skcsen.plotting._base import BaseRowsDisplay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PriorDisplay(BaseRowsDisplay):
    """The samples or the filters of a support prior.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_atoms) or (n_rows, height, width)
        Masks or filter weights.
    grid_shape : tuple of int, default=None
        The layout of flattened rows. With a 1-D layout, each row is one row of the image.
    """

    _xlabel = "atom"

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        kind: str = "samples",
        *,
        n_rows: int = 24,
        grid_shape: Shape | None = None,
        random_state: Seed = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Plot samples from a prior, or its filters with the largest norms.

        Parameters
        ----------
        estimator : estimator
            A fitted support prior.
        kind : {"samples", "filters"}, default="samples"
            Depending on the prior, the filters are the weights of the first hidden layer's
            units, each atom's pairwise couplings, or the marginal probabilities.
        n_rows : int, default=24
            The number of samples or filters to plot.
        grid_shape : tuple of int, default=None
            The layout of the atoms. ``None`` is 1-D.
        random_state : int, RandomState, Generator or None, default=None
            The seed of the samples.
        ax : matplotlib Axes, default=None
            The axes to plot on. ``None`` creates a new figure.
        """
        check_is_fitted(estimator)
        check_option(kind, "kind", ("samples", "filters"))
        check_integer_range(n_rows, "n_rows")
        if kind == "samples":
            rows = estimator.sample(n_rows, random_state)
        else:
            weights = next(
                getattr(estimator, name)
                for name in ("components_", "couplings_", "marginals_")
                if hasattr(estimator, name)
            )
            filters = np.atleast_2d(weights[0] if isinstance(weights, list) else weights)
            rows = filters[np.argsort(-np.linalg.norm(filters, axis=1))[:n_rows]]
        return cls(rows, grid_shape=grid_shape).plot(ax)
