"""Joint recovery of snapshots with a common support (multiple measurement vectors)."""

import itertools
import pickle

import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

from skcsen import (
    ConformalSupportEstimator,
    CSENSupportEstimator,
    IndependentSupportPrior,
    LassoRecovery,
    MapOMPRecovery,
    MixturePrior,
    OMPRecovery,
    Pipeline,
    ProxyTransformer,
    RBMSupportPrior,
    SBLRecovery,
    VAMPRecovery,
    dct_dictionary,
    metrics,
)
from skcsen.datasets import make_activity_frames, make_array_snapshots
from skcsen.sensing import spectrum_peaks, steering_dictionary

SOLVERS = [VAMPRecovery, SBLRecovery, OMPRecovery, MapOMPRecovery, LassoRecovery]
parametrize_solvers = pytest.mark.parametrize("cls", SOLVERS)


def make_snapshot_problem(
    n_rows=4, n_snapshots=5, k=3, noise=0.05, is_complex=True, seed=0, m=12, n=24
):
    """Return a matrix, snapshot sets and their signals, with ``k`` active atoms per set."""
    rng = np.random.default_rng(seed)

    def sample_normal(*shape):
        values = rng.normal(size=(*shape, 2))
        return values @ [1, 1j] / np.sqrt(2) if is_complex else values[..., 0]

    masks = rng.permuted(np.tile(np.arange(n) < k, (n_rows, 1)), axis=1)
    A = sample_normal(m, n) * rng.uniform(0.7, 1.4, n)
    y = sample_normal(n_rows, n_snapshots, n) * masks[:, None]
    return A, y @ A.T + noise * sample_normal(n_rows, n_snapshots, m), y


def insert_nans(X, fraction=0.15):
    return np.where(np.random.default_rng(1).random(X.shape) < fraction, np.nan, X)


def compute_median_snr(y, estimates):
    return np.median(metrics.reconstruction_snr(y, estimates, average=False))


@parametrize_solvers
@pytest.mark.parametrize("is_complex", [False, True])
def test_joint_recovery_exceeds_single_snapshot_sparsity_limit(cls, is_complex):
    A, X, y = make_snapshot_problem(6, 10, k=7, noise=0, is_complex=is_complex, m=16, n=22)
    solver = cls(A).fit(X[:, :3])
    estimates = solver.predict(X)
    assert (estimates.shape, estimates.dtype) == (y.shape, y.dtype)
    assert compute_median_snr(y, estimates) > 60
    f1_scores = metrics.support_f1_score(y, solver.predict_support(X), average=False)
    assert np.median(f1_scores) == 1
    assert solver.predict(X[:, 0]).shape == y[:, 0].shape


@parametrize_solvers
def test_estimates_are_consistent_across_scale_dtype_order_and_pickling(cls):
    A, X, y = make_snapshot_problem(30)
    solver = cls(A).fit(X, y)
    X = X[:4]
    expected = solver.predict(X)
    assert compute_median_snr(y[:4], expected) > 25
    reversed_estimates = solver.set_params(n_jobs=2).predict(X[::-1, ::-1])
    assert_allclose(reversed_estimates[::-1, ::-1], expected, atol=2e-3)
    unpickled_solver = pickle.loads(pickle.dumps(solver))
    assert_allclose(unpickled_solver.predict(X.tolist()), expected, atol=2e-3)
    complex64_estimates = solver.predict(X.astype("complex64"))
    assert_allclose(complex64_estimates, expected, atol=2e-3)
    assert complex64_estimates.dtype == "complex64"
    A, X_train, y = make_snapshot_problem(30)
    scaled_solver = cls(1e6 * A).fit(1e-6 * X_train, 1e-12 * y)
    assert_allclose(1e12 * scaled_solver.predict(1e-6 * X), expected, atol=2e-3)
    assert not solver.predict(0 * X[:1]).any()


@parametrize_solvers
def test_real_codes_are_recovered_with_dictionary_and_measurement_offset(cls):
    A, _, codes = make_snapshot_problem(40, is_complex=False)
    D = dct_dictionary(24)
    A = (A + 1j * A[::-1, ::-1])[:6]
    y = codes @ D
    X = y @ A.T + 3
    solver = cls(A, D).fit(X, y)
    assert solver.predict(X[:5]).dtype == float
    assert compute_median_snr(codes[:5], solver.transform(X[:5])) > 40


