import ctypes
from types import SimpleNamespace

import numpy as np
import pylops
import pytest
import sigpy
from discovery import (
    fit_and_compute_output,
    has_attributes,
    make_estimator,
    parametrize_estimators,
)
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, lsqr
from sklearn.model_selection import GridSearchCV

from skcsen import OMPRecovery, Operator, VAMPRecovery, dct_dictionary
from skcsen.datasets import make_block_sparse
from skcsen.operators._adapter import convert_to_operator


class CustomOperator(Operator):
    def __init__(self, A):
        super().__init__(len(A), A.shape[1:], A.dtype)
        self.entries = A

    def apply(self, signals):
        return signals @ self.entries.T

    def apply_adjoint(self, X):
        return X @ self.entries.conj()


class NativeHandleOperator(CustomOperator):
    """Holds a pointer that cannot be copied, as a FINUFFT plan does."""

    def __init__(self, A):
        super().__init__(A)
        self.plan = ctypes.c_void_p()


OPERATOR_FACTORIES = {
    "SciPy": aslinearoperator,
    "no adjoint": lambda A: LinearOperator(A.shape, A.dot),
    "duck-typed": lambda A: SimpleNamespace(shape=A.shape, matvec=A.dot),
    "PyLops": lambda A: pylops.MatrixMult(A, dtype=A.dtype),
    "SigPy": lambda A: sigpy.linop.MatMul((A.shape[1], 1), A),
    "subclass": CustomOperator,
    "native handle": NativeHandleOperator,
}


@parametrize_estimators(has_attributes("sensing_matrix"))
def test_estimator_output_is_same_for_operator_and_matrix(cls):
    codes = make_block_sparse(60, 24, n_blocks=1, block_length=3, random_state=0)
    A = np.random.default_rng(0).normal(size=(14, 24))
    D = dct_dictionary(24)
    y = codes @ D if has_attributes("dictionary")(cls()) else codes

    def compute_output(wrap_matrix):
        options = (
            {"dictionary": wrap_matrix(D)} if has_attributes("dictionary")(cls()) else {}
        )
        return fit_and_compute_output(
            make_estimator(cls, wrap_matrix(A), **options), y @ A.T, y
        )

    expected = compute_output(np.asarray)
    assert expected.std() > 0.01
    for wrap_matrix in OPERATOR_FACTORIES.values():
        assert_allclose(compute_output(wrap_matrix), expected, atol=1e-6)


@pytest.mark.parametrize(
    "wrap_matrix",
    [
        np.asarray,
        sparse.csr_array,
        OPERATOR_FACTORIES["PyLops"],
        OPERATOR_FACTORIES["SigPy"],
        CustomOperator,
    ],
)
def test_converted_operator_matches_matrix_and_adjoint(wrap_matrix):
    rng = np.random.default_rng(0)
    A, y, X = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in [(9, 5), (3, 5), (3, 9)])
    operator = convert_to_operator(wrap_matrix(A))
    assert_allclose(operator.toarray(), A)
    assert_allclose(operator.apply(y), y @ A.T)
    assert_allclose(y @ operator.T, y @ A.T)
    assert_allclose(operator.apply_adjoint(X), X @ A.conj())
    assert_allclose(lsqr(operator, A @ y[0], atol=1e-12)[0], y[0], atol=1e-6)


def test_omp_recovers_signals_with_composed_2d_pylops_operator():
    fourier = pylops.signalprocessing.FFT2D((8, 8))
    rows = np.random.default_rng(0).permutation(64)[:30]
    A = pylops.Restriction(64, rows, dtype=complex) @ fourier
    y = make_block_sparse(5, 64, block_length=2, random_state=0)
    X = np.fft.fft2(y.reshape(5, 8, 8), norm="ortho").reshape(5, 64)[:, rows]
    assert_allclose(OMPRecovery(A).fit(X).predict(X), y, atol=1e-9)


@pytest.mark.parametrize(
    "wrap_matrix",
    [np.asarray, aslinearoperator, OPERATOR_FACTORIES["SigPy"], CustomOperator],
)
def test_fit_copies_sensing_matrix(wrap_matrix):
    A = np.eye(3)
    solver = OMPRecovery(wrap_matrix(A)).fit(A)
    A *= 2
    assert_allclose(solver.sensing_matrix_, np.eye(3))


def test_fit_and_predict_accept_uncopyable_operators():
    A = np.random.default_rng(0).normal(size=(20, 30))
    y = make_block_sparse(6, 30, n_blocks=1, block_length=2, random_state=0)
    X = y @ A.T
    operator = NativeHandleOperator(A)
    scipy_operator = LinearOperator(A.shape, operator.matvec, operator.rmatvec, dtype=float)
    assert_allclose(OMPRecovery(scipy_operator).fit(X).predict(X), y, atol=1e-9)
    search = GridSearchCV(OMPRecovery(operator), {"n_nonzero_coefs": [1, 2]}, cv=2)
    assert_allclose(search.fit(X, y).predict(X), y, atol=1e-9)


def test_vamp_overrides_matrix_after_fit_with_uncopyable_scipy_operator():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(14, 24))
    y = make_block_sparse(20, 24, n_blocks=1, block_length=2, random_state=0)
    operator = aslinearoperator(A)
    operator.plan = ctypes.c_void_p()
    solver = VAMPRecovery(operator).fit(y @ A.T)
    assert_allclose(solver.predict(y @ A.T, sensing_matrix=A), y, atol=1e-2)
