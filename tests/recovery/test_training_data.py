"""Fitting on training data with duplicates, outliers, coloured noise or a wrong matrix."""

import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV
from synthetic import (
    add_noise,
    compute_failure_rate,
    compute_median_snr,
    make_gaussian_matrix,
    make_random_walks,
    make_sparse_rows,
)

from skcsen import (
    KSVD,
    MapOMPRecovery,
    MixtureRecovery,
    OMPRecovery,
    SBLRecovery,
    VAMPRecovery,
)

SOLVERS = [VAMPRecovery, MapOMPRecovery, SBLRecovery, OMPRecovery]


def test_duplicate_rows_do_not_leak_into_validation_set():
    A = make_gaussian_matrix(24)
    y = np.repeat(make_sparse_rows(100), 5, axis=0)
    y_test = make_sparse_rows(40, seed=1)
    solver = make_estimator(VAMPRecovery, A).fit(add_noise(y @ A.T, 0.01), y)
    assert solver.method_ != "mixture"
    assert compute_median_snr(y_test, solver.predict(add_noise(y_test @ A.T, 0.01))) > 35


def test_sample_groups_prevent_overfitting_to_near_duplicates():
    A = make_gaussian_matrix(24)
    groups = np.arange(500) // 5
    y = make_sparse_rows(100)[groups] * add_noise(np.ones((500, 1)), 0.01)
    X = add_noise(y @ A.T, 0.01)
    ungrouped_solver = make_estimator(MixtureRecovery).fit(X, y, sample_groups=None)
    grouped_solver = make_estimator(MixtureRecovery).fit(X, y, sample_groups=groups)
    assert ungrouped_solver.n_components_ > 4 * grouped_solver.n_components_
    with pytest.raises(ValueError, match="sample_groups"):
        make_estimator(VAMPRecovery, A).fit(X, y, sample_groups=groups[1:])


def test_fit_is_robust_to_majority_of_zero_rows():
    A = make_gaussian_matrix(24)
    y = np.vstack([make_sparse_rows(100), np.zeros((900, 64))])
    y_test = make_sparse_rows(40, seed=1)
    solver = make_estimator(VAMPRecovery, A).fit(add_noise(y @ A.T, 0.01), y)
    assert compute_median_snr(y_test, solver.predict(add_noise(y_test @ A.T, 0.01))) > 35
    assert np.abs(solver.predict(add_noise(np.zeros((20, 24)), 0.01))).max() < 0.05


@pytest.mark.parametrize("cls", SOLVERS)
@pytest.mark.parametrize("outlier_location", ["X", "y", "X, with no matrix"])
def test_fit_is_robust_to_single_outlier(cls, outlier_location):
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(300)
    y_test = make_sparse_rows(40, seed=1)
    X = add_noise(y @ A.T, 0.01)
    values = y if outlier_location == "y" else X
    values[7, 3] = 100 * values.std()
    solver = make_estimator(cls, None if "no matrix" in outlier_location else A).fit(X, y)
    assert compute_median_snr(y_test, solver.predict(add_noise(y_test @ A.T, 0.01))) > 34


def add_structured_noise(kind, X, seed):
    rng = np.random.default_rng(seed)
    X = add_noise(X, 0.03, seed)
    if kind == "one sensor":
        X[:, 3] += 10 * rng.normal(size=len(X))
    return X + {"common": 5 * rng.normal(size=(len(X), 1)), "offset": 5}.get(kind, 0)


@pytest.mark.parametrize("cls", [VAMPRecovery, MixtureRecovery])
@pytest.mark.parametrize("kind", ["one sensor", "common", "offset"])
def test_solver_matches_ridge_snr_under_coloured_noise(cls, kind):
    A = make_gaussian_matrix(32)
    y = make_random_walks(300)
    y_test = make_random_walks(60, seed=1)
    X = add_structured_noise(kind, y @ A.T, seed=0)
    X_test = add_structured_noise(kind, y_test @ A.T, seed=1)
    ridge = RidgeCV(np.logspace(-3, 3)).fit(X, y)
    ridge_snr = compute_median_snr(y_test, ridge.predict(X_test))
    solver = make_estimator(cls, A).fit(X, y)
    assert compute_median_snr(y_test, solver.predict(X_test)) > ridge_snr - 0.3 > 15


@pytest.mark.parametrize("cls", SOLVERS)
@pytest.mark.parametrize("kind", ["one sensor", "common", "offset"])
def test_sparse_solver_learns_coloured_noise(cls, kind):
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(300)
    y_test = make_sparse_rows(40, seed=1)
    solver = make_estimator(cls, A).fit(add_structured_noise(kind, y @ A.T, seed=0), y)
    assert (
        compute_median_snr(
            y_test, solver.predict(add_structured_noise(kind, y_test @ A.T, seed=1))
        )
        > 25
    )


