import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from synthetic import solve_without_fallback

from skcsen import (
    IndependentSupportPrior,
    LassoRecovery,
    MapOMPRecovery,
    MixturePrior,
    MixtureRecovery,
    RBMSupportPrior,
    VAMPRecovery,
    dct_dictionary,
)
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import reconstruction_snr, support_f1_score


def make_random_walks(n_rows, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, 48)).cumsum(axis=1)


def make_bumps(n_rows, seed=0):
    centers = np.random.default_rng(seed).uniform(0, 48, (3, n_rows, 1))
    return np.maximum(3 - np.abs(np.arange(48) - centers), 0).sum(axis=0)


def measure_signals(y, n_measurements=20, seed=1, is_complex=False):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(n_measurements, 48, 2)) @ [1, 1j * is_complex or 0]
    return A, y @ A.T + rng.normal(0, 0.05, (len(y), n_measurements))


def compute_snr(solver, X, y):
    return reconstruction_snr(y, solver.predict(X))


@pytest.mark.parametrize("phase", [1, np.exp(1j)], ids=["real", "complex"])
@pytest.mark.parametrize("is_complex", [False, True], ids=["real matrix", "complex matrix"])
@pytest.mark.parametrize(
    ("make_signals", "method"), [(make_random_walks, "mixture"), (make_bumps, "joined")]
)
def test_frozen_mixture_prior_generalizes_across_matrices(
    make_signals, method, is_complex, phase
):
    y = make_signals(600) * phase
    y_test = make_signals(60, 5) * phase
    prior = FrozenEstimator(MixturePrior(random_state=0).fit(y))
    A, X = measure_signals(
        np.vstack([y_test, y]), 12 if is_complex else 20, is_complex=is_complex
    )
    solver = VAMPRecovery(A, prior=prior, noise_variance=0.0025)
    if np.iscomplexobj(y) and not is_complex:
        with pytest.raises(ValueError, match="complex sensing_matrix"):
            solver.fit(X.real)
        return
    signals, stds = solver.fit(X[:1]).predict(X[:60], return_std=True)
    assert (solver.method_, signals.dtype) == (method, y.dtype)
    baseline = VAMPRecovery(A, method=method, random_state=0).fit(X[60:], y)
    assert (
        reconstruction_snr(y_test, signals) > compute_snr(baseline, X[:60], y_test) - 2 > 3
    )
    assert np.mean(np.abs(signals - y_test) < 1.645 * stds) > 0.8


@pytest.mark.parametrize("dictionary", [None, dct_dictionary(48)], ids=["plain", "DCT"])
@pytest.mark.parametrize("method", ["passing", "joined", "mixture"])
def test_selected_prior_is_reusable_when_frozen(method, dictionary):
    y = make_random_walks(300) if method == "mixture" else make_bumps(300)
    y = y if dictionary is None or method == "mixture" else y @ dictionary
    A, X = measure_signals(y)
    solver = VAMPRecovery(A, dictionary, method=method, random_state=0).fit(X, y)
    expected_type = IndependentSupportPrior if method == "passing" else MixturePrior
    assert (solver.method_, type(solver.prior_)) == (method, expected_type)
    frozen_solver = VAMPRecovery(A, dictionary, prior=FrozenEstimator(solver.prior_)).fit(
        X, y
    )
    assert frozen_solver.method_ == method
    assert_allclose(frozen_solver.predict(X[:30]), solver.predict(X[:30]), atol=1e-8)
    assert solver.score(X[:30], y[:30]) > 0.6


def test_vamp_mixture_method_matches_mixture_recovery():
    y = make_random_walks(400) * np.linspace(0.1, 1, 48) ** np.resize([1, -1], 400)[:, None]
    A, X = measure_signals(y)
    solvers = VAMPRecovery(A, method="mixture"), MixtureRecovery(A)
    result, expected = (
        solver.set_params(random_state=0).fit(X, y).predict(X, return_std=True)
        for solver in solvers
    )
    assert solvers[1].n_components_ > 1
    assert_allclose(result, expected, atol=1e-6)


def test_explicit_method_skips_model_selection(monkeypatch):
    y = make_random_walks(100)
    A, X = measure_signals(y)
    monkeypatch.setattr("skcsen._solvers.posterior.run_vamp", None)
    assert VAMPRecovery(A, method="mixture").fit(X, y).score(X, y) > 0.9
    monkeypatch.undo()
    monkeypatch.setattr("skcsen._mixture.learning.MixtureLearner.search", None)
    assert VAMPRecovery(A, method="passing").fit(X, y).method_ == "passing"


@pytest.mark.parametrize("make_signals", [make_random_walks, make_bumps])
def test_denoise_reduces_mse_and_predicts_its_variance(make_signals):
    y = make_signals(200, 5)
    noise = np.random.default_rng(0).normal(0, 0.8, (200, 48))
    prior = MixturePrior(random_state=0).fit(make_signals(800))
    means, variances, *probabilities = prior.denoise(y + noise, 0.64)
    mse = np.mean((means - y) ** 2)
    assert mse < 0.65 * 0.64
    assert variances.mean() == pytest.approx(mse, rel=0.5)
    assert len(probabilities) == (make_signals is make_bumps)
    assert not probabilities or support_f1_score(y, probabilities[0] > 0.5) > 0.8


