import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog, nnls
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from skcsen import LassoRecovery
from skcsen.datasets import make_sparse_signals
from skcsen.metrics import reconstruction_snr

seeds = st.integers(0, 2**32 - 1)

MATRIX_FACTORIES = {
    "gaussian": lambda rng: rng.normal(size=(30, 90)) * rng.uniform(0.2, 5, 90),
    "tall": lambda rng: rng.normal(size=(30, 12)),
    "binary": lambda rng: rng.integers(2, size=(12, 90)) * 1.0,
    "repeated": lambda rng: (
        np.tile(rng.normal(size=(20, 30)), 3) * np.repeat([1, -1, 2], 30)
    ),
    "low rank": lambda rng: rng.normal(size=(30, 8)) @ rng.normal(size=(8, 90)),
    "smooth": lambda rng: np.cos(np.outer(rng.uniform(0, 20, 30), np.linspace(0, 3, 120))),
    "complex": lambda rng: rng.normal(size=(15, 42)) + 1j * rng.normal(size=(15, 42)),
}


def compute_kkt_violation(A, x, code, thresholds, group_size=1, positive=False):
    """Return the maximum distance of a group's correlations from its subdifferential."""
    correlations = (A.conj().T @ (x - A @ code)).reshape(-1, group_size)
    code = code.reshape(-1, group_size)
    group_thresholds = thresholds.reshape(-1, group_size).mean(axis=1)
    if positive:
        assert code.min() >= 0
        correlations = np.where(code > 0, correlations.real, correlations.real.clip(0))
    max_distance = 0
    for correlation, coefs, threshold in zip(
        correlations, code, group_thresholds, strict=True
    ):
        if coefs.any():
            distance = np.linalg.norm(
                correlation - threshold * coefs / np.linalg.norm(coefs)
            )
        else:
            distance = np.linalg.norm(correlation) - threshold
        max_distance = max(max_distance, distance)
    return max_distance


def make_problem(k=8, noise=0.0, n_rows=30):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(64, 256)) / 8
    y = make_sparse_signals(n_rows, 256, n_nonzero_coefs=k, random_state=0)
    return A, y @ A.T + rng.normal(0, noise, (n_rows, 64)), y


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("kind", MATRIX_FACTORIES)
@settings(max_examples=15)
@given(seeds, st.sampled_from([0.5, 1e-2, 1e-4]), st.booleans(), st.sampled_from([0, 1, 2]))
def test_solution_satisfies_kkt_conditions(
    kind, group_size, seed, alpha_fraction, positive, weighting
):
    rng = np.random.default_rng(seed)
    A = MATRIX_FACTORIES[kind](rng)
    n = A.shape[1]
    x = A @ (rng.integers(-1, 3, n) * (rng.random(n) < 0.3)) + rng.integers(2, size=len(A))
    weights = [np.ones(n), rng.uniform(0.1, 10, n), 1.0 * (np.arange(n) >= 3)][weighting]
    alpha = alpha_fraction * np.abs(A.conj().T @ x).max()
    lasso = LassoRecovery(
        A, alpha=alpha, weights=weights, groups=group_size, positive=positive
    )
    code = lasso.fit_transform([x])[0]
    assert (
        compute_kkt_violation(A, x, code, alpha * weights, group_size, positive)
        <= 1e-4 * alpha
    )


