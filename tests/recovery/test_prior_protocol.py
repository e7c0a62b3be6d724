import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.fft import dct
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import KNeighborsClassifier

from skcsen import (
    CompressiveSensor,
    CSENSupportEstimator,
    LassoRecovery,
    Pipeline,
    ProxyTransformer,
)
from skcsen.datasets import make_block_sparse
from skcsen.metrics import prd


class EmpiricalSupportPrior(BaseEstimator):
    def fit(self, codes):
        self.codes_ = codes
        self.marginals_ = (codes != 0).mean(axis=0)
        return self


class ConstantPrior:
    """A duck-typed prior that does not inherit from `BaseEstimator`."""

    def __init__(self, probabilities):
        self.probabilities = probabilities

    def fit(self, X, y):
        pass

    def predict_proba(self, X):
        return np.tile(self.probabilities, (len(X), 1))


def test_pipeline_prior_improves_lasso_recovery_rate():
    y = make_block_sparse(1600, 64, n_blocks=1, block_length=12, random_state=0)
    sensor = CompressiveSensor(measurement_rate=0.35, random_state=0).fit(y)
    A = sensor.components_
    X = sensor.transform(y)
    prior = Pipeline(
        [ProxyTransformer(random_state=0), CSENSupportEstimator(max_iter=5, random_state=0)]
    )
    solver = LassoRecovery(A, prior=prior).fit(X[:1500], y[:1500])
    X = X[1500:]
    y = y[1500:]

    def compute_recovery_rate(solver):
        return np.mean(prd(y, solver.predict(X), average=False) <= 10)

    assert (
        compute_recovery_rate(solver)
        > 0.9
        > 0.3
        > compute_recovery_rate(LassoRecovery(A).fit(X))
    )
    assert not hasattr(prior[1], "weights_")
    frozen = LassoRecovery(A, prior=FrozenEstimator(solver.prior_)).fit(X)
    assert_array_equal(frozen.predict(X), solver.predict(X))


def test_weights_equal_reciprocal_of_probability_plus_epsilon(blocks):
    A, X, y = blocks
    probabilities = np.resize([0, 1, 0.3], 64)
    solver = LassoRecovery(
        A, prior=ConstantPrior(probabilities), alpha=0.01, epsilon=0.1
    ).fit(X, y)
    weighted_solver = LassoRecovery(A, alpha=0.01, weights=1 / (probabilities + 0.1)).fit(X)
    assert_allclose(solver.predict(X), weighted_solver.predict(X), atol=1e-10)


def test_support_prior_marginals_determine_weights(blocks):
    A, X, y = blocks
    solver = LassoRecovery(A, prior=EmpiricalSupportPrior(), alpha=0.01).fit(X, y)
    marginals = (y != 0).mean(axis=0)
    weighted_solver = LassoRecovery(
        A, alpha=0.01, weights=1 / (marginals + solver.epsilon)
    ).fit(X)
    assert_allclose(solver.predict(X), weighted_solver.predict(X), atol=1e-10)


def test_multilabel_classifier_is_accepted_as_prior(blocks):
    A, _, y = blocks
    y = y * (np.arange(64) > 0)  # an atom that is never active has one class
    solver = LassoRecovery(A[:12], prior=KNeighborsClassifier(1)).fit(y @ A[:12].T, y)
    assert np.median(prd(y, solver.predict(y @ A[:12].T), average=False)) < 1e-6


def test_prior_is_fitted_on_sparse_codes(blocks):
    A, _, codes = blocks
    basis = dct(np.eye(64), norm="ortho")
    signals = codes @ basis
    dictionary_solver = LassoRecovery(A, basis, prior=EmpiricalSupportPrior()).fit(
        signals @ A.T, signals
    )
    assert_allclose(dictionary_solver.prior_.codes_, codes, atol=1e-10)
    identity_solver = LassoRecovery(A, prior=EmpiricalSupportPrior()).fit(
        signals @ A.T, signals
    )
    assert_array_equal(np.count_nonzero(identity_solver.prior_.codes_, axis=1), 16)


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (ConstantPrior([0.5] * 3), ValueError, "one probability per atom"),
        (ConstantPrior([2] * 64), ValueError, "between 0 and 1"),
        (ConstantPrior([np.nan] * 64), ValueError, "NaN"),
        (np.ones(64), TypeError, "known probabilities"),
        (CompressiveSensor(), TypeError, "predict_proba"),
    ],
)
def test_invalid_prior_raises_in_fit(blocks, prior, error, message):
    with pytest.raises(error, match=message):
        LassoRecovery(blocks[0], prior=prior).fit(*blocks[1:])


def test_unfitted_prior_without_y_raises(blocks):
    with pytest.raises(ValueError, match="FrozenEstimator"):
        LassoRecovery(blocks[0], prior=EmpiricalSupportPrior()).fit(blocks[1])
