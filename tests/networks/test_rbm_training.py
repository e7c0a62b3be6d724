import pytest

from skcsen import DBNSupportPrior, IndependentSupportPrior, RBMSupportPrior
from skcsen._networks import rbm
from skcsen.datasets import make_block_sparse
from skcsen.priors import _training


@pytest.mark.parametrize(
    "prior",
    [RBMSupportPrior(12), RBMSupportPrior(12, method="cd"), DBNSupportPrior((12, 8))],
    ids=["pcd", "cd", "dbn"],
)
def test_keras_training_matches_numpy_score(prior, monkeypatch):
    y = make_block_sparse(1500, 32, n_blocks=1, random_state=0)
    prior.set_params(max_iter=25, random_state=0)
    expected = prior.fit(y[:1000]).score(y[1000:])
    calls = []
    original_train_on_device = rbm.train_on_device
    monkeypatch.setattr(_training, "GPU_WORK", 0)
    monkeypatch.setattr(_training, "GPU_STEP_WORK", 0)
    monkeypatch.setattr(_training, "_has_gpu", lambda: True)
    monkeypatch.setattr(
        rbm,
        "train_on_device",
        lambda *args: calls.append(1) or original_train_on_device(*args),
    )
    assert prior.fit(y[:1000]).score(y[1000:]) == pytest.approx(expected, abs=0.4)
    assert calls
    assert expected > IndependentSupportPrior().fit(y[:1000]).score(y[1000:]) + 3