def test_lasso_matches_sklearn():
    A, X, _ = make_problem(noise=0.05, n_rows=5)
    reference = Lasso(0.05 / 64, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(A, X.T)
    assert_allclose(
        LassoRecovery(A, alpha=0.05).fit_transform(X), reference.coef_, atol=1e-8
    )


@pytest.mark.parametrize("kind", ["gaussian", "binary", "repeated", "low rank"])
@settings(max_examples=10)
@given(seeds)
def test_basis_pursuit_matches_linprog(kind, seed):
    rng = np.random.default_rng(seed)
    A = MATRIX_FACTORIES[kind](rng)
    x = A @ (rng.normal(size=90) * (rng.random(90) < 0.15))
    weights = rng.uniform(0.5, 2, 90)
    code = LassoRecovery(A, alpha=0, weights=weights).fit_transform([x])[0]
    assert_allclose(A @ code, x, atol=1e-7)
    expected_objective = linprog(np.r_[weights, weights], A_eq=np.c_[A, -A], b_eq=x).fun
    assert weights @ np.abs(code) == pytest.approx(expected_objective)


@pytest.mark.parametrize("groups", [None, 2])
def test_max_residual_solution_attains_bound_and_satisfies_kkt_conditions(groups):
    A, X, _ = make_problem(noise=0.05, n_rows=5)
    codes = LassoRecovery(A, max_residual=0.4, groups=groups).fit_transform(X)
    assert_allclose(np.linalg.norm(X - codes @ A.T, axis=1), 0.4, rtol=1e-5)
    for x, code in zip(X, codes, strict=True):
        alpha = np.linalg.norm(((x - A @ code) @ A).reshape(-1, groups or 1), axis=1).max()
        assert (
            compute_kkt_violation(A, x, code, np.full(256, alpha), groups or 1)
            < 1e-4 * alpha
        )
    assert not LassoRecovery(A, max_residual=100).fit_transform(X).any()


def test_infeasible_max_residual_warns():
    with pytest.warns(ConvergenceWarning, match="max_residual"):
        LassoRecovery([[1.0], [1.0]], max_residual=0.1).fit_transform([[1, 2]])


@pytest.mark.parametrize("groups", [None, 2])
def test_reaching_max_iter_warns(groups):
    A, X, _ = make_problem(n_rows=3)
    with pytest.warns(ConvergenceWarning, match="3 of 3 rows"):
        LassoRecovery(A, alpha=1e-3, groups=groups, max_iter=2).fit_transform(X)


def test_solution_with_automatic_alpha_satisfies_kkt_conditions():
    A, X, _ = make_problem(n_rows=6)
    X = X + np.random.default_rng(0).normal(0, 0.1 * X.std(), X.shape)
    A = A / np.linalg.norm(A, axis=0)
    codes = LassoRecovery(A, groups=2).fit_transform(X)
    correlations = (X - codes @ A.T) @ A
    correlation_norms = np.linalg.norm(correlations.reshape(6, -1, 2), axis=2)
    code_norms = np.linalg.norm(codes.reshape(6, -1, 2), axis=2)
    is_shrunk = correlation_norms.max(axis=1) > 1e-3
    assert is_shrunk.any()
    for row in np.flatnonzero(is_shrunk):
        assert code_norms[row].any()
        is_active = code_norms[row] > 0
        assert_allclose(
            correlation_norms[row, is_active], correlation_norms[row].max(), rtol=1e-5
        )


def test_setting_positive_takes_effect_without_refit():
    A, X, _ = make_problem(n_rows=2)
    solver = LassoRecovery(A, alpha=0.01).fit(X)
    assert solver.predict(X).min() < 0
    assert solver.set_params(positive=True).predict(X).min() == 0


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("options", [{}, {"alpha": 1e-3}, {"max_residual": 0.01}])
def test_n_iter_counts_iterations_up_to_max_iter(options, groups):
    A, X, _ = make_problem(n_rows=2)
    iteration_counts = [
        LassoRecovery(A, groups=groups, max_iter=max_iter, **options).fit(X).n_iter_
        for max_iter in (2, 5, 2000)
    ]
    assert iteration_counts[:2] == [2, 5]
    assert 5 < iteration_counts[2] < 2000


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("alpha", [None, 0, 1e-13])
def test_near_zero_alpha_recovers_sparse_solution(alpha, dtype):
    A, X, y = make_problem()
    codes = LassoRecovery(A, alpha=alpha).fit_transform(X.astype(dtype))
    assert_array_equal(codes != 0, y != 0)
    assert_allclose(codes, y, atol=1e-5)


@pytest.mark.parametrize("is_noise_known", [False, True])
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_default_alpha_is_within_1_db_of_best_alpha(noise, is_noise_known):
    A, X, y = make_problem(noise=noise, n_rows=100)

    def compute_snr(**options):
        return reconstruction_snr(y, LassoRecovery(A, **options).fit_transform(X))

    best_snr = max(compute_snr(alpha=factor * noise) for factor in (0.3, 0.6, 1, 1.5, 2))
    assert compute_snr(noise_variance=noise**2 if is_noise_known else None) > best_snr - 1


def test_group_lasso_outperforms_lasso_on_group_sparse_signals():
    A, _, _ = make_problem()
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(list("abcdefghijklmnopqrstuvwxyz012345"), 8))
    y = np.isin(labels, ["c", "k", "4"]) * rng.normal(size=(3, 256))
    assert_allclose(LassoRecovery(A, groups=labels).fit_transform(y @ A.T), y, atol=1e-8)
    assert reconstruction_snr(y, LassoRecovery(A).fit_transform(y @ A.T)) < 20


@pytest.mark.parametrize("positive", [False, True])
def test_debias_matches_least_squares_on_support(positive):
    A, X, _ = make_problem(noise=0.05, n_rows=5)
    lasso = LassoRecovery(A, alpha=0.1, positive=positive).fit(X)
    masks = lasso.predict_support(X)
    codes = lasso.set_params(debias=True).fit_transform(X)
    assert not codes[~masks].any()
    for x, mask, code in zip(X, masks, codes, strict=True):
        expected = nnls(A[:, mask], x)[0] if positive else np.linalg.pinv(A[:, mask]) @ x
        assert_allclose(code[mask], expected, atol=1e-9)


def test_predict_applies_per_row_weights(monkeypatch):
    monkeypatch.setattr("skcsen._base.rows.BLOCK_VALUES", 7 * 256)
    A, X, _ = make_problem(noise=0.05, n_rows=20)
    row_weights = np.random.default_rng(0).uniform(0, 3, (20, 256))
    codes = (
        LassoRecovery(A, alpha=0.1, weights=row_weights[0], n_jobs=2)
        .fit(X)
        .predict(X, weights=row_weights)
    )
    for x, weights, code in zip(X, row_weights, codes, strict=True):
        assert compute_kkt_violation(A, x, code, 0.1 * weights * row_weights[0]) < 1e-7


