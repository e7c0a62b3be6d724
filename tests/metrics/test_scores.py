from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_validate

from skcsen import OMPRecovery, Pipeline, VAMPRecovery, metrics
from skcsen.datasets import make_sparse_signals

seeds = st.integers(0, 2**32 - 1)
SUPPORT_SCORES = [
    metrics.support_precision_score,
    metrics.support_recall_score,
    metrics.support_f1_score,
]


@given(seeds)
def test_support_scores_match_sklearn(seed):
    y_true, estimate = np.random.default_rng(seed).random((2, 6, 9)) < 0.3
    y_true[:, 0] = True
    expected = sklearn_metrics.precision_recall_fscore_support(
        y_true, estimate, average="samples", zero_division=0
    )
    assert_allclose(
        [score(-3.0 * y_true, estimate) for score in SUPPORT_SCORES], expected[:3]
    )
    error = metrics.support_classification_error(y_true, estimate)
    assert error == pytest.approx(sklearn_metrics.hamming_loss(y_true, estimate))


@pytest.mark.parametrize("score", SUPPORT_SCORES)
def test_support_score_is_one_for_two_empty_supports_and_zero_for_one(score):
    values = score([[0, 0], [0, 0], [1, 0]], [[0, 0], [1, 0], [0, 0]], average=False)
    assert values.tolist() == [1, 0, 0]


