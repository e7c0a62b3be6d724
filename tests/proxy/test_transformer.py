import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.metrics import average_precision_score

from skcsen import CompressiveSensor, ProxyTransformer
from skcsen.datasets import make_block_sparse, make_sparse_signals
from skcsen.metrics import reconstruction_snr


def measure_signals(y, rate, kind="gaussian", snr=None):
    """Return a sensing matrix and the measurements of `y`."""
    sensor = CompressiveSensor(kind, measurement_rate=rate, snr=snr, random_state=0).fit(y)
    return sensor.components_, sensor.transform(y)


def make_subspace_signals(n_samples, n_subspaces=8):
    """Return signals that each lie on one of `n_subspaces` disjoint supports of size 4."""
    rng = np.random.default_rng(0)
    subspace_indices = rng.integers(n_subspaces, size=(n_samples, 1))
    masks = np.arange(4 * n_subspaces) // 4 == subspace_indices
    return masks * rng.normal(size=masks.shape)


def compute_average_precision(y, proxies):
    return average_precision_score(y.ravel() != 0, np.abs(proxies).ravel())


@pytest.mark.parametrize("phase", [1, np.exp(1j * np.arange(64))])
def test_linear_proxies_match_closed_form(blocks, phase):
    A = 3 * blocks[0] * phase
    X = blocks[2] @ A.T
    to_real = np.abs if np.iscomplexobj(A) else np.asarray
    gram = A.conj().T @ A
    regularized_gram = gram + 0.1 * np.trace(gram) / 64 * np.eye(64)
    lmmse = np.linalg.solve(regularized_gram, A.conj().T @ X.T)
    assert_allclose(
        ProxyTransformer(A, ridge=0.1).fit_transform(X), to_real(lmmse.T), atol=1e-12
    )
    correlation = ProxyTransformer(A, method="correlation").fit_transform(X)
    assert_allclose(correlation, to_real(X @ A.conj()), atol=1e-12)


def test_uint8_sensing_matrix_does_not_overflow():
    A = np.array([[200], [200]], dtype="uint8")
    assert_allclose(ProxyTransformer(A, ridge=0).fit_transform([[100, 100]]), [[0.5]])


def test_auto_method_depends_on_training_signals(blocks):
    A, X, y = blocks
    proxy = ProxyTransformer(A)
    assert proxy.fit(X, y).method_ == "passing"
    assert proxy.fit(y.cumsum(axis=1) @ A.T, y.cumsum(axis=1)).method_ == "learned"
    assert proxy.fit(X).method_ == "lmmse"
    assert not hasattr(proxy, "mixture_")


def test_single_component_matches_linear_regression():
    rng = np.random.default_rng(0)
    y = 2 + rng.normal(size=(4000, 16)) @ rng.normal(size=(16, 16))
    _, X = measure_signals(y, 0.25)
    proxies = ProxyTransformer(n_components=1, random_state=0).fit(X, y).transform(X)
    assert reconstruction_snr(LinearRegression().fit(X, y).predict(X), proxies) > 20


def test_n_components_adapts_to_training_data():
    y = make_subspace_signals(1200)
    _, X = measure_signals(y, 0.25)
    proxy = ProxyTransformer(random_state=0).fit(X[:1000], y[:1000])
    assert proxy.n_components_ >= 8
    assert reconstruction_snr(y[1000:], proxy.transform(X[1000:])) > 20
    gaussian = np.random.default_rng(0).normal(size=(1000, 32))
    assert proxy.fit(measure_signals(gaussian, 0.25)[1], gaussian).n_components_ == 1


def test_transform_does_not_amplify_noise_absent_from_training():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(1200, 32)) * 0.7 ** np.arange(32)
    X = measure_signals(y, 0.75)[1]
    noisy_X = measure_signals(y, 0.75, snr=10)[1]
    proxy = ProxyTransformer(random_state=0).fit(X[:1000], y[:1000])
    noise_matched_model = LinearRegression().fit(noisy_X[:1000], y[:1000])
    baseline_snr = reconstruction_snr(y[1000:], noise_matched_model.predict(noisy_X[1000:]))
    assert reconstruction_snr(y[1000:], proxy.transform(noisy_X[1000:])) > baseline_snr - 1


