import numpy as np
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

from skcsen._unrolled.matrices import make_initial_matrix
from skcsen._unrolled.rows import SignalMoments


def test_initial_matrix_is_orthonormal_with_repeated_eigenvalues():
    rng = np.random.default_rng(6)  # LAPACK's default driver fails on these 12 signals
    signals = rng.permutation(load_digits().data)[300:312]
    matrix = make_initial_matrix(
        SignalMoments.from_rows(signals).covariance, m=16, entries="real", rng=rng
    )
    assert_allclose(matrix @ matrix.T, np.eye(16), atol=1e-10)
