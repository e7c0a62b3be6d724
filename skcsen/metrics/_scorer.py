"""Scorers for model selection, where greater is better."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from skcsen._base.validation import check_sample_weight
from skcsen._base.wrappers import predict_support_masks
from skcsen.metrics._rows import Score


@dataclass(eq=False)
class Scorer:
    """A ``scoring`` callable that returns the weighted mean of a per-row ``metric``."""

    metric: Callable[..., Score]
    sign: int = 1
    #: If true, ``metric`` receives the predicted support masks; if false, the output of
    #: ``predict``, which can be dense.
    takes_supports: bool = True
    #: The metadata request for ``sample_weight``; see ``set_score_request``.
    weight_request: bool | str | None = True
    #: The per-row value of ``metric`` is clipped to ``[-limit, limit]``.
    limit: float = np.inf

    def __call__(
        self,
        estimator: BaseEstimator,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Return the mean of ``metric`` times ``sign``, so that greater is better."""
        if self.takes_supports:
            y_pred = predict_support_masks(estimator, X)
        else:
            y_pred = estimator.predict(X)
        scores = np.asarray(self.metric(y, y_pred, average=False))
        scores = np.clip(scores, -self.limit, self.limit)
        weights = check_sample_weight(sample_weight, len(scores))
        is_valid = ~np.isnan(scores)  # the score of a fully masked row is NaN
        if not weights[is_valid].any():
            raise ValueError(
                "sample_weight must be positive for at least one row of y that is not "
                f"fully masked; got 0 for all {is_valid.sum()} such rows."
            )
        return self.sign * float(np.average(scores[is_valid], weights=weights[is_valid]))

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether metadata routing passes ``sample_weight``, or set its alias."""
        self.weight_request = sample_weight
        return self

    def _accept_sample_weight(self) -> bool:
        # If metadata routing is disabled, a scikit-learn multi-metric search calls
        # `_accept_sample_weight` on each scorer.
        return True

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata request for ``sample_weight``."""
        request = MetadataRequest(owner="Scorer")
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request
