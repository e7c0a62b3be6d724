"""Contract tests that apply to every sparse solver."""

import gc
import signal
import sys
import tracemalloc

import numpy as np
import pytest
from discovery import has_attributes, parametrize_estimators
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score

from skcsen import CompressiveSensor
from skcsen.datasets import make_sparse_signals

# Exclude unrolled and sampling solvers, which are inexact without training signals.
pytestmark = parametrize_estimators(
    has_attributes("predict_support", "noise_variance"),
    lambda e: not (has_attributes("n_layers")(e) or has_attributes("n_draws")(e)),
    name="Solver",
)


def get_tolerance(Solver, tolerance):
    """Return `tolerance`, raised to at least 2e-5 for Bayesian solvers.

    They converge only to `tol`, and their prior shrinks the solution of a small problem.
    """
    if has_attributes("predict_proba")(Solver()) or has_attributes("variant")(Solver()):
        return max(tolerance, 2e-5)
    return tolerance


def make_problem(kind="gaussian", amplitudes="gaussian", n_rows=20, **options):
    y = make_sparse_signals(
        n_rows, 61, n_nonzero_coefs=3, amplitudes=amplitudes, random_state=0
    )
    sensor = CompressiveSensor(kind, measurement_rate=0.6, random_state=0, **options).fit(y)
    return sensor.components_, sensor.transform(y), y


