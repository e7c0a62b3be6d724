"""``predict(X, sensing_matrix=B)`` reuses the signal model learned by ``fit``."""

import numpy as np
import pytest
from discovery import make_estimator

from skcsen import MapOMPRecovery, VAMPRecovery


@pytest.mark.parametrize("cls", [VAMPRecovery, MapOMPRecovery])
@pytest.mark.parametrize("snapshot_shape", [(), (3,)], ids=["rows", "snapshots"])
@pytest.mark.parametrize("is_training_matrix_complex", [False, True])
def test_complex_matrix_override_returns_real_signals(
    cls, snapshot_shape, is_training_matrix_complex
):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(2, 12, 40)) + 1j * rng.normal(size=(2, 12, 40))
    if not is_training_matrix_complex:
        A = rng.normal(size=(24, 40))
    masks = rng.random((50, 40)).argsort(axis=1) < 4
    y = np.moveaxis(rng.normal(size=(*snapshot_shape, 50, 40)) * masks, -2, 0)
    solver = make_estimator(cls, A).fit(y[10:] @ A.T, y[10:])
    predicted = solver.predict(y[:10] @ B.T, sensing_matrix=B)
    assert np.isrealobj(predicted)
    assert np.linalg.norm(predicted - y[:10]) < 0.05 * np.linalg.norm(y[:10])