@parametrize_estimators(has_attributes("noise_variance", "sensing_matrix"))
@pytest.mark.parametrize("as_matrix", [False, True])
def test_noise_covariance_is_equivalent_to_explicit_whitening(cls, as_matrix):
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(60)
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(32, 32)) if as_matrix else np.diag(np.geomspace(0.01, 1, 32))
    covariance = 1e-3 * factor @ factor.T
    X = y @ A.T + rng.multivariate_normal(np.zeros(32), covariance, 60)
    noise_variance = covariance if as_matrix else covariance.diagonal()
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    whitener = eigenvectors / np.sqrt(eigenvalues)
    whitened_solver = make_estimator(cls, whitener.T @ A, noise_variance=1.0).fit(
        X @ whitener, y
    )
    estimates = make_estimator(cls, A, noise_variance=noise_variance).fit(X, y).predict(X)
    expected_snr = compute_median_snr(y, whitened_solver.predict(X @ whitener))
    assert compute_median_snr(y, estimates) == pytest.approx(expected_snr, abs=1)
    assert compute_median_snr(y, estimates) > 1


@pytest.mark.parametrize(
    "variance", [np.ones(3), -np.ones(32), np.tri(32), np.ones((32, 32)) - np.eye(32)]
)
def test_invalid_noise_covariance_raises(variance):
    with pytest.raises(ValueError, match="noise_variance"):
        OMPRecovery(make_gaussian_matrix(32), noise_variance=variance).fit(np.ones((1, 32)))


@pytest.mark.parametrize("cls", [VAMPRecovery, OMPRecovery])
@pytest.mark.parametrize(
    "perturb_matrix", [np.flipud, lambda A: 2 * A, lambda A: A * A[:, :1]]
)
def test_mismatched_matrix_is_reestimated_with_warning(cls, perturb_matrix):
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(300)
    y_test = make_sparse_rows(40, seed=1)
    with pytest.warns(UserWarning, match="contradict sensing_matrix"):
        solver = make_estimator(cls, A).fit(add_noise(y @ perturb_matrix(A).T, 1e-4), y)
    assert_allclose(solver.sensing_matrix_, perturb_matrix(A), atol=1e-3)
    assert (
        compute_failure_rate(y_test, solver.predict(y_test @ perturb_matrix(A).T)) <= 0.05
    )


@pytest.mark.parametrize("n_rows", [30, 300])
def test_mismatched_matrix_raises_when_not_identifiable(n_rows):
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(n_rows)
    X = y @ A[::-1].T if n_rows == 30 else (y @ A.T)[::-1]
    with pytest.raises(ValueError, match="contradict sensing_matrix"):
        VAMPRecovery(A).fit(X, y)


def test_predict_restores_offset_subtracted_before_measurement():
    A = make_gaussian_matrix(32)
    y = make_random_walks(300) + 1024
    y_test = make_random_walks(40, seed=1) + 1024
    solver = make_estimator(VAMPRecovery, A).fit((y - 1024) @ A.T, y)
    assert (
        compute_median_snr(y_test - 1024, solver.predict((y_test - 1024) @ A.T) - 1024) > 15
    )


def test_map_omp_accuracy_is_independent_of_training_row_order():
    D = make_gaussian_matrix(96, seed=1)
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(200, n=96) @ D
    y_test = make_sparse_rows(40, seed=1, n=96) @ D
    y = np.vstack([np.zeros((32, 64)), y])
    for rows in (y, y[::-1]):
        solver = MapOMPRecovery(A, D).fit(rows @ A.T, rows)
        assert compute_failure_rate(y_test, solver.predict(y_test @ A.T)) < 0.2


def test_outlier_rows_are_excluded_from_dictionary_learning():
    A = make_gaussian_matrix(32)
    y = make_sparse_rows(300)
    X = y @ A.T
    learner = KSVD(64, n_nonzero_coefs=5, max_iter=2, random_state=0)
    expected = OMPRecovery(A, learner).fit(X[1:], y[1:]).dictionary_
    y[0] = 1e3
    np.testing.assert_allclose(OMPRecovery(A, learner).fit(X, y).dictionary_, expected)


def test_all_zero_training_measurements_give_no_whitener():
    A = make_gaussian_matrix(32)
    y = make_random_walks(300)
    y_test = make_random_walks(40, seed=1)
    solver = make_estimator(VAMPRecovery, A).fit(np.zeros((300, 32)), 1e-3 * y)
    assert solver.noise_.whitener is None
    # The oracle is the posterior mean under the true covariance of a random walk.
    covariance = np.minimum.outer(np.arange(1, 65), np.arange(1, 65))
    oracle = y_test @ A.T @ np.linalg.solve(A @ covariance @ A.T, A @ covariance)
    oracle_snr = compute_median_snr(y_test, oracle)
    assert compute_median_snr(y_test, solver.predict(y_test @ A.T)) > oracle_snr - 1
