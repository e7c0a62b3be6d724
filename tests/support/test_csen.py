import gc
import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from skcsen import CompressiveSensor, CSENSupportEstimator, Pipeline, ProxyTransformer
from skcsen._networks.backend import keras
from skcsen.datasets import make_blob_sparse, make_block_sparse, make_sparse_signals
from skcsen.metrics import support_calibration_error, support_f1_score


def make_csen(**options):
    return CSENSupportEstimator(**{"random_state": 0, "max_iter": 3, **options})


def add_noise(y, noise_std=0.3):
    return y + np.random.default_rng(0).normal(0, noise_std, y.shape)


def compute_brier_skill(y, probabilities):
    """Return the Brier skill score, relative to the best constant prediction."""
    return 1 - np.mean((probabilities - (y != 0)) ** 2) / np.var(y != 0)


def compute_oracle_threshold_f1(y, proxies):
    """Return the maximum F1 over thresholds on `abs(proxies)`, tuned on `y` itself."""
    magnitudes = np.abs(proxies)
    thresholds = np.quantile(magnitudes, np.linspace(0.5, 0.995, 60))
    return max(support_f1_score(y, magnitudes > threshold) for threshold in thresholds)


@pytest.fixture(scope="module")
def block_data():
    y = make_block_sparse(600, 64, amplitudes="positive", random_state=0)
    return add_noise(y, 0.5), y


@pytest.mark.parametrize(
    "architecture", ["compact", "csen1", "csen2", "reconnet", "osen1", "osen2"]
)
def test_architecture_outperforms_elementwise_thresholding(architecture):
    y = make_block_sparse(
        700, 31, n_blocks=1, block_length=6, amplitudes="positive", random_state=0
    )
    X = add_noise(y, 0.5)
    model = make_csen(architecture=architecture, max_iter=8).fit(X[:500], y[:500])
    assert model.grid_shape_ == (31,)
    assert (
        model.score(X[500:], y[500:]) > compute_oracle_threshold_f1(y[500:], X[500:]) + 0.08
    )


def test_paper_configuration_supports_odd_image_dimensions():
    y = make_blob_sparse(700, (7, 9), amplitudes="positive", random_state=0)
    X = add_noise(y, 0.5)
    model = make_csen(
        architecture="csen2",
        loss="squared_error",
        learning_rate_schedule="constant",
        max_iter=6,
    ).fit(X[:500], y[:500].reshape(-1, 7, 9))
    probabilities = model.predict_proba(X[500:])
    assert (model.grid_shape_, probabilities.shape, probabilities.min()) == (
        (7, 9),
        (200, 63),
        0,
    )
    assert probabilities.max() <= 1
    assert model.score(X[500:], y[500:].reshape(-1, 7, 9)) > compute_oracle_threshold_f1(
        y[500:], X[500:]
    )


def test_probabilities_are_calibrated():
    y = make_block_sparse(3000, 64, random_state=0)
    X = CompressiveSensor(measurement_rate=0.4, random_state=0).fit_transform(y)
    model = make_csen(max_iter=10).fit(X[:2000], y[:2000])
    assert model.proxy_.method_ == "passing"
    probabilities = model.predict_proba(X[2000:])
    assert support_calibration_error(y[2000:], probabilities) < 0.015
    assert compute_brier_skill(y[2000:], probabilities) > 0.5


@pytest.mark.parametrize(
    ("make_signals", "n_train"),
    [(make_sparse_signals, 600), (make_sparse_signals, 60), (make_block_sparse, 30)],
)
def test_f1_is_not_below_thresholded_proxy(make_signals, n_train):
    y = make_signals(n_train + 1000, 64, random_state=0)
    X = CompressiveSensor(measurement_rate=0.5, random_state=0).fit_transform(y)
    model = Pipeline([ProxyTransformer(random_state=0), make_csen(max_iter=None)])
    model.fit(X[:n_train], y[:n_train])
    X = X[n_train:]
    y = y[n_train:]
    assert model.score(X, y) > compute_oracle_threshold_f1(y, model[0].transform(X)) - 0.01


def test_csen_accepts_complex_measurements():
    y = make_block_sparse(700, 64, amplitudes="complex", random_state=0)
    sensor = CompressiveSensor("fourier", measurement_rate=0.5, random_state=0).fit(y)
    A = sensor.components_
    X = sensor.transform(y)
    for model in (
        make_csen(sensing_matrix=A),
        Pipeline([ProxyTransformer(A, random_state=0), make_csen()]),
    ):
        assert model.fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.8


def build_dense_network(shape, output_activation=None):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Dropout(0.05),
            layers.Dense(8, "relu"),
            layers.Dense(1, output_activation),
        ]
    )


@pytest.mark.parametrize("output_activation", [None, "sigmoid"])
def test_custom_architecture_is_reproducible_and_calibrated(block_data, output_activation):
    model = make_csen(
        architecture=lambda shape: build_dense_network(shape, output_activation),
        learning_rate=0.05,
    )
    state = random.getstate()
    probabilities = model.fit(*block_data).predict_proba(block_data[0])
    assert random.getstate() == state
    assert support_calibration_error(block_data[1], probabilities) < 0.05
    assert compute_brier_skill(block_data[1], probabilities) > 0.3
    random.random()
    assert_array_equal(
        clone(model).fit(*block_data).predict_proba(block_data[0]), probabilities
    )


