"""The dot-product test, by itself and in ``fit``."""

import numpy as np
import pylops
import pytest
import sigpy
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator
from skimage.transform import iradon, radon

from skcsen import (
    LassoRecovery,
    OMPRecovery,
    PlugAndPlayRecovery,
    SamplingOperator,
    TotalVariationPrior,
    check_adjoint,
)

SHAPE = 32, 32
RNG = np.random.default_rng(0)
KERNEL = RNG.random((5, 5))
MATRIX = RNG.normal(size=(40, 60, 2)) @ [1, 1j]
ANGLES = np.arange(0, 180, 9.0)


class MiscaledSampling(SamplingOperator):
    def apply_adjoint(self, X):
        return 2 * super().apply_adjoint(X)


def make_matrix_operator(matrix, adjoint):
    return LinearOperator(matrix.shape, matrix.dot, adjoint.dot, dtype=matrix.dtype)


def make_image_operator(forward, adjoint):
    output_shape = forward(np.ones(SHAPE)).shape
    return LinearOperator(
        (np.prod(output_shape), np.prod(SHAPE)),
        matvec=lambda x: forward(x.reshape(SHAPE)).ravel(),
        rmatvec=lambda y: adjoint(y.reshape(output_shape)).ravel(),
        dtype=float,
    )


def make_skimage_radon(adjoint_scale):
    return make_image_operator(
        lambda image: radon(image, ANGLES, circle=False, preserve_range=True),
        lambda sinogram: (
            adjoint_scale
            * iradon(sinogram, ANGLES, SHAPE[0], filter_name=None, circle=False)
        ),
    )


def blur_image(image):
    return ndimage.convolve(image, KERNEL, mode="wrap")


def fit_solver(operator):
    m, n = operator.shape
    solver = PlugAndPlayRecovery(operator, prior=TotalVariationPrior(), signal_shape=n)
    return solver.fit(np.ones((1, m)))


MISMATCHED = {
    "output is 2 times": MiscaledSampling(np.arange(60) % 2),
    "output is -1 times": make_matrix_operator(MATRIX, -MATRIX.conj().T),
    r"output is 0\.07\d* times": make_skimage_radon(adjoint_scale=1),
    "without the complex conjugate": make_matrix_operator(MATRIX, MATRIX.T),
    "not an inverse": make_matrix_operator(MATRIX, np.linalg.pinv(MATRIX)),
    "kernel orientation": make_image_operator(blur_image, blur_image),
    "NaN": make_matrix_operator(MATRIX, np.nan * MATRIX.T),
}


@pytest.mark.parametrize("cause", MISMATCHED)
def test_mismatched_adjoint_raises_with_its_cause(cause):
    with pytest.raises(ValueError, match=f"adjoint of operator .*{cause}"):
        check_adjoint(MISMATCHED[cause])
    with pytest.raises(ValueError, match=f"adjoint of sensing_matrix .*{cause}"):
        fit_solver(MISMATCHED[cause])


def test_dictionary_and_predict_override_are_checked():
    X = np.ones((1, 30))
    wrong = MISMATCHED["output is 2 times"]
    with pytest.raises(ValueError, match="adjoint of dictionary"):
        LassoRecovery(dictionary=wrong).fit(np.ones((1, 60)))
    with pytest.raises(ValueError, match="adjoint of sensing_matrix"):
        fit_solver(SamplingOperator(wrong.mask)).predict(X, sensing_matrix=wrong)


def test_consistent_operators_pass():
    axis = np.arange(32.0)
    single = (1e-20 * MATRIX).astype("complex64")
    for operator in [
        make_matrix_operator(single, single.conj().T),
        pylops.signalprocessing.FFT(64, real=True),  # linear over the reals only
        pylops.signalprocessing.Radon2D(axis, axis, axis / 32, dtype="float32"),
    ]:
        assert check_adjoint(operator) < 1e-5
        fit_solver(operator)
    assert check_adjoint(MATRIX) < 1e-12
    assert check_adjoint(sigpy.linop.FFT(SHAPE)) < 1e-12


def test_adjoint_error_estimates_relative_frobenius_distance():
    matrix, perturbation = np.random.default_rng(0).normal(size=(2, 50, 80))
    operator = make_matrix_operator(matrix, (matrix + 0.01 * perturbation).T)
    assert 0.005 < check_adjoint(operator, rtol=0.1) < 0.02
    with pytest.raises(ValueError, match=r"expected at most 0\.001"):
        check_adjoint(operator)


@pytest.mark.filterwarnings("error")
def test_fit_accepts_an_interpolated_backprojector():
    operator = make_skimage_radon(adjoint_scale=2 * len(ANGLES) / np.pi)
    assert check_adjoint(operator, rtol=1) > 0.01
    fit_solver(operator)


def test_fit_warns_of_a_large_error_with_the_right_gain():
    # The adjoint omits the forward map's mask.
    operator = make_image_operator(lambda image: image * np.tri(32), np.array)
    with pytest.warns(UserWarning, match="adjoint of sensing_matrix"):
        fit_solver(operator)


def test_fit_applies_an_operator_a_few_times():
    calls = []

    def record_call(vector):
        calls.append(len(vector))
        return vector

    fit_solver(LinearOperator((4096, 4096), record_call, record_call, dtype=float))
    assert 0 < len(calls) <= 12


def test_operator_of_zeros_raises():
    zeros = np.zeros((4, 6))
    with pytest.raises(ValueError, match=r"sensing_matrix .* not all zero"):
        OMPRecovery(make_matrix_operator(zeros, zeros.T)).fit(np.ones((1, 4)))


def test_missing_adjoint_is_named():
    with pytest.raises(ValueError, match="operator must have an adjoint"):
        check_adjoint(LinearOperator((8, 8), matvec=np.cumsum, dtype=float))
