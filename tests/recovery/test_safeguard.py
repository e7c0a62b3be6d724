"""Rows unlike those of training, and problems on which message passing goes astray."""

import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from numpy.testing import assert_allclose
from sklearn.datasets import load_sample_image
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from synthetic import (
    add_noise,
    compute_calibration,
    compute_failure_rate,
    compute_median_snr,
    compute_relative_errors,
    make_gaussian_matrix,
    make_random_walks,
    make_sparse_rows,
)

from skcsen import (
    CompressiveSensor,
    CoSaMPRecovery,
    LassoRecovery,
    MapOMPRecovery,
    MixturePrior,
    MixtureRecovery,
    OMPRecovery,
    SBLRecovery,
    VAMPRecovery,
    dct_dictionary,
    wavelet_dictionary,
)
from skcsen.datasets import make_block_sparse

pytestmark = pytest.mark.broad

BAYESIAN = [VAMPRecovery, MapOMPRecovery, SBLRecovery]
#: Message passing is checked in one way where it is small, and in another where it is
#: large.
SIZES = [(32, 64, 5), (128, 400, 15)]


@pytest.mark.parametrize("cls", BAYESIAN)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_solver_recovers_heavy_tailed_amplitudes(cls, m, n, k):
    A, rng = make_gaussian_matrix(m, n), np.random.default_rng(0)
    y = (make_sparse_rows(440, n=n, k=k) != 0) * rng.standard_cauchy((440, n))
    y[400, np.abs(y[400]).argmax()] = 7357
    options = {"method": "passing"} if cls is VAMPRecovery and m > 32 else {}
    solver = make_estimator(cls, A, **options).fit(y[:400] @ A.T, y[:400])
    assert compute_relative_errors(y[400:], solver.predict(y[400:] @ A.T)).max() < 1e-2


@pytest.mark.parametrize("cls", BAYESIAN)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_solver_is_robust_to_test_gain_mismatch(cls, m, n, k):
    A, y = make_gaussian_matrix(m, n), make_sparse_rows(320, n=n, k=k, amplitudes="sign")
    options = {"method": "passing"} if cls is VAMPRecovery and m > 32 else {}
    solver = make_estimator(cls, A, **options).fit(y[:300] @ A.T, y[:300])
    for gain in (3, 1.4, 0.6, 0.1, 0.01):
        assert (
            compute_failure_rate(gain * y[300:], solver.predict(gain * y[300:] @ A.T))
            <= 0.05
        )


@pytest.mark.parametrize("m", [64, 96])
@pytest.mark.parametrize("kind", ["VAMP", "mixture", "MAP-OMP", "frozen"])
def test_determined_system_is_solved_despite_prior_mismatch(kind, m):
    A, y = make_gaussian_matrix(m), make_random_walks(310)
    y[:, 20:24] = 0
    y[300:, 21] = 10
    cls = {"mixture": MixtureRecovery, "MAP-OMP": MapOMPRecovery}.get(kind, VAMPRecovery)
    solver, X = make_estimator(cls, A), y @ A.T
    if kind == "frozen":
        solver.set_params(prior=FrozenEstimator(MixturePrior(random_state=0).fit(y[:300])))
    solver.fit(X[:300], None if kind == "frozen" else y[:300])
    assert_allclose(solver.predict(X[300:]), y[300:], atol=0.01)


@pytest.mark.parametrize("cls", [VAMPRecovery, MixtureRecovery])
def test_solver_fitted_on_smooth_signals_recovers_sparse_signals(cls):
    A, y, new = make_gaussian_matrix(32), make_random_walks(300), 10 * make_sparse_rows(20)
    assert (
        compute_failure_rate(new, make_estimator(cls, A).fit(y @ A.T, y).predict(new @ A.T))
        == 0
    )


@pytest.mark.parametrize("cls", [VAMPRecovery, MixtureRecovery, SBLRecovery])
def test_zero_measurements_give_posterior_mean_instead_of_zero(cls):
    A, y = make_gaussian_matrix(32), 100 + add_noise(np.zeros((300, 64)), 1)
    A -= A.mean(axis=1, keepdims=True)
    found = make_estimator(cls, A).fit(y @ A.T, y).predict(np.full((2, 32), [[0], [1e-12]]))
    assert_allclose(found, 100, atol=0.5)


