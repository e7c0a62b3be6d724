"""Discover and fit the public estimators, so that new ones are tested automatically."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

import skcsen

PUBLIC_OBJECTS = [getattr(skcsen, name) for name in skcsen.__all__ if name != "Pipeline"]
ESTIMATORS = [
    c for c in PUBLIC_OBJECTS if inspect.isclass(c) and issubclass(c, BaseEstimator)
]


def has_attributes(*names):
    """Return a predicate that tests whether an estimator has all attributes in `names`."""
    return lambda estimator: all(hasattr(estimator, name) for name in names)


def requires_signals(estimator):
    is_composite = hasattr(estimator, "steps") or hasattr(estimator, "sensing_matrix")
    return is_composite or get_tags(estimator).target_tags.required


def parametrize_estimators(*conditions, name="cls"):
    """Parametrize a test over the estimator classes that satisfy all `conditions`."""
    classes = [
        cls for cls in ESTIMATORS if all(condition(cls()) for condition in conditions)
    ]
    assert classes
    return pytest.mark.parametrize(name, classes)


def make_estimator(cls, A=None, **overrides):
    """Return a seeded `cls` with few iterations and `sensing_matrix=A`, if supported."""
    estimator = cls()
    defaults = {"random_state": 0, "sensing_matrix": A, "n_layers": 2, "n_passes": 10}
    if hasattr(estimator, "learning_rate"):
        defaults["max_iter"] = 2
    if cls is skcsen.PlugAndPlayRecovery:
        defaults["max_iter"] = 5
    if hasattr(estimator, "estimator"):
        defaults["estimator"] = make_estimator(skcsen.CSENSupportEstimator)
    supported_defaults = {k: v for k, v in defaults.items() if k in estimator.get_params()}
    return estimator.set_params(**supported_defaults | overrides)


def get_fit_arguments(estimator, X, y):
    """Return the positional arguments of `fit`, given measurements `X` and signals `y`."""
    if is_classifier(estimator):
        return X, np.arange(len(y) if hasattr(y, "append") else y.shape[0]) % 3
    return (X, y) if requires_signals(estimator) else (y,)


def compute_output(estimator, rows):
    """Return the estimator's main output; for a solver, its signals and codes stacked."""
    if has_attributes("predict_support")(estimator):
        return np.hstack([estimator.predict(rows), estimator.transform(rows)])
    if has_attributes("denoise")(estimator):
        check_is_fitted(estimator)
        if get_tags(estimator).requires_fit:
            return estimator.denoise(rows, 0.1 * estimator._coordinates.scale**2)[0]
        values = np.array(rows.toarray() if sparse.issparse(rows) else rows, complex)
        peaks = np.abs(values).reshape(len(values), -1).max(axis=1, keepdims=True)
        noise_variance = np.where(peaks > 0, peaks / 8, 1) ** 2
        return estimator.denoise(rows, noise_variance)[0]
    method_names = ("transform", "predict_proba", "predict", "score_samples")
    method_name = next(name for name in method_names if hasattr(estimator, name))
    return getattr(estimator, method_name)(rows)


def fit_and_compute_output(estimator, X, y):
    data = get_fit_arguments(estimator, X, y)
    return compute_output(estimator.fit(*data), data[0])