@given(seeds)
def test_calibration_error_matches_sklearn_calibration_curve(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.random((30, 20))
    y_true = rng.random((30, 20)) < 0.4
    observed, predicted = calibration_curve(
        y_true.ravel(), probabilities.ravel(), n_bins=10, strategy="uniform"
    )
    expected = np.average(
        abs(observed - predicted), weights=np.histogram(probabilities, 10, (0, 1))[0]
    )
    assert metrics.support_calibration_error(
        y_true, probabilities, n_bins=10
    ) == pytest.approx(expected)


@given(seeds, st.sampled_from([1e-12, 1.0, 1e12]))
def test_reconstruction_scores_match_formulas(seed, scale):
    rng = np.random.default_rng(seed)
    y, estimate = rng.normal(size=(2, 4, 7)) + 1j * rng.normal(size=(2, 4, 7))
    error, norm = np.linalg.norm([y - estimate, y], axis=2)
    centred_norm = np.linalg.norm(y - y.mean(axis=1, keepdims=True), axis=1)
    scaled_arrays = scale * y, scale * estimate
    assert_allclose(
        metrics.reconstruction_snr(*scaled_arrays), np.mean(20 * np.log10(norm / error))
    )
    assert_allclose(metrics.prd(*scaled_arrays, average=False), 100 * error / norm)
    assert_allclose(
        metrics.prd(*scaled_arrays, centred=True, average=False), 100 * error / centred_norm
    )
    assert_allclose(
        metrics.psnr(*scaled_arrays, peak=3 * scale), np.mean(10 * np.log10(63 / error**2))
    )
    assert metrics.psnr(*scaled_arrays) == metrics.psnr(
        *scaled_arrays, peak=abs(scaled_arrays[0]).max()
    )


def test_psnr_does_not_overflow_on_uint8():
    sixteen = np.full((1, 4), 16, "uint8")
    zero = np.zeros((1, 4), "uint8")
    assert metrics.psnr(sixteen, zero, peak=255) == pytest.approx(24.05, abs=0.005)
    assert metrics.psnr(zero, sixteen, peak=255) == pytest.approx(24.05, abs=0.005)


def test_snr_is_finite_for_exact_and_zero_rows():
    snr = metrics.reconstruction_snr(
        [[1, 2], [0, 0], [0, 0]], [[1, 2], [0, 0], [1, 0]], average=False
    )
    assert_allclose(snr, [313.07, 313.07, -313.07], atol=0.01)


def test_centred_prd_is_not_biased_by_dc_offset():
    signal = 1024 + 60 * np.sin(np.arange(256) / 5)
    constant_estimate = np.full(256, signal.mean())
    assert metrics.prd(signal, constant_estimate) < 5
    assert metrics.prd(signal, constant_estimate, centred=True) == pytest.approx(100)


@pytest.mark.parametrize("scorer", [metrics.snr_scorer, metrics.psnr_scorer])
def test_scorer_prefers_higher_recovery_rate_to_higher_numerical_precision(scorer):
    y = make_sparse_signals(100, 64, n_nonzero_coefs=7, random_state=0)
    A = np.random.default_rng(0).normal(size=(26, 64))
    X = y @ A.T
    rows = np.arange(100)
    solvers = [OMPRecovery(A).fit(X), VAMPRecovery(A).fit(X)]
    omp_recovery_rate, vamp_recovery_rate = (
        np.mean(metrics.prd(y, solver.predict(X), average=False) < 1) for solver in solvers
    )
    assert 0.5 < omp_recovery_rate < vamp_recovery_rate - 0.05
    frozen = [FrozenEstimator(solver) for solver in solvers]
    search = GridSearchCV(
        Pipeline([("solver", frozen[0])]),
        {"solver": frozen},
        scoring=scorer,
        cv=[(rows, rows)],
    )
    assert search.fit(X, y).best_index_ == 1


@pytest.mark.parametrize(
    "score",
    [
        *SUPPORT_SCORES,
        metrics.support_classification_error,
        metrics.support_calibration_error,
        metrics.reconstruction_snr,
        metrics.psnr,
        metrics.prd,
        partial(metrics.prd, centred=True),
    ],
)
def test_scores_ignore_masked_entries(score):
    rng = np.random.default_rng(0)
    y, estimate = rng.random((2, 4, 12)) * (rng.random((2, 4, 12)) < 0.6)
    expected = score(y[1:, 2:-2], estimate[1:, 2:-2])
    y[0] = -999
    y[:, :2] = -999
    estimate[:, -2:] = np.nan
    y = np.ma.masked_equal(y, -999)
    estimate = np.ma.masked_invalid(estimate)
    assert score(y, estimate) == pytest.approx(expected)
    assert score(list(y), estimate) == pytest.approx(expected)
    with pytest.raises(ValueError, match="at least one entry that is unmasked"):
        score(y[0], estimate[0])


def test_fully_masked_row_scores_nan_and_is_excluded_from_average():
    y = np.ma.masked_equal([[10, -1], [-1, -1]], -1)
    model = DummyRegressor().fit([[0]], [[9, 5]])
    row_scores = metrics.reconstruction_snr(y, model.predict([[0], [0]]), average=False)
    assert_allclose(row_scores, [20, np.nan])
    assert metrics.snr_scorer(model, [[0], [0]], y, [1, 5]) == pytest.approx(20)


def test_snr_accepts_equivalent_shapes_and_containers():
    y, estimate = np.random.default_rng(0).normal(size=(2, 5, 12))
    expected = metrics.reconstruction_snr(y, estimate, average=False)
    for y_true in (y.reshape(5, 3, 4), pd.DataFrame(y), sparse.csr_array(y), y.tolist()):
        assert_allclose(
            metrics.reconstruction_snr(y_true, estimate, average=False), expected
        )
    assert_allclose(metrics.reconstruction_snr(y[0], estimate[0]), expected[0])
    assert_allclose(metrics.reconstruction_snr(y[0], estimate[:1]), expected[0])


def test_invalid_input_raises_descriptive_error():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        metrics.prd(np.ones((2, 3)), np.ones((3, 2)))
    with pytest.raises(ValueError, match="y_pred contains NaN"):
        metrics.support_f1_score([[1.0]], [[np.nan]])
    with pytest.raises(ValueError, match="from 0 to 1"):
        metrics.support_calibration_error([[1]], [[2]])


@pytest.mark.parametrize(
    "name", [name for name in metrics.__all__ if name.endswith("_scorer")]
)
def test_scorer_is_greater_for_more_accurate_model(name):
    X = np.zeros((2, 1))
    y = np.array([[1.0, 0], [1, 0]])
    accurate_model, inaccurate_model = (
        DummyRegressor(strategy="constant", constant=constant).fit(X, y)
        for constant in ([0.9, 0], [0, 1])
    )
    scorer = getattr(metrics, name)
    assert scorer(accurate_model, X, y) > scorer(inaccurate_model, X, y)


@pytest.mark.parametrize("name", [n for n in metrics.__all__ if n.endswith("_scorer")])
def test_scorer_applies_routed_sample_weight(name, blocks):
    A, X, y = (array[:40] for array in blocks)
    solver = OMPRecovery(A, n_nonzero_coefs=6).fit(X)
    scorer = getattr(metrics, name)
    rows = np.arange(40)
    weights = (np.arange(40) % 7 == 0) * 3.0
    y = np.where(np.abs(y) > 0.5, y, 0)
    with config_context(enable_metadata_routing=True):
        result = cross_validate(
            solver,
            X,
            y,
            scoring=scorer,
            cv=[(rows, rows)],
            params={"sample_weight": weights},
        )["test_score"]
    expected = scorer(solver, X[::7], y[::7])
    if name == "psnr_scorer":  # the peak includes rows with zero weight
        expected += 20 * np.log10(np.abs(y).max() / np.abs(y[::7]).max())
    assert result == pytest.approx([expected])
    assert expected != pytest.approx(scorer(solver, X, y))


def test_scorer_unwraps_grid_search_and_frozen_pipeline(blocks):
    A, X, y = (array[:60] for array in blocks)
    search = GridSearchCV(VAMPRecovery(A, method="passing"), {"tol": [1e-5]}, cv=2).fit(
        X, y
    )
    expected = metrics.support_f1_scorer(search.best_estimator_, X, y)
    frozen = FrozenEstimator(Pipeline(["passthrough", search.best_estimator_]))
    assert expected > 0.9
    assert [
        metrics.support_f1_scorer(estimator, X, y) for estimator in (search, frozen)
    ] == [expected] * 2


def test_multimetric_search_accepts_sample_weight_without_routing():
    rng = np.random.default_rng(0)
    rows = np.arange(20)
    X = rng.normal(size=(20, 3))
    y = rng.normal(size=(20, 4))
    weights = rng.random(20)
    scoring = {"snr": metrics.snr_scorer}
    search = GridSearchCV(
        DummyRegressor(), {}, scoring=scoring, refit="snr", cv=[(rows, rows)]
    )
    scores = metrics.reconstruction_snr(
        y, search.fit(X, y, sample_weight=weights).predict(X), average=False
    )
    # Older scikit-learn releases pass sample_weight to scorers only if it is routed.
    assert np.isclose(
        search.best_score_, [np.average(scores, weights=weights), scores.mean()]
    ).any()


def test_support_scores_use_joint_support_of_snapshots():
    snapshot_sets = [[[0, 2, 1j], [0, -1, 0]]]
    masks = [[1, 1, 0]]
    assert metrics.support_f1_score(snapshot_sets, masks) == 0.5
    assert metrics.support_recall_score(masks, snapshot_sets) == 0.5
    assert metrics.support_calibration_error(snapshot_sets, [[0, 1, 0.7]]) == pytest.approx(
        0.1
    )


def test_equal_error_rate_matches_theory_for_gaussian_and_tied_scores():
    rng = np.random.default_rng(0)
    masks = rng.random((200, 200)) < 0.3
    scores = 2 * masks + rng.normal(size=masks.shape)
    assert metrics.equal_error_rate(masks, scores) == pytest.approx(0.1587, abs=0.005)
    # One active atom ties with both inactive atoms, so the rate t solves (1 - t) / 2 = t.
    assert metrics.equal_error_rate([1, 1, 0, 0], [1, 0, 0, 0]) == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="active and inactive"):
        metrics.detection_curve([0, 0], [1, 2])


def test_masked_atoms_are_excluded_when_snapshots_are_reduced():
    signals = np.ma.array(np.ones((1, 2, 4)))
    signals[:, :, 2:] = np.ma.masked
    assert metrics.support_f1_score(signals, np.ones((1, 4))) == 1
    assert metrics.support_f1_score(np.ones((1, 4)), signals) == 1
