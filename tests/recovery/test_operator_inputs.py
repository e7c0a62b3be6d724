"""Shapes, parameters and threads of solvers that are given an operator."""

import io
import sys

import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from numpy.testing import assert_allclose
from scipy import fft, sparse

import skcsen
from skcsen import (
    ConvolutionOperator,
    FourierOperator,
    ImagePrior,
    LassoRecovery,
    OMPRecovery,
    PlugAndPlayRecovery,
    SamplingOperator,
    TotalVariationPrior,
    VAMPRecovery,
)
from skcsen._base import progress
from skcsen.metrics import psnr

BLUR = ConvolutionOperator(np.ones((3, 3)), (8, 8))
COILS = FourierOperator(np.eye(8), np.ones((3, 8, 8)))


@pytest.mark.parametrize("cls", [PlugAndPlayRecovery, LassoRecovery])
@pytest.mark.parametrize(
    ("A", "shape"), [(BLUR, (8, 8)), (BLUR, (2, 8, 8)), (COILS, (3, 8)), (COILS, (1, 3, 8))]
)
def test_fit_on_unflattened_input_raises_with_reshape_hint(cls, A, shape):
    with pytest.raises(ValueError, match=r"\(n_samples, .* X\.reshape") as exc_info:
        cls(A).fit(np.ones(shape))
    assert "snapshots" not in str(exc_info.value)


@pytest.mark.parametrize("shape", [(3, 8), (1, 3, 8)])
def test_predict_on_unflattened_input_raises_with_reshape_hint(shape):
    solver = PlugAndPlayRecovery(COILS).fit(np.ones((1, 24)))
    with pytest.raises(ValueError, match=r"\(n_samples, .* X\.reshape"):
        solver.predict(np.ones(shape))


def test_predict_validates_shape_against_overriding_operator():
    solver = PlugAndPlayRecovery(BLUR, prior=TotalVariationPrior(), max_iter=2)
    solver.fit(np.ones((1, 64)))
    B = SamplingOperator(np.indices((8, 8))[0] % 2)
    # The two rows together have the fitted operator's 64 measurements.
    assert_allclose(solver.predict(np.ones((2, 32)), sensing_matrix=B), 1, atol=1e-3)
    assert solver.sensing_matrix is BLUR


@pytest.mark.parametrize("shape", [(1, 64), (8, 8)])
@pytest.mark.parametrize(
    ("A", "message"),
    [
        (
            ConvolutionOperator(np.ones((3, 3)), (8, 8), mode="valid"),
            r"signal_shape must be .* \(6, 6\)",
        ),
        (SamplingOperator(np.tri(8)), "size of a signal"),
    ],
)
def test_signal_sized_input_raises_without_transpose_hint(A, message, shape):
    with pytest.raises(ValueError, match=message) as exc_info:
        PlugAndPlayRecovery(A).fit(np.ones(shape))
    assert "transpose" not in str(exc_info.value)


@pytest.mark.parametrize("cls", [PlugAndPlayRecovery, VAMPRecovery])
def test_signal_shape_is_inferred_from_1d_operator(cls):
    A = SamplingOperator(np.random.default_rng(0).random(96) < 0.6)
    y = np.repeat([[0.2, 1.0, 0.5]], 32, axis=1)
    X = A.apply(y)
    expected = cls(A, prior=TotalVariationPrior(signal_shape=96))
    solver = cls(A, prior=TotalVariationPrior()).fit(X)
    if cls is PlugAndPlayRecovery:
        expected.set_params(signal_shape=96)
        B = SamplingOperator(np.arange(48) % 3 > 0)
        assert psnr(y[:, :48], solver.predict(B.apply(y[:, :48]), sensing_matrix=B)) > 20
    assert_allclose(solver.predict(X), expected.fit(X).predict(X))
    assert psnr(y, solver.predict(X)) > psnr(y, A.apply_adjoint(X)) + 10


@parametrize_estimators(has_attributes("prior", "sensing_matrix"))
@pytest.mark.parametrize(
    "prior", [TotalVariationPrior, skcsen.MixturePrior, skcsen.RBMSupportPrior]
)
def test_class_as_prior_raises(cls, prior):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(6, 8))
    y = rng.normal(size=(30, 8)) * (rng.random((30, 8)) < 0.3)
    options = {"method": "passing"} if cls is skcsen.ProxyTransformer else {}
    with pytest.raises(TypeError, match=f"prior must be an instance.*{prior.__name__}"):
        make_estimator(cls, A, prior=prior, **options).fit(y @ A.T, y)


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("sensing_matrix", FourierOperator),
        ("dictionary", skcsen.DCTOperator),
        ("dictionary", skcsen.KSVD),
    ],
)
def test_class_as_matrix_raises(name, cls):
    with pytest.raises(TypeError, match=f"{name} must be an instance.*{cls.__name__}"):
        OMPRecovery(**{name: cls}).fit(np.eye(4))


@parametrize_estimators(has_attributes("sensing_matrix"))
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_matrix_of_zeros_raises(cls, convert):
    with pytest.raises(ValueError, match=r"sensing_matrix .* only zeros"):
        make_estimator(cls, convert(np.zeros((4, 6)))).fit(np.ones((9, 4)), np.eye(9, 6))


@pytest.mark.parametrize(
    ("n_jobs", "row_count", "expected"),
    [(None, 1, 1), (1, 1, 1), (4, 1, 4), (4, 2, 2), (4, 5, 1)],
)
def test_n_jobs_bounds_fft_threads(n_jobs, row_count, expected):
    worker_counts = set()

    def record_workers(image, sigma):
        worker_counts.add(fft.get_workers())
        return image

    X = BLUR.apply(np.random.default_rng(0).random((row_count, 64)))
    solver = PlugAndPlayRecovery(BLUR, prior=record_workers, max_iter=2, n_jobs=n_jobs)
    solver.fit(X).predict(X)
    assert worker_counts == {expected}


@pytest.mark.broad
def test_plug_and_play_prints_compilation_notice_once(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    progress.print_compile_notice.cache_clear()
    X = BLUR.apply(np.eye(1, 64))
    PlugAndPlayRecovery(BLUR, max_iter=2).fit(X).predict(X)
    assert sys.stderr.getvalue().count(progress.NOTICE) == 1


@pytest.mark.broad
def test_run_tiles_uses_fixed_batch_shape_on_device(monkeypatch):
    from skcsen._networks import backend, running, tiles

    if backend.keras.backend.backend() != "jax":
        pytest.skip("Only JAX's arrays stay on a device.")
    import jax.numpy as jnp

    network = ImagePrior()._network
    planes = np.random.default_rng(0).normal(size=(7, 16, 16)).astype("f")
    expected = tiles.run_tiles(network, planes)
    shapes = set()
    call = running.ModelRunner.call

    def record_shape(runner, shape):
        shapes.add(shape)
        return call(runner, shape)

    monkeypatch.setattr(running.ModelRunner, "call", record_shape)
    monkeypatch.setattr(running, "MAX_DEVICE_BATCH_VALUES", 4 * 256)
    for plane_count in 3, 4, 7:
        result = tiles.run_tiles(network, jnp.asarray(planes[:plane_count]))
        # atol allows for the TF32 precision of convolutions on a GPU.
        assert_allclose(result, expected[:plane_count], atol=1e-2)
    assert shapes == {(4, 256)}