def test_invalid_custom_architecture_raises(block_data):
    with pytest.raises(ValueError, match="one score per atom"):
        make_csen(architecture=lambda _: keras.Sequential([keras.layers.Dense(2)])).fit(
            *block_data
        )
    with pytest.raises(TypeError, match="must return a Keras model"):
        make_csen(architecture=lambda _: None).fit(*block_data)
    with pytest.raises(TypeError, match="not a model"):
        make_csen(architecture=build_dense_network((64, 1))).fit(*block_data)


def test_early_stopping_restores_best_weights(block_data):
    X, y = (array[:60] for array in block_data)
    options = {
        "architecture": "csen1",
        "learning_rate_schedule": "constant",
        "learning_rate": 0.02,
    }
    model = make_csen(max_iter=500, n_iter_no_change=3, **options).fit(X, y)
    losses = model.history_["val_loss"]
    assert (
        len(losses) == len(model.history_["loss"]) == model.n_iter_ == model.best_epoch_ + 3
    )
    assert losses.argmin() + 1 == model.best_epoch_
    best_epoch_model = make_csen(max_iter=model.best_epoch_, **options).fit(X, y)
    assert_array_equal(best_epoch_model.predict_proba(X), model.predict_proba(X))


def test_best_epoch_is_last_epoch_without_validation(block_data):
    model = make_csen(validation_fraction=0).fit(*block_data)
    assert (model.best_epoch_, len(model.history_["val_loss"])) == (3, 0)


def test_predict_applies_fixed_threshold(block_data):
    model = make_csen(threshold=0.9).fit(*block_data)
    assert_array_equal(
        model.predict(block_data[0]), model.predict_proba(block_data[0]) > 0.9
    )


def test_different_seeds_give_different_outputs(block_data):
    first, second = (
        make_csen(random_state=seed).fit(*block_data).transform(block_data[0])
        for seed in (0, 1)
    )
    assert np.abs(first - second).max() > 0.01


def test_group_penalty_reduces_active_group_fraction(block_data):
    def compute_active_group_fraction(penalty):
        model = make_csen(loss="squared_error", groups=8, group_penalty=penalty, max_iter=5)
        probabilities = model.fit(*block_data).predict_proba(block_data[0])
        return (probabilities.reshape(-1, 8, 8).max(axis=2) > 0.05).mean()

    assert compute_active_group_fraction(1.0) < 0.8 * compute_active_group_fraction(0.0)


def test_very_sparse_masks_give_same_probabilities_as_bool_and_uint8():
    masks = np.random.default_rng(0).random((400, 64)) < 0.01
    masks[:, 0] = False
    masks[:, 1] = True
    X = add_noise(masks * 1.0)
    probabilities = make_csen().fit(X, masks).predict_proba(X)
    assert probabilities[:, 0].mean() < 0.01 < 0.95 < probabilities[:, 1].mean()
    assert probabilities[:, 2:].mean() == pytest.approx(0.01, abs=0.004)
    assert_array_equal(
        make_csen().fit(X, 255 * masks.astype("uint8")).predict_proba(X), probabilities
    )


def test_dense_targets_warn_unless_n_nonzero_coefs_is_set(block_data):
    X, y = block_data
    dense = add_noise(y, 1e-3)
    with pytest.warns(UserWarning, match="no zero coefficients.*n_nonzero_coefs"):
        make_csen().fit(X, dense)
    model = make_csen(n_nonzero_coefs=8).fit(X, dense)
    assert_allclose(model.predict_proba(X), make_csen().fit(X, y).predict_proba(X))
    assert model.predict(X).sum(axis=1).max() == 8
    assert model.score(X, dense) == model.score(X, y)


def test_pure_noise_gives_empty_supports():
    y = make_block_sparse(600, 64, amplitudes="sign", random_state=0)
    model = make_csen().fit(add_noise(y, 0.1), y)
    assert model.predict(add_noise(np.zeros((200, 64)), 0.1)).any(axis=1).mean() < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"architecture": "nope"},
        {"loss": "nope"},
        {"n_nonzero_coefs": 65},
        {"group_penalty": 1.0},
        {"groups": [[0, 1], [2]]},
        {"threshold": 2},
        {"validation_fraction": 1},
        {"max_iter": 0},
        {"learning_rate": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_parameter_raises_with_its_name(block_data, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_csen(**options).fit(*block_data)


def test_divergence_raises_floating_point_error(block_data):
    with pytest.raises(FloatingPointError, match="learning_rate"):
        make_csen(learning_rate=1e30).fit(*block_data)


def test_repeated_fit_and_predict_do_not_leak_memory(block_data):
    X, y = block_data

    def measure_memory_after_fits():
        for n_samples in range(60, 64):
            model = make_csen(max_iter=1).fit(X[:n_samples], y[:n_samples])
            for row in X[:10]:
                model.predict(row[None])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after_fits()
    tracemalloc.start()
    try:
        first_bytes = measure_memory_after_fits()
        second_bytes = measure_memory_after_fits()
    finally:
        tracemalloc.stop()
    assert second_bytes - first_bytes < 300_000
