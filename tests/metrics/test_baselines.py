import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator

from skcsen import LassoRecovery, OMPRecovery
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import oracle_estimate, phase_transition, reconstruction_snr


@given(st.integers(0, 2**32 - 1))
def test_oracle_matches_least_squares_and_posterior_mean(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(6, 9)) + 1j * rng.normal(size=(6, 9))
    dictionary = rng.normal(size=(12, 9))
    X = rng.normal(size=(2, 6)) * 1j
    coef_variance = rng.uniform(1, 5, 12)
    mask = np.arange(12) % 3 == 0
    B = A @ dictionary[mask].T
    X = X + rng.normal(0, 100, (2, 4)) * (1 + 1j) @ B.T
    least_squares = X @ np.linalg.pinv(B).T @ dictionary[mask]
    assert_allclose(oracle_estimate(X, mask, A, dictionary), least_squares)
    measurement_covariance = B * coef_variance[mask] @ B.conj().T + 0.5 * np.eye(6)
    gain = coef_variance[mask, None] * B.conj().T @ np.linalg.inv(measurement_covariance)
    estimate = oracle_estimate(
        X, [mask, 0 * mask], A, dictionary, noise_variance=0.5, coef_variance=coef_variance
    )
    assert_allclose(estimate, [X[0] @ gain.T @ dictionary[mask], np.zeros(9)])


@pytest.mark.parametrize(("k", "noise_std"), [(4, 0.1), (14, 0), (14, 0.1)])
def test_oracle_detects_real_signals_from_complex_measurements(k, noise_std):
    rng = np.random.default_rng(0)
    y = make_sparse_signals(50, 32, n_nonzero_coefs=k, random_state=0)
    A = rng.normal(size=(12, 32, 2)) @ [1, 1j]
    X = y @ A.T + rng.normal(0, noise_std, (50, 12, 2)) @ [1, 1j]
    real_problem = np.c_[X.real, X.imag], y != 0, np.r_[A.real, A.imag]
    for coef_variance in (None, 1.0):
        estimate = oracle_estimate(
            X, y != 0, A, noise_variance=2 * noise_std**2, coef_variance=coef_variance
        )
        expected = oracle_estimate(
            *real_problem, noise_variance=noise_std**2, coef_variance=coef_variance
        )
        assert_allclose(estimate, expected, atol=1e-9)
    omp_estimate = OMPRecovery(A).fit(X, y).predict(X)
    assert reconstruction_snr(y, estimate) > max(25, reconstruction_snr(y, omp_estimate))


@pytest.mark.parametrize("k", [4, 12])
def test_oracle_preserves_small_imaginary_part(k):
    y = make_sparse_signals(5, 32, n_nonzero_coefs=k, random_state=0) * np.exp(1e-3j)
    A = np.random.default_rng(0).normal(size=(12, 32, 2)) @ [1, 1j]
    assert_allclose(oracle_estimate(y @ A.T, y != 0, A), y, atol=1e-9)


def test_oracle_ignores_masked_measurements():
    X = np.ma.masked_equal([[2, 0, -999, 2]], -999)
    A = [[1, 0], [0, 1], [1, 1], [1, -1]]
    assert_allclose(oracle_estimate(X, [1, 0], A), [[2, 0]])


def test_oracle_rejects_wrong_support_shape():
    with pytest.raises(ValueError, match="supports must have shape"):
        oracle_estimate(np.ones((2, 3)), np.ones((2, 4)), np.eye(3))


def test_basis_pursuit_transition_matches_donoho_tanner_curve():
    sparsity_grid = np.arange(0.12, 0.28, 0.02)
    result = phase_transition(
        LassoRecovery(alpha=0),
        [0.5],
        sparsity_grid,
        n_features=200,
        n_matrices=2,
        tol=1e-5,
        random_state=0,
    )
    assert result.transition[0] == pytest.approx(0.5 * 0.3856, rel=0.07)


@pytest.mark.slow
def test_phase_transition_is_independent_of_n_jobs():
    serial, parallel = (
        phase_transition(
            OMPRecovery(),
            [0.3, 0.5],
            [0.1, 0.2],
            n_features=64,
            n_jobs=n_jobs,
            random_state=0,
        )
        for n_jobs in (1, 2)
    )
    assert_array_equal(serial.success, parallel.success)


class NearestNeighbourRecovery(BaseEstimator):
    """Predicts the training signal whose measurements are nearest to the input."""

    def __init__(self, sensing_matrix=None):
        self.sensing_matrix = sensing_matrix

    def fit(self, X, y):
        self.training_data_ = X, y
        return self

    def predict(self, X):
        train_measurements, train_signals = self.training_data_
        distances = np.linalg.norm(X[:, None] - train_measurements, axis=2)
        return train_signals[distances.argmin(axis=1)]


def test_phase_transition_bins_supplied_signals_by_sparsity():
    sparse, denser, out_of_range = (
        make_sparse_signals(5, 50, n_nonzero_coefs=k, random_state=k) for k in (5, 15, 40)
    )
    signals = np.vstack([sparse, denser, out_of_range])
    result = phase_transition(
        NearestNeighbourRecovery(),
        [0.5],
        [0.1, 0.2, 0.3],
        signals=signals,
        training_signals=np.vstack([sparse, out_of_range]),
    )
    assert_array_equal(result.success, [[1, np.nan, 0]])
    assert_allclose(result.transition, [0.2])


def test_transition_is_nan_if_success_rate_never_crosses_threshold():
    result = phase_transition(OMPRecovery(), [0.9], [0.01, 0.02], random_state=0)
    assert np.isnan(result.transition[0])
