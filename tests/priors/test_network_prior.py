import copy
import pickle
import re
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator

from skcsen import (
    ConformalSupportEstimator,
    IndependentSupportPrior,
    LassoRecovery,
    MapOMPRecovery,
    MixturePrior,
    NetworkPrior,
    ProxyTransformer,
    VAMPRecovery,
    to_keras,
    to_onnx,
)
from skcsen._networks.backend import keras
from skcsen._networks.posterior import DenoiserLayout, compute_atom_posterior
from skcsen.metrics import (
    reconstruction_snr,
    support_calibration_error,
    support_f1_score,
    support_recall_score,
)
from skcsen.recovery import _network

pytestmark = pytest.mark.broad

#: Two of the 40 test rows. Which rows reach `max_iter` depends on the trained weights.
MAX_UNCONVERGED_FRACTION = 0.05


def make_disc_images(n_rows, seed=0):
    """Return 12x12 images of two discs, which saturate at 255."""
    centres = np.random.default_rng(seed).uniform(1, 10, (2, 2, n_rows, 1, 1))
    distances = np.hypot(*(np.indices((12, 12))[:, None, None] - centres))
    return 255 * (2.5 - distances).clip(0).sum(axis=0).clip(0, 1)


def make_gaussian_matrix(n_measurements, seed=1):
    return np.random.default_rng(seed).normal(size=(n_measurements, 144))


Y_TEST = make_disc_images(40, 5).reshape(40, -1)


@cache
def get_trained_prior():
    return NetworkPrior(max_iter=800, random_state=0).fit(make_disc_images(3000))


@cache
def get_fitted_solver():
    A = make_gaussian_matrix(30)
    return VAMPRecovery(A, prior=FrozenEstimator(get_trained_prior())).fit(Y_TEST[:4] @ A.T)


