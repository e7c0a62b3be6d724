"""Recovery with missing measurements, whose mask differs between rows."""

import numpy as np
import pandas as pd
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

from skcsen import (
    CoSaMPRecovery,
    CSENSupportEstimator,
    LassoRecovery,
    MixtureRecovery,
    OMPRecovery,
    Pipeline,
    ProxyTransformer,
    SBLRecovery,
    VAMPRecovery,
)
from skcsen._mixture.disclosure import select_typical_rows
from skcsen._mixture.regression import MIN_WEIGHT
from skcsen.datasets import make_block_sparse, make_sparse_signals
from skcsen.metrics import oracle_estimate, reconstruction_snr
from skcsen.operators._imputation import impute_from_signals
from skcsen.operators._lmmse import (
    DiagonalVarianceLMMSE,
    ScalarVarianceLMMSE,
    rotate_missing_directions,
)


def insert_nans(X, fraction=0.1, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def compute_median_snr(y, estimates):
    return np.median(reconstruction_snr(y, estimates, average=False))


def make_sparse_problem(n_rows=6, m=20, noise=0.01, seed=0, amplitudes="gaussian"):
    rng = np.random.default_rng(seed)
    y = make_sparse_signals(
        n_rows, 32, n_nonzero_coefs=2, amplitudes=amplitudes, random_state=seed
    )
    A = rng.normal(size=(m, 32))
    return A, y @ A.T + rng.normal(0, noise, (n_rows, m)), y


@pytest.fixture(scope="module")
def smooth_problem():
    """A matrix, noisy measurements and their random-walk signals of scale 1 or 5."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=(500, 24)).cumsum(axis=1) * rng.choice([1, 5], (500, 1))
    A = rng.normal(size=(13, 24))
    return A, y @ A.T + rng.normal(0, 0.1, (500, 13)), y


@pytest.mark.parametrize(
    ("cls", "params"),
    [
        (OMPRecovery, {}),
        (OMPRecovery, {"n_nonzero_coefs": 5}),
        (CoSaMPRecovery, {"n_nonzero_coefs": 3}),
        (LassoRecovery, {}),
        (LassoRecovery, {"alpha": 0.3}),
    ],
)
def test_missing_values_are_equivalent_to_deleting_matrix_rows(cls, params):
    A, X, _ = make_sparse_problem(noise=0.1)
    X = insert_nans(X, 0.2)
    X[3] = np.nan_to_num(X[3])
    estimates = cls(A, **params).fit(X).predict(X)
    for x, estimate in zip(X, estimates, strict=True):
        is_observed = ~np.isnan(x)
        X_observed = x[None, is_observed]
        expected = cls(A[is_observed], **params).fit(X_observed).predict(X_observed)[0]
        assert_allclose(estimate, expected, atol=1e-8)


@given(st.integers(0, 1000))
def test_noise_covariance_is_restricted_to_observed_measurements(seed):
    A, X, _ = make_sparse_problem(1, noise=0.1, seed=seed)
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(20, 30))
    is_observed = rng.permutation(20) < 15
    covariance = factor @ factor.T / 3000
    solver = OMPRecovery(A, n_nonzero_coefs=2, noise_variance=covariance)
    estimates = solver.fit(X).predict(np.where(is_observed, X, np.nan))
    solver.set_params(
        sensing_matrix=A[is_observed],
        noise_variance=covariance[np.ix_(is_observed, is_observed)],
    )
    assert_allclose(
        estimates, solver.fit(X[:, is_observed]).predict(X[:, is_observed]), atol=1e-9
    )


def test_duplicate_measurement_compensates_for_missing_value():
    A = np.eye(8)[[0, 0, 1, 2, 3]]
    X = np.array([[np.nan, 3, 0, np.nan, 0]])
    assert_allclose(OMPRecovery(A).fit(X).predict(X), 3 * np.eye(1, 8), atol=1e-12)


@parametrize_estimators(
    has_attributes("sensing_matrix", "score", "transform"),
    lambda e: not has_attributes("threshold")(e),
)
def test_solver_accepts_missing_values_in_fit_and_predict(cls):
    A, X, y = make_sparse_problem(120, amplitudes="positive")
    solver = make_estimator(cls, A).fit(insert_nans(X), y)
    X_missing = insert_nans(X[:12], seed=1)
    complete_estimates = solver.predict(X[:12])
    X_missing[0] = X[0]
    X_missing[1] = np.nan
    estimates = solver.predict(X_missing)
    assert np.isfinite(estimates).all()
    assert_allclose(estimates[0], complete_estimates[0], atol=1e-4)
    complete_snr = compute_median_snr(y[2:12], complete_estimates[2:])
    assert compute_median_snr(y[2:12], estimates[2:]) > min(complete_snr - 4, 30)
    # The values of masked entries (1e6) must not affect the prediction.
    masked = np.ma.array(np.nan_to_num(X_missing, nan=1e6), mask=np.isnan(X_missing))
    assert_array_equal(solver.predict(masked), estimates)
    assert_allclose(solver.predict(X_missing[5:6]), estimates[5:6], atol=1e-4)


@pytest.mark.parametrize("cls", [VAMPRecovery, SBLRecovery])
def test_unsupervised_fit_succeeds_without_complete_rows(cls):
    A, X, y = make_sparse_problem(24, noise=0)
    X[np.arange(24), np.arange(24) % 20] = np.nan
    assert compute_median_snr(y, cls(A).fit(X).predict(X)) > 60


def test_missing_values_are_supported_in_dataframe_uint8_and_float32_input():
    A, X, y = make_sparse_problem(noise=0)
    X = insert_nans(X)
    solver = OMPRecovery(A)
    dataframe = pd.DataFrame(X, dtype="Float64")
    assert_allclose(solver.fit(dataframe).predict(dataframe), y, atol=1e-9)
    assert solver.fit(X).predict(X.astype("float32")).dtype == "float32"
    counts = np.ma.masked_equal(np.array([[2, 0, 255, 2]], "uint8"), 255)
    integer_solver = OMPRecovery([[1, 0], [0, 1], [1, 1], [1, -1]]).fit(counts)
    assert_allclose(integer_solver.predict(counts), [[2, 0]], atol=1e-12)
    assert_allclose(oracle_estimate(X, y, A), y, atol=1e-9)


@pytest.mark.parametrize("n_missing", [1, 5, 13])
def test_mixture_marginalises_missing_measurements(smooth_problem, n_missing):
    A, X, y = smooth_problem
    decoder = MixtureRecovery(A, n_components=3, random_state=0).fit(X, y).mixture_
    regressions = decoder.regressions
    is_observed = np.random.default_rng(0).permutation(13) >= n_missing
    assert decoder.inputs.whitener is None
    assert regressions.inverse_temperature < 1
    for x in X[:3]:
        x_observed = decoder.inputs.transform(x[None])[0, is_observed]
        scores = []
        moments = []
        for k, level in np.ndindex(regressions.precisions.shape[:2]):
            axes = regressions.axes[k]
            covariance = (axes / regressions.precisions[k, level]) @ axes.T
            C = covariance[np.ix_(is_observed, is_observed)]
            cross_covariance = (axes @ regressions.loadings[k])[is_observed]
            distribution = is_observed.any() and stats.multivariate_t(
                regressions.means_x[k, is_observed], C, df=5
            )
            scores.append(
                regressions.log_weights[k]
                + (distribution.logpdf(x_observed) if distribution else 0)
            )
            gains = np.linalg.solve(C, cross_covariance)
            mean = (
                regressions.means_y[k]
                + (x_observed - regressions.means_x[k, is_observed]) @ gains
            )
            variance = regressions.variances_y[k] - (gains * cross_covariance).sum(axis=0)
            moments.append([mean, variance + mean**2])
        inverse_temperature = min(
            1, 13 * regressions.inverse_temperature / max(1, is_observed.sum())
        )
        scores = inverse_temperature * np.reshape(scores, (3, -1))
        weights = softmax(scores + regressions.level_log_weights)
        responsibilities = weights.sum(axis=1, keepdims=True)
        threshold = MIN_WEIGHT * responsibilities.max()
        weights *= (responsibilities - threshold).clip(0) / responsibilities
        mean, second_moment = np.average(moments, 0, weights.ravel())
        result = decoder.predict(
            x[None] * is_observed, "variances", missing=~is_observed[None]
        )
        deviations = np.sqrt(second_moment - mean**2) * decoder.outputs.scale
        # All noise levels use the same imputed values, which shifts the mean by a small
        # fraction of a standard deviation.
        z_scores = (result.signals[0] - mean * decoder.outputs.scale) / deviations
        assert np.abs(z_scores).max() < 0.05
        assert_allclose(
            np.sqrt(result.variances[0]), deviations * decoder.inflation, rtol=0.1
        )


@pytest.mark.parametrize(
    "kind", ["plain", "low rank", "no matrix", "complex", "common noise"]
)
def test_mixture_with_missing_values_matches_refit_on_observed_columns(
    smooth_problem, kind
):
    A, X, y = smooth_problem
    # 2,000 test rows give the SNR difference a standard error of 0.03 dB.
    rng = np.random.default_rng(2)
    y_test = rng.normal(size=(2000, 24)).cumsum(axis=1) * rng.choice([1, 5], (2000, 1))
    X = np.vstack([X, y_test @ A.T + rng.normal(0, 0.1, (2000, 13))])
    if kind == "complex":
        A = A[:7] + 1j * A[6:]
        X = X[:, :7] + 1j * X[:, 6:]
    X = X + (kind == "common noise") * np.random.default_rng(1).normal(0, 30, (2500, 1))
    is_observed = np.arange(len(A)) % 5 > 0
    rank = 6 if kind == "low rank" else None

    def fit_solver(rows):
        matrix = None if kind == "no matrix" else A[rows]
        solver = MixtureRecovery(matrix, n_components=2, rank=rank, random_state=0)
        return solver.fit(X[100:500, rows], y[100:])

    solver = fit_solver(slice(None))
    X_missing = np.where(is_observed, X[500:], np.nan)
    estimates, stds = solver.predict(X_missing, return_std=True)
    baseline, baseline_stds = fit_solver(is_observed).predict(
        X[500:, is_observed], return_std=True
    )
    assert (
        reconstruction_snr(y_test, estimates) > reconstruction_snr(y_test, baseline) - 0.4
    )
    assert stds.mean() > 1.05 * solver.predict(X[500:], return_std=True)[1].mean()
    assert stds.mean() == pytest.approx(baseline_stds.mean(), rel=0.2)


def test_mixture_recovers_out_of_distribution_row_with_missing_value(smooth_problem):
    A, X, y = smooth_problem
    solver = MixtureRecovery(A, random_state=0).fit(X, y)
    spike = 1e4 * np.eye(1, 24, 7)
    x = spike @ A.T
    x[0, 4] = np.nan
    assert compute_median_snr(spike, solver.predict(x)) > 40


@pytest.mark.parametrize("cls", [VAMPRecovery, SBLRecovery])
def test_missing_values_increase_posterior_std(cls):
    A, X, y = make_sparse_problem(200, noise=0.1)
    solver = make_estimator(cls, A).fit(X[40:], y[40:])
    is_active = y[:40] != 0
    complete_stds = solver.predict(X[:40], return_std=True)[1][is_active]
    estimates, stds = solver.predict(insert_nans(X[:40], 0.4), return_std=True)
    assert np.median(stds[is_active] / complete_stds) == pytest.approx(0.6**-0.5, rel=0.15)
    assert np.mean((np.abs(estimates - y[:40]) < 1.645 * stds)[is_active]) > 0.8
    prior_mean, stds = solver.predict(np.full((1, 20), np.nan), return_std=True)
    typical = y[40:][select_typical_rows(y[40:])]
    assert_allclose([prior_mean[0], stds[0]], [typical.mean(axis=0), typical.std(axis=0)])
    prior_mean, stds = cls(A).fit(X[:2]).predict(np.full((1, 20), np.nan), return_std=True)
    assert not prior_mean.any()
    assert np.isinf(stds).all()


@pytest.mark.parametrize("has_matrix", [True, False])
def test_imputation_preserves_noise_mean_and_covariance(smooth_problem, has_matrix):
    A, _, y = smooth_problem
    rng = np.random.default_rng(0)
    noise = 5 + rng.normal(0, 3, (500, 1)) + rng.normal(0, 0.2, (500, 13))
    missing = rng.random(noise.shape) < 0.15
    X = impute_from_signals(
        (y @ A.T + noise) * ~missing, missing, y, A if has_matrix else None
    )
    residuals = X - y @ A.T
    assert residuals.mean() == pytest.approx(noise.mean(), abs=0.02)
    eigenvalues = np.linalg.eigvalsh(np.cov(residuals.T))
    assert_allclose(eigenvalues, np.linalg.eigvalsh(np.cov(noise.T)), rtol=0.25)


@pytest.mark.parametrize("method", ["lmmse", "correlation"])
def test_linear_proxy_with_missing_values_matches_reduced_matrix(method):
    A, X, _ = make_sparse_problem()
    is_observed = np.arange(20) % 4 > 0
    proxies = ProxyTransformer(A, method=method).fit_transform(
        np.where(is_observed, X, np.nan)
    )
    expected = ProxyTransformer(A[is_observed], method=method).fit_transform(
        X[:, is_observed]
    )
    assert_allclose(proxies, expected)


@pytest.mark.parametrize(
    ("method", "fits_on_masks"), [("learned", False), ("passing", True)]
)
def test_pipeline_fits_and_predicts_with_missing_values(method, fits_on_masks):
    amplitudes = "positive" if method == "learned" else "gaussian"
    y = make_block_sparse(
        330, 32, n_blocks=1, block_length=3, amplitudes=amplitudes, random_state=0
    )
    A = np.random.default_rng(0).normal(size=(16, 32))
    X = insert_nans(y @ A.T)
    csen = CSENSupportEstimator(max_iter=1, random_state=0)
    pipeline = Pipeline([ProxyTransformer(A, method=method, random_state=0), csen])
    pipeline.fit(X[30:], y[30:] != 0 if fits_on_masks else y[30:])
    assert pipeline.score(X[:30], y[:30]) > 0.9
    assert not pipeline.predict(np.full((1, 16), np.nan)).any()


@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_lmmse_step_with_missing_values_matches_reduced_matrix(
    seed, is_scalar_variance, is_complex
):
    rng = np.random.default_rng(seed)
    complex_basis = [1, 1j if is_complex else 0]
    atoms = rng.normal(size=(12, 7, 2)) @ complex_basis
    x = rng.normal(size=(1, 7, 2)) @ complex_basis
    means = rng.normal(size=(1, 12, 2)) @ complex_basis
    variances = rng.uniform(0.1, 2, (1, 1 if is_scalar_variance else 12))
    noise = np.full((1, 1), 0.3)

    def run_lmmse_step(atoms, x, missing_directions=None):
        svd = np.linalg.svd(atoms.T, full_matrices=False)
        lmmse = (
            ScalarVarianceLMMSE(svd, float)
            if is_scalar_variance
            else DiagonalVarianceLMMSE(atoms)
        )
        if missing_directions is not None:
            missing_directions = rotate_missing_directions(lmmse, missing_directions)
        return lmmse(lmmse.rotate_rows(x), means, variances, noise, missing_directions)

    # Measurements 1 and 4 are missing; the third direction is zero padding.
    missing_directions = np.eye(7)[None, [1, 4, 0]] * [[1], [1], [0]]
    is_observed = ~missing_directions[0].any(axis=0)
    outputs = run_lmmse_step(atoms, x, missing_directions)
    expected_outputs = run_lmmse_step(atoms[:, is_observed], x[:, is_observed])
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert_allclose(output, expected, atol=1e-9)
