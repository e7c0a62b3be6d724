"""Export errors contain the unsupported estimator's class name, not its repr."""

import pytest
from sklearn.frozen import FrozenEstimator

from skcsen import (
    CSENSupportEstimator,
    LassoRecovery,
    MixtureRecovery,
    Pipeline,
    VAMPRecovery,
    to_onnx,
)


def assert_short_error(estimator, pattern, output_directory):
    with pytest.raises(TypeError, match=pattern) as error:
        to_onnx(estimator, output_directory / "model.onnx")
    assert len(str(error.value)) < 200
    assert "array(" not in str(error.value)


def test_export_error_names_unsupported_solver(blocks, tmp_path):
    A, X, y = blocks
    solver = MixtureRecovery(A, n_components=1).fit(X, y)
    assert_short_error(solver, r"got MixtureRecovery\.$", tmp_path)


def test_export_error_names_unsupported_prior(blocks, tmp_path):
    A, X, _ = blocks
    prior = FrozenEstimator(VAMPRecovery(A).fit(X[:20]))
    solver = VAMPRecovery(A, prior=prior).fit(X[:20])
    assert_short_error(solver, r"NetworkPrior.*got VAMPRecovery\.$", tmp_path)


@pytest.mark.broad
def test_export_error_names_unsupported_pipeline_step(blocks, tmp_path):
    A, X, y = blocks
    csen = CSENSupportEstimator(architecture="slim", max_iter=1)
    pipeline = Pipeline([LassoRecovery(A, alpha=0.01), csen]).fit(X, y)
    assert_short_error(pipeline, r"preprocessing step.*got LassoRecovery\.$", tmp_path)
