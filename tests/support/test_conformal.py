import numpy as np
import pytest
from scipy.special import expit
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import KNeighborsClassifier

from skcsen import ConformalSupportEstimator, IndependentSupportPrior, VAMPRecovery
from skcsen.datasets import make_block_sparse
from skcsen.metrics import support_recall_score


class OverconfidentEstimator(BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict_proba(self, X):
        return expit(2 * X)


def make_noisy_masks(n_rows, rng):
    masks = rng.random((n_rows, 40)) < 0.2
    return 2.5 * masks + rng.normal(size=masks.shape), masks


def compute_false_discovery_rate(masks, predicted):
    return np.mean((predicted & ~masks).sum(axis=1) / predicted.sum(axis=1).clip(1))


@pytest.mark.parametrize("criterion", ["false_discovery_rate", "recall"])
def test_error_rate_is_controlled_and_not_overly_conservative(criterion):
    rng = np.random.default_rng(0)
    losses = []
    frozen = FrozenEstimator(OverconfidentEstimator().fit(None, None))
    detector = ConformalSupportEstimator(
        frozen, **{criterion: 0.9 if criterion == "recall" else 0.1}
    )
    for _ in range(60):
        X, masks = make_noisy_masks(300, rng)
        predicted = detector.fit(*make_noisy_masks(60, rng)).predict(X)
        losses.append(
            1 - support_recall_score(masks, predicted)
            if criterion == "recall"
            else compute_false_discovery_rate(masks, predicted)
        )
    assert 0.06 < np.mean(losses) <= 0.1


def test_too_few_calibration_rows_give_empty_or_full_supports():
    X, masks = make_noisy_masks(20, np.random.default_rng(0))
    detector = ConformalSupportEstimator(OverconfidentEstimator(), false_discovery_rate=0.1)
    assert not detector.fit(X, masks).predict(X).any()
    detector.set_params(false_discovery_rate=None, recall=0.9)
    assert detector.fit(X, masks).predict(X).all()
    with pytest.raises(ValueError, match="not both"):
        detector.set_params(false_discovery_rate=0.1).fit(X, masks)


@pytest.mark.parametrize("estimator_name", ["csen", "vamp"])
def test_false_discovery_rate_is_controlled_for_csen_and_vamp(estimator_name):
    y = make_block_sparse(2600, 64, random_state=0)
    rng = np.random.default_rng(0)
    A = rng.normal(size=(24, 64))
    X = y @ A.T + rng.normal(0, 0.5, (2600, 24))
    vamp = VAMPRecovery(A, prior=IndependentSupportPrior())
    detector = ConformalSupportEstimator(
        None if estimator_name == "csen" else vamp, random_state=0
    )
    predicted = detector.fit(X[1000:], y[1000:]).predict(X[:1000])
    assert 0.04 < compute_false_discovery_rate(y[:1000] != 0, predicted) < 0.12


def test_conformal_accepts_dense_targets_and_sklearn_classifiers():
    rng = np.random.default_rng(0)
    X, masks = make_noisy_masks(800, rng)
    dense = 3 * masks + rng.normal(0, 0.1, masks.shape)
    vamp = VAMPRecovery(np.eye(40), prior=IndependentSupportPrior())
    detector = ConformalSupportEstimator(vamp, n_nonzero_coefs=8, random_state=0)
    assert 0 < detector.fit(X, dense).predict(X).mean() < 0.3
    with pytest.raises(ValueError, match=r"estimator\.dictionary is not None"):
        detector.set_params(estimator__dictionary=np.eye(40)).fit(X, dense)
    knn_detector = ConformalSupportEstimator(
        KNeighborsClassifier(), recall=0.5, random_state=0
    )
    predicted = knn_detector.fit(X[200:], dense[200:] * masks[200:]).predict(X[:200])
    assert support_recall_score(masks[:200], predicted) > 0.45
