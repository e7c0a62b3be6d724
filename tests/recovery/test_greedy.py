import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls
from sklearn.linear_model import orthogonal_mp

from skcsen import CoSaMPRecovery, LassoRecovery, OMPRecovery, dct_dictionary
from skcsen._solvers.pursuit import MIN_MIXED_VALUES
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import reconstruction_snr, support_f1_score

seeds = st.integers(0, 2**32 - 1)
parametrize_greedy_solvers = pytest.mark.parametrize(
    "Solver", [OMPRecovery, CoSaMPRecovery]
)


def make_problem(m, n, k, noise=0.0, amplitudes="sign", n_rows=40):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(m, n))
    A /= np.linalg.norm(A, axis=0)
    y = make_sparse_signals(
        n_rows, n, n_nonzero_coefs=k, amplitudes=amplitudes, random_state=0
    )
    return A, y @ A.T + rng.normal(0, noise, (n_rows, m)), y


def run_reference_omp(A, x, k, positive):
    """Run textbook OMP for at most `k` atoms, with an NNLS refit if `positive`."""
    code = np.zeros(A.shape[1], A.dtype)
    support = []
    while len(support) < k:
        correlations = A.conj().T @ (x - A @ code) / np.linalg.norm(A, axis=0)
        scores = correlations if positive else np.abs(correlations)
        if scores.max() < 1e-10:
            break
        support.append(scores.argmax())
        code[support] = (
            nnls(A[:, support], x)[0] if positive else np.linalg.pinv(A[:, support]) @ x
        )
        support = list(np.flatnonzero(code))
    return code


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(20, 37, 5), (64, 256, 8), (150, 500, 60)])
def test_omp_matches_sklearn(shape, dtype):
    A, X, _ = make_problem(*shape, noise=0.05, amplitudes="gaussian", n_rows=10)
    expected = orthogonal_mp(A, X.T, n_nonzero_coefs=shape[2]).T
    codes = OMPRecovery(A, n_nonzero_coefs=shape[2]).fit_transform(X.astype(dtype))
    assert_array_equal(codes != 0, expected != 0)
    assert_allclose(codes, expected, atol=1e4 * np.finfo(dtype).eps)


@given(seeds, st.sampled_from(["real", "complex", "positive"]))
def test_omp_matches_reference_implementation(seed, kind):
    rng = np.random.default_rng(seed)
    # Coherent atoms of unequal norm force OMP with positive=True to remove some atoms.
    A = (rng.normal(size=(40, 300)) + 1) * rng.uniform(0.1, 10, 300)
    x = rng.normal(1, 1, 40)
    if kind == "complex":
        A = A + 1j * rng.normal(size=A.shape)
        x = x * np.exp(1j * np.arange(40))
    omp = OMPRecovery(A, n_nonzero_coefs=20, positive=kind == "positive")
    expected = run_reference_omp(A, x, 20, positive=kind == "positive")
    assert_allclose(omp.fit_transform([x])[0], expected, atol=1e-8)


@given(seeds)
def test_positive_omp_without_sparsity_limit_matches_nnls(seed):
    rng = np.random.default_rng(seed)
    A = rng.random((30, 20))
    x = rng.random(30)
    code = OMPRecovery(A, n_nonzero_coefs=20, positive=True).fit_transform([x])[0]
    assert_allclose(code, nnls(A, x)[0], atol=1e-9)


def run_reference_cosamp_step(A, x, code, k):
    correlations = np.abs(A.T @ (x - A @ code)) * (code == 0)
    merged = np.union1d(np.flatnonzero(code), np.argsort(-correlations)[: 2 * k])
    pruned_support = merged[np.argsort(-np.abs(np.linalg.pinv(A[:, merged]) @ x))[:k]]
    code = np.zeros_like(code)
    code[pruned_support] = np.linalg.pinv(A[:, pruned_support]) @ x
    return code