def test_cross_fitted_snr_matches_test_snr(blocks):
    _, X, y = blocks
    proxy = ProxyTransformer(n_components=16, random_state=0)
    cross_fitted_snr = reconstruction_snr(y[:300], proxy.fit_transform(X[:300], y[:300]))
    train_snr = reconstruction_snr(y[:300], proxy.transform(X[:300]))
    test_snr = reconstruction_snr(y[300:], proxy.transform(X[300:]))
    assert abs(cross_fitted_snr - test_snr) < 1 < train_snr - test_snr
    in_sample_proxies = proxy.set_params(cv=None).fit_transform(X, y)
    assert_array_equal(in_sample_proxies, proxy.transform(X))


@pytest.mark.parametrize(
    ("amplitudes", "kind", "has_matrix"),
    [("sign", "gaussian", False), ("sign", "gaussian", True), ("complex", "fourier", True)],
)
def test_mask_targets_match_lmmse_ranking_for_random_signs(amplitudes, kind, has_matrix):
    y = make_sparse_signals(
        1300, 64, n_nonzero_coefs=3, amplitudes=amplitudes, random_state=0
    )
    A, X = measure_signals(y, 0.5, kind)
    proxy = ProxyTransformer(A if has_matrix else None, random_state=0)
    learned = proxy.fit(X[:1000], y[:1000] != 0).transform(X[1000:])
    baseline = ProxyTransformer(A).fit_transform(X[1000:])
    assert (
        compute_average_precision(y[1000:], learned)
        > compute_average_precision(y[1000:], baseline) - 0.03
    )


def test_small_training_set_with_matrix_matches_lmmse_ranking():
    y = make_sparse_signals(340, 64, n_nonzero_coefs=3, random_state=0)
    A, X = measure_signals(y, 0.5)
    learned = ProxyTransformer(A, random_state=0).fit(X[:40], y[:40]).transform(X[40:])
    baseline = ProxyTransformer(A).fit_transform(X[40:])
    assert (
        compute_average_precision(y[40:], learned)
        > compute_average_precision(y[40:], baseline) - 0.05
    )


def test_complex_signals_give_magnitudes():
    y = make_block_sparse(900, 32, n_blocks=1, amplitudes="complex", random_state=0)
    A, X = measure_signals(y, 0.5, "fourier")
    proxies = ProxyTransformer(A, random_state=0).fit(X[:800], y[:800]).transform(X[800:])
    assert reconstruction_snr(np.abs(y[800:]), proxies) > 15


def test_output_width_follows_y_when_matrix_width_differs(blocks):
    A, X, y = blocks
    assert ProxyTransformer(A).fit(X, y[:, :50]).transform(X).shape == (400, 50)


@pytest.mark.parametrize("n_samples", [1, 2, 30])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_data_is_reproduced(n_samples, value):
    X = np.full((n_samples, 3), value)
    y = np.tile([value, 0, 0, 0], (n_samples, 1))
    assert_allclose(ProxyTransformer().fit_transform(X, y), y, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lmmse"}, "requires a sensing_matrix"),
        ({"method": "nope"}, "method must be"),
        ({"n_components": 401}, "n_components"),
        ({"cv": 1}, "cv"),
    ],
)
def test_invalid_parameters_raise(blocks, options, message):
    _, X, y = blocks
    with pytest.raises(ValueError, match=message):
        ProxyTransformer(**options).fit(X, y)


def test_oversized_covariance_raises_memory_error():
    with pytest.raises(MemoryError, match="GiB"):
        ProxyTransformer().fit(np.ones((2, 50_000)), np.ones((2, 100_000)))
