import numpy as np
import pytest
from numpy.testing import assert_allclose

from skcsen import LAMPRecovery
from skcsen._base.arrays import (
    convert_to_real_matrix,
    join_complex_parts,
    split_complex_parts,
)
from skcsen._networks.architectures import build_model
from skcsen._networks.network import NetworkState
from skcsen._solvers.lamp import apply_lamp_layers
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import support_f1_score


def compute_reference_lamp(x, A, filters, shrinkage_parameters):
    """Run LAMP on one row `x`, with a finite-difference derivative in the Onsager term."""
    code = np.zeros(A.shape[1])
    residual = x
    for B, (threshold, gain) in zip(filters, np.exp(shrinkage_parameters), strict=True):
        scaled_threshold = threshold * np.linalg.norm(residual) / np.sqrt(len(residual))

        def apply_shrinkage(r, scaled_threshold=scaled_threshold, gain=gain):
            return gain * r * np.maximum(1 - scaled_threshold / np.abs(r), 0)

        r = code + B @ residual
        steps = [1e-7, 1e-7j] if np.iscomplexobj(A) else [1e-7]
        mean_derivative = np.mean(
            [((apply_shrinkage(r + h) - apply_shrinkage(r)) / h).real for h in steps]
        )
        code = apply_shrinkage(r)
        residual = x - A @ code + mean_derivative * A.shape[1] / len(A) * residual
    return code


@pytest.mark.parametrize("n_parts", [1, 2])
def test_numpy_and_keras_layers_match_reference_implementation(n_parts):
    rng = np.random.default_rng(0)
    complex_basis = [1, 1j][:n_parts]
    A, B, X = (
        rng.normal(0, 0.3, (*shape, n_parts)) @ complex_basis
        for shape in [(6, 10), (3, 10, 6), (4, 6)]
    )
    shrinkage_parameters = rng.normal(-0.3, 0.2, (3, 2))
    expected = [compute_reference_lamp(x, A, B, shrinkage_parameters) for x in X]
    if n_parts == 2:
        A = convert_to_real_matrix(A)
        B = np.array([convert_to_real_matrix(b) for b in B])
        X = split_complex_parts(X)
    filters = B.swapaxes(1, 2)
    model = build_model(NetworkState("lamp", (3, *A.shape, n_parts, False)), rng)
    model.set_weights([filters, shrinkage_parameters, A.T, np.eye(3)[2]])
    weights = A.T, filters, shrinkage_parameters
    for codes, tolerance in [
        (apply_lamp_layers(X, weights, n_parts, False, np)[-1], 1e-6),
        (model.predict_on_batch(X), 2e-3),
    ]:
        assert_allclose(
            join_complex_parts(codes) if n_parts == 2 else codes, expected, atol=tolerance
        )


def test_more_layers_reduce_reconstruction_error():
    y = make_sparse_signals(
        1200, 64, n_nonzero_coefs=4, amplitudes="positive", random_state=0
    )
    A = np.random.default_rng(0).normal(size=(28, 64))
    X = y @ A.T
    one_layer_model, four_layer_model = (
        LAMPRecovery(A, n_layers=n_layers, positive=True, random_state=0).fit(
            X[200:], y[200:]
        )
        for n_layers in (1, 4)
    )
    one_layer_error = 1 - one_layer_model.score(X[:200], y[:200])
    four_layer_error = 1 - four_layer_model.score(X[:200], y[:200])
    assert four_layer_error < one_layer_error / 5
    assert four_layer_model.transform(X).min() == 0
    assert support_f1_score(y, four_layer_model.predict_support(X)) > 0.9
    with pytest.raises(ValueError, match="requires y"):
        one_layer_model.fit(X)