@pytest.mark.filterwarnings("ignore:CoSaMPRecovery did not converge")
def test_cosamp_matches_reference_implementation():
    A, X, _ = make_problem(64, 256, 10, noise=0.05, n_rows=10)
    codes = CoSaMPRecovery(A, n_nonzero_coefs=10, max_iter=2).fit_transform(X)
    for x, code in zip(X, codes, strict=True):
        first_iterate = run_reference_cosamp_step(A, x, np.zeros(256), 10)
        iterates = [first_iterate, run_reference_cosamp_step(A, x, first_iterate, 10)]
        expected = min(iterates, key=lambda iterate: np.linalg.norm(x - A @ iterate))
        assert_allclose(code, expected, atol=1e-9)


@parametrize_greedy_solvers
@pytest.mark.parametrize("options", [{}, {"noise_variance": 0.02**2}])
def test_pursuit_stops_at_noise_level(Solver, options):
    A, X, y = make_problem(100, 256, 8, noise=0.02)
    solver = Solver(A, **options).fit(X)
    assert support_f1_score(y, solver.predict_support(X)) > 0.96
    assert reconstruction_snr(y, solver.predict(X)) > 30


@parametrize_greedy_solvers
def test_pursuit_recovers_support_despite_large_coefficient(Solver):
    A, X, y = make_problem(128, 256, 12, noise=0.01)
    X = X + (1000 - y[:, :1]) * A[:, 0]
    y[:, 0] = 1000
    assert support_f1_score(y, Solver(A).fit(X).predict_support(X)) > 0.96


@parametrize_greedy_solvers
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_tol_is_relative_to_measurement_norm(Solver, dtype):
    A, X, _ = make_problem(64, 256, 6, noise=1e-4, amplitudes="gaussian")
    codes = Solver(A, tol=2e-3).fit_transform((1e6 * X).astype(dtype)) / 1e6
    residual_norms = np.linalg.norm(X - codes @ A.T, axis=1)
    assert (residual_norms <= 2e-3 * np.linalg.norm(X, axis=1)).all()
    assert np.count_nonzero(codes, axis=1).max() <= 7


@parametrize_greedy_solvers
@pytest.mark.parametrize("options", [{}, {"noise_variance": 1e-9}, {"tol": 1e-3}])
def test_n_nonzero_coefs_limits_support_size_under_every_stopping_rule(Solver, options):
    A, X, _ = make_problem(64, 256, 8)
    supports = Solver(A, n_nonzero_coefs=3, **options).fit(X).predict_support(X)
    assert supports.sum(axis=1).max() == 3


@parametrize_greedy_solvers
def test_pursuit_stops_at_zero_residual(Solver):
    A, X, y = make_problem(64, 256, 4)
    assert_array_equal(Solver(A, n_nonzero_coefs=12).fit(X).predict_support(X), y != 0)


@parametrize_greedy_solvers
def test_atom_selection_normalises_column_norms(Solver):
    assert_allclose(
        Solver([[1, 10], [0, 10]], n_nonzero_coefs=1).fit_transform([[1, 0]]), [[1, 0]]
    )


@parametrize_greedy_solvers
def test_pursuit_accepts_n_nonzero_coefs_above_matrix_rank(Solver):
    assert_allclose(
        Solver([[1, 1, 0], [0, 0, 1]], n_nonzero_coefs=3).fit_transform([[2, 1]]),
        [[2, 0, 1]],
    )


@parametrize_greedy_solvers
def test_n_nonzero_coefs_above_atom_count_raises(Solver):
    with pytest.raises(ValueError, match="n_nonzero_coefs"):
        Solver(np.eye(3), n_nonzero_coefs=5).fit(np.eye(3))


parametrize_all_solvers = pytest.mark.parametrize(
    "Solver", [OMPRecovery, CoSaMPRecovery, LassoRecovery]
)


def make_matrix(kind, m, n, is_complex=False):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(m, n))
    A = A + 1j * rng.normal(size=(m, n)) if is_complex else A
    U, _, Vh = np.linalg.svd(A, full_matrices=False)
    return {
        "gaussian": A,
        "orthonormal": U @ Vh,
        "unequal rows": A * np.logspace(0, -3, m)[:, None],
        "unequal columns": A * np.logspace(0, -2, n),
        "one high-gain row": A * np.r_[30, np.ones(m - 1)][:, None],
        "ill-conditioned": U * np.logspace(0, -3, len(Vh)) @ Vh,
    }[kind]


