"""Access the estimators inside pipelines, searches and frozen estimators."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator


def unwrap_frozen_estimator(estimator: BaseEstimator) -> BaseEstimator:
    """Return the estimator inside a ``FrozenEstimator``, and any other unchanged."""
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def list_fitted_steps(estimator: BaseEstimator) -> list[BaseEstimator]:
    """Return the innermost fitted estimators, in the order in which they are applied."""
    if isinstance(estimator, FrozenEstimator):
        return list_fitted_steps(estimator.estimator)
    if hasattr(estimator, "best_estimator_"):
        return list_fitted_steps(estimator.best_estimator_)
    if not hasattr(estimator, "steps"):
        return [estimator]
    steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
    return [inner for step in steps for inner in list_fitted_steps(step)]


def predict_support_masks(estimator: BaseEstimator, X: ArrayLike) -> NDArray:
    """Return the supports predicted by a solver or support estimator, wrapped or not."""
    *transformers, final_step = list_fitted_steps(estimator)
    for step in transformers:
        X = step.transform(X)
    # If `dictionary` is set, predict_support returns the coefficient support, not the
    # signal support.
    has_dictionary = getattr(final_step, "dictionary", None) is not None
    if hasattr(final_step, "predict_support") and not has_dictionary:
        return final_step.predict_support(X)
    return np.asarray(final_step.predict(X)) != 0