@pytest.mark.parametrize("cls", BAYESIAN)
@pytest.mark.parametrize(("m", "n"), [(48, 128), (150, 400)])
def test_solver_recovers_signals_with_wide_dynamic_range(cls, m, n):
    A, D = make_gaussian_matrix(m, n), dct_dictionary(n)
    codes = np.sign(make_sparse_rows(10, n=n)) * np.random.default_rng(0).uniform(
        1, 2, (10, n)
    )
    X = (codes @ D + 300) @ A.T
    assert_allclose(cls(A, D).fit(X).predict(X) - 300, codes @ D, atol=1e-3)


@pytest.mark.parametrize("cls", BAYESIAN)
def test_solver_recovers_support_with_coherent_atoms(cls):
    A, y = (
        np.exp(-0.5 * ((np.arange(128)[:, None] - np.arange(128)) / 3) ** 2),
        np.zeros((1, 128)),
    )
    y[0, [20, 50, 80, 105]] = 1, 2, 1.5, 1
    solver = cls(A).fit(y @ A.T)
    assert_allclose(solver.predict(y @ A.T), y, atol=1e-4)
    assert np.array_equal(solver.predict_support(y @ A.T), y != 0)


@pytest.mark.parametrize("cls", BAYESIAN)
def test_amplitudes_stay_bounded_for_off_grid_sources(cls):
    rng, angles = np.random.default_rng(0), np.radians(np.arange(-90, 91))
    A = np.exp(1j * np.pi * np.outer(np.arange(16), np.sin(angles)))
    off_grid = np.exp(
        1j * np.pi * np.outer(np.sin(np.radians([-20.3, 10.4, 15.4])), np.arange(16))
    )
    X = np.exp(2j * np.pi * rng.random((150, 3))) @ off_grid
    X += rng.normal(size=(150, 16, 2)) @ [1, 1j] * np.sqrt(0.05)
    peaks = np.abs(cls(A).fit(X).predict(X)).max(axis=1)
    assert np.median(peaks) > 0.3
    assert peaks.max() < 4


def test_vamp_outperforms_zero_filling_under_variable_density_sampling():
    rng, (u, v) = np.random.default_rng(0), np.indices((32, 32))
    image = load_sample_image("flower.jpg")[:416, :416].reshape(32, 13, 32, -1).mean((1, 3))
    radii = np.hypot(*(np.minimum(k, 32 - k) for k in (u, v))).ravel()
    rows = np.argsort(rng.random(1024) * (1 + radii) ** 2)[:256]
    A = (
        np.fft.fft2(np.eye(1024).reshape(-1, 32, 32), norm="ortho")
        .reshape(1024, -1)
        .T[rows]
    )
    y, D = image.reshape(1, -1), wavelet_dictionary((32, 32))
    found = VAMPRecovery(A, D).fit(y @ A.T).predict(y @ A.T)
    assert compute_median_snr(y, found) > compute_median_snr(y, y @ A.T @ A.conj()) > 10


@pytest.mark.parametrize("cls", [*BAYESIAN, OMPRecovery, CoSaMPRecovery, LassoRecovery])
def test_zero_matrix_rows_do_not_change_snr(cls):
    mask, D = np.random.default_rng(0).random(64) < 0.5, dct_dictionary(64)
    y = make_sparse_rows(30, k=3) @ D
    X = add_noise(y, 0.01) * mask
    padded = cls(np.diag(1.0 * mask), D).fit(X).predict(X)
    plain = cls(np.eye(64)[mask], D).fit(X[:, mask]).predict(X[:, mask])
    assert compute_median_snr(y, padded) == pytest.approx(
        compute_median_snr(y, plain), abs=0.3
    )
    assert compute_median_snr(y, padded) > 20


