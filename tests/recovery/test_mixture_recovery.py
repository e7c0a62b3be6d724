import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal

from skcsen import MixtureRecovery
from skcsen.metrics import reconstruction_snr


def make_mixture_problem(n_rows, n, m, n_components=3, rank=2, noise=0.1):
    """Sample a mixture of low-rank Gaussians.

    Return `A`, `X`, `y` and a function that computes the exact posterior mean and
    standard deviation.
    """
    rng = np.random.default_rng(0)
    means = rng.normal(size=(n_components, n))
    factors = rng.normal(size=(n_components, rank, n))
    labels = rng.integers(n_components, size=n_rows)
    A = rng.normal(size=(m, n)) / np.sqrt(m)
    latents = rng.normal(size=(n_rows, rank))
    y = means[labels] + np.einsum("ir,irn->in", latents, factors[labels])
    y += rng.normal(0, 0.2, y.shape)

    def compute_posterior(X):
        log_likelihoods = []
        estimates = []
        variances = []
        for mean, factor in zip(means, factors, strict=True):
            S = factor.T @ factor + 0.04 * np.eye(n)
            C = A @ S @ A.T + noise**2 * np.eye(m)
            gain = np.linalg.solve(C, A @ S)
            log_likelihoods.append(multivariate_normal(A @ mean, C).logpdf(X))
            estimates.append(mean + (X - A @ mean) @ gain)
            variances.append(np.diag(S - S @ A.T @ gain)[None])
        weights = softmax(log_likelihoods, axis=0)[:, :, None]
        mean = (weights * estimates).sum(axis=0)
        variance = (weights * (variances + (estimates - mean) ** 2)).sum(axis=0)
        return mean, np.sqrt(variance)

    return A, y @ A.T + rng.normal(0, noise, (n_rows, m)), y, compute_posterior


@pytest.mark.parametrize("n_components", [3, None])
@pytest.mark.parametrize("has_matrix", [True, False])
def test_posterior_matches_exact_posterior(n_components, has_matrix):
    A, X, y, compute_posterior = make_mixture_problem(6000, 12, 7)
    solver = MixtureRecovery(
        A if has_matrix else None, n_components=n_components, random_state=0
    )
    means, deviations = solver.fit(X[1000:], y[1000:]).predict(X[:1000], return_std=True)
    true_means, true_deviations = compute_posterior(X[:1000])
    assert np.median(np.abs(means - true_means) / true_deviations) < 0.12
    assert np.median(deviations / true_deviations) == pytest.approx(1, abs=0.1)
    coverage = np.mean(np.abs(means - y[:1000]) < 1.645 * deviations)
    assert coverage == pytest.approx(0.9, abs=0.03)


def test_single_component_matches_lmmse_estimate():
    # 15 rows are too few to select a shrinkage, and one Gaussian produces no outliers.
    A, X, y, _ = make_mixture_problem(15, 6, 3, n_components=1)
    solver = MixtureRecovery(A, n_components=1, noise_variance=0.3).fit(X, y)
    S = np.cov(y.T, bias=True)
    mean = y.mean(axis=0)
    expected = mean + (X - A @ mean) @ np.linalg.solve(A @ S @ A.T + 0.3 * np.eye(3), A @ S)
    assert_allclose(solver.predict(X), expected, atol=0.05)


def test_selected_n_components_increases_with_true_component_count():
    component_counts = []
    for n_components in (1, 12):
        A, X, y, _ = make_mixture_problem(3000, 24, 8, n_components)
        component_counts.append(MixtureRecovery(A, random_state=0).fit(X, y).n_components_)
    assert component_counts[0] == 1
    assert component_counts[1] >= 12


def test_noiseless_fit_is_robust_to_test_noise():
    A, X, y, compute_posterior = make_mixture_problem(3000, 24, 12, noise=0.7)
    estimates = (
        MixtureRecovery(A, random_state=0).fit(y[300:] @ A.T, y[300:]).predict(X[:300])
    )
    oracle_snr = reconstruction_snr(y[:300], compute_posterior(X[:300])[0])
    assert reconstruction_snr(y[:300], estimates) > oracle_snr - 1.5


def test_low_rank_model_is_within_1_db_of_exact_posterior():
    A, X, y, compute_posterior = make_mixture_problem(3000, 120, 60, n_components=6)
    solver = MixtureRecovery(A, rank=16, random_state=0).fit(X[300:], y[300:])
    X = X[:300]
    y = y[:300]
    estimates, deviations = solver.predict(X, return_std=True)
    assert solver.rank_ == 16
    assert (
        reconstruction_snr(y, estimates)
        > reconstruction_snr(y, compute_posterior(X)[0]) - 1
    )
    assert np.mean(np.abs(estimates - y) < 1.645 * deviations) == pytest.approx(
        0.9, abs=0.04
    )


def test_high_dimensional_signals_select_low_rank():
    A, X, y, _ = make_mixture_problem(700, 3000, 400)
    solver = MixtureRecovery(A, n_components=3, random_state=0).fit(
        X[50:].astype("f"), y[50:]
    )
    assert solver.rank_ < 400
    assert solver.score(X[:50], y[:50]) > 0.97


@pytest.mark.parametrize("rank", [2, 5])
def test_single_component_prediction_is_independent_of_rank(rank):
    A, X, y, _ = make_mixture_problem(15, 12, 8)
    full_rank = MixtureRecovery(A, n_components=1, rank=None, noise_variance=0.3).fit(X, y)
    low_rank = MixtureRecovery(A, n_components=1, rank=rank, noise_variance=0.3).fit(X, y)
    expected = full_rank.predict(X, return_std=True)
    assert_allclose(low_rank.predict(X, return_std=True), expected, atol=1e-8)