@pytest.mark.parametrize(
    "kind", ["gaussian", "bernoulli", "hadamard", "sparse_binary", "fourier"]
)
def test_default_parameters_recover_noiseless_signals_exactly(Solver, kind):
    A, X, y = make_problem(kind, "complex" if kind == "fourier" else "gaussian")
    solver = Solver(A).fit(X)
    assert_allclose(solver.predict(X), y, atol=get_tolerance(Solver, 1e-7))
    assert_array_equal(solver.predict_support(X), y != 0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_large_problem_is_recovered_with_scalar_variance(Solver, dtype):
    y = make_sparse_signals(20, 200, n_nonzero_coefs=8, amplitudes="sign", random_state=0)
    A = np.random.default_rng(0).normal(size=(90, 200))
    X = (y @ A.T).astype(dtype)
    solver = Solver(A).fit(X)
    assert not hasattr(solver, "statistics_") or solver._problem.uses_scalar_variance
    assert_allclose(solver.predict(X), y, atol=1e-3)
    assert_array_equal(solver.predict_support(X), y != 0)


def test_complex64_input_gives_complex64_codes(Solver):
    A, X, y = make_problem("fourier", "complex")
    codes = Solver(A).fit_transform(X.astype("complex64"))
    assert codes.dtype == "complex64"
    assert_allclose(codes, y, atol=1e-4)


def test_complex_matrix_gives_real_estimates_of_real_signals(Solver):
    A, X, y = make_problem("fourier", "positive")
    has_positive = has_attributes("positive")(Solver())
    positive_solvers = [Solver(A, positive=True).fit(X)] if has_positive else []
    for solver in (Solver(A).fit(X, y), *positive_solvers):
        assert solver.predict(X).dtype == float
        assert_allclose(solver.predict(X), y, atol=get_tolerance(Solver, 1e-7))


def test_positive_constraint_gives_nonnegative_codes(Solver):
    if not has_attributes("positive")(Solver()):
        pytest.skip("The solver has no `positive` parameter.")
    A, X, _ = make_problem(snr=10)
    codes = Solver(A, positive=True).fit_transform(np.vstack([X, -np.abs(X)]))
    assert codes.min() == 0 < codes.max()


def test_solver_recovers_codes_in_unnormalised_dictionary(Solver):
    A, _, codes = make_problem()
    atom_scales = np.logspace(-3, 3, 61)
    dictionary = np.random.default_rng(1).normal(size=(61, 61)) * atom_scales[:, None]
    codes = codes / atom_scales
    signals = codes @ dictionary
    solver = Solver(A, dictionary).fit(signals @ A.T)
    tolerance = get_tolerance(Solver, 1e-7)
    assert_allclose(
        solver.transform(signals @ A.T) * atom_scales, codes * atom_scales, atol=tolerance
    )
    assert_allclose(solver.predict(signals @ A.T), signals, atol=10 * tolerance)
    codes_without_matrix = Solver(dictionary=dictionary).fit_transform(signals)
    assert_allclose(codes_without_matrix * atom_scales, codes * atom_scales, atol=tolerance)


def test_dictionary_estimator_is_fitted_on_training_signals(Solver):
    A, _, _ = make_problem()
    rng = np.random.default_rng(0)
    y = rng.normal(size=(30, 4)) @ rng.normal(size=(4, 61))
    solver = Solver(A, TruncatedSVD(4)).fit(y @ A.T, y)
    # Solvers with `predict_proba` estimate the amplitude distribution from only 30 rows.
    tolerance = (
        2e-3 if has_attributes("predict_proba")(solver) else get_tolerance(Solver, 1e-7)
    )
    assert_allclose(solver.predict(y @ A.T), y, atol=tolerance)
    frozen = Solver(A, FrozenEstimator(TruncatedSVD(4).fit(y))).fit(y @ A.T)
    assert_allclose(frozen.predict(y @ A.T), y, atol=get_tolerance(Solver, 1e-7))
    with pytest.raises(ValueError, match="requires training signals"):
        solver.fit(y @ A.T)


def test_transposed_dictionary_raises(Solver):
    with pytest.raises(ValueError, match=r"\(3, 5\).*transpose"):
        Solver(dictionary=np.ones((3, 5))).fit(np.ones((1, 3)))


def test_sensing_matrix_is_estimated_from_training_data(Solver):
    A, _, y = make_problem(n_rows=400)
    y[:, 5] = 0  # a feature that is always zero must not affect the other columns
    solver = Solver().fit(y @ A.T, y)
    assert_allclose(solver.sensing_matrix_, A * (np.arange(61) != 5), atol=1e-10)
    assert_allclose(solver.predict(y[:10] @ A.T), y[:10], atol=get_tolerance(Solver, 1e-7))
    with pytest.raises(ValueError, match="cannot determine sensing_matrix"):
        solver.fit(y[:30] @ A.T, y[:30])


def test_score_accepts_images_and_matches_variance_weighted_r2(Solver):
    rng = np.random.default_rng(0)
    y = make_sparse_signals(30, 63, random_state=0) * (np.arange(63) > 0)
    A = rng.normal(size=(20, 63))
    weights = rng.random(30)
    solver = Solver(A).fit(y @ A.T, y.reshape(30, 7, 9))
    errors = np.average((y - solver.predict(y @ A.T)) ** 2, axis=0, weights=weights)
    total_variance = np.cov(y.T, aweights=weights, bias=True).trace()
    score = solver.score(y @ A.T, y.reshape(30, 7, 9), weights)
    assert score == pytest.approx(1 - errors.sum() / total_variance)
    solver = Solver(np.eye(63)).fit(y)
    y_noisy = y + 0.3 * rng.normal(size=y.shape)
    expected = r2_score(y_noisy, solver.predict(y), multioutput="variance_weighted")
    assert 0.2 < expected < 0.8
    assert solver.score(y, y_noisy) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("gain", [1e-12, 1, 1e12])
@pytest.mark.parametrize("signal_scale", [1e-12, 1, 1e12])
def test_codes_are_equivariant_to_matrix_and_signal_scale(
    Solver, dtype, gain, signal_scale
):
    x = np.array([[3, 0, 1]]) * signal_scale
    code = Solver((gain * np.eye(3)).astype(dtype)).fit_transform((gain * x).astype(dtype))
    assert_allclose(code, x, rtol=1e-5)


def test_determined_system_recovers_dense_signal(Solver):
    assert_allclose(
        Solver(np.eye(3)).fit_transform([[3, 2, 1]]),
        [[3, 2, 1]],
        rtol=get_tolerance(Solver, 1e-7),
    )


def test_uint8_input_does_not_overflow(Solver):
    A = np.array([[200], [200]], "uint8")
    X = np.array([[100, 100]], "uint8")
    assert_allclose(Solver(A).fit_transform(X), [[0.5]], rtol=get_tolerance(Solver, 1e-7))


def test_duplicate_and_zero_atoms_give_zero_residual(Solver):
    A = np.array([[1, 1, 0, 0], [0, 0, 1, 0]])
    assert_allclose(
        Solver(A).fit_transform([[2, 1]]) @ A.T, [[2, 1]], rtol=get_tolerance(Solver, 1e-7)
    )


@pytest.mark.parametrize("kind", ["gaussian", "fourier"])
def test_pure_noise_gives_empty_supports(Solver, kind):
    sensor = CompressiveSensor(kind, noise_variance=4, random_state=0)
    # MAP-OMP's false alarm rate is 0.016. With 500 rows (standard error 0.006), that is
    # indistinguishable from the bound of 0.02.
    row_count = 3000 if has_attributes("variant")(Solver()) else 500
    X = sensor.fit_transform(np.zeros((row_count, 128)))
    masks = Solver(sensor.components_, noise_variance=4).fit(X[:500]).predict_support(X)
    assert masks.any(axis=1).mean() < 0.02


def test_codes_are_independent_of_n_jobs_and_gram_matrix_caching(Solver, monkeypatch):
    A, X, _ = make_problem(n_rows=60, snr=20)
    expected = Solver(A).fit_transform(X)
    assert_allclose(Solver(A, n_jobs=2).fit_transform(X), expected, atol=1e-10)
    monkeypatch.setattr("skcsen.operators._sensing.MAX_GRAM_BYTES", 0)
    assert_allclose(Solver(A).fit_transform(X), expected, atol=1e-10)


def test_large_dictionary_is_solved_without_gram_matrix(Solver):
    A = np.random.default_rng(0).normal(size=(60, 40_000))
    y = make_sparse_signals(2, 40_000, n_nonzero_coefs=2, amplitudes="sign", random_state=0)
    assert_allclose(Solver(A).fit_transform(y @ A.T), y, atol=get_tolerance(Solver, 1e-8))


@pytest.mark.slow
def test_peak_memory_is_independent_of_row_count(Solver):
    A = np.random.default_rng(0).normal(size=(6, 512))
    solver = Solver(A).fit(A.T)

    def measure_memory_overhead(n_rows):
        X = np.resize(A.T, (n_rows, 6))
        # Zero rows need the same memory as other rows, but no iterations.
        X[np.arange(n_rows) % 40 > 0] = 0
        tracemalloc.start()
        masks = solver.predict_support(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - masks.nbytes

    measure_memory_overhead(1)
    assert measure_memory_overhead(10_000) < 1.2 * measure_memory_overhead(2000)


@pytest.mark.skipif(sys.platform == "win32", reason="Needs an interval timer.")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_keyboard_interrupt_stops_prediction_and_preserves_state(Solver, n_jobs):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(200, 800))
    X = rng.normal(size=(10_000, 200))  # solving these rows takes seconds
    solver = Solver(A, n_jobs=n_jobs).fit(X)
    expected = solver.predict(X[:2])
    gc.disable()  # a KeyboardInterrupt raised in a gc callback would be ignored
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            solver.predict_support(X)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
        gc.enable()
    assert_array_equal(solver.predict(X[:2]), expected)


def test_ill_conditioned_system_does_not_amplify_noise(Solver):
    distances = np.subtract.outer(np.linspace(0, 1, 30), np.linspace(0, 1, 20))
    A = np.exp(-((distances / 0.2) ** 2))
    X = np.random.default_rng(0).normal(size=(100, 30))
    assert np.quantile(np.abs(Solver(A).fit_transform(X)).max(axis=1), 0.95) < 10
    clean = 10 * A.T[np.arange(100) % 20]
    errors = Solver(A).fit_transform(clean + X) @ A.T - clean
    noise_norm = np.sqrt(30)
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.6 * noise_norm


def test_atom_selection_normalises_column_norms(Solver):
    solver = Solver([[1, 10], [0, 10]])
    if has_attributes("n_nonzero_coefs")(solver):
        solver.set_params(n_nonzero_coefs=1)
    assert_allclose(solver.fit_transform([[1, 0]]), [[1, 0]], atol=1e-4)