@pytest.mark.parametrize("Solver", [MapOMPRecovery, LassoRecovery])
def test_mixture_prior_improves_map_omp_and_lasso(Solver):
    y = make_bumps(600) * (np.arange(48) < 30)
    A, X = measure_signals(y, 14)
    with_prior, baseline = (
        Solver(A, prior=prior).fit(X[60:], y[60:] if prior else None)
        for prior in (MixturePrior(random_state=0), None)
    )
    assert (
        compute_snr(with_prior, X[:60], y[:60]) > compute_snr(baseline, X[:60], y[:60]) + 3
    )


@pytest.mark.parametrize(
    ("options", "has_y", "message"),
    [
        ({"method": "mixture"}, False, "training signals"),
        ({"method": "joined", "prior": RBMSupportPrior()}, True, "need a MixturePrior"),
        ({"prior": MixturePrior()}, False, "FrozenEstimator"),
        (
            {"method": "joined", "prior": 48, "dictionary": np.eye(48)},
            True,
            "describes signals",
        ),
        ({"method": "mixture", "dictionary": np.eye(48), "positive": True}, True, "span"),
        ({"prior": 40}, False, "n_features_in_=40"),
    ],
)
def test_invalid_prior_configuration_raises(options, has_y, message):
    y = make_bumps(50)
    # An integer "prior" is the signal length of a frozen MixturePrior.
    length = options.get("prior")
    if isinstance(length, int):
        options = options | {"prior": FrozenEstimator(MixturePrior().fit(y[:, :length]))}
    A, X = measure_signals(y)
    with pytest.raises(ValueError, match=message):
        VAMPRecovery(A, **options).fit(X, y if has_y else None)


def test_dense_mixture_prior_does_not_degrade_map_omp():
    y = make_random_walks(300)
    A, X = measure_signals(y)
    solver = MapOMPRecovery(A, prior=FrozenEstimator(MixturePrior(random_state=0).fit(y)))
    snr_with_prior = compute_snr(solver.fit(X, y), X, y)
    baseline_snr = compute_snr(MapOMPRecovery(A).fit(X, y), X, y)
    assert snr_with_prior > baseline_snr - 0.1 > 8


@pytest.mark.parametrize("method", ["joined", "mixture"])
def test_real_prior_rejects_complex_signals(method):
    y = make_random_walks(40)
    A, X = measure_signals(1j * y, is_complex=True)
    solver = VAMPRecovery(A, prior=FrozenEstimator(MixturePrior().fit(y)), method=method)
    with pytest.raises(ValueError, match="fitted on real signals"):
        solver.fit(X, 1j * y)


@pytest.mark.parametrize("seed", range(3))
def test_method_selection_ignores_rounding_error(seed):
    y = make_sparse_signals(200, 64, n_nonzero_coefs=3, random_state=seed)
    A = np.random.default_rng(seed).normal(size=(32, 64))
    assert VAMPRecovery(A, random_state=0).fit(y @ A.T, y).method_ == "passing"


class ConstellationPrior(BaseEstimator):
    def fit(self, signals):
        self.values_ = np.unique(signals)
        return self

    def denoise(self, noisy, noise_variance):
        distances = np.abs(noisy[..., None] - self.values_) ** 2 / noise_variance[..., None]
        weights = softmax(-distances / (1 if np.iscomplexobj(noisy) else 2), axis=-1)
        means = weights @ self.values_
        return means, (weights * np.abs(self.values_ - means[..., None]) ** 2).sum(axis=-1)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("values", [[-70, 70], [1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]], ids=str)
def test_custom_prior_recovers_dense_symbols(values, is_frozen):
    rng = np.random.default_rng(0)
    y = rng.choice(values, (40, 128)) * 1.0
    A = rng.normal(size=(84, 128, 2)) @ [1, 1j * np.iscomplexobj(y) or 0]
    A *= rng.uniform(0.7, 1.4, 128)
    X = y @ A.T
    prior = (
        FrozenEstimator(ConstellationPrior().fit(y)) if is_frozen else ConstellationPrior()
    )
    solver = VAMPRecovery(A, prior=prior).fit(X, None if is_frozen else y)
    assert_allclose(solver.predict(X), y, rtol=1e-4)


class GaussianPrior(BaseEstimator):
    def fit(self, signals):
        return self

    def denoise(self, noisy, noise_variance):
        return noisy * 4 / (4 + noise_variance), 4 * noise_variance / (4 + noise_variance)


def test_gaussian_denoiser_matches_ridge_regression():
    y = np.random.default_rng(0).normal(0, 2, (30, 48))
    A, X = measure_signals(y)
    solver = VAMPRecovery(A, prior=GaussianPrior(), noise_variance=9).fit(X, y)
    gain = np.linalg.solve(A @ A.T + 9 / 4 * np.eye(20), A)
    means, stds = solver.predict(X, return_std=True)
    assert_allclose(means, X @ gain, atol=0.02)
    expected_variances = np.tile(4 - 4 * np.diag(A.T @ gain), (len(X), 1))
    solution = solve_without_fallback(solver, X)
    assert_allclose(solution.variances, expected_variances, rtol=0.02)
    # The fallback increases the variances where SBL disagrees, and never decreases them.
    ratios = stds**2 / expected_variances
    assert 0.98 < ratios.min() <= np.median(ratios) < 1.02
