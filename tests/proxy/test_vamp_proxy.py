"""The VAMP proxy (`method="passing"`), and the pipeline on signals with random signs."""

import numpy as np
import pytest
from discovery import make_estimator
from numpy.testing import assert_allclose
from scipy import stats
from synthetic import (
    FALSE_ALARM_RATE,
    add_noise,
    compute_calibration,
    compute_median_snr,
    make_gaussian_matrix,
    make_sparse_rows,
)

from skcsen import (
    BoltzmannSupportPrior,
    ConformalSupportEstimator,
    CSENSupportEstimator,
    LassoRecovery,
    MixturePrior,
    OMPRecovery,
    Pipeline,
    ProxyTransformer,
    RBMSupportPrior,
    VAMPRecovery,
    dct_dictionary,
)
from skcsen._mixture.slab import SlabDistribution
from skcsen._solvers.unrolled import UnrolledVAMP
from skcsen.datasets import make_block_sparse, make_tree_sparse
from skcsen.metrics import support_calibration_error, support_f1_score

pytestmark = pytest.mark.broad


def make_support_pipeline(A=None):
    return Pipeline(
        [make_estimator(ProxyTransformer, A), make_estimator(CSENSupportEstimator)]
    )


def compute_max_f1(y, proxies):
    thresholds = np.geomspace(0.01, 1, 15)
    return max(support_f1_score(y, np.abs(proxies) > threshold) for threshold in thresholds)


@pytest.mark.parametrize(
    "y",
    [
        make_sparse_rows(900),
        make_block_sparse(900, 64, random_state=0),
        make_tree_sparse(900, 64, random_state=0),
    ],
    ids=["uniform", "blocks", "trees"],
)
def test_pipeline_f1_matches_best_solver(y):
    A = make_gaussian_matrix(22)
    X = add_noise(y @ A.T, 0.01)
    solvers = OMPRecovery(A), make_estimator(VAMPRecovery, A)
    baseline_f1 = max(
        support_f1_score(y[700:], solver.fit(X[:700], y[:700]).predict_support(X[700:]))
        for solver in solvers
    )
    assert (
        make_support_pipeline().fit(X[:700], y[:700]).score(X[700:], y[700:])
        > baseline_f1 - 0.03
        > 0.8
    )


@pytest.mark.parametrize("has_matrix", [False, True])
def test_pipeline_trained_on_masks_reaches_high_f1(has_matrix):
    A = make_gaussian_matrix(28)
    y = make_sparse_rows(1200)
    X = add_noise(y @ A.T, 0.01)
    fitted = make_support_pipeline(A if has_matrix else None).fit(X[:1000], y[:1000] != 0)
    assert fitted.score(X[1000:], y[1000:]) > 0.95


@pytest.mark.parametrize("is_complex", [False, True])
def test_unrolled_slab_posterior_matches_solver(is_complex):
    rng = np.random.default_rng(0)
    basis = [1, 1j][: 1 + is_complex]
    A = make_gaussian_matrix(32) * basis[-1]
    y = make_sparse_rows(200, amplitudes="positive") * basis[-1]
    problem = ProxyTransformer(A, method="passing").fit(y @ A.T, y).passing_.problem
    amplitudes = problem.statistics.amplitudes
    noisy = rng.normal(size=(5, 64, len(basis)))
    noise_variance = np.full((5, 1), 0.3)
    expected = SlabDistribution.compute_posterior(
        amplitudes.slab, noisy @ basis, noise_variance, amplitudes.scales * problem.gains
    )
    evidence, means, variances = UnrolledVAMP(problem, float)._compute_slab_posterior(
        np.hstack(np.moveaxis(noisy, 2, 0)), noise_variance / len(basis)
    )
    means = np.stack(np.hsplit(means, len(basis)), axis=2) @ basis
    results = evidence, means, variances * len(basis)
    for result, expected_value in zip(results, expected, strict=True):
        assert_allclose(result, expected_value, atol=1e-6)


@pytest.mark.parametrize("prior", [RBMSupportPrior, BoltzmannSupportPrior, MixturePrior])
def test_prior_improves_proxy_f1(prior):
    A = make_gaussian_matrix(19)
    y = make_block_sparse(1000, 64, random_state=0)
    X = y @ A.T

    def compute_test_f1(prior):
        proxy = make_estimator(ProxyTransformer, A, method="passing", prior=prior)
        proxies = proxy.fit(X[:800], y[:800]).transform(X[800:])
        return compute_max_f1(y[800:], proxies)

    baseline_f1 = compute_test_f1(None)
    assert compute_test_f1(prior(random_state=0)) > baseline_f1 + 0.04


def test_vamp_proxy_requires_matrix_for_small_training_set():
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(20)
    with pytest.raises(ValueError, match="sensing_matrix"):
        ProxyTransformer(method="passing").fit(y @ A.T, y)
    y_test = make_sparse_rows(50, 1, amplitudes="sign")
    proxy = ProxyTransformer(A, method="passing").fit(y @ A.T, y)
    assert compute_median_snr(y_test, proxy.transform(y_test @ A.T)) > 30


