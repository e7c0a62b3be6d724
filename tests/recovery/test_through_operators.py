"""Matrix-free sparse solvers, compared with their dense-matrix implementations."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator
from sklearn.exceptions import ConvergenceWarning

from skcsen import (
    ConvolutionOperator,
    CoSaMPRecovery,
    FourierOperator,
    HadamardOperator,
    ImagePrior,
    LassoRecovery,
    OMPRecovery,
    SamplingOperator,
    SBLRecovery,
    VAMPRecovery,
    WaveletOperator,
    hadamard_order,
    variable_density_mask,
)
from skcsen.datasets import make_dead_leaves, make_sparse_signals
from skcsen.metrics import psnr, reconstruction_snr

SOLVERS = [OMPRecovery, CoSaMPRecovery, LassoRecovery, VAMPRecovery]
GRID = 96, 96


@pytest.fixture
def force_matrix_free(monkeypatch):
    """Force the matrix-free code path for operators of any size."""
    monkeypatch.setattr("skcsen.recovery._base.MAX_DENSE_VALUES", 0)
    monkeypatch.setattr("skcsen.recovery._vamp.MAX_UNSUPERVISED_VALUES", 0)


def make_small_problem(is_complex=False, noise=0.02):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(60, 120, 2)) @ [1, 1j * is_complex] * rng.uniform(0.5, 2, 120) / 8
    A = A if is_complex else A.real
    y = make_sparse_signals(3, 120, random_state=0)
    return A, y @ A.T + rng.normal(0, noise, (3, 60)), y


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"positive": True},
        {"real": True, "groups": 4},
        {"weights": np.r_[0, 0, np.inf, np.linspace(0.5, 2, 117)]},
        {"noise_variance": np.linspace(1, 2, 60)},
        {"alpha": None, "max_residual": 0.5},
        {"alpha": 0, "max_iter": 20_000},
        {"alpha": 1e3},
    ],
)
def test_matrix_free_lasso_matches_dense_lasso(force_matrix_free, is_complex, options):
    A, X, _ = make_small_problem(is_complex, noise=0.02 * (options.get("alpha") != 0))
    options = {"alpha": 0.05, "tol": 1e-8} | options
    X = np.vstack([X, 0 * X[:1]])
    solver = LassoRecovery(aslinearoperator(A), **options).fit(X)
    assert solver.sensing_.is_matrix_free
    expected = LassoRecovery(A, **options).fit(X).predict(X)
    assert_allclose(solver.predict(X), expected, atol=3e-3)
    assert_allclose(solver.predict(X[1:2]), solver.predict(X)[1:2], atol=1e-9)


def test_unconverged_duality_gap_warns(force_matrix_free):
    A, X, _ = make_small_problem()
    with pytest.warns(ConvergenceWarning, match="3 of 3"):
        LassoRecovery(aslinearoperator(A), alpha=0.01, max_iter=10).fit(X).predict(X)


def test_matrix_free_omp_matches_dense_omp_for_small_support(force_matrix_free):
    A, X, _ = make_small_problem()
    A /= np.linalg.norm(A, axis=0)
    codes = OMPRecovery(aslinearoperator(A), n_nonzero_coefs=6).fit(X).transform(X)
    expected = OMPRecovery(dictionary=A.T, n_nonzero_coefs=6).fit(X).transform(X)
    assert_allclose(codes, expected, atol=1e-8)


@pytest.mark.parametrize("cls", SOLVERS)
def test_solver_recovers_wavelet_codes_at_small_scale_and_under_noise(cls):
    rng = np.random.default_rng(0)
    W = WaveletOperator(GRID, "db2")
    A = HadamardOperator(
        GRID, rng.permutation(128**2)[:2400], gains=rng.choice([-1, 1], GRID)
    )
    codes = make_sparse_signals(1, 96**2, n_nonzero_coefs=150, random_state=0)
    y = W.apply_adjoint(codes)
    X = np.vstack([1e-6 * A.apply(y), 0 * A.apply(y)])
    solver = cls(A, W).fit(X)
    estimates = solver.predict(X)
    assert reconstruction_snr(1e-6 * y, estimates[:1]) > 60
    assert not estimates[1].any()
    assert solver.sensing_matrix_.shape == A.shape
    noisy = (A.apply(y) + rng.normal(0, 0.003, 2400)).astype("float32")
    for variance in None, 0.003**2:
        estimates = cls(A, W, noise_variance=variance).fit(noisy).transform(noisy)
        assert estimates.dtype == "float32"
        assert reconstruction_snr(codes, estimates) > (17 if cls is LassoRecovery else 25)


@pytest.mark.parametrize("cls", SOLVERS)
def test_real_constraint_recovers_signals_from_fewer_fourier_samples(
    force_matrix_free, cls
):
    y = make_sparse_signals(1, 4096, n_nonzero_coefs=150, random_state=0)
    A = FourierOperator(np.random.default_rng(0).random(4096) < 0.1)
    X = A.apply(y)
    estimates = cls(A, real=True).fit(X).predict(X)
    assert estimates.dtype == float
    assert reconstruction_snr(y, estimates) > 50


@pytest.mark.parametrize("cls", [*SOLVERS, SBLRecovery])
def test_real_constraint_gives_real_estimates_and_rejects_complex_signals(cls):
    A, X, y = make_small_problem(is_complex=True)
    estimates = cls(A, real=True).fit(X).predict(X)
    assert reconstruction_snr(y, estimates) > 20
    assert estimates.dtype == float
    with pytest.raises(ValueError, match="real=True"):
        cls(A, real=True).fit(1j * X, 1j * y)


def test_matrix_free_omp_supports_masked_input_and_noise_covariance(
    force_matrix_free, monkeypatch
):
    monkeypatch.setattr("skcsen.operators._sensing.MAX_DENSE_OPERATOR_SIZE", 0)
    A, X, y = make_small_problem(noise=0)
    masked = np.ma.array(X + 50 * np.eye(3, 60), mask=np.eye(3, 60))
    solver = OMPRecovery(aslinearoperator(A), n_nonzero_coefs=20).fit(X)
    assert_allclose(solver.predict(masked), y, atol=1e-6)
    X_common_noise = X + np.random.default_rng(0).normal(size=(3, 1))
    solver.set_params(noise_variance=1 + 1e-6 * np.eye(60)).fit(X)
    assert_allclose(solver.predict(X_common_noise), y, atol=1e-3)


def test_supervised_fit_estimates_noise_and_rejects_mismatched_operator(force_matrix_free):
    A, X, y = make_small_problem()
    assert 2e-4 < OMPRecovery(aslinearoperator(A)).fit(X, y).noise_.variance < 6e-4
    with pytest.raises(ValueError, match="contradict"):
        OMPRecovery(aslinearoperator(2 * A)).fit(X, y)


@pytest.mark.parametrize(
    "kind", ["Fourier", "no dictionary", "pixels", "binary Hadamard", "blur"]
)
def test_vamp_psnr_matches_or_exceeds_ridge_psnr(kind):
    rng = np.random.default_rng(0)
    grid = (64, 64)
    A = {
        "pixels": SamplingOperator(rng.random(grid) < 0.3),
        "binary Hadamard": HadamardOperator(
            grid, hadamard_order(grid, "variable", random_state=0)[:1200], binary=True
        ),
        "blur": ConvolutionOperator(np.ones((4, 4)) / 16, grid),
    }.get(kind, FourierOperator(variable_density_mask(grid, 0.3, random_state=0)))
    y = make_dead_leaves(1, grid, random_state=1).reshape(1, -1)
    X = A.apply(y) + rng.normal(0, 0.01, A.shape[0])
    W = None if kind == "no dictionary" else WaveletOperator(grid, "db4")
    estimates, deviations = VAMPRecovery(A, W).fit(X).predict(X, return_std=True)
    ridge_psnr = max(psnr(y, A.ridge(X, penalty)) for penalty in (1e-6, 1e-2))
    assert psnr(y, estimates) > ridge_psnr + (-0.3 if W is None else 0)
    assert W is None or 0.3 < np.sqrt(np.mean(deviations**2)) / np.std(estimates - y) < 3


def test_vamp_deblurring_is_within_2_db_of_best_ridge_at_low_noise():
    taps = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    grid = (64, 64)
    A = ConvolutionOperator(np.outer(taps, taps), grid)
    y = make_dead_leaves(1, grid, random_state=1)
    X = A.apply(y) + np.random.default_rng(0).normal(0, 1e-4, 4096)
    estimates = VAMPRecovery(A, WaveletOperator(grid, "db4")).fit(X).predict(X)
    ridge_psnr = max(psnr(y, A.ridge(X, penalty)) for penalty in np.logspace(-9, -3, 7))
    assert psnr(y, estimates) > ridge_psnr - 2


@pytest.mark.parametrize("cls", SOLVERS)
def test_peak_memory_is_bounded_by_multiple_of_signal_size(cls):
    y = make_sparse_signals(1, 2**14, n_nonzero_coefs=5, random_state=0)
    A = HadamardOperator(2**14, np.random.default_rng(0).permutation(2**14)[:4000])
    solver = cls(A, noise_variance=0)
    X = A.apply(y)
    tracemalloc.start()
    estimates = solver.fit(X).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reconstruction_snr(y, estimates) > 30
    assert peak < 100 * y.nbytes


def test_matrix_free_vamp_recovers_support():
    y = make_sparse_signals(1, 8192, n_nonzero_coefs=200, amplitudes="sign", random_state=0)
    A = HadamardOperator(8192, np.random.default_rng(0).permutation(8192)[:2000])
    X = A.apply(y) + np.random.default_rng(0).normal(0, 0.02, 2000)
    assert_array_equal(VAMPRecovery(A).fit(X).predict_support(X), y != 0)


def test_dense_solver_memory_error_suggests_matrix_free_solver():
    A = FourierOperator(variable_density_mask((256, 256), random_state=0))
    for solver in SBLRecovery(A), VAMPRecovery(A, prior=ImagePrior()):
        with pytest.raises(MemoryError, match="PlugAndPlayRecovery"):
            solver.fit(np.ones((1, A.shape[0])))