def make_measurements_and_signals(A, noise=0.0, n_rows=40):
    y = make_sparse_signals(n_rows, A.shape[1], n_nonzero_coefs=5, random_state=0)
    X = y @ A.T
    return X + noise * X.std() * np.random.default_rng(1).normal(size=X.shape), y


@parametrize_all_solvers
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize("kind", ["unequal rows", "one high-gain row", "ill-conditioned"])
def test_noiseless_recovery_is_exact_for_ill_conditioned_matrix(Solver, kind, dtype):
    A = make_matrix(kind, 32, 64, dtype == "complex128")
    X, y = make_measurements_and_signals(A)
    codes = Solver(A).fit_transform(X.astype(dtype))
    assert_allclose(codes, y, atol=1e-3 if dtype == "float32" else 1e-6)


@parametrize_greedy_solvers
@pytest.mark.parametrize(
    "options", [{"n_nonzero_coefs": 5}, {"noise_variance": 1e-14}, {"tol": 1e-6}]
)
def test_every_stopping_rule_recovers_signals_with_unequal_row_norms(Solver, options):
    A = make_matrix("unequal rows", 32, 64)
    X, y = make_measurements_and_signals(A)
    assert_allclose(Solver(A, **options).fit_transform(X), y, atol=1e-4)


@parametrize_greedy_solvers
@pytest.mark.parametrize("kind", ["unequal rows", "ill-conditioned"])
def test_noisy_ill_conditioned_recovery_is_accurate_and_scale_equivariant(Solver, kind):
    A = make_matrix(kind, 32, 64)
    X, y = make_measurements_and_signals(A, 0.01)
    solver = Solver(A).fit(X)
    codes = solver.predict(X)
    assert np.median(reconstruction_snr(y, codes, average=False)) > 35
    assert_allclose([solver.predict([1e9 * x])[0] / 1e9 for x in X], codes, atol=1e-9)


@pytest.mark.parametrize("n_nonzero_coefs", [None, 20])
def test_cosamp_interpolates_missing_interval_with_bounded_amplitude(n_nonzero_coefs):
    rng = np.random.default_rng(0)
    times = np.arange(128)
    cycles = rng.uniform(1, 25, (50, 2, 1))
    phases = rng.uniform(0, 7, (50, 2, 1))
    y = np.cos(2 * np.pi * cycles * times / 128 + phases).sum(axis=1)
    A = np.delete(np.eye(128), slice(52, 76), axis=0)
    solver = CoSaMPRecovery(A, dct_dictionary(128), n_nonzero_coefs=n_nonzero_coefs)
    estimates = solver.fit(y @ A.T).predict(y @ A.T)
    peaks = np.abs(estimates).max(axis=1)
    assert np.median(peaks) == pytest.approx(2, abs=0.1)
    assert peaks.max() < 4
    assert reconstruction_snr(y, estimates) > reconstruction_snr(y, y @ A.T @ A) + 2


@parametrize_all_solvers
@pytest.mark.parametrize(
    ("kind", "m", "dtype"),
    [
        ("gaussian", 64, "float64"),
        ("gaussian", 64, "float32"),
        ("orthonormal", 64, "complex128"),
        ("unequal rows", 64, "float64"),
        ("unequal columns", 64, "float64"),
        ("ill-conditioned", 64, "complex128"),
        ("ill-conditioned", 70, "float64"),
    ],
)
def test_determined_system_recovers_dense_signals(Solver, kind, m, dtype):
    A = make_matrix(kind, m, 64, dtype == "complex128")
    y = np.random.default_rng(1).normal(size=(12 if dtype == "complex128" else 60, 64))
    estimates = Solver(A).fit_transform((y @ A.T).astype(dtype))
    assert_allclose(estimates, y, atol=1e-2 if dtype == "float32" else 1e-6)