def test_zero_weight_leaves_coefficient_unpenalised():
    lasso = LassoRecovery(np.eye(2), alpha=0.5, weights=[0, 1])
    assert_allclose(lasso.fit_transform([[0.2, 0.2]]), [[0.2, 0]])
    assert_allclose(lasso.transform([[0.2, -3]], weights=[0, 0]), [[0.2, -3]])


@pytest.mark.parametrize("dtype", [float, complex])
def test_infinite_weight_forces_coefficient_to_zero(dtype):
    lasso = LassoRecovery(np.eye(2, dtype=dtype), alpha=0.5, weights=[1, np.inf])
    assert_allclose(lasso.fit_transform([[3, 3]]), [[2.5, 0]], rtol=1e-6)
    weights = [[0, 0], [np.inf, 1], [2, np.inf]]
    estimates = lasso.predict([[3, 3]] * 3, weights=weights)
    assert_allclose(estimates, [[3, 0], [0, 0], [2, 0]], rtol=1e-6)


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.05},
        {"alpha": 0},
        {"max_residual": 0.4},
        {"alpha": 0.05, "positive": True},
    ],
)
def test_infinite_weight_is_equivalent_to_removing_column(options, groups):
    A, X, _ = make_problem(noise=0.05, n_rows=3)
    is_included = np.arange(256) % 4 < 2
    lasso = LassoRecovery(A[:, is_included], groups=groups, **options)
    expected = lasso.fit_transform(X)
    lasso.set_params(sensing_matrix=A, weights=np.where(is_included, 1, np.inf))
    codes = lasso.fit_transform(X)
    assert not codes[:, ~is_included].any()
    assert_allclose(codes[:, is_included], expected, atol=1e-4)


@pytest.mark.parametrize("groups", [None, 2])
def test_default_alpha_accounts_for_infinite_weights(groups):
    A, _, _ = make_problem()
    y = np.random.default_rng(0).normal(size=(3, 256)) * (np.arange(256) < 40)
    weights = np.where(y != 0, 1, np.inf)
    lasso = LassoRecovery(A, groups=groups).fit(y @ A.T)
    assert_allclose(lasso.predict(y @ A.T, weights=weights), y, atol=1e-6)
    square_lasso = LassoRecovery(A[:, :64], groups=groups).fit(y @ A.T)
    assert not square_lasso.predict(y @ A.T, weights=np.r_[np.inf, np.ones(63)])[:, 0].any()


@pytest.mark.parametrize("weights", [[-1, 1], [-np.inf, 1], [np.nan, 1], [1, 1, 1]])
def test_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="weights"):
        LassoRecovery(np.eye(2), weights=weights).fit([[1, 1]])
    with pytest.raises(ValueError, match="weights"):
        LassoRecovery(np.eye(2)).fit([[1, 1]]).predict([[1, 1]], weights=[weights])


def test_complex_shrinkage_preserves_phase():
    code = LassoRecovery(np.eye(2, dtype=complex), alpha=1).fit_transform([[3 + 4j, 0]])
    assert_allclose(code, [[2.4 + 3.2j, 0]], rtol=1e-6)


def test_alpha_and_max_residual_are_mutually_exclusive():
    with pytest.raises(ValueError, match="not both"):
        LassoRecovery(np.eye(2), alpha=1, max_residual=1).fit([[1, 1]])


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("shape", [(20, 40), (30, 20)])
def test_deconvolution_does_not_amplify_noise(shape, groups):
    row_positions = np.linspace(0, 1, shape[0])
    column_positions = np.linspace(0, 1, shape[1])
    A = np.exp(-((np.subtract.outer(row_positions, column_positions) / 0.1) ** 2))
    y = make_sparse_signals(
        100, shape[1], n_nonzero_coefs=2, amplitudes="sign", random_state=0
    )
    X = y @ A.T + np.random.default_rng(0).normal(0, 0.02, (100, shape[0]))
    codes = LassoRecovery(A, groups=groups).fit_transform(X)
    assert np.abs(codes).max() < 5
    assert np.median(np.linalg.norm((codes - y) @ A.T, axis=1)) < 0.02 * np.sqrt(len(A))


@pytest.mark.parametrize("has_gram", [True, False])
def test_coordinate_descent_solves_group_lasso_without_newton_steps(monkeypatch, has_gram):
    if not has_gram:
        monkeypatch.setattr("skcsen.operators._sensing.MAX_GRAM_BYTES", 0)
    A, X, _ = make_problem(k=3, noise=0.01, n_rows=4)
    solver = LassoRecovery(A, alpha=0.05, groups=4).fit(X)
    assert solver.n_iter_ < 14  # Newton's method needs twice as many iterations
    for x, code in zip(X, solver.transform(X), strict=True):
        assert compute_kkt_violation(A, x, code, np.full(256, 0.05), group_size=4) < 1e-7


def test_fit_counts_iterations_on_rows_with_missing_values():
    A, X, _ = make_problem()
    X[:, 0] = np.nan
    assert LassoRecovery(A, groups=2, alpha=0.1).fit(X).n_iter_ > 1