@parametrize_solvers
def test_missing_values_are_equivalent_to_deleting_measurements(cls):
    A, X, y = make_snapshot_problem(noise=0.01, n_snapshots=8)
    params = {} if cls is SBLRecovery else {"noise_variance": 1e-4}
    solver = cls(A, **params).fit(insert_nans(X))
    is_observed = np.arange(12) != 4
    assert compute_median_snr(y, solver.predict(insert_nans(X))) > 30
    # Measurement 4 and snapshot 2 are missing in every set, and set 3 is entirely missing.
    X_missing = X.copy()
    X_missing[:, :, 4] = np.nan
    X_missing[:, 2] = np.nan
    X_missing[3] = np.nan
    estimates = solver.predict(X_missing)
    X_observed = np.delete(X[:3], 2, axis=1)[:, :, is_observed]
    expected = cls(A[is_observed], **params).fit(X_observed).predict(X_observed)
    is_exact = cls in (OMPRecovery, LassoRecovery)
    assert_allclose(
        np.delete(estimates[:3], 2, axis=1), expected, atol=1e-6 if is_exact else 0.02
    )
    assert not estimates[3].any()
    assert not estimates[:, 2].any()


@given(st.integers(0, 1000), st.integers(1, 20), st.booleans())
def test_simultaneous_omp_matches_reference_implementation(seed, n_snapshots, is_complex):
    A, (x,), _ = make_snapshot_problem(
        1, n_snapshots, noise=0.5, is_complex=is_complex, seed=seed
    )
    support = []
    residual = x
    for _ in range(5):
        scores = np.linalg.norm(residual @ A.conj(), axis=0) / np.linalg.norm(A, axis=0)
        support.append(scores.argmax())
        coefs = np.linalg.lstsq(A[:, support], x.T)[0].T
        residual = x - coefs @ A[:, support].T
    estimates = OMPRecovery(A, n_nonzero_coefs=5).fit(x[None]).predict(x[None])[0]
    assert np.count_nonzero(estimates.any(axis=0)) == 5
    assert_allclose(estimates[:, support], coefs, atol=1e-8)


@pytest.mark.parametrize("stopping_rule", [{}, {"noise_variance": 0.25}, {"tol": 0.32}])
def test_omp_stops_at_noise_level(stopping_rule):
    A, X, y = make_snapshot_problem(30, 40, noise=0.5, m=24, n=32)
    supports = OMPRecovery(A, **stopping_rule).fit(X).predict_support(X)
    assert metrics.support_f1_score(y, supports) > 0.93