@parametrize_all_solvers
def test_square_system_recovers_compressible_signals(Solver):
    A = make_matrix("gaussian", 64, 64)
    y = np.random.default_rng(1).normal(size=(60, 64)).cumsum(axis=1)
    estimates = Solver(A, dct_dictionary(64)).fit(y @ A.T).predict(y @ A.T)
    assert np.mean(reconstruction_snr(y, estimates, average=False) > 100) > 0.9


@parametrize_greedy_solvers
@pytest.mark.parametrize("kind", ["gaussian", "orthonormal", "ill-conditioned"])
def test_square_system_does_not_amplify_noise(Solver, kind):
    A = make_matrix(kind, 64, 64)
    X, y = make_measurements_and_signals(A, 0.01)
    assert np.median(reconstruction_snr(y, Solver(A).fit_transform(X), average=False)) > 45
    y = np.random.default_rng(2).normal(size=(40, 64))
    X = y @ A.T + 0.1 * (y @ A.T).std() * np.random.default_rng(3).normal(size=y.shape)
    assert np.median(reconstruction_snr(y, Solver(A).fit_transform(X), average=False)) > 2


@parametrize_all_solvers
@pytest.mark.parametrize("kind", ["gaussian", "unequal rows"])
def test_positive_constraint_holds_for_square_system(Solver, kind):
    A = make_matrix(kind, 64, 64)
    y = np.random.default_rng(1).normal(size=(20, 64))
    solver = Solver(A, positive=True).fit(y @ A.T)
    assert solver.predict(y @ A.T).min() == 0
    assert_allclose(solver.predict(np.abs(y) @ A.T), np.abs(y), atol=1e-3)


@pytest.mark.parametrize("kind", ["noisy", "exact", "wide range", "low noise", "coherent"])
@pytest.mark.parametrize("scale", [1, 1e-60])
def test_mixed_precision_omp_matches_float64_reference(kind, scale):
    noise = {"noisy": 0.02, "low noise": 1e-9, "coherent": 1e-4}.get(kind, 0)
    A, X, y = make_problem(90, 400, 5, noise, "gaussian", n_rows=8)
    assert A.size >= MIN_MIXED_VALUES
    if kind == "wide range":
        X = X + 1e9 * A[:, 0]
    if kind == "coherent":
        A = A + 300 * A[:, :1]
        X = y @ A.T + noise * X
    n_nonzero_coefs = 9 if noise else 6
    codes = OMPRecovery(dictionary=A.T, n_nonzero_coefs=n_nonzero_coefs).fit_transform(
        scale * X
    )
    for x, code in zip(X, codes / scale, strict=True):
        expected = run_reference_omp(A, x, n_nonzero_coefs, positive=False)
        atol = 1e-12 * np.linalg.norm(x) * (1e4 if kind == "coherent" else 1)
        assert_allclose(code, expected, atol=atol)


@pytest.mark.parametrize("has_large_coefs", [False, True])
def test_omp_enables_early_stopping_only_without_snr_loss(has_large_coefs):
    A, _, y = make_problem(200, 800, 34 if has_large_coefs else 10, n_rows=400)
    # After ten large coefficients, the small ones resemble noise for many iterations.
    y[:, :10] += 10 * has_large_coefs
    X = y @ A.T + np.random.default_rng(1).normal(0, 0.02, (400, 200))
    solver = OMPRecovery(A).fit(X)
    baseline = OMPRecovery(A).fit(X[:1])  # one row is too few to enable early stopping
    assert (solver.patience_ == 0) == has_large_coefs
    snr = reconstruction_snr(y[:60], solver.predict(X[:60]))
    baseline_snr = reconstruction_snr(y[:60], baseline.predict(X[:60]))
    assert snr > baseline_snr - 0.1 > 25
    fixed_sparsity_solver = solver.set_params(n_nonzero_coefs=80)
    assert_array_equal(fixed_sparsity_solver.predict_support(X[:3]).sum(axis=1), 80)
