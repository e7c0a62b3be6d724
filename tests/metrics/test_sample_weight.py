"""Scores and scorers validate ``sample_weight``, and depend only on its ratios."""

from functools import partial

import numpy as np
import pytest
from discovery import (
    get_fit_arguments,
    has_attributes,
    make_estimator,
    parametrize_estimators,
)

from skcsen import OMPRecovery, metrics
from skcsen.datasets import make_sparse_signals

SCORER_NAMES = [name for name in metrics.__all__ if name.endswith("_scorer")]


@pytest.fixture(scope="module")
def data():
    y = make_sparse_signals(30, 16, n_nonzero_coefs=3, random_state=0)
    A = np.random.default_rng(0).normal(size=(6, 16))
    return A, y @ A.T, y


def check_weighted_score(score, X, y):
    for weights, message in [
        (
            np.r_[1, -0.5, np.ones(28)],
            "sample_weight must be non-negative.*-0.5 at index 1",
        ),
        (np.zeros(30), "sample_weight must have at least one positive value"),
        (np.r_[np.nan, np.ones(29)], "sample_weight contains NaN"),
        (np.r_[np.inf, np.ones(29)], "sample_weight contains infinity"),
        (2.0, r"sample_weight must have shape \(30,\); got \(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            score(X, y, sample_weight=weights)
    counts = np.arange(30) % 4
    expected = score(X.repeat(counts, axis=0), y.repeat(counts, axis=0))
    for scale in [1, 1e-320, 5e307]:
        assert score(X, y, sample_weight=scale * counts) == pytest.approx(
            expected, rel=1e-3
        )


@pytest.mark.broad
@parametrize_estimators(has_attributes("score", "predict"))
def test_score_validates_and_applies_weights(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    X, y = get_fit_arguments(estimator, X, y)
    check_weighted_score(estimator.fit(X, y).score, X, y)


@pytest.mark.parametrize("name", SCORER_NAMES)
def test_scorer_validates_and_applies_weights(name, data):
    A, X, y = data
    check_weighted_score(partial(getattr(metrics, name), OMPRecovery(A).fit(X)), X, y)


def test_scorer_rejects_weights_only_on_masked_rows(data):
    A, X, y = data
    y = np.ma.array(y)
    y[0] = np.ma.masked
    with pytest.raises(
        ValueError, match=r"sample_weight must be positive.*not fully masked"
    ):
        metrics.snr_scorer(OMPRecovery(A).fit(X), X, y, sample_weight=np.eye(30)[0])
