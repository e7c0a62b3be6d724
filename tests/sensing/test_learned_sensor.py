"""``LearnedSensor`` training, greedy pixel selection, and ``CellGrid``."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeCV

from skcsen import CompressiveSensor, LearnedSensor
from skcsen._networks import network
from skcsen._unrolled.cells import CellGrid
from skcsen.metrics import reconstruction_snr
from skcsen.plotting import SensorDisplay


def make_gaussian_pulses(n_samples, seed=0):
    """Return Gaussian pulses of random centre and amplitude, shape (n_samples, 32)."""
    rng = np.random.default_rng(seed)
    centre, amplitude = rng.uniform([2, 1], [30, 2], (n_samples, 2)).T[..., None]
    return amplitude * np.exp(-((np.arange(32) - centre) ** 2) / 4)


def compute_round_trip_snr(sensor, y):
    return reconstruction_snr(y, sensor.inverse_transform(sensor.transform(y)))


@pytest.mark.parametrize(("entries", "noise_variance"), [("real", 0.01), ("signs", 0)])
def test_learned_sensor_outperforms_pca_with_ridge(entries, noise_variance):
    y = make_gaussian_pulses(1000)
    y_test = make_gaussian_pulses(200, 1)
    rng = np.random.default_rng(0)
    parameters = {
        "n_measurements": 5,
        "entries": entries,
        "noise_variance": noise_variance,
        "random_state": 0,
    }
    sensor = LearnedSensor(**parameters).fit(y)
    A = sensor.components_
    assert_allclose(
        np.sum(A**2) if entries == "real" else np.abs(A), 32 if noise_variance else 1
    )
    estimate = sensor.inverse_transform(
        y_test @ A.T + rng.normal(0, noise_variance**0.5, (200, 5))
    )
    pca_matrix = CompressiveSensor("pca", n_measurements=5).fit(y).components_
    pca_estimate = RidgeCV().fit(y @ pca_matrix.T, y).predict(y_test @ pca_matrix.T)
    assert (
        reconstruction_snr(y_test, estimate) > reconstruction_snr(y_test, pca_estimate) + 10
    )
    assert sensor.history_["val_loss"][-1] < sensor.history_["val_loss"][0] - 0.5
    X = sensor.transform(y_test)
    X[:, 1] = np.nan
    observed_matrix = np.delete(A, 1, axis=0)
    baseline_estimate = (
        RidgeCV().fit(y @ observed_matrix.T, y).predict(y_test @ observed_matrix.T)
    )
    snr_with_missing = reconstruction_snr(y_test, sensor.inverse_transform(X))
    assert snr_with_missing > reconstruction_snr(y_test, baseline_estimate)
    assert compute_round_trip_snr(sensor, 100 * y_test) > reconstruction_snr(
        y_test, pca_estimate
    )


def test_rows_longer_than_block_shape_are_measured_in_windows():
    y = np.sin(np.arange(400) * 0.3 + np.random.default_rng(0).uniform(0, 7, (9, 1)))
    sensor = LearnedSensor(0.25, block_shape=16, random_state=0).fit(y)
    X = sensor.transform(y[:, :160])
    assert (sensor.components_.shape, X.shape) == ((4, 16), (9, 40))
    assert_allclose(sensor.inverse_transform(X, 160), y[:, :160], atol=1e-2)
    X = sensor.set_params(entries="signs").fit(y).transform(y[:, :160])
    X[:, ::4] = np.nan  # three measurements still determine a sinusoid
    assert_allclose(sensor.inverse_transform(X, 160), y[:, :160], atol=5e-2)
    with pytest.raises(ValueError, match="signal_shape"):
        sensor.inverse_transform(X)


def test_oversized_block_raises():
    with pytest.raises(ValueError, match="block_shape"):
        LearnedSensor().fit(np.ones((2, 70, 70)))


def test_interrupt_keeps_best_weights_and_warm_start_resumes(monkeypatch):
    original_make_inputs = network.TrainingConfig.make_training_inputs
    call_counter = itertools.count()

    def make_interrupting_inputs(config):
        def draw_or_interrupt(count):
            if next(call_counter) == 2:
                raise KeyboardInterrupt
            return config.draw(count)

        return original_make_inputs(config._replace(draw=draw_or_interrupt))

    monkeypatch.setattr(
        network.TrainingConfig, "make_training_inputs", make_interrupting_inputs
    )
    # Disable the mixture: each fit retrains it, which would mask the decoder's SNR gain.
    monkeypatch.setattr(
        "skcsen.recovery._sensor_training._fit_mixture_blend", lambda *_: None
    )
    y = make_gaussian_pulses(400)
    sensor = LearnedSensor(0.15, max_iter=500, warm_start=True, random_state=0)
    with pytest.warns(UserWarning, match="interrupted"):
        interrupted_snr = compute_round_trip_snr(sensor.fit(y), y)
    assert sensor.history_["step"].tolist() == [50, 100]
    assert (
        interrupted_snr
        > compute_round_trip_snr(LearnedSensor(0.15, random_state=0).fit(y), y) + 2
    )
    assert (
        compute_round_trip_snr(sensor.set_params(max_iter=100).fit(y), y) > interrupted_snr
    )
    assert sensor.history_["step"].tolist() == [50, 100, 150, 200]


def test_max_time_determines_training_schedule(monkeypatch):
    from skcsen._networks import training

    class FakeClock:
        monotonic = itertools.count(1.0).__next__

    for module in network, training:
        monkeypatch.setattr(module, "time", FakeClock)
    y = make_gaussian_pulses(400)
    sensor = LearnedSensor(0.15, max_iter=10**6, max_time=5, random_state=0).fit(y)
    assert sensor.history_["step"][-1] == 5 * 200
    assert compute_round_trip_snr(sensor, y) > 15


@given(st.integers(0, 100), st.sampled_from([0.01, 1.0]))
def test_pixel_selection_greedily_maximises_explained_variance(seed, noise_variance):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(60, 12)) @ rng.normal(size=(12, 12))
    forbidden = [3, 7]
    covariance = np.cov(y.T, bias=True)
    expected_indices = []

    def compute_explained_variance(indices):
        measurement_covariance = covariance[
            np.ix_(indices, indices)
        ] + noise_variance * np.eye(len(indices))
        return np.trace(
            covariance[:, indices]
            @ np.linalg.solve(measurement_covariance, covariance[indices])
        )

    for _ in range(6):
        candidates = set(range(12)) - {*expected_indices, *forbidden}
        expected_indices.append(
            max(
                candidates, key=lambda j: compute_explained_variance([*expected_indices, j])
            )
        )
    parameters = {
        "n_measurements": 6,
        "noise_variance": noise_variance,
        "forbidden": forbidden,
    }
    assert (
        CompressiveSensor("pixels", **parameters).fit(y).indices_.tolist()
        == expected_indices
    )


def test_pixel_sensor_samples_only_pixels_outside_forbidden_mask():
    y = make_gaussian_pulses(50).reshape(50, 4, 8)
    mask = np.arange(32).reshape(4, 8) % 2 == 0
    sensor = CompressiveSensor("pixels", forbidden=mask, n_measurements=16).fit(y)
    assert_array_equal(np.sort(sensor.indices_), np.arange(1, 32, 2))
    assert_array_equal(sensor.transform(y), y.reshape(50, 32)[:, sensor.indices_])
    with pytest.raises(ValueError, match="n_measurements=17 allowed features; got 16"):
        sensor.set_params(n_measurements=17).fit(y)
    with pytest.raises(ValueError, match="mask of 32"):
        sensor.set_params(forbidden=mask[1:]).fit(y)


def test_sensor_display_shows_matrix_rows_and_pixel_order():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    y = make_gaussian_pulses(50).reshape(50, 4, 8)
    learned_sensor = LearnedSensor(entries="signs", random_state=0).fit(y)
    assert_allclose(
        SensorDisplay.from_estimator(learned_sensor).rows,
        learned_sensor.components_.reshape(8, 4, 8),
    )
    pixel_sensor = CompressiveSensor("pixels").fit(y)
    (pixel_map,) = SensorDisplay.from_estimator(pixel_sensor).rows
    assert_array_equal(np.argsort(-pixel_map)[:8], pixel_sensor.indices_)
    plt.close("all")


@pytest.mark.parametrize("grid_shape", [(40,), (9, 10), (5, 9, 3), (3, 9)])
def test_cell_grid_passes_neighbouring_cells_to_network(grid_shape):
    """A network that outputs one neighbour's values shifts the signal by one cell."""
    cell_grid = CellGrid.from_grid(grid_shape)
    y = np.random.default_rng(0).uniform(1, 2, (2, *grid_shape))
    cell_size = cell_grid.layers[-1][1]
    layer_counter = itertools.count()
    start = cell_size * cell_grid.neighbour_offsets.index((1, 2))

    def apply_layer(rows):
        return rows if next(layer_counter) else rows[:, start : start + cell_size]

    axis = min(2, len(grid_shape))
    step = cell_grid.cell_shape[1]
    expected = np.roll(y, -step, axis)
    expected.swapaxes(axis, -1)[..., -step:] = 0
    assert_array_equal(
        cell_grid.compute_correction(y.reshape(2, -1), apply_layer, np).reshape(y.shape),
        expected,
    )
