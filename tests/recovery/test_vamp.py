import itertools
from functools import cache

import numpy as np
import pytest
from discovery import has_attributes, parametrize_estimators
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from synthetic import compute_snr_gain_bound, solve_without_fallback

from skcsen import (
    CompressiveSensor,
    IndependentSupportPrior,
    MixtureRecovery,
    OMPRecovery,
    RBMSupportPrior,
    VAMPRecovery,
    dct_dictionary,
    wavelet_dictionary,
)
from skcsen._base.arrays import CoordinateTransform
from skcsen._base.rows import MeasurementBatch
from skcsen._mixture.denoiser import MixtureDenoiser
from skcsen._mixture.gaussians import GaussianComponent, GaussianMixtureModel
from skcsen._solvers import posterior
from skcsen.datasets import make_block_sparse, make_sparse_signals
from skcsen.metrics import reconstruction_snr, support_calibration_error
from skcsen.operators._lmmse import DiagonalVarianceLMMSE, ScalarVarianceLMMSE
from skcsen.recovery._base import ACTIVE_ERROR_FRACTION


def enumerate_posterior(x, A, prior, noise):
    """Return the exact support probabilities, mean and std for N(0, 1) amplitudes."""
    masks = np.array(list(itertools.product([0.0, 1.0], repeat=A.shape[1])))
    covariances = (A * masks[:, None]) @ A.T + noise * np.eye(len(A))
    log_likelihoods = [multivariate_normal(cov=c).logpdf(x) for c in covariances]
    weights = softmax(prior.score_samples(masks) + log_likelihoods)
    means = masks * (np.linalg.inv(covariances) @ x @ A)
    variances = masks * (1 - np.einsum("mi,smk,ki->si", A, np.linalg.inv(covariances), A))
    mean = weights @ means
    return weights @ masks, mean, np.sqrt(weights @ (variances + (means - mean) ** 2))


@pytest.mark.parametrize(
    ("m", "coupling", "tolerance"),
    [(8, 0, 0.015), (8, 0.7, 0.02), (6, 0, 0.03), (6, 0.7, 0.03)],
)
def test_posterior_matches_support_enumeration(m, coupling, tolerance):
    rng = np.random.default_rng(0)
    W = coupling * rng.normal(size=(3, 8))
    prior = RBMSupportPrior.from_parameters(
        W, np.full(8, -1.2), np.zeros(3), random_state=0
    )
    A = np.linalg.qr(rng.normal(size=(8, 8)))[0][:m]
    y = prior.sample(4000) * rng.normal(size=(4000, 8))
    X = y @ A.T + rng.normal(0, 0.3, (4000, m))
    solver = VAMPRecovery(A, prior=FrozenEstimator(prior), noise_variance=0.09).fit(X, y)
    solution = solve_without_fallback(solver, X[:12])
    outputs = solution.probabilities, solution.signals, np.sqrt(solution.variances)
    exact = np.stack([enumerate_posterior(x, A, prior, 0.09) for x in X[:12]], axis=1)
    assert np.abs(outputs - exact).mean(axis=(1, 2)).max() < tolerance
    # The public error bars are conditional on an active atom, so they are not compared.
    public_outputs = solver.predict_proba(X[:12]), solver.predict(X[:12])
    assert np.abs(public_outputs - exact[:2]).mean(axis=(1, 2)).max() < tolerance


@pytest.mark.parametrize("shape", [(5, 9), (9, 5)])
def test_lmmse_steps_match_explicit_formulas(shape):
    rng = np.random.default_rng(0)
    B = rng.normal(size=(*shape, 2)) @ [1, 1j]
    x = rng.normal(size=(shape[0], 2)) @ [1, 1j]
    r = rng.normal(size=(shape[1], 2)) @ [1, 1j]
    inverse = np.linalg.inv(0.7 * B @ B.conj().T + 0.1 * np.eye(len(B)))
    weighted_residual = inverse @ (x - B @ r)
    precisions = np.diag(B.conj().T @ inverse @ B).real
    scalar_lmmse = ScalarVarianceLMMSE(
        np.linalg.svd(B, full_matrices=False), np.dtype(float)
    )
    for step, width in [(scalar_lmmse, 1), (DiagonalVarianceLMMSE(B.T), shape[1])]:
        result = step(
            step.rotate_rows(x[None]), r[None], np.full((1, width), 0.7), np.array([[0.1]])
        )
        assert_allclose(result.correlations[0], B.conj().T @ weighted_residual)
        assert_allclose(
            result.precisions[0], precisions.mean() if width == 1 else precisions
        )
        assert_allclose(
            result.noise_ratio,
            np.vdot(weighted_residual, weighted_residual) / inverse.trace(),
        )