@pytest.fixture(autouse=True)
def limit_unconverged_rows():
    """Fail if any call fails to converge on over `MAX_UNCONVERGED_FRACTION` of its rows."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", ConvergenceWarning)
        yield
    for record in records:
        if issubclass(record.category, ConvergenceWarning):
            counts = re.search(r"(\d+) of (\d+) rows", str(record.message))
            assert counts, record.message
            assert int(counts[1]) / int(counts[2]) <= MAX_UNCONVERGED_FRACTION


def fit_baseline_solver(A):
    y = make_disc_images(19)
    X = y.reshape(19, -1) @ A.T
    return VAMPRecovery(A, prior=IndependentSupportPrior()).fit(X, y)


@pytest.mark.parametrize("n_parts", [1, 2])
def test_atom_posterior_matches_quadrature(n_parts):
    peak = (0.05, 1.0, -0.5)
    slab = (0.7, 0.3, 0.2)
    log_odds = [-1.0, -2.0]
    noisy = np.array([0.8, -0.3])[:n_parts]
    noise_variance = 0.2
    layout = DenoiserLayout(1, 1, n_parts, True, 8, (peak[: 1 + n_parts],))
    predicted = np.array([[*slab[: 1 + n_parts], *log_odds]])
    means, variance, probabilities = compute_atom_posterior(
        predicted, noisy[None], np.array([[noise_variance]]), layout, np
    ).compute_moments(np)

    def compute_density(points, centre, component_variance):
        return stats.norm.pdf(points, centre[:n_parts], np.sqrt(component_variance)).prod(
            axis=-1
        )

    axis, step = np.linspace(-6, 6, 401, retstep=True)
    points = np.stack(np.meshgrid(*[axis] * n_parts), axis=-1).reshape(-1, n_parts)
    prior = sum(
        np.exp(log_weight) * compute_density(points, component[1:], component[0])
        for log_weight, component in zip(log_odds, (slab, peak), strict=True)
    )
    weights = prior * compute_density(points, noisy, noise_variance) * step**n_parts
    weights /= weights.sum() + compute_density(np.zeros(n_parts), noisy, noise_variance)
    assert_allclose(probabilities[0], weights.sum())
    assert_allclose(means[0], weights @ points)
    assert_allclose(variance[0], np.mean(weights @ points**2 - (weights @ points) ** 2))


def test_fit_infers_shape_and_saturation_and_reduces_loss():
    prior = get_trained_prior()
    assert prior.signal_shape_ == (12, 12)
    flattened_images = make_disc_images(3000).reshape(-1, 144)
    assert NetworkPrior(max_iter=1).fit(flattened_images).signal_shape_ == (12, 12)
    ((_, centre),) = DenoiserLayout(*prior.network_.settings).peaks
    assert centre * prior.scales_[70] == pytest.approx(255, abs=1)
    assert prior.history_["step"][-1] == prior.n_iter_ == 800
    assert prior.history_["val_loss"][-1] < prior.history_["val_loss"][0] - 0.02


@pytest.mark.parametrize("noise_std", [5, 50, 150])
def test_denoise_is_calibrated_and_outperforms_independent_prior(noise_std):
    y = make_disc_images(300, 6).reshape(300, -1)
    rng = np.random.default_rng(0)
    noisy = y + rng.normal(0, noise_std, y.shape)
    means, variances, probabilities = get_trained_prior().denoise(noisy, noise_std**2)
    values = rng.choice(y.ravel(), 400)
    weights = stats.norm.pdf(noisy[:60, :, None], values, noise_std) + 1e-300
    baseline_means = weights @ values / weights.sum(axis=-1)
    assert np.mean((means - y) ** 2) < 0.8 * np.mean((baseline_means - y[:60]) ** 2)
    assert np.mean((means - y) ** 2) == pytest.approx(variances.mean(), rel=0.3)
    assert support_calibration_error(y, probabilities) < 0.015


def test_denoise_preserves_out_of_distribution_signals_at_low_noise():
    y = np.random.default_rng(0).normal(0, 300, (5, 144))
    assert_allclose(get_trained_prior().denoise(y, 1e-10)[0], y, atol=0.1)


def test_compiled_iterations_match_numpy(monkeypatch):
    from skcsen._networks import loop
    from skcsen._networks.iterations import NetworkVAMP

    def iterate_in_numpy(network, inputs, state, use_annealing):
        iterations = NetworkVAMP(network.run, DenoiserLayout(*network.settings), inputs, np)
        while state.steps_left.any():
            state = iterations.step(state, use_annealing)
        return state

    X = Y_TEST @ make_gaussian_matrix(30).T + np.random.default_rng(0).normal(
        0, 100, (40, 30)
    )
    compiled = get_fitted_solver().predict(X)
    assert_allclose(get_fitted_solver().predict(X[7:8]), compiled[7:8], atol=1)
    monkeypatch.setattr(loop, "iterate_until_converged", iterate_in_numpy)
    assert np.median(np.abs(get_fitted_solver().predict(X) - compiled).max(axis=1)) < 0.1


def make_sensing_matrices():
    rng = np.random.default_rng(2)
    offsets = np.linspace(0, 11, 6)[:, None] - np.arange(12)
    return {
        "Gaussian": make_gaussian_matrix(30, 2),
        "masks": 1.0 * (rng.random((30, 144)) < 0.5),
        "complex": make_gaussian_matrix(15, 3) + 1j * make_gaussian_matrix(15, 4),
        "blur": np.kron(*[np.exp(-0.5 * (offsets / 1.5) ** 2)] * 2),
        "pixels": np.eye(144)[rng.permutation(144)[:60]],
    }


@pytest.mark.parametrize("kind", make_sensing_matrices())
def test_frozen_network_prior_generalizes_across_matrices(kind):
    A = make_sensing_matrices()[kind]
    X = Y_TEST @ A.T
    signals, stds = get_fitted_solver().predict(X, return_std=True, sensing_matrix=A)
    snr = reconstruction_snr(Y_TEST, signals, average=False)
    baseline_snr = reconstruction_snr(
        Y_TEST, fit_baseline_solver(A).predict(X), average=False
    )
    assert np.median(snr) > np.median(baseline_snr) + 4
    assert snr.min() > 0
    assert np.mean((np.abs(signals - Y_TEST) < 1.645 * stds)[Y_TEST > 0]) > 0.75


def test_fallback_does_not_replace_network_estimate_with_sparse_code():
    A = make_sensing_matrices()["blur"]
    X = Y_TEST @ A.T + np.random.default_rng(0).normal(0, 10, (40, len(A)))
    estimates = get_fitted_solver().predict(X, sensing_matrix=A)
    # A row that the fallback replaces with a sparse code has an SNR of -5 dB.
    assert reconstruction_snr(Y_TEST, estimates, average=False).min() > 10


def test_support_probabilities_are_accurate_with_unknown_noise_variance():
    X = Y_TEST @ make_gaussian_matrix(30).T
    X += np.random.default_rng(0).normal(0, 0.15 * X.std(), X.shape)
    probabilities = get_fitted_solver().predict_proba(X)
    assert support_f1_score(Y_TEST, probabilities > 0.5) > 0.85
    assert np.mean(Y_TEST[probabilities > 0.99] != 0) > 0.98


def test_sparse_out_of_distribution_signals_are_recovered():
    A = make_gaussian_matrix(30)
    y = 100 * np.eye(144)[[0, 50]] - 300 * np.eye(144)[[77, 143]]
    assert_allclose(get_fitted_solver().predict(y @ A.T), y, atol=3)


def test_network_prior_works_with_solvers_proxy_and_conformal_estimator():
    A = make_gaussian_matrix(48)
    y = make_disc_images(120).reshape(120, -1)
    prior = FrozenEstimator(get_trained_prior())
    X = y @ A.T
    X_test = Y_TEST @ A.T
    for Solver in (LassoRecovery, MapOMPRecovery):
        with_prior, baseline = (
            Solver(A, prior=solver_prior).fit(X[:4]).predict(X_test)
            for solver_prior in (prior, None)
        )
        assert (
            reconstruction_snr(Y_TEST, with_prior)
            > reconstruction_snr(Y_TEST, baseline) + 15
        )
    proxies = ProxyTransformer(A, method="passing", prior=prior).fit(X, y).transform(X_test)
    assert support_f1_score(Y_TEST, proxies > 40) > 0.97
    detector = ConformalSupportEstimator(FrozenEstimator(get_fitted_solver()), recall=0.95)
    masks = detector.fit(y @ make_gaussian_matrix(30).T, y).predict(
        Y_TEST @ make_gaussian_matrix(30).T
    )
    assert support_recall_score(Y_TEST, masks) > 0.92
    assert support_f1_score(Y_TEST, masks) > 0.85


def test_warm_start_resumes_training_and_failed_fit_preserves_state():
    prior = pickle.loads(pickle.dumps(get_trained_prior())).set_params(
        warm_start=True, max_iter=100
    )
    expected = prior.denoise(Y_TEST, 100)[0]
    with pytest.raises(ValueError, match="expecting 144"):
        prior.fit(Y_TEST[:, :100])
    assert_array_equal(prior.denoise(Y_TEST, 100)[0], expected)
    losses = (
        prior.set_params(learning_rate=1e-3)
        .fit(make_disc_images(3000))
        .history_["val_loss"]
    )
    assert (prior.n_iter_, len(losses)) == (900, 12)
    assert losses[-1] < losses[5]


def test_custom_architecture_recovers_dense_complex_signals_with_offset():
    def build_network(shape):
        return keras.Sequential(
            [keras.Input(shape), keras.layers.Conv1D(24, 7, 1, "same", activation="relu")]
        )

    rng = np.random.default_rng(0)
    tones = np.exp(2j * np.pi * np.outer([1, 2, 3], np.arange(50)) / 100)
    y = 1e3 + rng.normal(size=(1030, 3, 2)) @ [1, 1j] @ tones
    A = rng.normal(size=(20, 50, 2)) @ [1, 1j]
    prior = NetworkPrior(architecture=build_network, max_iter=600, random_state=0)
    prior = FrozenEstimator(prior.fit(y[30:]))
    y_test = y[:30]
    fitted = VAMPRecovery(A, prior=prior).fit(y_test[:4] @ A.T)
    assert reconstruction_snr(y_test - 1e3, fitted.predict(y_test @ A.T) - 1e3) > 12
    assert len(prior.denoise(y_test, 0.1)) == 2
    rows = np.c_[(y_test @ A.T).real, (y_test @ A.T).imag].astype("f")
    real, imaginary = np.hsplit(to_keras(fitted, 4).predict_on_batch(rows), 2)
    assert reconstruction_snr(y_test - 1e3, real + 1j * imaginary - 1e3) > 12


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Requires the Keras exporter.")
@pytest.mark.parametrize("kind", ["masks", "blur"])
def test_onnx_export_matches_predict(kind, tmp_path):
    import onnxruntime

    A = make_sensing_matrices()[kind]
    X = Y_TEST @ A.T + np.random.default_rng(0).normal(0, 2, (40, len(A)))
    fitted = VAMPRecovery(A, prior=FrozenEstimator(get_trained_prior())).fit(X[:16])
    fitted.statistics_.needs_annealing = kind == "blur"
    to_onnx(fitted, tmp_path / "solver.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "solver.onnx")
    (result,) = session.run(["signals"], {"measurements": X.astype("f")})
    assert np.median(np.abs(result - fitted.predict(X)).max(axis=1)) < 1


def test_invalid_configuration_raises_and_low_max_iter_warns():
    A = make_gaussian_matrix(30)
    prior = FrozenEstimator(get_trained_prior())
    with pytest.raises(ValueError, match=r"100 features; got prior.n_features_in_=144"):
        VAMPRecovery(A[:, :100], prior=prior).fit(A.T)
    with pytest.raises(ValueError, match="NetworkPrior describes signals"):
        VAMPRecovery(A, np.eye(144), prior=prior).fit(A.T)
    with pytest.raises(TypeError, match="prior_ to be a NetworkPrior"):
        to_keras(fit_baseline_solver(A))
    invalid_prior = NetworkPrior(
        architecture=lambda _: keras.Sequential([keras.layers.Flatten()])
    )
    with pytest.raises(ValueError, match="keep the grid"):
        invalid_prior.fit(Y_TEST)
    with pytest.warns(ConvergenceWarning):
        VAMPRecovery(A, prior=prior, max_iter=6).fit(Y_TEST[:4] @ A.T).predict(Y_TEST @ A.T)


@pytest.mark.parametrize(("n_steps", "is_selected"), [(900, True), (20, False)])
@pytest.mark.slow
def test_default_prior_is_network_only_if_trained_sufficiently(
    n_steps, is_selected, monkeypatch
):
    monkeypatch.setattr(_network, "MIN_VALUES", 0)
    monkeypatch.setattr(_network, "TRIAL_SHARE", 0.5)
    monkeypatch.setattr(_network, "compute_default_step_count", lambda *_: n_steps)
    A = make_gaussian_matrix(24)
    y = make_disc_images(3000)
    fitted = VAMPRecovery(A, random_state=0).fit(y.reshape(3000, -1) @ A.T, y)
    assert isinstance(fitted.prior_, NetworkPrior) == is_selected
    assert reconstruction_snr(Y_TEST, fitted.predict(Y_TEST @ A.T)) > (
        18 if is_selected else 10
    )


@pytest.mark.parametrize(
    ("is_trained", "max_lag", "expected_steps", "expected_prior"),
    [
        (True, _network.MAX_LAG, [60, 1000], NetworkPrior),
        (False, _network.MAX_LAG, [60], MixturePrior),
        (False, 1e3, [60, 1000], MixturePrior),
    ],
    ids=["selected", "rejected after the trial", "rejected after full training"],
)
def test_default_prior_is_selected_by_validation_error(
    is_trained, max_lag, expected_steps, expected_prior, monkeypatch
):
    """Test model selection with `NetworkPrior.fit` mocked to copy fixed weights."""
    source = copy.deepcopy(get_trained_prior())
    if not is_trained:
        rng = np.random.default_rng(0)
        weights = [rng.permuted(array) for array in source.network_.weights]
        source.network_ = replace(source.network_, weights=weights)
    cumulative_steps = []

    def copy_fitted_state(prior, X, y=None, *, sample_groups=None):
        step_count = getattr(prior, "n_iter_", 0) + prior.max_iter
        vars(prior).update({k: v for k, v in vars(source).items() if k.endswith("_")})
        prior.n_iter_ = step_count
        cumulative_steps.append(step_count)
        return prior

    monkeypatch.setattr(NetworkPrior, "fit", copy_fitted_state)
    monkeypatch.setattr(_network, "MIN_ROWS", 0)
    monkeypatch.setattr(_network, "MIN_VALUES", 0)
    monkeypatch.setattr(_network, "MAX_LAG", max_lag)
    monkeypatch.setattr(_network, "compute_default_step_count", lambda *_: 1000)
    monkeypatch.setattr("skcsen.recovery._vamp.MAX_VALIDATION_SAMPLES", 16)
    A = make_gaussian_matrix(30)
    y = make_disc_images(400, seed=7)
    fitted = VAMPRecovery(A, random_state=0).fit(y.reshape(400, -1) @ A.T, y)
    assert cumulative_steps == expected_steps
    assert isinstance(fitted.prior_, expected_prior)
    signals = fitted.predict(Y_TEST @ A.T)
    assert reconstruction_snr(Y_TEST, signals) > (18 if is_trained else 10)


def test_network_training_is_skipped_for_unstructured_signals(monkeypatch):
    monkeypatch.setattr(_network, "MIN_VALUES", 0)
    monkeypatch.setattr(NetworkPrior, "fit", None)
    rng = np.random.default_rng(0)
    A = make_gaussian_matrix(48)
    y = rng.normal(size=(2000, 144)) * (rng.random((2000, 144)) < 0.05)
    assert VAMPRecovery(A, random_state=0).fit(y @ A.T, y).score(y[:9] @ A.T, y[:9]) > 0.99