def test_omp_recovers_signals_from_linearly_dependent_measurements():
    A, y = make_gaussian_matrix(24), make_sparse_rows(60)
    X, projection = add_noise(y @ A.T, 0.01), np.linalg.pinv(A)
    found = OMPRecovery(projection @ A).fit(X @ projection.T).predict(X @ projection.T)
    assert compute_median_snr(y, found) > 30


@parametrize_estimators(
    has_attributes("predict_support"), lambda solver: not solver._needs_signals
)
def test_masked_measurements_are_ignored(cls):
    A, y = make_gaussian_matrix(48), make_sparse_rows(6, k=2)
    X = np.ma.array(y @ A.T, mask=np.random.default_rng(0).random((6, 48)) < 0.2)
    X.mask[2] = False
    X.data[X.mask] = -999
    assert compute_relative_errors(y, make_estimator(cls, A).fit(X).predict(X)).max() < 0.1


def test_masked_measurement_gives_closed_form_solution():
    A, X = [[1, 0], [0, 1], [1, 1], [1, -1]], np.ma.masked_equal([[2, 0, -999, 2]], -999)
    assert_allclose(
        OMPRecovery(A, n_nonzero_coefs=1).fit(X).predict(X), [[2, 0]], atol=1e-12
    )
    assert_allclose(VAMPRecovery(A).fit(X).predict(X), [[2, 0]], atol=1e-4)


def test_error_bars_are_calibrated_on_block_sparse_signals():
    y = make_block_sparse(1300, 64, random_state=0)
    sensor = CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y)
    X = sensor.transform(y)
    solver = make_estimator(VAMPRecovery, sensor.components_).fit(X[:1000], y[:1000])
    assert 0.02 < compute_failure_rate(y[1000:], solver.predict(X[1000:])) < 0.2
    far, held, true = compute_calibration(solver, X[1000:], y[1000:])
    assert far <= 0.05
    assert 0.85 <= held <= 0.95
    assert true >= 0.98


@pytest.mark.parametrize("cls", [VAMPRecovery, SBLRecovery])
@pytest.mark.parametrize("has_y", [False, True])
def test_error_bars_are_calibrated_under_noise(cls, has_y):
    A, y = make_gaussian_matrix(24), make_sparse_rows(400)
    X = add_noise(y @ A.T, 0.08)
    far, held, true = compute_calibration(
        make_estimator(cls, A).fit(X[:300], y[:300] if has_y else None), X[300:], y[300:]
    )
    assert far <= 0.05
    assert 0.85 <= held <= 0.95
    assert true >= 0.98


def test_reaching_max_iter_warns(blocks):
    A, X, y = blocks
    solver = VAMPRecovery(A, method="passing", max_iter=2).fit(X, y)
    assert solver.n_iter_ == 2
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        solver.predict(X[:20])


@pytest.mark.parametrize("kind", ["two sensors", "common", "offset", "baseline"])
def test_unsupervised_fit_estimates_structured_noise(kind):
    A, y, rng = (
        make_gaussian_matrix(32),
        make_sparse_rows(200, k=4),
        np.random.default_rng(0),
    )
    X = (
        add_noise(y @ A.T, 0.003)
        + {
            "two sensors": rng.normal(size=(200, 32)) * (np.arange(32) < 2),
            "common": rng.normal(size=(200, 1)) / 3,
            "offset": rng.normal(size=32) / 3,
            "baseline": A @ np.full(64, 5.0),
        }[kind]
    )
    found = SBLRecovery(A).fit(X).predict(X[:30])
    assert compute_median_snr(y[:30], found - 5 * (kind == "baseline")) > (
        15 if kind == "baseline" else 30
    )


def test_return_std_does_not_change_predicted_signals():
    A, y = make_gaussian_matrix(48), make_random_walks(400) * (np.arange(64) < 40)
    solver, X = (
        make_estimator(MixtureRecovery, A).fit(y[:300] @ A.T, y[:300]),
        add_noise(y[300:] @ A.T, 1),
    )
    assert_allclose(solver.predict(X, return_std=True)[0], solver.predict(X))