@given(st.integers(0, 1000), st.integers(1, 15), st.sampled_from([1e-3, 0.3, 5]), st.data())
def test_lasso_satisfies_kkt_conditions(seed, n_snapshots, alpha, data):
    is_complex = data.draw(st.booleans())
    has_missing = data.draw(st.booleans())
    is_grouped = data.draw(st.booleans())
    A, X, _ = make_snapshot_problem(
        1, n_snapshots, noise=0.2, is_complex=is_complex, seed=seed
    )
    X = insert_nans(X) if has_missing else X
    group_size = 3 if is_grouped else 1
    weights = np.r_[0, np.inf, np.linspace(0.5, 2, 24 // group_size - 2)]
    solver = LassoRecovery(
        A, alpha=alpha, groups=group_size, weights=weights.repeat(group_size)
    )
    codes = solver.fit(X).transform(X)[0]
    correlations = np.where(np.isnan(X[0]), 0, X[0] - codes @ A.T) @ A.conj() / alpha
    for group, weight in enumerate(weights):
        columns = slice(group_size * group, group_size * (group + 1))
        coefs = codes[:, columns]
        group_correlations = correlations[:, columns]
        if coefs.any():
            assert_allclose(
                group_correlations, weight * coefs / np.linalg.norm(coefs), atol=1e-4
            )
        else:
            assert np.linalg.norm(group_correlations) <= weight + 1e-4


def test_lasso_supports_max_residual_default_alpha_and_debias():
    A, X, y = make_snapshot_problem(noise=0.2)
    estimates = LassoRecovery(A, max_residual=2.0).fit(X).predict(X)
    assert_allclose(np.linalg.norm(X - estimates @ A.T, axis=(1, 2)), 2, rtol=1e-5)
    best_snr = max(
        compute_median_snr(y, LassoRecovery(A, alpha=alpha).fit(X).predict(X))
        for alpha in (0.3, 1, 2, 4)
    )
    assert compute_median_snr(y, LassoRecovery(A).fit(X).predict(X)) > best_snr - 1.5
    solver = LassoRecovery(A, alpha=4, debias=True).fit(X)
    assert_allclose(
        solver.predict(X),
        metrics.oracle_estimate(X, solver.predict_support(X), A),
        atol=1e-8,
    )


def compute_deviance(x, A, powers, noise):
    """Return the negative log-likelihood of the snapshot set `x`, doubled if it is real."""
    C = (A * powers) @ A.conj().T + noise * np.eye(len(A))
    total = 0
    for snapshot in x:
        is_observed = ~np.isnan(snapshot)
        covariance = C[np.ix_(is_observed, is_observed)]
        observed = snapshot[is_observed]
        squared_distance = np.vdot(observed, np.linalg.solve(covariance, observed)).real
        total += np.linalg.slogdet(covariance)[1] + squared_distance
    return total


@pytest.mark.parametrize(
    ("is_complex", "has_missing"), [(True, False), (False, False), (True, True)]
)
def test_sbl_powers_are_coordinatewise_near_maximum_likelihood(is_complex, has_missing):
    A, X, _ = make_snapshot_problem(1, 15, noise=0.5, is_complex=is_complex)
    X = insert_nans(X) if has_missing else X
    solver = SBLRecovery(A, noise_variance=0.25).fit(X)
    powers = solver.predict_power(X)[0]
    min_deviance = np.inf
    for j, factor, increment in itertools.product(range(24), [0, 0.8, 1.25], [0, 0.005]):
        perturbed_powers = np.where(np.arange(24) == j, factor * powers + increment, powers)
        min_deviance = min(min_deviance, compute_deviance(X[0], A, perturbed_powers, 0.25))
    assert compute_deviance(X[0], A, powers, 0.25) < min_deviance + 0.1
    x = X[0, 0]
    is_observed = ~np.isnan(X[0, 0])
    gains = (A[is_observed] * powers).conj().T
    C = A[is_observed] @ gains + 0.25 * np.eye(is_observed.sum())
    assert_allclose(
        solver.predict(X)[0, 0], gains @ np.linalg.solve(C, x[is_observed]), atol=1e-9
    )


def test_sbl_powers_depend_only_on_sample_covariance():
    A, X, _ = make_snapshot_problem(2, 200, noise=1)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
    solver = SBLRecovery(A).fit(X)
    assert_allclose(solver.predict_power(rotation @ X), solver.predict_power(X), atol=1e-8)


def test_sbl_resolves_closely_spaced_off_grid_sources():
    X, angles = make_array_snapshots(20, snr=5, jitter=10, random_state=0)
    grid = np.arange(-90, 91)
    solver = SBLRecovery(dictionary=steering_dictionary(16, grid)).fit(X)
    estimated_angles, powers = spectrum_peaks(solver.predict_power(X), grid, 3)
    rmse = np.sqrt(np.mean((np.sort(estimated_angles) - angles) ** 2))
    assert rmse < 0.25  # rounding to the 1-degree grid gives an RMSE of 0.29
    assert np.median(powers) == pytest.approx(1, abs=0.1)
    supports = solver.predict_support(X)
    # Dividing by 1e-9 excludes the grid points outside the support from the comparisons.
    distances = np.abs(grid[:, None] - angles[:, None]) / supports[:, :, None].clip(1e-9)
    assert distances.min(axis=1).max() < 1  # each source has an active atom within 1 degree
    source_distances = distances.min(axis=2)
    is_false_alarm = (source_distances > 2) & (source_distances < 200)
    assert np.count_nonzero(is_false_alarm) <= 2


@pytest.mark.parametrize("is_complex", [False, True])
def test_probabilities_and_supports_match_support_enumeration(is_complex):
    rng = np.random.default_rng(0)
    A, _, y = make_snapshot_problem(3000, 3, k=8, is_complex=is_complex, m=6, n=8)
    y = y * (rng.random((3000, 1, 8)) < 0.3)
    _, noise, _ = make_snapshot_problem(
        3000, 3, k=0, noise=1.5, is_complex=is_complex, seed=1, m=6, n=8
    )
    X = y @ A.T + noise
    masks = np.array(list(itertools.product([0, 1], repeat=8)))
    exact_probabilities = []
    map_supports = []
    for x in X[:12]:
        log_likelihoods = np.array(
            [-compute_deviance(x, A, mask, 2.25) for mask in masks]
        ) / (2 - is_complex)
        weights = softmax(log_likelihoods + masks.sum(axis=1) * np.log(0.3 / 0.7))
        exact_probabilities.append(weights @ masks)
        map_supports.append(masks[weights.argmax()])
    probabilities = VAMPRecovery(A, noise_variance=2.25).fit(X, y).predict_proba(X[:12])
    assert np.abs(probabilities - exact_probabilities).mean() < 0.025
    for variant in ("guided", "paper"):
        solver = MapOMPRecovery(A, noise_variance=2.25, variant=variant).fit(X, y)
        assert np.mean(solver.predict_support(X[:12]) == map_supports) > 0.9


@pytest.mark.parametrize("cls", [VAMPRecovery, SBLRecovery])
def test_posterior_std_is_calibrated_and_increases_with_missing_values(cls):
    A, X, y = make_snapshot_problem(100, 6, noise=0.5, is_complex=False)
    solver = cls(A).fit(X, y)
    is_active = y[:25] != 0
    mean_stds = []
    for rows in (X[:25], insert_nans(X[:25], 0.3)):
        estimates, stds = solver.predict(rows, return_std=True)
        coverage = np.mean((np.abs(estimates - y[:25]) < 1.645 * stds)[is_active])
        assert 0.8 < coverage < 0.97
        mean_stds.append(stds[is_active].mean())
    assert mean_stds[1] > 1.1 * mean_stds[0]


@pytest.fixture(scope="module")
def activity_problem():
    return make_activity_frames(
        1000,
        48,
        n_measurements=12,
        n_antennas=3,
        activity=0.2,
        noise_variance=1,
        group_size=4,
        power_spread=10,
        random_state=0,
    )


@pytest.mark.parametrize("fits_on_masks", [False, True])
def test_vamp_learns_per_atom_variances(activity_problem, fits_on_masks):
    X, y, A = activity_problem
    solver = VAMPRecovery(A).fit(X, y.any(axis=1) if fits_on_masks else y)
    powers = (np.abs(y) ** 2).sum(axis=(0, 1)) / np.count_nonzero(y, axis=(0, 1))
    assert np.median(np.abs(np.log(solver.coef_variances_ / powers))) < 0.2
    assert solver.noise_.variance == pytest.approx(1, rel=0.3)
    B = 3 * np.vstack([A, A[:, ::-1]])
    assert compute_median_snr(y[:9], solver.predict(y[:9] @ B.T, sensing_matrix=B)) > 20


def test_rbm_prior_reduces_error_rate_for_correlated_device_activity(activity_problem):
    X, y, A = activity_problem
    error_rates = []
    for prior in (None, RBMSupportPrior(24, random_state=0)):
        solver = VAMPRecovery(A, prior=prior).fit(X[80:], y[80:])
        error_rates.append(metrics.equal_error_rate(y[:80], solver.predict_proba(X[:80])))
    assert error_rates[1] < 0.6 * error_rates[0]


@pytest.mark.parametrize("cls", [VAMPRecovery, MapOMPRecovery, LassoRecovery])
def test_frozen_support_prior_applies_to_snapshot_sets(cls):
    A, X, y = make_snapshot_problem(1, 3, k=9, noise=0)
    prior = IndependentSupportPrior.from_parameters(np.where(y[0, 0] != 0, 0.99, 0.001))
    assert (
        compute_median_snr(y, cls(A, prior=FrozenEstimator(prior)).fit(X).predict(X)) > 40
    )


@parametrize_solvers
def test_solver_fitted_on_single_rows_predicts_snapshot_sets(cls):
    A, X, y = make_snapshot_problem(60, is_complex=False)
    assert (
        compute_median_snr(
            y[:6], make_estimator(cls, A).fit(X[:, 0], y[:, 0]).predict(X[:6])
        )
        > 25
    )


def test_grid_search_selects_true_sparsity_on_snapshot_sets():
    A, X, y = make_snapshot_problem(12)
    for target, scoring in [
        (y, None),
        (y.any(axis=1), None),
        (y, metrics.support_f1_scorer),
    ]:
        search = GridSearchCV(
            OMPRecovery(A), {"n_nonzero_coefs": [1, 3, 8]}, cv=2, scoring=scoring
        )
        assert search.fit(X, target).best_params_ == {"n_nonzero_coefs": 3}


@pytest.mark.parametrize("method", ["auto", "passing", "lmmse", "learned"])
def test_proxy_transformer_returns_one_proxy_per_snapshot_set(method):
    A, X, y = make_snapshot_problem(150, is_complex=False, k=2)
    proxy = ProxyTransformer(A, method=method, random_state=0)
    assert proxy.fit_transform(X, y).shape == (150, 24)
    X_missing = insert_nans(X[:20, :4], 0.05)
    rate = metrics.equal_error_rate(y[:20], proxy.transform(X_missing))
    assert rate < (0.01 if method in ("auto", "passing") else 0.2)
    if method == "lmmse":
        snapshot_proxies = ProxyTransformer(A).fit_transform(X[0])
        assert_allclose(
            proxy.transform(X[:1])[0], np.sqrt((snapshot_proxies**2).mean(axis=0))
        )


def test_support_estimators_accept_snapshot_sets():
    A, X, y = make_snapshot_problem(260, k=5, noise=0.5)
    csen = CSENSupportEstimator(architecture="slim", max_iter=2, random_state=0)
    pipeline = Pipeline([ProxyTransformer(A), csen]).fit(X[60:], y[60:])
    assert pipeline.predict(X[:2, :3]).shape == (2, 24)
    assert pipeline.score(X[:60], y[:60]) > 0.95
    estimator = make_estimator(CSENSupportEstimator, A, architecture="slim")
    assert estimator.fit(X[60:], y[60:].any(axis=1)).score(X[:60], y[:60]) > 0.95
    A, X, y = make_snapshot_problem(400, 2, k=5, noise=1.5)
    detector = ConformalSupportEstimator(SBLRecovery(A), recall=0.8, random_state=0)
    supports = detector.fit(X[100:], y[100:]).predict(X[:100])
    assert metrics.support_recall_score(y[:100], supports) == pytest.approx(0.8, abs=0.07)


@parametrize_estimators(
    has_attributes("sensing_matrix", "score"),
    lambda e: not getattr(e, "_supports_snapshots", True),
)
def test_unsupported_solver_error_lists_solvers_that_accept_snapshots(cls):
    A, X, y = make_snapshot_problem(is_complex=False)
    with pytest.raises(ValueError, match=f"for {cls.__name__}; got") as exc_info:
        make_estimator(cls, A).fit(X, y)
    assert all(solver.__name__ in str(exc_info.value) for solver in SOLVERS)


def test_invalid_snapshot_input_raises():
    A, X, y = make_snapshot_problem(is_complex=False)
    for solver, fit_args, message in [
        (OMPRecovery(A), (X, y[:, :2]), "X has 5 snapshots"),
        (OMPRecovery(A), (X[:, :0],), "axis of length 0"),
        (OMPRecovery(A), (X.swapaxes(1, 2),), r"swapaxes\(1, 2\)"),
        (OMPRecovery(A), (X[None],), r"must have shape \(n_samples, n_features\)"),
        (OMPRecovery(A, positive=True), (X,), "positive=True"),
        (OMPRecovery(), (X, y[:, 0]), "masks.*sensing_matrix"),
        (VAMPRecovery(A), (X, y[:, 0, :5]), "masks.*must have 24 columns"),
        (VAMPRecovery(A, prior=MixturePrior()), (X, y), "prior over supports"),
    ]:
        with pytest.raises(ValueError, match=message):
            solver.fit(*fit_args)
    with pytest.raises(ValueError, match=r"swapaxes\(1, 2\)"):
        OMPRecovery(A).fit(X).predict(X.swapaxes(1, 2))
    assert_array_equal(
        OMPRecovery(A).fit(X, y[:, 0]).predict(X), OMPRecovery(A).fit(X).predict(X)
    )
