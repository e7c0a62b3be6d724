"""Operators as SciPy's ``LinearOperator``: batches, algebra, copying and saving."""

import copy
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from saved_supplement import make_operators

OPERATORS = make_operators()
SAVED_PATH = Path(__file__).parents[1] / "saved" / "format2_operators.joblib"
HAS_BATCHES = np.lib.NumpyVersion(scipy.__version__) >= "1.18.0"


def copy_by_pickle(operator):
    return pickle.loads(pickle.dumps(operator))


def assert_equals_matrix(operator, matrix):
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(2, 3, matrix.shape[1]))
    X = rng.normal(size=(2, 3, matrix.shape[0]))
    pairs = [
        (operator.matvec(signals[0, 0]), matrix @ signals[0, 0]),
        (operator.rmatvec(X[0, 0]), X[0, 0] @ matrix.conj()),
        (signals[0] @ operator.T, signals[0] @ matrix.T),
        (operator.H @ X[0].T, matrix.conj().T @ X[0].T),
    ]
    if HAS_BATCHES:
        pairs += [
            (operator.matvec(signals), signals @ matrix.T),
            (operator.rmatvec(X), X @ matrix.conj()),
            (operator @ signals.mT, matrix @ signals.mT),
            (operator.H @ X.mT, matrix.conj().T @ X.mT),
            (signals @ operator.T, signals @ matrix.T),
            (X @ operator, X @ matrix),
        ]
    for result, expected in pairs:
        assert result.shape == expected.shape
        assert_allclose(result, expected, atol=1e-10)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_and_its_copies_equal_the_matrix(name):
    A = OPERATORS[name]
    for operator in A, copy.copy(A), copy.deepcopy(A), copy_by_pickle(A):
        assert_equals_matrix(operator, A.toarray())


@pytest.mark.parametrize("name", OPERATORS)
def test_products_and_sums_equal_those_of_matrices(name):
    A = OPERATORS[name]
    W = OPERATORS["WaveletOperator"]
    matrix = A.toarray()
    for operator, expected in [
        (A @ W.H, matrix @ W.toarray().T),
        (2 * A - A @ W, 2 * matrix - matrix @ W.toarray()),
    ]:
        assert_equals_matrix(operator, expected)
        assert_equals_matrix(copy_by_pickle(operator), expected)


def test_operators_saved_under_scipy_117_load():
    saved_operators = joblib.load(SAVED_PATH)
    assert saved_operators.keys() == OPERATORS.keys()
    for name, saved in saved_operators.items():
        A = OPERATORS[name]
        assert_equals_matrix(saved, A.toarray())
        assert_equals_matrix(copy_by_pickle(saved + A), 2 * A.toarray())