@pytest.mark.parametrize("as_masks", [False, True])
def test_proxy_ignores_sensing_matrix_when_y_contains_codes(as_masks):
    A = make_gaussian_matrix(32)
    codes = make_sparse_rows(240, amplitudes="positive")
    X = codes @ dct_dictionary(64) @ A.T
    y = codes[:40] != 0 if as_masks else codes[:40]
    with_matrix, without_matrix = (
        make_estimator(ProxyTransformer, matrix).fit(X[:40], y).transform(X[40:])
        for matrix in (A, None)
    )
    assert_allclose(with_matrix, without_matrix)
    assert compute_max_f1(codes[40:], with_matrix) > 0.2


def test_proxy_learns_masks_of_complex_codes_in_unknown_dictionary():
    A = make_gaussian_matrix(24) + 1j * make_gaussian_matrix(24, seed=1)
    D = make_gaussian_matrix(80, seed=2)
    codes = make_sparse_rows(1200, n=80, amplitudes="complex")
    X = codes @ D @ A.T
    proxy = make_estimator(ProxyTransformer, A).fit(X[:1000], codes[:1000] != 0)
    proxies = proxy.transform(X[1000:])
    assert compute_max_f1(codes[1000:], proxies) > 0.9


def test_csen_distinguishes_square_matrix_measurements_from_proxies():
    A = make_gaussian_matrix(64)
    y = make_block_sparse(700, 64, random_state=0)
    X = y @ A.T
    csen = make_estimator(CSENSupportEstimator).fit(X[:500], y[:500])
    assert csen.score(X[500:], y[500:]) > 0.93
    assert make_estimator(CSENSupportEstimator).fit(X @ A, y).proxy_ is None


def test_solver_with_dictionary_is_accepted_as_prior():
    A = make_gaussian_matrix(24)
    D = dct_dictionary(64)
    codes = make_sparse_rows(400)
    X = codes @ D @ A.T
    lasso = LassoRecovery(A, D, prior=make_estimator(VAMPRecovery, A, dictionary=D))
    prior = lasso.fit(X[:300], codes[:300] @ D).prior_
    assert support_f1_score(codes[300:], prior.predict_support(X[300:])) > 0.97


def test_false_discovery_rate_is_controlled_with_duplicate_samples():
    A = make_gaussian_matrix(24)
    support_pipeline = Pipeline(
        [
            make_estimator(ProxyTransformer, method="learned"),
            make_estimator(CSENSupportEstimator),
        ]
    )
    detector = ConformalSupportEstimator(
        support_pipeline, false_discovery_rate=0.2, random_state=0
    )
    rates = []
    for seed in range(8):
        y = np.repeat(make_sparse_rows(200, seed=2 * seed), 5, axis=0)
        y_test = make_sparse_rows(300, seed=2 * seed + 1)
        detector.fit(add_noise(y @ A.T, 0.01, seed=seed), y)
        masks = detector.predict(add_noise(y_test @ A.T, 0.01, seed=seed))
        assert masks.any()
        rates.append((masks & (y_test == 0)).sum(axis=1) / masks.sum(axis=1).clip(1))
    # The guarantee is on the mean over calibration sets. A row's rate has a standard
    # deviation of 0.3, so 8 draws of 50 calibration groups and 300 test rows have a
    # standard error of 0.3 * sqrt((1 / 50 + 1 / 300) / 8) = 0.016. The bound is 3.1
    # standard errors above the target of 0.2.
    assert np.mean(rates) < 0.25


def test_probabilities_are_calibrated_under_noise_mismatch():
    A = make_gaussian_matrix(28)
    y = make_block_sparse(6500, 64, random_state=0)
    X = y @ A.T
    probabilities = (
        make_support_pipeline()
        .fit(X[:1500], y[:1500])
        .predict_proba(add_noise(X[1500:], 0.12))
    )
    # A one-sided binomial test that at most 2% of the atoms above 0.99 are inactive.
    is_inactive = y[1500:][probabilities > 0.99] == 0
    assert is_inactive.sum() < stats.binom.isf(FALSE_ALARM_RATE, n=is_inactive.size, p=0.02)
    # A regression bound: the error is 0.026, most of it bias from the noise mismatch.
    assert support_calibration_error(y[1500:], probabilities) < 0.03


def test_vamp_with_pipeline_prior_is_calibrated():
    A = make_gaussian_matrix(19)
    y = make_block_sparse(1300, 64, random_state=0)
    X = add_noise(y @ A.T, 0.03)
    solver = make_estimator(VAMPRecovery, A, prior=make_support_pipeline()).fit(
        X[:1000], y[:1000]
    )
    overconfidence_rate, coverage, precision = compute_calibration(
        solver, X[1000:], y[1000:]
    )
    assert overconfidence_rate <= 0.05
    assert coverage >= 0.85
    assert precision >= 0.98


def test_pipeline_passes_sample_groups_to_steps(blocks):
    _, X, y = blocks
    with pytest.raises(ValueError, match="sample_groups"):
        make_support_pipeline().fit(X, y, sample_groups=[0, 1])