def test_mixture_denoiser_matches_leave_one_out_conditional():
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 12)) + 1
    gains = rng.uniform(0.5, 2, 12)
    observations = codes[:1]
    mixture = GaussianMixtureModel(
        CoordinateTransform(),
        [GaussianComponent.from_rows(codes / gains, 3)],
        None,
        None,
        None,
        0,
    )
    posterior_means, variances = MixtureDenoiser(mixture, gains, 0.2)(
        observations, np.array([[0.5]]), {}, 1
    )
    covariance = np.cov(codes.T, bias=True) + 0.7 * np.eye(12)
    for i, others in enumerate(~np.eye(12, dtype=bool)):
        slopes = np.linalg.solve(covariance[others][:, others], covariance[others, i])
        mean = codes[:, i].mean() + slopes @ (observations[0] - codes.mean(axis=0))[others]
        conditional_variance = 2 * (covariance[i, i] - slopes @ covariance[others, i] - 0.5)
        assert variances[0, i] == pytest.approx(
            1 / (2 + 1 / conditional_variance), rel=1e-4
        )
        expected = variances[0, i] * (2 * observations[0, i] + mean / conditional_variance)
        assert posterior_means[0, i] == pytest.approx(expected, abs=1e-4)


@cache
def fit_on_bernoulli_gaussian_data(is_unsupervised):
    """Return a default solver, and 300 test rows from the model that it assumes."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=(1300, 200)) * (rng.random((1300, 200)) < 0.12)
    A = rng.normal(size=(100, 200)) / 10
    X = y @ A.T + rng.normal(0, 0.1, (1300, 100))
    solver = VAMPRecovery(A, random_state=0).fit(
        X[300:], None if is_unsupervised else y[300:]
    )
    return solver, X[:300], y[:300]


@pytest.mark.parametrize("is_unsupervised", [False, True])
@pytest.mark.broad
def test_vamp_without_fallback_is_calibrated_on_bernoulli_gaussian_data(is_unsupervised):
    solver, X, y = fit_on_bernoulli_gaussian_data(is_unsupervised)
    solution = solve_without_fallback(solver, X)
    calibration_error = support_calibration_error(y, solution.probabilities)
    assert calibration_error < (0.03 if is_unsupervised else 0.01)
    squared_error = np.mean((solution.signals - y) ** 2)
    assert squared_error == pytest.approx(solution.variances.mean(), rel=0.2)
    # The prior is calibrated too, but only the posterior mean minimises the squared error.
    omp_signals = OMPRecovery(solver.sensing_matrix).fit(X).predict(X)
    assert squared_error < np.mean((omp_signals - y) ** 2)


# Without training signals, each prediction also runs SBL's sampler on every row.
@pytest.mark.parametrize(
    "is_unsupervised", [False, pytest.param(True, marks=pytest.mark.slow)]
)
@pytest.mark.broad
def test_predictions_are_calibrated_on_bernoulli_gaussian_data(is_unsupervised):
    solver, X, y = fit_on_bernoulli_gaussian_data(is_unsupervised)
    probabilities = solver.predict_proba(X)
    means, deviations = solver.predict(X, return_std=True)
    assert support_calibration_error(y, probabilities) < (0.03 if is_unsupervised else 0.01)
    variances = (
        solver._make_batch_solver(X.dtype, ["variances"])
        .solve(MeasurementBatch(X))
        .variances
    )
    assert np.mean((means - y) ** 2) == pytest.approx(np.mean(variances), rel=0.2)
    # A squared error bar is the maximum, so at most the sum, of the posterior variance and
    # ACTIVE_ERROR_FRACTION times the variance conditional on an active atom. The mean of
    # the latter is at most the mean squared error of the active coefficients.
    active_error = np.mean((means - y)[y != 0] ** 2)
    assert (
        np.mean(deviations**2) < np.mean(variances) + ACTIVE_ERROR_FRACTION * active_error
    )
    # The posterior of a coefficient with probability above 0.99 is nearly Gaussian.
    is_covered = np.abs(means - y) < 1.645 * deviations
    assert is_covered[probabilities > 0.99].mean() == pytest.approx(0.9, abs=0.035)
    assert is_covered.mean() > 0.88
    assert 0.85 < is_covered[y != 0].mean() < 0.95


def make_structured_matrices(m=48, n=128):
    rng = np.random.default_rng(0)
    U, _, Vh = np.linalg.svd(rng.normal(size=(m, n)), full_matrices=False)
    kinds = ("hadamard", "fourier", "sparse_binary")
    sensor_matrices = {
        kind: CompressiveSensor(kind, n_measurements=m, random_state=0).fit(Vh).components_
        for kind in kinds
    }
    return sensor_matrices | {
        "masks": 1.0 * (rng.random((m, n)) < 0.5),
        "ill-conditioned": U * np.logspace(0, -3, m) @ Vh,
        "cosines": np.cos(np.outer(np.arange(m) + 0.5, np.arange(n)) * np.pi / n),
        "steering": np.exp(2j * np.pi * np.outer(np.arange(24), np.arange(n)) / n),
        "hadamard-haar": sensor_matrices["hadamard"] @ wavelet_dictionary(n, "haar").T,
    }


@pytest.mark.parametrize("kind", make_structured_matrices())
@pytest.mark.parametrize("is_unsupervised", [False, True])
def test_vamp_recovers_signals_with_structured_matrices(kind, is_unsupervised):
    A = make_structured_matrices()[kind]
    y = make_sparse_signals(330, 128, n_nonzero_coefs=4, random_state=0)
    X = y @ A.T
    X += 0.01 * X.std(axis=1).mean() * np.random.default_rng(0).normal(size=X.shape)
    solver = VAMPRecovery(A, prior=None if is_unsupervised else IndependentSupportPrior())
    if is_unsupervised:
        solver.fit(X[30:50])
    else:
        solver.fit(X[30:], y[30:])
    solver_snrs = reconstruction_snr(y[:30], solver.predict(X[:30]), average=False)
    omp_snrs = reconstruction_snr(
        y[:30], OMPRecovery(A).fit(X).predict(X[:30]), average=False
    )
    assert np.median(solver_snrs) > min(np.median(omp_snrs) - 1, 30)
    # With the "hadamard-haar" matrix, most rows have an unidentifiable coefficient.
    min_snr = -3 if kind == "hadamard-haar" else 3
    min_decile_snr = 0.5 if kind == "hadamard-haar" else 25
    assert solver_snrs.min() > min_snr
    assert np.quantile(solver_snrs, 0.1) > min_decile_snr
    # VAMP needs the fallback solver only for rows below the 0.1 quantile of SNR.
    vamp_signals = solve_without_fallback(solver, X[:30]).signals
    vamp_snrs = reconstruction_snr(y[:30], vamp_signals, average=False)
    assert np.median(vamp_snrs) > 30
    assert np.quantile(vamp_snrs, 0.1) > min_decile_snr


def test_diverged_rows_use_fallback_solver(monkeypatch):
    A = make_structured_matrices()["steering"]
    y = make_sparse_signals(10, 128, n_nonzero_coefs=2, random_state=0)
    solver = VAMPRecovery(A).fit(y @ A.T)
    run_vamp = posterior.run_vamp

    def run_vamp_with_nans(X, linear, *args, **options):
        result = run_vamp(X, linear, *args, **options)
        if linear.uses_scalar_variance or always_diverges:
            result.means[:] = np.nan
            result.mismatch[:] = np.nan
        return result

    monkeypatch.setattr(posterior, "run_vamp", run_vamp_with_nans)
    solver._problem.uses_scalar_variance = True
    always_diverges = False
    assert_allclose(solve_without_fallback(solver, y @ A.T).signals, y, atol=0.01)
    assert solver.score(y @ A.T, y) > 0.99
    always_diverges = True
    assert solver.score(y @ A.T, y) > 0.99
    solver.trust_ = None  # as in a model saved with format version 1
    with pytest.warns(ConvergenceWarning, match="10 of 10 rows"):
        assert_allclose(solver.predict(y @ A.T), y @ (np.linalg.pinv(A) @ A).T, atol=0.01)


def test_noiseless_fit_is_robust_to_test_noise():
    y = make_block_sparse(700, 128, random_state=0)
    rng = np.random.default_rng(0)
    A = rng.normal(size=(70, 128)) / 8
    X_noisy = y @ A.T + rng.normal(0, 0.1, (700, 70))
    prior = IndependentSupportPrior()
    mismatched_solver = VAMPRecovery(A, prior=prior).fit(y[100:] @ A.T, y[100:])
    matched_solver = VAMPRecovery(A, prior=prior, noise_variance=0.01).fit(
        X_noisy[100:], y[100:]
    )
    mismatched_snr = reconstruction_snr(y[:100], mismatched_solver.predict(X_noisy[:100]))
    matched_snr = reconstruction_snr(y[:100], matched_solver.predict(X_noisy[:100]))
    assert mismatched_snr > matched_snr - 0.7
    # That also holds if both solvers are inaccurate, so OMP is an independent baseline.
    omp_signals = OMPRecovery(A).fit(X_noisy).predict(X_noisy[:100])
    assert matched_snr > reconstruction_snr(y[:100], omp_signals)
    vamp_signals = solve_without_fallback(mismatched_solver, X_noisy[:100]).signals
    assert reconstruction_snr(y[:100], vamp_signals) > matched_snr - 0.7


def make_signals(kind):
    rng = np.random.default_rng(0)
    if kind == "smooth":
        return rng.normal(size=(900, 64)).cumsum(axis=1)
    if kind == "digits":
        return rng.permutation(load_digits().data)
    return make_sparse_signals(900, 64, n_nonzero_coefs=4, random_state=0)


@pytest.mark.parametrize(
    ("kind", "method"), [("smooth", "mixture"), ("digits", "joined"), ("sparse", "passing")]
)
def test_default_method_matches_or_exceeds_sparse_and_mixture_baselines(kind, method):
    y = make_signals(kind)
    rng = np.random.default_rng(1)
    A = rng.normal(size=(28, 64))
    X = y @ A.T + rng.normal(0, 0.05, (len(y), 28))
    solvers = [
        VAMPRecovery(A, random_state=0),
        VAMPRecovery(A, prior=IndependentSupportPrior()),
        MixtureRecovery(A, random_state=0),
    ]
    estimates = [solver.fit(X[150:], y[150:]).predict(X[:150]) for solver in solvers]
    assert solvers[0].method_ == method
    if method == "passing":
        # The default may fall back to SBL, whose SNR equals VAMP's up to sampling error.
        for baseline in estimates[1:]:
            assert compute_snr_gain_bound(y[:150], estimates[0], baseline) >= -0.01
        estimates = [solve_without_fallback(s, X[:150]).signals for s in solvers[:2]]
    default_snr, *baseline_snrs = (
        reconstruction_snr(y[:150], signals) for signals in estimates
    )
    assert default_snr > max(baseline_snrs) + (0.3 if method == "joined" else -0.01)


def test_mixture_method_returns_dictionary_codes_consistent_with_predict():
    y = make_signals("smooth")
    A = np.random.default_rng(1).normal(size=(16, 64))
    D = dct_dictionary(64)
    solver = VAMPRecovery(A, D, random_state=0).fit(y[:60] @ A.T, y[:60])
    X = y[60:80] @ A.T
    assert solver.method_ == "mixture"
    assert_allclose(solver.transform(X) @ D, solver.predict(X), atol=1e-9)
    probabilities = solver.predict_proba(X)
    assert probabilities[:, 0].mean() > probabilities[:, -1].mean() + 0.5


@parametrize_estimators(has_attributes("sample"))
def test_support_prior_is_robust_to_constant_support_size(cls):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(1500, 32)) / np.arange(1, 33) ** 0.5 * 3
    y *= np.abs(y) >= np.sort(np.abs(y))[:, [-3]]
    A = rng.normal(size=(12, 32))
    X = y @ A.T + rng.normal(0, 0.3, (1500, 12))
    scores = [
        reconstruction_snr(
            y[:150], VAMPRecovery(A, prior=prior).fit(X[150:], y[150:]).predict(X[:150])
        )
        for prior in (cls(random_state=0), IndependentSupportPrior())
    ]
    assert scores[0] > scores[1] - 0.5
