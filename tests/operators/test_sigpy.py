"""SigPy's operators as ``sensing_matrix`` and ``dictionary``."""

import pickle

import numpy as np
import pytest
import sigpy
import sigpy.mri
from numpy.testing import assert_allclose, assert_array_equal

from skcsen import (
    FourierOperator,
    LassoRecovery,
    PlugAndPlayRecovery,
    SigPyOperator,
    TotalVariationPrior,
    check_adjoint,
)
from skcsen.metrics import psnr

SHAPE = 32, 40
IMAGES = sigpy.shepp_logan(SHAPE).real[None]


@pytest.mark.parametrize(
    ("linop", "dtype"),
    [
        (sigpy.linop.FFT(SHAPE), complex),
        (sigpy.linop.ConvolveData(SHAPE, np.eye(3) + 1j), complex),
        (sigpy.linop.ConvolveData(SHAPE, np.eye(3)), float),
        (sigpy.linop.Wavelet(SHAPE), float),
    ],
)
def test_wrapper_keeps_values_shape_and_precision(linop, dtype):
    A = SigPyOperator(linop)
    X = A.apply(IMAGES)
    assert A.signal_shape == SHAPE
    assert A.dtype == X.dtype == dtype
    assert_allclose(X[0], linop(IMAGES[0] + 0j).ravel(), atol=1e-12)
    assert A.apply(IMAGES.astype("f")).real.dtype == "float32"
    assert check_adjoint(linop) < 1e-12


def test_sense_model_recovers_an_image_and_can_be_saved():
    mask = np.random.default_rng(0).random(SHAPE) < 0.4
    linop = sigpy.mri.linop.Sense(sigpy.mri.birdcage_maps((2, *SHAPE)), weights=1.0 * mask)
    kspace = linop(IMAGES[0] + 0j)
    X = kspace.reshape(1, -1)
    solver = PlugAndPlayRecovery(linop, prior=TotalVariationPrior(), real=True).fit(X)
    result = solver.predict(X)
    assert solver.signal_shape_ == SHAPE
    assert psnr(IMAGES, result) > psnr(IMAGES, linop.H(kspace).real[None]) + 10
    assert_array_equal(pickle.loads(pickle.dumps(solver)).predict(X), result)


@pytest.mark.parametrize("cls", [PlugAndPlayRecovery, LassoRecovery])
@pytest.mark.parametrize("shape", [SHAPE, (2, *SHAPE)])
def test_unflattened_output_raises(cls, shape):
    with pytest.raises(ValueError, match=r"X must have shape .* X\.reshape"):
        cls(sigpy.linop.FFT(SHAPE)).fit(np.ones(shape))


@pytest.mark.broad  # SigPy compiles its interpolation
def test_nufft_passes_the_adjoint_test_in_fit():
    linop = sigpy.linop.NUFFT(SHAPE, sigpy.mri.radial((12, 32, 2), SHAPE))
    assert check_adjoint(linop) < 1e-6
    assert PlugAndPlayRecovery(linop).fit(np.ones((1, 12 * 32))).signal_shape_ == SHAPE


def test_wavelet_dictionary_gives_the_same_lasso_matrix_free(monkeypatch):
    A = FourierOperator(np.random.default_rng(0).random((8, 8)) < 0.6)
    X = A.apply(sigpy.shepp_logan((8, 8)).real[None])
    linop = sigpy.linop.Wavelet((8, 8), wave_name="haar")
    atoms = np.array([linop(image).ravel() for image in np.eye(64).reshape(-1, 8, 8)]).T
    options = {"alpha": 0.01, "real": True, "tol": 1e-8}
    expected = LassoRecovery(A, atoms, **options).fit(X).predict(X)
    monkeypatch.setattr("skcsen.recovery._base.MAX_DENSE_VALUES", 0)
    solver = pickle.loads(pickle.dumps(LassoRecovery(A, linop, **options).fit(X)))
    assert solver.sensing_.is_matrix_free
    assert np.abs(expected).max() > 0.1
    assert_allclose(solver.predict(X), expected, atol=3e-3)
